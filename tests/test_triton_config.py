"""A Triton configuration against its model."""

from pathlib import Path

import pytest
from helpers import CASES, chain, model, normal, only_finding, saved

from onnxparity import UsageError, check
from onnxparity.commands.triton.config import TRITON_RULES

CONFIG = """name: "gru"  # a comment
platform: "onnxruntime_onnx"
max_batch_size: 8
dynamic_batching { preferred_batch_size: [ 4, 8 ] }
input [ { name: "input" data_type: TYPE_FP32 format: FORMAT_NONE dims: [ 5 ] } ]
output [ { name: "out", data_type: TYPE_FP32, dims: 200 } ]
instance_group [ { kind: KIND_CPU count: 1 } ]
parameters { key: "threads" value: { string_value: "1" } }
"""


def with_config(text, side=CASES / "serving/clean_gru_batch_first/model.onnx", encoding="utf-8"):
    Path("config.pbtxt").write_text(text, encoding=encoding, newline="\r\n")
    return check(side, triton_config="config.pbtxt", search="none")


@pytest.mark.parametrize(
    ("old", "new", "fix"),
    [
        ('name: "out"', 'name: "output"', 'name one of "out"'),
        ("TYPE_FP32 format", "TYPE_FP16 format", "write data_type: TYPE_FP32"),
        ("[ 5 ]", "[ -1, 5 ]", "write dims: [5]"),
        ("dims: 200", "dims: -1", "write dims: [200]"),
        ("8\ndynamic_batching { preferred_batch_size: [ 4, 8 ] }", "0", "write dims: [-1, 5]"),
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


def entry(kind, name, rest="dims: 4", data_type="FP32"):
    return f'{kind} {{ name: "{name}" data_type: TYPE_{data_type} {rest} }} '


def control(rest="fp32_false_true: [0, 1]", kind="START", name="h"):
    return f'control_input {{ name: "{name}" control {{ kind: CONTROL_SEQUENCE_{kind} {rest} }} }} '


def sequence(*parts):
    return f"sequence_batching {{ {' '.join(parts)} }} "


def state(rest="dims: 4", output="z"):
    return f'state {{ input_name: "h" output_name: "{output}" data_type: TYPE_FP32 {rest} }}'


def batch_input(targets='"h"', data_type="FP32", source="x", kind="ELEMENT_COUNT"):
    names = f'target_name: {targets} source_input: "{source}"'
    return f"batch_input {{ kind: BATCH_{kind} data_type: TYPE_{data_type} {names} }} "


def warmup(name="x", dims=4):
    value = f"data_type: TYPE_FP32 dims: {dims} zero_data: true"
    return f'model_warmup {{ name: "w" batch_size: 1 inputs {{ key: "{name}" value {{ {value} }} }} }}'


def negation(x="n,4", h=None):
    """From x to y. With `h`, there is also an input h, which gives z."""
    if h is None:
        return chain("y = Neg(x)", x)
    ours = f"float[{h}]" if h else "float"
    return model(f"(float[{x}] x, {ours} h) => (float[{x}] y, {ours} z) {{ y = Neg(x) z = Neg(h) }}")


EIGHT, X, Y = "max_batch_size: 8 ", entry("input", "x"), entry("output", "y")
PLAIN = EIGHT + X + Y
UNBATCHED = entry("input", "x", "dims: [-1, 4]") + entry("output", "y", "dims: [-1, 4]")
RAGGED = EIGHT + entry("input", "x", "dims: -1 allow_ragged_batch: true") + entry("output", "y", "dims: -1")
SCATTER = 'batch_output { target_name: "%s" kind: BATCH_SCATTER_WITH_INPUT_SHAPE source_input: "x" } '
ZEROS = 'dims: 4 initial_state { name: "zeros" data_type: TYPE_FP32 dims: %d zero_data: true }'
ACCELERATOR = 'optimization { execution_accelerators { %s_execution_accelerator { name: "%s" } } }'

# Each case is a configuration, a model, and the rule or the kind of evidence that refuses them, if any.
# These hold for any backend, so `test_triton.py` also puts them to a real server.
IN_THE_CORE = {
    "plain": (PLAIN, negation(), None),
    "a misspelt field": (PLAIN + "dynamic_bathcing {}", negation(), "config_unknown_word"),
    "a misspelt inner field": (PLAIN + "dynamic_batching { max_queue_delay: 5 }", negation(), "config_unknown_word"),
    "a misspelt type": (EIGHT + entry("input", "x", data_type="FLOAT") + Y, negation(), "config_unknown_word"),
    "a field twice": (PLAIN + EIGHT, negation(), "config_repeats"),
    "two batchers": (PLAIN + "dynamic_batching {} sequence_batching {}", negation(), "config_repeats"),
    "steps": (PLAIN + "ensemble_scheduling {}", negation(), "ensemble"),
    "a negative batch": ("max_batch_size: -1 " + UNBATCHED, negation(), "max_batch_size"),
    "a batcher with no batch": (UNBATCHED + "dynamic_batching {}", negation(), None),
    "a cached sequence": (PLAIN + sequence() + "response_cache { enable: true }", negation(), "cache"),
    "a CPU with gpus": (PLAIN + "instance_group { kind: KIND_CPU gpus: 0 }", negation(), "gpus"),
    "a profile": (PLAIN + 'instance_group { kind: KIND_CPU profile: "0" }', negation(), "profile"),
    "too large a batch": (PLAIN + "dynamic_batching { preferred_batch_size: 9 }", negation(), "preferred_batch_size"),
    "no default priority": (PLAIN + "dynamic_batching { priority_levels: 2 }", negation(), "priority"),
    "priorities": (PLAIN + "dynamic_batching { priority_levels: 2 default_priority_level: 2 }", negation(), None),
    "ordered priorities": (
        PLAIN + "dynamic_batching { priority_levels: 2 default_priority_level: 1 preserve_ordering: true }",
        negation(),
        "preserve_ordering",
    ),
    "slots": (PLAIN + sequence("direct { minimum_slot_utilization: 2 }"), negation(), "slot_utilization"),
    "a control": (PLAIN + sequence(control()), negation(h="n,1"), None),
    "a control twice": (PLAIN + sequence(control(), control(name="g")), negation(h="n,1"), "control_name"),
    "one value": (PLAIN + sequence(control("fp32_false_true: 1")), negation(h="n,1"), "control_values"),
    "a float ID": (PLAIN + sequence(control("data_type: TYPE_FP32", "CORRID")), negation(h="n,1"), "correlation_id"),
    "an initial state": (PLAIN + sequence(state(ZEROS % 4)), negation(h="n,4"), None),
    "a longer initial state": (PLAIN + sequence(state(ZEROS % 5)), negation(h="n,4"), "initial_state"),
    "no dims": (EIGHT + entry("input", "x", "") + Y, negation(), "incomplete"),
    "no type": (EIGHT + 'input { name: "x" dims: 4 }' + Y, negation(), "incomplete"),
    "a size of 0": (EIGHT + entry("input", "x", "dims: 0") + Y, negation("n,m"), "size"),
    "a vector": (
        EIGHT + entry("input", "x", "dims: 1 reshape {}") + entry("output", "y", "dims: 1 reshape { shape: [] }"),
        negation("n"),
        None,
    ),
    "a reshaped scalar": (UNBATCHED + entry("input", "h", "dims: 1 reshape {}"), negation(h=""), "empty_reshape"),
    "a reshape": (EIGHT + entry("input", "x", "dims: [2, 2] reshape { shape: 4 }") + Y, negation(), None),
    "a lossy reshape": (EIGHT + entry("input", "x", "dims: 5 reshape { shape: 4 }") + Y, negation(), "reshape"),
    "a free reshape": (EIGHT + entry("input", "x", "dims: -1 reshape { shape: 4 }") + Y, negation(), "reshape"),
    "a shape tensor": (EIGHT + entry("input", "x", "dims: 4 is_shape_tensor: true") + Y, negation(), "only_tensorrt"),
    "an image format": (EIGHT + entry("input", "x", "dims: 4 format: FORMAT_NCHW") + Y, negation(), "format"),
    "lengths": (RAGGED + SCATTER % "y" + batch_input(), negation("n", "m"), None),
    "lengths of nothing": (RAGGED + batch_input(source="w"), negation("n", "m"), "source_input"),
    "long lengths": (RAGGED + batch_input(data_type="INT64"), negation("n", "m"), "batch_input_type"),
    "a scatter to nothing": (RAGGED + SCATTER % "w", negation("n"), "batch_output_target"),
    "a warm-up": (PLAIN + warmup(), negation(), None),
    "a warm-up of another input": (PLAIN + warmup("w"), negation(), "warmup"),
    "a warm-up of another size": (PLAIN + warmup(dims=5), negation(), "warmup"),
}
OPTIONAL = entry("input", "h", "dims: 1 optional: true")
SCALAR = entry("input", "h", "dims: 1")
INFERRED = model("(float[n,4] x) => (float[n,m] y) { y = Neg(x) }")
FOLDED = model("(float[n,4] x) => (float[n,m] y) { s = Add(k, j) y = Tile(x, s) }", k=[1, 1], j=[0, 1])
WITH_DEFAULT = model("(float[n,4] x, float[1] h) => (float[n,4] y) { y = Add(x, h) }", h=[1.0])
A_SEQUENCE = model("(float[n,4] x) => (float[n,4] y, seq(float[n,4]) z) { y = Neg(x) z = SequenceConstruct(x) }")
# These come from the source of the ONNX Runtime backend, or of a newer core than the one on PyPI.
FROM_THE_SOURCE = {
    "nothing": ("", negation(), None),
    "only inputs": (X, negation(), None),
    "only inputs, with their batch axis": (entry("input", "x", "dims: [-1, 4]"), negation(), "config_other_dims"),
    "only outputs, beside a state": (EIGHT + Y + sequence(state()), negation(h="n,4"), "fed_twice"),
    "a misspelt platform": (PLAIN + 'platform: "onnxruntime"', negation(), "platform"),
    "another backend": (PLAIN + 'platform: "tensorrt_plan"', negation(), "config_other_backend"),
    "no buckets": (PLAIN + "model_metrics { metric_control {} }", negation(), "metrics"),
    "an accelerator": (PLAIN + ACCELERATOR % ("gpu", "tensorrt"), negation(), None),
    "a misplaced accelerator": (PLAIN + ACCELERATOR % ("cpu", "tensorrt"), negation(), "accelerator"),
    "a fixed input": (EIGHT + X + entry("output", "y", "dims: -1"), negation("n,m"), None),
    "a fixed output": (PLAIN, negation("n,m"), "config_other_dims"),
    "an output that inference fixes": (PLAIN, INFERRED, None),
    "the same, left free": (EIGHT + X + entry("output", "y", "dims: -1"), INFERRED, "config_other_dims"),
    "an output that folding fixes": (EIGHT + X + entry("output", "y", "dims: 8"), FOLDED, None),
    "an input of no rank": (PLAIN, model("(float[] x) => (float[n,4] y) { y = Neg(x) }"), "no_rank"),
    "an unlisted input": (PLAIN, negation(h="n,4"), "config_lacks_inputs"),
    "an input twice": (PLAIN + X, negation(), "fed_twice"),
    "an unlisted sequence": (PLAIN, A_SEQUENCE, "config_cannot_carry"),
    "a fixed batch": (PLAIN, negation("1,4"), "config_cannot_batch"),
    "scalars": (UNBATCHED + SCALAR + entry("output", "z", "dims: 1"), negation(h=""), None),
    "a free scalar": (UNBATCHED + entry("input", "h", "dims: -1"), negation(h=""), "config_other_dims"),
    "a scalar for each request": (PLAIN + SCALAR, negation(h=""), None),
    "one scalar for all callers": (PLAIN + SCALAR + "dynamic_batching {}", negation(h=""), "config_cannot_batch"),
    "a scalar for all rows": (PLAIN + SCALAR + entry("output", "z", "dims: 1"), negation(h=""), "config_cannot_batch"),
    "an unlisted initializer": (UNBATCHED, WITH_DEFAULT, None),
    "an optional initializer": (UNBATCHED + OPTIONAL, WITH_DEFAULT, None),
    "a required initializer": (UNBATCHED + SCALAR, WITH_DEFAULT, "initializer"),
    "an optional input": (UNBATCHED + OPTIONAL, negation(h="1"), "initializer"),
    "an optional input in a batch": (PLAIN + OPTIONAL, negation(h="n,1"), "optional"),
    "a ragged matrix": (RAGGED + SCATTER % "y", negation(), "ragged"),
    "a ragged output, not scattered": (RAGGED, negation("n"), "config_other_dims"),
    "two targets": (RAGGED + SCATTER % "y" + batch_input("[]") + batch_input(), negation("n", "m"), "one_target"),
    "shapes": (RAGGED + SCATTER % "y" + batch_input(kind="ITEM_SHAPE"), negation("n", "m"), "batch_input_rank"),
    "a wide control": (PLAIN + sequence(control()), negation(h="n,4"), "control_shape"),
    "an integer control": (
        PLAIN + sequence(control("int32_false_true: [0, 1]")),
        negation(h="n,1"),
        "config_other_type",
    ),
    "a state from nowhere": (PLAIN + sequence(state(output="w")), negation(h="n,4"), "config_unknown_name"),
    "a longer state": (PLAIN + sequence(state("dims: 5")), negation(h="n,4"), "config_other_dims"),
}
ALL = IN_THE_CORE | FROM_THE_SOURCE


@pytest.mark.parametrize(("text", "proto", "reason"), ALL.values(), ids=ALL)
def test_tritons_rules(text, proto, reason):
    result = with_config(text, proto)
    if reason is None:
        assert result.ok, result
        return
    first = result.findings[0]
    assert result.verdict == "invalid", result
    assert TRITON_RULES[reason] in first.summary if reason in TRITON_RULES else first.evidence.kind == reason, result


def test_an_initializer_stays_optional_when_a_sample_feeds_it():
    Path("config.pbtxt").write_text(UNBATCHED)
    assert check(WITH_DEFAULT, {"x": normal(2, 4), "h": normal(1)}, triton_config="config.pbtxt", search="none").ok


def test_a_misspelt_field_gets_the_right_spelling():
    finding = only_finding(with_config("max_batchsize: 8"), "invalid-model", "invalid")
    assert finding.fix.summary == "replace max_batchsize by max_batch_size"


def test_a_byte_order_mark_is_refused_and_hides_no_other_fault():
    result = with_config(CONFIG.replace("[ 5 ]", "[ 6 ]"), encoding="utf-8-sig")
    assert [finding.evidence.kind for finding in result.findings] == ["config_breaks_rule", "config_other_dims"]


def test_in_a_model_repository_the_name_is_the_folders():
    Path("gru/1").mkdir(parents=True)
    path = saved(negation(), "gru/1/model.onnx")
    for name in ("gru", "lstm"):
        Path("gru/config.pbtxt").write_text(f'name: "{name}"')
        assert check(path, triton_config="gru/config.pbtxt", search="none").ok == (name == "gru")


def test_a_batch_that_triton_fills_in_is_checked_too():
    mixing = chain("y = Softmax<axis=0>(x)", "rows,4")
    only_finding(with_config('backend: "onnxruntime"', mixing), "batch-dependence")
    assert with_config(UNBATCHED, mixing).ok
