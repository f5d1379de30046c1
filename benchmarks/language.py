"""Published language and speech models against their real exports, each by one command.

    python benchmarks/language.py --models smol t5 whisper piper kokoro
    python benchmarks/language.py --parts faults --seed 1

pairs   The exports as they are. For SmolLM2, a plain loop loads both models and decodes the same tokens. It gives the
        floor, and the KL divergence.
faults  Faults in the exports of SmolLM2, T5 and Whisper. One is *found* if the first finding names its node or, for a
        mask that is dropped, a node of the same attention.

The exit code is 1 if a pair gets a wrong verdict, a fault passes, or more faults are missed than is known.
"""

import os
import shutil
import tempfile
from fractions import Fraction
from pathlib import Path

import numpy as np
import onnx
from harness import command, compare_command, expect, expect_all, mark, parser_for, run, watching
from onnx import helper, numpy_helper
from published import CACHE, SMOL, checkpoint, language_pair

# As docs/benchmarks.md records: a cache with its keys and values swapped is `names-swapped`, which names no node.
KNOWN_MISSES = Fraction(1, 20)
RIGHT_VERDICTS = {
    "smol": ["equivalent"],
    "smol-int4": ["different", "inconclusive"],  # correct and lossy, which one prompt may be too little to show
    "t5": ["equivalent"],
    "whisper": ["equivalent"],
    "piper": ["different"],  # correct and lossy
    "kokoro": ["different"],  # a tie in the durations
}
KEEP_TOKENS = """
import numpy as np

def length(reference, candidate, inputs):
    np.save("tokens.npy", inputs["input_ids"])
    return inputs["input_ids"].size
"""
PLAIN_LOOP = """
import sys
import numpy as np, onnxruntime, torch, transformers

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
session = onnxruntime.InferenceSession(f"{sys.argv[2]}/model.onnx")
tokens, cache, divergences = np.load("tokens.npy"), None, []
past = {each.name: np.zeros((1, 3, 0, 64), "f4") for each in session.get_inputs() if "past" in each.name}
ends = range(tokens.size - 31, tokens.size + 1)
for start, end in zip([0, *ends], ends):
    with torch.no_grad():
        result = model(torch.from_numpy(tokens[:, start:end]), past_key_values=cache)
    feeds = {"input_ids": tokens[:, start:end], "attention_mask": np.ones((1, end), "i8")}
    names = [name.replace("past_key_values", "present") for name in past]
    logits, *present = session.run(["logits", *names], feeds | past)
    cache, past = result.past_key_values, dict(zip(past, present))
    ours, theirs = (torch.as_tensor(each)[0].double().log_softmax(-1) for each in (result.logits, logits))
    divergences += (ours.exp() * (ours - theirs)).sum(-1).tolist()
print(np.mean(divergences))
"""


def keeping_tokens(folder):
    """The options that make a comparison leave its tokens in the folder, for `plain_loop`."""
    Path(folder, "keep.py").write_text(KEEP_TOKENS)
    return ["--metric", "keep.py:length"]


def plain_loop(folder, export):
    return command(folder, "python", "-c", PLAIN_LOOP, checkpoint(SMOL), export)


def pairs(options):
    for name in options.models:
        source, export, inputs = language_pair(name)
        with tempfile.TemporaryDirectory() as folder, watching():
            keeping = keeping_tokens(folder) if name.startswith("smol") else []
            cost, report = compare_command(folder, source, export, *inputs, *keeping)
            verdict, causes = report["verdict"], [finding["cause"] for finding in report["findings"]]
            expect(verdict in RIGHT_VERDICTS[name], f"{name} is {verdict}, and not {RIGHT_VERDICTS[name][0]}")
            metrics = report["quality"]["metrics"] if report["quality"] else {}
            figures = ", ".join(f"{metric} {value:.4g}" for metric, value in metrics.items())
            print(f"{name}: {verdict} {causes}, {cost.seconds:.0f} s, {cost.megabytes:,.0f} MB; {figures}", flush=True)
            if keeping:
                floor = plain_loop(folder, export)
                divergence, floors = float(floor.output.split()[-1]), cost.seconds / floor.seconds
                print(f"  plain loop: kl {divergence:.4g}, {floor.seconds:.1f} s; {floors:.1f} floors", flush=True)


ENCODER, MERGED, GQA = "encoder_model.onnx", "decoder_model_merged.onnx", "GroupQueryAttention"
CACHED, FIRST = "then_branch", "else_branch"


def setting(**attributes):
    def change(graph, node):
        kept = [each for each in node.attribute if each.name not in attributes]
        del node.attribute[:]
        node.attribute.extend([*kept, *(helper.make_attribute(*each) for each in attributes.items())])

    return change


def becoming(op):
    return lambda graph, node: setattr(node, "op_type", op)


def swapped_operands(graph, node):
    node.input[:] = node.input[::-1]


def swapped_cache(graph, node):
    node.output[1:3] = node.output[2:0:-1]


def without_second_operand(graph, node):
    node.op_type = "Identity"
    del node.input[1:]


def with_factor(factor):
    def change(graph, node):
        graph.initializer.append(numpy_helper.from_array(np.float32(factor), "planted"))
        node.input[1] = "planted"

    return change


def other_rotary_base(graph, node):
    angles = np.outer(np.arange(8192), 1e4 ** -(np.arange(32) / 32))
    for tensor in (each for each in graph.initializer if each.name in ("cos_cache", "sin_cache")):
        tensor.CopyFrom(numpy_helper.from_array(np.float32(getattr(np, tensor.name[:3])(angles)), tensor.name))


def of(op, part=""):
    return lambda graph, node: node.op_type == op and part in node.name


def joins_cache(kind):
    return lambda graph, node: node.op_type == "Concat" and node.input[0].endswith(f".decoder.{kind}")


def named(name):
    return lambda graph, node: node.name == name


# In T5, one Add joins the padding mask and the position bias, and all layers share its result.
ENCODERS_MASK, DECODERS_MASK = "/block.0/layer.0/SelfAttention/Add_3", "/decoder/block.0/layer.1/EncDecAttention/Add"


# The model, what is planted, when it shows, the file, the merged decoder's branch, the nodes to draw from, the change.
FAULTS = [
    ("smol", "a sliding window", "cache", "model.onnx", None, of(GQA), setting(local_window_size=24)),
    ("smol", "keys and values swapped in the cache", "cache", "model.onnx", None, of(GQA), swapped_cache),
    ("smol", "a long sliding window", "long context", "model.onnx", None, of(GQA), setting(local_window_size=128)),
    ("smol", "interleaved rotary", "always", "model.onnx", None, of(GQA), setting(rotary_interleaved=1)),
    ("smol", "another rotary base", "always", "model.onnx", None, of(GQA, "layers.0/"), other_rotary_base),
    ("smol", "a cap on the scores", "always", "model.onnx", None, of(GQA), setting(softcap=10.0)),
    ("smol", "another scale", "always", "model.onnx", None, of(GQA), setting(scale=0.11)),
    ("smol", "another activation", "always", "model.onnx", None, of("Sigmoid"), becoming("HardSigmoid")),
    ("t5", "new values first", "cache", MERGED, CACHED, joins_cache("value"), swapped_operands),
    ("t5", "another activation with a cache", "cache", MERGED, CACHED, of("Relu"), becoming("LeakyRelu")),
    (
        "t5",
        "the encoder's mask dropped",
        "padding",
        ENCODER,
        None,
        named(ENCODERS_MASK),
        without_second_operand,
    ),
    (
        "t5",
        "the decoder's mask dropped",
        "padding",
        MERGED,
        FIRST,
        named(DECODERS_MASK),
        without_second_operand,
    ),
    ("t5", "a softmax over the queries", "always", ENCODER, None, of("Softmax"), setting(axis=-2)),
    ("t5", "another epsilon", "always", MERGED, FIRST, of("Add", "layer_norm"), with_factor(100)),
    ("whisper", "new keys first", "cache", MERGED, CACHED, joins_cache("key"), swapped_operands),
    ("whisper", "another GELU with a cache", "cache", MERGED, CACHED, of("Erf"), becoming("Tanh")),
    (
        "whisper",
        "another epsilon with a cache",
        "cache",
        MERGED,
        CACHED,
        of("LayerNormalization"),
        setting(epsilon=0.01),
    ),
    ("whisper", "shifted padding", "always", ENCODER, None, of("Conv"), setting(pads=[2, 0])),
    ("whisper", "another GELU", "always", ENCODER, None, of("Erf"), becoming("Tanh")),
    ("whisper", "another epsilon", "always", MERGED, FIRST, of("LayerNormalization"), setting(epsilon=0.01)),
]


def planted(export, target, file, branch, is_fit, change, rng):
    """Copy a folder with one fault in it, and give the name of the faulty node."""
    shutil.copytree(export, target, copy_function=os.link)
    model = onnx.load(export / file, load_external_data=False)
    graph = helper.get_node_attr_value(model.graph.node[-1], branch) if branch else model.graph
    nodes = [node for node in graph.node if is_fit(graph, node)]
    change(graph, node := nodes[rng.integers(len(nodes))])
    (target / file).unlink()
    (target / file).write_bytes(model.SerializeToString())
    return node.name


def faults(options):
    found = []
    for number in options.only:
        name, kind, when, *how = FAULTS[number]
        source, export, inputs = language_pair(name)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:  # hard links need the export's file system
            node = planted(export, Path(folder, "export"), *how, np.random.default_rng([options.seed, number]))
            cost, report = compare_command(folder, source, "export", *inputs)
        expect(cost.exit_code != 0, f"fault {number} passes: {name}, {kind}")
        findings, place = report["findings"], node.rpartition("/")[0] if when == "padding" else None
        named = findings[0]["candidate_nodes"] if findings else []
        is_found = any(each == node or each.rpartition("/")[0] == place for each in named)
        found.append(is_found)
        case = f"{number} {cost.seconds:.0f} s {name}, {kind} ({when}), {node}"
        told = f"{len(named)} nodes: {findings[0]['summary']}" if is_found else cost.output
        print(mark(is_found), f"{case}; {len(findings)} findings; {told}", flush=True)
    print(f"found: {sum(found)} of {len(found)}")
    expect_all(found, "faults are missed", KNOWN_MISSES)


def main():
    parts = {part.__name__: part for part in (pairs, faults)}
    parser = parser_for(__doc__, parts, ["pairs"])
    parser.add_argument("--models", nargs="+", choices=RIGHT_VERDICTS, default=["smol", "t5"], help="of the pairs")
    parser.add_argument("--seed", type=int, default=0, help="of the faults")
    parser.add_argument("--only", type=int, nargs="+", default=range(len(FAULTS)), help="numbers of faults")
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options)


if __name__ == "__main__":
    run(main)
