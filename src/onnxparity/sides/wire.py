"""Messages between the caller and a worker: JSON and small arrays down a pipe, large arrays by file.

Both ends use this module, so it needs only numpy, and runs on Python 3.8.
"""

from __future__ import annotations

import json
import struct
import uuid
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Callable

import numpy as np

_HEADER = struct.Struct("<QQ")
_PIPE_BYTES = 1 << 16
_ALIGNMENT = 64


class Channel:
    """The caller's end has `own`, which takes a file over and gives its bytes. It also deletes the files it sends."""

    def __init__(
        self, reader: IO[bytes], writer: IO[bytes], folder: Path, own: Callable[[Path], Any] | None = None
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._folder = folder
        self._own = own
        self._sent: Path | None = None

    def send(self, message: Any) -> None:
        small = bytearray()
        large: list[tuple[int, Any]] = []
        spill = self._folder / f"{uuid.uuid4().hex}.values"

        def place(array: Any) -> tuple[str | None, int]:
            if self._own and (location := _location(array, self._folder)):
                return location
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            if data.size < _PIPE_BYTES:
                small.extend(bytes(-len(small) % _ALIGNMENT))
                small.extend(data.data)
                return None, len(small) - data.size
            end = large[-1][0] + large[-1][1].size if large else 0
            large.append((end + -end % _ALIGNMENT, data))
            return str(spill), large[-1][0]

        text = json.dumps(_encode(message, place)).encode()
        if large:
            self._sent = spill
            with spill.open("wb") as file:
                for offset, data in large:
                    file.seek(offset)
                    file.write(data.data)
        self._writer.write(_HEADER.pack(len(text), len(small)) + text + small)
        self._writer.flush()

    def receive(self) -> Any:
        """The next message. Raises EOFError if the other end has gone."""
        text_size, small_size = _HEADER.unpack(self._read(_HEADER.size))
        tree = json.loads(self._read(text_size))
        buffers = {None: np.frombuffer(bytearray(self._read(small_size)), np.uint8)}
        if self._own and self._sent:
            remove(self._sent)
            self._sent = None

        def buffer(file: Any) -> Any:
            if file not in buffers:
                buffers[file] = self._own(Path(file)) if self._own else np.memmap(file, np.uint8, "c")
            return buffers[file]

        return _decode(tree, buffer)

    def _read(self, size: int) -> bytes:
        data = self._reader.read(size)
        if len(data) < size:
            raise EOFError
        return data


def remove(path: Path) -> None:
    with suppress(OSError):  # whatever stays goes with the folder
        path.unlink()


def _location(array: Any, folder: Path) -> tuple[str, int] | None:
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if isinstance(root, np.memmap) and array.flags.c_contiguous and Path(str(root.filename)).parent == folder:
        return str(root.filename), array.ctypes.data - root.ctypes.data
    return None


def _encode(value: Any, place: Any) -> Any:
    if isinstance(value, (np.ndarray, np.generic)):
        array = np.asarray(value)
        if array.dtype.kind in "OUS":
            words = [word.decode(errors="replace") if isinstance(word, bytes) else str(word) for word in array.flat]
            return {"strings": words, "shape": array.shape}
        name = array.dtype.names[0] if array.dtype.names else array.dtype.name
        return {"type": name, "width": array.itemsize, "shape": array.shape, "at": place(array)}
    if isinstance(value, dict):
        return {
            "map": [
                [key.item() if isinstance(key, np.generic) else key, _encode(item, place)]
                for key, item in value.items()
            ]
        }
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
    return np.ndarray(tree["shape"], element_type(tree["type"], tree["width"]), buffer(file), offset)


def element_type(name: str, width: int) -> Any:
    """The type of that name or, where ml_dtypes has not taught it to numpy, a record that carries its bits."""
    try:
        return np.dtype(name)
    except TypeError:
        return np.dtype([(name, f"u{width}")])
