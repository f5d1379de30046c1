"""Two declared shapes that hold the same values: with the channels last, or with an axis of 1 more or less."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from onnxparity.tensors.values import Dim, Spec, Value, agreement

_NUMPY = {"Squeeze": "squeeze", "Transpose": "transpose", "Unsqueeze": "expand_dims"}


@dataclass(frozen=True)
class Turn:
    """The ONNX operator that makes one layout from the other."""

    op: str
    axes: Sequence[int]

    def inverse(self) -> "Turn":
        if self.op == "Transpose":
            return Turn(self.op, np.argsort(self.axes).tolist())
        return Turn("Squeeze" if self.op == "Unsqueeze" else "Unsqueeze", self.axes)


def turned(value: Value, turns: Sequence[Turn]) -> Value:
    """Apply the turns to an array. One that they do not fit stays as it is, and so shows that its shape differs."""
    try:
        return reduce(lambda array, turn: getattr(np, _NUMPY[turn.op])(array, tuple(turn.axes)), turns, value)
    except ValueError:
        return value


def as_code(array: str, turns: Sequence[Turn]) -> str:
    """Write the expression that applies the turns to that of an array."""
    return reduce(lambda code, turn: f"np.{_NUMPY[turn.op]}({code}, {tuple(turn.axes)})", turns, array)


def turned_shape(shape: Sequence[Dim], turn: Turn) -> tuple[Dim, ...]:
    if turn.op == "Transpose":
        return tuple(shape[axis] for axis in turn.axes)
    at = turn.axes[0]
    return (*shape[:at], 1, *shape[at:]) if turn.op == "Unsqueeze" else (*shape[:at], *shape[at + 1 :])


def turns_between(source: Sequence[int], target: Sequence[int], *, moves_channels: bool) -> list[tuple[Turn, ...]]:
    """List the ways to give an array another shape, by moving its channels and by adding or dropping axes of 1."""
    found: dict[tuple[int, ...], tuple[Turn, ...]] = {}
    for order in (None, *(_channel_orders(len(source)) if moves_channels else ())):
        axes = order or range(len(source))
        long_axes = tuple(axis for axis in axes if source[axis] != 1)
        if [source[axis] for axis in long_axes] == [size for size in target if size != 1]:
            moved = (Turn("Transpose", order),) if order else ()
            found.setdefault(long_axes, (*moved, *_ones_between([source[axis] for axis in axes], target)))
    return list(found.values())


def _ones_between(source: Sequence[int], target: Sequence[int]) -> list[Turn]:
    """Add and drop axes of 1, and keep those that both shapes have at their start: they may be a batch of one."""
    shape, turns, at = list(source), [], 0
    while shape != list(target):
        if shape[at : at + 1] == list(target[at : at + 1]):
            at += 1
        elif shape[at : at + 1] == [1]:
            turns.append(Turn("Squeeze", [at]))
            del shape[at]
        else:
            turns.append(Turn("Unsqueeze", [at]))
            shape.insert(at, 1)
    return turns


def _channel_orders(rank: int) -> list[list[int]]:
    """Give the orders of axes that put the channels last, and first."""
    orders = [[0, *range(2, rank), 1], [0, rank - 1, *range(1, rank - 1)]]
    return orders[: max(rank - 2, 0)]


def turn_between(source: Spec, target: Spec) -> Turn | None:
    """Find how a value of one shape gets the other; None if it needs no turn, or if none fits."""
    ours, theirs = source.shape, target.shape
    if ours is None or theirs is None or not source.kind == target.kind == "tensor":
        return None
    if abs(len(ours) - len(theirs)) == 1:
        op, longer, shorter = ("Squeeze", ours, theirs) if len(ours) > len(theirs) else ("Unsqueeze", theirs, ours)
        ones = (axis for axis, dim in enumerate(longer) if dim == 1)
        return next((Turn(op, [at]) for at in ones if agreement(longer[:at] + longer[at + 1 :], shorter) >= 0), None)
    orders = _channel_orders(len(ours))
    scores = [agreement([ours[axis] for axis in order], theirs) for order in orders]
    # Dynamic axes fit anything, so it takes a fixed size, such as that of the channels, to tell.
    is_better = max(scores, default=0) > max(agreement(ours, theirs), 0)
    return Turn("Transpose", orders[scores.index(max(scores))]) if is_better else None
