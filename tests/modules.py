"""Small PyTorch modules, and their exports."""

import warnings

import pytest
import torch
from helpers import normal
from torch import nn

X = torch.from_numpy(normal(2, 5, 8))
EXPORTERS = pytest.mark.parametrize("dynamo", [False, True], ids=["legacy", "dynamo"])


def exported(module, *args, dynamo=False, path="model.onnx", **options):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, args, path, dynamo=dynamo, **options)
    return path


def of(forward, **members):
    """A module with this function as its `forward`."""
    module = type("Net", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        setattr(module, name, member)
    return module.eval()


def stack():
    torch.manual_seed(0)
    return of(
        lambda self, x: self.head(self.shared(torch.sin(self.shared(self.blocks(x))))),
        blocks=nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)) for _ in range(2))),
        shared=nn.Linear(8, 8),
        head=nn.Linear(8, 3),
    )


def around(forward, **members):
    torch.manual_seed(0)
    return of(
        lambda self, x: self.head(self.mid(self.stem(x))),
        stem=nn.Linear(8, 8),
        mid=of(forward, **members),
        head=nn.Linear(8, 4),
    )


def exported_with_free_sizes(module):
    return exported(module, X, input_names=["x"], dynamic_axes={"x": {0: "batch", 1: "time"}})
