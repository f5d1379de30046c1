"""The error along the graph, beside its allowance, as the page draws it."""

import math
from dataclasses import dataclass

import numpy as np

from onnxparity.errors import RunError
from onnxparity.findings import Point
from onnxparity.locate.region import Region
from onnxparity.locate.replay import Replayer, Target
from onnxparity.noise.distance import plain_tolerance, relative_error
from onnxparity.policy import LIMIT
from onnxparity.tensors.values import Value, sample

_MOST_POINTS = 400
_SAMPLED = 2048


@dataclass(frozen=True)
class Reading:
    error: float
    allowance: float
    agrees: bool = True

    @classmethod
    def of(cls, replayer: Replayer, target: Target, actual: Value | RunError, measured: Region | None) -> "Reading":
        """`measured` is the region, if it was too far off to be passed at a glance."""
        expected, floor = replayer.values[target[1]], plain_tolerance(replayer.step)
        if measured is None or measured.score == 0:
            return cls(error := _sampled_error(expected, actual), max(floor, error))
        if measured.score <= LIMIT:
            error = _sampled_error(expected, actual)
            return cls(error, error * LIMIT / measured.score or floor)
        error = math.inf if isinstance(actual, RunError) else relative_error({"": expected}, {"": actual})
        return cls(error, error * LIMIT / measured.score if measured.score < math.inf else floor, agrees=False)


def profile(replayer: Replayer, readings: dict[Target, Reading], *, carried: bool) -> list[Point]:
    """Of a long graph, the worst region of each stretch. `carried` costs a free run of the subject."""
    graph, whole = replayer.subject.graph, replayer.subject.side.graph
    computed = graph.data & graph.producer.keys()
    targets = [target for target in replayer.targets() if target in readings and target[0] in computed]
    stride = -(-len(targets) // _MOST_POINTS) or 1
    shown = {target for target in targets if not readings[target].agrees} | {
        max(targets[start : start + stride], key=lambda target: readings[target].error / readings[target].allowance)
        for start in range(0, len(targets), stride)
    }
    free = replayer.subject.glance.values if carried else {}
    return [
        Point(
            whole.place_of(own),
            repr(graph.producer[own]),
            _figure(readings[own, theirs].error),
            _figure(readings[own, theirs].allowance),
            readings[own, theirs].agrees,
            _figure(_sampled_error(replayer.values[theirs], free[own])) if own in free else None,
        )
        for own, theirs in targets
        if (own, theirs) in shown
    ]


def _sampled_error(expected: Value, actual: Value) -> float:
    if isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray) and expected.shape == actual.shape:
        expected, actual = sample(expected, _SAMPLED), sample(actual, _SAMPLED)
    return relative_error({"": expected}, {"": actual})


def _figure(number: float) -> float | None:
    return float(f"{number:.3g}") if math.isfinite(number) else None
