from pathlib import Path

import numpy as np
import pytest
from helpers import chain, model, normal, to_float16

from onnxparity.graph.load import model_from
from onnxparity.graph.unreached import unreached_constants

pytestmark = pytest.mark.quick

W, V = normal(8, 8), normal(8, 8, seed=1)
TWO_LAYERS = "a = MatMul(x, w)  b = Relu(a)  y = MatMul(b, v)"
CLIPPED = "a = MatMul(x, w)  b = Clip(a, low, top)  y = MatMul(b, v)"


def found(*protos):
    copies = [type(proto).FromString(proto.SerializeToString()) for proto in protos]
    return unreached_constants(*(model_from(proto, Path("model.onnx")).graph for proto in copies))


def clipped(top, w=W, v=V):
    return chain(CLIPPED, w=w, v=v, low=0.0, top=top)


def test_a_bound_is_found_under_other_names():
    renamed = chain("p = MatMul(x, k)  q = Clip(p, lo, hi)  y = MatMul(q, m)", k=W, m=V, lo=0.0, hi=6.0)
    (difference,) = found(clipped(100.0), renamed)
    assert (difference.name, difference.node.label, difference.reference, difference.candidate) == ("hi", "q", 100, 6)


def test_a_bound_is_found_in_a_float16_copy_and_after_a_rewrite():
    assert [each.candidate for each in found(clipped(100.0), to_float16(clipped(6.0)))] == [6]
    unfolded = chain(f"s = Mul(x, k) {CLIPPED.replace('(x,', '(s,')}", k=2.0, w=W / 2, v=V, low=0.0, top=100.0)
    assert [each.name for each in found(unfolded, clipped(6.0))] == ["top"]


def test_one_row_of_a_large_table_is_found():
    table = normal(70_000, 8)
    changed = table.copy()
    changed[61_234] += 1
    text = "(int64[n] ids) => (float[n,8] y) { y = Gather(table, ids) }"
    (difference,) = found(model(text, table=table), model(text, table=changed))
    assert (difference.count, difference.place) == (8, (61_234, 0))


def test_a_weight_in_each_branch_is_found():
    text = """(float[4,8] x, bool c) => (float[4,8] y) { a = Relu(x)
        y = If(c) <then_branch = t () => (float[4,8] p) { p = MatMul(a, w) },
                   else_branch = e () => (float[4,8] r) <float k = {%s}> { r = Mul(a, k) }> }"""
    assert [each.name for each in found(model(text % 2, w=W), model(text % 2, w=V))] == ["w"]
    assert {each.name for each in found(model(text % 2, w=W), model(text % 3, w=V))} == {"w", "k"}


def test_a_threshold_of_a_tree_is_found():
    text = """(float[n,1] x) => (float[n,1] y) { y = ai.onnx.ml.TreeEnsembleRegressor <n_targets = 1,
        nodes_treeids = [0,0,0], nodes_nodeids = [0,1,2], nodes_featureids = [0,0,0], nodes_values = [%s,0.0,0.0],
        nodes_modes = ["BRANCH_LEQ","LEAF","LEAF"], nodes_truenodeids = [1,0,0], nodes_falsenodeids = [2,0,0],
        target_treeids = [0,0], target_nodeids = [1,2], target_ids = [0,0], target_weights = [1.0,2.0]> (x) }"""
    (difference,) = found(model(text % 50.0), model(text % 60.0))
    assert (difference.name, difference.is_attribute, difference.place) == ("nodes_values", True, (0,))


def reshaped(sizes):
    return chain("a = Reshape(x, sizes)  y = Relu(a)", sizes=sizes)


def one_layer(w):
    return chain("y = MatMul(x, w)", w=w)


STEP = np.abs(W).max() / 127
ONES = np.ones(8)
CONV = "(float[1,8,4] x) => (float[1,8,4] y) { %s }"
REWRITES = {
    "a folded normalization": (
        model(
            CONV % "a = Conv(x, w)  y = BatchNormalization(a, s, z, z, o)",
            w=W[..., None],
            s=2 * ONES,
            z=0 * ONES,
            o=ONES,
        ),
        model(CONV % "y = Conv(x, w)", w=2 * W[..., None]),
    ),
    "a scale moved into a weight": (chain("a = Mul(x, k)  y = MatMul(a, w)", k=2.0, w=W), one_layer(2 * W)),
    "a scale moved between weights": (chain(TWO_LAYERS, w=W, v=V), chain(TWO_LAYERS, w=2 * W, v=V / 2)),
    "a scale moved through a bound": (clipped(6.0), clipped(12.0, 2 * W, V / 2)),
    "merged bounds": (
        chain("a = Relu(x)  y = Clip(a, low, top)", low=-1.0, top=6.0),
        chain("y = Clip(x, low, top)", low=0.0, top=6.0),
    ),
    "a reciprocal": (chain("y = Div(x, k)", k=4.0), chain("y = Mul(x, k)", k=0.25)),
    "a transposed weight": (chain("y = Gemm(x, w)", w=W), chain("y = Gemm<transB = 1>(x, w)", w=W.T)),
    "a quantized weight": (
        one_layer(W),
        chain("d = DequantizeLinear(w, s)  y = MatMul(x, d)", w=np.rint(W / STEP).astype(np.int8), s=STEP),
    ),
    "a weight on a grid": (one_layer(W), one_layer(np.rint(W / STEP) * STEP)),
    "sizes spelled differently": (reshaped([4, 8]), reshaped([0, -1])),
    "axes spelled differently": tuple(chain("s = ReduceSum(x, i)  y = Sub(x, s)", i=[axis]) for axis in (1, -1)),
    "a float16 copy": (clipped(1e9), to_float16(clipped(1e9))),
    "float16 and back": (chain("y = Mul(x, k)", k=0.1), chain("y = Mul(x, k)", k=np.float32(np.float16(0.1)))),
}


@pytest.mark.parametrize("name", REWRITES)
def test_a_correct_rewrite_gives_nothing(name):
    assert found(*REWRITES[name]) == found(*REWRITES[name][::-1]) == []


def test_a_weight_whose_data_is_cut_short_gives_nothing():
    damaged = one_layer(V)
    damaged.graph.initializer[0].raw_data = V.tobytes()[:100]
    assert found(one_layer(W), damaged) == []
