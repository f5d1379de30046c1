"""Writing one process's calls as they come. This runs in the user's program, so it needs only Python 3.8 and numpy.

Each call is a small file in `running`, written after its tensors. So whenever the program ends, the recording opens.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
import uuid
import zlib
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

RUNNING, TENSORS = "running", "tensors"
_LAST_CALLS = 8
"""Of each model, that are always kept. What a loop builds up is largest there."""
_THINNING = 3
"""Of so many calls, one stays. With 2, a program that alternates two kinds of call would lose one kind."""
_BLOCK = 4096
"""The least that a file takes on disk."""
_SAMPLED_BYTES = 1 << 14
"""Of a tensor, that tell which earlier ones it may equal. A hash of all its bytes would cost more than the call."""
_MOST_COMPARED = 4
"""Of those earlier tensors. It caps the cost where large tensors differ in only a few values."""


class _Model:
    def __init__(self) -> None:
        self.calls, self.every, self.last = 0, 1, _LAST_CALLS
        self.kept: dict[int, list[str]] = {}
        """The files of each call, its own first."""

    def keeps(self, number: int) -> bool:
        return number % self.every == 0 or number >= self.calls - self.last


class Writer:
    """Stores a repeated tensor once. Past `limit` bytes, it keeps an even share of each model's calls."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._begin()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._begin)

    def _begin(self) -> None:
        self._process, self._lock = uuid.uuid4().hex[:8], threading.Lock()
        self._models: dict[str, _Model] = defaultdict(_Model)
        self._threads: dict[int, int] = {}
        self._alike: dict[object, list[str]] = defaultdict(list)
        self._stored: dict[str, tuple[object, int]] = {}
        """For each file, its key in `_alike` and its bytes."""
        self._uses: Counter[str] = Counter()
        self._told: set[tuple[str, str]] = set()
        self._files = self._bytes = 0

    def add(self, model: str, inputs: dict[str, Any], outputs: dict[str, Any]) -> None:
        """Write a call, whose values are arrays or lists of arrays."""
        try:
            with self._lock:
                self._add(model, inputs, outputs)
        except OSError as error:
            self.skip(model, f"they could not be written: {error.strerror}")

    def skip(self, model: str, reason: str) -> None:
        """Note that a call is missing from the recording."""
        if (model, reason) not in self._told:
            self._told.add((model, reason))
            try:
                path = self._folder / RUNNING / f"{uuid.uuid4().hex}.skipped"
                path.write_text(json.dumps([model, reason]), encoding="utf-8")
            except OSError:
                print(f"onnxparity: calls of {model} were not recorded, as {reason}", file=sys.stderr)

    def _add(self, name: str, inputs: dict[str, Any], outputs: dict[str, Any]) -> None:
        model, files = self._models[name], []

        def stored(value: Any) -> Any:
            if isinstance(value, list):
                return [stored(item) for item in value]
            files.append(self._tensor(value))
            return files[-1]

        number = model.calls
        call = {
            "model": name,
            "id": number,
            "inputs": {own: stored(value) for own, value in inputs.items()},
            "outputs": {own: stored(value) for own, value in outputs.items()},
            "thread": self._threads.setdefault(threading.get_ident(), len(self._threads)),
        }
        text = json.dumps({"process": self._process, "time": time.time(), "every": model.every, "call": call})
        own = self._new_file(RUNNING, ".json", None, len(text))
        (self._folder / own).write_text(text, encoding="utf-8")
        model.calls, model.kept[number] = number + 1, [own, *files]
        self._uses.update(model.kept[number])
        if not model.keeps(number - model.last):
            self._drop(model, number - model.last)
        while self._bytes > self._limit and self._thin():
            pass

    def _tensor(self, array: Any) -> str:
        if array.dtype == object:
            texts = [str(each) for each in array.flat]  # as ONNX Runtime reads them, bytes too
            array = np.array(texts, str).reshape(array.shape)
        array = np.asarray(array, order="C")
        if array.dtype.type.__module__ == "ml_dtypes":  # which a .npy file cannot name
            array = array.view([(array.dtype.name, f"u{array.itemsize}")])
        data = array.reshape(-1).view(np.uint8)
        key = array.dtype, array.shape, zlib.crc32(data[:: data.size // _SAMPLED_BYTES | 1].tobytes())
        for file in reversed(self._alike[key][-_MOST_COMPARED:]):
            with (self._folder / file).open("rb") as opened:
                opened.seek(-data.size, os.SEEK_END)
                if _same_bytes(np.fromfile(opened, np.uint8), data):
                    return file
        file = self._new_file(TENSORS, ".npy", key, data.size)
        np.save(self._folder / file, array)
        self._alike[key].append(file)
        return file

    def _new_file(self, subfolder: str, suffix: str, key: object, size: int) -> str:
        file = f"{subfolder}/{self._process}-{self._files}{suffix}"
        self._stored[file] = key, size + _BLOCK
        self._files, self._bytes = self._files + 1, self._bytes + size + _BLOCK
        return file

    def _drop(self, model: _Model, number: int) -> None:
        for file in model.kept.pop(number, ()):
            self._uses[file] -= 1
            if not self._uses[file]:
                key, size = self._stored.pop(file)
                self._bytes -= size
                del self._uses[file]
                if key is not None:
                    self._alike[key].remove(file)
                    if not self._alike[key]:
                        del self._alike[key]
                with suppress(OSError):
                    (self._folder / file).unlink()

    def _thin(self) -> bool:
        """Keep fewer calls of the model that takes the most room. False if each is down to its first and last."""

        def room(model: _Model) -> int:
            return sum(self._stored[file][1] for file in {file for files in model.kept.values() for file in files})

        model = max((each for each in self._models.values() if len(each.kept) > 2), key=room, default=None)
        if model is None:
            return False
        if any(0 < number < model.calls - model.last for number in model.kept):
            model.every *= _THINNING
        else:
            model.last -= 1
        for number in [number for number in model.kept if not model.keeps(number)]:
            self._drop(model, number)
        return True


def _same_bytes(first: Any, second: Any) -> bool:
    kind = np.uint8 if first.size % 8 else np.uint64  # which is several times as fast
    return bool(np.array_equal(first.view(kind), second.view(kind)))
