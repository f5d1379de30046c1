"""What the user wants measured: the task, the labels, their own metrics, and what they require."""

import math
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.findings import BoxLayout, Measured, Requirement, Task
from onnxparity.options import Options, several
from onnxparity.quality.tasks import TASKS, Answers, classes, guesses, main_output
from onnxparity.scripts import SCRIPT, load_function, users_error
from onnxparity.tensors.detections import Detections
from onnxparity.tensors.read import read_samples, read_text
from onnxparity.tensors.spread import signals_of
from onnxparity.tensors.values import Array, Values, flatten, is_float, is_integer
from onnxparity.wording import listing

_BUILT_IN = (*dict.fromkeys(name for kind in TASKS.values() for name in kind.metrics), "error_to_spread")
_AT_MOST_ONE = ("top1", "matched", "iou", "cosine", "same_tokens")
_ERRORS = ("kl", "max_error", "error_to_spread", "spectral_distance")
_PERFECT = dict.fromkeys(_AT_MOST_ONE, 1) | dict.fromkeys(_ERRORS, 0)
_MARGIN = 0.1
"""Of the way from a bound to a perfect score. A model that only just meets a bound misses it on half of new data."""


@dataclass(frozen=True)
class Criteria:
    task: Task | None = None
    boxes: BoxLayout | None = None
    labels: Array | None = None
    requirements: list[Requirement] = field(default_factory=list)
    metrics: dict[str, Callable[..., Any]] = field(default_factory=dict)
    """The user's own."""

    @classmethod
    def of(cls, options: Options) -> "Criteria":
        """Read the options, and the files that they name."""
        for name, value, kind in (("task", options.task, Task), ("boxes", options.boxes, BoxLayout)):
            if value not in (None, *get_args(kind)):
                raise UsageError(f"{name} takes {listing(get_args(kind), 10, last='or')}, not {value!r}")
        metrics: dict[str, Callable[..., Any]] = {}
        for name, function in map(_metric, several(options.metric)):
            if name in (*metrics, *_BUILT_IN):
                raise UsageError(f"there is a metric {name} already: give your function another name")
            metrics[name] = function
        requirements = [_requirement(text, [*_BUILT_IN, *metrics]) for text in several(options.require)]
        if options.labels is None and any("accuracy" in each.metric for each in requirements):
            raise UsageError("accuracy is measured against labels: pass them with --labels")
        labels = None if options.labels is None else _labels(options.labels)
        criteria = cls(options.task, options.boxes, labels, requirements, metrics)
        if not criteria._possible_tasks():
            has = f"the task {options.task} does not have" if options.task else "no task has"
            raise UsageError(f"{has} {listing(criteria._needed())}")
        return criteria

    @property
    def is_asked(self) -> bool:
        return bool(self.task or self.boxes or self.requirements or self.metrics) or self.labels is not None

    def stricter(self) -> "Criteria":
        """Give the criteria with a margin on each bound that has a perfect score to move toward."""
        moved = [
            replace(each, bound=each.bound + _MARGIN * (_PERFECT.get(each.metric, each.bound) - each.bound))
            for each in self.requirements
        ]
        return replace(self, requirements=moved)

    def _needed(self) -> list[str]:
        """List the tasks' metrics that the options call for."""
        implied = ["accuracy"] * (self.labels is not None) + ["matched"] * bool(self.boxes)
        required = (each.metric for each in self.requirements if each.metric in _BUILT_IN[:-1])
        return list(dict.fromkeys([*implied, *required]))

    def _possible_tasks(self) -> list[Task]:
        needed = set(self._needed())
        return [task for task, kind in TASKS.items() if self.task in (None, task) and needed <= set(kind.metrics)]

    def measure(self, reference: Values, candidate: Values, sample: Values) -> Measured | None:
        """Measure one sample; None if the sides' main outputs cannot be compared."""
        expected, actual = flatten(reference), flatten(candidate)
        possible = self._possible_tasks()
        tasks = (task for task in chain(guesses(expected, sample), reversed(possible)) if task in possible)
        task, output = next(((task, name) for task in tasks if (name := main_output(task, expected))), (None, ""))
        if task is None:
            if self._needed() or self.task:
                raise UsageError(f"no output has the shape that the task {listing(possible, last='or')} needs")
            return None
        kind, ours, theirs = TASKS[task], expected[output], actual.get(output)
        if theirs is None or theirs.ndim != ours.ndim or (kind.needs_one_shape and theirs.shape != ours.shape):
            return None
        answers = Answers(expected, actual, sample, output, self.boxes)
        with np.errstate(all="ignore"):
            sums = kind.measure(answers) if ours.size or task == "detect" else {}
        sums |= {name: (self._own(name, reference, candidate, sample), 1) for name in self.metrics}
        kept = {name: (float(total) if math.isfinite(total) else None, int(n)) for name, (total, n) in sums.items()}
        if task == "detect":  # whose order means nothing
            form = Detections.of(expected, output, self.boxes)
            signals = signals_of(expected, form.reordered(expected, actual), sample)
            return Measured(task, output, kept, signals, box_layout=form.layout if ours.size else None)
        picked = zip(*(each.tolist() for each in classes(answers)), strict=True) if task == "classify" and sums else ()
        return Measured(task, output, kept, signals_of(expected, actual, sample), list(picked))

    def _own(self, name: str, *arguments: Values) -> float:
        """Call the user's metric on copies, so that it cannot change what is judged."""
        copies = ({key: np.array(array) for key, array in flatten(each).items()} for each in arguments)
        with users_error(f"the metric {name}"):
            value = self.metrics[name](*copies)
        try:
            return float(value)
        except (TypeError, ValueError):
            raise UsageError(f"the metric {name} should return one number, not {type(value).__name__}") from None


def _requirement(text: str, metrics: Iterable[str]) -> Requirement:
    match = re.fullmatch(r"\s*([\w-]+?)\s*([<>]=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(%?)\s*", text)
    if not match:
        raise UsageError(f"--require {text} should look like 'top1>=0.99', in quotes, or the shell takes the > away")
    if match[1] not in metrics:
        raise UsageError(f"there is no metric {match[1]}, only {listing(metrics, 20)}")
    bound = float(match[3]) / (100 if match[4] else 1)
    if match[1] in (*_AT_MOST_ONE, "accuracy") and bound > 1:
        raise UsageError(f"{match[1]} is at most 1: write {match[3]}% or {bound / 100:g}")
    return Requirement(match[1], cast(Any, match[2]), bound)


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
