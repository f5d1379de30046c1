"""A quantized graph's calibrated ranges beside those that its values have, and the graph with bad ones fitted anew."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import numpy as np

from onnxparity import policy, progress
from onnxparity.errors import RunError
from onnxparity.evidence.replay.replayer import Replayer, share_clipped
from onnxparity.findings import Range
from onnxparity.graph import Constant, Graph, Node
from onnxparity.graph.codes import codes_of
from onnxparity.graph.quantization import Grid, dequantizers, grids, scale_and_zero
from onnxparity.graph.quantized_weights import stored_weights
from onnxparity.sides.trial import Trial
from onnxparity.tensors.values import Array, Values, holds_floats, precise, sample, widened

_ENOUGH = 1 << 14
"""Elements of each value, which give the share that is clipped to within a hundredth of a percent."""
_MOST_BIAS = 2**30
"""Half of what int32 holds, since a fused kernel adds the products to the bias there."""


def range_of(grid: Grid, name: str, arrays: Sequence[Array]) -> Range:
    """Hold a grid against the values that it should take."""
    numbers = np.concatenate([precise(array).ravel() for array in arrays])
    numbers = numbers[np.isfinite(numbers)]
    low, high = (float(numbers.min()), float(numbers.max())) if numbers.size else (0.0, 0.0)
    clipped, step = share_clipped(grid, numbers) if numbers.size else 0.0, grid.step or np.inf
    used = round(max(min(high, grid.high) - max(low, grid.low), 0) / step) + 1
    # A grid holds zero, and a symmetric one reaches as far below it as above.
    needed = 2 * max(high, -low) if _is_symmetric(grid) else max(high, 0) - min(low, 0)
    is_bad = clipped > policy.CLIPS_MUCH or 0 < policy.TOO_WIDE * needed < grid.high - grid.low
    return Range(
        name, (grid.low, grid.high), (low, high), clipped, used, round((grid.high - grid.low) / step) + 1, is_bad
    )


def _is_symmetric(grid: Grid) -> bool:
    return abs(grid.low + grid.high) <= 1.01 * grid.step


def survey(replayer: Replayer, trials: Iterable[Trial]) -> dict[Grid, Range]:
    """Measure, over these trials, the traced values that each calibrated grid of the replayed side stands for."""
    graph, links = replayer.replayed.graph, replayer.links
    counterparts = {}
    for grid in (grid for grid in grids(graph, replayer.replayed.trace().values) if grid.is_calibrated):
        # What comes out of a grid is the partner of what follows a Relu or a Clip that the quantizer removed.
        names = links.partners(node.outputs[0] for node in dequantizers(graph, grid.node.outputs[0]) or ())
        if (names := [name for name in names if holds_floats(replayer.values.get(name))]) and np.isfinite(grid.step):
            counterparts[grid] = names
    wanted = {name: None for names in counterparts.values() for name in names}
    seen: dict[str, list[Array]] = defaultdict(list)
    for values in _inner_values(replayer, list(wanted), trials) if wanted else ():
        progress.say("measuring the ranges")
        for name in wanted:
            array = widened(values[name])
            seen[name] += [sample(array, _ENOUGH), np.array([array.min(), array.max()])] if array.size else [array]
    arrays = {grid: [array for name in names for array in seen[name]] for grid, names in counterparts.items()}
    return {grid: range_of(grid, names[0], arrays[grid]) for grid, names in counterparts.items() if arrays[grid]}


def _inner_values(replayer: Replayer, names: list[str], trials: Iterable[Trial]) -> Iterable[Values]:
    if not (traced := replayer.traced.onnx):
        yield replayer.values
        return
    feeds = [getattr(trial, traced.role).feeds for trial in trials]
    graph = traced.graph.cut(name for name in names if name not in traced.feeds)
    try:
        results = traced.engine.unoptimized().run_each(graph, feeds) if graph.outputs else [{} for _ in feeds]
        yield from (fed | result for fed, result in zip(feeds, results, strict=True))
    except RunError:
        yield replayer.values


def refitted(replayer: Replayer, ranges: Mapping[Grid, Range], chosen: Iterable[Grid]) -> Graph:
    """Give the replayed side's whole graph with the chosen grids fitted to the ranges that were seen."""
    graph = replayer.replayed.side.graph
    replaced: dict[Node, Node] = {}
    constants: dict[str, Constant] = {}
    # Quantizers give one grid to both ends of a MaxPool or a Reshape, which lets a runtime keep the integers.
    for step, low in dict.fromkeys((grid.step, grid.low) for grid in chosen):
        alike = [grid for grid in ranges if (grid.step, grid.low) == (step, low)]
        ends = [end for grid in alike for end in ranges[grid].seen]
        for grid in alike:
            readers = dequantizers(graph, grid.node.outputs[0])
            if readers is None or not (parameters := _fitted(graph, grid, min(*ends, 0), max(*ends, 0))):
                continue
            names = [f"{grid.node.outputs[0]}_fitted_{part}" for part in ("scale", "zero_point")]
            constants |= {name: Constant.of(array) for name, array in zip(names, parameters, strict=True)}
            replaced |= {node: node.edited([node.inputs[0], *names]) for node in (grid.node, *readers)}
            for reader in readers:
                for node in graph.readers.get(reader.outputs[0], ()):
                    if node.inputs[0] == reader.outputs[0]:
                        replaced |= _with_new_bias(replayer, node, float(parameters[0]) / step, constants)
    return graph.rebuilt([replaced.get(node, node) for node in graph.nodes], constants)


def _fitted(graph: Graph, grid: Grid, low: float, high: float) -> tuple[Array, Array] | None:
    """Give the scale and the zero point for a range, in the grid's types, and symmetric if it is."""
    if not (low < high and grid.step > 0 and (stored := scale_and_zero(graph, grid.node))):
        return None
    scale, zero = stored
    levels = np.iinfo(zero.dtype)
    if zero == 0 and levels.min < 0:
        return np.array(max(high, -low) / levels.max, scale.dtype), zero
    step = (high - low) / (levels.max - levels.min)
    return np.array(step, scale.dtype), np.array(levels.min - round(low / step), zero.dtype)


def _with_new_bias(replayer: Replayer, node: Node, factor: float, constants: dict[str, Constant]) -> dict[Node, Node]:
    """Quantize a product's bias again, since runtimes take its scale to be the input's times the weight's.

    It is made from the traced side's bias where that is found, since a step that was too large has rounded it coarsely.
    """
    graph, traced = replayer.replayed.side.graph, replayer.traced.graph
    maker = (
        graph.producer.get(node.inputs[2]) if node.op in ("Conv", "ConvTranspose", "Gemm") and node.inputs[2:] else None
    )
    stored = stored_weights(graph.cut(maker.outputs)) if maker and maker.op == "DequantizeLinear" else []
    if not (maker and stored) or graph.constants[stored[0].names[0]].dtype != np.int32:
        return {}
    bias, step = stored[0].decode()
    peer = _same_product(replayer, node)
    original = traced.constants.get(peer.inputs[-1]) if peer else None
    if original and original.shape == bias.shape:
        is_cut_off = np.abs(precise(bias)) >= _MOST_BIAS * step  # as a dead channel's is, whose step is tiny
        if (is_cut_off | (np.abs(widened(original.array()) - bias) <= step)).all():
            bias = widened(original.array())
    widening = np.maximum(np.abs(precise(bias)) / (step * factor * _MOST_BIAS), 1)
    scale = graph.constants[maker.inputs[1]].array()
    widening = widening if scale.size > 1 else widening.max()
    names = [f"{maker.outputs[0]}_fitted{part}" for part in ("", "_scale")]
    constants[names[0]] = Constant.of(np.round(precise(bias) / (step * factor * widening)).astype(np.int32))
    constants[names[1]] = Constant.of(np.asarray(scale * factor * widening, scale.dtype))
    weights = _with_wider_steps(graph, graph.producer.get(node.inputs[1]), widening, constants)
    return weights | {maker: maker.edited([*names, *maker.inputs[2:]])}


def _with_wider_steps(
    graph: Graph, maker: Node | None, widening: Array, constants: dict[str, Constant]
) -> dict[Node, Node]:
    """Quantize a weight again with each channel's step multiplied, which lets that channel's bias fit into int32."""
    codes = codes_of(graph, maker.inputs, maker) if maker and maker.op == "DequantizeLinear" else None
    if not (maker and codes and (widening > 1).any()):
        return {}
    along = [-1 if axis == codes.axis else 1 for axis in range(len(codes.shape))]
    integers, scale = codes.integers.array(), codes.scale.array()
    zero = codes.zero.array().reshape(along).astype(np.float64) if codes.zero else 0
    names = [f"{maker.outputs[0]}_fitted{part}" for part in ("", "_scale")]
    levels = np.round((integers - zero) / widening.reshape(along)) + zero
    constants[names[0]] = Constant.of(levels.astype(integers.dtype))
    constants[names[1]] = Constant.of(np.asarray(scale * widening, scale.dtype))
    return {maker: maker.edited([*names, *maker.inputs[2:]])}


def _same_product(replayer: Replayer, node: Node) -> Node | None:
    """Find the traced side's node for a product. Its partner may lie behind a Relu that the quantizer removed."""
    graph, traced = replayer.replayed.side.graph, replayer.traced.graph
    partners = replayer.links.partners(graph.following(node.outputs[0], 3))
    before = reversed(traced.cut(partners[:1]).nodes)
    named = (each for each in traced.nodes if each.label == node.label)
    return next((each for each in chain(named, before) if each.op == node.op), None)
