"""Sites with smaller and plainer tensors."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from onnxparity.causes.explanation import Site
from onnxparity.graph import Constant, ops
from onnxparity.graph.edit import with_constants
from onnxparity.graph.likeness import only_retypes
from onnxparity.tensors.values import Array, cast, holds_floats, same_bits, widened

_SHORT = 4
"""A constant's axis up to this long is more likely a kernel's or a list of settings than a number of channels."""

Axes = int | Literal["all", "none"]


class _Axis(NamedTuple):
    """A guess at which axes of the inputs and of the weights are one and the same."""

    length: int
    of_inputs: Axes
    of_weights: Axes


def with_smaller_tensors(site: Site) -> Iterator[Site]:
    """Yield sites with one axis cut short: to 1, 2 or 4 elements, and then to either half."""
    for length, of_inputs, of_weights in _axes(site):
        half = (length + 1) // 2
        for window in [*(slice(size) for size in (1, 2, 4) if size < half), slice(half), slice(-half, None)]:
            inputs = {name: _cut(each, of_inputs, length, window) for name, each in site.inputs.items()}
            smaller = replace(site, inputs=inputs)
            if of_weights != "none":
                smaller = _with_weights(smaller, partial(_cut, axes=of_weights, length=length, window=window), length)
            if _size(smaller) < _size(site):
                yield smaller


def _axes(site: Site) -> Iterator[_Axis]:
    """Guess at the axes to cut: all of one length together, the longest first, and then by position."""
    shapes = [each.shape for piece in site.pieces.values() for each in piece.graph.used_constants.values()]
    long = {length for shape in shapes for length in shape if length > _SHORT}
    in_weights = long if is_one_structure(site) else set()
    places = {(axis, length) for value in site.inputs.values() for axis, length in enumerate(value.shape) if length > 1}
    in_inputs = [length for _, length in places]
    for length in sorted(in_weights.union(in_inputs), reverse=True):
        yield _Axis(length, "all", "all" if length in in_weights else "none")
    for axis, length in sorted(places):
        if length in in_weights or in_inputs.count(length) > 1:
            yield _Axis(length, axis, "none")
    for length in sorted(in_weights):
        if any(shape.count(length) > 1 for shape in shapes):  # a square matrix, as MatMul or as Conv lays it out
            yield from (_Axis(length, "none", output_axis) for output_axis in (-1, 0))
            yield from (_Axis(length, "all", input_axis) for input_axis in (-2, 1))


def _size(site: Site) -> int:
    weights = (each for piece in site.pieces.values() for each in piece.graph.used_constants.values())
    return sum(each.size for each in (*site.inputs.values(), *weights))


def is_one_structure(site: Site) -> bool:
    """Say whether the pieces have the same operators and shapes of weights.

    Otherwise a weight may be laid out differently on each side, and a like change to both would part them.
    """
    outlines = []
    for graph in (piece.graph for piece in site.pieces.values()):
        shapes = sorted(constant.shape for constant in graph.used_constants.values() if constant.size > 1)
        outlines.append(([node.op for node in graph.nodes if not only_retypes(graph, node)], shapes))
    return outlines[0] == outlines[-1]


def _cut(array: Array, axes: Axes, length: int, window: slice) -> Array:
    is_cut = [size == length and axes in ("all", axis, axis - array.ndim) for axis, size in enumerate(array.shape)]
    return np.array(array[tuple(window if each else slice(None) for each in is_cut)], array.dtype)


def _with_weights(site: Site, cut: Callable[[Array], Array], length: int) -> Site:
    pieces = {}
    for role, piece in site.pieces.items():
        used = piece.graph.used_constants
        shorter = {name: Constant.of(cut(each.array())) for name, each in used.items() if length in each.shape}
        pieces[role] = replace(piece, graph=with_constants(piece.graph, shorter))
    return replace(site, pieces=pieces)


def with_plainer_values(site: Site) -> Iterator[Site]:
    """Yield the site with its float inputs rounded to one decimal, and then to two."""
    # Rounding makes equal values, on which two runtimes may rightly choose differently.
    present = {node.op for piece in site.pieces.values() for node in piece.graph.nodes}
    if present & (ops.CHOICES - {"Cast", "MaxPool"}):
        return
    for decimals in (1, 2):
        with np.errstate(over="ignore"):
            rounded = {
                name: cast(np.asarray(np.round(value.astype(np.float64), decimals)), value.dtype)
                for name, value in site.inputs.items()
                if holds_floats(value) and np.abs(widened(value)).max(initial=0) >= 10.0**-decimals
            }
        if all(same_bits(value, site.inputs[name]) for name, value in rounded.items()):
            return
        yield replace(site, inputs=site.inputs | rounded)
