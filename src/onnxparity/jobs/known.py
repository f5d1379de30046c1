"""`--accept`: the findings of an earlier report, which no longer fail a run."""

import os
from pathlib import Path

from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.errors import UsageError
from onnxparity.findings import Finding, Gap, Report
from onnxparity.report.saved import read_report
from onnxparity.wording import count

_TOLD_BY_THE_FILES = ("graph-rewrite", "weights-differ", "invalid-model")
"""The causes whose summary does not depend on the input, so that another summary is another fault."""
_GROWTH = 2


class Known:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.files = [] if path is None else [Path(path)]
        report = Report(verdict="identical", summary="") if path is None else read_report(Path(path))
        if not isinstance(report, Report):
            raise UsageError(f"{path} holds no findings: --accept takes a report of compare or check")
        self._report = report
        self._unseen = set(map(_key, report.findings))

    def accepts(self, diagnosis: Diagnosis, *, is_variation: bool = False) -> bool:
        """Marks the known findings, and says whether there is no other."""
        known = set(map(_key, self._report.findings))
        # A finding with no place could stand for any fault, so its size has to tell.
        has_grown = not is_variation and _largest(diagnosis.outputs) > _GROWTH * _largest(self._report.outputs)
        for finding in diagnosis.findings:
            is_placed = finding.reference_nodes or finding.candidate_nodes or finding.module is not None
            finding.accepted = _key(finding) in known and bool(is_placed or not has_grown)
            self._unseen.discard(_key(finding))
        return bool(diagnosis.findings) and all(finding.accepted for finding in diagnosis.findings)

    def notes(self) -> list[str]:
        return (
            [f"{self.files[0]} has {count(len(self._unseen), 'finding')} that did not show in this run."]
            if self._unseen
            else []
        )


def _key(finding: Finding) -> tuple[object, ...]:
    nodes = frozenset((*finding.reference_nodes, *finding.candidate_nodes))
    summary = finding.summary if finding.cause in _TOLD_BY_THE_FILES else None
    return finding.cause, nodes, finding.module, frozenset(finding.passes), summary


def _largest(gaps: list[Gap]) -> float:
    return max((float("inf") if gap.mismatch else gap.max_error or 0 for gap in gaps), default=0)
