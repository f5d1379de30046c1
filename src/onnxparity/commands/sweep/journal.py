"""The files that a sweep can be resumed from: a row for each item, and beside them the sums for the pooled tests."""

import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np

from onnxparity import system
from onnxparity.errors import UsageError
from onnxparity.evidence.metrics.measuring import Measurement
from onnxparity.files import sums_path_of
from onnxparity.findings import RULES, SCHEMA, Measured, Row
from onnxparity.report.saved import encoded

_START = b'{"schema":'
_ADVICE = "pass --restart to replace it, or name another file"
_LENGTH_BYTES = 8


@dataclass
class Sums:
    """What one sample adds to the test of all samples together. It holds outputs, so it stays out of the JSON."""

    as_run: Measurement | None
    as_written: Measurement | None
    quantized: list[str]
    is_reduced: bool
    has_quality: bool
    digest: str = ""

    def told_in(self, row: Row) -> Row:
        """Give the row with the figures of its main output, which also mark it as one that has sums."""
        measurement = self.as_run or {}
        signals = {name: each.signal for name, each in measurement.items() if each.signal}
        row = replace(row, signals={name: each for name, each in signals.items() if name in self.quantized})
        for name, main in list(measurement.items())[:1]:
            sums = {key: (total if np.isfinite(total) else None, count) for key, (total, count) in main.sums.items()}
            row.measured = Measured(main.guess.task, name, sums, signals, main.classes, main.box_layout)
        return row


Outcome = tuple[Row, Sums | None]


class Journal:
    """A row that earlier rules judged, or whose sums are lost, is stale, and so is each one after it.

    Stale rows stay in the file until all of them have been judged again.
    """

    def __init__(self, path: Path, *, restart: bool, keeps_sums: bool) -> None:
        self._path, self._keeps_sums = path, keeps_sums
        self._file = _opened(path)
        if not system.lock(self._file):
            self._file.close()
            raise UsageError(f"another sweep is writing {path}")
        self._sums = _opened(sums_path_of(path)) if keeps_sums and sums_path_of(path).is_file() else None
        if restart:
            self._file.truncate(0)
        self.stale: list[Row] = []
        self._sound_bytes = 0
        self._waiting: list[bytes] = []

    def resumed(self) -> Iterator[Outcome]:
        """Yield the rows that still hold, with their sums. Read them all before adding any."""
        if self._sums:
            self._sums.seek(0)
        end = 0
        for row in self.rows():
            sums = self._next_sums() if row.signals is not None and not self.stale else None
            if (
                self.stale
                or row.rules != RULES
                or (row.signals is not None and (not sums or sums.digest != row.digest))
            ):
                self.stale.append(row)
            else:
                self._sound_bytes, end = self._file.tell(), self._sums.tell() if self._sums else 0
                yield row, sums
        if self._sums:
            self._sums.truncate(end)

    def _next_sums(self) -> Sums | None:
        length = int.from_bytes(self._sums.read(_LENGTH_BYTES), "little") if self._sums else 0
        if not (self._sums and 0 < length <= sums_path_of(self._path).stat().st_size):
            return None
        try:
            return msgspec.msgpack.decode(self._sums.read(length), type=Sums, dec_hook=_array_from)
        except (msgspec.DecodeError, ValueError, EOFError):
            return None

    def rows(self) -> Iterator[Row]:
        """Read the rows. A last line that a kill cut short is dropped."""
        self._file.seek(0)
        end = 0
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n") and _START.startswith(line[: len(_START)]):
                self._file.truncate(end)
                return
            try:
                row = msgspec.json.decode(line, type=Row)
            except msgspec.DecodeError as error:
                raise self.refusal(f"its line {number} is no row of a sweep") from error
            if row.schema > SCHEMA:
                raise self.refusal("it is from a later release")
            end += len(line)
            yield row

    def add(self, row: Row, sums: Sums | None) -> None:
        try:
            if sums and self._keeps_sums:
                self._sums = self._sums or _opened(sums_path_of(self._path))
                packed = msgspec.msgpack.encode(replace(sums, digest=row.digest), enc_hook=_bytes_of)
                self._sums.write(len(packed).to_bytes(_LENGTH_BYTES, "little") + packed)
                self._sums.flush()
            self._waiting.append(encoded(row) + b"\n")
            if len(self._waiting) >= len(self.stale):
                if self.stale:
                    self._file.truncate(self._sound_bytes)
                self._file.writelines(self._waiting)
                self._file.flush()
                self.stale, self._waiting = [], []
        except OSError as error:
            raise UsageError(f"cannot write {self._path}: {error.strerror}") from error

    def refusal(self, reason: str) -> UsageError:
        return UsageError(f"cannot go on from {self._path}, as {reason}: {_ADVICE}")

    def close(self) -> None:
        for file in filter(None, (self._sums, self._file)):
            with suppress(OSError):  # `add` has told of the row that does not fit
                file.close()


def _opened(path: Path) -> BinaryIO:
    try:
        return path.open("a+b")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def _bytes_of(value: Any) -> bytes:
    np.save(file := io.BytesIO(), value, allow_pickle=False)
    return file.getvalue()


def _array_from(_: type, data: bytes) -> Any:
    return np.load(io.BytesIO(data), allow_pickle=False)
