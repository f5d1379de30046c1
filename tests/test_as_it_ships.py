"""What a CPU, one step or a name would hide: float16 as it is written, a state that drifts, and padding."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import case, chain, model, normal, only_finding, saved, swept, to_float16, trial_of
from onnx.reference import ReferenceEvaluator

from onnxparity import check, compare
from onnxparity.evidence.as_written import as_written

pytestmark = pytest.mark.quick

NORM = "s = Mul(x, x) m = ReduceMean<axes=[1]>(s) r = Sqrt(m) y = Div(x, r)"


def norm_and_inputs(largest):
    x = normal(16, 8)
    return chain(NORM, "n,8"), {"x": x * np.float32(largest / np.abs(x).max())}


def test_as_written_gives_the_bits_of_an_evaluator_that_computes_in_float16():
    reference, inputs = chain("a = Mul(x, k) b = Add(a, x) c = Neg(b) y = Div(c, j)", k=0.3, j=1.7), {"x": normal(4, 8)}
    (expected,) = ReferenceEvaluator(half := to_float16(reference)).run(None, inputs)
    with trial_of(reference, half, inputs) as trial:
        assert np.array_equal(as_written(trial).candidate.outputs["y"], expected)


@pytest.mark.parametrize("runtime", ["", "@openvino"])
def test_an_overflow_that_a_cpu_hides_fails_unless_it_is_left_out(runtime):
    reference, inputs = norm_and_inputs(400)
    half = saved(to_float16(reference), "half.onnx") + runtime
    found = only_finding(compare(reference, half, inputs), "precision")
    assert found.candidate_nodes == ["s"] and found.evidence.kind == "overflow" and found.fix.verified
    as_run = compare(reference, half, inputs, float16="as-run", search="none")
    assert as_run.ok and "only as it runs" in str(as_run)


def test_check_a_sweep_and_a_fix_judge_float16_as_it_is_written_too():
    reference, inputs = norm_and_inputs(400)
    half = to_float16(reference)
    assert only_finding(check(half, inputs), "precision").candidate_nodes == ["s"]
    assert swept(reference, half, [inputs])[0]["exit"] == 1
    assert swept(reference, half, [inputs], "--float16", "as-run")[0]["exit"] == 0
    assert compare(reference, half, inputs, fix="fixed.onnx").fix.path
    (fixed,) = ReferenceEvaluator("fixed.onnx").run(None, inputs)
    assert np.allclose(fixed, ReferenceEvaluator(reference).run(None, inputs)[0], atol=0.01)


def test_an_overflow_inside_a_branch_is_not_hidden():
    body = NORM.replace("x", "h").replace("y =", "t =").replace("ahes", "axes")
    text = """(float[16,8] x, bool go) => (float[16,8] y) {{ h = Cast<to={code}>(x)
        z = If(go) <then_branch = a () => ({name}[16,8] t) {{ {body} }}, else_branch = b () => ({name}[16,8] e) {{ e = Neg(h) }}>
        y = Cast<to=1>(z) }}"""  # noqa: E501
    reference, half = (
        model(text.format(code=code, name=name, body=body)) for code, name in ((1, "float"), (10, "float16"))
    )
    small, large = (norm_and_inputs(largest)[1] | {"go": np.array(True)} for largest in (4, 400))
    assert compare(reference, half, small, search="none").ok and not compare(reference, half, large, search="none").ok


def test_an_overflow_only_on_scaled_inputs_is_a_note_that_excuses_no_fault():
    reference, inputs = norm_and_inputs(100)
    result = compare(reference, to_float16(reference), inputs)
    assert result.ok and "out of range" in {each.reason for each in result.coverage.set_aside}
    assert any("6.55 times below" in note for note in result.notes), result
    capped = chain(
        f"c = Clip(x, low, high) {NORM.replace('x', 'c').replace('aces', 'axes')}", "n,8", low=-300.0, high=300.0
    )
    assert not compare(reference, to_float16(capped), inputs).ok


def test_ids_that_collide_are_no_tie_in_an_integer_output():
    text = "(int64[40] a, int64[40] b) => (bool[40] y) { p = Cast<to=1>(a) q = Cast<to=1>(b) d = Sub(p, q) y = Less(d, half) }"  # noqa: E501
    reference, ids = model(text, half=0.5), np.arange(40) * 4
    small, large = ({"a": ids + start + 1, "b": ids + start} for start in (0, 4096))
    assert compare(reference, to_float16(reference), small, search="none").ok
    found = only_finding(compare(reference, to_float16(reference), large, search="none"), "precision")
    assert found.evidence.kind == "whole_numbers_collide"


def test_float16_without_inputs_is_held_against_what_varies():
    case("fp16_forecast_level_drowns_the_change")
    assert not compare("before.onnx", "after.onnx").ok


def cell(update, **weights):
    return model(f"(float[1,16] x, float[1,16] h) => (float[1,16] next) {{ {update} }}", **weights)


def test_a_state_that_drifts_fails_though_each_step_agrees():
    reference = cell("old = Mul(h, keep) new = Mul(x, take) next = Add(old, new)", keep=0.9998, take=0.0002)
    inputs, options = {"x": normal(1, 16), "h": normal(1, 16, seed=1)}, {"feedback": {"next": "h"}, "search": "none"}
    assert compare(reference, to_float16(reference), inputs, steps=20, **options).ok
    result = compare(reference, to_float16(reference), inputs, steps=500, **options)
    assert result.verdict == "different" and "drift apart" in result.summary


def test_a_chaotic_reference_excuses_drift_and_no_fault():
    def chaotic(product, **more):
        return cell(f"{product} next = Tanh(p)", w=normal(16, 16, seed=2), k=3.0, **more)

    reference = chaotic("m = MatMul(h, w) s = Add(m, x) p = Mul(s, k)")
    sound = chaotic("m = MatMul(h, w) a = Mul(m, k) b = Mul(x, k) p = Add(a, b)")
    faulty = chaotic("m = MatMul(h, w) a = Mul(m, k) b = Mul(x, j) p = Add(a, b)", j=3.01)
    inputs, options = {"x": normal(1, 16) / 9, "h": normal(1, 16, seed=1)}, {"feedback": {"next": "h"}, "steps": 200}
    result = compare(reference, sound, inputs, search="none", **options)
    assert result.ok and "noisy reference" in {each.kind for each in result.coverage.exemptions}, result
    assert not compare(reference, faulty, inputs, search="none", **options).ok


def encoder(mask, is_one_for_tokens=True):
    """Each position reads the mean of those that the mask lets through."""
    weights = f"on = Cast<to=1>({mask})" if is_one_for_tokens else f"off = Cast<to=1>({mask}) on = Sub(one, off)"
    text = f"""(int64[2,6] ids, int64[2,6] {mask}) => (float[2,6,8] y) {{ {weights} e = Gather(table, ids)
        w = Unsqueeze(on, last) kept = Mul(e, w) all = ReduceMean<axes=[1]>(kept) y = Add(e, all) }}"""
    return model(text, table=normal(20, 8), last=[2], one=1.0)


@pytest.mark.parametrize("name", ["attention_mask", "padding_mask", "q"])
@pytest.mark.parametrize("is_one_for_tokens", [True, False])
def test_padding_is_found_by_experiment_whatever_its_name_and_its_way(name, is_one_for_tokens):
    is_padding = np.arange(6) >= np.array([[6], [4]])
    inputs = {"ids": np.arange(12).reshape(2, 6) + 2, name: (is_padding != is_one_for_tokens).astype(np.int64)}
    with trial_of(*[encoder(name, is_one_for_tokens)] * 2, inputs) as trial:
        assert np.array_equal(trial.padding, is_padding)


def test_a_mask_that_hides_no_token_marks_no_padding():
    proto = encoder("attention_mask")
    proto.graph.node[4].CopyFrom(onnx.helper.make_node("ReduceMean", ["e"], ["all"], "all", axes=[1]))
    inputs = {
        "ids": np.arange(12).reshape(2, 6) + 2,
        "attention_mask": (np.arange(12).reshape(2, 6) < 10).astype(np.int64),
    }
    with trial_of(proto, proto, inputs) as trial:
        assert trial.padding is None


def test_check_passes_no_nan():
    root, positive = chain("a = Neg(x) b = Neg(a) y = Sqrt(b)"), np.abs(normal(4, 8))
    assert check(root, {"x": positive}).ok and check(root).verdict == "inconclusive"
    result = check(root, {"x": normal(4, 8)})
    assert result.exit_code == 1 and result.findings[0].candidate_nodes == ["y"] and "holds a NaN" in result.summary
    assert check(root, {"x": normal(4, 8)}, diagnosis_time=0).summary == result.summary


def test_the_headline_is_the_worst_samples_and_counts_rows():
    samples = [{"x": scale * normal(5, 8)} for scale in (1, 7, 2)]
    result = compare(chain("y = Relu(x)", "n,8"), chain("y = Abs(x)", "n,8"), samples)
    worst = -samples[1]["x"].min()
    assert result.outputs[0].max_error == pytest.approx(worst) and f"off by up to {worst:.2g}" in result.summary
    assert "3 of your inputs (15 rows)" in " ".join(str(compare(*[chain("y = Abs(x)", "n,8")] * 2, samples)).split())
    Path("known.json").write_text(result.to_json())
    assert compare(chain("y = Relu(x)", "n,8"), chain("y = Abs(x)", "n,8"), samples, accept="known.json").ok


def test_the_requirement_that_a_report_prints_accepts_the_loss():
    case("int4_changes_a_third_of_the_answers")
    result = compare("before.onnx", "after.onnx", "inputs.npz")
    assert result.exit_code == 1 and "correct and lossy" in result.summary
    assert compare("before.onnx", "after.onnx", "inputs.npz", require=result.summary.split("'")[1]).ok
    few = {"x": np.load("inputs.npz")["x"][:6]}
    assert "too few to be sure" in compare("before.onnx", "after.onnx", few).summary
