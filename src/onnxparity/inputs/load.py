"""Whatever `--inputs` names, as a stream of samples."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.nesting import children
from onnxparity.scripts import SCRIPT, load_function, users_error
from onnxparity.tensors.read import READERS, is_test_data, natural_order, positional_name, read_samples, read_test_data
from onnxparity.tensors.values import Array, Spec, Value, Values
from onnxparity.wording import listing


def load_samples(source: object, wanted: dict[str, Spec]) -> Iterator[Values]:
    if isinstance(source, str | os.PathLike):
        yield from _from_path(os.fspath(source), wanted)
    elif isinstance(source, Mapping | tuple) or hasattr(source, "shape"):
        yield _sample(source, wanted)
    elif isinstance(source, Iterable):
        items = (
            source
            if not isinstance(source, list) or all(isinstance(item, Mapping | tuple) for item in source)
            else [tuple(source)]
        )
        yield from (_sample(item, wanted) for item in items)
    else:
        raise UsageError(
            f"inputs are a path, a dict of arrays, or an iterable of such dicts, not {type(source).__name__}"
        )


def files_of(source: object) -> list[Path]:
    if not isinstance(source, str | os.PathLike):
        return []
    script = SCRIPT.fullmatch(os.fspath(source))
    path = Path(script[1] if script else source)
    return list(path.rglob("*")) if path.is_dir() else [path]


def _from_path(text: str, wanted: dict[str, Spec]) -> Iterator[Values]:
    path = Path(text)
    if script := SCRIPT.fullmatch(text):
        function = load_function(Path(script[1]), script[2] or "load_data")
        with users_error(Path(script[1])):
            yield from load_samples(function(), wanted)
    elif is_test_data(path):
        yield read_test_data(path, "input", wanted)
    elif path.is_dir():
        yield from _from_folder(path, wanted)
    else:
        yield from read_samples(path)


def _from_folder(folder: Path, wanted: dict[str, Spec]) -> Iterator[Values]:
    # Names that start with a dot are what macOS and editors leave behind.
    entries = [entry for entry in sorted(folder.iterdir(), key=natural_order) if not entry.name.startswith(".")]
    samples = [entry for entry in entries if entry.suffix.lower() in READERS or is_test_data(entry)]
    if not samples:
        raise UsageError(f"{folder} holds no samples: no test-data folder, and no {listing(READERS)} file")
    if all(entry.suffix == ".npy" and entry.stem in wanted for entry in samples):  # one sample, a file to an input
        yield {entry.stem: read_samples(entry)[0][positional_name(0)] for entry in samples}
        return
    for entry in samples:
        yield from _from_path(str(entry), wanted)


def _sample(item: Any, wanted: dict[str, Spec]) -> Values:
    if not isinstance(item, Mapping):
        item = {
            positional_name(index): value for index, value in enumerate(item if isinstance(item, tuple) else [item])
        }
    return dict(entry for name, value in item.items() for entry in _entries(str(name), value, wanted.get(name, Spec())))


def _entries(name: str, value: Any, spec: Spec) -> Iterator[tuple[str, Value]]:
    """A nested argument `past` gives `past.0.0`, `past.0.1` and so on. What is no tensor stays as it is."""
    if spec.kind == "sequence" and isinstance(value, list):
        yield name, [_array(name, item) for item in value]
    elif hasattr(value, "shape"):
        yield name, _array(name, value)
    elif _holds_tensors(value):
        for key, item in children(value) or ():
            yield from _entries(f"{name}.{key}", item, Spec())
    else:
        yield name, _array(name, value) if isinstance(value, list) and spec.dtype is not None else value


def _holds_tensors(value: Any) -> bool:
    return any(hasattr(item, "shape") or _holds_tensors(item) for _, item in children(value) or ())


def _array(name: str, value: Any) -> Array:
    """A copy, since a loader may fill one buffer again for each sample."""
    if type(value).__module__.startswith("torch"):
        value = value.detach().cpu()
        return (
            np.array(value.float()).astype("bfloat16") if str(value.dtype) == "torch.bfloat16" else value.numpy().copy()
        )
    try:
        return np.array(value)
    except (ValueError, TypeError) as error:
        raise UsageError(f'input "{name}" is not an array: {error}') from error
