"""Messages between the caller and a worker: JSON and small arrays down a pipe, large arrays by file.

Both ends use this module, so it needs only numpy, and runs on Python 3.8.
"""

from __future__ import annotations

import json
import struct
import uuid
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from onnxparity.system import remove

_HEADER = struct.Struct("<QQ")
_PIPE_BYTES = 1 << 16
_ALIGNMENT = 64


class Channel:
    """The caller's end has `own`, which takes a file over and gives its bytes. It also deletes the files it sends."""

    def __init__(self, reader: Any, writer: Any, folder: Path | None, own: Callable[[Path], Any] | None = None) -> None:
        """The pipes have no buffer, so they may take and give part of a message. With no folder, all goes by pipe."""
        self._reader = reader
        self._writer = writer
        self.folder = folder
        self.own = own
        self._sent: Path | None = None

    def send(self, message: Any) -> None:
        small = bytearray()
        large: list[tuple[int, Any]] = []
        spill = None

        def place(array: Any) -> tuple[str | None, int]:
            nonlocal spill
            if self.own and self.folder and (location := _location(array, self.folder)):
                return location
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            if data.size < _PIPE_BYTES or not self.folder:
                small.extend(bytes(-len(small) % _ALIGNMENT))
                small.extend(data.data)
                return None, len(small) - data.size
            spill = spill or self.folder / f"{uuid.uuid4().hex}.values"
            end = large[-1][0] + large[-1][1].size if large else 0
            large.append((end + -end % _ALIGNMENT, data))
            return str(spill), large[-1][0]

        text = json.dumps(_encode(message, place)).encode()
        if spill:
            self._sent = spill
            with spill.open("wb") as file:
                for offset, data in large:
                    file.seek(offset)
                    file.write(data.data)
        self._write(_HEADER.pack(len(text), len(small)) + text + small)

    def receive(self) -> Any:
        """The next message. Raises EOFError if the other end has gone."""
        text_size, small_size = _HEADER.unpack(self._read(_HEADER.size))
        tree = json.loads(self._read(text_size))
        buffers = {None: np.frombuffer(self._read(small_size), np.uint8)}
        if self.own and self._sent:
            remove(self._sent)
            self._sent = None

        def buffer(file: Any) -> Any:
            if file not in buffers:
                buffers[file] = self.own(Path(file)) if self.own else np.memmap(file, np.uint8, "c")
            return buffers[file]

        return _decode(tree, buffer)

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := self._reader.readinto(rest)):
                raise EOFError
            rest = rest[count:]
        return data

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._writer.write(rest) :]


def append_array(file: IO[bytes], array: Any) -> list[Any]:
    """Write an array to the end of a file, and give what `stored_array` needs to find it again."""
    file.write(bytes(-file.tell() % _ALIGNMENT))
    place = [_name_of(array.dtype), array.itemsize, array.shape, file.tell()]
    file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return place


def stored_array(data: Any, name: str, width: int, shape: list[int], offset: int) -> Any:
    return np.ndarray(shape, element_type(name, width), data, offset)


def _location(array: Any, folder: Path) -> tuple[str, int] | None:
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if isinstance(root, np.memmap) and array.flags.c_contiguous and _is_in(str(root.filename), folder):
        return str(root.filename), array.ctypes.data - root.ctypes.data
    return None


@lru_cache(maxsize=64)
def _is_in(file: str, folder: Path) -> bool:
    """Hundreds of arrays in a request may be slices of one file."""
    return Path(file).parent == folder


def _encode(value: Any, place: Any) -> Any:
    if isinstance(value, (np.ndarray, np.generic)):
        array = np.asarray(value)
        if array.dtype.kind in "OUS":
            words = [word.decode(errors="replace") if isinstance(word, bytes) else str(word) for word in array.flat]
            return {"strings": words, "shape": array.shape}
        return {"type": _name_of(array.dtype), "width": array.itemsize, "shape": array.shape, "at": place(array)}
    if isinstance(value, dict):
        keys = [key.item() if isinstance(key, np.generic) else key for key in value]
        return {"map": [[key, _encode(item, place)] for key, item in zip(keys, value.values())]}
    if isinstance(value, (list, tuple)):
        return [_encode(item, place) for item in value]
    return value


def _decode(tree: Any, buffer: Any) -> Any:
    if isinstance(tree, list):
        return [_decode(item, buffer) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if "map" in tree:
        return {key: _decode(item, buffer) for key, item in tree["map"]}
    if "strings" in tree:
        return np.array(tree["strings"], object).reshape(tree["shape"])
    file, offset = tree["at"]
    return stored_array(buffer(file), tree["type"], tree["width"], tree["shape"], offset)


@lru_cache(maxsize=None)
def _name_of(dtype: Any) -> str:
    """Numpy works a type's name out anew each time, which takes longer than sending a small array."""
    return str(dtype.names[0] if dtype.names else dtype.name)


def element_type(name: str, width: int) -> Any:
    """The type of that name or, where ml_dtypes has not taught it to numpy, a record that carries its bits."""
    try:
        return np.dtype(name)
    except TypeError:
        return np.dtype([(name, f"u{width}")])
