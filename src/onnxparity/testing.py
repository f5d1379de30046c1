"""Parity as a test."""

from typing import Any

from onnxparity.jobs.compare import compare
from onnxparity.jobs.result import Result
from onnxparity.options import with_keywords_of


@with_keywords_of("compare")
def assert_parity(reference: object, candidate: object, inputs: object = None, **keywords: Any) -> Result:
    """Fail, with the diagnosis as the message, unless the sides agree. The arguments are those of `compare`."""
    __tracebackhide__ = True  # pytest then shows the user's line, and not this one
    result = compare(reference, candidate, inputs, **keywords)
    if not result.ok:
        raise AssertionError(str(result))
    return result
