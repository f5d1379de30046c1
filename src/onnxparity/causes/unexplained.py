"""No experiment confirmed a cause, so only the place is told, as closely as it is known."""

from dataclasses import replace

from onnxparity.causes.explanation import Explanation, failure_of, of_failing_node, of_region
from onnxparity.causes.problem import Problem, has_no_finding, hypothesis, is_rounding
from onnxparity.causes.source import source_at_fault
from onnxparity.errors import UsageError
from onnxparity.evidence.metrics.measuring import measure
from onnxparity.evidence.metrics.scorecard import Scorecard
from onnxparity.evidence.metrics.tasks import Scoring
from onnxparity.evidence.replay.faults import joined_with_readers, last_needed_splice
from onnxparity.evidence.replay.optimizer import unoptimized_outputs
from onnxparity.evidence.replay.region import Region, first_failing_node, nodes_to_name
from onnxparity.evidence.replay.replayer import Replayer
from onnxparity.evidence.structure.divergence import first_to_part
from onnxparity.findings import Gap, Requirement, Role
from onnxparity.inputs.samples import Samples
from onnxparity.policy import FEW_NODES
from onnxparity.report.statement import NodeName, Nodes, Text, statement
from onnxparity.sides.side import GraphRun, Run, on_another_runtime
from onnxparity.sides.trial import reduced_kind
from onnxparity.wording import listing, percent


@hypothesis("unexplained", is_rounding)
def in_trial(problem: Problem) -> list[Explanation]:
    return [Explanation("unexplained", rounding_exceeds_tolerance())] if problem.tolerance else []


def blameless_miss(samples: Samples, scoring: Scoring, missed: Requirement) -> Explanation | None:
    """Explain a missed requirement that no reduced precision is to blame for; None if that may be."""
    scorecard = Scorecard(replace(scoring, requirements=[missed]))
    for trial in samples.held_trials():
        scorecard.add(measure(trial.with_answer(trial.reference.outputs), scoring))
    if scorecard.samples and not scorecard.meets_requirements():
        return Explanation("unexplained", reference_misses(str(missed)))
    return None if reduced_kind(samples.pair) else Explanation("unexplained", requirement_missed(str(missed)))


@hypothesis("unexplained")
def in_region(region: Region, problem: Problem) -> Explanation:
    return of_region(region, "unexplained", region_differs())


def in_recording(region: Region) -> Explanation:
    return of_region(region, "unexplained", recorded_region_differs())


@hypothesis("unexplained", has_no_finding)
def in_the_end(problem: Problem, found: list[Explanation]) -> list[Explanation]:
    if problem.crashed:
        return [_of_crash(problem, problem.crashed)]
    if any(side.recording for side in problem.trial.pair.sides) and problem.experiments.regions():
        return [Explanation("unexplained", recorded_values_follow())]
    if regions := problem.experiments.regions():
        return [_magnified(problem, regions.replayer)]
    traced = problem.experiments.noise().perturbed.onnx
    return _behind_outputs(problem, traced) if traced else [_without_graphs(problem)]


def _of_crash(problem: Problem, run: Run) -> Explanation:
    """Name the first node that does not run. An input that the model itself refuses is the user's mistake."""
    assert run.failure
    is_refused = all(each.failure and each.failure.is_refusal for each in problem.trial.runs)
    if is_refused and not (run.onnx and isinstance(unoptimized_outputs(run.onnx), dict)):
        hint = "" if problem.trial.given else " that was generated: pass --inputs, or use --dim, --shape and --range"
        raise UsageError(f"the model rejects the input{hint}\n  {problem.trial.reference.failure}")
    if failing := first_failing_node(run):
        return of_failing_node(failing[1], "unexplained", node_fails(failing[0]))
    return Explanation("unexplained", side_fails(failure_of(run.role, run.failure)))


def _magnified(problem: Problem, replayer: Replayer) -> Explanation:
    """Where no region seems to be at fault, find the place from which the traced values bring the outputs into line."""
    region = last_needed_splice(replayer, problem.experiments.noise().of_both().centred_on(replayer.traced.outputs))
    if not region.admits(region.actual):
        return problem.explain_region(region, problem)
    if replayer.replayed.engine.is_on_a_device and (joined := joined_with_readers(replayer, region.replayed.output)):
        found = problem.explain_region(joined, problem)
        return replace(found, details=[*found.details, only_together(joined.replayed.graph.nodes)])
    shown = rounding_magnified(nodes_to_name(region, region.replayed))
    return of_region(region, "unexplained", shown, source=source_at_fault(region))


def _behind_outputs(problem: Problem, traced: GraphRun) -> list[Explanation]:
    """The other side shows only outputs. If another runtime gives the same, its inner values stand in."""
    opaque = problem.trial.other(traced)
    stand_in = problem.trial.with_side(opaque.role, on_another_runtime(traced.side), like=traced)
    witness, allowance = stand_in.other(traced), problem.experiments.noise().declared().centred_on(opaque.outputs)
    is_alike = witness.failure is None and allowance.confirms_fix(traced.outputs, witness.outputs)
    if is_alike and (found := problem.diagnose(stand_in).explanations):
        told = stood_in(witness.side.version(), opaque.role)
        return [replace(each, fixes=[], details=[*each.details, told]) for each in found]
    nodes = traced.graph.nodes if len(traced.graph.nodes) <= FEW_NODES else ()
    return [Explanation("unexplained", no_inner_values(opaque.role, bool(nodes)), nodes={traced.role: nodes})]


def _without_graphs(problem: Problem) -> Explanation:
    if not (found := first_to_part(problem.trial)):
        return Explanation("unexplained", no_graph())
    (run, node), *_ = found.values()
    nodes = {role: [each] for role, (its_run, each) in found.items() if its_run.names_nodes}
    source = next(filter(None, (its_run.source_of(each) for its_run, each in found.values())), None)
    return Explanation("unexplained", first_divergence(run.role, node.op), nodes=nodes, source=source)


def drift(outputs: list[Gap]) -> Explanation:
    """Describe a decoding that fails only on each side's own state."""
    errors = [gap.error_to_spread for gap in outputs if not gap.agrees]
    shown = drifts(max(filter(None, errors), default=None))
    return Explanation("unexplained", shown, headline=DRIFTS)


# What the report says

DRIFTS = "the sides drift apart while they decode"


@statement
def region_differs() -> str:
    return "The sides part here, but no experiment showed why."


@statement
def rounding_magnified(nodes: Nodes) -> str:
    return f"Every region agrees within rounding, but something after {listing(nodes)} magnifies its rounding error."


def only_together(nodes: Nodes) -> str:
    return f"It shows only when {listing(nodes, 4)} run together. Each agrees by itself."


@statement
def reference_misses(requirement: str) -> str:
    return f"The reference itself misses {requirement}."


@statement
def requirement_missed(requirement: str) -> str:
    return f"No region is at fault, and yet the candidate misses {requirement}."


@statement
def rounding_exceeds_tolerance() -> str:
    return "No region is at fault: rounding alone takes the outputs past this budget."


@statement
def recorded_region_differs() -> str:
    return "Given the recorded inputs of these nodes, the model does not give the recorded result."


@statement
def recorded_values_follow() -> str:
    return "Each recorded value follows from the ones before it, yet the outputs differ."


@statement
def first_divergence(role: Role, operation: str) -> str:
    return f"The result of the {role}'s {operation} is the first value that differs, while all that it reads agrees."


@statement
def no_graph() -> str:
    return "Neither side has a graph to look into, so the place is unknown."


@statement
def no_inner_values(role: Role, is_placed: bool) -> str:
    return f"The {role} shows no inner values, so the difference cannot be placed{' further' if is_placed else ''}."


@statement
def side_fails(failure: Text) -> str:
    return f"On this input, {failure}."


@statement
def node_fails(node: NodeName) -> str:
    return f"{node} is the first node that does not run."


@statement
def stood_in(runtime: str | None, role: Role) -> str:
    return f"{runtime} agrees with the {role}, and stood in for it."


@statement
def drifts(share: float | None) -> str:
    outcome = (
        "the candidate gives no usable answer"
        if share is None
        else f"the error grows to {percent(share)} of the spread"
    )
    return f"The steps that were judged agree on the reference's state. On each side's own, {outcome}."
