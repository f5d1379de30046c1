"""The place in the user's own program that a region's error comes from."""

import numpy as np

from onnxparity.causes.pytorch.blame import blame
from onnxparity.evidence.replay.region import Region, main_path
from onnxparity.graph import Node
from onnxparity.sides.foreign import ForeignTrace
from onnxparity.sides.parts import Source
from onnxparity.sides.pytorch import ModuleTrace
from onnxparity.tensors.pattern import fit_channels
from onnxparity.tensors.values import Value, holds_floats, precise, sample


def source_at_fault(region: Region) -> Source | None:
    run = region.traced.run
    if isinstance(run, ModuleTrace):
        return blame(region, run).source_in(run)
    return run.source_of(node) if isinstance(run, ForeignTrace) and (node := blamed(region)) else None


def blamed(region: Region) -> Node | None:
    """Choose the first operator that changes a number. Had the ONNX nodes made its result, the region would end there.

    The exception is a normalization that was folded into the layer before it.
    """
    values, path = region.values, main_path(region)
    working = [node for node in path if not _holds_the_same(values.get(node.reads[0]), values.get(node.outputs[0]))]
    if len(working) > 1 and working[1].op == "BatchNormalization" and _only_scales_otherwise(region, *working[:2]):
        return working[1]
    return next(iter(working or path[::-1]), None)


def _holds_the_same(operand: Value, result: Value) -> bool:
    """Say whether a result is its operand, in any layout."""
    if not (holds_floats(operand) and holds_floats(result) and operand.size == result.size):
        return False
    return bool(np.isin(sample(result, 64), operand).all())


def _only_scales_otherwise(region: Region, layer: Node, normalization: Node) -> bool:
    """Say whether the ONNX nodes give the layer's result, but with other factors and shifts for its channels."""
    expected, actual, graph = region.expected, region.actual, region.traced.graph
    made = (region.values[node.outputs[0]] for node in graph.nodes if node.label == layer.label)
    inner = next((each for each in made if each.shape == expected.shape), None)
    if (
        inner is None
        or graph.nodes[-1].label != normalization.label
        or getattr(actual, "shape", None) != expected.shape
    ):
        return False
    error = np.linalg.norm(precise(np.asarray(actual)) - precise(expected))
    fits = (fit_channels(np.moveaxis(inner, axis, 1), np.moveaxis(np.asarray(actual), axis, 1)) for axis in (1, -1))
    # The fit holds if it leaves under a twentieth of the error.
    return any(left < error / 20 for _, _, left in fits)
