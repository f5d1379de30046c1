"""The hunt for an input that shows a fault which the first one hides."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Literal

import numpy as np

from onnxparity import progress
from onnxparity.findings import Coverage
from onnxparity.scenarios.vary import Variation, Variations
from onnxparity.sides.pytorch.run import ModuleRun
from onnxparity.tensors.values import Values, flatten, is_float, widened
from onnxparity.trial import Trial

Depth = Literal["none", "quick", "thorough"]

_MOST_INPUTS = {"none": 0, "quick": 40, "thorough": 100}
_SECONDS = {"none": 0.0, "quick": 60.0, "thorough": 240.0}


@dataclass
class Search:
    depth: Depth
    seconds: float | None
    coverage: Coverage
    notes: list[str]
    _deadline: float | None = None

    def trials(self, first: Trial, variations: Variations) -> Iterator[tuple[Variation, Trial]]:
        """The variations that the reference accepts."""
        budget = _SECONDS[self.depth] if self.seconds is None else self.seconds
        deadline = self._deadline = self._deadline or time.monotonic() + budget
        for run in first.runs:
            if isinstance(run, ModuleRun):  # the only kind of side that can remember
                for earlier in _earlier_calls(run, variations):
                    second = Variation("a second call", first.sample)
                    self.coverage.variations.append(second.description)
                    yield second, first.with_side(run.role, run.side.under(earlier_calls=(earlier,)))
        was_sound = _is_free_of_nan(first.reference.outputs)
        for variation in islice(
            variations.thorough() if self.depth == "thorough" else variations.quick(), _MOST_INPUTS[self.depth]
        ):
            if time.monotonic() > deadline:
                self.notes.append(f"The input search stopped at its budget of {budget:g} s; --budget sets it.")
                return
            progress.say(f"searching: {variation.description}")
            trial = Trial(first.pair, variation.sample, given=False, origin=first)
            if trial.reference.failure or (
                was_sound and not variation.extreme and not _is_free_of_nan(trial.reference.outputs)
            ):
                self.coverage.discarded += 1
                continue
            self.coverage.variations.append(variation.description)
            yield variation, trial


def _earlier_calls(run: ModuleRun, variations: Variations) -> list[Values]:
    """A cache shows only after a call on other values, or of another size."""
    samples = [*islice(variations.other_rows(), 1, 2), *(each.sample for each in islice(variations.sizes(), 1))]
    runs = [ModuleRun(run.role, run.side, sample, run.inputs, run.names) for sample in samples]
    return [other.feeds for other in runs if other.failure is None] or [run.feeds]


def _is_free_of_nan(outputs: Values) -> bool:
    """A NaN marks an input outside the model's domain. An infinity may be a mask."""
    return not any(is_float(array.dtype) and np.isnan(widened(array)).any() for array in flatten(outputs).values())
