"""Calling into a Python file that the user named, which is their consent to run it."""

from __future__ import annotations

import importlib.util
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnxparity.errors import UsageError

SCRIPT = re.compile(r"(.+\.py)(?::(\w+))?")
"""`file.py`, or `file.py:function`."""
_PACKAGE = str(Path(__file__).parent)


class UsersCodeError(Exception):
    def __init__(self, error: BaseException) -> None:
        super().__init__(f"{type(error).__name__}: {error}")
        self.frames = users_frames(error)


def load_function(path: Path, name: str) -> Callable[..., Any]:
    if not path.is_file():
        raise UsageError(f"cannot read {path}: No such file")
    spec = importlib.util.spec_from_file_location(f"onnxparity_user_{path.stem}", path.absolute())
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if (folder := str(path.absolute().parent)) not in sys.path:
        sys.path.insert(0, folder)  # it imports its neighbours, as it would when run by itself
    with users_error(path):
        spec.loader.exec_module(module)
    function = getattr(module, name, None)
    if not callable(function):
        raise UsageError(f"{path} has no function {name}()")
    return function


@contextmanager
def users_error(path: Path | str) -> Iterator[None]:
    """Turn an exception in the user's code into a message that shows their frames, and none of ours."""
    try:
        yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"{path} raised an exception:\n{users_frames(error)}") from error


def users_frames(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if not frame.filename.startswith((_PACKAGE, "<frozen"))]
    shown = [frame for frame in outside if not _is_library(frame.filename)]
    last_lines = traceback.format_exception_only(type(error), error)
    return "".join([*traceback.format_list(shown), *last_lines]).rstrip()


def _is_library(filename: str) -> bool:
    return "site-packages" in filename or filename.startswith(str(Path(traceback.__file__).parent))
