"""The loop that `compare` and `check` share: the given samples, then the search, until the sides part."""

from collections.abc import Iterable
from importlib.metadata import version
from typing import get_args

import numpy as np

import onnxparity
from onnxparity import progress
from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.diagnose.doubt import doubt_about_input
from onnxparity.diagnose.tolerance import Tolerance
from onnxparity.diagnose.trial import diagnose
from onnxparity.errors import UsageError
from onnxparity.findings import Coverage, Trigger
from onnxparity.jobs.known import Known
from onnxparity.jobs.precision import reduced_kind
from onnxparity.jobs.result import Result
from onnxparity.jobs.samples import Samples
from onnxparity.noise.accuracy import Tally
from onnxparity.noise.distance import identical
from onnxparity.report.headline import headline
from onnxparity.search import Depth, Search
from onnxparity.sides.base import Side
from onnxparity.tensors.values import Values, flatten, is_float, widened
from onnxparity.trial.decoding import Decoder
from onnxparity.trial.trial import Trial
from onnxparity.wording import listing


class Inquiry:
    def __init__(
        self,
        samples: Samples,
        depth: Depth,
        budget: float | None,
        tolerance: Tolerance | None = None,
        known: Known | None = None,
    ) -> None:
        if depth not in get_args(Depth):
            raise UsageError(f"search takes {listing(get_args(Depth), last='or')}, not {depth!r}")
        samples.fix_draws()
        self.samples = samples
        self.tolerance = tolerance
        self.judge = tolerance.diagnose if tolerance else diagnose
        self.coverage = Coverage(samples.source, samples.request.seed)
        self.tally = Tally()
        self.decoder: Decoder | None = None
        self.first: Trial | None = None
        self.trial: Trial | None = None
        """The one that the diagnosis is about."""
        self.trigger: str | None = None
        self.has_seen_values = False
        self._known = known or Known()
        self._set_aside: tuple[Diagnosis, Trial | None, str | None] | None = None
        self._search = Search(depth, budget, self.coverage, samples.notes)
        self._agreement = Diagnosis("identical")
        self._is_reduced = reduced_kind(samples.pair) is not None

    def with_candidate(self, side: Side, seed: int, *, must_search: bool = False) -> "Inquiry":
        samples = self.samples.with_sides(self.samples.as_given.reference, side, seed)
        depth, seconds = self._search.depth, self._search.seconds
        if must_search and (depth == "none" or seconds == 0):
            depth, seconds = "quick", None
        other = Inquiry(samples, depth, seconds, self.tolerance)
        other.decoder = self.decoder
        return other

    def on_samples(self, trials: Iterable[Trial]) -> Diagnosis:
        for trial in trials:
            self.coverage.samples += 1
            progress.say(f"comparing sample {self.coverage.samples:,}")
            if self._is_reduced and not any(run.failure for run in trial.runs):
                self.tally.add(trial.reference.outputs, trial.candidate.outputs)
            described = "drawn from the signature" if not trial.given else None
            if not (diagnosis := self._try(trial, described)).agrees:
                if self.coverage.samples > 1:
                    diagnosis.notes.insert(
                        0, f"The sides part on sample {self.coverage.samples}; those before it agree."
                    )
                return diagnosis
        return self._agreement

    def over_steps(self, later_steps: Iterable[Trial]) -> Diagnosis:
        for step, trial in enumerate(later_steps, 2):
            self.coverage.steps = step
            if not (diagnosis := self._try(trial, f"step {step} of decoding")).agrees:
                diagnosis.headline = f"the sides part at step {step}: {summary_of(diagnosis)}"
                return diagnosis
        return self._agreement

    def by_search(self, first: Trial) -> Diagnosis:
        if self._search.depth != "none" and not self.samples.recordings:
            for variation, trial in self._search.trials(first, self.samples.variations(first.sample)):
                # An earlier call is no input, so there would be nothing to save.
                description = variation.description if trial.sample is not first.sample else None
                if not (diagnosis := self._try(trial, description)).agrees:
                    return diagnosis
        return self._agreement

    def _try(self, trial: Trial, description: str | None) -> Diagnosis:
        """A diagnosis with a new finding; or else what is known so far of the sides' agreement."""
        self.has_seen_values |= trial.reference.failure is None and says_something(trial.reference.outputs)
        if self._passes_unmeasured(trial):
            return self._agreement
        diagnosis = self.judge(trial)
        if doubt := doubt_about_input(trial, diagnosis):
            if not self._agreement.outputs:
                raise UsageError(
                    f"the generated input may not be valid, as {doubt}: pass --inputs, or use --dim and --range"
                )
            self.samples.notes.append(f"Not counted: the generated input with {description}, as {doubt}.")
        elif diagnosis.agrees:
            self._note_agreement(trial, diagnosis)
        else:
            self.trial, self.trigger = trial, description
            if not self.set_aside_if_known(diagnosis):
                return diagnosis
        return self._agreement

    def _passes_unmeasured(self, trial: Trial) -> bool:
        """Whether its error is of a size already explained. The user's tolerance is asked about all their inputs."""
        agreement = self._agreement
        if not agreement.outputs or (self.tolerance and not trial.is_variation) or not self._search.is_cleared(trial):
            return False
        if agreement.verdict == "identical" and not identical(trial.reference.outputs, trial.candidate.outputs):
            agreement.verdict, agreement.headline = "equivalent", "the outputs differ in their last bit on some inputs"
        return True

    def _note_agreement(self, trial: Trial, diagnosis: Diagnosis) -> None:
        if not self.tolerance or diagnosis.is_over_budget:
            self._search.clear(trial)
        if self._agreement.verdict == "identical":  # the first input that differs at all gives the figures
            self._agreement, diagnosis.notes = diagnosis, self._agreement.notes + diagnosis.notes
        elif not self._agreement.notes:
            self._agreement.notes = diagnosis.notes

    def set_aside_if_known(self, diagnosis: Diagnosis) -> bool:
        """The work then goes on, since a new finding may show only later."""
        if not self._known.accepts(diagnosis, is_variation=bool(self.trial and self.trial.is_variation)):
            return False
        self._set_aside = self._set_aside or (diagnosis, self.trial, self.trigger)
        self.trial = self.trigger = None
        return True

    def concluded(self, last: Diagnosis) -> Diagnosis:
        """The last diagnosis if it has something new; or else the first that was set aside."""
        if not last.agrees and not self.set_aside_if_known(last):
            return last
        if self._set_aside:
            last, self.trial, self.trigger = self._set_aside
        last.notes += self._known.notes()
        return last

    def result(self, diagnosis: Diagnosis) -> Result:
        sides = [self.samples.as_given.reference, self.samples.as_given.candidate]
        self.coverage.regions_agreeing = diagnosis.survey.agreeing if diagnosis.survey else None
        return Result(
            verdict=diagnosis.verdict,
            summary=summary_of(diagnosis),
            findings=diagnosis.findings,
            outputs=diagnosis.outputs,
            notes=list(dict.fromkeys(diagnosis.notes + self.samples.notes)),
            coverage=self.coverage,
            reference=sides[0].name,
            candidate=sides[1].name,
            trigger=Trigger(self.trigger) if self.trigger and diagnosis.findings else None,
            versions=versions(sides),
            _files=tuple(file for side in sides for file in side.files),
            failing_input=self.trial.sample if self.trial and diagnosis.findings else None,
        )


def summary_of(diagnosis: Diagnosis) -> str:
    return diagnosis.headline or headline(diagnosis.verdict, diagnosis.outputs)


def says_something(outputs: Values) -> bool:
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
