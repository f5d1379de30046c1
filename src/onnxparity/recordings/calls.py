"""One model's calls in a recording, and their tensors. A recording is a user's file, so nothing in it is trusted."""

import io
import math
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.recordings.hooks import name_of_bytes
from onnxparity.recordings.manifest import Call, Manifest, Raw, Tensor, Tensors, read_manifest
from onnxparity.tensors.files import MANIFEST, SAFETENSORS_TYPES, positional_name, recorded_folder, restored
from onnxparity.tensors.values import Array, DType, Values
from onnxparity.wording import listing, one_line

_TYPES = sorted({*SAFETENSORS_TYPES.values()})
_NPY_START = 10
"""The bytes of a .npy file that end in the length of its header."""
_MOST_AXES = 32
"""That every release of numpy takes."""


@dataclass(frozen=True)
class Calls:
    folder: Path
    manifest: Manifest
    model: str
    calls: list[Call]

    @classmethod
    def named(cls, text: str, inputs: Collection[str] = (), files: Iterable[Path] = ()) -> "Calls":
        """Open `DIR`, `DIR#MODEL` or `DIR#MODEL#ID`. Among several models, these inputs and files tell the one."""
        folder = recorded_folder(text)
        assert folder
        manifest, rest = read_manifest(Path(folder)), text[len(folder) + 1 :]
        if not manifest.calls:
            raise UsageError(f"the recording {folder} holds no call")
        name, _, wanted = (rest, "", "") if "#" not in rest or rest in manifest.models else rest.rpartition("#")
        model = _named(name, manifest, folder) if name else _matching(inputs, list(files), manifest, folder)
        if not (calls := [call for call in manifest.calls_of(model) if wanted in ("", str(call.id))]):
            raise UsageError(f"{folder} has no call {wanted} of {model}")
        if len({str(call.id) for call in calls}) < len(calls):
            raise UsageError(f"{Path(folder, MANIFEST)} gives one id to several calls of {model}")
        found = cls(Path(folder), manifest, model, calls)
        for tensor in {tensor for call in calls for tensor in call.tensors()}:
            found._check(tensor)
        return found

    def name_of(self, call: Call) -> str:
        """Give the text that names this one call."""
        return f"{self.folder}#{self.model}#{call.id}"

    def __iter__(self) -> Iterator[Call]:
        return iter(self.calls)

    def inputs_for(self, call: Call, names: Collection[str]) -> Values:
        """Read a call's inputs. Those of a module go by position, if its export has other names for them."""
        inputs = self.read(call.inputs)
        is_renamed = len(inputs) == len(names) and inputs.keys().isdisjoint(names)
        return {positional_name(place): each for place, each in enumerate(inputs.values())} if is_renamed else inputs

    def read(self, tensors: Tensors) -> Values:
        return {
            name: list(map(self._array, each)) if isinstance(each, list) else self._array(each)
            for name, each in tensors.items()
        }

    def _array(self, tensor: Tensor) -> Array:
        path = self.folder / (tensor.file if isinstance(tensor, Raw) else tensor)
        try:
            if isinstance(tensor, Raw):
                return np.fromfile(path, tensor.dtype).reshape(tensor.shape)
            with path.open("rb") as file:
                start = file.read(_NPY_START)
                shape, is_by_column, dtype = _header(start + file.read(int.from_bytes(start[8:], "little")))
                return restored(np.fromfile(file, dtype).reshape(shape, order="F" if is_by_column else "C"))
        except (OSError, ValueError, TypeError, MemoryError, OverflowError) as error:
            raise UsageError(f"cannot read {path}: {one_line(error)}") from error

    def _check(self, tensor: Tensor) -> None:
        """Refuse a file that lies elsewhere, or has not the size that is claimed."""
        name, manifest = tensor.file if isinstance(tensor, Raw) else tensor, self.folder / MANIFEST
        path = self.folder / name
        if "\0" in name or not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.folder)):
            raise UsageError(f"{manifest} names {name!r}, which is outside the recording's folder")
        if not os.path.isfile(path):  # noqa: PTH113  (`Path.is_file` raises for a name that is too long)
            raise UsageError(f"{manifest} names {name!r}, which is missing")
        if isinstance(tensor, Raw):
            if tensor.dtype not in _TYPES:
                raise UsageError(
                    f"{manifest} gives {name!r} the type {tensor.dtype!r}: use {listing(_TYPES, 20, last='or')}"
                )
            is_shape = len(tensor.shape) <= _MOST_AXES and min(tensor.shape, default=0) >= 0
            if not is_shape or math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize != path.stat().st_size:
                raise UsageError(
                    f"{manifest} gives {name!r} the shape {list(tensor.shape[:_MOST_AXES])} of {tensor.dtype}, "
                    f"but that file has {path.stat().st_size:,} bytes"
                )


@lru_cache(maxsize=256)
def _header(header: bytes) -> tuple[tuple[int, ...], bool, DType]:
    """Parse the header of a .npy file. That takes longer than reading a small tensor, and most headers repeat."""
    file = io.BytesIO(header)
    if np.lib.format.read_magic(file) != (1, 0):
        raise ValueError("it is not a .npy file of version 1.0")
    return np.lib.format.read_array_header_1_0(file)


def _named(name: str, manifest: Manifest, folder: str) -> str:
    """Find a model by its name, or by a part that no other's has."""
    found = [name] if name in manifest.models else [model for model in manifest.models if name in model]
    if len(found) != 1:
        raise UsageError(f"{folder}#{name} should name one of its models: {listing(manifest.models, 20, last='or')}")
    return found[0]


def _matching(inputs: Collection[str], files: list[Path], manifest: Manifest, folder: str) -> str:
    """Find the model that takes these inputs and, among several, has the bytes of a file or the end of its path."""

    def likeness(model: str) -> float:
        if model.startswith("sha256:"):
            return math.inf if any(name_of_bytes(file.read_bytes()) == model for file in files) else 0
        parts = Path(model).parts
        lengths = range(1, len(parts) + 1)
        return max((sum(file.absolute().parts[-n:] == parts[-n:] for n in lengths) for file in files), default=0)

    fed = {call.model: call.inputs.keys() for call in manifest.calls}
    files = [file for file in files if file.is_file()]
    fitting = [model for model, names in fed.items() if names and names == set(inputs)] or list(fed)
    scores = {model: likeness(model) if len(fitting) > 1 else 0 for model in fitting}
    if len(best := [model for model in fitting if scores[model] == max(scores.values())]) > 1:
        raise UsageError(f"{folder} holds calls of {listing(best, 20)}: choose one, as in {folder}#{best[0]}")
    return best[0]
