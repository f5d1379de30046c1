"""Stored codes with their scales, and the floats that they stand for."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxparity.graph.model import Constant, Graph, Node
from onnxparity.policy import UNDERUSED
from onnxparity.tensors.values import Array, is_float


@dataclass(frozen=True)
class Codes:
    """Stored integers, with one scale in all, for each position along an axis, or for each block along it."""

    integers: Constant
    scale: Constant
    zero: Constant | None
    shape: tuple[int, ...]
    axis: int
    block: int = 0
    bits: int = 0
    """Of a code, if several are packed into each byte along the last axis."""
    is_high_first: bool = False
    """Whether the first of those has the byte's high bits."""
    table: Sequence[float] = ()
    """The number that each code stands for, if they are not evenly spaced."""

    @property
    def channel_axis(self) -> int:
        """The axis along which it is decoded in pieces. No piece shares a scale with another, unless all do."""
        if self.block:
            return int(self.axis == 0 and len(self.shape) > 1)
        return self.axis if self.scale.size > 1 else 0

    @cached_property
    def levels(self) -> Array | None:
        """The table, which a float8 or a float4 has by its type."""
        if is_float(dtype := self.integers.dtype):
            return np.arange(16 if "float4" in dtype.name else 256, dtype=np.uint8).view(dtype).astype(np.float32)
        return np.array(self.table, np.float32) if self.table else None

    def decode(self) -> tuple[Array, Array]:
        """Give the values, and the step of each one's grid. Raises ValueError if the scales do not fit."""
        return next(self.pieces(math.prod(self.shape)))[1:]

    def pieces(self, size: int) -> Iterator[tuple[tuple[slice, ...], Array, Array]]:
        """Decode about `size` elements at a time. Each piece comes with its place in the whole."""
        integers, scale = self._by_row(self.integers), self._by_row(self.scale)
        zero = self._by_row(self.zero) if self.zero else np.array(1 << self.bits >> 1)
        axis, length = self.channel_axis, self.shape[self.channel_axis] if len(self.shape) > 1 else 0
        stride = max(size * length // max(math.prod(self.shape), 1), 1)
        for start in range(0, length or 1, stride):
            part = (*[slice(None)] * axis, slice(start, start + stride)) if length else ()
            codes = self._unpacked(integers[part])
            codes = codes[..., : self.shape[-1]] if self.bits else codes
            step = self._spread(scale, part)
            if self.levels is None:
                values = (codes.astype(np.float32) - self._spread(zero, part)) * step
            else:
                places = codes.view(np.uint8)
                values, step = self.levels[places] * step, _widest_gaps(self.levels)[places] * step
            yield part, np.asarray(values), np.broadcast_to(np.abs(step), codes.shape)

    def _by_row(self, constant: Constant) -> Array:
        return constant.array().reshape(*self.shape[:-1], -1) if self.bits else constant.array()

    def _unpacked(self, stored: Array) -> Array:
        if not self.bits or stored.dtype != np.uint8:
            return np.asarray(stored)
        shifts = range(0, 8, self.bits)[:: -1 if self.is_high_first else 1]
        return np.stack([stored >> shift & (1 << self.bits) - 1 for shift in shifts], -1).reshape(
            *stored.shape[:-1], -1
        )

    def _spread(self, parameter: Array, part: tuple[slice, ...]) -> Array:
        """Give a scale or a zero point in a shape that fits a piece."""
        if parameter.size == 1 and not (self.bits and parameter.ndim):
            return parameter.astype(np.float32).reshape(())
        if self.block:
            repeated = np.repeat(self._unpacked(parameter[part]).astype(np.float32), self.block, self.axis)
            return repeated[(*[slice(None)] * self.axis, slice(self.shape[self.axis]))]
        along = parameter.astype(np.float32).reshape(-1, *[1] * (len(self.shape) - 1 - self.axis))
        return along[part[-1:]] if self.axis == self.channel_axis else along


def _widest_gaps(levels: Array) -> Array:
    """Give each level's distance from the further of its two neighbours, which is twice the most that it rounds by."""
    ordered = np.unique(levels[np.isfinite(levels)])
    gaps = np.pad(np.diff(ordered), 1, "edge")
    places = np.searchsorted(ordered, levels).clip(max=len(ordered) - 1)
    return np.maximum(gaps[places], gaps[places + 1])


def codes_of(graph: Graph, names: Sequence[str], reader: Node) -> Codes | None:
    """Put together the constants of these names: integers, scale and any zero point. None if one is no constant."""
    if len(names) < 2 or not all(names[:2]) or not all(name in graph.used_constants for name in names if name):
        return None
    integers, scale = graph.constants[names[0]], graph.constants[names[1]]
    zero = graph.constants[names[2]] if any(names[2:]) else None
    axis = reader.attributes.get("axis", 1) if reader.op == "DequantizeLinear" else -1
    block = reader.attributes.get("block_size", 0)
    return Codes(integers, scale, zero, integers.shape, axis % max(len(integers.shape), 1), block)


def fitting_steps(peaks: Array, steps: Array) -> Array:
    """Give the step that each group of weights with one scale is held to, from its largest weight and its own step.

    A scale that is far too large, such as the 1 that a quantizer gives to zeros, would excuse any weight. Such a group
    is held to the usual step of the others.
    """
    with np.errstate(all="ignore"):
        levels = np.nan_to_num(peaks / steps, posinf=0)
    is_filled = levels > UNDERUSED * levels.max(initial=0) / 2  # an unsigned grid may have all its steps on one side
    return np.where(is_filled, steps, np.minimum(steps, np.median(steps[is_filled]) if is_filled.any() else 0))
