"""Values within rounding of each other, or of a threshold, send a discrete choice two ways."""

import numpy as np

from onnxparity.errors import RunError
from onnxparity.explain.finding import finding_at, finding_in
from onnxparity.explain.located import Located
from onnxparity.findings import Finding
from onnxparity.graph.node import Node
from onnxparity.locate.flips import Flip
from onnxparity.locate.region import Region
from onnxparity.locate.replay import Replayer
from onnxparity.noise.coarseness import Coarseness, narrower_type
from onnxparity.noise.measure import measure
from onnxparity.noise.shake import choices_of
from onnxparity.tensors.values import same_bits
from onnxparity.wording import listing

FIX = "make the choice robust, with a margin or a tie-break, or compute its input the same way on both sides"


def explain(region: Region) -> Finding | None:
    """For a choice inside a region: rounding-sized nudges must flip the very elements that differ."""
    if node := _picks_equal_values(region):
        return finding_in(
            region, "tie", f"{node} chooses among equal values. Both sides' choices are valid.", FIX, [node]
        )
    part = region.base if region.base.can_run else region.subject
    values = part.run.trace.values if part is region.base else part.values
    choices = [node for node in part.graph.nodes if choices_of(part.graph, node, values)]
    edited = {node for change in region.changes for node in change.nodes} if region.base.can_run else set()
    if not choices or edited.intersection(choices) or isinstance(region.actual, RunError):
        return None
    free = measure(
        part.engine, part.graph, values, Coarseness(narrower_type(region.subject.graph, than=part.graph), choices=True)
    )
    output = region.base.output
    if not region.allowance.joined(free.centred_on({output: region.expected}, {output: part.output})).admits(
        {output: region.actual}
    ):
        return None
    summary = f"{listing(choices)} chooses among values that are equal within rounding. Both sides' choices are valid."
    return finding_in(region, "tie", summary, FIX)


def _picks_equal_values(region: Region) -> Node | None:
    """Two sets of indices that select the very same values, which no nudge shows where those are integers."""
    subject, indices = region.subject, region.results_by_role
    node = subject.graph.producer.get(subject.output)
    if node is None or node.op not in ("TopK", "ArgMax", "ArgMin") or (region.base.can_run and region.changes):
        return None
    if not all(
        isinstance(each, np.ndarray) and each.dtype.kind == "i" and each.shape == region.expected.shape
        for each in indices
    ):
        return None
    settings, scores = subject.graph.settings(node), subject.values.get(node.inputs[0])
    if not isinstance(scores, np.ndarray) or (node.op == "TopK" and subject.output == node.outputs[0]):
        return None
    try:
        picked = [
            np.take_along_axis(
                scores,
                each if settings.get("keepdims", 1) else np.expand_dims(each, settings["axis"]),
                settings["axis"],
            )
            for each in indices
        ]
    except IndexError:
        return None
    return node if same_bits(*picked) else None


def of_flip(flip: Flip, replayer: Replayer) -> Located:
    summary = (
        f"The values that {flip.subject_node} reads agree within rounding, but {flip.flipped:,} of its {flip.size:,} "
        "choices sit on the edge and go the other way. With the same choices on both sides, the outputs agree."
    )
    return finding_at(
        "tie",
        summary,
        {replayer.base.role: filter(None, [flip.base_node]), replayer.subject.role: [flip.subject_node]},
        FIX,
    )
