"""One file for each framework or file format that is not ONNX. These run in a worker, on Python 3.8 or later.

A file takes part by having a `FORMAT`. It imports its framework only inside its functions.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Format:
    name: str
    """What may follow the @ of such a side, to give it options."""
    suffixes: tuple[str, ...]
    load: Callable[..., Any]
    """From a file's path, whether the user trusts it, and any options, to its `Probe` or to the model that it holds."""
    extras: dict[str, str] = field(default_factory=dict)
    """For each package that it imports, the extra of onnxparity that brings it."""
    options: dict[str, tuple[str, ...] | None] = field(default_factory=dict)
    """Each with its allowed values, or None for any."""
    holds_pickles: bool = False
    weights_suffix: str | None = None
    """Of the file beside it that holds its weights."""
    claims: Callable[[object], bool] | None = None
    """Says whether a live object is one of the framework's models."""
    probe: Callable[[Any], Any] | None = None
    """Makes the probe for such a model."""
    loading: str = ""
    """For a reproduction: Python that gets such a `model` from its `path`."""


@lru_cache(maxsize=None)
def formats() -> list[Format]:
    modules = (import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    return [module.FORMAT for module in modules if hasattr(module, "FORMAT")]


def format_of(path: Path) -> Format | None:
    return next((each for each in formats() if path.suffix.lower() in each.suffixes), None)


def extra_for(package: str | None) -> str | None:
    return next((each.extras[package] for each in formats() if package in each.extras), None)


def is_a(program: object, library: str, *classes: str) -> bool:
    """Tell an instance of a library's class, without importing the library."""
    return any(kind.__name__ in classes and kind.__module__.startswith(library) for kind in type(program).__mro__)
