"""Modules that hide their operations from Python, are quantized, or sample: clean, and with a fault beside that."""

import copy
import math
from pathlib import Path

import numpy as np
import onnx
import pytest
import rewrites
import torch
from helpers import chain, normal, only_finding, run, trial_of
from modules import EXPORTERS, X, around, exported, exported_with_free_sizes, of, stack
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, parametrize

from onnxparity import UsageError, assert_parity, compare
from onnxparity.evidence.structure.align import align
from onnxparity.evidence.structure.alignment import LinkKind

pytestmark = pytest.mark.filterwarnings("ignore")

IMAGES = torch.from_numpy(normal(4, 3, 8, 8))


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.LayerNorm(8), nn.Tanh()), nn.Linear(8, 3)).eval()


def partly_scripted(module):
    module[1] = torch.jit.script(module[1])
    return module


TORCHSCRIPT = {
    "scripted": torch.jit.script,
    "traced": lambda module: torch.jit.trace(module, X),
    "one submodule": partly_scripted,
}


@pytest.mark.parametrize("form", TORCHSCRIPT)
def test_torchscript_is_looked_into(form):
    module, file = layers(), exported(layers(), X)
    assert compare(TORCHSCRIPT[form](layers()), file, X).ok
    module[1][0].eps = 0.05
    result = compare(TORCHSCRIPT[form](module), file, X)
    assert only_finding(result, "export-mistranslation").module == "1.0" and "untracked" not in str(result)


def test_a_frozen_script_has_no_submodules_but_its_nodes_are_named():
    module, file = layers(), exported(layers(), X)
    module[1][0].eps = 0.05
    finding = only_finding(compare(torch.jit.freeze(torch.jit.script(module)), file, X), "export-mistranslation")
    assert finding.candidate_ops == ["LayerNormalization"] and "outside PyTorch" not in finding.summary
    module = layers()
    module[2].bias.data += 1
    only_finding(compare(torch.jit.freeze(torch.jit.script(module)), file, X), "weights-differ")


def test_a_torchscript_file_needs_trust():
    module, file = layers(), exported(layers(), X)
    module[2].bias.data += 1
    torch.jit.save(torch.jit.script(module), "model.pt")
    with pytest.raises(UsageError, match="--trust"):
        compare("model.pt", file)
    finding = only_finding(compare("model.pt", file, trust=True), "weights-differ")
    assert (finding.module, finding.source) == ("2", None)


def test_a_checkpoint_is_no_side():
    torch.save(layers().state_dict(), "weights.pth")
    outcome = run("compare", "weights.pth", exported(layers(), X), "--trust")
    assert outcome.code == 2 and "model.py:build" in outcome.err


def test_the_values_inside_vmap_are_kept():
    def net(forward):
        return around(forward, inner=nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)))

    module = net(lambda self, x: torch.vmap(self.inner)(x))
    plain = net(lambda self, x: self.inner(x))
    plain.load_state_dict(module.state_dict())
    file = exported(plain, X)
    assert compare(module, file, X).ok
    module.mid.inner[2].weight.data += 0.1
    assert only_finding(compare(module, file, X), "weights-differ").module == "mid.inner.2"


def squashed(layer):
    return parametrize.register_parametrization(layer, "weight", nn.Tanh())


@pytest.mark.parametrize("parametrized", [parametrizations.weight_norm, squashed])
def test_a_parametrized_layer_is_blamed_and_not_its_parametrization(parametrized):
    module = around(lambda self, x: self.conv(x), conv=parametrized(nn.Conv1d(5, 5, 1)))
    file = exported(module, X)
    assert compare(module, file, X).ok
    list(module.mid.conv.parametrizations.parameters())[-1].data[0] += 0.3
    assert only_finding(compare(module, file, X), "weights-differ").module == "mid.conv"


def prepared_for_int8(prepare, config):
    torch.manual_seed(0)
    convs = [each for size in (3, 8, 8, 8) for each in (nn.Conv2d(size, 8, 3, padding=1), nn.ReLU())]
    module = nn.Sequential(quantization.QuantStub(), *convs, quantization.DeQuantStub())
    module.qconfig = config
    module = prepare(module)
    module(IMAGES)
    return module.eval().apply(quantization.disable_observer)


def converted():
    return quantization.convert(prepared_for_int8(quantization.prepare, quantization.default_qconfig))


def aware():
    return prepared_for_int8(quantization.prepare_qat, quantization.default_qat_qconfig)


@pytest.mark.parametrize("build", [converted, aware])
def test_a_quantized_module_may_round_otherwise_but_not_compute_otherwise(build):
    module = build()
    file = exported(module, IMAGES, opset_version=13)
    assert (result := compare(module, file, IMAGES)).ok, result
    proto = onnx.load(file)
    conv = [node for node in proto.graph.node if node.op_type == "Conv"][2]
    next(each for each in conv.attribute if each.name == "pads").ints[:] = [2, 2, 0, 0]
    finding = only_finding(compare(module, proto, IMAGES), "export-mistranslation")
    assert (finding.module, finding.candidate_nodes) == ("5", [conv.name])


def sampler():
    def forward(self, x):
        drawn = self.mean(x) + self.spread(x).exp() * torch.randn_like(x)
        return self.decode(drawn * (torch.rand_like(x) > 0.3))

    torch.manual_seed(0)
    return of(forward, mean=nn.Linear(8, 8), spread=nn.Linear(8, 8), decode=nn.Linear(8, 3))


@EXPORTERS
def test_both_sides_get_the_same_draws_so_a_fault_after_the_noise_shows(dynamo):
    module = sampler()
    file = exported(module, X, dynamo=dynamo)
    assert (result := compare(module, file, X)).ok, result
    module.decode.bias.data += 0.01
    assert only_finding(compare(module, file, X), "weights-differ").module == "decode"


def test_noise_of_another_kind_or_size_is_a_fault():
    module = of(lambda self, x: x + torch.randn_like(x))
    finding = only_finding(compare(module, chain("n = RandomUniformLike(x) y = Add(x, n)")), "export-mistranslation")
    assert finding.candidate_ops == ["RandomUniformLike"] and "fresh export" not in " ".join(finding.details)
    assert not compare(module, chain("n = RandomNormalLike<scale=1.1>(x) y = Add(x, n)")).ok


def test_draws_that_cannot_be_shared_leave_the_rest_to_be_judged():
    torch.manual_seed(0)
    module = of(lambda self, x: torch.multinomial(self.scores(x).softmax(-1), 1), scores=nn.Linear(8, 6))
    file = exported(module, X[0])
    assert compare(module, file, X[0]).verdict == "inconclusive"
    module.scores.weight.data += 0.1 * torch.randn(6, 8)
    assert only_finding(compare(module, file, X[0]), "weights-differ").module == "scores"


def test_the_file_has_running_statistics_and_the_module_has_none():
    def net(**options):
        return around(lambda self, x: self.norm(x), norm=nn.BatchNorm1d(5, **options))

    finding = only_finding(compare(net(track_running_stats=False), exported(net(), X), X), "training-mode")
    assert finding.module == "mid.norm" and "The file normalizes with running statistics" in finding.summary


def test_a_node_from_code_that_runs_only_during_export_is_not_blamed_on_the_next_layer():
    module = around(lambda self, x: x * 2 if torch.onnx.is_in_onnx_export() else x)
    finding = only_finding(compare(module, exported(module, X), X), "export-mistranslation")
    assert (finding.module, finding.candidate_ops) == ("mid", ["Mul"]) and finding.fix.verified


def test_a_wrong_node_is_not_called_spare_because_its_operation_is_idle():
    file = exported(around(lambda self, x: x.clamp(-50, 0.1)), X)
    finding = only_finding(compare(around(lambda self, x: x.clamp(-50, 50)), file, X), "export-mistranslation")
    assert "remove" not in finding.fix.summary


def test_a_wrong_node_that_leaves_the_right_result_alone_is_not_called_missing():
    file = exported(around(lambda self, x: nn.functional.leaky_relu(x)), X)
    assert "LeakyRelu" in compare(around(lambda self, x: x.relu()), file, X).findings[0].summary


def test_a_fresh_export_that_is_as_wrong_is_no_fix():
    module = around(lambda self, x: x.sin() if torch.onnx.is_in_onnx_export() else x.cos())
    finding = only_finding(compare(module, exported(module, X), X), "export-mistranslation")
    assert not finding.fix.verified and "guess" in finding.fix.summary
    assert any("A fresh export differs too" in detail for detail in finding.details)


def test_a_fresh_export_as_before_is_the_fix_for_an_older_exporters_fault():
    file = exported(around(lambda self, x: x.sin()), X)
    fix = only_finding(compare(around(lambda self, x: x.cos()), file, X), "export-mistranslation").fix
    assert fix.verified and "again" in fix.summary and "dynamo=False" in fix.summary


READ_OUT = {
    "a number": lambda self, x: x / x.abs().max().item(),
    "an array": lambda self, x: x - torch.from_numpy(np.median(x.detach().numpy(), axis=1, keepdims=True)),
    "a list": lambda self, x: x * torch.tensor(x.std((0, 1)).tolist()),
}


@pytest.mark.parametrize("kind", READ_OUT)
def test_a_frozen_value_is_named_though_no_input_that_agrees_can_be_found(kind):
    module = around(READ_OUT[kind])
    finding = only_finding(compare(module, exported_with_free_sizes(module), X.sin()), "frozen-by-tracing")
    # An export by the same exporter would freeze whichever input it is tested on.
    assert finding.module == "mid" and "dynamo=False" not in finding.fix.summary


def test_a_frozen_size_is_named_though_the_examples_size_cannot_be_guessed():
    module = around(lambda self, x: x * math.log(3 + int(x.shape[1]) ** 2))
    file = exported_with_free_sizes(module)
    assert only_finding(compare(module, file, torch.from_numpy(normal(2, 9, 8))), "frozen-by-tracing").module == "mid"


def test_a_wrong_constant_beside_a_harmless_readout_is_not_called_frozen():
    def net(factor):
        return around(lambda self, x: x * factor if math.isfinite(x.sum().item()) else x)

    only_finding(compare(net(2.0), exported(net(3.0), X), X), "export-mistranslation")


def test_assert_parity_takes_what_the_exporter_takes_and_returns():
    module, args = stack(), (X,)
    program = torch.onnx.export(module, args, dynamo=True, verbose=False)
    assert_parity(module, program, args)
    other = copy.deepcopy(module)
    other.head.bias.data += 0.1
    with pytest.raises(AssertionError, match=r"weights-differ +module: head"):
        assert_parity(other, program, args)
    assert list(Path().iterdir()) == []


def test_assert_parity_takes_numbers_among_the_arguments():
    module, args = of(lambda self, x, y, power: (x + y) ** power), (X, X + 1, 2)
    assert_parity(module, torch.onnx.export(module, args, dynamo=True, verbose=False), args)
    with pytest.raises(AssertionError):
        assert_parity(module, torch.onnx.export(module, args, dynamo=True, verbose=False), (X, X + 1, 3))


def test_one_huge_activation_does_not_unpair_a_four_bit_product():
    x = normal(2, 64, seed=6)
    x[0, 0], weights = 3000, normal(64, 64) / 8
    weights[0] = np.where(np.arange(64) == 5, 8, weights[0] / 100)
    module = nn.Linear(64, 64, bias=False)
    module.weight.data = torch.from_numpy(weights.T.copy())
    export = rewrites.int4(chain("a = MatMul(x, u) y = Tanh(a)", "2,64", u=weights))
    with trial_of(nn.Sequential(module, nn.Tanh()), export, {"input": x}) as trial:
        assert align(trial.reference.as_traced(trial.candidate), trial.candidate)["a"].kind is LinkKind.VALUE
