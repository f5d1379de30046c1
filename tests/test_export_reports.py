"""Public reports of export faults, each rebuilt in a few lines. The numbers are issues of pytorch/pytorch.

Where today's exporter no longer makes the mistake, the file is edited, or made from a module that computes it.
"""

import onnx
import pytest
import torch
from helpers import normal
from modules import X, around, exported, of
from torch import nn
from torch.nn import functional

from onnxparity import compare

IMAGE = torch.from_numpy(normal(1, 3, 8, 8))
FREE_SIZE = {"input_names": ["x"], "dynamic_axes": {"x": {2: "height", 3: "width"}}}


def after_a_conv(forward, **members):
    torch.manual_seed(0)
    return of(lambda self, x: self.mid(self.stem(x)).tanh(), stem=nn.Conv2d(3, 3, 1), mid=of(forward, **members))


def node_of(proto, op):
    return next(node for node in proto.graph.node if node.op_type == op)


def finding_in_mid(module, file, inputs, cause):
    result = compare(module, file, inputs)
    assert [(each.cause, each.module.split(".")[0]) for each in result.findings] == [(cause, "mid")], result
    return result.findings[0]


def test_33443_boxes_are_scaled_by_the_size_of_the_example():
    def to_the_images_size(self, x):
        return functional.adaptive_avg_pool2d(x, 1).flatten(1) * (float(x.shape[-1]) / 16)

    module = after_a_conv(to_the_images_size)
    file = exported(module, IMAGE, **FREE_SIZE)
    finding_in_mid(module, file, torch.from_numpy(normal(1, 3, 12, 20)), "frozen-by-tracing")


def test_9822_a_negative_end_of_a_slice_becomes_a_fixed_one():
    as_traced = after_a_conv(lambda self, x: x[..., 1:7])
    file = exported(as_traced, IMAGE, **FREE_SIZE)
    module = after_a_conv(lambda self, x: x[..., 1:-1])
    assert finding_in_mid(module, file, torch.from_numpy(normal(1, 3, 8, 13)), "frozen-by-tracing").fix.verified


def test_48460_packing_and_padding_again_is_dropped():
    def repadded(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True)
        return nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)[0]

    module = of(lambda self, x, n: self.mid(self.stem(x), n).sum(1), stem=nn.Linear(8, 8), mid=of(repadded))
    inputs = (X, torch.tensor([5, 2]))
    finding_in_mid(module, exported(module, *inputs, input_names=["x", "n"]), inputs, "export-mistranslation")


def test_27176_bilinear_upsampling_in_opset_9():
    module = after_a_conv(lambda self, x: functional.interpolate(x, scale_factor=2, mode="bilinear"))
    fix = finding_in_mid(module, exported(module, IMAGE, opset_version=9), IMAGE, "export-mistranslation").fix
    assert fix.verified and "opset_version=18" in fix.summary


def test_78442_floor_division_rounds_negative_numbers_to_zero():
    file = exported(around(lambda self, x: torch.div(x, 0.25, rounding_mode="trunc")), X)
    assert finding_in_mid(around(lambda self, x: x // 0.25), file, X, "export-mistranslation").fix.verified


def test_86690_circular_padding_takes_the_wrong_rows():
    file = exported(after_a_conv(lambda self, x: torch.cat([x[:, :, -3:-1], x, x[:, :, :2]], 2)), IMAGE)
    module = after_a_conv(lambda self, x: functional.pad(x, (0, 0, 2, 2), "circular"))
    assert finding_in_mid(module, file, IMAGE, "export-mistranslation").fix.verified


def test_77842_a_cumulative_sum_stays_in_int32():
    def net(**options):
        return of(lambda self, x: self.mid(x).float() / 1e9, mid=of(lambda self, x: x.cumsum(0, **options)))

    counts = torch.full((6,), 900_000_000, dtype=torch.int32)
    finding = finding_in_mid(net(), exported(net(dtype=torch.int32), counts), counts, "export-mistranslation")
    assert "int32, which overflows" in finding.summary


def test_189225_a_gru_resets_before_its_linear_layer():
    module = around(lambda self, x: self.gru(x)[0], gru=nn.GRU(8, 8))
    proto = onnx.load(exported(module, X))
    next(each for each in node_of(proto, "GRU").attribute if each.name == "linear_before_reset").i = 0
    finding = finding_in_mid(module, proto, X, "export-mistranslation")
    assert "linear_before_reset=1" in finding.summary and finding.fix.verified


def test_53887_an_instance_norm_ignores_its_running_statistics():
    def net(**options):
        return after_a_conv(lambda self, x: self.norm(x), norm=nn.InstanceNorm2d(3, **options))

    finding = finding_in_mid(net(track_running_stats=True), exported(net(), IMAGE), IMAGE, "export-mistranslation")
    assert "The module normalizes with running statistics" in finding.summary and finding.fix.verified


@pytest.mark.filterwarnings("ignore")
def test_159295_a_write_through_a_mask_and_a_column():
    def positive_part(self, x):
        result, mask = torch.zeros(x.shape[0], 2), x > 0
        result[mask, 0] = x[mask]
        return result

    module = of(lambda self, x: self.mid(x * 2) + 1, mid=of(positive_part))
    file = exported(module, torch.ones(4), opset_version=11)
    assert finding_in_mid(module, file, torch.tensor([1.0, -1, 2, -2]), "export-mistranslation").fix.verified
