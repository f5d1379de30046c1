"""A differential debugger for ONNX: whether two sides agree, where they part, why, and what to change."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxparity.version import __version__

if TYPE_CHECKING:
    from onnxparity.commands.check import check
    from onnxparity.commands.compare import compare
    from onnxparity.commands.dump import dump
    from onnxparity.commands.rank import rank
    from onnxparity.commands.record import record
    from onnxparity.commands.result import Result
    from onnxparity.errors import UsageError
    from onnxparity.testing import assert_parity
    from onnxparity.workers.runtime import Runtime

__all__ = [
    "Result",
    "Runtime",
    "UsageError",
    "__version__",
    "assert_parity",
    "check",
    "compare",
    "dump",
    "rank",
    "record",
]

# Imported on first use: `--help` should start fast, and a worker's environment may hold only numpy and a runtime.
_HOMES = {
    "Result": "commands.result",
    "Runtime": "workers.runtime",
    "UsageError": "errors",
    "assert_parity": "testing",
    "check": "commands.check",
    "compare": "commands.compare",
    "dump": "commands.dump",
    "rank": "commands.rank",
    "record": "commands.record",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'onnxparity' has no attribute {name!r}")
    return getattr(import_module(f"onnxparity.{_HOMES[name]}"), name)
