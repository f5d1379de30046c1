"""A sweep from start to end."""

import hashlib
import math
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from onnxparity import progress
from onnxparity.errors import UsageError
from onnxparity.files import replacing
from onnxparity.findings import Finding, Group, Row, SweepReport
from onnxparity.limits import MAX_GROUPS
from onnxparity.report import junit
from onnxparity.sweep.executors import Executor, executor
from onnxparity.sweep.items import Item, Pairs, Samples
from onnxparity.sweep.journal import Journal
from onnxparity.sweep.judging import Plan, judge_pair, judge_sample
from onnxparity.wording import count

_MOST_UNJUDGED = 5
"""Rows with no verdict that the table quotes."""


@dataclass(frozen=True)
class Outputs:
    jsonl: Path | None
    junit: Path | None
    restart: bool


def sweep(
    items: Samples | Pairs, plan: Plan, outputs: Outputs, jobs: int, scheduler: str | None
) -> tuple[SweepReport, list[Item]]:
    """The report, and the worst item of each of its groups."""
    identity = hashlib.sha256(repr((items.unit, items.digest, plan.settings)).encode()).hexdigest()[:16]
    totals, waiting = _Totals(items.unit), enumerate(items)
    with (
        tempfile.TemporaryDirectory(prefix="onnxparity-", ignore_cleanup_errors=True) as folder,
        executor(jobs, scheduler, Path(folder), plan.timeout) as running,
        closing(Journal(outputs.jsonl or Path(folder, "rows.jsonl"), restart=outputs.restart)) as journal,
    ):
        for row in journal.rows():
            _, item = next(waiting, (None, None))
            if row.sweep != identity:
                raise journal.refusal("it is of other sides or options")
            if item is None or (row.index, row.digest) != (totals.total, item.digest):
                raise journal.refusal(f"{row.name} has changed since")
            totals.add(row, item)
        resumed = totals.total
        for index, item, row in _in_order(waiting, running, plan, totals):
            journal.add(row := replace(row, sweep=identity, index=index, name=item.name, digest=item.digest))
            totals.add(row, item)
        if not totals.total:
            raise UsageError("the inputs hold no sample")
        report, worst = totals.report(resumed)
        if outputs.junit:
            with replacing(outputs.junit) as partial, partial.open("w", encoding="utf-8") as file:
                file.writelines(junit.lines(report, journal.rows()))
    return report, worst


def _in_order(
    items: Iterator[tuple[int, Item]], running: Executor, plan: Plan, totals: "_Totals"
) -> Iterator[tuple[int, Item, Row]]:
    judge = judge_sample if totals.unit == "sample" else judge_pair
    under_way: deque[tuple[int, Item, Callable[[], Row]]] = deque()
    for entry in chain(items, [None]):
        must_drain = entry is None or (totals.unit == "sample" and _is_milestone(entry[0]))
        while under_way and (must_drain or len(under_way) >= running.width):
            index, item, result = under_way.popleft()
            with progress.heard_by(lambda _: None):
                row = result()
            yield index, item, row
        if entry:
            under_way.append((*entry, running.submit(judge, plan, entry[1], totals.cleared)))


def _is_milestone(index: int) -> bool:
    """What is known about rounding is brought up to date only here, so that it is the same however many jobs run."""
    return index.bit_count() == 1 and index.bit_length() % 2 == 0


class _Totals:
    def __init__(self, unit: str) -> None:
        self.unit = unit
        self.total = 0
        self.cleared = 0.0
        self._latest_cleared = 0.0
        self._verdicts: Counter[str] = Counter()
        self._groups: dict[object, tuple[Group, Item]] = {}
        self._unjudged: list[Row] = []
        self._ungrouped = 0

    def add(self, row: Row, item: Item) -> None:
        self.total += 1
        self._verdicts[row.verdict] += 1
        if row.verdict == "equivalent" and row.diagnosed:
            self._latest_cleared = max(self._latest_cleared, row.error or 0)
        if _is_milestone(self.total):
            self.cleared = self._latest_cleared
        if row.verdict in ("error", "inconclusive") and len(self._unjudged) < _MOST_UNJUDGED:
            self._unjudged.append(row)
        for key, finding in {self._key(finding): finding for finding in reversed(row.findings)}.items():
            self._join(key, Group(1, finding, row.name, row.verdict, row.summary, row.error), item)
        failed = sum(self._verdicts[verdict] for verdict in ("different", "invalid", "crashed"))
        progress.say(f"{count(self.total, self.unit)} done, {failed:,} failed")

    def _key(self, finding: Finding) -> object:
        """Different models share no names, so their findings are alike by their operators."""
        if self.unit == "pair":
            return (
                finding.cause,
                *finding.passes,
                finding.module_class,
                *finding.reference_ops,
                "",
                *finding.candidate_ops,
            )
        return finding.cause, *finding.passes, finding.module, *finding.reference_nodes, "", *finding.candidate_nodes

    def _join(self, key: object, new: Group, item: Item) -> None:
        if key not in self._groups and len(self._groups) == MAX_GROUPS:
            self._ungrouped += 1
            return
        old, old_item = self._groups.get(key, (replace(new, count=0), item))
        worst, worst_item = max(
            (old, old_item), (new, item), key=lambda each: math.inf if each[0].error is None else each[0].error
        )
        self._groups[key] = replace(worst, count=old.count + 1), worst_item

    def report(self, resumed: int) -> tuple[SweepReport, list[Item]]:
        ranked = sorted(self._groups.values(), key=lambda entry: -entry[0].count)
        notes = [f"{count(resumed, self.unit)} came from an earlier run."] * bool(resumed)
        notes += [f"{count(self._ungrouped, 'finding')} fell outside the first {MAX_GROUPS} groups."] * bool(
            self._ungrouped
        )
        report = SweepReport(
            unit=self.unit,
            total=self.total,
            verdicts=dict(self._verdicts.most_common()),
            groups=[group for group, _ in ranked],
            unjudged=self._unjudged,
            notes=notes,
        )
        return report, [item for _, item in ranked]
