"""`--accept`: the findings of an earlier report, which no longer fail a run."""

import os
from pathlib import Path

from onnxparity import policy
from onnxparity.causes.problem import Diagnosis
from onnxparity.errors import UsageError
from onnxparity.findings import Finding, Report, largest_error
from onnxparity.report import format1, note
from onnxparity.report.saved import read_report


class Accepted:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.files = [] if path is None else [Path(path)]
        report = Report(verdict="identical", summary="") if path is None else read_report(Path(path))
        if not isinstance(report, Report):
            raise UsageError(f"{path} holds no findings: --accept takes a report of compare or check")
        if report.unfinished:
            raise UsageError(f"{path} is of a diagnosis that did not finish: make it again, with more --diagnosis-time")
        self._report = report
        self._unseen = set(range(len(report.findings)))

    @property
    def is_empty(self) -> bool:
        return not self._report.findings

    def accepts(self, diagnosis: Diagnosis) -> bool:
        """Mark the explanations that are known, and say whether there is no other."""
        if self.is_empty or diagnosis.unfinished:
            return False
        # A finding with no place could stand for any fault, so its size has to tell.
        is_variation, before = diagnosis.trial and diagnosis.trial.is_variation, largest_error(self._report.outputs)
        has_grown = not is_variation and largest_error(diagnosis.outputs) > policy.ACCEPTED_GROWTH * before
        for each in diagnosis.explanations:
            matches = self._places_of(each.finding())
            each.is_accepted = bool(matches and (each.labels or each.source or not has_grown))
            self._unseen -= matches
        return bool(diagnosis.explanations) and all(each.is_accepted for each in diagnosis.explanations)

    def _places_of(self, found: Finding) -> set[int]:
        known = enumerate(self._report.findings)
        return {at for at, old in known if (old.key == found.key if old.key else format1.is_same_fault(old, found))}

    def notes(self) -> list[str]:
        return [note.unseen_findings(self.files[0], len(self._unseen))] if self._unseen else []
