"""The graph that checks a run: the same nodes in plain float32, each fed the values that the run really had.

It reduces each difference to a number itself, which costs less than handing the values back.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper

from onnxparity.evidence.proof.matching import Bounds, Proof
from onnxparity.graph import Constant, Graph, Node, ops
from onnxparity.graph.edit import in_float32, is_narrow, with_constants
from onnxparity.graph.likeness import float_types
from onnxparity.graph.quantization import INTEGER_PRODUCTS, Grid, concatenated, integer_grid, unrounded
from onnxparity.tensors.values import DType, is_float

_FLOAT = onnx.TensorProto.FLOAT
_PRODUCTS = ops.names("Conv ConvTranspose Gemm MatMul").union(ops.CODED)


@dataclass(frozen=True)
class Cut:
    """A value that the run shows, and at which the twin is checked and then fed."""

    name: str
    grid: Grid | None = None
    """If it holds a calibrated quantizer's integers."""

    def figure(self, what: str) -> str:
        return f"{self.name}~{what}"


def cuts_of(graph: Graph) -> list[Cut]:
    """Choose the cuts. They lie where fusions end anyway, and before each node that makes a jump of a hair."""
    grids = {node.outputs[0]: grid for node in graph.nodes if (grid := integer_grid(graph, node))}
    floats = dict.fromkeys(graph.outputs)
    for node in graph.nodes:
        if (node.op in ops.QUANTIZERS and node.outputs[0] not in grids) or makes_a_choice(graph, node):
            floats |= dict.fromkeys(node.inputs)
        elif node.op in _PRODUCTS and not grids and (node.op in ops.CODED or node.inputs[1] not in graph.variable):
            floats[node.inputs[0]] = None
    computed = (name for name in floats if name in graph.producer and name in graph.data and name not in grids)
    of_floats = [Cut(name) for name in computed if _may_be_float(graph, name)]
    return sorted([*map(Cut, grids, grids.values()), *of_floats], key=lambda cut: graph.place_of(cut.name))


def _may_be_float(graph: Graph, name: str) -> bool:
    return name not in graph.dtypes or is_float(graph.dtypes[name])


def makes_a_choice(graph: Graph, node: Node) -> bool:
    """Say whether a result of the node can jump when a float that it reads moves very slightly."""
    if node.op not in ops.CHOICES or not any(name in graph.data and _may_be_float(graph, name) for name in node.inputs):
        return False
    if node.op == "Cast":
        return not is_float(helper.tensor_dtype_to_np_dtype(node.attributes["to"]))
    return node.op != "MaxPool" or len(node.outputs) > 1


def in_plain_floats(graph: Graph, proof: Proof) -> Graph:
    """Make a graph compute all that it declares in float32, with no kernel for integers or narrow floats."""
    if any(map(is_narrow, float_types(graph))):
        # The runtime widens the large weights, so that they need not be written out again.
        large = {name: each for name, each in graph.used_constants.items() if each.is_large and is_narrow(each.dtype)}
        graph = with_constants(in_float32(graph), proof.settings | {f"{name}~narrow": large[name] for name in large})
        casts = [Node.make("Cast", [f"{name}~narrow"], name, to=_FLOAT) for name in large]
        constants = {name: each for name, each in graph.constants.items() if name not in large}
        graph = replace(graph, nodes=(*casts, *graph.nodes), constants=constants)
    return replace(graph, nodes=tuple(each for node in graph.nodes for each in _spelled_out(node)))


def _spelled_out(node: Node) -> Iterator[Node]:
    if node.op == "MatMulNBits":
        yield node.edited(accuracy_level=1)
    elif node.op in INTEGER_PRODUCTS:
        output, operands = node.outputs[0], []
        for slot, (integers, zero) in enumerate(zip(node.inputs[:2], (*node.inputs[2:], "", ""), strict=False)):
            yield Node.make("Cast", [integers], operand := f"{output}~{slot}", to=_FLOAT)
            if zero:
                yield Node.make("Cast", [zero], f"{operand}~zero", to=_FLOAT)
                yield Node.make("Sub", [operand, f"{operand}~zero"], operand := f"{operand}~centred")
            operands.append(operand)
        yield Node.make(INTEGER_PRODUCTS[node.op], operands, output, **node.attributes)
    else:
        yield node


def unclipped(graph: Graph, proof: Proof | None) -> Graph:
    """Take the ends off each calibrated grid, but for those that stand for a Relu or a Clip of the traced side."""
    opened = []
    for grid in filter(None, (integer_grid(graph, node) for node in graph.nodes)):
        may_be_relu = grid.low == 0 and not (proof and proof.is_complete)
        unknown = 0.0 if may_be_relu else -math.inf, math.inf
        low, high = proof.cut_later.get(grid.node, unknown) if proof else unknown
        opened.append(replace(grid, low=low, high=high))
    return unrounded(graph, opened, keeps_steps=True) if opened else graph


def taking(graph: Graph, types: Mapping[str, DType]) -> Graph:
    """Let a graph take tensors of these types and of any shape."""
    codes = {name: helper.np_dtype_to_tensor_dtype(dtype) for name, dtype in types.items()}
    declared = {name: helper.make_tensor_type_proto(code, None) for name, code in codes.items()}
    return replace(graph, declared={**graph.declared, **declared})


def twin_of(plain: Graph, cuts: Iterable[Cut], proof: Proof) -> Graph:
    """Give the graph that takes the cuts' values beside the inputs, and returns their figures.

    It also returns each Concat that is put on a grid, and its operands, of which the grid may erase one.
    """
    checks, by_name = _Checks(), {cut.name: cut for cut in cuts}
    for node in plain.nodes:
        own = [by_name[name] for name in node.outputs if name in by_name]
        if own and own[0].grid:
            checks.of_integers(own[0], own[0].grid, proof.cut_later.get(own[0].grid.node, (-math.inf, math.inf)))
            continue
        checks.nodes.append(node.renamed({}, {cut.name: cut.figure("own") for cut in own}))
        for cut in own:
            checks.of_floats(cut)
    rounded = (concatenated(plain, node.inputs[0]) for node in plain.nodes if node.op in ops.QUANTIZERS)
    joined = [name for parts in rounded if len(parts) > 1 for name in parts]
    outputs, constants = tuple(dict.fromkeys([*checks.figures, *joined])), {**plain.constants, **checks.constants}
    twin = replace(plain, nodes=tuple(checks.nodes), inputs=(*plain.inputs, *by_name), constants=constants)
    return twin.cut(outputs)


class _Checks:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, Constant] = {}
        self.figures: list[str] = []

    def of_floats(self, cut: Cut) -> None:
        """Measure the length of the value, and that of the run's error in it."""
        own = cut.figure("own")
        self._figure(cut.figure("error"), "ReduceL2", self._node("Sub", own, cut.name))
        self._figure(cut.figure("length"), "ReduceL2", own)

    def of_integers(self, cut: Cut, grid: Grid, cut_later: Bounds) -> None:
        """Measure, in steps, how far the furthest integer is from its number, and the length of what is clipped."""
        level = self._node("Div", grid.tensor, grid.step)
        held = self._bounded(level, grid.low / grid.step, grid.high / grid.step)
        integers = self._node("Sub", self._node("Cast", cut.name, to=_FLOAT), grid.zero)
        self._figure(cut.figure("error"), "ReduceMax", self._node("Abs", self._node("Sub", held, integers)))
        wanted, kept = (self._bounded(each, *(bound / grid.step for bound in cut_later)) for each in (level, held))
        self._figure(cut.figure("clipped"), "ReduceL2", self._node("Sub", wanted, kept))

    def _bounded(self, name: str, low: float, high: float) -> str:
        name = self._node("Max", name, low) if math.isfinite(low) else name
        return self._node("Min", name, high) if math.isfinite(high) else name

    def _figure(self, name: str, op: str, operand: str) -> None:
        self.nodes.append(Node.make(op, [operand], name, keepdims=0))
        self.figures.append(name)

    def _node(self, op: str, *operands: str | float, **attributes: int) -> str:
        name = f"~check{len(self.nodes)}"
        names = [each if isinstance(each, str) else f"{name}~number" for each in operands]
        for number in (each for each in operands if not isinstance(each, str)):
            with np.errstate(over="ignore"):
                self.constants[f"{name}~number"] = Constant.of(np.float32(number))
        self.nodes.append(Node.make(op, names, name, **attributes))
        return name
