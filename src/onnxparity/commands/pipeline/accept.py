"""`--accept`: the findings of an earlier report, which no longer fail a run as long as they do not grow."""

import copy
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from onnxparity import policy
from onnxparity.causes.problem import Diagnosis
from onnxparity.errors import UsageError
from onnxparity.findings import CAUSES_IN_THE_FILES, RULES, Finding, Gap, Quality, Report
from onnxparity.report.saved import encoded, read_report
from onnxparity.verdict.judge import Miss
from onnxparity.verdict.record import ERRORS, SHARES
from onnxparity.wording import count


class Accepted:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._path = Path(path or "")
        report = Report(verdict="identical", summary="") if path is None else read_report(Path(path))
        if not isinstance(report, Report):
            raise UsageError(f"{path} holds no findings: --accept takes a report of compare or check")
        if report.unfinished:
            raise UsageError(f"{path} is of a diagnosis that did not finish: make it again, with more --diagnosis-time")
        self._take(_migrated(report))

    def _take(self, report: Report) -> None:
        self._report = report
        self._gaps = {gap.name: gap for gap in report.outputs}
        self._unseen = set(range(len(report.findings)))
        self._is_first = True
        self.outputs: set[str] = set()
        """Those that an accepted finding has failed on one of the samples."""

    def of_file(self, file: str | None, prefix: str) -> "Accepted":
        """Give the part that is about one of a program's files, whose outputs' names start with `prefix`."""
        report, part = self._report, copy.copy(self)
        outputs = [replace(gap, name=gap.name[len(prefix) :]) for gap in report.outputs if gap.name.startswith(prefix)]
        quality = report.quality if report.quality and report.quality.output.startswith(prefix) else None
        findings = [finding for finding in report.findings if finding.file == file]
        part._take(replace(report, findings=findings, outputs=outputs, quality=quality))
        return part

    @property
    def is_empty(self) -> bool:
        return not self._report.findings

    def accepts(self, diagnosis: Diagnosis) -> bool:
        """Mark the explanations that are known, and say whether there is no other.

        A report tells of the first failure of its run, so this run's first is held to that size.
        """
        if self.is_empty or diagnosis.unfinished:
            return False
        failing = [gap for gap in diagnosis.outputs if not gap.agrees]
        grown = list(self._grown(failing, {})) if self._is_first else []
        # A finding with no place could stand for any fault, so it is known only on the outputs that it had.
        is_on_a_sample = diagnosis.trial is None or diagnosis.trial.origin is None
        is_elsewhere = any(gap.name not in self._gaps or self._gaps[gap.name].agrees for gap in failing)
        has_moved = is_on_a_sample and bool(self._report.trigger) and not diagnosis.trigger
        is_elsewhere |= has_moved
        if has_moved and self._report.coverage.source == "given":
            grown.append(ACCEPTED_ONLY_IN_THE_SEARCH)
        for each in diagnosis.explanations:
            matches = self._places_of(each.finding())
            has_place = bool(each.labels or each.source) and each.cause != "unexplained"
            each.is_accepted = bool(matches and not grown and (has_place or not is_elsewhere))
            self._unseen -= matches
            if matches:
                diagnosis.notes += [told for told in grown if told not in diagnosis.notes]
        self._is_first = False
        if is_on_a_sample:
            # A quantized output is judged over all the samples, so on one the fault may show only in its region.
            self.outputs.update(gap.name for gap in failing or diagnosis.outputs)
        return bool(diagnosis.explanations) and all(each.is_accepted for each in diagnosis.explanations)

    def covers(self, miss: Miss) -> bool:
        """Say whether a miss over all samples follows from an accepted finding, whose size `growth` then checks."""
        missed = self._report.quality.requirements if self._report.quality else []
        is_known = not miss.is_required or any(str(each) == str(miss.bound) and not each.is_met for each in missed)
        return miss.output in self.outputs and is_known

    def growth(self, gaps: Iterable[Gap], quality: Quality | None, by_values: Mapping[str, float]) -> list[str]:
        """Tell how the accepted outputs have got worse, over all the samples.

        `by_values` has each one's error over the spread of all its values, which earlier rules measured.
        """
        grown = list(self._grown([gap for gap in gaps if gap.name in self.outputs or gap.mismatch], by_values))
        if (before := self._report.quality) and quality:
            for name, old in before.metrics.items():
                if old is not None and name in quality.metrics and _is_worse(name, old, quality.metrics[name], before):
                    grown.append(accepted_metric_is_worse(name, old, quality.metrics[name]))
        return grown

    def _grown(self, gaps: list[Gap], by_values: Mapping[str, float]) -> Iterator[str]:
        for gap in gaps:
            old = self._gaps.get(gap.name)
            if old is None or (gap.mismatch and not old.mismatch):
                yield accepted_elsewhere(gap.name)
                continue
            sizes = [(gap.max_error, old.max_error), (gap.as_written, old.as_written)]
            if self._report.rules == RULES:
                is_slight = old.mismatch and (gap.error_to_spread or 0) <= policy.WIDE  # as rounding is, beside a NaN
                sizes += [] if is_slight else [(gap.error_to_spread, old.error_to_spread)]
                sizes.append((gap.non_finite, old.non_finite))
            else:
                sizes.append((by_values.get(gap.name), old.error_to_spread))
            if gap.error_to_spread is None and not gap.mismatch and gap.differing:  # labels, flags or text
                sizes += self._counts(gap, old)
            channels = zip(gap.by_channel or (), old.by_channel or (), strict=False)
            sizes += [(now, then) for now, then in channels if (now or 0) > policy.FLOAT_CEILING]
            growths = [now / then if then else float("inf") for now, then in sizes if now and then is not None]
            if max(growths, default=0) > policy.ACCEPTED_GROWTH:
                yield accepted_has_grown(gap.name, max(growths))

    def _counts(self, gap: Gap, old: Gap) -> list[tuple[float, float]]:
        """Give how many elements differ, now and then. Where there are more now, as many more may differ."""
        is_comparable = self._report.rules == RULES or gap.size == old.size  # earlier rules counted in one sample
        return [(gap.differing, old.differing * max(gap.size / (old.size or 1), 1))] if is_comparable else []

    def _places_of(self, found: Finding) -> set[int]:
        def is_known(old: Finding) -> bool:
            if not old.key:
                return _is_at_the_same_place(old, found, is_sized=self._is_first)
            return old.key == found.key or (self._report.rules < RULES and _is_named_more_closely(old, found))

        return {at for at, old in enumerate(self._report.findings) if is_known(old)}

    def notes(self) -> list[str]:
        return [unseen_findings(self._path, len(self._unseen))] if self._unseen else []


def _migrated(report: Report) -> Report:
    """Give the findings of format 1 the causes that they have now. It told of a range that clips as `precision`."""
    clips = (each for each in report.findings if not each.key and each.summary.startswith("This quantizer clips"))
    for finding in clips:
        finding.cause = "calibration"
    return report


def _is_at_the_same_place(stored: Finding, found: Finding, *, is_sized: bool) -> bool:
    """Know a finding with no key again, as format 1 has them: by its cause and its place.

    `is_sized` says that it shows on the input that the stored one did, so that its size must be alike too.
    """
    ours, theirs = ({*each.reference_nodes, *each.candidate_nodes} for each in (stored, found))
    # The checker may stop at a later node than it did, and one finding now stands for all the ranges that clip.
    may_have_moved = found.cause in ("invalid-model", "calibration")
    is_there = not ours.isdisjoint(theirs) if may_have_moved and ours else ours == theirs
    was, now = (each.gap.max_error if each.gap else None for each in (stored, found))
    has_grown = is_sized and was and now and now > policy.ACCEPTED_GROWTH * was
    is_alike = (stored.cause, stored.module, {*stored.passes}) == (found.cause, found.module, {*found.passes})
    return is_alike and is_there and not has_grown


def _is_named_more_closely(stored: Finding, found: Finding) -> bool:
    """Know a finding of the earlier rules again. They named more nodes, and a QOperator node by its float operator."""
    ours, theirs = ({*each.reference_nodes, *each.candidate_nodes} for each in (stored, found))
    is_alike = (stored.cause, stored.module, {*stored.passes}) == (found.cause, found.module, {*found.passes})
    if not (is_alike and theirs and theirs <= ours):
        return False
    operator = re.compile(rf"\w+ (?={'|'.join(map(re.escape, theirs))})")
    then, now = (operator.sub("", encoded(each.evidence).decode()) for each in (stored, found))
    return then == now or found.cause not in CAUSES_IN_THE_FILES


def _is_worse(metric: str, old: float, new: float | None, before: Quality) -> bool:
    """Say whether a metric has got worse. The errors may grow, and are held to their own limit."""
    facing = {each.metric: each.operator[0] for each in before.requirements}.get(metric)
    if new is None or metric in ("error_to_spread", "max_error"):
        return new is None
    if metric in SHARES:
        return new < old - policy.ACCEPTED_SLACK * (1 - old) - policy.ASSUMED_NOISE
    slack = policy.ACCEPTED_SLACK * abs(old) + policy.ASSUMED_NOISE
    if metric in (*ERRORS, "perplexity_ratio") or facing == "<":
        return new > old + slack
    return facing == ">" and new < old - slack


# What the report says

ACCEPTED_ONLY_IN_THE_SEARCH = "Not accepted: in the earlier report your samples passed, and now they fail."


def accepted_elsewhere(output: str) -> str:
    return f'The finding is not accepted: the accepted report did not have it so in "{output}".'


def accepted_has_grown(output: str, factor: float) -> str:
    growth = f"{factor:.3g} times what it was" if factor < float("inf") else "new"
    return f'The finding is not accepted: the error of "{output}" is {growth}.'


def accepted_metric_is_worse(metric: str, old: float, new: float | None) -> str:
    return (
        f"The finding is not accepted: {metric} was {old:.4g}, and is {'no number' if new is None else f'{new:.4g}'}."
    )


def unseen_findings(report: Path, number: int) -> str:
    return f"{report} has {count(number, 'finding')} that did not show in this run."
