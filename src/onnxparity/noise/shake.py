"""Measuring rounding: run a graph with its values nudged as rounding might nudge them, and see how far outputs move."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnxparity.graph import ops
from onnxparity.graph.constant import Constant
from onnxparity.graph.draws import random_nodes
from onnxparity.graph.edit import intercepted, with_constants
from onnxparity.graph.model import Graph
from onnxparity.graph.node import Node
from onnxparity.graph.serialize import type_with_free_sizes
from onnxparity.noise.nudge import Nudge
from onnxparity.sides.onnx_side import Engine
from onnxparity.tensors.values import (
    Array,
    DType,
    Values,
    holds_floats,
    is_integer,
    precise,
    rounding_step,
    sample,
    typical_magnitude,
)

_SHAKEN_TYPES = ("float16", "float32", "float64")
_LONG_SUM = 4
"""In rounding steps, which a sum of 256 terms reaches."""
_FLOAT32_STEP = rounding_step(np.dtype(np.float32))
_STEPS_OF_A_LOOP = 1024


@dataclass(frozen=True)
class Coarseness:
    """Rounding to allow for beyond a graph's own, because the other side declares it."""

    narrow: DType | None = None
    """A float type narrower than the graph's."""
    quantized: bool = False
    """Count the graph's own quantization as rounding."""
    choices: bool = False
    """Let discrete choices flip. Otherwise they are held, since a flip would excuse anything after it."""


def shaken_outputs(
    engine: Engine, graph: Graph, values: Values, coarseness: Coarseness, draws: int
) -> Iterator[tuple[Values, Values]]:
    """The outputs without and with each draw of noise, less the held ones. `values` come from a clean run."""
    held = set() if coarseness.choices else {name for node in graph.nodes for name in choices_of(graph, node, values)}
    held.update(name for node in random_nodes(graph) for name in node.outputs if name in values)
    if not (outputs := [name for name in graph.outputs if name not in held]):
        return
    loose = graph.cut(outputs, held)
    nudges = {
        name: found
        for name in (*loose.inputs, *loose.producer)
        if name not in held and (found := _nudges(loose, name, values, coarseness))
    }
    shaken = intercepted(
        loose, {name: [(nudge.op, f"{name}~{nudge.op}") for nudge in found] for name, found in nudges.items()}
    )
    if engine.runtime.as_written is not None:  # a fixed shape would clash wherever ONNX infers one wrongly
        ranks = {
            f"{name}~{nudge.op}": type_with_free_sizes(values[name])
            for name, found in nudges.items()
            for nudge in found
        }
        shaken = replace(shaken, declared={**shaken.declared, **ranks})
    rng = np.random.default_rng(0)
    if coarseness.quantized:
        shaken = with_constants(shaken, _dithered_weights(loose, rng))

    def feeds(strength: float) -> Values:
        return values | {
            f"{name}~{nudge.op}": nudge.draw(values[name], strength, engine.workspace, rng)
            for name, found in nudges.items()
            for nudge in found
        }

    if not nudges and not coarseness.quantized:
        return
    # The centre is a run without noise. Against the clean values, whatever else the added nodes change (a fusion
    # that they block, float16 that stays wide) would pass for noise. Only dithered weights are meant to show.
    strengths = [0.0] * (not coarseness.quantized) + [1.0] * draws
    runs = engine.as_written().run_each(shaken, map(feeds, strengths))
    centre = {name: values[name] for name in outputs} if coarseness.quantized else next(runs)
    yield from ((centre, outcome) for outcome in runs)


def choices_of(graph: Graph, node: Node, values: Values) -> list[str]:
    """The node's outputs that can jump when a float that it reads moves by a hair."""
    if node.op not in ops.CHOICES or not any(
        name in graph.data and holds_floats(values.get(name)) for name in node.inputs
    ):
        return []
    tensors = [name for name in node.outputs if isinstance(values.get(name), np.ndarray)]
    return [name for name in tensors if node.op in ops.JUMPING_FLOATS or not holds_floats(values[name])]


def _nudges(graph: Graph, name: str, values: Values, coarseness: Coarseness) -> list[Nudge]:
    value = values.get(name)
    if name not in graph.data or not holds_floats(value) or value.dtype.name not in _SHAKEN_TYPES or not value.size:
        return []
    producer = None if name in graph.inputs else graph.producer[name]
    readers = graph.readers.get(name, [])
    touching = [
        node
        for node in (producer, *readers)
        if node and (_rounds(node, values) or (coarseness.choices and node.op in ops.CHOICES))
    ]
    if not touching or (
        _is_exact(value) and not coarseness.choices and not (producer and producer.op in ops.BOUNDED_ERROR)
    ):
        return []
    own_step = rounding_step(value.dtype)
    # Runtimes add up float16 in float32, so only the latter's step grows with the length of a sum.
    growth = max(_growth(graph, node, values) for node in touching)
    summed = min(own_step, _FLOAT32_STEP) * growth
    relative = max(summed, own_step / 2, rounding_step(coarseness.narrow or value.dtype) / 2)
    absolute = min(own_step, _FLOAT32_STEP) if producer and producer.op in ops.BOUNDED_ERROR else 0.0
    if producer and producer.op in ("DFT", "STFT"):  # a bin that should be zero is as wrong as any other
        absolute = relative * typical_magnitude(value)
    if coarseness.choices:  # zeros tie too, and a tie must be broken by more than the nudge's own rounding
        relative *= 4
        absolute = max(absolute, relative * (typical_magnitude(value) or 1) * bool((value == 0).any()))
    if coarseness.quantized:
        absolute = max(absolute, _grid_step(graph, name, producer, values) / 2)
    return [
        Nudge("Mul", relative, drifts=relative == summed and growth > _LONG_SUM),
        *([Nudge("Add", absolute)] if absolute else []),
    ]


def _rounds(node: Node, values: Values) -> bool:
    if node.op in ("Cast", "CastLike"):
        before, after = values.get(node.inputs[0]), values.get(node.outputs[0])
        return holds_floats(after) and not (holds_floats(before) and before.itemsize <= after.itemsize)
    return node.op not in ops.EXACT and (node.op, node.attributes.get("mode")) != ("GridSample", b"nearest")


def _is_exact(array: Array) -> bool:
    """Whether it holds short numbers such as masks and counts, on which arithmetic does not round.

    Nudging the 1 in `(1 - mask) * -3e38` would excuse anything.
    """
    numbers = precise(sample(array, 1024))
    short = rounding_step(array.dtype) ** -0.7  # well below where every float is whole
    return bool(((numbers == np.round(numbers)) & ((np.abs(numbers) <= short) | (numbers == numbers.min()))).all())


def _growth(graph: Graph, node: Node, values: Values) -> float:
    """The node's error in rounding steps. A sum of n terms, taken in sequence, strays by about 0.15 √n of them."""
    if node.op in ops.ARITHMETIC or node.op in ops.EXACT:
        return 1.0
    if node.op in ops.APPROXIMATED:
        return 2.0
    return max(2.0, math.sqrt(_terms(graph, node, values)) / 4)


def _terms(graph: Graph, node: Node, values: Values) -> float:
    """About how many numbers are added up for one element of the node's output."""

    def shape(name: str) -> tuple[int, ...]:
        value = graph.constants[name] if name in graph.constants else values.get(name)
        return getattr(value, "shape", None) or (1,)

    first = shape(node.inputs[0]) if node.inputs else (1,)
    if node.op in ("DFT", "STFT"):  # the angles of a transform lose a step for each element
        return 16 * min(max(first), max(shape(node.outputs[0])) * 2) ** 2
    if node.op in ops.CONTROL_FLOW:
        return _STEPS_OF_A_LOOP
    if node.op in ("MatMul", "FusedMatMul", "LayerNormalization", "SkipLayerNormalization"):
        return first[-1]
    if node.op in ("Conv", "FusedConv", "ConvTranspose"):
        return max(
            math.prod(shape(node.inputs[1])[1:]), 9 * first[min(1, len(first) - 1)] * (shape(node.inputs[1]) == (1,))
        )
    if node.op.startswith(("Reduce", "Global")):
        return math.prod(first) / max(math.prod(shape(node.outputs[0])), 1)
    if node.op == "BatchNormalization" and len(node.outputs) == 1:
        return 1
    if node.op.endswith("Normalization"):
        return math.prod(first[1:])
    longest_axis = max((size for name in node.inputs for size in shape(name)), default=1)
    return max(longest_axis, math.prod(first) / max(math.prod(shape(node.outputs[0])), 1))


def _grid_step(graph: Graph, name: str, producer: Node | None, values: Values) -> float:
    """The step of the integer grid that the value is about to be put on, or has just been taken from."""
    nodes = [node for node in graph.readers.get(name, ()) if node.op in ops.QUANTIZERS and node.inputs[0] == name]
    for node in [*nodes, *([producer] if producer and producer.op == "DequantizeLinear" else [])]:
        if node.op.startswith("Dynamic"):
            return float(max(values[name].max(), 0) - min(values[name].min(), 0)) / 255
        scale = (
            graph.constants[node.inputs[1]].array() if node.inputs[1] in graph.constants else values.get(node.inputs[1])
        )
        if scale is not None:
            return float(np.abs(scale).max())
    return 0.0


def _dithered_weights(graph: Graph, rng: np.random.Generator) -> dict[str, Constant]:
    """Quantized weights with a third of them moved by one step: twice the error that quantizing them made."""
    dithered = {}
    for name, constant in graph.used_constants.items():
        is_zero_point = all(
            node.op.endswith("uantizeLinear") and node.inputs[0] != name for node in graph.readers.get(name, ())
        )
        if (
            is_integer(constant.dtype)
            and constant.dtype.itemsize == 1
            and constant.size > 1
            and len(constant.shape) > 1
            and not is_zero_point
        ):
            weights = constant.array().astype(np.int16)
            steps = np.array([-1, 1, 0, 0, 0, 0], np.int16)[rng.integers(6, size=weights.shape, dtype=np.uint8)]
            dithered[name] = Constant.of(np.clip(weights + steps, weights.min(), weights.max()).astype(constant.dtype))
    return dithered
