import onnx
import pytest
from helpers import CASES, chain, model
from hypothesis import given
from hypothesis import strategies as st

from onnxparity.graph.load import load_model
from onnxparity.graph.validity import violation_in

pytestmark = pytest.mark.quick

LINES = ["a = Relu(x)", "b = Neg(a)", "c = Add(a, b)", "y = Tanh(c)"]


def annotated(proto, name, shape, dtype=onnx.TensorProto.FLOAT):
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info(name, dtype, shape))
    return proto


@given(st.permutations(LINES))
def test_any_other_order_of_the_nodes_is_harmless(lines):
    proto = chain("\n".join(lines))
    written = proto.SerializeToString()
    violation = violation_in(proto)
    assert violation is None if lines == LINES else violation.harmless == ("unsorted-nodes",)
    assert proto.SerializeToString() == written


def test_unsorted_nodes_in_a_branch_are_harmless():
    proto = model("""(float[4] x, bool c) => (float[4] y) {
        y = If(c) <then_branch = t () => (float[4] p) { p = Neg(q)  q = Relu(a) },
                   else_branch = e () => (float[4] r) { r = Abs(a) }>
        a = Tanh(x) }""")
    assert violation_in(proto).harmless == ("unsorted-nodes",)


def test_each_harmless_kind_is_named_only_where_it_is_needed():
    assert violation_in(annotated(chain("\n".join(LINES)), "b", [4, 9])).harmless == ("stale-inner-shape",)
    both = annotated(chain("\n".join(LINES[::-1])), "b", [32])
    assert violation_in(both).harmless == ("unsorted-nodes", "stale-inner-shape")
    assert violation_in(model("(float[4] x) => (float[5] y) { y = Neg(x) }")).harmless == ("stale-output-shape",)


def test_a_real_violation_behind_a_harmless_one_is_the_one_reported():
    violation = violation_in(chain("y = MatMul(a, a)  a = Relu(x)"))
    assert not violation.harmless and [node.label for node in violation.nodes] == ["y"]
    assert "matrix multiplication" in violation.message


@pytest.mark.parametrize(
    "proto",
    [
        chain("a = Add(x, b)  b = Neg(a)  y = Relu(x)"),
        chain("y = Neg(missing)"),
        annotated(chain("\n".join(LINES)), "b", [4, 8], onnx.TensorProto.INT64),
        model("(float[4] x) => (float[4,1] y) { y = Neg(x) }"),
    ],
    ids=["a cycle", "an undefined value", "a wrong element type", "a wrong output rank"],
)
def test_other_violations_are_not_harmless(proto):
    assert violation_in(proto).harmless == ()


@pytest.mark.parametrize(
    "path",
    [
        "graphs/onnxscript_batchnorm_invalid/after.onnx",
        "graphs/onnxscript_same_pad_dilation/after.onnx",
        "graphs/onnxoptimizer_squeeze_negative_axes/after.onnx",
        "pytorch/output_name_collision/model.onnx",
    ],
)
def test_the_reported_invalid_files_are_not_harmless(path):
    assert violation_in(load_model(CASES / path).skeleton).harmless == ()
