"""How near a float16 graph's values come to the limit of their type, which a CPU hides."""

from collections.abc import Iterable

import numpy as np

from onnxparity.causes.explanation import Explanation
from onnxparity.evidence.as_written import values_in_float32
from onnxparity.findings import Statement
from onnxparity.graph import Node
from onnxparity.graph.likeness import float_types
from onnxparity.graph.precision import FLOAT16
from onnxparity.report.statement import NodeName, Nodes, Text, say, statement
from onnxparity.sides.side import GraphRun
from onnxparity.tensors.values import Array, float_range, holds_floats, is_finite
from onnxparity.wording import listing

_LARGEST = float_range(FLOAT16)[1]


def float16_overflow(run: GraphRun, notes: list[str]) -> Explanation | None:
    """Run the graph in float32, and look for values that the file's float16 cannot hold."""
    peaks, is_finite_in_float32 = _peaks(run)
    if not (overflowing := [node for node, peak in peaks.items() if peak > _LARGEST]):
        return None
    first = overflowing[0]
    loss, advice = overflow(first, peaks[first], "float16", _LARGEST), keep_readers_wide(overflowing)
    if is_finite_in_float32 and not is_finite(run.outputs):
        return Explanation("precision", outputs_not_finite(loss), advice, {run.role: [first]}, run.role)
    notes.append(hidden_overflow(loss, advice))
    return None


def headroom(run: GraphRun, failing: list[str]) -> str:
    """Write a note on the scaled inputs that float16 does not bear, with the room that this run's input leaves."""
    node, peak = max(_peaks(run)[0].items(), key=lambda entry: entry[1], default=(None, 0))
    return _room_left(failing, node, peak, _LARGEST)


def _peaks(run: GraphRun) -> tuple[dict[Node, float], bool]:
    """Give the largest size of each float16 result in float32, and whether the outputs are then finite."""
    graph = run.graph
    if FLOAT16 not in float_types(graph):
        return {}, True
    wide = values_in_float32(run)
    peaks: dict[Node, float] = {}
    for name, node in graph.producer.items():
        if graph.dtypes.get(name) == FLOAT16 and holds_floats(value := wide.get(name)):
            peaks[node] = max(peaks.get(node, 0), _peak(value))
    return peaks, is_finite({name: wide.get(name) for name in run.names.values()})


def _peak(array: Array) -> float:
    """The largest size, leaving out a mask of -65504 that the scores added to it take just past the limit."""
    is_finite = np.isfinite(array)
    lowest, highest = (float(extreme(array, initial=0, where=is_finite)) for extreme in (np.min, np.max))
    return max(highest, -lowest if lowest < -1.01 * _LARGEST else 0)


# What the report says


@statement
def overflow(node: NodeName, value: float, dtype: str, limit: float) -> str:
    return f"The result of {node} reaches {value:.3g}, and {dtype} overflows above {limit:.5g}."


@statement
def underflow(node: NodeName, value: float, dtype: str, limit: float) -> str:
    return f"The result of {node} goes down to {value:.3g}, and {dtype} underflows below {limit:.2g}."


@statement
def outputs_not_finite(loss: Text) -> str:
    return f"{loss} In float32 the outputs are finite."


def keep_readers_wide(nodes: Nodes) -> str:
    return f"keep {listing(nodes)} and the nodes that read them in float32"


def hidden_overflow(shown: Statement, advice: str) -> str:
    return f"Warning: {say(shown)} A CPU may hide that by computing in float32, and a GPU will not: {advice}."


def _room_left(inputs: Iterable[str], node: "NodeName | None", peak: float, limit: float) -> str:
    told = f"Float16 does not bear {listing(inputs, 3)}, which the search tried."
    if not (node and peak):
        return told
    return f"{told} On your scale the largest value is {peak:.3g}, at {node}: {limit / peak:.3g} times below its limit."
