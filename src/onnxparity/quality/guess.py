"""Telling each output's task from its name, its shape and the operator that makes it, and so what its channels are."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from onnxparity.findings import Task
from onnxparity.quality.audio import sounds_like_speech
from onnxparity.quality.tasks import TASKS, class_axis, lies_in_0_to_1, tokens_of, without_unit_axes
from onnxparity.tensors.channels import Units
from onnxparity.tensors.detections import Detections, looks_like_a_raw_head
from onnxparity.tensors.values import Array, Values, flatten, is_float

_VECTOR = 64
"""Embeddings are a multiple of this wide, which a number of classes seldom is."""
_FEW_COLUMNS = 16
"""An output with no more channels may be a regressor, whatever else it looks like. Of more, the worst is chance."""
MOST_COLUMNS = 64
"""Of an output that only looks like a regressor. Of more, some are quiet by chance."""
_MOST_ON_ANOTHER_AXIS = 256
"""Up to this length, the other axis that could hold the channels is looked at too. A longer one holds positions."""


@dataclass(frozen=True)
class Guess:
    """What an output is taken for."""

    task: Task
    is_sure: bool = True
    """False if only its shape speaks for the task, so that it may be a regressor."""
    are_probabilities: bool = False
    is_told: bool = False
    """Whether the user has set the task."""

    @property
    def metrics(self) -> tuple[str, ...]:
        return TASKS[self.task].metrics if self.is_sure else (*TASKS[self.task].metrics, "max_error")


def guesses(
    outputs: dict[str, Array], sample: Values, makers: Mapping[str, str], told: Task | None, needed: Collection[str]
) -> dict[str, Guess]:
    """Give each output a task, the main output first.

    `makers` has the operator that computes each. `told` is the user's task, and `needed` the metrics that they ask for.
    """
    tasks = {name: _guessed(name, array, sample, makers.get(name)) for name, array in outputs.items()}
    chosen = _for_a_task(told, tasks, outputs) if told else None
    if told and chosen:
        tasks[chosen] = told, True
    for metric in needed:
        if not any(metric in Guess(*each).metrics for each in tasks.values()):
            tasks |= _for_a_metric(metric, {name: each for name, each in tasks.items() if name != chosen}, outputs)
    # A detector's scores and classes have a row for each box, and are no classifier's.
    for boxes in [name for name, (task, _) in tasks.items() if task == "detect"][:1]:
        beside = Detections.of(outputs, boxes).with_a_row_each(outputs)
        # A table has no axis of anchors, so its rows of class scores are all answers.
        tables = [name for name in beside if outputs[name].ndim == outputs[boxes].ndim == 2]
        classified = [name for name in tables if tasks[name] == ("classify", True) and is_float(outputs[name].dtype)]
        tasks |= {name: ("regress", False) for name in beside if name not in (boxes, chosen, *classified)}

    def precedence(name: str) -> tuple[object, ...]:
        task, is_sure = tasks[name]
        is_needed = not set(needed).isdisjoint(TASKS[task].metrics)
        is_named = bool(re.search(TASKS[task].named, name, re.IGNORECASE))
        return name != chosen, not is_needed, not (is_sure and is_named), list(TASKS).index(task) * is_sure

    ordered = sorted(tasks, key=precedence)
    return {
        name: Guess(*tasks[name], _are_probabilities(name, outputs[name], makers.get(name)), name == chosen)
        for name in ordered
    }


def _guessed(name: str, array: Array, sample: Values, maker: str | None) -> tuple[Task, bool]:
    flat = without_unit_axes(array)
    if not is_float(array.dtype):
        is_label = maker == "ArgMax" or bool(re.search("class|label|seg|mask", name, re.IGNORECASE))
        return (
            ("segment" if TASKS["segment"].fits(array) else "classify" if flat.ndim <= 3 else "regress", True)
            if is_label
            else ("regress", False)
        )
    if _is_one_column(flat, sample):
        return "regress", True
    is_possible = {"generate": tokens_of(sample) is not None, "segment": array.ndim > 3, "embed": flat.ndim <= 3}
    for task, kind in TASKS.items():
        if re.search(kind.named, name, re.IGNORECASE) and kind.fits(array) and is_possible.get(task, True):
            # Regressors give scores too.
            is_any_score = task == "classify" and not re.search(kind.named, name.lower().replace("score", ""))
            return task, not is_any_score or _are_probabilities(name, array, maker)
    if TASKS["audio"].fits(flat) and sounds_like_speech(flat):
        return "audio", False
    if looks_like_a_raw_head(array):
        return "detect", True
    if (
        flat.ndim == 4
        and not re.search(TASKS["embed"].named, name, re.IGNORECASE)
        and _is_a_map_of_classes(flat, sample, maker)
    ):
        return "segment", False
    if flat.ndim <= 3 and maker in ("Softmax", "LogSoftmax"):
        return "classify", True
    if flat.ndim in (2, 3) and flat.shape[-1] % _VECTOR == 0:
        return "embed", False
    return "classify" if flat.ndim == 2 else "regress", False


def _is_one_column(array: Array, sample: Values) -> bool:
    """Say whether an array has one number for each row. A vector does if it is as long as the batch."""
    if array.ndim == 1:
        return len(array) == 1 or any(
            each.shape[:1] == array.shape and each.ndim > 1 for each in flatten(sample).values()
        )
    return array.ndim == 0 or (array.ndim <= 3 and array.shape[-1] == 1)


def _is_a_map_of_classes(array: Array, sample: Values, maker: str | None) -> bool:
    """Say whether a map has a picture's size, and other channels than that picture."""
    if not TASKS["segment"].fits(array):
        return False
    pictures = [each for each in flatten(sample).values() if each.ndim == 4 and each.shape != array.shape]
    is_dense = any(each.shape[2:] == array.shape[2:] or each.shape[1:3] == array.shape[1:3] for each in pictures)
    is_narrow = 1 < array.shape[class_axis(array)] <= _FEW_COLUMNS * 2
    return maker == "Softmax" or (is_dense and is_narrow and array.shape[class_axis(array)] != 3)


def main_output(task: Task, outputs: Mapping[str, Array]) -> str | None:
    """Choose the output that a task is about: the first with a fitting name, or else the first that fits."""
    fitting = [name for name, array in outputs.items() if TASKS[task].fits(array)]
    return min(fitting, key=lambda name: not re.search(TASKS[task].named, name, re.IGNORECASE), default=None)


def _for_a_task(task: Task, tasks: dict[str, tuple[Task, bool]], outputs: dict[str, Array]) -> str | None:
    """Find the output that the user's task is about. One that is surely of another task is the last choice."""
    alike = {name: outputs[name] for name, (guessed, _) in tasks.items() if guessed == task}
    open_to_it = {name: outputs[name] for name, (_, is_sure) in tasks.items() if not is_sure}
    return main_output(task, alike) or main_output(task, open_to_it) or main_output(task, outputs)


def _for_a_metric(
    metric: str, tasks: dict[str, tuple[Task, bool]], outputs: dict[str, Array]
) -> dict[str, tuple[Task, bool]]:
    """Find an output for a metric that no output's task has, among those whose task was only a guess.

    Labels say that an output holds classes, and any output has a largest error.
    """
    is_told = metric in ("accuracy", "max_error")
    open_to_it = {name: outputs[name] for name, (_, is_sure) in tasks.items() if is_told or not is_sure}
    for task in reversed(TASKS):
        if metric in TASKS[task].metrics and (name := main_output(task, open_to_it)):
            return {name: (task, metric == "accuracy")}
    return {}


def _are_probabilities(name: str, array: Array, maker: str | None) -> bool:
    is_said = maker in ("Sigmoid", "Softmax") or bool(re.search("prob|score|conf", name, re.IGNORECASE))
    if not (is_float(array.dtype) and array.ndim and array.size and lies_in_0_to_1(array)):
        return False
    return is_said or (array.shape[-1] > 1 and bool(np.allclose(array.sum(-1, dtype=float), 1, 0, 1e-3)))


def as_rows(array: Array, guess: Guess, sample: Values) -> tuple[tuple[int, ...], list[int]]:
    """Give an output's shape as one of rows and channels, and the axes that may hold the channels, likeliest first."""
    shape = without_unit_axes(array).shape
    if guess.task == "audio" or (len(shape) < 2 and _is_one_column(array, sample)):
        return (array.size, 1), [1]
    if len(shape) <= 2:
        return (1, *shape)[-2:], [1]
    if guess.task == "segment":
        return (shape, [class_axis(array)]) if len(shape) > 3 else ((array.size, 1), [1])
    if guess.task == "detect":
        return shape, [1 if Detections.of({"": array}, "").is_transposed else -1]
    if guess.task != "regress" and len(shape) == 3:
        return shape, [-1, 1] if guess.task != "generate" and 1 < shape[1] <= _MOST_ON_ANOTHER_AXIS else [-1]
    is_last = len(shape) == 3 or (shape[1] > shape[-1] != shape[-2])
    usual, other = (-1, 1) if is_last else (1, -1)
    return shape, [usual, other] if 1 < shape[other] <= _MOST_ON_ANOTHER_AXIS else [usual]


def units_of(guess: Guess, width: int, rank: int, *, is_usual_axis: bool, has_one_class: bool) -> Units:
    """Say which channels of an output are judged apart. `has_one_class` tells that the same one wins every row."""
    if guess.task == "regress" and guess.is_told and (is_usual_axis or width <= MOST_COLUMNS):
        return Units(are_apart=True)
    is_regressor = guess.task == "regress" and guess.is_sure and rank <= 3
    are_probabilities = not is_regressor and (guess.are_probabilities or guess.task == "detect")
    if not is_usual_axis:  # which may well hold positions, of which any one may be quiet
        is_apart = guess.task == "regress" and rank <= 3 and not are_probabilities and width <= _FEW_COLUMNS
        return Units(is_apart, are_probabilities, are_features=not (is_apart or is_regressor))
    if are_probabilities:
        return Units(are_probabilities=True)
    may_be_a_regressor = guess.task == "regress" or not guess.is_sure
    looks_like_one = has_one_class or (guess.task == "regress" and rank <= 3)
    if is_regressor or (may_be_a_regressor and width <= _FEW_COLUMNS) or (looks_like_one and width <= MOST_COLUMNS):
        return Units(are_apart=True)
    if guess.task == "embed" and width <= _FEW_COLUMNS and rank <= 3:  # so few features are a table's columns
        return Units()
    return Units(are_features=not may_be_a_regressor or guess.task == "embed" or (rank > 3 and not guess.is_sure))
