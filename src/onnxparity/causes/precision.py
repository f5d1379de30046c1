"""A narrow type cannot hold a value or a constant, and the difference goes when the region is widened."""

from dataclasses import replace

import numpy as np

from onnxparity.causes.device import is_right_on_the_other_runtime
from onnxparity.causes.explanation import Explanation, of_region
from onnxparity.causes.headroom import overflow, underflow
from onnxparity.causes.problem import Problem, has_low_precision, hypothesis
from onnxparity.errors import RunError
from onnxparity.evidence.replay.flips import suppresses_other_boxes
from onnxparity.evidence.replay.region import Region, nodes_to_name
from onnxparity.evidence.structure.alignment import can_feed
from onnxparity.graph.edit import in_float32, is_narrow, with_constants
from onnxparity.graph.likeness import is_narrowed
from onnxparity.graph.precision import is_quantized_alone, narrower_type
from onnxparity.graph.quantization import grids, unrounded
from onnxparity.report.sentences import keep_wide
from onnxparity.report.statement import NodeName, Text, statement
from onnxparity.sides.side import Fragment
from onnxparity.tensors.distance import spread_of
from onnxparity.tensors.values import DType, cast, float_range, holds_floats


@hypothesis("precision", has_low_precision)
def in_region(region: Region, problem: Problem) -> Explanation | None:
    if suppresses_other_boxes(region):  # which is a tie
        return None
    if _is_the_devices_own(region):
        return None
    narrow = narrower_type(region.replayed.graph, than=region.traced.graph)
    found = (_too_narrow(region, narrow) if narrow and is_narrow(narrow) else None) or _too_coarse(region)
    return found and replace(found, at_fault=region.replayed.run.role)


def _is_the_devices_own(region: Region) -> bool:
    """Say whether a piece that a device gets wrong agrees elsewhere, with all its rounding. Then a kernel is wrong."""
    traced, replayed = region.traced, region.replayed
    is_elsewhere = replayed.engine.is_on_a_device or replayed.graph.sums_in_float16
    has_answer = not isinstance(region.actual, RunError)
    return is_elsewhere and has_answer and traced.can_run and is_right_on_the_other_runtime(region)


def _too_narrow(region: Region, narrow: DType) -> Explanation | None:
    """Run the region in float32, and then with the constants that the narrow type has lost as well."""
    traced, replayed = region.traced, region.replayed
    unrounded = {own: region.values[theirs] for own, theirs in region.sources.items()}
    feeds = dict(replayed.feeds)
    for name, value in (replayed.feeds | unrounded).items():
        if holds_floats(value) and replayed.feeds[name].itemsize <= 4:
            feeds[name] = cast(value, np.dtype(np.float32))
    wide = replace(replayed, graph=in_float32(replayed.graph), feeds=feeds)
    advice = keep_wide(nodes_to_name(region, replayed), narrow.name)
    if region.is_fixed_by(wide.result()):
        if isinstance(region.actual, RunError):
            return of_region(region, "precision", no_narrow_kernel(narrow.name), advice)
        return _value_lost(region, wide, narrow, advice)

    for change in region.changes:
        if change.constants:
            theirs, own = change.constants if traced is region.by_role[0] else change.constants[::-1]
            original = traced.graph.constants[theirs]
            if is_narrowed(original.array(), replayed.graph.constants[own].array()):
                wide = wide.edited(with_constants(wide.graph, {own: original}))
                if region.is_fixed_by(wide.result()):
                    shown = constant_does_not_fit(change.what, narrow.name)
                    return of_region(region, "precision", shown, advice, only=change.nodes)
    originals = {
        own: original
        for own, constant in replayed.graph.used_constants.items()
        for original in traced.graph.used_constants.values()
        if constant.shape == original.shape and is_narrowed(original.array(), constant.array())
    }
    if originals and region.is_fixed_by(wide.edited(with_constants(wide.graph, originals)).result()):
        return of_region(region, "precision", weights_do_not_fit(narrow.name), advice)
    return None


def _value_lost(region: Region, wide: Fragment, narrow: DType, advice: str) -> Explanation:
    smallest, largest = float_range(narrow)
    for node in wide.graph.nodes:
        value = wide.trace().values.get(node.outputs[0])
        if holds_floats(value) and not can_feed(value, narrow):
            sizes = np.abs(value[np.isfinite(value) & (value != 0)])
            if sizes.max() > largest:
                loss = overflow(node, sizes.max(), narrow.name, largest)
            else:
                loss = underflow(node, sizes.min(), narrow.name, smallest)
            return of_region(region, "precision", region_out_of_range(loss), advice, [node])
    return of_region(region, "precision", region_too_narrow(narrow.name), advice)


def _too_coarse(region: Region) -> Explanation | None:
    """The region agrees once its grids clip as they do, and no longer round."""
    replayed = region.replayed
    values = replayed.trace().values if is_quantized_alone(replayed.graph, region.traced.graph) else None
    spreads = {grid: spread_of(values[grid.tensor]) for grid in grids(replayed.graph, values)} if values else {}
    if not spreads or not region.is_fixed_by(replayed.edited(unrounded(replayed.graph, spreads)).result()):
        return None
    grid = max(spreads, key=lambda grid: grid.step / (spreads[grid] or np.inf))
    shown = grid_too_coarse(grid.node, grid.step, grid.tensor, spreads[grid])
    return of_region(region, "precision", shown, keep_wide(nodes_to_name(region, region.traced)))


# What the report says


@statement
def no_narrow_kernel(dtype: str) -> str:
    return f"The runtime runs this in float32, and not in {dtype}."


@statement
def constant_does_not_fit(change: Text, dtype: str) -> str:
    return f"{change} The original does not fit {dtype}; with it, the region agrees."


@statement
def weights_do_not_fit(dtype: str) -> str:
    return f"Some weights do not fit {dtype}. With the originals, in float32, the region agrees."


@statement
def region_out_of_range(loss: Text) -> str:
    return f"{loss} In float32 the region agrees."


@statement
def region_too_narrow(dtype: str) -> str:
    return f"The region loses too much in {dtype}. In float32 it agrees."


@statement
def grid_too_coarse(node: NodeName, step: float, tensor: str, spread: float) -> str:
    too_coarse = f'too coarse for "{tensor}", whose values have a spread of {spread:.2g}'
    return f"The step of {node} is {step:.2g}, {too_coarse}. Unrounded, the region agrees."
