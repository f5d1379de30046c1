"""Values within rounding of each other, or of a threshold, send a discrete choice two ways."""

from onnxparity.causes.finding import finding_at, finding_in
from onnxparity.causes.located import Located
from onnxparity.findings import Finding
from onnxparity.localize.flips import Flip, tied_nodes
from onnxparity.localize.region import Region
from onnxparity.localize.replay import Replayer
from onnxparity.wording import listing

FIX = "make the choice robust, with a margin or a tie-break, or compute its input the same way on both sides"


def explain(region: Region) -> Finding | None:
    if not (nodes := tied_nodes(region)):
        return None
    summary = f"{listing(nodes)} chooses among values that are equal within rounding. Both sides' choices are valid."
    return finding_in(region, "tie", summary, FIX, nodes if len(nodes) == 1 and not region.changes else ())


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
