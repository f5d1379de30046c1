"""Fitting the values that a user gave to the inputs that a model declares."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.tensors.plain import array_of
from onnxparity.tensors.read import positional_name
from onnxparity.tensors.values import (
    Array,
    DType,
    Spec,
    Value,
    Values,
    cast,
    holds_floats,
    is_float,
    is_text,
    signature,
    type_name,
)
from onnxparity.wording import quoted

_MOST_TO_PERMUTE = 7


def bind(
    given: Values, wanted: dict[str, Spec], notes: list[str], widest: Callable[[str], int] | None = None
) -> Values:
    """Give `given` under the wanted names, in the wanted types. Floats keep up to `widest(name)` bytes."""
    try:
        named = _by_name(given, wanted)
        wanted = {name: _widened(spec, named.get(name), widest(name) if widest else 0) for name, spec in wanted.items()}
        return {name: _fitted(name, named.get(name), spec, notes) for name, spec in wanted.items()}
    except UsageError as error:
        have = {name: Spec.of(value) for name, value in given.items()}
        both = f"  the model wants: {signature(wanted)}\n  you gave:        {signature(have)}"
        raise UsageError(f"{error}\n{both}") from None


def _widened(spec: Spec, value: Value, most: int) -> Spec:
    if spec.dtype is None or not (is_float(spec.dtype) and holds_floats(value)):
        return spec
    size = min(value.itemsize, most)
    return replace(spec, dtype=np.dtype(f"f{size}")) if size > spec.dtype.itemsize else spec


def _by_name(given: Values, wanted: dict[str, Spec]) -> Values:
    named = {name: value for name, value in given.items() if name in wanted}
    positions = [positional_name(index) for index in range(len(given))]
    nameless = [given[name] for name in positions if name in given and name not in wanted]
    if unknown := [name for name in given if name not in wanted and name not in positions]:
        raise UsageError(f"no side takes an input {quoted(unknown)}")
    left = [name for name in wanted if name not in named]
    if len(nameless) > len(left):
        raise UsageError("there are more arrays than inputs")
    if missing := [name for name in left[len(nameless) :] if wanted[name].kind != "optional"]:
        raise UsageError(f"nothing was given for {quoted(missing)}")
    left = left[: len(nameless)]
    orders = itertools.permutations(nameless) if len(left) <= _MOST_TO_PERMUTE else [tuple(nameless)]
    fitting = [order for order in orders if all(map(_could_be, order, (wanted[name] for name in left)))]
    if len(fitting) > 1:
        raise UsageError(f"the arrays have no names and fit {quoted(left)} in more than one order: save them by name")
    return named | dict(zip(left, fitting[0] if fitting else nameless, strict=True))


def _could_be(value: Value, spec: Spec) -> bool:
    if not isinstance(value, np.ndarray) or spec.dtype is None:
        return True
    same_kind = is_float(value.dtype) == is_float(spec.dtype) and is_text(value.dtype) == is_text(spec.dtype)
    return same_kind and _shape_problem(value, spec) is None


def _fitted(name: str, value: Value, spec: Spec, notes: list[str]) -> Value:
    if spec.kind == "sequence" and value is not None:
        return [_fitted(name, np.asarray(item), Spec(spec.dtype), notes) for item in value]
    if spec.kind != "tensor" and not isinstance(value, np.ndarray):
        return value
    if not isinstance(value, np.ndarray):
        try:
            value = array_of(value)
        except ValueError:
            raise UsageError(f'the lists of input "{name}" differ in length') from None
        if value.dtype == object:
            raise UsageError(f'input "{name}" is no array, number or string')
    if problem := _shape_problem(value, spec):
        raise UsageError(f'input "{name}" {problem}')
    if spec.dtype is None or value.dtype == spec.dtype:
        return value
    converted = _converted(name, value, spec.dtype)
    if not is_text(spec.dtype):
        told = input_cast(name, type_name(value.dtype), type_name(spec.dtype))
        notes += [told] * (told not in notes)
    return converted


def _shape_problem(array: Array, spec: Spec) -> str | None:
    if spec.shape is None:
        return None
    if array.ndim != len(spec.shape):
        return f"has rank {array.ndim}, not {len(spec.shape)}"
    for axis, (dim, size) in enumerate(zip(spec.shape, array.shape, strict=True)):
        if isinstance(dim, int) and dim != size:
            return f"has size {size} on axis {axis}, not {dim}"
    return None


def _converted(name: str, array: Array, dtype: DType) -> Array:
    problem = f'input "{name}" is {type_name(array.dtype)}, not {type_name(dtype)}'
    if is_text(array.dtype) != is_text(dtype) or (array.dtype.kind == "c" and dtype.kind != "c"):
        raise UsageError(problem)
    converted = cast(array, dtype)
    if is_text(dtype):
        return converted
    if is_float(array.dtype) and is_float(dtype):
        changed = np.isfinite(converted) != np.isfinite(array)
    else:
        changed = (cast(converted, array.dtype) != array) | ((converted < 0) != (array < 0))
    if changed.any():
        raise UsageError(f"{problem}, and a cast would change its value {array[changed].flat[0]}")
    return converted


# What the report says


def input_cast(name: str, given: str, wanted: str) -> str:
    return f'Input "{name}" was cast from {given} to {wanted}.'
