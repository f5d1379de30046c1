"""Finding one node's partners: by its peer without running it, or else by the value that it gives."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from onnxparity import policy
from onnxparity.errors import RunError
from onnxparity.evidence.misquantized import stores_other_weights
from onnxparity.evidence.structure.alignment import (
    Alignment,
    Cuts,
    Link,
    LinkKind,
    ValueIndex,
    can_feed,
    distance,
    distance_without_zeros,
)
from onnxparity.graph import Graph, Node, ops
from onnxparity.graph.likeness import Likeness, Resemblance, only_retypes, origin
from onnxparity.graph.precision import is_quantized_alone, narrowest_type, quantized_nodes, stated_bits
from onnxparity.graph.quantization import float_operators, is_unfinished_product
from onnxparity.policy import FEW_NODES, MOST
from onnxparity.sides.side import GraphRun, TracedRun
from onnxparity.tensors.distance import length_of_difference
from onnxparity.tensors.values import Array, DType, Spec, Value, Values, holds_floats, rounding_step, widened

Operands = tuple[str | None, ...]
"""For each value that a node reads, the traced side's name for it, or None if it depends on no input."""
_TAKE_FLOATS = ops.names("DynamicQuantizeLinear QuantizeLinear").union(ops.CODED)
"""The nodes at which a float value meets a grid: its own, or that of the weights."""
_PRODUCTS = ops.names("MatMul MoE linear matmul")
_NEARBY = 96
"""About how many later values are candidates for a partner, where very many have the same shape. It caps the cost."""
_NEAR_PLACES = 12
"""How many values after its inputs are looked at for a quantized piece, which has a few operators at most."""
_NEAR_OPERATORS = 3
"""What one node may become in a quantized file that is not ONNX, such as a PAD, a CONV_2D and a QUANTIZE."""
_LOOSE = policy.SAME_VALUE / 10
"""Float32 values that are the same but for rounding are far nearer than this."""
_RESCALED = 0.1
"""The share of a difference that factors may leave unexplained. It is rounding, which is larger in float16."""
_SCATTER = 0.02
"""How far a product's factors must scatter to be smoothing. Wrong scales, whether all or a few, hardly scatter."""


class StructuralMatcher:
    """An index of the traced side's nodes by the values that they read."""

    def __init__(self, traced: Graph, replayed: Graph) -> None:
        self._traced = traced
        self._replayed = replayed
        self._resemblance = Resemblance(traced, replayed)
        self._first_copy: dict[str, str] = {}
        """One side may compute a value twice where the other computes it once, so copies go by one name."""
        self._by_operands: dict[frozenset[str | None], list[Node]] = defaultdict(list)
        self._by_data: dict[Operands, list[Node]] = defaultdict(list)
        own = Resemblance(traced, traced)
        for node in traced.nodes:
            if node.outputs[0] in traced.variable and not only_retypes(traced, node):
                operands = self._traced_operands(node)
                peers = self._by_operands[frozenset(operands) - {None}]
                earlier = (peer for peer in peers if self._traced_operands(peer) == operands)
                copies = (peer for peer in earlier if _likeness(own, peer, node, operands) is Likeness.SAME)
                if copy := next(copies, None):
                    self._first_copy.update(zip(node.outputs, [*map(self._canonical, copy.outputs)], strict=False))
                peers.append(node)
                self._by_data[tuple(self._canonical(name) for name in node.reads if name in traced.data)].append(node)

    def neighbours(self, node: Node, partner: Callable[[str], str | None]) -> list[Node]:
        """Find the traced side's nodes that read the same values, whatever they do with them."""
        operands = self._replayed_operands(node, partner)
        return [] if operands is None else self._by_operands.get(frozenset(operands) - {None}, [])

    def on_same_data(self, node: Node, partner: Callable[[str], str | None]) -> list[Node]:
        """Find the traced nodes of the same operator that read the same data, whatever their sizes and constants."""
        data = [partner(origin(self._replayed, name)[0]) for name in node.reads if name in self._replayed.data]
        key = tuple(name and self._canonical(name) for name in data)
        return [peer for peer in self._by_data.get(key, []) if peer.op == node.op]

    def match(self, node: Node, partner: Callable[[str], str | None]) -> tuple[Node, Likeness] | None:
        """Find the traced side's node that is most like this one and reads the same values.

        `partner` gives the traced side's value for one of the replayed side's, if it has one yet.
        """
        operands = self._replayed_operands(node, partner)
        best = None
        for peer in sorted(self.neighbours(node, partner), key=lambda peer: peer.label != node.label):
            has_all_outputs = len(peer.proto.output) >= len(node.proto.output)
            if operands is not None and has_all_outputs and self._traced_operands(peer) == operands:
                likeness = _likeness(self._resemblance, peer, node, operands)
                if likeness is Likeness.SAME:
                    return peer, likeness
                best = best or ((peer, likeness) if likeness else None)
        return best

    def _canonical(self, name: str) -> str:
        name = origin(self._traced, name)[0]
        return self._first_copy.get(name, name)

    def _traced_operands(self, node: Node) -> Operands:
        return tuple(self._canonical(name) if name in self._traced.variable else None for name in _operands(node))

    def _replayed_operands(self, node: Node, partner: Callable[[str], str | None]) -> Operands | None:
        operands: list[str | None] = []
        for name in _operands(node):
            if name not in self._replayed.variable:
                operands.append(None)
            elif (theirs := partner(origin(self._replayed, name)[0])) is not None:
                operands.append(self._canonical(theirs))
            else:
                return None
        return tuple(operands)


def _operands(node: Node) -> tuple[str, ...]:
    return (*node.inputs, *(name for name in node.reads if name not in node.inputs))


def _likeness(resemblance: Resemblance, first: Node, second: Node, operands: Operands) -> Likeness:
    likeness = resemblance.of_operators(first, second)
    for one, other, operand in zip(_operands(first), _operands(second), operands, strict=True):
        if not likeness:
            break
        if operand is None:
            likeness = min(likeness, resemblance.of_constants(one, other))
        elif origin(resemblance.first, one)[1] != origin(resemblance.second, other)[1]:
            likeness = min(likeness, Likeness.ALIKE)
    return likeness


@dataclass
class State:
    """The progress of an alignment: the links so far, and the values that still wait for one."""

    links: Alignment
    pending: Values = field(default_factory=dict)
    """The replayed side's values that have no partner; None for one whose node failed."""
    depth: dict[str, int] = field(default_factory=dict)
    """For each of those, the longest chain of pending values that ends in it."""

    def repaired(self, name: str, link: Link, stale: set[str]) -> "State":
        """Give the state with `name` linked, and with all that was known of the `stale` values dropped."""
        pending = {other: value for other, value in self.pending.items() if other not in stale}
        state = State(self.unlinked(stale).links, pending, {other: self.depth[other] for other in pending})
        state.links[name] = link
        return state

    def unlinked(self, stale: set[str]) -> "State":
        """Give the state without the links of the `stale` values.

        What paired up after a fault did so by chance, as when a layer is silenced and the next one repeats it.
        """
        links = {name: link for name, link in self.links.items() if name not in stale}
        return State(Alignment(links), self.pending, self.depth)


class Pairing:
    """Finds the traced side's partners for the replayed side's values, one node at a time."""

    def __init__(self, traced: TracedRun, replayed: GraphRun, values: Values) -> None:
        self.traced, self.replayed = traced.graph, replayed.graph
        self.values = values
        self.matcher = StructuralMatcher(self.traced, self.replayed)
        self.goals = {
            origin(self.replayed, replayed.names[name])[0]: origin(self.traced, theirs)[0]
            for name, theirs in traced.value_names.items()
        }
        """For each output of the replayed side, the one of the traced side that it must match."""
        self.faded: set[str] = set()
        """The values that pair up only loosely after many that did not, as when a small fault's error fades."""
        self._inputs = {own: traced.inputs[name] for name, own in replayed.inputs.items() if name in traced.inputs}
        self._replayed_run = replayed
        self._traced_run = traced
        self._smoothed: set[str] = set()
        self._index = ValueIndex(self.values, filter(self.can_be_partner, self.values))
        self._is_quantized_alone = is_quantized_alone(self.replayed, self.traced)
        step = max(rounding_step(narrowest_type(graph)) for graph in (self.traced, self.replayed))
        # Where a graph has a narrow type, a few of its rounding steps are more than float32's bound.
        self._tolerance = max(policy.SAME_VALUE, 4 * step, policy.SAME_ON_A_GRID * bool(stated_bits(self.traced)))

    def start(self) -> State:
        """Give the first state, in which only the inputs are linked."""
        links = Alignment()
        for own, theirs in self._inputs.items():
            kind = LinkKind.ROUNDED if theirs in self._traced_run.grids else LinkKind.SAME
            links[own] = Link(theirs, getattr(self._replayed_run.feeds[own], "dtype", None), kind, is_cut=True)
        return State(links)

    def can_be_partner(self, theirs: str) -> bool:
        """Say whether one of the traced side's values may be paired by value.

        Values that come from shapes alone are too alike to be told apart, and a cast goes with its source.
        """
        return theirs in self.traced.data and origin(self.traced, theirs)[0] == theirs

    def is_unfinished(self, name: str) -> bool:
        """Say whether a value lies inside a quantized product, where the traced side has nothing like it."""
        return self._is_quantized_alone and name not in self.goals and is_unfinished_product(self.replayed, name)

    def link(self, theirs: str, dtype: DType | None, kind: LinkKind) -> Link:
        return Link(theirs, dtype, kind, can_feed(self.values.get(theirs), dtype))

    def beside(self, node: Node, state: State, *, same_operator: bool) -> set[str]:
        """Give the outputs of the traced side's nodes that read what this one reads."""
        peers = self.matcher.neighbours(node, state.links.partner)
        return {name for peer in peers if peer.op == node.op or not same_operator for name in peer.outputs}

    def but_for_sizes(self, node: Node, state: State) -> set[str]:
        """Give the outputs of the traced nodes that do the same to the same data, whatever sizes they are given."""
        return {name for peer in self.matcher.on_same_data(node, state.links.partner) for name in peer.outputs}

    def visit(self, node: Node, state: State) -> None:
        """Link the node's outputs, by structure or else by value. Those that find no partner become pending."""
        graph = self.replayed
        used = [name for name in node.outputs if name in graph.readers or name in graph.outputs]
        names = [name for name in used if name in graph.variable and not (name in state.links or name in state.pending)]
        if not names or only_retypes(graph, node):
            return
        if found := self.matcher.match(node, state.links.partner):
            self._link_matched(node, *found, names, state)
        # What comes from shapes alone is not run now, but with the node that reads it.
        if unlinked := [name for name in names if name not in state.links and name in graph.data]:
            self._link_by_value(node, unlinked, state)

    def _link_matched(self, node: Node, peer: Node, likeness: Likeness, names: list[str], state: State) -> None:
        sources = [state.links[origin(self.replayed, name)[0]] for name in node.reads if name in self.replayed.variable]
        floats = [(value.dtype, link.dtype) for link in sources if holds_floats(value := self.values.get(link.traced))]
        retyped: dict[object, DType | None] = {theirs: own for theirs, own in floats if own != theirs}
        has_same_inputs = not retyped and all(link.is_cut or link.kind is LinkKind.SAME for link in sources)
        for name, theirs in zip(node.proto.output, peer.proto.output, strict=False):
            if name not in names or theirs not in self.values:
                continue
            dtype = getattr(self.values[theirs], "dtype", None)
            if likeness is Likeness.SAME and has_same_inputs:
                state.links[name] = self.link(theirs, dtype, LinkKind.SAME)
            else:
                own_type = self.replayed.dtypes.get(name, retyped.get(dtype, dtype))
                state.links[name] = self.link(theirs, own_type, LinkKind.ALIKE)

    def _link_by_value(self, node: Node, names: list[str], state: State) -> None:
        fragment = self.replayed.cut(names, Cuts(state.links, state.pending))
        results = self._evaluate(fragment, state)
        is_quantized = self._is_quantized_alone and quantized_nodes(self.replayed.cut(names, Cuts(state.links))) > 0
        tolerance = policy.SAME_BUT_QUANTIZED if is_quantized else self._tolerance
        edited = self.beside(node, state, same_operator=True)
        depth = 1 + max((state.depth.get(origin(self.replayed, read)[0], 0) for read in node.reads), default=0)
        for name in names:
            nearby = partial(self._nearby, name, state)
            nearest = self._index.nearest(results.get(name), max(tolerance, policy.SAME_OPERATOR), nearby)
            matches = [other for other, gap in nearest.items() if gap <= tolerance or other in edited]
            if node.op != "DequantizeLinear":
                matches = [other for other in matches if other not in self._traced_run.quantized_values]
            if name not in self.goals and not is_quantized:
                # Nodes that only give an earlier value back may be meant to do more, so they stay pending.
                matches = [other for other in matches if other not in state.links.taken]
            if self._traced_run.grids:
                matches = self._on_the_next_grids(matches, results.get(name), fragment, state)
            # A grid's integers would pass for a mask, and a product for itself with a small bias.
            is_grid = getattr(results.get(name), "dtype", None) in (np.int8, np.uint8)
            if is_quantized and name not in self.goals and (is_grid or self.is_unfinished(name)):
                matches = []
            elif is_quantized:
                value = results.get(name)
                placed = self._in_the_same_place(name, value, nearest, state)
                placed = placed or self._product_beside(node, value, state)
                matches = placed or [
                    each for each in matches if not self._is_near_by_chance(name, results[name], each, state)
                ]
            # One token with huge activations lets factors fit by chance, so an exact match is not tested for them.
            is_exact = any(nearest[other] <= self._tolerance for other in matches if other in nearest)
            if name not in self.goals and not is_exact and self._is_smoothed(name, results.get(name), edited, state):
                matches = []
            if matches:
                theirs = self._likeliest(name, matches, edited, fragment, state)
                if is_quantized:
                    self._link_before_rounding(name, theirs, state)
                state.links[name] = self.link(theirs, results[name].dtype, LinkKind.VALUE)
                if depth > FEW_NODES and tolerance == policy.SAME_VALUE and nearest.get(theirs, 0) > _LOOSE:
                    self.faded.add(name)
            else:
                state.pending[name], state.depth[name] = results.get(name), depth

    def _on_the_next_grids(self, matches: list[str], value: Value, fragment: Graph, state: State) -> list[str]:
        """Keep the matches among the next few values of a quantized trace: further on, a fault's error may have faded.

        If there is none, take the next value of this shape if it is this one on its grid, however coarse or narrow.
        """
        sources = state.links.partners(fragment.inputs)
        pieces = {each: {node.label for node in self.traced.cut([each], state.links.taken).nodes} for each in matches}
        if near := [each for each in matches if len(pieces[each]) <= _NEAR_OPERATORS]:
            return near
        ahead = {each for source in sources for each in self.traced.following(source, _NEAR_PLACES)} - state.links.taken
        for theirs in sorted(ahead, key=self.traced.place_of) if holds_floats(value) else ():
            levels, other = self._traced_run.grids.get(theirs), self.values.get(theirs)
            is_placed = self.traced.place_of(theirs) > max(map(self.traced.place_of, sources))
            if levels and is_placed and holds_floats(other) and other.shape == value.shape:
                return [theirs] if np.abs(levels.clipped(value) - other).mean() < levels.step / 2 else []
        return []

    def _link_before_rounding(self, name: str, theirs: str, state: State) -> None:
        """Link what a quantized piece computes in floats before it rounds, to the nearest value of the traced piece.

        Left in that piece, a fault in those nodes would get the quantizer's allowance.
        """
        piece = self.replayed.cut([name], Cuts(state.links))
        options = [*filter(self.can_be_partner, self.traced.cut([theirs], state.links.partners(piece.inputs)).producer)]
        for reader in (node for node in piece.nodes if node.op in _TAKE_FLOATS):
            value = state.pending.get(own := reader.inputs[0])
            if not holds_floats(value) or own in self._smoothed:
                continue
            if quantized_nodes(self.replayed.cut([own], Cuts(state.links))):
                continue
            gaps = {each: distance(self.values.get(each), value) for each in options}
            # The tools that quantize only weights leave the other nodes as they are, names included.
            kept = repr(self.replayed.producer[own]) if reader.op in ops.CODED else None
            twins = [each for each in options if repr(self.traced.producer[each]) == kept and gaps[each] < np.inf]
            best = min(twins or gaps, key=gaps.__getitem__, default=None)
            if best and (twins or gaps[best] <= policy.SAME_BUT_QUANTIZED):
                state.links[own] = self.link(best, value.dtype, LinkKind.RESYNC)
                del state.pending[own]

    def _is_smoothed(self, name: str, value: Value, edited: set[str], state: State) -> bool:
        """Say whether a value on its way into a quantized product is a traced one with each channel scaled.

        SmoothQuant and AWQ undo that in the weights, so the region must go on through the product.
        """
        if not self._is_quantized_alone:
            return False
        piece = self.replayed.cut([name], Cuts(state.links))
        if behind := {each: state.pending[each] for each in self._smoothed.intersection(piece.producer, state.pending)}:
            return ops.ON_INTEGERS.issuperset(float_operators(self.replayed.cut([name], Cuts(state.links, behind))))
        if piece.nodes and piece.nodes[-1].op in ("GroupQueryAttention", "MultiHeadAttention"):
            return False  # it has no weights to hold the factors, and at a step of decoding any one row would fit
        rounding = [node for node in piece.nodes if node.op in ops.QUANTIZED]
        is_read_quantized = any(node.op in ops.QUANTIZED for node in self.replayed.readers.get(name, ()))
        if not is_read_quantized or any(node.outputs[0] in piece.data for node in rounding):
            return False
        least = _SCATTER if any(node.op in ("Conv", "Gemm", "MatMul") for node in piece.nodes) else 0.0
        sources = state.links.partners(piece.inputs)
        if not self._traced_run.onnx:  # a module's operations have other names, so any that reads the same will do
            edited = {
                each for source in sources for node in self.traced.readers.get(source, ()) for each in node.outputs
            }
        for peer in (each for each in (*edited, *sources) if _is_rescaled(self.values.get(each), value, least)):
            if not rounding or stores_other_weights(self._traced_run, self.traced.cut([peer], sources), piece):
                self._smoothed.add(name)
        return name in self._smoothed

    def _in_the_same_place(self, name: str, value: Value, nearest: dict[str, float], state: State) -> list[str]:
        """Find the traced value that a quantized piece stands for by its operators, unless another is clearly nearer.

        Quantization and clipping move a value by as much as one residual layer does, so nearness alone misleads.
        """
        piece = self.replayed.cut([name], Cuts(state.links))
        sources = {
            state.links[each].traced for each in piece.inputs if each in state.links and each in self.replayed.data
        }
        wanted = float_operators(piece)
        places = {each for source in sources for each in self.traced.following(source, _NEAR_PLACES)}
        gaps = {
            each: distance(self.values.get(each), value)
            for each in sorted(places, key=self.traced.place_of)
            if Spec.of(self.values.get(each)).shape == Spec.of(value).shape and self.can_be_partner(each)
            if self._operators_between(sources, each) == wanted
        }
        best = min(gaps, key=gaps.__getitem__, default=None)
        if best is None or gaps[best] == np.inf:
            return []
        # A piece that only quantizes and dequantizes stands for its input, however much it clips.
        is_copy = ops.ON_INTEGERS.issuperset(wanted)
        least = min([gaps[best], *nearest.values()])
        if not self._traced_run.onnx and least < min(policy.SAME_OPERATOR, MOST * gaps[best]):
            return []  # a module may quantize too, with operations whose names say nothing here
        is_near = MOST * gaps[best] <= least < policy.SAME_BUT_QUANTIZED
        return [best] if is_copy or is_near else []

    def _product_beside(self, node: Node, value: Value, state: State) -> list[str]:
        """Find the traced product that a coded one stands for: it reads the same value, and is near as a whole.

        One huge activation spreads its weights' rounding over a whole row, so most elements may be far off.
        """
        link = state.links.get(node.inputs[0]) if node.op in ops.CODED and holds_floats(value) else None
        readers = self.traced.readers.get(link.traced, ()) if link else ()
        products = {each.outputs[0]: self.values.get(each.outputs[0]) for each in readers if each.op in _PRODUCTS}
        errors = {
            name: length_of_difference(theirs, value) / (np.linalg.norm(widened(theirs)) or 1)
            for name, theirs in products.items()
            if holds_floats(theirs) and theirs.shape == value.shape
        }
        return [
            each for each in sorted(errors, key=errors.__getitem__)[:1] if errors[each] <= policy.SAME_BUT_QUANTIZED
        ]

    def _is_near_by_chance(self, name: str, value: Array, theirs: str, state: State) -> bool:
        """Say whether a quantized piece's value is near one of the traced side's only because the tolerance is so wide.

        Both may be mostly zero, as after a Relu. Or the traced side has not come to the piece's products yet, as when a
        residual block is silenced and gives its input back.
        """
        if distance_without_zeros(self.values[theirs], value) > policy.SAME_BUT_QUANTIZED:
            return True
        piece = self.replayed.cut([name], Cuts(state.links))
        ours = Counter(float_operators(piece))
        done = Counter(float_operators(self.traced.cut([theirs], state.links.partners(piece.inputs))))
        return theirs != self.goals.get(name) and done < ours and any(done[op] < ours[op] for op in ("Conv", "MatMul"))

    def _operators_between(self, sources: set[str], name: str) -> list[str] | None:
        """List the traced side's float operators from `sources` to `name`; None if it depends on other data too."""
        if name in sources:
            return [] if len(sources) == 1 else None
        piece = self.traced.cut([name], _UpTo(self.traced, sources))
        return (
            float_operators(piece)
            if sources == {each for each in piece.inputs if each in self.traced.data or each not in sources}
            else None
        )

    def _nearby(self, name: str, state: State) -> list[str]:
        sources = state.links.partners(self.replayed.cut([name], state.links).inputs)
        latest = sorted((each for each in sources if each in self.traced.data), key=self.traced.place_of)[-1:]
        later = [each for source in latest for each in self.traced.following(source, _NEARBY)]
        return [*sources, self.goals.get(name, ""), *later]

    def _evaluate(self, fragment: Graph, state: State) -> Values:
        if any(name in state.pending and state.pending[name] is None for name in fragment.readers):
            return {}
        feeds = state.links.feeds(fragment.inputs, self.values, self._replayed_run.feeds | state.pending)
        try:
            return self._replayed_run.engine.unoptimized().run(fragment, feeds)
        except RunError:
            return {}

    def _likeliest(self, name: str, matches: list[str], edited: set[str], fragment: Graph, state: State) -> str:
        """Choose, among equal values, the one that stands where the replayed side's does."""
        sources = state.links.partners(fragment.inputs)
        start = max(map(self.traced.place_of, sources), default=-1)

        def rank(other: str) -> tuple[bool, bool, bool, int]:
            ahead = self.traced.place_of(other) - start
            return other != self.goals.get(name), other not in edited, ahead <= 0, abs(ahead)

        return min(matches, key=rank)


def _is_rescaled(expected: Value, actual: Value, least: float) -> bool:
    """Say whether two values differ, and only by a factor for each channel, half of which scatter by `least`."""
    if not (holds_floats(expected) and holds_floats(actual) and expected.shape == actual.shape and expected.ndim > 1):
        return False
    for axis in (-1, 1):
        one, other = (np.moveaxis(widened(each), axis, -1).reshape(-1, each.shape[axis]) for each in (expected, actual))
        with np.errstate(all="ignore"):
            factors = np.nan_to_num((one * other).sum(0) / (one * one).sum(0))
            left, whole = np.linalg.norm(other - factors * one), np.linalg.norm(other - one)
            scatter = np.median(np.abs(np.nan_to_num(factors / np.median(factors)) - 1))
            is_fitted = left < _RESCALED * min(whole, np.linalg.norm(other))
            if whole > policy.NEGLIGIBLE * np.linalg.norm(one) and is_fitted and scatter >= least:
                return True
    return False


class _UpTo:
    """Some values, and all before them that come from an input. A cut that meets one of those need go no further."""

    def __init__(self, graph: Graph, names: set[str]) -> None:
        self._graph, self._names = graph, names
        self._start = min(map(graph.place_of, names), default=-1)

    def __contains__(self, name: object) -> bool:
        assert isinstance(name, str)
        return name in self._names or (name in self._graph.from_inputs and self._graph.place_of(name) < self._start)
