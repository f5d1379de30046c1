"""The temporary folder that a job shares with its workers, and the end of both."""

import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx

from onnxparity.errors import UsageError
from onnxparity.graph.constant import Constant
from onnxparity.graph.load import Model
from onnxparity.limits import DEFAULT_TIMEOUT
from onnxparity.sides import wire
from onnxparity.sides.process import Worker
from onnxparity.tensors.values import Array

_PAGE = 4096
Made = TypeVar("Made")


class Workspace(ExitStack):
    def __init__(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        super().__init__()
        if not 0 < timeout < 1e6:
            raise UsageError("the timeout should be a number of seconds above zero")
        self.timeout = timeout
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="onnxparity-"))).resolve()
        self._placed: weakref.WeakKeyDictionary[Constant, onnx.TensorProto] = weakref.WeakKeyDictionary()
        self._made: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def worker(self, factory: str, python: str | None) -> Worker:
        worker = Worker(factory, python, self.folder, self.timeout)
        self.callback(worker.close)
        return worker

    def new_path(self, suffix: str) -> Path:
        return self.folder / f"{uuid.uuid4().hex}{suffix}"

    def place(self, constant: Constant) -> onnx.TensorProto:
        """Write a weight once, however many edited graphs use it. Runtimes then map it and parse nothing."""
        if constant.external and constant.external[0].parent == self.folder:
            return constant.stub(constant.external[0].name, *constant.external[1:])
        with self._lock:
            if constant not in self._placed:
                data = constant.data()
                with (self.folder / "weights").open("ab") as file:
                    file.write(bytes(-file.tell() % _PAGE))
                    self._placed[constant] = constant.stub("weights", file.tell(), data.size)
                    file.write(data.data)
            return self._placed[constant]

    def staged(self, model: Model) -> Path:
        """The model as a file whose weights lie beside it, behind no link."""
        path = self.new_path(".onnx")
        path.write_bytes(model.as_written(self.place).SerializeToString())
        return path

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def shared(self, key: Hashable, make: Callable[[], Array]) -> Array:
        """A flat array, made once, whose slices reach the workers without a copy."""

        def mapped() -> Array:
            array, path = make(), self.new_path(".values")
            array.view(np.uint8).tofile(path)
            return wire.own(path).view(array.dtype)

        return self.once(key, mapped)
