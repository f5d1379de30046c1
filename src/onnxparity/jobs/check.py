"""Does one side agree with itself?"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from onnxparity.accept import Accepted
from onnxparity.causes.batch_dependence import batch_dependence
from onnxparity.causes.diagnose import explain, problem_of
from onnxparity.causes.invalid_model import of_violation, only_runs_fused, site_of, unknown_operator
from onnxparity.causes.problem import Diagnosis
from onnxparity.checks.sizes import frozen_axis
from onnxparity.checks.triton_config import TritonConfig
from onnxparity.checks.values import float16_overflow, non_finite_outputs
from onnxparity.errors import UsageError
from onnxparity.graph.validity import is_wired
from onnxparity.jobs.conclusion import conclude
from onnxparity.jobs.follow_up import FollowUp
from onnxparity.jobs.outputs import guarded
from onnxparity.jobs.result import Result
from onnxparity.localize.optimizer import optimizes
from onnxparity.localize.region import first_failing_node
from onnxparity.options import BatchAxis, Options, with_keywords_of
from onnxparity.pipeline.comparison import Comparison
from onnxparity.pipeline.plan import Plan
from onnxparity.report import headlines
from onnxparity.scenarios.samples import Request, pair_up
from onnxparity.sides.onnx_side import GraphRun, unoptimized_side
from onnxparity.sides.opening import open_sides
from onnxparity.sides.serving.address import Access
from onnxparity.sides.workspace import Workspace
from onnxparity.trial import Trial
from onnxparity.verdict.experiments import Experiments
from onnxparity.verdict.judge import judge_repeatability


@with_keywords_of("check")
def check(side: object, inputs: object = None, **keywords: Any) -> Result:
    """Say whether one side is valid, repeatable, the same unoptimized and in a batch, and works at every size.

    Most arguments are those of `compare`. `batch_axis` is a position, an axis name, or a position for each input.
    """
    options = Options.of("check", keywords)
    known, follow_up, batch_axis = Accepted(options.accept), FollowUp.of(options), options.batch_axis
    request, access = Request.of(inputs, options), Access.of(options.headers, options.ca_cert)
    config = TritonConfig.read(Path(options.triton_config)) if options.triton_config else None
    with guarded(options, [side], [inputs]), Workspace(options.timeout, options.memory) as workspace:
        (subject,) = open_sides(workspace, side, trust=options.trust, access=access)
        if subject.is_recorded:
            raise UsageError(f"{subject.name} is a recording, which cannot be run: compare it with a model instead")
        graphs = subject.fragments
        plain = unoptimized_side(graphs) if graphs and optimizes(graphs.engine) else subject
        samples = pair_up(plain, subject, request)
        if config and batch_axis is None and config.batches(subject):
            batch_axis = 0
        plan = Plan(options.search, options.budget, known=known, diagnosis_time=options.diagnosis_time, command="check")
        procedure = partial(_checked, config=config, batch_axis=batch_axis)
        return conclude(Comparison(samples, plan), follow_up, workspace, procedure)


def _checked(comparison: Comparison, config: TritonConfig | None, batch_axis: BatchAxis) -> Diagnosis:
    diagnosis = comparison.conclude(_stages(comparison, config, batch_axis))
    if diagnosis.agrees:
        diagnosis.headline = headlines.agrees_with_itself(non_finite_outputs(comparison.first.candidate))
    return diagnosis


def _stages(comparison: Comparison, config: TritonConfig | None, batch_axis: BatchAxis) -> Iterator[Diagnosis]:
    """Make the checks in turn, and yield those that fail. The reference is the model with its optimizations off."""
    samples, checks, notes = comparison.samples, comparison.coverage.checks, comparison.samples.notes
    if config:
        checks.append("the Triton configuration")
        if misfits := config.explanations(samples.pair.candidate):
            yield Diagnosis("invalid", misfits, headline=headlines.config_does_not_fit(config.path))
    trials = comparison.start()
    first, run = comparison.first, comparison.first.candidate
    if run.fragments:
        checks.append("validity")
        if invalid := _invalidity(run.fragments, first, notes):
            yield invalid
            if first.has_failed():
                return
    if run.failure is None:
        if samples.obstacle:
            yield Diagnosis("inconclusive", headline=samples.obstacle)
        checks += ["repeatability", "finite values"]
        if not (repeated := judge_repeatability(run)).passes:
            yield replace(explain(problem_of(Experiments(first), repeated)), headline=headlines.NOT_REPEATED)
            return  # nothing can be measured on it
        if run.fragments and (overflow := float16_overflow(run.fragments, notes)):
            yield Diagnosis("different", [overflow], headline=non_finite_outputs(run))
    is_optimized = first.reference.side is not run.side
    checks += ["optimizations on against off"] * is_optimized
    yield from comparison.given(trials)
    if run.failure:
        return
    if sizes := list(samples.variations(first.sample).sizes()):
        checks.append("every dynamic axis")
        if frozen := frozen_axis(first, sizes, notes):
            yield Diagnosis("crashed", [frozen])
    if mixing := batch_dependence(samples, first, run, batch_axis):
        yield Diagnosis("different", [mixing])
    # Against itself, a side can only differ on a second call.
    if is_optimized or run.side.after(run.feeds):
        yield from comparison.search()


def _invalidity(run: GraphRun, trial: Trial, notes: list[str]) -> Diagnosis | None:
    if violation := run.side.violation() or unknown_operator(run, notes):
        found = of_violation(run.role, violation)
        found.site = site_of(violation, run) if is_wired(run.side.model.skeleton, run.side.graph) else None
        return Diagnosis("invalid", [found], headline=headlines.invalid(["model"]))
    if run.failure is None and trial.reference.failure and (failing := first_failing_node(run)):
        return Diagnosis("invalid", [only_runs_fused(*failing)], headline=headlines.ONLY_RUNS_FUSED)
    return None
