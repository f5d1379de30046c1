"""The spread of what varies with the input: each channel's deviation over the rows of any number of samples."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from zlib import crc32

import numpy as np

from onnxparity import policy
from onnxparity.tensors.values import Array, cast, precise, rounding_step, widened

_KEPT_ELEMENTS, _FEWEST_KEPT, _MOST_KEPT = 1 << 20, 64, 2048
"""They bound the rows that are kept whole, which give the neighbours and the spread without outliers."""
_BLOCK = 1 << 18
"""Elements that are summed at a time, so that a large output is never copied in float64."""
_STEADY = 4
"""Rounding steps of its level within which a channel does not vary."""


@dataclass
class Sums:
    """One figure for each channel. Those of several samples add up."""

    count: Array
    mean: Array
    deviation: Array
    """The sum of the right values' squared distances from their mean."""
    error: Array
    """The sum of the squared errors."""
    peak: Array
    """The largest magnitude on either side."""

    @classmethod
    def of(cls, expected: Array, error: Array) -> "Sums":
        """Sum rows in which a NaN marks an element that does not count."""
        right, error = precise(expected), precise(error)
        counted = ~np.isnan(right)
        if not counted.all():
            right, error = np.where(counted, right, 0), np.where(counted, error, 0)
        count = counted.sum(0)
        mean = right.sum(0) / np.maximum(count, 1)
        with np.errstate(over="ignore", invalid="ignore"):
            peak = np.maximum(np.abs(right), np.abs(right + error)).max(0, initial=0)
            return cls(count, mean, (np.square(right - mean) * counted).sum(0), np.square(error).sum(0), peak)

    def __add__(self, other: "Sums") -> "Sums":
        count, shift = self.count + other.count, other.mean - self.mean
        weight = other.count / np.maximum(count, 1)
        with np.errstate(over="ignore", invalid="ignore"):
            deviation = self.deviation + other.deviation + shift * shift * self.count * weight
        peak = np.maximum(self.peak, other.peak)
        return Sums(count, self.mean + shift * weight, deviation, self.error + other.error, peak)

    @property
    def spreads(self) -> Array:
        return np.sqrt(self.deviation / np.maximum(self.count, 1))

    def noise(self, channels: Array) -> float:
        """Give the root mean square of these channels' error."""
        return math.sqrt(self.error[channels].sum() / max(self.count[channels].sum(), 1))

    def spread(self, channels: Array) -> float:
        """Give the root mean square of these channels' standard deviations."""
        return math.sqrt(self.deviation[channels].sum() / max(self.count[channels].sum(), 1))


@dataclass
class Rows:
    """Some rows, kept whole."""

    keys: Array
    """Random, but fixed by their sample's content. The rows with the smallest are kept, whatever the samples' order."""
    samples: Array
    """A checksum of each one's sample."""
    expected: Array
    error: Array

    def __getitem__(self, index: Array) -> "Rows":
        return Rows(self.keys[index], self.samples[index], self.expected[index], self.error[index])


@dataclass(frozen=True)
class Units:
    """Which of an output's channels are judged apart, as its task has it."""

    are_apart: bool = False
    """Whether each is in units of its own, as a regressor's columns are."""
    are_probabilities: bool = False
    """Whether one that stays far from any decision is harmless."""
    are_features: bool = False
    """Whether one that is far quieter than most is harmless, as a dead feature or a rare token is."""


@dataclass
class Channels:
    """One output's channels along one axis."""

    rows: int
    sums: Sums
    kept: list[Rows]
    step: float
    """The rounding step of the reference's values."""

    @classmethod
    def of(cls, expected: Array, actual: Array, counted: Array, axis: int) -> "Channels":
        """Measure one sample. `counted` marks the elements that count."""
        right, wrong, counted = (
            np.moveaxis(each, axis, -1).reshape(-1, expected.shape[axis]) for each in (expected, actual, counted)
        )
        (places,) = np.nonzero(counted.any(1))

        def at(rows: Array) -> tuple[Array, Array]:
            ours = widened(right[rows])
            with np.errstate(over="ignore", invalid="ignore"):
                error = cast(widened(wrong[rows]) - ours, ours.dtype)
            return np.where(counted[rows], ours, np.nan), np.where(counted[rows], error, 0)

        blocks = np.array_split(places, max(min(len(places) * right.shape[1] // _BLOCK, len(places)), 1))
        sums = sum((Sums.of(*at(rows)) for rows in blocks[1:]), Sums.of(*at(blocks[0])))
        checksum = crc32(sums.mean.tobytes())
        keys = np.random.default_rng(checksum).random(len(places))
        drawn = _smallest(keys, _most_kept(right.shape[1]))
        kept = Rows(keys[drawn], np.full(len(drawn), checksum), *at(places[drawn]))
        return cls(len(places), sums, [kept], rounding_step(expected.dtype))

    @property
    def width(self) -> int:
        return len(self.sums.count)

    def plus(self, other: "Channels") -> "Channels":
        """Add a sample of the same width."""
        both = Channels(self.rows + other.rows, self.sums + other.sums, [*self.kept, *other.kept], self.step)
        # Joining the rows after every sample would copy them all each time.
        if len(both.kept) > _FEWEST_KEPT or sum(len(each.keys) for each in both.kept) > 2 * _most_kept(self.width):
            both.kept = [both.drawn()]
        return both

    def drawn(self) -> Rows:
        """Give all the rows or, if they are too many to keep, a fair draw of them."""
        rows = Rows(*(np.concatenate(each) for each in zip(*(vars(rows).values() for rows in self.kept), strict=True)))
        return rows[_smallest(rows.keys, _most_kept(self.width))]

    def parts(self, units: Units) -> Iterator[tuple[Array, float, float, bool]]:
        """Yield the channels, the error and the spread of each part that must keep the ceiling, and if it is trimmed.

        A part is a group of channels in the same units, over all rows, and again trimmed of the rows that stand out.
        """
        drawn = self.drawn()
        for group in self._groups(self.sums, units):
            yield group, self.sums.noise(group), self.sums.spread(group), False
            expected, error = drawn.expected[:, group], drawn.error[:, group]
            for is_usual in _without_outliers(expected, drawn.samples):
                sums = Sums.of(expected[is_usual], error[is_usual])
                # An outlier can make a quiet channel look loud, so the groups are formed anew.
                for inner in self._groups(sums, units):
                    yield group[inner], sums.noise(inner), sums.spread(inner), True

    def usual_noise(self, channels: Array) -> float:
        """Give the error in these channels without the rows that stand out."""
        drawn = self.drawn()
        expected, error, own = drawn.expected[:, channels], drawn.error[:, channels], np.arange(len(channels))
        usual = [Sums.of(expected[rows], error[rows]).noise(own) for rows in _without_outliers(expected, drawn.samples)]
        return min([self.sums.noise(channels), *usual])

    def has_other_units(self) -> bool:
        return len(self._groups(self.sums, Units())) > 1

    def _groups(self, sums: Sums, units: Units) -> list[Array]:
        """List the channels that carry a signal: all of them together, and then those in the same units."""
        spreads = sums.spreads
        matters = (sums.count > 1) & (spreads > _STEADY * self.step * np.abs(sums.mean))
        if units.are_probabilities:
            matters &= sums.peak >= policy.UNDECIDED
        (whole,) = np.nonzero(matters)
        if len(whole) < 2:
            return [whole] if len(whole) else []
        waiting, groups = whole[np.argsort(spreads[whole], kind="stable")], []
        if units.are_apart:
            return [whole, *waiting[:, None]]
        if units.are_features:
            waiting = waiting[policy.OTHER_UNITS * spreads[waiting] >= np.median(spreads[whole])]
        # From the quietest up, so that a louder channel never changes the group of a quiet one.
        while len(waiting):
            size = int(np.searchsorted(spreads[waiting], policy.OTHER_UNITS * spreads[waiting[0]], "right"))
            groups.append(np.sort(waiting[:size]))
            waiting = waiting[size:]
        return [whole, *(group for group in groups if len(group) < len(whole))]


def _most_kept(width: int) -> int:
    return min(max(_KEPT_ELEMENTS // width, _FEWEST_KEPT), _MOST_KEPT)


def _smallest(keys: Array, most: int) -> Array:
    chosen = np.argpartition(keys, most)[:most] if len(keys) > most else np.arange(len(keys))
    return chosen[np.argsort(keys[chosen], kind="stable")]


def _without_outliers(expected: Array, samples: Array) -> Iterator[Array]:
    """Mark all rows but the few that add most to the spread, and then all but those of a sample that stands out."""
    counted = ~np.isnan(expected)
    values = np.where(counted, precise(expected), 0)

    def squared_distances(is_usual: Array) -> Array:
        centre = values[is_usual].sum(0) / np.maximum(counted[is_usual].sum(0), 1)
        with np.errstate(over="ignore", invalid="ignore"):
            return (np.square(values - centre) * counted).sum(1)

    distances, is_usual = squared_distances(np.ones(len(values), bool)), np.ones(len(values), bool)
    is_usual[np.argsort(-distances, kind="stable")[: math.ceil(policy.OUTLYING_ROWS * len(values))]] = False
    yield is_usual
    _, sample_of, sizes = np.unique(samples, return_inverse=True, return_counts=True)
    is_usual = sample_of != (np.bincount(sample_of, distances) / sizes).argmax()
    if is_usual.sum() >= policy.FEW_ROWS and (~is_usual).sum() > policy.OUTLYING_ROWS * len(values):
        distances = squared_distances(is_usual)
        if distances[~is_usual].mean() > policy.OUTLYING_SAMPLE * distances[is_usual].mean():
            yield is_usual
