"""A file breaks the ONNX specification: the checker rejects it, or a node runs only where it is optimized away."""

from dataclasses import replace

from onnxparity.causes.explanation import Explanation, of_failing_node
from onnxparity.causes.problem import Problem
from onnxparity.causes.site import Site
from onnxparity.errors import UsageError
from onnxparity.findings import Role
from onnxparity.graph import Node
from onnxparity.graph.serialize import type_with_free_sizes
from onnxparity.graph.validity import Violation, unknown_operators
from onnxparity.localize.region import first_failing_node
from onnxparity.report import advice, evidence, note
from onnxparity.sides.side import Fragment, GraphRun
from onnxparity.sides.trace import Tensors

_STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")


def in_the_end(problem: Problem, found: list[Explanation]) -> list[Explanation]:
    """A crash is the file's fault if the side that works cannot run the same node by itself either."""
    if found or not problem.crashed or not (failing := first_failing_node(problem.crashed)):
        return found
    witness = problem.trial.other(problem.crashed).fragments
    failures = witness.unfused_trace().failures if witness and not witness.failure else {}
    return [only_runs_fused(*failing)] if failing[0].label in [node.label for node in failures] else []


def only_runs_fused(node: Node, alone: Fragment) -> Explanation:
    return of_failing_node(alone, "invalid-model", evidence.only_runs_fused(node), advice.CORRECT_THE_NODE)


def of_violation(role: Role, violation: Violation) -> Explanation:
    shown = evidence.checker_stops(violation.nodes, violation.message)
    return Explanation("invalid-model", shown, nodes={role: violation.nodes}, at_fault=role)


def unknown_operator(run: GraphRun, notes: list[str]) -> Violation | None:
    """Find an operator that neither the checker nor the side's runtime knows."""
    unknown, failure = unknown_operators(run.side.graph), run.failure
    for node in unknown:
        if failure and failure.loading and node.op_type in str(failure):
            if node.domain in _STANDARD_DOMAINS:
                opset = run.side.graph.opsets.get(node.domain)
                return Violation(evidence.no_such_operator(opset, node.op_type), (Node(node),))
            raise UsageError(
                f"{run.side.name}: the runtime has no operator {node.domain}:{node.op_type}. "
                "If it comes from a library of custom operators, load that with @ort:library=PATH"
            )
    notes += [note.unknown_operators(sorted({node.op_type for node in unknown}))] * bool(unknown)
    return None


def site_of(violation: Violation, run: GraphRun) -> Site | None:
    """Cut out the nodes as the file has them, on the values that `run` gives them, which may be a mended copy's."""
    graph, values = run.side.model.graph, run.trace().values
    firsts = [name for node in violation.nodes for name in node.outputs[:1]]
    outputs = [name for name in firsts if name in graph.producer and name in Tensors(values)]
    declared = {name: type_with_free_sizes(values[name]) for name in outputs}
    piece = replace(graph.cut(outputs, Tensors(values)), declared=declared)
    return Site.of(Fragment(run, piece, values), {run.role: run.engine}) if outputs else None
