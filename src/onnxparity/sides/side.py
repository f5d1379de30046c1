"""A side and its run, and the one kind of side that can run any piece of itself: an ONNX model on a runtime.

A side never changes. All that the rest of the package knows of it are its parts, which are None where it lacks them:

- `onnx`: the side itself as an `OnnxSide`, which can run any piece of its graph. That allows replay.
- `precision`, `program`, `recording`, `table`, `classifier`, `layouts` and `batcher`: see `parts.py`.
- `folder`: it has a configuration, and perhaps a tokenizer.

Likewise, a method that a side cannot serve gives None. `Run.as_traced`, for one, shows a run's inner values.
"""

import logging
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Protocol, Self

import numpy as np

from onnxparity import progress
from onnxparity.errors import RunError, UsageError
from onnxparity.findings import Role
from onnxparity.graph import Graph, Node
from onnxparity.graph.edit import with_graph
from onnxparity.graph.likeness import origin
from onnxparity.graph.load import Model, load_model
from onnxparity.graph.quantization import in_qdq_form
from onnxparity.graph.trees import Ensemble
from onnxparity.graph.validity import Violation, violation_in
from onnxparity.once import kept, once
from onnxparity.runtimes.ort import OnnxRuntime
from onnxparity.runtimes.reference import Reference
from onnxparity.sides.engine import HEAVY_BYTES, Engine, Trace, picked, trace
from onnxparity.sides.folder import Folder
from onnxparity.sides.parts import (
    Batcher,
    Call,
    Classifier,
    Layouts,
    Levels,
    Playback,
    Program,
    Source,
    StatedPrecision,
    Table,
    Weight,
)
from onnxparity.sides.workspace import Workspace
from onnxparity.tensors.values import Array, DType, Spec, Value, Values, cast, is_float
from onnxparity.workers.runtime import Runtime

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Side(ABC):
    name: str
    """As the user would type it."""
    inputs: dict[str, Spec]
    outputs: dict[str, Spec]
    """Empty for a side that lists none, until `pair_up` has run it."""
    files: tuple[Path, ...] = ()
    """What it was read from, which no output may overwrite."""
    precision: StatedPrecision | None = None
    program: Program | None = None
    recording: Playback | None = None
    table: Table | None = None
    classifier: Classifier | None = None
    layouts: Layouts | None = None
    folder: Folder | None = None
    padded_ends: frozenset[str] = frozenset({"left", "right"})
    """Those at which it is meant to take padded text."""
    notes: tuple[str, ...] = ()
    """What the report should say of how it is run."""

    @property
    def onnx(self) -> "OnnxSide | None":
        return None

    @property
    def batcher(self) -> Batcher | None:
        return None

    @property
    def narrow(self) -> DType | None:
        return self.precision.narrow if self.precision else None

    @property
    def bits(self) -> int | None:
        return self.precision.bits if self.precision else None

    @property
    def declared_inputs(self) -> dict[str, Spec]:
        """The inputs that it lists by itself, and so the other side may go by."""
        return {} if self.program or self.recording else self.inputs

    @abstractmethod
    def run(self, feeds: Values) -> Values:
        """Run it exactly as its user would. Raises `RunError` if there is no answer."""

    def seconds(self, samples: list[Values]) -> float:
        """Time one run on each of these feeds. Raises `RunError` as a run does."""
        start = time.perf_counter()
        for feeds in samples:
            self.run(feeds)
        return time.perf_counter() - start

    @property
    def size(self) -> int | None:
        """The bytes of the files that would ship; None for a side that has none of its own."""
        has_own = self.files and not self.recording and all(file.suffix != ".py" for file in self.files)
        return sum(file.stat().st_size for file in self.files if file.is_file()) if has_own else None

    def feeds_from(self, sample: Values, inputs: dict[str, str]) -> Values:
        """Give a sample under its own names, which `inputs` has, and in its own types."""
        return {own: _typed(sample[name], self.inputs[own]) for name, own in inputs.items()}

    def run_as(self, role: Role, sample: Values, inputs: dict[str, str], names: dict[str, str]) -> "Run":
        """Run it on a sample, given its own names for the inputs and the compared outputs. A failure is kept too."""
        feeds = self.feeds_from(sample, inputs)
        return self.run_class()(role, self, sample, inputs, names, feeds, _attempt(self, feeds, names))

    def run_class(self) -> type["Run"]:
        """The kind of run that offers this side's capabilities."""
        return Run

    def version(self) -> str | None:
        """What runs it, for reports."""
        return None

    def after(self, earlier: Values) -> "Side | None":
        """The side as it is after a call on these feeds; None if it cannot remember."""
        return None

    def reseeded(self) -> "Side | None":
        """The side with other random numbers, if every run of it gets the same seed."""
        return None

    def with_draws(self, draws: Sequence[Sequence[Array]], feeds: Values) -> "Side | None":
        """The side with given numbers for each of its random operations in turn: normal ones, and uniform ones.

        None unless, on these feeds, it has just that many such operations, and nothing else in it is random.
        """
        return None

    def in_float16(self) -> "Side | None":
        """The side as if the user had declared `precision=float16`; None if it takes no such option."""
        return None

    def also_given(self, feeds: Values) -> "Side | None":
        """The side with optional inputs set that it does not list; None if it has no such inputs."""
        return None

    def next_step(self) -> "Side":
        """The side as it takes the steps of decoding after the first."""
        return self

    def script(self, run: "Run", output: str, text_of: Callable[[Values], str]) -> Call | None:
        """Code that repeats a run and picks one output. `text_of` stores feeds, and gives an expression for them."""
        return None

    def fitted_to(self, other: "Side", sample: Values | None) -> "Side":
        """The side with the inputs that suit the other side and the first sample, where it leaves them open."""
        return self

    def beside_answer(self, answer: Callable[[], Values | RunError]) -> "Side":
        """The side with the outputs that suit what the other side gives, where that takes more than names to tell."""
        return self

    def with_output_names(self, names: dict[str, str]) -> "Side":
        """The side with the other side's names for its nameless outputs."""
        return self

    def adopt(self, sample: Values) -> Values:
        """Give a user's sample under the names of `inputs`."""
        return sample


@dataclass(eq=False)
class Run:
    """One side's answer to one sample."""

    role: Role
    side: Side
    sample: Values
    inputs: dict[str, str]
    """The side's own name for each input that it takes."""
    names: dict[str, str]
    """The side's own name for each output that is compared."""
    feeds: Values
    """The sample, under the side's names and in its types."""
    outcome: Values | RunError
    overlay: Callable[[Values], Values] | None = None
    """What was done to the side's answer to give `outcome`, and must be done to a second one too."""

    @property
    def failure(self) -> RunError | None:
        return self.outcome if isinstance(self.outcome, RunError) else None

    @property
    def outputs(self) -> Values:
        """The compared outputs, under the reference's names. Raises the failure, if there was one."""
        if isinstance(self.outcome, RunError):
            raise self.outcome
        return self.outcome

    def compared(self, values: Values) -> Values:
        """Pick the compared outputs from values under the side's own names."""
        return {name: values[own] for name, own in self.names.items()}

    def overlaid(self, values: Values) -> Values:
        """Pick the compared outputs, and do to them what was done to the run's own."""
        return self.overlay(self.compared(values)) if self.overlay else self.compared(values)

    @once
    def second_outcome(self) -> Values | RunError:
        """Ask the side the same again."""
        again = _attempt(self.side, self.feeds, self.names)
        return self.overlay(again) if self.overlay and not isinstance(again, RunError) else again

    def rerun(self, sample: Values | None = None, side: Side | None = None) -> "Run":
        """Run again, on another sample or with another side of the same names."""
        return (side or self.side).run_as(self.role, self.sample if sample is None else sample, self.inputs, self.names)

    @property
    def onnx(self) -> "GraphRun | None":
        """The run as one whose graph can be cut up and run again."""
        return None

    def as_traced(self, other: "Run") -> "TracedRun | None":
        """Give the run as one that shows its inner values. `other` lends its dataflow to a side without a graph."""
        return None


class TracedRun(Run, ABC):
    """A run that can be looked into."""

    shared_names: frozenset[str] = frozenset()
    """Where its graph is the other side's, the values that it has of its own. They pair by name."""
    quantized_values: frozenset[str] = frozenset()
    """Those that one operation computes and puts on a grid. They are given as floats, like a dequantizer's result."""
    grids: Mapping[str, Levels] = {}
    """For a quantized file that is not ONNX, the grid of each value. These too are given as floats."""
    names_nodes = False
    """Whether findings list the nodes of its graph. A source is told by `source_of`."""

    @cached_property
    @abstractmethod
    def graph(self) -> Graph:
        """The dataflow of the compared outputs."""

    @abstractmethod
    def unfused_trace(self) -> Trace:
        """Get the inner values, with each node computed as it is written."""

    @cached_property
    def value_names(self) -> dict[str, str]:
        """The graph's name for each output that is compared."""
        return self.names

    def source_of(self, node: Node) -> Source | None:
        """Where in the program a node comes from."""
        return None

    def numbers_in(self, piece: Graph) -> list[float]:
        """The Python numbers that the program passes to a piece's operations."""
        return []

    def weights_of(self, piece: Graph) -> list[Weight]:
        """Get the weights that a piece computes with, in each form in which an exporter may store them."""
        return [
            Weight(name, piece.readers[name][0], constant.array())
            for name, constant in piece.used_constants.items()
            if is_float(constant.dtype) and name in piece.readers
        ]

    def ensemble(self) -> Ensemble | None:
        """Get the trees that it ends in, if it is an estimator that has some."""
        return None


def _attempt(side: Side, feeds: Values, names: dict[str, str]) -> Values | RunError:
    progress.check_deadline()
    try:
        values = side.run(feeds)
    except RunError as error:
        _log.debug("%s gives no answer: %s", side.name, error)
        return error
    return {name: values[own] for name, own in names.items()}


def _typed(value: Value, spec: Spec) -> Value:
    return cast(value, spec.dtype) if isinstance(value, np.ndarray) and spec.dtype is not None else value


class Shipped(Protocol):
    """The files of a folder, through which a side's own runs go."""

    @property
    def files(self) -> list["OnnxSide"]: ...

    def run(self, feeds: Values, run_file: Callable[["OnnxSide", Values], Values]) -> Values: ...


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OnnxSide(Side):
    model: Model
    graph: Graph
    engine: Engine
    path: Path | None
    """What the runtime opens; None once the graph is no longer the file's."""
    later: "OnnxSide | None" = None
    """The model for the steps of decoding after the first, if that is another."""
    is_assembled: bool = False
    """Whether its graph was put together from a folder's files, so that no one file could take its place."""
    shipped: Shipped | None = None
    """The files that an assembled side runs. Its graph then only serves to locate a fault, until it is edited."""
    session: str = "file"
    """The key under which the worker keeps the file open."""
    zipmaps: Mapping[str, Node] = field(default_factory=dict)
    """For each output whose scores are compared as a matrix, its ZipMap."""
    defaults: Values = field(default_factory=dict)
    """The file's own values for the inputs that a sample may leave out."""

    @classmethod
    def of(cls, name: str, model: Model, path: Path | None, engine: Engine) -> Self:
        graph, is_from_genai = engine.as_it_computes(model.graph), model.skeleton.producer_name == "onnxruntime-genai"
        return cls(
            name=name,
            inputs={own: graph.spec(own) for own in graph.inputs},
            outputs={own: graph.spec(own) for own in graph.outputs},
            files=model.files,
            padded_ends=frozenset({"right"}) if is_from_genai else cls.padded_ends,
            model=model,
            graph=graph,
            engine=engine,
            path=path,
        )

    def unzipped(self) -> Self:
        """This side with each ZipMap's scores as a matrix, as an estimator gives them."""
        makers = {name: self.graph.producer.get(origin(self.graph, name)[0]) for name in self.graph.outputs}
        zipmaps = {name: node for name, node in makers.items() if node and node.op == "ZipMap"}
        outputs = dict(
            (zipmaps[name].inputs[0], Spec(np.dtype(np.float32), (None, len(_classes(zipmaps[name])))))
            if name in zipmaps
            else (name, spec)
            for name, spec in self.outputs.items()
        )
        return replace(self, zipmaps={**self.zipmaps, **zipmaps}, outputs=outputs)

    @property
    def classes(self) -> list[str | int] | None:
        """The class of each column of those scores."""
        return next(map(_classes, self.zipmaps.values()), None)

    def _answers(self, results: Values) -> Values:
        """Pick the outputs from what the whole graph gives."""
        for name, node in self.zipmaps.items():
            classes, rows = _classes(node), results.pop(name)
            scores = np.array([[row[each] for each in classes] for row in rows], np.float32)
            results[node.inputs[0]] = scores.reshape(-1, len(classes))
        return picked(results, {name: name for name in self.outputs})

    def fitted_to(self, other: Side, sample: Values | None) -> Self:
        """Treat an input with a default as a weight, unless the sample or the other side has it."""
        names = {*(sample or ()), *other.inputs}
        if not (fed := {name: default.array() for name, default in self.model.defaults.items() if name in names}):
            return self
        model = self.model.with_fed(fed)
        inputs = {name: model.graph.spec(name) for name in model.graph.inputs}
        graph = self.engine.as_it_computes(model.graph)
        return replace(self, model=model, graph=graph, inputs=inputs, defaults=self.defaults | fed)

    def adopt(self, sample: Values) -> Values:
        return sample | {name: default for name, default in self.defaults.items() if name not in sample}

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
                engine.run_file(self.path, feeds, self.session) if self.path else engine.run(self.graph, feeds)
            )
        except UsageError as error:
            raise UsageError(f"{self.name}: {error}") from error

    def seconds(self, samples: list[Values]) -> float:
        if self.shipped:
            return super().seconds(samples)
        path = self.path or kept(self, "saved", lambda: self.engine.save(self.graph, {}))
        return self.engine.seconds(path, samples, f"timed {path}")

    @property
    def size(self) -> int:
        """Of a folder, only the graphs that are run count."""
        steps = filter(None, (self, self.later))
        graphs = [file for step in steps for file in (step.shipped.files if step.shipped else [step])]
        files = {file for each in graphs for file in each.model.files}
        is_saved = all(file.is_file() and file.parent != self.engine.workspace.folder for file in files)
        return sum(file.stat().st_size for file in files) if is_saved else self.graph.weight_bytes

    def run_class(self) -> type[Run]:
        return GraphRun

    @property
    def onnx(self) -> "OnnxSide":
        return self

    def script(self, run: Run, output: str, text_of: Callable[[Values], str]) -> Call:
        path = repr(str(self.file)) if self.file else f'str(HERE / "{run.role}.onnx")'
        index = list(self.outputs).index(output)
        call = self.engine.script(path, text_of(run.feeds), index)
        if node := self.zipmaps.get(self.graph.outputs[index]):
            as_matrix = f"result = [[row[key] for key in {_classes(node)!r}] for row in result]"
            return replace(call, code=f"{call.code}\n{as_matrix}")
        return call

    def run_once(self, engine: Engine, feeds: Values) -> Values:
        """Run it on another engine, while its own session stays open."""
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

    def in_float16(self) -> Self:
        side = self.with_options(precision="float16")
        return replace(side, graph=side.engine.as_it_computes(self.graph), later=self.later and self.later.in_float16())

    def placement(self) -> dict[str, int]:
        """Count the nodes that each provider has taken, once the side has run on a device."""
        total: Counter[str] = Counter()
        for file in self.shipped.files if self.shipped else [self]:
            total.update(self.engine.placement(file.path))
        return dict(total)

    def with_graph(self, graph: Graph) -> Self:
        """This side with an edited graph in place of its file."""
        inputs = {name: graph.spec(name) for name in self.inputs}
        outputs = {name: graph.spec(name) if name in graph.outputs else spec for name, spec in self.outputs.items()}
        return replace(self, graph=graph, inputs=inputs, outputs=outputs, path=None, shipped=None)

    def in_qdq_form(self) -> Self:
        """This side with its QOperator nodes spelled out for tracing and replay. Its own runs still use the file."""
        return replace(self, graph=in_qdq_form(self.graph), later=self.later and self.later.in_qdq_form())

    def reloaded(self, model: Model, graph: Graph) -> "OnnxSide":
        """This side with the file that `model` gives when it is saved with an edited graph."""
        self.engine.workspace.mappings.release()  # as loading a model is when the most memory is in use
        path = self.engine.workspace.staged(with_graph(model, graph))
        other = OnnxSide.of(self.name, load_model(path).with_fed(self.inputs), path, self.engine)
        return replace(other.unzipped() if self.zipmaps else other, folder=self.folder, later=self.later)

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
        return replace(self, session=key or uuid.uuid4().hex)

    def with_options(self, **options: str) -> Self:
        return self.with_engine(self.engine.with_options(**options))

    def with_engine(self, engine: Engine) -> Self:
        return replace(self, engine=engine)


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
    def onnx(self) -> "GraphRun":
        return self

    def as_traced(self, other: Run) -> "GraphRun":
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


@dataclass(frozen=True, eq=False)
class Fragment:
    """One side's piece of a graph, with the values that it is fed."""

    run: TracedRun
    graph: Graph
    feeds: Values

    @property
    def output(self) -> str:
        return self.graph.outputs[0]

    @property
    def can_run(self) -> bool:
        """Whether its side can run a piece by itself. A recorded call of a module cannot."""
        return self.run.onnx is not None

    @property
    def engine(self) -> Engine:
        assert self.run.onnx
        return self.run.onnx.engine

    def result(self, engine: Engine | None = None) -> Value | RunError:
        """Run the piece with optimizations off, and give its output or the runtime's error."""
        try:
            return (engine or self.engine).unoptimized().run(self.graph, self.feeds)[self.output]
        except RunError as error:
            return error

    def result_of(self, graph: Graph) -> Value | RunError:
        return self.edited(graph).result()

    def edited(self, graph: Graph) -> "Fragment":
        return replace(self, graph=graph)

    @once
    def trace(self) -> Trace:
        """Run the piece, and get its inner values."""
        return trace(self.engine, self.graph, self.feeds)


class NodeByNode(OnnxSide):
    """A side that runs each node alone, which leaves nothing to fuse for an optimizer that cannot be turned off."""

    def run(self, feeds: Values) -> Values:
        inner = trace(self.engine, self.graph, feeds, apart=True)
        for error in inner.failures.values():
            raise error
        return {name: inner.values[name] for name in self.graph.outputs}


def unoptimized_side(side: OnnxSide) -> OnnxSide:
    """Give the side with its optimizations off, in a worker of its own, so that both sessions stay open."""
    kind = NodeByNode if side.engine.runtime.as_written is None else OnnxSide
    plain = kind.of(side.name, side.model, side.path, side.engine.unoptimized().in_new_worker())
    return replace(plain, shipped=side.shipped)


def on_another_runtime(side: OnnxSide) -> OnnxSide:
    """Give the side on one of the two runtimes that are always installed, for a second opinion."""
    runtime = Reference if side.engine.is_ort_on_this_cpu else OnnxRuntime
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
