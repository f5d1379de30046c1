"""The totals of a sweep, which do not grow with its rows, and the verdict on all its samples together."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from onnxparity import progress
from onnxparity.commands.pipeline import doubts
from onnxparity.commands.sweep.items import Item
from onnxparity.commands.sweep.journal import Sums
from onnxparity.evidence.metrics.measuring import Measurement
from onnxparity.evidence.metrics.scorecard import Scorecard
from onnxparity.evidence.metrics.tasks import Scoring
from onnxparity.evidence.signal_to_noise import Baseline, settled
from onnxparity.findings import Finding, Gap, Group, Row, SweepReport, worst_verdict
from onnxparity.limits import MAX_GROUPS, MAX_SURVEYED
from onnxparity.report import headlines
from onnxparity.report.sentences import unmeasured
from onnxparity.verdict.judge import Judgement, figure_of, judge
from onnxparity.verdict.record import Criteria, Evidence, OutputStats
from onnxparity.wording import count

_MOST_UNJUDGED = 5


class Totals:
    def __init__(self, unit: str, scoring: Scoring, *, has_tolerance: bool) -> None:
        self._scoring, self._criteria = scoring, Criteria(scoring.requirements, has_tolerance)
        self._scorecards = {False: Scorecard(scoring), True: Scorecard(scoring)}
        """Of the model as it runs, and of its float16 as it is written."""
        self.report = SweepReport(unit=unit, total=0, verdicts={}, groups=[], unjudged=[], notes=[])
        self._quantized: set[str] = set()
        self._is_reduced = self._has_quality = False
        self._noisiest: tuple[float, Item] | None = None
        self._surveyed: list[Item] = []
        """A few samples, chosen by their content, for the experiments on all of them together."""
        self._counted: set[str] = set()
        """The verdicts of the rows that were not set aside."""
        self._verdicts: Counter[str] = Counter()
        self._groups: dict[object, tuple[Group, Item]] = {}
        self._ungrouped = 0

    def add(self, row: Row, sums: Sums | None, item: Item) -> None:
        report = self.report
        report.total += 1
        self._verdicts[row.verdict] += 1
        report.verdicts = dict(self._verdicts.most_common())
        if not row.is_set_aside:
            self._counted.add(row.verdict)
        if sums:
            self._pool(row, sums, item)
        elif row.verdict == "error" and report.unit == "sample":
            self._scorecards[False].add(None)
        if row.verdict in ("error", "inconclusive") and len(report.unjudged) < _MOST_UNJUDGED:
            report.unjudged.append(row)
        for key, finding in {self._key(finding): finding for finding in reversed(row.findings)}.items():
            self._join(key, Group(1, finding, row.name, row.verdict, row.summary, row.error), item)
        progress.say(f"{count(report.total, report.unit)} done, {report.failed:,} failed")

    def _pool(self, row: Row, sums: Sums, item: Item) -> None:
        self._scorecards[False].add(sums.as_run, row.name)
        if sums.as_written:
            self._scorecards[True].add(sums.as_written, row.name)
        self._quantized.update(sums.quantized)
        self._is_reduced |= sums.is_reduced
        self._has_quality |= sums.has_quality
        self._surveyed = sorted([*self._surveyed, item], key=lambda each: each.digest)[:MAX_SURVEYED]
        if row.error is not None and (self._noisiest is None or row.error > self._noisiest[0]):
            self._noisiest = row.error, item

    def _key(self, finding: Finding) -> object:
        if self.report.unit == "sample":
            return finding.identity
        # Different models share no names.
        lists = finding.passes, finding.reference_ops, finding.candidate_ops
        return finding.cause, finding.module_class, *map(tuple, lists)

    def _join(self, key: object, new: Group, item: Item) -> None:
        if key in self._groups:
            old, old_item = self._groups[key]
            worst, worst_item = (new, item) if _severity(new) > _severity(old) else (old, old_item)
            self._groups[key] = replace(worst, count=old.count + 1), worst_item
        elif len(self._groups) < MAX_GROUPS:
            self._groups[key] = new, item
        else:
            self._ungrouped += 1

    def finish(self, measure: Callable[[list[Item], Baseline], list[Measurement]]) -> list[Item]:
        """Put the verdict and the groups into the report, largest first, and give the worst item of each group.

        `measure` makes an experiment on some of the samples.
        """
        ranked = sorted(self._groups.values(), key=lambda entry: -entry[0].count)
        self.report.groups = [group for group, _ in ranked]
        verdicts = set(self._counted)
        if verdicts and self._scorecards[False].samples:
            items = [self._noisiest[1], *self._surveyed] if self._noisiest else self._surveyed
            verdicts.add(self._together(lambda baseline: measure(items, baseline)).verdict)
        self.report.verdict = worst_verdict(verdicts)
        if self._ungrouped:
            self.report.notes.append(ungrouped(self._ungrouped, MAX_GROUPS))
        return [item for _, item in ranked]

    def _together(self, measure: Callable[[Baseline], list[Measurement]]) -> Judgement:
        """Judge all the samples together, and put their figures into the report."""
        report, (as_run, as_written) = self.report, self._scorecards.values()
        as_run.check_complete()
        stats = as_run.stats(is_reduced=self._is_reduced, quantized=self._quantized)
        stats += [
            replace(each, is_as_written=True) for each in as_written.stats(is_reduced=True, quantized=self._quantized)
        ]
        stats = settled(stats, self._scoring, measure)
        judgement = judge(Evidence(stats=stats), self._criteria)
        if self._has_quality:
            report.quality = as_run.quality([each for each in stats if not each.is_as_written])
            report.notes += [unmeasured(as_run.unmeasured)] if as_run.unmeasured else []
        gaps = {each.name: _surviving(each) for each in stats if each.is_quantized and not each.is_as_written}
        for gap in judgement.outputs:
            gaps[gap.name] = replace(
                gap, error_to_spread=gap.error_to_spread or gaps.get(gap.name, gap).error_to_spread
            )
        report.outputs = list(gaps.values())
        if judgement.verdict == "different":
            miss, told = judgement.misses[0], headlines.of_outputs(judgement.verdict, judgement.outputs)
            if report.failed and miss.output in gaps:  # so it may be no rounding at all
                told = f'output "{miss.output}" is {headlines.share_of_spread(gaps[miss.output])}'
            told = doubts.of_miss(miss) or told
            report.together = f"{told}; `compare` on these samples says where"
        elif not judgement.passes:
            report.together = doubts.of_doubt(judgement, (), [])
        return judgement


def _surviving(stats: OutputStats) -> Gap:
    figure = figure_of(stats, "error_to_spread")
    return Gap(
        stats.name, True, None, None, 0, 0, error_to_spread=figure.value if figure and figure.value < math.inf else None
    )


def _severity(group: Group) -> float:
    return math.inf if group.error is None else group.error


# What the report says


def ungrouped(findings: int, groups: int) -> str:
    return f"{count(findings, 'finding')} fell outside the first {groups} groups."
