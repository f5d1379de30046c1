"""How time and memory grow, on models that are built here.

    python benchmarks/scale.py --parts nodes samples

nodes        One fault among 1,000 and 10,000 nodes, in turn with Polygraphy.
samples      `sweep` of 100 and 1,000 samples.
weights      Each command on a model of more than 2 GB.
activations  The memory budget, with 200 values of 16 MB.
pairs        Many comparisons of small pairs in one process, as in a test suite.
page         The page's graph at 10,000 nodes, in headless Chromium. It needs `chromium` on PATH.

The exit code is 1 if a command fails or gives a wrong answer, or the page breaks. No time is bounded.
"""

import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from harness import VERDICT_CODES, command, compare_command, expect, in_turn, parser_for, polygraphy_marking_all, run
from onnx import helper, numpy_helper

import onnxparity
from onnxparity.findings import Overview, RegionFigures, Report, Vertex
from onnxparity.report import html

# Stacks of residual layers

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
    nodes, weights = [], [] if folded else [numpy_helper.from_array(np.float32(0.05), "scale")]
    for index in range(layers):
        x, y = (f"h{number}" if 0 < number < layers else "y" if number else "x" for number in (index, index + 1))
        weights.append(weight(f"w{index}", 0.05 if folded else 1))
        product = f"s{index}" if folded else f"m{index}"
        nodes.append(helper.make_node("Erf" if index == fault else "Tanh", [x], [f"t{index}"], f"act{index}"))
        nodes.append(helper.make_node("MatMul", [f"t{index}", f"w{index}"], [product], f"mm{index}"))
        if not folded:
            nodes.append(helper.make_node("Mul", [product, "scale"], [f"s{index}"], f"mul{index}"))
        nodes.append(helper.make_node("Add", [x, f"s{index}"], [y], f"add{index}"))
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
    cost, report = compare_command(folder, "reference.onnx", "candidate.onnx", *options)
    named = [finding["candidate_nodes"] for finding in report["findings"]]
    is_found = len(named) == 1 and culprit in named[0]
    expect(is_found, f"the pair with a fault in {culprit} is {report['verdict']}, with {named} named")
    return cost, f"found {culprit}" if is_found else f"missed {culprit}"


def tenfold(costs):
    for (name, small), large in zip(list(costs.items())[::2], list(costs.values())[1::2], strict=True):
        times = f"{small.seconds:.1f} s, then {large.seconds:.1f} s ({large.seconds / small.seconds:.1f} times)"
        print(f"{name}, then ten times as many: {times}")


def nodes(root, options):
    contenders = {}
    for folded in (False, True):
        for count in (1000, 10000):
            (folder := root / f"{count}-{folded}").mkdir()
            culprit = write_pair(folder, count // 4, 32, folded=folded)
            title = f"{count:,} nodes, all rewritten" if folded else f"{count:,} nodes"
            contenders[title] = partial(locate, folder, culprit)
    for count in (1000, 10000):
        sides = root / f"{count}-False", "reference.onnx", "candidate.onnx"
        contenders[f"Polygraphy, {count:,} nodes"] = partial(polygraphy_marking_all, *sides)
    tenfold(in_turn(contenders, options.rounds))


def samples(folder, options):
    write_pair(folder, 8, 256, folded=True)
    onnx.save(
        stack(8, 256, lambda name, factor: numpy_helper.from_array(matrix(256, name, factor), name), folded=True),
        folder / "clean.onnx",
    )

    def sweep(candidate, count):
        script = f"for seed in range({count}): yield {{'x': numpy.random.default_rng(seed).random((32, 256), 'f')}}"
        (folder / "data.py").write_text(f"import numpy\ndef load_data():\n    {script}\n")
        outputs = ("--jsonl", "rows.jsonl", "--restart", "--junit", "junit.xml")
        arguments = "sweep", "reference.onnx", f"{candidate}.onnx", "--inputs", "data.py", *outputs
        cost = command(folder, "onnxparity", *arguments, exits=VERDICT_CODES)
        wanted = 0 if candidate == "clean" else 1
        expect(cost.exit_code == wanted, f"the sweep of {candidate}.onnx exits {cost.exit_code}, and not {wanted}")
        return cost, cost.output.partition("\n")[0]

    sizes = [(side, count) for side in ("clean", "candidate") for count in (100, 1000)]
    costs = in_turn(
        {f"{count:,} samples of {side}": partial(sweep, side, count) for side, count in sizes}, options.rounds
    )
    tenfold(costs)
    _, clean, _, failing = costs.values()
    print(f"1,000 failing samples take {failing.seconds / clean.seconds:.1f} times as long as clean ones")


def weights(folder, options):
    culprit = write_pair(folder, 36, 4096, external=True)
    size = sum(path.stat().st_size for path in folder.glob("*.data")) / 1e6

    def other(*arguments):
        cost = command(folder, "onnxparity", *arguments)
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
    for name, cost in in_turn(contenders, options.rounds, memory_of=contenders).items():
        print(f"{name}: {cost.seconds:.0f} s, {cost.megabytes / size:.2f} times both models' {size:,.0f} MB of weights")


def activations(folder, options):
    """200 values of 16 MB, of a graph and of a module, beside a plain run of both sides."""
    culprit = write_pair(folder, 50, 64, folded=True)
    np.savez(folder / "x.npz", x=np.random.default_rng(0).standard_normal((65536, 64), np.float32))
    (folder / "module.py").write_text(MODULE)
    budget = "--inputs", "x.npz", "--memory", "256M"

    def of_module():
        cost, report = compare_command(folder, "module.py", "candidate.onnx", *budget)
        is_found = cost.exit_code == 1 and culprit in cost.output
        expect(is_found, f"against the module, the pair is {report['verdict']}, and {culprit} is not named")
        return cost, report["verdict"]

    def plain(reference):
        return command(folder, "python", "-c", PLAIN.format(reference)), "both ran"

    contenders = {
        "two graphs, plain": partial(plain, 'run("reference.onnx")'),
        "two graphs, --memory 256M": partial(locate, folder, culprit, *budget),
        "a module, plain": partial(plain, "import module, torch; torch.no_grad()(module.build())(torch.tensor(x))"),
        "a module, --memory 256M": of_module,
    }
    for name, cost in in_turn(contenders, 0, memory_of=contenders).items():
        print(f"{name}: {cost.megabytes:,.0f} MB")


# Many small pairs

UNFUSED = "p = MatMul(x, w1) h = Add(p, b) a = Relu(h) q = MatMul(a, w2) s = Add(q, x) y = Tanh(s)"
FUSED = UNFUSED.replace("p = MatMul(x, w1) h = Add(p, b)", "h = Gemm(x, w1, b)")
HALF = """n = Cast<to=10>(x) p = MatMul(n, w1) h = Add(p, b) a = Relu(h) q = MatMul(a, w2) s = Add(q, n) t = Tanh(s)
    y = Cast<to=1>(t)"""


def small_model(body, weights, dtype=np.float32):
    header = '<ir_version: 10, opset_import: ["" : 17]> g (float[4,32] x) => (float[4,32] y)'
    proto = onnx.parser.parse_model(f"{header} {{ {body} }}")
    proto.graph.initializer.extend(numpy_helper.from_array(each.astype(dtype), name) for name, each in weights.items())
    for node in proto.graph.node:
        node.name = node.output[0]
    return proto


# Each makes a candidate from the reference's weights, and has the nodes that should be blamed.
KINDS = {
    "same": (lambda weights: small_model(UNFUSED, weights), []),
    "fused": (lambda weights: small_model(FUSED, weights), []),
    "float16": (lambda weights: small_model(HALF, weights, np.float16), []),
    "wrong weight": (lambda weights: small_model(UNFUSED, weights | {"w2": weights["w2"] * 1.02}), ["q"]),
    "wrong operator": (lambda weights: small_model(UNFUSED.replace("Relu", "Elu"), weights), ["a"]),
}


def small_pair(kind, seed):
    rng = np.random.default_rng(seed)
    shapes = {"w1": (32, 64), "b": (64,), "w2": (64, 32)}
    weights = {name: rng.standard_normal(shape) / 8 for name, shape in shapes.items()}
    return small_model(UNFUSED, weights), KINDS[kind][0](weights)


def pairs(folder, options):
    seconds = defaultdict(list)
    for seed, kind in zip(range(options.pairs), cycle(KINDS)):
        sides, faulty = small_pair(kind, seed), KINDS[kind][1]
        start = time.perf_counter()
        result = onnxparity.compare(*sides)
        seconds[kind].append(time.perf_counter() - start)
        blamed = [node for finding in result.findings for node in finding.candidate_nodes]
        is_right = blamed == faulty and result.ok == (not faulty)
        expect(is_right, f"pair {seed} ({kind}) is {result.verdict}, with {blamed} named")
    expect(seconds, "no pair was compared")
    for kind, each in seconds.items():
        print(f"{kind}: {len(each)} pairs, median {1000 * statistics.median(each):.0f} ms")
    total = sum(map(sum, seconds.values()))
    print(f"{options.pairs} comparisons, with imports and the start of the workers: {total:.1f} s")


# The page

NODES, REPEATS = 10_000, 7
SHAPES = {"one chain": 1, "100 chains": 100, "one row": NODES - 2}
SEARCH = "const field = document.getElementById('search'); field.value = '{}'; field.dispatchEvent(new Event('input'))"
PRESS = "document.getElementById('{}').click()"
# The first frame draws, and the message arrives once it is painted.
TIMED = """async () => {{
  const start = performance.now();
  {};
  await new Promise((done) => requestAnimationFrame(() => {{
    const channel = new MessageChannel();
    channel.port1.onmessage = done;
    channel.port2.postMessage(0);
  }}));
  return performance.now() - start;
}}"""


def report_of_chains(width):
    """One node feeds `width` chains, and one gathers them. Each node is a region, and one in the middle differs."""
    last = NODES - 1
    reads = [[], *([max(0, place - width)] for place in range(1, last)), list(range(last - width, last))]
    nodes = [Vertex(f"/model/layers.{place}/Add", "Add", read, place) for place, read in enumerate(reads)]
    regions = [RegionFigures(1e-3, 1e-6, place != 5050, f"Add {node.name}") for place, node in enumerate(nodes)]
    return Report(verdict="different", summary="", overview=Overview("candidate", nodes, regions))


def median(page, *actions):
    return statistics.median(page.evaluate(TIMED.format(action)) for action in actions * REPEATS)


def page_times(browser, path, width):
    made = report_of_chains(width)
    start = time.perf_counter()
    path.write_text(html.page(made), encoding="utf-8")
    times = {"write": 1000 * (time.perf_counter() - start)}
    page = browser.new_page()
    page.on("pageerror", lambda error: expect(False, f"the page's script raises: {error.message}"))
    page.goto(path.as_uri())
    times["open"] = page.evaluate("new Promise(requestAnimationFrame).then(() => performance.now())")
    page.locator("#view").scroll_into_view_if_needed()
    times["search"] = median(page, SEARCH.format("layers"), SEARCH.format("layers.5050/"))
    times["zoom"] = median(page, PRESS.format("zoom-in"), PRESS.format("zoom-out"))
    page.evaluate(";".join([PRESS.format("zoom-out")] * 10))
    times["pan, zoomed out"] = median(page, PRESS.format("left"), PRESS.format("right"))
    boxes = page.locator(".vertex").count()
    expect(boxes, "the page draws no box")
    page.close()
    told = "; ".join(f"{name} {milliseconds:.0f} ms" for name, milliseconds in times.items())
    return f"{path.stat().st_size / 1e6:.1f} MB; {told}, with {boxes:,} boxes drawn"


def page(folder, options):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for name, width in SHAPES.items():
            print(f"{name}: {page_times(browser, folder / 'page.html', width)}", flush=True)


def main():
    parts = {part.__name__: part for part in (nodes, samples, weights, activations, pairs, page)}
    parser = parser_for(__doc__, parts, ["nodes"])
    parser.add_argument("--rounds", type=int, default=1, help="of nodes, samples and weights")
    parser.add_argument("--pairs", type=int, default=100, help="how many small ones")
    options = parser.parse_args()
    for part in options.parts:
        print(part)
        with tempfile.TemporaryDirectory() as folder:
            parts[part](Path(folder), options)


if __name__ == "__main__":
    run(main)
