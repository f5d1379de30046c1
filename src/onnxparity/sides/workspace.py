"""The temporary folder that a job shares with its workers, and the end of both."""

import tempfile
import uuid
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.graph.load import Model
from onnxparity.limits import DEFAULT_MEMORY, DEFAULT_TIMEOUT
from onnxparity.sides.mappings import Mappings
from onnxparity.sides.process import Worker
from onnxparity.sides.weights import WeightStore
from onnxparity.tensors.values import Array

Made = TypeVar("Made")


class Workspace(ExitStack):
    def __init__(self, timeout: float = DEFAULT_TIMEOUT, memory: int = DEFAULT_MEMORY) -> None:
        super().__init__()
        if not 0 < timeout < 1e6:
            raise UsageError("the timeout should be a number of seconds above zero")
        if memory < 1 << 20:
            raise UsageError("the memory budget should be 1 MB or more")
        self.timeout = timeout
        self.window_bytes = memory // 4
        """Of inner values from one run. They are in memory in the worker, on their way to a file, and as read."""
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="onnxparity-"))).resolve()
        self.place = WeightStore(self.folder / "weights").place
        self._made: dict[Hashable, Any] = {}
        self.mappings = Mappings(memory // 2)

    def worker(self, factory: str, python: str | None, *, reusable: bool = False) -> Worker:
        worker = Worker(factory, python, self.folder, self.timeout, self.mappings.own, reusable=reusable)
        self.callback(worker.close)
        return worker

    def new_path(self, suffix: str) -> Path:
        return self.folder / f"{uuid.uuid4().hex}{suffix}"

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
            return self.mappings.own(path).view(array.dtype)

        return self.once(key, mapped)
