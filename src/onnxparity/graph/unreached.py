"""Constants in which two graphs differ, and which nothing else in them could make up for. No model is run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper

from onnxparity.graph import ops
from onnxparity.graph.likeness import is_narrowed, origin, setting_likeness
from onnxparity.graph.load import graph_from
from onnxparity.graph.model import Graph, Node
from onnxparity.tensors.plain import array_of
from onnxparity.tensors.values import Array, cast, is_float, is_text, precise, rounding_step, same_bits, sample

_CHUNK = 1 << 18
"""Elements compared at once, so that a large weight takes little memory."""
_FOLDING_STEPS = 4
"""Two tools that fold the same few operations into a constant agree to about this many rounding steps."""
_GRID_SAMPLE = 256
"""Elements that tell whether a weight was rounded to a grid."""
_ON_INTEGER_DATA = ops.names("Add Clip Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Sub Where")
"""Elsewhere, integers are sizes, axes and places, which have many spellings."""


@dataclass(frozen=True)
class ConstantDifference:
    """A constant or an attribute whose values differ between the two graphs."""

    name: str
    """The candidate's name for the constant, or the name of the attribute."""
    node: Node | None
    """The candidate's node that reads it; None for a constant that is an output."""
    is_attribute: bool
    reference: Array
    candidate: Array
    count: int
    """How many elements differ."""
    place: tuple[int, ...]
    """The index of the first that does."""


def unreached_constants(
    reference: Graph, candidate: Graph, outputs: Mapping[str, str] | None = None
) -> list[ConstantDifference]:
    """Find the constants that change an output for some input, as far as the graphs' structure can tell.

    Both graphs are walked back from their outputs for as long as their nodes agree, so inner names do not matter.
    `outputs` maps the reference's outputs to the candidate's; by default they pair by name, or else by position.
    """
    if outputs is None:
        same_names = set(reference.outputs) <= set(candidate.outputs)
        outputs = dict(zip(reference.outputs, (reference if same_names else candidate).outputs, strict=False))
    walk, scopes = _Walk(), (_Scope(reference), _Scope(candidate))
    found: dict[object, ConstantDifference] = {}
    for one, other in outputs.items():
        changes = walk.changes_behind((_resolved(scopes[0], one), _resolved(scopes[1], other)))
        for change in changes:
            if change.arrays and change.key not in found and _stands_alone(change, changes, walk):
                found[change.key] = _difference(change, *change.arrays)
    return list(found.values())


@dataclass(frozen=True, eq=False)
class _Scope:
    """The main graph, or a body with the way to it."""

    graph: Graph
    outer: "_Scope | None" = None
    branches: tuple[tuple[Node, str], ...] = ()


_Value = tuple[_Scope, str]
_Pair = tuple[_Value, _Value]


@dataclass(frozen=True)
class _Mismatch:
    key: object
    """Equal for one change that several nodes see."""
    scope: _Scope
    name: str = ""
    node: Node | None = None
    is_attribute: bool = False
    arrays: tuple[Array, Array] | None = None
    """None for a change of structure, layout or spelling, which is never reported but may make up for another."""
    bounds: _Pair | None = None
    """For a bound of a Clip, the values that it bounds."""


@dataclass
class _Visit:
    """What differs at a pair of values, and the pairs that they are made from."""

    changes: list[_Mismatch] = field(default_factory=list)
    sources: list[_Pair] = field(default_factory=list)


def _stands_alone(change: _Mismatch, changes: list[_Mismatch], walk: "_Walk") -> bool:
    """Say whether no other change on the way to the same output could undo this one."""
    taken = dict(change.scope.branches)
    beside = (each for each in changes if all(taken.get(node, way) == way for node, way in each.scope.branches))
    others = (other for other in beside if other.key != change.key)
    # A bound that moved can be undone only after it, or by an earlier bound that was merged into it.
    if change.bounds and not any((node := _producer(value)) and node.op in ops.EXACT for value in change.bounds):
        later = {other.key for other in others if not other.bounds}
        return not later or later <= {other.key for other in walk.changes_behind(change.bounds)}
    return next(others, None) is None


def _resolved(scope: _Scope, name: str) -> _Value:
    """Find where a value is defined, looking through copies and float casts, and into enclosing graphs."""
    graph = scope.graph
    name = origin(graph, name)[0]
    is_own = name in graph.producer or name in graph.inputs or name in graph.constants
    return (scope, name) if is_own or scope.outer is None else _resolved(scope.outer, name)


def _producer(value: _Value) -> Node | None:
    return value[0].graph.producer.get(value[1])


class _Walk:
    """A walk back through both graphs at once. It caches its steps, since outputs share most of their nodes."""

    def __init__(self) -> None:
        self._step = cache(self._compare)
        self._body = cache(self._enter)
        self._same = cache(lambda one, other: _same_values(one.array(), other.array()))

    def changes_behind(self, start: _Pair) -> list[_Mismatch]:
        """List the changes on the way to a pair of values, roughly from the inputs on."""
        changes, seen, waiting = [], {start}, [start]
        while waiting:
            step = self._step(waiting.pop())
            changes += step.changes
            waiting += [pair for pair in step.sources if pair not in seen]
            seen.update(step.sources)
        return changes[::-1]

    @staticmethod
    def _enter(scope: _Scope, node: Node, attribute: str) -> _Scope:
        branch = ((node, attribute),) if node.op == "If" else ()
        return _Scope(graph_from(node.attributes[attribute], scope.graph), scope, (*scope.branches, *branch))

    def _compare(self, pair: _Pair) -> _Visit:
        (ours, name), (theirs, other_name) = pair
        if _are_constants(pair):
            return _Visit(list(self._of_constants(pair, None, 0)))
        rewritten = _Visit([_Mismatch(pair, theirs)])
        one, other = map(_producer, pair)
        if one is None or other is None:
            inputs, other_inputs = ours.graph.inputs, theirs.graph.inputs
            if name not in inputs or other_name not in other_inputs:
                return _Visit() if name == other_name == "" else rewritten
            if theirs.outer is None and name in other_inputs:
                return _Visit() if name == other_name else rewritten
            return _Visit() if inputs.index(name) == other_inputs.index(other_name) else rewritten
        settings, other_settings = ours.graph.settings(one), theirs.graph.settings(other)
        place = one.outputs.index(name)
        outline = (one.domain, one.op, len(one.inputs), place)
        if outline != (other.domain, other.op, len(other.inputs), other.outputs.index(other_name)):
            return rewritten

        step = _Visit()
        operands = [(_resolved(ours, a), _resolved(theirs, b)) for a, b in zip(one.inputs, other.inputs, strict=True)]
        # However the new sizes are spelled or computed, the elements stay in their order.
        for slot, operand in enumerate(operands[:1] if one.op == "Reshape" else operands):
            if _are_constants(operand):
                bounds = operands[0] if one.op == "Clip" and slot else None
                step.changes += self._of_constants(operand, other, slot, theirs, bounds)
            else:
                step.sources.append(operand)
        # A rate of hits only tunes a tree's speed, and `allowzero` is part of how sizes are spelled.
        for key in sorted((settings.keys() | other_settings.keys()) - {"nodes_hitrates", "allowzero"}):
            old, new = settings.get(key), other_settings.get(key)
            if isinstance(old, onnx.GraphProto) and isinstance(new, onnx.GraphProto):
                inner, other_inner = self._body(ours, one, key), self._body(theirs, other, key)
                ends = list(zip(inner.graph.outputs, other_inner.graph.outputs, strict=False))
                ends = ends[place : place + 1] if one.op == "If" else ends
                step.sources += [(_resolved(inner, a), _resolved(other_inner, b)) for a, b in ends]
            else:
                step.changes += _of_settings(theirs, other, key, old, new)
        return step

    def _of_constants(
        self, pair: _Pair, node: Node | None, slot: int, scope: _Scope | None = None, bounds: _Pair | None = None
    ) -> Iterator[_Mismatch]:
        one, other = (owner.graph.constants[name] for owner, name in pair)
        scope = scope or pair[1][0]
        try:
            if one is other or self._same(one, other):
                return
        except ValueError:  # the data does not fill its shape, which a runtime need not notice in an untaken branch
            yield _Mismatch((one, other), scope)
            return
        if node is None or (node.op, slot) == ("Gather", 0):
            is_data = node is None or node.outputs[0] in scope.graph.data or scope.outer is not None
        elif is_float(other.dtype) or is_text(other.dtype):
            is_data = node.op not in ops.QUANTIZED  # every input meets a grid
        else:
            is_data = node.op in _ON_INTEGER_DATA and node.outputs[0] in scope.graph.data
        arrays = (one.array(), other.array()) if is_data and one.shape == other.shape else None
        if arrays and (is_text(one.dtype) != is_text(other.dtype) or _is_on_a_grid(*arrays)):
            arrays = None
        yield _Mismatch((one, other), scope, pair[1][1], node, False, arrays, bounds)


def _are_constants(pair: _Pair) -> bool:
    return all(name in scope.graph.constants and name not in scope.graph.inputs for scope, name in pair)


def _of_settings(scope: _Scope, node: Node, name: str, old: Any, new: Any) -> Iterator[_Mismatch]:
    if old == new or (name == "to" and setting_likeness(name, old, new)):
        return
    arrays = None
    if (one := _data_in(node, old)) is not None and (other := _data_in(node, new)) is not None:
        # Thresholds and keys are compared exactly by the node, so one rounding step is a difference.
        if same_bits(one, other) or is_narrowed(one, other) or is_narrowed(other, one):
            return
        arrays = (one, other) if (one.shape, one.dtype) == (other.shape, other.dtype) else None
    yield _Mismatch((node, name), scope, name, node, True, arrays)


def _data_in(node: Node, value: Any) -> Array | None:
    """Give an attribute's values as an array; None if it holds axes, sizes or a mode."""
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, float):
        return np.array(value, np.float32)
    if isinstance(value, list) and (node.domain == "ai.onnx.ml" or node.op == "TfIdfVectorizer"):
        is_words = isinstance(first, bytes)
        return np.array([word.decode(errors="replace") for word in value], object) if is_words else array_of(value)
    return None


def _same_values(one: Array, other: Array) -> bool:
    if np.squeeze(one).shape != np.squeeze(other).shape or is_text(one.dtype) != is_text(other.dtype):
        return False
    return not any(differs.any() for differs in _differing(one, other))


def _differing(one: Array, other: Array) -> Iterator[Array]:
    """Yield, chunk by chunk, which elements differ by more than a conversion to a narrower float type."""
    one, other = one.reshape(-1), other.reshape(-1)
    for start in range(0, one.size, _CHUNK):
        old, new = one[start : start + _CHUNK], other[start : start + _CHUNK]
        if not (is_float(old.dtype) and is_float(new.dtype)):
            yield old != new
        elif same_bits(old, new) or _is_converted(old, new) or _is_converted(new, old):
            yield np.zeros(old.size, bool)
        else:
            step = max(rounding_step(old.dtype), rounding_step(new.dtype), _FOLDING_STEPS * 2.0**-23)
            narrow = min(old.dtype, new.dtype, key=lambda dtype: dtype.itemsize)
            tiny = 0 if old.dtype == new.dtype else 2 * float(ml_dtypes.finfo(narrow).smallest_subnormal)
            yield ~np.isclose(precise(new), precise(old), rtol=step, atol=tiny, equal_nan=True)


def _is_converted(wide: Array, other: Array) -> bool:
    """Say whether `other` is `wide` rounded to a narrower type, even if it was then widened again."""
    if wide.dtype != other.dtype:
        return is_narrowed(wide, other)
    narrower = (np.dtype(each) for each in (np.float32, np.float16, ml_dtypes.bfloat16))
    round_trips = (cast(cast(wide, dtype), wide.dtype) for dtype in narrower if dtype.itemsize < wide.itemsize)
    return any(same_bits(each, other) for each in round_trips)


def _is_on_a_grid(one: Array, other: Array) -> bool:
    """Say whether a weight was quantized to 8 bits and stored as floats again: most elements move, by under a step."""
    # With fewer than 16 elements, a small edit could pass for quantization by chance.
    if not (is_float(one.dtype) and is_float(other.dtype)) or one.size < 16:
        return False
    old, new = precise(sample(one, _GRID_SAMPLE)), precise(sample(other, _GRID_SAMPLE))
    with np.errstate(invalid="ignore"):
        moved = np.abs(new - old)
        return bool(np.mean(moved > 0) > 0.5 and moved.max() <= max(float(one.max()), -float(one.min())) / 127)


def _difference(change: _Mismatch, one: Array, other: Array) -> ConstantDifference:
    exact = [(one != other).reshape(-1)] if change.is_attribute else None
    count, first = 0, 0
    for index, differs in enumerate(exact or _differing(one, other)):
        first = first if count else index * _CHUNK + int(differs.argmax())
        count += int(differs.sum())
    place = tuple(map(int, np.unravel_index(first, one.shape)))
    return ConstantDifference(change.name, change.node, change.is_attribute, one, other, count, place)


def note_on(found: ConstantDifference) -> str:
    what = f'{"attribute" if found.is_attribute else "constant"} "{found.name}"'
    what += f" of {found.node}" if found.node else ""
    if found.place:
        what += f" in {found.count:,} of {found.candidate.size:,} elements, first at {list(found.place)}"
    values = " against ".join(f"{array[found.place]!s}" for array in (found.reference, found.candidate))
    return f"The files differ in the {what} ({values}), which no input that was tried brought out."
