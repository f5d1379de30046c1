"""Conversions to and from float16 that give the same bits as numpy's, without its branches.

Numpy's take twice as long on a Relu's zeros, and 10 to 30 times as long on values that underflow.
A float16 comparison converts every inner value several times.
"""

from typing import Any

import numpy as np
import numpy.typing as npt

_FLOAT16, _FLOAT32 = np.dtype(np.float16), np.dtype(np.float32)
_ALL_VALUES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
_EXPONENT = np.uint32(0x7F800000)
_SMALLEST_NORMAL = np.float32(2.0**-14).view(np.uint32)
_OVERFLOWS = np.float32(2.0**16)
_LOST_BITS = 13


def _from_float16(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    return _ALL_VALUES.take(array.view(np.uint16))


def _to_float16(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    if np.isnan(array).any():
        return array.astype(np.float16)
    size = np.minimum(np.abs(array), _OVERFLOWS)
    octave = np.maximum(size.view(np.uint32) & _EXPONENT, _SMALLEST_NORMAL)
    # A float32 step of this number is a float16 step of `size`, so adding the two rounds as the conversion must.
    coarse = octave + np.uint32(_LOST_BITS << 23)
    bits = (size + coarse.view(np.float32)).view(np.uint32) - coarse
    bits += (octave - _SMALLEST_NORMAL) >> _LOST_BITS
    bits |= array.view(np.uint32) >> 16 & 0x8000
    return bits.astype(np.uint16).view(np.float16)


CONVERSIONS = {(_FLOAT16, _FLOAT32): _from_float16, (_FLOAT32, _FLOAT16): _to_float16}
