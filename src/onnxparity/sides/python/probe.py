"""Calling the user's function. This runs in a worker or, for a live object, in the caller's process."""

from __future__ import annotations

import inspect
import platform
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.nesting import children
from onnxparity.scripts import Script, UsersCodeError, users_error, watching
from onnxparity.tensors.plain import array_of

Argument = Any
"""A name, a path into the arguments, a value, and whether it is passed as a tensor."""
EXTRAS = {
    "ai_edge_litert": "litert",
    "joblib": "sklearn",
    "keras": "keras",
    "lightgbm": "lightgbm",
    "ncnn": "ncnn",
    "openvino": "openvino",
    "pandas": "tables",
    "sklearn": "sklearn",
    "torch": "torch",
    "xgboost": "xgboost",
}
"""The extra of this package that brings each of these."""
DEPLOYED = {".param": "ncnn:NcnnProbe", ".tflite": "litert:LiteRtProbe", ".xml": "openvino_ir:OpenVinoProbe"}
"""The probe for each kind of file that holds no code."""


class Builder:
    """Makes the user's object in a worker, and hands every later request to its probe."""

    _probe: Any = None

    def build(self, path: str, function: str) -> list[str]:
        """Gives the files that the script has read."""
        read: set[str] = set()
        try:
            with watching(lambda file: read.add(str(file.absolute()))):
                script = Script(Path(path))
                builder = script.function(function)
                self._running = ExitStack()  # for good, as the process is this script's alone
                self._running.enter_context(script.running())
                with users_error(Path(path)):
                    built = builder()
        except UsageError as error:  # a missing framework goes back as such, so that the caller can name our extra
            if isinstance(error.__cause__, ModuleNotFoundError) and error.__cause__.name in EXTRAS:
                raise error.__cause__ from None
            raise
        if not is_runnable(built):
            raise UsageError(f"{function}() returned {type(built).__name__}, not a model or a function")
        self._probe = probe_of(built)
        return list(read)

    def load(self, path: str, trust: bool) -> None:
        suffix = Path(path).suffix.lower()
        if suffix in DEPLOYED:
            module, name = DEPLOYED[suffix].split(":")
            self._probe = getattr(import_module(f"onnxparity.sides.foreign.probes.{module}"), name)(path)
            return
        if suffix == ".keras":
            from onnxparity.sides.foreign.probes.keras_model import load_keras

            program = load_keras(path, trust)
        elif suffix in (".joblib", ".pkl"):
            program = import_module("joblib").load(path)
        else:
            from onnxparity.sides.pytorch.probe import load_program

            program = load_program(path)
        if not is_runnable(program):
            raise UsageError(f"it holds a {type(program).__name__}, not a model")
        self._probe = probe_of(program)

    def load_pretrained(self, path: str, trust: bool) -> None:
        from onnxparity.sides.pretrained.probe import PretrainedProbe, load_pretrained

        self._probe = PretrainedProbe(load_pretrained(path, trust))

    def __getattr__(self, request: str) -> Any:
        return getattr(self._probe, request)


def _is_a(program: object, library: str, *classes: str) -> bool:
    """Tell an instance of a library's class, without importing the library."""
    return any(kind.__name__ in classes and kind.__module__.startswith(library) for kind in type(program).__mro__)


def _is_pytorch(program: object) -> bool:
    return _is_a(program, "torch.", "Module", "ExportedProgram")


def _is_estimator(program: object) -> bool:
    is_booster = _is_a(program, "xgboost.", "Booster") or _is_a(program, "lightgbm.", "Booster")
    return is_booster or _is_a(program, "sklearn.", "BaseEstimator")


def is_runnable(program: object) -> bool:
    return _is_pytorch(program) or _is_estimator(program) or (callable(program) and not isinstance(program, type))


def probe_of(program: Any) -> Any:
    if _is_a(program, "keras.", "Model"):  # which on one backend is a PyTorch module too
        from onnxparity.sides.foreign.probes.keras_model import KerasProbe

        return KerasProbe(program)
    if _is_estimator(program):
        from onnxparity.sides.foreign.probes.estimator import EstimatorProbe

        return EstimatorProbe(program)
    if not _is_pytorch(program):
        return FunctionProbe(program)
    from onnxparity.sides.pytorch.probe import ModuleProbe

    return ModuleProbe(program)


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
