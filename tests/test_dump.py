import json
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors
from helpers import CASES, chain, model, normal, only_finding, run, saved
from onnx import numpy_helper
from test_bad_input import polygraphy_array

from onnxparity import UsageError, compare, dump
from onnxparity.tensors.files import read_samples

X = {"x": normal(4, 8)}
BODY = "h = MatMul(x, w) t = Tanh(h) y = Mul(t, s)"


def layer(body=BODY):
    return chain(body, w=normal(8, 8), s=2.0)


@pytest.mark.parametrize(
    ("case", "left_out"),
    [("expose_batchnorm_spatial0", set()), ("expose_dropout_mask", {"t13"}), ("expose_folded_weight", {"t15", "t17"})],
)
def test_models_on_which_exposing_everything_goes_wrong(case, left_out):
    folder = CASES / "runtimes" / case
    assert run("dump", folder / "model.onnx", "--inputs", folder / "inputs.npz", "-o", "values.npz").code == 0
    every = {name for node in onnx.load(folder / "model.onnx").graph.node for name in node.output}
    assert set(np.load("values.npz").files) == (every | {"x0"}) - left_out


def test_a_value_that_cannot_be_had_is_listed_with_its_reason():
    proto = model(
        "(float[n] x) => (float[3] y, float[n] z) { s = Sin(x) r = Reshape(s, to) y = Abs(r) z = Cos(s) }", to=[3]
    )
    result = dump(proto, {"x": normal(4)})
    assert set(result.arrays) == {"x", "s", "z"} and result.exit_code == 1
    assert "cannot be reshaped" in result.missing["r"] and "depends on Reshape r" in result.missing["y"]


def test_filters_and_the_table():
    assert list(dump(layer(), X, names=["h*"], ops=["Mul"]).arrays) == ["h", "y"]
    with pytest.raises(UsageError, match="no value matches"):
        dump(layer(), X, ops=["Conv"])
    result = dump(chain("y = Sqrt(x)", "3"), {"x": np.array([4, -1, 9], np.float32)})
    assert ["y", "Sqrt", "float32[3]", "2", "3", "1", "0"] in [line.split() for line in str(result).splitlines()]


@pytest.mark.parametrize("path", ["values.npz", "values.safetensors"])
def test_every_kind_of_value(path):
    proto = model(
        """(float[1,3] x) => (float[1,3] y, string[1,3] text, seq(map(int64, float)) scores) {
            brain = Cast<to=16>(x) a = Cast<to=1>(brain) eight = Cast<to=17>(a) b = Cast<to=1>(eight)
            four = QuantizeLinear<output_dtype=22>(b, one) c = DequantizeLinear(four, one)
            items = SequenceConstruct(a, c) y = SequenceAt(items, last) whole = Cast<to=7>(y) text = Cast<to=8>(whole)
            scores = ai.onnx.ml.ZipMap<classlabels_int64s=[7, 8, 9]>(y) }""",
        opset=21,
        one=1.0,
        last=np.array(1),
    )
    assert not dump(proto, {"x": np.array([[1, -2, 3]], np.float32)}, output=path).missing
    (values,) = read_samples(Path(path))
    for name, dtype in (("brain", ml_dtypes.bfloat16), ("eight", ml_dtypes.float8_e4m3fn), ("four", ml_dtypes.int4)):
        assert values[name].dtype == dtype and values[name].astype(int).tolist() == [[1, -2, 3]]
    assert values["text"].tolist() == [["1", "-2", "3"]]
    assert values["items/1"].tolist() == [[1, -2, 3]]
    assert (values["scores/0/keys"].tolist(), values["scores/0/values"].tolist()) == ([7, 8, 9], [1, -2, 3])
    if path.endswith("safetensors"):
        assert dict(safetensors.deserialize(Path(path).read_bytes()))["brain"]["dtype"] == "BF16"
    assert compare(path, proto).verdict == "identical"


def test_a_dump_is_a_side_that_places_a_fault():
    dump(layer(), X, output="values.npz")
    assert compare("values.npz", layer()).verdict == "identical"
    changed = layer(BODY.replace("Tanh", "Erf"))
    for sides in (("values.npz", changed), (changed, "values.npz")):
        assert only_finding(compare(*sides), "unexplained").candidate_nodes == ["t"]


def test_test_data_and_polygraphy_outputs_as_sides():
    y = dump(saved(layer(), "model.onnx") + "@reference", X).arrays["y"]
    Path("set").mkdir()
    Path("set/input_0.pb").write_bytes(numpy_helper.from_array(X["x"]).SerializeToString())
    for factor, agrees in ((1, True), (1.01, False)):
        Path("set/output_0.pb").write_bytes(numpy_helper.from_array(y * np.float32(factor)).SerializeToString())
        assert compare("set", "model.onnx").ok == agrees
        outputs = {"y": {"values": polygraphy_array(y * np.float32(factor))}}
        Path("out.json").write_text(json.dumps({"lst": [["runner", [{"outputs": outputs}]]]}))
        assert compare("out.json", "model.onnx", X).ok == agrees
    with pytest.raises(UsageError, match="pass them with --inputs"):
        compare("out.json", "model.onnx")


def test_every_sample_of_a_recording_is_compared():
    relu = chain("y = Relu(x)", "2")
    Path("recorded.json").write_text(
        json.dumps([{"x": [1.0, 2.0], "y": [1.0, 2.0]}, {"x": [3.0, 4.0], "y": [9.0, 9.0]}])
    )
    assert "on sample 2" in compare("recorded.json", relu).notes[0]
    assert "more recorded outputs" in compare("recorded.json", relu, {"x": np.float32([1, 2])}).notes[0]
