"""Running each region of the replayed side on the traced values, which shows its own error and none that it inherits.

A region may then differ only because a calibrated quantizer clips, or because a kernel for integers saturates.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxparity import policy
from onnxparity.errors import RunError
from onnxparity.evidence.proof.pair import Vouches
from onnxparity.evidence.replay.region import Region
from onnxparity.evidence.structure.alignment import Alignment, Cuts, Link, LinkKind
from onnxparity.graph import Graph
from onnxparity.graph.edit import intercepted
from onnxparity.graph.likeness import origin
from onnxparity.graph.precision import is_quantized_alone, narrowest_type, quantized_nodes
from onnxparity.graph.quantization import Grid, float_operators, grids, unrounded
from onnxparity.policy import LIMIT
from onnxparity.sides.parts import Levels
from onnxparity.sides.side import Fragment, GraphRun, TracedRun
from onnxparity.tensors.distance import identical, plainly_close
from onnxparity.tensors.values import Array, Value, Values, holds_floats, precise, rounding_step, widened

_BATCH_BYTES = 1 << 26
"""A run takes no more regions once their results have this many bytes, which are all in memory at once."""
_BATCH_SIZE = 64
"""The most regions in one run. Fewer need more sessions, and with more a failing run takes longer to halve."""

Target = tuple[str, str]
"""A value of the replayed side, and the traced side's value that it should equal."""


class Replayer:
    """Cuts the replayed side into regions at its links, and runs them on the traced side's values."""

    def __init__(self, traced: TracedRun, replayed: GraphRun, links: Alignment, values: Values) -> None:
        self.traced = traced
        self.replayed = replayed
        self.links = links
        self.values = values
        """The traced side's inner values."""
        self._traced_cuts = {link.traced for link in links.values() if link.is_cut}
        self.step = max(rounding_step(narrowest_type(run.graph)) for run in (traced, replayed))

    def relinked(self, name: str, link: Link | None) -> "Replayer":
        """Give a replayer in which one link is replaced or, for None, removed."""
        links = {other: link if other == name else old for other, old in self.links.items()}
        kept = Alignment({other: each for other, each in links.items() if each})
        return Replayer(self.traced, self.replayed, kept, self.values)

    def targets(self) -> list[Target]:
        """List the values at which regions end, in the replayed side's order."""
        graph = self.replayed.graph
        cuts = [(name, link.traced) for name, link in self.links.items() if link.is_cut and name in graph.producer]
        outputs = [(self.replayed.names[name], theirs) for name, theirs in self.traced.value_names.items()]
        targets = [target for target in dict.fromkeys(cuts + outputs) if target[1] in self.values]
        return sorted(targets, key=lambda target: graph.place_of(target[0]))

    def is_same(self, target: Target) -> bool:
        """Say whether both sides compute a target by the same node, from the same values."""
        own, theirs = target
        return own in self.links and self.links[own].traced == theirs and self.links[own].kind is LinkKind.SAME

    def is_vouched_for(self, target: Target, vouches: Vouches) -> bool:
        piece = self.replayed.graph.cut([target[0]], Cuts(self.links))
        sources = {name: self.links[name].traced for name in piece.inputs if name in self.links}
        return vouches(piece, sources | dict([target]))

    def results(self, targets: Sequence[Target]) -> Iterator[tuple[Target, Value | RunError]]:
        """Replay these regions, and yield each one's result. Many share a run, since a session costs more than one."""
        batch: list[Target] = []
        size = 0
        for target in targets:
            batch.append(target)
            size += getattr(self.values[target[1]], "nbytes", 0)
            if size >= min(_BATCH_BYTES, self.replayed.engine.workspace.window_bytes // 2) or len(batch) == _BATCH_SIZE:
                yield from self._run(batch)
                batch, size = [], 0
        yield from self._run(batch)

    def _run(self, batch: Sequence[Target]) -> Iterator[tuple[Target, Value | RunError]]:
        if not batch:
            return
        part = self._fed(self.replayed.graph.cut([own for own, _ in batch], Cuts(self.links)))
        try:
            results = self.replayed.engine.unoptimized().run(part.graph, part.feeds)
        except RunError as error:
            if len(batch) == 1:
                yield batch[0], error
            else:
                yield from self._run(batch[: len(batch) // 2])
                yield from self._run(batch[len(batch) // 2 :])
        else:
            yield from ((target, results[target[0]]) for target in batch)

    def _fed(self, graph: Graph) -> Fragment:
        return Fragment(self.replayed, graph, self.links.feeds(graph.inputs, self.values, self.replayed.feeds))

    def region(self, target: Target, actual: Value | RunError) -> Region:
        """Cut out both sides' pieces for a target, given what the replayed side's piece gave."""
        return self._with_feeds(self._outline(target, actual))

    def _with_feeds(self, region: Region) -> Region:
        return replace(region, replayed=self._fed(region.replayed.graph))

    def _outline(self, target: Target, actual: Value | RunError) -> Region:
        """Give a region whose replayed side has no feeds yet, since converting those to a narrow type is slow."""
        own, theirs = target
        replayed = Fragment(self.replayed, self.replayed.graph.cut([own], Cuts(self.links)), {})
        sources = {name: self.links[name].traced for name in replayed.graph.inputs if name in self.links}
        graph = self.traced.graph
        if theirs in sources.values():  # the replayed side has nodes here that the traced side does without
            piece = replace(graph, nodes=(), inputs=(theirs,), outputs=(theirs,))
        else:
            piece = graph.cut([theirs], self._traced_cuts)
        traced = Fragment(self.traced, piece, {name: self.values.get(name) for name in piece.inputs})
        return Region(traced, replayed, sources, actual, self.values)

    def suspect(self, target: Target, actual: Value | RunError) -> Region | None:
        """Give the region if its error is beyond its allowance."""
        region = self.unless_plainly_close(target, actual)
        return region if region and region.score() > LIMIT else None

    def unless_plainly_close(self, target: Target, actual: Value | RunError) -> Region | None:
        """Give the region, unless it agrees so plainly that its allowance need not be measured."""
        expected = self.values[target[1]]
        if not isinstance(actual, RunError) and identical({"": expected}, {"": actual}):
            return None
        are_arrays = isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)
        is_close = are_arrays and plainly_close(expected, np.asarray(actual), self.step)
        link = self.links.get(origin(self.replayed.graph, target[0])[0])
        if is_close and link and link.kind is LinkKind.SAME:
            return None
        region = self._outline(target, actual)
        # A narrow type elsewhere in the graph earns this region nothing.
        step = max(rounding_step(narrowest_type(part.graph)) for part in region.by_role)
        is_close = is_close and (step >= self.step or plainly_close(expected, np.asarray(actual), step))
        # A small change to a setting or a scalar may do its damage further on, so it always gets measured.
        return None if is_close and not region.has_edited_setting else self._with_feeds(region)


def clips(region: Region) -> bool:
    """Say whether clipping explains all of the region's error that rounding does not."""
    replayed, expected, actual = region.replayed, region.expected, region.actual
    if levels := region.traced.run.grids.get(region.traced.output):
        return holds_floats(actual) and region.admits(levels.clipped(actual))
    if not is_quantized_alone(replayed.graph, region.traced.graph):
        return False
    if not (holds_floats(expected) and holds_floats(actual) and expected.shape == actual.shape):
        return False
    opened = opened_grids(replayed.graph, replayed.trace().values, replayed.run.graph)
    clipping = any(share_clipped(grid, replayed.trace().values[grid.tensor], wider) for grid, wider in opened.items())
    free = replayed.edited(unrounded(replayed.graph, opened.values())).result() if clipping else None
    if not holds_floats(free) or free.shape != actual.shape:
        return False
    # A range may stand in for a Clip that the quantizer removed, so the right value may lie short of the free one.
    nearest = np.clip(expected, np.minimum(actual, free), np.maximum(actual, free))
    return region.admits(nearest)


def acts_as_relu(region: Region) -> Grid | None:
    """Find a grid that cuts off negative values which the trace keeps, if that is all that is wrong with the region.

    The file cannot tell whether a Relu was added, or calibration saw no negative value.
    """
    traced, replayed = region.traced.graph, region.replayed.graph
    if not is_quantized_alone(replayed, traced) or float_operators(replayed) != float_operators(traced):
        return None
    values = region.replayed.trace().values
    clipping = [grid for grid in grids(replayed, values) if share_clipped(grid, values[grid.tensor])]
    opened = unrounded(replayed, [replace(grid, low=-math.inf, high=math.inf) for grid in clipping])
    return clipping[0] if clipping and region.is_fixed_by(region.replayed.result_of(opened)) else None


def share_clipped(grid: Grid, tensor: Array, wider: Grid | None = None) -> float:
    """Give the share of the tensor's values that lie outside the grid, but inside `wider`."""
    numbers = precise(tensor)  # the end of a range can lie past the largest float32
    outside = (numbers < grid.low - grid.step / 2) | (numbers > grid.high + grid.step / 2)
    return float(np.mean(outside & (numbers >= wider.low) if wider else outside))


def opened_grids(graph: Graph, values: Values, whole: Graph) -> dict[Grid, Grid]:
    """Map each calibrated grid in a piece of `whole` to the same grid as it would be if it did not clip."""
    return {grid: _opened(grid, values[grid.tensor], whole) for grid in grids(graph, values) if grid.is_calibrated}


def _opened(grid: Grid, tensor: Array, whole: Graph) -> Grid:
    """Take the ends off a grid. A quantizer removes a Relu and starts the next range at zero, so that end stays."""
    is_inner = quantized_nodes(whole.cut([grid.tensor])) > 0
    is_relu = grid.low == 0 and is_inner and np.mean(widened(tensor) < -grid.step / 2) > policy.RANGE_TAIL
    return replace(grid, low=0.0 if is_relu else -math.inf, high=math.inf)


def saturates(region: Region) -> bool:
    """Say whether the region agrees once its integer products are exact.

    On x86 without VNNI, kernels add pairs of products of unsigned and signed bytes in 16 bits, which can overflow.
    """
    replayed = region.replayed
    exact = replayed.engine.runtime.exact_integers
    if not (exact and is_quantized_alone(replayed.graph, region.traced.graph) and has_signed_weights(replayed.graph)):
        return False
    try:
        results = replayed.engine.with_options(**exact).run(replayed.graph, replayed.feeds)
        return region.is_fixed_by(results[replayed.output])
    except RunError:
        return False


def has_signed_weights(graph: Graph) -> bool:
    return any(constant.dtype == np.int8 and constant.size > 1 for constant in graph.used_constants.values())


def levels_of(replayer: Replayer) -> dict[str, Levels]:
    """Give the grid that the traced side has for each of the replayed values, where the traced side is not ONNX."""
    grids, values = replayer.traced.grids, replayer.replayed.trace().values if replayer.traced.grids else {}
    return {
        own: grids[link.traced]
        for own, link in replayer.links.items()
        if link.traced in grids and holds_floats(values.get(own))
    }


def outputs_on_levels(run: GraphRun, levels: Mapping[str, Levels], *, rounds: bool = True) -> Values:
    """Give a run's outputs with its values put on these grids, or only into their ranges; none if that fails."""
    steps, feeds = {}, dict(run.feeds)
    for name, each in levels.items():
        operands = {f"{name}~{field}": number for field, number in vars(each).items()}
        feeds |= {key: np.array(number, run.trace().values[name].dtype) for key, number in operands.items()}
        step, low, high = operands
        rounding = [("Div", step), ("Round", ""), ("Mul", step)] if rounds else []
        steps[name] = [*rounding, ("Max", low), ("Min", high)]
    try:
        return run.compared(run.engine.unoptimized().run(intercepted(run.graph, steps), feeds))
    except RunError:
        return {}
