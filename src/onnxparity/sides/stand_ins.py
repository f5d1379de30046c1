"""The same model run another way, as a side of its own."""

from onnxparity.sides.onnx_side import Engine, OnnxSide
from onnxparity.sides.runtimes import Runtime
from onnxparity.sides.runtimes.ort import OnnxRuntime
from onnxparity.sides.runtimes.reference import Reference
from onnxparity.sides.trace import trace
from onnxparity.sides.workspace import Workspace
from onnxparity.tensors.values import Values


class NodeByNode(OnnxSide):
    """For a runtime whose optimizer cannot be turned off: it finds nothing to fuse in a graph of one node."""

    def run(self, feeds: Values) -> Values:
        traced = trace(self.engine, self.graph, feeds, apart=True)
        for error in traced.failures.values():
            raise error
        return {name: traced.values[name] for name in self.graph.outputs}


def unoptimized_side(side: OnnxSide) -> OnnxSide:
    """In a worker of its own, so that both sessions stay open."""
    kind = NodeByNode if side.engine.runtime.as_written is None else OnnxSide
    return kind(side.name, side.model, side.path, side.engine.unoptimized().in_new_worker())


def on_another_runtime(side: OnnxSide) -> OnnxSide:
    """For a second opinion, from one of the two runtimes that are always installed."""
    runtime = Reference if isinstance(side.engine.runtime, OnnxRuntime) else OnnxRuntime
    return side.with_graph(side.graph).with_engine(built_in_engine(runtime, side.engine.workspace))


def built_in_engine(runtime: type[Runtime], workspace: Workspace) -> Engine:
    """The job's one worker for second opinions from this runtime, with its optimizations off."""
    return workspace.once(runtime.__name__, lambda: Engine(runtime(), {}, workspace).unoptimized())
