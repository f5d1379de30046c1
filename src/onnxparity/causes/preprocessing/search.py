"""Searching for the changes of one input, and of the outputs, that give a wanted answer."""

import heapq
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from onnxparity import policy, progress
from onnxparity.causes.preprocessing import changes
from onnxparity.causes.preprocessing.changes import NOTHING, Scale, Step, evaluate, line_of
from onnxparity.findings import Statement
from onnxparity.limits import MAX_PREPROCESSING_RUNS, MAX_PREPROCESSING_SECONDS
from onnxparity.report.statement import Text, statement
from onnxparity.tensors.distance import length_of_difference, spread_of
from onnxparity.tensors.values import Array, cast, holds_floats, precise, same_bits

if TYPE_CHECKING:
    from PIL.Image import Image

Arrays = dict[str, Array]
Model = Callable[[Array], Arrays | None]
"""Gives the outputs for another value of the input; None if it fails."""
State = tuple[int, ...]
"""One choice for each factor of a space."""
_UNLIKELY = 1e-4
"""Probabilities under this count alike, since a wanted answer may have been rounded."""


@dataclass(frozen=True)
class Fit:
    """Changes, and how far from the wanted answer they leave the model's."""

    error: float = math.inf
    """As a share of the wanted answer's spread."""
    of_input: tuple[Step, ...] = ()
    told: tuple[Statement, ...] = ()
    """What those steps do that the given input lacks."""
    of_outputs: dict[str, tuple[Step, ...]] = field(default_factory=dict)
    of_wanted: dict[str, tuple[Step, ...]] = field(default_factory=dict)
    """For an output that has a last step which the wanted answer lacks."""
    fitted: int = 0
    """How many numbers were fitted freely."""


class Space:
    """The changes of an input that is no picture. A space is a product of factors."""

    picture: "Image | None" = None

    def __init__(self, given: Array) -> None:
        self.given = given
        scalings = changes.rescalings() if holds_floats(given) and given.ndim else [NOTHING]
        self.factors = [changes.reorderings(given.shape), scalings]
        self.start: State = (0, 0)

    def steps(self, state: State, scale: Scale | None = None) -> tuple[Step, ...]:
        """Give a state's steps. `scale` takes the place of the scale that it ends in."""
        return tuple(factor[choice] for factor, choice in zip(self.factors, state, strict=True))

    def told(self, state: State, scale: Scale | None = None) -> tuple[Statement, ...]:
        return tuple(each.told for each in self.steps(state) if each.code)

    def scale(self, state: State) -> Scale | None:
        return None

    def array(self, steps: Sequence[Step]) -> Array:
        result = evaluate(line_of(steps), x=self.given, picture=self.picture)
        return np.ascontiguousarray(cast(result, self.given.dtype))


class Pixels(Space):
    """The changes of an array that holds pictures: its layout is mended, its scale undone, and another applied."""

    def __init__(self, given: Array, axis: int) -> None:
        self.given, self._axis = given, axis
        # Whole numbers cannot be given another scale.
        self._scales = changes.scales(given.shape[axis]) if holds_floats(given) else [Scale("unit")]
        self._present = changes.likely_scales(given, axis) if holds_floats(given) else self._scales
        self.factors = [
            changes.layout_repairs(given.shape, axis),
            [scale.undone(axis) for scale in self._present],
            changes.channel_orders(given.shape, axis),
            [scale.applied(axis) for scale in self._scales],
        ]
        self.start = (0, 0, 0, self._scales.index(self._present[0]))

    def steps(self, state: State, scale: Scale | None = None) -> tuple[Step, ...]:
        layout, undone, order, _ = super().steps(state)
        scale = scale or self.scale(state)
        is_kept = scale == self._present[state[1]] and (len(scale.mean) == 1 or not order.code)
        return (layout, order) if is_kept else (layout, undone, order, scale.applied(self._axis))

    def told(self, state: State, scale: Scale | None = None) -> tuple[Statement, ...]:
        layout, undone, order, _ = super().steps(state)
        wanted = (scale or self.scale(state)).told
        rescaled = [in_place_of(wanted, undone.told)] if wanted != undone.told else []
        return (*(each.told for each in (layout, order) if each.code), *rescaled)

    def scale(self, state: State) -> Scale:
        return self._scales[state[3]]


class Picture(Space):
    """The ways from a picture to an input. It starts from the one that made the given input, if that is among them."""

    def __init__(self, given: Array, axis: int, picture: "Image") -> None:
        self.given, self._axis, self.picture = given, axis, picture
        self._scales = changes.scales(given.shape[axis])
        height, width = given.shape[-2:] if axis == -3 else given.shape[-3:-1]
        self.factors = [
            changes.resamplings(),
            changes.geometries(width, height),
            [changes.as_array(given.shape, axis)],
            changes.channel_orders(given.shape, axis, of_picture=True),
            [scale.applied(axis) for scale in self._scales],
            changes.layout_slips(given.shape, axis),
        ]
        self.start = (0, 0, 0, 0, self._scales.index(changes.likely_scales(given, axis)[0]), 0)
        errors = explore(self, lambda state: _error(given, self.array(self.steps(state))), math.inf)
        self.start = min(errors, key=errors.__getitem__)
        self._is_known = errors[self.start] < policy.SAME_VALUE

    def steps(self, state: State, scale: Scale | None = None) -> tuple[Step, ...]:
        *first, usual, layout = super().steps(state)
        return (*first, scale.applied(self._axis) if scale else usual, layout)

    def told(self, state: State, scale: Scale | None = None) -> tuple[Statement, ...]:
        wanted = self.steps(state, scale)
        if not self._is_known:
            return tuple(each.told for each in (wanted[1], wanted[0], *wanted[3:5]))
        pairs = zip(wanted, self.steps(self.start), strict=True)
        told = [in_place_of(new.told, old.told) for new, old in pairs if new.told != old.told]
        return tuple(told) or (wanted[1].told,)

    def scale(self, state: State) -> Scale:
        return self._scales[state[4]]


def explore(space: Space, error_of: Callable[[State], float], deadline: float) -> dict[State, float]:
    """Vary one factor at a time, always from the best state that has one left to vary. Gives each state's error."""
    errors = {space.start: error_of(space.start)}
    # Last factors first: a wrong scale or layout swamps the effect of all the others.
    order = [-place for place in range(len(space.factors))]
    # Every single change is tried before any pair, whatever seems better on the way.
    waiting = sorted((0.0, place, space.start) for place in order)
    while waiting and min(errors.values()) > policy.SAME_VALUE:
        _, negated, state = heapq.heappop(waiting)
        for choice in range(len(space.factors[-negated])):
            if len(errors) >= MAX_PREPROCESSING_RUNS or time.monotonic() > deadline:
                return errors
            if (other := (*state[:-negated], choice, *state[1 - negated :])) not in errors:
                error = error_of(other)
                # The very same error comes from the same input by another name, which would only use up runs.
                for place in order * (error not in errors.values()):
                    heapq.heappush(waiting, (error, place, other))
                errors[other] = error
    return errors


class Search:
    """The search for one wanted answer. It counts its tries, since many of them make a chance fit likelier."""

    def __init__(self, model: Model, have: Arrays, wanted: Arrays, mask: Array | None) -> None:
        self._model, self._mask = model, mask
        self._wanted = {name: array for name, array in wanted.items() if holds_floats(array) and array.size}
        self._changes = {name: list(self._output_changes(have[name], array)) for name, array in self._wanted.items()}
        self._errors: list[float] = []
        self.error_as_given = max((_error(array, have[name]) for name, array in self._wanted.items()), default=0.0)

    def _output_changes(self, have: Array, wanted: Array) -> Iterator[tuple[tuple[Step, ...], tuple[Step, ...]]]:
        """Yield changes of the model's output, each with those of the wanted one."""
        if holds_floats(have) and have.size:
            yield from ((steps, ()) for steps in changes.output_changes(have, wanted, self._mask))
            yield from (((), (last,)) for last in changes.activations(have) if have.shape == wanted.shape)

    def fits(self, space: Space) -> Iterator[Fit]:
        """Yield the best fit among the usual changes, and then those with a mean and a deviation fitted freely."""
        if not (self._changes and all(self._changes.values())):
            return
        deadline, found = time.monotonic() + MAX_PREPROCESSING_SECONDS, dict[State, Fit]()

        def error_of(state: State) -> float:
            progress.say(f"trying preprocessing, {len(self._errors):,} ways so far")
            found[state] = self._fit(space, state)
            self._errors.append(found[state].error)
            return found[state].error

        errors = explore(space, error_of, deadline)
        best = min(errors, key=errors.__getitem__)
        yield found[best]
        yield from self._freely_scaled(space, best, found[best], deadline + MAX_PREPROCESSING_SECONDS / 2)

    def is_chance(self, fit: Fit) -> bool:
        """Say whether one of so many tries might well come this near to so few values."""
        values = sum(map(changes.telling_values, self._wanted.values())) - fit.fitted
        usual = min(float(np.median(self._errors)), 1.0) if len(self._errors) > 2 else 1.0
        # The values of one output move together, so no more than a few of them count as independent.
        nearness = min(max(fit.error, policy.LAST_BITS) / (usual or 1), 1) ** min(values, policy.FEW_ELEMENTS)
        return values < 1 or len(self._errors) * nearness > policy.BY_CHANCE

    def _fit(self, space: Space, state: State, scale: Scale | None = None) -> Fit:
        steps = space.steps(state, scale)
        array = space.array(steps)
        fit = Fit(0.0) if same_bits(array, space.given) else Fit(0.0, steps, space.told(state, scale))
        if (outputs := self._model(array)) is None:
            return Fit()
        for name, options in self._changes.items():
            errors = [_error(*self._compared(name, outputs, *option)) for option in options]
            fit.of_outputs[name], fit.of_wanted[name] = options[int(np.argmin(errors))]
            fit = replace(fit, error=max(fit.error, min(errors)))
        return fit

    def _compared(
        self, name: str, outputs: Arrays, ours: Sequence[Step], theirs: Sequence[Step]
    ) -> tuple[Array, Array]:
        have = evaluate(line_of(ours), x=outputs[name], mask=self._mask)
        return evaluate(line_of(theirs), x=self._wanted[name]), have

    def _freely_scaled(self, space: Space, state: State, best: Fit, deadline: float) -> Iterator[Fit]:
        """Fit each channel's mean and deviation to half of the wanted values. The other half then tests them."""
        from scipy.optimize import least_squares

        axis, usual = changes.channel_axis(space.given.shape), space.scale(state)
        if not (axis and usual and holds_floats(space.given) and math.isfinite(best.error)):
            return
        channels = space.given.shape[axis]
        name = max(self._wanted, key=lambda each: self._wanted[each].size)
        places = np.random.default_rng(0).permutation(self._wanted[name].size)
        places = places[: min(max(len(places) // 2, 2 * channels + 1), 4096)]
        if self._wanted[name].size - len(places) < 3:
            return

        def scale_of(numbers: Array, digits: int = 8) -> Scale:
            rounded = [round(float(number), digits) for number in numbers]
            return Scale("fitted", 1, tuple(rounded[:channels]), tuple(rounded[channels:]))

        def residuals(numbers: Array) -> Array:
            outputs = self._model(space.array(space.steps(state, scale_of(numbers))))
            if outputs is None or time.monotonic() > deadline:
                raise TimeoutError
            wanted, have = self._compared(name, outputs, best.of_outputs[name], best.of_wanted[name])
            return np.nan_to_num(precise(have) - precise(wanted)).reshape(-1)[places]

        start = np.concatenate([np.resize(each, channels) for each in (usual.mean, usual.deviation)]) / usual.factor
        try:
            # Float32 needs a step far above its rounding. A fit that exists takes under ten rounds.
            solution = least_squares(lambda moved: residuals(moved - 1), start + 1, diff_step=1e-4, max_nfev=12).x - 1
        except TimeoutError:
            return
        # People write such numbers with few digits.
        for digits in (3, 4, 8):
            yield replace(self._fit(space, state, scale_of(solution, digits)), fitted=2 * channels)


def _error(wanted: Array, have: Array) -> float:
    if changes.is_distribution(wanted) and have.min() >= 0:
        # A few classes hold nearly all of the probability, but the others tell as well whether a change came nearer.
        wanted, have = (np.log(precise(each) + _UNLIKELY) for each in (wanted, have))
    return length_of_difference(wanted, have) / math.sqrt(wanted.size) / (spread_of(wanted) or 1)


# What the report says


@statement
def in_place_of(wanted: Text, present: Text) -> str:
    return f"{wanted} (it has {present})"
