"""The tasks, the metrics of each on one output and one sample, and what the user wants measured."""

import ast
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.evidence.metrics.audio import spectral_distance
from onnxparity.evidence.metrics.orders import ndcg, peak_distances
from onnxparity.findings import BoxLayout, Requirement, Task
from onnxparity.options import Options, several
from onnxparity.policy import FEW_ROWS, HEATMAP_SIZE, OTHER_UNITS
from onnxparity.scripts import SCRIPT, load_function
from onnxparity.sides.folder import Folder
from onnxparity.sides.side import Side
from onnxparity.tensors.detections import Detections, Thresholds, could_hold_boxes
from onnxparity.tensors.distance import is_padding
from onnxparity.tensors.files import read_samples, read_text
from onnxparity.tensors.values import Array, Values, is_float, is_integer, precise
from onnxparity.verdict.record import ERRORS, RATIOS, SHARES
from onnxparity.wording import listing

Sums = dict[str, tuple[float, int]]
"""For each metric a total, and how many things it is over. A name with a slash is of one part of a metric."""

_VOCABULARY = 32
"""The fewest scores at a position that are taken for a vocabulary. Token classifiers have fewer labels."""
_MOST_FLAGS = 256
"""Up to this many columns of flags are counted apart. More are positions."""
_NEAR = 0.25
"""Of their spread, by which whole numbers may be off. That is half of a quantized output's ceiling."""
_WAVEFORM = 1024
"""The fewest values that are taken for sound: one window of its spectrum."""
_MOST_COORDINATES, _MOST_COLOURS = 3, 4
_BUILT_IN = (*SHARES, *ERRORS, *RATIOS)
_PERFECT = dict.fromkeys(ERRORS, 0) | {name: 1 for name in SHARES if name not in ("accuracy", "reference_accuracy")}
_MARGIN = 0.1
"""Of the way from a bound to a perfect score. A model that only just meets a bound misses it on half of new data."""


@dataclass(frozen=True)
class Answers:
    """Both sides' outputs on one sample."""

    reference: dict[str, Array]
    candidate: dict[str, Array]
    sample: Values
    padding: Array | None
    output: str
    """The one that is measured."""
    layout: BoxLayout | None = None
    are_probabilities: bool = False
    thresholds: Thresholds = field(default_factory=Thresholds)
    scores: Array | None = None
    """For labels, the reference's scores that they were picked from, with a row for each."""
    names: Array | None = None
    """The label of each column of those scores, where that is not its number."""

    def columns(self, labels: Array) -> Array:
        """Give the column of the scores that each label stands for; -1 for one that has none."""
        if self.names is None:
            return labels
        columns = {name: column for column, name in enumerate(self.names.tolist())}
        return np.array([columns.get(each, -1) for each in labels.tolist()], np.int64)

    @property
    def pair(self) -> tuple[Array, Array]:
        return self.reference[self.output], self.candidate[self.output]

    def rows(self) -> tuple[Array, Array]:
        """Give each side's vectors along the last axis, without those of padding."""
        arrays = [without_unit_axes(array) for array in self.pair]
        kept = np.broadcast_to(~is_padding(arrays[0].shape[:-1], self.padding), arrays[0].shape[:-1])
        return precise(arrays[0][kept]), precise(arrays[1][kept])


def without_unit_axes(array: Array) -> Array:
    """Drop the two axes of size 1 that a network which ends in pooling leaves."""
    return array[..., 0, 0] if array.shape[2:] == (1, 1) else array


def lies_in_0_to_1(array: Array) -> bool:
    return bool(((array >= 0) & (array <= 1)).all())


def class_axis(array: Array) -> int:
    """Give the axis of a map's classes, which is the shorter of those that can hold them."""
    return 1 if array.shape[1] <= array.shape[-1] else -1


def _scores(answers: Answers) -> tuple[Array, Array]:
    """Give each side's scores, with a row for each choice and a column for each class."""
    ours, theirs = answers.pair
    if ours.ndim and without_unit_axes(ours).shape[-1] > 1:
        return answers.rows()
    # A probability or a logit, of two classes.
    is_probability = lies_in_0_to_1(ours)
    first, second = (precise(each).ravel() for each in (ours, theirs))
    first, second = (np.stack([1 - each if is_probability else 0 * each, each], -1) for each in (first, second))
    return first, second


def classes(answers: Answers) -> tuple[Array, Array]:
    """Give the class that each side picks in each row; -1 where the candidate has a NaN."""
    ours, theirs = answers.pair
    if not is_float(ours.dtype):
        return ours.astype(np.int64).ravel(), theirs.astype(np.int64).ravel()
    ours, theirs = _scores(answers)
    return ours.argmax(-1), np.where(np.isnan(theirs).any(-1) & ~np.isnan(ours).any(-1), -1, theirs.argmax(-1))


def _classify(answers: Answers) -> Sums:
    ours, theirs = classes(answers)
    scores = _scores(answers)[0] if is_float(answers.pair[0].dtype) else answers.scores
    if scores is None:  # so each of the reference's labels counts as certain
        best, kept = np.ones(len(ours)), (ours == theirs).astype(float)
    else:
        rows, right, picked = np.arange(len(scores)), answers.columns(ours), answers.columns(theirs)
        is_class = (picked >= 0) & (picked < scores.shape[1])
        chances = _probabilities(scores, are_probabilities=answers.are_probabilities)
        best, kept = chances[rows, right], np.where(is_class, chances[rows, picked * is_class], 0)
        if answers.are_probabilities and not np.allclose(scores.sum(-1), 1, 0, 0.01):
            best, kept = (np.concatenate(each) for each in zip((best, kept), _tags(*_scores(answers)), strict=True))
    parts = {"best": best, "lost": best - kept, "squared": np.square(best - kept)}
    sums: Sums = {f"expected_accuracy/{name}": (each.sum(), len(each)) for name, each in parts.items()}
    return {"top1": (np.sum(ours == theirs), len(ours))} | sums


def _tags(ours: Array, theirs: Array) -> tuple[Array, Array]:
    """Give the reference's probability of each side's yes or no, for each tag that either side sets."""
    is_set = (ours > 0.5) | (theirs > 0.5)
    ours, theirs = ours[is_set], theirs[is_set]
    return np.maximum(ours, 1 - ours), np.where(theirs > 0.5, ours, 1 - ours)


def _probabilities(scores: Array, *, are_probabilities: bool) -> Array:
    if not (are_probabilities or (lies_in_0_to_1(scores) and np.allclose(scores.sum(-1), 1, 0, 0.01))):
        scores = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        scores /= scores.sum(-1, keepdims=True)
    return np.nan_to_num(scores)


def _embed(answers: Answers) -> Sums:
    ours, theirs = answers.rows()
    lengths = np.linalg.norm(ours, axis=-1) * np.linalg.norm(theirs, axis=-1)
    cosines = np.where(lengths == 0, (ours == theirs).all(-1), (ours * theirs).sum(-1) / lengths)
    return {"cosine": (cosines.sum(), len(cosines))}


def _detect(answers: Answers) -> Sums:
    form = replace(Detections.of(answers.reference, answers.output, answers.layout), thresholds=answers.thresholds)
    counts = form.matched(answers.reference, answers.candidate)
    return {f"matched/{kind}" if kind else "matched": each for kind, each in counts.items()}


def _segment(answers: Answers) -> Sums:
    """Give each class's intersection and union, which are added up over the samples before they are divided."""
    ours, theirs = answers.pair
    if is_float(ours.dtype):
        if ours.ndim > 3 and ours.shape[axis := class_axis(ours)] > 1:
            ours, theirs = ours.argmax(axis), theirs.argmax(axis)
        else:
            edge = 0.5 if lies_in_0_to_1(ours) else 0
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
    tokens = tokens_of(answers.sample)
    if tokens is not None and tokens.shape == shape[:-1] and tokens.min() >= 0 and tokens.max() < shape[-1]:
        kept = np.broadcast_to(~is_padding(shape[:-1], answers.padding), tokens.shape)
        has_next = np.pad(kept[:, 1:], ((0, 0), (0, 1)))[kept]
        following = np.roll(tokens, -1, axis=1)[kept][has_next]
        sums["perplexity_ratio"] = (np.sum(ours[has_next, following] - theirs[has_next, following]), len(following))
    return sums


def tokens_of(sample: Values) -> Array | None:
    names = [name for name in ("decoder_input_ids", "input_ids", "tokens") if name in sample]
    tokens = sample[names[0]] if names else None
    return tokens if isinstance(tokens, np.ndarray) and is_integer(tokens.dtype) and tokens.ndim == 2 else None


def _audio(answers: Answers) -> Sums:
    ours, theirs = (precise(each).reshape(-1, each.shape[-1]) for each in answers.pair)
    distances = [spectral_distance(one, other) for one, other in zip(ours, theirs, strict=False)]
    ratio = theirs.shape[-1] / ours.shape[-1]
    return {"spectral_distance": (sum(distances), len(distances)), "length_ratio": (ratio, 1)}


def _rerank(answers: Answers) -> Sums:
    """Score one query, whose documents are the sample's rows. Of two columns, the second is the logit of a match."""
    columns = (precise(each).reshape(len(each), -1) for each in answers.pair)
    ours, theirs = (each[:, 1] - each[:, 0] if each.shape[1] == 2 else each[:, 0] for each in columns)
    if len(ours) < 2:
        return {}
    is_best = ours[theirs == theirs.max()] == ours.max()
    return {"top1": (is_best.size > 0 and is_best.all(), 1), "ndcg": (ndcg(ours, theirs), 1)}


def _keypoints(answers: Answers) -> Sums:
    """Measure coordinates, heatmaps, or the maps of one axis that SimCC gives."""
    ours, theirs = map(precise, answers.pair)
    if ours.shape[-1] <= _MOST_COORDINATES:  # a third column is a score or a depth, in other units
        distances = np.linalg.norm((theirs - ours)[..., :2], axis=-1)
        pixel = np.ptp(np.nan_to_num(ours[..., :2])) / HEATMAP_SIZE
        return {"peak_distance": (distances.sum(), distances.size), "peak_distance/unit": (pixel, 1)}
    pictures = [each for each in answers.sample.values() if np.ndim(each) == 4]
    if ours.ndim == 3:
        ours, theirs = ours[:, :, None], theirs[:, :, None]
    elif pictures and pictures[0].shape[-1] <= _MOST_COLOURS < pictures[0].shape[1]:  # channels come last
        ours, theirs = np.moveaxis(ours, -1, 1), np.moveaxis(theirs, -1, 1)
    distances = peak_distances(ours, theirs)
    return {"peak_distance": (distances.sum(), distances.size)}


def _holds_a_score_for_each(array: Array) -> bool:
    return is_float(array.dtype) and array.ndim > 0 and array.shape[1:] in ((), (1,), (2,))


def _regress(answers: Answers) -> Sums:
    """Count what stays of flags, indices or counts. Floats are left to their ceiling."""
    ours, theirs = (each.reshape(-1, each.shape[-1] if each.ndim > 1 else 1) for each in answers.pair)
    if is_float(ours.dtype):
        return {}
    if lies_in_0_to_1(ours) and lies_in_0_to_1(theirs):
        # Flags, of which a column's rarer value may be all that matters.
        states = [(value, ours == value, theirs == value) for value in (False, True)]
        counts = [(value, (one & other).sum(0), (one | other).sum(0)) for value, one, other in states]
        columns = range(ours.shape[1]) if ours.shape[1] <= _MOST_FLAGS else [slice(None)]
        return {
            f"kept/{value} {at}": (both[at].sum(), either[at].sum()) for value, both, either in counts for at in columns
        }
    sizes = precise(ours).std(0)
    is_table = ours.shape[1] <= _MOST_FLAGS and len(ours) >= FEW_ROWS
    whole = max(sizes.max(initial=0), precise(ours).std())  # which the columns' offsets may make up
    if is_table and (sizes > 0).any() and whole > OTHER_UNITS * sizes[sizes > 0].min():
        kept = (np.abs(precise(theirs) - precise(ours)) <= _NEAR * sizes).sum(0)
        return {f"kept/column {column}": (each, len(ours)) for column, each in enumerate(kept)}
    # An index may move within its row, and a count or a pixel may be a little off.
    is_kept = np.abs(precise(theirs) - precise(ours)) <= _NEAR * precise(ours).std()
    first = is_kept[:, :1].sum(), is_kept[:, :1].size  # of a ranking, that may be all that is read
    for row in np.flatnonzero(~is_kept.all(1)):
        if len(np.unique(ours[row])) == ours.shape[1]:
            is_kept[row] |= np.isin(ours[row], theirs[row])
    return {"kept/all": (is_kept.sum(), is_kept.size), "kept/first": first}


@dataclass(frozen=True)
class Kind:
    """One task."""

    metrics: tuple[str, ...]
    measure: Callable[[Answers], Sums]
    fits: Callable[[Array], bool]
    """Says whether an array could be its output."""
    named: str
    """What such an output's name usually holds."""
    needs_one_shape: bool = True
    is_guessed: bool = True
    """False for a task that only the user can tell."""


def _has_floats(*ranks: int, width: int = 0) -> Callable[[Array], bool]:
    return lambda array: is_float(array.dtype) and array.ndim in ranks and array.shape[-1] >= width


TASKS: dict[Task, Kind] = {
    "generate": Kind(
        ("kl", "top1", "expected_accuracy", "perplexity_ratio", "same_tokens"),
        _generate,
        _has_floats(3, width=_VOCABULARY),
        "logit",
    ),
    "detect": Kind(("matched", "worst_matched"), _detect, could_hold_boxes, "box|detect|dets", needs_one_shape=False),
    "audio": Kind(
        ("spectral_distance", "length_ratio"),
        _audio,
        _has_floats(1, 2, 3, 4, width=_WAVEFORM),
        "audio|wav|speech",
        needs_one_shape=False,
    ),
    "segment": Kind(
        ("iou", "worst_iou"), _segment, lambda array: array.ndim >= 3 and min(array.shape[2:]) > 1, "seg|mask|logit"
    ),
    "classify": Kind(
        ("top1", "expected_accuracy", "accuracy", "reference_accuracy"),
        _classify,
        lambda array: without_unit_axes(array).ndim <= 3,
        "logit|prob|score|class|label",
    ),
    "embed": Kind(("cosine", "neighbours"), _embed, _has_floats(1, 2, 3, 4, width=2), "hidden|embed|pool|feat"),
    "regress": Kind(("max_error", "kept"), _regress, lambda _: True, "regress|forecast|estimate|variable|offset|coord"),
    "rerank": Kind(("ndcg", "top1"), _rerank, _holds_a_score_for_each, "logit|score", is_guessed=False),
    "keypoints": Kind(
        ("peak_distance",), _keypoints, _has_floats(3, 4, width=2), "heat|point|kpt|pose|landmark", is_guessed=False
    ),
}
"""In the order in which they are guessed from an output's name."""


@dataclass(frozen=True)
class Scoring:
    task: Task | None = None
    boxes: BoxLayout | None = None
    labels: Array | None = None
    requirements: list[Requirement] = field(default_factory=list)
    metrics: dict[str, Callable[..., Any]] = field(default_factory=dict)
    """The user's own."""
    skips_caches: bool = False
    """Whether later steps are decoded, in whose logits the caches show."""
    thresholds: Thresholds = field(default_factory=Thresholds)
    class_names: Mapping[int, str] = field(default_factory=dict)
    """The user's."""
    stated_class_names: Callable[[], Mapping[int, str]] = dict
    """Looks for the model's own, which may mean reading its folder."""

    @classmethod
    def of(cls, options: Options) -> "Scoring":
        """Read the options, and the files that they name."""
        for name, value, kind in (("task", options.task, Task), ("boxes", options.boxes, BoxLayout)):
            if value not in (None, *get_args(kind)):
                raise UsageError(f"{name} takes {listing(get_args(kind), 12, last='or')}, not {value!r}")
        metrics: dict[str, Callable[..., Any]] = {}
        for name, function in map(_metric, several(options.metric)):
            if name in (*metrics, *_BUILT_IN):
                raise UsageError(f"there is a metric {name} already: give your function another name")
            metrics[name] = function
        requirements = [_requirement(text, [*_BUILT_IN, *metrics]) for text in several(options.require)]
        if options.labels is None and any(each.metric in ("accuracy", "reference_accuracy") for each in requirements):
            raise UsageError("accuracy is measured against labels: pass them with --labels")
        labels = None if options.labels is None else _labels(options.labels)
        if not all(each is None or 0 <= each <= 1 for each in (options.confidence, options.iou)):
            raise UsageError("--confidence and --iou should lie between 0 and 1")
        thresholds = Thresholds(options.confidence, options.iou)
        names = () if options.classes is None else options.classes
        names = read_text(Path(names)).rstrip().splitlines() if isinstance(names, str | os.PathLike) else names
        named = dict(enumerate(str(each).strip() for each in names))
        return cls(options.task, options.boxes, labels, requirements, metrics, False, thresholds, named)

    @property
    def is_asked(self) -> bool:
        return bool(self.task or self.needed or self.requirements or self.metrics) or self.labels is not None

    def stricter(self) -> "Scoring":
        """Give this with a margin on each bound that has a perfect score to move toward."""
        moved = [
            replace(each, bound=each.bound + _MARGIN * (_PERFECT.get(each.metric, each.bound) - each.bound))
            for each in self.requirements
        ]
        return replace(self, requirements=moved)

    @property
    def needed(self) -> list[str]:
        """The tasks' metrics that the options call for."""
        needed = [each.metric for each in self.requirements]
        if self.labels is not None:
            needed.insert(0, "accuracy")
        if self.boxes or self.thresholds != Thresholds():
            needed.insert(0, "matched")
        return [name for name in dict.fromkeys(needed) if any(name in kind.metrics for kind in TASKS.values())]


def class_names_of(sides: Iterable[Side]) -> dict[int, str]:
    """Find the classes' names: an estimator's, a ZipMap's, those of Transformers' config.json, or Ultralytics' own."""
    for side in sides:
        if listed := (side.classifier and side.classifier.classes) or (side.onnx and side.onnx.classes):
            return dict(enumerate(map(str, listed)))
        stated = side.onnx.model.metadata if side.onnx else {}
        # The names are only shown, so what cannot be read is done without.
        with suppress(UsageError, ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            folder = side.folder or (Folder.around(side.files[0]) if side.onnx else None)
            names = (
                ast.literal_eval(stated["names"]) if "names" in stated else folder and folder.settings.get("id2label")
            )
            if isinstance(names, dict):
                return {int(number): str(name) for number, name in names.items()}
    return {}


def _requirement(text: str, metrics: Iterable[str]) -> Requirement:
    match = re.fullmatch(r"\s*([\w-]+?)\s*([<>]=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(%?)\s*", text)
    if not match:
        raise UsageError(f"--require {text} should look like 'top1>=0.99', in quotes, or the shell takes the > away")
    metric, operator = match[1], match[2]
    if metric not in metrics:
        raise UsageError(f"there is no metric {metric}, only {listing(metrics, 30)}")
    bound = float(match[3]) / (100 if match[4] else 1)
    if metric in SHARES and bound > 1:
        raise UsageError(f"{metric} is at most 1: write {match[3]}% or {bound / 100:g}")
    facing = ">" if metric in SHARES else "<" if metric in (*ERRORS, "perplexity_ratio") else operator[0]
    if operator[0] != facing:
        raise UsageError(f"--require {text} faces the wrong way, and a ruined model would meet it: write {facing}=")
    return Requirement(metric, cast(Any, operator), bound)


def _metric(given: Any) -> tuple[str, Callable[..., Any]]:
    if callable(given):
        return getattr(given, "__name__", type(given).__name__), given
    if not (script := SCRIPT.fullmatch(os.fspath(given))) or not script[2]:
        raise UsageError(f"--metric {given} should look like file.py:function")
    return script[2], load_function(Path(script[1]), script[2])


def _labels(given: Any) -> Array:
    """Read a class for each row, from an array, a .npy file, or text with one on each line."""
    if not isinstance(given, str | os.PathLike):
        labels = np.asarray(given)
    elif (path := Path(given)).suffix.lower() == ".npy":
        (labels,) = read_samples(path)[0].values()
    else:
        lines = read_text(path, save_as="that, or as .npy").strip().splitlines()
        labels = np.empty(len(lines))
        for index, line in enumerate(lines):
            try:
                labels[index] = float(line)
            except ValueError:
                raise UsageError(f"line {index + 1} of {path} should be the number of a class, not {line!r}") from None
    is_whole = is_integer(labels.dtype) or (is_float(labels.dtype) and (labels % 1 == 0).all())
    if not (is_whole or labels.dtype == bool):
        raise UsageError("the labels should be whole numbers: the position of each row's class")
    return labels.astype(np.int64).ravel()
