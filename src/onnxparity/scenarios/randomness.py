"""Models that are random by design get the same draws on both sides, or no verdict."""

from collections import Counter
from dataclasses import replace

from onnxparity.graph.draws import random_nodes, with_fixed_draws
from onnxparity.graph.node import Node
from onnxparity.sides.base import Side
from onnxparity.sides.onnx_side import OnnxSide
from onnxparity.sides.pytorch.side import ModuleSide
from onnxparity.trial import Pair
from onnxparity.wording import listing


def with_same_draws(pair: Pair, seed: int, notes: list[str]) -> tuple[Pair, str | None]:
    """The pair with its random nodes fixed, and the reason if that cannot be done."""
    sides = (pair.reference, pair.candidate)
    ours, theirs = map(_random_nodes, sides)
    if not (ours or theirs):
        return pair, None
    both_graphs = all(isinstance(side, OnnxSide) for side in sides)
    can_be_explained = all(isinstance(side, OnnxSide | ModuleSide) for side in sides)
    if can_be_explained and not (ours and theirs) and all(node.op == "Dropout" for node in ours + theirs):
        return pair, None  # training mode on one side only is a finding, not a design
    if not both_graphs or Counter(map(_kind, ours)) != Counter(map(_kind, theirs)):
        return pair, _obstacle(ours or theirs, "the other side cannot be given the same draws")

    # Without shared names there is no telling which node is which, so all of a kind get one stream.
    by_label = {node.label for node in ours} == {node.label for node in theirs}
    fixed = [
        side.with_graph(with_fixed_draws(side.graph, seed, lambda node: node.label if by_label else _kind(node)))
        for side in sides
        if isinstance(side, OnnxSide)
    ]
    if left := _random_nodes(fixed[0]) or _random_nodes(fixed[1]):
        return pair, _obstacle(
            left, "its draws cannot be fixed (that takes opset 11, the main graph, and no Multinomial)"
        )
    notes.append(
        f"{listing(theirs)} {'is' if len(theirs) == 1 else 'are'} random by design; every run was given the same draws."
    )
    return replace(pair, reference=fixed[0], candidate=fixed[1]), None


def _random_nodes(side: Side) -> list[Node]:
    return random_nodes(side.graph) if isinstance(side, OnnxSide) else []


def _kind(node: Node) -> str:
    return node.op.removesuffix("Like")


def _obstacle(nodes: list[Node], reason: str) -> str:
    return f"{listing(nodes)} draws random numbers, and {reason}. Make the noise an input of the model to settle it"
