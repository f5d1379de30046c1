"""Values within rounding of each other, or of a threshold, send a discrete choice two ways."""

from onnxparity.causes.explanation import Explanation, of_region, restore
from onnxparity.causes.picture import picture_of
from onnxparity.causes.problem import Problem
from onnxparity.causes.site import Site
from onnxparity.causes.source import source_at_fault
from onnxparity.localize.flips import Flip, breakers_of_order, region_behind, tied_nodes
from onnxparity.localize.region import Region
from onnxparity.localize.replay import Replayer
from onnxparity.repair.cures import GraphCure
from onnxparity.repair.edits import splice
from onnxparity.report import advice, evidence


def in_trial(problem: Problem) -> list[Explanation]:
    """Explain the flip that the judge found to be the whole difference, unless a region holds it."""
    if not (problem.removal and problem.removal.kind == "tie"):
        return []
    if not (regions := problem.experiments.regions()):
        return [Explanation("tie", evidence.unplaced_flip(), advice.ROBUST_CHOICE)]
    return [_of_flip(problem.removal.flip, regions.replayer)] if problem.removal.flip else []


def in_region(region: Region, problem: Problem) -> Explanation | None:
    if not (nodes := tied_nodes(region)):
        return None
    only = nodes if len(nodes) == 1 and not region.changes else ()
    if len(roles := breakers_of_order(region)) == 1:
        shown = evidence.tie_order_broken(roles[0], nodes[0])
        return of_region(region, "tie", shown, advice.ROBUST_CHOICE, only, at_fault=roles[0])
    return of_region(region, "tie", evidence.tied_values(nodes), advice.ROBUST_CHOICE, only)


def in_the_end(problem: Problem, found: list[Explanation]) -> list[Explanation]:
    """Drop a tie that changes no float output of the user's input, if something else is wrong."""
    outputs = problem.judgement.outputs
    matters = problem.trial.given and any(gap.error_to_spread for gap in outputs if not gap.agrees)
    return found if matters else [each for each in found if each.cause != "tie"] or found


def _of_flip(flip: Flip, replayer: Replayer) -> Explanation:
    base, subject = replayer.base, replayer.subject
    nodes = {base.role: [flip.base_node] if flip.base_node else [], subject.role: [flip.subject_node]}
    shown = evidence.flipped_choices(flip.subject_node, flip.flipped, flip.size)
    found = Explanation("tie", shown, advice.ROBUST_CHOICE, nodes)
    if not base.fragments:
        found.source = source_at_fault(replayer.region(flip.target, subject.trace().values[flip.target[0]]))
    elif region := region_behind(flip, replayer):
        found.site, found.picture = Site.in_region(region), picture_of(region, nodes)
        if region.changes and (edit := splice(region, replayer.links, "candidate")):
            found.fix, found.cures = advice.round_alike(restore(region)), [GraphCure("candidate", edit)]
    return found
