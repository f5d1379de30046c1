"""The verdict on one trial, and the order in which its causes are looked for."""

from onnxparity.diagnose.blind import unplaced
from onnxparity.diagnose.comparison import Comparison
from onnxparity.diagnose.crash import both_failed, failing_node
from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.diagnose.glance import at_a_glance
from onnxparity.diagnose.graphs import GraphComparison
from onnxparity.diagnose.inner import optimizer_faults
from onnxparity.diagnose.modules import ModuleComparison
from onnxparity.diagnose.recordings import RecordingComparison
from onnxparity.diagnose.ruler import Ruler
from onnxparity.errors import RunError
from onnxparity.explain import module_state, nondeterminism, swapped
from onnxparity.findings import Finding, Gap
from onnxparity.locate.survey import Survey
from onnxparity.noise.allowance import CLEAR, Allowance
from onnxparity.noise.distance import identical, relative_error
from onnxparity.sides.recording import Recording
from onnxparity.tensors.values import is_float
from onnxparity.trial.module_run import ModuleRun
from onnxparity.trial.run import GraphRun
from onnxparity.trial.trial import Trial

_GROSS = 0.01
"""Where rounding could explain a relative error this large, the model is ill-conditioned, and only its regions tell."""


def diagnose(trial: Trial) -> Diagnosis:
    for run in trial.runs:
        if isinstance(run, ModuleRun) and (state := module_state.hidden_state(run)):
            return Diagnosis("different", [state], headline="the answer to one input depends on the calls before it")
    if any(run.failure for run in trial.runs):
        return _crashed(trial)
    reference, candidate = trial.reference.outputs, trial.candidate.outputs
    if identical(reference, candidate):
        return Diagnosis("identical", outputs=_gaps(trial, Allowance.around(reference)))
    if allowance := at_a_glance(trial):
        return Diagnosis("equivalent", outputs=_gaps(trial, allowance))
    # A side that does not hold still would spoil every measurement.
    if not Allowance.assumed(reference).admits(candidate):
        for unstable in filter(None, map(nondeterminism.explain, trial.runs)):
            if "Dropout" in unstable.reference_ops + unstable.candidate_ops:  # which an input has switched on
                return Diagnosis("inconclusive", headline="a Dropout is in training mode on this input: turn it off")
            return Diagnosis("different", [unstable], _gaps(trial, Allowance.around(reference)))

    ruler = Ruler(trial)
    diagnosis = Diagnosis("equivalent")
    if not ruler.fine.measured:
        diagnosis.notes.append("With no graph to measure rounding on, about 1e-4 of each output's scale is allowed.")
    if ruler.fine.score(ruler.subject.outputs) <= CLEAR and relative_error(reference, candidate) < _GROSS:
        diagnosis.outputs = _gaps(trial, ruler.fine)
        return diagnosis
    findings = _causes(trial, ruler, diagnosis)
    diagnosis.outputs = _gaps(trial, ruler.wide if findings or not ruler.is_beyond else ruler.widest)
    diagnosis.findings = _without_harmless_ties(findings, trial, diagnosis, ruler.wide)
    if diagnosis.findings:
        diagnosis.verdict = "different"
    return diagnosis


def survey_of(trial: Trial) -> Survey | None:
    """For a trial whose verdict needed none."""
    if all(run.failure for run in trial.runs):
        return None
    comparison = _comparison(trial, Ruler(trial), Diagnosis("equivalent"))
    return comparison.survey if comparison else None


def _gaps(trial: Trial, allowance: Allowance) -> list[Gap]:
    return allowance.centred_on(trial.reference.outputs).gaps(trial.candidate.outputs)


def _causes(trial: Trial, ruler: Ruler, diagnosis: Diagnosis) -> list[Finding]:
    around_reference = ruler.wide.centred_on(trial.reference.outputs)
    if ruler.is_beyond:
        if permuted := swapped.outputs(trial, around_reference):
            return [permuted]
        for run in trial.runs:
            if isinstance(run, ModuleRun) and (findings := _mode_or_chance(trial, run, ruler)):
                return findings

    inside = _comparison(trial, ruler, diagnosis)
    findings = inside.findings() if inside else []
    # Between two graphs, one node with its operands swapped is better told as that.
    is_one_node = isinstance(inside, GraphComparison) and [len(each.candidate_nodes) for each in findings] == [1]
    if ruler.is_beyond and not is_one_node and (permuted := swapped.inputs(trial, around_reference)):
        return [permuted]
    if (inside and inside.is_explained) or (not findings and ruler.admits(ruler.subject.outputs)):
        return findings

    if inside and not findings and (flip := inside.flip()):
        return [flip]
    for run in trial.graph_runs:
        findings += optimizer_faults(trial, run, ruler.widest, diagnose)
    return findings or (inside.last_resort() if inside else unplaced(trial, ruler, diagnose))


def _comparison(trial: Trial, ruler: Ruler, diagnosis: Diagnosis) -> Comparison | None:
    """None unless both sides show inner values."""
    if not trial.graph_runs:
        return None
    graph = trial.graph_runs[0]
    other = trial.other(graph)
    if isinstance(other, GraphRun):
        return GraphComparison(trial, ruler, diagnosis, diagnose)
    if isinstance(other, ModuleRun) and not other.failure:
        try:
            return ModuleComparison(trial, ruler, other, graph, diagnosis)
        except RunError as error:
            diagnosis.notes.append(f"The module's inner values could not be recorded: {error}.")
    inner = other.side.inner if isinstance(other.side, Recording) and not graph.failure else {}
    return RecordingComparison(trial, ruler, graph, inner, diagnosis) if inner.keys() & graph.graph.producer else None


def _mode_or_chance(trial: Trial, run: ModuleRun, ruler: Ruler) -> list[Finding]:
    theirs = trial.other(run).outputs
    agrees = ruler.wide.centred_on(theirs).admits
    if evaluated := module_state.in_eval_mode(run):
        if agrees(evaluated.outputs):
            return [module_state.training_mode(run, evaluated, cures=True)]
        if relative_error(theirs, evaluated.outputs) < relative_error(theirs, run.outputs):
            others = diagnose(trial.with_side(run.role, evaluated.side)).findings
            return [module_state.training_mode(run, evaluated, cures=not others), *others]
    return list(filter(None, [module_state.randomness(run) or module_state.fast_path(run, agrees)]))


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
    run = trial.candidate if trial.candidate.failure else trial.reference
    assert run.failure
    stage = "while loading" if run.failure.loading else "on an input that it should accept"
    diagnosis = Diagnosis("crashed", headline=f"the {run.role} {run.failure.how} {stage}")
    if trial.other(run).failure:
        diagnosis.findings = both_failed(trial, run, diagnose)
        return diagnosis
    ruler = Ruler(trial)
    findings = optimizer_faults(trial, run, ruler.wide, diagnose) if isinstance(run, GraphRun) else []
    if not findings and (inside := _comparison(trial, ruler, diagnosis)):
        findings = inside.findings()
    diagnosis.findings = findings or [failing_node(run, ruler.base)]
    return diagnosis
