"""Which value of one graph is paired with which of the other."""

import numpy as np
import pytest
import rewrites
from helpers import chain, normal, quantized, to_float16, trial_of
from onnxruntime.quantization import QuantFormat, QuantType

from onnxparity.evidence.structure.align import align
from onnxparity.evidence.structure.alignment import LinkKind

pytestmark = pytest.mark.quick

X = normal(16, 8)
W = normal(8, 8, seed=1)


def links_of(reference, candidate, x=X):
    with trial_of(reference, candidate, {"x": x}) as trial:
        return {name: (link.traced, link.kind) for name, link in align(*trial.runs).items()}


def built(body, **weights):
    return chain(body, "16,8", w=W, b=normal(8, seed=2), k=0.5, **weights)


def test_the_same_nodes_pair_by_structure_under_other_names():
    links = links_of(built("a = Sin(x) c = MatMul(a, w) y = Tanh(c)"), built("p = Sin(x) q = MatMul(p, w) y = Tanh(q)"))
    assert links == {own: (theirs, LinkKind.SAME) for own, theirs in zip("xpqy", "xacy", strict=True)}


def test_a_fused_node_pairs_by_value_with_the_last_that_it_replaces():
    links = links_of(built("h = MatMul(x, w) a = Add(h, b) y = Tanh(a)"), built("g = Gemm(x, w, b) y = Tanh(g)"))
    assert links["g"] == ("a", LinkKind.VALUE)


def test_values_between_two_rewrites_that_undo_each_other_stay_unpaired():
    before, after = "h = MatMul(x, w) m = Mul(h, k) y = Tanh(m)", "s = Mul(x, k) g = MatMul(s, w) y = Tanh(g)"
    links = links_of(built(before), built(after))
    assert "s" not in links and links["g"][0] == "m"


def test_pairing_goes_on_after_a_fault():
    body = "a = {}(x) c = MatMul(a, w) d = Sin(c) e = Add(d, b) y = Tanh(e)"
    links = links_of(built(body.format("Relu")), built(body.format("Cos")))
    assert links["a"] == ("a", LinkKind.RESYNC) and all(links[name] == (name, LinkKind.SAME) for name in "cdey")


def test_float16_values_pair_with_their_originals():
    proto = built("a = Sin(x) c = MatMul(a, w) d = Add(c, b) y = Tanh(d)")
    links = links_of(proto, to_float16(proto))
    assert all(links[name] == (name, LinkKind.ALIKE) for name in "acd")


def residual_stack(depth=6):
    layers = " ".join(f"m{i} = MatMul(t{i}, w{i}) g{i} = Tanh(m{i}) t{i + 1} = Add(t{i}, g{i})" for i in range(depth))
    weights = {f"w{i}": W / 30 + normal(8, 8, seed=i) / 3000 for i in range(depth)}
    return chain(f"t0 = Neg(x) {layers} y = Neg(t{depth})", "16,8", **weights)


@pytest.mark.parametrize("loudness", [1, 8], ids=["in range", "clipped"])
@pytest.mark.parametrize("layout", [QuantFormat.QDQ, QuantFormat.QOperator], ids=str)
def test_like_layers_of_a_static_model_pair_with_their_own(layout, loudness):
    int8 = quantized(residual_stack(), X, quant_format=layout, op_types_to_quantize=["MatMul"])
    links = links_of(residual_stack(), int8, loudness * X)
    assert all(links[f"g{i}"][0] == f"g{i}" and links[f"t{i + 1}"][0] == f"t{i + 1}" for i in range(6)), links


def test_like_layers_of_a_dynamic_model_pair_with_their_own():
    links = links_of(residual_stack(), rewrites.dynamic_int8(residual_stack(), weight_type=QuantType.QUInt8))
    assert all(links[f"m{i}"][0] == f"m{i}" for i in range(6)), links


def test_an_integer_product_does_not_pass_for_itself_with_a_small_bias():
    proto = chain("c = Conv(x, w, b) y = Tanh(c)", "2,4,4,4", w=normal(4, 4, 1, 1), b=np.full(4, 0.01))
    links = links_of(proto, rewrites.dynamic_int8(proto, weight_type=QuantType.QUInt8), normal(2, 4, 4, 4))
    assert [own for own, (theirs, _) in links.items() if theirs == "c"] == ["c"]
