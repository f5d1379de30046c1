"""An ONNX model on a runtime: the one kind of side that can run any graph, and so show its inner values."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from onnxparity.errors import RunError, UsageError
from onnxparity.graph.load import Model, load_model
from onnxparity.graph.model import Graph
from onnxparity.graph.quantization import in_qdq_form
from onnxparity.graph.saving import with_graph
from onnxparity.graph.serialize import output_names, to_proto
from onnxparity.graph.validity import Violation, violation_in
from onnxparity.once import once
from onnxparity.sides.base import Side
from onnxparity.sides.process import MissingPackageError
from onnxparity.sides.runtimes import Options, Runtime
from onnxparity.sides.workspace import Workspace
from onnxparity.tensors.values import Values

_HEAVY_BYTES = 1 << 28


class Engine:
    """A runtime with its options, in a worker of its own."""

    def __init__(self, runtime: Runtime, options: Options, workspace: Workspace) -> None:
        self.runtime = runtime
        self.options = options
        self.workspace = workspace
        factory = f"{type(runtime).__module__}:{type(runtime).__name__}"
        self._worker = workspace.worker(factory, options.get("python"), reusable=not _marks_its_process(options))
        self._open: dict[str, object] = {}

    def with_options(self, **changes: str) -> "Engine":
        """The same worker under other options."""
        other = copy.copy(self)
        other.options = self.options | changes
        return other

    def in_new_worker(self) -> "Engine":
        return Engine(self.runtime, self.options, self.workspace)

    def unoptimized(self) -> "Engine":
        """With optimizations off, as far as the runtime allows."""
        return self.with_options(**(self.runtime.as_written or {}))

    def computes_like(self, other: "Engine") -> bool:
        """Whether one node on one input is sure to give the same answer on both."""
        return type(self.runtime) is type(other.runtime) and self._kernel_options() == other._kernel_options()

    def _kernel_options(self) -> Options:
        return {key: value for key, value in self.unoptimized().options.items() if key != "disable"}

    def version(self) -> str:
        try:
            return self._call("version")
        except RunError as error:
            raise UsageError(f"the runtime does not start: {error}") from error

    def describe(self) -> str:
        where = [self.options[key] for key in ("provider", "device") if key in self.options]
        return " on ".join([self.version(), *where])

    def passes(self, graph: Graph, feeds: Values) -> list[str]:
        with self._written(graph, feeds) as path:
            return self._call("passes", path=str(path), options=self.options)

    def run_file(self, path: Path, feeds: Values, key: str = "file") -> Values:
        """The session stays open for the next input under this key."""
        state = (self._worker.generation, path, self.options)
        if self._open.get(key) != state:
            self._open.pop(key, None)
            self._call("open", key=key, path=str(path), options=self.options)
            self._open[key] = state
        return self._call("run", key=key, feeds=feeds)

    def run(self, graph: Graph, feeds: Values) -> Values:
        (results,) = self.run_each(graph, [feeds])
        return results

    def run_each(self, graph: Graph, samples: Iterable[Values], path: Path | None = None) -> Iterator[Values]:
        """One session for several inputs of one shape. Run nothing else on this worker until it is exhausted.

        `path` is a file that holds the graph already.
        """
        names = {name: name for name in graph.outputs} if path else output_names(graph)
        is_heavy = graph.weight_bytes > _HEAVY_BYTES
        options = self.options | self.runtime.frugal if is_heavy else self.options
        for index, feeds in enumerate(samples):
            if index == 0:
                with nullcontext(path) if path else self._written(graph, feeds) as opened:
                    self._call("open", key="fragment", path=str(opened), options=options)
            results = self._call("run", key="fragment", feeds={name: feeds[name] for name in graph.inputs})
            yield _picked(results, names)
        if is_heavy:
            self._call("close", key="fragment")

    def save(self, graph: Graph, feeds: Values) -> Path:
        path = self.workspace.new_path(".onnx")
        path.write_bytes(to_proto(graph, feeds, self.workspace.place).SerializeToString())
        return path

    @contextmanager
    def _written(self, graph: Graph, feeds: Values) -> Iterator[Path]:
        path = self.save(graph, feeds)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def _call(self, method: str, **arguments: Any) -> Any:
        try:
            return self._worker.call(method, **arguments)
        except MissingPackageError as error:
            where = f" in the environment of {self.options['python']}" if "python" in self.options else ""
            raise UsageError(
                f"it needs {error.package}, which is not installed{where}: {self.runtime.install}"
            ) from error


def _marks_its_process(options: Options) -> bool:
    """Whether something outlasts the sessions, so that the worker suits no other job.

    An operator library stays loaded. Of ONNX Runtime's settings, the first session fixes some for the process, such as
    flushing denormals. An accelerator's context keeps its memory, and its errors.
    """
    on_cpu = all(options.get(key, "cpu").lower().startswith("cpu") for key in ("provider", "device"))
    return "library" in options or "config" in options or not on_cpu


def _picked(results: Values, names: dict[str, str]) -> Values:
    if missing := [name for name, serialized in names.items() if serialized not in results]:
        raise RunError(f"the runtime did not return {missing[0]!r}")
    return {name: results[serialized] for name, serialized in names.items()}


class OnnxSide(Side):
    def __init__(self, name: str, model: Model, path: Path | None, engine: Engine) -> None:
        self.name = name
        self.model = model
        self.graph = model.graph
        self.engine = engine
        self.files = model.files
        self.inputs = {name: model.graph.spec(name) for name in model.graph.inputs}
        self.outputs = {name: model.graph.spec(name) for name in model.graph.outputs}
        self.path = path
        """What the runtime opens; None once the graph is no longer the file's."""

    @property
    def file(self) -> Path | None:
        """The user's own file; None for a live model."""
        return self.files[0].absolute() if self.files[0].is_file() else None

    def run(self, feeds: Values) -> Values:
        try:
            if self.path is None:
                return self.engine.run(self.graph, feeds)
            return _picked(self.engine.run_file(self.path, feeds), {name: name for name in self.outputs})
        except UsageError as error:
            raise UsageError(f"{self.name}: {error}") from error

    def run_once(self, engine: Engine, feeds: Values) -> Values:
        """Under other options, while its own session stays open."""
        if self.path and self.graph.weight_bytes <= _HEAVY_BYTES:
            return _picked(engine.run_file(self.path, feeds, "other"), {name: name for name in self.outputs})
        (results,) = engine.run_each(self.graph, [feeds], self.path)
        return results

    def version(self) -> str:
        try:
            return self.engine.version()
        except UsageError as error:
            raise UsageError(f"{self.name}: {error}") from error

    def with_graph(self, graph: Graph) -> "OnnxSide":
        """This side with an edited graph in place of its file."""
        other = copy.copy(self)
        other.graph, other.path = graph, None
        return other

    def in_qdq_form(self) -> "OnnxSide":
        """This side with its QOperator nodes spelled out for tracing and replay. Its own runs still use the file."""
        other = copy.copy(self)
        other.graph = in_qdq_form(self.graph)
        return other

    def reloaded(self, model: Model, graph: Graph) -> "OnnxSide":
        """This side with the file that `model` gives when it is saved with an edited graph."""
        path = self.engine.workspace.staged(with_graph(model, graph))
        return OnnxSide(self.name, load_model(path), path, self.engine)

    @once
    def violation(self) -> Violation | None:
        """What the checker objects to in the file."""
        return violation_in(self.model.skeleton)

    def with_options(self, **options: str) -> "OnnxSide":
        return self.with_engine(self.engine.with_options(**options))

    def with_engine(self, engine: Engine, name: str | None = None) -> "OnnxSide":
        other = copy.copy(self)
        other.engine, other.name = engine, name or self.name
        return other
