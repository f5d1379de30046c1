"""A side that gives no answer, where comparing regions does not say why."""

from onnxparity.causes.finding import failure_of, finding_at
from onnxparity.causes.located import Located, Site
from onnxparity.diagnose.diagnosis import Diagnose
from onnxparity.diagnose.inner import optimizer_faults
from onnxparity.errors import RunError, UsageError
from onnxparity.findings import Finding
from onnxparity.graph.node import Node
from onnxparity.localize.optimizer import unoptimized_outputs
from onnxparity.localize.region import Fragment
from onnxparity.noise.allowance import Allowance
from onnxparity.sides.run import GraphRun, Run
from onnxparity.sides.stand_ins import on_another_runtime
from onnxparity.sides.trace import Tensors
from onnxparity.trial import Trial


def both_failed(trial: Trial, run: Run, diagnose: Diagnose) -> list[Finding]:
    # With the same optimizer on both sides, the plain model may still run.
    plain = unoptimized_outputs(run) if isinstance(run, GraphRun) else None
    if isinstance(run, GraphRun) and isinstance(plain, dict):
        return optimizer_faults(trial, run, Allowance.assumed(plain), diagnose) or [failing_node(run, None)]
    errors = [each.failure for each in trial.runs if each.failure]
    finding = failing_node(run, None)
    if finding.cause == "unexplained" and all(error.how == "raised" and not error.loading for error in errors):
        advice = "" if trial.given else " that was generated: pass --inputs, or use --dim, --shape and --range"
        raise UsageError(f"the model rejects the input{advice}\n  {errors[0]}")
    return [finding]


def failing_node(run: Run, witness: Run | None) -> Finding:
    """The first node that does not run. `witness` is a run that did."""
    assert run.failure
    if not isinstance(run, GraphRun) or not run.trace.failures:
        return Finding("unexplained", f"On this input, {failure_of(run.role, run.failure)}.")
    node, error = next(iter(run.trace.failures.items()))
    if isinstance(witness, GraphRun) and node.label in [other.label for other in witness.trace.failures]:
        return only_runs_fused(run, node, error)
    other = on_another_runtime(run.side).engine
    piece = _alone(run, node)
    if isinstance(piece.result(other), RunError):
        finding = finding_at("unexplained", f"{node} is the first node that does not run.", {run.role: [node]})
    else:
        summary = f"{node} runs on {other.describe()}, and not on {run.engine.describe()}."
        finding = finding_at("runtime-kernel", summary, {run.role: [node]})
    finding.site = Site.of(piece, {run.role: run.engine.unoptimized()})
    finding.details.append(f"Alone, {failure_of(run.role, error)}.")
    return finding


def _alone(run: GraphRun, node: Node) -> Fragment:
    return Fragment(run, run.graph.cut(node.outputs[:1], Tensors(run.trace.values)), run.trace.values)


def only_runs_fused(run: GraphRun, node: Node, error: RunError) -> Located:
    summary = f"{node} cannot run on its own. The model works only where an optimizer fuses the node away."
    finding = finding_at("invalid-model", summary, {run.role: [node]}, "correct the node, as the message says")
    finding.site = Site.of(_alone(run, node), {run.role: run.engine.unoptimized()})
    finding.details.append(f"Alone, it {error.how}: {error}.")
    return finding
