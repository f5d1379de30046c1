"""Where two sides part if neither can run a piece of itself: the first value that differs, though its inputs agree."""

from functools import cache

from onnxparity.errors import RunError
from onnxparity.evidence.rounding.allowance import Allowance
from onnxparity.evidence.structure.alignment import ValueIndex
from onnxparity.findings import Role
from onnxparity.graph import Node
from onnxparity.policy import SAME_BUT_QUANTIZED, SAME_OPERATOR
from onnxparity.sides.side import TracedRun
from onnxparity.sides.trial import Trial


def first_to_part(trial: Trial) -> dict[Role, tuple[TracedRun, Node]]:
    """Find the first node whose value the other side does not have, and after which none agrees again.

    A value with no partner may only lie inside a stretch that the sides compute in different steps, so the side with
    fewer steps is searched. The other side's node that reads the same values is given too, if there is one.
    """
    try:
        indexed, searched = (run.as_traced(trial.other(run)) for run in trial.runs)
    except RunError:
        return {}
    if not (indexed and searched):
        return {}
    if indexed.names_nodes and not searched.names_nodes:  # a converter fuses what a source has apart
        indexed, searched = searched, indexed
    theirs, ours = indexed.unfused_trace().values, searched.unfused_trace().values
    index = ValueIndex(theirs, [name for name in theirs if name in indexed.graph.data])

    narrow, is_quantized = indexed.side.narrow or searched.side.narrow, bool(indexed.side.bits or searched.side.bits)

    @cache
    def partners(name: str) -> list[str]:
        nearest = index.nearest(ours.get(name), SAME_BUT_QUANTIZED if is_quantized else SAME_OPERATOR, lambda: theirs)
        allowances = {other: Allowance.assumed({"": theirs[other]}, narrow) for other in nearest}
        return [other for other in nearest if is_quantized or allowances[other].admits({"": ours[name]})]

    # Back from the outputs that differ, for as long as the values do.
    reached, waiting = set(), [name for name in searched.graph.outputs if not partners(name)]
    while waiting:
        if (node := searched.graph.producer.get(waiting.pop())) and node not in reached:
            reached.add(node)
            waiting += [name for name in node.reads if name in searched.graph.data and not partners(name)]
    if not reached:
        return {}
    node = min(reached, key=searched.graph.position.__getitem__)
    sources = [other for name in node.reads for other in partners(name)]
    latest = max(sources, key=indexed.graph.place_of, default="")
    readers = [(indexed.role, (indexed, reader)) for reader in indexed.graph.readers.get(latest, ())]
    return dict([(searched.role, (searched, node)), *readers[:1]])
