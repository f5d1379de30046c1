"""How alike two graphs are, and what was edited between them, judged without running them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnxparity.findings import Statement
from onnxparity.graph.model import Constant, Graph, Node, dtype_of
from onnxparity.report.statement import NodeName, Nodes, Text, statement
from onnxparity.tensors.pattern import relation, rounded
from onnxparity.tensors.values import (
    Array,
    DType,
    Spec,
    float_range,
    is_float,
    is_text,
    rounding_step,
    same_bits,
    sample,
    widened,
)
from onnxparity.wording import listing, one_line, quoted

SETTING_SIZE = 8
"""A constant of up to this many elements, such as a scalar, a shape or pads, is a setting and not a weight."""
_CLAMP_FLOOR = 1e4
"""Converters to float16 clamp large constants, some to the type's limit and some to this."""
_SHOWN_WHOLE = 8
"""A constant of up to this many integers, or half as many floats, is printed whole. More would not fit a sentence."""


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

    def __init__(self, first: Graph, second: Graph) -> None:
        self.first, self.second = first, second
        self._constants: dict[tuple[str, str], Likeness] = {}

    @cached_property
    def _same_opsets(self) -> bool:
        theirs = self.second.opsets
        return all(theirs.get(domain, version) == version for domain, version in self.first.opsets.items())

    def of_operators(self, first: Node, second: Node) -> Likeness:
        """Compare two nodes' operators, versions and attributes, whatever values they read."""
        if (first.domain, first.op, len(first.inputs)) != (second.domain, second.op, len(second.inputs)):
            return Likeness.UNLIKE
        if self._same_opsets and first.proto.attribute == second.proto.attribute:
            return Likeness.SAME
        one, other = self.first.settings(first), self.second.settings(second)
        if one.keys() != other.keys():
            return Likeness.UNLIKE
        schemas = (self.first.schema(first), self.second.schema(second))
        same_version = len({schema and schema.since_version for schema in schemas}) == 1
        ceiling = Likeness.SAME if same_version else Likeness.ALIKE
        return min([ceiling, *(setting_likeness(name, one[name], other[name]) for name in one)])

    def of_constants(self, first: str, second: str) -> Likeness:
        """Compare two constants, or two values that are computed from constants alone."""
        if (first, second) not in self._constants:
            self._constants[first, second] = self._compare_constants(first, second)
        return self._constants[first, second]

    def _compare_constants(self, first: str, second: str) -> Likeness:
        (first, first_casts), (second, second_casts) = origin(self.first, first), origin(self.second, second)
        ceiling = Likeness.SAME if first_casts == second_casts else Likeness.ALIKE
        if first in self.first.constants and second in self.second.constants:
            return min(ceiling, constant_likeness(self.first.constants[first], self.second.constants[second]))
        one, other = self.first.producer.get(first), self.second.producer.get(second)
        if one is None or other is None:
            return Likeness.SAME if first == second == "" else Likeness.UNLIKE
        if one.outputs.index(first) != other.outputs.index(second) or not (likeness := self.of_operators(one, other)):
            return Likeness.UNLIKE
        return min([ceiling, likeness, *map(self.of_constants, one.inputs, other.inputs)])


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
        return resemblance.of_constants(one, other) is Likeness.SAME

    for one, other in zip(first.nodes, second.nodes, strict=True):
        is_alike = resemblance.of_operators(one, other) is Likeness.SAME and len(one.reads) == len(other.reads)
        reads = zip((*one.inputs, *one.reads), (*other.inputs, *other.reads), strict=False)
        is_wired_alike = len(one.proto.output) == len(other.proto.output) and all(is_twin(*each) for each in reads)
        if not (is_alike and is_wired_alike):
            return False
        twins.update(zip(one.proto.output, other.proto.output, strict=True))
    return all(is_twin(*each) for each in zip(first.outputs, second.outputs, strict=True))


@dataclass(frozen=True)
class Change:
    """One difference between two graphs, with the nodes that it touches in each."""

    what: Statement
    before: tuple[Node, ...]
    after: tuple[Node, ...]
    constants: tuple[str, str] | None = None
    """The two constants, if the change is to one."""
    structural: bool = False
    """Whether nodes came or went, as they do in any fusion."""

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (*self.before, *self.after)

    @property
    def key(self) -> object:
        """Equal for one change as seen from two regions, as when several nodes read a constant."""
        return self.constants or (self.before, self.after)


def changes(before: Graph, after: Graph, inputs: Mapping[str, str]) -> list[Change]:
    """List the differences in nodes, attributes and constants between two small graphs.

    `inputs` maps each input of `after` to the input of `before` that holds the same value.
    """
    old, new = ([node for node in graph.nodes if not only_retypes(graph, node)] for graph in (before, after))
    same_value = dict(inputs)
    found: list[Change] = []
    # Where both sides have several nodes of one type, a name that they share tells which is which.
    shared = {(node.op, node.label) for node in old} & {(node.op, node.label) for node in new}
    keys = [[(node.op, (node.op, node.label) in shared and node.label) for node in nodes] for nodes in (old, new)]
    matcher = SequenceMatcher(None, keys[0], keys[1], autojunk=False)
    for tag, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        gone, come = tuple(old[old_start:old_end]), tuple(new[new_start:new_end])
        if tag == "equal":
            for first, second in zip(gone, come, strict=True):
                found += _settings(before, after, first, second)
                found += _operands(before, after, first, second, same_value)
                same_value |= dict(zip(second.outputs, first.outputs, strict=False))
        else:
            found.append(Change(_replacement(before, gone, come), gone, come, structural=True))
    for one, other in zip(before.outputs, after.outputs, strict=False):
        if one in before.constants and other in after.constants:
            arrays = before.constants[one].array(), after.constants[other].array()
            if difference := constant_difference(*arrays):
                found.append(Change(constant_changed(other, None, difference), (), (), (one, other)))
    return found


def _replacement(before: Graph, gone: tuple[Node, ...], come: tuple[Node, ...]) -> Statement:
    if come:
        return nodes_replaced(gone, come) if gone else nodes_new(come)
    is_folded = all(node.outputs[0] not in before.variable for node in gone)
    return nodes_folded(gone) if is_folded else nodes_gone(gone)


def _settings(before: Graph, after: Graph, first: Node, second: Node) -> Iterator[Change]:
    old, new = before.settings(first), after.settings(second)
    versions = [graph.opsets.get(first.domain) for graph in (before, after)]
    schemas = [before.schema(first), after.schema(second)]
    names = old.keys() | new.keys()
    if len({schema and schema.since_version for schema in schemas}) > 1:
        names = first.attributes.keys() | second.attributes.keys()  # not the defaults that only one version has
        yield Change(opset_changed(second, *versions), (first,), (second,), structural=True)
    for name in sorted(names):
        if name not in old or name not in new or setting_likeness(name, old[name], new[name]) is Likeness.UNLIKE:
            values = (None if each.get(name) is None else _shown(each[name]) for each in (old, new))
            yield Change(attribute_changed(second, name, *values), (first,), (second,))


def _operands(
    before: Graph, after: Graph, first: Node, second: Node, same_value: Mapping[str, str]
) -> Iterator[Change]:
    old = [origin(before, name)[0] for name in first.inputs]
    new = [origin(after, name)[0] for name in second.inputs]
    for one, other in zip(old, new, strict=False):
        if one in before.constants and other in after.constants:
            arrays = before.constants[one].array(), after.constants[other].array()
            if difference := constant_difference(*arrays):
                yield Change(constant_changed(other, second, difference), (first,), (second,), (one, other))
    old_places = ["constant" if name in before.constants else name for name in old]
    new_places = ["constant" if name in after.constants else same_value.get(name) for name in new]
    if None not in new_places and old_places != new_places and len(old) == len(new):
        if sorted(old_places) == sorted(map(str, new_places)):
            yield Change(operands_reordered(second), (first,), (second,))
        elif all(name in before.inputs or name in before.constants for name in old):
            what = operands_changed(second, old_places, map(str, new_places))
            yield Change(what, (first,), (second,), structural=True)


def constant_difference(old: Array, new: Array) -> Statement | None:
    """Say how a constant changed; None if the two are equal but for ordinary rounding to a narrower type."""
    if same_bits(old, new) or _only_rounded(old, new) or _only_rounded(new, old):
        return None
    if max(old.size, new.size) <= _SHOWN_WHOLE // (2 if is_float(old.dtype) else 1):
        return other_value(_shown(old), _shown(new))
    if old.shape != new.shape or is_text(old.dtype) or is_text(new.dtype):
        return other_value(str(Spec.of(old)), str(Spec.of(new)))
    one, other = widened(old), widened(new)
    step = max(rounding_step(array.dtype) if is_float(array.dtype) else 0 for array in (old, new))
    with np.errstate(invalid="ignore"):
        differs = (
            ~np.isclose(other, one, rtol=step, atol=step**2 / 4, equal_nan=True)
            if old.dtype != new.dtype
            else one != other
        )
    places = np.argwhere(differs)
    if len(places) == 1:
        place = tuple(places[0])
        return one_element(places[0], rounded(one[place], 6), rounded(other[place], 6))
    with np.errstate(invalid="ignore"):
        largest = rounded(np.abs(other - one).max(), 3)
    return relation(one, other, step) or many_elements(len(places), old.size, largest)


def _only_rounded(wide: Array, narrow: Array) -> bool:
    if not is_narrowed(wide, narrow):
        return False
    # A few of a large tensor's elements always underflow, and rarely matter, so 1% may be lost. A lone epsilon may not.
    with np.errstate(invalid="ignore"):
        # An element is lost if it moved by over 5%, far more than rounding to float16 or bfloat16 moves it.
        lost = ~np.isclose(widened(narrow), widened(wide), rtol=0.05, atol=0)
    return bool(lost.mean() < 0.01)


def _shown(value: Any) -> str:
    if isinstance(value, onnx.TensorProto):
        value = numpy_helper.to_array(value)
    if isinstance(value, np.ndarray):
        value = widened(value).tolist() if is_float(value.dtype) else value.tolist()
    if isinstance(value, list):
        return one_line(f"[{', '.join(map(_shown, value))}]", 80)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return f"{value:.7g}" if isinstance(value, float) else one_line(value, 80)


# What the report says


@statement
def nodes_replaced(old: Nodes, new: Nodes) -> str:
    return f"{listing(old)} became {listing(new)}."


@statement
def nodes_folded(nodes: Nodes) -> str:
    return f"{listing(nodes)} became a constant."


@statement
def nodes_gone(nodes: Sequence[NodeName]) -> str:
    return f"{listing(nodes)} {'is' if len(nodes) == 1 else 'are'} gone."


@statement
def nodes_new(nodes: Sequence[NodeName]) -> str:
    return f"{listing(nodes)} {'is' if len(nodes) == 1 else 'are'} new."


@statement
def opset_changed(node: NodeName, old: int | None, new: int | None) -> str:
    return f"{node} is read under opset {new}, not {old}."


@statement
def attribute_changed(node: NodeName, name: str, old: str | None, new: str | None) -> str:
    if old is None or new is None:
        return f"{node} gains {name}={new}." if old is None else f"{node} loses {name}={old}."
    return f"{node} has {name}={new}, not {old}."


@statement
def constant_changed(name: str, reader: "NodeName | None", how: Text) -> str:
    return f'The constant "{name}"{f" of {reader}" if reader else ""} {how}.'


@statement
def operands_reordered(node: NodeName) -> str:
    return f"{node} has its operands in another order."


@statement
def operands_changed(node: NodeName, old: Iterable[str], new: Iterable[str]) -> str:
    return f"{node} reads the reference's {quoted(new)}, not {quoted(old)}."


@statement
def other_value(old: str, new: str) -> str:
    return f"is {new}, not {old}"


@statement
def one_element(index: Sequence[int], old: float, new: float) -> str:
    return f"differs in one element, {index}: {new:.6g}, not {old:.6g}"


@statement
def many_elements(differing: int, size: int, largest: float) -> str:
    amount = "" if math.isnan(largest) else f", by up to {largest:.3g}"
    return f"differs in {differing:,} of {size:,} elements{amount}"
