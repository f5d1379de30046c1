"""What a job shares with its workers: a temporary folder, one file of weights, and the files that hold large values."""

import mmap
import threading
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx

from onnxparity.errors import UsageError
from onnxparity.files import temporary_folder
from onnxparity.graph import Constant
from onnxparity.graph.load import Model
from onnxparity.limits import DEFAULT_MEMORY, DEFAULT_TIMEOUT
from onnxparity.system import release_heap, release_pages, remove
from onnxparity.tensors.values import Array, Value, Values, sample
from onnxparity.workers.host import Host, RemoteWorker
from onnxparity.workers.process import Worker

Made = TypeVar("Made")
_PAGE = 4096
_ALIGNMENT = 64
_VALUES_AT_ONCE = 32
"""About how many copies of a value the workers and their allocators hold, unless they are told to save memory."""
_MAP_BYTES = 1 << 22
"""A mapping holds a file descriptor open, so smaller files are read into memory instead."""


class Workspace(ExitStack):
    def __init__(self, timeout: float = DEFAULT_TIMEOUT, memory: int = DEFAULT_MEMORY) -> None:
        super().__init__()
        if not 0 < timeout < 1e6:
            raise UsageError("the timeout should be a number of seconds above zero")
        if memory < 1 << 20:
            raise UsageError("the memory budget should be 1 MB or more")
        self.timeout, self.memory = timeout, memory
        self.window_bytes = memory // 8
        """Of inner values from one run. They are in memory in the worker, on their way to a file, and as read."""
        self.folder = self.enter_context(temporary_folder())
        self.place = WeightStore(self.folder / "weights").place
        self._made: dict[Hashable, Any] = {}
        self.mappings = Mappings(memory)
        self._workers: list[Worker] = []

    def worker(self, factory: str, python: str | None, host: str | None = None, *, reusable: bool = False) -> Worker:
        if host:
            remote = self.once(("host", host), partial(self._connected, host, python))
            worker: Worker = RemoteWorker(remote, factory, python, self.folder, self.timeout)
        else:
            worker = Worker(factory, python, self.folder, self.timeout, self.mappings.own, reusable=reusable)
        self.callback(worker.close)
        self._workers.append(worker)
        return worker

    def _connected(self, name: str, python: str | None) -> Host:
        host = Host(name, python)
        # An experiment that cannot be made is passed over, so a lost host must end the job in any case.
        self.push(lambda failure, *_: None if failure else host.raise_failure())
        self.callback(host.close)
        return host

    def rest(self) -> None:
        """Close every session, to leave the memory to other work."""
        for worker in self._workers:
            worker.rest()

    def notes(self) -> list[str]:
        endings = (ending for worker in self._workers for ending in worker.passing_deaths)
        return list(map(passing_death, dict.fromkeys(endings)))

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
            path.write_bytes(array.view(np.uint8).data)  # `tofile` would not say why it failed
            return self.mappings.own(path).view(array.dtype)

        return self.once(key, mapped)


class WeightStore:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._placed: weakref.WeakKeyDictionary[Constant, onnx.TensorProto] = weakref.WeakKeyDictionary()
        self._offsets: dict[tuple[int, bytes], list[int]] = defaultdict(list)
        """By the size and a few bytes of what lies there."""
        self._lock = threading.Lock()

    def place(self, constant: Constant) -> onnx.TensorProto:
        external = constant.external
        if external and external[0].parent == self._path.parent and not external[1] % _ALIGNMENT:
            return constant.stub(external[0].name, *external[1:])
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
        with self._path.open("ab") as file:
            file.write(bytes(-file.tell() % _PAGE))
            offsets.append(file.tell())
            file.write(data.data)
        return offsets[-1]


class Mappings:
    """A page that was read stays resident, so all are handed back each time that a quarter of `memory` was read."""

    def __init__(self, memory: int) -> None:
        self._budget = memory // 4
        self._open: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        self._read: set[int] = set()
        self._bytes_read = 0
        self._memory = memory
        self.is_tight = False
        """Whether single values are so large beside the budget that workers must save memory at the cost of time."""

    def outgrow_the_budget(self) -> bool:
        """Say whether the values in files are more than the whole budget."""
        return sum(len(mapping) for mapping in self._open) > self._memory

    def own(self, path: Path) -> Array:
        """A file's bytes. The file goes when the last view of them does; until then they are sent by reference."""
        if path.stat().st_size < min(_MAP_BYTES, self._budget // 16):
            data = np.fromfile(path, np.uint8)
            remove(path)
            return data
        mapping = np.memmap(path, np.uint8, "r")
        assert isinstance(mapping.base, mmap.mmap)
        weakref.finalize(mapping.base, remove, path)  # after the array, since Windows deletes no file that is mapped
        self._open.add(mapping.base)
        return mapping

    def about_to_read(self, value: Value) -> None:
        if id(value) in self._read or not (size := getattr(value, "nbytes", 0)):
            return
        self.is_tight |= size * _VALUES_AT_ONCE > self._memory
        if self._bytes_read + size > self._budget:
            self.release()
        self._read.add(id(value))
        self._bytes_read += size

    def release(self) -> None:
        for mapping in list(self._open):
            release_pages(mapping)
        release_heap()
        self._read, self._bytes_read = set(), 0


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


# What the report says


def passing_death(ending: str) -> str:
    return f"A worker ended ({ending}). The same call went through in a new one, so that is no finding."
