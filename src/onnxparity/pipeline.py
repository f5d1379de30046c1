"""One comparison, from top to bottom.

`Comparison.run` goes through the stages: validity, the given samples, decoding, all samples together, the search, and
a server's batches. Each input is judged by `verdict.judge`, and a failure is explained by `causes.diagnose`. The first
failure ends the comparison. `Comparison.verify` then applies the fixes, and compares again.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, get_args

from onnxparity import policy, progress
from onnxparity.accept import Accepted
from onnxparity.causes.batch_dependence import batch_dependence
from onnxparity.causes.diagnose import explain
from onnxparity.causes.explanation import record_verification
from onnxparity.causes.problem import Diagnosis
from onnxparity.causes.rounding import inaccurate_operator
from onnxparity.causes.unexplained import blameless_miss, drift
from onnxparity.checks.validity import diagnose_invalid, violations_of
from onnxparity.errors import UsageError
from onnxparity.findings import Coverage, Gap, Measured, Quality, SetAside
from onnxparity.limits import MAX_STARTS, MAX_VERIFIED_BYTES
from onnxparity.localize.optimizer import unknown_passes
from onnxparity.options import Depth
from onnxparity.quality.accuracy import Tally, worst_first
from onnxparity.quality.criteria import Criteria
from onnxparity.quality.ranking import reduced_kind
from onnxparity.quality.scorecard import Scorecard
from onnxparity.repair.cures import cured, for_later_steps
from onnxparity.report import headlines, note
from onnxparity.report.quality import missed_requirement
from onnxparity.scenarios.decoding import Decoder
from onnxparity.scenarios.samples import Samples
from onnxparity.scenarios.search import Search
from onnxparity.scenarios.text.feeds import LOGITS
from onnxparity.scenarios.text.generation import Decoding, Generator, error_of
from onnxparity.signals import Signal
from onnxparity.tensors.values import Values, flatten
from onnxparity.tensors.write import checksum
from onnxparity.trial import Pair, Trial
from onnxparity.verdict.experiments import Experiments
from onnxparity.verdict.judge import Judgement, judge, judge_drift, judge_together
from onnxparity.verdict.tolerance import Tolerance
from onnxparity.wording import count, listing

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """What a comparison tries, and by what standard."""

    search: Depth
    budget: float | None = None
    """Seconds for the search."""
    tolerance: Tolerance | None = None
    decoder: Decoder | None = None
    known: Accepted = field(default_factory=Accepted)
    criteria: Criteria = field(default_factory=Criteria)
    explains: bool = True
    """Whether a failure is explained. The test of a fix needs only the verdict."""
    is_one_of_many: bool = False
    """Whether it is one sample of a sweep, which judges its samples together and tests no batches."""
    generator: Generator | None = None
    """For samples that are prompts."""

    def __post_init__(self) -> None:
        if self.search not in get_args(Depth):
            raise UsageError(f"search takes {listing(get_args(Depth), last='or')}, not {self.search!r}")


class Comparison:
    """Each stage is a generator of failures. It runs only as far as `conclude` reads it."""

    first: Trial
    """The trial of the first sample, once `start` has run it."""

    def __init__(self, samples: Samples, plan: Plan) -> None:
        self.samples, self.plan, self.coverage = samples, plan, samples.coverage
        self.tally = Tally()
        """The accuracy of a float16 or quantized candidate."""
        self.scorecard = Scorecard(plan.criteria)
        self.measured: Measured | None = None
        """What the latest sample adds to the quality."""
        self._unjudged: Iterator[Trial] = iter(())
        self._is_all_measured = False
        self.pooled: dict[str, Signal] = {}
        """Each quantized output's signal over the given samples."""
        self._passes = _Passes(plan)
        self._inconclusive: Diagnosis | None = None
        self._starts: dict[str, Values] = {}
        """The few samples that decoding and the search start from."""
        self._noisiest: tuple[float, Experiments] | None = None
        self._decoded: Decoding | None = None
        """The latest prompt's decoding."""

    def run(self, also: Iterable[Trial] = ()) -> Diagnosis:
        """Compare the sides. `also` are trials of other sides, whose inputs are tried first."""
        return self.conclude(self._stages(also))

    def _stages(self, also: Iterable[Trial]) -> Iterator[Diagnosis]:
        trials = self.start()
        if violations := violations_of(self.first, self.samples.notes):
            self.coverage.samples = 1
            yield (invalid := diagnose_invalid(self.first, violations, can_compare=not self.samples.obstacle))
            if not invalid.outputs or not all(gap.agrees for gap in invalid.outputs) or self.first.has_failed():
                return
        if self.samples.obstacle and not self.first.has_failed():
            self._inconclusive = Diagnosis("inconclusive", headline=self.samples.obstacle)
        for trial in also:
            yield from self._try(self.samples.pair.run(trial.sample, given=trial.given), "an earlier input")
        yield from self.given(trials)
        if not self.plan.is_one_of_many:
            yield from self._decoding()
            yield from self._together(self.pooled)
            yield from self.search()
            yield from self._served_batches()

    def conclude(self, failures: Iterable[Diagnosis]) -> Diagnosis:
        """Take the first failure with a new fault; or else the first that `--accept` knows; or else the agreement."""
        known, accepted = self.plan.known, None
        for failure in failures:
            if not known.accepts(failure):
                return failure
            accepted = accepted or failure
        diagnosis = (
            self._inconclusive
            or accepted
            or self._passes.diagnosis(self.coverage, self.pooled, self.scorecard.quality())
        )
        diagnosis.notes += known.notes()
        return diagnosis

    def start(self) -> Iterator[Trial]:
        """Run both sides on the first sample, and give the trials of all."""
        trials = self.samples.trials()
        self.first = next(trials)
        self.samples.notes += [told for run in self.first.graph_runs for told in unknown_passes(run)]
        self.samples.notes += [note.SERVER_IS_OPAQUE for side in self.samples.pair.sides if side.batcher]
        self._unjudged = self._measuring(chain([self.first], trials))
        return self._unjudged

    @property
    def measures_quality(self) -> bool:
        return self.plan.criteria.is_asked or bool(self.plan.generator) or reduced_kind(self.samples.pair) is not None

    def _measuring(self, trials: Iterable[Trial]) -> Iterator[Trial]:
        """Pass the trials on, and measure each one's quality on the way."""
        is_wanted = self.measures_quality
        for number, trial in enumerate(trials, 1):
            if is_wanted:
                self.measured = None if trial.has_failed() else self._measure(trial, self.samples.name(number))
                self.scorecard.add(self.measured, self.samples.name(number))
            yield trial
        self._is_all_measured = True

    def _measure(self, trial: Trial, name: str) -> Measured | None:
        """Measure one sample. A prompt is decoded for that, and measured over all its steps."""
        answers, self._decoded = (trial.reference.outputs, trial.candidate.outputs, trial.sample), None
        if self.plan.generator and error_of(trial) < math.inf:
            self._decoded = Decoding(self.plan.generator, trial).run()
            answers = self._decoded.answers()
            if self.plan.explains or self.plan.criteria.requirements:
                self.scorecard.add_generated(self._decoded.generated(name))
        self.tally.add(*answers)
        return self.plan.criteria.measure(*answers)

    def measured_trials(self) -> list[Trial]:
        """Run the user's samples again. A prompt is run with all the tokens that it was decoded with, in one go."""
        trials, generator = self.samples.held_trials(), self.plan.generator
        return [Decoding(generator, trial).run().at_once() for trial in trials] if generator else trials

    def measure_the_rest(self) -> bool:
        """Measure the samples that a failure left unread. False if a side died or hung, as it might on each."""
        for number, trial in enumerate(self._unjudged if self.measures_quality else (), 1):
            progress.say(f"measuring the quality on {count(number, 'more sample')}")
            if any(run.failure and not run.failure.is_refusal for run in trial.runs):
                return False
        return True

    def given(self, trials: Iterable[Trial]) -> Iterator[Diagnosis]:
        """Judge the user's samples, or else the one that was generated."""
        # Judging a quantized sample is costly and its quality takes all samples anyway, so a failure is sought early.
        is_sorted = reduced_kind(self.samples.pair) == "quantized" and not self.samples.recordings
        is_sorted = is_sorted and not self.plan.generator
        numbered = enumerate(trials, 1)
        for judged, (number, trial) in enumerate(worst_first(numbered) if is_sorted else numbered, 1):
            self.coverage.samples = judged
            progress.say(f"comparing sample {judged:,}")
            # Chosen by their content, so that the order of the samples does not decide what the search finds.
            starts = self._starts | {checksum(flatten(trial.sample)): trial.sample}
            self._starts = dict(sorted(starts.items())[:MAX_STARTS])
            description = f"sample {number}" if trial.given else "drawn from the input shapes"
            for failure in chain(self._try(trial, description, is_new=not trial.given), self._steps()):
                name = self.samples.name(number)
                told = note.failing_sample(name) if is_sorted else note.first_failing_sample(number)
                failure.notes[:0] = [told] * (number > 1)
                yield failure
            if judged == 1 and self._is_all_measured and self.scorecard.samples > 1 and self.pooled:
                yield from self._together({name: self.scorecard.signals[name] for name in self.pooled})

    def _steps(self) -> Iterator[Diagnosis]:
        """Judge the later steps of the latest prompt, and then what their errors add up to."""
        if not (decoded := self._decoded):
            return
        self.coverage.steps = max(self.coverage.steps, decoded.steps)
        self.samples.notes += decoded.notes()
        for step, trial in decoded.trials():
            for failure in self._try(trial, f"step {step} of decoding", is_new=False):
                for each in failure.explanations if trial.pair.sides != decoded.first.pair.sides else ():
                    each.cures = list(map(for_later_steps, each.cures))
                yield replace(failure, headline=headlines.at_step(step, failure.summary()))
        signal = self.measured.signals.get(LOGITS) if self.measured and not decoded.has_failed else None
        if self.pooled:
            self.pooled[LOGITS] = self.scorecard.signals[LOGITS]
        is_left = self.pooled or self.plan.tolerance or self.plan.criteria.requirements
        if not (judgement := judge_drift(LOGITS, signal, has_ceiling=not is_left)).passes:
            yield Diagnosis(judgement.verdict, [drift(signal)], judgement.outputs, trial=decoded.first)

    def _decoding(self) -> Iterator[Diagnosis]:
        """Judge the later steps of decoding."""
        if not (decoder := self.plan.decoder):
            return
        for start in self._start_trials():
            for step, trial in enumerate(decoder.later_steps(start), 2):
                self.coverage.steps = step
                for failure in self._try(trial, f"step {step} of decoding"):
                    yield replace(failure, headline=headlines.at_step(step, failure.summary()))

    def _together(self, pooled: dict[str, Signal]) -> Iterator[Diagnosis]:
        """Judge the requirements or the quantized outputs over all the samples. The worst explains a failure."""
        quality = self.scorecard.quality()
        if self.plan.criteria.requirements and quality is None:
            raise UsageError("no output can be measured, so --require cannot be checked")
        judgement = judge_together(self._passes.outputs(), pooled, quality)
        _log.debug("all samples together: %s", judgement.verdict)
        if judgement.passes:
            return
        self.coverage.samples = max(self.coverage.samples, self.scorecard.samples)
        worst = self._noisiest[1] if self._noisiest else Experiments(self.first)
        missed = next((each for each in quality.requirements if not each.is_met), None) if quality else None
        if not (quality and missed):
            yield self._diagnosis(worst, judgement)
            return
        blameless = blameless_miss(self.samples, self.plan.criteria, missed) if self.plan.explains else None
        diagnosis = (
            Diagnosis("different", [blameless], judgement.outputs) if blameless else self._diagnosis(worst, judgement)
        )
        yield replace(diagnosis, headline=missed_requirement(missed, quality.metrics.get(missed.metric)))

    def searched_again(self, seed: int) -> Diagnosis:
        """Go on from a comparison that passed, with another search."""
        self.samples.request = replace(self.samples.request, seed=seed)
        return self.conclude(self.search())

    def search(self) -> Iterator[Diagnosis]:
        """Judge variations of a few of the samples."""
        if self.plan.search == "none" or self.samples.recordings:
            return
        search = Search(self.plan.search, self.plan.budget, self.coverage, self.samples.notes)
        # Variations on a prompt draw their own tokens, so one prompt is as good as several.
        for start in islice(self._start_trials(), 1 if self._decoded else None):
            for variation, tried in search.trials(start, self.samples.variations(start.sample)):
                if trial := self._decoded.to_judge(tried) if self._decoded else tried:
                    # A second call of a module has the same input, so there would be nothing to save.
                    yield from self._try(trial, variation.description, is_new=trial.sample is not start.sample)

    def _served_batches(self) -> Iterator[Diagnosis]:
        """Test whether a server mixes its callers' rows."""
        for run in self.first.runs:
            if run.side.batcher and not run.failure and (found := batch_dependence(self.samples, self.first, run)):
                yield Diagnosis("different", [found])

    def _start_trials(self) -> Iterator[Trial]:
        first = self.first
        trials = (first if sample is first.sample else first.pair.run(sample) for sample in self._starts.values())
        return (trial for trial in trials if not trial.reference.failure)

    def _try(self, trial: Trial, description: str, *, is_new: bool = True) -> Iterator[Diagnosis]:
        """Judge one input, and yield its diagnosis if it fails. `is_new` says that the user does not have it."""
        experiments = Experiments(trial)
        judgement = judge(experiments, self.plan.tolerance, self.plan.criteria.requirements)
        _log.debug("%s: %s", description, judgement.reason or judgement.verdict)
        for name, signal in judgement.pooled.items():
            self.pooled[name] = self.pooled.get(name, Signal()) + signal
            if self._noisiest is None or signal.error_to_spread > self._noisiest[0]:
                self._noisiest = signal.error_to_spread, experiments
        if judgement.passes:
            self._passes.add(experiments, judgement)
        elif judgement.reason and judgement.is_set_aside:
            self.coverage.set_aside.append(SetAside(description, judgement.reason))
        elif judgement.reason:  # a later input may still show a fault, which says more
            told = headlines.no_verdict(description, judgement.reason)
            self._inconclusive = self._inconclusive or Diagnosis("inconclusive", [], judgement.outputs, headline=told)
        else:
            diagnosis = self._diagnosis(experiments, judgement)
            yield replace(diagnosis, trigger=diagnosis.trigger or (description if is_new else None))

    def _diagnosis(self, experiments: Experiments, judgement: Judgement) -> Diagnosis:
        if not self.plan.explains:
            return Diagnosis(judgement.verdict, outputs=judgement.outputs)
        return explain(experiments, judgement, self.plan.tolerance, None if self.plan.is_one_of_many else self.samples)

    def verify(self, diagnosis: Diagnosis, procedure: Callable[["Comparison"], Diagnosis] | None = None) -> None:
        """Apply all the fixes, and compare again, by `procedure` if it is given. They are verified if that passes."""
        cures = [explanation.cures for explanation in diagnosis.explanations]
        if not cures or not all(cures) or not diagnosis.trial:
            return
        progress.say("verifying the fix")
        _log.debug("comparing again, with the fixes applied")
        try:
            self.samples.hold(MAX_VERIFIED_BYTES)
            if pair := cured(self.samples.pair, chain(*cures), is_invalid=diagnosis.verdict == "invalid"):
                again, failed = self.of(pair, explains=False), [diagnosis.trial] * self.samples.is_new(diagnosis.trial)
                outcome = procedure(again) if procedure else again.run(failed)
                _log.debug("with the fixes: %s", outcome.verdict)
                record_verification(diagnosis.explanations, passed=outcome.agrees)
        except UsageError as error:
            _log.debug("the fixed model cannot be compared, so nothing is verified: %s", error)

    def of(self, pair: Pair, seed: int | None = None, **changes: Any) -> "Comparison":
        """Make a new comparison of other sides, on the samples that are held, with `changes` to the plan."""
        return Comparison(self.samples.of(pair, seed), replace(self.plan, known=Accepted(), **changes))


class _Passes:
    """What the inputs that passed have shown, which becomes the report if none fails."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._count = 0
        self._worst: dict[bool, dict[str, Gap]] = {True: {}, False: {}}
        """For the samples and for their variations, each output's worst gap."""
        self._shown: Diagnosis | None = None
        """That of the first input on which the bits differ, or else of the first input."""
        self._notes: dict[object, list[str]] = {}
        """By the kind of excuse, so that each is told once."""
        self._noisy: Experiments | None = None
        """The first float32 sample with enough error to look for an inaccurate operator."""

    def add(self, experiments: Experiments, judgement: Judgement) -> None:
        plan, is_sample = self._plan, not experiments.trial.is_variation
        self._count += 1
        for gap in judgement.outputs:
            self._worst[is_sample][gap.name] = max(self._worst[is_sample].get(gap.name, gap), gap, key=_weakness)
        kind, diagnosis = judgement.excuse and judgement.excuse.kind, Diagnosis(judgement.verdict)
        is_shown = self._shown is None or (self._shown.verdict == "identical" and judgement.verdict != "identical")
        if plan.explains and (is_shown or not self._notes.get(kind)):
            diagnosis = explain(experiments, judgement)
            self._notes[kind] = self._notes.get(kind) or diagnosis.notes
        self._shown = diagnosis if is_shown else self._shown
        errors = [gap.error_to_spread or 0 for gap in judgement.outputs if gap.basis == "rounding"]
        is_wanted = plan.explains and not plan.is_one_of_many and is_sample and not self._noisy
        if is_wanted and max(errors, default=0) > policy.NOTEWORTHY and not experiments.noise().is_reduced():
            self._noisy = experiments

    def outputs(self) -> list[Gap]:
        """Give the samples' worst gaps; or, where those gave the same bits, their variations'."""
        samples, variations = self._worst[True], self._worst[False]
        differ = any(gap.basis != "bits" for gap in samples.values())
        return list((samples if differ else samples | variations).values())

    def diagnosis(self, coverage: Coverage, pooled: dict[str, Signal], quality: Quality | None) -> Diagnosis:
        # With no sample of the user's, a few quiet variations do not outweigh the inputs that rounding swamped.
        swamped = sum(each.reason == "swamped" for each in coverage.set_aside)
        if self._shown is None or (coverage.source == "generated" and swamped >= self._count):
            return Diagnosis("inconclusive", headline=headlines.nothing_left(coverage.set_aside))
        inaccurate = inaccurate_operator(self._noisy) if self._noisy else None
        notes = [*chain(*self._notes.values()), *filter(None, [inaccurate])]
        outputs = (
            self.outputs() if self._plan.is_one_of_many else judge_together(self.outputs(), pooled, quality).outputs
        )
        tolerance = self._plan.tolerance if self._shown.verdict != "identical" else None
        headline = headlines.against_tolerance(outputs, tolerance) if tolerance else None
        return replace(self._shown, outputs=outputs, notes=notes, headline=headline, trial=None)


def _weakness(gap: Gap) -> tuple[object, ...]:
    """Order gaps from the best evidence for a pass to the weakest."""
    is_excused = gap.basis not in ("bits", "rounding")
    return not gap.agrees, is_excused, gap.error_to_spread or 0, gap.max_error or 0, gap.basis != "bits"
