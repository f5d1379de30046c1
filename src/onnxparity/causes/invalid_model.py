"""A file breaks the ONNX specification: the checker rejects it, or a node runs only where it is optimized away."""

from collections.abc import Sequence
from dataclasses import replace

from onnxparity.causes.explanation import Explanation, Site, of_failing_node
from onnxparity.causes.problem import Problem, has_crashed, has_no_finding, hypothesis
from onnxparity.evidence.replay.region import first_failing_node
from onnxparity.findings import Role
from onnxparity.graph import Node
from onnxparity.graph.serialize import type_with_free_sizes
from onnxparity.graph.validity import Violation
from onnxparity.report.statement import NodeName, Text, statement
from onnxparity.sides.engine import Tensors
from onnxparity.sides.side import Fragment, GraphRun
from onnxparity.wording import listing


@hypothesis("invalid-model", has_crashed, has_no_finding)
def in_the_end(problem: Problem, found: list[Explanation]) -> list[Explanation]:
    """A crash is the file's fault if the side that works cannot run the same node by itself either."""
    if not problem.crashed or not (failing := first_failing_node(problem.crashed)):
        return found
    witness = problem.trial.other(problem.crashed).onnx
    failures = witness.unfused_trace().failures if witness and not witness.failure else {}
    return [of_fused_node(*failing)] if failing[0].label in [node.label for node in failures] else []


def of_fused_node(node: Node, alone: Fragment) -> Explanation:
    return of_failing_node(alone, "invalid-model", only_runs_fused(node), CORRECT_THE_NODE)


def of_violation(role: Role, violation: Violation) -> Explanation:
    shown = checker_stops(violation.nodes, violation.message)
    return Explanation("invalid-model", shown, nodes={role: violation.nodes}, at_fault=role)


def site_of(violation: Violation, run: GraphRun) -> Site | None:
    """Cut out the nodes as the file has them, on the values that `run` gives them, which may be a mended copy's."""
    graph, values = run.side.model.graph, run.trace().values
    firsts = [name for node in violation.nodes for name in node.outputs[:1]]
    outputs = [name for name in firsts if name in graph.producer and name in Tensors(values)]
    declared = {name: type_with_free_sizes(values[name]) for name in outputs}
    piece = replace(graph.cut(outputs, Tensors(values)), declared=declared)
    return Site.of(Fragment(run, piece, values), {run.role: run.engine}) if outputs else None


# What the report says

CORRECT_THE_NODE = "correct the node, as the message says"


@statement
def checker_stops(nodes: Sequence[NodeName], message: Text) -> str:
    return f"The checker stops{f' at {listing(nodes)}' if nodes else ''}: {message}."


@statement
def only_runs_fused(node: NodeName) -> str:
    return f"{node} cannot run on its own. The model works only where an optimizer fuses the node away."
