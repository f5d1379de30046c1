"""The tasks: how each is told from a model's outputs, and its metrics on one sample."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from onnxparity.findings import BoxLayout, Task
from onnxparity.quality.audio import sounds_like_speech, spectral_distance
from onnxparity.tensors.detections import Detections, could_hold_boxes
from onnxparity.tensors.spread import padding
from onnxparity.tensors.values import Array, Values, is_float, is_integer, is_text, precise

Sums = dict[str, tuple[float, int]]
"""For each metric a total, and how many things it is over."""

_VOCABULARY = 32
"""The fewest scores at a position that are taken for a vocabulary. Token classifiers have fewer labels."""
_VECTOR = 64
"""Embeddings are a multiple of this wide, which a number of classes seldom is."""
_WAVEFORM = 1024
"""The fewest values that are taken for sound: one window of its spectrum."""


@dataclass(frozen=True)
class Answers:
    """Both sides' outputs on one sample."""

    reference: dict[str, Array]
    candidate: dict[str, Array]
    sample: Values
    output: str
    """The task's main one."""
    layout: BoxLayout | None = None

    @property
    def pair(self) -> tuple[Array, Array]:
        return self.reference[self.output], self.candidate[self.output]

    def rows(self) -> tuple[Array, Array]:
        """Give each side's vectors along the last axis, without those of padding."""
        arrays = [_without_unit_axes(array) for array in self.pair]
        is_off = padding(arrays[0].shape, self.sample)
        kept = np.broadcast_to(~is_off[..., 0] if is_off.ndim > 2 else True, arrays[0].shape[:-1])
        return precise(arrays[0][kept]), precise(arrays[1][kept])


def _without_unit_axes(array: Array) -> Array:
    """Drop the two axes of size 1 that a network which ends in pooling leaves."""
    return array[..., 0, 0] if array.shape[2:] == (1, 1) else array


def classes(answers: Answers) -> tuple[Array, Array]:
    """Give the class that each side picks in each row; -1 where the candidate has a NaN."""
    ours, theirs = answers.pair
    if not is_float(ours.dtype):
        return ours.astype(np.int64).ravel(), theirs.astype(np.int64).ravel()
    if ours.ndim == 0 or _without_unit_axes(ours).shape[-1] == 1:  # a probability or a logit, of two classes
        edge = 0.5 if ((ours >= 0) & (ours <= 1)).all() else 0
        ours, theirs = (np.stack([np.full(each.size, edge), precise(each).ravel()], -1) for each in (ours, theirs))
    else:
        ours, theirs = answers.rows()
    return ours.argmax(-1), np.where(np.isnan(theirs).any(-1) & ~np.isnan(ours).any(-1), -1, theirs.argmax(-1))


def _classify(answers: Answers) -> Sums:
    ours, theirs = classes(answers)
    return {"top1": (np.sum(ours == theirs), len(ours))}


def _embed(answers: Answers) -> Sums:
    ours, theirs = answers.rows()
    lengths = np.linalg.norm(ours, axis=-1) * np.linalg.norm(theirs, axis=-1)
    cosines = np.where(lengths == 0, (ours == theirs).all(-1), (ours * theirs).sum(-1) / lengths)
    return {"cosine": (cosines.sum(), len(cosines))}


def _detect(answers: Answers) -> Sums:
    form = Detections.of(answers.reference, answers.output, answers.layout)
    return {"matched": form.matched(answers.reference, answers.candidate)}


def _segment(answers: Answers) -> Sums:
    """Give each class's intersection and union, which are added up over the samples before they are divided."""
    ours, theirs = answers.pair
    if is_float(ours.dtype):
        # The classes lie along the shorter of the axes that can hold them.
        axis = 1 if ours.shape[1] <= ours.shape[-1] else -1
        if ours.ndim > 3 and ours.shape[axis] > 1:
            ours, theirs = ours.argmax(axis), theirs.argmax(axis)
        else:
            edge = 0.5 if ((ours >= 0) & (ours <= 1)).all() else 0
            ours, theirs = ours > edge, theirs > edge
    shown = ((int(each), ours == each, theirs == each) for each in np.union1d(ours, theirs))
    return {f"iou/{each}": (np.sum(one & other), np.sum(one | other)) for each, one, other in shown}


def _generate(answers: Answers) -> Sums:
    from scipy.special import log_softmax

    ours, theirs = (log_softmax(rows, axis=-1) for rows in answers.rows())
    divergence = np.where(np.isneginf(ours), 0, np.exp(ours) * (ours - theirs)).sum(-1)
    sums = {"kl": (divergence.sum(), len(ours)), "kl/squared": (np.square(divergence).sum(), len(ours))}
    sums |= _classify(answers)
    shape = answers.pair[0].shape
    tokens = _tokens(answers.sample)
    if tokens is not None and tokens.shape == shape[:-1] and tokens.min() >= 0 and tokens.max() < shape[-1]:
        kept = np.broadcast_to(~padding(shape[:-1], answers.sample), tokens.shape)
        has_next = np.pad(kept[:, 1:], ((0, 0), (0, 1)))[kept]
        following = np.roll(tokens, -1, axis=1)[kept][has_next]
        sums["perplexity_ratio"] = (np.sum(ours[has_next, following] - theirs[has_next, following]), len(following))
    return sums


def _tokens(sample: Values) -> Array | None:
    names = [name for name in ("decoder_input_ids", "input_ids", "tokens") if name in sample]
    tokens = sample[names[0]] if names else None
    return tokens if isinstance(tokens, np.ndarray) and is_integer(tokens.dtype) and tokens.ndim == 2 else None


def _audio(answers: Answers) -> Sums:
    ours, theirs = (precise(each).reshape(-1, each.shape[-1]) for each in answers.pair)
    distances = [spectral_distance(one, other) for one, other in zip(ours, theirs, strict=False)]
    ratio = theirs.shape[-1] / ours.shape[-1]
    return {"spectral_distance": (sum(distances), len(distances)), "length_ratio": (ratio, 1)}


def _regress(answers: Answers) -> Sums:
    ours, theirs = map(precise, answers.pair)
    agree = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs)) | padding(ours.shape, answers.sample)
    return {"max_error": (np.where(agree, 0, np.abs(theirs - ours)).max(initial=0), 1)}


@dataclass(frozen=True)
class Kind:
    """One task."""

    metrics: tuple[str, ...]
    measure: Callable[[Answers], Sums]
    fits: Callable[[Array], bool]
    """Says whether an array could be its main output."""
    named: str
    """What that output's name usually holds."""
    needs_one_shape: bool = True


def _has_floats(*ranks: int, width: int = 0) -> Callable[[Array], bool]:
    return lambda array: is_float(array.dtype) and array.ndim in ranks and array.shape[-1] >= width


TASKS: dict[Task, Kind] = {
    "generate": Kind(
        ("kl", "top1", "perplexity_ratio", "same_tokens"), _generate, _has_floats(3, width=_VOCABULARY), "logit"
    ),
    "detect": Kind(("matched",), _detect, could_hold_boxes, "box|detect|dets", needs_one_shape=False),
    "audio": Kind(
        ("spectral_distance", "length_ratio"),
        _audio,
        _has_floats(1, 2, 3, 4, width=_WAVEFORM),
        "audio|wav|speech",
        False,
    ),
    "segment": Kind(("iou",), _segment, lambda array: array.ndim >= 3 and min(array.shape[2:]) > 1, "seg|mask|logit"),
    "classify": Kind(
        ("top1", "accuracy", "reference_accuracy"),
        _classify,
        lambda array: _without_unit_axes(array).ndim <= 3,
        "logit|prob|score|class|label",
    ),
    "embed": Kind(("cosine",), _embed, _has_floats(1, 2, 3, 4, width=2), "hidden|embed|pool|feat"),
    "regress": Kind(("max_error",), _regress, lambda array: True, "^$"),
}
"""In the order in which they are guessed from the outputs' names."""


def main_output(task: Task, outputs: dict[str, Array]) -> str | None:
    """Choose the output that a task's metrics are of: the first with a fitting name, or else the first that fits."""
    fitting = [name for name, array in outputs.items() if _is_real(array) and TASKS[task].fits(array)]
    return min(fitting, key=lambda name: not re.search(TASKS[task].named, name, re.IGNORECASE), default=None)


def guesses(outputs: dict[str, Array], sample: Values) -> Iterator[Task]:
    """Yield the tasks that the outputs suggest, likeliest first: by their names, and then by their shapes."""
    for task, kind in TASKS.items():
        if (name := main_output(task, outputs)) and re.search(kind.named, name, re.IGNORECASE):
            is_text_model = _tokens(sample) is not None
            if not (task == "generate" and not is_text_model) and not (task == "segment" and outputs[name].ndim < 4):
                yield task
    first = _without_unit_axes(next(filter(_is_real, outputs.values()), np.zeros(())))
    if TASKS["audio"].fits(first) and sounds_like_speech(first):
        yield "audio"
    if is_float(first.dtype) and first.ndim in (2, 3) and first.shape[-1] > 1:
        if first.shape[-1] % _VECTOR == 0:
            yield "embed"
        elif first.ndim == 2:
            yield "classify"
    yield "regress"


def _is_real(array: Array) -> bool:
    return not is_text(array.dtype) and array.dtype.kind != "c"
