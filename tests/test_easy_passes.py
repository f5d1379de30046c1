"""Broken models that a name, an offset, an option or an old report could get through, each beside a sound one."""

from pathlib import Path

import numpy as np
import pytest
from helpers import chain, model, normal, quantized, run, swept, to_float16, trial_of
from rewrites import dynamic_int8

from onnxparity import check, compare

pytestmark = pytest.mark.quick

f32, f16, MIDDLE = np.float32, np.float16, np.uint8(128)
GRID = "q = QuantizeLinear(t, step, zero) {} = DequantizeLinear(q, step, zero)"


def exit_code(*arguments, **options):
    return compare(*arguments, **{"diagnosis_time": 0, "search": "none"} | options).exit_code


@pytest.mark.parametrize("level", [20000, -20000, -4000])
def test_a_column_far_below_the_others_is_no_sentinel(level):
    reference = model("(float[N,4] x) => (float[N,4] y) { y = Add(x, b) }", b=f32([level, 0, 0, 0]))
    assert exit_code(reference, to_float16(reference), {"x": 2 * normal(64, 4)}) == 1


@pytest.mark.parametrize("name", ["present_value", "value"])
def test_an_output_is_no_cache_by_its_name_alone(name):
    text = f"(float[N,4] x) => (float[N,4] y, float[N,4] {name}) {{ y = Relu(x) t = Neg(x) %s }}"
    reference, inputs = model(text % f"{name} = Identity(t)"), {"x": normal(64, 4)}
    coarse, fine = (model(text % GRID.format(name), step=f32(step), zero=MIDDLE) for step in (20, 0.04))
    assert (exit_code(reference, coarse, inputs), exit_code(reference, fine, inputs)) == (1, 0)


def test_flags_and_indices_must_survive_rounding():
    alarms = model("(float[N,2] x) => (bool[N,2] y) { t = MatMul(x, w) y = Greater(t, k) }", w=f32(np.eye(2)), k=0.5)
    for price, expected in ((300, 1), (0.3, 0)):
        x = normal(200, 2) * f32([price, 0.3]) + f32(0.5)
        assert exit_code(alarms, quantized(alarms, x), {"x": x}) == expected
    text = "(float[N,10] x) => (int64[N,1] y) { t = Neg(x) %s best, y = TopK(u, k) }"
    coarse = model(text % GRID.format("u"), k=[1], step=f32(1), zero=MIDDLE)
    x = 0.2 * normal(200, 10) + 30 * normal(200, 1, seed=3)
    assert exit_code(model(text % "u = Identity(t)", k=[1]), coarse, {"x": x}) == 1


def test_alike_samples_excuse_no_output_whose_task_is_a_guess():
    level, weights = f32(range(2, 10)), 0.3 * normal(8, 3, seed=1)
    text = "(float[N,8] x) => (float[N,3] y) { t = MatMul(x, w) y = Add(t, b) }"
    reference, x = model(text, w=weights, b=f32([1, 1, 0]) - level @ weights), level + 0.012 * normal(200, 8)
    assert exit_code(reference, quantized(reference, x), {"x": x}) != 0


def test_an_accepted_error_does_not_accept_a_nan_on_another_sample():
    reference, shifted = (chain("t = Add(x, c) y = Sqrt(t)", c=shift) for shift in (1.0, 0.9))
    usual = {"x": np.abs(normal(4, 8))}
    Path("known.json").write_text(compare(reference, shifted, usual).to_json())
    assert compare(reference, shifted, usual, accept="known.json").ok
    assert not compare(reference, shifted, [usual, {"x": np.full((4, 8), f32(-0.93))}], accept="known.json").ok


@pytest.mark.parametrize(("rows", "steps", "expected"), [(1, 200, 1), (10, 200, 1), (1, 2, 0)])
def test_an_offset_hides_no_drift(rows, steps, expected):
    counter = model("(float[N,8] x, float[N,8] h) => (float[N,8] next) { next = Add(h, x) }")
    states = (100 * f32(range(1, 9)) + 9 * normal(10 // rows, rows, 8, seed=1)).astype(f16).astype(f32)
    samples = [{"x": 0.02 + 0.002 * np.abs(normal(rows, 8)), "h": state} for state in states]
    assert exit_code(counter, to_float16(counter), samples, feedback={"next": "h"}, steps=steps) == expected


def test_check_looks_for_an_overflow_on_every_sample():
    half = model("(float16[4,8] x) => (float16[4,8] y) { y = Exp(x) }")
    usual, large = ({"x": (normal(4, 8) + shift).astype(f16)} for shift in (0, 20))
    assert check(half, [usual], search="none").ok and not check(half, [usual, large], search="none").ok


def test_a_sweep_in_which_nothing_counts_does_not_pass():
    one, other = (model(f"(float[N,4] x) => (float[N,4] y) {{ y = {op}(x) }}") for op in ("Relu", "Neg"))
    assert swept(one, other, [{"x": normal(0, 4)}])[0]["exit"] != 0


def test_an_output_that_is_only_rounding_has_no_answers_to_keep_and_excuses_no_other():
    def pair(residue):
        text = f"""(float[N,16] x) => (float[N,16] logits, float[N,16] features) {{
            t = Neg(x) {{}} a = Mul(x, k) {residue} features = Sub(b, x) }}"""
        return text.replace("{}", "%s")

    reference, x = model(pair("b = Div(a, k)") % "logits = Identity(t)", k=3.3), normal(64, 16)
    weights = {"k": 3.3, "j": 1 / 3.3, "zero": MIDDLE}
    fine, coarse = (model(pair("b = Mul(a, j)") % GRID.format("logits"), step=f32(s), **weights) for s in (0.03, 3))
    for options in ({}, {"require": "top1>=0.9"}):
        assert [exit_code(reference, each, {"x": x}, **options) for each in (fine, coarse)] == [0, 1]


def test_clipping_before_a_pad_on_integers_is_clipping_and_a_wrong_pad_is_not():
    def padded(mode, grid=True):
        pad = f'Pad<mode="{mode}">'
        steps = f"q = QuantizeLinear(t, s, z) p = {pad}(q, pads) y = DequantizeLinear(p, s, z)"
        body = steps if grid else f"y = {pad}(t, pads)"
        weights = {"s": f32(0.04), "z": MIDDLE} if grid else {}
        return model(f"(float[N,8] x) => (float[N,10] y) {{ t = Neg(x) {body} }}", pads=[0, 1, 0, 1], **weights)

    reference, inputs = padded("reflect", grid=False), {"x": normal(64, 8)}
    assert compare(reference, padded("reflect"), inputs).ok and not compare(reference, padded("edge"), inputs).ok


def linear(weights):
    return model(f"(float[N,8] x) => (float[N,{weights.shape[1]}] y) {{ y = MatMul(x, w) }}", w=weights)


def batches(number=6, rows=16, columns=8):
    return [{"x": normal(rows, columns, seed=10 + index)} for index in range(number)]


def accepts(reference, old, new, **options):
    """Whether a report on `old`, which accepts that candidate, accepts `new` too."""
    Path("known.json").write_text(compare(reference, old, batches(), **options).to_json())
    assert compare(reference, old, batches(), accept="known.json", **options).ok
    return compare(reference, new, batches(), accept="known.json", **options).ok


def test_one_accepted_label_does_not_accept_those_of_later_samples():
    weights, first = normal(8, 5), batches()[0]["x"][0]
    reference = model(
        "(float[N,8] x) => (int64[N] y) { s = MatMul(x, w) y = ArgMax<axis=1, keepdims=0>(s) }", w=weights
    )

    def old(x):
        return ((x @ weights).argmax(1) + 2 * (x == first).all(1)) % 5

    def new(x):
        return old(x) if (x == first).all(1).any() else np.abs(old(x) - 1)

    assert not accepts(reference, old, new, search="none")


def test_an_accepted_column_does_not_accept_another():
    weights = normal(8, 3) * f32([1, 100, 1])
    old, new = (lambda x, signs=signs: x @ weights * f32(signs) for signs in ([1, 1, -1], [-1, 1, -1]))
    assert not accepts(linear(weights), old, new, search="none")


def test_an_unexplained_finding_of_the_search_accepts_no_failing_sample():
    weights = normal(8, 3)
    old, new = (lambda x, gain=gain: np.clip(x, -6, 6) @ weights * f32([1, 1, gain]) for gain in (1, 0.8))
    assert not accepts(linear(weights), old, new)


def test_an_assumed_allowance_excuses_no_quiet_column_and_blames_no_rounding():
    weights = normal(8, 3) * f32([1e5, 1e5, 1])
    sound, negated = (lambda x, last=last: x @ weights * f32([1, 1, last]) for last in (1 + 1e-7, -1))
    assert compare(lambda x: x @ weights, sound, batches()).ok
    for reference in (lambda x: x @ weights, linear(weights)):
        assert [each.cause for each in compare(reference, negated, batches()).findings] == ["unexplained"]


def two_heads(second, width, rounded, step):
    """A float model, and a copy with a grid on the head that `rounded` names."""
    weights = {"w": 2 * normal(32, 100, seed=4), "v": normal(32, width, seed=2)}
    head = f"(float[N,32] x) => (float[N,100] logits, float[N,{width}] {second})"
    body = f"logits = MatMul(x, w) {second} = MatMul(x, v)"
    coarse = f"{body.replace(f'{rounded} =', 't =')} {GRID.format(rounded)}"
    return model(f"{head} {{ {body} }}", **weights), model(
        f"{head} {{ {coarse} }}", step=f32(step), zero=MIDDLE, **weights
    )


def test_an_output_is_left_out_as_a_cache_only_where_steps_are_decoded():
    assert exit_code(*two_heads("past_7d_sales", 4, "past_7d_sales", 80), batches(columns=32)) == 1


def test_a_task_for_one_output_leaves_another_its_own():
    assert exit_code(*two_heads("value", 1, "logits", 11), batches(6, 64, 32), task="regress") == 1


def test_a_metric_counts_only_for_the_outputs_that_move_it():
    def agree(reference, candidate, inputs):
        ours, theirs = (next(each.astype(float) for each in list(side.values())) for side in (reference, candidate))
        return np.mean(ours.argmax(1) == theirs.argmax(1))

    samples, options = batches(columns=32), {"metric": agree, "require": "agree>=0.1"}
    assert exit_code(*two_heads("forecast", 2, "forecast", 80), samples, **options) == 1
    assert exit_code(*two_heads("forecast", 2, "logits", 11), samples, **options) == 0


@pytest.mark.parametrize(("step", "expected"), [(4.5, 1), (0.4, 0)])
def test_a_mask_that_never_wins_is_judged_by_itself(step, expected):
    kernels = normal(2, 4, 1, 1)
    kernels *= f32([4, 1]).reshape(2, 1, 1, 1) / np.linalg.norm(kernels, axis=1, keepdims=True)
    text, weights = "(float[1,4,16,16] x) => (float[1,2,16,16] masks) { t = Conv(x, k, b) %s }", {"k": kernels}
    reference = model(text % "masks = Identity(t)", b=f32([30, 0]), **weights)
    candidate = model(text % GRID.format("masks"), b=f32([30, 0]), step=f32(step), zero=MIDDLE, **weights)
    assert exit_code(reference, candidate, [{"x": normal(1, 4, 16, 16, seed=seed)} for seed in range(4)]) == expected


ROWS = normal(256, 16, seed=1)
IN_BATCHES = [{"x": rows} for rows in np.split(ROWS, 4)]
CHOICES = {
    "string[N]": (
        "i = ArgMax<axis=1, keepdims=0>(z) y = Gather(names, i)",
        {"names": np.array(list("abcdef"), object)},
    ),
    "int64[N]": ("i = ArgMax<axis=1, keepdims=0>(z) y = Gather(ids, i)", {"ids": [7, 3, 9, 0, 4, 1]}),
    "int64[N,5]": ("best, y = TopK(z, k)", {"k": [5]}),
    "int64[N,6]": ("g = Greater(z, edge) y = Cast<to=7>(g)", {"edge": 0.0}),
}


@pytest.mark.parametrize("output", CHOICES)
@pytest.mark.parametrize(("switched_off", "expected"), [(-2500, 1), (-9, 0)])
def test_choices_survive_rounding_in_whatever_form_they_come(output, switched_off, expected):
    choice, constants = CHOICES[output]
    weights = {"w": 0.6 * normal(16, 6), "b": f32([0] * 5 + [switched_off])}
    reference = model(f"(float[N,16] x) => ({output} y) {{ z = Gemm(x, w, b) {choice} }}", **weights, **constants)
    candidate = quantized(reference, ROWS, op_types_to_quantize=["Gemm"])
    assert exit_code(reference, candidate, IN_BATCHES) == swept(reference, candidate, IN_BATCHES)[0]["exit"] == expected


@pytest.mark.parametrize(("level", "expected"), [(2000, 1), (2, 0)])
def test_channels_are_judged_in_a_sequence_and_before_an_axis_of_changing_length(level, expected):
    weights = {"w": 0.25 * normal(16, 4), "b": f32([level, level / 4, 0, 0])}
    text = "(float[N,16] x) => (seq(float[1,4]) y) { z = Gemm(x, w, b) y = SplitToSequence(z) }"
    reference, samples = model(text, **weights), [{"x": ROWS[start : start + 8]} for start in (0, 8, 16)]
    assert exit_code(reference, quantized(reference, ROWS, op_types_to_quantize=["Gemm"]), samples) == expected

    body = "p = MatMul(x, w) z = Add(p, b) features = Transpose<perm=[0,2,1]>(z)"
    reference = model(f"(float[1,T,16] x) => (float[1,4,T] features) {{ {body} }}", **weights)
    samples = [{"x": normal(1, length, 16, seed=length)} for length in range(20, 24)]
    assert exit_code(reference, quantized(reference, *(each["x"] for each in samples)), samples) == expected


@pytest.mark.parametrize(("name", "width"), [("y", 24), ("scores", 6)])
@pytest.mark.parametrize(("level", "expected"), [(190, 1), (9, 0)])
def test_columns_are_judged_apart_where_one_always_wins(name, width, level, expected):
    weights, bias = normal(16, width), np.zeros(width, f32)
    weights /= np.linalg.norm(weights, axis=0)
    weights[:, 5] *= 0.15
    bias[[0, 5]] = level, 0.38
    reference = model(f"(float[N,16] x) => (float[N,{width}] {name}) {{ {name} = Gemm(x, w, b) }}", w=weights, b=bias)
    assert exit_code(reference, quantized(reference, ROWS), IN_BATCHES) == expected


@pytest.mark.parametrize(("step", "expected"), [(60, 1), (0.2, 0)])
def test_each_tag_is_an_answer(step, expected):
    weights, steps = {"w": normal(16, 20), "b": f32([20] + [0] * 19)}, f32([0.4] * 16 + [step] * 4)
    text = "(float[N,16] x) => (float[N,20] probs) { t = Gemm(x, w, b) %s probs = Sigmoid(z) }"
    candidate = model(text % GRID.format("z"), step=steps, zero=np.full(20, MIDDLE), **weights)
    assert exit_code(model(text % "z = Identity(t)", **weights), candidate, IN_BATCHES) == expected


@pytest.mark.parametrize(("step", "expected"), [(1, 1), (0.3, 0)])
def test_the_answers_of_later_steps_count(step, expected):
    text = """(float[8,4] x, float[8,4] past_0) => (float[8,4] logits, float[8,4] present_0) {
        t = Add(past_0, x) %s logits = Mul(present_0, k) }"""
    reference = model(text % "present_0 = Identity(t)", k=1.01)
    candidate = model(text % GRID.format("present_0"), k=1.01, step=f32(step), zero=MIDDLE)
    states = np.random.default_rng(0).permuted(np.tile(f32([12, 9, -30, -30]), (4, 8, 1)), axis=-1)
    samples = [{"x": f32(0.3) * (state == 9), "past_0": state} for state in states]
    assert exit_code(reference, candidate, samples, feedback={"present_0": "past_0"}, steps=30) == expected


def test_positions_to_fill_in_are_no_padding():
    text = """(int64[2,6] ids, int64[2,6] masked) => (float[2,6,8] y) { e = Gather(table, ids) k = Cast<to=9>(masked)
        u = Unsqueeze(k, last) h = Where(u, zero, e) all = ReduceMean<axes=[1]>(h) y = Where(u, all, h) }"""
    infilling, ids = model(text, table=normal(20, 8), last=[2], zero=0.0), np.arange(12).reshape(2, 6)
    with trial_of(infilling, infilling, {"ids": ids + 2, "masked": ids % 4 // 3}) as trial:
        assert trial.padding is None


@pytest.mark.parametrize(("quiet", "expected"), [(0.003, 1), (0.5, 0)])
def test_a_regressors_variables_are_apart_on_either_axis(quiet, expected):
    weights = (normal(16, 3, 24) * f32([1, 1, quiet])[:, None]).reshape(16, -1)
    text = "(float[N,16] x) => (float[N,3,24] forecast) { z = MatMul(x, w) forecast = Reshape(z, shape) }"
    reference = model(text, w=weights, shape=[-1, 3, 24])
    assert exit_code(reference, quantized(reference, ROWS), IN_BATCHES) == expected


@pytest.mark.parametrize(("level", "expected"), [(-7, 1), (-1, 0)])
def test_a_regressors_small_rate_is_no_harmless_probability(level, expected):
    text = "(float[N,16] x) => (float[N,3] y) { z = Gemm(x, w, b) y = Sigmoid(z) }"
    reference = model(text, w=0.1 * normal(16, 3), b=f32([1, 0, level]))
    assert exit_code(reference, quantized(reference, ROWS), IN_BATCHES, task="regress") == expected


@pytest.mark.parametrize(("step", "expected"), [(7, 1), (0.2, 0)])
def test_a_box_beside_a_classifier_leaves_it_its_bound(step, expected):
    text = "(float[N,16] x) => (float[N,100] logits, float[N,4] bbox) { t = MatMul(x, w) bbox = Gemm(x, v, b) %s }"
    weights = {"w": 1.5 * normal(16, 100), "v": normal(16, 4), "b": f32([20, 20, 90, 90])}
    candidate = model(text % GRID.format("logits"), step=f32(step), zero=MIDDLE, **weights)
    assert exit_code(model(text % "logits = Identity(t)", **weights), candidate, IN_BATCHES) == expected


@pytest.mark.parametrize(("clipped", "expected"), [(1, 0), (12, 1)])
def test_clipping_is_added_up_over_the_samples(clipped, expected):
    text = "(float[1,16] x) => (float[1,16] logits) { t = Neg(x) %s }"
    candidate = model(text % GRID.format("logits"), step=f32(4 / 127), zero=MIDDLE)
    rows = np.clip(ROWS[:24], -3, 3)
    rows[:clipped, 0] = 4.6
    samples = [{"x": row[None]} for row in rows]
    result = compare(model(text % "logits = Identity(t)"), candidate, samples, search="none")
    assert result.exit_code == expected and [each.cause for each in result.findings] == ["calibration"] * expected


def test_the_reference_gets_the_inputs_that_the_candidate_rounds():
    text = "({0}[N,2] x) => ({0}[N,1] y) {{ a, b = Split<axis=1>(x) y = Sub(a, b) }}"
    reference, half = model(text.format("float")), model(text.format("float16"))
    assert [exit_code(reference, half, {"x": level + normal(64, 2)}) for level in (1000, 1)] == [1, 0]
    times = 1.7e9 + 20 * normal(64, 2).astype(float)
    assert exit_code(lambda x: x[:, :1] - x[:, 1:], reference, {"x": times}) != 0


def test_a_function_that_refuses_float64_gets_float32():
    def picky(x):
        assert x.dtype == f32
        return -x

    assert compare(picky, chain("y = Neg(x)"), {"x": normal(4, 8).astype(float)}).verdict == "identical"


@pytest.mark.parametrize("known", ["a NaN", "a shape"])
def test_an_accepted_mismatch_does_not_accept_other_values(known):
    def reference(x):
        y = np.sqrt(np.maximum(x, 0))
        return y if known == "a NaN" else y[:, 0]

    samples = [{"x": np.abs(normal(4, 1, seed=seed))} for seed in range(4)]
    samples[0]["x"][0] *= -1 if known == "a NaN" else 1
    old, new = (chain("r = Sqrt(x) y = Mul(r, k)", "4,1", k=factor) for factor in (1.0, -1.0))
    Path("known.json").write_text(compare(reference, old, samples, search="none").to_json())
    assert [exit_code(reference, each, samples, accept="known.json", diagnosis_time=60) for each in (old, new)] == [
        0,
        1,
    ]


@pytest.mark.parametrize(("end", "expected"), [(1.2, 1), (4, 0)])
def test_a_quiet_column_may_not_be_clipped_beside_a_loud_one(end, expected):
    text = (
        "(float[N,2] x) => (float[N,2] y) { a, t = Split<axis=1>(x) loud = Mul(a, k) %s y = Concat<axis=1>(loud, b) }"
    )
    candidate = model(text % GRID.format("b"), k=100.0, step=f32(end / 127), zero=MIDDLE)
    assert exit_code(model(text % "b = Identity(t)", k=100.0), candidate, {"x": normal(300, 2)}) == expected


@pytest.mark.parametrize(("shape", "axis"), [((32, 3, 24), 1), ((32, 12, 21), 2)])
def test_a_nameless_regressor_of_rank_3_has_its_channels_judged_apart(shape, axis):
    text = f"(float{list(shape)} x) => (float{list(shape)} y) {{ t = Neg(x) %s }}"
    candidate, x = model(text % GRID.format("y"), step=f32(0.04), zero=MIDDLE), normal(*shape)
    assert exit_code(model(text % "y = Identity(t)"), candidate, {"x": x}) == 0
    np.moveaxis(x, axis, 0)[-1] *= 0.01
    assert exit_code(model(text % "y = Identity(t)"), candidate, {"x": x}) == 1


def test_a_quantized_reference_must_give_the_same_answers_too():
    text = "(float[N,10] x) => (float[N,10] logits) { t = Neg(x) %s logits = MatMul(u, w) }"
    w, x = normal(10, 10, seed=2), normal(400, 10)
    exact = model(text % "u = Identity(t)", w=w)
    coarse, fine = (model(text % GRID.format("u"), w=w, step=f32(step), zero=MIDDLE) for step in (1.4, 0.04))
    assert (exit_code(coarse, exact, {"x": x}), exit_code(fine, exact, {"x": x}), exit_code(fine, exact)) == (1, 0, 3)


def test_alike_samples_excuse_no_output_for_being_called_scores():
    level, weights = f32(range(2, 10)), 0.3 * normal(8, 3, seed=1)
    text = "(float[N,8] x) => (float[N,3] scores) { t = MatMul(x, w) scores = Add(t, b) }"
    reference, x = model(text, w=weights, b=f32([9, 5, 0]) - level @ weights), level + 0.012 * normal(200, 8)
    assert exit_code(reference, quantized(reference, x), {"x": x}) != 0


def test_a_fault_in_the_only_graph_is_not_the_references_rounding():
    body = "m = ReduceMean<axes=[1]>(x) s = Mul(x, x) q = ReduceMean<axes=[1]>(s) mm = Mul(m, m) v = Sub(q, mm)"
    x = 100 + 10 * normal(200, 1) + 0.3 * normal(200, 16, seed=1)
    np.savez("recorded.npz", x=x, y=f32(np.c_[x.astype(float).mean(1), x.astype(float).var(1)]))
    text = f"(float[N,16] x) => (float[N,2] y) {{ {body} w = Mul(v, k) y = Concat<axis=1>(m, w) }}"
    assert exit_code("recorded.npz", model(text, k=1.0)) == 0 != exit_code("recorded.npz", model(text, k=1.3))


def test_a_few_features_are_judged_in_their_own_units():
    x = np.c_[f32(1e5) * (2 + normal(64, 3)), 0.5 + normal(64, 1) / 9]
    inverted = f32([1, 1, 1, -1]), f32([0, 0, 0, 1])
    assert exit_code(lambda x: {"features": x}, lambda x: {"features": x * inverted[0] + inverted[1]}, {"x": x}) == 1


def test_a_sweep_pools_the_samples_that_agree_with_those_that_differ():
    rows = np.c_[f32(1e5) * normal(40, 1), np.linspace(0, 1, 40, dtype=f32)]
    np.savez("rows.npz", x=rows)
    Path("m.py").write_text(
        "import numpy as np\n"
        "right = lambda: lambda x: x + 0\n"
        "wrong = lambda: lambda x: np.where((x > 0.83) & (x <= 1), 0, x)\n"
        "data = lambda: ({'x': row[None]} for row in np.load('rows.npz')['x'] + np.float32([1e6, 0]))\n"
    )
    assert run("sweep", "m.py:right", "m.py:wrong", "--inputs", "m.py:data").code == 1


def test_no_output_is_excused_by_its_name_alone():
    def reference(x):
        return {"logits": x, "last_hidden_state": x + 1, "pooler_output": x + 2}

    inputs = {"x": normal(4, 8)}
    assert exit_code(reference, lambda x: {"logits": x}, inputs) == 0
    assert exit_code(reference, lambda x: {"logits": x, "embeddings": -x}, inputs) == 3
    assert exit_code(lambda x: {"y": x, "past_due_30": x}, lambda x: {"y": x}, inputs) == 3


def through_a_grid(text, step, **weights):
    """A model in which `u` is `t`, and the same with a grid between the two."""
    rounded = model(text % GRID.format("u"), step=f32(step), zero=MIDDLE, **weights)
    return model(text % "u = Identity(t)", **weights), rounded


@pytest.mark.parametrize("shape", [(32, 20, 48), (32, 20, 8, 8)])
def test_no_channel_of_a_named_regressor_is_a_dead_feature(shape):
    sides = through_a_grid(f"(float{list(shape)} t) => (float{list(shape)} forecast) {{ %s forecast = Neg(u) }}", 0.04)
    x = normal(*shape)
    assert exit_code(*sides, {"t": x}) == 0
    x[:, 3] *= 0.01
    assert exit_code(*sides, {"t": x}) == 1


@pytest.mark.parametrize(("step", "expected"), [(1.3, 1), (0.04, 0)])
def test_an_unused_class_makes_no_regressor_of_a_classifier(step, expected):
    w = normal(10, 10, seed=2) * f32([0.01, *[1] * 9])
    sides = through_a_grid("(float[N,10] t) => (float[N,10] y) { %s y = MatMul(u, w) }", step, w=w)
    assert exit_code(*sides, {"t": normal(400, 10)}) == expected


@pytest.mark.parametrize(("step", "expected"), [(1.3, 1), (0.04, 0)])
def test_labels_that_count_from_one_are_labels(step, expected):
    text = "(float[N,10] t) => (int64[N] y) { %s z = MatMul(u, w) i = ArgMax<axis=1, keepdims=0>(z) y = Add(i, one) }"
    sides = through_a_grid(text, step, w=normal(10, 10, seed=2), one=1)
    assert exit_code(*sides, {"t": normal(400, 10)}) == expected


@pytest.mark.parametrize(("quiet", "expected"), [(10, 1), (1000, 0)])
def test_whole_numbers_in_other_units_are_judged_apart(quiet, expected):
    sides = through_a_grid("(float[N,3] t) => (int64[N,3] y) { %s r = Round(u) y = Cast<to=7>(r) }", 40)
    assert exit_code(*sides, {"t": normal(200, 3) * f32([1000, 1000, quiet])}) == expected


def test_a_detectors_scores_hold_its_classes():
    text = """(float[N,32,4] b, float[N,32,10] t) => (float[N,32,4] boxes, float[N,32,10] scores) {
        boxes = Identity(b) %s scores = MatMul(u, w) }"""
    corners = 100 * np.abs(normal(16, 32, 2))
    sample = {"b": np.concatenate([corners, corners + 20], -1), "t": normal(16, 32, 10, seed=1)}
    codes = [exit_code(*through_a_grid(text, step, w=normal(10, 10, seed=2)), sample) for step in (1.4, 0.04)]
    assert codes == [1, 0]


@pytest.mark.slow
def test_one_column_may_not_drift_where_each_sample_has_one_row():
    text = """(float[1,16] x, float[1,16] state) => (float[1,16] forecast, float[1,16] u) {
        a = Mul(state, decay) b = Mul(x, gain) t = Add(a, b) %s forecast = Neg(u) }"""
    rows = np.random.default_rng(0).uniform(-1, 1, (16, 2, 1, 16)).astype(f32)
    samples, codes = [{"x": x, "state": state} for x, state in rows], []
    for slowest in (0.996, 0.5):
        decay = f32([slowest, *[0.5] * 15])
        sides = through_a_grid(text, 0.012, decay=decay, gain=1 - decay)
        codes.append(exit_code(*sides, samples, feedback={"u": "state"}, steps=270))
    assert codes == [1, 0]


def test_a_pooled_output_that_is_as_wide_as_the_text_has_no_padding():
    def side(error):
        def answer(ids, mask):
            tokens = f32(np.sin(ids * mask + ids))
            pooled = np.cos(f32((ids * mask).sum(1, keepdims=True) * np.arange(1, 7)))
            return {"tokens": tokens[..., None] * f32([1, 2]), "forecast": pooled + error * f32(np.arange(6) == 5)}

        return answer

    ids = np.random.default_rng(0).integers(2, 50, (16, 6))
    inputs = {"ids": ids, "mask": np.broadcast_to(np.arange(6) < 5, ids.shape).astype(int)}
    with trial_of(side(0), side(1), inputs) as trial:
        assert trial.padding is None


@pytest.mark.parametrize(("step", "expected"), [(2.0, 0), (8.0, 1)])
def test_a_cache_may_be_as_lossy_as_the_logits_that_were_accepted_and_no_more(step, expected):
    text = """(int64[1,16] input_ids) => (float[1,16,128] logits, float[1,16,128] "present.0.key") {
        t = Gather(table, input_ids) %s }"""
    rounded = """q = QuantizeLinear(t, coarse, zero) logits = DequantizeLinear(q, coarse, zero)
        p = QuantizeLinear(t, step, zero) "present.0.key" = DequantizeLinear(p, step, zero)"""
    weights = {"table": normal(16, 128), "coarse": 2.4, "step": step, "zero": MIDDLE}
    sides = [model(text % each, **weights) for each in ('logits = Identity(t) "present.0.key" = Identity(t)', rounded)]
    assert exit_code(*sides, {"input_ids": np.arange(16)[None]}, require="kl<=9") == expected


def test_a_classifier_keeps_its_answers_at_any_precision():
    """The rewrite expands a square. Its error is 2% of the spread, since each row's scores share an offset."""
    head, axes = "(float[N,8] x) => (float[N,5] logits)", {"one": [1], "two": [2]}
    plain = "u = Unsqueeze(x, one) d = Sub(u, c) s = ReduceSumSquare<keepdims=0>(d, two) logits = Neg(s)"
    expanded = "xx = ReduceSumSquare(x, one) xc = MatMul(x, twice) t = Sub(xc, xx) logits = Sub(t, cc)"
    for offset, expected in ((3000, 1), (3, 0)):
        centres, x = (
            offset + 0.3 * normal(5, 8) * f32([0, *[1] * 7]),
            offset + 2 * normal(256, 8, seed=1) * f32([10, *[1] * 7]),
        )
        squares = f32((centres.astype(float) ** 2).sum(1))
        reference = model(f"{head} {{ {plain} }}", 18, c=centres, **axes)
        candidate = model(f"{head} {{ {expanded} }}", 18, twice=2 * centres.T, cc=squares, one=[1])
        assert exit_code(reference, candidate, {"x": x}) == expected


def test_a_large_column_that_takes_few_values_is_no_fill():
    text, x = "(float[N,3] x) => (float[N,2] y) { y = Gemm(x, w, b) }", f32(normal(64, 3) > 0)
    for level, expected in ((20007, 1), (7, 0)):
        reference = model(text, w=f32([[2, 1], [3, -1], [1, 0.5]]), b=f32([level, 0]))
        assert exit_code(reference, to_float16(reference), {"x": x}, task="regress") == expected


@pytest.mark.parametrize("shape", [(8, 24, 8, 8), (8, 24, 40)])
def test_a_regressor_by_the_users_word_has_a_ceiling_for_each_channel(shape):
    sizes, along = ",".join(map(str, shape)), (24, *[1] * (len(shape) - 2))
    gain, level = np.ones(along, f32), np.zeros(along, f32)
    gain[5], level[5], level[0] = 0.12, 0.3, 80
    reference = chain("m = Mul(x, g) y = Add(m, b)", sizes, g=gain, b=level)
    candidate = chain(
        f"m = Mul(x, g) t = Add(m, b) {GRID.format('y')}", sizes, g=gain, b=level, step=f32(0.67), zero=MIDDLE
    )
    assert exit_code(reference, candidate, {"x": normal(*shape)}, task="regress") == 1


def test_labels_are_judged_at_the_later_steps_of_decoding():
    text = """(float[N,8] x, float[N,8] h) => (float[N,8] next, int64[N] label)
        { t = Add(x, h) next = Mul(t, k) %s label = ArgMax<axis=1, keepdims=0>(u) }"""
    sample = {"x": 2 * normal(256, 8) + 5 * normal(256, 1, seed=1), "h": 40 * np.eye(8, dtype=f32)[np.arange(256) % 8]}
    for step, expected in ((5, 1), (0.5, 0)):
        candidate = model(text % GRID.format("u"), k=0.02, step=f32(step), zero=MIDDLE)
        assert (
            exit_code(model(text % "u = Identity(t)", k=0.02), candidate, sample, feedback={"next": "h"}, steps=4)
            == expected
        )


def test_a_requirement_lifts_no_ceiling_of_a_head_that_only_looks_like_a_classifier():
    text = """(float[N,3] x) => (float[N,4] logits, float[N,3] pose)
        { logits = MatMul(x, w) m = Mul(x, g) t = Add(m, b) %s }"""
    weights, x = {"w": normal(3, 4), "g": f32([1, 1, 0.15]), "b": f32([100, 100, 0.35])}, normal(256, 3)
    x[:, :2] = np.sign(x[:, :1]) * [1, -1]
    candidate = model(text % GRID.format("pose"), step=f32(0.8), zero=MIDDLE, **weights)
    assert exit_code(model(text % "pose = Identity(t)", **weights), candidate, {"x": x}, require="top1>=0.99") == 1


def test_an_accepted_column_of_a_wide_regressor_hides_no_other():
    def pair(*ruined):
        level, step = f32([3, 1.5, *[0] * 98]), np.full(100, 0.04, f32)
        step[list(ruined)] = 20
        candidate = chain(f"t = Add(x, b) {GRID.format('y')}", "N,100", b=level, step=step, zero=np.full(100, MIDDLE))
        return chain("y = Add(x, b)", "N,100", b=level), candidate, {"x": normal(256, 100)}

    options = {"task": "regress", "search": "none"}
    Path("known.json").write_text(compare(*pair(0), **options).to_json())
    assert [compare(*pair(*each), accept="known.json", **options).exit_code for each in ([0], [0, 1])] == [0, 1]


def test_a_finding_of_the_search_is_not_accepted_once_the_samples_show_it():
    def pair(gain):
        clipped = chain("m = Mul(x, k) y = Clip(m, low, high)", "N,8", k=gain, low=0.0, high=6.0)
        return chain("m = Mul(x, k) y = Relu(m)", "N,8", k=gain), clipped, {"x": normal(64, 8)}

    Path("known.json").write_text(compare(*pair(1.0)).to_json())
    assert [compare(*pair(gain), accept="known.json").exit_code for gain in (1.0, 4.0)] == [0, 1]


def test_a_lone_value_near_zero_is_held_to_the_usual_size_of_the_samples():
    reference = model("(float[1,1] x) => (float[1,1] y) { t = Add(x, k) y = Sub(t, k) }", k=40.0)
    rounded = "h = Cast<to=10>(x) t = Add(h, k) u = Sub(t, k) y = Cast<to=1>(u)"
    candidate = model(f"(float[1,1] x) => (float[1,1] y) {{ {rounded} }}", k=f16(40))
    for size, expected in ((5, 0), (0.05, 1)):
        samples = [{"x": f32([[each]])} for each in (0.05, *size * normal(20))]
        assert exit_code(reference, candidate, samples) == expected


def test_a_float16_tie_is_borne_only_while_the_output_keeps_its_ceiling():
    reference = chain("is_on = Greater(x, edge) low = Mul(x, k) y = Where(is_on, x, low)", "N,8", edge=1.0, k=0.5)
    for on_the_edge, expected in ((1, 0), (400, 1)):
        x = normal(512, 8)
        x.flat[:on_the_edge] = 1.0001
        assert exit_code(reference, to_float16(reference), {"x": x}) == expected


def test_the_rounding_of_an_outlying_row_excuses_no_other_row():
    reference, x = model("(float[N,8] x) => (float[N,1] y) { y = MatMul(x, w) }", w=normal(8, 1)), 3 + normal(64, 8)
    x[5, 2] = 999999999
    assert exit_code(reference, dynamic_int8(reference, reduce_range=True), {"x": x}) == 1


@pytest.mark.parametrize("loud", range(0, 12, 3))
def test_every_sample_is_decoded(loud):
    text = "(float[1,4] x, float[1,4] h) => (float[1,4] next) { %s }"
    capped = model(text % "t = Add(x, h) next = Min(t, top)", top=100.0)
    samples = [{"x": 1 + 0.1 * normal(1, 4, seed=at), "h": np.zeros((1, 4), f32)} for at in range(12)]
    options = {"steps": 8, "feedback": {"next": "h"}}
    assert exit_code(model(text % "next = Add(x, h)"), capped, samples, **options) == 0
    samples[loud]["x"] *= 20
    assert exit_code(model(text % "next = Add(x, h)"), capped, samples, **options) == 1


def test_an_offset_hides_no_column_of_counts():
    text = "(float[N,3] x) => (int64[N,3] counts) { t = Add(x, b) %s r = Round(u) counts = Cast<to=7>(r) }"
    level = f32([207, 2507, 5007])
    candidate = model(text % GRID.format("u"), b=level, step=f32(20), zero=np.uint8(0))
    assert exit_code(model(text % "u = Identity(t)", b=level), candidate, {"x": 3 * normal(64, 3)}) == 1


def test_an_accepted_shape_accepts_no_other_labels():
    def candidate(weights):
        return model("(float[N,8] x) => (int64[N,1] label) { s = MatMul(x, w) label = ArgMax<axis=1>(s) }", w=weights)

    def reference(x):
        return (x @ weights).argmax(1)

    weights, inputs = normal(8, 4), {"x": normal(64, 8)}
    Path("known.json").write_text(compare(reference, candidate(weights), inputs).to_json())
    copies = candidate(weights), candidate(np.roll(weights, 1, 1))
    assert [compare(reference, each, inputs, accept="known.json").exit_code for each in copies] == [0, 1]


def test_an_accepted_crash_on_the_first_sample_excuses_no_other():
    text = "(float[N,4] x) => (float[N,4] logits) { %s }"
    reference, fixed = model(text % "logits = Neg(x)"), "v = Reshape(x, rows) t = Neg(v) "
    samples = [{"x": normal(rows, 4, seed=at) + 9 * normal(rows, 1)} for at, rows in enumerate((5, 64, 64))]
    Path("known.json").write_text(
        compare(reference, model(text % f"{fixed} logits = Identity(t)", rows=[64, 4]), samples).to_json()
    )
    coarse = model(text % (fixed + GRID.format("logits")), rows=[64, 4], step=f32(6), zero=MIDDLE)
    assert compare(reference, coarse, samples, accept="known.json").exit_code != 0


def test_a_large_column_that_is_constant_in_each_sample_is_no_fill():
    reference = chain("y = Add(x, b)", "N,3", b=f32([40010, 0, 0]))
    candidate = chain("t = Add(x, b) h = Cast<to=10>(t) y = Cast<to=1>(h)", "N,3", b=f32([40010, 0, 0]))
    samples = [{"x": normal(8, 3, seed=at)} for at in range(12)]
    for each in samples:
        each["x"][:, 0] = 5 * each["x"][0, 0]
    assert exit_code(reference, candidate, samples) == 1


def test_a_requirement_on_flags_leaves_a_float_output_alone():
    text = """(float[N,3] x) => (float[N,3,2] forecast, bool[N,3] alarm)
        { u = Unsqueeze(x, a) forecast = Mul(u, k) alarm = Greater(x, z) }"""
    both = model(text, a=[2], k=f32([1, 2]), z=0.0)
    assert exit_code(both, both, {"x": normal(200, 3)}, require="kept>=0.9") == 0
