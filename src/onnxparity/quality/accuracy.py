"""An output's error in the terms in which users judge a float16 or quantized model, over any number of samples."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import TypeVar

import numpy as np

from onnxparity.errors import RunError
from onnxparity.findings import Accuracy
from onnxparity.graph import Graph
from onnxparity.limits import MAX_VERIFIED_BYTES
from onnxparity.sides.side import GraphRun
from onnxparity.tensors.spread import is_padding, signals_of
from onnxparity.tensors.values import Array, Values, flatten, is_text, precise
from onnxparity.trial import Trial

Item = TypeVar("Item")

_MOST_SORTED = 256
"""Trials that wait to be judged. It bounds the memory where the samples are tiny."""


@dataclass
class _Sums:
    peak: float = 0.0
    error: float = 0.0
    expected: float = 0.0
    actual: float = 0.0
    product: float = 0.0

    def add(self, expected: Array, actual: Array, left_out: Array) -> None:
        counted = np.isfinite(expected) | ~((expected == actual) | (np.isnan(expected) & np.isnan(actual)))
        one, other = expected[counted & ~left_out], actual[counted & ~left_out]
        with np.errstate(all="ignore"):
            self.peak = float(np.maximum(self.peak, np.abs(other - one).max(initial=0)))
            self.error += float((other - one) @ (other - one))
            self.expected += float(one @ one)
            self.actual += float(other @ other)
            self.product += float(one @ other)

    def accuracy(self, name: str) -> Accuracy:
        relative_l2 = _ratio(math.sqrt(self.error), math.sqrt(self.expected))
        cosine = _ratio(self.product, math.sqrt(self.expected * self.actual))
        return Accuracy(name, _ratio(self.peak, 1), relative_l2, cosine, None)


class Tally:
    """Running sums of each output's error, over any number of samples."""

    def __init__(self) -> None:
        self._sums: dict[str, _Sums] = defaultdict(_Sums)

    def add(self, reference: Values, candidate: Values, padding: Array | None) -> None:
        """Count one sample's real-valued outputs that have the same shape on both sides, without their padding."""
        actual = flatten(candidate)
        for name, array in flatten(reference).items():
            is_real = not is_text(array.dtype) and array.dtype.kind != "c"
            if is_real and name in actual and array.shape == actual[name].shape:
                self._sums[name].add(precise(array), precise(actual[name]), is_padding(array.shape, padding))

    def worst_l2(self) -> float:
        """Give the largest relative L2 error of any output; infinite if one has a NaN or an infinity on one side."""
        errors = (each.relative_l2 or 0.0 if each.max_error is not None else math.inf for each in self.accuracies())
        return max(errors, default=0.0)

    def accuracies(self) -> list[Accuracy]:
        return [sums.accuracy(name) for name, sums in self._sums.items()]


def worst_first(items: Iterable[Item], trial_of: Callable[[Item], Trial]) -> Iterator[Item]:
    """Yield items by their trials' falling error, as many at a time as can be held. A failed trial's comes at once."""
    waiting: list[tuple[float, int, Item]] = []
    held = 0
    for number, item in enumerate(items):
        if (trial := trial_of(item)).has_failed():
            yield item
            continue
        expected, actual = flatten(trial.reference.outputs), flatten(trial.candidate.outputs)
        errors = (signal.error_to_spread for signal in signals_of(expected, actual, trial.padding).values())
        heappush(waiting, (-max(errors, default=0.0), number, item))
        held += sum(each.nbytes for values in (flatten(trial.sample), expected, actual) for each in values.values())
        if held > MAX_VERIFIED_BYTES or len(waiting) == _MOST_SORTED:
            held = 0
            while waiting:  # a trial is let go once it is judged, since it then holds its inner values
                yield heappop(waiting)[-1]
    while waiting:
        yield heappop(waiting)[-1]


def error_left(run: GraphRun, graph: Graph, trials: Sequence[Trial], outputs: Collection[str] = ()) -> float:
    """Give the share of the error that is left with `graph` in the place of the run's, over these trials.

    It is that of the worst of `outputs`, or of all.
    """
    before, after = Tally(), Tally()
    own = [getattr(trial, run.role) for trial in trials]
    try:
        for trial, old, result in zip(
            trials, own, run.engine.run_each(graph, (each.feeds for each in own)), strict=True
        ):
            right = {
                name: value for name, value in flatten(trial.other(old).outputs).items() if name in (outputs or [name])
            }
            before.add(right, old.outputs, trial.padding)
            after.add(right, run.compared(result), trial.padding)
    except RunError:
        return math.inf
    return after.worst_l2() / before.worst_l2() if before.worst_l2() else math.inf


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole and math.isfinite(part) and math.isfinite(whole) else None
