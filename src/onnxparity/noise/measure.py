"""From shaken runs of a graph to the allowance of its outputs."""

from dataclasses import replace

import numpy as np

from onnxparity import policy, progress
from onnxparity.errors import RunError
from onnxparity.graph import ops
from onnxparity.graph.model import Graph
from onnxparity.noise.allowance import Allowance
from onnxparity.noise.coarseness import Coarseness, narrowest_type
from onnxparity.noise.shake import dithered_weights, shaken_outputs
from onnxparity.sides.onnx_side import Engine
from onnxparity.tensors.values import Array, Values, cast, flatten, is_float, widened

_WORTH_TELLING = 50
_OCTAVES = 2200  # those of float64, from its subnormals up


def measure(engine: Engine, graph: Graph, values: Values, coarseness: Coarseness, draws: int = 0) -> Allowance:
    """The allowance of the graph's outputs, given its inputs and inner values from a clean run."""
    expected = flatten({name: values[name] for name in graph.outputs if name in values})
    if len(graph.nodes) > _WORTH_TELLING:
        progress.say("measuring rounding")
    smallest = min((array.size for array in expected.values()), default=0)
    usual = next(count for least, count in policy.DRAWS if smallest >= least)
    draws = draws or (policy.DRAWS_FOR_FLIPS if coarseness.choices else usual)
    squares: dict[str, Array] = {}
    try:
        for centre, shaken in (map(flatten, runs) for runs in shaken_outputs(engine, graph, values, coarseness, draws)):
            for name in expected.keys() & centre.keys() & shaken.keys():
                if expected[name].shape == centre[name].shape == shaken[name].shape:
                    squares[name] = squares.get(name, 0) + _squared_error(centre[name], shaken[name])
    except RunError:
        return Allowance.assumed(expected, coarseness.narrow or narrowest_type(graph))
    spread = {
        name: _pooled(expected[name], total / draws)
        if is_float(expected[name].dtype) and not coarseness.choices
        else np.sqrt(total / draws)
        for name, total in squares.items()
        if is_float(expected[name].dtype) or expected[name].dtype.kind == "c" or coarseness.choices
    }
    stepped = [name for name in graph.outputs if name in graph.producer and _is_quantized(graph, name)]
    narrow = dict.fromkeys(expected, coarseness.narrow) if coarseness.narrow else {}
    return Allowance(expected, spread, frozenset(stepped), narrow)


def least_quantization_noise(engine: Engine, graph: Graph, feeds: Values, result: Array) -> float:
    """A level of noise that a quantized piece has at least: from one draw of its weights, or from its last grid.

    Most regions are within that, and it takes no trace and one run at most.
    """
    last = graph.producer.get(graph.outputs[0])
    scale = graph.constants.get(last.inputs[1]) if last and last.op == "DequantizeLinear" else None
    level = abs(float(scale.array().item())) / 2 if scale and scale.size == 1 else 0.0
    if not (weights := dithered_weights(graph, 1, engine.workspace)):
        return level
    try:
        (moved,) = engine.as_written().run(replace(graph, inputs=(*graph.inputs, *weights)), feeds | weights).values()
    except RunError:
        return level
    if moved.shape != result.shape:
        return level
    with np.errstate(all="ignore"):
        noise = float(np.linalg.norm((widened(moved) - widened(result)).reshape(-1))) / np.sqrt(result.size or 1)
    return max(level, noise if np.isfinite(noise) else 0)


def sampled(values: Values, again: Values) -> Allowance:
    """From one other rounding of the same computation, which must itself be close."""
    expected, other = flatten(values), flatten(again)
    floats = [name for name, array in expected.items() if is_float(array.dtype)]
    spread = {name: _pooled(expected[name], _squared_error(expected[name], other[name])) for name in floats}
    return Allowance(expected, spread)


def _is_quantized(graph: Graph, name: str) -> bool:
    node = graph.producer[name]
    while node.op in ops.EXACT and node.inputs[0] in graph.producer and node.inputs[0] not in graph.inputs:
        node = graph.producer[node.inputs[0]]
    return node.op in ops.QUANTIZERS or node.op.startswith(("QLinear", "QGemm"))


def _squared_error(expected: Array, shaken: Array) -> Array:
    if not is_float(expected.dtype) and expected.dtype.kind != "c":
        return np.asarray(expected != shaken, np.float64)
    with np.errstate(all="ignore"):
        squares = np.asarray(np.square(np.abs(widened(shaken) - widened(expected)), dtype=np.float64))
    squares[~np.isfinite(squares)] = 0
    return squares


def _pooled(expected: Array, variance: Array) -> Array:
    """A few draws say little about one element, so each also gets the noise of the elements of its magnitude.

    Pooling over the whole tensor would let a mask of -3e38 excuse its neighbours, and a probability
    of 0.9 excuse one of 1e-9 that a Log reads next.
    """
    numbers = widened(expected).reshape(-1)
    if not numbers.size:
        return widened(expected)
    octaves = np.frexp(numbers)[1] + _OCTAVES // 2
    zeros = numbers == 0
    if zeros.any() and not zeros.all():  # a zero that Relu made might as well have been the smallest positive value
        octaves[zeros] = octaves[~zeros].min()
    counts = np.bincount(octaves[~zeros], minlength=_OCTAVES) if not zeros.all() else np.full(_OCTAVES, zeros.size)
    shared = np.bincount(octaves, np.reshape(variance, -1), _OCTAVES) / np.maximum(counts, 1)
    with np.errstate(over="ignore"):
        return cast(np.sqrt(np.maximum(np.reshape(variance, -1), shared[octaves])), numbers.dtype).reshape(
            expected.shape
        )
