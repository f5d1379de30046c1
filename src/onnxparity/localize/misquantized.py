"""Faults in what a quantized piece stores: weights that are not the reference's, or a grid that is read wrongly.

Quantization's allowance is too wide to show them. The files do, and an experiment then tells a fault from a change on
purpose: GPTQ, SmoothQuant and folding move weights too, but the piece is the more accurate for it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from onnxparity import policy
from onnxparity.errors import RunError
from onnxparity.findings import Statement
from onnxparity.graph import Constant, Graph, Node
from onnxparity.graph.edit import with_constants
from onnxparity.graph.quantization import misread_grids
from onnxparity.graph.quantized_weights import StoredWeight, has_channels_last, stored_weights
from onnxparity.report import differences
from onnxparity.tensors.distance import length_of_difference
from onnxparity.tensors.pattern import rounded
from onnxparity.tensors.values import Array, Value, cast, holds_floats, is_float, sample, widened

Runner = Callable[[Graph], Value | RunError]
"""Runs an edited piece on the region's inputs."""

_BLOCK = 32
"""How many neighbouring weights of a channel are judged together. It is the usual block of 4-bit weights."""
_FLOAT_SLACK = 1e-5
"""The least step, as a share of a weight's size. A quantizer's own float32 arithmetic errs by a tenth of that."""
_sound: WeakKeyDictionary[Constant, set[frozenset[Constant]]] = WeakKeyDictionary()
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


@dataclass(frozen=True)
class _WrongWeight:
    what: Statement
    nodes: list[Node]
    original: str
    moved: Array
    """The base's constant, plus all that is wrong with the stored one beyond rounding."""


def misquantized(
    base: Graph, subject: Graph, expected: Array, actual: Array, run_base: Runner, run_subject: Runner
) -> Misquantization | None:
    """Find what the subject's piece stores wrongly, if that makes its error clearly larger."""

    def confirmed(
        what: list[Statement], nodes: list[Node], minuend: Value, subtrahend: Value
    ) -> Misquantization | None:
        if not all(holds_floats(each) and each.shape == expected.shape for each in (minuend, subtrahend)):
            return None
        with np.errstate(invalid="ignore", over="ignore"):
            effect = np.asarray(widened(minuend) - widened(subtrahend))
            # A second run of the base may round the elements that nothing touched differently.
            reached = ~(np.abs(effect) <= _FLOAT_SLACK * np.abs(effect).max(initial=0, where=np.isfinite(effect)))
            whole, left = (length_of_difference(expected[reached], each[reached]) for each in (actual, actual - effect))
        growth = whole / left if left else np.inf
        return Misquantization(what, nodes, effect, growth) if whole and growth > policy.CLEARLY_WORSE else None

    if wrong := _wrong_weights(base, subject):
        moved = run_base(with_constants(base, {each.original: Constant.of(each.moved) for each in wrong}))
        nodes = [node for each in wrong for node in each.nodes]
        if found := confirmed([each.what for each in wrong], nodes, moved, expected):
            return found
    if misread := dict(misread_grids(subject)):
        mended = {own: own.edited([own.inputs[0], *maker.inputs[1:]]) for own, maker in misread.items()}
        result = run_subject(subject.rebuilt(mended.get(node, node) for node in subject.nodes))
        what = [differences.grid_misread(own, maker) for own, maker in misread.items()]
        return confirmed(what, [*misread.values(), *misread], actual, result)
    return None


def stores_other_weights(base: Graph, subject: Graph) -> bool:
    """Say whether the subject's piece stores a weight that is not the base's, rounded."""
    return bool(_wrong_weights(base, subject))


def _wrong_weights(base: Graph, subject: Graph) -> list[_WrongWeight]:
    constants = list(subject.used_constants.values())
    key = frozenset([*constants[1:], *base.used_constants.values()])
    if not constants or key in _sound.get(constants[0], ()):
        return []
    if not (wrong := list(filter(None, (_held_against(base, *each) for each in _paired(base, subject))))):
        _sound.setdefault(constants[0], set()).add(key)
    return wrong


def _paired(base: Graph, subject: Graph) -> Iterator[tuple[StoredWeight, str, Array, Array]]:
    """Pair each stored weight with the nearest of the base's constants of its size. Yield its values and steps too."""
    free = {name: each for name, each in base.used_constants.items() if is_float(each.dtype) and name in base.readers}
    options = []
    for weight in stored_weights(subject):
        if names := [name for name, constant in free.items() if constant.size == weight.size > 0]:
            try:
                values, step = (_by_channel(each, weight.reader, "") for each in weight.decode())
            except ValueError:  # the scales do not fit the integers, as the runtime will say
                continue
            for name in names:
                original = _by_channel(free[name].array(), base.readers[name][0], name)
                gap = length_of_difference(sample(original, 256), sample(values, 256))
                options.append((gap, weight, name, values, step))
    taken: set[object] = set()
    for _, weight, name, values, step in sorted(options, key=lambda option: option[0]):
        if taken.isdisjoint((weight, name)):
            taken.update((weight, name))
            yield weight, name, values, step


def _by_channel(array: Array, reader: Node, name: str) -> Array:
    """Give a weight with a row for each output channel. The result is a view where the array's layout allows."""
    if array.ndim == 2 and has_channels_last(reader, name):
        return array.T
    return array.reshape(len(array) if array.ndim > 1 else array.size, -1)


def _held_against(base: Graph, weight: StoredWeight, name: str, values: Array, step: Array) -> _WrongWeight | None:
    """Compare a stored weight with the base's, block by block. None if it is what rounding makes of that."""
    reader, stored = base.readers[name][0], base.constants[name].array()
    original = _by_channel(stored, reader, name).astype(np.float32)
    if original.shape != values.shape or not np.isfinite(original).all():
        return None
    # A quantizer gives a channel of zeros a scale of 1, which would excuse any weight. It is held to the others' grid.
    if original.shape[1] > 1 and (is_empty := np.asarray(~values.any(1))).any():
        usual = np.median(step[~is_empty, 0]) if not is_empty.all() else 0
        step = np.where(is_empty[:, None], np.minimum(step, usual), step)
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

    def wrong(what: Statement, moved: Array) -> _WrongWeight:
        moved = moved.T if stored.ndim == 2 and has_channels_last(reader, name) else moved.reshape(stored.shape)
        return _WrongWeight(what, [weight.reader, reader], name, cast(moved, stored.dtype))

    for law, factor, offset in _laws(levels[~is_clipped], error[~is_clipped], weight.reader, name):
        fits = [factor * levels + offset]
        if offset and original.shape[1] >= _BLOCK:  # zero points are off by whole steps, and maybe not all alike
            fits.append(np.repeat(np.round(np.add.reduceat(error, starts, 1) / lengths), lengths, 1))
        fit = min(fits, key=lambda each: by_block(error - each).mean())
        if by_block(error - fit).max() <= policy.WRONG_BLOCK:
            return wrong(law, original + fit * step)
    blocks = by_block(error)
    if not (is_wrong := blocks > policy.WRONG_BLOCK).any():
        return None
    worst = rounded(float(blocks.max()), 2)
    what = differences.blocks_differ(weight.reader, name, int(is_wrong.sum()), is_wrong.size, int(lengths[0]), worst)
    rounding = np.random.default_rng(0).uniform(-0.5, 0.5, step.shape).astype(np.float32) * step
    unrounded = values - np.nan_to_num(rounding, posinf=0, neginf=0)
    return wrong(what, np.where(np.repeat(is_wrong, lengths, 1), unrounded, original))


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
        yield differences.weights_scaled(node, name, rounded(1 + factor, 3)), factor, 0.0
    elif abs(offset) > least:
        yield differences.weights_shifted(node, name, rounded(offset, 2)), 0.0, offset
