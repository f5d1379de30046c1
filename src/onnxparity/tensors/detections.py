"""Reading boxes and classes from a detector's outputs, and pairing them in any order."""

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.findings import BoxLayout
from onnxparity.tensors.values import Array, is_float, is_text, precise, widened

_SAME_OBJECT = 0.5
"""The intersection over union from which two boxes show one object, as in PASCAL VOC."""
_CONFIDENT = 0.25
"""The score from which a raw head's candidate is a detection. It is the default of the YOLO tools."""
_WIDEST_ROW = 7
"""A finished detection has a box, a score, a class and its picture's index. A wider row has a score for each class."""


@dataclass(frozen=True)
class Thresholds:
    """What an application does with a detector's boxes."""

    confidence: float | None = None
    iou: float | None = None
    """Of two boxes of one class that overlap more, it drops the one with the lower score."""


@dataclass(frozen=True)
class Detections:
    """Where a model keeps its detections. It is read from the reference's outputs, and then used for both sides."""

    output: str
    start: int
    """The column at which the box starts."""
    layout: BoxLayout
    is_raw: bool
    """Whether each row is only a candidate, with a score for each class after its box."""
    is_transposed: bool
    class_columns: list[int]
    class_output: str | None
    thresholds: Thresholds = field(default_factory=Thresholds)

    @classmethod
    def of(cls, outputs: dict[str, Array], name: str, layout: BoxLayout | None = None) -> "Detections":
        """Guess the form of the output `name`, which `could_hold_boxes`."""
        array = outputs[name]
        is_transposed = array.shape[-1] > max(array.shape[-2], _WIDEST_ROW) and array.shape[-2] > 4
        rows = precise(np.swapaxes(array, -1, -2) if is_transposed else array)
        width, rows = rows.shape[-1], rows.reshape(-1, rows.shape[-1])
        is_raw = is_transposed or width > _WIDEST_ROW
        is_whole = (rows == np.round(rows)).all(axis=0)
        starts = [start for start in (0, 1, width - 4) if start + 4 <= width and not is_whole[start : start + 4].any()]
        start = starts[0] if starts and not is_raw else 0
        columns = [each for each in range(width) if is_whole[each] and not start <= each < start + 4]
        has_corners = (rows[:, start + 2 : start + 4] >= rows[:, start : start + 2]).all()
        classes = (
            other
            for other, each in outputs.items()
            if other != name and each.shape[: array.ndim - 1] == array.shape[:-1] and not is_text(each.dtype)
            if _holds_classes(other, each, array.ndim)
        )
        layout = layout or ("xyxy" if has_corners else "cxcywh")
        return cls(name, start, layout, is_raw, is_transposed, columns, next(classes, None))

    def _pictures(self, outputs: dict[str, Array]) -> list[tuple[Array, Array, Array]]:
        """Give for each picture its rows' corners, their classes, and which of them are detections."""
        array = precise(outputs[self.output])
        array = np.swapaxes(array, -1, -2) if self.is_transposed else array
        first, second = array[..., self.start : self.start + 2], array[..., self.start + 2 : self.start + 4]
        low = first - second / 2 if self.layout == "cxcywh" else first
        high = second if self.layout == "xyxy" else low + second
        kept = np.asarray(~(high <= low).any(-1))  # a fixed number of rows is filled up with empty boxes
        if self.is_raw:
            classes = array[..., 4:].argmax(-1)[..., None]
        elif self.class_output is None:
            classes = array[..., self.class_columns]
        else:
            given = outputs[self.class_output]
            has_scores = given.ndim == array.ndim and given.shape[-1] > 1
            classes = (given.argmax(-1) if has_scores else given).reshape(*kept.shape, 1)
        corners = np.concatenate([low, high], -1)
        if self.is_raw or self.thresholds != Thresholds():
            scores, least = self._scores(outputs, array), self.thresholds.confidence
            kept &= scores >= (_CONFIDENT * self.is_raw if least is None else least)
            for index in np.ndindex(array.shape[:-2]) if self.thresholds.iou is not None else ():
                _suppress(corners[index], classes[index], scores[index], kept[index], self.thresholds.iou or 0)
        return [(corners[index], classes[index], kept[index]) for index in np.ndindex(array.shape[:-2])]

    def _scores(self, outputs: dict[str, Array], rows: Array) -> Array:
        """Give each box's score: its best class's, or the column or the output that holds one."""
        if self.is_raw:
            return rows[..., 4:].max(-1)
        taken = {*self.class_columns, *range(self.start, self.start + 4)}
        if others := [each for each in range(rows.shape[-1]) if each not in taken]:
            return rows[..., others[0]]
        for name in self.with_a_row_each(outputs):
            if re.search("score|conf|prob", name, re.IGNORECASE) and is_float(outputs[name].dtype):
                scores = precise(outputs[name])
                return scores.max(-1) if scores.ndim == rows.ndim else scores
        raise UsageError(f'--confidence and --iou need scores, and "{self.output}" has none beside its boxes')

    def matched(self, expected: dict[str, Array], actual: dict[str, Array]) -> dict[str, tuple[int, int]]:
        """Count the detections that pair one to one, and those of the side that has more.

        That is under "" for all of them, and again for each class and each size, of which each is twice the last.
        """
        from scipy.optimize import linear_sum_assignment

        matched, larger = Counter[str](), Counter[str]()
        for ours, theirs in zip(self._pictures(expected), self._pictures(actual), strict=False):
            (boxes, classes), (other_boxes, other_classes) = ((b[kept], c[kept]) for b, c, kept in (ours, theirs))
            can_pair = (_overlaps(boxes, other_boxes) >= _SAME_OBJECT) & (classes[:, None] == other_classes).all(-1)
            rows, columns = linear_sum_assignment(can_pair, maximize=True)
            is_paired = can_pair[rows, columns]
            # A pair counts under the reference's size, though its two boxes may lie on either side of a bound.
            paired = _kinds(boxes[rows[is_paired]], classes[rows[is_paired]])
            spurious = _kinds(*(np.delete(each, columns[is_paired], 0) for each in (other_boxes, other_classes)))
            matched += paired
            larger += _kinds(boxes, classes) | (paired + spurious)
        return {kind: (matched[kind], larger[kind]) for kind in ("", *larger)}

    def reordered(self, expected: dict[str, Array], actual: dict[str, Array]) -> dict[str, Array]:
        """Give `actual` with its detections in the order of `expected`, in each output that has a row for each."""
        from scipy.optimize import linear_sum_assignment

        shape = expected[self.output].shape
        if self.is_raw or actual[self.output].shape != shape:
            return actual
        orders = [
            linear_sum_assignment(_overlaps(ours[0], theirs[0]) + (ours[1][:, None] == theirs[1]).all(-1), True)[1]
            for ours, theirs in zip(self._pictures(expected), self._pictures(actual), strict=True)
        ]
        index = (*np.indices(shape[:-1])[:-1], np.reshape(orders, shape[:-1]).astype(np.intp))
        return actual | {name: actual[name][index] for name in self.with_a_row_each(actual)}

    def with_a_row_each(self, outputs: dict[str, Array]) -> list[str]:
        """List the outputs that have a row for each finished detection, such as their scores and their classes."""
        rows = outputs[self.output].shape[:-1]
        return [name for name, array in outputs.items() if array.shape[: len(rows)] == rows and not self.is_raw]

    def paired(self, expected: dict[str, Array], actual: dict[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
        """Give both sides' outputs with the rows of one object side by side, and without the objects of one side."""
        from scipy.optimize import linear_sum_assignment

        names = [name for name in self.with_a_row_each(expected) if name in self.with_a_row_each(actual)]
        pictures = expected[self.output].shape[:-2]
        if not names or actual[self.output].shape[:-2] != pictures:
            return expected, actual
        chosen = []
        for ours, theirs in zip(self._pictures(expected), self._pictures(actual), strict=True):
            overlaps = _overlaps(ours[0], theirs[0])
            # Rows that overlap nothing keep their places, as the empty boxes that fill a list do.
            rows, columns = linear_sum_assignment(overlaps + 1e-6 * np.eye(*overlaps.shape), maximize=True)
            is_kept = (overlaps[rows, columns] >= _SAME_OBJECT) | ~(ours[2][rows] | theirs[2][columns])
            chosen.append((rows[is_kept], columns[is_kept]))

        def picked(outputs: dict[str, Array], side: int) -> dict[str, Array]:
            places = list(zip(np.ndindex(pictures), chosen, strict=True))
            rows = {name: [outputs[name][index][each[side]] for index, each in places] for name in names}
            return outputs | {name: np.concatenate(each) for name, each in rows.items() if each}

        return picked(expected, 0), picked(actual, 1)


def _suppress(boxes: Array, classes: Array, scores: Array, kept: Array, most: float) -> None:
    """Take out of `kept` each box that a better one of its class overlaps by more than `most`."""
    waiting = np.flatnonzero(kept)[np.argsort(-scores[kept], kind="stable")]
    while len(waiting):
        best, rest = waiting[:1], waiting[1:]
        is_dropped = (_overlaps(boxes[best], boxes[rest])[0] > most) & (classes[rest] == classes[best]).all(-1)
        kept[rest[is_dropped]], waiting = False, rest[~is_dropped]


def _kinds(boxes: Array, classes: Array) -> Counter[str]:
    with np.errstate(all="ignore"):
        sizes = np.floor(np.log2((boxes[:, 2:] - boxes[:, :2]).prod(-1)) / 2)
    return Counter(
        [*[""] * len(boxes), *(f"class {each}" for each in classes.tolist()), *(f"size {each}" for each in sizes)]
    )


def looks_like_a_raw_head(array: Array) -> bool:
    """Say whether an array holds, for many anchors, a box in pixels and then scores."""
    if not (array.ndim == 3 and could_hold_boxes(array) and array.size):
        return False
    rows = widened(np.swapaxes(array, 1, 2) if array.shape[2] > array.shape[1] else array)
    boxes, scores = rows[..., :4], rows[..., 4:]
    # A quantized reference may round a score to just outside 0..1.
    has_scores = scores.size > 0 and scores.min() > -0.01 and scores.max() < 1.01
    return bool(has_scores and (boxes[..., 2:] >= 0).all() and (boxes.max((0, 1)) > 2).all())


def could_hold_boxes(array: Array) -> bool:
    return array.ndim in (2, 3) and is_float(array.dtype) and array.shape[-1] >= 4


def _overlaps(ours: Array, theirs: Array) -> Array:
    """Give the intersection over union of each pair of boxes."""
    sides = np.minimum(ours[:, None, 2:], theirs[:, 2:]) - np.maximum(ours[:, None, :2], theirs[:, :2])
    common = np.maximum(sides, 0).prod(-1)
    own, other = ((boxes[:, 2:] - boxes[:, :2]).prod(-1) for boxes in (ours, theirs))
    with np.errstate(all="ignore"):
        return np.nan_to_num(common / (own[:, None] + other - common), nan=0, posinf=0, neginf=0)


def _holds_classes(name: str, array: Array, rank: int) -> bool:
    """Say whether an output with a row for each box tells its class. One score for each box does not."""
    has_columns = array.ndim == rank and array.shape[-1] > 1
    named = "label|class|logit|score|conf|prob" if has_columns else "label|class|logit"
    return not is_float(array.dtype) or bool(re.search(named, name, re.IGNORECASE))
