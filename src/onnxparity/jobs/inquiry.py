"""The loop that `compare` and `check` share: the given samples, then the search, until the sides part."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import get_args

import numpy as np

import onnxparity
from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.diagnose.doubt import doubt_about_input
from onnxparity.errors import UsageError
from onnxparity.findings import Coverage, Trigger
from onnxparity.jobs.result import Result
from onnxparity.jobs.samples import Samples
from onnxparity.noise.distance import identical
from onnxparity.report.headline import headline
from onnxparity.search import Depth, Search
from onnxparity.sides.base import Side
from onnxparity.tensors.values import Values, flatten, is_float, widened
from onnxparity.trial.trial import Trial
from onnxparity.wording import listing


@dataclass
class Inquiry:
    samples: Samples
    depth: Depth
    budget: float | None
    judge: Callable[[Trial], Diagnosis]
    remembers: bool = True
    """Whether an error no larger than one that `judge` has passed may skip it."""
    coverage: Coverage = field(init=False)
    trial: Trial | None = None
    """The one that the diagnosis is about."""
    trigger: str | None = None
    has_seen_values: bool = False

    def __post_init__(self) -> None:
        if self.depth not in get_args(Depth):
            raise UsageError(f"search takes {listing(get_args(Depth))}, not {self.depth!r}")
        self.coverage = Coverage(self.samples.source, self.samples.request.seed)
        self._search = Search(self.depth, self.budget, self.coverage, self.samples.notes)
        self._agreement = Diagnosis("identical")

    def on_samples(self, trials: Iterable[Trial]) -> Diagnosis:
        for trial in trials:
            self.coverage.samples += 1
            described = "drawn from the signature" if not trial.given else None
            if not (diagnosis := self._try(trial, described)).agrees:
                if self.coverage.samples > 1:
                    diagnosis.notes.insert(
                        0, f"The sides part on sample {self.coverage.samples}; those before it agree."
                    )
                return diagnosis
        return self._agreement

    def over_steps(self, later_steps: Iterable[Trial]) -> Diagnosis:
        for self.coverage.steps, trial in enumerate(later_steps, 2):
            if not (diagnosis := self._try(trial, f"step {self.coverage.steps} of decoding")).agrees:
                told = diagnosis.headline or headline(diagnosis.verdict, diagnosis.outputs)
                diagnosis.headline = f"the sides part at step {self.coverage.steps}: {told}"
                return diagnosis
        return self._agreement

    def by_search(self, first: Trial) -> Diagnosis:
        if self.depth != "none" and not self.samples.recordings:
            for variation, trial in self._search.trials(first, self.samples.variations(first.sample)):
                # An earlier call is no input, so there would be nothing to save.
                description = variation.description if trial.sample is not first.sample else None
                if not (diagnosis := self._try(trial, description)).agrees:
                    return diagnosis
        return self._agreement

    def _try(self, trial: Trial, description: str | None) -> Diagnosis:
        self.has_seen_values |= trial.reference.failure is None and _says_something(trial.reference.outputs)
        agreement = self._agreement
        if agreement.outputs and self.remembers and self._search.is_cleared(trial):
            if agreement.verdict == "identical" and not identical(trial.reference.outputs, trial.candidate.outputs):
                agreement.verdict, agreement.headline = (
                    "equivalent",
                    "the outputs differ in their last bit on some inputs",
                )
            return agreement
        diagnosis = self.judge(trial)
        if doubt := doubt_about_input(trial, diagnosis):
            if not agreement.outputs:
                raise UsageError(
                    f"the generated input may not be valid, as {doubt}: pass --inputs, or use --dim and --range"
                )
            self.samples.notes.append(f"Not counted: the generated input with {description}, as {doubt}.")
            return agreement
        if not diagnosis.agrees:
            self.trial, self.trigger = trial, description
            return diagnosis
        self._search.clear(trial)
        if agreement.verdict == "identical":  # the first input that differs at all gives the figures
            self._agreement, diagnosis.notes = diagnosis, agreement.notes + diagnosis.notes
        elif not agreement.notes:
            agreement.notes = diagnosis.notes
        return diagnosis

    def result(self, diagnosis: Diagnosis, sides: list[Side]) -> Result:
        self.coverage.regions_agreeing = diagnosis.regions_agreeing
        return Result(
            verdict=diagnosis.verdict,
            summary=diagnosis.headline or headline(diagnosis.verdict, diagnosis.outputs),
            findings=diagnosis.findings,
            outputs=diagnosis.outputs,
            notes=list(dict.fromkeys(diagnosis.notes + self.samples.notes)),
            coverage=self.coverage,
            trigger=Trigger(self.trigger) if self.trigger and diagnosis.findings else None,
            versions=versions(sides),
            _files=tuple(file for side in sides for file in side.files),
            failing_input=self.trial.sample if self.trial and diagnosis.findings else None,
        )


def _says_something(outputs: Values) -> bool:
    """Any two models agree on outputs that are empty, or all NaN."""
    return any(
        array.size and not (is_float(array.dtype) and np.isnan(widened(array)).all())
        for array in flatten(outputs).values()
    )


def versions(sides: Iterable[Side]) -> dict[str, str]:
    runtimes = {side.name: side.version() for side in sides}
    return {"onnxparity": onnxparity.__version__, "onnx": version("onnx")} | {
        name: text for name, text in runtimes.items() if text
    }
