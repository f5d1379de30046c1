"""One trial, from its verdict to the findings that explain it. No finding, and no lack of one, changes the verdict."""

from onnxparity.causes import module_state, nondeterminism, rounding, swapped, tie
from onnxparity.causes.causes import explain
from onnxparity.causes.export import Export, placed
from onnxparity.causes.finding import finding_at, finding_in
from onnxparity.diagnose.blind import unplaced
from onnxparity.diagnose.crash import both_failed, failing_node
from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.diagnose.graphs import finding_of_flip, findings_between_graphs
from onnxparity.diagnose.inner import optimizer_faults
from onnxparity.findings import Finding
from onnxparity.limits import MAX_SUSPECTS
from onnxparity.localize.faults import Fault, Localization, last_needed_splice
from onnxparity.localize.naming import nodes_to_name
from onnxparity.noise.distance import relative_error
from onnxparity.noise.model import NoiseModel
from onnxparity.sides.pytorch.blame import blame
from onnxparity.sides.pytorch.run import ModuleRun
from onnxparity.sides.recording import Recording
from onnxparity.sides.run import GraphRun
from onnxparity.trial import Trial
from onnxparity.verdict.excuses import Excuse, ruined_operands
from onnxparity.verdict.experiments import Experiments
from onnxparity.verdict.judge import Judgement, judge
from onnxparity.verdict.tolerance import Tolerance
from onnxparity.wording import listing


def diagnose(trial: Trial, tolerance: Tolerance | None = None) -> Diagnosis:
    experiments = Experiments(trial)
    return explained(experiments, judge(experiments, tolerance), tolerance)


def explained(experiments: Experiments, judgement: Judgement, tolerance: Tolerance | None = None) -> Diagnosis:
    """The judgement with its findings, of which a failure always has one, and its notes."""
    trial = experiments.trial
    diagnosis = Diagnosis(judgement.verdict, outputs=judgement.outputs, trial=trial, is_rounding=judgement.is_rounding)
    if judgement.verdict in ("different", "crashed"):
        modules = (run for run in trial.runs if isinstance(run, ModuleRun))
        if state := next(filter(None, map(module_state.hidden_state, modules)), None):
            diagnosis.findings, diagnosis.headline = [state], "the answer to one input depends on the calls before it"
        elif judgement.verdict == "crashed":
            _explain_crash(experiments, diagnosis)
        elif tolerance and judgement.is_rounding:
            summary = "No region is at fault: rounding alone takes the outputs past this budget."
            diagnosis.findings = [Finding("unexplained", summary)]
        else:
            diagnosis.findings = _causes(experiments, judgement) or [Finding("unexplained", "No experiment placed it.")]
    if tolerance and judgement.verdict in ("equivalent", "different"):
        diagnosis.headline = diagnosis.headline or tolerance.headline(judgement.outputs)
    diagnosis.notes = _notes(experiments, judgement)
    diagnosis.replayed = experiments.localized.replayed if experiments.localized else None
    return diagnosis


def _causes(experiments: Experiments, judgement: Judgement) -> list[Finding]:
    trial = experiments.trial
    failing = [gap.name for gap in judgement.outputs if not gap.agrees]
    if judgement.unsteady:
        return [nondeterminism.explain(judgement.unsteady)]
    if judgement.is_rounding:
        return [rounding.ruin(experiments, failing)]
    if judgement.excuse and judgement.excuse.kind == "saturation":
        return [rounding.saturation(experiments)]
    if judgement.excuse:
        return _ties(experiments, judgement.excuse)

    noise, regions = experiments.noise(), experiments.regions()
    around_reference = noise.declared().centred_on(trial.reference.outputs)
    if failing:
        if permuted := swapped.outputs(trial, around_reference):
            return [permuted]
        for run in trial.runs:
            if isinstance(run, ModuleRun) and (findings := _mode_or_chance(trial, run, noise)):
                return findings

    findings = _in_regions(experiments, regions) if regions else []
    # Between two graphs, one node with its operands swapped is better told as that.
    is_one_node = len(trial.graph_runs) == 2 and [len(each.candidate_nodes) for each in findings] == [1]
    if failing and not is_one_node and (permuted := swapped.inputs(trial, around_reference)):
        return [permuted]
    # A tie that changes no float output is no fault, whatever else is wrong.
    if not trial.given or not any(gap.error_to_spread for gap in judgement.outputs if not gap.agrees):
        findings = [finding for finding in findings if finding.cause != "tie"] or findings
    for run in trial.graph_runs if failing else ():
        findings += optimizer_faults(trial, run, noise, diagnose, only_placed=bool(findings))
    if findings:
        return findings
    if regions and noise.is_reduced() and ruined_operands(experiments, regions):
        return [rounding.ruin(experiments, failing)]
    return [_last_resort(experiments, regions)] if regions else unplaced(trial, noise, diagnose)


def _in_regions(experiments: Experiments, regions: Localization) -> list[Finding]:
    """One finding for each independent fault."""
    trial, base = experiments.trial, regions.replayer.base
    if isinstance(base, ModuleRun):
        findings: dict[object, Finding] = {}
        for finding in map(Export(trial, base).explain, (fault.region for fault in regions.faults)):
            # A module that is called twice, or a loop that was unrolled, is still one fault.
            findings.setdefault((finding.cause, finding.module, finding.source), finding)
        return list(findings.values())
    if len(trial.graph_runs) == 2:
        return findings_between_graphs(regions.faults, regions.replayer.links, trial, diagnose)
    summary = "Given the recorded inputs of these nodes, the model does not give the recorded result."
    return [finding_in(fault.region, "unexplained", summary) for fault in regions.faults]


def _ties(experiments: Experiments, excuse: Excuse) -> list[Finding]:
    regions, flip = experiments.regions(), excuse.flip
    if regions is None:
        summary = "The outputs differ only where a rounding error flips a discrete choice. Both answers are valid."
        return [finding_at("tie", summary, {}, tie.FIX)]
    if flip is None:
        return _in_regions(experiments, regions)
    replayer = regions.replayer
    if isinstance(replayer.base, ModuleRun):
        region = replayer.region(flip.target, replayer.subject.glance.values[flip.target[0]])
        return [placed(tie.of_flip(flip, replayer), blame(region, replayer.base), replayer.base)]
    return [finding_of_flip(flip, replayer)]


def _last_resort(experiments: Experiments, regions: Localization) -> Finding:
    """Where no region seems to be at fault: the place from which the base's values bring the outputs into line."""
    trial, base = experiments.trial, regions.replayer.base
    if any(isinstance(run.side, Recording) for run in trial.runs):
        return Finding("unexplained", "Each recorded value follows from the ones before it, yet the outputs differ.")
    region = last_needed_splice(regions.replayer, experiments.noise().of_both().centred_on(base.outputs))
    if not region.admits(region.actual):
        return Export(trial, base).explain(region) if isinstance(base, ModuleRun) else explain(region)
    nodes = listing(nodes_to_name(region, region.subject))
    summary = f"Every region agrees within rounding, but something after {nodes} magnifies its rounding error."
    finding = finding_in(region, "unexplained", summary)
    return placed(finding, blame(region, base), base) if isinstance(base, ModuleRun) else finding


def _mode_or_chance(trial: Trial, run: ModuleRun, noise: NoiseModel) -> list[Finding]:
    theirs = trial.other(run).outputs
    allowance = noise.declared().centred_on(theirs)
    if evaluated := module_state.in_eval_mode(run):
        if allowance.is_cured(run.outputs, evaluated.outputs):
            return [module_state.training_mode(run, evaluated, cures=True)]
        if relative_error(theirs, evaluated.outputs) < relative_error(theirs, run.outputs):
            others = diagnose(trial.with_side(run.role, evaluated.side)).findings
            return [module_state.training_mode(run, evaluated, cures=not others), *others]
    return list(filter(None, [module_state.randomness(run) or module_state.fast_path(run, allowance)]))


def _explain_crash(experiments: Experiments, diagnosis: Diagnosis) -> None:
    trial = experiments.trial
    run = trial.candidate if trial.candidate.failure else trial.reference
    assert run.failure
    stage = "while loading" if run.failure.loading else "on an input that it should accept"
    diagnosis.headline = f"the {run.role} {run.failure.how} {stage}"
    if trial.other(run).failure:
        diagnosis.findings = both_failed(trial, run, diagnose)
        return
    noise = experiments.noise()
    findings = optimizer_faults(trial, run, noise, diagnose) if isinstance(run, GraphRun) else []
    if not findings and (regions := experiments.regions()):
        findings = _in_regions(experiments, regions)
    diagnosis.findings = findings or [failing_node(run, noise.base)]


def _notes(experiments: Experiments, judgement: Judgement) -> list[str]:
    notes, regions = [], experiments.localized
    if any(gap.basis == "assumed" for gap in judgement.outputs):
        notes.append("Rounding could not be measured on a graph, so about 1e-4 of each output's scale is allowed.")
    if experiments.trace_failure:
        notes.append(f"The module's inner values could not be recorded: {experiments.trace_failure}.")
    if regions and not regions.replayed.complete:
        notes.append(f"The comparison stopped after {MAX_SUSPECTS} regions that differ; there may be more.")
    if regions and regions.harmless:
        notes.append(f"{_differ(regions.harmless)} beyond rounding, but on this input that reaches no output.")
    if judgement.passes and regions and regions.replayed.saturated:
        finding = rounding.saturation(experiments)
        notes.append(f"{finding.summary} The outputs survive it; to be rid of it, {rounding.UNSATURATE}.")
    if judgement.passes and judgement.excuse and judgement.excuse.kind == "tie":
        where = "" if experiments.trial.given else "On a generated input: "
        notes += [where + finding.summary for finding in _ties(experiments, judgement.excuse)]
    return notes


def _differ(faults: list[Fault]) -> str:
    regions = [fault.region for fault in faults]
    nodes = [node for each in regions for node in (nodes_to_name(each, each.subject) or each.base.graph.nodes)[-1:]]
    return f"{listing(nodes, 3)} {'differs' if len(nodes) == 1 else 'differ'}"
