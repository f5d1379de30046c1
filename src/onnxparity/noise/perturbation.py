"""The noise that stands in for one value's rounding: its size, given the nodes around the value, and its draws."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from onnxparity import policy
from onnxparity.graph import Graph, Node, ops
from onnxparity.noise.declared import DeclaredPrecision
from onnxparity.sides.workspace import Workspace
from onnxparity.tensors.values import (
    Array,
    Values,
    cast,
    holds_floats,
    precise,
    rounding_step,
    sample,
    typical_magnitude,
    widened,
)

_PERIOD, _SHORT_PERIOD = 524287, 16381  # primes, so that the noise repeats in step with no axis
_PERTURBED_TYPES = frozenset(map(np.dtype, ("float16", "float32", "float64")))
_FLOAT32_STEP = rounding_step(np.dtype(np.float32))
_EXP_UNDERFLOW = 104
"""Below its negative, exp is zero in float32, and the argument no longer enters the result."""
_TRANSFORMS = ("DFT", "STFT")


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

    # Runtimes add up float16 in float32, so only the latter's step grows with the length of a sum.
    step = min(rounding_step(value.dtype), _FLOAT32_STEP)
    growth = max(_growth(graph, node, values) for node in touching)
    relative = max(step * growth, rounding_step(value.dtype) / 2, rounding_step(precision.narrow or value.dtype) / 2)
    absolute = step * _scale_of_error(producer, values) if producer and maker in ops.BOUNDED_ERROR else 0.0
    if maker in _TRANSFORMS or maker in ops.TREES:  # a sum that should be zero is as wrong as any other
        absolute = max(absolute, relative * typical_magnitude(value))
    if precision.choices:  # zeros tie too, and a tie must be broken by more than the perturbation's own rounding
        relative *= 4
        absolute = max(absolute, relative * (typical_magnitude(value) or 1) * bool((value == 0).any()))
    if precision.quantized and math.isfinite(grid_step := _grid_step(graph, name, producer, values)):
        absolute = max(absolute, grid_step / 2)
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
