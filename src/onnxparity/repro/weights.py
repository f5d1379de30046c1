"""Sites whose weights and inputs are random, for users who cannot share theirs."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx

from onnxparity.causes.explanation import Site
from onnxparity.graph import Constant, Graph
from onnxparity.graph.edit import with_constants
from onnxparity.graph.likeness import is_narrowed
from onnxparity.graph.model import all_nodes
from onnxparity.repro.tensors import is_one_structure
from onnxparity.tensors.values import Array, cast, holds_floats, is_float, is_integer, precise, same_bits

_SETTINGS_READERS = ("Resize", "Upsample", "OneHot")
_MOST_SETTINGS = 16
"""Up to this many integers are taken for a shape, axes or pads, which have two for each axis, and not for data."""


def weights_of(graph: Graph) -> dict[str, Constant]:
    """Find the graph's learned numbers, as against scalars, shapes and other settings."""
    settings = {name for node in graph.nodes if node.op in _SETTINGS_READERS for name in node.inputs[1:]}
    return {name: each for name, each in graph.used_constants.items() if _is_weight(each) and name not in settings}


def _is_weight(constant: Constant) -> bool:
    is_setting = is_integer(constant.dtype) and constant.dtype.itemsize > 1 and constant.size <= _MOST_SETTINGS
    return constant.size > 1 and not is_setting


def holders_of_weights(graph: Graph) -> list[str]:
    """Name the nodes whose attributes or subgraphs hold data, as a tree ensemble's do. That is never replaced."""

    def holds(attribute: onnx.AttributeProto) -> bool:
        tensors = filter(lambda tensor: tensor.data_type, (attribute.t, *attribute.g.initializer))
        is_list = len(attribute.floats) > 1 or len(attribute.strings) > 1 or len(attribute.ints) > _MOST_SETTINGS
        return is_list or any(_is_weight(Constant(tensor)) for tensor in tensors)

    attributes = {node: [each for inner in all_nodes([node.proto]) for each in inner.attribute] for node in graph.nodes}
    return [repr(node) for node in graph.nodes if any(map(holds, attributes[node]))]


def shared_weights(site: Site) -> list[list[str]]:
    """List the weights that all pieces have alike, by their name in each. One that a piece has folded in must stay."""
    first, *others = (weights_of(piece.graph) for piece in site.pieces.values())
    shared = []
    for name, weight in first.items():
        copies = [next((own for own in other if _alike(weight, other[own])), "") for other in others]
        if all(copies):
            shared.append([name, *copies])
    is_all = all(len(shared) == len(weights) for weights in (first, *others))
    numbers = [names for names in shared if is_float(first[names[0]].dtype) or is_integer(first[names[0]].dtype)]
    return numbers if is_all or is_one_structure(site) else []


def _alike(first: Constant, second: Constant) -> bool:
    if first.shape != second.shape:
        return False
    one, other = first.array(), second.array()
    return same_bits(one, other) or is_narrowed(one, other) or is_narrowed(other, one)


def with_random_weights(site: Site, weights: list[list[str]], rng: np.random.Generator) -> Site:
    """Replace each of these shared weights by one random draw, the same in every piece."""
    graphs = [piece.graph for piece in site.pieces.values()]
    draws = [_like(graphs[0].constants[names[0]].array(), rng) for names in weights]
    pieces = {}
    for index, (role, piece) in enumerate(site.pieces.items()):
        own = {names[index]: draw for names, draw in zip(weights, draws, strict=True)}
        constants = {name: Constant.of(cast(draw, piece.graph.constants[name].dtype)) for name, draw in own.items()}
        pieces[role] = replace(piece, graph=with_constants(piece.graph, constants))
    return replace(site, pieces=pieces)


def with_random_inputs(site: Site, rng: np.random.Generator) -> Iterator[Site]:
    """Yield the site with random float inputs, since these may be inner values from the user's weights and data."""
    # A fault may not show on every draw, so there are three.
    for _ in range(3):
        redrawn = {name: _like(value, rng) for name, value in site.inputs.items() if holds_floats(value)}
        yield replace(site, inputs=site.inputs | redrawn)


def _like(array: Array, rng: np.random.Generator) -> Array:
    """Draw random values of about the same scale and sign. Nothing else of the array goes in."""
    numbers = precise(array)[np.isfinite(precise(array))]
    if not is_float(array.dtype):
        return cast(rng.integers(numbers.min(), numbers.max(), array.shape, endpoint=True), array.dtype)
    scale = float(f"{np.sqrt(np.mean(np.square(numbers))):.1g}") if numbers.size else 1.0
    draw = np.asarray(rng.normal(0, scale, array.shape))
    return cast(np.abs(draw) if (numbers >= 0).all() else draw, array.dtype)
