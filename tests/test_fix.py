"""--fix: only the faulty regions change, and no model is written that has not passed."""

from pathlib import Path

import numpy as np
import onnx
import onnx.reference
import pytest
import upstream
from helpers import case, chain, model, normal, only_finding, operators, plain_run, run, saved, to_float16
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.quantization import quantize_dynamic
from test_repro import FAULTS

from onnxparity import UsageError, compare


@pytest.mark.parametrize("name", FAULTS)
def test_every_fault_between_two_files(name):
    reference, candidate = case(name)["args"][1:3]
    result = compare(reference, candidate, "inputs.npz", fix="fixed.onnx")
    assert result.fix.path and not result.ok and all(finding.fix.verified for finding in result.findings), result
    onnx.checker.check_model("fixed.onnx", full_check=True)
    assert abs(len(onnx.load("fixed.onnx").graph.node) - len(onnx.load("after.onnx").graph.node)) <= 4
    inputs = dict(np.load("inputs.npz"))
    if reference.endswith("@reference"):
        expected = onnx.reference.ReferenceEvaluator("before.onnx").run(None, inputs)
    else:
        expected = plain_run("before.onnx", inputs)
    np.testing.assert_allclose(plain_run("fixed.onnx", inputs), expected, atol=0.02 if "fp16" in name else 1e-4)


def test_the_other_optimizations_and_the_metadata_stay():
    case("two_faults_among_folds")
    candidate = onnx.load("after.onnx")
    candidate.metadata_props.add(key="labels", value="cat,dog")
    compare("before.onnx", candidate, "inputs.npz", fix="fixed.onnx")
    assert operators("before.onnx").count("BatchNormalization") == 8
    assert operators("fixed.onnx").count("BatchNormalization") == 1
    assert onnx.load("fixed.onnx").metadata_props[-1].value == "cat,dog"


def test_a_fault_that_only_fresh_inputs_show_is_repaired_too():
    reference = chain("a = Relu(x) b = Mul(a, two) y = Add(b, a)", two=2.0)
    candidate = chain("a = Clip(x, zero, six) b = Mul(a, two) y = Add(b, a)", two=2.5, zero=0.0, six=6.0)
    result = compare(reference, candidate, {"x": normal(4, 8)}, search="none", fix="fixed.onnx")
    assert len(result.findings) == 1 and "repaired too" in result.fix.summary
    assert plain_run("fixed.onnx", {"x": np.full((4, 8), 10, np.float32)})[0].max() == 30


@pytest.mark.parametrize(
    "swapped",
    [
        "(float[4] a, float[4] b) => (float[4] s, float[4] d) { e = Exp(a) d = Add(e, b) s = Sub(e, b) }",
        "(float[4] a, float[4] b) => (float[4] s, float[4] d) { e = Exp(b) s = Add(e, a) d = Sub(e, a) }",
    ],
)
def test_names_are_put_in_order(swapped):
    reference = model("(float[4] a, float[4] b) => (float[4] s, float[4] d) { e = Exp(a) s = Add(e, b) d = Sub(e, b) }")
    assert compare(reference, model(swapped), fix="fixed.onnx").findings[0].cause == "names-swapped"
    assert compare(reference, "fixed.onnx").verdict == "identical"


def test_a_node_that_the_candidate_lacks_comes_back_whichever_side_is_the_ruler():
    saved(chain("a = Abs(x) b = Add(a, one) y = Sqrt(b)", one=1.0), "reference.onnx")
    compare("reference.onnx@reference", chain("a = Abs(x) y = Sqrt(a)"), fix="fixed.onnx")
    assert operators("fixed.onnx") == ["Abs", "Add", "Sqrt"]


def test_a_node_with_several_outputs_and_a_shared_weight_come_back_once():
    def built(factor):
        nodes = "a, b = TopK(x, k) m = Mul(a, w) n = Add(a, w)"
        return model(
            f"(float[4,8] x) => (float[4,2] m, float[4,2] n, int64[4,2] b) {{ {nodes} }}", k=[2], w=normal(2) * factor
        )

    candidate = built(2)
    candidate.graph.node[0].attribute.append(onnx.helper.make_attribute("largest", 0))
    compare(built(1), candidate, fix="fixed.onnx")
    assert operators("fixed.onnx") == ["TopK", "Mul", "Add"] and len(onnx.load("fixed.onnx").graph.initializer) == 2


@pytest.mark.parametrize(
    "text",
    [
        "(float[2] x) => (float[2] y, float[2] k) {{ k = Constant<value=float[2]{{1,{}}}>() y = Neg(x) }}",
        '(string[2] x) => (string[2] y) {{ k = Constant<value=string{{"{}"}}>() y = StringConcat(x, k) }}',
    ],
)
def test_constants_that_are_outputs_or_text(text):
    result = compare(model(text.format(2), 20), model(text.format(3), 20), fix="fixed.onnx")
    assert [finding.cause for finding in result.findings] == ["weights-differ"] and result.fix.path


def test_a_node_is_brought_up_to_the_candidates_opset():
    reference = model("(float[4,8] x) => (float[4] y) { y = ReduceSum<axes=[1], keepdims=0>(x) }", 11)
    candidate = model("(float[4,8] x) => (float[4] y) { y = ReduceMax<axes=[1], keepdims=0>(x) }", 17)
    compare(reference, candidate, fix="fixed.onnx")
    assert compare(reference, "fixed.onnx").ok and onnx.load("fixed.onnx").opset_import[0].version == 17


def test_external_weights_stay_external_and_the_inputs_are_spared():
    for name, op in (("reference", "Tanh"), ("candidate", "Erf")):
        proto = chain(f"a = MatMul(x, w) y = {op}(a)", "4,64", w=normal(64, 64))
        onnx.save(proto, f"{name}.onnx", save_as_external_data=True, location=f"{name}.data")
    compare("reference.onnx", "candidate.onnx", fix="fixed.onnx")
    assert Path("fixed.onnx.data").stat().st_size == 4 * 64 * 64 and compare("reference.onnx", "fixed.onnx").ok
    with pytest.raises(UsageError, match="this run reads that file"):
        compare("reference.onnx", "candidate.onnx", fix="candidate.data")
    with pytest.raises(UsageError, match=r"fixed\.onnx\.data: this run reads"):
        compare("reference.onnx", Path("fixed.onnx").rename("renamed.onnx"), fix="fixed.onnx")


def test_a_fix_holds_over_the_steps_of_decoding():
    reference = chain("a = Min(x, top) b = Add(a, k) c = Min(b, far) y = Abs(c)", top=99.0, k=2.0, far=99.0)
    candidate = chain("a = Min(x, top) b = Add(a, k) c = Min(b, far) y = Abs(c)", top=2.5, k=2.0, far=7.0)
    options = {"inputs": {"x": np.ones((4, 8), "f")}, "ranges": {"x": (0, 2)}, "steps": 5, "feedback": {"y": "x"}}
    assert compare(reference, candidate, fix="fixed.onnx", **options).fix.path
    assert compare(reference, "fixed.onnx", **options).ok


@upstream.relies_on("ort_int_reciprocal_mul")
def test_a_setting_is_printed_and_no_model_written():
    outcome = run(*case("ort_int_reciprocal_mul")["args"], "--fix", "fixed.onnx")
    assert outcome.code == 1 and "No model was written" in outcome.text and "DivMulFusion" in outcome.text
    assert not Path("fixed.onnx").exists()


def test_sides_that_agree_get_no_model():
    case("clean_fp16")
    assert compare("before.onnx", "after.onnx", fix="fixed.onnx").fix.path is None and not Path("fixed.onnx").exists()


UNARY = ["Tanh", "Erf", "Sin", "Softsign", "Atan"]


@settings(max_examples=6)
@given(st.lists(st.sampled_from(UNARY), min_size=3, max_size=8), st.data())
def test_any_planted_operator_is_put_right(ops, data):
    def built(ops):
        return chain(
            f"v0 = Neg(x) {' '.join(f'v{i + 1} = {op}(v{i})' for i, op in enumerate(ops))} y = Neg(v{len(ops)})"
        )

    place = data.draw(st.integers(0, len(ops) - 1))
    compare(built(ops), built([*ops[:place], "Cos", *ops[place + 1 :]]), fix="fixed.onnx")
    assert operators("fixed.onnx") == ["Neg", *ops, "Neg"]


def layers(outlier=1.0):
    weights = {f"w{index}": normal(64, 64, seed=index) / 8 for index in range(6)}
    weights["w3"][5, 7] *= outlier
    body = " ".join(f"m{index} = MatMul(t{index}, w{index}) t{index + 1} = Tanh(m{index})" for index in range(6))
    return chain(f"t0 = Neg(x) {body} y = Neg(t6)", "batch,64", **weights)


def test_the_error_of_a_quantized_model_is_told_ranked_and_cut():
    quantize_dynamic(saved(layers(outlier=300), "float.onnx"), "int8.onnx")
    inputs = {"x": normal(32, 64, seed=9)}
    (expected,), (actual,) = (plain_run(path, inputs) for path in ("float.onnx", "int8.onnx"))
    result = compare("float.onnx", "int8.onnx", inputs, task="classify", require="top1>=0.5", html="page.html")
    (accuracy,), first = result.precision.outputs, result.precision.shares[0]
    assert result.verdict == "equivalent" and first.reference_nodes == ["m3"] and first.share > 0.5
    assert accuracy.max_error == pytest.approx(np.abs(actual - expected).max())
    assert accuracy.top1 == np.mean(actual.argmax(-1) == expected.argmax(-1))
    assert accuracy.cosine == pytest.approx(
        np.vdot(actual, expected) / np.linalg.norm(actual) / np.linalg.norm(expected)
    )

    atol = accuracy.max_error / 3
    assert compare("float.onnx", "int8.onnx", inputs, atol=atol, fix="fixed.onnx").fix.path
    assert np.abs(plain_run("fixed.onnx", inputs)[0] - expected).max() <= atol
    assert operators("fixed.onnx").count("MatMulInteger") >= 4


def test_a_float16_model_meets_a_budget_with_no_casts_between_widened_regions():
    reference = chain("a = Tanh(x) b = Mul(a, big) c = Add(b, big) d = Sin(c) e = Tanh(d) y = Atan(e)", big=100.3)
    saved(to_float16(reference), "half.onnx")
    result = compare(reference, "half.onnx@reference", {"x": normal(4, 8)}, atol=0.002, fix="fixed.onnx")
    assert result.fix.path and result.findings[0].fix.verified, result
    assert compare(reference, "fixed.onnx@reference", {"x": normal(4, 8)}, atol=0.002).ok
    assert 0 < operators("fixed.onnx").count("Cast") <= 2


def test_the_reference_is_not_handed_back():
    quantize_dynamic(saved(layers(), "float.onnx"), "int8.onnx")
    result = compare("float.onnx", "int8.onnx", atol=1e-5, fix="fixed.onnx")
    assert "only the reference" in result.fix.summary and not Path("fixed.onnx").exists()


def test_a_fix_that_leaves_another_difference_is_still_searched():
    """Only a graph that is the reference's again can do without the search."""
    reference = chain("h = Mul(x, k) y = Min(h, top)", k=2.0, top=1e9)
    result = compare(reference, chain("h = Mul(x, k) y = Min(h, top)", k=3.0, top=12.0), normal(4, 8))
    assert not only_finding(result, "weights-differ").fix.verified
    result = compare(reference, chain("h = Mul(x, k) y = Min(h, top)", k=3.0, top=1e9), normal(4, 8))
    assert only_finding(result, "weights-differ").fix.verified
