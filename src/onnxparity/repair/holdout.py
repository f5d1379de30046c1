"""The user's samples in two parts: those that a rescue is fitted to, and those that it is then checked on."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from onnxparity.evidence.metrics.measuring import measure
from onnxparity.evidence.metrics.scorecard import Scorecard
from onnxparity.evidence.metrics.tasks import Scoring
from onnxparity.sides.trial import Trial
from onnxparity.tensors.values import Array, Values

_PARTS = 3
"""One sample in this many is held out. Fewer would check little, and more would leave little to fit to."""
_LEAST_ROWS = 12
"""A lone batch is split by its rows if it has this many."""


@dataclass(frozen=True)
class Split:
    trials: list[Trial]
    scoring: Scoring
    labels: dict[Trial, Array]

    @classmethod
    def of(cls, trials: list[Trial], scoring: Scoring) -> "Split":
        """Split the trials, or the rows of each where they are too few."""
        trials = trials if len(trials) >= _PARTS else [part for trial in trials for part in _by_rows(trial)]
        labels, start = {}, 0
        for trial in trials if scoring.labels is not None else ():
            measured = measure(trial.with_answer(trial.reference.outputs), scoring) or {}
            end = start + sum(len(each.classes) for each in measured.values() if "accuracy" in each.metrics)
            labels[trial], start = np.asarray(scoring.labels)[start:end], end
        return cls(trials, scoring, labels)

    @property
    def held_out(self) -> list[Trial]:
        return self.trials[_PARTS - 1 :: _PARTS]

    @property
    def fitting(self) -> list[Trial]:
        return [trial for index, trial in enumerate(self.trials, 1) if index % _PARTS]

    def scorecard(self, results: Iterable[tuple[Trial, Values]]) -> Scorecard:
        """Score a candidate's outputs on some of the trials."""
        measured = {trial: measure(trial.with_answer(each), self.scoring) for trial, each in results}
        labels = np.concatenate([self.labels[trial] for trial in measured]) if self.labels else None
        scorecard = Scorecard(replace(self.scoring, labels=labels))
        for each in measured.values():
            scorecard.add(each)
        return scorecard


def _by_rows(trial: Trial) -> list[Trial]:
    """Run a batch in parts, if the sides take them."""
    lengths = {getattr(value, "shape", ())[:1] for value in trial.sample.values()}
    if len(lengths) != 1 or lengths.pop() < (_LEAST_ROWS,):
        return [trial]
    pieces = zip(*(np.array_split(value, _PARTS) for value in trial.sample.values()), strict=True)
    parts = [trial.pair.run(dict(zip(trial.sample, piece, strict=True))) for piece in pieces]
    return [trial] if any(part.has_failed() for part in parts) else parts
