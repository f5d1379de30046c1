"""Time and memory of whole commands, in turn with the floor (running both models once) and with other tools.

    python benchmarks/speed.py
    python benchmarks/speed.py --parts peer repro language forest
    python benchmarks/speed.py --parts torch --rounds 1
    python benchmarks/speed.py --parts litert --onnx2tf ENVIRONMENT/bin/onnx2tf

The environment for LiteRT needs Python 3.12, onnx2tf and ai-edge-quantizer.
The exit code is 1 if a command fails or gives a wrong answer. No time is bounded.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import harness
import numpy as np
import onnx
import published
from harness import PROGRAMS, CannotGoOnError, Cost, command, compare_command, expect, in_turn, parser_for, run
from onnx import helper, numpy_helper
from published import COMPARED_PHOTOS, MODELS, cached, crops, save_samples, twin

import onnxparity

FAULTY_NODES = {
    "minilm": "/encoder/layer.2/intermediate/dense/MatMul",
    "resnet50": "/model/resnet/encoder/stages.2/layers.1/layer/layer.1/convolution/Conv",
}
FAULTY_MODULE = "model.encoder.layer.2.intermediate.dense"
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
    return published.saved_sentences("minilm.paragraphs", SENTENCES)


def resnet18_int8():
    inputs = published.saved_crops("resnet18.photographs", PHOTOS)
    return published.resnet18(), published.resnet18_int8("imagenet"), inputs


def batch_of_photographs():
    images = [each["image"] for each in crops(PHOTOS[:4], "imagenet")][::8]
    return cached("resnet50.photographs", partial(save_samples, [{"pixel_values": np.concatenate(images)}]))


class Contest:
    """Two files and a folder of samples."""

    def __init__(self, folder, reference, candidate, inputs):
        self.folder, self.run = folder, partial(command, folder)
        self.reference, self.candidate, self.inputs = reference, candidate, inputs

    def floor(self):
        return harness.floor(self.folder, self.reference, self.candidate, self.inputs), "both ran"

    def compare(self, *options, named=None):
        """`named` are the nodes that the findings must name. If that list is empty, the pair must pass."""
        inputs = ("--inputs", self.inputs) if self.inputs else ()
        cost, report = compare_command(self.folder, self.reference, self.candidate, *inputs, *options)
        name, verdict = Path(self.candidate).name, report["verdict"]
        if named is not None:
            blamed = [node for each in report["findings"] for node in each["candidate_nodes"]]
            is_right = blamed == named and cost.exit_code == (1 if named else 0)
            expect(is_right, f"{name} is {verdict}, with {blamed} named, where the faulty nodes are {named}")
        for each in ("fix", "repro"):
            if f"--{each}" in options:
                expect(report[each]["path"], f"--{each} writes nothing for {name}")
        return cost, f"{verdict} after {len(report['coverage']['variations'])} variations"

    def mark_all(self):
        from polygraphy.json import save_json

        save_json([dict(np.load(path)) for path in self.inputs.iterdir()], str(self.folder / "inputs.json"))
        return harness.polygraphy_marking_all(
            self.folder, self.reference, self.candidate, "--load-inputs", "inputs.json"
        )

    def reduce(self, culprit):
        """As Polygraphy's own example does it, on the values that `mark_all` saves. Only the last step is timed."""
        self.mark_all()
        self.run("polygraphy", "data", "merge", "inputs.json", "golden.json", "-o", "layers.json")
        sample = np.load(next(self.inputs.iterdir()))
        shapes = [f"{name}:{list(array.shape)}".replace(" ", "") for name, array in sample.items()]
        check = (PROGRAMS / "polygraphy", "run", "polygraphy_debug.onnx", "--onnxrt", "--load-inputs", "layers.json")
        (self.folder / "reduced.onnx").unlink(missing_ok=True)  # which the model before this one leaves
        cost = self.run(
            *("polygraphy", "debug", "reduce", self.candidate, "-o", "reduced.onnx", "--mode=bisect"),
            *("--model-input-shapes", *shapes, "--load-inputs", "layers.json"),
            *("--check", *check, "--load-outputs", "golden.json"),
            exits=(0, 1),
        )
        if not (self.folder / "reduced.onnx").exists():
            raise CannotGoOnError(f"`polygraphy debug reduce` wrote no model: {' '.join(cost.output.split())[-200:]}")
        nodes = [node.name for node in onnx.load(self.folder / "reduced.onnx").graph.node]
        return cost, f"{len(nodes)} nodes, {'with' if culprit in nodes else 'without'} the culprit"


def tell(title, contenders, options, rounds=None):
    """Time the contenders, of which the first is the measure of the others."""
    print(title, flush=True)
    costs = in_turn(contenders, rounds or options.rounds, memory_of=contenders if options.memory else ())
    unit, first = next(iter(costs.items()))
    for name, cost in costs.items():
        memory = f", {cost.megabytes:,.0f} MB" if cost.megabytes else ""
        print(f"{title}, {name}: {cost.seconds:.2f} s, {cost.seconds / first.seconds:.1f} times {unit}{memory}")


def healthy(folder, options):
    text, int8 = MODELS["minilm"].path(), published.minilm_int8()
    pairs = {
        "MiniLM, float16": (text, twin(MODELS["minilm"], "float16"), sentences()),
        "MiniLM, published int8": (text, int8, sentences()),
        "ResNet-18, int8": resnet18_int8(),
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
    contest = Contest(folder, *resnet18_int8())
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
    from language import keeping_tokens, plain_loop

    source, (_, export, prompt) = published.checkpoint(published.SMOL), published.language_pair("smol-int4")
    comparing = partial(Contest(folder, source, export, None).compare, *prompt, "--require", "kl<=1", named=[])
    comparing(*keeping_tokens(folder), "--search", "none")

    def loop():
        return plain_loop(folder, export), "both decoded"

    tell("SmolLM2, int4", {"a plain loop": loop, "defaults": comparing}, options, 1)


def litert(folder, options):
    from deployed import Bench

    Bench(folder, options.onnx2tf).quantize(Path(options.onnx2tf).with_name("python"), "imagenet", "static_wi8_ai8")
    contest = Contest(folder, "reference.onnx", "int8.tflite", "crops")

    def floor():
        return command(folder, "python", "-c", ON_LITERT), "both ran"

    tell("ResNet-18, int8 LiteRT", {"the floor": floor, "defaults": partial(contest.compare, named=[])}, options, 1)


def timed(contend):
    start = time.perf_counter()
    answer = contend()
    return Cost(time.perf_counter() - start), answer


def torch(folder, options):
    """Against PyTorch's verifier, in one process, after the export. The fault is in the exported graph."""
    import onnx_ir
    from exports import SUBJECTS, export
    from torch import from_numpy
    from torch.onnx.verification import verify_onnx_program

    module, inputs, outputs, axes = SUBJECTS["bert"](np.random.default_rng(0))
    program = export(None, module, inputs, outputs, axes, dynamo=True)
    bias = program.model.graph.initializers[f"{FAULTY_MODULE}.bias"]
    bias.const_value = onnx_ir.tensor(bias.const_value.numpy() * np.float32(1.02), name=bias.name)
    program.save(folder / "exported.onnx")

    def ours():
        named = [finding.module for finding in onnxparity.compare(module, folder / "exported.onnx", inputs).findings]
        expect(named == [FAULTY_MODULE], f"the findings name {named}, and not {FAULTY_MODULE}")
        return named

    def theirs():
        tensors = tuple(map(from_numpy, inputs.values()))
        found = verify_onnx_program(program, tensors, compare_intermediates=True)
        return f"{sum(info.max_abs_diff > 1e-4 for info in found)} of {len(found)} values differ by more than 1e-4"

    costs = in_turn({"onnxparity": partial(timed, ours), "verify_onnx_program": partial(timed, theirs)}, options.rounds)
    print(f"{costs['verify_onnx_program'].seconds / costs['onnxparity'].seconds:.1f} times as fast")


def forest(folder, options):
    """A forest of 500 trees and its ONNX file on 100,000 rows, beside the time that both take to predict them.

    Both are at their defaults: the forest predicts on one core, and the file ends in a ZipMap. The time to predict
    leaves out starting Python and loading the models, and the comparison's has all that.
    """
    import joblib
    import onnxruntime
    from skl2onnx import to_onnx
    from sklearn.datasets import make_classification
    from sklearn.ensemble import RandomForestClassifier

    table, labels = make_classification(102_000, 20, n_informative=10, n_classes=3, random_state=0)
    table = table.astype(np.float32)
    model, rows = RandomForestClassifier(500, random_state=0).fit(table[:2000], labels[:2000]), table[2000:]
    print(f"{sum(tree.tree_.node_count for tree in model.estimators_):,} nodes")
    joblib.dump(model, folder / "forest.joblib")
    (folder / "forest.onnx").write_bytes(to_onnx(model, rows[:1]).SerializeToString())
    np.savez(folder / "rows.npz", X=rows)
    session = onnxruntime.InferenceSession(folder / "forest.onnx")

    def predict():
        model.predict(rows)
        model.predict_proba(rows)
        session.run(None, {"X": rows})
        return "both ran"

    comparing = partial(Contest(folder, "forest.joblib", "forest.onnx", "rows.npz").compare, "--trust", named=[])
    tell("a forest", {"predicting": partial(timed, predict), "defaults": comparing}, options)


def main():
    parts = {
        part.__name__: part for part in (healthy, fault, fix, outputs, peer, repro, language, litert, torch, forest)
    }
    parser = parser_for(__doc__, parts, list(parts)[:5])
    parser.add_argument("--rounds", type=int, default=3, help="of the short contests, and of torch and forest")
    parser.add_argument("--memory", action="store_true", help="run each contender once more, for its peak memory")
    parser.add_argument("--onnx2tf", default="onnx2tf")
    parser.add_argument("--keep", type=Path, help="a folder for the files, in place of a temporary one")
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](options.keep or Path(folder), options)


if __name__ == "__main__":
    run(main)
