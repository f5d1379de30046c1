"""What a quantizer's fixed ranges tell about its calibration data, so that inputs like it can be made."""

from collections.abc import Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from onnxparity import policy
from onnxparity.graph import ops
from onnxparity.graph.likeness import origin
from onnxparity.graph.load import graph_from
from onnxparity.graph.model import Graph, dtype_of
from onnxparity.graph.node import Node, bodies
from onnxparity.graph.quantization import grids
from onnxparity.tensors.values import Array, Values, is_float, is_integer, precise

_DEVIATIONS = 4
"""The largest of 10,000 to 100,000 normal values, which is what calibration sees, lies about this far out."""
_PIXEL_SLACK = 0.05
"""Of the range. Calibration images need not hold pure black and white."""
_FAR_OFF = 100
"""A ratio of widths counts as no more than this, so that one range that a mask has set does not decide."""


@dataclass(frozen=True)
class CalibratedRange:
    """The range that a quantizer holds, in the input's own units.

    The arrays have one shape, as for a mean and a deviation for each channel.
    """

    low: Array
    high: Array
    centre: Array
    """What the quantizer sees as zero."""

    @classmethod
    def between(cls, one: Array, other: Array, centre: Array) -> "CalibratedRange":
        return cls(*np.broadcast_arrays(np.minimum(one, other), np.maximum(one, other), centre))

    def common(self) -> "CalibratedRange":
        """Give one range that suits every element or, where none does, the median one."""
        low, high = self.low.max(), self.high.min()
        if low >= high:
            low, high = np.median(self.low), np.median(self.high)
        return self.between(low, high, np.clip(self.centre.mean(), low, high))

    def fitted(self, shape: tuple[int, ...]) -> "CalibratedRange":
        """Give a range that broadcasts to `shape`: this one, or else the common one."""
        sizes = zip(self.low.shape[::-1], shape[::-1], strict=False)
        return self if self.low.ndim <= len(shape) and all(own in (1, size) for own, size in sizes) else self.common()

    def narrowed_by(self, other: "CalibratedRange") -> "CalibratedRange":
        """Give the overlap of two ranges; this one, if they have none."""
        other = other.fitted(self.low.shape) if self.low.ndim else other
        low, high = np.maximum(self.low, other.low), np.minimum(self.high, other.high)
        return self.between(low, high, np.clip(self.centre, low, high)) if (low < high).all() else self

    def clip(self, array: Array, *, whole: bool = False) -> Array:
        fitted = self.fitted(array.shape)
        if whole:
            return np.asarray(np.clip(np.rint(precise(array)), np.ceil(fitted.low), np.floor(fitted.high)))
        return np.asarray(np.clip(precise(array), fitted.low, fitted.high))

    def share_outside(self, array: Array) -> float:
        return float(np.mean(self.clip(array) != precise(array)))

    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        """Draw values like calibration data: evenly spread for pixels, and otherwise normal.

        Evenly spread values of other data would clip inside the model.
        """
        fitted = self.fitted(shape)
        low, high, centre = fitted.low, fitted.high, fitted.centre
        if any((np.maximum(np.abs(low), np.abs(high - white)) <= _PIXEL_SLACK * white).all() for white in (1, 255)):
            return np.asarray(rng.uniform(low, high, shape))
        offset = rng.standard_normal(shape) * np.maximum(high - centre, centre - low) / _DEVIATIONS
        # Mirrored, so that a range with one short side gives half a bell and no heap at its end.
        is_inside = (low <= centre + offset) & (centre + offset <= high)
        return self.clip(np.asarray(centre + np.where(is_inside, offset, -offset)))


def calibrated_ranges(graph: Graph, name: str) -> Iterator[CalibratedRange]:
    """Yield a range for each quantizer that reads the value: as it is, rearranged, cast, shifted or scaled."""
    seen = {name}
    waiting: list[tuple[str, tuple[tuple[Node, int], ...]]] = [(name, ())]
    while waiting:
        value, way = waiting.pop()
        for node in graph.readers.get(value, ()):
            inner = [each for body in bodies(node.proto) for each in calibrated_ranges(graph_from(body, graph), value)]
            slot = node.inputs.index(value) if value in node.inputs else -1
            if node.op == "QuantizeLinear" and slot == 0 and (held := _held_by(graph, node)):
                inner.append(held)
            elif _passes_on(graph, node, slot):
                waiting += [(output, (*way, (node, slot))) for output in node.outputs if output not in seen]
                seen.update(node.outputs)
            for found in inner:
                for step in reversed(way):
                    found = _before(graph, *step, found)
                yield found


def misfit(graph: Graph, values: Values) -> float:
    """Measure how unlike calibration a run was, by how the width of each range compares with that of its values."""
    costs = []
    for grid in (grid for grid in grids(graph, values) if grid.is_calibrated and grid.step > 0):
        seen = values[grid.tensor]
        # A range that starts at zero may stand for a Relu. It then cuts values off on any input, at the same cost.
        width = max(float(seen.max()), 0) - (min(float(seen.min()), 0) if grid.low < 0 else 0)
        ratio = np.clip(np.nan_to_num(width / (grid.high - grid.low)), 1 / _FAR_OFF, _FAR_OFF)
        is_cut = np.mean(seen < grid.low - grid.step) > policy.RANGE_TAIL
        costs.append(abs(np.log(ratio)) + np.log(_FAR_OFF) * is_cut)
    return float(np.mean(costs)) if costs else 0.0


def fixed_value(graph: Graph, name: str) -> Array | None:
    """Give a constant's values, also where it is read through a Cast."""
    constant = graph.constants.get(origin(graph, name)[0])
    try:
        return constant.array() if constant and constant.size else None
    except ValueError:  # the data does not fill its shape, as the checker or the runtime will say
        return None


def _held_by(graph: Graph, node: Node) -> CalibratedRange | None:
    scale_name, zero_name, *_ = (*node.inputs[1:], "", "")
    unsaid = np.zeros((), dtype_of(node.attributes.get("output_dtype", 0)) or np.uint8)
    scale, zero = fixed_value(graph, scale_name), fixed_value(graph, zero_name) if zero_name else unsaid
    if scale is None or zero is None or zero.size not in (1, scale.size):
        return None
    if not (is_float(scale.dtype) and (is_float(zero.dtype) or is_integer(zero.dtype))):
        return None
    grid = ml_dtypes.finfo(zero.dtype) if is_float(zero.dtype) else ml_dtypes.iinfo(zero.dtype)
    low, high = ((float(end) - precise(zero).ravel()) * precise(scale).ravel() for end in (grid.min, grid.max))
    return CalibratedRange.between(low, high, np.zeros(())).common() if np.isfinite([low, high]).all() else None


def _passes_on(graph: Graph, node: Node, slot: int) -> bool:
    if node.op in ("Add", "Sub", "Mul", "Div"):
        if len(node.inputs) != 2 or (node.op, slot) == ("Div", 1):
            return False
        operand = fixed_value(graph, node.inputs[1 - slot])
        if operand is None or not np.isfinite(precise(operand)).all():
            return False
        return node.op in ("Add", "Sub") or bool(precise(operand).all())
    if node.op in ("Concat", "Where"):
        return node.op == "Concat" or slot > 0
    return slot == 0 and (node.op in ops.REARRANGING or node.op in ("Cast", "CastLike"))


def _before(graph: Graph, node: Node, slot: int, after: CalibratedRange) -> CalibratedRange:
    """Work out the range of what the node reads from the range of what it makes."""
    if node.op in ("Cast", "CastLike", "Identity"):
        return after
    if node.op in ops.REARRANGING or (operand := fixed_value(graph, node.inputs[1 - slot])) is None:
        return after.common()
    after = after.fitted(operand.shape) if operand.size > 1 and after.low.ndim else after
    undo = {"Add": np.subtract, "Sub": np.add, "Mul": np.divide, "Div": np.multiply}[node.op]
    sign = -1 if (node.op, slot) == ("Sub", 1) else 1
    return after.between(*(undo(sign * each, precise(operand)) for each in (after.low, after.high, after.centre)))
