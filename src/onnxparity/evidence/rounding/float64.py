"""A graph evaluated in float64, which tells how far a float32 result is from the true one."""

import numpy as np

from onnxparity import progress
from onnxparity.errors import RunError
from onnxparity.graph import Graph
from onnxparity.graph.edit import widened_to
from onnxparity.runtimes.ort import OnnxRuntime
from onnxparity.runtimes.reference import Reference
from onnxparity.sides.engine import Engine, Tensors
from onnxparity.sides.side import built_in_engine
from onnxparity.tensors.values import DType, Values, cast, holds_floats

_FLOAT64 = np.dtype(np.float64)


def in_float64(engine: Engine, graph: Graph, values: Values) -> Values | None:
    """Compute the graph's outputs in float64; None if a node runs nowhere. `values` has its inputs, and all types.

    No runtime has float64 kernels for all operators. So each node goes to the first that takes it, and one that
    none takes stays on `engine` in its own types.
    """
    progress.say("running in float64")
    engines = [built_in_engine(runtime, engine.workspace) for runtime in (OnnxRuntime, Reference)]
    wide = widened_to(graph, _FLOAT64)
    known = {name: _typed(values[name], _FLOAT64) for name in graph.inputs}
    last_read = {name: node for node in graph.nodes for name in node.reads}
    for node in graph.nodes:
        wanted = [name for name in node.outputs if name in graph.outputs or name in Tensors(values)]
        if not wanted:
            continue
        narrow = graph.cut(wanted, Tensors(known))
        feeds = {name: _typed(known[name], getattr(values[name], "dtype", None)) for name in narrow.inputs}
        # Only ONNX's own operators have float64 kernels, and an attempt costs a session.
        able = engines if graph.schema(node) else ()
        attempts = [*((each, wide.cut(wanted, Tensors(known)), known) for each in able), (engine, narrow, feeds)]
        if (results := next(filter(None, (_results(*attempt) for attempt in attempts)), None)) is None:
            return None
        known |= {name: _typed(value, _FLOAT64) for name, value in results.items()}
        for name in set(node.reads) - {*graph.inputs, *graph.outputs}:
            if last_read[name] is node:
                known.pop(name, None)
    return {name: known[name] if name in known else values[name] for name in graph.outputs}


def _results(engine: Engine, graph: Graph, feeds: Values) -> Values | None:
    try:
        return engine.unoptimized().run(graph, feeds)
    except RunError:
        return None


def _typed(value: object, dtype: DType | None) -> object:
    return cast(value, dtype) if holds_floats(value) and dtype is not None else value
