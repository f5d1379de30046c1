import pytest
import upstream
from helpers import CASES, chain, model, normal, only_finding, saved, to_float16

from onnxparity import check, compare

pytestmark = pytest.mark.quick

X = {"x": normal(4, 8)}


def test_the_birthplace_of_a_nan_that_reaches_an_output():
    body = "masked = Sqrt(x) bad = IsNaN(masked) safe = Where(bad, x, masked) born = Log(safe) y = Sin(born)"
    result = check(chain(body), X)
    assert result.exit_code == 1 and "a NaN, born at Log born" in result.summary


def test_an_overflow_is_a_finding_whether_the_cpu_hides_it_or_not():
    folder = CASES / "graphs/fp16_square_overflow"
    assert "n11" in only_finding(check(folder / "after.onnx", folder / "inputs.npz"), "precision").candidate_nodes
    result = check(folder / "after.onnx", folder / "inputs.npz", float16="as-run")
    assert result.ok and any(note.startswith("Warning: The result of Pow n11") for note in result.notes)
    path = saved(to_float16(chain("a = Mul(x, s) q = Mul(a, a) y = Sqrt(q)", s=300.0)), "model.onnx")
    assert only_finding(check(f"{path}@reference", X), "precision").candidate_nodes == ["q"]
    assert not check(CASES / "graphs/clean_fp16/after.onnx").notes


@upstream.relies_on("ort_int_reciprocal_mul")
def test_an_optimizer_fault_is_told_of_one_model():
    folder = CASES / "runtimes/ort_int_reciprocal_mul"
    finding = only_finding(check(folder / "model.onnx", folder / "inputs.npz"), "runtime-optimization")
    assert (finding.candidate_nodes, finding.reference_nodes, finding.passes) == (["n17", "n18"], [], ["DivMulFusion"])


def test_an_axis_that_works_at_one_size_only():
    result = check(chain("flat = Reshape(x, to) y = Sin(flat)", "4,length", to=[4, 8]), X)
    assert result.verdict == "crashed" and result.findings[0].candidate_nodes == ["flat"]
    assert result.failing_input["x"].shape != (4, 8)


def test_a_size_that_a_weight_sets_is_a_note():
    result = check(chain("y = Add(x, positions)", "4,length", positions=normal(8)), X)
    assert result.ok and "a weight's shape sets the size" in result.notes[0]


def test_axes_that_must_move_together_under_two_names():
    result = check(model("(float[2,n] a, float[2,m] b) => (float[4,n] y) { y = Concat<axis=0>(a, b) }"))
    assert result.ok and "names differently" in result.notes[0]


NOISY = "noise = RandomNormalLike(x) scaled = Mul(noise, s) y = Add(x, scaled)"


def test_random_models_get_the_same_draws():
    path = saved(chain(NOISY, "batch,8", s=0.5), "model.onnx")
    for result in (check(path), compare(path, f"{path}@reference"), compare(path, f"{path}@openvino")):
        assert result.ok and "random by design" in result.notes[0], result
    assert only_finding(compare(path, chain(NOISY, "batch,8", s=0.6)), "weights-differ").candidate_nodes == ["scaled"]


def test_draws_that_cannot_be_shared_are_inconclusive():
    result = compare(chain(NOISY, s=0.5), chain("y = Abs(x)"))
    assert (result.verdict, result.exit_code) == ("inconclusive", 3) and "an input of the model" in result.summary
    assert check(chain(NOISY, opset=9, s=0.5)).verdict == "inconclusive"


def test_outputs_that_are_never_numbers_are_inconclusive():
    body = "a = Exp(x) n = Neg(a) m = Sub(n, s) y = Sqrt(m)"
    assert compare(chain(body, s=1.0), chain(body, s=2.0)).verdict == "inconclusive"


def test_a_dropout_that_an_input_switches_on_is_inconclusive():
    path = saved(model("(float[4,8] x, bool on) => (float[4,8] y) { y = Dropout(x, p, on) }", p=0.5), "model.onnx")
    assert compare(f"{path}@reference", path, X | {"on": True}).verdict == "inconclusive"
    assert compare(f"{path}@reference", path, X | {"on": False}, search="none").ok
