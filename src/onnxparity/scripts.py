"""Calling into a Python file that the user named, which is their consent to run it."""

from __future__ import annotations

import ast
import importlib.util
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from onnxparity.errors import UsageError

SCRIPT = re.compile(r"(.+\.py)(?::(\w+))?")
"""`file.py`, or `file.py:function`."""
_PACKAGE = str(Path(__file__).parent)
_STANDARD_LIBRARY = str(Path(traceback.__file__).parent)
_imports = threading.RLock()
"""All threads share `sys.path` and `sys.modules`."""
_watcher: ContextVar[Callable[[Path], object] | None] = ContextVar("watcher of opened files", default=None)


class UsersCodeError(Exception):
    def __init__(self, error: BaseException) -> None:
        super().__init__(f"{type(error).__name__}: {error}")
        self.frames = users_frames(error)


class Script:
    """A user's file. It imports its neighbours as it would when run by itself, and no other code sees those."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise UsageError(f"cannot read {path}: No such file")
        self._path, folder = path, path.absolute().parent
        self._folders = [str(folder)]
        """Its own, and those that it has added to `sys.path`."""
        self._modules: dict[str, ModuleType] = {}
        self._neighbours = {file.stem: file for file in folder.glob("*.py") if not file.stem.startswith("__")}
        self._neighbours.update((file.parent.name, file) for file in folder.glob("*/__init__.py"))

    def function(self, name: str) -> Callable[..., Any]:
        """Run the file, and give one of its functions, which is to be called while `running`."""
        spec = importlib.util.spec_from_file_location(f"onnxparity_user_{self._path.stem}", self._path.absolute())
        assert spec and spec.loader
        module = self._modules[spec.name] = importlib.util.module_from_spec(spec)
        with self.running(), users_error(self._path):
            spec.loader.exec_module(module)
        function = getattr(module, name, None)
        if not callable(function):
            raise UsageError(f"{self._path} has no function {name}()")
        return function

    @contextmanager
    def running(self) -> Iterator[None]:
        """Put its folders and modules in place for the block, and any namesakes of the caller's aside."""
        with _imports:
            aside = _taken_out({*self._modules, *filter(self._has_namesake, self._neighbours)})
            path, known = list(sys.path), set(sys.modules)
            sys.path[:0] = self._folders
            sys.modules.update(self._modules)
            try:
                yield
            finally:
                added = [each for each in dict.fromkeys(sys.path) if each in self._folders or each not in path]
                of_libraries = [each for each in added if _is_library(str(each)) and each not in self._folders]
                self._folders = [each for each in added if each not in of_libraries]
                new = (name for name in sys.modules.keys() - known if "." not in name)
                self._modules = _taken_out({name for name in new if name in self._modules or self._is_own(name)})
                sys.modules.update(aside)
                sys.path[:] = path + of_libraries

    def _has_namesake(self, name: str) -> bool:
        """Whether a module of the user's from elsewhere holds a neighbour's name. A library stays, as we may use it."""
        file = getattr(sys.modules.get(name), "__file__", None)
        return bool(file and not _is_library(file) and Path(file) != self._neighbours[name])

    def _is_own(self, name: str) -> bool:
        spec = getattr(sys.modules[name], "__spec__", None)
        places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
        folders = [Path(folder).resolve() for folder in self._folders]
        return any(Path(place).parent.resolve() in folders and not _is_library(place) for place in places)


def _taken_out(packages: set[str]) -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


def load_function(path: Path, name: str) -> Callable[..., Any]:
    script = Script(path)
    return script.running()(script.function(name))


def imported_by(source: object) -> list[Path]:
    """List the files that a script's import statements lead to, in its folder or on PYTHONPATH. Nothing is run."""
    if not (isinstance(source, (str, os.PathLike)) and (script := SCRIPT.fullmatch(os.fspath(source)))):
        return []
    found = [Path(script[1]).absolute()]
    roots = [found[0].parent, *map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))]
    for file in found:  # which grows
        for module in _modules_named_in(file, roots):
            for each in (module / "__init__.py", module.parent / f"{module.name}.py"):
                if each not in found and each.is_file() and not _is_library(str(each)):
                    found.append(each)
    return found[1:]


def _modules_named_in(file: Path, roots: list[Path]) -> Iterator[Path]:
    """Give each place, without its suffix, where a module that the file imports may be, or a package around one."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (OSError, SyntaxError, ValueError):  # running it will tell the user
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            names, places = [alias.name for alias in node.names], roots
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
            places = list(file.parents)[node.level - 1 : node.level] if node.level else roots
        else:
            continue
        for parts in (name.split(".") for name in names):
            yield from (place.joinpath(*parts[: end + 1]) for place in places for end in range(len(parts)))


@contextmanager
def watching(watcher: Callable[[Path], object] | None) -> Iterator[None]:
    """Tell the watcher of each file that Python code opens to read it. Only so can we learn what a script reads."""
    if watcher:
        _add_hook()
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


@lru_cache(maxsize=None)
def _add_hook() -> None:
    """Once, as Python cannot take a hook out again."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not (watcher := _watcher.get()):
            return
        file, _, flags = arguments
        if isinstance(file, int) or flags & (os.O_WRONLY | os.O_RDWR):
            return
        name = os.fsdecode(file)
        with suppress(ValueError):  # an import reads the compiled copy of a module, where there is one
            name = importlib.util.source_from_cache(name) if name.endswith(".pyc") else name
        watcher(Path(name))

    sys.addaudithook(hook)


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
    shown = [frame for frame in frames if not _is_library(frame.filename)]
    last_lines = traceback.format_exception_only(type(error), error)
    return "".join([*traceback.format_list(shown), *last_lines]).rstrip()


def _is_library(filename: str) -> bool:
    return "site-packages" in filename or filename.startswith((_PACKAGE, _STANDARD_LIBRARY, "<frozen"))
