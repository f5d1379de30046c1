"""What was edited between two small graphs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnxparity.findings import Statement
from onnxparity.graph.likeness import Likeness, is_narrowed, only_retypes, origin, setting_likeness
from onnxparity.graph.model import Graph
from onnxparity.graph.node import Node
from onnxparity.report.statement import NodeName, Nodes, Text, statement
from onnxparity.tensors.pattern import relation, rounded
from onnxparity.tensors.values import Array, Spec, is_float, is_text, rounding_step, same_bits, widened
from onnxparity.wording import listing, one_line, quoted

_SHOWN_WHOLE = 8
"""A constant of up to this many integers, or half as many floats, is printed whole. More would not fit a sentence."""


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
def files_differ(changes: Sequence[Text], more: int) -> str:
    told = [*map(str, changes), *[f"There are {more} more changes."] * bool(more)]
    return " ".join(told) or "The two files compute different functions here."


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
    return f"differs in {differing:,} of {size:,} elements, by up to {largest:.3g}"
