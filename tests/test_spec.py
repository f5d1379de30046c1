"""The corners of the ONNX specification, and files that abuse them."""

import os
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from helpers import chain, model, normal, only_finding, plain_run, run, saved
from onnx import helper, numpy_helper

from onnxparity import UsageError, check, compare, dump

X = {"x": normal(4, 8)}
LOCAL = '<domain: "local", opset_import: ["" : 17, "local" : 1]>'


def leaky(default, call="y = local.Leaky(h)", last="Tanh"):
    functions = f"""
        {LOCAL} Leaky <alpha: float = {default}> (a) => (b) {{ b = LeakyRelu<alpha: float = @alpha>(a) }}
        {LOCAL} Outer <slope> (c) => (d) {{ d = local.Leaky<alpha: float = @slope>(c) }}"""
    return model(f"(float[4,8] x) => (float[4,8] y) {{ h = {last}(x) {call} }}", functions=functions)


@pytest.mark.parametrize(
    "call",
    ["y = local.Leaky(h)", "g = local.Leaky<alpha=0.7>(h) y = local.Leaky(g)", "y = local.Outer<slope=0.3>(h)"],
)
def test_a_fixed_model_keeps_a_functions_defaults(call):
    reference = saved(leaky(0.5, call), "reference.onnx")
    result = compare(reference, leaky(0.5, call, last="Erf"), X, fix="fixed.onnx")
    assert only_finding(result, "graph-rewrite").candidate_nodes == ["h"]
    np.testing.assert_allclose(plain_run("fixed.onnx", X), plain_run(reference, X), rtol=1e-6)


def test_an_attribute_that_is_passed_on_but_never_given_takes_the_inner_default():
    values = dump(leaky(0.5, "g = local.Outer<slope=0.1>(h) y = local.Outer(g)"), X).arrays
    np.testing.assert_allclose(values["y"], np.where(values["h"] < 0, 0.05, 1) * values["h"], rtol=1e-6)


def doubling(levels):
    functions = f"{LOCAL} F0 (a) => (b) {{ b = Neg(a) }}"
    for level in range(1, levels + 1):
        functions += f"{LOCAL} F{level} (a) => (b) {{ c = local.F{level - 1}(a) b = local.F{level - 1}(c) }}"
    return model(f"(float[4,8] x) => (float[4,8] y) {{ y = local.F{levels}(x) }}", functions=functions)


@pytest.mark.quick
def test_functions_that_expand_past_the_limit_are_refused():
    assert compare(doubling(4), chain("y = Identity(x)"), X).ok
    with pytest.raises(UsageError, match="200,000 nodes"):
        check(doubling(40))


def with_default(op, size=8, last="Tanh"):
    text = f"(float[4,{size}] x, float[{size}] k) => (float[4,{size}] y) {{ h = {op}(x, k) y = {last}(h) }}"
    return model(text, k=np.ones(size))


@pytest.mark.quick
def test_an_input_with_a_default_may_be_fed_or_left_out():
    fed, sides = X | {"k": np.full(8, 2, np.float32)}, (with_default("Mul"), with_default("Div"))
    assert compare(*sides, X).ok and compare(*sides).ok
    assert only_finding(compare(*sides, fed), "graph-rewrite").fix.verified
    assert compare(with_default("Mul"), with_default("Mul"), [fed, X]).coverage.samples == 2
    np.testing.assert_array_equal(dump(sides[0], fed).arrays["h"], 2 * X["x"])
    assert check(sides[0], fed).ok


def test_a_default_that_one_side_froze_or_dropped():
    frozen = chain("h = Mul(x, k) y = Tanh(h)", k=np.ones(8))
    assert compare(with_default("Mul"), frozen, X).ok
    assert not compare(with_default("Mul"), frozen, X | {"k": np.full(8, 2, np.float32)}).ok
    required = model("(float[4,8] x, float[8] k) => (float[4,8] y) { h = Mul(x, k) y = Tanh(h) }")
    assert compare(with_default("Mul"), required).ok and compare(required, with_default("Mul"), X).ok


@pytest.mark.parametrize("size", [8, 4096])
def test_a_fixed_model_keeps_the_default_of_an_input_that_was_fed(size):
    plain, reference = {"x": normal(4, size)}, saved(with_default("Mul", size), "reference.onnx")
    fed = plain | {"k": normal(size)}
    assert compare(reference, with_default("Mul", size, "Erf"), fed, fix="fixed.onnx").fix.path
    for inputs in (plain, fed):
        np.testing.assert_array_equal(plain_run("fixed.onnx", inputs), plain_run(reference, inputs))


def shadowing(op="Add"):
    body = f"""b (int64 i, bool go, float[4,8] w) => (bool again, float[4,8] next) {{
        again = Identity(go) next = {op}(w, x) }}"""
    return chain(f"start = Mul(x, w) y = Loop<body = {body}>(three, , start)", w=np.full((4, 8), 5.0), three=3)


@pytest.mark.quick
def test_a_bodys_input_hides_an_outer_initializer():
    values = dump(shadowing(), X).arrays
    np.testing.assert_allclose([values[f"next/{step}"] for step in range(3)], [n * X["x"] for n in (6, 7, 8)], 1e-6)
    finding = only_finding(compare(shadowing(), shadowing("Sub"), X), "graph-rewrite")
    assert finding.candidate_nodes == ["next"] and finding.fix.verified


def external(weight, *, lengths=True, name="m.onnx"):
    proto = chain("h = MatMul(x, a) y = MatMul(h, b)", f"4,{len(weight)}", a=weight, b=weight.T.copy())
    onnx.save(proto, name, save_as_external_data=True, location=f"{name}.data", size_threshold=0)
    proto = onnx.load(name, load_external_data=False)
    for tensor in () if lengths else proto.graph.initializer:
        tensor.external_data.remove(next(entry for entry in tensor.external_data if entry.key == "length"))
    Path(name).write_bytes(proto.SerializeToString())
    return name


@pytest.mark.parametrize("size", [4, 64])
@pytest.mark.parametrize("runtime", ["ort:opt=none", "reference"])
def test_external_data_without_lengths_or_with_a_hard_link(size, runtime):
    bare, linked = external(normal(size, size), lengths=False), external(normal(size, size), name="linked.onnx")
    os.link("linked.onnx.data", "backup")
    assert compare(bare, f"{linked}@{runtime}").ok and compare(linked, f"{bare}@{runtime}").ok
    wrong = external(normal(size, size, seed=1), lengths=False, name="wrong.onnx")
    assert compare(linked, f"{wrong}@{runtime}").findings[0].cause == "weights-differ"


def sparse_at(location, where):
    values = numpy_helper.from_array(np.float32([1, 2]), "w")
    Path(location).write_bytes(values.raw_data)
    onnx.external_data_helper.set_external_data(values, location)
    values.ClearField("raw_data")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array([0, 5])), [8])
    proto = chain("y = Add(x, w)")
    if where == "initializer":
        proto.graph.sparse_initializer.append(sparse)
    else:
        proto.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    Path("m.onnx").write_bytes(proto.SerializeToString())
    return "m.onnx"


@pytest.mark.quick
@pytest.mark.parametrize("where", ["initializer", "attribute"])
def test_a_sparse_tensors_data_may_not_lie_outside_the_folder(where, monkeypatch):
    Path("model").mkdir()
    monkeypatch.chdir("model")
    np.testing.assert_allclose(
        dump(sparse_at("w.data", where), X).arrays["y"] - X["x"], [[1, 0, 0, 0, 0, 2, 0, 0]] * 4, 1e-5
    )
    with pytest.raises(UsageError, match="outside the model's folder"):
        dump(sparse_at("../secret", where), X)


def test_strings_reach_a_model_with_a_bfloat16_output():
    proto = model("(string[2,n] s) => (bfloat16[2,n] y) { f = Cast<to=1>(s) y = Cast<to=16>(f) }")
    texts = np.array([["1.5", "-2"], ["0" * 200 + "3", "4"]], object)
    result = dump(proto, {"s": texts}).arrays["y"]
    assert result.dtype == ml_dtypes.bfloat16 and result.tolist() == [[1.5, -2], [3, 4]]


TOP = "(float[1,6] x) => (float[1,3] v, int64[1,3] i) {{ {} }}"
TIED = {"x": np.float32([[1, 7, 7, 0, 7, 7]])}


@pytest.mark.parametrize("breaker", ["reference", "candidate"])
def test_the_side_that_breaks_the_order_of_a_tie_is_named(breaker, monkeypatch):
    Path("unstable.py").write_text(UNSTABLE)
    Path("unstable-1.dist-info").mkdir()
    Path("unstable-1.dist-info/METADATA").write_text("Name: unstable\nVersion: 1\n")
    Path("unstable-1.dist-info/entry_points.txt").write_text("[onnxparity.runtimes]\nunstable = unstable:Unstable\n")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(Path.cwd()), os.environ.get("PYTHONPATH", "")]))
    path = saved(model(TOP.format("v, i = TopK(x, k)"), k=[3]), "m.onnx")
    np.savez("x.npz", **TIED)
    sides = (path, f"{path}@unstable")[:: 1 if breaker == "candidate" else -1]
    outcome = run("compare", *sides, "--inputs", "x.npz")
    assert outcome.code == 0 and f"the {breaker} does not keep to the order" in outcome.text


UNSTABLE = """
from onnxparity.runtimes.reference import Reference
from onnx.reference.ops import op_topk

sort = op_topk.topk_sorted_implementation

class Unstable(Reference):
    def load(self, path, options):
        def higher_index_first(x, k, axis, largest):
            values, indices = sort(x[:, ::-1], k, axis, largest)
            return values, x.shape[1] - 1 - indices

        op_topk.topk_sorted_implementation = higher_index_first
        return super().load(path, options)
"""


@pytest.mark.quick
@pytest.mark.parametrize("shape", [(10**15,), (2**62, 2**62), (10**30,), (10**9,)])
def test_an_array_header_with_a_huge_shape(shape):
    with Path("x.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile("x.npz", "w") as archive:
        archive.write("x.npy")
    for path in ("x.npy", "x.npz"):
        with pytest.raises(UsageError, match=f"cannot read {path}"):
            check(chain("y = Tanh(x)"), path)


@pytest.mark.quick
def test_a_values_name_cannot_climb_out_of_a_dump():
    def named(op):
        proto = chain(f"a = {op}(x) b = Neg(a) c = Abs(b) y = Sqrt(c)")
        for before, after, name in zip(proto.graph.node, proto.graph.node[1:], names, strict=False):
            before.output[0] = after.input[0] = name
        return proto

    names = ["../../up", "..\\up", "/block/Abs_output_0"]
    dump(named("Tanh"), X, output="values.npz")
    assert sorted(np.load("values.npz")) == ["..%2F..%2Fup", "..%5Cup", "/block/Abs_output_0", "x", "y"]
    assert compare("values.npz", named("Tanh")).ok
    assert compare("values.npz", named("Erf")).findings[0].candidate_nodes == ["a"]
