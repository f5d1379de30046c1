"""Does one side agree with itself?"""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from onnxparity.accept import Accepted
from onnxparity.causes import module_state, nondeterminism
from onnxparity.checks.dependence import batch_dependence
from onnxparity.checks.rows import BatchAxis
from onnxparity.checks.sizes import frozen_axis
from onnxparity.checks.triton_config import TritonConfig
from onnxparity.checks.values import float16_overflow, non_finite_outputs
from onnxparity.diagnose.crash import only_runs_fused
from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.diagnose.validity import invalid_finding, site_of, unknown_operator_violation
from onnxparity.errors import UsageError
from onnxparity.findings import Finding
from onnxparity.graph.validity import is_wired
from onnxparity.jobs.follow_up import FollowUp
from onnxparity.jobs.result import Result, result_of
from onnxparity.localize.optimizer import optimizes
from onnxparity.options import Options, with_keywords_of
from onnxparity.pipeline import Comparison, Plan
from onnxparity.scenarios.generate import Hints
from onnxparity.scenarios.load import files_of
from onnxparity.scenarios.samples import Request, Samples
from onnxparity.sides.base import Side
from onnxparity.sides.onnx_side import OnnxSide
from onnxparity.sides.opening import open_sides
from onnxparity.sides.pytorch.run import ModuleRun
from onnxparity.sides.recording import Recording
from onnxparity.sides.run import GraphRun, Run
from onnxparity.sides.serving.address import Access
from onnxparity.sides.stand_ins import unoptimized_side
from onnxparity.sides.workspace import Workspace
from onnxparity.trial import Trial
from onnxparity.verdict.experiments import second_answer


@with_keywords_of("check")
def check(side: object, inputs: object = None, **keywords: Any) -> Result:
    """Say whether one side is valid, repeatable, the same unoptimized and in a batch, and works at every size.

    Most arguments are those of `compare`. `batch_axis` is a position, an axis name, or a position for each input.
    """
    options = Options.of("check", keywords)
    known, follow_up, batch_axis = Accepted(options.accept), FollowUp.of(options), options.batch_axis
    hints, access = Hints.of(options.dims, options.shapes, options.ranges), Access.of(options.headers, options.ca_cert)
    config = TritonConfig.read(Path(options.triton_config)) if options.triton_config else None
    if config and config.batches and batch_axis is None:
        batch_axis = 0
    with Workspace(options.timeout, options.memory) as workspace:
        (subject,) = open_sides(workspace, side, trust=options.trust, access=access)
        if isinstance(subject, Recording):
            raise UsageError(f"{subject.name} is a recording, which cannot be run: compare it with a model instead")
        follow_up.check([*subject.files, *files_of(inputs), *known.files, *([config.path] if config else [])])
        samples = Samples(_unoptimized(subject), subject, Request(inputs, hints, options.seed), [])
        comparison = Comparison(samples.prepare(), Plan(options.search, options.budget, known=known))
        diagnosis = _checked(comparison, config, batch_axis)
        comparison.verify(diagnosis, partial(_checked, config=config, batch_axis=batch_axis))
        for finding in diagnosis.findings:
            _speak_of_one_model(finding)
        result = result_of(comparison, diagnosis)
        result.command, result.reference, result.summary = "check", None, _of_the_model(result.summary)
        follow_up.complete(result, comparison, diagnosis, workspace)
    return result


def _unoptimized(side: Side) -> Side:
    return unoptimized_side(side) if isinstance(side, OnnxSide) and optimizes(side.engine) else side


def _checked(comparison: Comparison, config: TritonConfig | None, batch_axis: BatchAxis) -> Diagnosis:
    diagnosis = comparison.conclude(_failures(comparison, config, batch_axis))
    if diagnosis.agrees and comparison.first:
        remark = non_finite_outputs(comparison.first.candidate)
        diagnosis.headline = "the model agrees with itself" + (f", but {remark}" if remark else "")
    return diagnosis


def _failures(comparison: Comparison, config: TritonConfig | None, batch_axis: BatchAxis) -> Iterator[Diagnosis]:
    """The checks that fail, in turn, for as long as the caller goes on."""
    samples, checks = comparison.samples, comparison.coverage.checks
    if config:
        checks.append("the Triton configuration")
        if findings := config.findings(samples.pair.candidate):
            yield Diagnosis("invalid", findings, headline=f"{config.path} does not fit the model")
    trials = comparison.start()
    first, notes = comparison.first, samples.notes
    assert first
    run = first.candidate

    if isinstance(run, GraphRun):
        checks.append("validity")
        if invalid := _invalidity(run, first, notes):
            yield invalid
            if first.has_failed():
                return
    if samples.obstacle and run.failure is None:
        yield Diagnosis("inconclusive", headline=samples.obstacle)

    if run.failure is None:
        checks += ["repeatability", "finite values"]
        if unstable := nondeterminism.explain(run) if second_answer(run) is not None else _by_chance(run):
            yield Diagnosis("different", [unstable], headline="the model does not repeat its own answer", trial=first)
            return  # nothing can be measured on it
        if isinstance(run, GraphRun) and (overflow := float16_overflow(run, notes)):
            yield Diagnosis("different", [overflow], headline=non_finite_outputs(run))

    if first.reference.side is not run.side:
        checks.append("optimizations on against off")
    yield from comparison.given(trials)
    if run.failure:
        return
    if sizes := list(samples.variations(first.sample).sizes()):
        checks.append("every dynamic axis")
        if frozen := frozen_axis(run, sizes, notes):
            finding, variation = frozen
            trial, trigger = Trial(first.pair, variation.sample, given=False), variation.description
            yield Diagnosis(
                "crashed", [finding], headline=f"the model fails with {trigger}", trial=trial, trigger=trigger
            )
    yield from filter(None, [batch_dependence(samples, comparison.coverage, first, run, batch_axis)])
    # Against itself, a side can only differ on a second call.
    if first.reference.side is not run.side or isinstance(run, ModuleRun):
        yield from comparison.search()


def _invalidity(run: GraphRun, trial: Trial, notes: list[str]) -> Diagnosis | None:
    if violation := run.side.violation() or unknown_operator_violation(run, notes):
        finding = invalid_finding(run.role, violation)
        if is_wired(run.side.model.skeleton, run.side.graph):
            finding.site = site_of(violation, run)
        return Diagnosis("invalid", [finding], headline="the model breaks the ONNX specification")
    if run.failure is None and trial.reference.failure and run.trace.failures:
        finding = only_runs_fused(run, *next(iter(run.trace.failures.items())))
        return Diagnosis(
            "invalid", [finding], headline="the model runs only because an optimizer removes a broken node"
        )
    return None


def _by_chance(run: Run) -> Finding | None:
    """Every run of a module gets one seed, so its randomness has to be asked for."""
    return module_state.randomness(run) if isinstance(run, ModuleRun) else None


def _speak_of_one_model(finding: Finding) -> None:
    if not finding.candidate_nodes:
        finding.candidate_nodes, finding.candidate_ops = finding.reference_nodes, finding.reference_ops
    finding.reference_nodes, finding.reference_ops = [], []
    finding.summary, finding.details = _of_the_model(finding.summary), [*map(_of_the_model, finding.details)]


def _of_the_model(text: str) -> str:
    """The two sides of a check are one model, with its optimizations off and on."""
    return re.sub(
        r"\b([Tt]he) reference\b", r"\1 unoptimized model", re.sub(r"\b([Tt]he) candidate\b", r"\1 model", text)
    )
