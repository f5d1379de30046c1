"""The changes that a finding's fix stands for."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from onnxparity.findings import Role
from onnxparity.graph import Graph
from onnxparity.graph.edit import Edit, applied
from onnxparity.graph.load import copy_of
from onnxparity.sides.side import OnnxSide, Side
from onnxparity.trial import Pair


@dataclass(frozen=True)
class GraphCure:
    """An edit to one side's graph."""

    role: Role
    edit: Edit
    is_for_later_steps: bool = False


Cure = GraphCure | Callable[[Pair], Pair]
"""Any other cure changes how a side is run, or how the sides are paired."""


def reconfigured(role: Role, change: Callable[..., Side]) -> Cure:
    """Make a cure that puts `change(side)` in a side's place."""
    return lambda pair: pair.with_side(role, change(pair.by_role[role]))


def for_later_steps(cure: Cure) -> Cure:
    """Make a cure that was found at a later step of decoding edit the graph that takes those steps."""
    if not isinstance(cure, GraphCure):
        return cure
    return replace(cure, is_for_later_steps=True)


def cured(pair: Pair, cures: Iterable[Cure], *, is_invalid: bool = False) -> Pair | None:
    """Apply all the cures to the pair; None if an edit does not fit."""
    edits: dict[Role, list[Edit]] = {}
    for cure in cures:
        if isinstance(cure, GraphCure) and cure.is_for_later_steps and _graph_side(pair, cure.role).later:
            side = _graph_side(pair, cure.role)
            if (graph := applied((later := side.next_step()).graph, [cure.edit])) is None:
                return None
            pair = pair.with_side(cure.role, replace(side, later=later.reloaded(later.model, graph)))
        elif isinstance(cure, GraphCure):
            edits.setdefault(cure.role, []).append(cure.edit)
        else:
            pair = cure(pair)
    for role, own in edits.items():
        if (graph := applied(_graph_side(pair, role).graph, own)) is None:
            return None
        pair = with_graph(pair, role, graph, is_invalid=is_invalid)
    return pair


def with_graph(pair: Pair, role: Role, graph: Graph, *, is_invalid: bool = False) -> Pair:
    """Give the pair with one side's graph replaced, and saved and loaded again as a user would get it."""
    side, reference = _graph_side(pair, role), pair.reference.fragments
    model = side.model
    if is_invalid:  # its declared shapes may be the very thing that is wrong with it
        model = replace(model, skeleton=copy_of(model.skeleton))
        del model.skeleton.graph.value_info[:]
        if role == "candidate" and reference:
            declared = {
                own: reference.graph.declared[name]
                for name, own in pair.outputs.items()
                if reference.graph.spec(name).dtype == graph.spec(own).dtype
            }
            graph = replace(graph, declared={**graph.declared, **declared})
    return pair.with_side(role, side.reloaded(model, graph))


def _graph_side(pair: Pair, role: Role) -> OnnxSide:
    side = pair.by_role[role].fragments
    assert side
    return side
