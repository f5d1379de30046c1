"""Pairs of corresponding values, which cut two graphs into small regions."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from onnxparity.tensors.values import DType, Value, Values, cast, float_range, is_float, sample, widened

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
    """The values differ, but putting the base's in place of the subject's brings the graphs back into step."""
    ROUNDED = auto()
    """An input that the base puts on a grid before it computes anything. The subject is fed the result too."""


@dataclass(frozen=True)
class Link:
    """The base's partner of one of the subject's values."""

    base: str
    dtype: DType | None
    """The subject's type for the value."""
    kind: LinkKind
    is_cut: bool
    """Whether the base's value can be fed to the subject here."""


class Alignment(dict[str, Link]):
    """The links between two graphs, by the subject's name for each value."""

    def __init__(self, links: Mapping[str, Link] | None = None) -> None:
        super().__init__(links or {})
        self.taken = {link.base for link in self.values()}
        """The base's values that have a partner."""

    def __setitem__(self, name: str, link: Link) -> None:
        super().__setitem__(name, link)
        self.taken.add(link.base)

    def partner(self, name: str) -> str | None:
        return self[name].base if name in self else None

    def partners(self, names: Iterable[str]) -> list[str]:
        return [self[name].base for name in names if name in self]

    def feeds(self, names: Collection[str], base_values: Values, own: Values) -> Values:
        """Give the base's values under the subject's names and types. Those in `own` are taken from there instead."""
        kept = {name for name in names if name in own and not (name in self and self[name].kind is LinkKind.ROUNDED)}
        return {
            name: own[name] if name in kept else _converted(base_values[self[name].base], self[name].dtype)
            for name in names
        }


class Cuts:
    """The subject's values at which a fragment stops: the cuts, and any that are already computed."""

    def __init__(self, links: Alignment, computed: Values | None = None) -> None:
        self._links = links
        self._computed = computed or {}

    def __contains__(self, name: object) -> bool:
        assert isinstance(name, str)
        return self._links[name].is_cut if name in self._links else isinstance(self._computed.get(name), np.ndarray)


def can_feed(value: Value, dtype: DType | None) -> bool:
    """Say whether a value survives conversion to the subject's type.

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
