"""One file for each runtime that opens ONNX models. These run in a worker, on Python 3.8 or later.

A file takes part by having a subclass of `Runtime` with a `name`.
"""

from __future__ import annotations

import pkgutil
from functools import lru_cache
from importlib import import_module

from onnxparity.workers.runtime import Runtime


@lru_cache(maxsize=None)
def built_in() -> dict[str, type[Runtime]]:
    modules = [import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]
    classes = [each for module in modules for each in vars(module).values() if isinstance(each, type)]
    return {each.name: each for each in classes if issubclass(each, Runtime) and each.name}
