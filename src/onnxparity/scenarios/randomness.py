"""Models that are random by design get the same draws on both sides, or no verdict."""

from collections import Counter
from dataclasses import replace

from onnxparity.graph import Node
from onnxparity.graph.draws import random_nodes, with_fixed_draws
from onnxparity.report import headlines, note
from onnxparity.sides.base import Side
from onnxparity.trial import Pair


def with_same_draws(pair: Pair, seed: int, notes: list[str]) -> tuple[Pair, str | None]:
    """Give both sides' random nodes the same draws. Return the pair, and the reason if that cannot be done."""
    sides = pair.sides
    ours, theirs = map(_random_nodes, sides)
    if not (ours or theirs):
        return pair, None
    both_graphs = all(side.fragments for side in sides)
    can_be_explained = all(side.fragments or side.is_source for side in sides)
    if can_be_explained and not (ours and theirs) and all(node.op == "Dropout" for node in ours + theirs):
        return pair, None  # training mode on one side only is a finding, not a design
    if not both_graphs or Counter(map(_kind, ours)) != Counter(map(_kind, theirs)):
        return pair, headlines.random_by_design(ours or theirs, is_one_sided=True)

    # Without shared names there is no telling which node is which, so all of a kind get one stream.
    by_label = {node.label for node in ours} == {node.label for node in theirs}
    fixed = [
        side.with_graph(with_fixed_draws(side.graph, seed, lambda node: node.label if by_label else _kind(node)))
        for side in filter(None, (each.fragments for each in sides))
    ]
    if left := _random_nodes(fixed[0]) or _random_nodes(fixed[1]):
        return pair, headlines.random_by_design(left, is_one_sided=False)
    notes.append(note.same_draws(theirs))
    return replace(pair, reference=fixed[0], candidate=fixed[1]), None


def _random_nodes(side: Side) -> list[Node]:
    return random_nodes(side.fragments.graph) if side.fragments else []


def _kind(node: Node) -> str:
    return node.op.removesuffix("Like")
