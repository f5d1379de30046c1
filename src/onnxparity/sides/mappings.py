"""The caller's view of the files that hold large values."""

import mmap
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from onnxparity.sides.wire import remove
from onnxparity.tensors.values import Array, Value, Values

_MAP_BYTES = 1 << 22
"""A mapping holds a file descriptor open, so smaller files are read into memory instead."""


class Mappings:
    """A page that was read stays resident, so all are handed back each time that `budget` bytes may have been read."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._open: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        self._read: set[int] = set()
        self._bytes_read = 0

    def own(self, path: Path) -> Array:
        """A file's bytes. The file goes when the last view of them does; until then they are sent by reference."""
        if path.stat().st_size < min(_MAP_BYTES, self._budget // 16):
            data = np.fromfile(path, np.uint8)
            remove(path)
            return data
        mapping = np.memmap(path, np.uint8, "r")
        weakref.finalize(mapping, remove, path)
        assert isinstance(mapping.base, mmap.mmap)
        self._open.add(mapping.base)
        return mapping

    def about_to_read(self, value: Value) -> None:
        if id(value) in self._read or not (size := getattr(value, "nbytes", 0)):
            return
        if self._bytes_read + size > self._budget:
            for mapping in list(self._open):
                mapping.madvise(mmap.MADV_DONTNEED)
            self._read, self._bytes_read = set(), 0
        self._read.add(id(value))
        self._bytes_read += size


class Metered(Values):
    """Values that tell their mappings when they are looked at."""

    def __init__(self, values: Values, mappings: Mappings) -> None:
        super().__init__(values)
        self._mappings = mappings

    def __getitem__(self, name: str) -> Value:
        self._mappings.about_to_read(value := super().__getitem__(name))
        return value

    def get(self, name: str, default: Any = None) -> Value:
        return self[name] if name in self else default  # noqa: SIM401
