"""From a verdict to its explanations, by asking the causes in turn. No answer, or lack of one, changes the verdict."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnxparity import progress
from onnxparity.causes import kernel, unexplained
from onnxparity.causes.explanation import Explanation, restore, role_to_repair, round_alike, set_attribute
from onnxparity.causes.non_finite import non_finite_outputs
from onnxparity.causes.problem import Diagnosis, Hypothesis, Problem
from onnxparity.causes.registry import HYPOTHESES
from onnxparity.causes.source import source_at_fault
from onnxparity.evidence.examine import Examination, examine
from onnxparity.evidence.experiments import Experiments, steady_part
from onnxparity.evidence.replay.faults import Fault
from onnxparity.evidence.replay.region import Region, nodes_to_name
from onnxparity.evidence.rounding.allowance import Tolerance
from onnxparity.evidence.structure.alignment import Alignment
from onnxparity.findings import Cause
from onnxparity.graph import ops
from onnxparity.graph.precision import precision_rank
from onnxparity.inputs.samples import Samples
from onnxparity.limits import MAX_SUSPECTS
from onnxparity.repair.fixes import GraphFix, retuned, splice
from onnxparity.repair.rescue import nodes_to_exclude
from onnxparity.report import headlines
from onnxparity.report.sentences import UNSATURATE
from onnxparity.report.statement import NodeName, say, statement
from onnxparity.sides.trial import Trial
from onnxparity.verdict.judge import Judgement
from onnxparity.verdict.record import Criteria
from onnxparity.wording import count, listing, quoted

_log = logging.getLogger(__name__)

_FIXED_BY_SPLICING = ("graph-rewrite", "weights-differ", "training-mode", "precision", "tie")


def diagnose(trial: Trial, tolerance: Tolerance | None = None) -> Diagnosis:
    """Judge a trial, and explain the verdict."""
    examination = examine(Experiments(trial), tolerance)
    return explain(problem_of(examination, examination.judged(Criteria(has_tolerance=bool(tolerance))), tolerance))


def problem_of(
    examination: Examination, judgement: Judgement, tolerance: Tolerance | None = None, samples: Samples | None = None
) -> Problem:
    return Problem(examination, judgement, diagnose, _in_region, tolerance, samples)


def explain(problem: Problem) -> Diagnosis:
    """Give a verdict its notes and, if it is a failure, at least one explanation."""
    verdict = problem.judgement.verdict
    if verdict == "different" and not problem.trial.pair.has_same_draws:
        return _beside_random_values(problem)
    return _diagnosis(problem, _explanations(problem) if verdict in ("different", "crashed") else [], _notes(problem))


def explained_so_far(problem: Problem) -> Diagnosis:
    """Give what is known of a failure without a further experiment: the causes found, and the other faults' places."""
    regions = problem.experiments.localized
    found = list(problem.found)
    named = {node for each in found for node in each.all_nodes}
    for region in (fault.region for fault in regions.faults) if regions and not problem.removal else ():
        if named.isdisjoint(region.replayed.graph.nodes):
            nodes = {part.run.role: part.graph.nodes for part in region.by_role if part.run.names_nodes}
            found.append(Explanation("unexplained", not_examined(is_placed=True), nodes=nodes))
    return _diagnosis(problem, found or [Explanation("unexplained", not_examined(is_placed=False))], [])


def _diagnosis(problem: Problem, found: list[Explanation], notes: list[str]) -> Diagnosis:
    judgement, regions = problem.judgement, problem.experiments.localized
    diagnosis = Diagnosis(
        judgement.verdict, found, judgement.outputs, notes, trial=problem.trial, tolerance=problem.tolerance
    )
    diagnosis.is_rounding, diagnosis.replay = judgement.is_rounding, regions.replay if regions else None
    if judgement.reason == "nan":  # on which the sides agree
        diagnosis.headline = non_finite_outputs(problem.trial.candidate)
    if (run := problem.crashed) and run.failure:
        diagnosis.headline = diagnosis.headline or headlines.crash(run.role, run.failure.how, run.failure.loading)
    return diagnosis


def _beside_random_values(problem: Problem) -> Diagnosis:
    """Explain by the outputs that no random number reaches or, where those agree, by the regions alone."""
    if problem.failing:
        return diagnose(steady_part(problem.trial), problem.tolerance)
    found, outputs = _in_regions(problem), problem.judgement.outputs
    return Diagnosis(
        problem.judgement.verdict, found, outputs, _notes(problem), headlines.DIFFERS_BESIDE_NOISE, trial=problem.trial
    )


def _explanations(problem: Problem) -> list[Explanation]:
    """Ask about the whole trial, then about each region at fault, and then about what is left."""
    progress.say("finding the cause")
    if found := _as_a_whole(problem):
        return found
    problem.found[:] = found = _in_regions(problem)
    for hypothesis in _asked("in_the_end", problem):
        problem.found[:] = found = hypothesis.test(problem, found)
    _log.debug("the causes are %s", [each.cause for each in found])
    return found


def _asked(stage: str, problem: Problem) -> Iterator[Hypothesis]:
    """Yield the hypotheses of one stage whose needs the problem meets, as it stands by then."""
    return (each for each in HYPOTHESES if each.test.__name__ == stage and all(need(problem) for need in each.needs))


def _as_a_whole(problem: Problem, only: Cause | None = None) -> list[Explanation]:
    for hypothesis in _asked("in_trial", problem):
        if only in (None, hypothesis.cause):
            found = hypothesis.test(problem)
            _log.debug("%s as the whole difference: %s", hypothesis.cause, "confirmed" if found else "no")
            if found:
                return found
    return []


def _in_regions(problem: Problem) -> list[Explanation]:
    """Give one explanation for each independent fault."""
    if not (regions := problem.experiments.regions()):
        return []
    groups: dict[object, list[Explanation]] = {}
    for fault in regions.faults:
        found = _in_fault(fault, regions.replayer.links, problem)
        # A module that is called twice is one fault, and so is a runtime's setting, however many nodes it spoils.
        is_setting = found.cause in ("precision", "training-mode")
        place = None if found.is_systematic else found.source
        key: object = place or (repr(found.evidence) if is_setting or found.is_systematic else fault)
        if found.cause == "export-mistranslation" and not found.is_systematic:
            key = _translation(found, fault.region)
        groups.setdefault((found.cause, key), []).append(found)
        problem.found.append(found)
    for first, *repeats in groups.values():
        first.fixes += [fix for each in repeats for fix in each.fixes]
        first.kept_wide += [node for each in repeats for node in each.kept_wide]
        if repeats and (first.is_systematic or not first.source):
            first.details.append(f"The same holds for {count(len(repeats), 'later region')}.")
        elif others := [each.source.module for each in repeats if each.source and each.source != first.source]:
            first.details.append(f"The same holds for {quoted(dict.fromkeys(others))}.")
    return [group[0] for group in groups.values()]


def _translation(found: Explanation, region: Region) -> object:
    """Give what was translated into what. A converter that gets that wrong does so in every layer that has it."""
    code = found.source and (found.source.module_class, found.source.line)
    return found.evidence.kind, code, *(tuple(node.op for node in part.graph.nodes) for part in region.by_role)


def _in_fault(fault: Fault, links: Alignment, problem: Problem) -> Explanation:
    """Explain a fault by its first region, follow it into any subgraph, and give it fixes if its cause gave none."""
    region = fault.region
    if any(side.recording for side in problem.trial.pair.sides):  # on which no experiment can be made
        return unexplained.in_recording(region)
    found = _in_region(region, problem)
    if not region.traced.can_run:
        return found
    ours, theirs = ((part, part.engine.unoptimized()) for part in region.by_role)
    has_bodies = any(node.op in ops.CONTROL_FLOW for node in region.replayed.graph.nodes)
    if has_bodies and found.cause != "tie" and (inner := problem.explanation_inside(ours, theirs)):
        found = replace(inner, fixes=found.fixes)  # an edit to the body's graph would not fit the whole
    readers = {node for other in fault.regions[1:] for node in other.replayed.graph.nodes[-1:]}
    if others := readers.difference(region.replayed.graph.nodes):
        found.details.append(f"The same change also reaches {count(len(others), 'other node')}.")
    if not found.fixes and found.cause in _FIXED_BY_SPLICING:
        _add_splices(found, fault, links)
    return found


def _in_region(region: Region, problem: Problem) -> Explanation:
    for hypothesis in _asked("in_region", problem):
        found = hypothesis.test(region, problem)
        _log.debug("%s at %s: %s", hypothesis.cause, region.replayed.output, "confirmed" if found else "no")
        if found:
            return found if found.source or region.traced.can_run else replace(found, source=source_at_fault(region))
    raise AssertionError("`unexplained` takes any region")


def _add_splices(found: Explanation, fault: Fault, links: Alignment) -> None:
    """Fix a fault with the other side's nodes or, where they do not fit, with another attribute."""
    region = fault.region
    is_retyped = precision_rank(region.traced.graph) != precision_rank(region.replayed.graph)
    if not (region.changes or is_retyped or found.cause == "graph-rewrite"):
        return  # the files are alike here, so the fix is a runtime's setting, or there is none
    role = "reference" if (found.cause, found.at_fault) == ("precision", "reference") else role_to_repair(region)
    edits = [splice(each, links, role) for each in fault.regions]
    if None not in edits:
        found.advice = round_alike(restore(region)) if found.cause == "tie" else found.advice
        found.fixes = [GraphFix(role, edit) for edit in edits if edit]
        found.kept_wide = nodes_to_exclude(fault.regions) if found.cause == "precision" and role == "candidate" else []
    elif role == "candidate" and (setting := retuned(region, region.by_role[1])):
        found.advice = set_attribute(setting.node, setting.name, setting.new)
        found.fixes = [GraphFix(role, setting.apply)]


def _notes(problem: Problem) -> list[str]:
    experiments, judgement, regions = problem.experiments, problem.judgement, problem.experiments.localized
    notes = []
    if any(gap.basis == "assumed" for gap in judgement.outputs):
        notes.append("Rounding could not be measured on a graph, so about 1e-4 of each output's scale is allowed.")
    if experiments.trace_failure:
        notes.append(f"The module's inner values could not be recorded: {experiments.trace_failure}.")
    if regions and not regions.replay.complete:
        notes.append(f"The comparison stopped after {MAX_SUSPECTS} regions that differ; there may be more.")
    if regions and regions.harmless:
        harmless = [fault.region for fault in regions.harmless]
        named = [nodes_to_name(region, region.replayed) or region.traced.graph.nodes for region in harmless]
        notes.append(harmless_regions([node for nodes in named for node in nodes[-1:]]))
    if judgement.passes and regions and regions.replay.saturated:
        shown = say(kernel.of_saturation(experiments).evidence)
        notes.append(f"{shown} The outputs survive it; to be rid of it, {UNSATURATE}.")
    if tied := problem.examination.tied_labels:
        rows = count(tied.rows, "row")
        notes.append(f'"{tied.name}" differs in {rows}, where the scores of both classes are equal but for rounding.')
    if judgement.passes and problem.removal and problem.removal.kind == "tie":
        ties = _as_a_whole(problem, "tie") or _in_regions(problem)
        lead = "" if problem.trial.given else "On a generated input: "
        notes += [f"{lead}{say(each.evidence)}" for each in ties]
    return notes


# What the report says


@statement
def not_examined(is_placed: bool) -> str:
    return f"{'The sides part here. ' if is_placed else ''}The diagnosis stopped before it found a cause."


def harmless_regions(nodes: Sequence[NodeName]) -> str:
    told = f"{listing(nodes, 3)} {'differs' if len(nodes) == 1 else 'differ'}"
    return f"{told} beyond rounding, but on this input that reaches no output."
