"""Walking the subject's graph and pairing its values with the base's, whatever was fused, folded or renamed.

A node with a twin is paired without being run. Any other is run on the base's values, and its output is
looked for among them. An output that is not found is *pending*: it may lie inside a rewritten region, and
then a later value is found again. If none is for long, there is a fault, and one pending value must be
repaired: the one which, replaced by a value of the base, lets the nodes after it pair up again.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, product

import numpy as np

from onnxparity.errors import RunError
from onnxparity.graph.likeness import Likeness, only_retypes, origin
from onnxparity.graph.model import Graph
from onnxparity.graph.node import Node
from onnxparity.locate.links import Basis, Cuts, Link, Links, can_feed
from onnxparity.locate.lookalikes import Lookalikes, distance
from onnxparity.locate.twins import Twins
from onnxparity.noise.coarseness import is_quantized_alone, narrowest_type, quantized_nodes
from onnxparity.tensors.values import DType, Value, Values, cast, holds_floats, is_float, rounding_step, same_bits
from onnxparity.trial.run import GraphRun, TracedRun

_PATIENCE = 14
"""How long a chain of pending values may grow before a fault is assumed. Rewrites that undo each other,
such as a scale moved across a MatMul, must end within it."""
_PROOF = 3
"""How many values must pair up after a repair to bear it out."""
_MOST_MISSES = 6
_MOST_GUESSES = 12
_CLOSE = 0.05
_QUANTIZED_MATCH = 0.25


@dataclass
class _State:
    links: Links
    pending: Values = field(default_factory=dict)
    """None for a value whose node failed."""
    depth: dict[str, int] = field(default_factory=dict)

    def repaired(self, name: str, link: Link, stale: set[str]) -> "_State":
        pending = {other: value for other, value in self.pending.items() if other not in stale}
        return _State(Links(self.links | {name: link}), pending, {other: self.depth[other] for other in pending})


def align(base: TracedRun, subject: GraphRun) -> Links:
    return _Aligner(base, subject).walk()


class _Aligner:
    def __init__(self, base: TracedRun, subject: GraphRun) -> None:
        self.base, self.subject = base.graph, subject.graph
        self.values = base.trace.values
        self.engine = subject.engine.as_written()
        self.feeds = subject.feeds
        self.twins = Twins(self.base, self.subject)
        originals = [name for name in self.values if name in self.base.data and origin(self.base, name)[0] == name]
        self.lookalikes = Lookalikes(self.values, originals)
        self.goals = {
            origin(self.subject, own)[0]: origin(self.base, base.value_names[name])[0]
            for name, own in subject.names.items()
            if name in base.value_names
        }
        """For each output of the subject, the one of the base that it must match."""
        self.quantized_alone = is_quantized_alone(self.subject, self.base)
        self.tolerance = max(2e-5, 4 * max(rounding_step(narrowest_type(graph)) for graph in (self.base, self.subject)))
        self.tried: set[str] = set()
        self.state = _State(Links())
        for name, own in subject.inputs.items():
            if name in base.inputs:
                dtype = getattr(subject.feeds[own], "dtype", None)
                self.state.links[own] = Link(base.inputs[name], dtype, Basis.SAME, is_cut=True)

    def walk(self) -> Links:
        index = 0
        while index < len(self.subject.nodes):
            node = self.subject.nodes[index]
            self.visit(node, self.state)
            stuck = [name for name in node.outputs if name in self.state.pending and self.is_overdue(name)]
            repaired = next(filter(None, map(self.repair, stuck)), None)
            index = self.subject.place_of(repaired) if repaired else index + 1
        return self.state.links

    def is_overdue(self, name: str) -> bool:
        return name in self.goals or self.state.depth[name] % _PATIENCE == 0

    def visit(self, node: Node, state: _State) -> None:
        used = self.subject.readers
        outputs = [
            name
            for name in node.outputs
            if (name in used or name in self.subject.outputs) and name in self.subject.variable
        ]
        open_outputs = [name for name in outputs if name not in state.links and name not in state.pending]
        if not open_outputs or only_retypes(self.subject, node):
            return
        if found := self.twins.twin(node, state.links.partner):
            self.link_twins(node, *found, open_outputs, state)
        # Values that come from shapes alone are too alike to be told apart, so they are run with their readers.
        if unlinked := [name for name in open_outputs if name not in state.links and name in self.subject.data]:
            self.link_by_value(node, unlinked, state)

    def link_twins(self, node: Node, twin: Node, likeness: Likeness, names: list[str], state: _State) -> None:
        sources = [state.links[origin(self.subject, name)[0]] for name in node.reads if name in self.subject.variable]
        retyped = {
            self.values[link.base].dtype: link.dtype
            for link in sources
            if holds_floats(self.values.get(link.base)) and link.dtype != self.values[link.base].dtype
        }
        trusted = (
            likeness is Likeness.SAME
            and not retyped
            and all(link.is_cut or link.basis is Basis.SAME for link in sources)
        )
        for name, theirs in zip(node.proto.output, twin.proto.output, strict=False):
            if name in names and theirs in self.values:
                dtype = getattr(self.values[theirs], "dtype", None)
                inferred = self.subject.dtypes.get(name)
                link = self.link(theirs, retyped.get(dtype, dtype) if inferred is None else inferred, Basis.ALIKE)
                state.links[name] = Link(theirs, dtype, Basis.SAME, link.is_cut) if trusted else link

    def link_by_value(self, node: Node, names: list[str], state: _State) -> None:
        fragment = self.subject.cut(names, Cuts(state.links, state.pending))
        results = self.evaluate(fragment, state)
        tolerance = _QUANTIZED_MATCH if self.quantized_alone and self.is_quantized(names, state) else self.tolerance
        edited = {
            name
            for peer in self.twins.neighbours(node, state.links.partner)
            if peer.op == node.op
            for name in peer.outputs
        }
        for name in names:
            nearest = self.lookalikes.nearest(results.get(name), max(tolerance, _CLOSE))
            # The same operator on the same values may be a little off and still be the counterpart.
            matches = [other for other, gap in nearest.items() if gap <= tolerance or other in edited]
            if name not in self.goals and tolerance != _QUANTIZED_MATCH:
                # Nodes that only give an earlier value back may be meant to do more, so they stay pending.
                matches = [other for other in matches if other not in state.links.taken]
            if matches:
                state.links[name] = self.link(
                    self.likeliest(name, matches, edited, fragment, state), results[name].dtype, Basis.VALUE
                )
            else:
                state.pending[name] = results.get(name)
                state.depth[name] = 1 + max(
                    (state.depth.get(origin(self.subject, read)[0], 0) for read in node.reads), default=0
                )

    def evaluate(self, fragment: Graph, state: _State) -> Values:
        if any(name in state.pending and state.pending[name] is None for name in fragment.readers):
            return {}
        try:
            return self.engine.run(
                fragment, state.links.feeds(fragment.inputs, self.values, self.feeds | state.pending)
            )
        except RunError:
            return {}

    def is_quantized(self, names: list[str], state: _State) -> bool:
        return quantized_nodes(self.subject.cut(names, Cuts(state.links))) > 0

    def likeliest(self, name: str, matches: list[str], edited: set[str], fragment: Graph, state: _State) -> str:
        """Among equal values, the one that stands where the subject's does."""
        start = max(
            (self.base.place_of(state.links[source].base) for source in fragment.inputs if source in state.links),
            default=-1,
        )
        return min(
            matches,
            key=lambda other: (
                other != self.goals.get(name),
                other not in edited,
                self.base.place_of(other) <= start,
                abs(self.base.place_of(other) - start),
            ),
        )

    def link(self, theirs: str, dtype: DType | None, basis: Basis) -> Link:
        return Link(theirs, dtype, basis, can_feed(self.values.get(theirs), dtype))

    def repair(self, stuck: str) -> str | None:
        """Link the earliest pending value behind `stuck` whose repair is borne out, and return its name."""
        cone = self.subject.cut([stuck], self.state.links)
        names = [name for name in cone.producer if name in self.state.pending and name not in self.tried]
        # A value of another shape is a long shot: the nodes after it may merely reshape it into the right one.
        for long_shots, name in product((False, True), names):
            stale = {name} | {output for node in self.subject.downstream([name]) for output in node.outputs}
            if link := self.best_repair(name, stale, long_shots=long_shots):
                self.state = self.state.repaired(self.last_copy(name, link, stale), link, stale)
                self.tried -= stale
                return name
        self.tried.update(names)
        return None

    def best_repair(self, name: str, stale: set[str], *, long_shots: bool) -> Link | None:
        if name in self.goals:
            return (
                self.link(self.goals[name], self.type_for(name, self.goals[name]), Basis.REPAIR) if long_shots else None
            )
        best, best_support = None, 0
        for theirs, is_neighbour in self.guesses(name, long_shots=long_shots):
            link = self.link(theirs, self.type_for(name, theirs), Basis.REPAIR)
            support = self.support(name, self.state.repaired(name, link, stale))
            if support >= _PROOF:
                return link
            # Two faults may stand close together, so a node in the very same place needs less.
            support = support or self.mirrors(name, theirs)
            if is_neighbour and support > best_support:
                best, best_support = link, support
        return best

    def mirrors(self, name: str, theirs: str) -> bool:
        """Whether the same operators read both values."""
        ours = sorted(node.op for node in self.subject.readers.get(name, ()))
        is_same_size = _same_shape(self.state.pending[name], self.values[theirs])
        return is_same_size and ours == sorted(node.op for node in self.base.readers.get(theirs, ()))

    def last_copy(self, name: str, link: Link, stale: set[str]) -> str:
        """Nodes that do nothing to the repaired value, such as a scale of ones, may be the fault, and so join it."""
        state = self.state.repaired(name, link, stale)
        while len(self.subject.readers.get(name, [])) == 1 and name not in self.goals:
            (reader,) = self.subject.readers[name]
            self.visit(reader, state)
            result = state.pending.get(reader.outputs[0])
            if not (isinstance(result, np.ndarray) and same_bits(cast(self.values[link.base], result.dtype), result)):
                break
            name = reader.outputs[0]
        return name

    def type_for(self, name: str, theirs: str) -> DType | None:
        own, base_value = self.state.pending[name], self.values.get(theirs)
        dtype = own.dtype if isinstance(own, np.ndarray) else self.subject.dtypes.get(name)
        # A fault may have changed the kind of type, and then the base's type is part of the repair.
        return dtype if is_float(dtype) == holds_floats(base_value) else None

    def guesses(self, name: str, *, long_shots: bool) -> Iterator[tuple[str, bool]]:
        """The base's values that a pending one may stand for, likeliest first, and whether each is a neighbour's."""
        links, node, own = self.state.links, self.subject.producer[name], self.state.pending[name]
        sources = [
            links[source].base
            for source in self.subject.cut([name], links).inputs
            if source in links and source in self.subject.data
        ]
        neighbours = {output for peer in self.twins.neighbours(node, links.partner) for output in peer.outputs}
        start = max(map(self.base.place_of, sources), default=-1)
        ahead = (output for peer in self.base.downstream(sources) for output in peer.outputs)
        free = (
            other
            for other in ahead
            if other not in links.taken
            and other in self.base.data
            and isinstance(self.values.get(other), np.ndarray)
            and origin(self.base, other)[0] == other
        )
        options = [
            other
            for other in islice(free, 8 * _MOST_GUESSES)
            if other in neighbours or self.base.place_of(other) > start
        ]
        is_twin_like = {
            output
            for peer in self.twins.neighbours(node, links.partner)
            if peer.op == node.op
            for output in peer.outputs
        }
        likely = [other for other in options if other in is_twin_like or _same_shape(own, self.values[other])]
        others = [
            other for index, other in enumerate(options) if (index < 3 or other in neighbours) and other not in likely
        ]
        fitting = others if long_shots else likely

        def rank(other: str) -> tuple[float, bool, bool]:
            gap = distance(self.values[other], own)
            return gap if gap < 0.3 else 1, other not in neighbours, not _same_shape(own, self.values[other])

        for other in sorted(fitting, key=rank)[:_MOST_GUESSES]:
            yield other, other in neighbours

    def support(self, name: str, state: _State) -> int:
        """How many new values pair up after a repair, before the trail goes cold."""
        start = self.base.place_of(state.links[name].base)
        affected, found, misses = {name}, set(), 0
        for node in self.subject.downstream([name]):
            self.visit(node, state)
            if node.outputs[0] not in self.subject.data or affected.isdisjoint(node.reads):
                continue
            affected.update(node.outputs)
            for output in node.outputs:
                if (
                    output in state.links
                    and output not in self.state.links
                    and self.base.place_of(state.links[output].base) > start
                ):
                    if self.goals.get(output) == state.links[output].base:
                        return _PROOF
                    found.add(state.links[output].base)
            misses += any(output in state.pending for output in node.outputs)
            if len(found) >= _PROOF or misses >= _MOST_MISSES + 3 * len(found):
                break
        return len(found)


def _same_shape(own: Value, theirs: Value) -> bool:
    return isinstance(own, np.ndarray) and own.shape == theirs.shape and holds_floats(own) == holds_floats(theirs)
