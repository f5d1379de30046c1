"""Each cause on a true case, and on a near miss that must get another answer."""

import numpy as np
import onnx
import pytest
import upstream
from helpers import CASES, chain, model, normal, only_finding, saved, to_float16

from onnxparity import compare

pytestmark = pytest.mark.quick

X = {"x": normal(4, 8)}
W = normal(8, 8, seed=1)
LAYER = "h = MatMul(x, w) t = Tanh(h) y = Mul(t, s)"


def test_one_changed_weight_is_named_with_its_place():
    changed = W.copy()
    changed[2, 5] += 0.01
    finding = only_finding(compare(chain(LAYER, w=W, s=2.0), chain(LAYER, w=changed, s=2.0), X), "weights-differ")
    assert finding.candidate_nodes == ["h"]
    assert "one element, [2, 5]" in finding.summary
    assert "index 5 of axis 1" in finding.details[0]
    assert finding.fix.verified


def test_a_scaled_or_transposed_matrix_is_described():
    for changed, phrase in ((W * np.float32(1.0001), "1.0001 times as large"), (W.T, "axes 0 and 1 swapped")):
        finding = only_finding(compare(chain(LAYER, w=W, s=2.0), chain(LAYER, w=changed, s=2.0), X), "weights-differ")
        assert phrase in finding.summary


def test_other_weights_beside_another_attribute_are_a_rewrite():
    before, after = chain("y = Gemm(x, w)", w=W), chain("y = Gemm<alpha=2.0>(x, w)", w=W + 1)
    assert "alpha=2, not 1" in only_finding(compare(before, after, X), "graph-rewrite").summary


def test_swapped_operands():
    before, after = (chain(f"t = Tanh(x) d = Sub({order}) y = Sin(d)") for order in ("x, t", "t, x"))
    finding = only_finding(compare(before, after, X), "graph-rewrite")
    assert finding.candidate_nodes == ["d"]
    assert "another order" in finding.summary and "is negated" in finding.details[0]


def test_a_constant_is_blamed_where_it_is_read_though_it_hurts_later():
    body = "r = Relu(x) g = Add(r, eps) t = Transpose(g) u = Transpose(t) y = Log(u)"
    finding = only_finding(compare(chain(body, eps=1e-12), chain(body, eps=1e-10), X), "weights-differ")
    assert finding.candidate_nodes == ["g"]


def test_a_constant_that_several_nodes_read_is_one_finding():
    body = "a = Mul(x, s) b = Sin(a) c = Mul(b, s) d = Sin(c) y = Mul(d, s)"
    finding = only_finding(compare(chain(body, s=2.0), chain(body, s=3.0), X), "weights-differ")
    assert finding.candidate_nodes == ["a"] and "2 other nodes" in finding.details[-1]


def test_a_factor_that_became_one_is_blamed_and_not_its_reader():
    body = "a = Sin(x) b = Mul(a, s) y = MatMul(b, w)"
    before, after = chain(body, s=0.5, w=W), chain(body, s=1.0, w=W)
    assert only_finding(compare(before, after, X), "weights-differ").candidate_nodes == ["b"]


def test_the_reported_batch_normalization_is_both_invalid_and_in_another_mode():
    folder = CASES / "graphs/onnxscript_batchnorm_invalid"
    result = compare(folder / "before.onnx", folder / "after.onnx", folder / "inputs.npz")
    assert result.verdict == "invalid"
    assert [(finding.cause, finding.candidate_nodes) for finding in result.findings] == [
        ("invalid-model", ["n10"]),
        ("training-mode", ["n10"]),
    ]
    assert "Trimming" in result.findings[0].details[0]


def test_training_mode_is_not_blamed_when_the_weights_differ_too():
    ones = np.ones(8)
    before = chain(
        "y, m, v = BatchNormalization<training_mode=1>(x, s, b, mean, o)", s=ones, b=ones * 3, mean=ones * 4, o=ones * 5
    )
    after = chain("y = BatchNormalization(x, s, b, mean, o)", s=ones * 2, b=ones * 3, mean=ones * 4, o=ones * 5)
    only_finding(compare(before, after, X), "graph-rewrite")


def test_dropout_left_on():
    before = chain("t = Sin(x) d = Dropout(t, p, on) y = Cos(d)", p=0.5, on=True)
    unoptimized = saved(before, "model.onnx") + "@ort:opt=none"  # ONNX Runtime removes even a Dropout that is on
    finding = only_finding(compare(unoptimized, chain("t = Sin(x) y = Cos(t)"), X), "training-mode")
    assert "d" in finding.reference_nodes


NORM = "a = Mul(x, s) q = Mul(a, a) m = ReduceMean<axes=[-1]>(q) r = Sqrt(m) y = Div(a, r)"


def test_overflow_is_precision_in_either_order():
    wide, narrow = saved(chain(NORM, s=300.0), "a.onnx"), saved(to_float16(chain(NORM, s=300.0)), "b.onnx")
    finding = only_finding(compare(wide, f"{narrow}@reference", X), "precision")
    assert (finding.candidate_nodes, finding.at_fault, finding.fix.verified) == (["q"], "candidate", True)
    finding = only_finding(compare(f"{narrow}@reference", wide, X), "precision")
    assert (finding.reference_nodes, finding.at_fault) == (["q"], "reference")


def test_a_wrong_constant_under_float16_is_not_precision():
    result = compare(chain(LAYER, w=W, s=2.0), to_float16(chain(LAYER, w=W * 1.02, s=2.0)), X)
    assert only_finding(result, "weights-differ").candidate_nodes == ["h"]


def test_a_tie_counts_only_on_the_users_input():
    before = chain("h = Div(x, s) y = Floor(h)", "64", s=49.0)
    after = chain("h = Mul(x, s) y = Floor(h)", "64", s=np.nextafter(np.float32(1 / 49), np.float32(0)))
    on_edges = {"x": np.arange(1, 65, dtype=np.float32) * 49}
    assert only_finding(compare(before, after, on_edges), "tie").candidate_nodes == ["y"]
    assert compare(before, after, ranges={"x": (49, 49)}).ok


def test_a_moved_threshold_is_no_tie():
    before, after = (chain("g = Greater(x, t) y = Cast<to=1>(g)", t=threshold) for threshold in (0.0, 0.3))
    only_finding(compare(before, after, X), "weights-differ")


def test_a_wrong_score_before_argmax_is_no_tie():
    text = "(float[4,8] x) => (int64[4,1] y) { h = MatMul(x, w) y = ArgMax<axis=1>(h) }"
    assert only_finding(compare(model(text, w=W), model(text, w=W.T), X), "weights-differ").candidate_nodes == ["h"]


def test_swapped_outputs_and_inputs():
    def two(first, second, a="a", b="b"):
        body = f"{first} = Sin({a}) t = Exp({a}) u = Tanh({b}) {second} = Sub(t, u)"
        return model(f"(float[8] a, float[8] b) => (float[8] p, float[8] q) {{ {body} }}")

    assert "--map p=q" in only_finding(compare(two("p", "q"), two("q", "p")), "names-swapped").fix.summary
    assert "--map a=b" in only_finding(compare(two("p", "q"), two("p", "q", "b", "a")), "names-swapped").fix.summary
    assert compare(two("p", "q"), two("q", "p"), map={"p": "q", "q": "p"}).verdict == "identical"


@upstream.relies_on("ort_maxpool_same_dilation")
@upstream.relies_on("ort_reducemax_nan")
def test_the_specification_settles_a_shape_but_not_a_value():
    def blame(case):
        folder = CASES / "runtimes" / case
        result = compare(f"{folder}/model.onnx@reference", folder / "model.onnx", folder / "inputs.npz")
        return only_finding(result, "runtime-kernel").at_fault

    assert blame("ort_maxpool_same_dilation") == "candidate"
    assert blame("ort_reducemax_nan") == "unknown"


@upstream.relies_on("ort_layernorm_keepdims")
def test_the_passes_named_cure_it_and_none_can_go():
    folder = CASES / "runtimes/ort_layernorm_keepdims"
    path, inputs = folder / "model.onnx", folder / "inputs.npz"
    passes = only_finding(compare(f"{path}@ort:opt=none", path, inputs), "runtime-optimization").passes
    assert len(passes) == 2
    assert compare(f"{path}@ort:opt=none", f"{path}@ort:disable={','.join(passes)}", inputs).ok
    for one in passes:
        assert not compare(f"{path}@ort:opt=none", f"{path}@ort:disable={one}", inputs).ok


@upstream.relies_on("ort_int_reciprocal_mul")
def test_the_optimizer_is_blamed_on_the_reference_too():
    folder = CASES / "runtimes/ort_int_reciprocal_mul"
    result = compare(folder / "model.onnx", f"{folder}/model.onnx@reference", folder / "inputs.npz")
    finding = only_finding(result, "runtime-optimization")
    assert (finding.at_fault, finding.reference_nodes) == ("reference", ["n17", "n18"])


def test_an_operator_that_only_the_runtime_knows_is_a_note():
    result = compare(chain("y = Gelu(x)", opset=20), chain("y = com.microsoft.Gelu(x)"), X)
    assert result.ok and any("does not know Gelu" in note for note in result.notes)


def test_the_rest_is_still_checked_beside_an_unknown_operator():
    broken = chain("h = MatMul(x, w) y = com.microsoft.Gelu(h)", w=normal(7, 8))
    assert only_finding(compare(chain("y = Tanh(x)"), broken, X), "invalid-model", "invalid").candidate_nodes[0] == "h"


def test_a_value_defined_twice():
    result = compare(chain("t = Sin(x) y = Cos(t)"), chain("y = Sin(x) y = Cos(y)"), X)
    assert "single static assignment" in only_finding(result, "invalid-model", "invalid").summary


def test_a_nameless_node_goes_by_its_type_and_output():
    before, after = chain("t = Sin(x) y = Cos(t)"), chain("t = Tan(x) y = Cos(t)")
    for node in after.graph.node:
        node.ClearField("name")
    onnx.checker.check_model(after)
    assert only_finding(compare(before, after, X), "graph-rewrite").candidate_nodes == ["Tan:t"]


def test_a_budget_replaces_the_allowance():
    before, after = chain(LAYER, w=W, s=2.0), chain(LAYER, w=W, s=2.001)
    assert compare(before, after, X, atol=0.01).verdict == "equivalent"
    only_finding(compare(before, after, X, atol=1e-5), "weights-differ")
    assert compare(before, to_float16(before), X, atol=1e-6).verdict == "different"


def test_two_faults_side_by_side_or_one_after_the_other():
    body = "a = {}(x) b = {}(x) c = Add(a, b) y = Sin(c)"
    result = compare(chain(body.format("Elu", "Tanh")), chain(body.format("Selu", "Erf")), X)
    assert [finding.candidate_nodes for finding in result.findings] == [["a"], ["b"]]
    body = "a = LeakyRelu<alpha={}>(x) b = MatMul(a, w) y = Sin(b)"
    result = compare(chain(body.format(0.1), w=W), chain(body.format(0.2), w=W.T), X)
    assert [finding.cause for finding in result.findings] == ["graph-rewrite", "weights-differ"]


@upstream.relies_on_a_difference("m.onnx", "m.onnx@openvino")
def test_a_runtime_without_float64_is_one_finding():
    path = saved(model("(double[4,8] x) => (double[4,8] y) { a = Mul(x, x) b = Add(a, x) y = Mul(b, a) }"), "m.onnx")
    assert only_finding(compare(path, f"{path}@openvino"), "precision").at_fault == "candidate"


def test_a_fault_in_positions_that_several_nodes_read_is_placed_and_told_once():
    body = """shape = Shape(x) n = Gather(shape, one) steps = Range(zero, n, one) places = Cast<to=1>(steps)
        bent = {}(places) bias = Sin(bent) a = Add(x, bias) b = Tanh(a) y = Mul(b, bias)"""
    before, after = (chain(body.format(op), "4,n", zero=np.array(0), one=np.array(1)) for op in ("Sqrt", "Exp"))
    assert only_finding(compare(before, after, X), "graph-rewrite").candidate_nodes == ["bent"]


def test_the_search_goes_to_the_rows_in_which_two_tables_differ():
    table = normal(5000, 4)
    changed = table.copy()
    changed[4321] *= 1.5
    sides = [model("(int64[3] i) => (float[3,4] y) { y = Gather(w, i) }", w=each) for each in (table, changed)]
    result = compare(*sides, {"i": np.array([1, 2, 3])})
    assert only_finding(result, "weights-differ").candidate_nodes == ["y"] and 4321 in result.failing_input["i"]


def test_an_overflow_that_the_cpu_hides_fails_on_a_generated_input_or_is_a_warning_as_run():
    reference = chain("a = Mul(x, k) b = Mul(a, a) c = Sqrt(b) y = Div(c, k)", k=1000.0)
    assert only_finding(compare(reference, to_float16(reference)), "precision").candidate_nodes == ["b"]
    result = compare(reference, to_float16(reference), search="none", float16="as-run")
    assert result.ok and "a GPU will not" in result.notes[-1]


def test_a_tolerance_tells_large_integers_apart():
    sides = [model("(int64[2] x) => (int64[2] y) { y = Add(x, k) }", k=2**60 + step) for step in (0, 1)]
    assert [compare(*sides, atol=atol).ok for atol in (0, 1)] == [False, True]


@pytest.mark.parametrize(
    ("faulty", "scale", "seed"),
    [
        pytest.param(1, 100, 0, id="the layer is silenced, so the next computes what it should have"),
        pytest.param(0, 5, 1, id="beside huge outliers, the values of all layers look alike"),
    ],
)
def test_a_fault_in_a_norm_is_not_paired_with_a_later_layer(faulty, scale, seed):
    """The norms are T5's, whose fusion in ONNX Runtime breaks if the fix brings a second Cast."""

    def layers(faulty):
        body, weights = "", {"two": 2.0, "one": 1.0, "epsilon": 1e-6}
        for index, (source, result) in enumerate(zip(["x", *"abcde"], [*"abcde", "y"], strict=True)):
            operands = f"two, cast{index}" if index == faulty else f"cast{index}, two"
            body += f"""
                cast{index} = Cast<to=1>({source}) pow{index} = Pow({operands})
                mean{index} = ReduceMean<axes=[-1]>(pow{index}) safe{index} = Add(mean{index}, epsilon)
                root{index} = Sqrt(safe{index}) scale{index} = Div(one, root{index})
                normed{index} = Mul(cast{index}, scale{index}) gained{index} = Mul(gain{index}, normed{index})
                branch{index} = MatMul(gained{index}, w{index}) {result} = Add(cast{index}, branch{index})"""
            weights |= {f"w{index}": normal(64, 64, seed=index), f"gain{index}": normal(64, seed=index)}
        return chain(body, "4,64", **weights)

    result = compare(layers(None), layers(faulty), {"x": scale * normal(4, 64, seed=seed)})
    finding = only_finding(result, "graph-rewrite")
    assert finding.reference_nodes == finding.candidate_nodes == [f"pow{faulty}"]
    assert finding.fix.verified


def test_wrong_sizes_that_several_reshapes_share_are_one_finding():
    """An exporter works out the sizes for each Reshape, and an optimizer once for all."""

    def attention(sizes, reads):
        body = f"s = Shape<end=1>(x) {sizes}"
        for index, (name, order) in enumerate({"q": "1,0,2", "k": "1,2,0", "v": "1,0,2"}.items()):
            body += f""" {name}0 = MatMul(x, w{index}) {name}1 = Reshape({name}0, {reads[index]})
                {name} = Transpose<perm=[{order}]>({name}1)"""
        body += " a = MatMul(q, k) p = Softmax(a) m = MatMul(p, v) t = Transpose<perm=[1,0,2]>(m) y = Flatten(t)"
        weights = {f"w{index}": normal(8, 8, seed=index) for index in range(3)}
        return chain(body, "length,8", two=2, four=4, front=[0], heads=[2], width=[4], **weights)

    own = "h{0} = Unsqueeze(two, front) d{0} = Unsqueeze(four, front) sizes{0} = Concat<axis=0>(s, h{0}, d{0}) "
    before = attention("".join(map(own.format, range(3))), ["sizes0", "sizes1", "sizes2"])
    after = attention("shared = Concat<axis=0>(s, width, heads)", ["shared"] * 3)
    finding = only_finding(compare(before, after, X, fix="fixed.onnx"), "graph-rewrite")
    assert finding.candidate_nodes == ["shared", "q1"] and "[4, 4, 2]" in finding.summary
    assert len(onnx.load("fixed.onnx").graph.node) == len(after.graph.node) + 2


def test_what_pairs_up_by_chance_after_a_wrong_shape_is_no_further_finding():
    """With the axes exchanged, the positions along one are those that the reference has along the other."""

    def positioned(sizes):
        body = """r = Reshape(x, sizes) s = Shape(r)
            n = Gather(s, zero) rows = Range(zero, n, one) down = Unsqueeze(rows, last) a = Cast<to=1>(down)
            m = Gather(s, one) columns = Range(zero, m, one) across = Unsqueeze(columns, first) b = Cast<to=1>(across)
            c = Mul(r, a) d = Add(c, b) e = Sin(d) f = Tanh(e) t = Shape(x) y = Reshape(f, t)"""
        return chain(body, "batch,length", sizes=sizes, zero=0, one=1, first=[0], last=[1])

    finding = only_finding(compare(positioned([4, 8]), positioned([8, 4]), X), "weights-differ")
    assert finding.candidate_nodes == ["r"] and finding.fix.verified
