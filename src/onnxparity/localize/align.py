"""Walking the subject's graph and pairing its values with the base's, whatever was fused, folded or renamed.

A value that finds no partner is *pending*: it may lie inside a rewritten region, and then a later value pairs up
again. If none does for long, there is a fault, and one pending value is repaired so that the walk can go on.
"""

from onnxparity import progress
from onnxparity.localize.alignment import Alignment, Link, LinkKind, can_feed
from onnxparity.localize.pairing import Pairing
from onnxparity.localize.resync import Resync
from onnxparity.sides.side import GraphRun, TracedRun

_PATIENCE = 14
"""How long a chain of pending values may grow before a fault is assumed. Rewrites that undo each other,
such as a scale moved across a MatMul, must end within it."""


def align(base: TracedRun, subject: GraphRun) -> Alignment:
    """Pair the subject's values with the base's, running the nodes that have no structural match."""
    values = base.unfused_trace().values
    if base.shared_names:
        dtypes = {name: getattr(subject.trace().values.get(name), "dtype", None) for name in values}
        names = (name for name in values if name in base.shared_names)
        links = {name: Link(name, dtypes[name], LinkKind.ALIKE, can_feed(values[name], dtypes[name])) for name in names}
        return Alignment(links)
    pairing = Pairing(base, subject, values)
    resync = Resync(pairing)
    graph, state = subject.graph, pairing.start()
    index = 0
    while index < len(graph.nodes):
        node = graph.nodes[index]
        progress.say(f"aligning node {index + 1:,} of {len(graph.nodes):,}")
        pairing.visit(node, state)
        index += 1
        for name in node.outputs:
            is_overdue = name in state.pending and (name in pairing.goals or state.depth[name] % _PATIENCE == 0)
            if is_overdue and (repaired := resync.earliest_behind(name, state)):
                first, state = repaired
                index = graph.place_of(first)
                break
    return state.links
