"""Does one side agree with itself?"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from onnxparity.causes.batch_dependence import batch_dependence
from onnxparity.causes.diagnose import explain, problem_of
from onnxparity.causes.explanation import Explanation
from onnxparity.causes.fixed_axis import frozen_axis
from onnxparity.causes.headroom import float16_overflow
from onnxparity.causes.invalid_model import of_fused_node, of_violation, site_of
from onnxparity.causes.non_finite import non_finite_outputs
from onnxparity.causes.problem import Diagnosis
from onnxparity.commands.outputs import guarded
from onnxparity.commands.pipeline.accept import Accepted
from onnxparity.commands.pipeline.comparison import Comparison
from onnxparity.commands.pipeline.plan import Given, Plan
from onnxparity.commands.pipeline.validity import unknown_operator
from onnxparity.commands.result import FollowUp, Result, conclude
from onnxparity.commands.triton.config import TritonConfig
from onnxparity.errors import UsageError
from onnxparity.evidence.examine import unsteady
from onnxparity.evidence.experiments import Experiments, repeats_itself
from onnxparity.evidence.replay.optimizer import optimizes
from onnxparity.evidence.replay.region import first_failing_node
from onnxparity.graph.validity import is_wired
from onnxparity.inputs.samples import Request, pair_up
from onnxparity.limits import DEFAULT_DIAGNOSIS_TIME, DEFAULT_MEMORY, DEFAULT_TIMEOUT
from onnxparity.options import BatchAxis, Depth, File, Float16, Options, path_of
from onnxparity.report import headlines
from onnxparity.sides.opening import open_sides
from onnxparity.sides.serving.address import Access
from onnxparity.sides.side import GraphRun, Run, unoptimized_side
from onnxparity.sides.trial import Trial
from onnxparity.sides.workspace import Workspace
from onnxparity.tensors.values import is_finite


def check(
    side: object,
    inputs: object = None,
    *,
    search: Depth = "quick",
    seed: int = 0,
    float16: Float16 = "as-written",
    preprocess: str | Callable[..., Any] | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    trust: bool = False,
    headers: Mapping[str, str] | None = None,
    ca_cert: File = None,
    budget: float | None = None,
    diagnosis_time: float = DEFAULT_DIAGNOSIS_TIME,
    timeout: float = DEFAULT_TIMEOUT,
    memory: int = DEFAULT_MEMORY,
    batch_axis: BatchAxis = None,
    triton_config: File = None,
    html: File = None,
    repro: File = None,
    random_weights: bool = False,
    fix: File = None,
    accept: File = None,
) -> Result:
    """Say whether one side is valid, repeatable, the same unoptimized and in a batch, and works at every size.

    Args:
        side: A text such as "model.onnx@ort:opt=none", a path, or a live model or function.
        inputs: A path, a dict of arrays by name, an iterable of such dicts, or a table. By default they are generated.
        search: How hard to look for an input that shows a fault.
        seed: The seed of generated inputs and of the search.
        float16: "as-run" leaves out the test in which each float16 result is rounded, as a GPU does.
        preprocess: For inputs that are pictures: "imagenet", "unit" (0..1), "raw" (0..255), or a function.
        dims: The sizes of named axes in generated inputs.
        shapes: The shapes of generated inputs.
        ranges: The lowest and the highest value of generated inputs.
        trust: Whether to load pickles, or a model's own code. Either can run anything.
        headers: HTTP headers or gRPC metadata for a server.
        ca_cert: The certificate authority to trust for https:// and grpcs://.
        budget: Seconds after which the search stops.
        diagnosis_time: Seconds after which the look for a failure's cause stops.
        timeout: Seconds after which one run counts as hung.
        memory: The bytes to take beyond a plain run of the sides.
        batch_axis: Where the model does not name it: a position, an axis name, or a position for each input.
        triton_config: A config.pbtxt to check against the model.
        html: A file to write the report to, as one offline page.
        repro: A folder for the smallest models that show each fault, a script and a bug report.
        random_weights: Whether the reproduction has random numbers wherever the fault survives that.
        fix: A file to write the candidate to, with its faulty regions repaired.
        accept: An earlier JSON report, whose findings pass as long as they do not grow.

    Returns:
        The report. Its `ok` says whether every check passed.

    Raises:
        UsageError: Where the command would exit 2, as for a file that cannot be read.
    """
    options = Options.among(locals())
    known, follow_up = Accepted(accept), FollowUp.of(options)
    request = Request.of(inputs, options)
    config = TritonConfig.read(Path(triton_config)) if triton_config else None
    with guarded(options, [side], [inputs]), Workspace(timeout, memory) as workspace:
        (subject,) = open_sides(workspace, side, trust=trust, access=Access(headers or {}, path_of(ca_cert)))
        if subject.recording:
            raise UsageError(f"{subject.name} is a recording, which cannot be run: compare it with a model instead")
        graphs = subject.onnx
        plain = unoptimized_side(graphs) if graphs and optimizes(graphs.engine) else subject
        samples = pair_up(plain, subject, request)
        if config and batch_axis is None and config.batches(samples.as_given.candidate):
            batch_axis = 0
        plan = Plan(search, budget, known=known, diagnosis_time=diagnosis_time, command="check")
        plan = replace(plan, float16=float16, is_one_model=True)
        procedure = partial(_checked, config=config, batch_axis=batch_axis)
        return conclude(Comparison(samples, plan), follow_up, workspace, procedure)


def _checked(comparison: Comparison, config: TritonConfig | None, batch_axis: BatchAxis) -> Diagnosis:
    diagnosis = comparison.decide(_stages(comparison, config, batch_axis))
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
    if run.onnx:
        checks.append("validity")
        invalid, headline = _invalidity(run.onnx, first, notes)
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
    if is_optimized:
        checks.append("optimizations on against off")
    spoiled: list[Run] = []
    yield from comparison.given(_noting_infinities(trials, spoiled))
    if run.failure:
        return
    if overflowing := (spoiled or [run])[0].onnx:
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
