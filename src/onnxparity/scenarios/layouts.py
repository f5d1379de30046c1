"""A side that takes the other's input with its channels last, or with an axis of 1 more or less."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from onnx import helper

from onnxparity.findings import Role, other_role
from onnxparity.graph import Constant, Graph, Node
from onnxparity.graph.edit import renamed
from onnxparity.policy import MOST
from onnxparity.sides.parts import Layouts
from onnxparity.tensors.distance import length_of_difference
from onnxparity.tensors.layout import Turn, turn_between, turned, turns_between
from onnxparity.tensors.values import Spec, Value, Values
from onnxparity.trial import Pair, unchanged


def in_one_layout(pair: Pair, notes: list[str]) -> Pair:
    """Give the candidate's graph the nodes that let it take the reference's inputs, and give its outputs.

    An output is turned only beside such an input. By itself, another shape is as likely a fault.
    """
    reference, side = pair.reference, pair.candidate.fragments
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
        have = graph.spec(name)
        if turn := turn_between(wanted, have) if name in graph.inputs else turn_between(have, wanted):
            graph = _turned(graph, name, wanted, turn)
    return graph


def _turned(graph: Graph, name: str, spec: Spec, turn: Turn) -> Graph:
    """Put a node between an input or an output and the rest of the graph, and declare it anew."""
    inner, axes = (f"{name}~{word}{len(graph.nodes)}" for word in ("turned", "axes"))
    source, target = (name, inner) if name in graph.inputs else (inner, name)
    if turn.op == "Transpose":
        node = Node.make(turn.op, [source], target, perm=turn.axes)
    elif graph.opsets[""] < 13:  # from which on the axes are an input
        node = Node.make(turn.op, [source], target, axes=turn.axes)
    else:
        node = Node.make(turn.op, [source, axes], target)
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


# What the report says


def other_layout(kind: str, name: str, have: object, wanted: object) -> str:
    return f"The candidate's {kind} \"{name}\" is {have}, and the reference's {wanted}: it was rearranged to compare."


def rearranged(role: Role, kind: str, name: str, is_transposed: bool) -> str:
    how = "its channels in another place" if is_transposed else "an axis of 1 more or less"
    return f'The {role}\'s {kind} "{name}" has {how}: it was rearranged to compare.'
