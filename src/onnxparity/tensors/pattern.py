"""The shape of an error: a constant factor, a transposition, the border only, one channel."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from onnxparity.findings import Statement
from onnxparity.report.statement import statement
from onnxparity.tensors.values import Array, precise, sample
from onnxparity.wording import listing

_MOST_RANK = 5
"""The highest rank at which swapped and flipped axes are looked for. It caps the cost of trying each pair."""


def relation(expected: Array, actual: Array, step: float) -> Statement | None:
    """Find a simple law that turns `expected` into `actual`. Both have one shape."""
    # Fewer elements would fit some law by chance. The sample below caps the cost.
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
        return all_zeros()
    if one.any() and explains(one * (factor := float(one @ other / (one @ one)))):
        # Six digits would show a factor this near 1 as 1, or nearly so.
        digits = 6 if abs(factor - 1) > 1e-5 else 12
        return scaled(-1 if abs(factor + 1) < 1e-3 else rounded(factor, digits))
    if explains(one + (shift := float(np.mean(other - one)))):
        return shifted(rounded(shift, 4))
    if expected.ndim <= _MOST_RANK:
        for first, second in itertools.combinations(range(expected.ndim), 2):
            is_square = expected.shape[first] == expected.shape[second]
            if is_square and explains(sample(expected.swapaxes(first, second), 4096)):
                return transposed(first, second)
        for axis in range(expected.ndim):
            if explains(sample(np.flip(expected, axis), 4096)):
                return flipped(axis)
    return None


def whereabouts(wrong: Array) -> str | None:
    """Say where the true elements of a mask lie, if that has a name."""
    if wrong.all() or not wrong.any():
        return None
    if wrong.sum() == 1:
        return at_element(np.argwhere(wrong)[0].tolist())
    axes = range(wrong.ndim)
    hit = [np.flatnonzero(wrong.any(axis=tuple(other for other in axes if other != axis))) for axis in axes]
    # Up to three indices are listed, if each holds over three wrong elements: a few strays always lie at a few indices.
    few = {axis: hit[axis] for axis in axes if len(hit[axis]) <= min(3, wrong.shape[axis] // 2)}
    confined = {axis: indices for axis, indices in few.items() if wrong.sum() > 3 * len(indices)}
    # Several channels that are wrong only at their edges are better told as that. One row or column is not.
    if confined and (max(confined) > 1 or all(len(each) == 1 for each in confined.values()) or not _on_border(wrong)):
        return at_indices(confined)
    for axis in axes:
        first, last = hit[axis][[0, -1]]
        if 3 < len(hit[axis]) == last - first + 1 <= wrong.shape[axis] // 2:
            return in_range(first, last, axis)
    return ON_THE_BORDER if _on_border(wrong) else None


def _on_border(wrong: Array) -> bool:
    """Say whether an image is right but for a frame of up to three elements, as wrong padding leaves it."""
    insides = (wrong[:, :, *[slice(width, -width)] * (wrong.ndim - 2)] for width in (1, 2, 3))
    # A few wrong elements, or a frame that takes up nearly all of the image, would fit by chance.
    is_image = wrong.ndim >= 3 and wrong.sum() > 8
    return bool(is_image and any(inside.size >= wrong.size / 5 and not inside.any() for inside in insides))


def rounded(number: float, digits: int) -> float:
    """Keep some significant digits. A figure that enters a finding's key must not vary with the machine's last bits."""
    return float(f"{number:.{digits}g}")


def fit_channels(inner: Array, outer: Array) -> tuple[Array, Array, float]:
    """Fit a least-squares line to each channel. Give the slopes, the intercepts and the length of what is left."""
    x, y = (np.moveaxis(precise(array), 1, 0).reshape(array.shape[1], -1) for array in (inner, outer))
    dx, dy = x - x.mean(1, keepdims=True), y - y.mean(1, keepdims=True)
    with np.errstate(all="ignore"):
        scale = np.nan_to_num((dx * dy).sum(1) / (dx * dx).sum(1))
        return scale, y.mean(1) - scale * x.mean(1), float(np.linalg.norm(dy - scale[:, None] * dx))


# What the report says

ON_THE_BORDER = "all on the border"


@statement
def all_zeros() -> str:
    return "is all zeros"


@statement
def scaled(factor: float) -> str:
    return "is negated" if factor == -1 else f"is {factor:.12g} times as large"


@statement
def shifted(amount: float) -> str:
    return f"is shifted by {amount:.4g}"


@statement
def transposed(first: int, second: int) -> str:
    return f"has axes {first} and {second} swapped"


@statement
def flipped(axis: int) -> str:
    return f"is reversed along axis {axis}"


def at_element(index: Sequence[int]) -> str:
    return f"at {index}"


def at_indices(by_axis: Mapping[int, Iterable[int]]) -> str:
    return "all at " + listing(f"index {listing(indices)} of axis {axis}" for axis, indices in by_axis.items())


def in_range(first: int, last: int, axis: int) -> str:
    return f"all at indices {first} to {last} of axis {axis}"
