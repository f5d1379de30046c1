"""A tensor that a server serves in another shape than its model has."""

import math
from dataclasses import dataclass

from onnxparity.sides.serving.protocol import TensorInfo
from onnxparity.tensors.values import Dim

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Reshape:
    """A size of -1 is free. The free sizes of one shape are those of the other, in order."""

    served: Shape
    inner: Shape

    @classmethod
    def of(cls, info: TensorInfo, wanted: tuple[Dim, ...] | None, *, batches: bool) -> "Reshape | None":
        """What makes a served tensor fit the shape that the other side has for it; None if nothing should.

        Only a reshape that the server declares will do, or the axis of 1 that servers add to a scalar or a vector.
        """
        if wanted is not None and fits(info.shape, wanted):
            return None
        if info.reshape is not None:
            found = cls(info.shape, ((-1,) if batches else ()) + info.reshape)
        elif wanted is not None and len(wanted) < 2 and set(info.shape[len(wanted) :]) == {1}:
            found = cls(info.shape, info.shape[: len(wanted)])
        else:
            return None
        shapes = found.served, found.inner
        is_whole = len({(shape.count(-1), math.prod(shape)) for shape in shapes}) == 1
        return found if is_whole and (wanted is None or fits(found.inner, wanted)) else None

    def inward(self, shape: Shape) -> Shape:
        """The model's shape for a served one."""
        return _carried(shape, self.served, self.inner)

    def outward(self, shape: Shape) -> Shape:
        """The served shape for one of the model's."""
        return _carried(shape, self.inner, self.served)


def fits(shape: Shape, wanted: tuple[Dim, ...]) -> bool:
    sizes = [size if isinstance(size, int) else -1 for size in wanted]
    return len(shape) == len(sizes) and all(-1 in pair or pair[0] == pair[1] for pair in zip(shape, sizes, strict=True))


def _carried(shape: Shape, source: Shape, target: Shape) -> Shape:
    """A shape that breaks the declaration stays as it is, so that the fault shows."""
    if not fits(shape, source):
        return shape
    free = (size for size, declared in zip(shape, source, strict=True) if declared == -1)
    return tuple(next(free) if size == -1 else size for size in target)
