"""Finding the padding of token ids by experiment, since a mask's name says neither that it is one nor which way."""

from functools import partial

import numpy as np

from onnxparity.once import kept
from onnxparity.sides.side import Run
from onnxparity.tensors.distance import plainly_close
from onnxparity.tensors.values import Array, Values, flatten, is_integer, is_text, precise

_FEWEST_TOKENS = 3
"""The experiment masks some positions in the middle, and watches those before and after them."""


def padding_of(run: Run) -> Array | None:
    """Mark the token positions of a run's sample that no other position depends on; None if there are none."""
    matrices = {name: each for name, each in flatten(run.sample).items() if each.ndim == 2 and each.size}
    tokens = {name: each for name, each in matrices.items() if is_integer(each.dtype) and each.max() > 1}
    for name, mask in matrices.items():
        if name not in run.sample or is_text(mask.dtype) or not ((mask == 0) | (mask == 1)).all():
            continue
        # A decoder's mask covers its cache too, and its tokens only the newest positions.
        fitting = [each for each in tokens.values() if len(each) == len(mask) and each.shape[1] <= mask.shape[1]]
        length = max((each.shape[1] for each in fitting), default=0)
        if length < _FEWEST_TOKENS or (mask[:, -length:] == mask[0, -1]).all():
            continue
        own = [each for each in tokens if each in run.sample and tokens[each].shape == (len(mask), length)]
        if (off := kept(run.side, f"padding by {name}", partial(_masking_value, run, name, own))) is not None:
            return np.asarray(mask[:, -length:] == off)
    return None


def _masking_value(run: Run, mask: str, tokens: list[str]) -> int | None:
    """Find the value of the mask that hides a token from the other positions, if just one of the two does."""
    hiding = [value for value in (0, 1) if tokens and _hides(run, mask, value, tokens)]
    return hiding[0] if len(hiding) == 1 else None


def _hides(run: Run, mask: str, value: int, tokens: list[str]) -> bool:
    """Put this value at some positions, change the tokens there, and say whether the others' outputs stay."""
    sample = _first_row(run, mask)
    shape = sample[tokens[0]].shape
    positions = np.arange(shape[1])
    is_masked = (positions >= 1) & (positions <= shape[1] // 2)
    masking = np.full_like(sample[mask], 1 - value)
    masking[:, -shape[1] :][:, is_masked] = value
    masked = sample | {mask: masking}
    others = {name: np.where(is_masked, _other_tokens(masked[name]), masked[name]) for name in tokens}
    runs = run.rerun(masked), run.rerun(masked | others)
    if any(each.failure for each in runs):
        return False
    before, after = (flatten(each.outputs) for each in runs)
    by_position = [name for name, each in before.items() if each.shape[:2] == shape == after[name].shape[:2]]

    def stays(name: str, at: Array) -> bool:
        return plainly_close(before[name][:, at], after[name][:, at])

    # Positions that do not read their own token either are to be predicted, as in infilling, and are no padding.
    unread = [name for name in by_position if stays(name, is_masked)]
    # Such a matrix of several values may also have one row for each text, and be as wide as the text by chance.
    is_pooled = any(before[name].ndim == 2 and np.ptp(precise(before[name][:, is_masked])) > 0 for name in unread)
    is_infilling = bool(by_position) and unread == by_position
    return all(stays(name, ~is_masked) for name in by_position) and not (is_infilling or is_pooled)


def _first_row(run: Run, mask: str) -> Values:
    """Cut the sample down to one row, which the experiment runs four times, if the side declares that it takes one."""
    shapes = [run.side.inputs[own].shape for own in run.inputs.values()]
    is_free = all(shape and not isinstance(shape[0], int) for shape in shapes)
    is_batched = all(np.shape(each)[:1] == run.sample[mask].shape[:1] for each in run.sample.values())
    return {name: each[:1] for name, each in run.sample.items()} if is_free and is_batched else run.sample


def _other_tokens(tokens: Array) -> Array:
    largest = tokens.max()
    return np.where(tokens == largest, largest - 1, largest).astype(tokens.dtype)
