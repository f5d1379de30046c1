"""Float16 ruins a model where no region shows it: a CPU hides the loss, or ids become one number."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from onnxparity import policy
from onnxparity.causes.explanation import Explanation
from onnxparity.causes.headroom import overflow, underflow
from onnxparity.causes.problem import Problem, has_low_precision, hypothesis
from onnxparity.errors import RunError
from onnxparity.evidence.as_written import collisions, values_in_float32
from onnxparity.evidence.bisect import minimal, shortest_prefix
from onnxparity.findings import Statement
from onnxparity.graph import Node
from onnxparity.graph.precision import FLOAT16, as_written, kept_in_float32, readers_of, rounding_nodes
from onnxparity.repair.fixes import GraphFix
from onnxparity.report.sentences import keep_wide
from onnxparity.report.statement import NodeName, Nodes, statement
from onnxparity.sides.side import GraphRun
from onnxparity.tensors.distance import norm_of_difference
from onnxparity.tensors.values import float_range, holds_floats, rounding_step, widened
from onnxparity.wording import listing

_MOST_TO_PRUNE = 64
"""Up to this many nodes are each tried for leaving out. More share the blame, and each try runs the model."""
_NEARLY_AS_RUN = 4.0
"""How many times its error in float32 a model may keep once the guilty nodes no longer round. The others still do."""
_WHOLE_NUMBERS = 2048
"""Float16 holds each whole number up to this one."""


@hypothesis("precision", has_low_precision)
def in_trial(problem: Problem) -> list[Explanation]:
    """Find the fewest nodes whose results must stay in float32 for the error to go."""
    trial, run = problem.trial, problem.trial.candidate.onnx
    if not run or trial.reference.failure or not (nodes := rounding_nodes(run.graph)):
        return []
    if not (trial.is_as_written or (problem.is_beyond_rounding and collisions(run))):
        return []
    expected = trial.reference.outputs
    failing = {name: expected[name] for name in problem.failing if name in expected} or expected

    def error_without(unrounded: Sequence[Node]) -> float:
        try:
            outputs = run.engine.rounding_float16(False).unoptimized().run(as_written(run.graph, unrounded), run.feeds)
        except RunError:
            return math.inf
        return sum(norm_of_difference(failing, run.compared(outputs)).values())

    whole, least = error_without([]), error_without(nodes)
    if not least < policy.MOST * whole:
        return []
    # The other nodes still round. That costs a step or so, and is negligible beside a gross error.
    zeros = {name: np.zeros_like(each) for name, each in failing.items() if holds_floats(each)}
    usual = max(least, rounding_step(FLOAT16) * sum(norm_of_difference(zeros, failing).values()))
    bound = min(policy.MOST * whole, max(_NEARLY_AS_RUN * usual, math.sqrt(usual * whole) if whole < math.inf else 0))

    def fixes(unrounded: Sequence[Node]) -> bool:
        return error_without(unrounded) <= bound

    guilty = list(shortest_prefix(shortest_prefix(nodes, fixes)[::-1], fixes))[::-1]
    guilty = minimal(guilty, fixes) if len(guilty) <= _MOST_TO_PRUNE else guilty
    named = guilty if len(guilty) <= _MOST_TO_PRUNE else [guilty[0], guilty[-1]]
    widened_nodes = [*dict.fromkeys([*guilty, *readers_of(run.graph, guilty)])]
    found = Explanation(
        "precision", _loss(run, guilty), keep_wide(widened_nodes, "float16"), {run.role: named}, run.role
    )
    found.details = [unrounded_nodes_cure(len(guilty))]
    if trial.is_as_written:
        found.details.append(HIDDEN_ON_A_CPU)
    found.fixes = [
        GraphFix(run.role, partial(kept_in_float32, results=[name for node in guilty for name in node.outputs]))
    ]
    found.kept_wide = widened_nodes
    return [found]


def _loss(run: GraphRun, guilty: list[Node]) -> Statement:
    """Say what float16 does to the first of these nodes' results that it cannot hold."""
    values, (smallest, largest) = values_in_float32(run), float_range(FLOAT16)
    for node in guilty:
        if not holds_floats(value := values.get(node.outputs[0])):
            continue
        if not (sizes := np.abs(widened(value)[np.isfinite(value) & (value != 0)])).size:
            continue
        if sizes.max() > largest:
            return overflow(node, sizes.max(), "float16", largest)
        if sizes.max() > _WHOLE_NUMBERS and (sizes == np.round(sizes)).all():
            return whole_numbers_collide(node, sizes.max(), _WHOLE_NUMBERS)
        if np.median(sizes) < smallest:
            return underflow(node, sizes.min(), "float16", smallest)
    return results_too_coarse(guilty)


# What the report says

HIDDEN_ON_A_CPU = (
    "ONNX Runtime and OpenVINO hide this on an x86 CPU, where they compute float16 nodes in float32. A runtime that "
    "computes in float16, as on a GPU, shows it. --float16 as-run leaves this test out."
)


@statement
def whole_numbers_collide(node: NodeName, value: float, limit: int) -> str:
    return f"{node} gives whole numbers up to {value:,.0f}, and above {limit:,} float16 makes neighbours one number."


@statement
def results_too_coarse(nodes: Nodes) -> str:
    return f"Float16 keeps too few digits of the results of {listing(nodes, 4)}."


def unrounded_nodes_cure(nodes: int) -> str:
    results = "result of this node" if nodes == 1 else f"results of these {nodes} nodes"
    return f"With the {results} in float32, the error goes."
