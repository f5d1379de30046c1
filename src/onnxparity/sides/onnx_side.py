"""An ONNX model on a runtime: the one kind of side that can run any graph, and so show its inner values."""

import copy
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from onnxparity.errors import RunError, UsageError
from onnxparity.graph import Graph, Node
from onnxparity.graph.likeness import origin
from onnxparity.graph.load import Model, load_model
from onnxparity.graph.quantization import in_qdq_form
from onnxparity.graph.saving import with_graph
from onnxparity.graph.validity import Violation, violation_in
from onnxparity.once import kept, once
from onnxparity.sides.base import Call, Run, Side, Trace, TracedRun
from onnxparity.sides.engine import HEAVY_BYTES, Engine, picked
from onnxparity.sides.runtimes import Runtime
from onnxparity.sides.runtimes.ort import OnnxRuntime
from onnxparity.sides.runtimes.reference import Reference
from onnxparity.sides.trace import trace
from onnxparity.sides.workspace import Workspace
from onnxparity.tensors.values import Spec, Values

if TYPE_CHECKING:
    from onnxparity.sides.pretrained.shipped import Shipped


class OnnxSide(Side):
    later: "OnnxSide | None" = None
    """The model for the steps of decoding after the first, if that is another."""
    is_assembled = False
    """Whether its graph was put together from a folder's files, so that no one file could take its place."""
    shipped: "Shipped | None" = None
    """Those files. Its own runs go through them, and its graph only serves to locate a fault, until it is edited."""
    _session = "file"
    """The key under which the worker keeps the file open."""

    def __init__(self, name: str, model: Model, path: Path | None, engine: Engine) -> None:
        self.name = name
        self.engine = engine
        self.files = model.files
        self.pads_left = model.skeleton.producer_name != "onnxruntime-genai"
        self._zipmaps: dict[str, Node] = {}
        """For each output whose scores are compared as a matrix, its ZipMap."""
        self._take(model)
        self._defaults: Values = {}
        self.path = path
        """What the runtime opens; None once the graph is no longer the file's."""

    def _take(self, model: Model) -> None:
        self.model, self.graph = model, model.graph
        self.inputs = {name: model.graph.spec(name) for name in model.graph.inputs}
        self.outputs = {name: model.graph.spec(name) for name in model.graph.outputs}
        if self._zipmaps:
            self.unzip()

    def unzip(self) -> list[str | int] | None:
        """Give a ZipMap's scores as a matrix from now on, as an estimator does. Gives the class of each column."""
        makers = [self.graph.producer.get(origin(self.graph, name)[0]) for name in self.graph.outputs]
        zipped = {
            name: node for name, node in zip(self.graph.outputs, makers, strict=True) if node and node.op == "ZipMap"
        }
        self._zipmaps |= zipped
        self.outputs = dict(
            (zipped[name].inputs[0], Spec(np.dtype(np.float32), (None, len(_classes(zipped[name])))))
            if name in zipped
            else (name, spec)
            for name, spec in self.outputs.items()
        )
        return next(map(_classes, zipped.values()), None)

    def _answers(self, results: Values) -> Values:
        """Pick the outputs from what the whole graph gives."""
        for name, node in self._zipmaps.items():
            classes, rows = _classes(node), results.pop(name)
            scores = np.array([[row[each] for each in classes] for row in rows], np.float32)
            results[node.inputs[0]] = scores.reshape(-1, len(classes))
        return picked(results, {name: name for name in self.outputs})

    def meet(self, other: Side, sample: Values | None) -> None:
        """Treat an input with a default as a weight, unless the sample or the other side has it."""
        names = {*(sample or ()), *other.inputs}
        if fed := {name: default.array() for name, default in self.model.defaults.items() if name in names}:
            self._defaults |= fed
            self._take(self.model.with_fed(fed))

    def adopt(self, sample: Values) -> Values:
        return sample | {name: default for name, default in self._defaults.items() if name not in sample}

    @property
    def file(self) -> Path | None:
        """The user's own file; None for a live model."""
        return self.files[0].absolute() if self.files[0].is_file() else None

    def run(self, feeds: Values) -> Values:
        if self.shipped:
            return self._answers(self.shipped.run(feeds, lambda file, own: file.with_engine(self.engine).run(own)))
        try:
            engine = self.engine
            return self._answers(
                engine.run_file(self.path, feeds, self._session) if self.path else engine.run(self.graph, feeds)
            )
        except UsageError as error:
            raise UsageError(f"{self.name}: {error}") from error

    def run_class(self) -> type[Run]:
        return GraphRun

    @property
    def fragments(self) -> "OnnxSide":
        return self

    def script(self, run: Run, output: str, text_of: Callable[[Values], str]) -> Call:
        path = repr(str(self.file)) if self.file else f'str(HERE / "{run.role}.onnx")'
        index = list(self.outputs).index(output)
        call = self.engine.script(path, text_of(run.feeds), index)
        if node := self._zipmaps.get(self.graph.outputs[index]):
            as_matrix = f"result = [[row[key] for key in {_classes(node)!r}] for row in result]"
            return replace(call, code=f"{call.code}\n{as_matrix}")
        return call

    def run_once(self, engine: Engine, feeds: Values) -> Values:
        """Under other options, while its own session stays open."""
        if self.shipped:
            return self._answers(self.shipped.run(feeds, lambda file, own: file.run_once(engine, own)))
        if self.path and self.graph.weight_bytes <= HEAVY_BYTES:
            return self._answers(engine.run_file(self.path, feeds, "other"))
        (results,) = engine.run_each(self.graph, [feeds], self.path)
        return self._answers(results)

    def version(self) -> str:
        try:
            return self.engine.version()
        except UsageError as error:
            raise UsageError(f"{self.name}: {error}") from error

    def with_graph(self, graph: Graph) -> "OnnxSide":
        """This side with an edited graph in place of its file."""
        other = copy.copy(self)
        other.graph, other.path, other.shipped = graph, None, None
        other.inputs = {name: graph.spec(name) for name in self.inputs}
        other.outputs = {
            name: graph.spec(name) if name in graph.outputs else spec for name, spec in self.outputs.items()
        }
        return other

    def in_qdq_form(self) -> "OnnxSide":
        """This side with its QOperator nodes spelled out for tracing and replay. Its own runs still use the file."""
        other = copy.copy(self)
        other.graph, other.later = in_qdq_form(self.graph), self.later and self.later.in_qdq_form()
        return other

    def reloaded(self, model: Model, graph: Graph) -> "OnnxSide":
        """This side with the file that `model` gives when it is saved with an edited graph."""
        self.engine.workspace.mappings.release()  # as loading a model is when the most memory is in use
        path = self.engine.workspace.staged(with_graph(model, graph))
        other = OnnxSide(self.name, load_model(path).with_fed(self.inputs), path, self.engine)
        other.folder, other.later = self.folder, self.later
        if self._zipmaps:
            other.unzip()
        return other

    def next_step(self) -> "OnnxSide":
        return self.later.with_engine(self.engine) if self.later else self

    @once
    def violation(self) -> Violation | None:
        """What the checker objects to in the file or, if its graph was put together, in one of the files."""
        if not self.shipped:
            return violation_in(self.model.skeleton)
        found = filter(None, (file.violation() for file in self.shipped.files))
        return min(found, key=lambda violation: bool(violation.harmless), default=None)

    def in_its_own_session(self, key: str | None = None) -> "OnnxSide":
        """This side, open in the worker beside the one that it was made from."""
        other = copy.copy(self)
        other._session = key or uuid.uuid4().hex
        return other

    def with_options(self, **options: str) -> "OnnxSide":
        return self.with_engine(self.engine.with_options(**options))

    def with_engine(self, engine: Engine, name: str | None = None) -> "OnnxSide":
        other = copy.copy(self)
        other.engine, other.name = engine, name or self.name
        return other


def _classes(zipmap: Node) -> list[str | int]:
    texts = [each.decode(errors="replace") for each in zipmap.attributes.get("classlabels_strings", ())]
    return [*texts, *zipmap.attributes.get("classlabels_int64s", ())]


class GraphRun(TracedRun):
    """A run whose graph can be cut up and run again."""

    side: OnnxSide
    names_nodes = True

    @property
    def engine(self) -> Engine:
        return self.side.engine

    @property
    def fragments(self) -> "GraphRun":
        return self

    def traced(self, other: Run) -> "GraphRun":
        return self

    @cached_property
    def graph(self) -> Graph:
        whole, outputs = self.side.graph, tuple(self.names.values())
        return kept(whole, f"cut {outputs}", partial(whole.cut, outputs))

    @once
    def trace(self) -> Trace:
        """Get the inner values from one run. A runtime that always optimizes may have fused their nodes."""
        return trace(self.engine, self.graph, self.feeds)

    @once
    def unfused_trace(self) -> Trace:
        is_fused = self.engine.runtime.as_written is None
        return trace(self.engine, self.graph, self.feeds, apart=True) if is_fused else self.trace()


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
    plain = kind(side.name, side.model, side.path, side.engine.unoptimized().in_new_worker())
    plain.shipped = side.shipped
    return plain


def on_another_runtime(side: OnnxSide) -> OnnxSide:
    """For a second opinion, from one of the two runtimes that are always installed."""
    runtime = Reference if isinstance(side.engine.runtime, OnnxRuntime) else OnnxRuntime
    return side.with_graph(side.graph).with_engine(built_in_engine(runtime, side.engine.workspace))


def outputs_as_loaded(side: OnnxSide) -> dict[str, Spec]:
    """The outputs, with each size that ONNX Runtime fixes by inference or by folding constants."""
    workspace, outputs = side.engine.workspace, dict(side.outputs)
    if side.path is None:
        return outputs
    ask = partial(built_in_engine(OnnxRuntime, workspace).with_options(opt="basic").output_shapes, side.path)
    with suppress(RunError, UsageError):  # why it does not load is for the other checks to say
        shapes = workspace.once(("output shapes", side.path), ask)
        # A tensor of unknown rank has no sizes either.
        outputs |= {name: replace(outputs[name], shape=tuple(sizes)) for name, sizes in shapes.items() if sizes}
    return outputs


def built_in_engine(runtime: type[Runtime], workspace: Workspace) -> Engine:
    """The job's one worker for second opinions from this runtime, with its optimizations off."""
    return workspace.once(runtime.__name__, lambda: Engine(runtime(), {}, workspace).unoptimized())
