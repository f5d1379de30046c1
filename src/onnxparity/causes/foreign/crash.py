"""The operator at which a foreign file does not load, or does not run."""

from collections.abc import Sequence

from onnx import helper

from onnxparity.causes.explanation import Explanation, runtime_message
from onnxparity.causes.problem import Problem, has_a_foreign_side, has_no_finding, hypothesis
from onnxparity.errors import RunError
from onnxparity.evidence.bisect import shortest_prefix
from onnxparity.findings import Cause
from onnxparity.graph import Node
from onnxparity.report.statement import NodeName, statement
from onnxparity.sides.foreign import ForeignRun


@hypothesis("export-mistranslation", has_a_foreign_side, has_no_finding)
def in_the_end(problem: Problem, found: list[Explanation]) -> list[Explanation]:
    run = problem.crashed
    if not isinstance(run, ForeignRun) or not run.failure or run.side.is_origin:
        return found
    if run.failure.is_refusal and problem.trial.other(run).failure:  # then the input is at fault
        return found
    if not (culprit := run.side.ask("named_in", message=str(run.failure)) or _first_to_fail(run)):
        return found
    label, op, is_unknown = culprit
    node, format = Node(helper.make_node(op, [], [], label)), run.side.format
    shown = operator_is_unknown(format, node) if is_unknown else operator_fails(format, node)
    cause: Cause = "export-mistranslation" if is_unknown else "unexplained"
    advice, told = replace_the_operator(op, is_unknown), runtime_message(run.failure)
    return [Explanation(cause, shown, advice, {run.role: [node]}, run.role, details=[told])]


def _first_to_fail(run: ForeignRun) -> tuple[str, str, bool] | None:
    """Run ever more of the operators, where the runtime can stop early."""
    side = run.side

    def fails(operators: Sequence[list[str]]) -> bool:
        try:
            side.ask("run_until", label=operators[-1][0], feeds=side.as_fed(run.feeds), plan=side.plan)
        except RunError:
            return True
        return False

    if (run.failure and run.failure.loading) or not (stops := side.ask("stops")) or not fails(stops):
        return None
    label, op = shortest_prefix(stops, fails)[-1]
    return label, op, False


# What the report says


@statement
def operator_is_unknown(format: str, operator: NodeName) -> str:
    return f"{format} has no operator for {operator}, so the converter left it unconverted."


@statement
def operator_fails(format: str, operator: NodeName) -> str:
    return f"{format} fails at {operator}."


def replace_the_operator(op: str, is_unknown: bool) -> str:
    other_way = "register that operator with the runtime" if is_unknown else "convert with other options"
    return f"before converting, write what became {op} with simpler operations, or {other_way}"
