"""Batch independence of files, and Triton configurations."""

from pathlib import Path

import numpy as np
import pytest
from helpers import CASES, chain, model, normal, only_finding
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


CONFIG = """name: "gru"  # comments, and fields that are not checked
platform: "onnxruntime_onnx"
max_batch_size: 8
dynamic_batching { preferred_batch_size: [ 4, 8 ] }
input [ { name: "input" data_type: TYPE_FP32 format: FORMAT_NONE dims: [ 5 ] } ]
output [ { name: "out", data_type: TYPE_FP32, dims: 200 } ]
instance_group [ { kind: KIND_CPU count: 1 } ]
parameters { key: "threads" value: { string_value: "1" } }
"""


def with_config(text, side=CASES / "serving/clean_gru_batch_first/model.onnx"):
    Path("config.pbtxt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    return check(side, triton_config="config.pbtxt", search="none")


@pytest.mark.parametrize(
    ("old", "new", "fix"),
    [
        ('name: "out"', 'name: "output"', 'name one of "out"'),
        ("TYPE_FP32 format", "TYPE_FP16 format", "write data_type: TYPE_FP32"),
        ("[ 5 ]", "[ -1, 5 ]", "write dims: [5]"),
        ("dims: 200", "dims: -1", "write dims: [200]"),
        ("max_batch_size: 8", "max_batch_size: 0", "write dims: [-1, 5]"),
    ],
)
def test_a_triton_configuration_that_does_not_fit(old, new, fix):
    result = with_config(CONFIG.replace(old, new))
    assert result.verdict == "invalid" and result.findings[0].fix.summary == fix


def test_a_triton_configuration_that_fits():
    assert with_config(CONFIG).ok
    assert with_config(CONFIG.replace("dims: [ 5 ]", "dims: [ 5, 1 ] reshape { shape: [ 5 ] }")).ok
    with pytest.raises(UsageError, match=r"config\.pbtxt as a Triton configuration: 3:"):
        with_config(CONFIG.replace(": 8", ": eight"))


def test_max_batch_size_makes_the_first_axis_a_batch_axis():
    assert "no dynamic first axis" in with_config("max_batch_size: 4", chain("y = Abs(x)")).findings[0].summary
    only_finding(with_config("max_batch_size: 4", chain("y = Softmax<axis=0>(x)", "rows,8")), "batch-dependence")
