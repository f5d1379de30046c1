"""A float16 graph as it is written. A CPU computes its nodes in float32, which hides what a GPU will do."""

from dataclasses import replace
from functools import partial

import numpy as np

from onnxparity.findings import Role
from onnxparity.graph import Node
from onnxparity.graph.edit import in_float32
from onnxparity.graph.precision import FLOAT16, has_float16, rounding_nodes
from onnxparity.runtimes.ort import OnnxRuntime
from onnxparity.sides.engine import trace
from onnxparity.sides.side import GraphRun, OnnxSide, built_in_engine
from onnxparity.sides.trial import Trial
from onnxparity.tensors.values import Value, Values, cast, holds_floats, widened


def as_written(trial: Trial, *, is_one_model: bool = False) -> Trial:
    """Run a trial again, with each side that computes in float16 rounding each result."""
    roles: list[Role] = ["candidate"] if is_one_model else ["reference", "candidate"]
    for run in (run for run in trial.graph_runs if run.role in roles and has_float16(run.side.graph)):
        key = "as written", run.role, run.side.graph, *run.engine.options.items()
        side = run.engine.workspace.once(key, partial(_written_side, run))
        again = run.rerun(side=side)
        if run.overlay and not again.failure:
            again = replace(again, outcome=run.overlay(again.outputs), overlay=run.overlay)
        trial = trial.with_run(again)
    return trial


def _written_side(run: GraphRun) -> OnnxSide:
    side, graph = run.side, run.side.graph
    if not graph.producer.keys() <= graph.dtypes.keys():  # as behind an operator that ONNX does not know
        types = {name: value.dtype for name, value in run.trace().values.items() if hasattr(value, "dtype")}
        graph = replace(graph, dtypes=types | dict(graph.dtypes))
    is_ort_on_a_cpu = side.engine.is_ort_on_this_cpu and not graph.sums_in_float16
    graph = replace(graph, sums_in_float16=False) if graph.sums_in_float16 else graph
    engine = side.engine if is_ort_on_a_cpu else built_in_engine(OnnxRuntime, side.engine.workspace)
    written = side.with_graph(graph).with_engine(engine.rounding_float16()).in_its_own_session(f"written {run.role}")
    return replace(written, path=written.engine.save(graph, {}))


def values_in_float32(run: GraphRun) -> Values:
    """Give the inner values that a run has when nothing in its graph is narrower than float32."""
    feeds = {name: widened(value) if holds_floats(value) else value for name, value in run.feeds.items()}
    return trace(run.engine.rounding_float16(False), in_float32(run.graph), feeds).values


def collisions(run: GraphRun) -> list[Node]:
    """List the nodes that give whole numbers which float16 cannot tell apart, such as ids above 2,048."""

    def collides(value: Value) -> bool:
        if not holds_floats(value) or (value != np.round(value)).any():
            return False
        rounded = cast(value, FLOAT16)
        return bool((np.isfinite(rounded) & (rounded != value) & (value > 0)).any())

    values = values_in_float32(run) if has_float16(run.side.graph) else {}
    return [node for node in rounding_nodes(run.graph) if collides(values.get(node.outputs[0]))]
