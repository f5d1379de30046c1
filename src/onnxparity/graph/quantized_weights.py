"""The floats that a quantized graph's stored integers stand for, in QDQ, dynamic and MatMulNBits form."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from onnxparity.graph import ops
from onnxparity.graph.model import Constant, Graph, Node
from onnxparity.policy import UNDERUSED
from onnxparity.tensors.values import Array, is_float, rounding_step

_FUSED_PRODUCTS = {"DynamicQuantizeMatMul": (2, 3), "MatMulIntegerToFloat": (3, 5)}
"""The positions of the weight's scale and zero point among the inputs."""


@dataclass(frozen=True)
class Codes:
    """Stored integers, with one scale in all, for each position along an axis, or for each block along it."""

    integers: Constant
    scale: Constant
    zero: Constant | None
    shape: tuple[int, ...]
    axis: int
    block: int = 0
    bits: int = 0
    """For MatMulNBits, which has a row for each output channel, packed with the low bits first."""

    @property
    def channel_axis(self) -> int:
        """The axis along which it is decoded in pieces. No piece shares a scale with another, unless all do."""
        if self.block:
            return int(self.axis == 0 and len(self.shape) > 1)
        return self.axis if self.scale.size > 1 else 0

    def decode(self) -> tuple[Array, Array]:
        """Give the values, and the step of each one's grid. Raises ValueError if the scales do not fit."""
        return next(self.pieces(math.prod(self.shape)))[1:]

    def pieces(self, size: int) -> Iterator[tuple[tuple[slice, ...], Array, Array]]:
        """Decode about `size` elements at a time. Each piece comes with its place in the whole."""
        integers, scale = self._by_row(self.integers), self._by_row(self.scale)
        zero = self._by_row(self.zero) if self.zero else np.array(1 << self.bits >> 1)
        axis, length = self.channel_axis, self.shape[self.channel_axis] if len(self.shape) > 1 else 0
        stride = max(size * length // max(math.prod(self.shape), 1), 1)
        for start in range(0, length or 1, stride):
            part = (*[slice(None)] * axis, slice(start, start + stride)) if length else ()
            levels = self._unpacked(integers[part])
            levels = levels[:, : self.shape[1]] if self.bits else levels
            step = self._spread(scale, part)
            values = np.asarray((levels - self._spread(zero, part)) * step)
            yield part, values, np.broadcast_to(np.abs(step), levels.shape)

    def _by_row(self, constant: Constant) -> Array:
        return constant.array().reshape(self.shape[0], -1) if self.bits else constant.array()

    def _unpacked(self, stored: Array) -> Array:
        if self.bits and stored.dtype == np.uint8:
            fields = [stored >> shift & (1 << self.bits) - 1 for shift in range(0, 8, self.bits)]
            stored = np.stack(fields, -1).reshape(len(stored), -1)
        return np.asarray(stored).astype(np.float32)

    def _spread(self, parameter: Array, part: tuple[slice, ...]) -> Array:
        """Give a scale or a zero point in a shape that fits a piece."""
        if parameter.size == 1 and not (self.bits and parameter.ndim):
            return parameter.astype(np.float32).reshape(())
        if self.block:
            repeated = np.repeat(self._unpacked(parameter[part]), self.block, self.axis)
            return repeated[(*[slice(None)] * self.axis, slice(self.shape[self.axis]))]
        along = parameter.astype(np.float32).reshape(-1, *[1] * (len(self.shape) - 1 - self.axis))
        return along[part[-1:]] if self.axis == self.channel_axis else along


def codes_of(graph: Graph, names: Sequence[str], reader: Node) -> Codes | None:
    """Put together the constants of these names: integers, scale and any zero point. None if one is no constant."""
    if len(names) < 2 or not all(names[:2]) or not all(name in graph.used_constants for name in names if name):
        return None
    integers, scale = graph.constants[names[0]], graph.constants[names[1]]
    zero = graph.constants[names[2]] if any(names[2:]) else None
    axis = reader.attributes.get("axis", 1) if reader.op == "DequantizeLinear" else -1
    block = reader.attributes.get("block_size", 0)
    return Codes(integers, scale, zero, integers.shape, axis % max(len(integers.shape), 1), block)


def packed_codes(graph: Graph, node: Node) -> Codes | None:
    """Give the weights of a MatMulNBits; None if they are reordered, or do not fill whole bytes."""
    codes, bits = codes_of(graph, node.inputs[1:4], node), node.attributes.get("bits", 4)
    if codes is None or any(node.inputs[4:5]) or 8 % bits:
        return None
    return replace(codes, shape=(node.attributes["N"], node.attributes["K"]), axis=1, bits=bits)


def fitting_steps(peaks: Array, steps: Array) -> Array:
    """Give the step that each group of weights with one scale is held to, from its largest weight and its own step.

    A scale that is far too large, such as the 1 that a quantizer gives to zeros, would excuse any weight. Such a group
    is held to the usual step of the others.
    """
    with np.errstate(all="ignore"):
        levels = np.nan_to_num(peaks / steps, posinf=0)
    is_filled = levels > UNDERUSED * levels.max(initial=0) / 2  # an unsigned grid may have all its steps on one side
    return np.where(is_filled, steps, np.minimum(steps, np.median(steps[is_filled]) if is_filled.any() else 0))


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
    elif node.op == "MatMulNBits":
        names = inputs[1:4]
    else:
        return
    if codes := packed_codes(graph, node) if node.op == "MatMulNBits" else codes_of(graph, names, node):
        yield StoredWeight(reader, tuple(filter(None, names)), math.prod(codes.shape), codes.decode)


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
