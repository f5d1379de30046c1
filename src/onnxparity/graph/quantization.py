"""Quantized graphs: their grids, and the same graphs with the rounding or the clipping of a grid taken out."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from onnxparity.graph import ops
from onnxparity.graph.model import PART_KEY, Constant, Graph, Node
from onnxparity.tensors.values import Array, Values

_FLOAT_OPERATORS = {
    **{f"QLinear{op}": op for op in ops.names("Add AveragePool Conv GlobalAveragePool LeakyRelu MatMul Mul Sigmoid")},
    "QGemm": "Gemm",
    "QLinearConcat": "Concat",
    "QLinearSoftmax": "Softmax",
    "QLinearWhere": "Where",
}
INTEGER_PRODUCTS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}


def in_qdq_form(graph: Graph) -> Graph:
    """Spell out each QOperator node as it is specified: dequantize, compute in floats, quantize.

    Its inner values are then floats, like those of the model that it was made from.
    """
    if not any(node.op in _FLOAT_OPERATORS for node in graph.nodes):
        return graph
    constants: dict[str, Constant] = {}
    nodes = [each for node in graph.nodes for each in _spelled_out(graph, node, constants) or [node]]
    return graph.rebuilt(nodes, constants)


def _spelled_out(graph: Graph, node: Node, constants: dict[str, Constant]) -> list[Node]:
    """Give the nodes that spell out a QOperator; none if it is not one, or cannot be. Adds to `constants`."""
    op, names, settings = _FLOAT_OPERATORS.get(node.op), list(node.inputs), dict(node.attributes)
    if op is None or settings.pop("channels_last", 0):
        return []
    # Softmax changed the meaning of its axis in opset 13.
    if op == "Softmax" and (settings.pop("opset", 13) < 13) != (graph.opsets[""] < 13):
        return []
    condition = [names.pop(0)] if op == "Where" else []
    # These are the bias's positions among the inputs of QLinearConv and QGemm.
    bias = names.pop({"Conv": 8, "Gemm": 6}[op]) if len(names) > {"Conv": 8, "Gemm": 6}.get(op, len(names)) else ""
    if op == "Concat":
        names = names[2:] + names[:2]
    triples = [names[start : start + 3] for start in range(0, len(names) - 2, 3)]
    grid = [name for name in names[3 * len(triples) :] if name]
    scales = [graph.constants.get(triple[1]) for triple in triples]
    if not all(scales) or (not grid and op != "Gemm") or (bias and bias not in graph.constants):
        return []

    output = node.outputs[0]
    by_channel: dict[str, Any] = {"axis": 0 if op == "Conv" or settings.get("transB") else -1}
    # Before opset 13, only Microsoft's DequantizeLinear takes an axis. It comes with their other operators.
    if graph.opsets[""] < 13 and any(scale and scale.size > 1 for scale in scales):
        if not any(each.proto.domain == "com.microsoft" for each in graph.nodes):
            return []
        by_channel["domain"] = "com.microsoft"
    nodes = []
    for slot, (triple, scale) in enumerate(zip(triples, scales, strict=True)):
        axis = by_channel if scale and scale.size > 1 else {}
        nodes.append(Node.make("DequantizeLinear", triple, f"{output}_operand{slot}", **axis))
    operands = [*condition, *(each.outputs[0] for each in nodes)]
    if bias:
        first, second = (scale.array() for scale in scales if scale)
        unit = first * second * np.float32(settings.get("alpha", 1))
        operands.append(f"{output}_bias")
        constants[f"{output}_bias_scale"] = Constant.of(unit.astype(np.float32).squeeze())
        axis = by_channel | {"axis": -1} if unit.size > 1 else {}
        nodes.append(Node.make("DequantizeLinear", [bias, f"{output}_bias_scale"], operands[-1], **axis))
    result = f"{output}_float" if grid else output
    nodes.append(Node(onnx.helper.make_node(op, operands, [result], node.label, **settings)))
    if grid:
        nodes.append(Node.make("QuantizeLinear", [result, *grid], output))
    return [Node(each.proto, node.label).marked(PART_KEY, node.op) for each in nodes]


def float_operators(piece: Graph) -> list[str]:
    """List the operators that a piece applies to its data, in a form that quantizing the piece does not change.

    A quantizer's range takes the place of a Relu or a Clip, so these do not count.
    """
    silent = ops.names("Cast Clip DequantizeLinear DynamicQuantizeLinear Identity QuantizeLinear Relu")
    nodes = [node for node in piece.nodes if node.outputs[0] in piece.data and node.op not in silent]
    biases = ["Add" for node in nodes if node.op in ("Conv", "Gemm") and any(node.inputs[2:])]
    found = [node.op for node in nodes] + biases
    for op in [op for op in found if op in INTEGER_PRODUCTS]:
        if found.count("Mul") < 2:  # one multiplies the two scales, and one applies them
            break
        found[found.index(op)] = INTEGER_PRODUCTS[op]
        found.remove("Mul")
        found.remove("Mul")
    return sorted("MatMul" if op == "Gemm" else ops.CODED.get(op, op) for op in found)


def is_unfinished_product(graph: Graph, name: str) -> bool:
    """Say whether a value is the result of an integer product that has yet to get its scale or its bias."""

    def comes_through(*steps: Collection[str]) -> bool:
        last = name
        for kinds in (*steps, INTEGER_PRODUCTS):
            if (node := graph.producer.get(last)) is None or node.op not in kinds:
                return False
            last = node.inputs[0]
        return True

    readers = graph.readers.get(name, [])
    awaits_bias = [node.op for node in readers] == ["Add"] and not graph.data.issuperset(readers[0].inputs)
    return comes_through() or comes_through(["Cast"]) or (awaits_bias and comes_through(["Mul"], ["Cast"]))


@dataclass(frozen=True)
class Grid:
    """The evenly spaced values that a quantizer rounds one tensor to."""

    node: Node
    step: float
    low: float
    high: float
    zero: int = 0
    """The integer that stands for zero, where it is stored."""

    @property
    def steps(self) -> float:
        return (self.high - self.low) / self.step

    @property
    def tensor(self) -> str:
        return self.node.inputs[0]

    @property
    def is_calibrated(self) -> bool:
        return self.node.op == "QuantizeLinear"


def grids(graph: Graph, values: Values) -> Iterator[Grid]:
    """Yield the grids of the graph's activations, except those with a scale per channel. `values` are from a run."""
    for node in graph.nodes:
        if node.op not in ("QuantizeLinear", "DynamicQuantizeLinear") or node.inputs[0] not in graph.data:
            continue
        tensor = values.get(node.inputs[0])
        if not isinstance(tensor, np.ndarray) or not tensor.size:
            continue
        if node.op == "DynamicQuantizeLinear":
            low, high = min(float(tensor.min()), 0), max(float(tensor.max()), 0)
            yield Grid(node, (high - low) / 255, low, high)
        elif grid := _stored_grid(graph, node):
            yield grid


def _stored_grid(graph: Graph, node: Node) -> Grid | None:
    if not ((found := scale_and_zero(graph, node)) and found[1].dtype.kind in "iu"):
        return None
    step, zero, levels = found[0].item(), found[1].item(), np.iinfo(found[1].dtype)
    return Grid(node, step, (levels.min - zero) * step, (levels.max - zero) * step, zero)


def integer_grid(graph: Graph, node: Node) -> Grid | None:
    """Give the grid of a QuantizeLinear that rounds an activation to integers, with one positive scale."""
    grid = _stored_grid(graph, node) if node.op == "QuantizeLinear" and node.inputs[0] in graph.variable else None
    return grid if grid and 0 < grid.step < np.inf else None


def dequantizers(graph: Graph, name: str) -> list[Node] | None:
    """Find the nodes that turn a quantizer's integers back into floats; None if anything else computes with them."""
    found = []
    for node in graph.readers.get(name, ()):
        if node.op == "DequantizeLinear":
            found.append(node)
        elif node.op in ops.ON_INTEGERS:
            further = [dequantizers(graph, output) for output in node.outputs]
            if None in further:
                return None
            found += [each for nodes in further for each in nodes or ()]
        elif node.op not in ops.SHAPE_READERS:
            return None
    return None if name in graph.outputs else found


def misread_grids(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """Yield each DequantizeLinear whose scale or zero point is not its quantizer's, with that quantizer."""
    for maker in (node for node in graph.nodes if node.op == "QuantizeLinear"):
        for node in dequantizers(graph, maker.outputs[0]) or ():
            ours, theirs = scale_and_zero(graph, node), scale_and_zero(graph, maker)
            if ours and theirs and ours != theirs:
                yield node, maker


def scale_and_zero(graph: Graph, node: Node) -> tuple[Array, Array] | None:
    """Give the scale and zero point of a QuantizeLinear or a DequantizeLinear, if each is one constant number."""
    given = [graph.constants.get(name) for name in node.inputs[1:] if name]
    arrays = [constant.array().reshape(()) for constant in given if constant and constant.size == 1]
    if len(arrays) < len(given) or node.attributes.get("output_dtype"):
        return None
    return arrays[0], arrays[1] if len(arrays) > 1 else np.zeros((), np.uint8)


def unrounded(graph: Graph, ranges: Collection[Grid], *, keeps_steps: bool = False) -> Graph:
    """Make these quantizers pass floats on without rounding, unless `keeps_steps`, and clip them to the range given.

    A quantizer stays as it is if something reads its integers that cannot take floats.
    """
    replaced: dict[Node, list[Node]] = {}
    constants: dict[str, Constant] = {}
    for grid in ranges:
        chain = _FloatChain(graph, grid, keeps_steps)
        if chain.follow(grid.node.outputs[0]):
            replaced |= chain.replaced
            constants |= chain.constants
    return graph.rebuilt([each for node in graph.nodes for each in replaced.get(node, [node])], constants)


class _FloatChain:
    """The nodes that carry one quantizer's result as floats, in steps from its zero point."""

    def __init__(self, graph: Graph, grid: Grid, keeps_steps: bool) -> None:
        self._graph = graph
        self._stored = scale_and_zero(graph, grid.node) if grid.is_calibrated else None
        self.constants: dict[str, Constant] = {}
        node, integers = grid.node, grid.node.outputs[0]
        if self._stored:
            raised, clipped = f"{integers}~raised", f"{integers}~clipped"
            nodes = [
                Node.make("Max", [grid.tensor, self._number(f"{integers}~low", grid.low)], raised),
                Node.make("Min", [raised, self._number(f"{integers}~high", grid.high)], clipped),
                Node.make("Div", [clipped, node.inputs[1]], f"{integers}~exact" if keeps_steps else integers),
            ]
            if keeps_steps:  # Round came only with opset 11
                half, lifted = self._number(f"{integers}~half", 0.5), f"{integers}~lifted"
                nodes += [Node.make("Add", [f"{integers}~exact", half], lifted), Node.make("Floor", [lifted], integers)]
        else:
            rounding = node.renamed({}, {integers: f"{integers}~rounded"})
            nodes = [rounding, Node.make("Div", [grid.tensor, node.outputs[1]], integers)]
        self.replaced = {node: nodes}

    def _number(self, name: str, number: float) -> str:
        assert self._stored
        with np.errstate(over="ignore"):
            self.constants[name] = Constant.of(np.array(number).astype(self._stored[0].dtype))
        return name

    def follow(self, name: str) -> bool:
        """Rewrite the readers of a value that now holds floats. False if one cannot be."""
        readers = self._graph.readers.get(name, ())
        rewritten = (node.inputs[0] == name and self._rewrite(node, name) for node in readers)
        return name not in self._graph.outputs and all(rewritten)

    def _rewrite(self, node: Node, name: str) -> bool:
        output = node.outputs[0]
        if node.op in ops.ON_INTEGERS or (node.op == "Pad" and self._pads_with_floats(node)):
            return all(map(self.follow, node.outputs))
        if node.op == "DequantizeLinear" and self._stored and (theirs := scale_and_zero(self._graph, node)):
            shift = self._number(f"{output}~shift", self._stored[1].item() - theirs[1].item())
            steps = Node.make("Add", [name, shift], f"{output}~steps")
            self.replaced[node] = [steps, Node.make("Mul", [steps.outputs[0], node.inputs[1]], output)]
        elif node.op in INTEGER_PRODUCTS and not self._stored and len(node.inputs) == 4:
            if node.op == "ConvInteger" and getattr(self._graph.constants.get(node.inputs[3]), "size", 0) != 1:
                return False
            weights, zero, centred = (f"{output}~{part}" for part in ("weights", "zero", "centred"))
            self.replaced[node] = [
                Node.make("Cast", node.inputs[1:2], weights, to=onnx.TensorProto.FLOAT),
                Node.make("Cast", node.inputs[3:], zero, to=onnx.TensorProto.FLOAT),
                Node.make("Sub", [weights, zero], centred),
                Node.make(INTEGER_PRODUCTS[node.op], [name, centred], output, **node.attributes),
            ]
        return node in self.replaced or node.op in ops.SHAPE_READERS

    def _pads_with_floats(self, node: Node) -> bool:
        """Give a Pad its value in steps from the zero point. False if that is no constant."""
        given = node.inputs[2] if len(node.inputs) > 2 else ""
        if not self._stored or (given and given not in self._graph.constants):
            return False
        integer = self._graph.constants[given].array().item() if given else 0
        value = self._number(f"{node.outputs[0]}~value", integer - self._stored[1].item())
        operands = [*node.inputs[:2], value, *node.inputs[3:]]
        self.replaced[node] = [Node.make("Pad", operands, node.outputs[0], **node.attributes)]
        return True


def concatenated(graph: Graph, name: str) -> list[str]:
    """List the value itself, and the operands of each Concat that it is only a rearrangement of."""
    parts, waiting = [name], [name]
    while waiting:
        node = graph.producer.get(waiting.pop())
        if node and node.op == "Concat":
            operands = [operand for operand in node.inputs if operand in graph.data and operand not in parts]
            parts += operands
            waiting += operands
        elif node and node.op in ops.RESHAPING:
            waiting.append(node.inputs[0])
    return parts
