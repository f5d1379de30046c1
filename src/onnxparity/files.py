"""Writing the files that users name: whole or not at all, and never over a run's own inputs."""

import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from onnxparity import system
from onnxparity.errors import NoRoomError, UsageError, is_lack_of_room

_ADVICE = "TMPDIR names another folder"
_outputs: ContextVar[tuple[dict[Path, bool], ...]] = ContextVar("outputs", default=())
"""For each run under way, the files that it is to replace, and whether it has come to read each."""


@contextmanager
def to_be_replaced(outputs: Iterable[Path]) -> Iterator[None]:
    """Have `reading` refuse these files during the block."""
    token = _outputs.set((*_outputs.get(), dict.fromkeys(outputs, False)))
    try:
        yield
    finally:
        _outputs.reset(token)


def reading(files: Iterable[Path]) -> None:
    """Refuse to go on if one of these files, which the run reads, is also one of its outputs."""
    files = list(files)
    for outputs in _outputs.get():
        for path in outputs:
            if is_among(path, files):
                outputs[path] = True
                raise _is_read(path)


def _is_read(path: Path) -> UsageError:
    return UsageError(f"will not write {path}: this run reads that file")


def is_among(path: Path, files: Iterable[Path]) -> bool:
    """Tell whether a file exists and is one of these, by whatever name or link."""
    for file in files:
        with suppress(OSError, ValueError):
            if path.samefile(file):
                return True
    return False


def sums_path_of(journal: Path) -> Path:
    """Name the file beside a sweep's rows that holds what their pooled tests need."""
    return journal.with_name(f"{journal.name}.sums")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path, which becomes `path` if the block succeeds."""
    if any(outputs.get(path) for outputs in _outputs.get()):  # the user's code may have caught the first refusal
        raise _is_read(path)
    target = path.resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        if path.exists() and not path.is_file():  # a pipe or a device, such as /dev/stdout, must not be renamed over
            yield path
        else:
            yield partial
            partial.replace(target)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
    finally:
        system.remove(partial)


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Give a folder for the block. A write that finds no room, and that `replacing` has not told of, was into it."""
    try:
        folder = Path(tempfile.mkdtemp(prefix="onnxparity-")).resolve()
    except OSError as error:
        raise NoRoomError(f"cannot make a temporary folder: {error.strerror}. {_ADVICE}") from error
    try:
        system.remove_after_exit(folder)
        yield folder
    except OSError as error:
        if not is_lack_of_room(error):
            raise
        message = f"cannot write to the temporary folder {folder.parent}: {error.strerror}. {_ADVICE}"
        raise NoRoomError(message) from error
    finally:
        system.remove(folder)


def files_under(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the files in a folder at any depth, through links too, but for those that lead in a circle."""
    for entry in sorted(folder.iterdir()) if folder.resolve() not in above else ():
        if entry.is_dir():
            yield from files_under(entry, above | {folder.resolve()})
        elif entry.is_file():
            yield entry
