"""Models that are random by design get the same draws on both sides, where that can be done."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice, permutations

from onnxparity.errors import RunError
from onnxparity.findings import other_role
from onnxparity.graph import Node
from onnxparity.graph.draws import pools, random_nodes, with_fixed_draws
from onnxparity.policy import GROSS
from onnxparity.report import headlines
from onnxparity.report.statement import NodeName
from onnxparity.sides.side import Side
from onnxparity.tensors.distance import relative_error
from onnxparity.tensors.values import Values
from onnxparity.trial import Pair
from onnxparity.wording import listing

_MOST_ORDERS = 24
"""Of a module's random operations, that are tried against the graph's: every order of four. It caps the cost."""


def with_same_draws(
    pair: Pair, seed: int, notes: list[str], first_sample: Callable[[], Values]
) -> tuple[Pair, str | None]:
    """Give both sides' random nodes the same draws. Return the pair, and the reason if that cannot be done."""
    pair, sides = replace(pair, has_same_draws=True), pair.sides
    ours, theirs = map(_random_nodes, sides)
    if not (ours or theirs):
        return pair, None
    both_graphs = all(side.fragments for side in sides)
    can_be_explained = all(side.fragments or side.precision for side in sides)
    if can_be_explained and not (ours and theirs) and all(node.op == "Dropout" for node in ours + theirs):
        return pair, None  # training mode on one side only is a finding, not a design
    if can_be_explained and not both_graphs and (shared := _shared_with_source(pair, seed, first_sample())):
        notes.append(same_draws(ours or theirs))
        return shared, None
    if not both_graphs or Counter(map(_kind, ours)) != Counter(map(_kind, theirs)):
        return replace(pair, has_same_draws=False), headlines.random_by_design(ours or theirs, is_one_sided=True)

    # Without shared names there is no telling which node is which, so all of a kind get one stream.
    by_label = {node.label for node in ours} == {node.label for node in theirs}
    fixed = [
        side.with_graph(with_fixed_draws(side.graph, seed, lambda node: node.label if by_label else _kind(node)))
        for side in filter(None, (each.fragments for each in sides))
    ]
    if left := _random_nodes(fixed[0]) or _random_nodes(fixed[1]):
        return replace(pair, has_same_draws=False), headlines.random_by_design(left, is_one_sided=False)
    notes.append(same_draws(theirs))
    return replace(pair, reference=fixed[0], candidate=fixed[1]), None


def _shared_with_source(pair: Pair, seed: int, sample: Values) -> Pair | None:
    """Give a source program's random operations the draws of the graph's nodes, in the order that agrees best."""
    ((role, graph),) = ((role, side.fragments) for role, side in pair.by_role.items() if side.fragments)
    streams = {node: str(place) for place, node in enumerate(random_nodes(graph.graph))}
    fixed = graph.with_graph(with_fixed_draws(graph.graph, seed, streams.__getitem__))
    if _random_nodes(fixed):
        return None
    trial = pair.with_side(role, fixed).run(sample)
    source = getattr(trial, other_role(role))
    errors: list[tuple[float, Pair]] = []
    for order in islice(permutations(streams.values()), _MOST_ORDERS):
        try:
            side = source.side.with_draws([pools(seed, stream) for stream in order], source.feeds)
        except RunError:
            side = None
        if side is None:
            return None
        again = trial.with_side(source.role, side)
        error = 0.0 if again.has_failed() else relative_error(again.reference.outputs, again.candidate.outputs)
        errors.append((error, again.pair))
        if error < GROSS:
            break
    # Exporters keep the order, so another must be plainly right, and not just less wrong beside a fault.
    return errors[-1][1] if errors[-1][0] < GROSS else errors[0][1]


def _random_nodes(side: Side) -> list[Node]:
    return random_nodes(side.fragments.graph) if side.fragments else []


def _kind(node: Node) -> str:
    return node.op.removesuffix("Like")


# What the report says


def same_draws(nodes: Sequence[NodeName]) -> str:
    return f"{listing(nodes)} {'are' if nodes[1:] else 'is'} random by design; every run was given the same draws."
