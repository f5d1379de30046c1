"""A module's weights in the forms that exporters store them in: as they are, computed, folded, joined or split."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from onnxparity.graph import Graph, Node
from onnxparity.sides.base import Weight
from onnxparity.tensors.values import Array, holds_floats, widened

if TYPE_CHECKING:
    from onnxparity.sides.pytorch.run import ModuleTrace

Own = dict[Node, dict[str, Array]]
"""For each operation, the float parameters and buffers that it reads, in the order of its arguments."""


def exportable_weights(run: "ModuleTrace", piece: Graph) -> list[Weight]:
    """List the weights of a piece of the module's call. A form that the export does not have finds no partner."""
    own = {node: _read_by(run, node) for node in piece.nodes}
    plain = [Weight(name, node, array) for node, arrays in own.items() for name, array in arrays.items()]
    return [*plain, *_computed(run, piece, own), *_folded(run, piece, own), *_joined(run, piece), *_split(plain)]


def _read_by(run: "ModuleTrace", node: Node) -> dict[str, Array]:
    names = run.operation_of(node).weights
    arrays = run.side.weights(names) if names else {}
    return {name: widened(array) for name, array in arrays.items() if holds_floats(array)}


def _computed(run: "ModuleTrace", piece: Graph, own: Own) -> Iterator[Weight]:
    """Yield what the module makes from weights alone and then applies to its data, as with `weight_norm`."""
    data = run.graph.data
    for reader in (node for node in piece.nodes if node.outputs[0] in data):
        for name in (name for name in reader.reads if name in piece.producer and name not in data):
            sources = [weight for node in piece.cut([name]).nodes for weight in own[node]]
            if sources and holds_floats(value := run.values.get(name)):
                yield Weight(" with ".join(sources), reader, value)


def _folded(run: "ModuleTrace", piece: Graph, own: Own) -> Iterator[Weight]:
    """Yield each layer's weight and bias with the batch normalization after it folded in."""
    for norm in (node for node in own if node.op == "batch_norm"):
        layer = piece.producer.get(norm.reads[0])
        parts = {name.rpartition(".")[2]: array for name, array in own[norm].items()}
        if not (layer and own[layer] and {"running_mean", "running_var"} <= parts.keys()):
            continue
        # The momentum, which comes before it, is the only other float among the arguments.
        epsilon = next((each for each in reversed(run.operation_of(norm).numbers) if isinstance(each, float)), 0)
        scale = parts.get("weight", 1) / np.sqrt(parts["running_var"] + epsilon)
        (name, kernel), *others = own[layer].items()
        bias = others[0][1] if others else np.zeros_like(scale)
        axis = 1 if "transpose" in layer.op else 0
        if kernel.shape[axis : axis + 1] == bias.shape == scale.shape:
            along_axis = scale.reshape(-1, *[1] * (kernel.ndim - 1 - axis))
            where = run.operation_of(norm).module
            yield Weight(f"{name} with {where}", layer, kernel * along_axis)
            yield Weight(f"the bias of {where}", layer, (bias - parts["running_mean"]) * scale + parts.get("bias", 0))


def _joined(run: "ModuleTrace", piece: Graph) -> Iterator[Weight]:
    """Yield the weights, and the biases, of the linear layers that read one value, as a fused QKV product has them.

    The piece may have only one of those layers, where the graph's piece cuts its part out of the fused result.
    """
    for source, reader in {node.reads[0]: node for node in piece.nodes if node.op == "linear"}.items():
        layers = [node for node in run.graph.readers[source] if node.op == "linear"]
        if len(layers) == 1:
            continue
        arrays = {name: array for node in layers for name, array in _read_by(run, node).items()}
        for rank in (2, 1):
            parts = {name: array for name, array in arrays.items() if array.ndim == rank}
            if len(parts) > 1 and len({array.shape[1:] for array in parts.values()}) == 1:
                yield Weight(" with ".join(parts), reader, np.concatenate(list(parts.values())))


def _split(weights: list[Weight]) -> Iterator[Weight]:
    """Yield the parts of the one projection that `MultiheadAttention` keeps for its queries, keys and values."""
    for weight in (each for each in weights if each.name.endswith(("in_proj_weight", "in_proj_bias"))):
        third = len(weight.array) // 3
        # The keys and values stay together where they are made from one input.
        for start, end in ((0, third), (third, 2 * third), (2 * third, 3 * third), (third, 3 * third)):
            yield Weight(f"{weight.name}[{start}:{end}]", weight.reader, weight.array[start:end])
