"""What keeps large models cheap must not change an answer. Times and memory are measured in benchmarks/."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import chain, model, normal, only_finding, repro, run, saved
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from onnxparity import UsageError, compare, dump
from onnxparity.graph.load import load_model
from onnxparity.runtimes.reference import Reference
from onnxparity.sides.engine import Engine
from onnxparity.sides.workspace import Mappings


def stack(layers, width, *, folded=False, fault=None, factor=1.0):
    """Folded, each layer's scale is in its matrix, so that its nodes pair only by value."""
    body, weights = ["h0 = Neg(x)"], {"scale": 0.3}
    for index in range(layers):
        weight = normal(width, width, seed=index) / np.float32(width**0.5)
        weights[f"w{index}"] = weight * np.float32(0.3 if folded else 1) * np.float32(factor if index == fault else 1)
        scaling = "" if folded else f"s{index} = Mul(m{index}, scale)"
        body += [f"t{index} = Tanh(h{index}) m{index} = MatMul(t{index}, w{index}) {scaling}"]
        body += [f"h{index + 1} = Add(h{index}, {'m' if folded else 's'}{index})"]
    return chain(f"{' '.join(body)} y = Neg(h{layers})", f"n,{width}", **weights)


@given(
    st.lists(st.tuples(st.integers(0, 5000), st.sampled_from("efbq"), st.booleans()), max_size=5), st.text(max_size=9)
)
def test_weights_left_in_the_file_are_the_ones_that_protobuf_reads(tensors, text):
    proto = chain("y = Neg(x)")
    proto.doc_string = proto.graph.doc_string = text
    for index, (size, dtype, is_raw) in enumerate(tensors):
        array = (normal(size, seed=index) * 50).clip(-99, 99).astype(dtype)
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        proto.graph.initializer.append(onnx.helper.make_tensor(f"w{index}", code, [size], array, raw=is_raw))
    loaded = load_model(Path(saved(proto, "model.onnx")))
    assert loaded.skeleton.graph.doc_string == loaded.skeleton.doc_string == text
    for tensor in proto.graph.initializer:
        np.testing.assert_array_equal(loaded.graph.constants[tensor.name].array(), numpy_helper.to_array(tensor))


@given(st.floats(0.001, 0.999))
def test_a_file_that_is_cut_short_anywhere_is_refused(share):
    data = stack(2, 64).SerializeToString()
    Path("model.onnx").write_bytes(data[: int(share * len(data))])
    with pytest.raises(UsageError):
        load_model(Path("model.onnx"))


def test_windows_give_the_same_values_and_the_same_finding(monkeypatch):
    sides, inputs = (stack(12, 64), stack(12, 64, folded=True, fault=7, factor=1.01)), {"x": normal(512, 64)}
    whole = dump(sides[0], inputs).arrays
    real, sizes = Engine.run, []

    def watched(self, graph, feeds):
        results = real(self, graph, feeds)
        sizes.append(sum(value.nbytes for value in results.values()))
        return results

    monkeypatch.setattr(Engine, "run", watched)
    in_windows = dump(sides[0], inputs, memory=2 << 20).arrays
    assert whole.keys() == in_windows.keys() and all(np.array_equal(whole[name], in_windows[name]) for name in whole)
    assert only_finding(compare(*sides, inputs, memory=2 << 20), "graph-rewrite").candidate_nodes == ["m7"]
    assert max(sizes) <= 1 << 19 < sum(value.nbytes for value in whole.values()) / 10


def test_a_memory_budget_needs_a_unit():
    saved(chain("y = Neg(x)"), "m.onnx")
    assert run("check", "m.onnx", "--memory", "1.5 GiB").code == 0
    assert "should look like 500M" in run("check", "m.onnx", "--memory", "500").err


def test_a_graph_with_thousands_of_like_values():
    reference = stack(200, 16)
    assert compare(reference, stack(200, 16, folded=True), search="none").verdict == "equivalent"
    faulty = stack(200, 16, folded=True, fault=150, factor=1.01)
    assert only_finding(compare(reference, faulty), "graph-rewrite").candidate_nodes == ["m150"]


def test_the_quick_check_passes_rounding_and_not_a_small_fault(monkeypatch):
    def normalized(projection, factor=1.0):
        """ONNX Runtime fuses the normalization, and so rounds it differently with its optimizations on."""
        mean = "ReduceMean<axes=[-1]>"
        norm = f"u = {mean}(x) d = Sub(x, u) p = Pow(d, two) v = {mean}(p) e = Add(v, tiny) r = Sqrt(e) n = Div(d, r)"
        body = f"{norm} g = Mul(n, gain) h = Add(g, gain) {projection}"
        weights = {
            "w": normal(1100, 1100) * np.float32(factor),
            "gain": normal(1100),
            "two": 2.0,
            "tiny": 1e-5,
            "k": 3.0,
            "third": 0.3333333,
        }
        return chain(body, "16,1100", **weights)

    plain, inputs = "m = MatMul(h, w) y = Mul(m, k)", {"x": normal(16, 1100, seed=1)}
    assert only_finding(compare(normalized(plain), normalized(plain, 1.0001), inputs), "weights-differ")
    monkeypatch.setattr("onnxparity.evidence.experiments.noise_model", None)
    assert (
        compare(normalized(plain), normalized("m = MatMul(h, w) y = Div(m, third)"), inputs, search="none").verdict
        == "equivalent"
    )


@pytest.mark.slow
def test_a_model_over_two_gigabytes():
    rows, width = 2**19 + 1000, 1024
    with Path("table.data").open("wb") as file:
        file.write(normal(8, width).tobytes())
        file.truncate(4 * rows * width)
    table = onnx.TensorProto(name="w", dims=[rows, width], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
    table.external_data.add(key="location", value="table.data")
    for op in ("Tanh", "Erf"):
        proto = model(f"(int64[4] i) => (float[4,{width}] y) {{ a = Gather(w, i) y = {op}(a) }}")
        proto.graph.initializer.append(table)
        Path(f"{op}.onnx").write_bytes(proto.SerializeToString())
    result = compare("Tanh.onnx", "Erf.onnx", {"i": np.arange(4)}, repro="repro", fix="fixed.onnx")
    assert only_finding(result, "graph-rewrite").candidate_nodes == ["y"] and repro() == 1
    assert result.fix.path and Path("fixed.onnx.data").stat().st_size > 2**31
    Path("fixed.onnx.data").unlink()


def test_past_the_budget_the_inner_values_of_a_passed_input_leave_the_temporary_folder(monkeypatch):
    sizes, own = [], Mappings.own

    def measuring(self, path):
        with suppress(FileNotFoundError):  # the other side's thread may remove a file meanwhile
            sizes.append(sum(each.stat().st_size for each in path.parent.glob("*.values")))
        return own(self, path)

    monkeypatch.setattr(Mappings, "own", measuring)
    samples = [{"x": normal(1024, 64, seed=seed)} for seed in range(6)]
    assert compare(stack(20, 64), stack(20, 64, folded=True), samples, memory=8 << 20, search="none").ok
    one_trace = sum(each.nbytes for each in dump(stack(20, 64), samples[0]).arrays.values())
    assert one_trace / 2 < max(sizes) < 3 * one_trace


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 50001)])
def test_the_reference_runtime_gives_its_own_erf_though_it_works_in_pieces(shape):
    proto, x = chain("y = Erf(x)", ",".join(map(str, shape))), np.asarray(normal(*shape))
    (expected,) = ReferenceEvaluator(proto).run(None, {"x": x})
    actual = Reference().load(saved(proto, "erf.onnx"), {})({"x": x})["y"]
    np.testing.assert_array_equal(actual, expected, strict=True)
