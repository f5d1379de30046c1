"""Finding the base's node that does the same thing to the same values as one of the subject's."""

from collections import defaultdict
from collections.abc import Callable

from onnxparity.graph import Graph, Node
from onnxparity.graph.likeness import Likeness, Resemblance, only_retypes, origin

Operands = tuple[str | None, ...]
"""For each value that a node reads, the base's name for it, or None if it depends on no input."""


class StructuralMatcher:
    """An index of the base's nodes by the values that they read."""

    def __init__(self, base: Graph, subject: Graph) -> None:
        self._base = base
        self._subject = subject
        self._resemblance = Resemblance(base, subject)
        self._first_copy: dict[str, str] = {}
        """One side may compute a value twice where the other computes it once, so copies go by one name."""
        self._by_operands: dict[frozenset[str | None], list[Node]] = defaultdict(list)
        self._by_data: dict[Operands, list[Node]] = defaultdict(list)
        own = Resemblance(base, base)
        for node in base.nodes:
            if node.outputs[0] in base.variable and not only_retypes(base, node):
                operands = self._base_operands(node)
                peers = self._by_operands[frozenset(operands) - {None}]
                earlier = (peer for peer in peers if self._base_operands(peer) == operands)
                copies = (peer for peer in earlier if _likeness(own, peer, node, operands) is Likeness.SAME)
                if copy := next(copies, None):
                    self._first_copy.update(zip(node.outputs, [*map(self._canonical, copy.outputs)], strict=False))
                peers.append(node)
                self._by_data[tuple(self._canonical(name) for name in node.reads if name in base.data)].append(node)

    def neighbours(self, node: Node, partner: Callable[[str], str | None]) -> list[Node]:
        """Find the base's nodes that read the same values, whatever they do with them."""
        operands = self._subject_operands(node, partner)
        return [] if operands is None else self._by_operands.get(frozenset(operands) - {None}, [])

    def on_same_data(self, node: Node, partner: Callable[[str], str | None]) -> list[Node]:
        """Find the base's nodes of the same operator that read the same data, whatever their sizes and constants."""
        data = [partner(origin(self._subject, name)[0]) for name in node.reads if name in self._subject.data]
        key = tuple(name and self._canonical(name) for name in data)
        return [peer for peer in self._by_data.get(key, []) if peer.op == node.op]

    def match(self, node: Node, partner: Callable[[str], str | None]) -> tuple[Node, Likeness] | None:
        """Find the base's node that is most like this one and reads the same values.

        `partner` gives the base's value for one of the subject's, if it has one yet.
        """
        operands = self._subject_operands(node, partner)
        best = None
        for peer in sorted(self.neighbours(node, partner), key=lambda peer: peer.label != node.label):
            has_all_outputs = len(peer.proto.output) >= len(node.proto.output)
            if operands is not None and has_all_outputs and self._base_operands(peer) == operands:
                likeness = _likeness(self._resemblance, peer, node, operands)
                if likeness is Likeness.SAME:
                    return peer, likeness
                best = best or ((peer, likeness) if likeness else None)
        return best

    def _canonical(self, name: str) -> str:
        name = origin(self._base, name)[0]
        return self._first_copy.get(name, name)

    def _base_operands(self, node: Node) -> Operands:
        return tuple(self._canonical(name) if name in self._base.variable else None for name in _operands(node))

    def _subject_operands(self, node: Node, partner: Callable[[str], str | None]) -> Operands | None:
        operands: list[str | None] = []
        for name in _operands(node):
            if name not in self._subject.variable:
                operands.append(None)
            elif (theirs := partner(origin(self._subject, name)[0])) is not None:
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
            likeness = min(likeness, resemblance.of_fixed_values(one, other))
        elif origin(resemblance.reference, one)[1] != origin(resemblance.candidate, other)[1]:
            likeness = min(likeness, Likeness.ALIKE)
    return likeness
