"""Exporting a module again, to learn whether another exporter or opset gets it right."""

from __future__ import annotations

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import torch

from onnxparity.scripts import UsersCodeError
from onnxparity.workers.in_torch import leaves


class _Flat(torch.nn.Module):
    """Takes and gives plain tensors, as the user's file does, whatever containers the module wants."""

    def __init__(self, module: torch.nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self.call, self.training = module, call, False

    def forward(self, *tensors: Any) -> Any:
        return tuple(torch.as_tensor(leaf) for _, leaf in leaves(self.call(*tensors)))


def export_flat(
    module: torch.nn.Module,
    call: Callable[..., Any],
    example: list[Any],
    path: str,
    inputs: dict[str, Any],
    outputs: list[str],
    dynamo: bool,
    opset: int,
) -> None:
    """Export `call`, which runs the module on the example's tensors. `inputs` has each one's name and dynamic axes."""
    dynamic = dict(inputs.values())
    options: dict[str, Any] = {"input_names": list(dynamic), "output_names": outputs, "opset_version": opset}
    if dynamo:
        options["dynamic_shapes"] = (tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in dynamic.values()),)
    else:
        options["dynamic_axes"] = {name: axes for name, axes in dynamic.items() if axes}
    try:
        with _quietly():
            tensors = tuple(map(torch.as_tensor, example))
            # The legacy exporter cannot trace through TorchScript, and takes it as it is.
            flat = module if isinstance(module, torch.jit.ScriptModule) else _Flat(module, call)
            torch.onnx.export(flat, tensors, path, dynamo=dynamo, verbose=False, **options)
    except Exception as error:
        raise UsersCodeError(error) from error


@contextmanager
def _quietly() -> Iterator[None]:
    """Keep the exporters' chatter from the caller, in whose process a live module runs."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
