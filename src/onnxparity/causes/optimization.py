"""The difference goes when the runtime's optimizations are off."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import methodcaller

from onnxparity import policy
from onnxparity.causes.explanation import Explanation, Site, boxes, runtime_message
from onnxparity.causes.problem import Problem, has_crashed, hypothesis, is_beyond_rounding, is_not_all_found
from onnxparity.errors import RunError
from onnxparity.evidence.replay.optimizer import Windows, guilty_passes, optimizes, unoptimized_outputs, without_passes
from onnxparity.evidence.rounding.allowance import Allowance
from onnxparity.findings import ROLES, Picture, other_role
from onnxparity.graph.model import random_nodes
from onnxparity.graph.precision import quantized_nodes
from onnxparity.repair.fixes import reconfigured
from onnxparity.report.statement import statement
from onnxparity.sides.engine import Engine
from onnxparity.sides.side import Fragment, GraphRun, on_another_runtime
from onnxparity.sides.trial import Trial
from onnxparity.tensors.distance import relative_error
from onnxparity.wording import listing


@hypothesis("runtime-optimization", has_crashed)
def in_trial(problem: Problem) -> list[Explanation]:
    """Explain a crash. With the same optimizer on both sides, the plain model may still run."""
    if not (run := problem.crashed.onnx if problem.crashed else None):
        return []
    if not problem.trial.other(run).failure:
        return _explanations(problem, run, problem.experiments.noise().declared)
    plain = unoptimized_outputs(run)
    return [] if isinstance(plain, RunError) else _explanations(problem, run, lambda: Allowance.assumed(plain))


@hypothesis("runtime-optimization", is_beyond_rounding, is_not_all_found)
def in_the_end(problem: Problem, found: list[Explanation]) -> list[Explanation]:
    """Add each optimizer's faults, which replay cannot see. Beside other faults, only those that a window confirms."""
    for run in problem.trial.graph_runs:
        own = _explanations(problem, run, problem.experiments.noise().declared, problem.experiments.noise().of_both)
        if own and (found or _goes_without_optimizers(problem.trial)):
            found = found + [each for each in own if each.labels or not found]
    return found


def _goes_without_optimizers(trial: Trial) -> bool:
    """Say whether most of the difference goes. An optimizer may well move a result that is wrong for another reason."""
    if trial.has_failed():
        return True
    ours, theirs = (unoptimized_outputs(run.onnx) if run.onnx else run.outputs for run in trial.runs)
    if isinstance(ours, RunError) or isinstance(theirs, RunError):
        return True
    before = relative_error(trial.reference.outputs, trial.candidate.outputs)
    return before == math.inf or relative_error(ours, theirs) < policy.MOST * before


def _explanations(problem: Problem, run: GraphRun, *allowances: Callable[[], Allowance]) -> list[Explanation]:
    """Explain each pass that breaks the run, with the smallest piece of the graph that it breaks."""
    if not optimizes(run.engine) or random_nodes(run.graph) or isinstance(plain := unoptimized_outputs(run), RunError):
        return []
    for allowance in allowances:  # the wider ones cost more to measure
        around_plain = allowance().centred_on(plain)
        if run.failure is None and around_plain.admits(run.outputs):
            return []

    def is_fixed_by(engine: Engine) -> bool:
        try:
            outputs = run.compared(run.side.with_engine(engine).run(run.feeds))
        except RunError:
            return False
        return around_plain.admits(outputs) if run.failure else around_plain.confirms_fix(run.outputs, outputs)

    found: list[tuple[Fragment | None, list[str]]] = list(_in_windows(run, is_fixed_by))
    if not found and run.engine.runtime.as_written is None:
        return []  # running the nodes apart changed more than the optimizer, so it is no evidence by itself
    # If the graph agrees once its choices and quantizers are held, one of them only made rounding visible.
    is_unplaced = not found and run.failure is None
    if is_unplaced and (quantized_nodes(run.graph) or Windows(run, run.unfused_trace().values).holds_any):
        return []
    passes = list(dict.fromkeys(name for _, names in found for name in names))
    if not (passes and is_fixed_by(without_passes(run.engine, passes))):
        # The whole model offers fusions that a window does not.
        passes = guilty_passes(run.engine, run.graph, run.feeds, is_fixed_by)
        found = [(part, passes) for part, _ in found] or [(None, passes)]
    explanations = [_explanation(problem, run, part, names) for part, names in found]
    if advice := run.engine.runtime.advice(passes):
        engine = without_passes(run.engine, passes) if passes else run.engine.unoptimized()
        for each in explanations:
            each.advice, each.fixes = advice, [reconfigured(run.role, methodcaller("with_engine", engine))]
    return explanations


def _in_windows(run: GraphRun, is_fixed_by: Callable[[Engine], bool]) -> Iterator[tuple[Fragment, list[str]]]:
    windows = Windows(run, run.unfused_trace().values)
    blamed: list[str] = []
    for part in windows.faulty():
        if blamed and windows.agrees(part, without_passes(run.engine, blamed)):
            continue  # the same mistake in another layer
        passes = guilty_passes(run.engine, part.graph, part.feeds, partial(windows.agrees, part))
        yield part, passes
        blamed += passes
        if blamed and is_fixed_by(without_passes(run.engine, blamed)):
            return


def _explanation(problem: Problem, run: GraphRun, part: Fragment | None, passes: list[str]) -> Explanation:
    nodes, has_switch = part.graph.nodes if part else (), run.engine.runtime.as_written is not None
    shown = optimizer_at_fault(run.engine.describe(), passes, bool(run.failure), bool(nodes), has_switch)
    found = Explanation("runtime-optimization", shown, nodes={run.role: nodes}, at_fault=run.role, passes=passes)
    if run.failure:
        found.details.append(runtime_message(run.failure))
    if not part:
        return found
    witness = run.engine if has_switch else on_another_runtime(run.side).engine
    found.site = Site.of(part, {other_role(run.role): witness.unoptimized(), run.role: run.engine})
    found.picture = Picture(boxes(part, nodes)) if run.role == "reference" else Picture([], boxes(part, nodes))
    ours, theirs = ((part, run.engine if role == run.role else run.engine.unoptimized()) for role in ROLES)
    inner = problem.explanation_inside(ours, theirs)
    return replace(inner, passes=passes, advice=None, fixes=[]) if inner else found


# What the report says


@statement
def optimizer_at_fault(runtime: str, passes: Sequence[str], crashes: bool, is_placed: bool, has_switch: bool) -> str:
    deed, outcome = ("breaks", "the model runs") if crashes else ("changes the result of", "the difference goes")
    remedy = f"{listing(passes)} off" if passes else "it off" if has_switch else "each node run alone"
    return f"The optimizer of {runtime} {deed} {'these nodes' if is_placed else 'the model'}. With {remedy}, {outcome}."
