"""Parity as a test."""

from collections.abc import Callable
from inspect import signature
from typing import ParamSpec

from onnxparity.commands.compare import compare
from onnxparity.commands.result import Result

Arguments = ParamSpec("Arguments")


def _asserting(comparing: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    def assert_parity(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        __tracebackhide__ = True  # pytest then shows the user's line, and not this one
        result = comparing(*arguments, **keywords)
        if not result.ok:
            raise AssertionError(str(result))
        return result

    summary = "Raise `AssertionError`, with the diagnosis as its message, unless two sides agree."
    assert_parity.__doc__ = "\n".join([summary, *(comparing.__doc__ or "").splitlines()[1:]])
    assert_parity.__qualname__, vars(assert_parity)["__signature__"] = "assert_parity", signature(comparing)
    return assert_parity


assert_parity = _asserting(compare)
"""Raise `AssertionError`, with the diagnosis as its message, unless two sides agree. It takes what `compare` does."""
