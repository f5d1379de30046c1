"""One graph normalizes with the batch's statistics, or drops values, and the other side does not."""

from onnxparity.causes.explanation import Explanation, of_region
from onnxparity.causes.problem import Problem
from onnxparity.graph.edit import in_inference_mode, is_training
from onnxparity.localize.region import Region
from onnxparity.report import advice, evidence


def in_region(region: Region, problem: Problem) -> Explanation | None:
    parts = [part for part in region.by_role if part.can_run]
    training = {part.run.role: [node for node in part.graph.nodes if is_training(part.graph, node)] for part in parts}
    roles = [role for role, nodes in training.items() if nodes]
    if len(roles) != 1 or not region.is_cured(*(part.edited(in_inference_mode(part.graph)).result() for part in parts)):
        return None
    role, nodes = roles[0], training[roles[0]]
    if not region.base.can_run:
        shown = evidence.exported_in_training_mode(nodes)
        return of_region(region, "training-mode", shown, advice.EVAL_BEFORE_EXPORT, nodes, at_fault=role)
    shown = evidence.node_in_training_mode(role, nodes, nodes[0].op == "Dropout")
    return of_region(region, "training-mode", shown, advice.MATCH_THE_MODE)
