"""Faults inside If, Loop, Scan and local functions are placed at the inner node."""

import numpy as np
import pytest
import upstream
from helpers import model, normal, only_finding, saved

from onnxparity import compare, dump

pytestmark = pytest.mark.quick

X = {"x": normal(4, 8)}


def branching(slope):
    return model(
        f"""(float[4,8] x, bool flag) => (float[4,8] y) {{
            s = Sin(x)
            picked = If(flag) <
                then_branch = yes () => (float[4,8] c) {{ b = Sub(s, half) c = LeakyRelu<alpha={slope}>(b) }},
                else_branch = no () => (float[4,8] d) {{ d = Abs(s) }}>
            y = Tanh(picked) }}""",
        half=0.5,
    )


def looping(limit):
    return model(
        """(float[4,8] x) => (float[4,8] y) {
            y = Loop(trips, "", x) <body = step (int64 i, bool go, float[4,8] state) => (bool more, float[4,8] next) {
                more = Identity(go) grown = Add(state, one) capped = Min(grown, limit) next = Abs(capped) }> }""",
        trips=np.array(6),
        one=1.0,
        limit=limit,
    )


def scanning(op):
    return model(
        f"""(float[4,8] x) => (float[8] y, float[4,8] rows) {{
            y, rows = Scan(start, x) <num_scan_inputs = 1, body = step (float[8] sum, float[8] row)
                => (float[8] next, float[8] out) {{ bent = {op}(row) next = Add(sum, bent) out = Neg(next) }}> }}""",
        start=np.zeros(8),
    )


def test_the_search_takes_the_other_branch():
    result = compare(branching(0.1), branching(0.2), X | {"flag": np.array(False)})
    finding = only_finding(result, "graph-rewrite")
    assert finding.candidate_nodes == ["c"] and "Inside then_branch of If picked." in finding.details
    assert result.failing_input["flag"]


def test_a_fault_that_starts_in_a_later_iteration():
    finding = only_finding(compare(looping(100.0), looping(3.5), {"x": np.abs(X["x"]) / 9}), "weights-differ")
    assert finding.candidate_nodes == ["capped"] and "Inside iteration 3 of Loop y." in finding.details


def test_scan():
    assert only_finding(compare(scanning("Sin"), scanning("Tanh"), X), "graph-rewrite").candidate_nodes == ["bent"]


@upstream.relies_on("reference_softmax_opset11")
def test_a_kernel_in_a_subgraph():
    proto = model(
        """(float[2,4,4] x, bool flag) => (float[2,4,4] y) { y = If(flag) <
            then_branch = yes () => (float[2,4,4] b) { a = Sin(x) p = Softmax<axis=1>(a) b = Neg(p) },
            else_branch = no () => (float[2,4,4] c) { c = Abs(x) }> }""",
        opset=11,
    )
    result = compare(saved(proto, "model.onnx") + "@reference", "model.onnx")
    assert only_finding(result, "runtime-kernel").candidate_nodes == ["p"]


def test_a_local_function():
    def with_function(op):
        function = f'<domain: "local", opset_import: ["" : 17]> Block (a) => (c) {{ inner = {op}(a) c = Neg(inner) }}'
        return model("(float[4,8] x) => (float[4,8] y) { h = local.Block(x) y = Cos(h) }", functions=function)

    finding = only_finding(compare(with_function("Sin"), with_function("Tanh"), X), "graph-rewrite")
    assert finding.candidate_nodes == ["inner"] and '"Block"' in finding.details[0]


def test_dump_looks_inside():
    arrays = dump(looping(100.0), X).arrays
    np.testing.assert_array_equal(arrays["grown/0"], X["x"] + 1)
    np.testing.assert_array_equal(arrays["next/5"], arrays["y"])
    assert "d" in dump(branching(0.1), X | {"flag": np.array(False)}).arrays
