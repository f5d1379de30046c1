"""The signal of an array, without the sentinels and the padding that would drown it."""

from functools import reduce

import numpy as np

from onnxparity import policy
from onnxparity.signals import Signal
from onnxparity.tensors.values import (
    Array,
    Values,
    chunks,
    is_float,
    is_text,
    precise,
    sample,
    widened,
    without_sentinels,
)

_ENOUGH = 1 << 15
"""Elements that give a spread to within a few percent, even where most of them are zero."""


def signal_of(expected: Array, actual: Array, inputs: Values | None = None) -> Signal:
    """Measure the signal and the error, leaving out sentinels, what is not finite, and what a mask turns off."""
    counted = np.broadcast_to(~padding(expected.shape, inputs or {}), expected.shape)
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


def signals_of(expected: dict[str, Array], actual: dict[str, Array], inputs: Values) -> dict[str, Signal]:
    """Measure the signal and the error of each float value that has one shape on both sides."""
    pairs = ((name, array, actual[name]) for name, array in expected.items() if name in actual)
    return {name: signal_of(one, other, inputs) for name, one, other in pairs if _are_comparable(one, other)}


def _are_comparable(first: Array, second: Array) -> bool:
    kinds = {"c" if array.dtype.kind == "c" else is_float(array.dtype) for array in (first, second)}
    return first.shape == second.shape and kinds in ({True}, {"c"})


def spread_of(array: Array) -> float:
    """Estimate an array's spread from a sample of its elements."""
    return signal_of(part := sample(array, _ENOUGH), part).spread


def padding(shape: tuple[int, ...], inputs: Values) -> Array:
    """Mark the positions of a value of this shape that an input mask turns off. The result broadcasts to the shape."""
    for name, mask in inputs.items():
        if "mask" not in name.lower() or not isinstance(mask, np.ndarray) or mask.ndim != 2 or is_text(mask.dtype):
            continue
        if len(shape) < 2 or shape[0] != len(mask) or not np.isin(precise(mask), (0, 1)).all():
            continue
        # A decoder's mask covers its cache too, and its outputs only the newest positions.
        is_cached = len(shape) == 3 and 0 < shape[1] < mask.shape[1] and any("past" in other for other in inputs)
        if shape[1] == mask.shape[1] or is_cached:
            # In PyTorch's key_padding_mask it is the ones that mark padding.
            is_off = precise(mask[:, -shape[1] :]) == ("padding_mask" in name.lower())
            if not is_off.all():
                return is_off.reshape(is_off.shape + (1,) * (len(shape) - 2))
    return np.array(False)
