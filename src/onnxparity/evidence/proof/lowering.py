"""A graph as operations on real numbers, with its roundings set apart.

Casts between floats vanish, a quantizer and its dequantizers become one rounding, and stored integers become the weight
that they stand for. A node that no rule knows stays as it is, so it matches nothing in a float graph.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx

from onnxparity.evidence.proof.weights import Weight
from onnxparity.graph import Graph, Node, ops
from onnxparity.graph.coded import in_floats
from onnxparity.graph.codes import Codes, codes_of
from onnxparity.graph.likeness import only_retypes
from onnxparity.graph.model import dtype_of
from onnxparity.graph.quantization import INTEGER_PRODUCTS, integer_grid, scale_and_zero

_PACKED_TABLE = {"bits": 4, "block_size": 128, "gather_axis": 0, "quantize_axis": 1}
"""The defaults of GatherBlockQuantized."""
_MATMUL, _ADD, _GATHER = (Node.make(op, [], "result") for op in ("MatMul", "Add", "Gather"))
_CHANNEL_BIAS = Node.make("ChannelBias", [], "result")
"""A Conv's bias, which a dynamic quantizer adds in a node of its own."""


@dataclass(frozen=True, eq=False)
class Operation:
    node: Node
    """In the user's graph."""
    kind: Node
    """Has its operator and its attributes."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @property
    def is_rounding(self) -> bool:
        """Whether it only puts its one input on a grid."""
        return self.outputs[0] == _real(self.node.outputs[0]) and self.node.op in ops.QUANTIZERS


def _real(codes: str) -> str:
    """Name the numbers that a grid's integers stand for. A node that computes with the integers does not read them."""
    return f"{codes}~real"


class Lowered:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.weights = {name: Weight(name, constant) for name, constant in graph.used_constants.items()}
        self._aliases: dict[str, str] = {}
        self._quantizers: dict[str, Node] = {}
        """For each value that holds a grid's integers, the node that chose the grid."""
        self._made: dict[str, Operation] = {}
        for node in graph.nodes:
            inputs = [self.name_of(name) for name in node.inputs]
            while inputs and not inputs[-1]:
                inputs.pop()
            if not self._lower(node, inputs):
                self._add(node, node, inputs, *node.proto.output)
        self.operations = self._live()

    def name_of(self, value: str) -> str:
        """Give the name that the operations have for one of the graph's values."""
        return self._aliases.get(value, value)

    def _add(self, node: Node, kind: Node, inputs: list[str], *outputs: str) -> None:
        self._made |= dict.fromkeys(filter(None, outputs), Operation(node, kind, tuple(inputs), outputs))

    def _live(self) -> list[Operation]:
        needed, live = set(map(self.name_of, self.graph.outputs)), []
        for operation in reversed(dict.fromkeys(self._made.values())):
            if not needed.isdisjoint(operation.outputs):
                needed.update(operation.inputs)
                live.append(operation)
        return live[::-1]

    def _lower(self, node: Node, inputs: list[str]) -> bool:
        """Apply the rule for this node, and say whether there is one."""
        output = node.outputs[0]
        if node.domain not in ("", "com.microsoft") or not inputs or (node.op in _RULES and len(inputs) < 2):
            return False
        if source := self._source(node, inputs):
            self._aliases[output] = source
        elif node.op == "DynamicQuantizeLinear" or integer_grid(self.graph, node):
            self._quantizers[output] = node
            self._add(node, node, inputs[:1], _real(output))
        elif inputs[0] in self._quantizers and _moves_integers(node):
            self._quantizers[output] = self._quantizers[inputs[0]]
            self._add(node, node, [_real(inputs[0]), *inputs[1:]], _real(output))
        else:
            rule = _RULES.get(node.op)
            return bool(rule and rule(self, node, inputs))
        return True

    def _source(self, node: Node, inputs: list[str]) -> str | None:
        """Name the value that a node only passes on: in another float type, dequantized, or as a turned weight."""
        if only_retypes(self.graph, node):
            is_storage = node.op == "Cast" and getattr(dtype_of(node.attributes["to"]), "itemsize", 0) < 2
            return None if is_storage else inputs[0]
        if node.op == "DequantizeLinear":
            return self._dequantized(node, *inputs)
        if node.op == "Transpose" and node.attributes.get("perm", [1, 0]) == [1, 0]:
            return self._turned(inputs[0])
        return None

    def _dequantized(self, reader: Node, integers: str, scale: str = "", zero: str = "") -> str | None:
        """Name what integers stand for; None if they are read on another grid than they were made on."""
        if (maker := self._quantizers.get(integers)) is None:
            return self._stored(codes_of(self.graph, (integers, scale, zero), reader), integers)
        if maker.op == "DynamicQuantizeLinear":
            return _real(integers) if [scale, zero] == maker.proto.output[1:] else None
        is_same = reader.op == "DequantizeLinear" and scale_and_zero(self.graph, reader) == scale_and_zero(
            self.graph, maker
        )
        return _real(integers) if is_same else None

    def _stored(self, codes: Codes | None, name: str, *, is_turned: bool = False) -> str | None:
        return self._named(Weight(name, codes, is_turned)) if codes else None

    def _turned(self, name: str) -> str | None:
        weight = self.weights.get(name)
        if weight is None or len(weight.stored.shape) != 2:
            return None
        return self._named(replace(weight, is_turned=not weight.is_turned))

    def _named(self, weight: Weight) -> str:
        self.weights[name := f"{weight.name}~{len(self.weights)}"] = weight
        return name

    def _maker(self, name: str, *kinds: str) -> Operation | None:
        maker = self._made.get(name)
        return maker if maker and maker.kind.op in kinds else None

    def _table(self, node: Node, inputs: list[str]) -> bool:
        """Rows that are looked up and then dequantized are rows of the dequantized table."""
        lookup = self._maker(inputs[0], "Gather")
        codes = lookup and codes_of(self.graph, (lookup.inputs[0], *inputs[1:]), node)
        if not (lookup and codes and codes.scale.size == 1 and (table := self._stored(codes, lookup.inputs[0]))):
            return False
        self._add(lookup.node, lookup.kind, [table, lookup.inputs[1]], node.outputs[0])
        return True

    def _packed_table(self, node: Node, inputs: list[str]) -> bool:
        """A GatherBlockQuantized looks up rows of a packed table, which may be a MatMulNBits' weight, reshaped."""
        reshape, settings = self._maker(inputs[0], "Reshape"), _PACKED_TABLE | node.attributes
        name = reshape.inputs[0] if reshape else inputs[0]
        codes = codes_of(self.graph, (name, *inputs[2:]), node)
        if (
            codes is None
            or codes.integers.dtype != np.uint8
            or (settings["gather_axis"], settings["quantize_axis"]) != (0, 1)
        ):
            return False
        rows, row_bytes = codes.shape[0], math.prod(codes.shape[1:])
        if not (self._holds(reshape.inputs[-1], [rows, row_bytes]) if reshape else len(codes.shape) == 2):
            return False
        shape = rows, row_bytes * 8 // settings["bits"]
        table = Weight(name, replace(codes, shape=shape, axis=1, block=settings["block_size"], bits=settings["bits"]))
        self._add(node, _GATHER, [self._named(table), inputs[1]], node.outputs[0])
        return True

    def _holds(self, name: str, numbers: list[int]) -> bool:
        constant = self.graph.used_constants.get(name)
        return constant is not None and np.array_equal(constant.array(), numbers)

    def _with_bias(self, node: Node, kind: Node, operands: list[str], addition: Node, bias: list[str]) -> None:
        product = f"{node.outputs[0]}~product" if bias else node.outputs[0]
        self._add(node, kind, operands, product)
        if bias:
            self._add(node, addition, [product, *bias], node.outputs[0])

    def _gemm(self, node: Node, inputs: list[str]) -> bool:
        """A dynamic quantizer makes a MatMul and an Add of a Gemm."""
        settings = node.attributes
        if settings.get("transA") or (settings.get("alpha", 1), settings.get("beta", 1)) != (1, 1):
            return False
        if weight := self._turned(inputs[1]) if settings.get("transB") else inputs[1]:
            self._with_bias(node, _MATMUL, [inputs[0], weight], _ADD, inputs[2:])
        return bool(weight)

    def _conv(self, node: Node, inputs: list[str]) -> bool:
        self._with_bias(node, node, inputs[:2], _CHANNEL_BIAS, inputs[2:])
        return True

    def _conv_bias(self, node: Node, inputs: list[str]) -> bool:
        """Add(Conv(x, w), Reshape(b, [1, -1, 1, 1])) is a Conv with a bias."""
        conv, reshape = self._maker(inputs[0], "Conv"), self._maker(inputs[1], "Reshape")
        if not (conv and reshape and conv.inputs[1] in self.weights and reshape.inputs[0] in self.weights):
            return False
        if not self._holds(reshape.inputs[-1], [1, -1] + [1] * (len(self.weights[conv.inputs[1]].stored.shape) - 2)):
            return False
        self._add(node, _CHANNEL_BIAS, [inputs[0], reshape.inputs[0]], node.outputs[0])
        return True

    def _coded(self, node: Node, inputs: list[str]) -> bool:
        if not (coded := in_floats(self.graph, node)):
            return False
        operands = [
            self.name_of(each)
            if isinstance(each, str)
            else self._named(Weight(each.names[0], each.codes, each.is_turned))
            for each in coded.operands
        ]
        self._with_bias(node, coded.kind, operands, _ADD, [self.name_of(coded.bias)] if coded.bias else [])
        return True

    def _integer_product(self, node: Node, inputs: list[str]) -> bool:
        """Mul(Cast(MatMulInteger(a, b, a's zero, b's zero)), Mul(a's scale, b's scale)) is a MatMul."""
        cast, scales = self._maker(inputs[0], "Cast"), self._maker(inputs[1], "Mul")
        product = cast and self._maker(cast.inputs[0], *INTEGER_PRODUCTS)
        if not (cast and scales and product and len(product.inputs) == 4):
            return False
        # A scale for each column is applied along the result's last axis, which is no Conv's channels.
        weight_scale = self.graph.constants.get(scales.inputs[1])
        is_in_line = product.kind.op == "MatMulInteger" or (weight_scale is not None and weight_scale.size == 1)
        operands = [
            self._dequantized(product.node, product.inputs[slot], scales.inputs[slot], product.inputs[2 + slot])
            for slot in (0, 1)
        ]
        if not (is_in_line and all(operands) and cast.kind.attributes["to"] == onnx.TensorProto.FLOAT):
            return False
        kind = Node.make(INTEGER_PRODUCTS[product.kind.op], [], "product", **product.kind.attributes)
        self._add(product.node, kind, list(filter(None, operands)), node.outputs[0])
        return True


_RULES = {
    "Add": Lowered._conv_bias,
    "Conv": Lowered._conv,
    "DequantizeLinear": Lowered._table,
    "GatherBlockQuantized": Lowered._packed_table,
    "Gemm": Lowered._gemm,
    "Mul": Lowered._integer_product,
    **dict.fromkeys(ops.CODED, Lowered._coded),
}


def _moves_integers(node: Node) -> bool:
    """Say whether a node does to a grid's integers just what it would do to the numbers that they stand for."""
    if node.op == "Resize":  # any other mode rounds, and a crop fills in a value
        is_cropped = node.attributes.get("coordinate_transformation_mode") == b"tf_crop_and_resize"
        return node.attributes.get("mode", b"nearest") == b"nearest" and not is_cropped
    return node.op in ops.ON_INTEGERS and node.op not in ("Trilu", "CenterCropPad") and len(node.outputs) == 1
