"""The few regions of a float16 or quantized candidate to compute in float32, so that it meets a budget."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxparity import progress
from onnxparity.graph.constant import Constant
from onnxparity.graph.edit import Edit, applied
from onnxparity.graph.model import Graph
from onnxparity.graph.node import Node
from onnxparity.locate.bisect import minimal, shortest_prefix
from onnxparity.locate.region import Region
from onnxparity.locate.replay import Replayer
from onnxparity.locate.shares import shares
from onnxparity.noise.coarseness import quantized_nodes
from onnxparity.repair.splice import splice
from onnxparity.wording import count

_RUNS = 96
_MOST_TO_PRUNE = 12
_LEAST_COST = 0.25
"""A region with no weights still costs time in float32: this much of the average region's bytes."""
_LEFT_BY_CHANNEL = 1 / 32
"""About how much of a region's squared error is left with a scale for each channel. It only orders the steps."""


@dataclass(frozen=True, eq=False)
class Step:
    """One stretch of regions made wider. It takes the place of an earlier step on the same stretch."""

    regions: tuple[Region, ...]
    edits: list[tuple[int, Edit]]
    """Each with its place in the graph."""
    by_channel: bool
    """Whether the weights stay in int8, with a scale for each channel."""
    gain: float
    size: int


class Widening:
    def __init__(self, replayer: Replayer) -> None:
        self._replayer = replayer
        steps, self.regions = [], 0
        for stretch in shares(replayer, _RUNS):
            regions = tuple(replayer.region(target, None) for target in stretch.targets)
            self.regions += len(regions)
            exact = self._step(regions, stretch.share, by_channel=False)
            # One scale for a whole matrix is what spoils most quantized weights, and mending that costs no bytes.
            is_quantized = any(quantized_nodes(region.subject.graph) for region in regions)
            if is_quantized and (small := self._step(regions, stretch.share, by_channel=True)).size < exact.size:
                steps += [small, replace(exact, gain=exact.gain * _LEFT_BY_CHANNEL)]
            else:
                steps.append(exact)
        least = 1 + _LEAST_COST * sum(step.size for step in steps) / max(self.regions, 1)
        # With the last step too, the result would be the reference.
        self._steps = sorted(steps, key=lambda step: -step.gain / (step.size + least * len(step.regions)))[:-1]

    def fewest(self, meets: Callable[[Graph], bool]) -> tuple[Graph, list[Step]] | None:
        """The steps that remove the most error for their bytes; None if it would take them all."""

        def suffices(steps: Sequence[Step]) -> bool:
            progress.say(f"trying {count(sum(len(step.regions) for step in _latest(steps)), 'region')} in float32")
            graph = self._widened(steps)
            return graph is not None and meets(graph)

        if not self._steps or not suffices(self._steps):
            return None
        chosen = _latest(shortest_prefix(self._steps, suffices))
        if len(chosen) <= _MOST_TO_PRUNE:
            chosen = minimal(sorted(chosen, key=lambda step: -step.size), suffices)
        graph = self._widened(chosen)
        return (graph, chosen) if graph else None

    def longest(self, fits: Callable[[Graph], bool]) -> tuple[Graph, list[Step]] | None:
        """As many of the best steps as fit."""

        def is_too_long(length: int) -> bool:
            return (graph := self._widened(self._steps[:length])) is None or not fits(graph)

        steps = _latest(self._steps[: bisect_left(range(1, len(self._steps) + 1), True, key=is_too_long)])
        graph = self._widened(steps)
        return (graph, steps) if graph and steps else None

    def _step(self, regions: tuple[Region, ...], gain: float, *, by_channel: bool) -> Step:
        subject, edits, size = self._replayer.subject, [], 0
        for region in regions:
            graph = _with_int8_weights(region.base.graph) if by_channel else region.base.graph
            size += graph.weight_bytes
            if edit := splice(replace(region, base=region.base.edited(graph)), self._replayer.links, subject.role):
                edits.append((subject.graph.place_of(region.subject.output), edit))
        return Step(regions, edits, by_channel, gain, size)

    def _widened(self, steps: Sequence[Step]) -> Graph | None:
        edits = sorted((entry for step in _latest(steps) for entry in step.edits), key=lambda entry: entry[0])
        return applied(self._replayer.subject.side.graph, (edit for _, edit in edits))


def _latest(steps: Sequence[Step]) -> list[Step]:
    return list({step.regions: step for step in steps}.values())


def _with_int8_weights(graph: Graph) -> Graph:
    """A table that is looked up stays as it is, or every run would dequantize all of it."""
    nodes = list(graph.nodes)
    constants: dict[str, Constant] = {}
    for name, constant in graph.used_constants.items():
        is_multiplied = all(node.op in ("MatMul", "Gemm", "Conv") for node in graph.readers.get(name, ()))
        if is_multiplied and constant.is_large and constant.dtype == np.float32 and len(constant.shape) > 1:
            weights = constant.array()
            peaks = (np.abs(weights).max(tuple({*range(weights.ndim)} - {axis}), keepdims=True) for axis in (0, 1))
            scale = np.maximum(min(peaks, key=lambda peak: np.square(peak).mean()) / 127, np.finfo(np.float32).tiny)
            grid, unit, scales, steps, wide = (f"{name}_{part}" for part in ("int8", "unit", "scales", "steps", "wide"))
            constants |= {
                grid: Constant.of(np.round(weights / scale).astype(np.int8)),
                unit: Constant.of(np.float32(1)),
                scales: Constant.of(scale),
            }
            nodes = [node.renamed({name: wide}, {}) for node in nodes]
            # DequantizeLinear takes a scale for each channel only from opset 13 on.
            nodes += [Node.make("DequantizeLinear", [grid, unit], steps), Node.make("Mul", [steps, scales], wide)]
    return graph.rebuilt(nodes, constants) if constants else graph
