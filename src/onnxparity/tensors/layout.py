"""Two declared shapes that hold the same values: with the channels last, or with an axis of 1 more or less."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxparity.tensors.values import Dim, Spec


@dataclass(frozen=True)
class Turn:
    """The ONNX operator that makes one layout from the other."""

    op: str
    axes: Sequence[int]


def turn_between(source: Spec, target: Spec) -> Turn | None:
    """Find how a value of one shape gets the other; None if it needs no turn, or if none fits."""
    ours, theirs = source.shape, target.shape
    if ours is None or theirs is None or not source.kind == target.kind == "tensor":
        return None
    if abs(len(ours) - len(theirs)) == 1:
        op, longer, shorter = ("Squeeze", ours, theirs) if len(ours) > len(theirs) else ("Unsqueeze", theirs, ours)
        ones = (axis for axis, dim in enumerate(longer) if dim == 1)
        return next((Turn(op, [at]) for at in ones if agreement(longer[:at] + longer[at + 1 :], shorter) >= 0), None)
    rank = len(ours)
    orders = ([0, *range(2, rank), 1], [0, rank - 1, *range(1, rank - 1)]) if rank > 2 else ()
    scores = [agreement([ours[axis] for axis in order], theirs) for order in orders]
    # Dynamic axes fit anything, so it takes a fixed size, such as that of the channels, to tell.
    is_better = max(scores, default=0) > max(agreement(ours, theirs), 0)
    return Turn("Transpose", orders[scores.index(max(scores))]) if is_better else None


def agreement(first: Sequence[Dim], second: Sequence[Dim]) -> int:
    """Count the axes that two shapes fix at one size; -1 if no array has both shapes."""
    fixed = [(one, other) for one, other in zip(first, second, strict=False) if type(one) is type(other) is int]
    return len(fixed) if len(first) == len(second) and all(one == other for one, other in fixed) else -1
