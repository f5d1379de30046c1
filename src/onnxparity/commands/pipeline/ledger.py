"""The record of one comparison as it grows, and the judge's word on it."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache

from onnxparity.commands.pipeline.plan import Plan
from onnxparity.evidence.examine import Examination
from onnxparity.evidence.metrics.measuring import Measurement
from onnxparity.evidence.metrics.scorecard import Scorecard
from onnxparity.evidence.rounding.allowance import stray_values
from onnxparity.evidence.signal_to_noise import Baseline, measured_baseline, settled
from onnxparity.findings import Gap, Quality, Requirement, SetAside
from onnxparity.inputs.samples import Samples
from onnxparity.limits import MAX_SURVEYED
from onnxparity.policy import FEW_ROWS
from onnxparity.sides.trial import Trial, has_one_quantized_side, is_either_reduced
from onnxparity.verdict.judge import Audited, Judgement, figure_of, judge
from onnxparity.verdict.record import Check, Entry, Evidence, Kind, OutputStats, Scope, accepting

_MOST_EXEMPTIONS = 32
"""That the report lists."""


class Ledger:
    def __init__(self, samples: Samples, plan: Plan) -> None:
        self._samples, self._plan = samples, plan
        self._scope = Scope(samples.source != "generated", has_one_quantized_side(samples.pair))
        self.evidence = Evidence(lacking=samples.pair.lacking)
        self.as_run = Scorecard(plan.scoring)
        self.scorecards = {False: self.as_run, True: Scorecard(plan.scoring)}
        """By whether float16 is rounded as it is written."""
        self.quantized: set[str] = set()
        """The outputs that pass through a grid."""
        self.noisiest: dict[bool, Examination] = {}
        """The sample with the largest error, in the same two ways. It explains a failure of all samples together."""
        self.audits = 0
        """How many of the samples were audited."""
        self._audited, self._earlier = Audited(), list[Entry]()
        """What the audited entries that have passed explain, and those of them that added to it."""
        self._unfailed: list[Entry] = []
        """The entries that do not fail by themselves. Any other has been accepted, if the comparison goes on."""
        self._baseline = cache(self._measured_baseline)

    def expect(self, kind: Kind, *, is_as_written: bool = False, number: int = 1) -> None:
        """Note an input that a pass must cover."""
        self._scope.inputs[kind, is_as_written] += number

    def add_measurement(self, measurement: Measurement | None, name: str, *, is_as_written: bool = False) -> None:
        self.scorecards[is_as_written].add(measurement, name)
        self._scope.pooled.update((output, is_as_written) for output in measurement or ())

    def add_placement(self, trial: Trial) -> None:
        """Record where the nodes ran, for each side that is on a device."""
        placed = {run.role: found for run in trial.graph_runs if (found := run.side.placement())}
        self._samples.coverage.placement = placed
        self.evidence.is_off_the_device = any(next(iter(each.values())) == 0 for each in placed.values())

    def add_check(self, check: Check, *, has_passed: bool) -> Judgement:
        self.evidence.checks[check] = has_passed and self.evidence.checks.get(check, True)
        return judge(Evidence(checks={check: has_passed}), self._plan.criteria)

    def judged_beside_the_audited(self, entry: Entry) -> Judgement:
        """Ask the judge about one input. One that ran bare rests on those that were audited."""
        return judge(Evidence([entry], earlier=self._earlier if entry.is_bare else []), self._plan.criteria)

    def like_the_audited(self, entry: Entry) -> Entry:
        """Give a bare entry what the audits have shown of the outputs themselves."""
        answers = {name: replace(each, is_quantized=name in self.quantized) for name, each in entry.answers.items()}
        return replace(entry, answers=answers)

    def add(self, examination: Examination) -> Judgement:
        """Record one input, and give the verdict on it."""
        entry, coverage = examination.entry, self._samples.coverage
        judgement = self.judged_beside_the_audited(entry)
        self.evidence.entries.append(entry)
        self.quantized.update(name for name, answer in entry.answers.items() if answer.is_quantized)
        if judgement.is_set_aside and judgement.reason:
            coverage.set_aside.append(SetAside(entry.name, judgement.reason))
        if judgement.verdict not in ("different", "crashed"):
            self._unfailed.append(entry)
        if not judgement.passes:
            return judgement
        listed = {(each.kind, each.output) for each in coverage.exemptions}
        new = [each for each in entry.exemptions if (each.kind, each.output) not in listed]
        coverage.exemptions += new[: _MOST_EXEMPTIONS - len(listed)]
        if self._audited.add(entry):
            self._earlier.append(entry)
        if entry.kind == "sample":
            self.audits += not (entry.is_bare or entry.is_as_written)
            known = self.noisiest.get(entry.is_as_written, examination)
            self.noisiest[entry.is_as_written] = max(known, examination, key=lambda each: each.entry.largest_error)
        return judgement

    def _measured_baseline(self, baseline: Baseline) -> list[Measurement]:
        worst = [self.noisiest[False].experiments.trial] if False in self.noisiest else []
        others = (
            self._samples.held_trials(MAX_SURVEYED)
            if baseline != "rounding of floats" and not self._plan.generator
            else []
        )
        return measured_baseline(baseline, [*worst, *others], self._plan.scoring)

    def quantized_outputs(self) -> Collection[str]:
        """List the outputs that pass through a grid. Until a sample has passed, any of a quantized candidate's may."""
        is_told = self.noisiest or not self._scope.needs_real_inputs
        return self.quantized if is_told else self.as_run.totals.keys()

    def stats(self) -> list[OutputStats]:
        """Give each output's statistics over the samples so far, with the experiments that they call for."""
        quantized = self.quantized_outputs()
        stats = self.as_run.stats(is_reduced=is_either_reduced(self._samples.pair), quantized=quantized)
        written = self.scorecards[True].stats(is_reduced=True, quantized=quantized)
        return settled(
            stats + [replace(each, is_as_written=True) for each in written], self._plan.scoring, self._baseline
        )

    def together(self) -> Judgement:
        """Give the verdict on all the samples together, and on nothing else."""
        self.evidence.stats = self.stats()
        scope = Scope(self._scope.has_real_inputs, needs_real_inputs=False)
        return judge(Evidence(self._unfailed, self.evidence.stats, scope=scope), self._plan.criteria)

    def verdict(self) -> Judgement:
        """Give the verdict on the whole record. One sample of a sweep is only a piece of one."""
        if self._plan.is_one_of_many:
            return judge(self.evidence, self._plan.criteria)
        scope = replace(self._scope, inputs=self._scope.inputs.copy())
        scope.inputs["sample", False] += self._samples.unanswered
        self.evidence.stats = self.stats()
        return judge(replace(self.evidence, scope=scope), self._plan.criteria)

    def over_all_samples(self, gaps: list[Gap], *, is_as_written: bool = False) -> list[Gap]:
        """Give the outputs' gaps with the worst figures of any sample, and of all of them together."""
        stats = {(each.name, each.is_as_written): each for each in self.evidence.stats}
        is_failure = any(not gap.agrees and gap.basis is None for gap in gaps)
        return [self._over_all_samples(gap, stats, is_as_written, is_failure) for gap in gaps]

    def _over_all_samples(
        self, gap: Gap, stats: dict[tuple[str, bool], OutputStats], is_as_written: bool, is_failure: bool
    ) -> Gap:
        scorecard = self.scorecards[is_as_written]
        totals = [card.totals[gap.name] for card in self.scorecards.values() if gap.name in card.totals]
        if (odd := max((each.non_finite for each in totals), default=0)) > gap.non_finite and is_failure:
            size = max(each.signal.count + each.non_finite for each in totals if each.signal)
            gap = replace(gap, agrees=False, non_finite=odd, mismatch=stray_values(odd, size))
        if not (own := stats.get((gap.name, is_as_written))):
            return gap
        largest, (changed, size) = scorecard.totals[gap.name].largest_error, scorecard.totals[gap.name].changed.tolist()
        if gap.mismatch:  # the error of the other values, which `--accept` must not let grow
            gap = replace(gap, differing=changed, size=size) if size else gap
            return replace(gap, error_to_spread=_error_to_spread(own) or 0.0) if own.parts else gap
        if changed and not gap.agrees:
            gap = replace(gap, differing=changed, size=size)
        if is_failure and not gap.agrees:
            gap = replace(gap, by_channel=scorecard.totals[gap.name].errors_by_channel())
        if gap.basis == "rounding" and largest > 0 and not self._plan.decoder:
            gap = replace(gap, max_error=largest)  # which leaves the padding out
        elif largest > (gap.max_error or 0) and (scorecard.samples > 1 or gap.max_error is None):
            gap = replace(gap, max_error=largest, allowance=gap.allowance if gap.agrees else None)
        pooled, written = (_error_to_spread(each) for each in (own, stats.get((gap.name, True))))
        if pooled and gap.basis not in ("no signal", "noisy reference"):
            gap = replace(gap, error_to_spread=pooled if own.is_quantized else max(pooled, gap.error_to_spread or 0))
        return replace(gap, as_written=written)

    def accepting(self, failing: list[str]) -> list[Requirement]:
        """Find requirements under which a loss passes; none if no requirement would make the record pass."""
        stats, criteria = self.evidence.stats, self._plan.criteria
        misses = judge(Evidence(stats=stats), criteria).misses
        metrics = dict.fromkeys(failing, "error_to_spread") | {each.output: each.bound.metric for each in misses[::-1]}
        found = list(self._loosest(dict.fromkeys(metrics.values())))
        tried = judge(
            Evidence(self.evidence.entries, stats), replace(criteria, requirements=[*criteria.requirements, *found])
        )
        return found if tried.passes else []

    def _loosest(self, metrics: dict[str, None]) -> Iterator[Requirement]:
        for metric in metrics:
            figures = (figure_of(each, metric) for each in self.evidence.stats)
            if requirement := accepting(metric, [figure.value for figure in figures if figure and figure.count]):
                yield requirement

    def quality(self, *, is_as_written: bool = False) -> Quality | None:
        stats = [each for each in self.evidence.stats if each.is_as_written == is_as_written]
        return self.scorecards[is_as_written].quality(stats)

    @property
    def is_thin(self) -> bool:
        return any(each.views and each.rows < FEW_ROWS for each in self.as_run.totals.values())


def _error_to_spread(stats: OutputStats | None) -> float | None:
    figure = figure_of(stats, "error_to_spread") if stats else None
    return figure.value if figure and figure.value < float("inf") else None
