"""Faults planted in real exports of SmolLM2, T5 and Whisper, each compared with its Transformers model by one command.

    python benchmarks/language_faults.py

A fault is *found* if the first finding names its node or, for a mask that is dropped, a node of the same attention.
The exit code is 1 if under 90% are found.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import folders
import numpy as np
import onnx
from measuring import command
from onnx import helper, numpy_helper

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, nargs="+", default=range(len(FAULTS)), help="numbers of faults")
    options, found = parser.parse_args(), 0
    for number in options.only:
        name, kind, when, *how = FAULTS[number]
        source, export, inputs = folders.pair(name)
        with tempfile.TemporaryDirectory(dir=folders.CACHE) as folder:
            node = planted(export, Path(folder, "export"), *how, np.random.default_rng([options.seed, number]))
            cost = command(folder, "onnxparity", "compare", source, "export", *inputs, "--json", "report.json")
            path = Path(folder, "report.json")
            findings = json.loads(path.read_text())["findings"] if path.exists() else []
        place = node.rpartition("/")[0] if when == "padding" else None
        named = findings[0]["candidate_nodes"] if findings else []
        is_found = any(each == node or each.rpartition("/")[0] == place for each in named)
        found += is_found
        told = f"{len(findings[0]['candidate_nodes'])} nodes: {findings[0]['summary']}" if is_found else cost.output
        print(
            "ok  " if is_found else "MISS",
            number,
            f"{cost.seconds:.0f} s {name}, {kind} ({when}), {node}; {len(findings)} findings; {told}",
            flush=True,
        )
    print(f"found: {found} of {len(options.only)}")
    return found < 0.9 * len(options.only)


if __name__ == "__main__":
    sys.exit(main())
