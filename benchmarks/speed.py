"""Time and memory at the default settings, in turn with Polygraphy and with the floor: running both models once."""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from measuring import PROGRAMS, command, in_turn
from onnx import numpy_helper
from published import MODELS
from quantized import cached
from rewrites import dynamic_int8
from variants import twin

FAULTY_NODES = {
    "minilm": "/encoder/layer.2/intermediate/dense/MatMul",
    "resnet50": "/model/resnet/encoder/stages.2/layers.1/layer/layer.1/convolution/Conv",
}
FLOOR = """
import sys, numpy, onnxruntime
for path in sys.argv[1:]:
    onnxruntime.InferenceSession(path).run(None, dict(numpy.load("inputs.npz")))
"""


def _dynamic_int8(path):
    from onnxruntime.quantization import QuantType

    # Unsigned weights, since signed ones overflow in the kernels for x86 without VNNI.
    return dynamic_int8(onnx.load(path), weight_type=QuantType.QUInt8, op_types_to_quantize=["MatMul", "Gemm"])


class Contest:
    def __init__(self, name, folder):
        from polygraphy.json import save_json

        self.run = partial(command, folder)
        self.folder, self.node = folder, FAULTY_NODES[name]
        self.reference = MODELS[name].path()
        self.clean, self.float16 = (twin(MODELS[name], rewrite) for rewrite in ("slimmed", "float16"))
        self.int8 = cached(f"{name}.dynamic-int8.onnx", lambda path: onnx.save(_dynamic_int8(self.reference), path))
        model = onnx.load(self.reference)
        name_of_weight = next(node.input[1] for node in model.graph.node if node.name == self.node)
        weight = next(tensor for tensor in model.graph.initializer if tensor.name == name_of_weight)
        weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * np.float32(1.02), weight.name))
        onnx.save(model, folder / "faulty.onnx")
        inputs = MODELS[name].inputs(np.random.default_rng(0))
        save_json([inputs], str(folder / "inputs.json"))
        np.savez(folder / "inputs.npz", **inputs)

    def floor(self):
        return self.run("python", "-c", FLOOR, self.reference, self.clean), "both ran"

    def compare(self, candidate, *options):
        arguments = (self.reference, candidate, "--inputs", "inputs.json", "--json", "report.json", *options)
        cost = self.run("onnxparity", "compare", *arguments)
        report = json.loads((self.folder / "report.json").read_text())
        named = [finding["candidate_nodes"] for finding in report["findings"]]
        assert named == ([[self.node]] if candidate == "faulty.onnx" else []), cost.output
        assert "--repro" not in options or report["repro"]["path"], cost.output
        return cost, f"{report['verdict']} after {len(report['coverage']['variations'])} variations"

    def mark_all(self):
        marked = ("--onnxrt", "--onnx-outputs", "mark", "all", "--load-inputs", "inputs.json")
        cost = self.run("polygraphy", "run", self.reference, *marked, "--save-outputs", "golden.json")
        cost += self.run("polygraphy", "run", "faulty.onnx", *marked, "--load-outputs", "golden.json")
        return cost, f"flags {cost.output.count('FAILED | Output')} tensors"

    def reduce(self):
        """As Polygraphy's own example does it, on the values that `mark_all` saved. Only the last step is timed."""
        self.run("polygraphy", "data", "merge", "inputs.json", "golden.json", "-o", "layers.json")
        shapes = [
            f"{name}:{list(array.shape)}".replace(" ", "")
            for name, array in np.load(self.folder / "inputs.npz").items()
        ]
        check = (PROGRAMS / "polygraphy", "run", "polygraphy_debug.onnx", "--onnxrt", "--load-inputs", "layers.json")
        cost = self.run(
            *("polygraphy", "debug", "reduce", "faulty.onnx", "-o", "reduced.onnx", "--mode=bisect"),
            *("--model-input-shapes", *shapes, "--load-inputs", "layers.json"),
            *("--check", *check, "--load-outputs", "golden.json"),
        )
        assert (self.folder / "reduced.onnx").exists(), cost.output[-2000:]
        nodes = [node.name for node in onnx.load(self.folder / "reduced.onnx").graph.node]
        return cost, f"{len(nodes)} nodes, {'with' if self.node in nodes else 'without'} the culprit"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=FAULTY_NODES, default=list(FAULTY_NODES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--without", nargs="+", default=(), metavar="ROW")
    options = parser.parse_args()
    for name in options.models:
        print(name)
        with tempfile.TemporaryDirectory() as folder:
            contest = Contest(name, Path(folder))
            contenders = {
                "floor": contest.floor,
                "clean": partial(contest.compare, contest.clean),
                "clean, no search": partial(contest.compare, contest.clean, "--search", "none"),
                "clean, float16": partial(contest.compare, contest.float16),
                "clean, int8": partial(contest.compare, contest.int8),
                "fault": partial(contest.compare, "faulty.onnx"),
                "mark all": contest.mark_all,
                "repro": partial(contest.compare, "faulty.onnx", "--repro", "repro"),
                "debug reduce": contest.reduce,
            }
            chosen = {key: each for key, each in contenders.items() if key not in options.without}
            costs = in_turn(chosen, options.rounds, memory_of=("floor", "fault", "mark all"))
        for key, cost in costs.items():
            floors = cost.seconds / costs["floor"].seconds
            print(
                f"{key}: {cost.seconds:.2f} s, {floors:.1f} floors"
                + f", {cost.megabytes:,.0f} MB" * bool(cost.megabytes)
            )
        for ours, theirs in (("fault", "mark all"), ("repro", "debug reduce")):
            if theirs in costs:
                print(f"{ours} is {costs[theirs].seconds / costs[ours].seconds:.1f} times as fast as {theirs}")


if __name__ == "__main__":
    main()
