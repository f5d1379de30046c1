"""The batch check, as `check` uses it on any side and `compare` on a server."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from onnxparity.checks.batch import BatchCheck
from onnxparity.checks.rows import BatchAxis, Rows
from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.findings import Coverage
from onnxparity.scenarios.samples import Samples
from onnxparity.sides.run import GraphRun, Run
from onnxparity.sides.serving.side import ServerSide
from onnxparity.trial import Trial


def batch_dependence(
    samples: Samples, coverage: Coverage, trial: Trial, run: Run, chosen: BatchAxis = None
) -> Diagnosis | None:
    notes = samples.notes
    if isinstance(run, GraphRun) and run.side.path is None:
        notes.append("Batch independence was not checked, as the fixed draws would not move with their rows.")
        return None
    specs = {name: run.side.inputs[own] for name, own in run.inputs.items()}
    rows = Rows.of(specs, trial.sample, chosen) or Rows.of(trial.pair.wanted, trial.sample, chosen)
    if rows is None:
        if any(spec.shape is None or not all(isinstance(dim, int) for dim in spec.shape) for spec in specs.values()):
            notes.append("Batch independence was not checked, as no axis is named as a batch: --batch-axis names one.")
        return None
    check = BatchCheck(run, trial.sample, rows, samples.variations(trial.sample).other_rows(), notes)
    graph = run if isinstance(run, GraphRun) else next(iter(trial.graph_runs), None)
    if not (found := check.dependence(coverage, graph)):
        return None
    failing = Trial(trial.pair, found.sample, given=False)
    return Diagnosis(
        "different", [found.finding], headline=found.headline, trial=failing, trigger="a batch of different rows"
    )


def served_batches(
    failures: Iterable[Diagnosis], first: Trial, samples: Samples, coverage: Coverage, passes: Callable[[Trial], bool]
) -> Iterator[Diagnosis]:
    """The failures of a comparison, and then that of a server which mixes its callers' rows.

    Where a server differs from its file only in a batch, that mixing takes the place of an unexplained failure.
    """
    servers = [run for run in first.runs if isinstance(run.side, ServerSide)]
    if servers:
        samples.notes.append("A server shows no inner values, so only its outputs were compared.")
    found = (batch_dependence(samples, coverage, first, run) for run in servers if run.failure is None)
    mixing = filter(None, found)
    for failure in failures:
        is_open = failure.verdict == "different" and [each.cause for each in failure.findings[:1]] == ["unexplained"]
        if servers and is_open and _rows_agree_alone(failure.trial, passes) and (cause := next(mixing, None)):
            role = cause.findings[0].at_fault
            other = "reference" if role == "candidate" else "candidate"
            cause.findings[0].details.append(f"One row at a time, it agrees with the {other}.")
            failure = replace(cause, notes=failure.notes, outputs=failure.outputs)
        yield failure
    yield from mixing


def _rows_agree_alone(trial: Trial | None, passes: Callable[[Trial], bool]) -> bool:
    rows = Rows.of(trial.pair.wanted, trial.sample, None) if trial else None
    if trial is None or rows is None or rows.count(trial.sample) < 2:
        return False
    singles = (rows.joined([row], trial.sample) for row in rows.distinct([trial.sample], 8))
    return all(passes(Trial(trial.pair, single, given=trial.given)) for single in singles)
