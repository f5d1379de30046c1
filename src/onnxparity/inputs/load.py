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


def load_samples(source: Any, wanted: dict[str, Spec]) -> Iterator[Values]:
    if isinstance(source, str | os.PathLike):
        for _, sample in named_samples(os.fspath(source), wanted):
            if isinstance(sample, UsageError):
                raise sample
            yield sample
    elif isinstance(source, Mapping | tuple) or hasattr(source, "shape"):
        yield _sample(source, wanted)
    elif isinstance(source, Iterable) or hasattr(source, "__getitem__"):  # as Polygraphy's DataLoader has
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


def named_samples(text: str, wanted: dict[str, Spec]) -> Iterator[tuple[str, Values | UsageError]]:
    """A file of a folder that cannot be read gives the reason, and the others go on."""
    path = Path(text)
    if not path.is_dir() or is_test_data(path):
        yield from ((f"{text}#{number}", sample) for number, sample in enumerate(_from_source(text, wanted), 1))
        return
    # Names that start with a dot are what macOS and editors leave behind.
    names = sorted((name for name in os.listdir(path) if not name.startswith(".")), key=natural_order)  # noqa: PTH208
    names = [name for name in names if Path(name).suffix.lower() in READERS or is_test_data(path / name)]
    if not names:
        raise UsageError(f"{path} holds no samples: no test-data folder, and no {listing(READERS, last='or')} file")
    if all(name.endswith(".npy") and name.removesuffix(".npy") in wanted for name in names):  # a file to an input
        yield text, {name.removesuffix(".npy"): read_samples(path / name)[0][positional_name(0)] for name in names}
        return
    for entry in (str(path / name) for name in names):
        try:
            samples = list(_from_source(entry, wanted))
        except UsageError as error:
            yield entry, error
        else:
            yield from ((entry + f"#{number}" * (len(samples) > 1), each) for number, each in enumerate(samples, 1))


def _from_source(text: str, wanted: dict[str, Spec]) -> Iterator[Values]:
    if script := SCRIPT.fullmatch(text):
        function = load_function(Path(script[1]), script[2] or "load_data")
        with users_error(Path(script[1])):
            yield from load_samples(function(), wanted)
    elif is_test_data(Path(text)):
        yield read_test_data(Path(text), "input", wanted)
    else:
        yield from read_samples(Path(text))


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
