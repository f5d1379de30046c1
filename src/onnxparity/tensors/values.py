"""ONNX values as numpy arrays, lists and dicts, and the types that describe them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, TypeAlias, TypeGuard

import ml_dtypes
import numpy as np
import numpy.typing as npt

from onnxparity import policy
from onnxparity.tensors.float16 import CONVERSIONS
from onnxparity.tensors.plain import array_of

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Value: TypeAlias = Any
"""A tensor is an array, a sequence a list, a map a dict, and an absent optional None."""
Values: TypeAlias = dict[str, Value]
Dim: TypeAlias = int | str | None

_MASK_LEVEL = 1e4
_CHUNK = 1 << 16
_WORTH_CONVERTING = 1 << 12
"""On fewer elements than this, numpy's single call beats the several of our own float16 conversions."""


@dataclass(frozen=True)
class Spec:
    """A declared input or output. Whatever the side leaves unsaid is None."""

    dtype: DType | None = None
    shape: tuple[Dim, ...] | None = None
    kind: str = "tensor"

    def __str__(self) -> str:
        dtype = "?" if self.dtype is None else type_name(self.dtype)
        shape = "" if self.shape is None else f"[{', '.join('?' if dim is None else str(dim) for dim in self.shape)}]"
        return f"{dtype}{shape}" if self.kind == "tensor" else self.kind

    @classmethod
    def of(cls, value: Value) -> "Spec":
        if isinstance(value, np.ndarray):
            return cls(value.dtype, value.shape)
        return cls(kind="optional" if value is None else "map" if isinstance(value, dict) else "sequence")


@cache
def type_name(dtype: DType) -> str:
    return "string" if is_text(dtype) else dtype.name


def is_text(dtype: DType) -> bool:
    return dtype.kind in "OUS"


@cache
def is_float(dtype: DType | None) -> bool:
    return dtype is not None and dtype.name.startswith(("float", "bfloat"))


@cache
def is_integer(dtype: DType | None) -> bool:
    return dtype is not None and dtype.name.startswith(("int", "uint"))


def holds_floats(value: Value) -> TypeGuard[Array]:
    return isinstance(value, np.ndarray) and is_float(value.dtype)


@cache
def rounding_step(dtype: DType) -> float:
    """The relative distance between neighbouring values of a float type."""
    return float(ml_dtypes.finfo(dtype).eps)


@cache
def float_range(dtype: DType) -> tuple[float, float]:
    """The smallest and the largest magnitude of a float type, subnormals included."""
    info = ml_dtypes.finfo(dtype)
    return float(info.smallest_subnormal), float(info.max)


def cast(array: Array, dtype: DType) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        if array.size >= _WORTH_CONVERTING and (conversion := CONVERSIONS.get((array.dtype, dtype))):
            return in_chunks(conversion, array)
        return array.astype(dtype, copy=False)


def widened(array: Array) -> Array:
    """The same numbers in a type that numpy computes with quickly."""
    return array if array.dtype.char in "fdFD" else cast(array, np.dtype(np.float32))


def precise(array: Array) -> Array:
    """The same numbers in a type in which differences and squares neither round nor overflow."""
    return cast(array, np.dtype(np.complex128 if array.dtype.kind == "c" else np.float64))


def sample(array: Array, size: int) -> Array:
    """Elements from all over the array, at places that depend only on its size."""
    flat = array.reshape(-1)
    if flat.size <= size:
        return flat
    return flat[_places(size, flat.size)]


@lru_cache(maxsize=64)
def _places(count: int, size: int) -> Array:
    # Steps of the golden ratio never fall in line with an axis, as a fixed stride would.
    return (np.arange(count) * 0.6180339887498949 % 1 * size).astype(np.intp)


def typical_magnitude(array: Array) -> float:
    """The mean size of the elements, without sentinels and the huge negatives that attention masks add."""
    numbers = cast(sample(array, 4096), np.dtype(np.float64))
    ordinary = np.abs(numbers[np.isfinite(numbers) & (numbers > -_MASK_LEVEL / 2)])
    return float(ordinary[without_sentinels(ordinary)].mean()) if ordinary.size else 0.0


def without_sentinels(numbers: Array) -> Array:
    """Which of these finite numbers are ordinary. The others dwarf them all, as the fill value of a mask does."""
    sizes = np.abs(numbers)
    large = np.unique(sizes[sizes >= policy.SENTINEL_SIZE])
    if large.size:
        below = np.append(sizes[sizes < policy.SENTINEL_SIZE].max(initial=0), large[:-1])
        for least in large[(below > 0) & (large / policy.SENTINEL_GAP >= below)]:
            levels = np.round(np.log(large[large >= least]) / policy.SENTINEL_MATCH)
            if np.unique(levels).size <= policy.SENTINEL_LEVELS:
                return np.asarray(sizes < least)
    return np.ones(sizes.shape, bool)


def same_bits(first: Array, second: Array) -> bool:
    """Equality in which a NaN equals a NaN."""
    if first.shape != second.shape or type_name(first.dtype) != type_name(second.dtype):
        return False
    return all(
        np.array_equal(one, other)
        or (is_float(one.dtype) and np.array_equal(widened(one), widened(other), equal_nan=True))
        for one, other in chunks(first, second)
    )


def has_nan(values: Mapping[str, Value]) -> bool:
    return any(is_float(array.dtype) and np.isnan(widened(array)).any() for array in flatten(values).values())


def is_finite(values: Mapping[str, Value]) -> bool:
    return all(np.isfinite(widened(array)).all() for array in flatten(values).values() if is_float(array.dtype))


def flatten(values: Mapping[str, Value]) -> dict[str, Array]:
    """Only arrays: a sequence `s` gives `s/0`, `s/1`...; a map `m` gives `m/keys` and `m/values`."""
    return {path: array for name, value in values.items() for path, array in _leaves(name, value)}


def _leaves(name: str, value: Value) -> Iterator[tuple[str, Array]]:
    if isinstance(value, np.ndarray):
        yield name, value
    elif isinstance(value, dict):
        keys = sorted(value)
        items = array_of([value[key] for key in keys])
        yield f"{name}/keys", array_of(keys)
        # Runtimes hand out a map's float32 values as Python floats.
        yield f"{name}/values", items.astype(np.float32) if items.dtype == np.float64 else items
    elif value:
        for index, item in enumerate(value):
            yield from _leaves(f"{name}/{index}", item)
    else:
        yield name, np.empty(0, np.float32)


def signature(specs: dict[str, Spec]) -> str:
    return ", ".join(f"{name} {spec}" for name, spec in specs.items()) or "nothing"


def chunks(*arrays: Array) -> Iterator[tuple[Array, ...]]:
    """Yield like pieces of arrays of one size, flat. Work on those takes little memory, and stays in the cache."""
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, max(flat[0].size, 1), _CHUNK):
        yield tuple(array[start : start + _CHUNK] for array in flat)


def in_chunks(function: Callable[..., Array], *arrays: Array) -> Array:
    """Apply an elementwise function to arrays of one shape, a piece at a time."""
    result, start = None, 0
    for pieces in chunks(*arrays):
        part = function(*pieces)
        result = np.empty(arrays[0].size, part.dtype) if result is None else result
        result[start : (start := start + part.size)] = part
    assert result is not None
    return result.reshape(arrays[0].shape)


def agreement(first: Sequence[Dim], second: Sequence[Dim]) -> int:
    """Count the axes that two shapes fix at one size; -1 if no array has both shapes."""
    fixed = [(one, other) for one, other in zip(first, second, strict=False) if type(one) is type(other) is int]
    return len(fixed) if len(first) == len(second) and all(one == other for one, other in fixed) else -1
