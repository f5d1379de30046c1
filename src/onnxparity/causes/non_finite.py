"""A finite input gives a NaN."""

from dataclasses import replace

from onnxparity.causes.explanation import Explanation
from onnxparity.causes.headroom import float16_overflow
from onnxparity.causes.problem import Problem, hypothesis, makes_nan
from onnxparity.graph import Node
from onnxparity.report import headlines
from onnxparity.report.statement import NodeName, statement
from onnxparity.sides.side import Run
from onnxparity.tensors.values import Value, has_nan, is_finite


@hypothesis("unexplained", makes_nan)
def in_trial(problem: Problem) -> list[Explanation]:
    run = problem.trial.candidate
    if run.onnx and (overflow := float16_overflow(run.onnx, [])):
        return [replace(overflow, headline=non_finite_outputs(run))]
    _, _, node, _ = _origin(run)
    nodes = {run.role: [node] if node else []}
    return [Explanation("unexplained", nan_is_born(node), nodes=nodes, headline=non_finite_outputs(run))]


def non_finite_outputs(run: Run) -> str | None:
    """Tell of the outputs that are not finite. An infinity is no fault in itself, since -inf may be a mask."""
    return None if is_finite(run.outputs) else headlines.not_finite(*_origin(run))


def _origin(run: Run) -> tuple[list[str], bool, Node | None, str | None]:
    """Give the outputs that hold a NaN or else an infinity, which of the two, and its node or its input."""
    is_nan = has_nan(run.outputs)

    def is_spoiled(value: Value) -> bool:
        return has_nan({"": value}) if is_nan else not is_finite({"": value})

    spoiled = [name for name, value in run.outputs.items() if is_spoiled(value)]
    if not run.onnx:
        return spoiled, is_nan, None, None
    name, graph, values = run.names[spoiled[0]], run.onnx.graph, run.onnx.trace().values
    # Followed back from the output, since one that is born earlier may be masked away and do no harm.
    while (node := graph.producer.get(name)) and (
        source := next((read for read in node.reads if is_spoiled(values.get(read))), None)
    ):
        name = source
    return spoiled, is_nan, node, name


# What the report says


@statement
def nan_is_born(node: "NodeName | None") -> str:
    return (
        f"{node} makes a NaN from operands that hold none." if node else "The input is finite, and the answer is not."
    )
