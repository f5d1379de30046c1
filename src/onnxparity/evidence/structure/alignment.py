"""Pairs of corresponding values, which cut two graphs into small regions, and the index that finds them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeGuard

import numpy as np

from onnxparity.tensors.values import (
    Array,
    DType,
    Value,
    Values,
    cast,
    float_range,
    is_float,
    is_text,
    sample,
    typical_magnitude,
    widened,
)

_SKETCH = 128
"""Elements of each value that the first comparison uses: few, since it is made with all values of that shape."""
_MOST_RIVALS = 512
"""With more values of one shape than this, only those nearby are compared, or the cost would grow quadratically."""
_CLOSER_LOOK = 1 << 16
"""Elements that are compared where the first comparison leaves several values. It caps the cost for large ones."""
_UNDERFLOWING_SHARE = 0.002
"""The share of a value's elements that may underflow at a cut. A large tensor always has a few that are near zero."""


class LinkKind(Enum):
    """How a pair of values was found."""

    SAME = auto()
    """The same node on the same values: on one runtime, there is nothing to check."""
    ALIKE = auto()
    """The same node, but for its types, its opset, or some elements of its weights."""
    VALUE = auto()
    """Other nodes, which gave about the same value."""
    RESYNC = auto()
    """The values differ, but feeding the traced one to the replayed side brings the graphs back into step."""
    ROUNDED = auto()
    """An input that the traced side puts on a grid before it computes anything. The other is fed the result too."""


@dataclass(frozen=True)
class Link:
    """The traced side's partner of one of the replayed side's values."""

    traced: str
    dtype: DType | None
    """The replayed side's type for the value."""
    kind: LinkKind
    is_cut: bool
    """Whether the traced side's value can be fed to the replayed side here."""


class Alignment(dict[str, Link]):
    """The links between two graphs, by the replayed side's name for each value."""

    def __init__(self, links: Mapping[str, Link] | None = None) -> None:
        super().__init__(links or {})
        self.taken = {link.traced for link in self.values()}
        """The traced side's values that have a partner."""

    def __setitem__(self, name: str, link: Link) -> None:
        super().__setitem__(name, link)
        self.taken.add(link.traced)

    def partner(self, name: str) -> str | None:
        return self[name].traced if name in self else None

    def partners(self, names: Iterable[str]) -> list[str]:
        return [self[name].traced for name in names if name in self]

    def feeds(self, names: Collection[str], traced_values: Values, own: Values) -> Values:
        """Give the traced values under the replayed names and types. Those in `own` are taken from there instead."""
        kept = {name for name in names if name in own and not (name in self and self[name].kind is LinkKind.ROUNDED)}
        return {
            name: own[name] if name in kept else _converted(traced_values[self[name].traced], self[name].dtype)
            for name in names
        }


class Cuts:
    """The replayed side's values at which a fragment stops: the cuts, and any that are already computed."""

    def __init__(self, links: Alignment, computed: Values | None = None) -> None:
        self._links = links
        self._computed = computed or {}

    def __contains__(self, name: object) -> bool:
        assert isinstance(name, str)
        return self._links[name].is_cut if name in self._links else isinstance(self._computed.get(name), np.ndarray)


def can_feed(value: Value, dtype: DType | None) -> bool:
    """Say whether a value survives conversion to the replayed side's type.

    A region does not end at one that overflows or underflows, but goes on until the values fit again.
    So it fails only if the loss matters, and passes on a runtime that keeps the value wide in between.
    """
    if not isinstance(value, np.ndarray):
        return False
    if dtype is None or dtype.itemsize >= value.itemsize or not is_float(dtype) or not value.size:
        return True
    smallest, largest = float_range(dtype)
    numbers = widened(value)
    if max(numbers.max(), -numbers.min()) > largest and (np.isfinite(numbers) & (np.abs(numbers) > largest)).any():
        return False
    # The sample caps the cost. Within 16 times the type's smallest number, an element keeps four bits at most.
    sizes = np.abs(sample(numbers, 8192))
    return bool(np.mean((sizes > 0) & (sizes < 16 * smallest)) <= _UNDERFLOWING_SHARE)


def _converted(value: Value, dtype: DType | None) -> Value:
    return value if dtype is None or not isinstance(value, np.ndarray) else cast(value, dtype)


class ValueIndex:
    """A run's inner values, grouped by shape, for finding those that are nearest to another value."""

    def __init__(self, values: Values, names: Iterable[str]) -> None:
        self._values = values
        self._rows: dict[object, dict[str, int]] = defaultdict(dict)
        self._sketches: dict[object, Array] = {}
        for name in names:
            if _is_numeric(values.get(name)):
                rows = self._rows[_kind(values[name])]
                rows[name] = len(rows)

    def nearest(self, value: object, within: float, nearby: Callable[[], Iterable[str]]) -> dict[str, float]:
        """Find the values of the same shape that are about equally near, and give their distances.

        Where very many have that shape, only those `nearby` are looked at, which keeps the cost linear.
        """
        if not _is_numeric(value) or not (rows := self._rows.get(_kind(value))):
            return {}
        if _kind(value) not in self._sketches:
            self._sketches[_kind(value)] = np.stack([sketch(self._values[name], _SKETCH) for name in rows])
        names = list(rows) if len(rows) <= _MOST_RIVALS else [name for name in dict.fromkeys(nearby()) if name in rows]
        if not names:
            return {}
        rough = distances(self._sketches[_kind(value)][[rows[name] for name in names]], sketch(value, _SKETCH))
        if rough.min() > within:
            return {}
        # A sketch is rough, so all within twice the least distance stay in the running: 32 at most, to cap the cost.
        closest = np.argsort(rough, kind="stable")[:32]
        rivals = [names[index] for index in closest if rough[index] <= 2 * rough.min() + 1e-7]
        if len(rivals) == 1:
            return {rivals[0]: float(rough.min())}
        # Values that differ in a few elements only, as before and after a scatter, have the same sketch.
        sketches = np.stack([sketch(self._values[name], _CLOSER_LOOK) for name in rivals])
        fine = distances(sketches, sketch(value, _CLOSER_LOOK))
        # Within 5% is a tie, which the caller settles by the values' places.
        return {name: float(gap) for name, gap in zip(rivals, fine, strict=True) if gap <= 1.05 * fine.min()}


def distance(first: object, second: object) -> float:
    """Estimate the distance between two values from a sample; infinite if their shapes or kinds differ."""
    if not (_is_numeric(first) and _is_numeric(second)) or _kind(first) != _kind(second):
        return np.inf
    one, other = sketch(first, _SKETCH), sketch(second, _SKETCH)
    # Both ways, since everything is near on the scale of a value with huge outliers.
    return float(max(distances(one, other), distances(other, one)))


def distance_without_zeros(first: Array, second: Array) -> float:
    """Estimate the distance between two values of one shape, over the elements that are not zero in both."""
    one, other = sketch(first, _SKETCH), sketch(second, _SKETCH)
    kept = (one != 0) | (other != 0)
    return distance(one[kept], other[kept]) if kept.any() else 0.0


def distances(rows: Array, target: Array) -> Array:
    """Give each row's mean relative distance from `target`, from 0 to about 1.

    Each element's share is bounded, so that a mask of -3e38 or a NaN cannot decide alone.
    """
    with np.errstate(all="ignore"):
        shares = np.abs(rows - target) / (np.maximum(np.abs(rows), np.abs(target)) + typical_magnitude(target))
    same = (rows == target) | (np.isnan(rows) & np.isnan(target))
    return np.where(same, 0, np.where(np.isnan(shares), 1.0, shares)).mean(axis=-1)


def sketch(array: Array, size: int) -> Array:
    return cast(sample(array, size), np.dtype(np.float64))


def _is_numeric(value: object) -> TypeGuard[Array]:
    return isinstance(value, np.ndarray) and value.size > 0 and not is_text(value.dtype) and value.dtype.kind != "c"


def _kind(array: Array) -> object:
    return array.shape, is_float(array.dtype)
