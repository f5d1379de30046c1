"""`--accept`: the findings of an earlier report, which no longer fail a run."""

import os
from pathlib import Path

from onnxparity import policy
from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.errors import UsageError
from onnxparity.findings import Report, largest_error
from onnxparity.report.saved import read_report
from onnxparity.wording import count


class Accepted:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.files = [] if path is None else [Path(path)]
        report = Report(verdict="identical", summary="") if path is None else read_report(Path(path))
        if not isinstance(report, Report):
            raise UsageError(f"{path} holds no findings: --accept takes a report of compare or check")
        self._report = report
        self._unseen = {finding.identity for finding in report.findings}

    def accepts(self, diagnosis: Diagnosis) -> bool:
        """Marks the known findings, and says whether there is no other."""
        known = {finding.identity for finding in self._report.findings}
        # A finding with no place could stand for any fault, so its size has to tell.
        is_variation = diagnosis.trial and diagnosis.trial.is_variation
        has_grown = not is_variation and largest_error(diagnosis.outputs) > policy.ACCEPTED_GROWTH * largest_error(
            self._report.outputs
        )
        for finding in diagnosis.findings:
            is_placed = finding.reference_nodes or finding.candidate_nodes or finding.module is not None
            finding.accepted = finding.identity in known and bool(is_placed or not has_grown)
            self._unseen.discard(finding.identity)
        return bool(diagnosis.findings) and all(finding.accepted for finding in diagnosis.findings)

    def notes(self) -> list[str]:
        return (
            [f"{self.files[0]} has {count(len(self._unseen), 'finding')} that did not show in this run."]
            if self._unseen
            else []
        )
