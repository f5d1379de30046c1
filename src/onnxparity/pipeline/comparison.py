"""One comparison, from top to bottom.

`Comparison.run` goes through the stages: validity, the given samples, decoding, all samples together, the search, and
a server's batches. Each input is judged by `verdict.judge`, and a failure is explained by `causes.diagnose`. The first
failure ends the comparison. `Comparison.verify` then applies the fixes, and compares again.
"""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from onnxparity import deadline, progress
from onnxparity.accept import Accepted
from onnxparity.causes.batch_dependence import batch_dependence
from onnxparity.causes.diagnose import explain, explained_so_far, problem_of
from onnxparity.causes.explanation import record_verification
from onnxparity.causes.preprocessing.own import own_preprocessing
from onnxparity.causes.problem import Diagnosis
from onnxparity.causes.unexplained import blameless_miss, drift
from onnxparity.checks.validity import diagnose_invalid, violations_of
from onnxparity.errors import UsageError
from onnxparity.findings import Measured, SetAside
from onnxparity.limits import DEFAULT_DIAGNOSIS_TIME, MAX_STARTS, MAX_VERIFIED_BYTES
from onnxparity.localize.optimizer import unknown_passes
from onnxparity.pipeline.agreement import Agreement
from onnxparity.pipeline.plan import Plan
from onnxparity.quality.accuracy import Tally, worst_first
from onnxparity.quality.ranking import reduced_kind
from onnxparity.quality.scorecard import Scorecard
from onnxparity.repair.cures import cured, for_later_steps
from onnxparity.report import headlines, note
from onnxparity.report.quality import missed_requirement
from onnxparity.scenarios.samples import Samples
from onnxparity.scenarios.search import Search
from onnxparity.scenarios.text.feeds import LOGITS
from onnxparity.scenarios.text.generation import Decoding, error_of
from onnxparity.signals import Signal
from onnxparity.tensors.values import Values, flatten
from onnxparity.tensors.write import checksum
from onnxparity.trial import Pair, Trial
from onnxparity.verdict.experiments import Experiments
from onnxparity.verdict.judge import Judgement, judge, judge_drift, judge_together
from onnxparity.wording import count

_log = logging.getLogger(__name__)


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
        self._agreement = Agreement(plan)
        self._inconclusive: Diagnosis | None = None
        self._starts: dict[str, Values] = {}
        """The few samples that decoding and the search start from."""
        self._noisiest: tuple[float, Experiments] | None = None
        self._decoded: Decoding | None = None
        """The latest prompt's decoding."""
        self.so_far: Callable[[], Diagnosis] = partial(Diagnosis, "inconclusive", headline=headlines.INTERRUPTED)
        """Gives what is known by now, with no further experiment."""
        self._diagnosed_for = 0.0
        """The seconds that the latest diagnosis took."""

    def run(self, also: Iterable[Trial] = (), started: Iterator[Trial] | None = None) -> Diagnosis:
        """Compare the sides. `also` are trials of other sides, whose inputs are tried first.

        `started` is what `start` gave, if the caller has called that.
        """
        return self.conclude(self._stages(also, started or self.start()))

    def _stages(self, also: Iterable[Trial], trials: Iterator[Trial]) -> Iterator[Diagnosis]:
        if violations := violations_of(self.first, self.samples.notes):
            self.coverage.samples = 1
            invalid = diagnose_invalid(self.first, violations, can_compare=False)
            self.settle(invalid)
            with deadline.within(self.plan.diagnosis_time) as limit:
                invalid = diagnose_invalid(self.first, violations, can_compare=not self.samples.obstacle)
            yield invalid.cut_short("out of time") if limit.has_cut_short else invalid
            if not invalid.outputs or not all(gap.agrees for gap in invalid.outputs) or self.first.has_failed():
                return
        if self.samples.obstacle and not self.first.has_failed():
            self._inconclusive = Diagnosis("inconclusive", headline=self.samples.obstacle)
        for trial in also:
            yield from self._try(self.samples.pair.run(trial.sample, given=trial.given), "an earlier input")
        yield from self.given(trials)
        if not self.plan.is_one_of_many:
            if found := own_preprocessing(self.samples):
                yield Diagnosis("different", [found])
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
            or self._agreement.diagnosis(self.coverage, self.pooled, self.scorecard.quality())
        )
        diagnosis.notes += known.notes()
        return diagnosis

    def settle(self, diagnosis: Diagnosis) -> None:
        """Take this as the outcome, which only gets further details."""
        if self._is_all_measured:  # too many labels are a mistake of usage, which has no verdict
            self.scorecard.check_complete()
        self.so_far = lambda: diagnosis
        self._announce(diagnosis)

    def _announce(self, diagnosis: Diagnosis) -> None:
        """Tell the verdict. Beside `--accept`, what that means is known only at the end."""
        if self.plan.command and self.plan.known.is_empty:
            progress.announce(diagnosis.verdict, diagnosis.summary(one_model=self.plan.command == "check"))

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
            for failure in self._try(trial, f"step {step} of decoding", is_new=False, step=step):
                for each in failure.explanations if trial.pair.sides != decoded.first.pair.sides else ():
                    each.cures = list(map(for_later_steps, each.cures))
                yield failure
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
                yield from self._try(trial, f"step {step} of decoding", step=step)

    def _together(self, pooled: dict[str, Signal]) -> Iterator[Diagnosis]:
        """Judge the requirements or the quantized outputs over all the samples. The worst explains a failure."""
        quality = self.scorecard.quality()
        if self.plan.criteria.requirements and quality is None:
            raise UsageError("no output can be measured, so --require cannot be checked")
        judgement = judge_together(self._agreement.outputs(), pooled, quality)
        _log.debug("all samples together: %s", judgement.verdict)
        if judgement.passes:
            return
        self.coverage.samples = max(self.coverage.samples, self.scorecard.samples)
        worst = self._noisiest[1] if self._noisiest else Experiments(self.first)
        missed = next((each for each in quality.requirements if not each.is_met), None) if quality else None
        if not (quality and missed):
            yield self._diagnosis(worst, judgement)
            return
        told = missed_requirement(missed, quality.metrics.get(missed.metric))
        blameless = blameless_miss(self.samples, self.plan.criteria, missed) if self.plan.explains else None
        if blameless:
            yield Diagnosis("different", [blameless], judgement.outputs, headline=told)
        else:
            yield self._diagnosis(worst, judgement, lambda _: told)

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

    def _try(
        self, trial: Trial, description: str, *, is_new: bool = True, step: int | None = None
    ) -> Iterator[Diagnosis]:
        """Judge one input, and yield its diagnosis if it fails. `is_new` says that the user does not have it."""
        # A short limit on the diagnosis must not change a verdict.
        experiments = Experiments(trial, max(self.plan.diagnosis_time, DEFAULT_DIAGNOSIS_TIME))
        judgement = judge(experiments, self.plan.tolerance, self.plan.criteria.requirements)
        _log.debug("%s: %s", description, judgement.reason or judgement.verdict)
        for name, signal in judgement.pooled.items():
            self.pooled[name] = self.pooled.get(name, Signal()) + signal
            if self._noisiest is None or signal.error_to_spread > self._noisiest[0]:
                self._noisiest = signal.error_to_spread, experiments
        if judgement.passes:
            self._agreement.add(experiments, judgement)
            del experiments
            trial.drop_inner_values()
        elif judgement.reason and judgement.is_set_aside:
            self.coverage.set_aside.append(SetAside(description, judgement.reason))
        elif judgement.reason:  # a later input may still show a fault, which says more
            told = headlines.no_verdict(description, judgement.reason)
            self._inconclusive = self._inconclusive or Diagnosis("inconclusive", [], judgement.outputs, headline=told)
        else:
            diagnosis = self._diagnosis(experiments, judgement, partial(headlines.at_step, step) if step else None)
            yield replace(diagnosis, trigger=diagnosis.trigger or (description if is_new else None))

    def _diagnosis(
        self, experiments: Experiments, judgement: Judgement, retell: Callable[[str], str] | None = None
    ) -> Diagnosis:
        """Announce a failure, and explain it while there is time. `retell` makes its headline from the usual one."""
        if not self.plan.explains:
            return Diagnosis(judgement.verdict, outputs=judgement.outputs)
        samples, start = None if self.plan.is_one_of_many else self.samples, time.monotonic()
        problem = problem_of(experiments, judgement, self.plan.tolerance, samples)

        def told(diagnosis: Diagnosis) -> Diagnosis:
            return replace(diagnosis, headline=retell(diagnosis.summary())) if retell else diagnosis

        self.so_far = lambda: told(explained_so_far(problem))
        # An input that both sides refuse may turn out to be the user's mistake.
        if not all(run.failure for run in experiments.trial.runs):
            self._announce(self.so_far())
        diagnosis = None
        with deadline.within(0 if experiments.has_given_up else self.plan.diagnosis_time):
            deadline.check()
            diagnosis = told(explain(problem))
        self._diagnosed_for = time.monotonic() - start
        return diagnosis or self.so_far().cut_short("out of time")

    def verify(self, diagnosis: Diagnosis, procedure: Callable[["Comparison"], Diagnosis] | None = None) -> None:
        """Apply all the fixes, and compare again, by `procedure` if it is given. They are verified if that passes."""
        cures = [explanation.cures for explanation in diagnosis.explanations]
        if not cures or not all(cures) or not diagnosis.trial or diagnosis.unfinished:
            return
        progress.say("verifying the fix")
        _log.debug("comparing again, with the fixes applied")
        with deadline.within(self.plan.diagnosis_time - self._diagnosed_for) as limit:
            try:
                self.samples.hold(MAX_VERIFIED_BYTES)
                if pair := cured(self.samples.pair, chain(*cures), is_invalid=diagnosis.verdict == "invalid"):
                    # No input can tell a graph from itself, so a fix that restores all of it needs no search.
                    is_restored = not procedure and self.plan.search != "none" and pair.is_one_model()
                    again = self.of(pair, explains=False, search="none" if is_restored else self.plan.search)
                    failed = [diagnosis.trial] * self.samples.is_new(diagnosis.trial)
                    outcome = procedure(again) if procedure else again.run(failed)
                    _log.debug("with the fixes: %s", outcome.verdict)
                    record_verification(diagnosis.explanations, passed=outcome.agrees)
            except UsageError as error:
                _log.debug("the fixed model cannot be compared, so nothing is verified: %s", error)
        if limit.has_cut_short and not all(each.is_accepted for each in diagnosis.explanations):
            diagnosis.cut_short("out of time")

    def of(self, pair: Pair, seed: int | None = None, **changes: Any) -> "Comparison":
        """Make a new comparison of other sides, on the samples that are held, with `changes` to the plan."""
        return Comparison(self.samples.of(pair, seed), replace(self.plan, known=Accepted(), command=None, **changes))
