"""Sites with smaller and plainer tensors."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from onnxparity.explain.located import Site
from onnxparity.graph import ops
from onnxparity.graph.constant import Constant
from onnxparity.graph.edit import with_constants
from onnxparity.graph.likeness import only_retypes
from onnxparity.tensors.values import Array, cast, holds_floats, same_bits, widened

_SHORT = 4
"""A constant's axis up to this long is more likely a kernel's or a list of settings than a number of channels."""


Axes = int | Literal["all", "none"]


def with_smaller_tensors(site: Site) -> Iterator[Site]:
    """Axes of one length are cut together, since they are likely one axis; failing that, by position."""
    weights = [each.shape for piece in site.pieces.values() for each in piece.graph.used_constants.values()]
    long = {length for shape in weights for length in shape if length > _SHORT} if is_one_structure(site) else set()
    places = sorted(
        {(axis, length) for value in site.inputs.values() for axis, length in enumerate(value.shape) if length > 1}
    )
    groups: list[tuple[int, Axes, Axes]] = [
        (length, "all", "all" if length in long else "none")
        for length in sorted(long | {length for _, length in places}, reverse=True)
    ]
    groups += [
        (length, axis, "none")
        for axis, length in places
        if length in long or sum(length == each for _, each in places) > 1
    ]
    # A square matrix has two axes of one length: one that goes with the input's, and one that goes with the bias's.
    for length in (length for length in long if any(shape.count(length) > 1 for shape in weights)):
        groups += [(length, "none", -1), (length, "none", 0), (length, "all", -2), (length, "all", 1)]
    for length, of_inputs, of_weights in groups:
        half = (length + 1) // 2
        for window in [*(slice(size) for size in (1, 2, 4) if size < half), slice(half), slice(-half, None)]:
            inputs = {name: _cut(value, of_inputs, length, window) for name, value in site.inputs.items()}
            cut = partial(_cut, axes=of_weights, length=length, window=window)
            smaller = (
                replace(site, inputs=inputs)
                if of_weights == "none"
                else _with_weights(replace(site, inputs=inputs), cut, length)
            )
            if _size(smaller) < _size(site):
                yield smaller


def _size(site: Site) -> int:
    weights = (each for piece in site.pieces.values() for each in piece.graph.used_constants.values())
    return sum(each.size for each in (*site.inputs.values(), *weights))


def is_one_structure(site: Site) -> bool:
    """Otherwise a weight may be laid out differently on each side, and a like change to both would part them."""
    outlines = [
        (
            [node.op for node in graph.nodes if not only_retypes(graph, node)],
            sorted(constant.shape for constant in graph.used_constants.values() if constant.size > 1),
        )
        for graph in (piece.graph for piece in site.pieces.values())
    ]
    return outlines[0] == outlines[-1]


def _cut(array: Array, axes: Axes, length: int, window: slice) -> Array:
    is_cut = [size == length and axes in ("all", axis, axis - array.ndim) for axis, size in enumerate(array.shape)]
    return np.array(array[tuple(window if each else slice(None) for each in is_cut)], array.dtype)


def _with_weights(site: Site, cut: Callable[[Array], Array], length: int) -> Site:
    pieces = {}
    for role, piece in site.pieces.items():
        shorter = {
            name: Constant.of(cut(each.array()))
            for name, each in piece.graph.used_constants.items()
            if length in each.shape
        }
        pieces[role] = replace(piece, graph=with_constants(piece.graph, shorter))
    return replace(site, pieces=pieces)


def with_plainer_values(site: Site) -> Iterator[Site]:
    # Rounding makes equal values, on which two runtimes may rightly choose differently.
    if any(
        node.op in ops.CHOICES - {"Cast", "MaxPool"} for piece in site.pieces.values() for node in piece.graph.nodes
    ):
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
