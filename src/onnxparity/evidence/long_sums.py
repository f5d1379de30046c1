"""What a product loses if its running totals are kept in float16, as on Arm and WebGPU."""

import numpy as np

from onnxparity.graph import Graph, Node
from onnxparity.graph.precision import FLOAT16
from onnxparity.tensors.values import Array, Values, cast, holds_floats, widened

PRODUCTS = ("MatMul", "Gemm")
_LINES = 32
"""Of each operand, that stand for all. It caps the cost."""
_LONG = 512
"""Terms. Fewer of one sign lose under 1% in float16."""
_ONE_SIGNED = 0.5
"""The share of a column's size that is left in its sum. With mixed signs, the running total stays small."""


def one_signed_products(graph: Graph) -> list[Node]:
    """List the float16 products whose weights may let a running total grow far past its terms."""
    found = []
    for node in (node for node in graph.nodes if node.op in PRODUCTS and node.inputs[0] in graph.data):
        weight = graph.constants.get(node.inputs[1])
        if weight and weight.dtype == FLOAT16 and len(weight.shape) == 2 and max(weight.shape) >= _LONG:
            columns = widened(_columns(node, weight.array()))
            if len(columns) >= _LONG and np.abs(columns.sum(0)).sum() > _ONE_SIGNED * np.abs(columns).sum():
                found.append(node)
    return found


def summed_in_float16(graph: Graph, node: Node, values: Values) -> tuple[Array, Array] | None:
    """Give some of a product's sums: exactly, and with their terms added in turn in float16."""
    left, right = (
        graph.constants[name].array() if name in graph.constants else values.get(name) for name in node.inputs[:2]
    )
    if not (holds_floats(left) and holds_floats(right) and left.size and right.size):
        return None
    left = left.T if node.attributes.get("transA") else left
    rows, columns = cast(left.reshape(-1, left.shape[-1])[:_LINES], FLOAT16), cast(_columns(node, right), FLOAT16)
    total = np.zeros((len(rows), columns.shape[1]), FLOAT16)
    with np.errstate(all="ignore"):
        for term in range(len(columns)):
            total += rows[:, term, None] * columns[term]
        return widened(rows) @ widened(columns), widened(total)


def _columns(node: Node, operand: Array) -> Array:
    matrix = operand[:, None] if operand.ndim == 1 else operand.reshape(-1, *operand.shape[-2:])[0]
    return (matrix.T if node.attributes.get("transB") else matrix)[:, :_LINES]
