"""A model's folder as it ships: which model it means, and its files run as they are."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import CASES, model, normal, saved
from onnx import helper, numpy_helper

from onnxparity import UsageError, check, compare
from onnxparity.graph import Constant
from onnxparity.graph.edit import with_constants
from onnxparity.sides.opening import open_sides
from onnxparity.sides.workspace import Workspace

LANGUAGE = CASES / "language"
SOURCE, GENAI = (LANGUAGE / "clean_genai_export" / name for name in ("source", "export"))
PROMPT = "5 17 33 2 40 41 9 60"


def export_beside_its_checkpoint(factor=1):
    shutil.copytree(SOURCE, "both")
    proto = onnx.load(GENAI / "model.onnx")
    weight = next(each for each in proto.graph.initializer if "down_proj" in each.name)
    weight.CopyFrom(numpy_helper.from_array(factor * numpy_helper.to_array(weight), weight.name))
    return saved(proto, "both/model.onnx")


@pytest.mark.parametrize(("factor", "verdict"), [(1, "equivalent"), (-1, "different")])
def test_a_folder_is_its_checkpoint_if_the_other_side_names_its_onnx_file(factor, verdict):
    file = Path(export_beside_its_checkpoint(factor)).absolute()
    assert compare("both", file, prompt=PROMPT, steps=2, search="none").verdict == verdict


def test_a_folder_with_a_checkpoint_and_an_export_is_otherwise_refused_until_one_is_named():
    export_beside_its_checkpoint(-1)
    for other in ("both", GENAI, GENAI / "model.onnx"):
        with pytest.raises(UsageError, match=r"both@torch .* both@ort"):
            compare(other, "both", prompt=PROMPT)
    with pytest.raises(UsageError, match="both@torch"):
        check("both")
    options = {"prompt": PROMPT, "steps": 2, "search": "none"}
    assert compare("both@torch", GENAI, **options).ok
    assert compare(GENAI, "both@ort", **options).verdict == "different"


def test_an_export_is_not_compared_with_itself_beside_a_checkpoint_that_cannot_be_loaded():
    file = export_beside_its_checkpoint()
    Path("both/model.safetensors").rename("both/pytorch_model.bin")
    with pytest.raises(UsageError, match=r"no \.safetensors file"):
        compare("both", file, prompt=PROMPT)


FIRST = """first () => (float[1,n,96] a, float[1,1,all,96] b) {
    b = Unsqueeze(e, one) a = CumSum(e, axis) }"""
LATER = """later () => (float[1,n,96] c, float[1,1,all,96] d) {
    new = Unsqueeze(e, one) d = Concat<axis=2>(past, new)
    before = ReduceSum<keepdims=0>(past, two) own = CumSum(e, axis) c = Add(before, own) }"""


def merged(name, before="", condition="use_cache_branch", first=FIRST, later=LATER):
    """A folder with a merged decoder, whose scores at a position are the sum of the embeddings up to it."""
    text = f"""(int64[1,n] input_ids, float[1,1,old,96] past, bool[1] use_cache_branch)
        => (float[1,n,96] logits, float[1,1,all,96] present) {{
        e = Gather(table, input_ids) {before}
        logits, present = If({condition}) <then_branch = {later}, else_branch = {first}> }}"""
    text = text.replace("past", '"past_key_values.0.key"').replace("present", '"present.0.key"')
    shutil.copytree(SOURCE, name, ignore=shutil.ignore_patterns("*.safetensors"))
    saved(model(text, table=normal(96, 96), one=[1], two=[2], axis=1, five=[5]), f"{name}/decoder_model_merged.onnx")
    return name


def decoded(reference, candidate, steps=4):
    return compare(reference, candidate, prompt=PROMPT, steps=steps, search="none")


@pytest.mark.parametrize(
    "twin",
    [
        {},
        {"before": "c0 = Identity(use_cache_branch)", "condition": "c0"},
        {"before": "c0 = Not(use_cache_branch)", "condition": "c0", "first": LATER, "later": FIRST},
    ],
    ids=["same", "passed on", "negated and swapped"],
)
def test_a_healthy_merged_decoder_passes(twin):
    result = decoded(merged("right"), merged("twin", **twin))
    assert result.ok and result.coverage.steps == 4, result


@pytest.mark.parametrize(
    "fault",
    [
        {"first": LATER, "later": FIRST},
        {"before": "c0 = Not(use_cache_branch)", "condition": "c0"},
        {"before": "c0 = Xor(use_cache_branch, use_cache_branch)", "condition": "c0"},
        {"later": LATER.replace("Add(before, own)", "Identity(own)").replace("past", "new")},
    ],
    ids=["swapped", "negated", "never", "no cached branch"],
)
def test_a_merged_decoder_that_forgets_its_cache_fails(fault):
    result = decoded(merged("right"), merged("wrong", **fault))
    assert result.verdict == "different" and "step 2" in result.summary, result


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        ({"before": "spare = Reshape(e, five)"}, "crashed"),
        ({"later": LATER.replace("Add(before, own)", "Add(before, two)")}, "invalid"),
    ],
    ids=["outside the If", "in the branch that is not taken"],
)
def test_a_merged_decoder_must_load_and_run_as_it_is(fault, verdict):
    result = decoded(merged("right"), merged("wrong", **fault), steps=1)
    assert result.verdict == verdict, result


def test_a_real_merged_decoder_behind_its_encoder():
    case = LANGUAGE / "optimum_t5_cache_order"
    shutil.copytree(case / "export", "mended")
    proto = onnx.load(case / "export/decoder_model_merged.onnx")
    (switch,) = proto.graph.node
    cached = helper.get_node_attr_value(switch, "then_branch")
    for node in cached.node:
        if node.op_type == "Concat" and node.input[-1].startswith("past_key_values"):
            node.input[:] = node.input[::-1]
    onnx.save(proto, "mended/decoder_model_merged.onnx")
    assert (result := decoded(case / "source", "mended")).ok, result
    for each in switch.attribute:
        each.name = {"then_branch": "else_branch", "else_branch": "then_branch"}[each.name]
    shutil.copytree("mended", "swapped")
    onnx.save(proto, "swapped/decoder_model_merged.onnx")
    assert decoded("mended", "swapped").verdict in ("different", "crashed", "invalid")


def test_an_edited_branch_runs_in_place_of_the_file():
    feeds = {"input_ids": np.array([[3]]), "past_key_values.0.key": np.zeros((1, 1, 2, 96), np.float32)}
    with Workspace() as workspace:
        (first,) = open_sides(workspace, merged("folder"))
        for side in (first, first.later):
            own = {name: feeds[name] for name in side.inputs}
            doubled = with_constants(side.graph, {"table": Constant.of(2 * normal(96, 96))})
            for other in (side.with_graph(doubled), side.reloaded(side.model, doubled)):
                np.testing.assert_array_equal(other.run(own)["logits"], 2 * side.run(own)["logits"])


def test_a_branch_of_a_merged_decoder_is_repaired_in_its_own_file():
    wrong = LATER.replace("Add(before, own)", "Sub(own, before)")
    options = {"prompt": PROMPT, "steps": 4, "search": "none"}
    result = compare(merged("right"), merged("wrong", later=wrong), fix="fixed", **options)
    assert result.verdict == "different" and result.fix.path, result
    assert compare("right", "fixed", **options).ok
    assert "If" in [node.op_type for node in onnx.load("fixed/decoder_model_merged.onnx").graph.node]
