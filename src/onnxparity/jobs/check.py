"""Does one side agree with itself?"""

import os
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

from onnxparity.checks.rows import BatchAxis
from onnxparity.checks.sizes import frozen_axis
from onnxparity.checks.triton_config import TritonConfig
from onnxparity.checks.values import float16_overflow, non_finite_outputs
from onnxparity.diagnose.crash import only_runs_fused
from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.diagnose.trial import diagnose
from onnxparity.diagnose.validity import invalid_finding, unknown_operator_violation, violation_of
from onnxparity.errors import UsageError
from onnxparity.explain import module_state, nondeterminism
from onnxparity.findings import Finding
from onnxparity.inputs.generate import Hints
from onnxparity.jobs.batches import batch_dependence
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
from onnxparity.sides.serving.address import Access
from onnxparity.sides.workspace import Workspace
from onnxparity.trial.module_run import ModuleRun
from onnxparity.trial.run import GraphRun, Run
from onnxparity.trial.stand_ins import unoptimized
from onnxparity.trial.trial import Trial


def check(
    side: object,
    inputs: object = None,
    *,
    search: Depth = "quick",
    seed: int = 0,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    batch_axis: BatchAxis = None,
    triton_config: str | os.PathLike[str] | None = None,
    trust: bool = False,
    headers: Mapping[str, str] | None = None,
    ca_cert: str | os.PathLike[str] | None = None,
    budget: float | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Result:
    """Say whether one side is valid, repeatable, the same unoptimized and in a batch, and works at every size.

    Most arguments are those of `compare`. `batch_axis` is a position, an axis name, or a position for each input.
    """
    notes: list[str] = []
    config = TritonConfig.read(Path(triton_config)) if triton_config else None
    if config and config.batches and batch_axis is None:
        batch_axis = 0
    with Workspace(timeout) as workspace:
        (subject,) = open_sides(workspace, side, trust=trust, access=Access.of(headers, ca_cert))
        if isinstance(subject, Recording):
            raise UsageError(f"{subject.name} is a recording, which cannot be run: compare it with a model instead")
        samples = Samples(_plain_twin(subject), subject, Request(inputs, Hints.of(dims, shapes, ranges), seed), notes)
        samples.pair, obstacle = with_same_draws(samples.pair, seed, notes)
        inquiry = Inquiry(samples, search, budget, diagnose)
        result = inquiry.result(_against(config, inquiry) or _examine(inquiry, obstacle, batch_axis), [subject])
    result.command, result.candidate = "check", subject.name
    for finding in result.findings:
        _speak_of_one_model(finding)
    result.summary = _of_the_model(result.summary)
    return result


def _plain_twin(side: Side) -> Side:
    return unoptimized(side) if isinstance(side, OnnxSide) and optimizes(side.engine) else side


def _against(config: TritonConfig | None, inquiry: Inquiry) -> Diagnosis | None:
    if config is None:
        return None
    inquiry.coverage.checks.append("the Triton configuration")
    findings = config.findings(inquiry.samples.pair.candidate)
    return Diagnosis("invalid", findings, headline=f"{config.path} does not fit the model") if findings else None


def _examine(inquiry: Inquiry, obstacle: str | None, batch_axis: BatchAxis) -> Diagnosis:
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
        checks += ["repeatability", "finite values"]
        if unstable := nondeterminism.explain(run) or _by_chance(run):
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
    if dependence := batch_dependence(inquiry, first, run, batch_axis):
        return dependence
    # Against itself, a side can only differ on a second call.
    if first.reference.side is not run.side or isinstance(run, ModuleRun):
        diagnosis = inquiry.by_search(first)
    if diagnosis.agrees:
        diagnosis.headline = "the model agrees with itself" + (f", but {remark}" if remark else "")
    return diagnosis


def _by_chance(run: Run) -> Finding | None:
    """Every run of a module gets one seed, so its randomness has to be asked for."""
    return module_state.randomness(run) if isinstance(run, ModuleRun) else None


def _speak_of_one_model(finding: Finding) -> None:
    if not finding.candidate_nodes:
        finding.candidate_nodes, finding.candidate_ops = finding.reference_nodes, finding.reference_ops
    finding.reference_nodes, finding.reference_ops = [], []
    finding.summary, finding.details = _of_the_model(finding.summary), [*map(_of_the_model, finding.details)]


def _of_the_model(text: str) -> str:
    return text.replace("he candidate", "he model").replace("he reference", "he unoptimized model")
