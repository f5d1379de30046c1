"""The signal of an array, without the sentinels and the padding that would drown it."""

from functools import reduce

import numpy as np

from onnxparity import policy
from onnxparity.signals import Signal
from onnxparity.tensors.values import (
    Array,
    chunks,
    is_float,
    precise,
    sample,
    widened,
    without_sentinels,
)

_NO_DATA = 1e9
"""A value this large, that dwarfs all the others, is a fill even where it stands alone."""
_ENOUGH = 1 << 15
"""Elements that give a spread to within a few percent, even where most of them are zero."""


def signal_of(expected: Array, actual: Array, padding: Array | None = None) -> Signal:
    """Measure the signal and the error, leaving out sentinels, what is not finite, and padding."""
    counted = np.broadcast_to(~is_padding(expected.shape, padding), expected.shape)
    # A sentinel is told by all the other values, so an array that may hold one is taken whole.
    if any((np.abs(widened(part)) >= policy.SENTINEL_SIZE).any() for (part,) in chunks(expected)):
        return _signal(expected, actual, counted)
    return reduce(Signal.__add__, (_signal(*parts) for parts in chunks(expected, actual, counted)))


def _signal(expected: Array, actual: Array, counted: Array) -> Signal:
    one, other = precise(expected), precise(actual)
    kept = np.isfinite(one) & np.isfinite(other) & counted
    one, other = one[kept], other[kept]
    with np.errstate(over="ignore", invalid="ignore"):
        kept = without_sentinels(one) | (np.abs(other - one) > policy.SENTINEL_MATCH * np.abs(one))
        one, other = one[kept].view(np.float64), other[kept].view(np.float64)
        mean = float(one.mean()) if one.size else 0.0
        return Signal(one.size, mean, float(np.square(one - mean).sum()), float(np.square(other - one).sum()))


def signals_of(expected: dict[str, Array], actual: dict[str, Array], padding: Array | None) -> dict[str, Signal]:
    """Measure the signal and the error of each float value that has one shape on both sides."""
    pairs = ((name, array, actual[name]) for name, array in expected.items() if name in actual)
    return {name: signal_of(one, other, padding) for name, one, other in pairs if are_comparable(one, other)}


def are_comparable(first: Array, second: Array) -> bool:
    kinds = {"c" if array.dtype.kind == "c" else is_float(array.dtype) for array in (first, second)}
    return first.shape == second.shape and kinds in ({True}, {"c"})


def spread_of(array: Array) -> float:
    """Estimate an array's spread from a sample of its elements."""
    return signal_of(part := sample(array, _ENOUGH), part).spread


def is_padding(shape: tuple[int, ...], padding: Array | None) -> Array:
    """Spread the padding of a sample's tokens over a value of this shape. The result broadcasts to the shape."""
    if padding is None or shape[:2] != padding.shape:
        return np.array(False)
    return padding.reshape(padding.shape + (1,) * (len(shape) - 2))


def carrying_signal(expected: Array, actual: Array, padding: Array | None, *, are_scores: bool) -> Array:
    """Mark the elements that are finite on both sides, and neither padding nor a sentinel that both sides share."""
    ours, theirs = widened(expected), widened(actual)
    counted = np.isfinite(ours) & np.isfinite(theirs) & ~is_padding(expected.shape, padding)
    if (np.abs(ours[counted]) >= policy.SENTINEL_SIZE).any():
        ours = np.where(counted, ours, 0)
        with np.errstate(over="ignore", invalid="ignore"):
            is_fill = ~without_sentinels(ours) & (np.abs(theirs - ours) <= policy.SENTINEL_MATCH * np.abs(ours))
        # A fill is one number in many places, unless scores were added to it. Any other large value is data.
        if np.unique(ours[is_fill & (np.abs(ours) < _NO_DATA)], return_counts=True)[1].min(initial=2) < 2:
            is_fill &= (np.abs(ours) >= _NO_DATA) | ((ours < 0) & are_scores)
        if ours.ndim > 1 and len(ours) > 1:  # nor is a column of prices or times, which varies from row to row
            is_fill &= ~((is_fill & (ours > 0)).all(axis=0) & (np.ptp(ours, axis=0) > 0))
        counted &= ~is_fill
    return np.asarray(counted)
