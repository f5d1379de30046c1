"""Quantized copies of published models, on real inputs.

    python benchmarks/quantized.py
    python benchmarks/quantized.py --parts faults --faults 10 --seed 1

pairs   Int8 copies, well and badly calibrated. The error over the spread (a root mean square over the reference's
        standard deviation, padding left out) and the share of inputs that keep their top class come from plain ONNX
        Runtime. A floor is a process that loads both models and runs them on all the samples. A copy that fails is
        then repaired on the calibration photographs, and measured on the others.
faults  Each fault changes the integers, scales or zero points of one weight. It *doubles* its region's error if its
        node, run alone by plain ONNX Runtime on the reference's values, is twice as far from the reference's result as
        in the healthy copy. It is *found* if the first finding names that node among at most four of the reference's.
        Faults are drawn until enough of them double the error. The smaller ones are compared too, with `--smaller`.
fix     `--require` with `--fix` on a dynamic copy of all-MiniLM-L6-v2, measured on other sentences.

The exit code is 1 if a verdict or a cause is wrong, a repair fails, or more faults are missed than is known.
"""

import json
import sys
import tempfile
import time
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import published
from harness import compare_command, expect, expect_all, floor, is_located, mark, outputs_of, parser_for, run, share
from published import CALIBRATION_PHOTOS, COMPARED_PHOTOS, MODELS, SENTENCES, cached, crops, tokenized

import onnxparity

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import onnxruntime
import rewrites
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic
from planting import STORED_KINDS, plant_in_store, stored_for

# As docs/benchmarks.md records: a layer normalization can undo a wrong zero point, and the copy then passes.
KNOWN_MISSES = Fraction(2, 110)
# A healthy copy counts if no fault is named in it. On one sample it may rightly be inconclusive, or correct and lossy.
ACCEPTED_LOSS = "error_to_spread<=2"
FORMS = ("qdq", "qoperator", "dynamic", "nbits")
PRODUCTS = ("Conv", "Gemm", "MatMul")
# Unsigned weights, since signed ones overflow in the kernels for x86 without VNNI.
STATIC = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
SIGNED = {"activation_type": QuantType.QInt8, "weight_type": QuantType.QInt8, "reduce_range": True}
SEEN_SENTENCES = [
    "The cat sat on the mat and watched the rain.",
    "Quantization trades accuracy for speed.",
    "A storm closed the harbour for three days.",
    "She wrote the report over the weekend.",
    "Bread rises faster in a warm kitchen.",
    "The committee will vote on Thursday.",
    "How do I reset my password?",
    "Two trains left the station at noon.",
]
UNSEEN_SENTENCES = [
    "Interest rates rose again in March.",
    "He plays the violin in a small orchestra.",
    "Water boils at a lower temperature on a mountain.",
    "Please send the invoice before Friday.",
    "The museum reopens after a long renovation.",
    "Where can I buy a bus ticket?",
    "Dogs need a walk twice a day.",
    "The compiler rejects this program with a type error, and nobody knows why.",
]


# Well and badly calibrated pairs


def minilm_pair():
    return MODELS["minilm"].path(), published.minilm_int8(), published.saved_sentences("minilm.sentences", SENTENCES)


def resnet18_pair(calibration):
    inputs = published.saved_crops("resnet18.crops", COMPARED_PHOTOS)
    return published.resnet18(), published.resnet18_int8(calibration), inputs


# For each pair, what makes its reference, candidate and inputs, and whether it should pass.
PAIRS = {
    "minilm": (minilm_pair, True),
    "resnet18": (partial(resnet18_pair, "imagenet"), True),
    "resnet18-unit": (partial(resnet18_pair, "unit"), False),
    "resnet18-raw": (partial(resnet18_pair, "raw"), False),
}


def rows_of(model, samples):
    """The first output: a row for each image, or for each token that is no padding."""
    session = onnxruntime.InferenceSession(model)
    outputs = [(session.run(None, sample)[0], sample.get("attention_mask")) for sample in samples]
    return np.concatenate([output if mask is None else output[mask == 1] for output, mask in outputs])


def measure(reference, candidate, inputs):
    samples = [dict(np.load(path)) for path in sorted(inputs.iterdir())]
    expected, actual = rows_of(reference, samples), rows_of(candidate, samples)
    error = np.sqrt(np.mean((actual - expected) ** 2)) / expected.std()
    kept = np.mean(expected.argmax(-1) == actual.argmax(-1))
    return f"{error:.2f} | {f'{kept:.0%}' if 'image' in samples[0] else ''}"


def diagnosed(reference, candidate, inputs, folder):
    """The verdict, the causes, and the time of the whole command in seconds and in floors."""
    least = floor(folder, reference, candidate, inputs)
    cost, report = compare_command(folder, reference, candidate, "--inputs", inputs)
    took = f"{cost.seconds:.1f} s, {cost.seconds / least.seconds:.1f} floors"
    return report["verdict"], [finding["cause"] for finding in report["findings"]], took


def repaired(reference, candidate, unseen, folder):
    fitting = published.saved_crops("resnet18.calibration", CALIBRATION_PHOTOS)
    result = onnxparity.compare(reference, candidate, fitting, fix=(fixed := folder / "fixed.onnx"))
    expect(result.fix.path, f"--fix writes no model for {candidate.name}: {result.fix.summary}")
    if not result.fix.path:
        return f" | | | | {result.fix.summary}"
    growth = fixed.stat().st_size / candidate.stat().st_size
    return f"{measure(reference, fixed, unseen)} | | | {growth:.3f} times the size"


def pairs(options, folder):
    print("| pair | error over spread | top-1 kept | verdict | causes | cost |\n|---|---|---|---|---|---|")
    for name in options.pairs:
        make, should_pass = PAIRS[name]
        paths = make()
        verdict, causes, took = diagnosed(*paths, folder)
        print(f"| {name} | {measure(*paths)} | {verdict} | {' '.join(causes)} | {took} |", flush=True)
        wanted = ("equivalent", []) if should_pass else ("different", ["calibration"])
        expect((verdict, causes) == wanted, f"{name} gets {(verdict, causes)}, and not {wanted}")
        if not should_pass:
            print(f"| {name}, after --fix | {repaired(*paths, folder)} |", flush=True)


# Planted faults


def minilm():
    sample = tokenized(SENTENCES)

    def convert(path):  # a scale for each channel needs opset 13
        onnx.save(onnx.version_converter.convert_version(onnx.load(MODELS["minilm"].path()), 14), path)

    return cached("minilm.opset14.onnx", convert), [sample], sample


def resnet18():
    photos = list(crops(CALIBRATION_PHOTOS, "imagenet"))
    return published.resnet18(), photos, photos[0]


def dinov2():
    def export(path):  # with its constants folded, as quantizers need them
        onnx.save(rewrites.slimmed(onnx.load(MODELS["dinov2"].path())), path)

    photos = [{"pixel_values": each["image"][..., ::2, ::2].copy()} for each in crops(CALIBRATION_PHOTOS, "imagenet")]
    return cached("dinov2.folded.onnx", export), photos[::4], photos[0]


# Each gives a reference, the samples to calibrate on, and the one to compare on.
SUBJECTS = {subject.__name__: subject for subject in (minilm, resnet18, dinov2)}


def recipes(model, calibration):
    """The healthy copies. Faults go into those that are in `FORMS`."""
    weights = {tensor.name for tensor in model.graph.initializer}
    products = [node.name for node in model.graph.node if node.op_type in PRODUCTS and node.input[1] in weights]
    is_transformer = any(node.op_type == "Softmax" for node in model.graph.node)
    static = partial(rewrites.static_int8, samples=calibration, nodes_to_quantize=products if is_transformer else None)
    forms = {
        "qdq": partial(static, per_channel=True, **STATIC),
        "qoperator": partial(static, per_channel=True, quant_format=QuantFormat.QOperator, **STATIC),
        "dynamic": partial(rewrites.dynamic_int8, weight_type=QuantType.QUInt8),
        "nbits": rewrites.int4,
        "qdq signed": partial(static, per_channel=True, **SIGNED),
        "nbits symmetric": partial(rewrites.int4, is_symmetric=True),
    }
    if not is_transformer:  # ONNX Runtime packs only a MatMul's weights, and this model has none
        forms = {name: form for name, form in forms.items() if "nbits" not in name}
        forms["qdq one scale"] = partial(static, **STATIC)
    return forms


def unoptimized(model, feeds):
    return outputs_of(model.SerializeToString(), feeds, optimize=False)


def exposed(model, names, sample):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return dict(zip(names, unoptimized(copy, sample)[-len(names) :], strict=True))


def own_error(reference, node, copy, values):
    """The error of the reference's node when its weight is what the copy stores, by ONNX Runtime's own decoding."""
    helper, (integers, scales, zeros) = onnx.helper, stored_for(copy, node.input[1])
    stored = [tensor for tensor in (integers, scales, zeros) if tensor]
    tensors = {tensor.name: tensor for tensor in reference.graph.initializer}
    packed = [each for each in copy.graph.node if each.op_type == "MatMulNBits" and each.input[1] == integers.name]
    axis = 1 if node.op_type == "MatMul" else 0
    decode = helper.make_node("DequantizeLinear", [each.name for each in stored], [node.input[1]], axis=axis)
    constants = [*stored, *(tensors[name] for name in node.input[2:])]
    graph = helper.make_graph(packed or [decode, node], "alone", [], [], constants)
    graph.input.append(helper.make_tensor_value_info(node.input[0], onnx.TensorProto.FLOAT, None))
    graph.output.add(name=node.output[0])
    alone = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    )
    alone.ir_version = 10
    operand = values[node.input[0]]
    if not packed:  # the other forms round the operand to 8 bits too
        step = (max(operand.max(), 0) - min(operand.min(), 0)) / 255
        operand = np.round(operand / step) * step
    return float(np.linalg.norm(unoptimized(alone, {node.input[0]: operand})[0] - values[node.output[0]]))


def compared(path, copy, sample, folder, **options):
    onnx.save(copy, folder / "candidate.onnx")
    start = time.perf_counter()
    result = onnxparity.compare(path, folder / "candidate.onnx", sample, **options)
    findings = [(finding.cause, finding.reference_nodes[:6]) for finding in result.findings[:3]]
    return result, {"verdict": result.verdict, "findings": findings, "seconds": round(time.perf_counter() - start, 1)}


def cases(name, options, folder):
    """Yield a row for each healthy copy of a model, and for each fault in one."""
    path, calibration, sample = SUBJECTS[name]()
    reference = onnx.load(path)
    products = [node for node in reference.graph.node if node.op_type in PRODUCTS]
    names = {name: None for node in products for name in (node.input[0], node.output[0]) if name not in sample}
    values = sample | exposed(reference, list(names), sample)
    for index, (form, quantize) in enumerate(recipes(reference, calibration).items()):
        if form.split()[0] not in options.forms:
            continue
        healthy = cached(
            f"{name}.{form.replace(' ', '-')}.onnx", lambda to, make=quantize: onnx.save(make(onnx.load(path)), to)
        )
        healthy = onnx.load(healthy)
        if not options.no_healthy:
            result, row = compared(path, healthy, sample, folder, budget=options.budget, require=ACCEPTED_LOSS)
            yield {"model": name, "form": form, "group": "healthy", "right": result.ok} | row
        nodes = [node for node in products if stored_for(healthy, node.input[1])[0]]
        rng, wanted = np.random.default_rng([options.seed, index]), options.faults if form in FORMS else 0
        while wanted > 0:
            node, kind = nodes[rng.integers(len(nodes))], str(rng.choice(list(STORED_KINDS)))
            faulty, is_transposed = onnx.ModelProto.FromString(healthy.SerializeToString()), node.op_type == "MatMul"
            if not (fault := plant_in_store(faulty, node.input[1], kind, rng, rng.integers(3), is_transposed)):
                continue
            growth = own_error(reference, node, faulty, values) / own_error(reference, node, healthy, values)
            group = "doubled" if growth >= 2 else "smaller"
            if group == "doubled":
                wanted -= 1
            if group == "doubled" or options.smaller:
                result, row = compared(path, faulty, sample, folder, search="none")
                named = result.findings[0].reference_nodes if result.findings else []
                row |= {"node": node.name, "fault": fault, "right": is_located([node.name], named)}
                yield {"model": name, "form": form, "group": group, "kind": kind, "growth": growth} | row


def faults(options, folder):
    rows = []
    for name in options.models:
        for row in cases(name, options, folder):
            rows.append(row)
            print(mark(row["right"], row["group"] != "smaller"), json.dumps(row), flush=True)
    healthy = f"healthy copies, no fault named with `--require '{ACCEPTED_LOSS}'`"
    print(f"\n| model | {healthy} | faults that double the error, found | smaller faults found |\n|---|---|---|---|")
    for model in [*options.models, "all"]:
        own = [row for row in rows if model in (row["model"], "all")]
        cells = [share([row for row in own if row["group"] == group]) for group in ("healthy", "doubled", "smaller")]
        print(f"| {model} | {' | '.join(cells)} |")
    expect(rows, "no quantized copy was compared")
    expect_all((row["right"] for row in rows if row["group"] == "healthy"), "healthy copies raise an alarm")
    doubled = [row["right"] for row in rows if row["group"] == "doubled"]
    expect_all(doubled, "faults that double the error are missed", KNOWN_MISSES)


# A repair up to a bound


def fix(options, folder):
    reference, candidate, fixed = MODELS["minilm"].path(), folder / "quantized.onnx", folder / "fixed.onnx"
    seen, unseen = tokenized(SEEN_SENTENCES), tokenized(UNSEEN_SENTENCES)
    quantize_dynamic(reference, candidate)
    (expected,) = outputs_of(reference, unseen)

    def error(path):
        return np.linalg.norm(outputs_of(path, unseen)[0] - expected) / np.linalg.norm(expected)

    print(f"quantized: relative L2 error on unseen sentences {error(candidate):.3f}")
    for required in ("cosine>=0.97", "cosine>=0.99"):
        written = onnxparity.compare(reference, candidate, seen, require=[required], fix=fixed).fix
        expect(written.path, f"--fix writes no model for {required}: {written.summary}")
        if written.path:
            weights = [onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(fixed).graph.initializer]
            int8 = sum(each.nbytes for each in weights if each.itemsize == 1) / sum(each.nbytes for each in weights)
            print(f"{required}: {error(fixed):.3f}; {int8:.0%} of the weights' bytes are int8")


def main():
    parts = {part.__name__: part for part in (pairs, faults, fix)}
    parser = parser_for(__doc__, parts, ["pairs"])
    parser.add_argument("--pairs", nargs="+", choices=PAIRS, default=list(PAIRS))
    planting = parser.add_argument_group("for --parts faults")
    planting.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    planting.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    planting.add_argument("--faults", type=int, default=10, help="that double the error, for each model and form")
    planting.add_argument("--smaller", action="store_true")
    planting.add_argument("--budget", type=float, default=10, help="seconds for the search on a healthy copy")
    planting.add_argument("--no-healthy", action="store_true")
    planting.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](options, Path(folder))


if __name__ == "__main__":
    run(main)
