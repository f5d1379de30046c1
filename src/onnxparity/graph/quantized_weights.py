"""The floats that a quantized graph's stored integers stand for, in QDQ, dynamic and MatMulNBits form."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxparity.graph import ops
from onnxparity.graph.model import Graph
from onnxparity.graph.node import Node
from onnxparity.tensors.values import Array, is_float, rounding_step

_FUSED_PRODUCTS = {"DynamicQuantizeMatMul": (2, 3), "MatMulIntegerToFloat": (3, 5)}
"""The positions of the weight's scale and zero point among the inputs."""


@dataclass(frozen=True)
class StoredWeight:
    """A constant that a node computes with."""

    reader: Node
    names: tuple[str, ...]
    """The constants that it is made from, the integers first."""
    size: int
    decode: Callable[[], tuple[Array, Array]]
    """Gives its values, and the step of each one's grid."""


def stored_weights(graph: Graph) -> list[StoredWeight]:
    """List the graph's quantized weights, and then its float ones."""
    found = [weight for node in graph.nodes for weight in _quantized(graph, node)]
    taken = {name for weight in found for name in weight.names}
    taken.update(name for node in graph.nodes if node.op.endswith("uantizeLinear") for name in node.inputs[1:])
    for name, constant in graph.used_constants.items():
        if name not in taken and name in graph.readers and is_float(constant.dtype):
            decode = partial(_floats, graph, name)
            found.append(StoredWeight(_reader(graph, name) or graph.readers[name][0], (name,), constant.size, decode))
    return found


def has_channels_last(reader: Node, name: str) -> bool:
    """Say whether a node reads a matrix with a column for each of its output channels, and not a row."""
    if reader.op == "Gemm":
        return not reader.attributes.get("transB") and reader.inputs[0] != name
    return "MatMul" in reader.op and reader.op != "MatMulNBits" and reader.inputs[0] != name


def _reader(graph: Graph, name: str) -> Node | None:
    """Find the first node that applies a fixed value to data."""
    return next((node for node in graph.downstream([name]) if node.outputs[0] in graph.data), None)


def _quantized(graph: Graph, node: Node) -> Iterator[StoredWeight]:
    inputs, reader, decode = (*node.inputs, *[""] * 6), node, partial(_linear, graph, -1, 0)
    if node.op == "DequantizeLinear":
        maker = graph.producer.get(inputs[0])
        is_table = maker is not None and maker.op == "Gather"
        names = (maker.inputs[0] if maker and is_table else inputs[0], *inputs[1:3])
        reader = (maker if is_table else _reader(graph, node.outputs[0])) or node
        decode = partial(_linear, graph, node.attributes.get("axis", 1), node.attributes.get("block_size", 0))
    elif node.op in ("MatMulInteger", "ConvInteger"):
        names = (inputs[1], _scale_after(graph, node), inputs[3])
    elif node.op in _FUSED_PRODUCTS:
        names = (inputs[1], *(inputs[slot] for slot in _FUSED_PRODUCTS[node.op]))
    elif node.op == "MatMulNBits" and not inputs[4] and 8 % node.attributes.get("bits", 4) == 0:
        names, decode = inputs[1:4], partial(_packed, graph, node)
    else:
        return
    if names[0] and names[1] and all(name in graph.constants for name in names if name):
        size = (
            node.attributes["K"] * node.attributes["N"] if node.op == "MatMulNBits" else graph.constants[names[0]].size
        )
        yield StoredWeight(reader, tuple(filter(None, names)), size, partial(decode, *names))


def _scale_after(graph: Graph, product: Node) -> str:
    """Find the weight's scale. The product is cast, and multiplied by that times the activation's scale."""
    for node in graph.downstream(product.outputs):
        if node.op == "Mul":
            makers = (graph.producer[name] for name in node.inputs if name in graph.producer)
            scales = (name for maker in makers if maker.op == "Mul" for name in maker.inputs)
            return next((name for name in scales if name in graph.constants), "")
        if node.op not in ("Cast", "Add", *ops.RESHAPING):
            break
    return ""


def _array(graph: Graph, name: str) -> Array:
    return graph.constants[name].array().astype(np.float32) if name else np.zeros((), np.float32)


def _floats(graph: Graph, name: str) -> tuple[Array, Array]:
    values = _array(graph, name)
    return values, np.abs(values) * rounding_step(graph.constants[name].dtype)


def _linear(graph: Graph, axis: int, block: int, integers: str, scale: str, zero: str) -> tuple[Array, Array]:
    """Dequantize, with one scale in all, for each position along an axis, or for each block along it."""
    levels = _array(graph, integers)

    def spread(parameter: Array) -> Array:
        if parameter.size == 1:
            return parameter.reshape(())
        if block:
            return np.repeat(parameter, block, axis).take(range(levels.shape[axis]), axis)
        return parameter.reshape(-1, *[1] * (levels.ndim - 1 - axis % levels.ndim))

    step = spread(_array(graph, scale))
    return np.asarray((levels - spread(_array(graph, zero))) * step), np.broadcast_to(np.abs(step), levels.shape)


def _packed(graph: Graph, node: Node, integers: str, scale: str, zero: str) -> tuple[Array, Array]:
    """Dequantize the weights of a MatMulNBits: a row for each output channel, packed with the low bits first."""
    width, rows, block = (node.attributes[name] for name in ("K", "N", "block_size"))
    bits = node.attributes.get("bits", 4)

    def unpacked(name: str) -> Array:
        stored = graph.constants[name].array().reshape(rows, -1)
        if stored.dtype == np.uint8:
            stored = (stored[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1).reshape(rows, -1)
        return stored.astype(np.float32)

    step = np.repeat(unpacked(scale), block, 1)[:, :width]
    centre = np.repeat(unpacked(zero), block, 1)[:, :width] if zero else 1 << bits - 1
    return (unpacked(integers)[:, :width] - centre) * step, np.abs(step)
