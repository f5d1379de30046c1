"""What a page needs to draw a finding: the nodes on each side, and where in the tensor the results differ."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from onnxparity.findings import Box, ErrorMap, Picture, Role
from onnxparity.graph import Node
from onnxparity.localize.region import Region
from onnxparity.sides.side import Fragment
from onnxparity.tensors.values import Array, Spec, is_text, widened

_MOST_BOXES = 16
_MOST_CELLS = (32, 64)


def picture_of(region: Region, blamed: Mapping[Role, Sequence[Node]], beyond: Array | None = None) -> Picture:
    """Draw both sides of a region. `beyond` marks the elements that rounding does not explain."""
    ours, theirs = (boxes(part, blamed.get(part.run.role, ())) for part in region.by_role)
    drawn = None if beyond is None else error_map(region.expected, np.asarray(region.actual), beyond)
    return Picture(ours, theirs, drawn)


def boxes(part: Fragment, named: Iterable[Node]) -> list[Box]:
    """Draw a piece; of a large one, the nodes around the first that is named."""
    nodes, blamed = part.graph.nodes, {node.label for node in named}
    first = next((index for index, node in enumerate(nodes) if node.label in blamed), len(nodes))
    start = max(min(first - _MOST_BOXES // 4, len(nodes) - _MOST_BOXES), 0)
    nodes = nodes[start : start + _MOST_BOXES]
    made = {name for node in nodes for name in node.outputs}
    reads = dict.fromkeys(name for node in nodes for name in node.reads) or part.graph.inputs
    inputs = [name for name in reads if name in part.feeds and name not in made][:3]
    place = {name: index for index, name in enumerate(inputs)}
    place |= {name: index for index, node in enumerate(nodes, len(inputs)) for name in node.outputs}
    drawn = [Box(name, str(Spec.of(part.feeds[name])), kind="input") for name in inputs]
    for node in nodes:
        title = source.module if (source := part.run.source_of(node)) else node.label
        sources = [place[name] for name in node.reads if name in place]
        drawn.append(Box(title, node.op, sources, "blamed" if node.label in blamed or not part.can_run else "node"))
    return drawn


def error_map(expected: Array, actual: Array, beyond: Array) -> ErrorMap | None:
    """Map the error along the two axes on which it varies most."""
    if not expected.size or expected.shape != actual.shape or is_text(expected.dtype) or not beyond.any():
        return None
    with np.errstate(all="ignore"):
        error = np.where(beyond, np.abs(widened(actual) - widened(expected)), 0)
    largest = error.max(initial=0, where=np.isfinite(error)) or 1
    shares = np.nan_to_num(error / largest, nan=1, posinf=1)
    levels = np.where(beyond, np.clip(np.ceil(9 * shares), 1, 9), 0).astype(np.uint8)

    def others(*kept: int) -> tuple[int, ...]:
        return tuple(axis for axis in range(levels.ndim) if axis not in kept)

    def variation(axis: int) -> tuple[float, int]:
        return round(float(levels.mean(others(axis), np.float32).std() / levels.mean(dtype=np.float32)), 1), axis

    axes = sorted(sorted((axis for axis in others() if levels.shape[axis] > 1), key=variation)[-2:])
    grid = np.atleast_2d(levels.max(others(*axes)))
    for axis, most in enumerate(_MOST_CELLS):
        grid = np.maximum.reduceat(grid, np.unique(np.arange(most) * grid.shape[axis] // most), axis)
    return ErrorMap(list(expected.shape), axes, ["".join(map(str, row)) for row in grid.tolist()])
