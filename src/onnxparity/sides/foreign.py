"""A model of another framework, or a file for another runtime, as a side. It takes the other side's layout.

Its trace is a graph of its own operators, so that it can be aligned with an ONNX graph like any other.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from onnx import helper

from onnxparity.errors import RunError
from onnxparity.formats import format_of
from onnxparity.formats.probe import Operator, Plan
from onnxparity.graph import Constant, Graph, Node
from onnxparity.graph.model import BITS_KEY
from onnxparity.graph.trees import Ensemble, Trees
from onnxparity.once import kept, once
from onnxparity.sides.engine import Trace
from onnxparity.sides.parts import Call, Classifier, Layouts, Levels, Program, Source, StatedPrecision, Table, Weight
from onnxparity.sides.python.side import Connection, Origin
from onnxparity.sides.side import Run, Side, TracedRun
from onnxparity.tensors.layout import Turn, as_code, turn_between, turned, turned_shape, turns_between
from onnxparity.tensors.values import Array, Spec, Values, agreement, holds_floats, is_text


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ForeignSide(Side):
    precision: StatedPrecision
    layouts: Layouts
    connection: Connection
    origin: Origin | None
    format: str
    is_origin: bool
    """Whether ONNX files are made from it. Its operators are then places in the user's own code."""
    own_inputs: dict[str, Spec]
    """As it lists them, in its own layout."""
    plan: Plan = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, connection: Connection, description: dict[str, Any], origin: Origin | None) -> "ForeignSide":
        inputs = _specs(description["inputs"])
        table = Table(description["columns"], description["coded"]) if "columns" in description else None
        narrow = np.dtype(description["narrow"]) if description["narrow"] else None
        levels = {own: Levels(*each) for own, each in description["grids"].items()}
        return cls(
            name=name,
            inputs=inputs,
            outputs=_specs(description["outputs"]),
            files=(origin.file, *origin.other_files) if origin else (),
            precision=StatedPrecision(narrow, description["bits"], levels),
            program=Program(widest_float=8 if table else 0) if description["is_origin"] and not inputs else None,
            table=table,
            layouts=Layouts(description["puts_channels_last"]),
            notes=tuple(description["notes"]),
            connection=connection,
            origin=origin,
            format=description["format"],
            is_origin=description["is_origin"],
            own_inputs=inputs,
        )

    def ask(self, method: str, **arguments: Any) -> Any:
        """Make a request of its probe."""
        return self.connection.call(method, **arguments)

    def version(self) -> str:
        return self.ask("version")

    def run_class(self) -> type[Run]:
        return ForeignRun

    def fitted_to(self, other: Side, sample: Values | None) -> "ForeignSide":
        """Take the layout of the user's sample, or else the other side's. Without inputs of its own, take theirs."""
        theirs, given = other.declared_inputs, {name: Spec.of(value) for name, value in (sample or {}).items()}
        inputs = dict(self.own_inputs) or dict.fromkeys(theirs or given, Spec())
        turns: dict[str, tuple[Turn, ...]] = {}
        for specs in (theirs, given):
            for name, twin in _twins(self.own_inputs, specs).items():
                if turn := turn_between(twin, own := self.own_inputs[name]):
                    turns[name] = (turn,)
                    inputs[name] = replace(own, shape=turned_shape(own.shape or (), turn.inverse()))
        plan = self.ask(
            "plan",
            inputs=_declared(theirs or given),
            outputs=_declared({} if other.program or other.recording else other.outputs),
            classes=other.onnx.classes if other.onnx else None,
        )
        outputs = self.outputs or dict.fromkeys(plan.get("outputs", ()), Spec())
        is_classifier = plan.get("classes") and len(outputs) == 2
        classifier = Classifier("predict", plan["scores"], plan["classes"]) if is_classifier else None
        layouts = replace(self.layouts, inputs=turns)
        return replace(self, inputs=inputs, outputs=outputs, layouts=layouts, plan=plan, classifier=classifier)

    def beside_answer(self, answer: Callable[[], Values | RunError]) -> "ForeignSide":
        """Give a classifier's scores in the form that the other side has for them, whatever that declares."""
        if "scores" not in self.plan or isinstance(theirs := answer(), RunError):
            return self
        plan = self.ask("plan_beside", plan=self.plan, scores=list(filter(holds_floats, theirs.values())))
        notes = (*self.notes, RAW_SCORES) if plan["scores"] != self.plan["scores"] else self.notes
        classifier = self.classifier and replace(self.classifier, scores=plan["scores"])
        outputs = dict.fromkeys(plan["outputs"], Spec())
        return replace(self, plan=plan, outputs=outputs, classifier=classifier, notes=notes)

    def adopt(self, sample: Values) -> Values:
        """Take a lone array for a lone input, whatever name a converter has given that."""
        return dict(zip(self.inputs, sample.values(), strict=True)) if len(sample) == len(self.inputs) == 1 else sample

    def run(self, feeds: Values) -> Values:
        self.ask("open")
        outputs = self.ask("run", feeds=self.as_fed(feeds), plan=self.plan)
        if missing := [name for name in self.outputs if name not in outputs]:
            raise RunError(f'on this input it does not return "{missing[0]}"')
        return self.as_compared(outputs)

    def as_fed(self, feeds: Values) -> Values:
        """Put the inputs into its own layout."""
        return {name: turned(value, self.layouts.inputs.get(name, ())) for name, value in feeds.items()}

    def as_compared(self, outputs: Values) -> Values:
        """Put the outputs into the other side's layout."""
        return {name: turned(value, self.layouts.outputs.get(name, ())) for name, value in outputs.items()}

    def script(self, run: Run, output: str, text_of: Callable[[Values], str]) -> Call | None:
        if self.origin is None:  # a live object cannot be built again
            return None
        file = self.origin.file.absolute()
        lines = [f"path = {str(file)!r}", f"feeds = {text_of(run.feeds)}"]
        if self.origin.function:
            lines += [f"import runpy\n\nsys.path.insert(0, {str(file.parent)!r})"]
            lines += [f"model = runpy.run_path(path)[{self.origin.function!r}]()"]
        elif (format := format_of(file)) and format.loading:
            lines += [format.loading.format(backend=self.version().rpartition(" ")[2])]
        for name, turns in self.layouts.inputs.items():
            lines += [f"feeds[{name!r}] = {as_code(f'feeds[{name!r}]', turns)}"]
        result = as_code(f"outputs[{output!r}]", self.layouts.outputs.get(output, ()))
        lines += [self.ask("script", plan=self.plan), f"result = {result}"]
        return Call("\n".join(lines), self.version(), self.origin.python)


def _specs(declared: Mapping[str, list[Any]]) -> dict[str, Spec]:
    return {
        name: Spec(
            dtype and np.dtype(object if dtype in ("string", "str") else dtype), None if shape is None else tuple(shape)
        )
        for name, (dtype, shape) in declared.items()
    }


def _declared(specs: Mapping[str, Spec]) -> dict[str, list[Any]]:
    return {
        name: [
            None if spec.dtype is None else "string" if is_text(spec.dtype) else spec.dtype.name,
            spec.shape and [size if isinstance(size, int) else None for size in spec.shape],
        ]
        for name, spec in specs.items()
    }


def _twins(ours: Mapping[str, Spec], theirs: Mapping[str, Spec]) -> dict[str, Spec]:
    """Find each input among the others: by its name, or else as the first left that has its shape in some layout."""
    twins = {name: theirs[name] for name in ours if name in theirs}
    left = [spec for name, spec in theirs.items() if name not in twins]
    for name, own in ours.items():
        fitting = (
            each for each in left if turn_between(each, own) or agreement(each.shape or (), own.shape or ()) >= 0
        )
        if name not in twins and (twin := next(fitting, None)):
            twins[name] = left.pop(left.index(twin))
    return twins


class ForeignRun(Run):
    side: ForeignSide

    def as_traced(self, other: Run) -> "ForeignTrace | None":
        return None if self.failure else kept(self, "traced", lambda: self._traced_beside(other))

    def _traced_beside(self, other: Run) -> "ForeignTrace":
        # Of two foreign sides, the candidate takes the reference's layouts.
        leads = isinstance(other, ForeignRun) and self.role == "reference"
        lender = None if leads or (other.failure and not other.onnx) else other.as_traced(self)
        return ForeignTrace(self, lender.unfused_trace().values if lender else {})


class ForeignTrace(ForeignRun, TracedRun):
    """A foreign model's run with all its inner values, each in the layout that the other side has for it."""

    def __init__(self, run: ForeignRun, theirs: Values) -> None:
        Run.__init__(self, run.role, run.side, run.sample, run.inputs, run.names, run.feeds, run.outcome)
        side, self.names_nodes = run.side, not run.side.is_origin
        answer = side.ask("trace", feeds=side.as_fed(run.feeds), plan=side.plan)
        self._operators: dict[Node, Operator] = {}
        self.grids = {
            name: levels for name, levels in side.precision.input_levels.items() if holds_floats(run.feeds[name])
        }
        self.values = run.feeds | {name: levels.rounded(run.feeds[name]) for name, levels in self.grids.items()}
        shapes = defaultdict(set)
        for shape in {value.shape for value in dict.values(theirs) if isinstance(value, np.ndarray)}:
            shapes[tuple(sorted(size for size in shape if size != 1))].add(shape)

        latest = {name: name for name in run.feeds}
        for operator in (Operator(**each) for each in answer["operators"]):
            reads = [latest[name] for name in operator.reads if name in latest]
            for name in operator.outputs if reads else ():
                value, sources = answer["values"].get(name), reads
                views = (
                    [side.as_compared({name: value})[name]]
                    if name in side.outputs
                    else _views(value, shapes, side.layouts.may_be_channels_last)
                )
                # Each further layout is made from the one before, so that a cut at any of them ends a region.
                for index, view in enumerate(views):
                    own = latest[name] = f"{name}~{index}" if index else name
                    self._add(operator, sources, own, view)
                    self.grids |= {own: Levels(*answer["grids"][name])} if name in answer["grids"] else {}
                    sources = [own]

    def _add(self, operator: Operator, reads: list[str], name: str, value: Array | None) -> None:
        stored = [_marker(operator.narrow)] if operator.narrow else []
        proto = helper.make_node(operator.op, reads + stored, [name], operator.label, domain=self.side.format)
        node = Node(proto).marked(BITS_KEY, str(operator.bits)) if operator.bits else Node(proto)
        self._operators[node] = operator
        if value is not None:
            self.values[name] = value

    def unfused_trace(self) -> Trace:
        return Trace(self.values)

    @cached_property
    def graph(self) -> Graph:
        # An empty constant stands for an operator's narrow weights, and declares their type.
        types = {each.narrow for each in self._operators.values() if each.narrow}
        constants = {_marker(name): Constant.of(np.empty(0, name)) for name in types}
        # A source's float64 is no part of the function that a file should have.
        arrays = {name: each for name, each in self.values.items() if isinstance(each, np.ndarray)}
        dtypes = {name: each.dtype for name, each in arrays.items() if each.dtype != np.float64}
        outputs = tuple(self.names.values())
        return Graph(tuple(self._operators), tuple(self.feeds), outputs, constants, {}, 0, dtypes=dtypes).cut(outputs)

    def operators_in(self, nodes: Iterable[Node]) -> list[Operator]:
        return list({id(self._operators[node]): self._operators[node] for node in nodes}.values())

    def source_of(self, node: Node) -> Source | None:
        return Source(self._operators[node].label, node.op, None) if self.side.is_origin else None

    def numbers_in(self, piece: Graph) -> list[float]:
        return [number for each in self.operators_in(piece.nodes) for number in each.numbers]

    def weights_in(self, piece: Graph) -> list[Array]:
        labels = dict.fromkeys(each.label for each in self.operators_in(piece.nodes))
        return [array for label in labels for array in self.side.ask("weights", label=label)]

    def weights_of(self, piece: Graph) -> list[Weight]:
        if self.side.bits:  # its own are rounded too, on another grid
            return []
        readers = {self._operators[node].label: node for node in reversed(piece.nodes)}
        return [
            Weight(f"weight {index} of {label}", node, array)
            for label, node in readers.items()
            for index, array in enumerate(self.side.ask("weights", label=label))
            if holds_floats(array)
        ]

    @once
    def ensemble(self) -> Ensemble | None:
        if not (self.side.table and (found := self._in_the_last_step("ensemble"))):
            return None
        return Ensemble(Trees(**found["trees"]), found["features"], found["names"], self._last_step)

    def _last_step(self, features: Array) -> Values:
        """Run an estimator's last step on other features."""
        return self.side.as_compared(self._in_the_last_step("finish", plan=self.side.plan, features=features))

    def _in_the_last_step(self, method: str, **arguments: Any) -> Any:
        return self.side.ask(method, feeds=self.side.as_fed(self.feeds), **arguments)


def _marker(narrow: str) -> str:
    return f"weights in {narrow}"


def _views(
    value: Array | None, shapes: dict[tuple[int, ...], set[tuple[int, ...]]], moves_channels: bool
) -> Iterator[Array | None]:
    """Yield a value in each layout that gives it one of the other side's shapes, or else as it is."""
    if value is None or not holds_floats(value):
        yield value
        return
    like = sorted(shapes.get(tuple(sorted(size for size in value.shape if size != 1)), ()), key=len, reverse=True)
    layouts = [turns for shape in like for turns in turns_between(value.shape, shape, moves_channels=moves_channels)]
    yield from (np.ascontiguousarray(turned(value, turns)) if turns else value for turns in layouts or [()])


# What the report says

RAW_SCORES = (
    "The other side's scores are no probabilities, so they were compared with decision_function. "
    "If you expect probabilities, convert without raw_scores."
)
