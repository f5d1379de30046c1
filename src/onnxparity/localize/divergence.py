"""Where two sides part if neither can run a piece of itself: the first value that does, while all it reads agrees."""

from onnxparity.errors import RunError
from onnxparity.graph import Node
from onnxparity.localize.value_index import ValueIndex
from onnxparity.noise.allowance import Allowance
from onnxparity.policy import SAME_OPERATOR
from onnxparity.sides.base import TracedRun
from onnxparity.trial import Trial


def first_divergence(trial: Trial) -> tuple[TracedRun, Node] | None:
    """Find the candidate's first node whose value the reference does not have, and after which none agrees again.

    A value with no partner may only lie inside a stretch that the sides compute in different steps.
    """
    try:
        base, subject = (run.traced(trial.other(run)) for run in trial.runs)
    except RunError:
        return None
    if not (base and subject):
        return None
    theirs, ours = base.unfused_trace().values, subject.unfused_trace().values
    index = ValueIndex(theirs, [name for name in theirs if name in base.graph.data])

    def has_partner(name: str) -> bool:
        nearest = index.nearest(ours.get(name), SAME_OPERATOR, lambda: theirs)
        return any(Allowance.assumed({"": theirs[other]}).admits({"": ours[name]}) for other in nearest)

    # Back from the outputs that differ, for as long as the values do.
    reached, waiting = set(), [name for name in subject.graph.outputs if not has_partner(name)]
    while waiting:
        if (node := subject.graph.producer.get(waiting.pop())) and node not in reached:
            reached.add(node)
            waiting += [name for name in node.reads if name in subject.graph.data and not has_partner(name)]
    return (subject, min(reached, key=subject.graph.position.__getitem__)) if reached else None
