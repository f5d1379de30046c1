"""Sites with fewer nodes. What comes after a blamed node is never frozen, or the fault would move into the input."""

from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from onnxparity.causes.explanation import Piece, Site
from onnxparity.errors import RunError
from onnxparity.graph import Constant, Graph
from onnxparity.graph.likeness import origin
from onnxparity.repro.symptom import values_in
from onnxparity.tensors.distance import plainly_close
from onnxparity.tensors.values import cast, holds_floats


def with_fewer_nodes(site: Site, blamed: Container[str]) -> Iterator[Site]:
    """Yield sites with fewer nodes, the boldest steps first."""
    yield from _with_shapes_folded(site, blamed)
    if len(site.pieces) == 2:
        yield from reversed(list(_ending_earlier(site, blamed)))
        yield from _starting_later(site, blamed)


def _tainted(graph: Graph, blamed: Container[str]) -> set[str]:
    """Give the values that the blamed nodes make, and all that depend on them."""
    made = {name for node in graph.nodes if node.label in blamed for name in node.outputs}
    return made | {name for node in graph.downstream(made) for name in node.outputs}


def _with_graphs(site: Site, graphs: list[Graph]) -> Site:
    pieces = {role: replace(site.pieces[role], graph=graph) for role, graph in zip(site.pieces, graphs, strict=True)}
    used = {piece.wiring[name][0] for piece in pieces.values() for name in piece.graph.inputs}
    return Site(pieces, {name: value for name, value in site.inputs.items() if name in used})


def _with_shapes_folded(site: Site, blamed: Container[str]) -> Iterator[Site]:
    """Yield the site with constants in place of what comes from shapes and constants alone."""
    graphs = []
    for piece in site.pieces.values():
        graph, tainted = piece.graph, _tainted(piece.graph, blamed)
        folded = {name for name in graph.producer if name not in graph.data and name not in (*tainted, *graph.outputs)}
        names = [name for name in graph.cut(graph.outputs, folded).inputs if name in folded]
        with suppress(RunError):
            values = piece.engine.unoptimized().run(graph.cut(names), piece.feeds(site.inputs)) if names else {}
            constants = {name: Constant.of(value) for name, value in values.items() if isinstance(value, np.ndarray)}
            kept = (node for node in graph.nodes if constants.keys().isdisjoint(node.outputs))
            graph = graph.rebuilt(kept, constants).cut(graph.outputs)
        graphs.append(graph)
    if sum(len(graph.nodes) for graph in graphs) < sum(len(piece.graph.nodes) for piece in site.pieces.values()):
        yield _with_graphs(site, graphs)


def _ending_earlier(site: Site, blamed: Container[str]) -> Iterator[Site]:
    """Yield sites that end ever further back from the outputs, while both pieces end in the same operator."""
    graphs = [piece.graph for piece in site.pieces.values()]
    tainted = [_tainted(graph, blamed) for graph in graphs]
    ends = [graph.outputs[0] for graph in graphs]
    while len(graphs[0].outputs) == 1:
        ends = [
            origin(graph, name)[0] if origin(graph, name)[0] in made else name
            for graph, name, made in zip(graphs, ends, tainted, strict=True)
        ]
        ours, theirs = (graph.producer.get(name) for graph, name in zip(graphs, ends, strict=True))
        if ours is None or theirs is None:
            return
        if ends != [graph.outputs[0] for graph in graphs]:
            yield _with_graphs(site, [graph.cut([name]) for graph, name in zip(graphs, ends, strict=True)])
        pairs = zip(ours.inputs, theirs.inputs, strict=False)
        operands = [pair for pair in pairs if pair[0] in tainted[0] or pair[1] in tainted[1]]
        if ours.op != theirs.op or ours.label in blamed or theirs.label in blamed or not operands:
            return
        ends = list(operands[0])


def _starting_later(site: Site, blamed: Container[str]) -> Iterator[Site]:
    """Yield sites in which a value that both pieces compute alike is an input."""
    pieces = list(site.pieces.values())
    ours, theirs = (_untainted_values(piece, site, blamed) for piece in pieces)
    for own, other in ((own, other) for own in reversed(ours) for other in reversed(theirs)):
        names = (own, other)
        if all(name in piece.graph.inputs for name, piece in zip(names, pieces, strict=True)):
            continue
        retyped = theirs[other] if holds_floats(theirs[other]) else cast(theirs[other], ours[own].dtype)
        if plainly_close(ours[own], retyped):
            shared = pieces[0].wiring[own][0] if own in pieces[0].graph.inputs else own
            rewired = {
                role: replace(piece, wiring=piece.wiring | {name: (shared, values[name].dtype)})
                for (role, piece), name, values in zip(site.pieces.items(), names, (ours, theirs), strict=True)
            }
            graphs = [piece.graph.cut(piece.graph.outputs, [name]) for piece, name in zip(pieces, names, strict=True)]
            yield _with_graphs(Site(rewired, {shared: ours[own]} | site.inputs), graphs)


def _untainted_values(piece: Piece, site: Site, blamed: Container[str]) -> dict[str, np.ndarray]:
    hidden = _tainted(piece.graph, blamed).union(piece.graph.outputs)
    data = {name: value for name, value in values_in(piece, site).items() if name in piece.graph.data}
    arrays = {name: value for name, value in data.items() if isinstance(value, np.ndarray) and value.dtype != object}
    return {name: value for name, value in arrays.items() if name not in hidden}
