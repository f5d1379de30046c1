"""Between the nested arguments and results of a module, and the flat named arrays of an ONNX model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from onnxparity.nesting import children
from onnxparity.sides.wire import element_type

_NARROW = {torch.bfloat16: "bfloat16", torch.float8_e4m3fn: "float8_e4m3fn", torch.float8_e5m2: "float8_e5m2"}
_NARROW_BY_NAME = {name: dtype for dtype, name in _NARROW.items()}


def to_array(tensor: torch.Tensor) -> Any:
    """A copy, since a later write in place would change a view."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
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


def called_with(parameters: list[list[Any]], values: list[tuple[list[Any], Any]]) -> tuple[list[Any], dict[str, Any]]:
    """Arguments from values that each come with a path: a parameter's name or position, then keys into it."""
    arguments = _nested(values, top=True)
    for name, _, _, takes in parameters:
        if takes == "cache" and isinstance(arguments.get(name), tuple):
            arguments[name] = _cache(arguments[name])
    # By position as far as that goes: hooks and scripted modules tell the two ways of passing apart.
    positional = []
    for name, kind, _, _ in parameters:
        if name not in arguments or not kind.startswith("POSITIONAL"):
            break
        positional.append(arguments.pop(name))
    positional += [arguments.pop(index) for index in sorted(key for key in arguments if isinstance(key, int))]
    return positional, arguments


def _nested(values: list[tuple[list[Any], Any]], top: bool = False) -> Any:
    if not top and not values[0][0]:
        return values[0][1]
    groups: dict[Any, list[tuple[list[Any], Any]]] = {}
    for path, value in values:
        groups.setdefault(path[0], []).append((path[1:], value))
    nested = {key: _nested(group) for key, group in groups.items()}
    if not top and all(str(key).isdecimal() for key in nested):
        return tuple(nested[key] for key in sorted(nested, key=int))
    return nested


def _cache(layers: tuple[Any, ...]) -> Any:
    """Transformers takes its key-value cache as an object; each layer here is keys and values, once or twice."""
    import transformers

    if len(layers[0]) == 4:
        return transformers.EncoderDecoderCache(
            _cache(tuple(layer[:2] for layer in layers)), _cache(tuple(layer[2:] for layer in layers))
        )
    cache = transformers.DynamicCache()
    for index, (keys, values) in enumerate(layers):
        cache.update(keys, values, index)
    return cache
