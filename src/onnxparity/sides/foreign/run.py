"""A foreign model's run as a graph of its own operators, so that it can be aligned with an ONNX graph."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx import helper

from onnxparity.graph import Constant, Graph, Node
from onnxparity.graph.node import BITS_KEY
from onnxparity.graph.trees import Ensemble, Trees
from onnxparity.once import kept, once
from onnxparity.sides.base import Levels, Run, Source, Trace, TracedRun, Weight
from onnxparity.sides.foreign.probes import Operator
from onnxparity.tensors.layout import turned, turns_between
from onnxparity.tensors.values import Array, Values, holds_floats

if TYPE_CHECKING:
    from onnxparity.localize.region import Region
    from onnxparity.sides.foreign.side import ForeignSide


class ForeignRun(Run):
    side: "ForeignSide"

    def traced(self, other: Run) -> "ForeignTrace | None":
        return None if self.failure else kept(self, "traced", lambda: self._traced_beside(other))

    def _traced_beside(self, other: Run) -> "ForeignTrace":
        # Of two foreign sides, the candidate takes the reference's layouts.
        leads = isinstance(other, ForeignRun) and self.role == "reference"
        lender = None if leads or (other.failure and not other.fragments) else other.traced(self)
        return ForeignTrace(self, lender.unfused_trace().values if lender else {})


class ForeignTrace(ForeignRun, TracedRun):
    """A foreign model's run with all its inner values, each in the layout that the other side has for it."""

    def __init__(self, run: ForeignRun, theirs: Values) -> None:
        Run.__init__(self, run.role, run.side, run.sample, run.inputs, run.names, run.feeds, run.outcome)
        side, self.names_nodes = run.side, not run.side.is_origin
        answer = side.ask("trace", feeds=side.as_fed(run.feeds), plan=side.plan)
        self._operators: dict[Node, Operator] = {}
        self.grids = {name: levels for name, levels in side.input_levels.items() if holds_floats(run.feeds[name])}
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
        dtypes = {name: each.dtype for name, each in self.values.items() if each.dtype != np.float64}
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

    def source_at_fault(self, region: "Region") -> Source | None:
        from onnxparity.sides.foreign.causes.conversion import blamed  # which stands on the layers above the sides

        return self.source_of(node) if (node := blamed(region)) else None

    @once
    def ensemble(self) -> Ensemble | None:
        if not (self.side.takes_tables and (found := self._in_the_last_step("ensemble"))):
            return None
        return Ensemble(Trees(**found["trees"]), found["features"], found["names"], found["settings"])

    def last_step(self, features: Array | None = None, without: str | None = None) -> Values:
        """Run an estimator's last step on other features, or without one of its settings."""
        return self.side.as_compared(
            self._in_the_last_step("finish", plan=self.side.plan, features=features, without=without)
        )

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
