"""All outputs over any number of samples: the statistics for the judge, and the quality for the report."""

import math
from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.findings import Generated, Quality, WorstSample
from onnxparity.quality.measuring import Measurement, Scores, no_output_fits
from onnxparity.quality.scoring import Scoring
from onnxparity.quality.totals import Totals
from onnxparity.tensors.values import Array
from onnxparity.trial import is_cache
from onnxparity.verdict.criteria import SHARES, holds
from onnxparity.verdict.judge import figure_of, metrics_of
from onnxparity.verdict.record import Figure, OutputStats
from onnxparity.wording import count

_MOST_WORST, _MOST_TEXTS = 6, 3
_MOST_OUTPUTS = 16
"""Of outputs whose own metrics the report lists."""


class Scorecard:
    """Running totals of the samples' measurements. With labels, those must be added in the samples' order."""

    def __init__(self, scoring: Scoring) -> None:
        self.scoring = scoring
        self.totals: dict[str, Totals] = {}
        """The main output's come first."""
        self.samples = 0
        self.unmeasured = 0
        """The samples that could not be measured. After one, the labels no longer line up with the rows."""
        self._labelled = 0
        self._worst: list[WorstSample] = []
        self._generated: list[Generated] = []

    def add(self, measurement: Measurement | None, name: str = "") -> None:
        if measurement is None:
            self.unmeasured += 1
            return
        self.samples += 1
        for output, scores in measurement.items():
            self.totals.setdefault(output, Totals(scores)).add(scores)
            if "accuracy" in scores.metrics:
                self._add_accuracy(self.totals[output], scores)
        classes = next((scores.classes for scores in measurement.values()), [])
        errors = (scores.signal.error_to_spread for scores in measurement.values() if scores.signal)
        self._worst.append(
            WorstSample(name, _number(max(errors, default=0.0)), classes[0] if len(classes) == 1 else None)
        )
        self._worst = sorted(self._worst, key=_badness, reverse=True)[:_MOST_WORST]

    def add_generated(self, output: str, generated: Generated) -> None:
        if output not in self.totals:
            return
        self.totals[output].add_sums({"same_tokens": (generated.same, generated.length)})
        self._generated = sorted([*self._generated, generated], key=lambda each: each.same / each.length)[:_MOST_TEXTS]

    def _add_accuracy(self, totals: Totals, scores: Scores) -> None:
        start, rows = self._labelled, len(scores.classes)
        self._labelled += rows
        if (labels := self.scoring.labels) is None or self.unmeasured or not rows:
            return
        if self._labelled > len(labels):
            raise UsageError(f"there {_are(labels)}, but the samples have {self._labelled:,} rows or more")
        ours, theirs = (np.array(scores.classes) == labels[start : start + rows, None]).sum(axis=0).tolist()
        totals.add_sums({"accuracy": (theirs, rows), "reference_accuracy": (ours, rows)})

    def check_complete(self) -> None:
        """Once every sample is added, refuse labels that are left over, and a requirement that measures nothing."""
        if (labels := self.scoring.labels) is not None and not self.unmeasured and self._labelled != len(labels):
            raise UsageError(f"there {_are(labels)}, but the samples have {count(self._labelled, 'row')}")
        measured = {name for each in self.totals.values() for name in each.figures()}
        measured.update("error_to_spread" for each in self.totals.values() if each.signal)
        for each in self.scoring.requirements if self.samples and not self.unmeasured else ():
            if each.metric not in measured:
                raise no_output_fits(each.metric, {name: totals.guess for name, totals in self.totals.items()})

    def stats(self, *, is_reduced: bool = False, quantized: Container[str] = ()) -> list[OutputStats]:
        """Give each output's statistics. No metric of the user's can be told while a sample is unmeasured."""
        stats = []
        for name, totals in self.totals.items():
            is_coarse = is_reduced or totals.may_change_class
            figures = totals.figures() if is_coarse or self.scoring.is_asked or self._generated else {}
            if self.unmeasured:
                figures = dict.fromkeys(figures)
            guess, is_quantized = totals.guess, name in quantized
            found = OutputStats(name, guess.task, totals.parts(), figures, is_coarse, is_quantized)
            stats.append(replace(found, is_task_sure=guess.is_sure))
        logits = (figure_of(each, "error_to_spread") for each in stats if each.task == "generate")
        error = min((each.value for each in logits if each and math.isfinite(each.value)), default=0.0)
        return [replace(each, error_of_logits=error) if is_cache(each.name) else each for each in stats]

    def meets_requirements(self) -> bool:
        quality = self.quality()
        return quality is not None and all(each.is_met for each in quality.requirements)

    def quality(self, stats: Sequence[OutputStats] = ()) -> Quality | None:
        """Give the figures for the report, from this scorecard's statistics; None if no sample could be measured."""
        if not (stats := stats or self.stats()):
            return None
        main = self.totals[stats[0].name]
        quality = Quality(stats[0].task, self.samples, {}, stats[0].name, self.scoring.task is None, rows=main.rows)
        quality.box_layout, quality.generated = main.box_layout, self._generated
        quality.worst = self._worst if self.samples > 1 else []
        figures = {each.name: self._shown(each) for each in stats}
        names = dict.fromkeys(name for own in figures.values() for name in own)
        for name in sorted(names, key=lambda name: name == "error_to_spread"):
            having = [output for output, own in figures.items() if name in own]
            worst = max(having, key=lambda output: _loss(name, figures[output][name]))
            figure = figures[worst][name]
            quality.metrics[name] = _number(figure.value)
            if name == "error_to_spread":
                quality.worst_output = worst
            else:
                quality.counts[name] = figure.count
            if math.isfinite(figure.low) and math.isfinite(figure.high):
                quality.intervals[name] = float(figure.low), float(figure.high)
        for output, own in list(figures.items())[:_MOST_OUTPUTS]:
            quality.by_output[output] = {name: _number(figure.value) for name, figure in own.items()}
        for each in self.scoring.requirements:
            values = [own[each.metric].value for own in figures.values() if each.metric in own]
            is_met = bool(values) and not self.unmeasured and all(holds(each, value) for value in values)
            quality.requirements.append(replace(each, is_met=is_met))
        return quality

    def _shown(self, stats: OutputStats) -> dict[str, Figure]:
        """Give the figures that say something of an output. Its largest error does if it is a regressor."""
        stats = replace(stats, figures=self.totals[stats.name].figures())
        figures = {
            name: figure_of(stats, name) for name in [*stats.figures, "error_to_spread"] if name in metrics_of(stats)
        }
        is_main_regressor = stats.task == "regress" and stats.name == next(iter(self.totals))
        if not is_main_regressor and "max_error" not in self.scoring.needed:
            figures.pop("max_error", None)
        return {name: each for name, each in figures.items() if each and (each.count or not math.isnan(each.value))}


def _loss(metric: str, figure: Figure) -> float:
    return math.inf if math.isnan(figure.value) else -figure.value if metric in SHARES else figure.value


def _badness(sample: WorstSample) -> tuple[bool, float]:
    has_other_class = sample.classes is not None and sample.classes[0] != sample.classes[1]
    return has_other_class, math.inf if sample.error_to_spread is None else sample.error_to_spread


def _number(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _are(labels: Array) -> str:
    return "is 1 label" if len(labels) == 1 else f"are {len(labels):,} labels"
