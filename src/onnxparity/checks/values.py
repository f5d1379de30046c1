"""Where a NaN or an infinity is born, and where float16 overflows though the CPU hides it."""

from collections.abc import Callable

import numpy as np

from onnxparity.causes.explanation import Explanation
from onnxparity.graph import Node
from onnxparity.graph.edit import in_float32
from onnxparity.graph.likeness import float_types
from onnxparity.report import advice, evidence, headlines, note
from onnxparity.sides.base import Run
from onnxparity.sides.onnx_side import GraphRun
from onnxparity.sides.trace import trace
from onnxparity.tensors.values import Array, Value, flatten, float_range, holds_floats, is_float, widened

_FLOAT16 = np.dtype(np.float16)
_LARGEST = float_range(_FLOAT16)[1]


def non_finite_outputs(run: Run) -> str | None:
    """Tell of the outputs that are not finite. They are no fault in themselves: -inf may be a mask."""
    spoiled = [name for name, value in run.outputs.items() if _has(value, _is_odd)]
    if not spoiled:
        return None
    is_nan = any(_has(run.outputs[name], np.isnan) for name in spoiled)
    test = np.isnan if is_nan else _is_odd
    spoiled = [name for name in spoiled if _has(run.outputs[name], test)]
    if not run.fragments:
        return headlines.not_finite(spoiled, is_nan)
    name, graph, values = run.names[spoiled[0]], run.fragments.graph, run.fragments.trace().values
    # Followed back from the output, since one that is born earlier may be masked away and do no harm.
    while (node := graph.producer.get(name)) and (
        source := next((read for read in node.reads if _has(values.get(read), test)), None)
    ):
        name = source
    return headlines.not_finite(spoiled, is_nan, node, name)


def _is_odd(array: Array) -> Array:
    return ~np.isfinite(array)


def _has(value: Value, test: Callable[[Array], Array]) -> bool:
    return any(is_float(array.dtype) and test(widened(array)).any() for array in flatten({"": value}).values())


def float16_overflow(run: GraphRun, notes: list[str]) -> Explanation | None:
    """Run the graph in float32, and look for values that the file's float16 cannot hold."""
    graph = run.graph
    if _FLOAT16 not in float_types(graph):
        return None
    feeds = {name: widened(value) if holds_floats(value) else value for name, value in run.feeds.items()}
    wide = trace(run.engine, in_float32(graph), feeds).values
    narrow = [name for name in graph.producer if graph.dtypes.get(name) == _FLOAT16]
    peaks = {name: _peak(wide[name]) for name in narrow if holds_floats(wide.get(name))}
    overflowing: list[Node] = [graph.producer[name] for name in graph.producer if peaks.get(name, 0) > _LARGEST]
    if not overflowing:
        return None
    first = overflowing[0]
    peak = max(peaks.get(name, 0) for name in first.outputs)
    loss, fix = evidence.overflow(first, peak, "float16", _LARGEST), advice.keep_readers_wide(overflowing)
    if _has(list(run.outputs.values()), _is_odd) and not _has([wide.get(name) for name in run.names.values()], _is_odd):
        return Explanation("precision", evidence.outputs_not_finite(loss), fix, {run.role: [first]}, run.role)
    notes.append(note.hidden_overflow(loss, fix))
    return None


def _peak(array: Array) -> float:
    """The largest size, leaving out a mask of -65504 that the scores added to it take just past the limit."""
    is_finite = np.isfinite(array)
    lowest, highest = (float(extreme(array, initial=0, where=is_finite)) for extreme in (np.min, np.max))
    return max(highest, -lowest if lowest < -1.01 * _LARGEST else 0)
