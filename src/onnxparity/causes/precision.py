"""A narrow type cannot hold a value or a constant, and the difference goes when the region is widened."""

from dataclasses import replace

import numpy as np

from onnxparity.causes.finding import finding_in
from onnxparity.errors import RunError
from onnxparity.findings import Finding
from onnxparity.graph.edit import in_float32, is_narrow, with_constants
from onnxparity.graph.likeness import is_narrowed
from onnxparity.graph.quantization import grids, unrounded
from onnxparity.localize.alignment import can_feed
from onnxparity.localize.naming import nodes_to_name
from onnxparity.localize.region import Fragment, Region
from onnxparity.noise.declared import is_quantized_alone, narrower_type
from onnxparity.tensors.spread import spread_of
from onnxparity.tensors.values import DType, cast, float_range, holds_floats
from onnxparity.wording import listing


def explain(region: Region) -> Finding | None:
    narrow = narrower_type(region.subject.graph, than=region.base.graph)
    finding = _too_narrow(region, narrow) if narrow and is_narrow(narrow) else None
    finding = finding or _too_coarse(region)
    if finding:
        finding.at_fault = region.subject.run.role
    return finding


def _too_narrow(region: Region, narrow: DType) -> Finding | None:
    base, subject = region.base, region.subject
    unrounded = {own: base.run.trace.values[theirs] for own, theirs in region.sources.items()}
    feeds = {
        name: cast(value, np.dtype(np.float32))
        if holds_floats(value) and subject.feeds[name].itemsize <= 4
        else subject.feeds[name]
        for name, value in (subject.feeds | unrounded).items()
    }
    wide = replace(subject, graph=in_float32(subject.graph), feeds=feeds)
    fix = f"keep {listing(nodes_to_name(region, subject))} in float32, with no cast to {narrow.name} between them"
    if region.is_cured(wide.result()):
        if isinstance(region.actual, RunError):
            return finding_in(region, "precision", f"The runtime runs this in float32, and not in {narrow.name}.", fix)
        return _value_lost(region, wide, narrow, fix)

    for change in region.changes:
        if change.constants:
            theirs, own = change.constants if base is region.by_role[0] else change.constants[::-1]
            original = base.graph.constants[theirs]
            if is_narrowed(original.array(), subject.graph.constants[own].array()):
                wide = wide.edited(with_constants(wide.graph, {own: original}))
                if region.is_cured(wide.result()):
                    summary = f"{change.text} The original does not fit {narrow.name}; with it, the region agrees."
                    return finding_in(region, "precision", summary, fix, only=change.nodes)
    originals = {
        own: original
        for own, constant in subject.graph.used_constants.items()
        for original in base.graph.used_constants.values()
        if constant.shape == original.shape and is_narrowed(original.array(), constant.array())
    }
    if originals and region.is_cured(wide.edited(with_constants(wide.graph, originals)).result()):
        summary = f"Some weights do not fit {narrow.name}. With the originals, in float32, the region agrees."
        return finding_in(region, "precision", summary, fix)
    return None


def _value_lost(region: Region, wide: Fragment, narrow: DType, fix: str) -> Finding:
    smallest, largest = float_range(narrow)
    for node in wide.graph.nodes:
        value = wide.values.get(node.outputs[0])
        if holds_floats(value) and not can_feed(value, narrow):
            sizes = np.abs(value[np.isfinite(value) & (value != 0)])
            if sizes.max() > largest:
                loss = f"reaches {sizes.max():.3g}, and {narrow.name} overflows above {largest:.5g}"
            else:
                loss = f"goes down to {sizes.min():.3g}, and {narrow.name} underflows below {smallest:.2g}"
            return finding_in(
                region, "precision", f"The result of {node} {loss}. In float32 the region agrees.", fix, [node]
            )
    return finding_in(region, "precision", f"The region loses too much in {narrow.name}. In float32 it agrees.", fix)


def _too_coarse(region: Region) -> Finding | None:
    """The region agrees once its grids clip as they do, and no longer round."""
    subject = region.subject
    coarse = list(grids(subject.graph, subject.values)) if is_quantized_alone(subject.graph, region.base.graph) else []
    if not coarse or not region.is_cured(subject.edited(unrounded(subject.graph, coarse)).result()):
        return None
    grid = max(coarse, key=lambda grid: grid.step / (spread_of(subject.values[grid.tensor]) or np.inf))
    summary = (
        f'The step of {grid.node} is {grid.step:.2g}, too coarse for "{grid.tensor}", whose values have a spread of '
        f"{spread_of(subject.values[grid.tensor]):.2g}. Unrounded, the region agrees."
    )
    return finding_in(region, "precision", summary, f"leave {listing(nodes_to_name(region, region.base))} in float32")
