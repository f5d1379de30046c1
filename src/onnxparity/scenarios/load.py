"""Whatever `--inputs` names, as a stream of samples; and a sample as a file that it takes."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.files import check_writable, is_among
from onnxparity.nesting import children
from onnxparity.scripts import SCRIPT, load_function, users_error
from onnxparity.tensors.plain import array_of
from onnxparity.tensors.read import READERS, is_test_data, natural_order, positional_name, read_samples, read_test_data
from onnxparity.tensors.values import Array, Spec, Value, Values, flatten
from onnxparity.tensors.write import checksum, write_arrays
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
        is_one = isinstance(source, list) and not all(isinstance(item, Mapping | tuple) for item in source)
        items = [tuple(source)] if is_one else source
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


def would_be_read(path: Path, source: str) -> bool:
    """Whether a file written there would be one of the source's."""
    script = SCRIPT.fullmatch(source)
    place, written = Path(script[1] if script else source).resolve(), path.resolve()
    is_new_sample = place in written.parents and written.suffix.lower() in READERS and not is_test_data(place)
    is_test_data_file = written.exists() and written.suffix == ".pb" and place in written.parents
    files = files_of(source) if path.exists() else []
    is_linked = is_among(path, (file for file in files if file.suffix.lower() in (*READERS, ".pb", ".py")))
    return written == place or is_new_sample or is_test_data_file or is_linked


def save_sample(sample: Values, path: Path | None, read: Iterable[Path]) -> Path:
    arrays = flatten(sample)
    # Named after its content, so that it overwrites nothing but an earlier copy of itself.
    path = path or Path(f"onnxparity-input-{checksum(arrays)}.npz")
    check_writable(path, read)
    write_arrays(path, arrays)
    return path


def named_samples(text: str, wanted: dict[str, Spec]) -> Iterator[tuple[str, Values | UsageError]]:
    """A file of a folder that cannot be read gives the reason, and the others go on."""
    path = Path(text)
    if script := SCRIPT.fullmatch(text):
        function = load_function(Path(script[1]), script[2] or "load_data")
        with users_error(Path(script[1])):
            yield from ((f"{text}#{number}", each) for number, each in enumerate(load_samples(function(), wanted), 1))
    elif not path.is_dir() or is_test_data(path):
        yield from _in_file(path, wanted)
    else:
        samples = _in_folder(path, wanted)
        if not (first := next(samples, None)):
            raise UsageError(f"{path} holds no samples: no test-data folder, and no {listing(READERS, last='or')} file")
        yield first
        yield from samples


def _in_file(path: Path, wanted: dict[str, Spec]) -> list[tuple[str, Values]]:
    samples = [read_test_data(path, "input", wanted)] if is_test_data(path) else read_samples(path)
    if len(samples) == 1:
        return [(str(path), samples[0])]
    return [(f"{path}#{number}", sample) for number, sample in enumerate(samples, 1)]


def _in_folder(folder: Path, wanted: dict[str, Spec]) -> Iterator[tuple[str, Values | UsageError]]:
    # Names that start with a dot, and __MACOSX, are what macOS and editors leave behind.
    visible = (entry.name for entry in folder.iterdir() if not entry.name.startswith((".", "__")))
    names = sorted(visible, key=natural_order)
    files = [name for name in names if Path(name).suffix.lower() in READERS]
    if files and all(name.endswith(".npy") and name.removesuffix(".npy") in wanted for name in files):
        yield str(folder), {Path(name).stem: read_samples(folder / name)[0][positional_name(0)] for name in files}
        return
    for path in (folder / name for name in names):
        try:
            if path.is_dir() and not is_test_data(path):
                yield from _in_folder(path, wanted)
            elif path.is_dir() or path.suffix.lower() in READERS:
                yield from _in_file(path, wanted)
        except UsageError as error:
            yield str(path), error


def _sample(item: Any, wanted: dict[str, Spec]) -> Values:
    if not isinstance(item, Mapping):
        values = item if isinstance(item, tuple) else (item,)
        item = {positional_name(index): value for index, value in enumerate(values)}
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
        is_bfloat16 = str(value.dtype) == "torch.bfloat16"
        return np.array(value.float()).astype("bfloat16") if is_bfloat16 else value.numpy().copy()
    try:
        return array_of(value)
    except (ValueError, TypeError) as error:
        raise UsageError(f'input "{name}" is not an array: {error}') from error
