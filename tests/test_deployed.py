"""LiteRT, ncnn, OpenVINO IR, .ort and onnxruntime-web, on their real runtimes. The cases have what converters made."""

import os
import shutil
import sys
from pathlib import Path

import flatbuffers
import numpy as np
import onnx
import onnxruntime
import openvino
import pytest
from ai_edge_litert import schema_py_generated as schema
from helpers import case, chain, model, normal, only_finding, plain_run, python_with, repro, run, saved
from hypothesis import given
from hypothesis import strategies as st

from onnxparity import UsageError, compare
from onnxparity.tensors.layout import turned, turns_between

FILES = {"clean_litert": "model.tflite", "clean_ncnn_float16_weights": "model.ncnn.param"}
FILES |= {"clean_openvino_ir": "model.xml", "clean_ort_format": "model.ort"}


def replace_in(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new, 1))


def edit_litert(change):
    parsed = schema.ModelT.InitFromPackedBuf(Path("model.tflite").read_bytes(), 0)
    change(parsed)
    builder = flatbuffers.Builder()
    builder.Finish(parsed.Pack(builder), b"TFL3")
    Path("model.tflite").write_bytes(builder.Output())


def scale_weight(name, factor):
    proto = onnx.load("model.onnx")
    tensor = next(each for each in proto.graph.initializer if each.name == name)
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * np.float32(factor), name))
    onnx.save(proto, "model.onnx")


def as_function(path):
    return lambda x: plain_run(path, {"x": x})[0]


@pytest.mark.parametrize("name", FILES)
def test_a_weight_that_is_two_percent_off_is_named_on_both_sides_and_reproduced(name):
    case(name)
    assert compare(FILES[name], "model.onnx").ok
    scale_weight("W2", 1.02)
    finding = only_finding(compare("model.onnx", FILES[name], "inputs.npz", repro="repro"), "weights-differ")
    assert finding.reference_nodes == ["n_c2"] and "conv" in finding.candidate_ops[0].lower()
    assert repro() == 1


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_compared_with_a_function_and_checked_alone(name):
    case(name)
    assert compare(as_function("model.onnx"), FILES[name], "inputs.npz").ok
    assert run("check", FILES[name], "--inputs", "inputs.npz").code == 0
    scale_weight("W2", 1.1)
    assert compare(as_function("model.onnx"), FILES[name], "inputs.npz").verdict == "different"


def test_a_module_against_ncnn_is_placed_on_both_sides():
    import onnx2torch

    case("clean_ncnn_float16_weights")
    assert compare(onnx2torch.convert("model.onnx").eval(), "model.ncnn.param", "inputs.npz").ok
    replace_in("model.ncnn.param", "Sigmoid", "TanH")
    finding = compare(onnx2torch.convert("model.onnx").eval(), "model.ncnn.param", "inputs.npz").findings[0]
    assert (finding.module, finding.candidate_ops) == ("n_m", ["TanH"])


@pytest.mark.parametrize("tag", [0x01306B47, 0x000D4B38], ids=["float16", "int8"])
def test_ncnn_weights_that_spell_a_tag_by_chance_earn_no_allowance(tag):
    weights = normal(8, 16)
    # The tag lies across two weights that are too small to matter.
    weights.reshape(-1).view(np.uint8)[:8] = [0, *tag.to_bytes(4, "little"), 0, 0, 0]
    Path("m.bin").write_bytes(bytes(4) + weights.tobytes())
    Path("m.param").write_text("7767517\n2 2\nInput x 0 1 x\nInnerProduct dense 1 1 x y 0=8 1=0 2=128\n")

    def verdict(factor):
        graph = model("(float[1, 16] x) => (float[1, 8] y) { y = MatMul(x, w) }", w=weights.T * np.float32(factor))
        return compare(graph, "m.param", normal(1, 16)).verdict

    assert verdict(1) in ("identical", "equivalent")
    assert verdict(1.0002) == "different"


def test_ncnn_gets_a_batch_row_by_row():
    case("clean_ncnn_float16_weights")
    proto = onnx.load("model.onnx")
    del proto.graph.value_info[:]
    for value in (proto.graph.input[0], proto.graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    result = compare(proto, "model.ncnn.param", normal(3, 3, 14, 20))
    assert result.ok and "batch=4" in result.coverage.variations, result


def test_a_fused_activation_that_is_lost_is_found():
    case("clean_litert")
    edit_litert(lambda parsed: setattr(parsed.subgraphs[0].operators[0].builtinOptions, "fusedActivationFunction", 0))
    finding = compare("model.onnx", "model.tflite", "inputs.npz").findings[0]
    assert finding.reference_nodes[0] == "n_r1"


def test_an_output_in_a_wrong_order_is_not_taken_for_a_layout():
    text = "(float[1,4,4] x) => (float[1,4,4] y) {{ t = Tanh(x) y = {} }}"
    turned_over = saved(model(text.format("Transpose<perm=[0,2,1]>(t)")), "turned.onnx")
    openvino.save_model(openvino.Core().read_model(turned_over), "m.xml")
    assert compare(model(text.format("Identity(t)")), "m.xml").verdict == "different"


def test_a_quantized_file_without_an_onnx_model_passes_only_on_a_requirement():
    case("clean_litert_int8")
    sides = as_function("model.onnx"), "model.tflite", "inputs.npz"
    result = compare(*sides)
    assert result.verdict == "inconclusive" and result.quality.metrics["top1"] == 1
    assert compare(*sides, require="top1>=1").ok
    case("litert_int8_calibrated_on_pixels")
    only_finding(compare(*sides), "unexplained")


def unknown_to_litert(parsed):
    code = parsed.operatorCodes[parsed.subgraphs[0].operators[1].opcodeIndex]
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
    code.customCode = b"OddPool"


@pytest.mark.parametrize(
    ("name", "spoil", "op"),
    [
        ("clean_litert", lambda: edit_litert(unknown_to_litert), "OddPool"),
        ("clean_ncnn_float16_weights", lambda: replace_in("model.ncnn.param", "Sigmoid", "aten::odd"), "aten::odd"),
        ("clean_openvino_ir", lambda: replace_in("model.xml", 'type="Sigmoid"', 'type="Odd"'), "Odd"),
    ],
)
def test_an_operator_that_the_runtime_lacks_is_named(name, spoil, op):
    case(name)
    spoil()
    result = compare("model.onnx", FILES[name], "inputs.npz", repro="repro")
    assert only_finding(result, "export-mistranslation", "crashed").candidate_ops == [op] and repro() == 1


def test_the_layer_that_kills_ncnn_is_named():
    layers = ["Input in0 0 1 in0", "TanH first 1 1 in0 a", "BinaryOp lonely 1 1 a b 0=0", "TanH last 1 1 b out0"]
    Path("m.param").write_text("\n".join(["7767517", "4 4", *layers]))
    Path("m.bin").touch()
    result = compare(chain("y = Tanh(x)", "1,8"), "m.param")
    assert only_finding(result, "unexplained", "crashed").candidate_nodes == ["lonely"]


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_cut_short_or_of_another_kind_gets_no_traceback(name):
    case(name)
    whole = Path(FILES[name]).read_bytes()
    for content in (whole[: len(whole) // 2], Path("model.onnx").read_bytes()):
        Path(FILES[name]).write_bytes(content)
        outcome = run("compare", "model.onnx", FILES[name])
        assert (outcome.code == 2 and FILES[name] in outcome.err) or outcome.out.startswith("CRASHED"), outcome


@pytest.mark.parametrize("name", ["clean_ncnn_float16_weights", "clean_openvino_ir"])
def test_missing_weights_are_named(name):
    case(name)
    (weights := Path(FILES[name]).with_suffix(".bin")).unlink()
    with pytest.raises(UsageError, match=f"{weights}, which is missing"):
        compare("model.onnx", FILES[name])


@pytest.mark.slow
def test_a_missing_package_gets_its_extra():
    bare = python_with(Path("bare").absolute(), "numpy")
    for name, extra in (
        ("clean_litert", "litert"),
        ("clean_ncnn_float16_weights", "ncnn"),
        ("clean_xgboost_classifier", "xgboost"),
    ):
        case(name)
        with pytest.raises(UsageError, match=rf'pip install "onnxparity\[{extra}\]"'):
            compare("model.onnx", f"{FILES.get(name, 'model.py')}@python:python={bare}", "inputs.npz")


def test_a_fault_in_an_optimized_ort_file_is_found_in_its_fused_node():
    case("clean_ort_format")
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath, settings.log_severity_level = "all.ort", 3
    onnxruntime.InferenceSession("model.onnx", settings)
    assert compare("model.onnx", "all.ort").ok
    scale_weight("W3", 1.1)
    assert "n_c3" in compare("model.onnx", "all.ort").findings[0].reference_nodes


@pytest.mark.slow
@pytest.mark.usefixtures("web")
def test_the_web_runtime_takes_external_weights_integers_and_texts():
    text = """(float[N,64] x, string[N] s) => (float[N,64] y, int64[N,1] i, string[N] t) {
        h = MatMul(x, w) y = Tanh(h) i = ArgMax<axis=1>(h) t = Identity(s)
    }"""
    for name, factor in (("a", 1), ("b", 1.01)):
        onnx.save(
            model(text, w=normal(64, 64) / 8 * factor),
            f"{name}.onnx",
            save_as_external_data=True,
            location=f"{name}.onnx.data",
        )
    inputs = {"x": normal(2, 64), "s": np.array(["é\n", "b"], object)}
    assert compare("a.onnx", "a.onnx@web", inputs).ok
    assert only_finding(compare("a.onnx", "b.onnx@web", inputs, repro="repro"), "weights-differ").candidate_nodes == [
        "h"
    ]
    assert repro() == 1


def test_a_missing_node_or_package_gets_the_cure(monkeypatch):
    saved(chain("y = Neg(x)"), "m.onnx")
    monkeypatch.setenv("NODE_PATH", "")
    if shutil.which("node"):
        assert "npm install onnxruntime-web" in run("compare", "m.onnx", "m.onnx@web").err
    outcome = run("compare", "m.onnx", "m.onnx@web", env=os.environ | {"PATH": str(Path(sys.executable).parent)})
    assert outcome.code == 2 and "needs Node.js" in outcome.err


@given(st.lists(st.integers(1, 3), max_size=4), st.lists(st.integers(0, 4), max_size=2), st.booleans())
def test_a_layout_is_always_found_again(shape, ones, is_last):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    twin = np.moveaxis(array, 1, -1) if is_last and array.ndim > 2 else array
    for axis in ones:
        twin = np.expand_dims(twin, min(axis, twin.ndim))
    ways = turns_between(array.shape, twin.shape, moves_channels=True)
    assert any(np.array_equal(turned(array, turns), twin) for turns in ways)
