"""The order in which two sides are put to the test: validity, the given samples, decoding, the search, batches."""

from itertools import chain

from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.diagnose.validity import diagnose_invalid, unknown_operator_violation, violation_of
from onnxparity.jobs.batches import with_served_batches
from onnxparity.jobs.inquiry import Inquiry
from onnxparity.locate.optimizer import unknown_passes
from onnxparity.trial.trial import Trial


def investigate(inquiry: Inquiry, *, only: Trial | None = None) -> Diagnosis:
    """`only` is a trial of other sides, whose input alone is tried."""
    samples = inquiry.samples
    trials = iter([only.of(samples.pair)]) if only else samples.trials()
    first = inquiry.first = next(trials)
    first.run_both()
    samples.notes += [note for run in first.graph_runs for note in unknown_passes(run)]
    violations = {
        run.role: found
        for run in first.runs
        if (found := violation_of(run.side) or unknown_operator_violation(run, samples.notes))
    }
    if violations:
        inquiry.trial = first
        invalid = diagnose_invalid(None if samples.obstacle else first, violations)
        runs_right = (
            bool(invalid.outputs)
            and all(gap.agrees for gap in invalid.outputs)
            and not any(run.failure for run in first.runs)
        )
        if not (runs_right and inquiry.set_aside_if_known(invalid)):
            inquiry.coverage.samples = 1
            return invalid
    if samples.obstacle and not any(run.failure for run in first.runs):
        return Diagnosis("inconclusive", headline=samples.obstacle)
    diagnosis = inquiry.on_samples(chain([first], trials))
    if only:
        return diagnosis
    if diagnosis.agrees and inquiry.decoder:
        diagnosis = inquiry.over_steps(inquiry.decoder.later_steps(first))
    if diagnosis.agrees:
        diagnosis = inquiry.by_search(first)
    if diagnosis.agrees and not inquiry.has_seen_values and not samples.recordings:
        advice = "pass --inputs on which the model gives numbers, or use --range"
        return Diagnosis("inconclusive", headline=f"every output was empty or all NaN on every input tried: {advice}")
    return with_served_batches(inquiry, first, diagnosis)
