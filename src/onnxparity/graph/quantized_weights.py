"""The floats that a quantized graph's weights stand for, wherever and however it stores them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxparity.graph import ops
from onnxparity.graph.coded import in_floats
from onnxparity.graph.codes import Codes, codes_of
from onnxparity.graph.model import Graph, Node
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
    codes: Codes | None = None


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
    return "MatMul" in reader.op and reader.op not in ops.CODED and reader.inputs[0] != name


def _reader(graph: Graph, name: str) -> Node | None:
    """Find the first node that applies a constant to data."""
    return next((node for node in graph.downstream([name]) if node.outputs[0] in graph.data), None)


def _quantized(graph: Graph, node: Node) -> Iterator[StoredWeight]:
    inputs, reader = (*node.inputs, *[""] * 6), node
    if node.op == "DequantizeLinear":
        maker = graph.producer.get(inputs[0])
        is_table = maker is not None and maker.op == "Gather"
        names = (maker.inputs[0] if maker and is_table else inputs[0], *inputs[1:3])
        reader = (maker if is_table else _reader(graph, node.outputs[0])) or node
    elif node.op in ("MatMulInteger", "ConvInteger"):
        names = (inputs[1], _scale_after(graph, node), inputs[3])
    elif node.op in _FUSED_PRODUCTS:
        names = (inputs[1], *(inputs[slot] for slot in _FUSED_PRODUCTS[node.op]))
    else:
        for each in coded.weights if (coded := in_floats(graph, node)) else ():
            yield StoredWeight(node, each.names, math.prod(each.codes.shape), each.codes.decode, each.codes)
        return
    if codes := codes_of(graph, names, node):
        yield StoredWeight(reader, tuple(filter(None, names)), math.prod(codes.shape), codes.decode, codes)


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


def _floats(graph: Graph, name: str) -> tuple[Array, Array]:
    values = graph.constants[name].array().astype(np.float32)
    return values, np.abs(values) * rounding_step(graph.constants[name].dtype)
