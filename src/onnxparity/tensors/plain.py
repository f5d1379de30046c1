"""Python's own numbers as arrays. Workers import this, so it keeps to Python 3.8."""

from __future__ import annotations

from typing import Any

import numpy as np


def array_of(value: Any) -> Any:
    """Copy a value into an array. Python's integers become int64, where numpy 1 on Windows would take int32."""
    array, first = np.array(value), value
    while isinstance(first, (list, tuple)) and first:
        first = first[0]
    return array.astype(np.int64) if array.dtype == np.int32 and isinstance(first, int) else array
