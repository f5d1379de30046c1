"""A model through an optimizer, less the passes that break it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.diagnose.validity import invalid_finding
from onnxparity.errors import RunError, UsageError
from onnxparity.findings import Finding, Fix, Optimization
from onnxparity.graph.load import Model
from onnxparity.graph.saving import check_model_writable, write_model
from onnxparity.jobs.follow_up import FollowUp
from onnxparity.jobs.result import Result, result_of
from onnxparity.limits import MAX_REPAIRS
from onnxparity.localize.bisect import minimal
from onnxparity.optimizers.optimizer import Optimizer
from onnxparity.options import Options
from onnxparity.pipeline import Comparison, Plan
from onnxparity.repair.cures import record_verification
from onnxparity.scenarios.generate import Hints
from onnxparity.scenarios.load import files_of
from onnxparity.scenarios.samples import Request, Samples
from onnxparity.sides.onnx_side import Engine, OnnxSide
from onnxparity.sides.opening import open_sides, parse
from onnxparity.sides.runtimes.reference import Reference
from onnxparity.sides.workspace import Workspace
from onnxparity.trial import Trial
from onnxparity.verdict.tolerance import Tolerance
from onnxparity.wording import listing, quoted


def optimize(model: str, tool: str, output: Path, inputs: object, options: Options) -> Result:
    """The verdict is on the model that was written. The findings are the faults of the passes that were left out."""
    request = Request(inputs, Hints.of(options.dims, options.shapes, options.ranges), options.seed)
    search, budget, tolerance = options.search, options.budget, Tolerance.of(options.atol, options.rtol)
    follow_up = FollowUp.of(options)
    with Workspace(options.timeout, options.memory) as workspace:
        (original,) = open_sides(workspace, model)
        if not isinstance(original, OnnxSide):
            raise UsageError(f"{original.name} cannot be optimized: optimize takes an ONNX model")
        read = [*original.files, *files_of(request.inputs)]
        check_model_writable(output, read)
        follow_up.check(read, output)
        optimizer = Optimizer(tool, original.model, workspace)
        samples = _on_a_runtime_that_runs_it(original, request, can_change=parse(model).runtime is None)
        attempts = _Attempts(optimizer, Comparison(samples.prepare(), Plan(search, budget, tolerance)))
        if (violation := original.violation()) and not violation.harmless:
            finding = invalid_finding("reference", violation)
            last = _Attempt(attempts.base, Diagnosis("invalid", [finding], headline="the original is invalid"))
        else:
            last = attempts.until_safe()

        first = attempts.failed[0] if attempts.failed else last
        findings = [finding for attempt in attempts.failed for finding in attempt.diagnosis.findings]
        record_verification(findings, passed=last.diagnosis.agrees)
        result = result_of(last.comparison, replace(last.diagnosis, findings=findings or last.diagnosis.findings))
        stages = list(dict.fromkeys(map(_stage, attempts.skipped)))
        result.optimization = Optimization(tool, stages, len(original.model.skeleton.graph.node))
        if last.diagnosis.agrees and last.model:
            files = write_model(last.model, output, external=len(original.files) > 1)
            result.notes += [f"Its weights are in {file}." for file in files[1:]]
            result.optimization.path, result.optimization.nodes_after = str(output), len(last.model.skeleton.graph.node)
        result.command, result.reference, result.candidate = "optimize", original.name, str(output)
        result.summary = _told(result.optimization, attempts.skipped, result.summary)
        result.versions = {name: text for name, text in result.versions.items() if name != _NAME} | {
            tool: optimizer.version
        }
        follow_up.complete(result, first.comparison, first.diagnosis, workspace)
    return result


_NAME = "the optimized model"


def _on_a_runtime_that_runs_it(side: OnnxSide, request: Request, *, can_change: bool) -> Samples:
    samples = Samples(side, side, request, [])
    samples.hold()
    if (failure := _failure(samples)) and can_change:
        samples.notes.append(f"ONNX Runtime does not run the original ({failure}), so both models ran on @reference.")
        side = side.with_engine(Engine(Reference(), {}, side.engine.workspace))
        side.path = side.engine.workspace.staged(side.model)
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
        original = self.base.samples.as_given.reference
        assert isinstance(original, OnnxSide)
        self._original, self._engine = original, original.engine.in_new_worker()

    def until_safe(self) -> _Attempt:
        """With the passes that break one input out of the way, another input may show a further one."""
        while not (attempt := self._attempt(self.skipped, None)).diagnosis.agrees:
            if attempt.diagnosis.verdict == "inconclusive" or len(self.failed) == MAX_REPAIRS:
                break
            self.failed.append(attempt)
            if not (guilty := self._guilty(attempt.diagnosis.trial or next(self.base.samples.trials()))):
                attempt.diagnosis.notes.append("It fails even with every pass that has a name left out.")
                break
            self.skipped += guilty
            for finding in attempt.diagnosis.findings:
                finding.passes, finding.at_fault = list(dict.fromkeys(map(_stage, guilty))), "candidate"
                finding.fix = Fix(f"run {self.optimizer.tool} without {listing(map(_named, guilty))}")
        return attempt

    def _guilty(self, trial: Trial) -> list[str]:
        """It starts from all passes left out, since with one out another may make the same mistake."""

        def cures(passes: Sequence[str]) -> bool:
            attempt = self._attempt([*self.skipped, *passes], trial)
            for file in attempt.model.files if attempt.model else ():
                file.unlink()
            return attempt.diagnosis.agrees

        passes = [name for name in self.optimizer.passes if name not in self.skipped]
        return minimal(passes, cures) if passes and cures(passes) else []

    def _attempt(self, skipped: Collection[str], only: Trial | None) -> _Attempt:
        try:
            model = self.optimizer.without(skipped)
        except RunError as error:
            finding = Finding("unexplained", f"{self.optimizer.version} {error.how}: {error}.")
            return _Attempt(self.base, Diagnosis("crashed", [finding], headline="the optimizer gives no model"))
        if model.graph.outputs != self._original.graph.outputs:
            finding = Finding("graph-rewrite", f"The outputs are now {quoted(model.graph.outputs)}.")
            return _Attempt(self.base, Diagnosis("different", [finding], headline="the optimizer changes the outputs"))
        pair = self.base.samples.paired_with(OnnxSide(_NAME, model, model.files[0], self._engine))
        if only is None:
            comparison = self.base.of(pair)
        else:
            comparison = self.base.of(pair, search="none", explains=False)
            comparison.samples = comparison.samples.only(only.sample)
        return _Attempt(comparison, comparison.run(), model)


def _stage(name: str) -> str:
    return name.partition("/")[0]


def _named(name: str) -> str:
    return name.replace("/", " on ")


def _told(optimization: Optimization, skipped: list[str], outcome: str) -> str:
    if optimization.nodes_after is None:
        return f"no model was written: {outcome}"
    saved = optimization.nodes_before - optimization.nodes_after
    change = f"{-saved:,} more" if saved < 0 else f"{saved:,} saved"
    sizes = f"{optimization.nodes_before:,} nodes became {optimization.nodes_after:,} ({change})"
    passes = f"without {listing(map(_named, skipped))}" if skipped else "with all its passes"
    return f"wrote {optimization.path}: {sizes}, by {optimization.tool} {passes}"
