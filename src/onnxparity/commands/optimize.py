"""A model through an optimizer, less the passes that break it."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnxparity import system
from onnxparity.causes.explanation import Explanation, record_verification
from onnxparity.causes.invalid_model import of_violation
from onnxparity.causes.problem import Diagnosis
from onnxparity.commands.outputs import guarded
from onnxparity.commands.pipeline.comparison import Comparison
from onnxparity.commands.pipeline.plan import Plan
from onnxparity.commands.result import FollowUp, Result, result_of
from onnxparity.errors import RunError, UsageError
from onnxparity.evidence.bisect import minimal
from onnxparity.evidence.rounding.allowance import Tolerance
from onnxparity.findings import Optimization
from onnxparity.graph.load import Model
from onnxparity.graph.saving import write_model
from onnxparity.inputs.samples import Request, Samples, pair_up
from onnxparity.limits import MAX_REPAIRS
from onnxparity.options import Options
from onnxparity.repair.optimizers import Optimizer
from onnxparity.report import headlines
from onnxparity.report.statement import statement
from onnxparity.runtimes.reference import Reference
from onnxparity.sides.engine import Engine
from onnxparity.sides.opening import open_sides, parse
from onnxparity.sides.side import OnnxSide
from onnxparity.sides.trial import Trial
from onnxparity.sides.workspace import Workspace
from onnxparity.verdict.record import Check
from onnxparity.wording import listing, quoted


def optimize(model: str, tool: str, output: Path, inputs: object, options: Options) -> Result:
    """Optimize a model. The verdict is on the one that was written; the findings, on the passes that were left out."""
    request = Request.of(inputs, options)
    search, budget, tolerance = options.search, options.budget, Tolerance.of(options.atol, options.rtol)
    follow_up = FollowUp.of(options)
    with guarded(options, [model], [inputs], output), Workspace(options.timeout, options.memory) as workspace:
        (opened,) = open_sides(workspace, model)
        if not (original := opened.onnx):
            raise UsageError(f"{opened.name} cannot be optimized: optimize takes an ONNX model")
        optimizer = Optimizer(tool, original.model, workspace)
        samples = _on_a_runtime_that_runs_it(original, request, can_change=parse(model).runtime is None)
        attempts = _Attempts(
            optimizer,
            Comparison(samples.of(samples.as_given), Plan(search, budget, tolerance, float16=options.float16)),
        )
        if (violation := original.violation()) and not violation.harmless:
            refusal = of_violation("reference", violation)
            last = attempts.refused("validity", refusal, headlines.ORIGINAL_IS_INVALID)
        else:
            last = attempts.until_safe()

        first = attempts.failed[0] if attempts.failed else last
        found = [each for attempt in attempts.failed for each in attempt.diagnosis.explanations]
        record_verification(found, passed=last.diagnosis.agrees)
        result = result_of(last.comparison, replace(last.diagnosis, explanations=found or last.diagnosis.explanations))
        stages = list(dict.fromkeys(map(_stage, attempts.skipped)))
        result.optimization = Optimization(tool, stages, len(original.model.skeleton.graph.node))
        if last.diagnosis.agrees and last.model:
            files = write_model(last.model, output, external=len(original.files) > 1)
            result.notes += map(weights_file, files[1:])
            result.optimization.path, result.optimization.nodes_after = str(output), len(last.model.skeleton.graph.node)
        result.command, result.reference, result.candidate = "optimize", original.name, str(output)
        result.summary = headlines.optimized(result.optimization, [*map(_named, attempts.skipped)], result.summary)
        result.versions.pop(_NAME, None)
        result.versions[tool] = optimizer.version
        follow_up.complete(result, first.comparison, first.diagnosis, workspace)
    return result


_NAME = "the optimized model"


def _on_a_runtime_that_runs_it(side: OnnxSide, request: Request, *, can_change: bool) -> Samples:
    samples = pair_up(side, side, request, as_written=True)
    samples.hold()
    if (failure := _failure(samples)) and can_change:
        samples.notes.append(ran_on_reference(failure))
        fitted, workspace = samples.as_given.reference.onnx, side.engine.workspace
        assert fitted
        side = replace(fitted, engine=Engine(Reference(), {}, workspace), path=workspace.staged(fitted.model))
        samples = samples.of(replace(samples.as_given, reference=side, candidate=side))
        failure = _failure(samples)
    if failure:
        raise UsageError(f"{side.name} does not run, so there is nothing to compare with: {failure}")
    return samples


def _failure(samples: Samples) -> Exception | None:
    try:
        return next(samples.trials()).reference.failure
    except UsageError as error:  # as for an opset that is too new
        return error


@dataclass
class _Attempt:
    comparison: Comparison
    diagnosis: Diagnosis
    model: Model | None = None


@dataclass
class _Attempts:
    optimizer: Optimizer
    base: Comparison
    skipped: list[str] = field(default_factory=list)
    failed: list[_Attempt] = field(default_factory=list)

    def __post_init__(self) -> None:
        original = self.base.samples.as_given.reference.onnx
        assert original
        self._original, self._engine = original, original.engine.in_new_worker()

    def until_safe(self) -> _Attempt:
        """Leave passes out until the model agrees. With one input mended, another may show a further pass."""
        while not (attempt := self._attempt(self.skipped, None)).diagnosis.agrees:
            if attempt.diagnosis.verdict == "inconclusive" or len(self.failed) == MAX_REPAIRS:
                break
            self.failed.append(attempt)
            if not (guilty := self._guilty(attempt.diagnosis.trial or next(self.base.samples.trials()))):
                attempt.diagnosis.notes.append(NO_PASS_IS_GUILTY)
                break
            self.skipped += guilty
            for each in attempt.diagnosis.explanations:
                each.passes, each.at_fault = list(dict.fromkeys(map(_stage, guilty))), "candidate"
                each.advice = leave_out_passes(self.optimizer.tool, map(_named, guilty))
        return attempt

    def _guilty(self, trial: Trial) -> list[str]:
        """Find the fewest passes to leave out. It starts from all, since with one out another may err alike."""

        def fixes(passes: Sequence[str]) -> bool:
            attempt = self._attempt([*self.skipped, *passes], trial)
            for file in attempt.model.files if attempt.model else ():
                system.remove(file)
            return attempt.diagnosis.agrees

        passes = [name for name in self.optimizer.passes if name not in self.skipped]
        return minimal(passes, fixes) if passes and fixes(passes) else []

    def refused(self, check: Check, found: Explanation, headline: str) -> _Attempt:
        """Give an attempt that failed before there was anything to compare."""
        return _Attempt(self.base, next(self.base.checked(check, [found], headline)))

    def _attempt(self, skipped: Collection[str], only: Trial | None) -> _Attempt:
        try:
            model = self.optimizer.without(skipped)
        except RunError as error:
            found = Explanation("unexplained", optimizer_fails(self.optimizer.version, error.how, str(error)))
            return self.refused("runs", found, headlines.OPTIMIZER_FAILS)
        if model.graph.outputs != self._original.graph.outputs:
            found = Explanation("graph-rewrite", outputs_changed(model.graph.outputs))
            return self.refused("same outputs", found, headlines.OUTPUTS_CHANGED)
        comparison = self.base.of(
            self.base.samples.paired_with(OnnxSide.of(_NAME, model, model.files[0], self._engine))
        )
        if only:
            plan = replace(comparison.plan, search="none", explains=False)
            comparison = Comparison(comparison.samples.only(only.sample), plan)
        return _Attempt(comparison, comparison.run(), model)


def _stage(name: str) -> str:
    return name.partition("/")[0]


def _named(name: str) -> str:
    return name.replace("/", " on ")


# What the report says

NO_PASS_IS_GUILTY = "It fails even with every pass that has a name left out."


@statement
def outputs_changed(names: Iterable[str]) -> str:
    return f"The outputs are now {quoted(names)}."


@statement
def optimizer_fails(tool: str, how: str, message: str) -> str:
    return f"{tool} {how}: {message}."


def leave_out_passes(tool: str, passes: Iterable[str]) -> str:
    return f"run {tool} without {listing(passes)}"


def ran_on_reference(error: Exception) -> str:
    return f"ONNX Runtime does not run the original ({error}), so both models ran on @reference."


def weights_file(path: Path) -> str:
    return f"Its weights are in {path}."
