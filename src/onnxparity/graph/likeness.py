"""How alike two graphs' nodes and constants are, judged without running them."""

from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnxparity.graph.constant import Constant
from onnxparity.graph.model import Graph, dtype_of
from onnxparity.graph.node import Node
from onnxparity.tensors.values import Array, DType, float_range, is_float, rounding_step, same_bits, sample, widened

SETTING_SIZE = 8
"""A constant of up to this many elements, such as a scalar, a shape or pads, is a setting and not a weight."""
_CLAMP_FLOOR = 1e4
"""Converters to float16 clamp large constants, some to the type's limit and some to this."""


class Likeness(IntEnum):
    """How closely two nodes or constants match. The greater is the closer."""

    UNLIKE = 0
    ALIKE = 1
    """Plays the same part, but must be run to be trusted."""
    SAME = 2


def only_retypes(graph: Graph, node: Node) -> bool:
    """Say whether the node only passes its input on, at most in another float type."""
    if node.op == "Cast" and isinstance(to := node.attributes.get("to"), int):
        constant = graph.constants.get(node.inputs[0])
        return is_float(dtype_of(to)) and is_float(constant.dtype if constant else graph.dtypes.get(node.inputs[0]))
    return node.op == "Identity" and not node.domain


def origin(graph: Graph, name: str) -> tuple[str, tuple[int, ...]]:
    """Follow a value back through copies and float casts. Give its source, and the types that it was cast to."""
    casts: tuple[int, ...] = ()
    while name not in graph.inputs and (node := graph.producer.get(name)) and only_retypes(graph, node):
        name, casts = node.inputs[0], (*casts, *node.attributes.values())
    return name, casts


def is_narrowed(wide: Array, narrow: Array, *, clamped_from: float = _CLAMP_FLOOR) -> bool:
    """Say whether `narrow` is what a conversion to its type makes of `wide`: rounded, or clamped at either end."""
    if wide.shape != narrow.shape or not (is_float(wide.dtype) and is_float(narrow.dtype)):
        return False
    if narrow.itemsize >= wide.itemsize:
        return False
    before, after = widened(wide), widened(narrow)
    with np.errstate(invalid="ignore", over="ignore"):
        near = np.abs(after - before) <= rounding_step(narrow.dtype) * np.abs(before) + 2 * float_range(narrow.dtype)[0]
        clamped = (np.abs(before) >= clamped_from) & (np.sign(before) * after >= _CLAMP_FLOOR)
        clamped &= (np.abs(after) <= np.abs(before)) | np.isinf(after)
    return bool((near | clamped).all())


def array_likeness(first: Array, second: Array) -> Likeness:
    """Compare two arrays. They are ALIKE if a sample of their elements is equal, or differs only by narrowing."""
    if first.shape != second.shape:
        return Likeness.UNLIKE
    # A sample of 256 keeps this cheap for large weights. ALIKE is checked by a run, and SAME compares every bit.
    one, other = sample(first, 256), sample(second, 256)
    if same_bits(one, other):
        return Likeness.SAME if same_bits(first, second) else Likeness.ALIKE
    return Likeness.ALIKE if is_narrowed(one, other) or is_narrowed(other, one) else Likeness.UNLIKE


def setting_likeness(name: str, first: Any, second: Any) -> Likeness:
    """Compare two values of the attribute `name`."""
    if isinstance(first, onnx.TensorProto) and isinstance(second, onnx.TensorProto):
        return array_likeness(numpy_helper.to_array(first), numpy_helper.to_array(second))
    if first == second:
        return Likeness.SAME
    is_other_float = name == "to" and is_float(dtype_of(first)) and is_float(dtype_of(second))
    if is_other_float or isinstance(first, onnx.GraphProto):
        return Likeness.ALIKE
    return Likeness.UNLIKE


class Resemblance:
    """Compares the parts of two graphs, remembering the costly answers about their weights."""

    def __init__(self, reference: Graph, candidate: Graph) -> None:
        self.reference = reference
        self.candidate = candidate
        self._constants: dict[tuple[str, str], Likeness] = {}

    @cached_property
    def _same_opsets(self) -> bool:
        theirs = self.candidate.opsets
        return all(theirs.get(domain, version) == version for domain, version in self.reference.opsets.items())

    def of_operators(self, first: Node, second: Node) -> Likeness:
        """Compare two nodes' operators, versions and attributes, whatever values they read."""
        if (first.domain, first.op, len(first.inputs)) != (second.domain, second.op, len(second.inputs)):
            return Likeness.UNLIKE
        if self._same_opsets and first.proto.attribute == second.proto.attribute:
            return Likeness.SAME
        one, other = self.reference.settings(first), self.candidate.settings(second)
        if one.keys() != other.keys():
            return Likeness.UNLIKE
        schemas = (self.reference.schema(first), self.candidate.schema(second))
        same_version = len({schema and schema.since_version for schema in schemas}) == 1
        ceiling = Likeness.SAME if same_version else Likeness.ALIKE
        return min([ceiling, *(setting_likeness(name, one[name], other[name]) for name in one)])

    def of_fixed_values(self, first: str, second: str) -> Likeness:
        """Compare two constants, or two values that are computed from constants alone."""
        if (first, second) not in self._constants:
            self._constants[first, second] = self._compare_fixed(first, second)
        return self._constants[first, second]

    def _compare_fixed(self, first: str, second: str) -> Likeness:
        (first, first_casts), (second, second_casts) = origin(self.reference, first), origin(self.candidate, second)
        ceiling = Likeness.SAME if first_casts == second_casts else Likeness.ALIKE
        if first in self.reference.constants and second in self.candidate.constants:
            return min(ceiling, constant_likeness(self.reference.constants[first], self.candidate.constants[second]))
        one, other = self.reference.producer.get(first), self.candidate.producer.get(second)
        if one is None or other is None:
            return Likeness.SAME if first == second == "" else Likeness.UNLIKE
        if one.outputs.index(first) != other.outputs.index(second) or not (likeness := self.of_operators(one, other)):
            return Likeness.UNLIKE
        return min([ceiling, likeness, *map(self.of_fixed_values, one.inputs, other.inputs)])


def constant_likeness(first: Constant, second: Constant) -> Likeness:
    if first is second:
        return Likeness.SAME
    return array_likeness(first.array(), second.array()) if first.shape == second.shape else Likeness.UNLIKE


def float_types(graph: Graph) -> set[DType]:
    """Give the float types that the graph is known to compute or store values in."""
    dtypes = {graph.dtypes.get(name) for name in (*graph.inputs, *graph.producer)}
    dtypes.update(constant.dtype for constant in graph.used_constants.values())
    dtypes.update(dtype_of(node.attributes.get("to", 0)) for node in graph.nodes if node.op == "Cast")
    return {dtype for dtype in dtypes if dtype is not None and is_float(dtype)}


def computes_the_same(first: Graph, second: Graph) -> bool:
    """Say whether two graphs have the same nodes, wiring and constants, whatever those are called."""
    resemblance = Resemblance(first, second)
    declared = [[graph.spec(name) for name in (*graph.inputs, *graph.outputs)] for graph in (first, second)]
    if len(first.nodes) != len(second.nodes) or declared[0] != declared[1] or first.inputs != second.inputs:
        return False
    twins = {name: name for name in ("", *first.inputs)}

    def is_twin(one: str, other: str) -> bool:
        if one in twins or one not in first.constants or other not in second.constants:
            return twins.get(one) == other
        return resemblance.of_fixed_values(one, other) is Likeness.SAME

    for one, other in zip(first.nodes, second.nodes, strict=True):
        is_alike = resemblance.of_operators(one, other) is Likeness.SAME and len(one.reads) == len(other.reads)
        reads = zip((*one.inputs, *one.reads), (*other.inputs, *other.reads), strict=False)
        is_wired_alike = len(one.proto.output) == len(other.proto.output) and all(is_twin(*each) for each in reads)
        if not (is_alike and is_wired_alike):
            return False
        twins.update(zip(one.proto.output, other.proto.output, strict=True))
    return all(is_twin(*each) for each in zip(first.outputs, second.outputs, strict=True))
