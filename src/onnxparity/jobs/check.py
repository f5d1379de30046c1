"""Does one side agree with itself?"""

from collections.abc import Mapping, Sequence
from itertools import chain

from onnxparity.checks.sizes import frozen_axis
from onnxparity.checks.values import float16_overflow, non_finite_outputs
from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.diagnose.trial import diagnose, only_runs_fused
from onnxparity.diagnose.validity import invalid_finding, unknown_operator_violation, violation_of
from onnxparity.errors import UsageError
from onnxparity.explain import nondeterminism
from onnxparity.findings import Finding
from onnxparity.inputs.generate import Hints
from onnxparity.jobs.inquiry import Inquiry
from onnxparity.jobs.randomness import with_same_draws
from onnxparity.jobs.result import Result
from onnxparity.jobs.samples import Request, Samples
from onnxparity.limits import DEFAULT_TIMEOUT
from onnxparity.locate.optimizer import optimizes, unknown_passes
from onnxparity.search import Depth
from onnxparity.sides.base import Side
from onnxparity.sides.onnx_side import OnnxSide
from onnxparity.sides.opening import open_sides
from onnxparity.sides.recording import Recording
from onnxparity.sides.workspace import Workspace
from onnxparity.trial.run import GraphRun
from onnxparity.trial.trial import Trial
from onnxparity.trial.unfused import unoptimized


def check(
    side: object,
    inputs: object = None,
    *,
    search: Depth = "quick",
    seed: int = 0,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    trust: bool = False,
    budget: float | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Result:
    """Say whether one side is valid, repeatable, the same with optimizations off, and works at the sizes it declares.

    The arguments are those of `compare`.
    """
    notes: list[str] = []
    with Workspace(timeout) as workspace:
        (subject,) = open_sides(workspace, side, trust=trust)
        if isinstance(subject, Recording):
            raise UsageError(f"{subject.name} is a recording, which cannot be run: compare it with a model instead")
        samples = Samples(_plain_twin(subject), subject, Request(inputs, Hints.of(dims, shapes, ranges), seed), notes)
        samples.pair, obstacle = with_same_draws(samples.pair, seed, notes)
        inquiry = Inquiry(samples, search, budget, diagnose)
        result = inquiry.result(_examine(inquiry, obstacle), [subject])
    result.command, result.candidate = "check", subject.name
    for finding in result.findings:
        _speak_of_one_model(finding)
    result.summary = _of_the_model(result.summary)
    return result


def _plain_twin(side: Side) -> Side:
    return unoptimized(side) if isinstance(side, OnnxSide) and optimizes(side.engine) else side


def _examine(inquiry: Inquiry, obstacle: str | None) -> Diagnosis:
    trials = inquiry.samples.trials()
    first = next(trials)
    first.run_both()
    run, notes, checks = first.candidate, inquiry.samples.notes, inquiry.coverage.checks

    if isinstance(run, GraphRun):
        notes += unknown_passes(run)
        checks.append("validity")
        if violation := violation_of(run.side) or unknown_operator_violation(run, notes):
            return Diagnosis(
                "invalid", [invalid_finding(run.role, violation)], headline="the model breaks the ONNX specification"
            )
        if run.failure is None and first.reference.failure and run.trace.failures:
            finding = only_runs_fused(run, *next(iter(run.trace.failures.items())))
            return Diagnosis(
                "invalid", [finding], headline="the model runs only because an optimizer removes a broken node"
            )
    if obstacle and run.failure is None:
        return Diagnosis("inconclusive", headline=obstacle)

    remark = None
    if run.failure is None:
        checks += ["repeatability", "NaN and overflow"]
        if unstable := nondeterminism.explain(run):
            return Diagnosis("different", [unstable], headline="the model does not repeat its own answer")
        if isinstance(run, GraphRun) and (overflow := float16_overflow(run, notes)):
            return Diagnosis("different", [overflow], headline=non_finite_outputs(run))
        remark = non_finite_outputs(run)

    if first.reference.side is not run.side:
        checks.append("optimizations on against off")
    if not (diagnosis := inquiry.on_samples(chain([first], trials))).agrees:
        return diagnosis
    if sizes := list(inquiry.samples.variations(first.sample).sizes()):
        checks.append("every dynamic axis")
        if frozen := frozen_axis(run, sizes, notes):
            finding, variation = frozen
            inquiry.trial, inquiry.trigger = Trial(first.pair, variation.sample, given=False), variation.description
            return Diagnosis("crashed", [finding], headline=f"the model fails with {variation.description}")
    if (diagnosis := inquiry.by_search(first)).agrees:
        diagnosis.headline = "the model agrees with itself" + (f", but {remark}" if remark else "")
    return diagnosis


def _speak_of_one_model(finding: Finding) -> None:
    if not finding.candidate_nodes:
        finding.candidate_nodes, finding.candidate_ops = finding.reference_nodes, finding.reference_ops
    finding.reference_nodes, finding.reference_ops = [], []
    finding.summary, finding.details = _of_the_model(finding.summary), [*map(_of_the_model, finding.details)]


def _of_the_model(text: str) -> str:
    return text.replace("he candidate", "he model").replace("he reference", "he unoptimized model")
