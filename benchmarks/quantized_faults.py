"""Plant faults in quantized copies of published models, and count how many `compare` puts first.

    python benchmarks/quantized_faults.py --faults 10 --seed 1

Each fault changes the integers, scales or zero points of one weight. It *doubles* its region's error if its node, run
alone by plain ONNX Runtime on the reference's values, is twice as far from the reference's result as in the healthy
copy. It is *found* if the first finding names that node among at most four of the reference's. Faults are drawn until
enough of them double the error. The smaller ones are compared too, with `--smaller`.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from published import MODELS
from quantized import CALIBRATION_PHOTOS, SENTENCES, cached, crops, export_resnet18

import onnxparity

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "tests"))
import onnxruntime
import rewrites
from onnxruntime.quantization import QuantFormat, QuantType
from planting import STORED_KINDS, plant_in_store, stored_for

MOST_NODES = 4
PRODUCTS = ("Conv", "Gemm", "MatMul")
# Unsigned weights, since signed ones overflow in the kernels for x86 without VNNI.
STATIC = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
SIGNED = {"activation_type": QuantType.QInt8, "weight_type": QuantType.QInt8, "reduce_range": True}


def minilm():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODELS["minilm"].repo)
    sample = dict(tokenizer(SENTENCES, padding=True, return_tensors="np"))

    def convert(path):  # a scale for each channel needs opset 13
        onnx.save(onnx.version_converter.convert_version(onnx.load(MODELS["minilm"].path()), 14), path)

    return cached("minilm.opset14.onnx", convert), [sample], sample


def resnet18():
    photos = list(crops(CALIBRATION_PHOTOS, "imagenet"))
    return cached("resnet18.onnx", export_resnet18), photos, photos[0]


def dinov2():
    def export(path):  # with its constants folded, as quantizers need them
        onnx.save(rewrites.slimmed(onnx.load(MODELS["dinov2"].path())), path)

    photos = [{"pixel_values": each["image"][..., ::2, ::2].copy()} for each in crops(CALIBRATION_PHOTOS, "imagenet")]
    return cached("dinov2.folded.onnx", export), photos[::4], photos[0]


def recipes(model, calibration):
    """The healthy copies. Faults go into those whose names have one word."""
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


def outputs_of(model, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.graph_optimization_level = 4, onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def exposed(model, names, sample):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return dict(zip(names, outputs_of(copy, sample)[-len(names) :], strict=True))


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
    return float(np.linalg.norm(outputs_of(alone, {node.input[0]: operand})[0] - values[node.output[0]]))


def compared(path, copy, sample, folder, **options):
    onnx.save(copy, folder / "candidate.onnx")
    start = time.perf_counter()
    result = onnxparity.compare(path, folder / "candidate.onnx", sample, **options)
    findings = [(finding.cause, finding.reference_nodes[:6]) for finding in result.findings[:3]]
    return result, {"verdict": result.verdict, "findings": findings, "seconds": round(time.perf_counter() - start, 1)}


def rows_of(name, options, folder):
    path, calibration, sample = {"minilm": minilm, "resnet18": resnet18, "dinov2": dinov2}[name]()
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
            result, row = compared(path, healthy, sample, folder, budget=options.budget)
            yield {"model": name, "form": form, "kind": "healthy", "right": result.ok} | row
        nodes = [node for node in products if stored_for(healthy, node.input[1])[0]]
        rng, wanted = np.random.default_rng([options.seed, index]), options.faults * (" " not in form)
        while wanted:
            node, kind = nodes[rng.integers(len(nodes))], str(rng.choice(list(STORED_KINDS)))
            faulty, is_transposed = onnx.ModelProto.FromString(healthy.SerializeToString()), node.op_type == "MatMul"
            if not (fault := plant_in_store(faulty, node.input[1], kind, rng, rng.integers(3), is_transposed)):
                continue
            growth = own_error(reference, node, faulty, values) / own_error(reference, node, healthy, values)
            wanted -= growth >= 2
            if growth >= 2 or options.smaller:
                result, row = compared(path, faulty, sample, folder, search="none")
                named = result.findings[0].reference_nodes if result.findings else []
                row |= {"node": node.name, "fault": fault, "right": node.name in named and len(named) <= MOST_NODES}
                yield {"model": name, "form": form, "kind": kind, "growth": growth} | row


def share(rows):
    return f"{sum(row['right'] for row in rows)}/{len(rows)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["minilm", "resnet18", "dinov2"])
    parser.add_argument("--forms", nargs="+", default=["qdq", "qoperator", "dynamic", "nbits"])
    parser.add_argument("--faults", type=int, default=10, help="that double the error, for each model and form")
    parser.add_argument("--smaller", action="store_true")
    parser.add_argument("--budget", type=float, default=10, help="seconds for the search on a healthy copy")
    parser.add_argument("--no-healthy", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for row in (row for name in options.models for row in rows_of(name, options, Path(folder))):
            rows.append(row)
            print(
                "ok  " if row["right"] else "MISS" if row.get("growth", 2) >= 2 else "slip", json.dumps(row), flush=True
            )
    print("\n| model | healthy copies, no alarm | faults that double the error, found | smaller faults found |")
    print("|---|---|---|---|")
    for model in [*options.models, "all"]:
        own = [row for row in rows if model in (row["model"], "all")]
        healthy, faults = ([row for row in own if ("growth" in row) == wanted] for wanted in (False, True))
        doubled, smaller = ([row for row in faults if (row["growth"] >= 2) == wanted] for wanted in (True, False))
        print(f"| {model} | {share(healthy)} | {share(doubled)} | {share(smaller)} |")


if __name__ == "__main__":
    main()
