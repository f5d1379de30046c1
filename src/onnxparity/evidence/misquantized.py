"""Faults in what a quantized piece stores: weights that are not the reference's, or a grid that is read wrongly.

Quantization's allowance is too wide to show them. The files do, and an experiment then tells a fault from a change on
purpose: GPTQ, SmoothQuant and folding move weights too, but the piece is the more accurate for it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from onnxparity import policy
from onnxparity.findings import Statement
from onnxparity.graph import Constant, Graph, Node
from onnxparity.graph.codes import fitting_steps
from onnxparity.graph.dequantized import with_float_weights
from onnxparity.graph.edit import with_constants
from onnxparity.graph.quantization import grids, misread_grids, unrounded
from onnxparity.graph.quantized_weights import StoredWeight, has_channels_last, stored_weights
from onnxparity.report.statement import NodeName, statement
from onnxparity.sides.parts import Weight
from onnxparity.sides.side import Fragment, TracedRun
from onnxparity.tensors.distance import length_of_difference
from onnxparity.tensors.pattern import rounded
from onnxparity.tensors.values import Array, Value, cast, holds_floats, sample, widened

_BLOCK = 32
"""How many neighbouring weights of a channel are judged together. It is the usual block of 4-bit weights."""
_FLOAT_SLACK = 1e-5
"""The least step, as a share of a weight's size. A quantizer's own float32 arithmetic errs by a tenth of that."""
_sound: WeakKeyDictionary[Constant, set[frozenset[Constant | str]]] = WeakKeyDictionary()
"""The constants of the pieces whose weights are right. That holds on every input, and costs a pass over them all."""


@dataclass(frozen=True)
class Misquantization:
    """What is wrong in a quantized piece, and what that does to its result."""

    what: list[Statement]
    nodes: list[Node]
    """Of both pieces."""
    effect: Array
    growth: float
    """How many times larger the error is than correct rounding leaves it, in the elements that it reaches."""
    reached: Array
    """Those elements."""

    def is_removed(self, right: Value, before: Value, after: Value) -> bool:
        """Say whether an experiment's result is clearly nearer to the right one, in the elements that this reaches."""
        if not all(holds_floats(each) and each.shape == self.reached.shape for each in (right, before, after)):
            return False
        was, now = (length_of_difference(right[self.reached], each[self.reached]) for each in (before, after))
        return was > policy.CLEARLY_WORSE * now


@dataclass(frozen=True, eq=False)
class _Pair:
    """A stored weight, beside its original on the traced side. Its arrays have a row for each output channel."""

    stored: StoredWeight
    shape: tuple[int, ...]
    """Of the stored weight, as it is decoded."""
    values: Array
    step: Array
    traced: Weight
    original: Array

    def as_stored(self, array: Array) -> Array:
        return _laid_out(array, self.shape, self.stored.reader, "")

    def as_constant(self, array: Array) -> Constant:
        """Make the constant that takes the place of the weight in a traced side that is a graph."""
        traced = self.traced
        return Constant.of(cast(_laid_out(array, traced.array.shape, traced.reader, traced.name), traced.array.dtype))


@dataclass(frozen=True)
class _WrongWeight:
    what: Statement
    pair: _Pair
    moved: Array
    """The traced side's weight, plus all that is wrong with the stored one beyond rounding."""


def misquantized(traced: Fragment, replayed: Fragment, expected: Array, actual: Array) -> Misquantization | None:
    """Find what the replayed side's piece stores wrongly, if that makes its error clearly larger."""

    def confirmed(
        what: list[Statement], nodes: list[Node], minuend: Value, subtrahend: Value
    ) -> Misquantization | None:
        if not all(holds_floats(each) and each.shape == expected.shape for each in (minuend, subtrahend)):
            return None
        with np.errstate(invalid="ignore", over="ignore"):
            effect = np.asarray(widened(minuend) - widened(subtrahend))
            # A second run of the traced side may round the elements that nothing touched differently.
            reached = ~(np.abs(effect) <= _FLOAT_SLACK * np.abs(effect).max(initial=0, where=np.isfinite(effect)))
            whole, left = (length_of_difference(expected[reached], each[reached]) for each in (actual, actual - effect))
        growth = whole / left if left else np.inf
        is_confirmed = whole and growth > policy.CLEARLY_WORSE
        return Misquantization(what, nodes, effect, growth, reached) if is_confirmed else None

    graph = replayed.graph
    if wrong := _wrong_weights(traced.run, traced.graph, graph):
        if traced.can_run:
            constants = {each.pair.traced.name: each.pair.as_constant(each.moved) for each in wrong}
            moved, right = traced.result_of(with_constants(traced.graph, constants)), expected
        else:
            moved = _result_with(replayed, {each.pair: each.moved for each in wrong})
            right = _result_with(replayed, {each.pair: each.pair.original for each in wrong})
        nodes = [node for each in wrong for node in (each.pair.stored.reader, each.pair.traced.reader)]
        if found := confirmed([each.what for each in wrong], nodes, moved, right):
            return found
    if misread := dict(misread_grids(graph)):
        mended = {own: own.edited([own.inputs[0], *maker.inputs[1:]]) for own, maker in misread.items()}
        result = replayed.result_of(graph.rebuilt(mended.get(node, node) for node in graph.nodes))
        what = [grid_misread(own, maker) for own, maker in misread.items()]
        return confirmed(what, [*misread.values(), *misread], actual, result)
    return None


def _result_with(replayed: Fragment, weights: dict[_Pair, Array]) -> Value:
    """Run the replayed piece with these weights. It stands in for a traced side that cannot run a piece.

    Its grids only clip. If they rounded, the least change would move a few elements by a whole step.
    """
    graph = with_float_weights(replayed.graph, {pair.stored: pair.as_stored(each) for pair, each in weights.items()})
    calibrated = [grid for grid in grids(graph, replayed.trace().values) if grid.is_calibrated]
    return replayed.result_of(unrounded(graph, calibrated))


def stores_other_weights(run: TracedRun, traced: Graph, replayed: Graph) -> bool:
    """Say whether the replayed piece stores a weight that is not the rounded weight of `traced`, the run's piece."""
    return bool(_wrong_weights(run, traced, replayed))


def _wrong_weights(run: TracedRun, traced: Graph, replayed: Graph) -> list[_WrongWeight]:
    constants = list(replayed.used_constants.values())
    # A traced side that is no graph has no constants. It reads its weights by name, and no node makes them.
    named = traced.readers.keys() - traced.producer.keys() - set(traced.inputs)
    key = frozenset[Constant | str]([*constants[1:], *traced.used_constants.values(), *named])
    if not constants or key in _sound.get(constants[0], ()):
        return []
    if not (wrong := list(filter(None, map(_held_against, _paired(run, traced, replayed))))):
        _sound.setdefault(constants[0], set()).add(key)
    return wrong


def _paired(run: TracedRun, traced: Graph, replayed: Graph) -> Iterator[_Pair]:
    """Pair each stored weight with the nearest of the traced side's weights of its shape."""
    weights = run.weights_of(traced)
    options = []
    for stored in stored_weights(replayed):
        if not (fitting := [weight for weight in weights if weight.array.size == stored.size > 0]):
            continue
        try:
            decoded = stored.decode()
        except ValueError:  # the scales do not fit the integers, as the runtime will say
            continue
        values, step = (_by_channel(each, stored.reader, "") for each in decoded)
        for weight in fitting:
            turns = [_by_channel(weight.array, weight.reader, weight.name)]
            if not run.onnx and weight.array.ndim == 2:  # no operator of ONNX says which way round it is read
                turns.append(turns[0].T)
            for original in (each for each in turns if each.shape == values.shape):
                gap = length_of_difference(sample(original, 256), sample(values, 256))
                options.append((gap, _Pair(stored, decoded[0].shape, values, step, weight, original)))
    taken: set[object] = set()
    for _, pair in sorted(options, key=lambda option: option[0]):
        if taken.isdisjoint((pair.stored, pair.traced)):
            taken.update((pair.stored, pair.traced))
            yield pair


def _by_channel(array: Array, reader: Node, name: str) -> Array:
    """Give a weight with a row for each output channel. The result is a view where the array's layout allows."""
    if array.ndim == 2 and has_channels_last(reader, name):
        return array.T
    return array.reshape(len(array) if array.ndim > 1 else array.size, -1)


def _laid_out(array: Array, shape: tuple[int, ...], reader: Node, name: str) -> Array:
    """Undo `_by_channel` for a weight of this shape."""
    return array.T if len(shape) == 2 and has_channels_last(reader, name) else array.reshape(shape)


def _held_against(pair: _Pair) -> _WrongWeight | None:
    """Compare a stored weight with the traced side's, block by block. None if it is what rounding makes of that."""
    weight, name, values, step = pair.stored, pair.traced.name, pair.values, pair.step
    original = pair.original.astype(np.float32)
    if not np.isfinite(original).all():
        return None
    groups = np.flatnonzero(np.append(True, (step[:, 1:] != step[:, :-1]).any(0)))
    if len(groups) < original.shape[1] and len(weight.names) > 1:
        fitting = fitting_steps(np.maximum.reduceat(np.abs(values), groups, 1), step[:, groups])
        step = np.repeat(fitting, np.diff(groups, append=original.shape[1]), 1)
    step = np.maximum(step, _FLOAT_SLACK * np.abs(original).max() or np.finfo(np.float32).tiny)
    levels, starts = original / step, np.arange(0, original.shape[1], _BLOCK)
    lengths = np.diff(starts, append=original.shape[1])
    with np.errstate(all="ignore"):
        error = np.nan_to_num((values - original) / step, nan=1e6).clip(-1e6, 1e6)
    # A quantizer may clip the largest weights on purpose.
    is_clipped = (values == values.max(1, keepdims=True)) & (values > 0) & (error < 0)
    is_clipped |= (values == values.min(1, keepdims=True)) & (values < 0) & (error > 0)
    is_clipped &= original.shape[1] > 1

    def by_block(errors: Array) -> Array:
        return np.asarray(np.sqrt(np.add.reduceat(np.square(np.where(is_clipped, 0, errors)), starts, 1) / lengths))

    for law, factor, offset in _laws(levels[~is_clipped], error[~is_clipped], weight.reader, name):
        fits = [factor * levels + offset]
        if offset and original.shape[1] >= _BLOCK:  # zero points are off by whole steps, and maybe not all alike
            fits.append(np.repeat(np.round(np.add.reduceat(error, starts, 1) / lengths), lengths, 1))
        fit = min(fits, key=lambda each: by_block(error - each).mean())
        if by_block(error - fit).max() <= policy.WRONG_BLOCK:
            return _WrongWeight(law, pair, original + fit * step)
    blocks = by_block(error)
    if not (is_wrong := blocks > policy.WRONG_BLOCK).any():
        return None
    worst = rounded(float(blocks.max()), 2)
    what = blocks_differ(weight.reader, name, int(is_wrong.sum()), is_wrong.size, int(lengths[0]), worst)
    rounding = np.random.default_rng(0).uniform(-0.5, 0.5, step.shape).astype(np.float32) * step
    smooth = values - np.nan_to_num(rounding, posinf=0, neginf=0)
    return _WrongWeight(what, pair, np.where(np.repeat(is_wrong, lengths, 1), smooth, original))


def _laws(levels: Array, error: Array, node: Node, name: str) -> Iterator[tuple[Statement, float, float]]:
    """Fit a factor and an offset that all the weights share, and yield one that is more than chance. All in steps."""
    levels, error = (sample(each, 1 << 16).astype(np.float64) for each in (levels, error))
    if not error.size:
        return
    # Chance gives a fitted part of about 0.3 / √n steps.
    least = max(policy.SYSTEMATIC, 2 / np.sqrt(error.size))
    factor, offset = float(levels @ error / (levels @ levels or 1)), float(error.mean())
    scaled = abs(factor) * np.sqrt(np.mean(np.square(levels)))
    if scaled > max(least, abs(offset)):
        yield weights_scaled(node, name, rounded(1 + factor, 3)), factor, 0.0
    elif abs(offset) > least:
        yield weights_shifted(node, name, rounded(offset, 2)), 0.0, offset


# What the report says


@statement
def blocks_differ(node: NodeName, original: str, wrong: int, blocks: int, length: int, steps: float) -> str:
    unit = f"blocks of {length}" if length > 1 else "values"
    told = f'In {wrong:,} of {blocks:,} {unit}, what {node} stores is not "{original}", rounded.'
    return f"{told} The worst is {steps:g} steps off, where rounding leaves half a step at most."


@statement
def weights_scaled(node: NodeName, original: str, factor: float) -> str:
    return f'What {node} stores is "{original}" times {factor:g}.'


@statement
def weights_shifted(node: NodeName, original: str, steps: float) -> str:
    return f'What {node} stores is "{original}" shifted by {steps:g} steps, as by a wrong zero point.'


@statement
def grid_misread(node: NodeName, quantizer: NodeName) -> str:
    return f"{node} has another scale or zero point than {quantizer}, whose integers it reads."
