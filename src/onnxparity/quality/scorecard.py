"""Quality over any number of samples: the metrics, their uncertainty, the requirements and the worst samples."""

import math
import operator
from collections import defaultdict
from dataclasses import replace

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.findings import Generated, Measured, Quality, WorstSample
from onnxparity.quality.criteria import Criteria
from onnxparity.signals import Signal
from onnxparity.tensors.values import Array
from onnxparity.wording import count

_SHARES = ("top1", "accuracy", "matched")
_TAIL = 0.025
"""On either side of an interval, which makes it the usual 95%."""
_MOST_WORST, _MOST_TEXTS = 6, 3
_HOLDS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


class Scorecard:
    """Running totals of the samples' measurements, which must be added in the samples' order."""

    def __init__(self, criteria: Criteria) -> None:
        self._criteria = criteria
        self._first: Measured | None = None
        self.samples = 0
        self.unmeasured = 0
        """The samples that could not be measured. After one, the labels no longer line up with the rows."""
        self.rows = 0
        self._sums: dict[str, tuple[float, int]] = defaultdict(lambda: (0.0, 0))
        self._means: dict[str, Signal] = defaultdict(Signal)
        """How each metric varies from sample to sample."""
        self.signals: dict[str, Signal] = defaultdict(Signal)
        self._worst: list[WorstSample] = []
        self._generated: list[Generated] = []

    def add(self, measured: Measured | None, name: str = "") -> None:
        first = self._first = self._first or measured
        if not (first and measured) or (first.task, first.output) != (measured.task, measured.output):
            self.unmeasured += 1
            return
        self._first = replace(first, box_layout=first.box_layout or measured.box_layout)
        self.samples += 1
        for metric, (part, number) in (measured.sums | self._accuracy(measured)).items():
            total, earlier = self._sums[metric]
            part = math.nan if part is None else part
            total = float(np.maximum(total, part)) if metric == "max_error" else total + part
            self._sums[metric] = total, earlier + number
            if number:
                self._means[metric] += Signal(1, part / number)
        for output, signal in measured.signals.items():
            self.signals[output] += signal
        picked = measured.classes[0] if len(measured.classes) == 1 else None
        self._worst.append(WorstSample(name, _number(_worst_error(measured.signals)), picked))
        self._worst = sorted(self._worst, key=_badness, reverse=True)[:_MOST_WORST]

    def add_generated(self, generated: Generated) -> None:
        same, length = self._sums["same_tokens"]
        self._sums["same_tokens"] = same + generated.same, length + generated.length
        self._means["same_tokens"] += Signal(1, generated.same / generated.length)
        self._generated = sorted([*self._generated, generated], key=lambda each: each.same / each.length)[:_MOST_TEXTS]

    def _accuracy(self, measured: Measured) -> dict[str, tuple[float | None, int]]:
        start, self.rows = self.rows, self.rows + len(measured.classes)
        if (labels := self._criteria.labels) is None or self.unmeasured or not measured.classes:
            return {}
        if self.rows > len(labels):
            raise UsageError(f"there {_are(labels)}, but the samples have {self.rows:,} rows or more")
        ours, theirs = (np.array(measured.classes) == labels[start : self.rows, None]).sum(axis=0).tolist()
        return {"accuracy": (theirs, self.rows - start), "reference_accuracy": (ours, self.rows - start)}

    def meets_requirements(self) -> bool:
        quality = self.quality()
        return quality is not None and all(each.is_met for each in quality.requirements)

    def check_complete(self) -> None:
        """Refuse labels that are left over once every sample is added."""
        if (labels := self._criteria.labels) is not None and not self.unmeasured and self.rows != len(labels):
            raise UsageError(f"there {_are(labels)}, but the samples have {count(self.rows, 'row')}")

    def quality(self) -> Quality | None:
        """Give the figures so far; None if no sample could be measured."""
        if not (first := self._first):
            return None
        values, counts = self._metrics(), {name: number for name, (_, number) in self._sums.items() if "/" not in name}
        quality = Quality(first.task, self.samples, {}, first.output, self._criteria.task is None, counts)
        quality.metrics = {name: _number(value) for name, value in values.items()}
        quality.intervals = {name: span for name in values if (span := self._interval(name, values[name]))}
        for each in self._criteria.requirements:
            is_met = not self.unmeasured and _HOLDS[each.operator](values.get(each.metric, math.nan), each.bound)
            quality.requirements.append(replace(each, is_met=is_met))
        quality.box_layout, quality.worst = first.box_layout, self._worst if self.samples > 1 else []
        quality.generated = self._generated
        errors = {name: signal.error_to_spread for name, signal in self.signals.items()}
        quality.worst_output = max(errors, key=lambda name: (errors[name], name == first.output), default=None)
        return quality

    def _metrics(self) -> dict[str, float]:
        means = {name: total / number for name, (total, number) in self._sums.items() if number}
        means.pop("kl/squared", None)
        if by_class := [means.pop(name) for name in list(means) if name.startswith("iou/")]:
            means = {"iou": sum(by_class) / len(by_class)} | means
        if "matched" in self._sums:
            means.setdefault("matched", 1.0)  # where neither side finds anything
        if "perplexity_ratio" in means:
            with np.errstate(over="ignore"):
                means["perplexity_ratio"] = float(np.exp(means["perplexity_ratio"]))
        if "max_error" in means:
            means["max_error"] = self._sums["max_error"][0]
        return means | ({"error_to_spread": _worst_error(self.signals)} if self.signals else {})

    def _interval(self, name: str, value: float) -> tuple[float, float] | None:
        """Give Clopper and Pearson's interval for a share, and Student's for a mean over several samples."""
        from scipy.special import betaincinv, stdtrit

        if name in _SHARES:
            hits, number = self._sums[name]
            low = betaincinv(hits, number - hits + 1, _TAIL) if hits else 0
            return float(low), float(betaincinv(hits + 1, number - hits, 1 - _TAIL) if hits < number else 1)
        means = self._means.get(name)
        if name == "kl" and self.samples == 1:  # whose positions then stand in for samples
            squares, number = self._sums["kl/squared"]
            means = Signal(number, value, max(squares - number * value**2, 0))
        if not means or means.count < 2 or name in ("max_error", "perplexity_ratio", "reference_accuracy"):
            return None
        margin = float(stdtrit(means.count - 1, 1 - _TAIL)) * math.sqrt(
            means.deviation / (means.count - 1) / means.count
        )
        return (value - margin, value + margin) if math.isfinite(margin) else None


def _worst_error(signals: dict[str, Signal]) -> float:
    return max((signal.error_to_spread for signal in signals.values()), default=0.0)


def _badness(sample: WorstSample) -> tuple[bool, float]:
    has_other_class = sample.classes is not None and sample.classes[0] != sample.classes[1]
    return has_other_class, math.inf if sample.error_to_spread is None else sample.error_to_spread


def _number(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _are(labels: Array) -> str:
    return "is 1 label" if len(labels) == 1 else f"are {len(labels):,} labels"
