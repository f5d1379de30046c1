"""The operators that store their weights as codes. Each has one rule: what it is in floats."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from onnxparity.graph.codes import Codes, codes_of
from onnxparity.graph.model import Constant, Graph, Node

# From bitsandbytes, whose numbers for the types are 0 and 1.
_FP4 = [sign * level / 12 for sign in (1, -1) for level in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_NF4 = [-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0]
_NF4 += [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1]
_OF_THE_CODES = ("bits", "block_size", "quant_type", "weights_prepacked")
"""How the attributes of QMoE end that MoE does not have."""


@dataclass(frozen=True)
class CodedWeight:
    names: tuple[str, ...]
    """The constants that it is made from, the integers first."""
    codes: Codes
    is_turned: bool = False
    """Whether the float operator reads it transposed."""


@dataclass(frozen=True)
class InFloats:
    """The operator that a coded one stands for."""

    kind: Node
    """Has its operator and its attributes."""
    operands: list[str | CodedWeight]
    bias: str = ""
    """What is added to its result."""

    @property
    def weights(self) -> list[CodedWeight]:
        return [each for each in self.operands if isinstance(each, CodedWeight)]


def in_floats(graph: Graph, node: Node) -> InFloats | None:
    """Apply a node's rule. None if it has none, or if it is of a form that the rule does not cover."""
    rule = _RULES.get(node.op) if node.domain == "com.microsoft" else None
    return rule(graph, node, (*node.inputs, *[""] * 16)) if rule else None


def _product(operand: str, names: tuple[str, ...], codes: Codes, bias: str = "") -> InFloats:
    weight = CodedWeight(tuple(filter(None, names)), codes, is_turned=True)
    return InFloats(Node.make("MatMul", [], "result"), [operand, weight], bias)


def _nbits(graph: Graph, node: Node, inputs: tuple[str, ...]) -> InFloats | None:
    codes, bits = codes_of(graph, inputs[1:4], node), node.attributes.get("bits", 4)
    if codes is None or inputs[4] or 8 % bits:  # reordered, or in no whole bytes
        return None
    codes = replace(codes, shape=(node.attributes["N"], node.attributes["K"]), axis=1, bits=bits)
    return _product(inputs[0], inputs[1:4], codes, inputs[5])


def _bnb4(graph: Graph, node: Node, inputs: tuple[str, ...]) -> InFloats | None:
    codes, settings = codes_of(graph, inputs[1:3], node), node.attributes
    if codes is None or settings["K"] % 2 or not settings.get("transB", 1):
        return None
    # Its blocks run on from row to row, so they are cut into parts that do not.
    shape, part = (settings["N"], settings["K"]), math.gcd(codes.block, settings["K"])
    scale = Constant.of(np.repeat(codes.scale.array(), codes.block // part)[: math.prod(shape) // part])
    table = _NF4 if settings["quant_type"] else _FP4
    return _product(inputs[0], inputs[1:3], Codes(codes.integers, scale, None, shape, 1, part, 4, True, tuple(table)))


def _experts(graph: Graph, node: Node, inputs: tuple[str, ...]) -> InFloats | None:
    settings, operands = node.attributes, list[str | CodedWeight](inputs[:2])
    if settings.get("quant_type", b"int") != b"int" or any(inputs[14:]):
        return None
    for layer in (layer for layer in range(3) if inputs[2 + 3 * layer]):
        stored, scale, bias = inputs[2 + 3 * layer : 5 + 3 * layer]
        names = tuple(filter(None, (stored, scale, inputs[11 + layer])))
        bits = settings.get(f"fc{layer + 1}_expert_weight_bits", settings.get("expert_weight_bits", 4))
        if not (codes := codes_of(graph, names, node)) or 8 % bits or len(codes.shape) != 3:
            return None
        shape = (*codes.shape[:2], codes.shape[2] * 8 // bits)
        block = shape[2] * math.prod(shape[:2]) // codes.scale.size
        operands += [CodedWeight(names, replace(codes, shape=shape, axis=2, block=block, bits=bits)), bias]
    kept = {name: value for name, value in settings.items() if not name.endswith(_OF_THE_CODES)}
    kind = Node.make("MoE", [], "result", domain=node.domain, **kept)
    return InFloats(kind, operands if operands[-1] else operands[:-1])


_RULES: dict[str, Callable[[Graph, Node, tuple[str, ...]], InFloats | None]] = {
    "MatMulBnb4": _bnb4,
    "MatMulNBits": _nbits,
    "QMoE": _experts,
}
