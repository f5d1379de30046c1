"""The difference goes when the runtime's optimizations are off."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import methodcaller

from onnxparity.causes.finding import finding_at
from onnxparity.causes.located import Located, Site
from onnxparity.causes.picture import boxes
from onnxparity.errors import RunError
from onnxparity.findings import Fix, Picture, other_role
from onnxparity.graph.draws import random_nodes
from onnxparity.localize.optimizer import Windows, guilty_passes, optimizes, unoptimized_outputs, without_passes
from onnxparity.localize.region import Fragment
from onnxparity.noise.allowance import Allowance
from onnxparity.noise.declared import quantized_nodes
from onnxparity.repair.cures import reconfigured
from onnxparity.sides.onnx_side import Engine
from onnxparity.sides.run import GraphRun
from onnxparity.sides.stand_ins import on_another_runtime
from onnxparity.wording import listing


def explain(run: GraphRun, *allowances: Callable[[], Allowance]) -> list[tuple[Located, Fragment | None]]:
    """A finding for each pass that breaks the run, with the smallest piece of the graph that it breaks."""
    if not optimizes(run.engine) or random_nodes(run.graph) or isinstance(plain := unoptimized_outputs(run), RunError):
        return []
    for allowance in allowances:  # the wider ones cost more to measure
        around_plain = allowance().centred_on(plain)
        if run.failure is None and around_plain.admits(run.outputs):
            return []

    def is_cured(engine: Engine) -> bool:
        try:
            outputs = run.compared(run.side.with_engine(engine).run(run.feeds))
        except RunError:
            return False
        return around_plain.admits(outputs) if run.failure else around_plain.is_cured(run.outputs, outputs)

    found: list[tuple[Fragment | None, list[str]]] = list(_in_windows(run, is_cured))
    if not found and run.engine.runtime.as_written is None:
        return []  # running the nodes apart changed more than the optimizer, so it is no evidence by itself
    # If the graph agrees once its choices and quantizers are held, one of them only made rounding visible.
    if not found and run.failure is None and (quantized_nodes(run.graph) or Windows(run).holds_any):
        return []
    passes = list(dict.fromkeys(name for _, names in found for name in names))
    if not (passes and is_cured(without_passes(run.engine, passes))):
        # The whole model offers fusions that a window does not.
        passes = guilty_passes(run.engine, run.graph, run.feeds, is_cured)
        found = [(part, passes) for part, _ in found] or [(None, passes)]
    findings = [(_finding(run, part, names), part) for part, names in found]
    if advice := run.engine.runtime.advice(passes):
        for finding, _ in findings:
            engine = without_passes(run.engine, passes) if passes else run.engine.unoptimized()
            finding.fix, finding.cures = Fix(advice), [reconfigured(run.role, methodcaller("with_engine", engine))]
    return findings


def _in_windows(run: GraphRun, is_cured: Callable[[Engine], bool]) -> Iterator[tuple[Fragment, list[str]]]:
    windows = Windows(run)
    blamed: list[str] = []
    for part in windows.faulty():
        if blamed and windows.agrees(part, without_passes(run.engine, blamed)):
            continue  # the same mistake in another layer
        passes = guilty_passes(run.engine, part.graph, part.feeds, partial(windows.agrees, part))
        yield part, passes
        blamed += passes
        if blamed and is_cured(without_passes(run.engine, blamed)):
            return


def _finding(run: GraphRun, part: Fragment | None, passes: list[str]) -> Located:
    nodes = part.graph.nodes if part else ()
    deed = "breaks" if run.failure else "changes the result of"
    summary = f"The optimizer of {run.engine.describe()} {deed} {'these nodes' if nodes else 'the model'}."
    remedy = (
        f"{listing(passes)} off" if passes else "it off" if run.engine.runtime.as_written else "each node run alone"
    )
    summary += f" With {remedy}, {'the model runs' if run.failure else 'the difference goes'}."
    finding = finding_at("runtime-optimization", summary, {run.role: nodes})
    finding.passes, finding.at_fault = passes, run.role
    if part:
        witness = on_another_runtime(run.side).engine if run.engine.runtime.as_written is None else run.engine
        finding.site = Site.of(part, {other_role(run.role): witness.unoptimized(), run.role: run.engine})
        finding.picture = Picture(**{run.role: boxes(part, [node.label for node in nodes])})  # type: ignore[arg-type]
    if run.failure:
        finding.details.append(f"The runtime's message: {run.failure}.")
    return finding
