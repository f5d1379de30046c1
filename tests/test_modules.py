"""Live PyTorch modules against real exports."""

import dataclasses
import threading
import warnings
from pathlib import Path

import modules
import numpy as np
import onnx
import pytest
import torch
from helpers import chain, model, normal, only_finding, run, saved, trial_of
from modules import EXPORTERS, X, around, exported, exported_with_free_sizes, of, stack
from torch import nn

from onnxparity import UsageError, check, compare
from onnxparity.sides.pytorch import ModuleSide


def without_names(path):
    proto = onnx.load(path)
    for node in proto.graph.node:
        node.ClearField("name")
        node.ClearField("metadata_props")
    return proto


@EXPORTERS
def test_the_deepest_module_is_named_with_or_without_names_in_the_file(dynamo):
    module = stack()
    path = exported(module, X, dynamo=dynamo)
    assert compare(module, path, X).ok
    module.blocks[1][2].eps = 0.01
    for candidate in (path, without_names(path)):
        finding = only_finding(compare(module, candidate, X), "export-mistranslation")
        assert (finding.module, finding.module_class) == ("blocks.1.2", "LayerNorm")
        assert "LayerNormalization" in finding.candidate_ops and finding.source.startswith(f"{modules.__file__}:")


def test_a_module_called_twice_is_one_finding_in_either_direction():
    module = stack()
    path = exported(module, X)
    module.shared.weight.data += 0.1
    assert only_finding(compare(module, path, X), "weights-differ").module == "shared"
    finding = only_finding(compare(path, module, X), "weights-differ")
    assert finding.module == "shared" and finding.reference_nodes and not finding.candidate_nodes


@pytest.mark.parametrize(("name", "guilty"), [("0.weight", "0"), ("1.bias", "1"), ("1.running_var", "1")])
def test_folded_modules_are_told_apart(name, guilty):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1)).eval()
    module[1].running_mean.normal_()
    image = torch.from_numpy(normal(1, 3, 8, 8))
    path = exported(module, image)
    module.state_dict()[name].add_(0.2)
    assert only_finding(compare(module, path, image), "weights-differ").module == guilty


def test_a_live_module_need_not_be_picklable_and_is_left_as_it_was():
    def forward(self, x):
        self.calls += 1
        self.seen.append(x.shape)
        return self.drop(self.norm(x))

    module = of(forward, norm=nn.BatchNorm1d(5), drop=nn.Dropout(), lock=threading.Lock(), calls=0, seen=[])
    path = exported(module, X)
    module.train()
    module.calls, module.seen = 0, []
    state, random_state = {name: value.clone() for name, value in module.state_dict().items()}, torch.get_rng_state()

    finding = only_finding(compare(module, path, X), "training-mode")
    assert finding.module == "norm" and finding.fix.verified
    assert only_finding(check(module, X), "training-mode").module == "drop"
    assert all(each.training and not each._forward_hooks for each in module.modules())
    assert (module.calls, module.seen) == (0, []) and torch.equal(random_state, torch.get_rng_state())
    torch.testing.assert_close(dict(module.state_dict()), state, rtol=0, atol=0)


def test_training_mode_is_not_blamed_where_it_changes_nothing():
    module = stack()
    path = exported(module, X)
    module.head.bias.data += 1
    only_finding(compare(module.train(), path, X), "weights-differ")


def test_nested_arguments_and_results():
    @dataclasses.dataclass
    class Output:
        total: torch.Tensor
        nothing: None
        parts: tuple

    def forward(self, x, pair, scale=1.0, *, extras, mode="sum", unused=None):
        assert isinstance(scale, float) and mode == "difference" and unused is None
        return Output((pair[0] - pair[1]) * scale + extras["bias"], None, (x.sin(), {"inner": x.cos()}))

    proto = model(
        """(float[8] x, float[8] a, float[8] b, float[8] bias) => (float[8] total, float[8] s, float[8] c) {
            d = Sub(a, b) m = Mul(d, two) total = Add(m, bias) s = Sin(x) c = Cos(x) }""",
        two=2.0,
    )
    x, a, b, bias = torch.from_numpy(normal(4, 8))
    inputs = {"x": x, "pair": (a, b), "scale": 2.0, "extras": {"bias": bias}, "mode": "difference", "unused": None}
    result = compare(of(forward), proto, inputs)
    assert result.ok and len(result.outputs) == 3, result
    assert not compare(of(forward), proto, inputs | {"scale": 3.0}).ok


def test_an_exported_program_live_and_saved():
    module = stack()
    program = torch.export.export(module, (X,))
    torch.export.save(program, "model.pt2")
    assert compare(program, exported(module, X), X).ok
    module.blocks[0][0].bias.data = module.blocks[0][0].bias + 1
    path = exported(module, X)
    with pytest.raises(UsageError, match="--trust"):
        compare("model.pt2", path)
    assert only_finding(compare("model.pt2", path, trust=True), "weights-differ").module == "blocks.0.0"


def test_a_frozen_branch_is_explained_when_the_users_own_input_shows_it():
    module = of(lambda self, x: self.head(x / 2 if x.abs().max() > 10 else x), head=nn.Linear(8, 3))
    finding = only_finding(compare(module, exported(module, X), X * 20), "frozen-by-tracing")
    assert finding.module == ""


def test_a_frozen_scalar():
    module = nn.Sequential(of(lambda self, x: x / x.abs().max().item()), nn.Linear(8, 3)).eval()
    assert only_finding(compare(module, exported(module, X), X), "frozen-by-tracing").module == "0"


def test_a_mistranslation_that_shows_at_another_size_is_not_called_frozen():
    module = of(lambda self, x: nn.functional.avg_pool1d(x, 3, 3, ceil_mode=True)[..., -1:].expand_as(x))
    proto = chain(
        "p = AveragePool<kernel_shape=[3], strides=[3]>(x) l = Slice(p, last, end, last) s = Shape(x) y = Expand(l, s)",
        "1,1,n",
        last=[-1],
        end=[999],
    )
    only_finding(compare(module, proto, {"x": normal(1, 1, 6)}), "export-mistranslation")


def test_randomness_in_the_module():
    module = of(lambda self, x: x + torch.randn_like(x))
    assert only_finding(compare(module, chain("y = Identity(x)")), "nondeterminism").module == ""
    assert compare(module, chain("n = RandomNormalLike(x) y = Add(x, n)")).ok


def test_a_module_that_mixes_rows():
    rnn = of(lambda self, x: self.gru(x)[0], gru=nn.GRU(8, 4))
    only_finding(check(rnn, X, batch_axis=0), "batch-dependence")
    assert check(rnn, X, batch_axis=1).ok
    assert "--batch-axis" in check(rnn, X).notes[0]


@pytest.mark.parametrize("where", ["build", "forward"])
def test_an_exception_in_the_users_file_shows_their_frames_alone(where):
    Path("net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return torch.nn.functional.linear(x, x.T)\n"
        f"def build():\n    return {'Net()' if where == 'forward' else 'Missing()'}\n"
    )
    outcome = run("compare", "net.py:build", saved(chain("y = Abs(x)"), "model.onnx"))
    assert outcome.code == 2 and f"in {where}" in outcome.err and outcome.err.count('File "') == 1


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=64, n_embd=16, n_layer=2, n_head=2, initializer_range=0.3
    )
    decoder = transformers.GPT2LMHeadModel(config).eval()

    def forward(self, input_ids, attention_mask, *past):
        cache = transformers.DynamicCache([past[:2], past[2:]])
        result = self.decoder(input_ids=input_ids, attention_mask=attention_mask, past_key_values=cache)
        return result.logits, *(tensor for layer in result.past_key_values for tensor in layer[:2])

    slots = [f"{layer}.{kind}" for layer in range(2) for kind in ("key", "value")]
    axes = {"input_ids": {1: "sequence_length"}, "attention_mask": {1: "total_sequence_length"}}
    axes |= {f"past_key_values.{slot}": {2: "past_sequence_length"} for slot in slots}
    example = (torch.tensor([[1, 2, 3]]), torch.ones(1, 5, dtype=torch.long), *torch.randn(4, 1, 2, 2, 8))
    options = {"input_names": list(axes), "output_names": ["logits", *(f"present.{slot}" for slot in slots)]}
    path = tmp_path_factory.mktemp("gpt2") / "model.onnx"
    return decoder, exported(of(forward, decoder=decoder), *example, path=path, dynamic_axes=axes, **options), example


def test_a_hugging_face_decoder_takes_its_cache_from_flat_names_or_as_an_object(gpt2):
    import transformers

    decoder, path, (ids, mask, *past) = gpt2
    result = compare(decoder, path, steps=3, search="none")
    assert result.ok and result.coverage.steps == 3 and len(result.outputs) == 5, result
    cache = transformers.DynamicCache([past[:2], past[2:]])
    inputs = {"input_ids": ids, "past_key_values": cache, "attention_mask": mask, "use_cache": True}
    assert (result := compare(decoder, path, inputs, steps=3, search="none")).ok, result
    assert cache.get_seq_length() == 2


def test_the_first_step_that_parts_is_named(gpt2):
    decoder, path, (ids, mask, *past) = gpt2
    proto = onnx.load(path)
    table = next(tensor for tensor in proto.graph.initializer if "wpe" in tensor.name)
    positions = onnx.numpy_helper.to_array(table).copy()
    positions[7] += np.linspace(0, 1, 16)
    table.CopyFrom(onnx.numpy_helper.from_array(positions, table.name))
    inputs = {"input_ids": ids, "attention_mask": mask, "past_key_values": (past[:2], past[2:])}
    result = compare(decoder, proto, inputs, steps=6, search="none")
    assert only_finding(result, "weights-differ").module == "transformer.wpe"
    assert result.summary.startswith("the sides part at step 4")


def test_a_recurrent_state_between_two_files():
    text = "(float[4] x, float[4] h) => (float[4] next) { sum = Add(h, x) next = Min(sum, top) }"
    sides, inputs = (model(text, top=100.0), model(text, top=2.5)), {"x": np.ones(4), "h": np.zeros(4)}
    assert compare(*sides, inputs, feedback={"next": "h"}, steps=2, search="none").ok
    assert compare(*sides, inputs, feedback={"next": "h"}, steps=5, search="none").coverage.steps == 3
    with pytest.raises(UsageError, match="matches no output"):
        compare(*sides, inputs, feedback={"state": "h"}, steps=5)


FROZEN = {
    "a length": lambda self, x: x / len(x),
    "a size in a tensor": lambda self, x: x * torch.tensor([int(x.shape[1])]),
    "a branch that does nothing": lambda self, x: x * 2 if x.shape[1] > 8 else x,
    "a value behind .data": lambda self, x: x - x.data.mean(),
    "a rank": lambda self, x: x.mean(1, keepdim=True).squeeze(),
}


@pytest.mark.parametrize("kind", FROZEN)
def test_what_tracing_freezes(kind):
    module = around(FROZEN[kind])
    finding = compare(module, exported_with_free_sizes(module), X).findings[0]
    assert (finding.cause, finding.module) == ("frozen-by-tracing", "mid")


@pytest.mark.parametrize(
    ("layer", "call"),
    [
        (lambda: nn.LSTM(8, 4, batch_first=True, bidirectional=True), lambda self, x: self.layer(x)[0]),
        (lambda: nn.GRU(8, 8, batch_first=True), lambda self, x: self.layer(x)[0]),
        (lambda: nn.MultiheadAttention(8, 2), lambda self, x: self.layer(x, x, x)[0]),
        (lambda: nn.GroupNorm(1, 5), lambda self, x: self.layer(x)),
    ],
    ids=["lstm", "gru", "attention", "group norm"],
)
def test_stale_weights_that_the_export_rearranges(layer, call):
    module = around(call, layer=layer())
    path = exported(module, X)
    next(module.mid.parameters()).data += 0.2
    assert only_finding(compare(module, path, X), "weights-differ").module == "mid.layer"


def test_a_normalization_that_was_nearly_nothing_at_the_export():
    module = around(lambda self, x: self.norm(self.conv(x)), conv=nn.Conv1d(5, 5, 1), norm=nn.BatchNorm1d(5))
    path = exported(module, X)
    module.mid.norm.running_mean += 0.3
    assert only_finding(compare(module, path, X), "weights-differ").module == "mid.norm"


def test_state_that_shows_only_after_another_input():
    def forward(self, x):
        self.scale = self.scale or float(x.abs().max())
        return x / self.scale

    module = around(forward, scale=None)
    path = exported(module, X)
    module.mid.scale = None
    assert only_finding(compare(module, path, X), "hidden-state").module == "mid"


def test_ties_float64_and_torchscript_are_no_alarm():
    sorting = of(lambda self, x: x.relu().reshape(2, 40).sort(descending=True))
    plain = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).eval()
    assert (result := compare(sorting, exported(sorting, X), X)).ok, result
    with warnings.catch_warnings(action="ignore"):
        assert compare(torch.jit.trace(plain, X), exported(plain, X), X).ok
    assert compare(plain.double(), exported(plain, X.double()), X.double()).ok


def test_a_kernel_that_the_runtime_lacks_is_not_the_exporters_fault():
    module = nn.LeakyReLU().eval()
    only_finding(compare(module, exported(module, X.double()), X.double()), "runtime-kernel", "crashed")


def test_tied_integer_keys():
    module = of(lambda self, x, keys: x[keys.sort()[1]])
    inputs = (torch.arange(40.0), torch.arange(40) % 3)
    only_finding(compare(module, exported(module, *inputs), inputs), "tie")


def test_the_fast_path_of_a_transformer_encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    module = of(lambda self, x, pad: self.encoder(x, src_key_padding_mask=pad), encoder=nn.TransformerEncoder(layer, 1))
    inputs = (X, torch.arange(5).expand(2, 5) > 2)
    finding = only_finding(compare(module, exported(module, *inputs), inputs), "export-mistranslation")
    assert finding.module == "encoder" and "fast path" in finding.summary


def test_operations_that_the_graph_lacks_between_two_folded_modules():
    module = around(lambda self, x: self.norm(self.conv(x)), conv=nn.Conv1d(5, 5, 1), norm=nn.BatchNorm1d(5))
    module.mid.norm.running_mean += 0.3
    path = exported(module, X)
    module.mid.conv.register_forward_hook(lambda _, __, result: result + torch.tanh(result))
    assert only_finding(compare(module, path, X), "export-mistranslation").module == "mid.conv"


def test_two_modules_part_at_the_first_value_that_differs():
    def stack(middle):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 8), middle, nn.Linear(8, 8), nn.Tanh()).eval()

    finding = only_finding(compare(stack(nn.GELU()), stack(nn.SiLU()), (normal(4, 8),)), "unexplained")
    assert (finding.module, finding.module_class) == ("1", "SiLU")


def test_a_modules_inner_values_wait_in_a_file():
    """So that `--memory` holds for them as it does for a graph's."""
    module = torch.nn.Sequential(*[torch.nn.Tanh() for _ in range(6)])
    with trial_of(module, chain("y = Tanh(x)", "512,512"), {"x": normal(512, 512)}) as trial:
        values = trial.reference.as_traced(trial.candidate).unfused_trace().values
        assert len(values) == 7 and all(isinstance(each.base, np.memmap) for each in values.values())
        np.testing.assert_array_equal(list(values.values())[-1], *trial.reference.outputs.values())


@pytest.mark.parametrize(("memory", "other_size"), [(1 << 30, 4096), (4 << 20, 1024)])
def test_a_fresh_export_is_tried_on_a_larger_input_only_if_memory_allows(memory, other_size):
    rows = []
    module = nn.Sequential(nn.Tanh())
    module.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    result = compare(module, chain("y = Erf(x)", "N,64"), {"x": normal(2048, 64)}, memory=memory, search="none")
    assert only_finding(result, "export-mistranslation").fix.verified
    assert {1024, 4096}.intersection(rows) == {other_size}


@pytest.mark.parametrize(
    ("memory", "least_rows", "rows"), [(1 << 30, 1, 8192), (1 << 20, 1, 1024), (1 << 20, 2000, 2048)]
)
def test_a_fresh_export_gets_the_largest_example_that_the_budget_and_the_module_allow(
    monkeypatch, memory, least_rows, rows
):
    def forward(self, x):
        assert len(x) >= least_rows
        return x.tanh() * 2

    x, export, shapes = torch.from_numpy(normal(4096, 8)), ModuleSide.export, []
    path = exported(of(lambda self, x: x.erf() * 2), x, input_names=["x"], dynamic_axes={"x": {0: "batch"}})
    monkeypatch.setattr(
        ModuleSide, "export", lambda self, feeds, **rest: shapes.append(feeds["x"].shape) or export(self, feeds, **rest)
    )
    finding = only_finding(compare(of(forward), path, x, memory=memory, search="none"), "export-mistranslation")
    assert finding.fix.verified and shapes == [(rows, 8)]
