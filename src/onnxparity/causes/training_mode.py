"""One side normalizes with the batch's statistics, or drops values, and the other does not."""

from onnxparity.causes.finding import finding_in
from onnxparity.findings import Finding
from onnxparity.graph.edit import in_inference_mode, is_training
from onnxparity.localize.region import Region
from onnxparity.wording import listing


def explain(region: Region) -> Finding | None:
    parts = region.by_role
    training = [[node for node in part.graph.nodes if is_training(part.graph, node)] for part in parts]
    if bool(training[0]) == bool(training[1]):
        return None
    first, second = (part.edited(in_inference_mode(part.graph)).result() for part in parts)
    if not region.is_cured(first, instead_of=second):
        return None
    nodes = training[0] or training[1]
    mode, other = ("reference", "candidate") if training[0] else ("candidate", "reference")
    habit = "drops values at random" if nodes[0].op == "Dropout" else "normalizes with the batch's own statistics"
    summary = (
        f"In the {mode}, {listing(nodes)} is in training mode and {habit}. The {other} computes as in inference mode, "
        "and the two agree once both do."
    )
    fix = "restore the reference's node, or export the model in eval mode if training mode was never meant"
    return finding_in(region, "training-mode", summary, fix)
