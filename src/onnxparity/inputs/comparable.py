"""Making two sides comparable: one layout for their inputs and outputs, and the same random numbers."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice, permutations

import numpy as np
from onnx import helper

from onnxparity.errors import RunError
from onnxparity.findings import Role, other_role
from onnxparity.graph import Constant, Graph, Node
from onnxparity.graph.draws import pools, with_fixed_draws
from onnxparity.graph.edit import renamed
from onnxparity.graph.model import PART_KEY, random_nodes
from onnxparity.policy import GROSS, MOST
from onnxparity.report import headlines
from onnxparity.report.statement import NodeName
from onnxparity.sides.parts import Layouts
from onnxparity.sides.side import Side
from onnxparity.sides.trial import Pair, unchanged
from onnxparity.tensors.distance import length_of_difference, relative_error
from onnxparity.tensors.layout import Turn, turn_between, turned, turns_between
from onnxparity.tensors.values import Spec, Value, Values
from onnxparity.wording import listing

_MOST_ORDERS = 24
"""Of a module's random operations, that are tried against the graph's: every order of four. It caps the cost."""


def in_one_layout(pair: Pair, notes: list[str]) -> Pair:
    """Give the candidate's graph the nodes that let it take the reference's inputs, and give its outputs.

    An output is turned only beside such an input. By itself, another shape is as likely a fault.
    """
    reference, side = pair.reference, pair.candidate.onnx
    if side is None:
        return pair
    inputs = {own: reference.inputs.get(name, Spec()) for name, own in pair.inputs.items()}
    if relaid(side.graph, inputs) is side.graph:
        return pair
    graph = relaid(
        side.graph, inputs | {own: reference.outputs.get(name, Spec()) for name, own in pair.outputs.items()}
    )
    for own, spec in (side.inputs | side.outputs).items():
        if graph.spec(own) != spec:
            notes.append(other_layout("input" if own in inputs else "output", own, spec, graph.spec(own)))
    return pair.with_side("candidate", side.with_graph(graph))


def relaid(graph: Graph, specs: Mapping[str, Spec]) -> Graph:
    """Give a graph's inputs and outputs these shapes, where those are their own in another layout."""
    for name, wanted in specs.items():
        if (have := graph.spec(name)) == wanted:
            continue
        if turn := turn_between(wanted, have) if name in graph.inputs else turn_between(have, wanted):
            graph = _turned(graph, name, wanted, turn)
    return graph


def _turned(graph: Graph, name: str, spec: Spec, turn: Turn) -> Graph:
    """Put a node between an input or an output and the rest of the graph, and declare it anew."""
    inner, axes = (f"{name}~{word}{len(graph.nodes)}" for word in ("turned", "axes"))
    source, target = (name, inner) if name in graph.inputs else (inner, name)
    # A finding names it as the node next to it, since the user's file does not have it.
    beside = graph.producer.get(name) or next(iter(graph.readers.get(name, ())), None)
    if turn.op == "Transpose":
        node = Node.make(turn.op, [source], target, perm=turn.axes)
    elif graph.opsets[""] < 13:  # from which on the axes are an input
        node = Node.make(turn.op, [source], target, axes=turn.axes)
    else:
        node = Node.make(turn.op, [source, axes], target)
    node = Node(node.proto, beside.label).marked(PART_KEY, beside.shown_op) if beside else node
    declared = helper.make_tensor_type_proto(graph.declared[name].tensor_type.elem_type, spec.shape)
    moved = renamed(graph, {name: inner})
    moved = replace(moved, declared={**graph.declared, name: declared}, dtypes={**graph.dtypes, **moved.dtypes})
    return moved.rebuilt([node, *moved.nodes], {axes: Constant.of(np.array(turn.axes, np.int64))})


def with_settled_layouts(pair: Pair, sample: Values, notes: list[str]) -> Pair:
    """Choose the turns of a side that has its own layout. Where sizes are equal and do not tell, the values do."""
    role: Role = "candidate" if pair.candidate.layouts else "reference"
    side, theirs = pair.by_role[role], pair.run_side(other_role(role), sample)
    assert side.layouts
    is_usual = any(each.layouts and each.layouts.may_be_channels_last for each in pair.sides)

    def with_best_outputs(layouts: Layouts) -> tuple[float, Layouts]:
        run = pair.with_side(role, replace(side, layouts=layouts)).run_side(role, sample)
        if run.failure or theirs.failure:
            return math.inf, layouts
        best = {own: _nearest(run.outputs[name], theirs.outputs[name], is_usual) for name, own in run.names.items()}
        outputs = {own: turns for own, (_, turns) in best.items() if turns}
        return sum(error for error, _ in best.values()), replace(layouts, outputs=outputs)

    error, layouts = with_best_outputs(side.layouts)
    inputs = pair.inputs if role == "candidate" else unchanged(pair.reference.inputs)
    for name, own in inputs.items() if layouts.may_be_channels_last else ():
        shape = np.shape(sample[name]) if isinstance(sample.get(name), np.ndarray) else ()
        for turns in turns_between(shape, shape, moves_channels=True)[1:] if own not in layouts.inputs else ():
            tried = with_best_outputs(replace(layouts, inputs=layouts.inputs | {own: turns}, outputs={}))
            if tried[0] < MOST * error:
                error, layouts = tried
    for kind, turned_ones in (("input", layouts.inputs), ("output", layouts.outputs)):
        for own, turns in turned_ones.items():
            notes.append(rearranged(role, kind, own, any(turn.op == "Transpose" for turn in turns)))
    return pair.with_side(role, replace(side, layouts=layouts))


def _nearest(ours: Value, theirs: Value, is_usual: bool) -> tuple[float, tuple[Turn, ...]]:
    """Find the turns that bring an output nearest to its twin, and give the distance that is left.

    Unless channels last `is_usual` for a side, values in another order under one shape are a fault, and no layout.
    """
    if not (isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray)):
        return 0.0, ()
    ways = turns_between(ours.shape, theirs.shape, moves_channels=is_usual or ours.shape != theirs.shape) or [()]
    errors = [length_of_difference(turned(ours, turns), theirs) for turns in ways]
    best = int(np.argmin(errors)) if min(errors) < MOST * errors[0] else 0
    return errors[best], ways[best]


def with_same_draws(
    pair: Pair, seed: int, notes: list[str], first_sample: Callable[[], Values]
) -> tuple[Pair, str | None]:
    """Give both sides' random nodes the same draws. Return the pair, and the reason if that cannot be done."""
    pair, sides = replace(pair, has_same_draws=True), pair.sides
    ours, theirs = map(_random_nodes, sides)
    if not (ours or theirs):
        return pair, None
    both_graphs = all(side.onnx for side in sides)
    can_be_explained = all(side.onnx or side.precision for side in sides)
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
        for side in filter(None, (each.onnx for each in sides))
    ]
    if left := _random_nodes(fixed[0]) or _random_nodes(fixed[1]):
        return replace(pair, has_same_draws=False), headlines.random_by_design(left, is_one_sided=False)
    notes.append(same_draws(theirs))
    return replace(pair, reference=fixed[0], candidate=fixed[1]), None


def _shared_with_source(pair: Pair, seed: int, sample: Values) -> Pair | None:
    """Give a source program's random operations the draws of the graph's nodes, in the order that agrees best."""
    ((role, graph),) = ((role, side.onnx) for role, side in pair.by_role.items() if side.onnx)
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
    return random_nodes(side.onnx.graph) if side.onnx else []


def _kind(node: Node) -> str:
    return node.op.removesuffix("Like")


# What the report says


def other_layout(kind: str, name: str, have: object, wanted: object) -> str:
    return f"The candidate's {kind} \"{name}\" is {have}, and the reference's {wanted}: it was rearranged to compare."


def rearranged(role: Role, kind: str, name: str, is_transposed: bool) -> str:
    how = "its channels in another place" if is_transposed else "an axis of 1 more or less"
    return f'The {role}\'s {kind} "{name}" has {how}: it was rearranged to compare.'


def same_draws(nodes: Sequence[NodeName]) -> str:
    return f"{listing(nodes)} {'are' if nodes[1:] else 'is'} random by design; every run was given the same draws."
