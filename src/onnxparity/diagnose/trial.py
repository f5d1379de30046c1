"""The verdict on one trial, and the hunt for its causes."""

from dataclasses import replace

from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.diagnose.graphs import GraphComparison
from onnxparity.diagnose.modules import ModuleComparison
from onnxparity.diagnose.ruler import Ruler
from onnxparity.errors import RunError, UsageError
from onnxparity.explain import module_state, nondeterminism, optimization, swapped, tie
from onnxparity.explain.finding import failure_of, finding_at
from onnxparity.findings import Finding, Gap
from onnxparity.graph.node import Node
from onnxparity.locate.inside import inner_trials
from onnxparity.locate.optimizer import as_written
from onnxparity.locate.region import Part
from onnxparity.noise.allowance import CLEAR, Allowance
from onnxparity.noise.distance import identical, relative_error
from onnxparity.sides.onnx_side import Engine
from onnxparity.tensors.values import is_float
from onnxparity.trial.module_run import ModuleRun
from onnxparity.trial.run import GraphRun, Run
from onnxparity.trial.trial import Trial


def diagnose(trial: Trial) -> Diagnosis:
    modules = [run for run in trial.runs if isinstance(run, ModuleRun)]
    if state := next(filter(None, map(module_state.hidden_state, modules)), None):
        gaps = (
            []
            if any(run.failure for run in trial.runs)
            else Allowance.around(trial.reference.outputs).gaps(trial.candidate.outputs)
        )
        return Diagnosis("different", [state], gaps, headline="the sides agree on a first call, and not on a second")
    if any(run.failure for run in trial.runs):
        return _crashed(trial)
    reference, candidate = trial.reference.outputs, trial.candidate.outputs
    if identical(reference, candidate):
        return Diagnosis("identical", outputs=Allowance.around(reference).gaps(candidate))
    roughly = Allowance.assumed(reference)
    if not roughly.admits(candidate) and (
        unstable := next(filter(None, map(nondeterminism.explain, trial.runs)), None)
    ):
        return Diagnosis("different", [unstable], Allowance.around(reference).gaps(candidate))
    ruler = Ruler(trial)
    diagnosis = Diagnosis("equivalent")
    if ruler.fine.score(ruler.subject.outputs) <= CLEAR:
        diagnosis.outputs = _gaps(trial, ruler.fine)
        return diagnosis

    findings = _causes(trial, ruler, diagnosis)
    diagnosis.outputs = _gaps(
        trial, ruler.wide if findings or ruler.wide.admits(ruler.subject.outputs) else ruler.widest
    )
    diagnosis.findings = _without_harmless_ties(findings, trial, diagnosis, ruler.wide)
    if diagnosis.findings:
        diagnosis.verdict = "different"
    if not ruler.wide.measured:
        diagnosis.notes.append(
            "No graph could be run to measure rounding, so about 1e-5 of each output's scale was assumed."
        )
    return diagnosis


def _gaps(trial: Trial, allowance: Allowance) -> list[Gap]:
    return allowance.centred_on(trial.reference.outputs).gaps(trial.candidate.outputs)


def _causes(trial: Trial, ruler: Ruler, diagnosis: Diagnosis) -> list[Finding]:
    around_reference = ruler.wide.centred_on(trial.reference.outputs)
    is_beyond = not ruler.wide.admits(ruler.subject.outputs)
    if is_beyond and (found := swapped.outputs(trial, around_reference)):
        return [found]

    for run in trial.runs:
        if is_beyond and isinstance(run, ModuleRun) and (findings := _mode_or_chance(trial, run, ruler)):
            return findings

    graphs = _comparison(trial, ruler)
    findings = graphs.findings(diagnosis) if graphs else []
    # Between two graphs, one node with its operands swapped is better told as that.
    if (
        is_beyond
        and not (isinstance(graphs, GraphComparison) and len(findings) == 1)
        and (found := swapped.inputs(trial, around_reference))
    ):
        return [found]
    if (graphs and graphs.is_explained) or (not findings and ruler.admits(ruler.subject.outputs)):
        return findings

    if graphs and not findings and (found := graphs.flip()):
        return [found]
    findings += [finding for run in trial.graph_runs for finding in _optimizer_faults(trial, run, ruler.widest)]
    if findings:
        return findings
    return graphs.last_resort(diagnosis) if graphs else _unseen(trial, ruler)


def _comparison(trial: Trial, ruler: Ruler) -> GraphComparison | ModuleComparison | None:
    """None unless both sides show inner values."""
    return GraphComparison.of(trial, ruler, _look_inside) or ModuleComparison.of(trial, ruler)


def _mode_or_chance(trial: Trial, run: ModuleRun, ruler: Ruler) -> list[Finding]:
    theirs = trial.other(run).outputs
    if evaluated := module_state.in_eval_mode(run):
        if ruler.wide.centred_on(theirs).admits(evaluated.outputs):
            return [module_state.training_mode(run, evaluated, cures=True)]
        if relative_error(theirs, evaluated.outputs) < relative_error(theirs, run.outputs):
            others = diagnose(trial.with_side(run.role, evaluated.side)).findings
            return [module_state.training_mode(run, evaluated, cures=not others), *others]
    return list(filter(None, [module_state.randomness(run)]))


def _optimizer_faults(trial: Trial, run: GraphRun, allowance: Allowance) -> list[Finding]:
    findings = []
    for finding, part in optimization.explain(run, allowance):
        inner = None
        if part:
            plain, optimized = (part, run.engine.as_written()), (part, run.engine)
            ours, theirs = (plain, optimized) if run.role == "candidate" else (optimized, plain)
            inner = _look_inside(ours, theirs, trial.given)
        findings.append(replace(inner, fix=finding.fix, passes=finding.passes) if inner else finding)
    return findings


def _look_inside(reference: tuple[Part, Engine], candidate: tuple[Part, Engine], given: bool) -> Finding | None:
    """The first finding within two control-flow nodes."""
    for place, trial in inner_trials(reference, candidate, given=given):
        if all(run.failure for run in trial.runs):
            return None
        if findings := diagnose(trial).findings:
            findings[0].details.append(f"Inside {place}.")
            return findings[0]
    return None


def _unseen(trial: Trial, ruler: Ruler) -> list[Finding]:
    """One side shows no inner values, so the difference cannot be placed."""
    if isinstance(ruler.base, GraphRun) and ruler.with_choices_free().admits(ruler.subject.outputs):
        summary = "The outputs differ only where a rounding error flips a discrete choice. Both answers are valid."
        return [finding_at("tie", summary, {}, tie.FIX)]
    blind = [run.role for run in trial.runs if not isinstance(run, GraphRun)]
    return [
        Finding(
            "unexplained",
            f"The {' and the '.join(blind)} show{'s' * (len(blind) == 1)} no inner values, so the place is unknown.",
        )
    ]


def _without_harmless_ties(
    findings: list[Finding], trial: Trial, diagnosis: Diagnosis, allowance: Allowance
) -> list[Finding]:
    """A tie counts only if it changes float outputs on the user's own input."""
    floats = [name for name, array in allowance.expected.items() if is_float(array.dtype)]
    if trial.given and any(not gap.agrees and gap.name in floats for gap in diagnosis.outputs):
        return findings
    where = "" if trial.given else "On a generated input: "
    diagnosis.notes += [where + finding.summary for finding in findings if finding.cause == "tie"]
    return [finding for finding in findings if finding.cause != "tie"]


def _crashed(trial: Trial) -> Diagnosis:
    failed = [run for run in trial.runs if run.failure]
    run = failed[-1]
    assert run.failure
    stage = "while loading" if run.failure.loading else "on an input that it should accept"
    diagnosis = Diagnosis("crashed", headline=f"the {run.role} {run.failure.how} {stage}")
    if len(failed) == 2:
        diagnosis.findings = _both_failed(trial, run)
        return diagnosis
    ruler = Ruler(trial)
    if isinstance(run, GraphRun):
        diagnosis.findings = _optimizer_faults(trial, run, ruler.wide)
    if not diagnosis.findings and (graphs := _comparison(trial, ruler)):
        diagnosis.findings = graphs.findings(diagnosis)
    diagnosis.findings = diagnosis.findings or [failing_node(run, ruler.base)]
    return diagnosis


def _both_failed(trial: Trial, run: Run) -> list[Finding]:
    # With the same optimizer on both sides, the plain model may still run.
    if isinstance(run, GraphRun) and not isinstance(plain := as_written(run), RunError):
        return _optimizer_faults(trial, run, Allowance.assumed(plain))
    errors = [each.failure for each in trial.runs if each.failure]
    if all(error.how == "raised" and not error.loading for error in errors):
        advice = "" if trial.given else " that was generated: pass --inputs, or use --dim, --shape and --range"
        raise UsageError(f"the model rejects the input{advice}\n  {errors[0]}")
    return [failing_node(run, None)]


def failing_node(run: Run, witness: Run | None) -> Finding:
    """The first node that does not run. `witness` is a run that did."""
    assert run.failure
    node, error = (
        next(iter(run.trace.failures.items()), (None, run.failure))
        if isinstance(run, GraphRun)
        else (None, run.failure)
    )
    if node is None:
        return Finding("unexplained", f"On this input, {failure_of(run.role, error)}.")
    if isinstance(witness, GraphRun) and node.label in [other.label for other in witness.trace.failures]:
        return only_runs_fused(run, node, error)
    return finding_at(
        "unexplained",
        f"{node} is the first node that does not run. Alone, {failure_of(run.role, error)}.",
        {run.role: [node]},
    )


def only_runs_fused(run: Run, node: Node, error: RunError) -> Finding:
    summary = f"{node} cannot run on its own. The model works only where an optimizer fuses the node away."
    finding = finding_at(
        "invalid-model", summary, {run.role: [node]}, "correct the node, as the runtime's message says"
    )
    finding.details.append(f"Alone, it {error.how}: {error}.")
    return finding
