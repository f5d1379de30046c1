"""What a quantized copy stores is held against a module's or a checkpoint's weights, as against a float graph's."""

import shutil

import numpy as np
import onnx
import pytest
import rewrites
import torch
from helpers import CASES, chain, normal, only_finding, quantized
from modules import exported, of
from onnx import numpy_helper
from onnxruntime.quantization import QuantFormat
from planting import STORED_KINDS, plant_in_store
from torch import nn

from onnxparity import compare

CALIBRATION, X = normal(512, 64, seed=5), {"x": normal(24, 64, seed=6)}
FORMS = {
    "qdq": lambda proto: quantized(proto, CALIBRATION, per_channel=True),
    "qoperator": lambda proto: quantized(proto, CALIBRATION, quant_format=QuantFormat.QOperator),
    "dynamic": lambda proto: rewrites.dynamic_int8(proto, reduce_range=True, per_channel=True),
    "int4": rewrites.int4,
}
WEIGHTS = {name: normal(64, 64, seed=seed) / 8 for seed, name in enumerate("uvw")}


def compared(reference, candidate, inputs=X, **options):
    return compare(reference, candidate, inputs, search="none", **options)


def linear(weight):
    """The layer that multiplies by this matrix, which it holds transposed."""
    layer = nn.Linear(*weight.shape, bias=False)
    layer.weight.data = torch.from_numpy(weight.T.copy())
    return layer


def network():
    layers = {name: linear(weight) for name, weight in WEIGHTS.items()}
    return of(lambda self, x: self.w(self.v(torch.relu(self.u(x))) + x), **layers)


def graph(**weights):
    body = "a = MatMul(x, u) r = Relu(a) b = MatMul(r, v) s = Add(b, x) y = MatMul(s, w)"
    return chain(body, "batch,64", **WEIGHTS | weights)


def planted(healthy, weight, kind, strength=2, **options):
    faulty = onnx.ModelProto.FromString(healthy.SerializeToString())
    return faulty if plant_in_store(faulty, weight, kind, np.random.default_rng(1), strength, **options) else None


@pytest.mark.parametrize("form", FORMS)
def test_each_fault_in_what_is_stored_is_one_finding_at_its_layer(form):
    healthy = FORMS[form](graph())
    assert (result := compared(network(), healthy)).ok, result
    for kind in STORED_KINDS:
        if faulty := planted(healthy, "v", kind):
            assert only_finding(compared(network(), faulty), "weights-differ").module == "v", kind


@pytest.mark.parametrize("form", FORMS)
def test_a_slight_fault_gets_the_verdict_that_it_gets_against_the_float_graph(form):
    healthy = FORMS[form](graph())
    for kind in ("all_scales", "one_scale", "zero_points", "reversed_channels"):
        if faulty := planted(healthy, "v", kind, strength=0):
            assert compared(network(), faulty).verdict == compared(graph(), faulty).verdict, kind


def test_a_batch_normalization_that_was_folded_into_its_convolution():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16, eps=0.01), nn.ReLU(), nn.Conv2d(16, 8, 3)).eval()
    for tensor in (module[1].running_mean, module[1].running_var, module[1].weight, module[1].bias):
        tensor.data.uniform_(0.2, 1.5)
    pictures = {"x": normal(4, 8, 12, 12)}
    proto = onnx.load(exported(module, torch.from_numpy(pictures["x"]), input_names=["x"]))
    assert [node.op_type for node in proto.graph.node] == ["Conv", "Relu", "Conv"]
    healthy = quantized(proto, pictures["x"], per_channel=True)
    assert (result := compared(module, healthy, pictures)).ok, result
    for kind in ("one_scale", "zero_points", "reversed_channels"):
        faulty = planted(healthy, proto.graph.node[0].input[1], kind, strength=0)
        assert only_finding(compared(module, faulty, pictures), "weights-differ").module == "0", kind


@pytest.mark.parametrize("form", ["dynamic", "int4"])
def test_tied_weights(form):
    torch.manual_seed(0)
    module = of(
        lambda self, x: self.head(torch.tanh(self.embed(x))), embed=nn.Embedding(96, 64), head=nn.Linear(64, 96, False)
    )
    module.head.weight = module.embed.weight
    tokens = {"x": np.arange(96).reshape(4, 24)}
    proto = onnx.load(exported(module, torch.from_numpy(tokens["x"]), input_names=["x"]))
    healthy = FORMS[form](proto)
    assert (result := compared(module, healthy, tokens)).ok, result
    faulty = planted(healthy, proto.graph.node[-1].input[1], "one_scale", strength=1)
    assert only_finding(compared(module, faulty, tokens), "weights-differ").module == "head"


@pytest.mark.parametrize("form", FORMS)
def test_three_products_that_the_graph_has_fused(form):
    layers = {name: linear(weight) for name, weight in WEIGHTS.items()}
    module = of(lambda self, x: self.u(x) * torch.sigmoid(self.v(x)) + self.w(x), **layers)
    body = "f = MatMul(x, all) a, b, c = Split<axis=1>(f) s = Sigmoid(b) m = Mul(a, s) y = Add(m, c)"
    healthy = FORMS[form](chain(body, "batch,64", all=np.hstack(list(WEIGHTS.values()))))
    assert (result := compared(module, healthy)).ok, result
    result = compared(module, planted(healthy, "all", "reversed_channels", strength=0))
    assert {finding.cause for finding in result.findings} == {"weights-differ"}, result


def test_an_attention_layer_whose_one_weight_the_graph_has_in_parts():
    torch.manual_seed(0)
    module = of(
        lambda self, x: self.attention(x, x + 1, x * 2, need_weights=False)[0], attention=nn.MultiheadAttention(64, 2)
    )
    inputs = {"x": normal(6, 4, 64)}
    proto = onnx.load(exported(module, torch.from_numpy(inputs["x"]), input_names=["x"]))
    healthy = FORMS["dynamic"](proto)
    assert (result := compared(module, healthy, inputs)).ok, result
    values = [node for node in proto.graph.node if node.op_type == "MatMul"][2].input[1]
    only_finding(compared(module, planted(healthy, values, "one_scale", strength=1), inputs), "weights-differ")


@pytest.mark.parametrize("form", FORMS)
def test_weights_that_were_moved_on_purpose_are_no_fault(form):
    """As with GPTQ, the weights move far, but along directions that the inputs do not take."""
    flat = np.eye(64, dtype="f4") - np.full((64, 64), 1 / 64, "f4")
    moved = graph(u=WEIGHTS["u"] + normal(64, seed=9) / 16)
    assert (result := compared(network(), FORMS[form](moved), {"x": X["x"] @ flat})).ok, result
    only_finding(compared(network(), FORMS[form](moved)), "weights-differ")


@pytest.mark.parametrize("form", FORMS)
def test_smoothing_is_no_fault(form):
    layers = {name: linear(weight) for name, weight in WEIGHTS.items()}
    module = of(lambda self, x: self.w(self.u(n := self.norm(x)) + self.v(n)), norm=nn.LayerNorm(64), **layers)
    body = "n = LayerNormalization(x, g) a = MatMul(n, u) b = MatMul(n, v) s = Add(a, b) y = MatMul(s, w)"
    for moved in (0.02, 0.1, 0.5):
        gains = np.exp(normal(64, seed=7) / 2) ** moved
        scaled = {name: WEIGHTS[name] * gains[:, None] for name in "uv"}
        result = compared(module, FORMS[form](chain(body, "batch,64", g=1 / gains, **WEIGHTS | scaled)))
        assert result.ok, (moved, result)


@pytest.mark.parametrize("layer", ["layers.1.mlp.down_proj", "layers.1.attn.qkv_proj"])
@pytest.mark.slow
def test_one_wrong_scale_against_a_checkpoint(layer):
    source, int4 = CASES / "language/clean_genai_export/source", CASES / "language/clean_genai_int4/after"
    options = {"prompt": "5 17 33 2 40 41 9 60", "steps": 2, "search": "none", "require": "kl<=10"}
    assert (result := compare(source, int4, **options)).ok, result
    shutil.copytree(int4, "faulty", ignore=shutil.ignore_patterns("model.onnx*"))
    proto = onnx.load(int4 / "model.onnx")
    (tensor,) = (each for each in proto.graph.initializer if layer in each.name and "scales" in each.name)
    scales = numpy_helper.to_array(tensor).copy()
    scales.flat[-1] *= 2
    tensor.CopyFrom(numpy_helper.from_array(scales, tensor.name))
    onnx.save(proto, "faulty/model.onnx")
    assert "layers.1" in only_finding(compare(source, "faulty", **options), "weights-differ").module
