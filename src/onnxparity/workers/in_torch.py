"""Between PyTorch's nested tensors and numpy's arrays."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from onnxparity.tensors.nesting import children
from onnxparity.workers.wire import element_type

_NARROW = {torch.bfloat16: "bfloat16", torch.float8_e4m3fn: "float8_e4m3fn", torch.float8_e5m2: "float8_e5m2"}
_NARROW_BY_NAME = {name: dtype for dtype, name in _NARROW.items()}


def to_array(tensor: torch.Tensor) -> Any:
    """A copy, since a later write in place would change a view."""
    tensor = (tensor.dequantize() if tensor.is_quantized else tensor).detach().cpu().resolve_conj().resolve_neg()
    if tensor.is_complex():  # ONNX has no complex arithmetic, so exporters put the two parts on a last axis
        tensor = torch.view_as_real(tensor)
    if tensor.dtype in _NARROW:
        bits = tensor.contiguous().view(torch.int16 if tensor.element_size() == 2 else torch.uint8)
        return bits.numpy().copy().view(element_type(_NARROW[tensor.dtype], tensor.element_size()))
    return tensor.numpy().copy()


def to_tensor(array: Any) -> torch.Tensor:
    name = array.dtype.names[0] if array.dtype.names else array.dtype.name
    if name in _NARROW_BY_NAME:
        return torch.from_numpy(array.view(f"i{array.itemsize}").copy()).view(_NARROW_BY_NAME[name])
    return torch.from_numpy(np.array(array, order="C"))


def leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The tensors and numbers in a nested value, in the order in which exporters flatten it."""
    if isinstance(value, (torch.Tensor, bool, int, float)):
        yield path, value
    else:
        for key, child in children(value) or ():
            yield from leaves(child, (*path, str(key)))
