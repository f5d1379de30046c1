"""The one file that holds the weights of all the edited graphs of a job. Runtimes map it, and parse nothing."""

import threading
import weakref
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx

from onnxparity.errors import UsageError
from onnxparity.graph.constant import Constant
from onnxparity.tensors.values import Array, sample

_PAGE = 4096
_ALIGNMENT = 64


class WeightStore:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._placed: weakref.WeakKeyDictionary[Constant, onnx.TensorProto] = weakref.WeakKeyDictionary()
        self._offsets: dict[tuple[int, bytes], list[int]] = defaultdict(list)
        """By the size and a few bytes of what lies there."""
        self._lock = threading.Lock()

    def place(self, constant: Constant) -> onnx.TensorProto:
        if (
            constant.external
            and constant.external[0].parent == self._path.parent
            and not constant.external[1] % _ALIGNMENT
        ):
            return constant.stub(constant.external[0].name, *constant.external[1:])
        with self._lock:
            if constant not in self._placed:
                data = constant.data()
                self._placed[constant] = constant.stub(self._path.name, self._offset_of(data), data.size)
            return self._placed[constant]

    def _offset_of(self, data: Array) -> int:
        """Most weights are the same on both sides, and are then stored once."""
        offsets = self._offsets[data.size, sample(data, 16).tobytes()]
        for offset in offsets[-4:]:
            if np.array_equal(np.memmap(self._path, np.uint8, "r", offset, data.shape), data):
                return offset
        try:
            with self._path.open("ab") as file:
                file.write(bytes(-file.tell() % _PAGE))
                offsets.append(file.tell())
                file.write(data.data)
        except OSError as error:
            raise UsageError(
                f"cannot write to {self._path.parent.parent}: {error.strerror}. TMPDIR names another folder"
            ) from error
        return offsets[-1]
