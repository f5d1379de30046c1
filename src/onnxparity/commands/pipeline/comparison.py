"""One comparison, from top to bottom.

`Comparison.run` goes through the stages: validity, the given samples, two folders' preprocessing, decoding, all samples
together, the search, and a server's batches. Each adds evidence to the ledger, and the first failure that the judge
finds in it ends the comparison. `Comparison.verify` then applies the fixes, and compares again.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from onnxparity import progress
from onnxparity.causes.batch_dependence import batch_dependence
from onnxparity.causes.explanation import Explanation, record_verification
from onnxparity.causes.preprocessing.own import own_preprocessing
from onnxparity.causes.problem import Diagnosis
from onnxparity.causes.unexplained import blameless_miss
from onnxparity.commands.pipeline import doubts
from onnxparity.commands.pipeline.accept import Accepted
from onnxparity.commands.pipeline.hearing import Hearing, Input
from onnxparity.commands.pipeline.ledger import Ledger
from onnxparity.commands.pipeline.plan import Given, Plan, hides_float16, twin_of, worst_first
from onnxparity.commands.pipeline.validity import diagnose_invalid, violations_of
from onnxparity.errors import UsageError
from onnxparity.evidence.drift import NAME as ON_OWN_STATE
from onnxparity.evidence.examine import Examination, blank_entry
from onnxparity.evidence.experiments import Experiments
from onnxparity.evidence.replay.optimizer import unknown_passes
from onnxparity.findings import Gap
from onnxparity.inputs.axes import with_fewer_rows
from onnxparity.inputs.samples import Samples
from onnxparity.inputs.search import Search
from onnxparity.inputs.text.feeds import LOGITS, without_padding
from onnxparity.inputs.text.generation import Decoding
from onnxparity.limits import (
    AUDITED_SAMPLES,
    COSTLY_BYTES,
    MAX_AUDITED_STEPS,
    MAX_MEASURING_SECONDS,
    MAX_STARTS,
    MAX_VARIED_ROWS,
    MAX_VERIFIED_BYTES,
)
from onnxparity.repair.fixes import for_later_steps, with_fixes
from onnxparity.report.sentences import failing_sample
from onnxparity.report.statement import Text
from onnxparity.sides.trial import Pair, Trial, is_either_reduced, reduced_kind
from onnxparity.tensors.files import checksum
from onnxparity.tensors.values import Values, flatten
from onnxparity.verdict.record import Check
from onnxparity.wording import count

_log = logging.getLogger(__name__)

_BEFORE_ANNOUNCING = 3.0
"""Seconds for running the samples that a failure has left unread, before its first line is printed."""


class Comparison:
    """Each stage is a generator of failures. It runs only as far as `decide` reads it."""

    first: Trial
    """The trial of the first sample, once `start` has run it."""
    latest: Given
    """The sample that was measured last."""

    def __init__(self, samples: Samples, plan: Plan) -> None:
        self.samples, self.plan, self.coverage = samples, plan, samples.coverage
        self.ledger = Ledger(samples, plan)
        self.hearing = Hearing(samples, plan, self.ledger, self._before_announcing)
        self._unjudged: Iterator[Given] = iter(())
        self._is_all_measured, self._measured_rows = False, 0
        self._starts: dict[str, Values] = {}
        """The few samples that the search starts from, and whose decoding is audited."""
        self._decoded: Decoding | None = None
        """The latest prompt's decoding."""
        self._numbers: dict[str, int] = {}
        """Of the samples that were judged, by their checksums."""

    def run(self, also: Iterable[Trial] = (), started: Iterator[Given] | None = None) -> Diagnosis:
        """Compare the sides. `also` are trials of other sides, whose inputs are tried first.

        `started` is what `start` gave, if the caller has called that.
        """
        return self.decide(self._stages(also, started or self.start()))

    def _stages(self, also: Iterable[Trial], samples: Iterator[Given]) -> Iterator[Diagnosis]:
        violations = violations_of(self.first, self.samples.notes)
        verdict = self.ledger.add_check("validity", has_passed=not violations).verdict
        if violations:
            self.coverage.samples = 1
            invalid = diagnose_invalid(verdict, self.first, violations, can_compare=False)
            self.settle(invalid)
            with progress.time_limit(self.plan.diagnosis_time) as limit:
                invalid = diagnose_invalid(verdict, self.first, violations, can_compare=not self.samples.obstacle)
            yield invalid.cut_short("out of time") if limit.has_cut_short else invalid
            if self.first.has_failed():
                return
        for old in also:
            trial = replace(self.samples.pair.run(old.sample, given=old.given), is_typical=old.is_typical)
            yield from self.hearing.hear(Input(trial, "an earlier input", "step", measurement=self.latest.measurement))
        yield from self.given(samples)
        if not self.plan.is_one_of_many:
            if all(self.samples.language.own_folders):
                yield from self.checked("same preprocessing", [own_preprocessing(self.samples)])
            yield from self._decoding()
            yield from self.together()
            yield from self.search()
            yield from self._served_batches()

    def checked(
        self, check: Check, found: Iterable[Explanation | None], headline: Text | None = None
    ) -> Iterator[Diagnosis]:
        """Record a test of a whole side, and yield its diagnosis if it found anything."""
        explanations = list(filter(None, found))
        verdict = self.ledger.add_check(check, has_passed=not explanations).verdict
        if explanations:
            yield Diagnosis(verdict, explanations, headline=headline)

    def decide(self, failures: Iterable[Diagnosis]) -> Diagnosis:
        """Take the first failure with a new fault. If there is none, ask the judge about the whole record."""
        known, accepted = self.plan.known, None
        for failure in failures:
            if not known.accepts(failure):
                return failure
            accepted = accepted or failure
        judgement = self.ledger.verdict()
        doubt = judgement.doubt
        is_covered = doubt and doubt.misses and all(map(known.covers, doubt.misses))
        never_ran = self.first.has_failed() and not self.ledger.as_run.samples
        if accepted and (is_covered or never_ran):
            doubt = None
        if accepted and (grown := self._growth(accepted)):
            for each in accepted.explanations:
                each.is_accepted = False
            return replace(accepted, notes=grown + accepted.notes)
        doubt = doubt or (judgement if judgement.is_set_aside else None)
        if doubt:
            told = doubts.of_doubt(doubt, self.samples.pair.lacking, self.coverage.set_aside)
            told = (self.samples.obstacle or told) if doubt.reason == "random" else told
            diagnosis = replace(self.hearing.agreement.diagnosis(doubt), headline=told)
        else:
            diagnosis = accepted or replace(self.hearing.agreement.diagnosis(judgement), tolerance=self.plan.tolerance)
        diagnosis.notes += known.notes()
        return diagnosis

    def _growth(self, accepted: Diagnosis) -> list[str]:
        """Give a note for each error that is larger than in the report which `--accept` names."""
        is_as_written = bool(accepted.trial and accepted.trial.is_as_written)
        totals = self.ledger.scorecards[is_as_written].totals
        gaps = self.ledger.over_all_samples(
            [Gap(name, False, None, None, 0, 0) for name in totals], is_as_written=is_as_written
        )
        by_values = {name: each.signal.error_to_spread for name, each in totals.items() if each.signal}
        return self.plan.known.growth(gaps, self.ledger.quality(is_as_written=is_as_written), by_values)

    def settle(self, diagnosis: Diagnosis) -> None:
        """Take this as the outcome, which only gets further details, and print its first line.

        Raises `UsageError` if labels are left over, since a mistake of usage has no verdict.
        """
        if self._is_all_measured:
            self.ledger.as_run.check_complete()
        self.hearing.so_far = lambda: diagnosis
        self.hearing.announce(diagnosis)

    def _before_announcing(self, diagnosis: Diagnosis) -> Diagnosis:
        # A recording cannot go back, and the diagnosis needs its present answer.
        if not self.samples.recordings and diagnosis.verdict == "different":
            self.measure_the_rest(_BEFORE_ANNOUNCING)
        return replace(self.over_all_samples(diagnosis), accepting=[])  # only the causes tell if a loss is correct

    def over_all_samples(self, diagnosis: Diagnosis) -> Diagnosis:
        """Give a diagnosis the figures of all the samples that were run, unless it is of another input."""
        trial, ledger = diagnosis.trial, self.ledger
        ledger.evidence.stats = ledger.stats()
        if trial and trial.origin:
            return diagnosis
        outputs = ledger.over_all_samples(diagnosis.outputs, is_as_written=bool(trial and trial.is_as_written))
        is_loss = diagnosis.is_rounding and self._is_all_measured and self.samples.source != "generated"
        is_loss = is_loss and not self.plan.tolerance and is_either_reduced(self.samples.pair)
        is_loss = is_loss and not any(each.cause == "calibration" for each in diagnosis.explanations)
        accepting = ledger.accepting([gap.name for gap in outputs if not gap.agrees]) if is_loss else []
        return replace(diagnosis, outputs=outputs, accepting=accepting)

    def start(self) -> Iterator[Given]:
        """Run both sides on the first sample, and give all the samples."""
        trials = self.samples.trials()
        self.first = next(trials)
        self.ledger.add_placement(self.first)
        disabling = [run for run in self.first.graph_runs if "disable" in run.engine.options]
        self.samples.notes += [told for run in disabling for told in unknown_passes(run)]
        if any(side.batcher for side in self.samples.pair.sides):
            self.samples.notes.append("A server shows no inner values, so only its outputs were compared.")
        if hides_float16(self.first, is_one_model=self.plan.is_one_model):
            self.coverage.float16 = self.plan.float16
        measured = self._measuring(chain([self.first], trials))
        self._unjudged = chain([next(measured)], measured)
        return self._unjudged

    @property
    def measures_quality(self) -> bool:
        is_asked = self.plan.scoring.is_asked or self.plan.command == "rank"
        return is_asked or bool(self.plan.generator) or is_either_reduced(self.samples.pair)

    @property
    def is_proved(self) -> bool:
        """Whether the sides differ only by rounding on any input, as long as their kernels are right."""
        return bool((pair := self.hearing.reduced) and pair.is_proved)

    def _measuring(self, trials: Iterable[Trial]) -> Iterator[Given]:
        """Pass the samples on, and add each one's measurements to the ledger on the way."""
        with_metrics, ledger = self.measures_quality, self.ledger
        for number, trial in enumerate(trials, 1):
            given, name = Given.of(number, trial, self.plan, with_metrics=with_metrics), self.samples.name(number)
            is_wanted = self.plan.explains or self.plan.command or self.plan.scoring.requirements
            generated = given.decoded.generated(name) if given.decoded and given.measurement and is_wanted else None
            if self.samples.language.hears and given.measurement:
                given.add_word_errors(generated, self.samples.language)
            ledger.add_measurement(given.measurement, name)
            if given.written:
                ledger.add_measurement(given.written_measurement, name, is_as_written=True)
            if generated:
                for scorecard in ledger.scorecards.values():
                    scorecard.add_generated(LOGITS, generated)
            self.latest, self._measured_rows = given, self._measured_rows + _batch_size(trial)
            yield given
        self._is_all_measured = True

    def measured_trials(self) -> list[Trial]:
        """Run the user's samples again. A prompt is run with all the tokens that it was decoded with, in one go."""
        trials, generator = self.samples.held_trials(), self.plan.generator
        return [Decoding(generator, trial).run().at_once() for trial in trials] if generator else trials

    def measure_the_rest(self, seconds: float | None = None) -> bool:
        """Run the samples that a failure has left unread, and say whether that got to their end.

        It stops where a side dies or hangs, as it might on each. Only the quality is worth more than a short time.
        """
        seconds = seconds or (float("inf") if self.measures_quality else MAX_MEASURING_SECONDS)
        end, number = time.monotonic() + seconds, 0
        while not self._is_all_measured and time.monotonic() < end:
            if any(run.failure and not run.failure.is_refusal for run in self.latest.trial.runs):
                break
            progress.say(f"measuring {count(number := number + 1, 'more sample')}")
            if next(self._unjudged, None) is None:  # as after an error in reading them
                break
        return self._is_all_measured

    def given(self, samples: Iterable[Given]) -> Iterator[Diagnosis]:
        """Judge the user's samples, or else the one that was generated."""
        # Judging a quantized sample is costly and its quality takes all samples anyway, so a failure is sought early.
        is_quantized = reduced_kind(self.samples.pair) == "quantized"
        is_sorted = is_quantized and not (self.samples.recordings or self.plan.generator or self.plan.is_of_calls)
        for judged, given in enumerate(worst_first(samples) if is_sorted else samples, 1):
            number, trial, self._decoded = given.number, given.trial, given.decoded
            self.coverage.samples = judged
            self.coverage.rows += _batch_size(trial)
            progress.say(f"comparing sample {judged:,}")
            # Chosen by their content, so that the order of the samples does not decide what the search finds.
            starts = self._starts | {(content := checksum(flatten(trial.sample))): trial.sample}
            self._numbers.setdefault(content, number)
            self._starts = dict(sorted(starts.items())[:MAX_STARTS])
            name = f"sample {number}" if trial.given else "drawn from the input shapes"
            heard = Input(trial, name, "sample", not trial.given, measurement=given.measurement, written=given.written)
            audits_few = self.plan.is_of_calls or reduced_kind(self.samples.pair)
            is_enough = audits_few and self.ledger.audits >= AUDITED_SAMPLES[self.is_proved]
            heard = replace(heard, may_be_bare=bool(is_enough))
            for failure in chain(self.hearing.hear(heard), self._steps(heard)):
                if number > 1:
                    which = f"sample {number}" if (call := self.samples.call(number)) is None else f"call {call}"
                    in_order = f"The sides part on {which}; those before it agree."
                    failure.notes.insert(0, failing_sample(self.samples.name(number)) if is_sorted else in_order)
                yield failure
            was_the_worst = is_sorted and judged == 1 and self._is_all_measured
            if was_the_worst and self.plan.known.is_empty and not self.plan.is_one_of_many:
                yield from self.together()

    def call_of(self, trial: Trial | None) -> int | str | None:
        """Give the id of the first recorded call that had a trial's input, if any had."""
        if trial is None or self.samples.call(1) is None:
            return None
        number = self._numbers.get(checksum(flatten(trial.sample)))
        return self.samples.call(number) if number else None

    def _steps(self, prompt: Input) -> Iterator[Diagnosis]:
        """Judge the later steps of the latest prompt, and then what their errors add up to."""
        if not (decoded := self._decoded):
            return
        self.coverage.steps = max(self.coverage.steps, decoded.steps)
        self.samples.notes += decoded.notes()

        def at(step: int, trial: Trial, bare_error: float = 0.0) -> Input:
            return Input(trial, f"step {step} of decoding", "step", False, step, False, prompt.measurement, bare_error)

        for step, trial, bare_error in decoded.trials():
            for failure in self.hearing.hear(at(step, trial, bare_error)):
                for each in failure.explanations if trial.pair.sides != decoded.first.pair.sides else ():
                    each.fixes = list(map(for_later_steps, each.fixes))
                yield failure
        # A quantized decoder's steps are pooled over all the prompts.
        if LOGITS not in self.ledger.quantized or None in decoded.on_own_caches():
            yield from self.hearing.hear_carried(
                replace(prompt, name=ON_OWN_STATE, kind="carried"), decoded.on_own_caches()
            )
        for step, trial in decoded.bare_steps():
            yield from self.hearing.hear_on_own_state(at(step, trial))

    def _decoding(self) -> Iterator[Diagnosis]:
        """Judge the later steps of decoding: each on the reference's state, and then all on each side's own."""
        if not (decoder := self.plan.decoder):
            return
        others = (each for each in self.samples.held_trials() if checksum(flatten(each.sample)) not in self._starts)
        for number, start in enumerate(chain(self._start_trials(), others)):
            for step, trial in enumerate(decoder.later_steps(start), 2):
                self.coverage.steps = step
                may_be_bare = number >= MAX_STARTS or MAX_AUDITED_STEPS < step < decoder.steps
                yield from self.hearing.hear(Input(trial, f"step {step} of decoding", "step", True, step, may_be_bare))
            for trial in filter(None, (start, twin_of(start, self.plan))):
                if not trial.has_failed():
                    steps, own = decoder.on_own_state(trial), decoder.on_own_state(trial, is_nudged=True)
                    yield from self.hearing.hear_carried(Input(trial, ON_OWN_STATE, "carried"), steps, own)

    def together(self) -> Iterator[Diagnosis]:
        """Judge all the samples together. The one with the largest error explains a failure."""
        self.ledger.as_run.check_complete()
        judgement = self.ledger.together()
        _log.debug("all samples together: %s", judgement.verdict)
        misses = [miss for miss in judgement.misses if not self.plan.known.covers(miss)]
        if judgement.verdict != "different" or not misses:
            return
        self.coverage.samples = max(self.coverage.samples, self.ledger.as_run.samples)
        self.coverage.rows = max(self.coverage.rows, self._measured_rows)
        miss = min(
            misses, key=lambda miss: (miss.is_as_written, not miss.is_required, miss.bound.metric != "error_to_spread")
        )
        is_asked = miss.is_required and self.plan.explains
        blameless = blameless_miss(self.samples, self.plan.scoring, miss.bound) if is_asked else None
        if blameless and not miss.is_as_written:
            yield Diagnosis(judgement.verdict, [blameless], judgement.outputs, headline=doubts.of_miss(miss))
            return
        worst = self.ledger.noisiest.get(miss.is_as_written) or Examination(
            Experiments(self.first), blank_entry(self.first, "")
        )
        yield self.hearing.diagnosis(worst, judgement, lambda _: doubts.of_miss(miss))

    def searched_again(self, seed: int) -> Diagnosis:
        """Go on from a comparison that passed, with another search."""
        self.samples.request = replace(self.samples.request, seed=seed)
        return self.decide(self.search())

    def search(self) -> Iterator[Diagnosis]:
        """Judge variations of a few of the samples."""
        if self.plan.search == "none" or self.samples.recordings:
            return
        search, decoded = Search(self.plan.search, self.plan.budget, self.coverage, self.samples.notes), self._decoded
        # Variations on a prompt draw their own tokens, so one prompt is as good as several.
        # A proved pair has no fault that could wait for a rare input, so a few rows of one sample are enough.
        # A quantized file that is not ONNX is slow to look into, and its grids are for inputs like the samples.
        is_one_enough = decoded or self.is_proved or any(side.bits for side in self.samples.pair.sides)
        for start in islice(self._start_trials(), 1 if is_one_enough else None):
            is_cut = self.is_proved and start.graph_runs[0].graph.weight_bytes >= COSTLY_BYTES
            varied = with_fewer_rows(start.sample, start.pair.wanted, MAX_VARIED_ROWS) if is_cut else start.sample
            for variation, tried in search.trials(start, self.samples.variations(varied)):
                trial = without_padding(tried) if decoded else tried
                # A second call of a module has the same input, so there would be nothing to save.
                is_new = trial.sample is not start.sample
                may_be_bare = self.is_proved or bool(decoded and decoded.is_like_the_steps(trial))
                heard = Input(trial, variation.description, "variation", is_new, may_be_bare=may_be_bare)
                yield from self.hearing.hear(heard)

    def _served_batches(self) -> Iterator[Diagnosis]:
        """Test whether a server mixes its callers' rows."""
        for run in self.first.runs:
            if run.side.batcher and not run.failure:
                yield from self.checked("independent rows", [batch_dependence(self.samples, self.first, run)])

    def _start_trials(self) -> Iterator[Trial]:
        first = self.first
        trials = (first if sample is first.sample else first.pair.run(sample) for sample in self._starts.values())
        return (trial for trial in trials if not trial.reference.failure)

    def verify(self, diagnosis: Diagnosis, procedure: Callable[["Comparison"], Diagnosis] | None = None) -> None:
        """Apply all the fixes, and compare again, by `procedure` if it is given. They are verified if that passes."""
        fixes = [explanation.fixes for explanation in diagnosis.explanations]
        if not fixes or not all(fixes) or not diagnosis.trial or diagnosis.unfinished:
            return
        progress.say("verifying the fix")
        _log.debug("comparing again, with the fixes applied")
        with progress.time_limit(self.plan.diagnosis_time - self.hearing.diagnosed_for) as limit:
            try:
                self.samples.hold(MAX_VERIFIED_BYTES)
                if pair := with_fixes(self.samples.pair, chain(*fixes), is_invalid=diagnosis.verdict == "invalid"):
                    # No input can tell a graph from itself, so a fix that restores all of it needs no search.
                    is_restored = not procedure and self.plan.search != "none" and pair.is_one_model()
                    again = self.of(pair, explains=False, search="none" if is_restored else self.plan.search)
                    failed = [diagnosis.trial] if self.samples.is_new(diagnosis.trial) else []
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


def _batch_size(trial: Trial) -> int:
    """Count a sample's batch entries: the length that all its inputs and outputs share, if they share one."""
    outputs = {} if trial.reference.failure else trial.reference.outputs
    lengths = {array.shape[:1] for array in (*flatten(trial.sample).values(), *flatten(outputs).values()) if array.ndim}
    is_batched = len(lengths) == 1 and any(array.ndim > 1 for array in flatten(trial.sample).values())
    return lengths.pop()[0] if is_batched else 1
