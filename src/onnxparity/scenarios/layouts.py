"""A candidate that takes the reference's input with its channels last, or with an axis of 1 more or less."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from onnx import helper

from onnxparity.graph import Constant, Graph, Node
from onnxparity.graph.edit import renamed
from onnxparity.report import note
from onnxparity.tensors.layout import Turn, turn_between
from onnxparity.tensors.values import Spec
from onnxparity.trial import Pair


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
            notes.append(note.other_layout("input" if own in inputs else "output", own, spec, graph.spec(own)))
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
