"""The difference goes when the runtime's optimizations are off."""

from collections.abc import Callable, Iterator

from onnxparity.errors import RunError
from onnxparity.explain.finding import failure_of, finding_at
from onnxparity.findings import Finding, Fix
from onnxparity.locate.optimizer import Windows, as_written, guilty_passes, optimizes, without_passes
from onnxparity.locate.region import Part
from onnxparity.noise.allowance import Allowance
from onnxparity.noise.coarseness import quantized_nodes
from onnxparity.sides.onnx_side import Engine
from onnxparity.trial.trial import GraphRun
from onnxparity.wording import listing


def explain(run: GraphRun, allowance: Allowance) -> list[tuple[Finding, Part | None]]:
    """A finding for each pass that breaks the run, with the smallest piece of the graph that it breaks."""
    if not optimizes(run.engine) or isinstance(plain := as_written(run), RunError):
        return []
    around_plain = allowance.centred_on(plain)
    if run.failure is None and around_plain.admits(run.outputs):
        return []

    def is_cured(engine: Engine) -> bool:
        try:
            return around_plain.admits(run.compared(run.side.with_engine(engine).run(run.feeds)))
        except RunError:
            return False

    found: list[tuple[Finding, Part | None]] = list(_in_windows(run, is_cured))
    if not found:
        # With its choices and quantizers held, the graph agreed: one of them only made rounding visible.
        if run.failure is None and (quantized_nodes(run.graph) or Windows(run).holds_any):
            return []
        found = [(_finding(run, None, guilty_passes(run.engine, run.graph, run.feeds, is_cured)), None)]

    passes = list(dict.fromkeys(name for finding, _ in found for name in finding.passes))
    if passes and not is_cured(
        without_passes(run.engine, passes)
    ):  # the whole model offers other fusions than a window
        passes = guilty_passes(run.engine, run.graph, run.feeds, is_cured)
        for finding, _ in found:
            finding.passes = passes
    advice = run.engine.runtime.advice(passes)
    for finding, _ in found:
        if advice:
            finding.fix = Fix(f"turn {'that' if passes else 'the optimizer'} off: {advice}", verified=True)
    return found


def _in_windows(run: GraphRun, is_cured: Callable[[Engine], bool]) -> Iterator[tuple[Finding, Part]]:
    windows = Windows(run)
    blamed: list[str] = []
    for part in windows.faulty():
        if blamed and not windows.differs(part, without_passes(run.engine, blamed)):
            continue  # the same mistake in another layer
        passes = guilty_passes(run.engine, part.graph, part.feeds, lambda engine: not windows.differs(part, engine))  # noqa: B023
        yield _finding(run, part, passes), part
        blamed += passes
        if blamed and is_cured(without_passes(run.engine, blamed)):
            return


def _finding(run: GraphRun, part: Part | None, passes: list[str]) -> Finding:
    nodes = part.graph.nodes if part else ()
    culprit = (
        f"{listing(passes)}, in the optimizer of {run.engine.describe()},"
        if passes
        else f"The optimizer of {run.engine.describe()}"
    )
    deed = "breaks" if run.failure else "changes the result of"
    remedy = "with optimizations off" if run.engine.runtime.as_written else "with each node run alone"
    outcome = "it runs" if run.failure else "the difference goes"
    summary = f"{culprit} {deed} {'these nodes' if nodes else 'the model'}; {remedy}, {outcome}."
    finding = finding_at("runtime-optimization", summary, {run.role: nodes})
    finding.passes, finding.at_fault = passes, run.role
    if run.failure:
        finding.details.append(f"As it is, {failure_of(run.role, run.failure)}.")
    return finding
