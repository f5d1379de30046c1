"""One graph normalizes with the batch's statistics, or drops values, and the other side does not."""

from onnxparity.causes.explanation import Explanation, of_region
from onnxparity.causes.problem import Problem, has_a_training_mode, hypothesis
from onnxparity.evidence.replay.region import Region
from onnxparity.findings import Role
from onnxparity.graph.edit import in_inference_mode
from onnxparity.graph.model import is_training
from onnxparity.report.statement import Nodes, statement
from onnxparity.wording import listing


@hypothesis("training-mode", has_a_training_mode)
def in_region(region: Region, problem: Problem) -> Explanation | None:
    parts = [part for part in region.by_role if part.can_run]
    training = {part.run.role: [node for node in part.graph.nodes if is_training(part.graph, node)] for part in parts}
    roles = [role for role, nodes in training.items() if nodes]
    if len(roles) != 1 or not region.is_fixed_by(
        *(part.edited(in_inference_mode(part.graph)).result() for part in parts)
    ):
        return None
    role, nodes = roles[0], training[roles[0]]
    if not region.traced.can_run:
        shown = exported_in_training_mode(nodes)
        return of_region(region, "training-mode", shown, EVAL_BEFORE_EXPORT, nodes, at_fault=role)
    shown = node_in_training_mode(role, nodes, nodes[0].op == "Dropout")
    return of_region(region, "training-mode", shown, MATCH_THE_MODE)


# What the report says

MATCH_THE_MODE = "restore the reference's node, or export the model in eval mode if training mode was never meant"
EVAL_BEFORE_EXPORT = "call .eval() before the export"


@statement
def node_in_training_mode(role: Role, nodes: Nodes, drops_values: bool) -> str:
    habit = "drops values at random" if drops_values else "normalizes with the batch's own statistics"
    other = "The other side computes as in inference mode, and the two agree once both do."
    return f"In the {role}, {listing(nodes)} is in training mode and {habit}. {other}"


@statement
def exported_in_training_mode(nodes: Nodes) -> str:
    return f"{listing(nodes)} was exported in training mode. In inference mode, it agrees with the module."
