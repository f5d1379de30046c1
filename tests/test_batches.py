"""Batch independence of files."""

import numpy as np
import pytest
from helpers import chain, model, normal, only_finding
from test_no_false_alarm import by_dynamic_quantization, transformer

from onnxparity import UsageError, check


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        ("t = Sin(x) mixer = Softmax<axis=0>(t) y = Cos(mixer)", "axes include the batch axis"),
        ("t = Sin(x) mixer = ReduceMean<axes=[0]>(t) y = Sub(x, mixer)", "axes include the batch axis"),
        ("t = Transpose(x) s = Shape(x) mixer = Reshape(t, s) y = Sin(mixer)", "from one row to another"),
        ("t = Transpose(x) mixer = MatMul(t, x) y = MatMul(x, mixer)", "mixes rows"),
    ],
)
def test_the_first_node_that_mixes_rows(body, phrase):
    finding = only_finding(check(chain(body, "batch,8"), {"x": normal(1, 8)}), "batch-dependence")
    assert finding.candidate_nodes == ["mixer"] and phrase in finding.summary


def test_rows_that_mix_and_part_again_are_no_alarm():
    result = check(chain("top = ReduceMax(x) shifted = Sub(x, top) y = Softmax(shifted)", "batch,8"))
    assert result.ok and "batch independence" in result.coverage.checks, result


def test_padding_is_no_alarm_and_dynamic_quantization_is_one():
    result = check(transformer(), search="none")
    assert result.ok and "batch independence" in result.coverage.checks, result
    finding = only_finding(check(by_dynamic_quantization(transformer()), search="none"), "batch-dependence")
    assert finding.candidate_ops == ["DynamicQuantizeLinear"]


def test_inputs_and_outputs_without_a_batch_axis():
    text = """(float[8,8] table, float[8,batch] x) => (float[8,batch] y, float loss) {
        y = MatMul(table, x) loss = ReduceSum<keepdims=0>(y) }"""
    result = check(model(text))
    assert result.ok and "batch independence" in result.coverage.checks and '"loss"' in result.notes[0]


def test_an_axis_counts_only_if_it_is_named_or_chosen():
    for size in ("nodes", "N", "4"):
        proto = chain("y = Softmax<axis=0>(x)", f"{size},8")
        assert check(proto).ok
        only_finding(check(proto, batch_axis=0), "batch-dependence")
    only_finding(check(proto, {"x": np.zeros((4, 8))}, batch_axis={"x": 0}), "batch-dependence")
    with pytest.raises(UsageError, match="names no axis"):
        check(proto, batch_axis="rows")
