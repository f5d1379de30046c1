"""A quantized side's fused kernels do not compute what its nodes specify, though each node alone does."""

from functools import partial
from operator import methodcaller

import numpy as np

from onnxparity.causes.explanation import Explanation
from onnxparity.causes.optimization import optimizer_at_fault
from onnxparity.causes.problem import Problem, has_low_precision, hypothesis
from onnxparity.evidence.kernels import KernelCost, on_engine
from onnxparity.evidence.proof.audit import Stray
from onnxparity.evidence.proof.pair import ReducedPair
from onnxparity.evidence.replay.optimizer import guilty_passes, without_passes
from onnxparity.graph import Constant, Graph, Node
from onnxparity.graph.edit import with_constants
from onnxparity.repair.fixes import Fix, GraphFix, reconfigured
from onnxparity.report.statement import NodeName, statement
from onnxparity.sides.side import GraphRun
from onnxparity.wording import percent

_SAFE_BIAS = 2**31 - 2**28
"""What is left of an int32 holds the sum of 4,096 products of bytes, and of many more that differ in sign."""


@hypothesis("runtime-kernel", has_low_precision)
def in_trial(problem: Problem) -> list[Explanation]:
    experiments = problem.experiments
    pair, cost, audit = experiments.reduced(), problem.examination.kernel_cost, experiments.audited
    if not (pair and cost and cost.harmed and audit):
        return []
    run = pair.runs(problem.trial)[1]
    found = _wrapping_sum(pair, run, audit.strays, cost) or _optimizer(pair, run, audit.strays[0], cost)
    name = cost.harmed[0]
    found.details = [cost_of_fusing(name, cost.as_run[name].error_to_spread, cost.unfused[name].error_to_spread)]
    return [found]


def _wrapping_sum(pair: ReducedPair, run: GraphRun, strays: list[Stray], cost: KernelCost) -> Explanation | None:
    """Move each bias away from the end of int32. It is then still so large that it decides its channel's result."""
    near = {node: stray for stray in strays for node in stray.piece.nodes if _is_near_the_end(stray.piece, node)}
    if not near:
        return None
    edit, side = partial(_with_safe_biases, [node.inputs[0] for node in near]), run.side
    edited = side.with_graph(edit(side.model.graph if side.path else side.graph))
    if not cost.is_removed(pair, lambda each: each.rerun(side=edited).outputs):
        return None
    bias, stray = next(iter(near.items()))
    product = stray.piece.readers[bias.outputs[0]][0]
    integers = stray.piece.constants[bias.inputs[0]].array().ravel()
    channel = int(np.abs(integers.astype(np.int64)).argmax())
    shown = sum_wraps(run.engine.describe(), product, channel, int(integers[channel]))
    fixes: list[Fix] = [GraphFix(run.role, edit)]
    return Explanation("runtime-kernel", shown, SHRINK_THE_BIAS, {run.role: [product, bias]}, run.role, fixes=fixes)


def _is_near_the_end(graph: Graph, node: Node) -> bool:
    stored = graph.constants.get(node.inputs[0]) if node.op == "DequantizeLinear" else None
    return bool(stored and stored.dtype == np.int32 and (np.abs(stored.array().astype(np.int64)) > _SAFE_BIAS).any())


def _with_safe_biases(names: list[str], graph: Graph) -> Graph:
    biases = {name: graph.constants[name].array() for name in names if name in graph.constants}
    return with_constants(
        graph, {name: Constant.of(each.clip(-_SAFE_BIAS, _SAFE_BIAS)) for name, each in biases.items()}
    )


def _optimizer(pair: ReducedPair, run: GraphRun, stray: Stray, cost: KernelCost) -> Explanation:
    passes = guilty_passes(run.engine, run.graph, run.feeds, lambda engine: cost.is_removed(pair, on_engine(engine)))
    engine = without_passes(run.engine, passes) if passes else run.engine.unoptimized()
    return Explanation(
        "runtime-optimization",
        optimizer_at_fault(run.engine.describe(), passes, False, True, True),
        run.engine.runtime.advice(passes) or None,
        {run.role: stray.nodes},
        run.role,
        passes=passes,
        fixes=[reconfigured(run.role, methodcaller("with_engine", engine))],
    )


# What the report says

SHRINK_THE_BIAS = "let --fix FILE shrink the bias, or zero that channel's tiny weights before you quantize"


@statement
def sum_wraps(runtime: str, node: NodeName, channel: int, bias: int) -> str:
    return (
        f"Channel {channel} of {node} has the bias {bias:,}, at the end of int32. {runtime} fuses the node into a "
        "kernel for integers, whose sum wraps around there. With a smaller bias, the extra error goes."
    )


def cost_of_fusing(output: str, as_run: float, unfused: float) -> str:
    plain = f"by {percent(unfused)} with optimizations off"
    return f'"{output}" is off by {percent(as_run)} of its spread as it runs, and {plain}.'
