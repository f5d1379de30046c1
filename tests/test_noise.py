"""The noise model: an allowance covers the true rounding, and is not much wider."""

import numpy as np
import pytest
import rewrites
from helpers import chain, model, normal, quantized, saved, to_float16, trial_of
from hypothesis import given
from hypothesis import strategies as st
from onnxruntime.quantization import QuantFormat, QuantType

from onnxparity import compare
from onnxparity.evidence.rounding.allowance import Allowance
from onnxparity.evidence.rounding.float64 import in_float64
from onnxparity.evidence.rounding.model import noise_model
from onnxparity.findings import Signal
from onnxparity.graph.quantization import grids, in_qdq_form, unrounded
from onnxparity.policy import LIMIT
from onnxparity.tensors.distance import signal_of

pytestmark = pytest.mark.quick

W = normal(256, 256, seed=1) / 16
X = normal(32, 256)
FUNCTIONS = {
    "y = MatMul(x, w)": lambda x: x @ W,
    "h = MatMul(x, w) y = Tanh(h)": lambda x: np.tanh(x @ W),
    "y = Softmax(x)": lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
    "a = Add(x, big) y = Sub(a, big)": lambda x: x,
}


@pytest.mark.parametrize("body", FUNCTIONS)
def test_the_measured_noise_is_that_of_float32(body):
    proto = chain(body, "32,256", w=W, big=1000.0)
    true = FUNCTIONS[body](X.astype("d"))
    with trial_of(proto, proto, {"x": X}) as trial:
        run, allowance = trial.reference, noise_model(trial).own()
        assert LIMIT / 100 < allowance.score({"y": true}) < LIMIT / 2
        np.testing.assert_allclose(in_float64(run.engine, run.graph, run.trace().values)["y"], true, atol=1e-11)


CONVERSIONS = {
    "float16": to_float16,
    "static": lambda proto: quantized(proto, X),
    "dynamic": lambda proto: rewrites.dynamic_int8(proto, weight_type=QuantType.QUInt8),
}


@pytest.mark.parametrize("form", CONVERSIONS)
def test_a_declared_precision_earns_its_own_error_and_not_twenty_times_that(form):
    proto = chain("h = MatMul(x, w) t = Tanh(h) y = MatMul(t, w)", "32,256", w=W)
    with trial_of(proto, CONVERSIONS[form](proto), {"x": X}) as trial:
        noise, expected, actual = noise_model(trial), trial.reference.outputs["y"], trial.candidate.outputs["y"]
        assert noise.declared().score({"y": actual}) < 1 and not noise.own().admits({"y": actual})
        assert not noise.declared().admits({"y": expected + 20 * (actual - expected)})


def test_a_large_element_does_not_excuse_a_small_one():
    proto = chain("y = Exp(x)", "32,256")
    with trial_of(proto, proto, {"x": 8 * X}) as trial:
        spoiled = trial.reference.outputs["y"].copy()
        spoiled.flat[spoiled.argmin()] *= 1.01
        assert not noise_model(trial).own().admits({"y": spoiled})


def test_a_choice_is_held_in_the_allowance_and_flips_only_to_a_class_that_ties():
    proto = model("(float[4,8] x) => (int64[4,1] y) { h = Mul(x, k) y = ArgMax<axis=1>(h) }", k=0.3)
    x = np.tile(np.float32([0.7, 0.7, 0.1, 0, 0, 0, 0, 0]), (4, 1))
    with trial_of(proto, proto, {"x": x}) as trial:
        assert not noise_model(trial).own().admits({"y": trial.reference.outputs["y"] + 1})
    for label, verdict in ((1, "equivalent"), (2, "different"), (9999, "different")):
        np.savez("answer.npz", x=x, y=np.full((4, 1), label))
        assert compare(proto, "answer.npz").verdict == verdict


def test_an_experiment_must_remove_most_of_the_error():
    zeros = np.zeros(100, "f")
    allowance = Allowance({"y": zeros}, {"y": np.ones(100, "f")})
    assert allowance.admits({"y": zeros + 3.9}) and not allowance.confirms_fix({"y": zeros + 4.1}, {"y": zeros + 3.9})
    assert allowance.confirms_fix({"y": zeros + 4.1}, {"y": zeros + 1})


def test_many_small_errors_are_not_admitted_for_being_spread_out():
    zeros = np.zeros(400, "f")
    allowance = Allowance({"y": zeros}, {"y": np.ones(400, "f")})
    one_peak = np.where(np.arange(400) == 0, np.float32(15), 0)
    assert allowance.admits_overall({"y": one_peak}) and not allowance.admits({"y": one_peak})
    assert not allowance.admits_overall({"y": one_peak + 1})


@pytest.mark.parametrize("per_channel", [False, True])
def test_qoperator_nodes_spelled_out_compute_the_same(per_channel):
    body = """c = Conv<pads=[1,1,1,1]>(x, w, b) s = Sigmoid(c) a = Add(s, x) l = LeakyRelu(a) m = Mul(l, s)
        j = Concat<axis=1>(m, a) p = GlobalAveragePool(j) f = Flatten(p) g = Gemm<transB=1>(f, v, b) y = Softmax(g)"""
    proto = model(
        f"(float[2,4,8,8] x) => (float[2,4] y) {{ {body} }}", w=normal(4, 4, 3, 3), b=normal(4), v=normal(4, 8)
    )
    x = normal(2, 4, 8, 8)
    int8 = saved(quantized(proto, x, quant_format=QuantFormat.QOperator, per_channel=per_channel), "int8.onnx")
    with trial_of(int8, int8, {"x": x}) as trial:
        run = trial.candidate
        spelled = in_qdq_form(run.graph)
        assert not [node for node in spelled.nodes if node.op.startswith(("QLinear", "QGemm"))]
        np.testing.assert_allclose(run.engine.unoptimized().run(spelled, run.feeds)["y"], run.outputs["y"], atol=0.01)


@pytest.mark.parametrize("form", ["static", "dynamic"])
def test_unrounded_grids_leave_only_the_error_of_the_weights(form):
    proto = chain("y = MatMul(x, w)", "32,256", w=np.sign(W) / 16)
    with trial_of(proto, CONVERSIONS[form](proto), {"x": X}) as trial:
        run, expected = trial.candidate, trial.reference.outputs["y"]
        graph = unrounded(run.graph, list(grids(run.graph, run.trace().values)))
        result = run.engine.unoptimized().run(graph, run.feeds)["y"]
        weights = run.graph.constants["w_quantized"].array().astype("f") - run.graph.constants["w_zero_point"].array()
        exact = X @ weights * run.graph.constants["w_scale"].array()
        assert np.median(np.abs(result - exact)) < 1e-5 < np.median(np.abs(run.outputs["y"] - expected))


@given(st.integers(0, 1000), st.lists(st.integers(1, 40), min_size=2, max_size=5), st.floats(-1e3, 1e3))
def test_signals_add_up_to_that_of_all_samples(seed, sizes, offset):
    rng = np.random.default_rng(seed)
    parts = [(rng.normal(offset, 1, size), rng.normal(0, 0.1, size)) for size in sizes]
    total = sum((signal_of(right, right + error) for right, error in parts), Signal())
    whole = signal_of(*(np.concatenate(each) for each in zip(*((a, a + b) for a, b in parts), strict=True)))
    assert total.error_to_spread == pytest.approx(whole.error_to_spread)


def test_the_spread_is_the_deviation_or_else_the_magnitude():
    values = normal(1000).astype("d") + 50
    assert signal_of(values, values + 0.1).error_to_spread == pytest.approx(0.1 / values.std())
    assert signal_of(np.full(100, 5.0), np.full(100, 5.1)).error_to_spread == pytest.approx(0.02)
    assert signal_of(np.array([5.0, 5.001]), np.array([5.1, 5.1])).error_to_spread == pytest.approx(0.02, 0.01)
    assert signal_of(np.zeros(9), np.full(9, 1e-9)).error_to_spread == np.inf


def test_only_a_sentinel_that_both_sides_hold_is_left_out():
    values = np.append(normal(99), 1e9)
    assert signal_of(values, values).count == 99 and signal_of(values, values / 2).count == 100
    heavy_tail = np.exp(8 * normal(1000).astype("d"))
    assert signal_of(heavy_tail, heavy_tail).count == 1000
