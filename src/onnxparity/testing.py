"""Parity as a test."""

from typing import Any

from onnxparity.jobs.compare import compare
from onnxparity.jobs.result import Result


def assert_parity(reference: object, candidate: object, inputs: object = None, **options: Any) -> Result:
    """Fail, with the diagnosis as the message, unless the sides agree. The arguments are those of `compare`."""
    __tracebackhide__ = True  # pytest then shows the user's line, and not this one
    result = compare(reference, candidate, inputs, **options)
    if not result.ok:
        raise AssertionError(str(result))
    return result
