"""The shape of an error: a constant factor, a transposition, the border only, one channel."""

import itertools

import numpy as np

from onnxparity.findings import Statement
from onnxparity.report import differences
from onnxparity.tensors.values import Array, sample

_MOST_RANK = 5


def relation(expected: Array, actual: Array, step: float) -> Statement | None:
    """Find a simple law that turns `expected` into `actual`. Both have one shape."""
    if expected.size < 4:
        return None
    one, other = (sample(array, 4096).astype(np.float64) for array in (expected, actual))
    if not (np.isfinite(one).all() and np.isfinite(other).all()):
        return None
    # A law must leave little of the error unexplained, though no less than rounding does.
    error = float(np.linalg.norm(other - one))
    slack = min(max(error / 100, 4 * step * float(np.linalg.norm(other))), error / 4)

    def explains(guess: Array | float) -> bool:
        return error > 0 and float(np.linalg.norm(other - guess)) <= slack

    if not actual.any():
        return differences.all_zeros()
    if one.any() and explains(one * (factor := float(one @ other / (one @ one)))):
        return differences.scaled(
            -1 if abs(factor + 1) < 1e-3 else rounded(factor, 6 if abs(factor - 1) > 1e-5 else 12)
        )
    if explains(one + (shift := float(np.mean(other - one)))):
        return differences.shifted(rounded(shift, 4))
    if expected.ndim <= _MOST_RANK:
        for first, second in itertools.combinations(range(expected.ndim), 2):
            if expected.shape[first] == expected.shape[second] and explains(
                sample(expected.swapaxes(first, second), 4096)
            ):
                return differences.transposed(first, second)
        for axis in range(expected.ndim):
            if explains(sample(np.flip(expected, axis), 4096)):
                return differences.flipped(axis)
    return None


def whereabouts(wrong: Array) -> str | None:
    """Where the true elements of a mask lie, if that has a name."""
    if wrong.all() or not wrong.any():
        return None
    if wrong.sum() == 1:
        return differences.at_element(np.argwhere(wrong)[0].tolist())
    axes = range(wrong.ndim)
    hit = [np.flatnonzero(wrong.any(axis=tuple(other for other in axes if other != axis))) for axis in axes]
    confined = {
        axis: hit[axis]
        for axis in axes
        if len(hit[axis]) <= min(3, wrong.shape[axis] // 2) and wrong.sum() > 3 * len(hit[axis])
    }
    if confined:
        return differences.at_indices(confined)
    for axis in axes:
        first, last = hit[axis][[0, -1]]
        if 3 < len(hit[axis]) == last - first + 1 <= wrong.shape[axis] // 2:
            return differences.in_range(first, last, axis)
    if wrong.ndim >= 3 and wrong.sum() > 8:
        for width in (1, 2, 3):
            inside = wrong[(slice(None), slice(None), *[slice(width, -width)] * (wrong.ndim - 2))]
            if inside.size >= wrong.size / 5 and not inside.any():
                return differences.ON_THE_BORDER
    return None


def rounded(number: float, digits: int) -> float:
    """Keep some significant digits. A figure that enters a finding's key must not vary with the machine's last bits."""
    return float(f"{number:.{digits}g}")
