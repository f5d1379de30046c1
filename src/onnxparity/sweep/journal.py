"""The JSON Lines file of a sweep: a row for each item, in order, so that it always holds a start of the whole."""

import fcntl
from collections.abc import Iterator
from pathlib import Path

import msgspec

from onnxparity.errors import UsageError
from onnxparity.findings import SCHEMA, Row

_START = b'{"schema":'
_ADVICE = "pass --restart to replace it, or name another file"


class Journal:
    def __init__(self, path: Path, *, restart: bool) -> None:
        self._path = path
        try:
            self._file = path.open("a+b")
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from error
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise UsageError(f"another sweep is writing {path}") from None
        if restart:
            self._file.truncate(0)

    def rows(self) -> Iterator[Row]:
        """Read these before adding any. A last line that a kill cut short is dropped."""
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

    def add(self, row: Row) -> None:
        try:
            self._file.write(msgspec.json.encode(row) + b"\n")
            self._file.flush()
        except OSError as error:
            raise UsageError(f"cannot write {self._path}: {error.strerror}") from error

    def refusal(self, reason: str) -> UsageError:
        return UsageError(f"cannot go on from {self._path}, as {reason}: {_ADVICE}")

    def close(self) -> None:
        self._file.close()
