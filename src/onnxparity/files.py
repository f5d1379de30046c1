"""Writing the files that users name: whole or not at all, and never over a run's own inputs."""

import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from onnxparity import system
from onnxparity.errors import NoRoomError, UsageError, is_lack_of_room

_ADVICE = "TMPDIR names another folder"


def check_writable(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse before the work starts, so that none of it is lost."""
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    if is_among(path, inputs):
        raise UsageError(f"will not write {path}: this run reads that file")


def is_among(path: Path, files: Iterable[Path]) -> bool:
    """Tell whether a file exists and is one of these, by whatever name or link."""
    return path.exists() and any(file.exists() and path.samefile(file) for file in files)


def check_distinct(*outputs: Path | None) -> None:
    paths = [path.resolve() for path in outputs if path]
    for path in filter(None, outputs):
        if paths.count(path.resolve()) > 1:
            raise UsageError(f"{path} is named for two different outputs")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path, which becomes `path` if the block succeeds."""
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
