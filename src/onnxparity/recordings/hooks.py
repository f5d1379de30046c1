"""Listening to ONNX Runtime's Python classes, and swapping the files that they load.

This runs in the user's program, so it needs only Python 3.8. It imports numpy only once ONNX Runtime has.
"""

from __future__ import annotations

import ctypes
import hashlib
import importlib.util
import json
import os
import sys
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, Callable

SETTINGS = "ONNXPARITY_RECORD"
"""The variable that names the file of settings."""
_CLASSES = "onnxruntime.capi.onnxruntime_inference_collection"
_ELEMENT_TYPES = {
    1: "f4",
    2: "u1",
    3: "i1",
    4: "u2",
    5: "i2",
    6: "i4",
    7: "i8",
    9: "?",
    10: "f2",
    11: "f8",
    12: "u4",
    13: "u8",
}
"""By ONNX's number for each."""


class _UnreadableError(Exception):
    pass


def name_of_bytes(model: bytes) -> str:
    return f"sha256:{hashlib.sha256(model).hexdigest()[:16]}"


class Recorder:
    """`settings` has the recording's `folder` and `limit`, and may have `files`.

    Each of those has the `path` of a model, the `name` to record it under, and perhaps a `stand_in` to load instead.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._originals: list[tuple[type, str, Any]] = []
        self.writer: Any = None

    def start(self) -> None:
        """Listen from now on or, if ONNX Runtime is not imported yet, from when it is."""
        if _CLASSES in sys.modules:
            self._patch(sys.modules[_CLASSES])
        else:
            sys.meta_path.insert(0, self)

    def stop(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)
        for owner, name, original in self._originals:
            setattr(owner, name, original)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Take part in importing, to patch the classes as soon as their module has run."""
        if name != _CLASSES:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                self._patch(module)

            spec.loader.exec_module = execute_and_patch
        return spec

    def open_writer(self) -> Any:
        from .writer import Writer

        self.writer = self.writer or Writer(Path(self._settings["folder"]), self._settings["limit"])
        return self.writer

    def _patch(self, module: Any) -> None:
        self.open_writer()
        replacements: list[tuple[type, str, Callable[..., Any]]] = [
            (module.InferenceSession, "__init__", self._load),
            (module.Session, "run", self._run),
            (module.Session, "run_with_ort_values", self._run_with_ort_values),
            (module.Session, "run_with_iobinding", self._run_with_iobinding),
            (module.Session, "run_async", self._run_async),
            (module.Session, "run_with_ortvaluevector", self._run_with_ortvaluevector),
            (module.IOBinding, "bind_cpu_input", _bind_cpu_input),
            (module.IOBinding, "bind_input", _bind_input),
            (module.IOBinding, "bind_ortvalue_input", _bind_ortvalue_input),
            (module.IOBinding, "bind_output", _bind_output),
            (module.IOBinding, "bind_ortvalue_output", _bind_output),
            (module.IOBinding, "clear_binding_inputs", _clear_inputs),
            (module.IOBinding, "clear_binding_outputs", _clear_outputs),
        ]
        for owner, name, replacement in replacements:
            if hasattr(owner, name):  # older releases lack some
                self._originals.append((owner, name, getattr(owner, name)))
                setattr(owner, name, _around(getattr(owner, name), replacement))

    # Each of these stands in for a method, and so has its parameters' names.

    def _load(self, original: Any, session: Any, path_or_bytes: Any, *more: Any, **named: Any) -> None:
        files = [each for each in self._settings.get("files", ()) if _is(path_or_bytes, each["path"])]
        # Several may be links to one file, as in a hub's cache.
        file: dict[str, str] = max(
            files, key=lambda each: _name_of(each["path"]) == _name_of(path_or_bytes), default={}
        )
        options: Any = named.get("sess_options", more[0] if more else None)
        saved_as = getattr(options, "optimized_model_filepath", "") if file.get("stand_in") else ""
        try:
            if saved_as:  # the stand-in must not be written over the program's copy of the reference
                options.optimized_model_filepath = ""
            original(session, file.get("stand_in") or path_or_bytes, *more, **named)
        finally:
            if saved_as:
                options.optimized_model_filepath = saved_as
        session._onnxparity_name = file.get("name") or _name_of(path_or_bytes)

    def _run(self, original: Any, session: Any, output_names: Any, input_feed: Any, *more: Any, **named: Any) -> Any:
        results = original(session, output_names, input_feed, *more, **named)
        self._write(session, lambda: _inputs(session, input_feed), lambda: _by_name(session, output_names, results))
        return results

    def _run_with_ort_values(
        self, original: Any, session: Any, output_names: Any, input_dict_ort_values: Any, *more: Any, **named: Any
    ) -> Any:
        return self._run(original, session, output_names, input_dict_ort_values, *more, **named)

    def _run_with_iobinding(self, original: Any, session: Any, iobinding: Any, *more: Any, **named: Any) -> None:
        try:  # a copy from before the run, since an output may be bound to an input's memory
            inputs = {name: read().copy() for name, read in _bound(iobinding, "inputs").items()}
            if not inputs.keys() >= {each.name for each in session.get_inputs() if "optional" not in each.type}:
                raise _UnreadableError("an input was bound before the recording began")
        except Exception as error:
            original(session, iobinding, *more, **named)
            self.writer.skip(_model_of(session), str(error))
            return
        original(session, iobinding, *more, **named)
        names = list(_bound(iobinding, "outputs"))
        self._write(session, lambda: inputs, lambda: _by_name(session, names, iobinding.copy_outputs_to_cpu()))

    def _run_async(self, original: Any, session: Any, *more: Any, **named: Any) -> Any:
        self.writer.skip(_model_of(session), "they use run_async")
        return original(session, *more, **named)

    def _run_with_ortvaluevector(self, original: Any, session: Any, *more: Any, **named: Any) -> Any:
        self.writer.skip(_model_of(session), "they use run_with_ortvaluevector")
        return original(session, *more, **named)

    def _write(self, session: Any, inputs: Callable[[], Any], outputs: Callable[[], Any]) -> None:
        try:
            self.writer.add(_model_of(session), inputs(), outputs())
        except Exception as error:  # whatever the values are, the program must go on
            self.writer.skip(_model_of(session), str(error))


def start() -> None:
    """Record this process, if its environment asks for that."""
    with suppress(KeyError, OSError):  # a child may outlive the recording
        Recorder(json.loads(Path(os.environ[SETTINGS]).read_bytes())).start()


def _around(original: Any, replacement: Callable[..., Any]) -> Any:
    @wraps(original)
    def method(*arguments: Any, **named: Any) -> Any:
        return replacement(original, *arguments, **named)

    return method


def _is(model: Any, path: str) -> bool:
    """Say whether what a session is made from is this file, or its bytes."""
    try:
        if isinstance(model, bytes):
            return len(model) == Path(path).stat().st_size and model == Path(path).read_bytes()
        return Path(path).samefile(model)
    except (OSError, TypeError, ValueError):
        return False


def _name_of(model: Any) -> str:
    if isinstance(model, bytes):
        return name_of_bytes(model)
    path = Path(os.path.abspath(model))  # noqa: PTH100  (`resolve` would follow a hub cache's links to nameless files)
    with suppress(ValueError):
        path = path.relative_to(Path.cwd())
    return os.fsencode(path.as_posix()).decode(errors="backslashreplace")


def _model_of(session: Any) -> str:
    if not hasattr(session, "_onnxparity_name"):  # it is older than the recording
        session._onnxparity_name = _name_of(session._model_path or session._model_bytes)
    return session._onnxparity_name


def _inputs(session: Any, feeds: Any) -> dict[str, Any]:
    sequences = {each.name for each in session.get_inputs() if "seq(" in each.type}
    return {
        name: [_array(item) for item in value] if name in sequences else _array(value)
        for name, value in feeds.items()
        if value is not None
    }


def _by_name(session: Any, names: Any, results: Any) -> dict[str, Any]:
    """Name a call's results. A map, as ZipMap gives, is no tensor and is left out."""
    types = {each.name: each.type for each in session.get_outputs()}
    if len(names or types) != len(results):
        raise _UnreadableError("an output was bound before the recording began")
    return {
        name: [_array(item) for item in value] if isinstance(value, list) else _array(value)
        for name, value in zip(names or types, results)
        if "map(" not in types[name] and value is not None
    }


def _array(value: Any) -> Any:
    import numpy as np

    if type(value).__name__ == "OrtValue":
        return value.numpy()
    if isinstance(value, dict) or type(value).__name__ == "SparseTensor":
        raise _UnreadableError("a value is a map or a sparse tensor")
    return np.asarray(value)


# A binding does not tell what is bound to it, so each input is noted with a function that reads it.


def _bound(binding: Any, kind: str) -> dict[str, Any]:
    return vars(binding).setdefault(f"_onnxparity_{kind}", {})


def _bind_cpu_input(original: Any, binding: Any, name: str, arr_on_cpu: Any) -> None:
    import numpy as np

    original(binding, name, arr_on_cpu)
    array = np.asarray(arr_on_cpu, order="C")  # ONNX Runtime too shares the memory, unless it must make this copy
    _bound(binding, "inputs")[name] = lambda: array


def _bind_input(
    original: Any,
    binding: Any,
    name: str,
    device_type: str,
    device_id: int,
    element_type: Any,
    shape: Any,
    buffer_ptr: int,
) -> None:
    import numpy as np

    def read() -> Any:
        if device_type != "cpu":
            raise _UnreadableError(f"an input is bound to an address on the device {device_type}")
        dtype = np.dtype(_ELEMENT_TYPES.get(element_type, element_type))
        size = int(np.prod(sizes)) * dtype.itemsize
        return np.frombuffer(ctypes.string_at(buffer_ptr, size) if size else b"", dtype).reshape(sizes)

    original(binding, name, device_type, device_id, element_type, shape, buffer_ptr)
    sizes = tuple(shape)
    _bound(binding, "inputs")[name] = read


def _bind_ortvalue_input(original: Any, binding: Any, name: str, ortvalue: Any) -> None:
    original(binding, name, ortvalue)
    _bound(binding, "inputs")[name] = ortvalue.numpy


def _bind_output(original: Any, binding: Any, name: str, *more: Any, **named: Any) -> None:
    original(binding, name, *more, **named)
    _bound(binding, "outputs")[name] = None


def _clear_inputs(original: Any, binding: Any) -> None:
    original(binding)
    _bound(binding, "inputs").clear()


def _clear_outputs(original: Any, binding: Any) -> None:
    original(binding)
    _bound(binding, "outputs").clear()
