"""Calling the user's function. This runs in a worker or, for a live object, in the caller's process."""

from __future__ import annotations

import inspect
import platform
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from onnxparity.scripts import UsersCodeError
from onnxparity.tensors.nesting import children
from onnxparity.tensors.plain import array_of

Argument = Any
"""A name, a path into the arguments, a value, and whether it is passed as a tensor."""


class FunctionProbe:
    """Answers the requests of a `FunctionSide`."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def version(self) -> str:
        return f"Python {platform.python_version()}"

    def describe(self) -> dict[str, Any]:
        return {"parameters": parameters_of(self._function)}

    def run(self, arguments: list[Argument]) -> dict[str, Any]:
        # Copies, as the function may write into its arguments, and may return the same buffer on every call.
        values = [(path, np.array(value) if is_tensor else value) for _, path, value, is_tensor in arguments]
        args, kwargs = called_with(parameters_of(self._function), values)
        try:
            return {name: array_of(leaf) for name, leaf in named(_arrays(self._function(*args, **kwargs))).items()}
        except (Exception, SystemExit) as error:
            raise UsersCodeError(error) from error


def _arrays(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Find the arrays in a nested result. A list of numbers or of texts is one array, as `tolist` makes them."""
    if hasattr(value, "__array__") or _is_plain(value):
        yield path, value
    else:
        for key, child in children(value) or ():
            yield from _arrays(child, (*path, str(key)))


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list) else isinstance(value, (int, float, str, np.generic))


def named(leaves: Iterator[tuple[tuple[str, ...], Any]]) -> dict[str, Any]:
    """Name the outputs by a dict's keys. The items of a tuple have no names, and are called as `np.savez` would."""
    return {
        f"arr_{index}" if not path or path[0].isdecimal() else ".".join(path): leaf
        for index, (path, leaf) in enumerate(leaves)
    }


def parameters_of(function: Any) -> list[list[Any]]:
    """List each parameter's name, its kind, whether it is required, and what it takes."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # a compiled function need not tell
        return [["args", "VAR_POSITIONAL", False, "tensors"]]
    return [[name, each.kind.name, each.default is each.empty, _takes(each)] for name, each in parameters.items()]


def _takes(parameter: inspect.Parameter) -> str:
    annotation = str(parameter.annotation)
    if "Cache" in annotation:
        return "cache"
    is_number = any(word in annotation for word in ("bool", "int", "float")) and "Tensor" not in annotation
    return "number" if is_number or isinstance(parameter.default, (bool, int, float)) else "tensors"


def called_with(parameters: list[list[Any]], values: list[tuple[list[Any], Any]]) -> tuple[list[Any], dict[str, Any]]:
    """Make arguments from values that each come with a path: a parameter's name or position, then keys into it."""
    arguments = _nested(values, top=True)
    for name, _, _, takes in parameters:
        if takes == "cache" and isinstance(arguments.get(name), tuple):
            arguments[name] = cache_of(arguments[name])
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


def cache_of(layers: Sequence[Any]) -> Any:
    """Transformers takes its key-value cache as an object; each layer here is keys and values, once or twice."""
    import transformers

    if layers and len(layers[0]) == 4:
        own, cross = tuple(layer[:2] for layer in layers), tuple(layer[2:] for layer in layers)
        return transformers.EncoderDecoderCache(cache_of(own), cache_of(cross))
    cache = transformers.DynamicCache()
    for index, (keys, values) in enumerate(layers):
        cache.update(keys, values, index)
    return cache
