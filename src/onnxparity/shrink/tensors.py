"""Sites with smaller and plainer tensors."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from onnxparity.explain.located import Site
from onnxparity.graph import ops
from onnxparity.graph.constant import Constant
from onnxparity.graph.edit import with_constants
from onnxparity.graph.likeness import only_retypes
from onnxparity.tensors.values import Array, cast, holds_floats, same_bits, widened

_SHORT = 8
"""A constant's axis up to this long is more likely a kernel's or a list of settings than a number of channels."""


def with_smaller_tensors(site: Site) -> Iterator[Site]:
    """Axes of one length are cut together, since they are likely one axis; failing that, by position."""
    lengths = {
        (axis, length) for value in site.inputs.values() for axis, length in enumerate(value.shape) if length > 1
    }
    weights = {
        length
        for piece in site.pieces.values()
        for each in piece.graph.used_constants.values()
        for length in each.shape
    }
    cuts_weights = is_one_structure(site)
    long = {length for length in weights if length > _SHORT and cuts_weights}
    groups: list[tuple[int | None, int]] = [
        (None, length) for length in sorted(long | {each for _, each in lengths}, reverse=True)
    ]
    groups += [
        (axis, length)
        for axis, length in sorted(lengths)
        if length in long or sum(length == each for _, each in lengths) > 1
    ]
    for axis, length in groups:
        half = (length + 1) // 2
        windows = [(0, size) for size in (1, 2, 4) if size < half] + [(0, half), (length - half, length)]
        for window in windows:
            cut = partial(_cut, axis=axis, length=length, window=slice(*window))
            smaller = replace(site, inputs={name: cut(value) for name, value in site.inputs.items()})
            yield _with_weights(smaller, cut, length) if axis is None and length in long else smaller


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


def _cut(array: Array, axis: int | None, length: int, window: slice) -> Array:
    index = tuple(
        window if size == length and axis in (None, place) else slice(None) for place, size in enumerate(array.shape)
    )
    return np.array(array[index], array.dtype)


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
