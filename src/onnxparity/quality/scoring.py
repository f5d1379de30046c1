"""What the user wants measured: the task, the labels, their own metrics, and what they require."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.findings import BoxLayout, Requirement, Task
from onnxparity.options import Options, several
from onnxparity.quality.tasks import TASKS
from onnxparity.scripts import SCRIPT, load_function
from onnxparity.tensors.read import read_samples, read_text
from onnxparity.tensors.values import Array, is_float, is_integer
from onnxparity.verdict.criteria import ERRORS, RATIOS, SHARES
from onnxparity.wording import listing

_BUILT_IN = (*SHARES, *ERRORS, *RATIOS)
_PERFECT = dict.fromkeys(ERRORS, 0) | {name: 1 for name in SHARES if name not in ("accuracy", "reference_accuracy")}
_MARGIN = 0.1
"""Of the way from a bound to a perfect score. A model that only just meets a bound misses it on half of new data."""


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

    @classmethod
    def of(cls, options: Options) -> "Scoring":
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
        if options.labels is None and any(each.metric in ("accuracy", "reference_accuracy") for each in requirements):
            raise UsageError("accuracy is measured against labels: pass them with --labels")
        labels = None if options.labels is None else _labels(options.labels)
        return cls(options.task, options.boxes, labels, requirements, metrics)

    @property
    def is_asked(self) -> bool:
        return bool(self.task or self.boxes or self.requirements or self.metrics) or self.labels is not None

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
        if self.boxes:
            needed.insert(0, "matched")
        return [name for name in dict.fromkeys(needed) if any(name in kind.metrics for kind in TASKS.values())]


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
