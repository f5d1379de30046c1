"""Whether a stored weight is what correct rounding makes of the original."""

from dataclasses import dataclass

import numpy as np

from onnxparity import policy
from onnxparity.graph import Constant
from onnxparity.graph.codes import Codes, fitting_steps
from onnxparity.graph.likeness import is_narrowed
from onnxparity.tensors.values import Array, chunks, float_range, is_float, same_bits, widened

_PIECE = 1 << 16
"""Elements that are decoded at once. The arithmetic on so few stays in the cache."""
_FLOAT32_SLACK = 1e-6
"""Of a weight's size. Float32 cannot hold each step of a 32-bit bias."""


@dataclass(frozen=True)
class Weight:
    """A constant, as an operation reads it."""

    name: str
    """In the user's graph."""
    stored: Constant | Codes
    is_turned: bool = False
    """Whether it is a matrix that is read transposed."""


def is_rounding_of(original: Weight, weight: Weight, *, is_rectified: bool = False) -> bool:
    """Say whether a weight is the original, or that in a narrower float type, or the nearest on its grid.

    `is_rectified` says that it is a bias, and that a Relu follows.
    """
    if isinstance(original.stored, Codes):
        return False
    is_turned, stored = original.is_turned != weight.is_turned, weight.stored
    if stored.shape != original.stored.shape[:: -1 if is_turned else 1]:
        return False
    wanted = original.stored.array().T if is_turned else original.stored.array()
    if isinstance(stored, Codes):
        return is_float(wanted.dtype) and _is_nearest(wanted, stored, is_rectified)
    if stored.dtype == wanted.dtype:
        return same_bits(wanted, stored.array())
    if not (is_float(stored.dtype) and stored.dtype.itemsize > 1):
        return False
    largest = float_range(stored.dtype)[1]  # to clamp what the type can hold is no rounding
    return all(is_narrowed(*each, clamped_from=largest) for each in chunks(wanted, stored.array()))


def _is_nearest(wanted: Array, codes: Codes, is_rectified: bool) -> bool:
    is_bias, further, groups = codes.integers.dtype == np.int32, 0, []
    try:
        for part, values, step in codes.pieces(_PIECE):
            original = widened(wanted[part])
            error = np.abs(values - original)
            if is_bias:
                # No sum of products outweighs a bias that int32 cannot hold, so a Relu gives zeros with either.
                is_dead = is_rectified & (codes.integers.array()[part] == np.iinfo(np.int32).min) & (original < values)
                error = np.where(is_dead, 0, error)
                step = step + _FLOAT32_SLACK * np.abs(original)
            if not (is_nearest := error <= policy.NEAREST * step).all():
                further += is_nearest.size - np.count_nonzero(is_nearest)
                if not (error <= 2 * policy.NEAREST * step).all():
                    return False
            if values.ndim > 1 and not is_bias:
                groups.append(_by_scale(codes, np.abs(values), step, error))
    except ValueError:  # the scales do not fit the integers, or there are none
        return False
    if groups:
        peaks, steps, errors = np.hstack(groups)
        held_to = fitting_steps(peaks, steps)
        if (errors > held_to)[held_to < steps].any():
            return False
    return bool(further <= policy.AT_THE_SHORT_END * wanted.size)


def _by_scale(codes: Codes, *arrays: Array) -> Array:
    """Give each array's largest element in each block or, without blocks, in each channel."""
    if not codes.block:
        others = tuple(axis for axis in range(arrays[0].ndim) if axis != codes.channel_axis)
        return np.stack([each.max(others) for each in arrays])
    starts = np.arange(0, arrays[0].shape[codes.axis], codes.block)
    return np.stack([np.maximum.reduceat(each, starts, codes.axis).ravel() for each in arrays])
