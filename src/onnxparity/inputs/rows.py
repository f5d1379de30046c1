"""A side's batch axes, and batches put together from single rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.inputs.generate import is_batch_name
from onnxparity.options import BatchAxis
from onnxparity.tensors.distance import identical
from onnxparity.tensors.values import Array, Spec, Values
from onnxparity.wording import quoted


@dataclass(frozen=True)
class Rows:
    """The batch axis of each input, by which samples are split into rows and joined again."""

    axes: dict[str, int]
    """Inputs that are not listed carry no batch axis, and are held fixed."""
    is_certain: bool = True
    """Whether the axis surely is a batch. One called N may count the nodes of a graph, which are meant to mix."""

    @classmethod
    def of(cls, specs: dict[str, Spec], sample: Values, chosen: BatchAxis) -> "Rows | None":
        """Find the batch axes from `--batch-axis`, or else by their names; None if there are none."""
        shapes = {name: value.shape for name, value in sample.items() if isinstance(value, np.ndarray) and value.ndim}
        if isinstance(chosen, Mapping):
            axes = dict(chosen)
        elif isinstance(chosen, int):
            axes = _by_position(chosen, specs, shapes)
        else:
            named = {
                name: (index, dim)
                for name, spec in specs.items()
                for index, dim in reversed(list(enumerate(spec.shape or ())))
                if name in shapes and (dim == chosen if chosen else is_batch_name(dim))
            }
            axes = {name: index for name, (index, _) in named.items()}
            if chosen is None:
                return cls(axes, any("batch" in str(dim).lower() for _, dim in named.values())) if axes else None
        ranks = {name: len(shapes.get(name, ())) for name in axes}
        if not axes or any(not -ranks[name] <= axis < ranks[name] for name, axis in axes.items()):
            raise UsageError(f"--batch-axis names no axis of the inputs {quoted(specs)}")
        if len({shapes[name][axis] for name, axis in axes.items()}) > 1:
            raise UsageError(f"the batch axes of {quoted(axes)} differ in size")
        return cls({name: axis % len(shapes[name]) for name, axis in axes.items()})

    def count(self, sample: Values) -> int:
        name, axis = next(iter(self.axes.items()))
        return int(sample[name].shape[axis])

    def distinct(self, samples: Iterable[Values], most: int) -> list[Values]:
        """Pick up to `most` rows of the samples that differ from each other, since equal rows hide their mixing."""
        rows: list[Values] = []
        for sample in samples:
            for index in range(min(self.count(sample), most // 2)):
                row = {name: np.take(sample[name], [index], axis) for name, axis in self.axes.items()}
                if not any(identical(row, other) for other in rows):
                    rows.append(row)
            if len(rows) >= most:
                break
        return rows[:most]

    def joined(self, rows: Sequence[Values], fixed: Values) -> Values:
        """Put rows together as one batch. The inputs that have no batch axis come from `fixed`."""
        return fixed | {name: np.concatenate([row[name] for row in rows], axis) for name, axis in self.axes.items()}


def _by_position(axis: int, specs: dict[str, Spec], shapes: dict[str, tuple[int, ...]]) -> dict[str, int]:
    """Choose the inputs whose batch axis is at this position.

    An input whose axis is fixed where others' are dynamic, or is of another size, is a table that all rows share.
    """
    having = [name for name, shape in shapes.items() if -len(shape) <= axis < len(shape)]
    dynamic = [name for name in having if (shape := specs[name].shape) is None or not isinstance(shape[axis], int)]
    names = dynamic or having
    return {name: axis for name in names if shapes[name][axis] == shapes[names[0]][axis]}


def batch_axis_between(batch: Array, other: Array, sizes: tuple[int, int]) -> int | None:
    """Find the one axis that follows the batch size, given the same value at two batch sizes."""
    if batch.ndim != other.ndim:
        return None
    changed = [axis for axis in range(batch.ndim) if batch.shape[axis] != other.shape[axis]]
    return changed[0] if len(changed) == 1 and (batch.shape[changed[0]], other.shape[changed[0]]) == sizes else None
