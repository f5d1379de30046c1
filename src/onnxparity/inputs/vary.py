"""Variations on a sample, each aimed at a kind of fault that one example input tends to hide."""

from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from onnxparity.inputs.axes import Axis, dynamic_axes, resized
from onnxparity.inputs.generate import MAP_ENTRIES, Hints
from onnxparity.inputs.roles import Key, Keys, Roles, drawn, every_other, placed
from onnxparity.limits import MAX_GENERATED_BYTES
from onnxparity.tensors.values import (
    Array,
    Spec,
    Values,
    cast,
    float_range,
    is_float,
    is_integer,
    is_text,
    same_bits,
    widened,
)

_SMALL_SAMPLE = 1 << 16
"""Elements. A sample this small is cheap to run at several times its size."""
_MOST_SATURATED = 0.05
"""The share of an input that a variation may push past a calibrated range. More would only test the range's ends."""
_KEY_ROUNDS = 3
"""Samples for each kind of differing key, where one sample cannot hold them all."""
_DIFFERING_KEYS = (
    "keys that only the reference lists",
    "keys that only the candidate lists",
    "keys that the sides map differently",
)


@dataclass(frozen=True)
class Variation:
    """A changed sample, with the words that describe it in a report."""

    description: str
    sample: Values
    axis: Axis | None = None
    extreme: bool = False
    is_scaled: bool = False


Change = Callable[[str, Array], Array]


class Variations:
    """Makes variations of one sample that keep to its inputs' types, ranges and roles."""

    def __init__(
        self, sample: Values, specs: dict[str, Spec], roles: Roles, hints: Hints, seed: int, fixed: Container[str] = ()
    ) -> None:
        """The inputs in `fixed` keep their values."""
        self._sample = sample
        self._axes = dynamic_axes(specs, sample)
        self._limits = roles.index_limits
        self._changed_rows = roles.changed_rows
        self._has_branches = roles.has_branches
        self._ranges = hints.ranges
        self._rng = np.random.default_rng(seed)
        arrays = {name: value for name, value in sample.items() if isinstance(value, np.ndarray) and value.size}
        arrays = {name: array for name, array in arrays.items() if name not in fixed}
        numbers = {name: array for name, array in arrays.items() if is_float(array.dtype) or is_integer(array.dtype)}
        self._flags = [name for name, array in arrays.items() if array.dtype == np.bool_]
        self._flags += [name for name, array in numbers.items() if _is_mask(name, array)]
        self._floats = [name for name in numbers if name not in self._flags and is_float(numbers[name].dtype)]
        self._integers = [name for name in numbers if name not in (*self._flags, *self._floats)]
        self._texts = [name for name, array in arrays.items() if is_text(array.dtype)]
        unbounded = [name for name in self._floats + self._integers if name not in (*hints.ranges, *self._limits)]
        self._calibrated = {name: roles.calibrated[name] for name in unbounded if name in roles.calibrated}
        # Masks are often compared with a constant too, and stay masks.
        self._keys = {
            name: listed
            for name, listed in roles.keys.items()
            if (name in arrays or isinstance(sample.get(name), dict))
            and (name not in self._flags or "mask" not in name.lower())
        }

    def quick(self) -> Iterator[Variation]:
        """Yield ordinary inputs, such as the model's users could well send."""
        numbers = self._floats + self._integers
        yield from self._differing_keys()
        yield from self._with_keys("other listed keys", lambda keys, count: drawn(keys.union(), count, self._rng))
        yield from self._with_keys("a key that no side lists", lambda keys, _: _unlisted(keys))
        yield from self._changed("other values", numbers, self._redrawn)
        yield from self._changed("values 4 times as large", self._floats, self._scaled(4), is_scaled=True)
        yield from self._changed("other masks and flags", self._flags, self._other_mask)
        yield from self._changed("left padding", self._flags, self._left_padded)
        yield from self._changed("exact zeros", self._floats, self._sprinkled(0, share=0.5))
        yield from self._changed("repeated integers", self._integers, self._repeated)
        indices = self._integers + self._flags
        yield from self._changed("the rows in which two tables differ", indices, self._at_changed_rows)
        yield from self._other_sizes()
        yield from self._changed("values a tenth as large", self._floats, self._scaled(0.1), is_scaled=True)
        yield from self._changed("values 10 times as large", self._floats, self._scaled(10), is_scaled=True)
        yield from self._changed("negative integers", self._integers, self._negated)
        for sign, word in ((1, "positive"), (-1, "negative")) if self._has_branches else ():  # an If may test a sum
            yield from self._changed(f"large {word} values", self._floats, self._one_signed(sign), is_scaled=True)
        switches = [name for name in self._flags if self._sample[name].size == 1]
        for name in switches if len(switches) > 1 else ():  # each may choose the branch of an If
            yield from self._changed(f'"{name}" flipped', [name], self._other_mask)

    def other_rows(self) -> Iterator[Values]:
        """Yield samples of the same shape, some with larger values, to stand beside this one in a batch."""
        for scale in (1, 3, 1, 0.5, 2, 1, 1):
            yield self._drawn_again(scale, masks=0.3)

    def alike(self) -> Iterator[Values]:
        """Yield like samples without end. A third of each is drawn again, so a text or an image keeps its form."""
        while True:
            arrays = {name: self._sample[name] for name in self._floats + self._integers}
            yield self._sample | self._typed(
                {
                    name: np.where(self._rng.random(array.shape) < 1 / 3, self._redrawn(name, array), array)
                    for name, array in arrays.items()
                }
            )

    def _drawn_again(self, scale: float, masks: float) -> Values:
        again = {name: self._redrawn(name, self._sample[name]) for name in self._integers}
        again |= {name: self._scaled(scale)(name, self._sample[name]) for name in self._floats}
        changing = [name for name in self._flags if self._rng.random() < masks]
        others = {name: self._other_mask(name, self._sample[name]) for name in changing}
        return self._sample | self._typed(again | others)

    def gentler(self) -> Iterator[Variation]:
        """Yield inputs more like the small example, of small values, that a model is usually exported with."""
        yield from self._changed("values a hundredth as large", self._floats, self._scaled(0.01))
        yield from self._changed("values a tenth as large", self._floats, self._scaled(0.1))
        for axis in self._axes:
            yield from self._resized(axis, [1, 2] if axis.is_batch else [axis.size // 2 or 1, 4, 2 * axis.size])

    def sizes(self) -> Iterator[Variation]:
        """Yield the sample cut short or tiled. Only a size changes, so only a size can be why a side fails."""
        small = sum(np.size(value) for value in self._sample.values()) <= _SMALL_SAMPLE
        for axis in self._axes:
            sizes = [1, axis.size + 1] if axis.is_batch else [2 * axis.size, axis.size // 2 or 1]
            if small and not axis.is_batch:
                # A short axis is also tried much longer, at an odd length, which no usual block size divides.
                sizes += [axis.size + 1, 1, *([4 * axis.size + 3] if axis.size < 32 else [])]
            yield from self._resized(axis, sizes)

    def _other_sizes(self) -> Iterator[Variation]:
        """Yield the same sizes with new values in the new places, since copies would hide that rows are mixed."""
        copied = set()
        for tiled in self.sizes():
            sample = self._filled(tiled.sample)
            yield replace(tiled, sample=sample)
            # Integers may have to keep a form, as offsets do. If the reference rejects them, the size is still tried.
            are_alike = (same_bits(sample[name], tiled.sample[name]) for name in self._integers)
            if tiled.axis not in copied and not all(are_alike):
                copied.add(tiled.axis)
                yield replace(tiled, description=f"{tiled.description}, in copies")

    def _filled(self, tiled: Values) -> Values:
        filled = {}
        for name in self._floats + self._integers + self._texts + self._flags:
            array, given = tiled[name], self._sample[name]
            if array.size > given.size:
                is_new = np.ones(array.shape, bool)
                is_new[tuple(map(slice, given.shape))] = False
                filled[name] = np.where(is_new, self._new_part(name, array), array)
        return tiled | filled

    def _new_part(self, name: str, array: Array) -> Array:
        if name in self._flags and name not in self._keys:
            is_row = array.ndim > 1 and array.shape[-1] == self._sample[name].shape[-1]
            return _right_padded(array) if is_row else array
        if name in self._texts:
            return self._listed_only(name, self._rng.choice(array.reshape(-1), array.shape), always=True)
        if "mask" in name.lower():  # an additive one: at random, it could turn a whole row off
            return array
        if name in self._limits and array.min() == array.max():
            values = self._rng.integers(0, self._limits[name], array.shape)
        else:
            values = self._redrawn(name, array)
        return self._listed_only(name, self._typed({name: self._inside(name, values)})[name], always=True)

    def _differing_keys(self) -> Iterator[Variation]:
        """Yield samples of differing keys, one kind at a time: the reference may reject the candidate's own keys."""
        for kind, description in enumerate(_DIFFERING_KEYS):
            for turn in range(_KEY_ROUNDS):
                yield from self._with_keys(description, partial(_next_differing, kind, turn))

    def _with_keys(self, description: str, choose: Callable[[Keys, int], list[Key]]) -> Iterator[Variation]:
        """Yield the sample with other keys, if that changes it. `choose` gives the keys for so many places."""
        changed: Values = {}
        for name, listed in self._keys.items():
            low, high = self._ranges.get(name, (-np.inf, np.inf))
            for columns, keys in listed.items():
                value = (self._sample | changed)[name]
                if isinstance(value, dict):
                    if chosen := choose(keys, MAP_ENTRIES):
                        changed[name] = value | dict.fromkeys(chosen, 1.0)
                    continue
                where = np.full(value.shape, True) if keys.closed else every_other(value.shape, columns)
                count = int((where if columns is None else where[..., list(columns)]).sum())
                if chosen := [key for key in choose(keys, count) if isinstance(key, str) or low <= key <= high]:
                    with suppress(OverflowError):  # the type has no room for an unlisted key
                        changed[name] = placed(value, columns, chosen, where)
        if any(isinstance(value, dict) or not same_bits(value, self._sample[name]) for name, value in changed.items()):
            yield Variation(description, self._sample | changed)

    def _listed_only(self, name: str, array: Array, *, always: bool = False) -> Array:
        """Put listed keys in the columns that hold categories: in place of unlisted values, or `always`."""
        for columns, keys in self._keys.get(name, {}).items() if name not in self._ranges else ():
            if keys.closed:
                listed = keys.shared() or keys.union()
                where = True if always else ~np.isin(array, listed)
                array = placed(array, columns, drawn(listed, array.size, self._rng), where)
        return array

    def _inside(self, name: str, array: Array) -> Array:
        if name not in self._calibrated:
            return array
        return self._calibrated[name].clip(np.asarray(array), whole=name in self._integers)

    def _saturates(self, name: str, array: Array) -> bool:
        if name not in self._calibrated:
            return False
        outside = self._calibrated[name].share_outside
        return outside(np.asarray(array)) > outside(self._sample[name]) + _MOST_SATURATED

    def _usual(self, changed: dict[str, Array]) -> Values:
        """Fit the changes to what the model expects: inside calibrated ranges, and with listed keys."""
        inside = {name: self._inside(name, each) for name, each in changed.items() if not self._saturates(name, each)}
        return {name: self._listed_only(name, array) for name, array in self._typed(inside).items()}

    def thorough(self) -> Iterator[Variation]:
        """Yield the quick variations, then the extremes, and then new draws without end."""
        yield from self.quick()
        extremes: list[tuple[str, list[str], Change]] = [
            ("huge integers", self._integers, self._huge),
            ("values 1,000 times as large", self._floats, self._scaled(1e3)),
            ("values a millionth as large", self._floats, self._scaled(1e-6)),
            ("all zeros", self._floats + self._integers, lambda _, array: np.zeros_like(array)),
            ("a fully masked row", self._flags, self._masked_row),
            ("a NaN", self._floats, self._sprinkled(np.nan, share=0)),
            ("an infinity", self._floats, self._sprinkled(np.inf, share=0)),
        ]
        for description, names, change in extremes:
            yield from self._changed(description, names, change, extreme=True)
        for axis in self._axes:
            yield from self._resized(axis, [0, 3, 8 * axis.size], extreme=True)
        while self._floats or self._integers:
            scale = float(2 ** self._rng.uniform(-3, 4))
            again = self._drawn_again(scale, masks=0.5)
            changed = self._usual({name: array for name, array in again.items() if array is not self._sample[name]})
            if changed or scale <= 1:  # the louder draws may all saturate
                yield Variation(f"other values, {scale:.2g} times as large", self._sample | changed, is_scaled=True)

    def _resized(self, axis: Axis, sizes: list[int], *, extreme: bool = False) -> Iterator[Variation]:
        weight = sum(self._sample[name].nbytes for name, _ in axis.places)
        for size in dict.fromkeys(sizes):
            if size != axis.size and weight * size <= MAX_GENERATED_BYTES * max(axis.size, 1):
                sample = resized(self._sample, axis, size)
                if size:
                    sample |= {
                        name: _with_a_one_in_each_row(sample[name]) for name in self._flags if self._sample[name].any()
                    }
                yield Variation(f"{axis.name}={size}", sample, axis, extreme)

    def _changed(
        self, description: str, names: list[str], change: Change, *, extreme: bool = False, is_scaled: bool = False
    ) -> Iterator[Variation]:
        changed = (self._typed if extreme else self._usual)({name: change(name, self._sample[name]) for name in names})
        if not all(same_bits(array, self._sample[name]) for name, array in changed.items()):
            yield Variation(description, self._sample | changed, extreme=extreme, is_scaled=is_scaled)

    def _typed(self, changed: dict[str, Array]) -> Values:
        ranges = self._ranges
        within = {name: np.clip(each, *ranges[name]) if name in ranges else each for name, each in changed.items()}
        return {name: cast(np.asarray(array), self._sample[name].dtype) for name, array in within.items()}

    def _redrawn(self, name: str, array: Array) -> Array:
        if not is_float(array.dtype):
            low, high = int(array.min()), int(array.max())
            return self._rng.integers(low, high, array.shape, np.uint64 if high >= 2**63 else np.int64, endpoint=True)
        if name in self._calibrated and self._calibrated[name].low.size > 1:  # each channel has a range of its own
            # A stream of its own: from the same seed, this draw would repeat the generated sample.
            return self._calibrated[name].draw(array.shape, np.random.default_rng(self._rng.integers(2**63)))
        numbers = widened(array)
        finite = numbers[np.isfinite(numbers)]
        if not finite.size or finite.min() == finite.max():
            noise = self._rng.standard_normal(array.shape)
            return np.abs(noise) if (finite > 0).any() else noise
        # Drawn from the given values, and moved a little, so that signs and ranges stay what the model expects.
        chosen = self._rng.choice(finite, array.shape)
        return chosen if _is_whole(finite) else chosen * self._rng.uniform(0.8, 1, array.shape)

    def _scaled(self, factor: float) -> Change:
        def change(name: str, array: Array) -> Array:
            largest = float_range(array.dtype)[1]
            return np.clip(self._redrawn(name, array).astype(np.float64) * factor, -largest, largest)

        return change

    def _one_signed(self, sign: int) -> Change:
        return lambda name, array: sign * np.abs(self._scaled(10)(name, array))

    def _sprinkled(self, value: float, share: float) -> Change:
        def change(_: str, array: Array) -> Array:
            chosen = np.asarray(self._rng.random(array.shape) < share)
            chosen.reshape(-1)[0] = True  # so that every input has one at the same place
            return np.where(chosen, value, widened(array))

        return change

    def _repeated(self, _: str, array: Array) -> Array:
        return np.asarray(self._rng.choice(self._rng.choice(array.reshape(-1), max(array.size // 4, 1)), array.shape))

    def _at_changed_rows(self, name: str, array: Array) -> Array:
        rows = self._changed_rows(name)
        return np.asarray(self._rng.choice(rows, array.shape)) if rows.size else array

    def _negated(self, name: str, array: Array) -> Array:
        if array.dtype.kind != "i":
            return array
        # A negative index counts from the end, so this one still reaches the same row.
        negative = array - self._limits[name] if name in self._limits and array.min() >= 0 else -array
        return np.where(self._rng.random(array.shape) < 0.5, negative, array)

    def _huge(self, name: str, array: Array) -> Array:
        if name in self._limits:
            return np.full_like(array, self._limits[name] - 1)
        # 2**40 is past what int32 holds, and leaves int64 room to compute with.
        high = min(2 ** (8 * array.itemsize - 1) - 1, 2**40)
        return self._rng.integers(high // 2, high, array.shape)

    def _other_mask(self, _: str, array: Array) -> Array:
        if array.size == 1:
            return array == 0
        return _with_a_one_in_each_row(self._rng.random(array.shape) < 0.6)

    def _left_padded(self, _: str, array: Array) -> Array:
        if array.size == 1:
            return array
        return np.broadcast_to(np.arange(array.shape[-1]) >= array.shape[-1] // 2, array.shape).copy()

    def _masked_row(self, _: str, array: Array) -> Array:
        masked = array.copy()
        masked[(0,) * max(array.ndim - 1, 0)] = 0
        return masked


def _next_differing(kind: int, turn: int, keys: Keys, count: int) -> list[Key]:
    return keys.differing()[kind][turn * count : (turn + 1) * count]


def _unlisted(keys: Keys) -> list[Key]:
    """Make a key that no side lists, for which an encoder gives its default."""
    if not keys.closed:
        return []
    last = max(keys.union())
    return [f"{last}?" if isinstance(last, str) else last + 1]


def _right_padded(mask: Array) -> Array:
    """Pad the last quarter of each row that has no padding, as shorter texts in a batch are."""
    is_kept = np.arange(mask.shape[-1]) < mask.shape[-1] - mask.shape[-1] // 4
    return np.where(mask.all(axis=-1, keepdims=True), is_kept.astype(mask.dtype), mask)


def _is_whole(array: Array) -> bool:
    return bool((array == np.round(array)).all())


def _is_mask(name: str, array: Array) -> bool:
    """Say whether an input is a mask or a flag, which holds only 0 and 1.

    A float input of all zeros or all ones is more often a placeholder, unless its name says mask.
    """
    is_zero, is_one = array == 0, array == 1
    has_both = bool(is_zero.any() and is_one.any())
    return bool((is_zero | is_one).all()) and (has_both or not is_float(array.dtype) or "mask" in name.lower())


def _with_a_one_in_each_row(mask: Array) -> Array:
    mask = np.array(mask)
    if mask.ndim and mask.size:
        mask[..., -1] = np.where(mask.any(axis=-1), mask[..., -1], 1)
    return mask
