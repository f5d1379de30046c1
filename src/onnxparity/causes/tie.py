"""Values within rounding of each other, or of a threshold, send a discrete choice two ways."""

from dataclasses import replace

from onnxparity.causes.explanation import Explanation, Site, of_region, picture_of, restore, round_alike
from onnxparity.causes.problem import Problem, hypothesis, is_removed
from onnxparity.causes.source import source_at_fault
from onnxparity.evidence.replay.flips import Flip, breakers_of_order, region_behind, tied_nodes
from onnxparity.evidence.replay.region import Region
from onnxparity.evidence.replay.replayer import Replayer
from onnxparity.findings import Role
from onnxparity.repair.fixes import GraphFix, splice
from onnxparity.report.statement import NodeName, Nodes, statement
from onnxparity.wording import listing


@hypothesis("tie", is_removed)
def in_trial(problem: Problem) -> list[Explanation]:
    """Explain the flip that the judge found to be the whole difference, unless a region holds it."""
    if not (problem.removal and problem.removal.kind == "tie"):
        return []
    if not (regions := problem.experiments.regions()):
        return [Explanation("tie", unplaced_flip(), ROBUST_CHOICE)]
    found = [_of_flip(problem.removal.flip, regions.replayer)] if problem.removal.flip else []
    is_speech = any(answer.task == "audio" for answer in problem.examination.entry.answers.values())
    return [replace(each, advice=LISTEN) if is_speech and not each.fixes else each for each in found]


@hypothesis("tie")
def in_region(region: Region, problem: Problem) -> Explanation | None:
    if not (nodes := tied_nodes(region)):
        return None
    only = nodes if len(nodes) == 1 and not region.changes else ()
    if len(roles := breakers_of_order(region)) == 1:
        shown = tie_order_broken(roles[0], nodes[0])
        return of_region(region, "tie", shown, ROBUST_CHOICE, only, at_fault=roles[0])
    return of_region(region, "tie", tied_values(nodes), ROBUST_CHOICE, only)


@hypothesis("tie")
def in_the_end(problem: Problem, found: list[Explanation]) -> list[Explanation]:
    """Drop a tie that changes no float output of the user's input, if something else is wrong."""
    outputs = problem.judgement.outputs
    matters = problem.trial.given and any(gap.error_to_spread for gap in outputs if not gap.agrees)
    return found if matters else [each for each in found if each.cause != "tie"] or found


def _of_flip(flip: Flip, replayer: Replayer) -> Explanation:
    traced, replayed = replayer.traced, replayer.replayed
    nodes = {traced.role: [flip.traced_node] if flip.traced_node else [], replayed.role: [flip.replayed_node]}
    shown = flipped_choices(flip.replayed_node, flip.flipped, flip.size)
    found = Explanation("tie", shown, ROBUST_CHOICE, nodes)
    if not traced.onnx:
        found.source = source_at_fault(replayer.region(flip.target, replayed.trace().values[flip.target[0]]))
    elif region := region_behind(flip, replayer):
        found.site, found.picture = Site.in_region(region), picture_of(region, nodes)
        if region.changes and (edit := splice(region, replayer.links, "candidate")):
            found.advice, found.fixes = round_alike(restore(region)), [GraphFix("candidate", edit)]
    return found


# What the report says

ROBUST_CHOICE = "make the choice robust, with a margin or a tie-break, or compute its input the same way on both sides"
LISTEN = "listen to both sides with --wav DIR; if they sound alike, bound spectral_distance with --require"


@statement
def tied_values(nodes: Nodes) -> str:
    return f"{listing(nodes)} chooses among values that are equal within rounding. Both sides' choices are valid."


@statement
def tie_order_broken(role: Role, node: NodeName) -> str:
    return f"{node} chooses among equal values, and the {role} does not keep to the order that ONNX specifies for them."


@statement
def flipped_choices(node: NodeName, flipped: int, size: int) -> str:
    return (
        f"The values that {node} reads agree within rounding, but {flipped:,} of its {size:,} choices sit on the edge "
        "and go the other way. With the same choices on both sides, the outputs agree."
    )


@statement
def unplaced_flip() -> str:
    return "The outputs differ only where a rounding error flips a discrete choice. Both answers are valid."
