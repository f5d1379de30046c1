"""Where a NaN or an infinity is born, and where float16 overflows though the CPU hides it."""

from collections.abc import Callable

import numpy as np

from onnxparity.causes.finding import finding_at
from onnxparity.findings import Finding
from onnxparity.graph.edit import in_float32
from onnxparity.graph.likeness import float_types
from onnxparity.graph.node import Node
from onnxparity.sides.run import GraphRun, Run
from onnxparity.sides.trace import trace
from onnxparity.tensors.values import Array, Value, flatten, float_range, holds_floats, is_float, widened
from onnxparity.wording import listing, quoted

_FLOAT16 = np.dtype(np.float16)
_LARGEST = float_range(_FLOAT16)[1]


def non_finite_outputs(run: Run) -> str | None:
    """A sentence on the outputs that are not finite. They are no fault in themselves: -inf may be a mask."""
    spoiled = [name for name, value in run.outputs.items() if _has(value, _is_odd)]
    if not spoiled:
        return None
    test, what = (
        (np.isnan, "a NaN") if any(_has(run.outputs[name], np.isnan) for name in spoiled) else (_is_odd, "an infinity")
    )
    spoiled = [name for name in spoiled if _has(run.outputs[name], test)]
    sentence = f"output {quoted(spoiled)} holds {what}"
    if not isinstance(run, GraphRun):
        return sentence
    name, values = run.names[spoiled[0]], run.glance.values
    # Followed back from the output, since one that is born earlier may be masked away and do no harm.
    while (node := run.graph.producer.get(name)) and (
        source := next((read for read in node.reads if _has(values.get(read), test)), None)
    ):
        name = source
    return f"{sentence}, born at {node}" if node else f'{sentence}, which comes from the input "{name}"'


def _is_odd(array: Array) -> Array:
    return ~np.isfinite(array)


def _has(value: Value, test: Callable[[Array], Array]) -> bool:
    return any(is_float(array.dtype) and test(widened(array)).any() for array in flatten({"": value}).values())


def float16_overflow(run: GraphRun, notes: list[str]) -> Finding | None:
    """Run the graph in float32, and look for values that the file's float16 cannot hold."""
    graph = run.graph
    if _FLOAT16 not in float_types(graph):
        return None
    feeds = {name: widened(value) if holds_floats(value) else value for name, value in run.feeds.items()}
    wide = trace(run.engine, in_float32(graph), feeds).values
    peaks = {
        name: _peak(value)
        for name, value in wide.items()
        if name in graph.producer and graph.dtypes.get(name) == _FLOAT16 and holds_floats(value)
    }
    overflowing: list[Node] = [graph.producer[name] for name in graph.producer if peaks.get(name, 0) > _LARGEST]
    if not overflowing:
        return None
    first = overflowing[0]
    peak = max(peaks.get(name, 0) for name in first.outputs)
    fact = f"The result of {first} reaches {peak:.3g}, and float16 overflows above {_LARGEST:.0f}."
    fix = f"keep {listing(overflowing)} and the nodes that read them in float32"
    if _has(list(run.outputs.values()), _is_odd) and not _has([wide.get(name) for name in run.names.values()], _is_odd):
        finding = finding_at("precision", f"{fact} In float32 the outputs are finite.", {run.role: [first]}, fix)
        finding.at_fault = run.role
        return finding
    notes.append(f"Warning: {fact} A CPU may hide that by computing in float32, and a GPU will not: {fix}.")
    return None


def _peak(array: Array) -> float:
    """The largest size, leaving out a mask of -65504 that the scores added to it take just past the limit."""
    finite = array[np.isfinite(array)]
    return float(np.abs(finite[(finite > 0) | (finite < -1.01 * _LARGEST)]).max(initial=0))
