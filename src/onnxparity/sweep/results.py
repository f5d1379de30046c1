"""What a sweep keeps: a row for each item in a file that can be resumed, and totals that do not grow with them."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from onnxparity import progress, system
from onnxparity.errors import UsageError
from onnxparity.findings import SCHEMA, Finding, Group, Row, SweepReport, worst_verdict
from onnxparity.limits import MAX_GROUPS
from onnxparity.quality.criteria import Criteria
from onnxparity.quality.scorecard import Scorecard
from onnxparity.report import format1, note
from onnxparity.report.saved import encoded
from onnxparity.signals import Signal
from onnxparity.sweep.items import Item
from onnxparity.verdict.judge import judge_together
from onnxparity.wording import count

_START = b'{"schema":'
_ADVICE = "pass --restart to replace it, or name another file"
_MOST_UNJUDGED = 5


class Journal:
    def __init__(self, path: Path, *, restart: bool) -> None:
        self._path = path
        try:
            self._file = path.open("a+b")
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from error
        if not system.lock(self._file):
            self.close()
            raise UsageError(f"another sweep is writing {path}")
        if restart:
            self._file.truncate(0)

    def rows(self) -> Iterator[Row]:
        """Read these before adding any. A last line that a kill cut short is dropped."""
        self._file.seek(0)
        end = 0
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n") and _START.startswith(line[: len(_START)]):
                self._file.truncate(end)
                return
            try:
                row = msgspec.json.decode(line, type=Row)
            except msgspec.DecodeError as error:
                raise self.refusal(f"its line {number} is no row of a sweep") from error
            if row.schema > SCHEMA:
                raise self.refusal("it is from a later release")
            end += len(line)
            yield row

    def add(self, row: Row) -> None:
        try:
            self._file.write(encoded(row) + b"\n")
            self._file.flush()
        except OSError as error:
            raise UsageError(f"cannot write {self._path}: {error.strerror}") from error

    def refusal(self, reason: str) -> UsageError:
        return UsageError(f"cannot go on from {self._path}, as {reason}: {_ADVICE}")

    def close(self) -> None:
        with suppress(OSError):  # `add` has told of the row that does not fit
            self._file.close()


class Totals:
    def __init__(self, unit: str, criteria: Criteria) -> None:
        self._scorecard = Scorecard(criteria)
        self.report = SweepReport(unit=unit, total=0, verdicts={}, groups=[], unjudged=[], notes=[])
        self._pooled: dict[str, Signal] = {}
        self._counted: set[str] = set()
        """The verdicts of the rows that were not set aside."""
        self._passed_unmeasured = 0
        self._verdicts: Counter[str] = Counter()
        self._groups: dict[object, tuple[Group, Item]] = {}
        self._ungrouped = 0

    def add(self, row: Row, item: Item) -> None:
        report = self.report
        report.total += 1
        self._verdicts[row.verdict] += 1
        report.verdicts = dict(self._verdicts.most_common())
        if not row.is_set_aside:
            self._counted.add(row.verdict)
        for name, signal in (row.signals or {}).items():
            self._pooled[name] = self._pooled.get(name, Signal()) + signal
        self._scorecard.add(row.measured, row.name)
        self._passed_unmeasured += row.verdict == "equivalent" and row.signals is None
        if row.verdict in ("error", "inconclusive") and len(report.unjudged) < _MOST_UNJUDGED:
            report.unjudged.append(row)
        for key, finding in {self._key(finding): finding for finding in reversed(row.findings)}.items():
            self._join(key, Group(1, finding, row.name, row.verdict, row.summary, row.error), item)
        progress.say(f"{count(report.total, report.unit)} done, {report.failed:,} failed")

    def _key(self, finding: Finding) -> object:
        if self.report.unit == "sample":
            # A resumed sweep may begin with rows of the first release, whose groups the new rows then join.
            old = format1.identity(finding)
            return old if finding.key is None or old in self._groups else finding.identity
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

    def finish(self) -> list[Item]:
        """Puts the groups into the report, largest first, and gives the worst item of each."""
        ranked = sorted(self._groups.values(), key=lambda entry: -entry[0].count)
        self.report.groups = [group for group, _ in ranked]
        self._scorecard.check_complete()
        quality = self.report.quality = self._scorecard.quality()
        together = judge_together([], self._pooled, quality)
        self.report.outputs, verdicts = together.outputs, set(self._counted)
        if quality and self._scorecard.unmeasured:
            self.report.notes.append(note.unmeasured(self._scorecard.unmeasured))
        # A requirement cannot be met without a sample that could not be read, and that is no fault of the model's.
        if together.outputs and not (quality and quality.requirements and "error" in verdicts):
            verdicts.add(together.verdict)
        self.report.verdict = worst_verdict(verdicts)
        if self._passed_unmeasured:
            self.report.notes.append(note.passed_laxly(self._passed_unmeasured))
        if self._ungrouped:
            self.report.notes.append(note.ungrouped(self._ungrouped, MAX_GROUPS))
        return [item for _, item in ranked]


def _severity(group: Group) -> float:
    return math.inf if group.error is None else group.error
