"""One comparison, from top to bottom: validity, the given samples, decoding, the search, and the test of the fixes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import get_args

from onnxparity import policy, progress
from onnxparity.accept import Accepted
from onnxparity.causes.located import located
from onnxparity.causes.rounding import inaccurate_operator
from onnxparity.checks.dependence import served_batches
from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.diagnose.trial import explained
from onnxparity.diagnose.validity import diagnose_invalid, violations_of
from onnxparity.errors import UsageError
from onnxparity.findings import Coverage, Gap, SetAside
from onnxparity.limits import MAX_STARTS, MAX_VERIFIED_BYTES
from onnxparity.localize.optimizer import unknown_passes
from onnxparity.quality.accuracy import Tally
from onnxparity.quality.ranking import reduced_kind
from onnxparity.repair.cures import cured, record_verification
from onnxparity.report import phrases
from onnxparity.scenarios.decoding import Decoder
from onnxparity.scenarios.samples import Samples
from onnxparity.scenarios.search import Depth, Search
from onnxparity.signals import Signal
from onnxparity.tensors.values import Values, flatten
from onnxparity.tensors.write import checksum
from onnxparity.trial import Pair, Trial
from onnxparity.verdict.experiments import Experiments
from onnxparity.verdict.judge import Judgement, judge, judge_together
from onnxparity.verdict.tolerance import Tolerance
from onnxparity.wording import listing


@dataclass(frozen=True)
class Plan:
    """What a comparison tries, and by what standard."""

    search: Depth
    budget: float | None = None
    tolerance: Tolerance | None = None
    decoder: Decoder | None = None
    known: Accepted = field(default_factory=Accepted)
    explains: bool = True
    """Whether a failure gets findings. The test of a fix needs only the verdict."""
    is_one_of_many: bool = False
    """Whether it is one sample of a sweep, which judges its samples together and tests no batches."""

    def __post_init__(self) -> None:
        if self.search not in get_args(Depth):
            raise UsageError(f"search takes {listing(get_args(Depth), last='or')}, not {self.search!r}")


class Comparison:
    """Each stage yields the diagnoses that fail, and `conclude` takes the first that is not known already."""

    def __init__(self, samples: Samples, plan: Plan) -> None:
        self.samples = samples
        self.plan = plan
        self.coverage = Coverage(samples.source, samples.request.seed)
        self.tally = Tally()
        self.pooled: dict[str, Signal] = {}
        """Each quantized output's signal over the given samples."""
        self.first: Trial | None = None
        self._agreement = _Agreement()
        self._starts: dict[str, Values] = {}
        self._noisiest: tuple[float, Values] | None = None

    def run(self, also: Iterable[Trial] = ()) -> Diagnosis:
        """`also` are trials of other sides, whose inputs are tried too."""
        return self.conclude(self.failures(also))

    def failures(self, also: Iterable[Trial] = ()) -> Iterator[Diagnosis]:
        trials = self.start()
        first, samples = self.first, self.samples
        assert first
        if violations := violations_of(first, samples.notes):
            self.coverage.samples = 1
            yield (invalid := replace(diagnose_invalid(None if samples.obstacle else first, violations), trial=first))
            if not invalid.outputs or not all(gap.agrees for gap in invalid.outputs) or first.has_failed():
                return
            self.coverage.samples = 0
        if samples.obstacle and not first.has_failed():
            yield Diagnosis("inconclusive", headline=samples.obstacle)
        earlier = (failure for trial in also for failure in self._try(trial.of(samples.pair), "an earlier input"))
        if self.plan.is_one_of_many:
            yield from self.given(trials)
            return
        stages = chain(earlier, self.given(trials), self._decoding(), self.together(), self.search())
        yield from served_batches(stages, first, samples, self.coverage, self._passes)

    def start(self) -> Iterator[Trial]:
        """Run both sides on the first sample, and give the trials of all."""
        trials = self.samples.trials()
        first = self.first = next(trials)
        first.run_both()
        self.samples.notes += [note for run in first.graph_runs for note in unknown_passes(run)]
        return chain([first], trials)

    def given(self, trials: Iterable[Trial]) -> Iterator[Diagnosis]:
        """Judge the user's samples, or else the one that was generated."""
        is_reduced = reduced_kind(self.samples.pair) is not None
        for number, trial in enumerate(trials, 1):
            self.coverage.samples = number
            progress.say(f"comparing sample {number:,}")
            if is_reduced and not trial.has_failed():
                self.tally.add(trial.reference.outputs, trial.candidate.outputs)
            # Chosen by their content, so that the order of the samples does not decide what the search finds.
            starts = self._starts | {checksum(flatten(trial.sample)): trial.sample}
            self._starts = dict(sorted(starts.items())[:MAX_STARTS])
            for failure in self._try(trial, f"sample {number}" if trial.given else "drawn from the signature"):
                failure.notes[:0] = [f"The sides part on sample {number}; those before it agree."] * (number > 1)
                yield replace(failure, trigger=None) if trial.given else failure

    def _decoding(self) -> Iterator[Diagnosis]:
        for start in self._start_trials() if self.plan.decoder else ():
            assert self.plan.decoder
            for step, trial in enumerate(self.plan.decoder.later_steps(start), 2):
                self.coverage.steps = step
                for failure in self._try(trial, f"step {step} of decoding"):
                    yield replace(failure, headline=f"the sides part at step {step}: {failure.summary}")

    def together(self) -> Iterator[Diagnosis]:
        """Judge the quantized outputs over all the given samples. A failure is explained on the worst of them."""
        judgement = judge_together(self._agreement.outputs(), self.pooled)
        if self._noisiest and not judgement.passes:
            yield self._diagnosis(Experiments(Trial(self.samples.pair, self._noisiest[1])), judgement)

    def search(self) -> Iterator[Diagnosis]:
        """Judge variations of a few of the samples."""
        if self.plan.search == "none" or self.samples.recordings:
            return
        search = Search(self.plan.search, self.plan.budget, self.coverage, self.samples.notes)
        for start in self._start_trials():
            for variation, trial in search.trials(start, self.samples.variations(start.sample)):
                for failure in self._try(trial, variation.description):
                    # An earlier call is no input, so there would be nothing to save.
                    yield replace(failure, trigger=None) if trial.sample is start.sample else failure

    def _start_trials(self) -> Iterator[Trial]:
        first = self.first
        assert first
        trials = (first if sample is first.sample else Trial(first.pair, sample) for sample in self._starts.values())
        return (trial for trial in trials if not trial.reference.failure)

    def _try(self, trial: Trial, description: str) -> Iterator[Diagnosis]:
        """Judge one input, and yield its diagnosis if it fails."""
        experiments = Experiments(trial)
        judgement = judge(experiments, self.plan.tolerance)
        for name, signal in judgement.pooled.items():
            self.pooled[name] = self.pooled.get(name, Signal()) + signal
            if self._noisiest is None or signal.error_to_spread > self._noisiest[0]:
                self._noisiest = signal.error_to_spread, trial.sample
        if judgement.passes:
            self._agreement.add(experiments, judgement, self.plan)
        elif judgement.is_set_aside:
            assert judgement.reason
            self.coverage.set_aside.append(SetAside(description, judgement.reason))
        elif judgement.reason:  # a later input may still show a fault, which says more
            headline = f"on {description}, {phrases.REASONS[judgement.reason]}"
            self._agreement.doubt = self._agreement.doubt or Diagnosis(
                "inconclusive", outputs=judgement.outputs, headline=headline
            )
        else:
            yield replace(self._diagnosis(experiments, judgement), trigger=description)

    def _diagnosis(self, experiments: Experiments, judgement: Judgement) -> Diagnosis:
        if self.plan.explains:
            return explained(experiments, judgement, self.plan.tolerance)
        return Diagnosis(judgement.verdict, outputs=judgement.outputs)

    def _passes(self, trial: Trial) -> bool:
        return judge(Experiments(trial), self.plan.tolerance).passes

    def conclude(self, failures: Iterable[Diagnosis]) -> Diagnosis:
        """The first failure with a new finding; or else the first that `--accept` knows; or else the agreement."""
        known, accepted = self.plan.known, None
        for failure in failures:
            if not known.accepts(failure):
                return failure
            accepted = accepted or failure
        diagnosis = (
            self._agreement.doubt
            or accepted
            or self._agreement.diagnosis(self.coverage, {} if self.plan.is_one_of_many else self.pooled)
        )
        diagnosis.notes += known.notes()
        return diagnosis

    def of(self, pair: Pair, seed: int | None = None, **changes: object) -> "Comparison":
        """A new comparison of other sides, on the samples that are held."""
        plan = replace(self.plan, known=Accepted(), **changes)  # type: ignore[arg-type]
        return Comparison(self.samples.of(pair, seed), plan)

    def verify(self, diagnosis: Diagnosis, procedure: Callable[["Comparison"], Diagnosis] | None = None) -> None:
        """Apply the fixes of all the findings, and compare again. They are verified if that passes."""
        cures = [located(finding).cures for finding in diagnosis.findings]
        if not cures or not all(cures) or not diagnosis.trial:
            return
        progress.say("verifying the fix")
        with suppress(UsageError):  # a cured model that does not load is not verified
            self.samples.hold(MAX_VERIFIED_BYTES)
            if pair := cured(self.samples.pair, chain(*cures), is_invalid=diagnosis.verdict == "invalid"):
                again = self.of(pair, explains=False)
                failed = [diagnosis.trial] if self.samples.is_new(diagnosis.trial) else []
                record_verification(
                    diagnosis.findings, passed=(procedure(again) if procedure else again.run(failed)).agrees
                )


class _Agreement:
    """What the inputs that passed have shown."""

    def __init__(self) -> None:
        self.doubt: Diagnosis | None = None
        self._worst: dict[bool, dict[str, Gap]] = {True: {}, False: {}}
        """For the samples and for their variations, each output's worst gap."""
        self._shown: Diagnosis | None = None
        self._passed = 0
        self._notes: dict[object, list[str]] = {}
        self._noisy: Experiments | None = None

    def add(self, experiments: Experiments, judgement: Judgement, plan: Plan) -> None:
        self._passed += 1
        worst = self._worst[not experiments.trial.is_variation]
        for gap in judgement.outputs:
            worst[gap.name] = max(worst.get(gap.name, gap), gap, key=_weakness)
        kind = judgement.excuse and judgement.excuse.kind
        is_first_to_differ = self._shown is None or (self._shown.verdict, judgement.verdict) == (
            "identical",
            "equivalent",
        )
        if plan.explains and (is_first_to_differ or not self._notes.get(kind)):
            diagnosis = explained(experiments, judgement)
            self._notes[kind] = self._notes.get(kind) or diagnosis.notes
        else:
            diagnosis = Diagnosis(judgement.verdict)
        if is_first_to_differ:
            self._shown = diagnosis
        is_noisy = any(
            (gap.error_to_spread or 0) > policy.NOTEWORTHY and gap.basis == "rounding" for gap in judgement.outputs
        )
        if (
            plan.explains
            and not plan.is_one_of_many
            and is_noisy
            and not experiments.trial.is_variation
            and not experiments.noise().is_reduced()
        ):
            self._noisy = self._noisy or experiments
        self._tolerance = plan.tolerance

    def outputs(self) -> list[Gap]:
        """Those of the samples; or, where these gave the same bits, of their variations."""
        samples, variations = self._worst[True], self._worst[False]
        differ = any(gap.basis != "bits" for gap in samples.values())
        return list((samples if differ or not variations else samples | variations).values())

    def diagnosis(self, coverage: Coverage, pooled: dict[str, Signal]) -> Diagnosis:
        # With no sample of the user's, a few quiet variations do not outweigh the inputs that rounding swamped.
        swamped = sum(each.reason == "swamped" for each in coverage.set_aside)
        if self._shown is None or (coverage.source == "generated" and swamped >= self._passed):
            return Diagnosis("inconclusive", headline=phrases.nothing_left(coverage.set_aside))
        notes = [note for notes in self._notes.values() for note in notes]
        notes += filter(None, [inaccurate_operator(self._noisy) if self._noisy else None])
        outputs = judge_together(self.outputs(), pooled).outputs
        headline = self._tolerance.headline(outputs) if self._tolerance and self._shown.verdict != "identical" else None
        return replace(self._shown, outputs=outputs, notes=notes, headline=headline, trial=None)


def _weakness(gap: Gap) -> tuple[bool, bool, float, float]:
    return (
        not gap.agrees,
        gap.basis not in ("bits", "rounding"),
        gap.error_to_spread or 0,
        gap.max_error or (gap.basis != "bits") * 1e-300,
    )
