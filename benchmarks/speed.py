"""Time and memory of whole commands, in turn with the floor (running both models once) and with Polygraphy.

    python benchmarks/speed.py
    python benchmarks/speed.py --parts peer repro language
    python benchmarks/speed.py --parts litert --onnx2tf ENVIRONMENT/bin/onnx2tf

The environment for LiteRT needs Python 3.12, onnx2tf and ai-edge-quantizer.
"""

import argparse
import json
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from measuring import PROGRAMS, command, in_turn
from onnx import helper, numpy_helper
from published import MODELS
from quantized import COMPARED_PHOTOS, FLOOR, cached, crops, minilm, resnet18, save_samples
from variants import twin

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

FAULTY_NODES = {
    "minilm": "/encoder/layer.2/intermediate/dense/MatMul",
    "resnet50": "/model/resnet/encoder/stages.2/layers.1/layer/layer.1/convolution/Conv",
}
SENTENCES = [
    "Rain.",
    "Please send the invoice again.",
    "A cat sleeps on the warm bonnet of a parked car.",
    "The train to the coast leaves at nine and is usually late in the winter months.",
    "If the printer shows an error, switch it off, wait for a minute, and check that no paper is stuck in the tray.",
    "Bread rises because yeast feeds on sugar and gives off a gas, which the dough holds in thousands of small "
    "bubbles until the heat of the oven sets their walls.",
    "The committee met on Tuesday to discuss the budget for the new library, but could not agree on whether the money "
    "should go to longer opening hours or to a second building near the river, and will meet again next month.",
    "My order arrived two weeks late, the box was open, and one of the three cups was broken. I wrote to the shop "
    "twice and have had no answer. I would like a refund for the cup and for the postage, or else a new set, and I "
    "would like to know how to send this one back.",
]
PHOTOS = [*COMPARED_PHOTOS, "moon.png"]
ON_LITERT = """
import pathlib, numpy, onnxruntime
from ai_edge_litert.interpreter import Interpreter
session, runner = onnxruntime.InferenceSession("reference.onnx"), Interpreter("int8.tflite").get_signature_runner()
(details,) = runner.get_input_details().values()
scale, zero = details["quantization"]
for path in pathlib.Path("crops").iterdir():
    image = numpy.load(path)["image"]
    session.run(None, {"image": image})
    runner(image=numpy.clip(numpy.rint(image.transpose(0, 2, 3, 1) / scale) + zero, -128, 127).astype("i1"))
"""


def sentences():
    def tokenize(folder):
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(MODELS["minilm"].repo)
        save_samples([tokenizer(SENTENCES, padding=True, return_tensors="np")], folder)

    return cached("minilm.paragraphs", tokenize)


def photographs():
    return cached("resnet18.photographs", partial(save_samples, crops(PHOTOS, "imagenet")))


def batch_of_photographs():
    images = [each["image"] for each in crops(PHOTOS[:4], "imagenet")][::8]
    return cached("resnet50.photographs", partial(save_samples, [{"pixel_values": np.concatenate(images)}]))


class Contest:
    """Two files and a folder of samples."""

    def __init__(self, folder, reference, candidate, inputs):
        self.folder, self.run = folder, partial(command, folder)
        self.reference, self.candidate, self.inputs = reference, candidate, inputs

    def floor(self):
        cost = self.run("python", "-c", FLOOR, self.reference, self.candidate, self.inputs)
        assert "Traceback" not in cost.output, cost.output
        return cost, "both ran"

    def compare(self, *options, named=None):
        """`named` are the nodes that the findings must name."""
        inputs = ("--inputs", self.inputs) if self.inputs else ()
        cost = self.run("onnxparity", "compare", self.reference, self.candidate, *inputs, "--json", "r.json", *options)
        report = json.loads((self.folder / "r.json").read_text())
        assert named in (None, [node for each in report["findings"] for node in each["candidate_nodes"]]), cost.output
        assert all(report[each]["path"] for each in ("fix", "repro") if f"--{each}" in options), cost.output
        return cost, f"{report['verdict']} after {len(report['coverage']['variations'])} variations"

    def mark_all(self):
        from polygraphy.json import save_json

        save_json([dict(np.load(path)) for path in self.inputs.iterdir()], str(self.folder / "inputs.json"))
        marked = ("--onnxrt", "--onnx-outputs", "mark", "all", "--load-inputs", "inputs.json")
        cost = self.run("polygraphy", "run", self.reference, *marked, "--save-outputs", "golden.json")
        cost += self.run("polygraphy", "run", self.candidate, *marked, "--load-outputs", "golden.json")
        return cost, f"flags {cost.output.count('FAILED | Output')} tensors"

    def reduce(self, culprit):
        """As Polygraphy's own example does it, on the values that `mark_all` saves. Only the last step is timed."""
        self.mark_all()
        self.run("polygraphy", "data", "merge", "inputs.json", "golden.json", "-o", "layers.json")
        sample = np.load(next(self.inputs.iterdir()))
        shapes = [f"{name}:{list(array.shape)}".replace(" ", "") for name, array in sample.items()]
        check = (PROGRAMS / "polygraphy", "run", "polygraphy_debug.onnx", "--onnxrt", "--load-inputs", "layers.json")
        cost = self.run(
            *("polygraphy", "debug", "reduce", self.candidate, "-o", "reduced.onnx", "--mode=bisect"),
            *("--model-input-shapes", *shapes, "--load-inputs", "layers.json"),
            *("--check", *check, "--load-outputs", "golden.json"),
        )
        assert (self.folder / "reduced.onnx").exists(), cost.output[-2000:]
        nodes = [node.name for node in onnx.load(self.folder / "reduced.onnx").graph.node]
        return cost, f"{len(nodes)} nodes, {'with' if culprit in nodes else 'without'} the culprit"


def tell(title, contenders, options, rounds=None):
    """Time the contenders, of which the first is the measure of the others."""
    print(title, flush=True)
    costs = in_turn(contenders, rounds or options.rounds, memory_of=contenders if options.memory else ())
    unit, first = next(iter(costs.items()))
    for name, cost in costs.items():
        memory = f", {cost.megabytes:,.0f} MB" * bool(cost.megabytes)
        print(f"{title}, {name}: {cost.seconds:.2f} s, {cost.seconds / first.seconds:.1f} times {unit}{memory}")


def healthy(folder, options):
    text, int8, _ = minilm()
    pairs = {
        "MiniLM, float16": (text, twin(MODELS["minilm"], "float16"), sentences()),
        "MiniLM, published int8": (text, int8, sentences()),
        "ResNet-18, int8": (*resnet18("imagenet")[:2], photographs()),
        "MiniLM, by onnxslim": (text, twin(MODELS["minilm"], "slimmed"), sentences()),
    }
    for title, paths in pairs.items():
        contest = Contest(folder, *paths)
        passing = partial(contest.compare, named=[])
        tell(
            title,
            {"the floor": contest.floor, "no search": partial(passing, "--search", "none"), "defaults": passing},
            options,
        )


def faulty(folder):
    """Yield each model's name, its contest with a copy in which one weight is 2% off, and that weight's node."""
    for (name, culprit), inputs in zip(FAULTY_NODES.items(), (sentences(), batch_of_photographs()), strict=True):
        model = onnx.load(MODELS[name].path())
        name_of_weight = next(node.input[1] for node in model.graph.node if node.name == culprit)
        weight = next(tensor for tensor in model.graph.initializer if tensor.name == name_of_weight)
        weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * np.float32(1.02), weight.name))
        onnx.save(model, folder / "faulty.onnx")
        yield name, Contest(folder, MODELS[name].path(), folder / "faulty.onnx", inputs), culprit


def fault(folder, options):
    for name, contest, culprit in faulty(folder):
        tell(name, {"the floor": contest.floor, "one fault": partial(contest.compare, named=[culprit])}, options)


def peer(folder, options):
    for name, contest, culprit in faulty(folder):
        tell(name, {"one fault": partial(contest.compare, named=[culprit]), "Polygraphy": contest.mark_all}, options, 1)


def repro(folder, options):
    for name, contest, culprit in faulty(folder):
        ours = partial(contest.compare, "--repro", "repro", named=[culprit])
        tell(name, {"--repro": ours, "debug reduce": partial(contest.reduce, culprit)}, options, 1)


def fix(folder, options):
    contest = Contest(folder, *resnet18("imagenet")[:2], photographs())
    fixing = partial(contest.compare, "--require", "error_to_spread<=0.1", "--fix", "fixed.onnx")
    tell("ResNet-18, int8", {"the floor": contest.floor, "--require --fix": fixing}, options, 1)


def heads(count, *, is_rewritten):
    """A model with this many outputs. The rewritten one divides where the other multiplies, which rounds otherwise."""
    rng, nodes, weights = np.random.default_rng(0), [helper.make_node("Tanh", ["x"], ["h"])], []
    for index in range(count):
        factor = np.float32(rng.uniform(1, 2))
        weights.append(numpy_helper.from_array(rng.standard_normal((16, 4), np.float32), f"w{index}"))
        weights.append(numpy_helper.from_array(1 / factor if is_rewritten else factor, f"k{index}"))
        nodes.append(helper.make_node("MatMul", ["h", f"w{index}"], [f"m{index}"]))
        nodes.append(helper.make_node("Div" if is_rewritten else "Mul", [f"m{index}", f"k{index}"], [f"y{index}"]))
    typed = partial(helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT)
    results = [typed(f"y{index}", shape=["batch", 4]) for index in range(count)]
    graph = helper.make_graph(nodes, "heads", [typed("x", shape=["batch", 16])], results, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def outputs(folder, options):
    save_samples([{"x": np.random.default_rng(1).standard_normal((32, 16), np.float32)}], folder / "rows")
    contenders = {}
    for count in (100, 1000):
        paths = [folder / f"{count}-{side}.onnx" for side in (0, 1)]
        for side, path in enumerate(paths):
            onnx.save(heads(count, is_rewritten=bool(side)), path)
        contenders[f"{count:,} outputs"] = partial(Contest(folder, *paths, folder / "rows").compare, named=[])
    tell("many outputs", contenders, options, 1)


def language(folder, options):
    import folders
    from language import KEEP_TOKENS, PLAIN_LOOP

    (folder / "keep.py").write_text(KEEP_TOKENS)
    source, (_, export, prompt) = folders.source(folders.SMOL), folders.pair("smol-int4")
    comparing = partial(Contest(folder, source, export, None).compare, *prompt, "--require", "kl<=1")
    comparing("--metric", "keep.py:length", "--search", "none")  # which writes the tokens for the loop

    def loop():
        return command(folder, "python", "-c", PLAIN_LOOP, source, export), "both decoded"

    tell("SmolLM2, int4", {"a plain loop": loop, "defaults": comparing}, options, 1)


def litert(folder, options):
    from deployed import Bench

    Bench(folder, options.onnx2tf).quantize(Path(options.onnx2tf).with_name("python"), "imagenet", "static_wi8_ai8")
    contest = Contest(folder, "reference.onnx", "int8.tflite", "crops")

    def floor():
        cost = command(folder, "python", "-c", ON_LITERT)
        assert "Traceback" not in cost.output, cost.output
        return cost, "both ran"

    tell("ResNet-18, int8 LiteRT", {"the floor": floor, "defaults": partial(contest.compare, named=[])}, options, 1)


def main():
    parts = {part.__name__: part for part in (healthy, fault, fix, outputs, peer, repro, language, litert)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts)[:5])
    parser.add_argument("--rounds", type=int, default=3, help="of the short contests")
    parser.add_argument("--memory", action="store_true", help="run each contender once more, for its peak memory")
    parser.add_argument("--onnx2tf", default="onnx2tf")
    parser.add_argument("--keep", type=Path, help="a folder for the files, in place of a temporary one")
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](options.keep or Path(folder), options)


if __name__ == "__main__":
    main()
