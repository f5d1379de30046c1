"""Walking the replayed graph and pairing its values with the traced side's, whatever was fused, folded or renamed.

A value that finds no partner is *pending*: it may lie inside a rewritten region, and then a later value pairs up
again. If none does for long, there is a fault. The walk then goes on by a *repair*: it feeds a traced value in place of
the one pending value for which that lets later values pair up again.
"""

from itertools import islice, product
from typing import TypeGuard

import numpy as np

from onnxparity import progress
from onnxparity.evidence.structure.alignment import Alignment, Link, LinkKind, can_feed, distance
from onnxparity.evidence.structure.pairing import Pairing, State
from onnxparity.sides.side import GraphRun, TracedRun
from onnxparity.tensors.values import Array, Value, cast, holds_floats, is_float, same_bits

_PROOF = 3
"""How many values must pair up after a repair to bear it out. One or two may do so by chance."""
_MOST_MISSES = 6
"""How many nodes may find no partner before a repair is given up. Each costs a run, and too few cut a rewrite short."""
_MOST_GUESSES = 12
"""How many of the traced side's values are tried for one repair, besides its neighbours. It caps the cost."""
_HORIZON = 96
"""How many of the traced side's values ahead are considered at all. It caps the cost."""
_RESEMBLING = 0.3
"""Below this distance, guesses are ranked by nearness. Beyond it nearness says little, and their place decides."""
_PATIENCE = 14
"""How long a chain of pending values may grow before a fault is assumed. Rewrites that undo each other,
such as a scale moved across a MatMul, must end within it."""


def align(traced: TracedRun, replayed: GraphRun) -> Alignment:
    """Pair the replayed side's values with the traced side's, running the nodes that have no structural match."""
    values = traced.unfused_trace().values
    if traced.shared_names:
        dtypes = {name: getattr(replayed.trace().values.get(name), "dtype", None) for name in values}
        names = (name for name in values if name in traced.shared_names)
        links = {name: Link(name, dtypes[name], LinkKind.ALIKE, can_feed(values[name], dtypes[name])) for name in names}
        return Alignment(links)
    pairing = Pairing(traced, replayed, values)
    resync = Resync(pairing)
    graph, state = replayed.graph, pairing.start()
    index = 0
    while index < len(graph.nodes):
        node = graph.nodes[index]
        progress.say(f"aligning node {index + 1:,} of {len(graph.nodes):,}")
        pairing.visit(node, state)
        index += 1
        for name in node.outputs:
            is_overdue = name in state.pending and (name in pairing.goals or state.depth[name] % _PATIENCE == 0)
            if (is_overdue or name in pairing.faded) and (repaired := resync.earliest_behind(name, state)):
                pairing.faded.clear()
                first, state = repaired
                index = graph.place_of(first)
                break
    return state.links


class Resync:
    """Brings two graphs back into step after a fault, by feeding a traced value in place of a pending one."""

    def __init__(self, pairing: Pairing) -> None:
        self._pairing = pairing
        self._traced, self._replayed, self._values = pairing.traced, pairing.replayed, pairing.values
        self._hopeless: set[str] = set()

    def earliest_behind(self, stuck: str, state: State) -> tuple[str, State] | None:
        """Repair the first pending value behind `stuck` whose repair is borne out. Give it, and the new state."""
        cone = self._replayed.cut([stuck], state.links)
        names = [name for name in cone.producer if name in state.pending and name not in self._hopeless]
        names = [name for name in names if not self._pairing.is_unfinished(name)]
        # A value of another shape is a long shot: the nodes after it may merely reshape it into the right one.
        for long_shots, name in product((False, True), names):
            stale = {name} | {output for node in self._replayed.downstream([name]) for output in node.outputs}
            if link := self._best(name, state, stale, long_shots=long_shots):
                self._hopeless -= stale
                return name, state.repaired(self._last_copy(name, state.repaired(name, link, stale)), link, stale)
        self._hopeless.update(names)
        return None

    def _best(self, name: str, state: State, stale: set[str], *, long_shots: bool) -> Link | None:
        if goal := self._pairing.goals.get(name):  # an output's partner is known, so it is the last resort
            return self._link(name, goal, state) if long_shots else None
        node = self._replayed.producer[name]
        neighbours = self._pairing.beside(node, state, same_operator=False) | self._pairing.but_for_sizes(node, state)
        best, best_support = None, 0
        guesses = self._guesses(name, state.unlinked(stale), neighbours, long_shots=long_shots)
        for theirs in guesses:
            link = self._link(name, theirs, state)
            support = self._support(name, state, state.repaired(name, link, stale))
            if support >= _PROOF:
                return self._one_earlier(name, theirs, neighbours.intersection(guesses), state, stale) or link
            # Two faults may stand close together, so a node in the very same place needs less.
            support = support or self._mirrors(name, theirs, state)
            if theirs in neighbours and support > best_support:
                best, best_support = link, support
        return best

    def _one_earlier(self, name: str, theirs: str, guesses: set[str], state: State, stale: set[str]) -> Link | None:
        """Link to what `theirs` is made from, if the replayed side then makes `theirs` itself.

        A Relu's own result also passes as its input, which would add a sound Relu to the faulty region.
        """
        for earlier in (each for each in self._traced.producer[theirs].reads if each in guesses):
            link = self._link(name, earlier, state)
            after = state.repaired(name, link, stale)
            if self._support(name, state, after) >= _PROOF and theirs in after.links.taken:
                return link
        return None

    def _link(self, name: str, theirs: str, state: State) -> Link:
        own = state.pending[name]
        dtype = own.dtype if isinstance(own, np.ndarray) else self._replayed.dtypes.get(name)
        # A fault may have changed the kind of type, and then the traced side's type is part of the repair.
        is_same_kind = is_float(dtype) == holds_floats(self._values.get(theirs))
        return self._pairing.link(theirs, dtype if is_same_kind else None, LinkKind.RESYNC)

    def _guesses(self, name: str, state: State, neighbours: set[str], *, long_shots: bool) -> list[str]:
        """List the traced side's values that a pending one may stand for, likeliest first."""
        own = state.pending[name]
        options = self._free_values_ahead(name, state, neighbours)
        node = self._replayed.producer[name]
        edited = self._pairing.beside(node, state, same_operator=True) | self._pairing.but_for_sizes(node, state)
        guesses = [other for other in options if other in edited or _same_shape(own, self._values[other])]
        if long_shots:
            # With no shape to go by, only the first few values ahead and the neighbours are worth a try.
            near = {*options[:3], *neighbours}.difference(guesses)
            guesses = [other for other in options if other in near]

        def rank(other: str) -> tuple[float, bool, bool]:
            gap = distance(self._values[other], own)
            return gap if gap < _RESEMBLING else 1, other not in neighbours, not _same_shape(own, self._values[other])

        ranked = sorted(guesses, key=rank)
        return [other for place, other in enumerate(ranked) if place < _MOST_GUESSES or other in neighbours]

    def _free_values_ahead(self, name: str, state: State, neighbours: set[str]) -> list[str]:
        inputs = self._replayed.cut([name], state.links).inputs
        sources = state.links.partners(source for source in inputs if source in self._replayed.data)
        start = max(map(self._traced.place_of, sources), default=-1)
        ahead = (other for node in self._traced.downstream(sources) for other in node.outputs)
        arrays = (other for other in ahead if isinstance(self._values.get(other), np.ndarray))
        free = (other for other in arrays if other not in state.links.taken and self._pairing.can_be_partner(other))
        return [
            other for other in islice(free, _HORIZON) if other in neighbours or self._traced.place_of(other) > start
        ]

    def _support(self, name: str, before: State, after: State) -> int:
        """Count the new values that pair up after a repair, until there are enough or too many nodes miss."""
        start = self._traced.place_of(after.links[name].traced)
        affected, found, misses = {name}, set(), 0
        for node in self._replayed.downstream([name]):
            self._pairing.visit(node, after)
            if node.outputs[0] not in self._replayed.data or affected.isdisjoint(node.reads):
                continue
            affected.update(node.outputs)
            for output in node.outputs:
                theirs = after.links.partner(output)
                if theirs and theirs != before.links.partner(output) and self._traced.place_of(theirs) > start:
                    if self._pairing.goals.get(output) == theirs:
                        return _PROOF
                    found.add(theirs)
            misses += any(output in after.pending for output in node.outputs)
            # Each value that pairs up makes the repair likelier, and so earns a few more misses.
            if len(found) >= _PROOF or misses >= _MOST_MISSES + 3 * len(found):
                break
        return len(found)

    def _mirrors(self, name: str, theirs: str, state: State) -> bool:
        """Say whether both values have one shape, and the same operators read them."""
        ours, other = self._replayed.readers.get(name, []), self._traced.readers.get(theirs, [])
        is_same_size = _same_shape(state.pending[name], self._values[theirs])
        return is_same_size and sorted(node.op for node in ours) == sorted(node.op for node in other)

    def _last_copy(self, name: str, state: State) -> str:
        """Follow the repaired value through nodes that leave it as it is, and give the last copy.

        Such a node, as a scale of ones, may be the fault, and so it joins the region.
        """
        value = self._values.get(state.links[name].traced)
        while len(self._replayed.readers.get(name, [])) == 1 and name not in self._pairing.goals:
            (reader,) = self._replayed.readers[name]
            self._pairing.visit(reader, state)
            result = state.pending.get(reader.outputs[0])
            if not (_same_shape(result, value) and same_bits(cast(np.asarray(value), result.dtype), result)):
                break
            name = reader.outputs[0]
        return name


def _same_shape(own: Value, theirs: Value) -> TypeGuard[Array]:
    is_same_kind = holds_floats(own) == holds_floats(theirs)
    return isinstance(own, np.ndarray) and own.shape == getattr(theirs, "shape", None) and is_same_kind
