"""The hunt for an input that shows a fault which the first one hides."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from onnxparity import progress
from onnxparity.findings import Coverage
from onnxparity.inputs.vary import Variation, Variations
from onnxparity.options import Depth
from onnxparity.sides.side import Run, Side
from onnxparity.sides.trial import Trial
from onnxparity.tensors.values import Values, flatten

_MOST_INPUTS = {"none": 0, "quick": 40, "thorough": 100}
"""How many variations each depth of search tries. It caps the cost, and a thorough search has no other end."""
_SECONDS = {"none": 0.0, "quick": 60.0, "thorough": 240.0}
"""The default time for each depth of search, so that a slow model tries fewer inputs and still ends soon."""
_MOST_GROWTH = 4
"""Of the outputs, on inputs that are no larger. The inner values grow with them, and may fill the disk when traced."""
_SMALL_BYTES = 1 << 18
"""Outputs up to this size are cheap to look into, however they have grown."""


@dataclass
class Search:
    """Runs both sides on variations of a sample, within a limit of inputs and time, and records what it tried."""

    depth: Depth
    seconds: float | None
    coverage: Coverage
    notes: list[str]
    _deadline: float | None = None

    def trials(self, first: Trial, variations: Variations) -> Iterator[tuple[Variation, Trial]]:
        """Run the variations, and yield each that the reference accepts with its trial."""
        budget = _SECONDS[self.depth] if self.seconds is None else self.seconds
        deadline = self._deadline = self._deadline or time.monotonic() + budget
        for run in first.runs:
            for side in _after_earlier_calls(run, variations):
                second = Variation("a second call", first.sample)
                self.coverage.variations.append(second.description)
                yield second, first.with_side(run.role, side)
        wanted = variations.thorough() if self.depth == "thorough" else variations.quick()
        for variation in islice(wanted, _MOST_INPUTS[self.depth]):
            if time.monotonic() > deadline:
                self.notes.append(search_stopped(budget))
                return
            progress.say(f"searching: {variation.description}")
            run = first.pair.run_side("reference", variation.sample)
            if run.failure or _has_run_away(run, first.reference):
                self.coverage.discarded += 1
                continue
            self.coverage.variations.append(variation.description)
            trial = Trial(first.pair, run, first.pair.run_side("candidate", run.sample), False, first)
            is_typical = not (variation.is_scaled or variation.extreme)
            yield variation, replace(trial, is_typical=is_typical, is_extreme=variation.extreme)


def _has_run_away(run: Run, usual: Run) -> bool:
    """Say whether values that set a length, such as a voice's speed, made the work far larger than the sample's."""
    if usual.failure or _bytes(run.sample) > _bytes(usual.sample):
        return False
    return _bytes(run.outputs) > max(_MOST_GROWTH * _bytes(usual.outputs), _SMALL_BYTES)


def _bytes(values: Values) -> int:
    return sum(each.nbytes for each in flatten(values).values())


def _after_earlier_calls(run: Run, variations: Variations) -> list[Side]:
    """Give the side after each of a few calls, if it can remember. A cache shows only after other values or sizes."""
    if run.side.after(run.feeds) is None:
        return []
    samples = [*islice(variations.other_rows(), 1, 2), *(each.sample for each in islice(variations.sizes(), 1))]
    calls = [other.feeds for other in map(run.rerun, samples) if other.failure is None] or [run.feeds]
    return list(filter(None, map(run.side.after, calls)))


# What the report says


def search_stopped(seconds: float) -> str:
    return f"The input search stopped at its budget of {seconds:g} s; --budget sets it."
