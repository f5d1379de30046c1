"""A runtime in its worker, which runs any graph that it is given, and shows its inner values."""

import copy
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxparity import progress
from onnxparity.errors import RunError, UsageError
from onnxparity.graph import Constant, Graph, Node
from onnxparity.graph.precision import FLOAT16, as_written, narrowest_type
from onnxparity.graph.serialize import output_names, to_proto
from onnxparity.runtimes.ort import OnnxRuntime
from onnxparity.sides.parts import Call
from onnxparity.sides.workspace import Metered, Workspace
from onnxparity.system import remove
from onnxparity.tensors.values import DType, Values, rounding_step
from onnxparity.workers.host import interpreter_in_a_shell
from onnxparity.workers.process import MissingPackageError
from onnxparity.workers.runtime import Options, Runtime

HEAVY_BYTES = 1 << 28
_X86 = ("x86_64", "AMD64")
"""Its CPUs have no arithmetic in float16 that the runtimes use, so there is nothing to test."""
_FIRST_WINDOW = 32
"""The most values that the first run asks for: few, since their sizes are not known yet."""
_GROWTH = 4
"""Each run asks for up to this many times the values of the last. More could overshoot the memory budget further."""


class Engine:
    """A runtime with its options, in a worker of its own."""

    rounds_float16 = False
    """Whether it rewrites each graph so that every float16 result is rounded."""

    def __init__(self, runtime: Runtime, options: Options, workspace: Workspace) -> None:
        self.runtime = runtime
        self.options = options
        self.workspace = workspace
        factory = f"{type(runtime).__module__}:{type(runtime).__name__}"
        is_reusable = not _marks_its_process(options)
        self._worker = workspace.worker(factory, options.get("python"), options.get("host"), reusable=is_reusable)
        self._open: dict[str, object] = {}
        self._placements: dict[tuple[object, ...], dict[str, int]] = {}

    def with_options(self, **changes: str) -> "Engine":
        """The same worker under other options."""
        other = copy.copy(self)
        other.options = self.options | changes
        return other

    def in_new_worker(self) -> "Engine":
        return Engine(self.runtime, self.options, self.workspace).rounding_float16(self.rounds_float16)

    def rounding_float16(self, rounds: bool = True) -> "Engine":
        other = copy.copy(self)
        other.rounds_float16 = rounds
        return other

    def unoptimized(self) -> "Engine":
        """With optimizations off, as far as the runtime allows."""
        return self.with_options(**(self.runtime.as_written or {}))

    @property
    def is_ort_on_this_cpu(self) -> bool:
        """Whether it is ONNX Runtime on this machine's CPU, where a session for a small graph costs next to nothing."""
        return isinstance(self.runtime, OnnxRuntime) and not self.is_on_a_device

    @property
    def is_on_a_device(self) -> bool:
        """Whether it runs on anything but this machine's CPU."""
        return "host" in self.options or _is_accelerated(self.options)

    def as_it_computes(self, graph: Graph) -> Graph:
        """Mark a graph with the rounding that this runtime adds to what the file declares."""
        graph = replace(graph, computes_in_float16=True) if self.options.get("precision") == "float16" else graph
        is_local_x86 = not (self.is_on_a_device or "python" in self.options) and platform.machine() in _X86
        if is_local_x86 or narrowest_type(graph) != FLOAT16:
            return graph
        test = partial(self._sums_in_float16, np.dtype(np.float32) if graph.computes_in_float16 else FLOAT16)
        key = "sums in float16", type(self.runtime), graph.computes_in_float16, *self.options.items()
        return replace(graph, sums_in_float16=self.workspace.once(key, test))

    def _sums_in_float16(self, dtype: DType) -> bool:
        """Add up many positive terms. In float32 the sums are off only by their last rounding, half a step."""
        rng = np.random.default_rng(0)
        terms, weights = rng.uniform(0.5, 1, (8, 2048)).astype(FLOAT16), rng.uniform(0.5, 1, (2048, 8)).astype(FLOAT16)
        product = Graph(
            (Node.make("MatMul", "xw", "y"),), ("x",), ("y",), {"w": Constant.of(weights.astype(dtype))}, {"": 13}, 7
        )
        try:
            sums = self.run(product, {"x": terms.astype(dtype)})["y"]
        except (RunError, UsageError):  # which the model's own run meets again
            return False
        return bool(np.abs(sums / (terms.astype(float) @ weights.astype(float)) - 1).max() > 2 * rounding_step(FLOAT16))

    def placement(self, path: Path | None) -> dict[str, int]:
        """Say how many nodes of a file that has run are on each provider, if the runtime tells."""
        return self._placements.get((path, *self.options.items()), {})

    def computes_like(self, other: "Engine") -> bool:
        """Whether one node on one input is sure to give the same answer on both."""
        is_same_runtime = type(self.runtime) is type(other.runtime) and self.rounds_float16 == other.rounds_float16
        return is_same_runtime and self._kernel_options() == other._kernel_options()

    def _kernel_options(self) -> Options:
        return {key: value for key, value in self.unoptimized().options.items() if key != "disable"}

    def version(self) -> str:
        try:
            return self._call("version")
        except RunError as error:
            raise UsageError(f"the runtime does not start: {error}") from error

    def describe(self) -> str:
        where = [self.options[key] for key in ("provider", "device", "host") if key in self.options]
        return " on ".join([self.version(), *where])

    def passes(self, graph: Graph, feeds: Values) -> list[str]:
        with self._written(graph, feeds) as path:
            return self._call("passes", path=str(path), options=self.options)

    def output_shapes(self, path: Path) -> dict[str, list[int | None]]:
        return self._call("output_shapes", path=str(path), options=self.options)

    def as_onnx(self, path: Path) -> Path:
        """Have ONNX Runtime write the graph of a .ort file as a temporary ONNX model."""
        target = self.workspace.new_path(".onnx")
        self._call("write_as_onnx", path=str(path), target=str(target), options=self.options)
        return target

    def run_file(self, path: Path, feeds: Values, key: str) -> Values:
        """Run a model's file. Its session stays open for the next input under this key."""
        return self._call("run", partial(self._keep_open, path, key), key=key, feeds=feeds)

    def seconds(self, path: Path, samples: list[Values], key: str) -> float:
        """Time a file's runs in the worker, so that handing the values over does not count."""
        engine = self.with_options(**self.runtime.for_timing)
        return engine._call("seconds", partial(engine._keep_open, path, key), key=key, samples=samples)

    def _keep_open(self, path: Path, key: str) -> None:
        if self._open.get(key) != (self._worker.generation, path, self.options):
            self._open.pop(key, None)
            self._placements[path, *self.options.items()] = self._call(
                "open", key=key, path=str(path), options=self.options
            )
            self._open[key] = (self._worker.generation, path, self.options)

    def run_again(self, graph: Graph, path: Path, feeds: Values, key: str) -> Values:
        """Run a graph that `save` has written. Its session stays open under this key, unless memory is short."""
        if not self._is_heavy(graph):
            return self.run_file(path, feeds, key)
        results = self.with_options(**self.runtime.frugal).run_file(path, feeds, key)
        del self._open[key]
        self._call("close", key=key)
        return results

    def _is_heavy(self, graph: Graph) -> bool:
        return graph.weight_bytes > HEAVY_BYTES or self.workspace.mappings.is_tight

    def run(self, graph: Graph, feeds: Values) -> Values:
        (results,) = self.run_each(graph, [feeds])
        return results

    def run_each(self, graph: Graph, samples: Iterable[Values], path: Path | None = None) -> Iterator[Values]:
        """Run several inputs of one shape in one session. Run nothing else on this worker until the last is done.

        `path` is a file that holds the graph already.
        """
        names = {name: name for name in graph.outputs} if path else output_names(graph)
        is_heavy = self._is_heavy(graph)
        options = self.options | self.runtime.frugal if is_heavy else self.options
        opened_in: int | None = None

        def open_session(feeds: Values) -> None:
            nonlocal opened_in
            if opened_in != self._worker.generation:
                with nullcontext(path) if path else self._written(graph, feeds) as opened:
                    self._call("open", key="fragment", path=str(opened), options=options)
                opened_in = self._worker.generation

        for feeds in samples:
            taken = {name: feeds[name] for name in graph.inputs}
            results = self._call("run", partial(open_session, feeds), key="fragment", feeds=taken)
            yield picked(results, names)
        if is_heavy:
            self._call("close", key="fragment")

    def script(self, path: str, feeds: str, output: int) -> Call:
        """Code that runs a model on this engine, given expressions for its file and its feeds."""
        code = f"path = {path}\nfeeds = {feeds}\n{self.runtime.script(self.options)}\nresult = outputs[{output}]"
        python, host = self.options.get("python"), self.options.get("host")
        return Call(code, self.describe(), interpreter_in_a_shell(python) if host else python, path, host=host)

    def save(self, graph: Graph, feeds: Values) -> Path:
        path = self.workspace.new_path(".onnx")
        graph = as_written(graph) if self.rounds_float16 else graph
        path.write_bytes(to_proto(graph, feeds, self.workspace.place).SerializeToString())
        return path

    @contextmanager
    def _written(self, graph: Graph, feeds: Values) -> Iterator[Path]:
        path = self.save(graph, feeds)
        try:
            yield path
        finally:
            remove(path)

    def _call(self, method: str, prepare: Callable[[], None] = lambda: None, **arguments: Any) -> Any:
        try:
            return self._worker.call(method, 0, prepare, **arguments)
        except MissingPackageError as error:
            where = f" in the environment of {self.options['python']}" if "python" in self.options else ""
            where += f" on {self.options['host']}" if "host" in self.options else ""
            missing = f"it needs {error.package}, which is not installed{where}"
            raise UsageError(f"{missing}: {self.runtime.install}") from error


def _marks_its_process(options: Options) -> bool:
    """Whether something outlasts the sessions, so that the worker suits no other job.

    An operator library stays loaded. Of ONNX Runtime's settings, the first session fixes some for the process, such as
    flushing denormals. An accelerator's context keeps its memory, and its errors.
    """
    return "library" in options or "config" in options or _is_accelerated(options)


def _is_accelerated(options: Options) -> bool:
    on_cpu = all(options.get(key, "cpu").lower().startswith(("cpu", "wasm")) for key in ("provider", "device"))
    return "provider_library" in options or not on_cpu


def picked(results: Values, names: dict[str, str]) -> Values:
    if missing := [name for name, serialized in names.items() if serialized not in results]:
        raise RunError(f"the runtime did not return {missing[0]!r}")
    return {name: results[serialized] for name, serialized in names.items()}


@dataclass
class Trace:
    """The inner values of a run."""

    values: Values
    """The feeds too."""
    failures: dict[Node, RunError] = field(default_factory=dict)
    """The nodes that do not run by themselves, in order."""
    blocked: dict[str, Node] = field(default_factory=dict)
    """The values that could not be had, each with the failed node that is the reason."""


class Tensors:
    """The names of the values that can be fed into the middle of a graph; sequences and maps are computed again."""

    def __init__(self, values: Values) -> None:
        self._values = values

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and isinstance(dict.get(self._values, name), np.ndarray)


def trace(engine: Engine, graph: Graph, feeds: Values, *, apart: bool = False, past_failures: bool = False) -> Trace:
    """Run the graph as it is written, and give all its inner values.

    `apart` runs each node alone on a runtime that cannot be told to leave a graph as it is.
    `past_failures` goes round a failed node with the optimizer on, which may fuse that node away.
    """
    progress.say("reading inner values")
    tracer = _Tracer(engine, graph, Trace(Metered(feeds, engine.workspace.mappings)), past_failures)
    names = list(dict.fromkeys([*graph.inner_values, *(name for name in graph.outputs if name not in feeds)]))
    if apart and engine.runtime.as_written is None:
        for name in names:
            tracer.fetch([name])
    else:
        tracer.fetch_in_windows(names)
    return tracer.trace


@dataclass
class _Tracer:
    engine: Engine
    graph: Graph
    trace: Trace
    past_failures: bool

    def fetch_in_windows(self, names: Sequence[str]) -> None:
        """Fetch the values, as many to a run as fit the memory budget. Their sizes are known only as they come."""
        budget, largest, start, length = self.engine.workspace.window_bytes, 1, 0, _FIRST_WINDOW // _GROWTH
        known: Iterable[str] = list(self.trace.values)
        while start < len(names):
            largest = max([largest, *(getattr(self.trace.values.get(name), "nbytes", 0) for name in known)])
            length = max(min(length * _GROWTH, budget // largest), 1)
            self.fetch(known := names[start : start + length])
            start += length

    def fetch(self, names: Sequence[str]) -> None:
        """Halve the request until it runs, or is down to the one node that does not."""
        wanted = [name for name in names if not self._is_blocked(name)]
        if not wanted:
            return
        fragment = self.graph.cut(wanted, Tensors(self.trace.values))
        try:
            self.trace.values |= self.engine.unoptimized().run(fragment, self.trace.values)
        except RunError as error:
            if len(wanted) > 1:
                self.fetch(wanted[: len(wanted) // 2])
                self.fetch(wanted[len(wanted) // 2 :])
            elif fragment.nodes:
                self._fail(wanted[0], fragment, error)

    def _is_blocked(self, name: str) -> bool:
        node = self.graph.producer.get(name)
        reasons = [self.trace.blocked[read] for read in node.reads if read in self.trace.blocked] if node else []
        if reasons:
            self.trace.blocked[name] = reasons[0]
        return bool(reasons)

    def _fail(self, name: str, fragment: Graph, error: RunError) -> None:
        node = self._culprit(fragment)
        self.trace.failures.setdefault(node, error)
        if not (self.past_failures and self._fetch_fused(name)):
            self.trace.blocked[name] = node

    def _culprit(self, fragment: Graph) -> Node:
        """Find the node that fails. It may be one that works on constants alone, and so is run with its reader."""
        for node in fragment.nodes[:-1]:
            try:
                self.engine.unoptimized().run(fragment.cut(node.outputs), self.trace.values)
            except RunError:
                return node
        return fragment.nodes[-1]

    def _fetch_fused(self, name: str) -> bool:
        """Fetch a value with the optimizer on and nothing before it exposed, so it is fused as in the whole model."""
        whole = self.graph.cut([name])
        try:
            self.trace.values |= self.engine.run(whole, self.trace.values)
        except RunError:
            return False
        return True
