"""The rules of the verdict. Each excuse is tested twice: alone, and with a real fault beside it."""

import numpy as np
import onnx
import pytest
import rewrites
import upstream
from helpers import case, chain, model, normal, only_finding, quantized, saved, swept, to_float16, trial_of
from onnxruntime.quantization import QuantFormat, QuantType

from onnxparity import check, compare
from onnxparity.causes import swapped
from onnxparity.evidence.examine import examine
from onnxparity.evidence.experiments import Experiments
from onnxparity.evidence.rounding.allowance import Allowance
from onnxparity.verdict.record import Criteria

pytestmark = pytest.mark.quick

X = {"x": normal(4, 8)}
W = normal(8, 8, seed=1)


def judged(reference, candidate, inputs, given=True):
    with trial_of(reference, candidate, inputs, given) as trial:
        return examine(Experiments(trial)).judged(Criteria())


def bases(judgement):
    return {gap.name: gap.basis for gap in judgement.outputs}


def two_outputs(body, shape="8,64", z="8,1", **weights):
    return model(f"(float[{shape}] x) => (float[{shape}] y, float[{z}] z) {{ {body} }}", **weights)


TWO_PASS = "m = ReduceMean<axes=[1]>(x) d = Sub(x, m) q = Mul(d, d) z = ReduceMean<axes=[1]>(q)"
ONE_PASS = "m = ReduceMean<axes=[1]>(x) q = Mul(x, x) k = ReduceMean<axes=[1]>(q) mm = Mul(m, m) z = Sub(k, mm)"


def variance(how, activation="Relu"):
    return two_outputs(f"{how} n = Neg(x) y = {activation}(n)")


def test_the_verdict_needs_no_finding(monkeypatch):
    monkeypatch.setattr("onnxparity.causes.diagnose._explanations", lambda *_: [])
    result = compare(chain("y = Tanh(x)"), chain("y = Erf(x)"), X)
    assert (result.verdict, result.findings, result.exit_code) == ("different", [], 1)


def test_rounding_passes_only_while_the_signal_survives():
    mild, severe = ({"x": normal(8, 64) + np.float32(mean)} for mean in (10, 3000))
    assert judged(variance(TWO_PASS), variance(ONE_PASS), mild).passes
    judgement = judged(variance(TWO_PASS), variance(ONE_PASS), severe)
    assert judgement.verdict == "different" and [gap.name for gap in judgement.outputs if gap.is_ruined] == ["z"]
    finding = only_finding(compare(variance(TWO_PASS), variance(ONE_PASS), severe), "precision")
    assert finding.at_fault == "candidate" and "z" in finding.candidate_nodes


def test_where_the_reference_is_the_noisy_side_the_regions_decide():
    severe = {"x": normal(8, 64) + np.float32(3000)}
    result = compare(variance(ONE_PASS), variance(TWO_PASS), severe, search="none")
    assert result.ok and "no evidence" in result.summary and bases(result)["z"] == "noisy reference"
    doubled = variance(TWO_PASS.replace("q = Mul(d, d)", "e = Add(d, d) q = Mul(e, e)"))
    assert not judged(variance(ONE_PASS), doubled, severe).passes


def test_a_noisy_reference_with_no_regions_to_ask_is_inconclusive():
    severe = normal(8, 64) + np.float32(3000)
    np.savez("true.npz", x=severe, y=np.zeros_like(severe), z=severe.astype("d").var(1, keepdims=True).astype("f"))
    assert compare(variance(ONE_PASS), "true.npz").verdict == "inconclusive"


def test_a_float16_side_that_ruins_an_output_fails_in_either_order():
    wide = chain("d = Sub(x, mean) y = Mul(d, k)", mean=48.85, k=100.0)
    inputs = {"x": 48.85 + X["x"] / 100}
    assert only_finding(compare(wide, to_float16(wide), inputs), "precision").at_fault == "candidate"
    assert only_finding(compare(to_float16(wide), wide, inputs), "precision").at_fault == "reference"


@pytest.mark.parametrize("convert", [lambda proto: proto, to_float16], ids=["float32", "float16"])
def test_an_output_that_is_zero_but_for_rounding_is_no_evidence_and_no_excuse(convert):
    def centred(mean, activation):
        return two_outputs(f"{mean} d = Sub(x, m) z = ReduceMean<axes=[1]>(d) y = {activation}(d)", k=1 / 64, axes=[1])

    reference, inputs = centred("m = ReduceMean<axes=[1]>(x)", "Relu"), {"x": normal(8, 64) + 3}
    other_mean = "s = Mul(x, k) t = CumSum(s, axes) m = ReduceMax<axes=[1]>(t)"
    judgement = judged(reference, convert(centred(other_mean, "Relu")), inputs)
    assert judgement.passes and bases(judgement)["z"] in ("no signal", "noisy reference")
    assert not judged(reference, convert(centred(other_mean, "LeakyRelu")), inputs).passes


def test_a_generated_input_that_rounding_swamps_is_set_aside_and_excuses_nothing():
    severe = {"x": normal(8, 64) - np.float32(3000)}
    judgement = judged(variance(TWO_PASS), variance(ONE_PASS), severe, given=False)
    assert (judgement.verdict, judgement.reason, judgement.is_set_aside) == ("inconclusive", "swamped", True)
    assert judged(variance(TWO_PASS), variance(ONE_PASS, "Sqrt"), severe, given=False).verdict == "different"
    result = compare(variance(TWO_PASS), variance(ONE_PASS), ranges={"x": (3000, 3001)})
    assert result.exit_code == 3 and "rounding alone swamps" in result.summary and result.coverage.set_aside


@pytest.mark.parametrize("fill", [1e9, -1e4, -3e38])
def test_a_sentinel_hides_nothing(fill):
    def masked(op):
        return chain(f"a = Abs(x) b = {op}(a) y = Where(eye, fill, b)", eye=np.eye(4, 8, dtype=bool), fill=fill)

    (gap,) = judged(masked("Sqrt"), masked("Identity"), X).outputs
    assert not gap.agrees and gap.error_to_spread > 0.5


def test_padding_is_left_out_of_the_signal():
    text = """(int64[2,4] ids, int64[2,4] mask) => (float[2,4,8] y) { e = Gather(table, ids) d = Sub(e, mean)
        s = Sin(d) on = Cast<to=1>(mask) w = Unsqueeze(on, last) t = Mul(s, w)
        m = ReduceMean<axes=[1]>(t) y = Add(s, m) }"""
    table, ids = normal(9, 8), np.array([[1, 2, 3, 4], [5, 6, 0, 0]])
    table[0] += 1900  # where float16 has no digits left for the sine
    proto = model(text, table=table, mean=0.5, last=[2])
    half = saved(to_float16(proto), "half.onnx") + "@reference"
    assert judged(proto, half, {"ids": ids, "mask": np.sign(ids)}).passes
    assert not judged(proto, half, {"ids": ids, "mask": np.ones_like(ids)}).passes


def test_a_narrow_type_earns_nothing_for_an_output_that_does_not_pass_through_it():
    text = "(float[4,8] x) => (float[4,8] y, float[4,8] z) {{ y = Mul(x, k) {} }}"
    candidate = model(text.format("h = Cast<to=10>(x) t = Tanh(h) z = Cast<to=1>(t)"), k=2.001)
    assert only_finding(compare(model(text.format("z = Tanh(x)"), k=2.0), candidate, X), "weights-differ")


def test_a_narrow_type_hides_no_edit_of_a_constant():
    def shifted(back):
        return chain("a = Add(x, k) b = Sub(a, j) y = Sin(b)", "16,32", k=30.0, j=back)

    inputs = {"x": normal(16, 32)}
    assert compare(shifted(30.004), to_float16(shifted(30.004)), inputs).ok  # which rounds to 30
    assert only_finding(compare(shifted(30.0), to_float16(shifted(30.03)), inputs), "weights-differ")


def network(scale=1.0, last="Identity"):
    weights = {"w": normal(16, 32, seed=1) / 4, "v": normal(32, 16, seed=2) / 4 * scale}
    return chain(f"h = MatMul(x, w) r = Relu(h) o = MatMul(r, v) y = {last}(o)", "batch,16", **weights)


CALIBRATION = normal(256, 16, seed=3)
FORMATS = pytest.mark.parametrize("layout", [QuantFormat.QDQ, QuantFormat.QOperator], ids=str)


@FORMATS
def test_a_fault_below_the_ceiling_is_caught_by_its_region(layout):
    inputs = {"x": normal(64, 16)}
    assert judged(network(), quantized(network(), CALIBRATION, quant_format=layout), inputs).passes
    result = compare(network(), quantized(network(1.15), CALIBRATION, quant_format=layout), inputs)
    assert only_finding(result, "weights-differ").reference_nodes == ["o"] and result.outputs[0].error_to_spread < 0.5


@FORMATS
def test_clipping_sets_a_generated_input_aside_and_excuses_nothing(layout):
    loud = {"x": 4 * normal(8, 16)}
    clean, faulty = (quantized(each, CALIBRATION, quant_format=layout) for each in (network(), network(-1)))
    assert judged(network(), clean, loud, given=False).reason == "clipped"
    assert judged(network(), faulty, loud, given=False).verdict == "different"
    assert only_finding(compare(network(), clean, loud), "calibration").evidence.facts["clipped"] > 0.3


def test_a_few_clipped_values_pass_and_excuse_nothing():
    x = normal(256, 16)
    x[0, 0] = 1.6 * np.abs(CALIBRATION).max()
    assert judged(network(), quantized(network(), CALIBRATION), {"x": x}).passes
    assert not judged(network(), quantized(network(1.15), CALIBRATION), {"x": x}).passes


def test_a_range_that_starts_at_zero_does_not_excuse_a_lost_slope():
    leaky = onnx.ModelProto.FromString(network().SerializeToString())
    leaky.graph.node[1].CopyFrom(onnx.helper.make_node("LeakyRelu", ["h"], ["r"], "r", alpha=0.2))
    assert compare(leaky, quantized(network(), CALIBRATION)).verdict == "different"


def test_the_ceiling_of_a_quantized_output_holds_over_all_samples_together():
    turns = {f"w{index}": np.linalg.qr(normal(16, 16, seed=index))[0] for index in range(10)}
    body = " ".join(f"h{index + 1} = MatMul(h{index}, w{index})" for index in range(10))
    reference = chain(f"h0 = Neg(x) {body} y = Neg(h10)", "batch,16", **turns)
    candidate = quantized(reference, 30 * CALIBRATION)
    quiet = [{"x": 1.3 * normal(32, 16, seed=seed)} for seed in range(2)]
    assert only_finding(compare(reference, candidate, quiet), "calibration").evidence.facts["levels_used"] < 20
    report, rows = swept(reference, candidate, quiet)
    assert report["verdict"] == "different" and report["exit"] == 1 and report["outputs"][0]["is_ruined"], report
    assert {row["verdict"] for row in rows} == {"equivalent"}
    loud = [{"x": 10 * normal(32, 16, seed=seed)} for seed in range(2)]
    for samples, code in ((loud, 0), ([*quiet, loud[0]], 1)):
        assert compare(reference, candidate, samples, search="none", task="regress").exit_code == code
        assert swept(reference, candidate, samples, "--task", "regress")[0]["exit"] == code


def test_a_grid_that_erases_one_operand_of_a_concat_fails():
    def detector(factor):
        body = "boxes = Mul(x, k) scores = Sigmoid(x) y = Concat<axis=1>(boxes, scores)"
        return model(f"(float[64,4] x) => (float[64,8] y) {{ {body} }}", k=factor)

    x = normal(64, 4)
    assert compare(detector(2.0), quantized(detector(2.0), x), {"x": x}, search="none").ok
    result = compare(detector(200.0), quantized(detector(200.0), x), {"x": x})
    assert "1 of 256 levels" in only_finding(result, "calibration").summary and result.outputs[0].is_ruined


def test_labels_that_rounding_ruined_are_no_tie():
    def classifier(offset):
        text = (
            "(float[64,8] x) => (int64[64,1] y) { a = Add(x, k) b = Sub(a, k) h = MatMul(b, w) y = ArgMax<axis=1>(h) }"
        )
        return model(text, k=offset, w=W)

    x = normal(64, 8)
    near_tie = np.linalg.solve(W.T, np.eye(8)[0] + np.eye(8)[1] * (1 + 1e-5)).astype("f")
    x[:8] = near_tie * np.linspace(1, 2, 8, dtype="f")[:, None]
    sound, ruined = (saved(to_float16(classifier(k)), f"{k}.onnx") + "@reference" for k in (1.0, 2000.0))
    judgement = judged(classifier(1.0), sound, {"x": x})
    assert judgement.passes and bases(judgement) == {"y": "tie"}
    only_finding(compare(classifier(2000.0), ruined, {"x": x}), "precision")


def test_a_tie_excuses_no_fault_beside_it():
    def built(op, k, last):
        text = "(float[64] x) => (int64[64] y, float[64] z) {{ h = {}(x, k) f = Floor(h) y = Cast<to=7>(f) z = {}(h) }}"
        return model(text.format(op, last), k=k)

    edges, inverse = {"x": np.arange(1, 65, dtype="f") * 49}, np.nextafter(np.float32(1 / 49), np.float32(0))
    assert bases(judged(built("Div", 49.0, "Sin"), built("Mul", inverse, "Sin"), edges))["y"] == "tie"
    result = compare(built("Div", 49.0, "Sin"), built("Mul", inverse, "Cos"), edges)
    assert result.verdict == "different" and ["z"] in [finding.candidate_nodes for finding in result.findings]


def test_a_clamped_mask_excuses_no_fault_beside_it():
    def attention(scale):
        text = """(float[4,4] x, bool[1,4] mask) => (float[4,4] y) {
            allowed = And(mask, causal) bias = Where(allowed, zero, lowest) twice = Add(bias, bias)
            scaled = Mul(x, k) scores = Add(scaled, twice) y = Softmax(scores) }"""
        return model(text, causal=np.tri(4, dtype=bool), zero=0.0, lowest=-1e9, k=scale)

    inputs = {"x": normal(4, 4), "mask": np.array([[False, False, True, True]])}
    clean, faulty = (saved(to_float16(attention(k)), f"{k}.onnx") + "@reference" for k in (0.7, 1.4))
    assert judged(attention(0.7), clean, inputs, given=False).reason == "masked"
    assert judged(attention(0.7), faulty, inputs, given=False).verdict == "different"


def test_a_grid_that_both_sides_declare_excuses_one_step_on_few_values_and_no_more():
    def built(op, k):
        body = f"h = {op}(x, k) q = QuantizeLinear(h, step) d = DequantizeLinear(q, step) y = MatMul(d, w)"
        return chain(body, "64,8", k=k, step=1.0, w=W)

    x = np.random.default_rng(0).uniform(0, 4000, (64, 8)).astype("f")
    x[0, 0], inverse = 49 * 1.5 * (1 + 3e-7), np.float32(1 / 49 * (1 - 4e-7))
    assert bases(judged(built("Div", 49.0), built("Mul", inverse), {"x": x})) == {"y": "shared grid"}
    assert not judged(built("Div", 49.0), built("Mul", inverse * 1.004), {"x": x}).passes


def test_a_kernel_that_saturates_is_named_and_excuses_nothing():
    def layer(factor):
        weights = normal(64, 64, seed=1) / 4
        weights[:2, 0] = 2 * np.abs(weights).max()
        return chain("h = MatMul(x, w) y = Mul(h, k)", "256,64", w=weights, k=factor)

    x = normal(256, 64)
    x[:, :2], x[0, :2] = x.min(), x.max()
    clean, faulty = (rewrites.dynamic_int8(layer(k), weight_type=QuantType.QInt8) for k in (2.0, 2.2))
    result = compare(layer(2.0), clean, {"x": x}, search="none")
    exact = compare(clean, saved(clean, "int8.onnx") + "@reference", {"x": x}, search="none")
    assert result.ok and any("overflows 16 bits" in note for note in result.notes) == (not exact.ok), result
    assert compare(layer(2.0), faulty, {"x": x}).findings[0].candidate_nodes == ["y"]


def test_a_wide_allowance_confirms_no_swap():
    text = "(float[64] a, float[64] b) => (float[64] y) { s = Mul(b, k) t = Add(a, s) y = Add(t, bias) }"
    inputs = {"a": normal(64), "b": normal(64) - 1}
    with trial_of(model(text, k=0.9, bias=0.0), model(text, k=0.9, bias=1.0), inputs) as trial:
        wide = Allowance(trial.reference.outputs, {"y": np.full(64, 0.24, "f")})
        traded = trial.candidate.side.run({"a": inputs["b"], "b": inputs["a"]})
        assert wide.admits(traded) and not wide.admits(trial.candidate.outputs)
        assert swapped.inputs(trial, wide) is None


@upstream.relies_on("ort_int_reciprocal_mul")
def test_a_fix_is_verified_only_if_all_fixes_together_pass():
    case("ort_int_reciprocal_mul")
    edited = onnx.load("model.onnx")
    edited.graph.node.append(onnx.helper.make_node("Neg", [edited.graph.output[0].name], ["negated"], "negate"))
    edited.graph.output[0].name = "negated"
    result = compare("model.onnx@ort:opt=none", edited, "inputs.npz")
    assert [(each.cause, each.fix.verified) for each in result.findings] == [
        ("graph-rewrite", True),
        ("runtime-optimization", True),
    ]
    reference = chain("a = Relu(x) y = Mul(a, k)", k=2.0)
    candidate = chain("a = Clip(x, zero, six) y = Mul(a, k)", k=2.5, zero=0.0, six=6.0)
    assert not only_finding(compare(reference, candidate, X), "weights-differ").fix.verified


def test_a_far_less_accurate_operator_is_named():
    path = saved(model("(float[4,960,1] x) => (float[4,960,2] y) { y = DFT(x) }"), "dft.onnx")
    exact = np.fft.fft(normal(4, 960).astype("d"))
    result = compare(f"{path}@reference", path, {"x": normal(4, 960, 1)}, search="none")
    is_inaccurate = result.outputs[0].max_error > 1e-5 * np.abs(exact).max()
    assert result.ok and any("The candidate computes DFT y far less" in note for note in result.notes) == is_inaccurate


def test_a_constant_that_no_input_reached_is_told():
    sides = [chain("y = Min(x, top)", top=top) for top in (1e6, 2e6)]
    result = compare(*sides, X)
    assert result.ok and 'differ in the constant "top"' in result.notes[0]


def test_unsorted_nodes_are_a_note_in_compare_and_invalid_in_check():
    def unsorted(op):
        proto = chain(f"a = Sin(x) y = {op}(a)")
        proto.graph.node.reverse()
        return proto

    result = compare(chain("a = Sin(x) y = Cos(a)"), unsorted("Cos"), X)
    assert result.ok and "out of order" in result.notes[0] and check(unsorted("Cos")).verdict == "invalid"
    only_finding(compare(chain("a = Sin(x) y = Cos(a)"), unsorted("Tan"), X), "graph-rewrite")


def test_outputs_that_are_all_nan_are_no_evidence_in_a_recording_or_a_sweep():
    proto = chain("y = Sqrt(x)")
    negative, positive = ({"x": sign * np.ones((4, 8), "f")} for sign in (-1, 1))
    np.savez("nan.npz", **negative, y=np.full((4, 8), np.nan, "f"))
    assert compare("nan.npz", proto).verdict == swept(proto, proto, [negative])[0]["verdict"] == "inconclusive"
    both = [negative, positive]
    assert compare(proto, proto, both).exit_code == swept(proto, proto, both)[0]["exit"] == 3


def test_a_sample_in_which_both_sides_find_nothing_passes_only_beside_another():
    proto = model("(float[8] x) => (int64[1,?] y) { r = Relu(x) y = NonZero(r) }")
    nothing, something = ({"x": sign * np.ones(8, "f")} for sign in (-1, 1))
    assert compare(proto, proto, [nothing, something]).ok and swept(proto, proto, [nothing, something])[0]["exit"] == 0
    assert compare(proto, proto, [nothing]).exit_code == swept(proto, proto, [nothing])[0]["exit"] == 3


def test_an_input_that_only_a_lax_runtime_takes_is_set_aside_and_excuses_nothing():
    def pooled(op):
        text = "(float[1,1,h,w] x) => (float[1,1,?,?] y) {{ p = MaxPool<kernel_shape=[2,2]>(x) y = {}(p) }}"
        return saved(model(text.format(op)), f"{op}.onnx")

    result = compare(pooled("Sin"), pooled("Sin") + "@openvino", {"x": normal(1, 1, 8, 8)})
    assert result.ok and {each.reason for each in result.coverage.set_aside} <= {"rejected", "blank"}
    assert not compare(pooled("Sin"), pooled("Cos") + "@openvino", {"x": normal(1, 1, 8, 8)}).ok
