"""Measuring rounding: run a graph with its values perturbed as rounding might, and see how far the outputs move."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from zlib import crc32

import numpy as np

from onnxparity import policy, progress
from onnxparity.errors import RunError
from onnxparity.evidence.rounding.allowance import Allowance
from onnxparity.graph import Constant, Graph, Node, ops
from onnxparity.graph.codes import Codes
from onnxparity.graph.edit import intercepted
from onnxparity.graph.model import random_nodes
from onnxparity.graph.precision import FLOAT16, DeclaredPrecision, narrowest_type
from onnxparity.graph.quantized_weights import stored_weights
from onnxparity.graph.serialize import type_with_free_sizes
from onnxparity.sides.engine import Engine
from onnxparity.sides.workspace import Workspace
from onnxparity.tensors.values import (
    Array,
    Spec,
    Values,
    cast,
    chunks,
    flatten,
    holds_floats,
    in_chunks,
    is_float,
    is_integer,
    precise,
    rounding_step,
    sample,
    typical_magnitude,
    widened,
)
from onnxparity.wording import listing

_PERIOD, _SHORT_PERIOD = 524287, 16381  # primes, so that the noise repeats in step with no axis
_PERTURBED_TYPES = frozenset(map(np.dtype, ("float16", "float32", "float64")))
_FLOAT32_STEP = rounding_step(np.dtype(np.float32))
_EXP_UNDERFLOW = 104
"""Below its negative, exp is zero in float32, and the argument no longer enters the result."""
_TRANSFORMS = ("DFT", "STFT")
_log = logging.getLogger(__name__)

_WORTH_TELLING = 50
"""A graph of more nodes than this gets a progress message. Smaller ones, such as regions, are soon done."""
_OCTAVES = 1 << 11  # those of float64
_MOST_ALIKE = 128
"""How many like values get a noise input of their own. More slow the runtime, and fewer make the noise less random."""
_HELD = "~held"
_INVERSE = {"Mul": "Div", "Add": "Sub"}


@dataclass(frozen=True)
class Perturbation:
    """The noise that one value is multiplied by, or that is added to it."""

    op: str
    """Mul for a relative error, Add for an absolute one."""
    size: float
    """The root mean square of that error."""
    drifts: bool = False
    """Whether neighbouring elements also err together.

    A long sum rounds in proportion to its running total. That is small where signs are mixed and large where
    the terms are sorted, and only noise that varies slowly along the sum tells the two apart.
    """

    @property
    def level(self) -> float:
        """The size, rounded to a power of √2 so that values share their pools of noise."""
        return 2 ** (round(2 * math.log2(self.size)) / 2)

    def draw(self, like: Array, is_on: bool, workspace: Workspace, rng: np.random.Generator) -> Array:
        """Draw noise of the shape and type of `like`; with `is_on` false, an operand that changes nothing."""
        size = is_on * self.level
        # A small value takes from a short pool, which is cheaper to make.
        period = _SHORT_PERIOD if like.size <= _SHORT_PERIOD // 4 and not self.drifts else _PERIOD
        length = 1 << (like.size + period).bit_length()
        drifts = self.drifts and size > 0
        centre = float(self.op == "Mul")
        pool = workspace.shared(
            (centre, size, drifts, like.dtype, length),
            lambda: np.resize(cast(centre + size * _pattern(drifts)[:period], like.dtype), length),
        )
        start = int(rng.integers(period // 16)) * 16
        noise = pool[start : start + like.size].reshape(like.shape)
        if size and is_masked(like):
            return np.where(widened(like) < policy.ABSORBING, np.array(centre, like.dtype), noise)
        return noise


def is_masked(array: Array) -> bool:
    """Say whether an array holds a mask that swallows what is added to it. A sample caps the cost."""
    return bool((widened(sample(array, 1024)) < policy.ABSORBING).any())


@cache
def _pattern(drifts: bool) -> Array:
    """Make one period of noise with a root mean square of about 1."""
    rng = np.random.default_rng(1)
    pattern = rng.uniform(-1, 1, _PERIOD) * math.sqrt(3)
    # The runs have prime lengths, a factor of about 8 apart, so that sums of many lengths meet a drift.
    for run in (61, 509, 4093, 32749) if drifts else ():
        pattern += np.repeat(rng.choice([-0.4, 0.4], _PERIOD // run + 1), run)[:_PERIOD]
    return pattern


def perturbations_of(graph: Graph, name: str, values: Values, precision: DeclaredPrecision) -> list[Perturbation]:
    """Choose the noise for one value; none if it is exact, or if no node next to it rounds."""
    value = values.get(name)
    if name not in graph.data or not holds_floats(value) or value.dtype not in _PERTURBED_TYPES or not value.size:
        return []
    producer = None if name in graph.inputs else graph.producer[name]
    maker = producer.op if producer else None
    around = filter(None, (producer, *graph.readers.get(name, ())))
    touching = [node for node in around if _rounds(node, values) or (precision.choices and node.op in ops.CHOICES)]
    if not touching or (_is_exact(value) and not precision.choices and maker not in ops.BOUNDED_ERROR):
        return []

    own = FLOAT16 if graph.computes_in_float16 else value.dtype
    stored = max(rounding_step(own), rounding_step(precision.narrow or own))
    # Most runtimes add up float16 in float32, so that only the latter's step grows with the length of a sum.
    step = (
        stored if precision.sums_narrowly or graph.sums_in_float16 else min(rounding_step(value.dtype), _FLOAT32_STEP)
    )
    growth = max(_growth(graph, node, values) for node in touching)
    relative = max(step * growth, stored / 2)
    absolute = step * _scale_of_error(producer, values) if producer and maker in ops.BOUNDED_ERROR else 0.0
    if maker in _TRANSFORMS or maker in ops.TREES:  # a sum that should be zero is as wrong as any other
        absolute = max(absolute, relative * typical_magnitude(value))
    if precision.choices:  # zeros tie too, and a tie must be broken by more than the perturbation's own rounding
        relative *= 4
        absolute = max(absolute, relative * (typical_magnitude(value) or 1) * bool((value == 0).any()))
    if precision.quantized and math.isfinite(grid_step := _grid_step(graph, name, producer, values)):
        absolute = max(absolute, grid_step / 2)
        relative = max(relative, _step_of_float8(graph, name, producer, values) / 2)
    if precision.bits and math.isfinite(span := float(max(value.max(), 0) - min(value.min(), 0))):
        absolute = max(absolute, 0 if is_masked(value) else span / 2 ** (precision.bits + 1))
    scaling = Perturbation("Mul", relative, drifts=relative == step * growth and growth > policy.LONG_SUM)
    return [scaling, Perturbation("Add", absolute)] if absolute else [scaling]


def _scale_of_error(node: Node, values: Values) -> float:
    """Give the magnitude of which an approximated function's absolute error is one rounding step."""
    operand = values.get(node.inputs[0])
    if node.op not in ops.SHIFTED_EXPONENTIALS or not holds_floats(operand):
        return 1.0
    return float(np.clip(np.nan_to_num(np.abs(precise(operand))).max(initial=0) / 2, 1, _EXP_UNDERFLOW / 2))


def _rounds(node: Node, values: Values) -> bool:
    if node.op in ("Cast", "CastLike"):
        before, after = values.get(node.inputs[0]), values.get(node.outputs[0])
        return holds_floats(after) and not (holds_floats(before) and before.itemsize <= after.itemsize)
    return node.op not in ops.EXACT and (node.op, node.attributes.get("mode")) != ("GridSample", b"nearest")


def _is_exact(array: Array) -> bool:
    """Say whether an array holds short numbers such as masks and counts, on which arithmetic does not round.

    Perturbing the 1 in `(1 - mask) * -3e38` would excuse anything.
    """
    numbers = precise(sample(array, 1024))
    short = rounding_step(array.dtype) ** -0.7  # well below where every float is whole
    return bool(((numbers == np.round(numbers)) & ((np.abs(numbers) <= short) | (numbers == numbers.min()))).all())


def _growth(graph: Graph, node: Node, values: Values) -> float:
    """Estimate the node's error in rounding steps. A sum of n terms, taken in sequence, strays by about 0.15 √n."""
    if node.op in ops.ARITHMETIC or node.op in ops.EXACT:
        return 1.0
    if node.op in ops.APPROXIMATED:
        return 2.0
    # √n / 4 leaves a margin over that, and no such node is taken to be better than an approximated function.
    return max(2.0, math.sqrt(_terms(graph, node, values)) / 4)


def _terms(graph: Graph, node: Node, values: Values) -> float:
    """Estimate how many numbers are added up for one element of the node's output."""

    def shape(name: str) -> tuple[int, ...]:
        value = graph.constants[name] if name in graph.constants else values.get(name)
        return getattr(value, "shape", None) or (1,)

    first = shape(node.inputs[0]) if node.inputs else (1,)
    if node.op in _TRANSFORMS:  # the angles of a transform lose a step for each element
        return 16 * min(max(first), max(shape(node.outputs[0])) * 2) ** 2
    if node.op in ops.TREES:
        return len(set(node.attributes.get("nodes_treeids") or node.attributes.get("tree_roots", ())))
    if node.op in ops.CONTROL_FLOW:
        return policy.TERMS_OF_A_LOOP
    if node.op in ("MatMul", "FusedMatMul", "LayerNormalization", "SkipLayerNormalization"):
        return first[-1]
    if node.op in ("Conv", "FusedConv", "ConvTranspose"):
        kernel = shape(node.inputs[1])  # unknown where it is computed from constants, and then taken for 3 by 3
        return math.prod(kernel[1:]) if len(kernel) > 1 else 9 * math.prod(first[1:2])
    if node.op.startswith(("Reduce", "Global")):
        return math.prod(first) / max(math.prod(shape(node.outputs[0])), 1)
    if node.op == "BatchNormalization" and len(node.outputs) == 1:
        return 1
    if node.op.endswith("Normalization"):
        return math.prod(first[1:])
    longest_axis = max((size for name in node.inputs for size in shape(name)), default=1)
    return max(longest_axis, math.prod(first) / max(math.prod(shape(node.outputs[0])), 1))


def _grid_step(graph: Graph, name: str, producer: Node | None, values: Values) -> float:
    """Give the step of the integer grid that the value is about to be put on, or has just been taken from."""
    nodes = [node for node in graph.readers.get(name, ()) if node.op in ops.QUANTIZERS and node.inputs[0] == name]
    for node in [*nodes, *([producer] if producer and producer.op == "DequantizeLinear" else [])]:
        if node.op.startswith("Dynamic"):
            return float(max(values[name].max(), 0) - min(values[name].min(), 0)) / 255
        constant = graph.constants.get(node.inputs[1])
        scale = constant.array() if constant else values.get(node.inputs[1])
        if scale is not None:
            return float(np.abs(scale).max())
    return 0.0


def _step_of_float8(graph: Graph, name: str, producer: Node | None, values: Values) -> float:
    """Give the relative step of a grid of floats, such as float8, that the value is put on or taken from."""
    codes = [node.outputs[0] for node in graph.readers.get(name, ()) if node.op == "QuantizeLinear"]
    codes += producer.inputs[:1] if producer and producer.op == "DequantizeLinear" else ()
    return max((rounding_step(values[each].dtype) for each in codes if holds_floats(values.get(each))), default=0.0)


def measure_rounding(
    engine: Engine, graph: Graph, values: Values, precision: DeclaredPrecision, draws: int = 0
) -> Allowance:
    """Measure the allowance of the graph's outputs, given its inputs and inner values from a clean run."""
    expected = flatten({name: values[name] for name in graph.outputs if name in values})
    if len(graph.nodes) > _WORTH_TELLING:
        progress.say("measuring rounding")
    smallest = min((array.size for array in expected.values()), default=0)
    usual = next(count for least, count in policy.DRAWS if smallest >= least)
    draws = draws or usual
    _log.debug("measuring the rounding of %s: %d nodes, %d draws", listing(graph.outputs), len(graph.nodes), draws)
    squares: dict[str, Array] = {}
    try:
        for runs in _perturbed_outputs(engine, graph, values, precision, draws):
            centre, perturbed = map(flatten, runs)
            for name in expected.keys() & centre.keys() & perturbed.keys():
                if expected[name].shape == centre[name].shape == perturbed[name].shape:
                    total = squares.setdefault(name, np.zeros(expected[name].shape))
                    for part, *pair in chunks(total, centre[name], perturbed[name]):
                        part += _squared_error(*pair) / draws
    except RunError:
        return Allowance.assumed(expected, precision.narrow or narrowest_type(graph))
    noise = {}
    for name, total in squares.items():
        if expected[name].dtype.kind == "c":
            noise[name] = np.sqrt(total)
        elif is_float(expected[name].dtype):
            noise[name] = _pooled(expected[name], total)
    stepped = [name for name in graph.outputs if name in graph.producer and _is_quantized(graph, name)]
    narrow = dict.fromkeys(expected, precision.narrow) if precision.narrow else {}
    return Allowance(expected, noise, frozenset(stepped), narrow)


def with_ties_as_in(
    other: Values, engine: Engine, graph: Graph, values: Values, precision: DeclaredPrecision
) -> Values:
    """Give the graph's outputs as near to the other side's as disturbances of the size of rounding can flip them.

    A label becomes the other side's if some draw gives it. A float may rest on many ties, of which no one draw flips
    just the right ones, so it moves within what the draws span.
    """
    nearest = {name: values[name] for name in graph.outputs}
    spans = {
        name: (each, each)
        for name, each in nearest.items()
        if isinstance(each, np.ndarray) and np.shape(other[name]) == each.shape
    }
    with suppress(RunError):
        for _, drawn in _perturbed_outputs(
            engine, graph, values, replace(precision, choices=True), policy.DRAWS_FOR_FLIPS
        ):
            for name, outcome in drawn.items():
                if np.shape(outcome) != np.shape(other[name]) or not isinstance(outcome, np.ndarray):
                    continue
                if name not in spans:  # a flip changes its shape, as one of NonZero's does
                    nearest[name], spans[name] = outcome, (outcome, outcome)
                elif holds_floats(outcome):
                    spans[name] = np.fmin(spans[name][0], outcome), np.fmax(spans[name][1], outcome)
                    moved = cast(np.asarray(np.clip(other[name], *spans[name])), outcome.dtype)
                    # A NaN or an infinity is no matter of rounding.
                    nearest[name] = np.where(np.isfinite(nearest[name]) & np.isfinite(moved), moved, nearest[name])
                else:
                    nearest[name] = np.where(outcome == other[name], outcome, nearest[name])
    return nearest


def least_quantization_noise(engine: Engine, graph: Graph, feeds: Values, result: Array) -> float:
    """Estimate the least noise that a quantized piece has, from one draw of its weights or from its last grid.

    Most regions are within that, and it takes no trace and one run at most.
    """
    last = graph.producer.get(graph.outputs[0])
    scale = graph.constants.get(last.inputs[1]) if last and last.op == "DequantizeLinear" else None
    level = abs(float(scale.array().item())) / 2 if scale and scale.size == 1 else 0.0
    if not (weights := dithered_weights(graph, 1, engine.workspace)):
        return level
    try:
        (moved,) = engine.unoptimized().run(replace(graph, inputs=(*graph.inputs, *weights)), feeds | weights).values()
    except RunError:
        return level
    if moved.shape != result.shape:
        return level
    with np.errstate(all="ignore"):
        noise = float(np.linalg.norm((widened(moved) - widened(result)).reshape(-1))) / np.sqrt(result.size or 1)
    return max(level, noise if np.isfinite(noise) else 0)


def sampled(values: Values, again: Values) -> Allowance:
    """Estimate an allowance from one other rounding of the same computation, which must itself be close."""
    expected, other = flatten(values), flatten(again)
    floats = [name for name, array in expected.items() if is_float(array.dtype)]
    noise = {name: _pooled(expected[name], in_chunks(_squared_error, expected[name], other[name])) for name in floats}
    return Allowance(expected, noise)


def _is_quantized(graph: Graph, name: str) -> bool:
    node = graph.producer[name]
    while node.op in ops.EXACT and node.inputs[0] in graph.producer and node.inputs[0] not in graph.inputs:
        node = graph.producer[node.inputs[0]]
    return node.op in ops.QUANTIZERS or node.op.startswith(("QLinear", "QGemm"))


def _squared_error(expected: Array, perturbed: Array) -> Array:
    if not is_float(expected.dtype) and expected.dtype.kind != "c":
        return np.asarray(expected != perturbed, np.float64)
    with np.errstate(all="ignore"):
        squares = np.asarray(np.square(np.abs(widened(perturbed) - widened(expected)), dtype=np.float64))
    squares[~np.isfinite(squares)] = 0
    return squares


def _pooled(expected: Array, variance: Array) -> Array:
    """Give each element its own noise or, if larger, the mean noise of the elements of its magnitude.

    A few draws say little about one element.

    Pooling over the whole tensor would let a mask of -3e38 excuse its neighbours, and a probability
    of 0.9 excuse one of 1e-9 that a Log reads next.
    """
    if not expected.size:
        return widened(expected)
    counts, totals = np.zeros(_OCTAVES + 1), np.zeros(_OCTAVES + 1)
    octaves = in_chunks(_octaves, expected)
    for bins, part in chunks(octaves, variance):
        counts += np.bincount(bins, minlength=_OCTAVES + 1)
        totals += np.bincount(bins, part, _OCTAVES + 1)
    # A zero that Relu made might as well have been the smallest positive value.
    lowest = int(np.argmax(counts > 0))
    totals[lowest] += totals[_OCTAVES] * (lowest != _OCTAVES)
    shared = totals / np.maximum(counts, 1)
    shared[_OCTAVES] = shared[lowest]
    dtype = widened(np.empty(0, expected.dtype)).dtype
    return in_chunks(lambda bins, part: cast(np.sqrt(np.maximum(part, shared.take(bins))), dtype), octaves, variance)


def _octaves(numbers: Array) -> Array:
    """Give each number's power of two as its exponent field has it, which is ten times as quick as `frexp`.

    Zero gets one past the largest.
    """
    numbers = widened(numbers)
    fields = np.abs(numbers).view(f"u{numbers.itemsize}") >> np.finfo(numbers.dtype).nmant
    return np.asarray(fields.astype(np.int16) + (numbers == 0) * np.int16(_OCTAVES))


def _perturbed_outputs(
    engine: Engine, graph: Graph, values: Values, precision: DeclaredPrecision, draws: int
) -> Iterator[tuple[Values, Values]]:
    """Yield the outputs without and with each draw of noise, except held ones. `values` come from a clean run."""
    held: set[str] = set()
    if not precision.choices:
        graph, values = _with_trees_held(graph, values)
        choosers = (node for node in graph.nodes if node.op not in ops.TREES)
        held.update(name for node in choosers for name in choices_of(graph, node, values))
    held.update(name for node in random_nodes(graph) for name in node.outputs if name in values)
    if not (outputs := [name for name in graph.outputs if name not in held]):
        return
    loose = graph.cut(outputs, held)
    free = [name for name in (*loose.inputs, *loose.producer) if name not in held and not name.endswith(_HELD)]
    perturbations = {name: found for name in free if (found := perturbations_of(loose, name, values, precision))}
    weights = _quantized_weights(loose) if precision.quantized else {}
    if not perturbations and not precision.quantized:
        return
    steps, noises = _wiring(perturbations, values)
    perturbed = intercepted(loose, steps)
    perturbed = replace(perturbed, inputs=(*perturbed.inputs, *weights))
    if engine.runtime.as_written is not None:  # a fixed shape would clash wherever ONNX infers one wrongly
        ranks = {noise: type_with_free_sizes(values[name]) for noise, (name, _) in noises.items()}
        perturbed = replace(perturbed, declared={**perturbed.declared, **ranks})
    rng, workspace = np.random.default_rng(0), engine.workspace

    def feeds(draw: int) -> Values:
        """Give the feeds for one draw, of which draw 0 has no noise.

        A weight's error is the same for every row, so each draw needs weights of its own.
        """
        drawn = {noise: each.draw(values[name], draw > 0, workspace, rng) for noise, (name, each) in noises.items()}
        drawn |= dithered_weights(loose, draw, workspace) if weights else {}
        return {name: values[name] for name in loose.inputs} | drawn

    # The centre is a run without noise. Against the clean values, whatever else the added nodes change (a fusion
    # that they block, float16 that stays wide) would pass for noise. Only dithered weights are meant to show.
    runs = engine.unoptimized().run_each(perturbed, map(feeds, range(precision.quantized, draws + 1)))
    centre = {name: values[name] for name in outputs} if precision.quantized else next(runs)
    yield from ((centre, outcome) for outcome in runs)


def _with_trees_held(graph: Graph, values: Values) -> tuple[Graph, Values]:
    """Feed each tree ensemble clean features, so that it picks the same leaves and only their sum rounds."""
    copies = {node.inputs[0]: node.inputs[0] + _HELD for node in graph.nodes if node.op in ops.TREES}
    if not (copies := {name: copy for name, copy in copies.items() if name in values}):
        return graph, values
    nodes = [node.renamed(copies, {}) if node.op in ops.TREES else node for node in graph.nodes]
    return graph.rebuilt(nodes, inputs=copies.values()), values | {copy: values[name] for name, copy in copies.items()}


def _wiring(
    perturbations: dict[str, list[Perturbation]], values: Values
) -> tuple[dict[str, list[tuple[str, str]]], dict[str, tuple[str, Perturbation]]]:
    """Plan the noise: the steps that each value takes, and each noise input's value and perturbation.

    Runtimes slow down with thousands of inputs. So past a point, like values share their noise, each with a sign of
    its own so that it does not add up.
    """
    rng = np.random.default_rng(1)
    steps: dict[str, list[tuple[str, str]]] = defaultdict(list)
    noises, alike = {}, defaultdict[object, list[str]](list)
    for name, perturbation in ((name, perturbation) for name, found in perturbations.items() for perturbation in found):
        kind = perturbation.op, perturbation.level, perturbation.drifts, Spec.of(values[name])
        earlier = alike[(*kind, is_masked(values[name]) and name)]
        if len(earlier) < _MOST_ALIKE:
            earlier.append(f"{name}~{perturbation.op}")
            noises[earlier[-1]] = name, perturbation
            steps[name].append((perturbation.op, earlier[-1]))
        else:
            op = _INVERSE[perturbation.op] if rng.integers(2) else perturbation.op
            steps[name].append((op, earlier[rng.integers(len(earlier))]))
    return steps, noises


def choices_of(graph: Graph, node: Node, values: Values) -> list[str]:
    """List the node's outputs that can jump when a float that it reads moves very slightly."""
    float_data = (name in graph.data and holds_floats(values.get(name)) for name in node.inputs)
    if node.op not in ops.CHOICES or not any(float_data):
        return []
    tensors = [name for name in node.outputs if isinstance(values.get(name), np.ndarray)]
    return [name for name in tensors if node.op in ops.JUMPING_FLOATS or not holds_floats(values[name])]


def dithered_weights(graph: Graph, draw: int, workspace: Workspace) -> Values:
    """Give the graph's quantized weights as they might also have been rounded. A draw is made once for all inputs."""
    drawn = {}
    for name, codes in _quantized_weights(graph).items():
        weight = graph.constants[name]
        dithered = partial(_dithered, weight, codes, [draw, crc32(name.encode())])
        drawn[name] = workspace.shared((weight, draw), dithered).view(weight.dtype).reshape(weight.shape)
    return drawn


def _quantized_weights(graph: Graph) -> dict[str, Codes | None]:
    """Find the quantized weights. Those that no rule decodes are taken for plain integers, one to a byte."""
    decoded = [weight for weight in stored_weights(graph) if weight.codes]
    codes = {weight.names[0]: weight.codes for weight in decoded}
    zero_points = {name for node in graph.nodes if node.op.endswith("uantizeLinear") for name in node.inputs[1:]}
    zero_points.update(name for weight in decoded for name in weight.names[1:])
    dequantized = {node.inputs[0] for node in graph.nodes if node.op == "DequantizeLinear"}
    return {
        name: codes.get(name)
        for name, constant in graph.used_constants.items()
        if constant.dtype.itemsize == 1 and constant.size > 1 and name not in zero_points
        if name in codes or (is_integer(constant.dtype) and (name in dequantized or len(constant.shape) > 1))
    }


def _dithered(weight: Constant, codes: Codes | None, seed: list[int]) -> Array:
    """Move a third of the quantized weights by one step, which is twice the error of quantizing. The result is flat."""
    bits, levels = (codes.bits or 8, codes.levels) if codes else (8, None)
    stored = weight.array() if levels is None else weight.array().view(np.uint8)
    shifts = np.arange(0, 8, bits, dtype=np.int16)
    grid = stored.astype(np.int16).reshape(-1, 1)
    grid = grid >> shifts & (1 << bits) - 1 if bits < 8 else grid
    # The codes of a table need not be in the order of their numbers.
    order = None if levels is None else np.argsort(levels).astype(np.int16)
    grid = grid if order is None else np.argsort(order).astype(np.int16)[grid]
    picks = np.random.default_rng(seed).integers(6, size=grid.shape, dtype=np.uint8)
    moved = np.clip(grid + np.array([-1, 1, 0, 0, 0, 0], np.int16)[picks], grid.min(), grid.max())
    return ((moved if order is None else order[moved]) << shifts).sum(-1, dtype=np.int16).astype(stored.dtype)
