"""Bad input gets one message that names the cause; untidy input gets the same result as tidy input."""

import base64
import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import pytest
import safetensors.numpy
from helpers import chain, model, normal, only_finding, run, saved
from onnx import numpy_helper

from onnxparity import UsageError, compare, dump

X = normal(4, 64)
BODY = "h = MatMul(x, w) y = Tanh(h)"


def layer():
    return chain(BODY, "4,64", w=normal(64, 64))


def with_external_data(path="model.onnx"):
    onnx.save(layer(), path, save_as_external_data=True, location="weights.bin")
    return path


def checkpoint():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (layer().SerializeToString()[:5000], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n", "Git LFS pointer"),
        (checkpoint(), "PyTorch checkpoints"),
        (pickle.dumps({}, 2), "PyTorch checkpoints"),
        (b"<!doctype html><title>404</title>", "not an ONNX model"),
        (chain("y = Tanh(x)", "4,64", opset=99).SerializeToString(), "too new"),
    ],
    ids=["missing", "empty", "truncated", "lfs", "checkpoint", "pickle", "html", "opset"],
)
def test_a_bad_model_exits_2_with_one_message(content, phrase):
    if content is not None:
        Path("bad.onnx").write_bytes(content)
    outcome = run("compare", saved(layer(), "good.onnx"), "bad.onnx")
    assert (outcome.code, outcome.out) == (2, "")
    assert phrase in outcome.err and "bad.onnx" in outcome.err and outcome.err.count("\n") == 1


def test_external_weights_that_are_missing_short_or_elsewhere():
    path = with_external_data()
    assert compare(layer(), path).verdict == "identical"
    Path("weights.bin").write_bytes(Path("weights.bin").read_bytes()[:100])
    with pytest.raises(UsageError, match=r"weights\.bin is cut short"):
        compare(layer(), path)
    Path("weights.bin").unlink()
    with pytest.raises(UsageError, match=r"weights\.bin, which is missing"):
        compare(layer(), path)
    proto = onnx.load(path, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = "../outside.bin"
    Path(path).write_bytes(proto.SerializeToString())
    with pytest.raises(UsageError, match="outside the model's folder"):
        compare(layer(), path)


@pytest.mark.parametrize("runtime", ["ort", "reference", "openvino"])
def test_the_links_of_a_hugging_face_cache(runtime):
    for folder in ("blobs", "snapshot"):
        Path(folder).mkdir()
    with_external_data()
    for name, blob in (("model.onnx", "1a2b"), ("weights.bin", "3c4d")):
        Path(name).rename(f"blobs/{blob}")
        Path("snapshot", name).symlink_to(f"../blobs/{blob}")
    result = compare(f"snapshot/model.onnx@{runtime}", chain(BODY, "4,64", w=normal(64, 64) * 2))
    only_finding(result, "weights-differ")


def test_live_models_are_left_as_they_were():
    proto = layer()
    assert compare(proto, onnx_ir.load(with_external_data())).verdict == "identical"
    assert proto == layer()


def test_a_file_name_with_the_characters_of_a_side():
    assert compare(saved(layer(), "a@v1:b.onnx"), "a@v1:b.onnx@ort:opt=none,threads=1").ok


@pytest.mark.parametrize(
    ("side", "phrase"),
    [
        ("@tensorrt", "no runtime @tensorrt"),
        ("@ort:opt=fast", "none, basic, extended or all"),
        ("@ort:speed=1", "no option 'speed'"),
        ("@ort:provider=nonesuch", "no provider 'nonesuch'"),
        ("@ort:python=/no/such/python", "cannot start"),
        ("@ort:library=none.so", "cannot load the operator library"),
    ],
)
def test_a_bad_side(side, phrase):
    with pytest.raises(UsageError, match=phrase):
        compare(layer(), saved(layer(), "model.onnx") + side)


@pytest.mark.parametrize(
    ("inputs", "phrase"),
    [
        ({"image": X}, 'no side takes an input "image"'),
        ({}, 'nothing was given for "x"'),
        ({"x": X[0]}, "has rank 1, not 2"),
        ({"x": X[:3]}, "has size 3 on axis 0, not 4"),
        ({"x": X.astype(str)}, "is string, not float32"),
        ({"x": X.astype(np.float64) * 1e300}, "a cast would change"),
    ],
)
def test_wrong_inputs_are_shown_beside_the_wanted_ones(inputs, phrase):
    with pytest.raises(UsageError) as caught:
        compare(layer(), layer(), inputs)
    assert phrase in str(caught.value) and "the model wants: x float32[4, 64]" in str(caught.value)


def test_a_pass_name_that_the_runtime_would_ignore():
    (note,) = compare(layer(), saved(layer(), "model.onnx") + "@ort:disable=LayerNormFusion,ConvBNFusion").notes
    assert "lists no pass LayerNormFusion," in note and "Did you mean LayerNormFusionL" in note


def test_casts_are_noted_or_refused():
    assert "cast from float64" in compare(layer(), layer(), {"x": X.astype(np.float64)}).notes[0]
    integers = model("(int32[2] x) => (int32[2] y) { y = Neg(x) }")
    assert compare(integers, integers, {"x": np.array([1.0, 2.0])}).ok
    for bad in ([1.5, 2], [2**40, 1]):
        with pytest.raises(UsageError, match="a cast would change"):
            compare(integers, integers, {"x": np.array(bad)})


def test_nameless_arrays_bind_only_where_one_order_fits():
    proto = model("(float[2] a, float[3] b) => (float[5] y) { y = Concat<axis=0>(a, b) }")
    assert dump(proto, (np.ones(3), np.zeros(2))).arrays["y"].tolist() == [0, 0, 1, 1, 1]
    proto = model("(float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }")
    with pytest.raises(UsageError, match="more than one order"):
        dump(proto, (np.ones(2), np.zeros(2)))


def polygraphy_array(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return {"array": base64.b64encode(buffer.getvalue()).decode(), "polygraphy_class": "ndarray"}


def write_every_format():
    np.savez("a.npz", x=X)
    np.savez_compressed("positional.npz", np.asfortranarray(X).astype(">f4"))
    np.save("a.npy", X)
    safetensors.numpy.save_file({"x": X}, "a.safetensors")
    Path("a.json").write_text(json.dumps({"x": X.tolist()}))
    Path("notepad.JSON").write_text(json.dumps(X.tolist(), indent=1), encoding="utf-8-sig", newline="\r\n")
    Path("powershell.json").write_text(json.dumps({"x": X.tolist()}), encoding="utf-16")
    Path("polygraphy.json").write_text(json.dumps([{"x": polygraphy_array(X)}]))
    Path("loader.py").write_text(
        "import numpy\ndef load_data():\n    yield dict(numpy.load('a.npz'))\nother = load_data"
    )
    for folder in ("test_data_set_0", "samples"):
        Path(folder).mkdir()
    Path("test_data_set_0/input_0.pb").write_bytes(numpy_helper.from_array(X).SerializeToString())
    np.savez("samples/0.npz", x=X)
    Path("samples/._0.npz").write_bytes(b"left by macOS")
    return [*map(str, Path().iterdir()), "loader.py:other"]


def test_every_input_format_gives_the_same_input():
    for source in write_every_format():
        np.testing.assert_array_equal(dump(layer(), source).arrays["x"], X, err_msg=source)


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        ("a.npz", b"PK\x03\x04 cut short", "cannot read a.npz"),
        ("a.json", b'{"x": [[1, 2], [3]]}', "differ in length"),
        ("a.json", b'{"x": [1, 2,]}', "line 1"),
        ("a.xlsx", b"1,2", "should end in .npz"),
        ("a.py", b"def load_data():\n    return 1 / 0", "line 2, in load_data"),
    ],
)
def test_a_bad_input_file(name, content, phrase):
    Path(name).write_bytes(content)
    with pytest.raises(UsageError, match=phrase):
        compare(layer(), layer(), name)


def test_a_pickle_in_an_input_file_is_never_loaded():
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("sprung").absolute(),)

    np.savez("trap.npz", x=np.array([Trap()]))
    with pytest.raises(UsageError, match="pickled"):
        compare(layer(), layer(), "trap.npz")
    assert not Path("sprung").exists()


def test_an_input_that_the_model_rejects_is_the_users_to_fix():
    proto = model("(int64[2] x) => (float[2] y) { y = Gather(table, x) }", table=normal(5))
    with pytest.raises(UsageError, match="rejects the input"):
        compare(proto, proto, {"x": np.array([0, 9])})


def test_names_that_differ_are_paired_and_told():
    renamed = model("(float[4,64] data) => (float[4,64] out) { h = MatMul(data, w) out = Tanh(h) }", w=normal(64, 64))
    for name in ("x", "data"):
        result = compare(layer(), renamed, {name: X})
        assert result.verdict == "identical"
        assert '"x" with "data"' in result.notes[0] and '"y" with "out"' in result.notes[1]


def test_outputs_can_be_picked():
    before, after = (
        model(f"(float[8] x) => (float[8] a, float[8] b) {{ a = Sin(x) b = {op}(x) }}") for op in ("Cos", "Abs")
    )
    assert compare(before, after, outputs=["a"]).ok
    assert not compare(before, after, outputs=["b"]).ok
    with pytest.raises(UsageError, match='share no output "c"'):
        compare(before, after, outputs=["c"])


def test_generated_inputs_follow_the_hints_up_to_a_limit():
    proto = chain("y = Abs(x)", "batch,length")
    x = dump(proto, dims={"length": 5}, ranges={"x": (2, 3)}).arrays["x"]
    assert x.shape == (2, 5) and 2 <= x.min() < x.max() <= 3
    with pytest.raises(UsageError, match="past the limit"):
        compare(proto, proto, shapes={"x": (10**6, 10**6)})
    with pytest.raises(UsageError, match='no axis "width"'):
        compare(proto, proto, dims={"width": 3})
