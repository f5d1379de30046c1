"""An output's error in the terms in which users judge a float16 or quantized model, over any number of samples."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from onnxparity.findings import Accuracy
from onnxparity.tensors.values import Array, Values, flatten, is_text, precise


@dataclass
class _Sums:
    peak: float = 0.0
    error: float = 0.0
    expected: float = 0.0
    actual: float = 0.0
    product: float = 0.0
    rows: int = 0
    same_top: int = 0

    def add(self, expected: Array, actual: Array) -> None:
        if expected.ndim and expected.shape[-1] > 1:
            self.rows += expected.size // expected.shape[-1]
            self.same_top += int(np.count_nonzero(expected.argmax(-1) == actual.argmax(-1)))
        counted = np.isfinite(expected) | ~((expected == actual) | (np.isnan(expected) & np.isnan(actual)))
        one, other = expected[counted], actual[counted]
        with np.errstate(all="ignore"):
            self.peak = float(np.maximum(self.peak, np.abs(other - one).max(initial=0)))
            self.error += float((other - one) @ (other - one))
            self.expected += float(one @ one)
            self.actual += float(other @ other)
            self.product += float(one @ other)

    def accuracy(self, name: str) -> Accuracy:
        relative_l2 = _ratio(math.sqrt(self.error), math.sqrt(self.expected))
        cosine = _ratio(self.product, math.sqrt(self.expected * self.actual))
        return Accuracy(name, _ratio(self.peak, 1), relative_l2, cosine, _ratio(self.same_top, self.rows))


class Tally:
    """Running sums of each output's error, over any number of samples."""

    def __init__(self) -> None:
        self._sums: dict[str, _Sums] = defaultdict(_Sums)

    def add(self, reference: Values, candidate: Values) -> None:
        """Count one sample's real-valued outputs that have the same shape on both sides."""
        actual = flatten(candidate)
        for name, array in flatten(reference).items():
            is_real = not is_text(array.dtype) and array.dtype.kind != "c"
            if is_real and name in actual and array.shape == actual[name].shape:
                self._sums[name].add(precise(array), precise(actual[name]))

    def worst_l2(self) -> float:
        """Give the largest relative L2 error of any output; infinite if one has a NaN or an infinity on one side."""
        errors = (each.relative_l2 or 0.0 if each.max_error is not None else math.inf for each in self.accuracies())
        return max(errors, default=0.0)

    def accuracies(self) -> list[Accuracy]:
        return [sums.accuracy(name) for name, sums in self._sums.items()]


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole and math.isfinite(part) and math.isfinite(whole) else None
