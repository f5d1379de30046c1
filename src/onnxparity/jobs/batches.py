"""The batch check, as `check` uses it on any side and `compare` on a server."""

from onnxparity.checks.batch import BatchCheck
from onnxparity.checks.rows import BatchAxis, Rows
from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.jobs.inquiry import Inquiry
from onnxparity.sides.serving.side import ServerSide
from onnxparity.trial.run import GraphRun, Run
from onnxparity.trial.trial import Trial


def batch_dependence(inquiry: Inquiry, trial: Trial, run: Run, chosen: BatchAxis = None) -> Diagnosis | None:
    notes = inquiry.samples.notes
    if isinstance(run, GraphRun) and run.side.path is None:
        notes.append("Batch independence was not checked, as the fixed draws would not move with their rows.")
        return None
    specs = {name: run.side.inputs[own] for name, own in run.inputs.items()}
    rows = Rows.of(specs, trial.sample, chosen) or Rows.of(trial.pair.wanted, trial.sample, chosen)
    if rows is None:
        if any(spec.shape is None or not all(isinstance(dim, int) for dim in spec.shape) for spec in specs.values()):
            notes.append("Batch independence was not checked, as no axis is named as a batch: --batch-axis names one.")
        return None
    check = BatchCheck(run, trial.sample, rows, inquiry.samples.variations(trial.sample).other_rows(), notes)
    graph = run if isinstance(run, GraphRun) else next(iter(trial.graph_runs), None)
    if not (found := check.dependence(inquiry.coverage, graph)):
        return None
    inquiry.trial, inquiry.trigger = Trial(trial.pair, found.sample, given=False), "a batch of different rows"
    return Diagnosis("different", [found.finding], headline=found.headline)


def with_served_batches(inquiry: Inquiry, first: Trial, diagnosis: Diagnosis) -> Diagnosis:
    """A server that agrees with its file may still mix its callers' rows; one that does not may differ only by that."""
    servers = [run for run in first.runs if isinstance(run.side, ServerSide)]
    if servers:
        diagnosis.notes.append("A server shows no inner values, so only its outputs were compared.")
    is_open = diagnosis.verdict == "different" and diagnosis.findings[0].cause == "unexplained"
    if not (diagnosis.agrees or (is_open and _rows_agree_alone(inquiry))):
        return diagnosis
    for run in servers:
        if run.failure is None and (found := batch_dependence(inquiry, first, run)):
            found.notes, found.outputs = diagnosis.notes, diagnosis.outputs
            if is_open:
                found.findings[0].details.append(f"One row at a time, it agrees with the {first.other(run).role}.")
            return found
    return diagnosis


def _rows_agree_alone(inquiry: Inquiry) -> bool:
    trial = inquiry.trial
    if trial is None or not any(isinstance(run.side, ServerSide) for run in trial.runs):
        return False
    rows = Rows.of(trial.pair.wanted, trial.sample, None)
    if rows is None or rows.count(trial.sample) < 2:
        return False
    singles = (rows.joined([row], trial.sample) for row in rows.distinct([trial.sample], 8))
    return all(inquiry.judge(Trial(trial.pair, single, given=trial.given)).agrees for single in singles)
