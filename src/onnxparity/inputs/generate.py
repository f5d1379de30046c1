"""Inputs made from a signature, for a user who has none."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.inputs.roles import Key, Keys, Roles, drawn, every_other, placed
from onnxparity.limits import MAX_GENERATED_BYTES
from onnxparity.tensors.values import Array, Dim, Spec, Value, Values, cast, holds_floats, is_float, is_integer, is_text
from onnxparity.wording import listing, quoted

_WORDS = np.array(["the", "cat", "Sat", "on", "a", "mat", "42", "naïve"], object)
MAP_ENTRIES = 64
"""Keys in a generated map: a row of features names few of a large vocabulary."""


@dataclass(frozen=True)
class Hints:
    """What `--dim`, `--shape` and `--range` say."""

    dims: Mapping[str, int] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    def check(self, specs: dict[str, Spec]) -> None:
        """Raise `UsageError` for a hint that names no input or axis, or has an impossible size or range."""
        if unknown := [name for name in (*self.shapes, *self.ranges) if name not in specs]:
            raise UsageError(f"there is no input {quoted(unknown)}, only {quoted(specs)}")
        axes = dict.fromkeys(term for spec in specs.values() for dim in spec.shape or () for term in axis_terms(dim))
        if unknown := [name for name in self.dims if name not in axes]:
            raise UsageError(f"there is no axis {quoted(unknown)}; the named axes are: {quoted(axes)}")
        if any(size < 0 for size in (*self.dims.values(), *(size for shape in self.shapes.values() for size in shape))):
            raise UsageError("a size cannot be negative")
        for name, (low, high) in self.ranges.items():
            if not -math.inf < low <= high < math.inf:
                raise UsageError(f'the range of "{name}" should go from a finite number to a larger one')


@dataclass(frozen=True)
class _Guess:
    """Sizes and integers for whatever neither the model nor the user fixes."""

    batch: int
    length: int
    image: int
    integers: tuple[int, int] = (0, 7)
    floats: tuple[float, float] | None = None
    """The range of floats. Without one, they are drawn from a normal distribution."""


# A signature does not say which sizes work, so these are tried in turn until the sides take one.
_GUESSES = (
    _Guess(2, 16, 64),
    _Guess(1, 1, 224, (1, 1)),
    _Guess(1, 128, 256, (0, 1)),
    _Guess(2, 16, 32, (0, 0), (1, 2)),
    _Guess(1, 3000, 32, (1, 1)),
)


def generate(specs: dict[str, Spec], roles: Roles, hints: Hints, seed: int) -> Iterator[Values]:
    """Yield ever more cautious attempts at one valid sample."""
    hints.check(specs)
    for attempt, guess in enumerate(_GUESSES):
        rng = np.random.default_rng(seed)
        shapes = _shapes(specs, roles, hints, guess)
        needed = sum(math.prod(shapes[name]) * (spec.dtype or np.dtype("f4")).itemsize for name, spec in specs.items())
        if needed <= MAX_GENERATED_BYTES:
            yield {name: _value(name, spec, shapes[name], roles, hints, guess, rng) for name, spec in specs.items()}
        elif attempt == 0:
            raise UsageError(
                f"the inputs would take {needed / 2**30:,.1f} GiB, past the limit of {MAX_GENERATED_BYTES >> 30}: "
                "choose smaller sizes with --dim or --shape, or pass --inputs"
            )


def as_pixels(sample: Values, roles: Roles, hints: Hints, seed: int) -> Iterator[Values]:
    """Yield the sample with the floats that nothing bounds drawn from 0..1, and then from 0..255."""
    bounded = {*hints.ranges, *roles.calibrated, *roles.keys}
    floats = {name: value for name, value in sample.items() if holds_floats(value) and "mask" not in name.lower()}
    free, rng = {name: value for name, value in floats.items() if name not in bounded}, np.random.default_rng(seed)
    for white in (1, 255) if free else ():
        yield sample | {name: cast(rng.uniform(0, white, each.shape), each.dtype) for name, each in free.items()}


def axis_terms(dim: Dim) -> list[str]:
    """List the names in an axis such as `past_length + length`."""
    return [term.strip() for term in dim.split("+") if not term.strip().isdecimal()] if isinstance(dim, str) else []


def axis_size(dim: str, sizes: Mapping[str, int]) -> int:
    return sum(int(term) if term.strip().isdecimal() else sizes[term.strip()] for term in dim.split("+"))


def is_batch_name(dim: Dim) -> bool:
    return isinstance(dim, str) and ("batch" in dim.lower() or dim.lower() in ("n", "b", "bs"))


def _shapes(specs: dict[str, Spec], roles: Roles, hints: Hints, guess: _Guess) -> dict[str, tuple[int, ...]]:
    def default(name: str, axis: int, rank: int) -> int:
        if axis == 0 and rank > 1:
            return guess.batch
        if axis == 1 and name in roles.channels:
            return roles.channels[name]
        return guess.image if rank == 4 and name in roles.channels else guess.length

    sizes = dict(hints.dims)
    for name, shape in hints.shapes.items():
        sizes |= {dim: size for dim, size in zip(specs[name].shape or (), shape, strict=False) if isinstance(dim, str)}
    for name, spec in specs.items():
        for axis, dim in enumerate(spec.shape or ()):
            for term in axis_terms(dim):
                guessed = guess.batch if "batch" in term.lower() else default(name, axis, len(spec.shape or ()))
                sizes.setdefault(term, guessed)
    if "total_sequence_length" not in hints.dims and {"past_sequence_length", "sequence_length"} <= sizes.keys():
        sizes["total_sequence_length"] = sizes["past_sequence_length"] + sizes["sequence_length"]

    def size(name: str, axis: int, shape: tuple[Dim, ...]) -> int:
        dim = shape[axis]
        return dim if isinstance(dim, int) else axis_size(dim, sizes) if dim else default(name, axis, len(shape))

    shapeless = [name for name, spec in specs.items() if spec.shape is None and spec.kind == "tensor"]
    if unknown := [name for name in shapeless if name not in hints.shapes]:
        raise UsageError(f"the model does not give the rank of {quoted(unknown)}: pass --shape or --inputs")
    declared = {name: (guess.length,) if spec.shape is None else spec.shape for name, spec in specs.items()}
    return {
        name: tuple(hints.shapes.get(name) or (size(name, axis, shape) for axis in range(len(shape))))
        for name, shape in declared.items()
    }


def _value(
    name: str, spec: Spec, shape: tuple[int, ...], roles: Roles, hints: Hints, guess: _Guess, rng: np.random.Generator
) -> Value:
    dtype = spec.dtype
    if spec.kind == "map" and name in roles.keys:
        chosen = _first_keys(roles.keys[name][None], MAP_ENTRIES, guess, rng)
        return {key: float(np.float32(rng.standard_normal())) for key in chosen}
    if dtype is None or spec.kind not in ("tensor", "sequence", "optional"):
        raise UsageError(f'cannot generate "{name}", which is a {spec}: pass --inputs')
    array: Array
    if is_text(dtype):
        array = np.asarray(rng.choice(_WORDS, shape), object)
    elif name in hints.ranges:
        array = _within(name, hints.ranges[name], shape, is_float(dtype), rng)
    elif "mask" in name.lower() or dtype == np.bool_:
        array = _padding_mask(shape)
    elif name in roles.calibrated and name not in roles.index_limits:
        calibrated = roles.calibrated[name]
        array = calibrated.clip(calibrated.draw(shape, rng), whole=is_integer(dtype))
    elif is_float(dtype) and guess.floats:
        array = _within(name, guess.floats, shape, True, rng)
    elif is_float(dtype) or dtype.kind == "c":
        array = np.asarray(rng.standard_normal(shape, np.float32))
    elif name in roles.index_limits:
        array = np.asarray(rng.integers(0, roles.index_limits[name], shape))
    else:
        low, high = (0, 255) if dtype == np.uint8 and len(shape) > 2 else guess.integers
        array = np.asarray(rng.integers(low, high, shape, endpoint=True))
    array = cast(array, dtype)
    for columns, keys in roles.keys.get(name, {}).items() if is_text(dtype) or name not in hints.ranges else ():
        if keys.closed or is_text(dtype):
            array = placed(array, columns, _first_keys(keys, array.size, guess, rng))
        elif (
            guess is _GUESSES[0] and is_integer(dtype) and name not in roles.index_limits and "mask" not in name.lower()
        ):
            array = placed(array, columns, _first_keys(keys, array.size, guess, rng), every_other(shape, columns))
    return [array] if spec.kind == "sequence" else array


def _first_keys(keys: Keys, count: int, guess: _Guess, rng: np.random.Generator) -> list[Key]:
    """Choose the keys for a generated sample.

    Those in which the sides differ come first, but not on later guesses: an encoder may have refused them.
    """
    if guess is not _GUESSES[0]:
        return drawn(keys.shared() or list(next(iter(keys.sides.values()))), count, rng)
    differing = [key for group in keys.differing() for key in group]
    return [*differing, *drawn(keys.union(), count, rng)][:count]


def _within(
    name: str, bounds: tuple[float, float], shape: tuple[int, ...], floats: bool, rng: np.random.Generator
) -> Array:
    if floats:
        return np.asarray(rng.uniform(*bounds, shape))
    low, high = math.ceil(bounds[0]), math.floor(bounds[1])
    if not -(2**63) <= low <= high < 2**63:
        raise UsageError(f'"{name}" holds integers, and none of them fits between {listing(bounds)}')
    return np.asarray(rng.integers(low, high, shape, endpoint=True))


def _padding_mask(shape: tuple[int, ...]) -> Array:
    """Make a mask of ones with the last quarter of the last row padded, as in a real batch."""
    mask = np.ones(shape, np.int8)
    if len(shape) > 1 and shape[0] > 1 and shape[-1] >= 4:
        mask[-1, ..., -(shape[-1] // 4) :] = 0
    return mask
