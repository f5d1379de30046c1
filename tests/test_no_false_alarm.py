"""Correct rewrites, by hand and by the real tools, that must raise no alarm."""

import numpy as np
import onnx
import pytest
from helpers import chain, model, normal, only_finding, saved, to_float16

from onnxparity import check, compare

X = {"x": normal(4, 8)}
W = normal(8, 8, seed=1)


def transformer(width=32, scale=0.25):
    """An embedding and one encoder layer, spelled out as exporters do."""
    weights = {name: normal(width, width, seed=seed) / 5 for seed, name in enumerate(("wq", "wk", "wv", "w1", "w2"))}
    return model(
        f"""(int64[batch,length] input_ids, int64[batch,length] attention_mask) => (float[batch,length,{width}] y) {{
            e = Gather(table, input_ids)
            m = Cast<to=1>(attention_mask) hole = Sub(one, m) low = Mul(hole, lowest) bias = Unsqueeze(low, axis)
            q = MatMul(e, wq) k = MatMul(e, wk) v = MatMul(e, wv) kt = Transpose<perm=[0,2,1]>(k)
            dots = MatMul(q, kt) scaled = Mul(dots, scale) masked = Add(scaled, bias) p = Softmax(masked)
            mixed = MatMul(p, v) r = Add(mixed, e)
            mean = ReduceMean<axes=[-1]>(r) d = Sub(r, mean) sq = Pow(d, two) var = ReduceMean<axes=[-1]>(sq)
            safe = Add(var, eps) std = Sqrt(safe) n = Div(d, std) g = Mul(n, gain) normed = Add(g, shift)
            h = MatMul(normed, w1) hb = Add(h, shift) z = Div(hb, root) erf = Erf(z) up = Add(erf, one)
            gated = Mul(hb, up) act = Mul(gated, half) o = MatMul(act, w2) y = Add(o, normed) }}""",
        table=normal(50, width),
        gain=normal(width, seed=7),
        shift=normal(width, seed=8),
        lowest=np.finfo(np.float32).min,
        one=1.0,
        two=2.0,
        half=0.5,
        root=2**0.5,
        eps=1e-12,
        scale=scale,
        axis=[1],
        **weights,
    )


def by_onnxscript(proto):
    import onnxscript.optimizer

    return onnxscript.optimizer.optimize(proto)


def by_onnxslim(proto):
    import onnxslim

    return onnxslim.slim(proto)


def by_onnxsim(proto):
    import onnxsim

    return onnxsim.simplify(proto)[0]


def by_onnxoptimizer(proto):
    import onnxoptimizer

    return onnxoptimizer.optimize(proto)


def by_onnxruntime(proto):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "fused.onnx"
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return onnx.load("fused.onnx")


def by_dynamic_quantization(proto):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(saved(proto, "float.onnx"), "int8.onnx")
    return onnx.load("int8.onnx")


def by_version_converter(proto):
    return onnx.version_converter.convert_version(proto, 21)


TOOLS = [
    by_onnxscript,
    by_onnxslim,
    by_onnxsim,
    by_onnxoptimizer,
    by_onnxruntime,
    by_dynamic_quantization,
    by_version_converter,
    to_float16,
]


@pytest.mark.parametrize("tool", TOOLS)
def test_a_transformer_needs_no_flags(tool):
    result = compare(transformer(), tool(transformer()))
    assert result.ok or (tool is by_dynamic_quantization and result.summary.startswith("converted correctly")), result
    assert len(result.coverage.variations) >= 8


@pytest.mark.parametrize("tool", TOOLS)
def test_a_fault_still_shows_through_the_tool(tool):
    result = compare(transformer(), tool(transformer(scale=0.5)))
    assert result.verdict == "different" and len(result.findings) == 1, result
    assert "scaled" in result.findings[0].reference_nodes


@pytest.mark.parametrize("runtime", ["reference", "openvino", "ort:opt=none"])
def test_a_transformer_on_another_runtime(runtime):
    path = saved(transformer(), "model.onnx")
    assert (result := compare(path, f"{path}@{runtime}")).ok, result
    assert (result := check(f"{path}@{runtime}", search="none")).ok, result


@pytest.mark.parametrize("layout", ["QDQ", "QOperator"])
def test_static_quantization(layout):
    from onnxruntime import quantization

    body = "a = Conv<pads=[1,1,1,1]>(x, w) r = Relu(a) b = Conv<pads=[1,1,1,1]>(r, v) s = Add(b, x) y = Sigmoid(s)"
    path = saved(chain(body, "1,4,8,8", w=normal(4, 4, 3, 3) / 4, v=normal(4, 4, 3, 3, seed=1) / 4), "float.onnx")
    inputs = {"x": normal(1, 4, 8, 8)}

    class Reader(quantization.CalibrationDataReader):
        samples = iter([inputs])

        def get_next(self):
            return next(self.samples, None)

    form = quantization.QuantFormat[layout]
    quantization.quantize_static(
        path, "int8.onnx", Reader(), form, activation_type=quantization.QuantType.QUInt8, reduce_range=True
    )
    assert (result := compare(path, "int8.onnx", inputs)).ok, result
    assert (result := check("int8.onnx", inputs)).ok, result
    if layout == "QDQ":
        result = compare(path, "int8.onnx", {"x": inputs["x"] * 4})
        assert result.findings[0].cause == "calibration" and result.findings[0].evidence.facts["clipped"], result


def test_a_scale_moved_across_other_nodes():
    before = chain("h = MatMul(x, w) t = Transpose(h) r = Relu(t) u = Transpose(r) y = Mul(u, s)", w=W, s=0.3)
    after = chain("h = MatMul(x, w) t = Transpose(h) r = Relu(t) y = Transpose(r)", w=W * np.float32(0.3))
    assert compare(before, to_float16(after), X).ok


def test_a_gemm_split_around_a_small_bias():
    bias = normal(8) * 0.01
    before = chain("g = Gemm(x, w, b) y = Tanh(g)", w=W, b=bias)
    after = chain("h = MatMul(x, w) g = Add(h, b) y = Tanh(g)", w=W, b=bias)
    assert (result := compare(before, to_float16(after), X)).ok, result


def test_tiny_probabilities_that_float16_flushes():
    proto = chain("h = Mul(x, s) y = Softmax(h)", s=8.0)
    assert compare(proto, saved(to_float16(proto), "half.onnx") + "@reference", X).ok


def test_a_long_sum_in_another_order():
    path = saved(model("(float[65536,4] x) => (float[1,4] y) { y = ReduceSum(x, axes) }", axes=[0]), "sum.onnx")
    for runtime in ("reference", "openvino"):
        assert compare(path, f"{path}@{runtime}", {"x": np.abs(normal(65536, 4))}).ok


def test_a_sigmoid_far_from_zero():
    path = saved(chain("h = Sub(x, s) y = Sigmoid(h)", s=10.0), "model.onnx")
    assert (result := compare(f"{path}@reference", path, X)).ok, result


def test_nan_and_infinity_agree_with_themselves():
    path = saved(chain("r = Round(x) l = Log(r) y = Mul(l, s)", s=1.1), "model.onnx")
    assert compare(f"{path}@reference", path, X).ok


def test_a_difference_that_reaches_no_output_is_a_note():
    body = "h = Add(x, s) y = Softmax(h)"
    result = compare(chain(body, s=0.1), to_float16(chain(body, s=0.7)), X, search="none")
    assert result.ok and len(result.notes) == 1 and "Add h" in result.notes[0], result


def test_one_wrong_element_in_a_million_is_still_seen():
    bias = np.zeros((1000, 1000))
    spoiled = bias.copy()
    spoiled[123, 456] = 1e-3
    before, after = (chain("h = Add(x, b) y = Sin(h)", "1000,1000", b=b) for b in (bias, spoiled))
    assert only_finding(compare(before, after), "weights-differ").gap.differing == 1


@pytest.mark.parametrize("runtime", ["reference", "openvino"])
def test_the_search_does_not_count_an_image_smaller_than_a_window(runtime):
    text = "(float[1,1,h,w] x) => (float[1,1,?,?] y) { y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) }"
    path = saved(model(text), "pool.onnx")
    assert (result := compare(path, f"{path}@{runtime}", {"x": normal(1, 1, 8, 8)})).ok, result


def test_a_fourier_transform_of_an_awkward_length():
    path = saved(model("(float[1,100,1] x) => (float[1,100,2] y) { y = DFT(x) }"), "dft.onnx")
    assert (result := compare(path, f"{path}@reference")).ok, result


def test_a_dead_channel_whose_weight_float16_clamps():
    gain = 1 + normal(256) / 9
    gain[7] = 1e-30
    proto = chain("h = Mul(x, s) y = Mul(h, gain)", "64,256", s=9.0, gain=gain)
    assert (result := compare(proto, to_float16(proto))).ok, result


def test_one_such_weight_that_does_matter_is_precision():
    gain = np.ones(256)
    gain[7] = 1e-30
    proto = chain("a = Exp(x) h = Mul(a, gain) y = Log(h)", "64,256", gain=gain)
    only_finding(compare(proto, to_float16(proto)), "precision")


def test_a_clamped_mask_counts_only_on_the_users_input():
    text = """(float[4,4] x, bool[1,4] mask) => (float[4,4] y) {
        allowed = And(mask, causal) bias = Where(allowed, zero, lowest) twice = Add(bias, bias)
        scores = Add(x, twice) y = Softmax(scores) }"""
    proto = model(text, causal=np.tri(4, dtype=bool), zero=0.0, lowest=-1e9)
    half = saved(to_float16(proto), "half.onnx") + "@reference"
    result = compare(proto, half)
    assert result.ok and [each.reason for each in result.coverage.set_aside] == ["masked"], result
    only_finding(compare(proto, half, {"x": normal(4, 4), "mask": [[0, 0, 1, 1]]}), "precision")
