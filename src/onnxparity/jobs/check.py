"""Does one side agree with itself?"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from onnxparity.accept import Accepted
from onnxparity.causes.batch_dependence import batch_dependence
from onnxparity.causes.diagnose import explain, problem_of
from onnxparity.causes.explanation import Explanation
from onnxparity.causes.headroom import float16_overflow
from onnxparity.causes.invalid_model import of_fused_node, of_violation, site_of
from onnxparity.causes.non_finite import non_finite_outputs
from onnxparity.causes.problem import Diagnosis
from onnxparity.checks.sizes import frozen_axis
from onnxparity.checks.triton_config import TritonConfig
from onnxparity.checks.validity import unknown_operator
from onnxparity.errors import UsageError
from onnxparity.evidence.examine import unsteady
from onnxparity.evidence.experiments import Experiments, repeats_itself
from onnxparity.graph.validity import is_wired
from onnxparity.jobs.conclusion import conclude
from onnxparity.jobs.follow_up import FollowUp
from onnxparity.jobs.outputs import guarded
from onnxparity.jobs.result import Result
from onnxparity.localize.optimizer import optimizes
from onnxparity.localize.region import first_failing_node
from onnxparity.options import BatchAxis, Options, with_keywords_of
from onnxparity.pipeline.comparison import Comparison
from onnxparity.pipeline.given import Given
from onnxparity.pipeline.plan import Plan
from onnxparity.report import headlines
from onnxparity.scenarios.samples import Request, pair_up
from onnxparity.sides.opening import open_sides
from onnxparity.sides.serving.address import Access
from onnxparity.sides.side import GraphRun, Run, unoptimized_side
from onnxparity.sides.workspace import Workspace
from onnxparity.tensors.values import is_finite
from onnxparity.trial import Trial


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
        if subject.recording:
            raise UsageError(f"{subject.name} is a recording, which cannot be run: compare it with a model instead")
        graphs = subject.fragments
        plain = unoptimized_side(graphs) if graphs and optimizes(graphs.engine) else subject
        samples = pair_up(plain, subject, request)
        if config and batch_axis is None and config.batches(samples.as_given.candidate):
            batch_axis = 0
        plan = Plan(options.search, options.budget, known=known, diagnosis_time=options.diagnosis_time, command="check")
        plan = replace(plan, float16=options.float16, is_one_model=True)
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
        misfits = config.explanations(samples.pair.candidate)
        yield from comparison.checked("validity", misfits, headlines.config_does_not_fit(config.path))
    trials = comparison.start()
    first, run = comparison.first, comparison.first.candidate
    if run.fragments:
        checks.append("validity")
        invalid, headline = _invalidity(run.fragments, first, notes)
        yield from comparison.checked("validity", [invalid], headline)
        if invalid and first.has_failed():
            return
    if run.failure is None:
        checks += ["repeatability", "finite values"]
        if not repeats_itself(run):
            examination = unsteady(Experiments(first), run, "the first sample")
            yield replace(
                explain(problem_of(examination, comparison.ledger.add(examination))), headline=headlines.NOT_REPEATED
            )
            return  # nothing can be measured on it
    is_optimized = first.reference.side is not run.side
    checks += ["optimizations on against off"] * is_optimized
    spoiled: list[Run] = []
    yield from comparison.given(_noting_infinities(trials, spoiled))
    if run.failure:
        return
    if overflowing := (spoiled or [run])[0].fragments:
        overflow = float16_overflow(overflowing, notes)
        yield from comparison.checked("finite values", [overflow], non_finite_outputs(overflowing))
    yield from comparison.together()
    if sizes := list(samples.variations(first.sample).sizes()):
        checks.append("every dynamic axis")
        yield from comparison.checked("every size", [frozen_axis(first, sizes, notes)])
    yield from comparison.checked("independent rows", [batch_dependence(samples, first, run, batch_axis)])
    # Against itself, a side can only differ on a second call.
    if is_optimized or run.side.after(run.feeds):
        yield from comparison.search()


def _noting_infinities(samples: Iterator[Given], spoiled: list[Run]) -> Iterator[Given]:
    """Pass the samples on, and keep the first run whose outputs are not finite."""
    for given in samples:
        if not (spoiled or (run := given.trial.candidate).failure or is_finite(run.outputs)):
            spoiled.append(run)
        yield given


def _invalidity(run: GraphRun, trial: Trial, notes: list[str]) -> tuple[Explanation | None, str | None]:
    """Explain how the model is invalid, if it is, and give the headline for that."""
    if violation := run.side.violation() or unknown_operator(run, notes):
        found = of_violation(run.role, violation)
        found.site = site_of(violation, run) if is_wired(run.side.model.skeleton, run.side.graph) else None
        return found, headlines.invalid(["model"])
    if run.failure is None and trial.reference.failure and (failing := first_failing_node(run)):
        return of_fused_node(*failing), headlines.ONLY_RUNS_FUSED
    return None, None
