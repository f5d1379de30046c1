"""A narrow type cannot hold a value or a constant, and the difference goes when the region is widened."""

from dataclasses import replace

import numpy as np

from onnxparity.errors import RunError
from onnxparity.explain.finding import finding_in
from onnxparity.findings import Finding
from onnxparity.graph import ops
from onnxparity.graph.edit import in_float32, is_narrow, with_constants
from onnxparity.graph.likeness import is_narrowed
from onnxparity.graph.model import Graph
from onnxparity.graph.node import Node
from onnxparity.locate.links import can_feed
from onnxparity.locate.naming import nodes_to_name
from onnxparity.locate.region import Part, Region
from onnxparity.noise.coarseness import is_quantized_alone, narrower_type
from onnxparity.tensors.values import DType, cast, float_range, holds_floats, is_float
from onnxparity.wording import listing


def explain(region: Region) -> Finding | None:
    narrow = narrower_type(region.subject.graph, than=region.base.graph)
    finding = _too_narrow(region, narrow) if narrow and is_narrow(narrow) else None
    if finding is None and is_clipped(region):
        finding = _clipped(region)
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
    if region.admits(wide.result()):
        if isinstance(region.actual, RunError):
            return finding_in(region, "precision", f"The runtime runs this in float32, and not in {narrow.name}.", fix)
        return _value_lost(region, wide, narrow, fix)

    for change in region.changes:
        if change.constants:
            theirs, own = change.constants if base is region.by_role[0] else change.constants[::-1]
            original = base.graph.constants[theirs]
            if is_narrowed(original.array(), subject.graph.constants[own].array()):
                wide = wide.edited(with_constants(wide.graph, {own: original}))
                if region.admits(wide.result()):
                    summary = f"{change.text} The original does not fit {narrow.name}; with it, the region agrees."
                    return finding_in(region, "precision", summary, fix, only=change.nodes)
    originals = {
        own: original
        for own, constant in subject.graph.used_constants.items()
        for original in base.graph.used_constants.values()
        if constant.shape == original.shape and is_narrowed(original.array(), constant.array())
    }
    if originals and region.admits(wide.edited(with_constants(wide.graph, originals)).result()):
        summary = f"Some weights do not fit {narrow.name}. With the originals, in float32, the region agrees."
        return finding_in(region, "precision", summary, fix)
    return None


def _value_lost(region: Region, wide: Part, narrow: DType, fix: str) -> Finding:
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


def is_clipped(region: Region) -> bool:
    """Whether only the subject is quantized here, with a fixed range whose end some values have reached."""
    subject = region.subject
    if not is_quantized_alone(subject.graph, region.base.graph):
        return False
    fixed = [
        node for node in subject.graph.nodes if node.op == "QuantizeLinear" or node.op.startswith(("QLinear", "QGemm"))
    ]
    grids = [subject.values.get(node.outputs[0]) for node in fixed]
    return any(
        isinstance(grid, np.ndarray)
        and grid.dtype.kind in "iu"
        and np.isin(grid, (np.iinfo(grid.dtype).min, np.iinfo(grid.dtype).max)).any()
        for grid in grids
    )


def is_clamped_mask(region: Region) -> bool:
    """Whether the only change is a huge negative constant that the narrow type holds at its own limit.

    That shows only in attention rows that are wholly masked, whose results are padding.
    """
    reference, candidate = (part.graph.constants for part in region.by_role)
    edits = [change.constants for change in region.changes if not change.structural]
    arrays = [(reference[edit[0]].array(), candidate[edit[1]].array()) for edit in edits if edit]
    is_mask = [
        is_narrowed(one, other) or is_narrowed(other, one)
        for one, other in arrays
        if is_float(one.dtype) and (one < -1e3).all()
    ]
    return len(is_mask) == len(edits) > 0 and all(is_mask)


def _clipped(region: Region) -> Finding | None:
    graph = region.subject.graph
    if not region.admits(
        region.subject.edited(graph.rebuilt(_unclipped(graph, node) for node in graph.nodes)).result()
    ):
        return None
    summary = "This quantizer clips values outside its calibrated range. Unquantized, the region agrees."
    quantizers = [node for node in graph.nodes if node.op in ops.QUANTIZERS]
    return finding_in(
        region, "precision", summary, "calibrate on inputs like this one, or leave the value in float32", quantizers
    )


def _unclipped(graph: Graph, node: Node) -> Node:
    quantizer = graph.producer.get(node.inputs[0]) if node.op == "DequantizeLinear" else None
    if quantizer is None or quantizer.op != "QuantizeLinear":
        return node
    given = graph.constants.get(quantizer.inputs[2]) if len(quantizer.inputs) > 2 else None
    zero = given.array() if given else np.zeros((), np.uint8)
    # A range that starts at zero stands in for a Relu, which the quantizer then removes.
    starts_at_zero = zero.dtype.kind in "iu" and (zero == np.iinfo(zero.dtype).min).all()
    return Node.make("Relu" if starts_at_zero else "Identity", quantizer.inputs[:1], node.outputs[0])
