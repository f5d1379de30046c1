"""Replacing the random nodes of a graph by fixed draws, so that two sides can be compared at all."""

import zlib
from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper

from onnxparity.graph.model import DRAW_KEY, Constant, Graph, Node, random_nodes
from onnxparity.tensors.values import Array

_POOL = 65521  # a prime, so that the draws repeat in step with no axis
_FIRST_OPSET_WITH_RANGE = 11
"""The nodes that replace a random one need Range, which earlier opsets lack."""


def has_fixed_draws(graph: Graph) -> bool:
    return any(DRAW_KEY in node.metadata for node in graph.nodes)


def pools(seed: int, stream: str) -> tuple[Array, Array]:
    """Draw a stream's standard normal numbers and its uniform ones. A value takes them in order, over and over."""
    first, second = (np.random.default_rng([seed, zlib.crc32(stream.encode())]) for _ in range(2))
    return first.standard_normal(_POOL), second.random(_POOL)


def with_fixed_draws(graph: Graph, seed: int, stream: Callable[[Node], str]) -> Graph:
    """Replace the graph's random nodes by fixed draws, where that can be done.

    Nodes to which `stream` gives the same name get the same numbers.
    """
    nodes = list(graph.nodes)
    constants: dict[str, Constant] = {}
    for node in random_nodes(graph):
        if node in graph.position and node.op != "Multinomial" and graph.opsets[""] >= _FIRST_OPSET_WITH_RANGE:
            recipe = _Recipe(graph, node, *pools(seed, stream(node)))
            nodes.remove(node)
            nodes += [Node(each.proto, node.label).marked(DRAW_KEY, node.op) for each in recipe.nodes]
            constants |= recipe.constants
    return graph.rebuilt(nodes, constants)


class _Recipe:
    """Ordinary nodes that compute one random node's outputs from a pool of numbers, at any shape."""

    def __init__(self, graph: Graph, node: Node, normal: Array, uniform: Array) -> None:
        self.node = node
        self.nodes: list[Node] = []
        self.constants: dict[str, Constant] = {}
        settings = graph.settings(node)
        like = graph.dtypes.get(node.inputs[0]) if node.inputs else None
        dtype = settings.get("dtype") or helper.np_dtype_to_tensor_dtype(like or np.dtype(np.float32))
        if node.op.startswith("RandomNormal"):
            pool = settings["mean"] + settings["scale"] * normal
        else:
            low, high = settings.get("low", 0), settings.get("high", 1)
            pool = low + (high - low) * uniform
        shape = self.add("Shape", node.inputs[0]) if node.inputs else self.constant(np.array(settings["shape"], "i8"))
        draws = self.spread(pool.astype(np.float32), shape)
        if node.op == "Bernoulli":
            draws = self.add("Less", draws, self.as_float(node.inputs[0]))
        elif node.op == "Dropout":
            draws = self.dropout(draws)
        self.nodes.append(Node.make("Cast", [draws], node.outputs[0], to=dtype))

    def spread(self, pool: Array, shape: str) -> str:
        zero, one, length = (self.constant(np.array(number, np.int64)) for number in (0, 1, _POOL))
        places = self.add("Range", zero, self.add("Size", self.add("ConstantOfShape", shape)), one)
        return self.add("Reshape", self.add("Gather", self.constant(pool), self.add("Mod", places, length)), shape)

    def dropout(self, draws: str) -> str:
        data, ratio, _ = self.node.inputs
        ratio = self.as_float(ratio) if ratio else self.constant(np.array(0.5, np.float32))
        kept = self.add("Not", self.add("Less", draws, ratio))
        self.nodes += [Node.make("Identity", [kept], mask) for mask in self.node.outputs[1:]]
        share = self.add("Sub", self.constant(np.array(1, np.float32)), ratio)
        return self.add("Div", self.add("Mul", self.as_float(data), self.as_float(kept)), share)

    def as_float(self, name: str) -> str:
        return self.add("Cast", name, to=onnx.TensorProto.FLOAT)

    def add(self, op: str, *inputs: str, **attributes: int) -> str:
        name = f"{self.node.outputs[0]}~draw{len(self.nodes)}"
        self.nodes.append(Node.make(op, inputs, name, **attributes))
        return name

    def constant(self, array: Array) -> str:
        name = f"{self.node.outputs[0]}~fixed{len(self.constants)}"
        self.constants[name] = Constant.of(array)
        return name
