"""Whatever `--inputs` names, as a stream of samples that fit the inputs which a model declares."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.inputs.pictures import FORMATS, preprocessor
from onnxparity.inputs.tables import SUFFIXES, Tables, is_table
from onnxparity.recordings.calls import Calls
from onnxparity.scripts import SCRIPT, Script, users_error
from onnxparity.tensors.files import (
    READERS,
    checksum,
    is_test_data,
    natural_order,
    positional_name,
    read_samples,
    read_test_data,
    recorded_folder,
    write_arrays,
)
from onnxparity.tensors.nesting import children
from onnxparity.tensors.plain import array_of
from onnxparity.tensors.values import (
    Array,
    DType,
    Spec,
    Value,
    Values,
    cast,
    flatten,
    holds_floats,
    is_float,
    is_text,
    signature,
    type_name,
)
from onnxparity.wording import listing, quoted

_SAY_HOW = "say how the model takes them, with --preprocess imagenet, unit, raw or file.py:function"
_MOST_TO_PERMUTE = 7


def load_samples(source: Any, wanted: dict[str, Spec], tables: Tables | None = None) -> Iterator[Values]:
    """Yield the samples of a path, or of Python objects."""
    if isinstance(source, str | os.PathLike):
        yield from Files(wanted).samples(source)
    elif is_table(source):
        yield from (tables or Tables(wanted)).samples(source)
    elif isinstance(source, Mapping | tuple) or hasattr(source, "shape"):
        yield sample_of(source, wanted)
    elif isinstance(source, Iterable) or hasattr(source, "__getitem__"):  # as Polygraphy's DataLoader has
        is_one = isinstance(source, list) and not all(isinstance(item, Mapping | tuple) for item in source)
        items = [tuple(source)] if is_one else source
        yield from (sample_of(item, wanted) for item in items)
    else:
        raise UsageError(
            f"inputs are a path, a dict of arrays, or an iterable of such dicts, not {type(source).__name__}"
        )


def files_of(source: object) -> list[Path]:
    if not isinstance(source, str | os.PathLike):
        return []
    script = SCRIPT.fullmatch(os.fspath(source))
    path = Path(script[1] if script else recorded_folder(os.fspath(source)) or source)
    return list(path.rglob("*")) if path.is_dir() else [path]


def holds_pictures(source: object) -> bool:
    return any(file.suffix.lower() in FORMATS for file in files_of(source))


def would_be_a_sample(path: Path, source: object) -> bool:
    """Whether a file written there would lie among the source's samples, and be taken for one."""
    if not isinstance(source, str | os.PathLike):
        return False
    folder, written = Path(recorded_folder(os.fspath(source)) or source).resolve(), path.resolve()
    return folder in written.parents and written.suffix.lower() in READERS and not is_test_data(folder)


def name_for(sample: Values) -> Path:
    """Name a sample's file after its content, so that it overwrites nothing but an earlier copy of itself."""
    return Path(f"onnxparity-input-{checksum(flatten(sample))}.npz")


def save_sample(sample: Values, path: Path) -> Path:
    write_arrays(path, flatten(sample))
    return path


@dataclass
class Files:
    """Reads the samples that a path names."""

    wanted: dict[str, Spec]
    preprocess: object = None
    """With it, the samples are pictures."""
    names: list[str] = field(default_factory=list)
    """Of what `samples` has given so far."""
    left_out: list[Path] = field(default_factory=list)
    """The files in its folders that are of another kind."""
    tables: Tables | None = None
    models: Sequence[Path] = ()
    """The sides' files, which tell whose calls to take from a recording."""
    call_ids: dict[str, int | str] = field(default_factory=dict)
    """For each sample that is a recorded call, by its name."""
    fed: set[str] = field(default_factory=set)
    """The inputs that any of those calls has. One with a default may be left out of the first."""
    remarks: list[str] = field(default_factory=list)
    """On what was left out as the samples were read: a recording's calls, or the ends of texts and sounds."""

    def samples(self, source: str | os.PathLike[str] | Calls) -> Iterator[Values]:
        for name, sample in self.calls(source) if isinstance(source, Calls) else self.named_samples(os.fspath(source)):
            if isinstance(sample, UsageError):
                raise sample
            self.names.append(name)
            yield sample

    def named_samples(self, text: str) -> Iterator[tuple[str, Values | UsageError]]:
        """Yield each sample with its name. An unreadable file in a folder gives the reason, and the others go on."""
        path = Path(text)
        if (script := SCRIPT.fullmatch(text)) and not self.preprocess:
            samples = self._from_script(Path(script[1]), script[2] or "load_data")
            yield from ((f"{text}#{number}", each) for number, each in enumerate(samples, 1))
            return
        if not self.preprocess and recorded_folder(text):
            yield from self.calls(Calls.named(text, self.wanted, self.models))
            return
        read = preprocessor(self.preprocess, self.wanted) if self.preprocess else None
        if not path.is_dir() or is_test_data(path):
            yield from self._in_file(path, read)
            return
        found = self._in_folder(path, read)
        if first := next(found, None):
            yield from chain([first], found)
        elif read:
            raise UsageError(f"{path} holds no {listing(FORMATS, last='or')} file for --preprocess")
        elif any(file.suffix.lower() in FORMATS for file in self.left_out):
            raise UsageError(f"{path} holds pictures: {_SAY_HOW}")
        else:
            raise UsageError(f"{path} holds no samples: no test-data folder, and no {listing(READERS, last='or')} file")

    def calls(self, calls: Calls) -> Iterator[tuple[str, Values]]:
        """Yield the inputs of each call."""
        self.remarks = calls.manifest.notes(calls.model)
        self.fed = {name for call in calls for name in call.inputs}
        for call in calls:
            if self.wanted and not call.inputs:
                raise UsageError(f"{calls.folder} does not hold the inputs of call {call.id}")
            self.call_ids[calls.name_of(call)] = call.id
            yield calls.name_of(call), calls.inputs_for(call, self.wanted)

    def id_of(self, name: str) -> int | str | None:
        """Give the id by which a sample finds its answer in a recording: its call's, or the name of its own file."""
        return self.call_ids.get(name, Path(name).stem if os.path.lexists(name) else None)

    def _from_script(self, path: Path, name: str) -> Iterator[Values]:
        script = Script(path)
        function = script.function(name)
        with script.running(), users_error(path):
            samples = load_samples(function(), self.wanted, self.tables)
        while True:
            with script.running(), users_error(path):  # for one sample at a time, as other scripts run in between
                sample = next(samples, None)
            if sample is None:
                return
            yield sample

    def _in_file(self, path: Path, read: Callable[[Path], Any] | None) -> list[tuple[str, Values]]:
        if read:
            return [(str(path), sample_of(read(path), self.wanted))]
        if path.suffix.lower() in FORMATS:
            raise UsageError(f"{path} is a picture: {_SAY_HOW}")
        if path.suffix.lower() in SUFFIXES:
            samples = (self.tables or Tables(self.wanted)).in_file(path)
        else:
            samples = [read_test_data(path, "input", self.wanted)] if is_test_data(path) else read_samples(path)
        if len(samples) == 1:
            return [(str(path), samples[0])]
        return [(f"{path}#{number}", sample) for number, sample in enumerate(samples, 1)]

    def _in_folder(self, folder: Path, read: Callable[[Path], Any] | None) -> Iterator[tuple[str, Values | UsageError]]:
        # Names that start with a dot, and __MACOSX, are what macOS and editors leave behind.
        visible = (entry.name for entry in folder.iterdir() if not entry.name.startswith((".", "__")))
        names, suffixes = sorted(visible, key=natural_order), FORMATS if read else READERS
        files = [name for name in names if Path(name).suffix.lower() in suffixes]
        if files and all(name.endswith(".npy") and name.removesuffix(".npy") in self.wanted for name in files):
            yield str(folder), {Path(name).stem: read_samples(folder / name)[0][positional_name(0)] for name in files}
            return
        for path in (folder / name for name in names):
            try:
                if path.is_dir() and not is_test_data(path):
                    yield from self._in_folder(path, read)
                elif path.is_dir() or path.suffix.lower() in suffixes:
                    yield from self._in_file(path, read)
                else:
                    self.left_out.append(path)
            except UsageError as error:
                yield str(path), error

    def notes(self) -> list[str]:
        return [no_pictures(self.left_out)] if self.preprocess and self.left_out else self.remarks


def sample_of(item: Any, wanted: dict[str, Spec]) -> Values:
    """Copy the tensors of a dict or a tuple as arrays, by name."""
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


def bind(
    given: Values, wanted: dict[str, Spec], notes: list[str], widest: Callable[[str], int] | None = None
) -> Values:
    """Give `given` under the wanted names, in the wanted types. Floats keep up to `widest(name)` bytes."""
    try:
        named = _by_name(given, wanted)
        wanted = {name: _widened(spec, named.get(name), widest(name) if widest else 0) for name, spec in wanted.items()}
        return {name: _fitted(name, named.get(name), spec, notes) for name, spec in wanted.items()}
    except UsageError as error:
        have = {name: Spec.of(value) for name, value in given.items()}
        both = f"  the model wants: {signature(wanted)}\n  you gave:        {signature(have)}"
        raise UsageError(f"{error}\n{both}") from None


def _widened(spec: Spec, value: Value, most: int) -> Spec:
    if spec.dtype is None or not (is_float(spec.dtype) and holds_floats(value)):
        return spec
    size = min(value.itemsize, most)
    return replace(spec, dtype=np.dtype(f"f{size}")) if size > spec.dtype.itemsize else spec


def _by_name(given: Values, wanted: dict[str, Spec]) -> Values:
    named = {name: value for name, value in given.items() if name in wanted}
    positions = [positional_name(index) for index in range(len(given))]
    nameless = [given[name] for name in positions if name in given and name not in wanted]
    if unknown := [name for name in given if name not in wanted and name not in positions]:
        raise UsageError(f"no side takes an input {quoted(unknown)}")
    left = [name for name in wanted if name not in named]
    if len(nameless) > len(left):
        raise UsageError("there are more arrays than inputs")
    if missing := [name for name in left[len(nameless) :] if wanted[name].kind != "optional"]:
        raise UsageError(f"nothing was given for {quoted(missing)}")
    left = left[: len(nameless)]
    orders = itertools.permutations(nameless) if len(left) <= _MOST_TO_PERMUTE else [tuple(nameless)]
    fitting = [order for order in orders if all(map(_could_be, order, (wanted[name] for name in left)))]
    if len(fitting) > 1:
        raise UsageError(f"the arrays have no names and fit {quoted(left)} in more than one order: save them by name")
    return named | dict(zip(left, fitting[0] if fitting else nameless, strict=True))


def _could_be(value: Value, spec: Spec) -> bool:
    if not isinstance(value, np.ndarray) or spec.dtype is None:
        return True
    same_kind = is_float(value.dtype) == is_float(spec.dtype) and is_text(value.dtype) == is_text(spec.dtype)
    return same_kind and _shape_problem(value, spec) is None


def _fitted(name: str, value: Value, spec: Spec, notes: list[str]) -> Value:
    if spec.kind == "sequence" and value is not None:
        return [_fitted(name, np.asarray(item), Spec(spec.dtype), notes) for item in value]
    if spec.kind != "tensor" and not isinstance(value, np.ndarray):
        return value
    if not isinstance(value, np.ndarray):
        try:
            value = array_of(value)
        except ValueError:
            raise UsageError(f'the lists of input "{name}" differ in length') from None
        if value.dtype == object:
            raise UsageError(f'input "{name}" is no array, number or string')
    if problem := _shape_problem(value, spec):
        raise UsageError(f'input "{name}" {problem}')
    if spec.dtype is None or value.dtype == spec.dtype:
        return value
    converted = _converted(name, value, spec.dtype)
    if not is_text(spec.dtype):
        told = input_cast(name, type_name(value.dtype), type_name(spec.dtype))
        if told not in notes:
            notes.append(told)
    return converted


def _shape_problem(array: Array, spec: Spec) -> str | None:
    if spec.shape is None:
        return None
    if array.ndim != len(spec.shape):
        return f"has rank {array.ndim}, not {len(spec.shape)}"
    for axis, (dim, size) in enumerate(zip(spec.shape, array.shape, strict=True)):
        if isinstance(dim, int) and dim != size:
            return f"has size {size} on axis {axis}, not {dim}"
    return None


def _converted(name: str, array: Array, dtype: DType) -> Array:
    problem = f'input "{name}" is {type_name(array.dtype)}, not {type_name(dtype)}'
    if is_text(array.dtype) != is_text(dtype) or (array.dtype.kind == "c" and dtype.kind != "c"):
        raise UsageError(problem)
    converted = cast(array, dtype)
    if is_text(dtype):
        return converted
    if is_float(array.dtype) and is_float(dtype):
        changed = np.isfinite(converted) != np.isfinite(array)
    else:
        changed = (cast(converted, array.dtype) != array) | ((converted < 0) != (array < 0))
    if changed.any():
        raise UsageError(f"{problem}, and a cast would change its value {array[changed].flat[0]}")
    return converted


# What the report says


def no_pictures(files: Sequence[Path]) -> str:
    return f"Left out, as {'they are no pictures' if files[1:] else 'it is no picture'}: {listing(files)}."


def input_cast(name: str, given: str, wanted: str) -> str:
    return f'Input "{name}" was cast from {given} to {wanted}.'
