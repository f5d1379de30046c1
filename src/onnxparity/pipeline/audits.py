"""What the audits have noticed of a pair that passes, for the report's notes."""

from onnxparity import policy
from onnxparity.evidence.examine import Examination
from onnxparity.graph import Node
from onnxparity.proof.audit import Usage
from onnxparity.report import note

_ENOUGH_VALUES = 128
"""Fewer values may leave most of a sound range empty by chance."""


class Audits:
    def __init__(self) -> None:
        self._ranges: dict[Node, list[Usage]] = {}
        self._stray: str | None = None

    def add(self, examination: Examination) -> None:
        """Take in one of the user's samples that has passed."""
        experiments = examination.experiments
        if not ((audit := experiments.audited) and (pair := experiments.reduced())):
            return
        for usage in audit.ranges if pair.proof.is_complete else ():  # otherwise a range may stand for any Relu
            self._ranges.setdefault(usage.grid.node, []).append(usage)
        is_told = bool(experiments.localized and experiments.localized.replayed.saturated)
        # A narrow graph also strays by its own rounding, so there the optimizer must be seen to make it worse.
        if audit.strays and not (self._stray or is_told) and (not pair.is_narrow or examination.kernel_cost):
            first, runtime = audit.strays[0], pair.runs(experiments.trial)[1].engine.describe()
            self._stray = note.stray_kernel(runtime, first.nodes, first.error, first.is_in_steps, len(audit.strays) - 1)

    def notes(self) -> list[str]:
        clipping, underused = [], {}
        for usages in self._ranges.values():
            tensor, share = usages[0].grid.tensor, max(each.share for each in usages)
            if all(each.clipping > policy.LIMIT for each in usages):  # the worst of many samples clips by chance
                clipping.append(tensor)
            elif 0 < share <= policy.UNDERUSED and sum(each.size for each in usages) >= _ENOUGH_VALUES:
                underused[tensor] = share
        notes = [self._stray] if self._stray else []
        notes += [note.ranges_clip(clipping)] if clipping else []
        return notes + ([note.ranges_underused(underused)] if underused else [])
