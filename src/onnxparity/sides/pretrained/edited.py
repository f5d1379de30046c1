"""Taking an edit of a folder's joined graph back to the one file that it is about."""

from collections.abc import Sequence
from dataclasses import replace

from onnx import helper

from onnxparity.graph import Graph, Node
from onnxparity.graph.edit import Edit, applied, with_graph, with_names, with_plain_names
from onnxparity.graph.load import Model, graph_from, load_model
from onnxparity.sides.pretrained.shipped import OF_THE_ENCODER, SWITCH, DecodingStep
from onnxparity.sides.side import OnnxSide


def edited_file(step: OnnxSide, file: OnnxSide, edits: Sequence[Edit]) -> Model | None:
    """Apply edits that were made for a step's graph to one of the files that it runs; None if they do not fit."""
    model, shipped = load_model(file.files[0]), step.shipped
    graph, names = model.graph, {}
    if isinstance(shipped, DecodingStep) and file is shipped.encoder:
        joined = {*step.graph.producer, *step.graph.used_constants}
        own = (*graph.producer, *graph.used_constants)
        names = {name: f"encoder~{name}" for name in own if f"encoder~{name}" in joined} | OF_THE_ENCODER
        names = {name: new for name, new in names.items() if name in (*own, *graph.inputs)}
    if isinstance(shipped, DecodingStep) and SWITCH in graph.inputs:
        edited = _in_branch(graph, edits, uses_cache=shipped.uses_cache)
    else:
        edited = applied(with_names(graph, names), edits)
    return with_graph(model, with_names(edited, {new: name for name, new in names.items()})) if edited else None


def _in_branch(graph: Graph, edits: Sequence[Edit], *, uses_cache: bool) -> Graph | None:
    """Edit one branch of a merged decoder. A weight that both branches share is changed for both."""
    choice = next((node for node in graph.readers[SWITCH] if node.op == "If"), None)
    attribute = "then_branch" if uses_cache else "else_branch"
    if choice is None:
        return None
    branch = choice.attributes[attribute]
    body = graph_from(branch, graph)
    body = with_names(replace(body, inputs=graph.inputs), dict(zip(body.outputs, choice.outputs, strict=True)))
    if (edited := applied(body, edits)) is None:
        return None
    edited = with_plain_names(edited)
    inner = {name: f"{name}_{attribute}" for name in choice.outputs}
    edited = with_names(edited, inner)
    shared = {name: each for name, each in edited.used_constants.items() if name in graph.constants}
    own = [each.inline() for name, each in edited.used_constants.items() if name not in shared]
    for tensor, name in zip(own, (name for name in edited.used_constants if name not in shared), strict=True):
        tensor.name = name
    outputs = [helper.make_value_info(inner[name], old.type) for name, old in zip(inner, branch.output, strict=True)]
    new = helper.make_graph([node.proto for node in edited.nodes], branch.name, [], outputs, own)
    replaced = Node(choice.edited(None, None, **{attribute: new}).proto)
    return replace(graph, opsets=edited.opsets).rebuilt(
        [replaced if node is choice else node for node in graph.nodes], shared
    )
