"""What the audits have noticed of a pair that passes, for the report's notes."""

from collections.abc import Mapping, Sequence

from onnxparity import policy
from onnxparity.evidence.examine import Examination
from onnxparity.graph import Node
from onnxparity.proof.audit import Usage
from onnxparity.report.statement import NodeName
from onnxparity.wording import count, listing, percent, quoted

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
            self._stray = stray_kernel(runtime, first.nodes, first.error, first.is_in_steps, len(audit.strays) - 1)

    def notes(self) -> list[str]:
        clipping, underused = [], {}
        for usages in self._ranges.values():
            tensor, share = usages[0].grid.tensor, max(each.share for each in usages)
            if all(each.clipping > policy.LIMIT for each in usages):  # the worst of many samples clips by chance
                clipping.append(tensor)
            elif 0 < share <= policy.UNDERUSED and sum(each.size for each in usages) >= _ENOUGH_VALUES:
                underused[tensor] = share
        notes = [self._stray] if self._stray else []
        notes += [ranges_clip(clipping)] if clipping else []
        return notes + ([ranges_underused(underused)] if underused else [])


# What the report says


def stray_kernel(runtime: str, nodes: Sequence[NodeName], error: float, is_in_steps: bool, others: int) -> str:
    off = f"up to {error:.3g} steps of its grid" if is_in_steps else percent(error)
    more = f", and so {'are' if others > 1 else 'is'} {count(others, 'later result')}" * bool(others)
    return (
        f"As {runtime} runs it, the result of {listing(nodes, 3)} is off from plain arithmetic on the same inputs by "
        f"{off}{more}. The outputs survive it."
    )


def ranges_clip(tensors: Sequence[str]) -> str:
    return f"Calibrated too narrowly for these inputs: {quoted(tensors, 3)}. The outputs survive what is clipped."


def ranges_underused(shares: Mapping[str, float]) -> str:
    told = listing((f'"{name}" spans {percent(share)}' for name, share in shares.items()), 3)
    return f"Calibrated too widely for these inputs: {told} of its range. The outputs survive the coarse steps."
