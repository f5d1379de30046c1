"""The reproduction of a fault that small graphs show by themselves."""

from dataclasses import replace

import onnx

from onnxparity.causes.explanation import Explanation, Piece
from onnxparity.graph.edit import renamed
from onnxparity.graph.model import all_nodes
from onnxparity.graph.serialize import to_proto, type_with_free_sizes
from onnxparity.repro.script import Reproduction, feeds_text
from onnxparity.repro.smallest import Shrinker
from onnxparity.repro.symptom import sighting_at
from onnxparity.tensors.values import Array, Values
from onnxparity.wording import listing


def of_pieces(fault: Explanation, seed: int | None) -> Reproduction | None:
    """Shrink the fault's site. With a seed, the weights are replaced by random ones."""
    site, is_invalid = fault.site, fault.cause == "invalid-model" and fault.at_fault != "unknown"
    if site is None or not (sighting := sighting_at(site, checked=is_invalid and len(site.pieces) == 1)):
        return None
    shrinker = Shrinker(site, sighting, fault.labels)
    remarks = [] if seed is None else [randomized(shrinker.disguise(seed))]
    shrinker.shrink()
    site, sighting = shrinker.site, shrinker.sighting
    pieces = {role: _with_shared_names(piece) for role, piece in site.pieces.items()}
    calls, models = {}, {}
    for role, piece in pieces.items():
        feeds = feeds_text({name: piece.wiring[name] for name in piece.graph.inputs}, site.inputs)
        calls[role] = piece.engine.script(f'str(HERE / "{role}.onnx")', feeds, sighting.output)
        models[role] = _model(piece, site.inputs, sighting.output, sighting.results.get(role))
    timeout = next(iter(pieces.values())).engine.workspace.timeout
    return Reproduction(calls, site.inputs, sighting, timeout, models, remarks=remarks)


def _with_shared_names(piece: Piece) -> Piece:
    """Give the piece's inputs the site's names, so that one piece's file can be put in place of the other's."""
    graph = piece.graph
    names = {name: piece.wiring[name][0] for name in graph.inputs}
    inner = {name for node in all_nodes(node.proto for node in graph.nodes) for name in node.output}
    is_taken = not inner.union(graph.used_constants).isdisjoint((*names, *names.values()))
    if is_taken or len(set(names.values())) < len(names):
        return piece
    outputs = tuple(names.get(name, name) for name in graph.outputs)
    graph = replace(renamed(graph, names), inputs=tuple(names.values()), outputs=outputs)
    return replace(piece, graph=graph, wiring={shared: piece.wiring[name] for name, shared in names.items()})


def _model(piece: Piece, inputs: Values, output: int, result: Array | None) -> onnx.ModelProto:
    graph = piece.graph
    if result is not None:
        graph = replace(graph, declared={**graph.declared, graph.outputs[output]: type_with_free_sizes(result)})
    domains = {node.domain for node in all_nodes(node.proto for node in graph.nodes)} | {""}
    graph = replace(graph, opsets={domain: version for domain, version in graph.opsets.items() if domain in domains})
    model = to_proto(graph, piece.feeds(inputs), typed_outputs=True)
    for node in all_nodes(model.graph.node):  # exporters keep the user's stack traces there
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
    inferred = onnx.shape_inference.infer_shapes(model).graph.output
    for value, known in zip(model.graph.output, inferred, strict=True):
        if not value.HasField("type"):
            value.CopyFrom(known)
    return model


# What the report says


def randomized(kept: list[str]) -> str:
    return f"Not random, and so still yours: {listing(kept, 20)}." if kept else "The weights and inputs are random."
