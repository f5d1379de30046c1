"""How time and memory grow with the nodes, the samples, the weights and the activations."""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from measuring import command, in_turn
from onnx import helper, numpy_helper

FLOAT = onnx.TensorProto.FLOAT
PLAIN = """
import numpy, onnxruntime
x, sessions = numpy.load("x.npz")["x"], []
run = lambda path: sessions.append(onnxruntime.InferenceSession(path)) or sessions[-1].run(None, dict(x=x))
run("candidate.onnx")
{}
"""
MODULE = """
import numpy, torch

class Stack(torch.nn.Module):
    def __init__(self):
        super().__init__()
        draws = (numpy.random.default_rng(seed).standard_normal((64, 64), "f") for seed in range(50))
        self.matrices = torch.nn.ParameterList(torch.tensor(each / 8) for each in draws)

    def forward(self, x):
        for matrix in self.matrices:
            x = x + x.tanh() @ matrix * 0.05
        return x

build = Stack
"""


def stack(layers, width, weight, fault=None, folded=False):
    """Residual layers of four nodes. Folding moves each layer's scale into its matrix, so no node has a twin."""
    nodes, weights = [], [numpy_helper.from_array(np.float32(0.05), "scale")] * (not folded)
    for index in range(layers):
        x, y = (f"h{number}" if 0 < number < layers else "y" if number else "x" for number in (index, index + 1))
        weights.append(weight(f"w{index}", 0.05 if folded else 1))
        nodes += [
            helper.make_node("Erf" if index == fault else "Tanh", [x], [f"t{index}"], f"act{index}"),
            helper.make_node(
                "MatMul", [f"t{index}", f"w{index}"], [f"s{index}" if folded else f"m{index}"], f"mm{index}"
            ),
            *[helper.make_node("Mul", [f"m{index}", "scale"], [f"s{index}"], f"mul{index}")] * (not folded),
            helper.make_node("Add", [x, f"s{index}"], [y], f"add{index}"),
        ]
    values = [[helper.make_tensor_value_info(name, FLOAT, ["batch", width])] for name in "xy"]
    graph = helper.make_graph(nodes, "stack", *values, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def matrix(width, name, factor):
    values = np.random.default_rng(int(name[1:])).standard_normal((width, width), np.float32)
    return values * np.float32(factor / width**0.5)


def write_pair(folder, layers, width, *, folded=False, external=False):
    for side, fault in (("reference", None), ("candidate", layers // 2)):
        with (folder / f"{side}.data").open("wb") as data:

            def weight(name, factor, side=side, data=data):
                tensor = numpy_helper.from_array(matrix(width, name, factor), name)
                if external:
                    onnx.external_data_helper.set_external_data(
                        tensor, f"{side}.data", data.tell(), data.write(tensor.raw_data)
                    )
                    tensor.ClearField("raw_data")
                return onnx.TensorProto.FromString(tensor.SerializeToString())

            model = stack(layers, width, weight, fault, folded and side == "candidate")
        (folder / f"{side}.onnx").write_bytes(model.SerializeToString())
    return f"act{layers // 2}"


def locate(folder, culprit, *options):
    cost = command(
        folder, "onnxparity", "compare", "reference.onnx", "candidate.onnx", "--json", "report.json", *options
    )
    (finding,) = json.loads((folder / "report.json").read_text())["findings"]
    assert culprit in finding["candidate_nodes"], cost.output
    return cost, f"found {culprit}"


def mark_all(folder):
    marked = ("--onnxrt", "--onnx-outputs", "mark", "all")
    cost = command(folder, "polygraphy", "run", "reference.onnx", *marked, "--save-outputs", "golden.json")
    cost += command(folder, "polygraphy", "run", "candidate.onnx", *marked, "--load-outputs", "golden.json")
    return cost, f"flags {cost.output.count('FAILED | Output')} tensors"


def tenfold(costs):
    for (name, small), large in zip(list(costs.items())[::2], list(costs.values())[1::2], strict=True):
        times = f"{small.seconds:.1f} s, then {large.seconds:.1f} s ({large.seconds / small.seconds:.1f} times)"
        print(f"{name}, then ten times as many: {times}")


def nodes(root, rounds):
    contenders = {}
    for folded in (False, True):
        for count in (1000, 10000):
            (folder := root / f"{count}-{folded}").mkdir()
            culprit = write_pair(folder, count // 4, 32, folded=folded)
            contenders[f"{count:,} nodes{', all rewritten' * folded}"] = partial(locate, folder, culprit)
    contenders |= {
        f"Polygraphy, {count:,} nodes": partial(mark_all, root / f"{count}-False") for count in (1000, 10000)
    }
    tenfold(in_turn(contenders, rounds))


def samples(folder, rounds):
    write_pair(folder, 8, 256, folded=True)
    onnx.save(
        stack(8, 256, lambda name, factor: numpy_helper.from_array(matrix(256, name, factor), name), folded=True),
        folder / "clean.onnx",
    )

    def sweep(candidate, count):
        script = f"for seed in range({count}): yield {{'x': numpy.random.default_rng(seed).random((32, 256), 'f')}}"
        (folder / "data.py").write_text(f"import numpy\ndef load_data():\n    {script}\n")
        outputs = ("--jsonl", "rows.jsonl", "--restart", "--junit", "junit.xml")
        cost = command(
            folder, "onnxparity", "sweep", "reference.onnx", f"{candidate}.onnx", "--inputs", "data.py", *outputs
        )
        return cost, cost.output.partition("\n")[0]

    sizes = [(side, count) for side in ("clean", "candidate") for count in (100, 1000)]
    costs = in_turn({f"{count:,} samples of {side}": partial(sweep, side, count) for side, count in sizes}, rounds)
    tenfold(costs)
    _, clean, _, failing = costs.values()
    print(f"1,000 failing samples take {failing.seconds / clean.seconds:.1f} times as long as clean ones")


def weights(folder, rounds):
    culprit = write_pair(folder, 36, 4096, external=True)
    size = sum(path.stat().st_size for path in folder.glob("*.data")) / 1e6
    ours = partial(command, folder, "onnxparity")

    def other(*arguments):
        cost = ours(*arguments)
        return cost, " ".join(cost.output.split())[-110:]

    contenders = {
        "compare": partial(locate, folder, culprit),
        "compare --fix --repro": partial(locate, folder, culprit, "--fix", "fixed.onnx", "--repro", "repro"),
        "the fixed model": partial(other, "compare", "reference.onnx", "fixed.onnx"),
        "check": partial(other, "check", "reference.onnx"),
        "dump": partial(other, "dump", "reference.onnx", "-o", "values.npz"),
        "sweep": partial(other, "sweep", "reference.onnx", "fixed.onnx", "--inputs", "x.npz"),
    } | {
        f"optimize --with {tool}": partial(other, "optimize", "reference.onnx", "--with", tool, "-o", "optimized.onnx")
        for tool in ("onnxscript", "onnxoptimizer", "onnxslim", "onnxsim")
    }
    np.savez(folder / "x.npz", x=np.ones((2, 4096), np.float32))
    for name, cost in in_turn(contenders, rounds, memory_of=contenders).items():
        print(f"{name}: {cost.seconds:.0f} s, {cost.megabytes / size:.2f} times both models' {size:,.0f} MB of weights")


def activations(folder, rounds):
    """200 values of 16 MB, of a graph and of a module, beside a plain run of both sides."""
    culprit = write_pair(folder, 50, 64, folded=True)
    np.savez(folder / "x.npz", x=np.random.default_rng(0).standard_normal((65536, 64), np.float32))
    (folder / "module.py").write_text(MODULE)
    options = "--inputs", "x.npz", "--memory", "256M"

    def of_module():
        cost = command(folder, "onnxparity", "compare", "module.py", "candidate.onnx", *options)
        assert culprit in cost.output, cost.output
        return cost, f"found {culprit}"

    def plain(reference):
        return command(folder, "python", "-c", PLAIN.format(reference)), "both ran"

    contenders = {
        "two graphs, plain": partial(plain, 'run("reference.onnx")'),
        "two graphs, --memory 256M": partial(locate, folder, culprit, *options),
        "a module, plain": partial(plain, "import module, torch; torch.no_grad()(module.build())(torch.tensor(x))"),
        "a module, --memory 256M": of_module,
    }
    for name, cost in in_turn(contenders, 0, memory_of=contenders).items():
        print(f"{name}: {cost.megabytes:,.0f} MB")


def main():
    parts = {part.__name__: part for part in (nodes, samples, weights, activations)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    for part in options.parts:
        print(part)
        with tempfile.TemporaryDirectory() as folder:
            parts[part](Path(folder), options.rounds)


if __name__ == "__main__":
    main()
