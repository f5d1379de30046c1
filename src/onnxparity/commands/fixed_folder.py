"""`--fix` for a candidate that is a folder: a copy is repaired, and becomes the user's only once it has passed."""

import shutil
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from onnxparity import system
from onnxparity.errors import UsageError
from onnxparity.files import files_under
from onnxparity.graph.load import load_model
from onnxparity.sides.opening import parse
from onnxparity.sides.workspace import Workspace


def takes_a_folder(candidate: object, target: Path, *, is_app: bool = False) -> bool:
    """Say whether `--fix` writes a folder. A model's folder may also have its one file written alone."""
    is_folder = isinstance(candidate, str | Path) and Path(parse(str(candidate)).program).is_dir()
    return is_folder and (is_app or target.suffix.lower() != ".onnx")


def check_new_folder(target: Path, sources: Iterable[Path]) -> None:
    if target.suffix.lower() == ".onnx":
        raise UsageError(f"cannot write {target}: the candidate is a folder, so --fix takes a new folder")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"will not write {target}: it exists. --fix takes a new folder")
    if not target.parent.is_dir():
        raise UsageError(f"cannot write {target}: there is no folder {target.parent}")
    for source in sources:
        if target.resolve().is_relative_to(source.resolve()):
            raise UsageError(f"will not write {target}: it lies in {source}, which this run reads")


class FolderCopy:
    """A temporary copy of a folder, or the place for one of a single file."""

    def __init__(self, source: Path, workspace: Workspace) -> None:
        self._source, self.path = source, workspace.new_path(".copy") / source.resolve().name
        self.path.parent.mkdir()
        if source.is_dir():
            _copy(source, self.path)

    def path_of(self, file: Path) -> Path:
        """Give the place of one of the source's files."""
        return self.path / file.absolute().relative_to(self._source.absolute())

    def deliver(self, target: Path) -> None:
        """Make it the user's folder, whole or not at all, without the weights that only a replaced file used."""
        copied = {self.path_of(file) for file in _model_files(self._source) if file.is_relative_to(self._source)}
        for file in copied - _model_files(self.path):
            file.unlink(missing_ok=True)
        partial = target.resolve().with_name(f".{uuid.uuid4().hex}")
        try:
            _copy(self.path, partial)
            with suppress(FileNotFoundError):
                target.resolve().rmdir()
            partial.rename(target.resolve())
        except OSError as error:
            raise UsageError(f"cannot write {target}: {error.strerror}") from error
        finally:
            system.remove(partial)


def _model_files(folder: Path) -> set[Path]:
    files: set[Path] = set()
    for path in (path for path in files_under(folder) if path.suffix == ".onnx"):
        with suppress(UsageError):
            files.update(load_model(path).files)
    return files


def _copy(source: Path, target: Path) -> None:
    """Copy contents alone: no links, no read-only modes, and no history from Git."""
    target.mkdir()
    for file in (file for file in files_under(source) if ".git" not in file.relative_to(source).parts):
        (copy := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
