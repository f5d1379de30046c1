"""How far apart two values are: plainly, and beside their signal, without the sentinels and padding that drown it."""

import math
from functools import reduce

import numpy as np

from onnxparity import policy
from onnxparity.findings import Signal
from onnxparity.tensors.values import (
    Array,
    Values,
    cast,
    chunks,
    flatten,
    in_chunks,
    is_float,
    is_text,
    precise,
    rounding_step,
    same_bits,
    sample,
    typical_magnitude,
    widened,
    without_sentinels,
)

_NO_DATA = 1e9
"""A value this large, that dwarfs all the others, is a fill even where it stands alone."""
_ENOUGH = 1 << 15
"""Elements that give a spread to within a few percent, even where most of them are zero."""


def identical(first: Values, second: Values) -> bool:
    one, other = flatten(first), flatten(second)
    return one.keys() == other.keys() and all(same_bits(array, other[name]) for name, array in one.items())


def plain_tolerance(step: float) -> float:
    """Give the relative error up to which values are plainly close, for a type with this rounding step.

    A narrow type's step is large, and its faults hide just above it, so it gets only one.
    """
    # 1e-5 lies between the steps of float32 and float16.
    return step * (policy.PLAIN_STEPS if step < 1e-5 else 1)


def plainly_close(expected: Array, actual: Array, step: float = 0.0) -> bool:
    """Say whether every element is within a few rounding steps of the tensor's own scale.

    Small elements must be roughly right in relative terms too, since a Log or a Div may read them.
    """
    if same_bits(expected, actual):
        return True
    if expected.shape != actual.shape or not (is_float(expected.dtype) and is_float(actual.dtype)):
        return False
    step = max(step, rounding_step(expected.dtype), rounding_step(actual.dtype))
    tolerance, typical, strays = plain_tolerance(step), typical_magnitude(expected), 0
    for one, other in chunks(expected, actual):
        with np.errstate(all="ignore"):
            size, error = np.abs(widened(one)), np.abs(widened(other) - widened(one))
            # The typical magnitude is added, since a small element may be what is left of a sum of larger ones.
            if not (error <= tolerance * (size + 2 * typical)).all():
                return False
            strays += int(np.count_nonzero(error > 0.25 * size))
    return strays <= policy.PLAIN_STRAYS * expected.size


def relative_error(expected: Values, actual: Values) -> float:
    """Give the worst value's error relative to its scale: the root mean square or a tenth of the peak, if larger."""
    one, other = flatten(expected), flatten(actual)
    if one.keys() != other.keys():
        return np.inf
    return max((_relative_error(array, other[name]) for name, array in one.items()), default=0.0)


def _relative_error(expected: Array, actual: Array) -> float:
    if same_bits(expected, actual) or (expected.shape == actual.shape and not expected.size):
        return 0.0
    if expected.shape != actual.shape or not (is_float(expected.dtype) and is_float(actual.dtype)):
        return np.inf
    typical = typical_magnitude(expected)
    with np.errstate(all="ignore"):
        error = in_chunks(lambda one, other: in_units(one, other, np.abs(widened(one)) + typical), expected, actual)
    peak = float(error.max())
    # Past 1e9 the squares could overflow. A tenth of the peak keeps one wrong element of many from vanishing.
    return peak if peak > 1e9 else max(float(np.linalg.norm(error.reshape(-1)) / np.sqrt(error.size)), peak / 10)


def in_units(expected: Array, actual: Array, unit: Array) -> Array:
    """Give each element's error over its unit: zero for like NaNs or infinities, and infinite for one on one side."""
    one, other = widened(expected), widened(actual)
    with np.errstate(all="ignore"):
        error = np.asarray(np.abs(other - one) / unit)
    if np.isfinite(error).all():
        return error
    same = (one == other) | (np.isnan(one) & np.isnan(other))
    return np.where(same, 0, np.nan_to_num(error, nan=np.inf, posinf=np.inf))


def norm_of_difference(first: Values, second: Values) -> dict[str, float]:
    """Give the length of each value's difference. A mismatch that is no number counts as infinite."""
    one, other = flatten(first), flatten(second)
    return {name: length_of_difference(array, other[name]) if name in other else np.inf for name, array in one.items()}


def length_of_difference(first: Array, second: Array) -> float:
    """Give the Euclidean length of the difference; infinite for another shape, or a NaN on one side."""
    if first.shape != second.shape:
        return np.inf
    if is_text(first.dtype) or is_text(second.dtype) or first.dtype.kind == "c":
        return float(np.sqrt(np.count_nonzero(first != second)))
    return math.hypot(*(_length_of_difference(*parts) for parts in chunks(first, second)))


def _length_of_difference(first: Array, second: Array) -> float:
    one, other = cast(first, np.dtype(np.float64)), cast(second, np.dtype(np.float64))
    with np.errstate(all="ignore"):
        error = np.where((one == other) | (np.isnan(one) & np.isnan(other)), 0, other - one)
        return float(np.nan_to_num(np.linalg.norm(error.reshape(-1)), nan=np.inf, posinf=np.inf))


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
        error = other - one
        sums = (float(each.sum()) for each in (np.square(one - mean), np.square(error), one * error))
        return Signal(one.size, mean, *sums)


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
        # A mask's fill is one negative number in many places, unless scores were added to it. Any other is data.
        is_masked, is_huge = is_fill & (ours < 0), np.abs(ours) >= _NO_DATA
        is_repeated = np.unique(ours[is_masked & ~is_huge], return_counts=True)[1].min(initial=2) > 1
        is_fill &= is_huge | (is_masked & (is_repeated or are_scores))
        if ours.ndim > 1 and len(ours) > 1:  # so is a column of times, which varies from row to row
            is_fill &= ~((is_fill & (ours > 0)).all(axis=0) & (np.ptp(ours, axis=0) > 0))
        counted &= ~is_fill
    return np.asarray(counted)
