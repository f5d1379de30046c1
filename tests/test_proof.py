"""A float16 or quantized pair is proved once, and a few samples are audited. No fault may slip through for that."""

from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import rewrites
from helpers import case, chain, model, normal, only_finding, quantized, saved, to_float16
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper
from onnxruntime.quantization import QuantFormat, QuantType
from planting import FLOAT_KINDS, STORED_KINDS, plant, plant_in_store

from onnxparity import compare
from onnxparity.evidence.proof.matching import prove
from onnxparity.graph.load import load_model
from onnxparity.graph.quantization import in_qdq_form
from onnxparity.workers.process import Worker

WIDTH = 64
WEIGHTS = {name: normal(WIDTH, WIDTH, seed=seed) / 8 for seed, name in enumerate("uvw")}
BODY = """
    a = Gemm<transB=1>(x, u, bias) r = Relu(a) b = MatMul(r, v) s = Add(b, x)
    square = Mul(s, s) mean = ReduceMean<axes=[1]>(square) safe = Add(mean, epsilon) root = Sqrt(safe)
    unit = Div(s, root) y = MatMul(unit, w)
"""
network = partial(chain, shape=f"batch,{WIDTH}", bias=normal(WIDTH) / 4, epsilon=1e-4, **WEIGHTS)
NETWORK = network(BODY)
CONVOLUTIONS = model(
    """(float[batch,3,8,8] x) => (float[batch,8] y) {
        a = Conv<pads=[1,1,1,1]>(x, u, bias) r = Clip(a, low, high) p = MaxPool<kernel_shape=[2,2]>(r)
        b = Conv(p, v) g = GlobalAveragePool(b) y = Flatten(g)
    }""",
    u=normal(8, 3, 3, 3) / 3,
    v=normal(8, 8, 3, 3, seed=1) / 8,
    bias=normal(8),
    low=0.0,
    high=6.0,
)
PRODUCTS = {"op_types_to_quantize": ["Gemm", "MatMul", "Relu"]}
SIGNED = {"activation_type": QuantType.QInt8, "weight_type": QuantType.QInt8, "reduce_range": True}
FORMS = {
    "qdq": lambda proto, x: quantized(proto, x, per_channel=True, **PRODUCTS),
    "all nodes": lambda proto, x: quantized(proto, x),
    "signed": lambda proto, x: quantized(proto, x, per_channel=True, **SIGNED),
    "qoperator": lambda proto, x: quantized(proto, x, quant_format=QuantFormat.QOperator),
    "dynamic": lambda proto, _: rewrites.dynamic_int8(proto, per_channel=proto is NETWORK, **_weights_for(proto)),
    "int4": lambda proto, _: rewrites.int4(proto),
    "float16": lambda proto, _: to_float16(proto),
}
X = {"x": normal(48, WIDTH, seed=6)}


def _weights_for(proto):
    return {"reduce_range": True} if proto is NETWORK else {"weight_type": QuantType.QUInt8}


@cache
def copy_in(form):
    return FORMS[form](NETWORK, normal(512, WIDTH, seed=5))


def edited(proto, changes):
    copy = onnx.ModelProto.FromString(proto.SerializeToString())
    tensors = {each.name: each for each in copy.graph.initializer}
    for name, change in changes.items():
        array = numpy_helper.to_array(tensors[name])
        tensors[name].CopyFrom(numpy_helper.from_array(np.asarray(change(array), array.dtype, order="C"), name))
    return copy


def times(factor):
    return lambda array: array * factor


def proof_of(reference, candidate):
    ours, theirs = (load_model(Path(saved(*each))).graph for each in ((reference, "a.onnx"), (candidate, "b.onnx")))
    return prove(ours, in_qdq_form(theirs), {"x": "x"}, [("y", "y")])


def told(result):
    return " ".join(result.notes)


@pytest.fixture
def sessions(monkeypatch):
    """Lists the sessions that the workers open."""
    opened, call = [], Worker.call

    def counting(worker, method, *arguments, **keywords):
        opened.extend([keywords["key"]] if method == "open" else [])
        return call(worker, method, *arguments, **keywords)

    monkeypatch.setattr(Worker, "call", counting)
    return opened


@pytest.mark.quick
@pytest.mark.parametrize("form", FORMS)
def test_what_the_converters_make_is_proved(form):
    assert proof_of(NETWORK, copy_in(form)).is_complete
    if form != "int4":
        assert proof_of(CONVOLUTIONS, FORMS[form](CONVOLUTIONS, normal(64, 3, 8, 8))).is_complete


@pytest.mark.parametrize("samples", [4, 400])
@pytest.mark.parametrize("form", ["qdq", "signed", "qoperator", "dynamic", "float16"])
def test_a_healthy_pair_opens_at_most_ten_sessions(form, samples, sessions):
    result = compare(NETWORK, copy_in(form), [{"x": normal(8, WIDTH, seed=10 + seed)} for seed in range(samples)])
    assert result.verdict == "equivalent" and not result.notes and result.coverage.variations
    assert 2 < len(sessions) <= 10 and result.coverage.audited <= 2 + samples // 20


@settings(max_examples=30)
@given(
    st.sampled_from(["qdq", "qoperator", "dynamic", "int4"]), st.sampled_from(sorted(STORED_KINDS)), st.integers(0, 999)
)
def test_no_fault_in_a_stored_weight_is_proved(form, kind, seed):
    faulty = edited(copy_in(form), {})
    if plant_in_store(faulty, "v", kind, np.random.default_rng(seed), strength=2):
        assert not proof_of(NETWORK, faulty).is_complete


@settings(max_examples=30)
@given(st.sampled_from(["float16", "dynamic", "qdq"]), st.sampled_from(sorted(FLOAT_KINDS)), st.integers(0, 999))
def test_no_fault_that_moves_an_output_is_proved(form, kind, seed):
    faulty = edited(NETWORK, {})
    if not plant(faulty, kind, np.random.default_rng(seed)):
        return
    right, wrong = (
        onnxruntime.InferenceSession(each.SerializeToString()).run(None, X)[0] for each in (NETWORK, faulty)
    )
    if right.shape == wrong.shape and 0.05 < np.std(wrong - right) / np.std(right) < np.inf:
        assert not proof_of(NETWORK, FORMS[form](faulty, X["x"])).is_complete


@pytest.mark.quick
@pytest.mark.parametrize(
    ("form", "changes"),
    [
        ("qdq", {"v_scale": times(1.1)}),
        ("dynamic", {"v_scale": times(1.1)}),
        ("qdq", {"v_quantized": np.transpose}),
        ("dynamic", {"v_quantized": np.transpose}),
        ("float16", {"v": np.transpose}),
    ],
)
def test_a_wrong_weight_is_a_finding(form, changes):
    found = only_finding(compare(NETWORK, edited(copy_in(form), changes), X, search="none"), "weights-differ")
    assert found.reference_nodes == ["b"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("form", "changes", "named"),
    [
        ("float16", {"v": times(1.003)}, "MatMul b"),
        ("float16", {"epsilon": times(2)}, "Add safe"),
        ("dynamic", {"epsilon": times(10)}, "Add safe"),
    ],
)
def test_a_slightly_other_constant_is_told(form, changes, named):
    result = compare(NETWORK, edited(copy_in(form), changes), X, search="none")
    assert named in told(result) or [named.split()[1]] in [each.reference_nodes for each in result.findings], result


@pytest.mark.quick
@pytest.mark.parametrize(("factor", "word"), [(0.25, "narrowly"), (8, "widely")])
def test_a_range_that_is_far_off_is_told(factor, word):
    reference = chain("a = MatMul(x, u) b = MatMul(a, v) y = Add(b, loud)", "48,64", loud=normal(48, 64) * 8, **WEIGHTS)
    healthy = quantized(reference, *(normal(48, 64, seed=seed) for seed in range(8)), op_types_to_quantize=["MatMul"])
    assert not compare(reference, healthy, X, search="none").notes
    result = compare(reference, edited(healthy, {"b_scale": times(factor)}), X, search="none")
    assert f'too {word} for these inputs: "b"' in told(result) or only_finding(result, "calibration")


@pytest.mark.parametrize("form", ["qdq", "dynamic"])
def test_a_fused_kernel_that_loses_channels_is_a_finding(form, unruly):
    side = f"{saved(copy_in(form), 'copy.onnx')}@skewed:of=v_scale,by=1e-6,channels=4"
    found = only_finding(compare(NETWORK, side, X, search="none"), "runtime-optimization")
    assert found.at_fault == "candidate" and found.candidate_nodes[0].startswith("b") and found.fix.verified


@pytest.mark.parametrize(
    ("form", "skew"), [("qdq", "v_scale,by=1.05"), ("dynamic", "v_scale,by=1.05"), ("float16", "v,by=1.01")]
)
def test_a_fused_kernel_that_is_slightly_off_is_told(form, skew, unruly):
    result = compare(NETWORK, f"{saved(copy_in(form), 'copy.onnx')}@skewed:of={skew}", X, search="none")
    assert "off from plain arithmetic" in told(result) or only_finding(result, "runtime-optimization")
    assert not compare(NETWORK, "copy.onnx@skewed:of=v,by=1", X, search="none").notes


def test_a_sum_that_wraps_is_repaired_and_no_alarm_without_the_fused_kernel():
    case("fused_int32_sum_wraps")
    found = only_finding(compare("before.onnx", "after.onnx", "inputs.npz", fix="fixed.onnx"), "runtime-kernel")
    assert "wraps around" in found.summary and compare("before.onnx", "fixed.onnx", "inputs.npz").ok
    assert compare("before.onnx", "after.onnx@ort:opt=none", "inputs.npz").ok


def test_a_float16_norm_that_overflows_is_a_finding():
    result = compare(NETWORK, copy_in("float16"), {"x": 200 * X["x"]}, search="none")
    assert result.coverage.float16 == "as-written" and only_finding(result, "precision")


def test_only_what_is_open_is_replayed():
    rewritten = network(BODY.replace("unit = Div(s, root)", "inverse = Reciprocal(root) unit = Mul(s, inverse)"))
    samples = [{"x": normal(8, WIDTH, seed=seed)} for seed in range(40)]
    result = compare(NETWORK, to_float16(rewritten), samples, search="none")
    proved, operations = result.coverage.proved
    assert result.ok and 2 <= operations - proved <= 3 and result.coverage.audited == 4
    assert len(compare(NETWORK, to_float16(rewritten), samples[0], search="none", html="page.html").profile) > len(
        result.profile
    )


@settings(max_examples=12)
@given(st.sampled_from(["float16", "dynamic", "qdq"]), st.integers(0, 59), st.integers(0, 7))
def test_a_fault_that_only_one_of_many_samples_shows_is_found(form, place, column):
    """The candidate has a Clip, which one value of one sample exceeds. Its other errors are rounding."""
    text = "(float[N,8] x) => (float[N,8] y) { %s y = MatMul(c, w) }"
    weights = {"w": normal(8, 8), "top": 3.0}
    reference, faulty = (model(text % first, **weights) for first in ("c = Identity(x)", "c = Min(x, top)"))
    rows = np.clip(normal(60, 8, seed=1), -2.9, 2.9)
    candidate = FORMS[form](faulty, np.concatenate([rows, 3 * rows[:8]]))
    assert compare(reference, candidate, [{"x": row[None]} for row in rows], search="none").ok
    rows[place, column] = 5
    result = compare(reference, candidate, [{"x": row[None]} for row in rows], search="none")
    assert result.verdict == "different" and np.array_equal(result.failing_input["x"], rows[[place]])


def test_a_quiet_column_that_is_wrong_on_one_sample_stands_out():
    text = "(float[1,2] x) => (float[1,2] y) { %s y = Mul(c, units) }"
    weights = {"units": np.float32([1e4, 1]), "top": np.float32([9, 3])}
    reference, faulty = (model(text % first, **weights) for first in ("c = Identity(x)", "c = Min(x, top)"))
    rows = np.clip(normal(200, 2), -2.9, 2.9)
    rows[150, 1] = 3.3
    assert compare(reference, to_float16(faulty), [{"x": row[None]} for row in rows], search="none").exit_code == 1


@pytest.mark.parametrize(("stored", "is_proved"), [(10152, True), (10000, False), (10400, False)])
def test_a_weight_that_float16_can_hold_may_not_be_clamped(stored, is_proved):
    reference = chain("y = Add(x, b)", "4,16", b=np.full(16, 10150.0))
    assert proof_of(reference, edited(to_float16(reference), {"b": lambda b: 0 * b + stored})).is_complete == is_proved


def in_blocks(weight, scales):
    """The matrix in int8, with one of these scales for each 16 rows of each column."""
    integers = np.round(weight / np.repeat(scales, 16, 0)).astype(np.int8)
    body = "w = DequantizeLinear<axis=0, block_size=16>(q, scales) y = MatMul(x, w)"
    return chain(body, "batch,64", 21, q=integers, scales=scales)


@pytest.mark.parametrize("place", [np.s_[1, 3], np.s_[:, 3]], ids=["a block", "a channel"])
def test_a_scale_that_is_far_too_large_excuses_no_weight(place):
    weight = WEIGHTS["w"]
    reference, scales = (
        chain("y = MatMul(x, w)", "batch,64", 21, w=weight),
        np.abs(weight).reshape(4, 16, 64).max(1) / 127,
    )
    assert proof_of(reference, in_blocks(weight, scales)).is_complete
    scales[place] *= 200
    assert only_finding(compare(reference, in_blocks(weight, scales), X, search="none"), "weights-differ")
