"""`--atol` and `--rtol`: a budget of the user's own, in place of the measured allowance."""

import math
from dataclasses import dataclass

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.findings import Gap
from onnxparity.noise.allowance import Allowance
from onnxparity.tensors.values import Array, Values, flatten, is_text, precise


@dataclass(frozen=True)
class Tolerance:
    """The user's bound on each element's error: `atol + rtol * abs(reference)`."""

    atol: float
    rtol: float

    def __post_init__(self) -> None:
        if not (0 <= self.atol < math.inf and 0 <= self.rtol < math.inf):
            raise UsageError("--atol and --rtol should be zero or more")

    @classmethod
    def of(cls, atol: float | None, rtol: float | None) -> "Tolerance | None":
        return None if atol is None and rtol is None else cls(atol or 0.0, rtol or 0.0)

    def __str__(self) -> str:
        return f"atol={self.atol:g}, rtol={self.rtol:g}"

    def is_exceeded(self, expected: Values, actual: Values) -> bool:
        return not all(gap.agrees for gap in self.gaps(expected, actual))

    def gaps(self, reference: Values, candidate: Values) -> list[Gap]:
        """Give a gap for each output, judged by this tolerance."""
        expected, actual = flatten(reference), flatten(candidate)
        gaps = Allowance.around(reference).gaps(candidate)
        for gap in gaps:
            if gap.name in expected and gap.name in actual:
                self._judge(gap, expected[gap.name], actual[gap.name])
        return gaps

    def _judge(self, gap: Gap, expected: Array, actual: Array) -> None:
        if expected.shape != actual.shape or is_text(expected.dtype) or is_text(actual.dtype) or not expected.size:
            return
        one, other = precise(expected), precise(actual)
        with np.errstate(invalid="ignore"):
            beyond = ~np.isclose(other, one, self.rtol, self.atol, equal_nan=True)
            error = np.nan_to_num(np.abs(other - one), nan=0, posinf=0)
        if expected.dtype == actual.dtype and expected.dtype.kind in "iu":  # float64 rounds the large ones
            low, high = (np.asarray(pick(expected, actual)).astype(np.uint64) for pick in (np.minimum, np.maximum))
            error = precise(np.asarray(np.subtract(high, low)))
            beyond = error > self.atol + self.rtol * np.abs(one)
        gap.differing, gap.agrees, gap.max_error = int(beyond.sum()), not beyond.any(), float(error.max())
        gap.allowance = self.atol + self.rtol * float(np.nan_to_num(np.abs(one.flat[int(error.argmax())])))
