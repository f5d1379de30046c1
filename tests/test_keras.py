"""Keras 3 models, on the PyTorch backend, against Keras's own export and against a file for another runtime."""

import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
import numpy as np
import openvino
import pytest
import rewrites
from helpers import chain, model, normal, only_finding, repro, run, saved
from keras import layers
from planting import plant_in_store

from onnxparity import UsageError, compare

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.xdist_group("keras")]

IMAGE = normal(2, 6, 10, 3)


class Gate(layers.Layer):
    def __init__(self, scale, **settings):
        super().__init__(**settings)
        self.scale, self.inner = scale, layers.Dense(4, name="inner")

    def call(self, x):
        return x * keras.ops.sigmoid(self.inner(x) * self.scale)


def network(slope=0.1, scale=2.0, factor=1.0):
    keras.utils.set_random_seed(0)
    image, extra = keras.Input((6, 10, 3), name="image"), keras.Input((4,), name="extra")
    parts = [layers.Conv2D(4, 3, name="stem"), layers.Dropout(0.5), layers.LeakyReLU(slope, name="leaky")]
    pooled = layers.GlobalAveragePooling2D(name="mean")(keras.Sequential(parts, name="body")(image))
    gated = Gate(scale, name="gate")(pooled + extra)
    built = keras.Model([image, extra], [layers.Dense(3, name="head")(gated), pooled])
    kernel = built.get_layer("head").kernel
    kernel.assign(kernel * factor)
    return built


def exported(built):
    built([IMAGE, normal(2, 4)])
    built.export("model.onnx", format="onnx", verbose=False)
    return "model.onnx"


INPUTS = {"image": IMAGE, "extra": normal(2, 4)}


def test_an_export_passes():
    result = compare(network(), exported(network()), INPUTS)
    assert result.ok and len(result.outputs) == 2, result


@pytest.mark.parametrize(
    ("change", "cause", "module", "is_verified"),
    [
        ({"slope": 0.3}, "export-mistranslation", "leaky", True),
        ({"scale": 3.0}, "export-mistranslation", "gate", False),
        ({"factor": 1.1}, "weights-differ", "head", True),
    ],
)
def test_the_layer_is_named(change, cause, module, is_verified):
    finding = only_finding(compare(network(), exported(network(**change)), INPUTS), cause)
    assert (finding.module, finding.fix.verified) == (module, is_verified)


def stem_and_norm():
    keras.utils.set_random_seed(0)
    stem, norm = layers.Conv2D(4, 3, use_bias=False, name="stem"), layers.BatchNormalization(name="norm")
    built = keras.Sequential([keras.Input((6, 10, 3), name="x"), stem, norm, layers.ReLU()])
    norm.set_weights([np.float32([1, 2, 0.5, 3]), normal(4), normal(4, seed=1), np.full(4, 0.01, np.float32)])
    return built


def folded(built, epsilon=1e-3, flip=1):
    """As tf2onnx would write it, with the channels first and the normalization folded."""
    kernel, gamma, beta, mean, variance = built.get_weights()
    factor = gamma / np.sqrt(variance + epsilon)
    weights = {"w": (kernel[::flip] * factor).transpose(3, 2, 0, 1), "b": beta - mean * factor}
    return model("(float[N,3,6,10] x) => (float[N,4,4,8] y) { c = Conv(x, w, b) y = Relu(c) }", **weights)


def test_a_file_with_its_channels_first_and_a_folded_normalization():
    built, inputs = stem_and_norm(), IMAGE.transpose(0, 3, 1, 2)
    assert compare(built, folded(built), inputs).ok
    assert compare(built, folded(built, epsilon=1e-5), inputs).findings[0].module == "norm"
    assert compare(built, folded(built, flip=-1), inputs).findings[0].module == "stem"


def test_a_model_against_a_file_that_is_not_onnx():
    built, inputs = stem_and_norm(), IMAGE.transpose(0, 3, 1, 2)
    for name, flip in (("right", 1), ("wrong", -1)):
        openvino.save_model(openvino.Core().read_model(saved(folded(built, flip=flip), "m.onnx")), f"{name}.xml")
    assert compare(built, "right.xml", inputs).ok
    finding = only_finding(compare(built, "wrong.xml", inputs), "unexplained")
    assert (finding.module, finding.candidate_ops) == ("stem", ["Convolution"])


@pytest.mark.slow
def test_a_saved_model_loads_in_safe_mode_on_the_backend_that_is_there(monkeypatch, tmp_path):
    monkeypatch.delenv("KERAS_BACKEND")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    (built := stem_and_norm()).save("m.keras")
    saved(folded(built, flip=-1), "m.onnx")
    outcome = run("compare", "m.keras", "m.onnx", "--repro", "repro")
    assert outcome.code == 1 and "module: stem" in outcome.out and repro() == 1


def test_a_saved_model_with_code_needs_trust():
    keras.Sequential([keras.Input((4,)), layers.Lambda(lambda x: -x)]).save("m.keras")
    negation = model("(float[N,4] x) => (float[N,4] y) { y = Neg(x) }")
    with pytest.raises(UsageError, match="--trust"):
        compare("m.keras", negation)


def test_a_quantized_copy_is_held_to_the_layers_weights():
    keras.utils.set_random_seed(0)
    dense = [layers.Dense(64, use_bias=False, name=name) for name in ("first", "second")]
    source = keras.Sequential([keras.Input((64,), name="x"), dense[0], layers.ReLU(), dense[1]])
    u, v = (layer.get_weights()[0] for layer in dense)
    copy = rewrites.int4(chain("a = MatMul(x, u) r = Relu(a) y = MatMul(r, v)", "n,64", u=u, v=v))
    assert (result := compare(source, copy, {"x": normal(24, 64)}, search="none")).ok, result
    assert plant_in_store(copy, "u", "reversed_channels", np.random.default_rng(0), strength=0)
    assert only_finding(compare(source, copy, {"x": normal(24, 64)}, search="none"), "weights-differ").module == "first"
