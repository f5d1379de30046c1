"""The first node of a graph that mixes the rows of a batch."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from onnxparity.graph import Graph, Node
from onnxparity.graph.model import is_training
from onnxparity.inputs.rows import batch_axis_between
from onnxparity.tensors.values import Array, Values, holds_floats, rounding_step, typical_magnitude, widened

Mixing = Literal["time", "training", "scale", "axes", "layout"]


def first_mixing_node(graph: Graph, output: str, traces: dict[str, Values], size: int) -> Node | None:
    """Find the first node that mixes the rows of a batch on the way to `output`.

    `traces` has the inner values of a "batch", of its "first" row alone, of the batch with "other neighbours" beside
    that row, and of the batch with "another first" row.

    An element that moves with both the first row and its neighbours mixes rows, whatever the tensor's layout.
    A node that only moves rows to the wrong place mixes none, so then the first row is looked for by position.
    """
    batch = traces["batch"]

    def mixes(name: str) -> bool:
        moved = [_moved(batch[name], traces[key].get(name)) for key in ("other neighbours", "another first")]
        return bool((moved[0] & moved[1]).any())

    def is_misplaced(name: str) -> bool:
        alone = traces["first"].get(name)
        if not isinstance(alone, np.ndarray) or (axis := batch_axis_between(batch[name], alone, (size, 1))) is None:
            is_same_shape = isinstance(alone, np.ndarray) and alone.shape == batch[name].shape
            return not is_same_shape or bool(_moved(np.asarray(alone), batch[name]).any())
        return bool(_moved(alone, np.take(batch[name], [0], axis)).any())

    return _origin(graph, output, batch, mixes) or _origin(graph, output, batch, is_misplaced)


def _origin(graph: Graph, name: str, values: Values, is_spoiled: Callable[[str], bool]) -> Node | None:
    """Follow spoiled values back from an output to the node that first spoils one.

    It goes backwards because rows that mix and part again, as in a softmax's maximum, do no harm.
    """
    node = None
    reads = [name]
    arrays = {each for each in graph.producer if each in graph.data and isinstance(values.get(each), np.ndarray)}
    while spoiled := [read for read in reads if read in arrays and is_spoiled(read)]:
        node = min((graph.producer[read] for read in spoiled), key=graph.position.__getitem__)
        reads = list(node.reads)
    return node


def _moved(before: Array, after: object) -> Array:
    """Mark the elements that differ by more than rounding."""
    if not isinstance(after, np.ndarray) or before.shape != after.shape:
        return np.zeros(before.shape, bool)
    if not holds_floats(before):
        return np.asarray(before != after)
    # Another batch size may choose other kernels, so this leaves room for rounding that gathers over many nodes.
    tolerance = max(1e-4, 4 * rounding_step(before.dtype))
    floor = tolerance * typical_magnitude(before)
    return np.asarray(~np.isclose(widened(after), widened(before), tolerance, floor, equal_nan=True))


def mixing_of(graph: Graph, node: Node) -> Mixing | None:
    """Say how a node mixes rows, as far as its operator tells."""
    if node.op in ("GRU", "LSTM", "RNN"):
        return "time"
    if is_training(graph, node):
        return "training"
    if node.op.startswith("DynamicQuantize"):
        return "scale"
    if node.op.startswith("Reduce") or node.op in ("Softmax", "LogSoftmax", "CumSum", "TopK", "ArgMax", "ArgMin"):
        return "axes"
    return "layout" if node.op in ("Reshape", "Transpose", "Flatten") else None
