"""Where reproductions go. Only an earlier one is ever replaced."""

from pathlib import Path

from onnxparity.errors import UsageError
from onnxparity.limits import MAX_REPRODUCTIONS

_FILES = ("repro.py", "report.md", "inputs.npz", "expected.npz", "reference.onnx", "candidate.onnx")
_MARK = b'"""Made by onnxparity;'


def folder_of(number: int, root: Path) -> Path:
    return root if number == 1 else root / f"finding-{number}"


def files_of_reproductions(root: Path) -> list[Path]:
    return [folder_of(number, root) / name for number in range(1, MAX_REPRODUCTIONS + 1) for name in _FILES]


def check_folder(root: Path) -> None:
    for path in files_of_reproductions(root):
        if path.parent.is_file():
            raise UsageError(f"cannot write {path.parent}: it is a file")
        if path.exists():
            script = path.with_name("repro.py")
            if not (script.is_file() and script.read_bytes().startswith(_MARK)):
                raise UsageError(f"will not overwrite {path}: give --repro a folder of its own")
