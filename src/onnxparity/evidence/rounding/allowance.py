"""How far from a value another may lie, element by element: by rounding, or by the user's `--atol` and `--rtol`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.findings import Gap
from onnxparity.policy import ASSUMED_NOISE, LAST_BITS, LIMIT, MOST, ON_A_BOUNDARY, OVERALL, PEAK
from onnxparity.tensors.distance import in_units, length_of_difference, spread_of
from onnxparity.tensors.values import (
    Array,
    DType,
    Spec,
    Values,
    flatten,
    float_range,
    holds_floats,
    in_chunks,
    is_float,
    is_text,
    precise,
    rounding_step,
    same_bits,
    typical_magnitude,
    widened,
    without_sentinels,
)


@dataclass(frozen=True)
class Allowance:
    """Expected values, and how far rounding may move each of their elements."""

    expected: dict[str, Array]
    noise: dict[str, Array] = field(default_factory=dict)
    """How far each element moved when the graph was perturbed. Without it, only a value's own rounding is allowed."""
    stepped: frozenset[str] = frozenset()
    """The integer values that a quantizer made."""
    narrow: dict[str, DType] = field(default_factory=dict)
    """For a value that may have passed through a narrower type than it has now, that type."""
    measured: bool = True

    @classmethod
    def around(cls, values: Values) -> "Allowance":
        """Allow only for the rounding of the values themselves."""
        return cls(flatten(values))

    @classmethod
    def assumed(cls, values: Values, narrow: DType | None = None) -> "Allowance":
        """Assume an allowance where there is no graph to measure: what deep models need, with room to spare."""
        expected = flatten(values)
        noise = {
            name: max(ASSUMED_NOISE, rounding_step(array.dtype), rounding_step(narrow or array.dtype))
            * (np.abs(widened(array)) + typical_magnitude(array))
            for name, array in expected.items()
            if is_float(array.dtype)
        }
        return cls(expected, noise, narrow=dict.fromkeys(expected, narrow) if narrow else {}, measured=False)

    def centred_on(self, values: Values, names: dict[str, str] | None = None) -> "Allowance":
        """Move the allowance to other values. `names` maps their names to the present ones."""
        expected = flatten(values)
        present = {path: _renamed(path, names or {}) for path in expected}
        noises = {path: self.noise[own] for path, own in present.items() if own in self.noise}
        noise = {path: array for path, array in noises.items() if array.shape == expected[path].shape}
        stepped = frozenset(path for path, own in present.items() if own in self.stepped)
        narrow = {path: self.narrow[own] for path, own in present.items() if own in self.narrow}
        return replace(self, expected=expected, noise=noise, stepped=stepped, narrow=narrow)

    def joined(self, other: "Allowance") -> "Allowance":
        """Take the wider of two allowances at each element."""
        noise = self.noise | {name: np.maximum(array, self.noise.get(name, 0)) for name, array in other.noise.items()}
        return replace(self, noise=noise, stepped=self.stepped | other.stepped, narrow=other.narrow | self.narrow)

    def levelled(self) -> "Allowance":
        """Raise each element's noise to at least the root mean square of its value's noise."""
        levels = {name: np.sqrt(np.square(precise(each)).sum() / (each.size or 1)) for name, each in self.noise.items()}
        return replace(self, noise={name: np.maximum(array, levels[name]) for name, array in self.noise.items()})

    def above_last_bits(self) -> "Allowance":
        """Raise each element's noise to at least the last bits of its value's spread."""
        floors = {name: LAST_BITS * spread_of(self.expected[name]) for name in self.noise}
        return replace(self, noise={name: np.maximum(array, floors[name]) for name, array in self.noise.items()})

    def only(self, names: Iterable[str]) -> "Allowance":
        return replace(self, expected={name: self.expected[name] for name in names})

    def scores(self, values: Values) -> dict[str, float]:
        """Give each value's error in units of rounding, by its root mean square or its peak."""
        actual = flatten(values)
        scores = {name: _score(self.excess(name, actual[name])) if name in actual else np.inf for name in self.expected}
        return scores | dict.fromkeys(_extra_items(self.expected, actual), np.inf)

    def score(self, values: Values) -> float:
        return max(self.scores(values).values(), default=0.0)

    def admits(self, values: Values) -> bool:
        return self.score(values) <= LIMIT

    def overall_score(self, values: Values) -> float:
        """Give the score, by which a value also passes if it has no more error in all than was measured in all.

        Behind a steep function, a few draws do not show which elements rounding hits hardest, but they show how hard.
        """
        actual, scores = flatten(values), self.scores(values)
        for name, expected in self.expected.items():
            if (
                scores[name] > LIMIT
                and name in self.noise
                and is_float(expected.dtype)
                and holds_floats(actual.get(name))
            ):
                kept = np.isfinite(expected) & without_sentinels(np.nan_to_num(precise(expected)))
                if noise := OVERALL * float(np.linalg.norm(precise(self.noise[name][kept]))):
                    scores[name] = min(scores[name], LIMIT * length_of_difference(expected, actual[name]) / noise)
        return max(scores.values(), default=0.0)

    def admits_overall(self, values: Values) -> bool:
        return self.overall_score(values) <= LIMIT

    def confirms_fix(self, before: Values, after: Values) -> bool:
        """Say whether an experiment that turned `before` into `after` made it pass, and removed most of the error.

        Under a wide allowance it is easy to pass, so passing alone says little about a cause.
        """
        if not self.admits(after):
            return False
        old, new = flatten(before), flatten(after)
        wrong = [name for name in self.expected if name in old and _score(self.excess(name, old[name])) > LIMIT]
        for name in wrong:
            expected = self.expected[name]
            if is_float(expected.dtype) and is_float(old[name].dtype) and expected.shape == old[name].shape:
                # A few elements can be far off while most of the whole error is rounding, which stays.
                beyond = self.beyond(name, old[name])
                was, now = (length_of_difference(expected[beyond], each[name][beyond]) for each in (old, new))
                whole, left = (length_of_difference(expected, each[name]) for each in (old, new))
                if now > MOST * was or left > whole:
                    return False
        return True

    def excess(self, name: str, actual: Array) -> Array:
        """Give each element's error in units of its rounding; infinite where no rounding could explain it."""
        expected = self.expected[name]
        if expected.shape != actual.shape or is_text(expected.dtype) != is_text(actual.dtype):
            return np.array(0.0 if expected.size == actual.size == 0 else np.inf)
        if expected.dtype.kind == "c" or (is_float(expected.dtype) and is_float(actual.dtype)):
            return in_chunks(in_units, expected, actual, self._unit(name, actual))
        differs = np.asarray(expected != actual)
        # Two values may always lie on a boundary, since the share comes to nothing in a small tensor.
        if name in self.stepped and differs.sum() <= max(2, ON_A_BOUNDARY * differs.size):
            differs = np.abs(widened(expected) - widened(actual)) > 1
        return np.where(differs, np.float32(np.inf), np.float32(0))

    def _unit(self, name: str, actual: Array) -> Array:
        """Give each element's unit of rounding: its measured noise, half a step of its own, and room for underflow."""
        expected = self.expected[name]
        dtypes = [
            np.empty(0, array.dtype).real.dtype if array.dtype.kind == "c" else array.dtype
            for array in (expected, actual)
        ]
        coarsest = max([*dtypes, self.narrow.get(name, dtypes[0])], key=rounding_step)
        step, size = rounding_step(coarsest), np.abs(widened(expected))
        # Small elements may underflow, as long as they are small beside the others. A weight that underflows errs by
        # more, once multiplied, so this room reaches up to the normal numbers where the tensor's scale allows.
        smallest = float_range(coarsest)[0]
        underflow = max(
            min(smallest, step * float(size.max(initial=0, where=np.isfinite(size)))),
            min(smallest / step, step * typical_magnitude(size) / 10),
        )
        flushed = float(np.finfo(size.dtype).tiny)  # many kernels flush subnormals to zero
        with np.errstate(all="ignore"):
            size *= step / 2
            size += max(underflow, flushed)
            return np.asarray(size + self.noise[name] if name in self.noise else size)

    def tolerance(self, name: str, actual: Array) -> Array | None:
        """Give a bound on each element's error that `actual`, which is not admitted, breaks; None for equality."""
        expected = self.expected[name]
        if expected.shape != actual.shape or not (is_float(expected.dtype) and is_float(actual.dtype)):
            return None
        # At half the peak, `actual` breaks the bound clearly. The clip keeps it within the range that the verdict uses.
        units = np.clip(float(self.excess(name, actual).max()) / 2, 0.99 * LIMIT, LIMIT * PEAK)
        return np.nan_to_num(precise(np.asarray(self._unit(name, actual))) * units, nan=0, posinf=0)

    def beyond(self, name: str, actual: Array) -> Array:
        """Mark the elements whose error rounding does not explain."""
        return np.asarray(self.excess(name, actual) > LIMIT)

    def gaps(self, values: Values) -> list[Gap]:
        """Give a gap for each expected value, and one for the first value that only one side has."""
        actual = flatten(values)
        gaps = [self._gap(name, actual[name]) for name in self.expected if name in actual]
        lone = [name for name in self.expected if name not in actual] + _extra_items(self.expected, actual)
        return gaps + [Gap(name, False, None, None, 0, 0, ONE_SIDED) for name in lone[:1]]

    def _gap(self, name: str, actual: Array) -> Gap:
        expected = self.expected[name]
        if same_bits(expected, actual):
            return Gap(name, True, 0.0, None, 0, expected.size)
        excess = self.excess(name, actual)
        gap = Gap(name, _score(excess) <= LIMIT, None, None, int((excess > LIMIT).sum()), expected.size)
        if expected.shape != actual.shape or is_text(expected.dtype) or is_text(actual.dtype):
            same = expected.shape == actual.shape and is_text(expected.dtype) == is_text(actual.dtype)
            return replace(gap, mismatch=None if same else other_spec(Spec.of(expected), Spec.of(actual)))
        with np.errstate(all="ignore"):
            error = in_chunks(lambda one, other: np.abs(precise(other) - precise(one)), expected, actual)
        finite = np.isfinite(error)
        if (odd := int((~finite & (excess > LIMIT)).sum())) > 0:
            gap.non_finite, gap.mismatch = odd, stray_values(odd, expected.size)
        counted = finite if gap.agrees else finite & (excess > LIMIT)
        if counted.any():
            error[~counted] = -1
            worst = int(error.argmax())
            gap.max_error = float(error.flat[worst])
            if name in self.noise and is_float(expected.dtype) and is_float(actual.dtype):
                unit = float(np.asarray(self._unit(name, actual)).flat[worst])
                gap.allowance = LIMIT * (PEAK if gap.agrees else 1) * unit
        return gap


def _score(excess: Array) -> float:
    if not excess.size:
        return 0.0
    peak = float(excess.max())
    # Past 1e9 the score is far over any limit, and the squares could overflow.
    return peak / PEAK if peak > 1e9 else max(peak / PEAK, float(np.sqrt(np.mean(np.square(excess)))))


def _renamed(path: str, names: dict[str, str]) -> str:
    """Rename the value in a flattened name such as `s/0`."""
    for name in names if path not in names else [path]:
        if path == name or path.startswith(f"{name}/"):
            return names[name] + path[len(name) :]
    return path


def _extra_items(expected: dict[str, Array], actual: dict[str, Array]) -> list[str]:
    """List the items by which a sequence is longer than expected."""
    sequences = {name.rpartition("/")[0] for name in expected if name.endswith("/0")}
    extra = {name: name.rpartition("/") for name in actual if name not in expected}
    return [name for name, (sequence, _, index) in extra.items() if sequence in sequences and index.isdecimal()]


@dataclass(frozen=True)
class Tolerance:
    """The user's bound on each element's error: `atol + rtol * abs(reference)`."""

    atol: float
    rtol: float

    def __post_init__(self) -> None:
        if not (0 <= self.atol < math.inf and 0 <= self.rtol < math.inf):
            raise UsageError("--atol and --rtol should be zero or more")

    @classmethod
    def of(cls, atol: float | None, rtol: float | None) -> "Tolerance | None":
        return None if atol is None and rtol is None else cls(atol or 0.0, rtol or 0.0)

    def __str__(self) -> str:
        return f"atol={self.atol:g}, rtol={self.rtol:g}"

    def is_exceeded(self, expected: Values, actual: Values) -> bool:
        return not all(gap.agrees for gap in self.gaps(expected, actual))

    def gaps(self, reference: Values, candidate: Values) -> list[Gap]:
        """Give a gap for each output, judged by this tolerance."""
        expected, actual = flatten(reference), flatten(candidate)
        gaps = Allowance.around(reference).gaps(candidate)
        for gap in gaps:
            if gap.name in expected and gap.name in actual:
                self._judge(gap, expected[gap.name], actual[gap.name])
        return gaps

    def _judge(self, gap: Gap, expected: Array, actual: Array) -> None:
        if expected.shape != actual.shape or is_text(expected.dtype) or is_text(actual.dtype) or not expected.size:
            return
        one, other = precise(expected), precise(actual)
        with np.errstate(invalid="ignore"):
            beyond = ~np.isclose(other, one, self.rtol, self.atol, equal_nan=True)
            error = np.nan_to_num(np.abs(other - one), nan=0, posinf=0)
        if expected.dtype == actual.dtype and expected.dtype.kind in "iu":  # float64 rounds the large ones
            low, high = (np.asarray(pick(expected, actual)).astype(np.uint64) for pick in (np.minimum, np.maximum))
            error = precise(np.asarray(np.subtract(high, low)))
            beyond = error > self.atol + self.rtol * np.abs(one)
        gap.differing, gap.agrees, gap.max_error = int(beyond.sum()), not beyond.any(), float(error.max())
        gap.allowance = self.atol + self.rtol * float(np.nan_to_num(np.abs(one.flat[int(error.argmax())])))


# What the report says

ONE_SIDED = "exists on one side only"


def other_spec(old: object, new: object) -> str:
    return f"is {new}, not {old}"


def stray_values(stray: int, size: int) -> str:
    return f"has a NaN or an infinity on one side only, in {stray:,} of {size:,} values"
