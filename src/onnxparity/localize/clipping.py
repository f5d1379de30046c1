"""Regions that differ only because a calibrated quantizer clips, or because a kernel for integers saturates."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from onnxparity import policy
from onnxparity.errors import RunError
from onnxparity.graph import Graph
from onnxparity.graph.edit import intercepted
from onnxparity.graph.quantization import Grid, float_operators, grids, unrounded
from onnxparity.localize.region import Region
from onnxparity.localize.replay import Replayer
from onnxparity.noise.declared import is_quantized_alone, quantized_nodes
from onnxparity.sides.parts import Levels
from onnxparity.sides.side import GraphRun
from onnxparity.tensors.values import Array, Values, holds_floats, precise, widened


def clips(region: Region) -> bool:
    """Say whether clipping explains all of the region's error that rounding does not."""
    subject, expected, actual = region.subject, region.expected, region.actual
    if levels := region.base.run.grids.get(region.base.output):
        return holds_floats(actual) and region.admits(levels.clipped(actual))
    if not is_quantized_alone(subject.graph, region.base.graph):
        return False
    if not (holds_floats(expected) and holds_floats(actual) and expected.shape == actual.shape):
        return False
    opened = opened_grids(subject.graph, subject.trace().values, subject.run.graph)
    clipping = any(share_clipped(grid, subject.trace().values[grid.tensor], wider) for grid, wider in opened.items())
    free = subject.edited(unrounded(subject.graph, opened.values())).result() if clipping else None
    if not holds_floats(free) or free.shape != actual.shape:
        return False
    # A range may stand in for a Clip that the quantizer removed, so the right value may lie short of the free one.
    nearest = np.clip(expected, np.minimum(actual, free), np.maximum(actual, free))
    return region.admits(nearest)


def levels_of(replayer: Replayer) -> dict[str, Levels]:
    """Give the grid that the base has for each of the subject's values, where the base is not ONNX."""
    grids, values = replayer.base.grids, replayer.subject.trace().values if replayer.base.grids else {}
    return {
        own: grids[link.base]
        for own, link in replayer.links.items()
        if link.base in grids and holds_floats(values.get(own))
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


def acts_as_relu(region: Region) -> Grid | None:
    """Find a grid that cuts off negative values which the base keeps, if that is all that is wrong with the region.

    The file cannot tell whether a Relu was added, or calibration saw no negative value.
    """
    base, subject = region.base.graph, region.subject.graph
    if not is_quantized_alone(subject, base) or float_operators(subject) != float_operators(base):
        return None
    values = region.subject.trace().values
    clipping = [grid for grid in grids(subject, values) if share_clipped(grid, values[grid.tensor])]
    opened = unrounded(subject, [replace(grid, low=-math.inf, high=math.inf) for grid in clipping])
    return clipping[0] if clipping and region.is_cured(region.subject.result_of(opened)) else None


def saturates(region: Region) -> bool:
    """Say whether the region agrees once its integer products are exact.

    On x86 without VNNI, kernels add pairs of products of unsigned and signed bytes in 16 bits, which can overflow.
    """
    subject = region.subject
    exact = subject.engine.runtime.exact_integers
    if not (exact and is_quantized_alone(subject.graph, region.base.graph) and has_signed_weights(subject.graph)):
        return False
    try:
        return region.is_cured(subject.engine.with_options(**exact).run(subject.graph, subject.feeds)[subject.output])
    except RunError:
        return False


def has_signed_weights(graph: Graph) -> bool:
    return any(constant.dtype == np.int8 and constant.size > 1 for constant in graph.used_constants.values())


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
