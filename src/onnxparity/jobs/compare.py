"""Do two sides agree? If not, where and why?"""

import os
from collections.abc import Mapping, Sequence
from itertools import chain

from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.diagnose.tolerance import Tolerance
from onnxparity.diagnose.trial import diagnose
from onnxparity.diagnose.validity import diagnose_invalid, unknown_operator_violation, violation_of
from onnxparity.inputs.generate import Hints
from onnxparity.jobs.batches import with_served_batches
from onnxparity.jobs.inquiry import Inquiry
from onnxparity.jobs.randomness import with_same_draws
from onnxparity.jobs.result import Result
from onnxparity.jobs.samples import Request, Samples
from onnxparity.limits import DEFAULT_TIMEOUT
from onnxparity.locate.optimizer import unknown_passes
from onnxparity.search import Depth
from onnxparity.sides.opening import open_sides
from onnxparity.sides.serving.address import Access
from onnxparity.sides.workspace import Workspace
from onnxparity.trial.decoding import Decoder


def compare(
    reference: object,
    candidate: object,
    inputs: object = None,
    *,
    outputs: Sequence[str] = (),
    map: Mapping[str, str] | None = None,
    search: Depth = "quick",
    seed: int = 0,
    atol: float | None = None,
    rtol: float | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    feedback: Mapping[str, str] | None = None,
    steps: int = 1,
    trust: bool = False,
    headers: Mapping[str, str] | None = None,
    ca_cert: str | os.PathLike[str] | None = None,
    budget: float | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Result:
    """Say whether two sides agree and, if they do not, where they part, why, and what to change.

    A side is a string such as `"model.onnx@ort:opt=none"`, a path, or a live model. `inputs` is a path, a dict
    of arrays or an iterable of such dicts; without it, inputs are generated. The keywords match the command's
    options. Raises `UsageError` where the command would exit 2.
    """
    notes: list[str] = []
    tolerance = None if atol is None and rtol is None else Tolerance(atol or 0.0, rtol or 0.0)
    with Workspace(timeout) as workspace:
        ours, theirs = open_sides(workspace, reference, candidate, trust=trust, access=Access.of(headers, ca_cert))
        chosen = [outputs] if isinstance(outputs, str) else outputs
        samples = Samples(ours, theirs, Request(inputs, Hints.of(dims, shapes, ranges), seed, map or {}, chosen), notes)
        samples.pair, obstacle = with_same_draws(samples.pair, seed, notes)
        decoder = Decoder(samples.pair, feedback or {}, steps) if feedback or steps > 1 else None
        inquiry = Inquiry(
            samples, search, budget, tolerance.diagnose if tolerance else diagnose, remembers=not tolerance
        )
        result = inquiry.result(_investigate(inquiry, obstacle, decoder), [ours, theirs])
    result.reference, result.candidate = ours.name, theirs.name
    return result


def _investigate(inquiry: Inquiry, obstacle: str | None, decoder: Decoder | None) -> Diagnosis:
    trials = inquiry.samples.trials()
    first = next(trials)
    first.run_both()
    notes = inquiry.samples.notes
    notes += [note for run in first.graph_runs for note in unknown_passes(run)]
    violations = {run.role: violation_of(run.side) or unknown_operator_violation(run, notes) for run in first.runs}
    if any(violations.values()):
        inquiry.coverage.samples = 1
        return diagnose_invalid(
            None if obstacle else first, {role: found for role, found in violations.items() if found}
        )
    if obstacle and not any(run.failure for run in first.runs):
        return Diagnosis("inconclusive", headline=obstacle)
    diagnosis = inquiry.on_samples(chain([first], trials))
    if diagnosis.agrees and decoder:
        diagnosis = inquiry.over_steps(decoder.later_steps(first))
    if diagnosis.agrees:
        diagnosis = inquiry.by_search(first)
    if diagnosis.agrees and not inquiry.has_seen_values and not inquiry.samples.recordings:
        advice = "pass --inputs on which the model gives numbers, or use --range"
        return Diagnosis("inconclusive", headline=f"every output was empty or all NaN on every input tried: {advice}")
    return with_served_batches(inquiry, first, diagnosis)
