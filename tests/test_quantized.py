"""Was it quantized correctly, and can it be rescued? All the copies are made by ONNX Runtime's own quantizers."""

from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
import rewrites
from helpers import case, chain, model, normal, only_finding, plain_run, quantized, saved, to_float16, trial_of
from onnx import numpy_helper
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.transformers.onnx_model import OnnxModel
from planting import STORED_KINDS, plant_in_store

from onnxparity import compare
from onnxparity.graph.quantization import is_unfinished_product

WEIGHTS = {name: normal(64, 64, seed=seed) / 8 for seed, name in enumerate("uvw")}
BODY = "a = MatMul(x, u) r = Relu(a) b = MatMul(r, v) s = Add(b, x) y = MatMul(s, w)"
NETWORK = chain(BODY, "batch,64", **WEIGHTS)
CALIBRATION, X = normal(512, 64, seed=5), {"x": normal(24, 64, seed=6)}
FORMS = {
    "qdq": lambda proto: quantized(proto, CALIBRATION, per_channel=True),
    "qoperator": lambda proto: quantized(proto, CALIBRATION, quant_format=QuantFormat.QOperator),
    "dynamic": lambda proto: rewrites.dynamic_int8(proto, reduce_range=True),
    "int4": rewrites.int4,
}


def compared(reference, candidate, inputs=X, **options):
    return compare(reference, candidate, inputs, search="none", **options)


def edited(proto, name, change):
    copy = onnx.ModelProto.FromString(proto.SerializeToString())
    (tensor,) = (each for each in copy.graph.initializer if each.name == name)
    array = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(array), array.dtype), name))
    return copy


@pytest.mark.quick
@pytest.mark.parametrize("form", FORMS)
def test_each_fault_in_what_is_stored_is_one_finding_at_its_node(form):
    healthy = FORMS[form](NETWORK)
    assert compared(NETWORK, healthy).ok
    for seed, kind in enumerate(STORED_KINDS):
        faulty = onnx.ModelProto.FromString(healthy.SerializeToString())
        if fault := plant_in_store(faulty, "v", kind, np.random.default_rng(seed), strength=2):
            found = only_finding(compared(NETWORK, faulty), "weights-differ")
            assert found.reference_nodes == ["b"] and found.fix.verified, fault


def test_a_fault_that_silences_a_block_is_not_matched_with_the_value_that_enters_it():
    biases = {"b": np.full(64, -1.5, np.float32), "c": np.full(64, 1, np.float32)}
    body = "p = Gemm(x, u, b) r = Relu(p) q = Gemm(r, v, c) s = Relu(q) t = MatMul(s, w) y = Add(t, x)"
    reference = chain(body, "batch,64", **WEIGHTS | {"v": -np.abs(WEIGHTS["v"])}, **biases)
    faulty = edited(quantized(reference, np.abs(CALIBRATION)), "u_zero_point", lambda zero: zero - 40)
    assert only_finding(compared(reference, faulty, {"x": np.abs(X["x"])}), "weights-differ").reference_nodes == ["p"]


@pytest.mark.parametrize("form", ["qdq", "dynamic"])
def test_a_channel_that_was_lost_before_quantizing_is_not_excused_by_its_own_scale(form):
    options = {"per_channel": True, "reduce_range": True}
    quantize = FORMS["qdq"] if form == "qdq" else lambda proto: rewrites.dynamic_int8(proto, **options)
    pruned = edited(NETWORK, "v", lambda weight: weight * (np.arange(64) != 3))
    assert compared(pruned, quantize(pruned)).ok
    assert only_finding(compared(NETWORK, quantize(pruned)), "weights-differ").reference_nodes == ["b"]


@pytest.mark.parametrize("form", ["qdq", "dynamic"])
def test_a_fault_in_float_nodes_does_not_get_the_allowance_of_the_quantizer_after_them(form):
    body = "m = MatMul(x, u) a = LeakyRelu<alpha=%s>(m) t = Mul(a, k) s = Add(t, m) y = MatMul(s, v)"
    weights = {"u": WEIGHTS["u"], "v": WEIGHTS["v"], "k": np.float32(0.5)}
    reference, faulty = (chain(body % alpha, "batch,64", **weights) for alpha in (0.1, 0.25))
    options = {"op_types_to_quantize": ["MatMul"], "per_channel": True, "reduce_range": True}
    quantize = partial(rewrites.dynamic_int8, **options)
    if form == "qdq":
        quantize = lambda proto: quantized(proto, CALIBRATION * 2, **options)  # noqa: E731
    assert compared(reference, quantize(reference)).ok
    assert "alpha" in only_finding(compared(reference, quantize(faulty)), "graph-rewrite").summary


def test_zero_points_that_are_one_step_off_but_not_all_the_same_way_are_found():
    faulty = rewrites.dynamic_int8(NETWORK, per_channel=True, weight_type=QuantType.QUInt8)
    faulty = edited(faulty, "v_zero_point", lambda zeros: zeros + np.where(np.arange(64) % 8, 1, -1))
    assert only_finding(compared(NETWORK, faulty), "weights-differ").reference_nodes == ["b"]


def test_an_integer_product_is_unfinished_until_it_has_its_scale_and_its_bias():
    reference = chain("m = MatMul(x, u) y = Add(m, b)", "batch,64", u=WEIGHTS["u"], b=normal(64))
    with trial_of(reference, FORMS["dynamic"](reference), X) as trial:
        graph = trial.candidate.onnx.graph
    unfinished = [node.op for node in graph.nodes if is_unfinished_product(graph, node.outputs[0])]
    assert unfinished == ["MatMulInteger", "Cast", "Mul"]


def test_a_grid_that_is_read_with_another_scale_is_found():
    faulty = FORMS["qdq"](NETWORK)
    (node,) = (node for node in faulty.graph.node if node.name == "s_DequantizeLinear")
    (scale,) = (numpy_helper.to_array(each) for each in faulty.graph.initializer if each.name == node.input[1])
    node.input[1] = "other"
    faulty.graph.initializer.append(numpy_helper.from_array(np.float32(scale * 1.03), "other"))
    assert "another scale or zero point" in only_finding(compared(NETWORK, faulty), "weights-differ").summary


@pytest.mark.parametrize("form", FORMS)
def test_smoothing_is_no_fault_and_hides_none(form):
    def network(moved, error=1.0):
        body = "n = LayerNormalization(x, g) a = MatMul(n, u) b = MatMul(n, v) s = Add(a, b) y = MatMul(s, w)"
        gains = np.exp(normal(64, seed=7) / 2)
        first, second = (WEIGHTS[name] * (gains**moved)[:, None] for name in "uv")
        return chain(body, "batch,64", g=gains ** (1 - moved), u=first, v=second, w=WEIGHTS["w"] * error)

    for moved in (0.005, 0.02, 0.1, 0.5, 1):
        assert compared(network(0), FORMS[form](network(moved))).ok
    assert only_finding(compared(network(0), FORMS[form](network(0.5, 1.3))), "weights-differ").reference_nodes == ["y"]


def test_error_compensation_hides_no_fault():
    case("clean_int4_error_compensated")
    candidate = onnx.load("after.onnx")
    scale = next(node.input[1] for node in candidate.graph.node if node.op_type == "DequantizeLinear")
    assert compare("before.onnx", candidate, "inputs.npz").ok
    only_finding(
        compared("before.onnx", edited(candidate, scale, lambda old: old * 1.2), "inputs.npz"), "weights-differ"
    )


@pytest.mark.parametrize("layout", [QuantFormat.QDQ, QuantFormat.QOperator], ids=str)
@pytest.mark.parametrize("factor", [0.2, 255])
def test_bad_ranges_are_one_finding_and_are_fitted_anew(layout, factor):
    text = """(float[n,2,8,8] x) => (float[n,8] y) {
        c = Conv<pads=[1,1,1,1]>(x, k, b) r = Clip(c, low, high) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
        f = Flatten(p) y = Gemm(f, w, d) }"""
    weights = {"k": normal(8, 2, 3, 3), "b": normal(8), "w": normal(128, 8) / 8, "d": normal(8, seed=1)}
    reference = model(text, low=0.0, high=6.0, **weights)
    candidate = saved(quantized(reference, normal(64, 2, 8, 8) * factor, quant_format=layout), "int8.onnx")
    samples = [{"x": normal(8, 2, 8, 8, seed=seed)} for seed in range(1, 7)]
    result = compared(reference, candidate, samples, fix="fixed.onnx", html="page.html")
    found = only_finding(result, "calibration")
    assert found.evidence.facts["tensor"] == "x" and found.fix.verified and "not fitted to" in result.fix.summary
    assert (found.evidence.facts["clipped"] > 0.3) if factor < 1 else (found.evidence.facts["levels_used"] < 4)
    assert result.precision.ranges[0].is_bad and not result.fix.nodes_in_float32
    unseen = {"x": normal(32, 2, 8, 8, seed=99)}
    (right,), (fixed,) = plain_run(saved(reference, "float.onnx"), unseen), plain_run("fixed.onnx", unseen)
    assert np.std(fixed - right) < 0.05 * right.std()
    assert [node.op_type for node in onnx.load("fixed.onnx").graph.node].count("QuantizeLinear") >= 3


def test_one_bad_range_is_named_alone_and_its_region_is_ranked():
    result = compared(NETWORK, edited(FORMS["qdq"](NETWORK), "s_scale", lambda old: old / 8))
    assert only_finding(result, "calibration").evidence.facts["tensor"] == "s"
    assert "s_QuantizeLinear" in result.precision.shares[0].candidate_nodes


def test_a_region_that_a_quantizer_follows_is_ranked():
    weights = WEIGHTS["w"] + 30 * np.eye(1, 4096).reshape(64, 64)
    network = chain("m = Mul(x, mute) y = MatMul(m, w)", "batch,64", mute=np.float32(np.arange(64) > 0), w=weights)
    assert compared(network, quantized(network, CALIBRATION), html="page.html").precision.shares[0].reference_nodes == [
        "y"
    ]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("qdq_attention_mask_float_min", "mask's fill value of -3.4e+38"),
        ("qdq_boxes_and_scores_one_scale", "Concat join"),
    ],
)
def test_what_sets_a_range_is_named(name, reason):
    case(name)
    found = only_finding(compared("before.onnx", "after.onnx", "inputs.npz"), "calibration")
    assert reason in found.details[0] and found.fix.verified


def test_an_outlier_is_named():
    spike, mute = np.eye(1, 64, dtype=np.float32)[0] * 900, np.float32(np.arange(64) > 0)
    body = "a = MatMul(x, u) h = Add(a, spike) y = MatMul(h, w)"
    wide = {"u": normal(64, 256) / 8, "w": normal(256, 64) * np.pad(mute, (0, 192), constant_values=1)[:, None]}
    network = chain(body, "batch,64", spike=np.pad(spike, (0, 192)), **wide)
    candidate = quantized(network, CALIBRATION, op_types_to_quantize=["MatMul"])
    assert "An outlier of 90" in only_finding(compared(network, candidate), "calibration").details[0]


def lopsided():
    """One scale spoils the weights of the second of three products."""
    weights = {name: normal(128, 128, seed=seed) / 11 for seed, name in enumerate("uvw")}
    weights["v"][:, 0] *= 60
    weights["w"][0] /= 60
    return chain("a = MatMul(x, u) b = MatMul(a, v) y = MatMul(b, w)", "batch,128", **weights)


@pytest.mark.parametrize("form", ["static", "dynamic"])
def test_a_rescue_meets_the_requirement_on_unseen_rows_and_so_does_its_recipe(form):
    def convert(**options):
        if form == "dynamic":
            return rewrites.dynamic_int8(lopsided(), reduce_range=True, **options)
        return quantized(lopsided(), normal(512, 128), **options)

    inputs, unseen, require = {"x": normal(60, 128, seed=1)}, {"x": normal(60, 128, seed=2)}, "cosine>=0.998"
    result = compared(lopsided(), convert(), inputs, require=require, fix="fixed.onnx")
    assert result.verdict == "different" and "that it was not fitted to: mean cosine 0.99" in result.fix.summary
    assert compared(lopsided(), "fixed.onnx", unseen, require=require).precision.kind == "quantized"
    assert compared(lopsided(), "fixed.onnx", unseen, require=require).ok
    excluded = result.fix.nodes_in_float32
    assert "b" in excluded
    assert compared(lopsided(), convert(nodes_to_exclude=excluded), unseen, require=require).ok


def test_a_requirement_that_takes_all_of_it_in_float32_writes_nothing():
    result = compared(NETWORK, FORMS["int4"](NETWORK), require="error_to_spread<1e-6", fix="fixed.onnx")
    assert "only the reference, with every region in float32" in result.fix.summary
    assert not Path("fixed.onnx").exists()


def test_a_float16_fix_gives_the_block_list():
    case("fp16_epsilon_clamped")
    result = compare("before.onnx", "after.onnx", "inputs.npz", fix="fixed.onnx")
    assert f"node_block_list={result.fix.nodes_in_float32}" in "".join(result.fix.code)
    assert "Not verified" not in result.fix.summary
    again = OnnxModel(onnx.load("before.onnx"))
    again.convert_float_to_float16(keep_io_types=True, node_block_list=result.fix.nodes_in_float32)
    again.topological_sort()
    assert compare("before.onnx", again.model, "inputs.npz").ok
    assert not compare("before.onnx", to_float16(onnx.load("before.onnx")), "inputs.npz").ok


@pytest.mark.parametrize("white", [1, 255])
def test_generated_inputs_follow_the_ranges_inside_and_hide_no_fault(white):
    def network(body="", factor=1):
        return chain(f"a = Abs(x) s = Add(a, x) {body or 'y = MatMul(s, w)'}", "batch,64", w=WEIGHTS["w"] * factor)

    def copy(proto):
        pixels = np.random.default_rng(0).uniform(0, white, (512, 64)).astype(np.float32)
        return quantized(proto, pixels, op_types_to_quantize=["MatMul"])

    assert compare(network(), copy(network())).summary.startswith("converted correctly")
    only_finding(compare(network(), copy(network(factor=1.3))), "weights-differ")


def test_a_range_from_zero_is_excused_only_where_the_sample_has_no_negative_value():
    def network(factor=1):
        return chain("d = Sub(x, c) y = MatMul(d, w)", "batch,64", c=np.float32(0.9), w=WEIGHTS["w"] * factor)

    def copy(proto):
        return quantized(proto, data, op_types_to_quantize=["MatMul"])

    data = np.random.default_rng(0).uniform(1, 2, (512, 64)).astype(np.float32)
    assert compare(network(), copy(network()), {"x": data[:8]}).verdict == "equivalent"
    only_finding(compare(network(), copy(network(1.3)), {"x": data[:8]}), "weights-differ")
    only_finding(compare(network(), copy(network()), {"x": data[:8] - 0.6}), "calibration")


@pytest.mark.parametrize("has_others", [False, True])
def test_a_scale_for_each_channel_before_opset_13(has_others):
    reference = chain("a = MatMul(x, u) y = Add(a, x)", "batch,64", u=WEIGHTS["u"])
    reference.opset_import[0].version = 12
    types = ["MatMul", "Add"] if has_others else ["MatMul"]
    options = {"quant_format": QuantFormat.QOperator, "per_channel": True, "op_types_to_quantize": types}
    candidate = quantized(reference, CALIBRATION, **options)
    assert compared(reference, candidate).ok
    assert not compared(reference, edited(candidate, "u_scale", lambda old: old * 1.3)).ok


def test_an_optimizer_is_not_blamed_for_a_grid_that_only_one_quantized_side_has():
    text = "(float[N,8] x) => (float[N,4] y) { w = DequantizeLinear(codes, k) t = MatMul(x, w) %s }"
    weights = {"codes": np.int8(7 * normal(8, 4) + 40 * normal(8, 1, seed=1).clip(-2, 2)), "k": 0.1}
    grid = "q = QuantizeLinear(t, step, zero) y = DequantizeLinear(q, step, zero)"
    candidate = model(text % grid, step=np.float32(5.5), zero=np.uint8(128), **weights)
    result = compare(model(text % "y = Identity(t)", **weights), candidate, {"x": normal(256, 8)})
    assert result.verdict == "different" and "runtime-optimization" not in [each.cause for each in result.findings]


def test_a_bad_calibration_is_not_called_correct():
    reference, x = chain("y = MatMul(x, w)", "N,8", w=normal(8, 8)), normal(256, 8, seed=1)
    result = compare(reference, quantized(reference, x / 5), {"x": x})
    assert result.findings[0].cause == "calibration" and "correct" not in result.summary
