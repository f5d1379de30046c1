"""The caller's view of the files that hold large values."""

import mmap
import threading
import weakref
from pathlib import Path

import numpy as np

from onnxparity.sides.wire import remove
from onnxparity.tensors.values import Array

_MAP_BYTES = 1 << 22
"""A mapping holds a file descriptor open, so smaller files are read into memory instead."""
_TRIM_SECONDS = 0.02


class Mappings:
    """A page that was read stays resident. Past `budget` bytes of files, pages are handed back again and again."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._open: list[weakref.ref[mmap.mmap]] = []
        self._closed = threading.Event()
        self._trimmer = threading.Thread(target=self._trim, daemon=True)
        self._lock = threading.Lock()

    def own(self, path: Path) -> Array:
        """A file's bytes. The file goes when the last view of them does; until then they are sent by reference."""
        if path.stat().st_size < min(_MAP_BYTES, self._budget // 16):
            data = np.fromfile(path, np.uint8)
            remove(path)
            return data
        mapping = np.memmap(path, np.uint8, "r")
        weakref.finalize(mapping, remove, path)
        assert isinstance(mapping.base, mmap.mmap)
        with self._lock:
            self._open = [*(each for each in self._open if each()), weakref.ref(mapping.base)]
            if self._trimmer.ident is None and self._are_too_large():
                self._trimmer.start()
        return mapping

    def _are_too_large(self) -> bool:
        return sum(len(each() or b"") for each in self._open) > self._budget

    def _trim(self) -> None:
        while not self._closed.wait(_TRIM_SECONDS):
            for each in self._open if self._are_too_large() else ():
                if mapping := each():
                    mapping.madvise(mmap.MADV_DONTNEED)

    def close(self) -> None:
        self._closed.set()
