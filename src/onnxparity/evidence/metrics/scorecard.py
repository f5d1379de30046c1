"""Each output over any number of samples: the statistics for the judge, and the quality for the report."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnxparity import policy
from onnxparity.errors import UsageError
from onnxparity.evidence.metrics.labelling import Labelling
from onnxparity.evidence.metrics.measuring import MOST_COLUMNS, Guess, Measurement, Scores, no_output_fits, units_of
from onnxparity.evidence.metrics.tasks import TASKS, Scoring, Sums
from onnxparity.findings import Accuracy, Generated, Quality, Signal, WorstClass, WorstSample
from onnxparity.sides.trial import is_cache
from onnxparity.tensors.channels import Channels
from onnxparity.tensors.detections import Thresholds
from onnxparity.tensors.values import precise
from onnxparity.verdict.judge import figure_of, metrics_of
from onnxparity.verdict.record import SHARES, Figure, OutputStats, Part, holds

_TAIL = 0.025
"""On either side of an interval, which makes it the usual 95%."""
_NEIGHBOURS, _FEWEST_VECTORS, _MOST_VECTORS = 10, 20, 512
"""Of fewer vectors, a quarter are too few neighbours to tell. Among more, the nearest ten are ever closer to a tie."""
_FEWEST_PIXELS, _PATCH = 100, 16
"""Pixels change in patches, so each patch is one observation. Under six cannot show that half of a class is lost."""
_FEWEST_DETECTIONS = 5
"""Of one class or size, or raised flags of one column. Of fewer, half may lie at the score's threshold by chance."""
_MOST_LISTED = 4096
"""Of a regressor's columns, whose errors a report holds for `--accept`."""
_NOTHING = Figure(math.nan, 0)
_MOST_WORST, _MOST_TEXTS, _MOST_CLASSES = 6, 3, 3
_MOST_OUTPUTS = 16
"""Of outputs whose own metrics the report lists."""


class Totals:
    def __init__(self, first: Scores) -> None:
        self._guess, self._rank = first.guess, first.rank
        self._metrics = first.metrics
        self.samples = 0
        self._sums: Sums = defaultdict(lambda: (0.0, 0))
        self._means: dict[str, Signal] = defaultdict(Signal)
        """How each metric varies from sample to sample."""
        self.largest_error = 0.0
        self.non_finite = 0
        self.changed = np.zeros(2, int)
        self.signal: Signal | None = None
        self._views: list[Channels | None] = []
        """The channels along each axis that may hold them; None once its length has changed, so that it does not."""
        self._winners: Counter[int] = Counter()
        """How many rows the reference gives each class."""
        self._lost: Counter[int] = Counter()
        self.box_layout: str | None = None

    def add(self, scores: Scores) -> None:
        self.samples += 1
        self._guess = _common(self._guess, scores.guess)
        self._metrics |= scores.metrics
        self.add_sums(scores.sums)
        self.largest_error = float(np.maximum(self.largest_error, scores.largest_error))
        self.non_finite += scores.non_finite
        self.changed += scores.changed
        if scores.signal:
            self.signal = (self.signal or Signal()) + scores.signal
        if scores.channels and self._views:
            views = zip(self._views, scores.channels, strict=False)
            self._views = [old.plus(new) if old and old.width == new.width else None for old, new in views]
        elif scores.channels:
            self._views, self._rank = list(scores.channels), scores.rank
        self._winners.update(ours for ours, _ in scores.classes)
        self._lost.update(ours for ours, theirs in scores.classes if ours != theirs)
        self.box_layout = self.box_layout or scores.box_layout

    def add_sums(self, sums: Sums) -> None:
        for metric, (part, count) in sums.items():
            total, earlier = self._sums[metric]
            self._sums[metric] = total + part, earlier + count
            if count:
                self._means[metric] += Signal(1, part / count)

    @property
    def views(self) -> list[Channels]:
        return [view for view in self._views if view]

    @property
    def rows(self) -> int:
        return self.views[0].rows if self.views else self._sums.get("top1", (0, 0))[1]

    @property
    def unit(self) -> float:
        """What a heatmap's pixel comes to in its coordinates, if it holds those."""
        total, count = self._sums.get("peak_distance/unit", (1.0, 1))
        return float(f"{total / count:.2g}")

    @property
    def may_change_class(self) -> bool:
        """Whether it is a classifier's scores, with an error that calls for the task's bound at any precision."""
        is_measured = self._guess.task == "classify" and self._guess.is_sure and "top1" in self._sums
        return bool(is_measured and self.signal and self.signal.error_to_spread > policy.NEGLIGIBLE)

    @property
    def guess(self) -> Guess:
        """The task, now that the rows tell more: columns in other units, or one that always wins, are a regressor's."""
        guess = self._guess
        if guess.task != "classify" or guess.is_sure or guess.are_probabilities or self.rows < policy.FEW_ROWS:
            return guess
        # Among classes that mostly win some row, a quiet one is only rare.
        has_classes = len(self._winners) > max([2, *(view.width / 2 for view in self.views[:1])])
        is_regressor = len(self._winners) == 1 or (
            not has_classes and any(view.has_other_units() for view in self.views)
        )
        return Guess("regress", is_sure=False) if is_regressor else guess

    def parts(self) -> tuple[Part, ...]:
        """List the parts that must keep the ceiling: the whole output and, from a few rows on, its channels.

        Of those that keep the lowest ceiling, only the worst is listed.
        """
        if not self.signal:
            return ()
        parts = sorted([Part(self.signal.noise, self.signal.spread), *self._by_channel()], key=_worst_part_first)
        return (
            tuple(part for part in parts if part.error_to_spread > policy.FLOAT_CEILING)
            + tuple(part for part in parts if part.error_to_spread <= policy.FLOAT_CEILING)[:1]
        )

    @property
    def _has_one_class(self) -> bool:
        """Whether one class wins every row or pixel, so that each channel may be an answer of its own."""
        return len(self._winners) == 1 or sum(name.startswith("iou/") for name in self._sums) == 1

    def _by_channel(self) -> Iterator[Part]:
        for place, view in enumerate(self._views):
            if view and view.rows >= policy.FEW_ROWS:
                is_usual, has_one_class = view is self.views[0], self._has_one_class
                units = units_of(
                    self.guess, view.width, self._rank, is_usual_axis=is_usual, has_one_class=has_one_class
                )
                for channels, error, spread, is_trimmed in view.parts(units):
                    yield Part(error, spread, place, tuple(channels.tolist()), is_trimmed=is_trimmed)

    def errors_by_channel(self) -> list[float | None] | None:
        """Give each channel's error over its own spread, where those are few enough to list."""
        most = _MOST_LISTED if self.guess.task == "regress" else MOST_COLUMNS
        if not self.views or self.rows < policy.FEW_ROWS or self.views[0].width > most:
            return None
        sums = self.views[0].sums
        with np.errstate(all="ignore"):
            ratios = np.sqrt(sums.error / sums.deviation)
        return [float(f"{each:.3g}") if np.isfinite(each) else None for each in ratios]

    def worst_classes(self) -> list[tuple[int, int, int]]:
        """Give the classes that lose most, each with how much of it is kept, and of how much."""
        counts = [(each, rows - self._lost[each], rows) for each, rows in self._winners.items()]
        for key, (kept, count) in self._sums.items():
            if found := re.fullmatch(r"iou/(\d+)|matched/class \[(?:.* )?(\d+)(?:\.0)?\]", key):
                counts.append((int(found[1] or found[2]), int(kept), count))
        # By the share that is surely lost, so that one row of one does not come before 30 of 40.
        losing = (each for each in counts if each[1] < each[2])
        return sorted(losing, key=lambda each: _share(each[1], each[2]).high)[:_MOST_CLASSES]

    def like(self, part: Part) -> Part:
        """Give the error and the spread that these samples have in the channels of another scorecard's part."""
        if not part.channels:
            return Part(self.signal.noise, self.signal.spread) if self.signal else Part(0, 0)
        view, channels = self._views[part.view] if part.view < len(self._views) else None, np.array(part.channels)
        if view is None or channels.max() >= view.width:
            return Part(0, 0)
        error = view.usual_noise(channels) if part.is_trimmed else view.sums.noise(channels)
        return replace(part, error=error, spread=view.sums.spread(channels))

    def figures(self) -> dict[str, Figure | None]:
        """Give the figure of each metric that measures this output, but `error_to_spread`."""
        of_any_task = {metric for kind in TASKS.values() for metric in kind.metrics} | {"error_to_spread"}
        metrics = [name for name in self.guess.metrics if name in self._metrics] + sorted(self._metrics - of_any_task)
        return {name: self._figure(name) for name in metrics}

    def _figure(self, name: str) -> Figure:
        total, count = self._sums.get(name, (0.0, 0))
        if name == "max_error":
            return Figure(self.largest_error, self.samples)
        if name == "expected_accuracy":
            return self._expected_accuracy()
        if name == "neighbours":
            return self._neighbours()
        if name in ("iou", "worst_iou", "worst_matched", "kept"):
            return self._of_classes(name)
        if name == "matched" and name in self._sums and not count:
            return Figure(1.0, 0)  # where neither side finds anything
        if not count:
            return _NOTHING
        if name in ("top1", "accuracy", "matched"):
            return _share(total, count)
        if name == "perplexity_ratio":
            with np.errstate(over="ignore"):
                return Figure(float(np.exp(total / count)), count)
        mean, means = total / count, self._means[name]
        if name == "kl" and self.samples == 1:  # whose positions then stand in for samples
            means = Signal(count, mean, max(self._sums["kl/squared"][0] - count * mean**2, 0))
        margin = math.inf if name == "reference_accuracy" else _margin(means)
        return Figure(mean, count, mean - margin, mean + margin)

    def _expected_accuracy(self) -> Figure:
        (best, rows), (lost, _), (squares, _) = (
            self._sums.get(f"expected_accuracy/{part}", (0.0, 0)) for part in ("best", "lost", "squared")
        )
        if not best:
            return _NOTHING
        value, margin = 1 - lost / best, _margin(Signal(rows, 0, max(squares - lost**2 / rows, 0))) * rows / best
        return Figure(value, rows, max(value - margin, 0), min(value + margin, 1))

    def _neighbours(self) -> Figure:
        """Give the share of each vector's nearest others, by cosine, that the candidate keeps so."""
        if not self.views or self.rows < _FEWEST_VECTORS:
            return _NOTHING
        rows = self.views[0].drawn()
        expected, error = (np.nan_to_num(precise(each[:_MOST_VECTORS])) for each in (rows.expected, rows.error))
        ours, theirs = _similarities(expected), _similarities(expected + error)
        nearest = min(_NEIGHBOURS, len(ours) // 4)
        picked = np.take_along_axis(ours, np.argsort(-theirs, kind="stable")[:, :nearest], 1)
        # Vectors that are as near as the last neighbour, as copies of it are, may take its place.
        shares = (picked >= np.sort(ours)[:, [-nearest]] - 1e-9).mean(1)
        margin = _margin(Signal(len(shares), 0, float(shares.var()) * len(shares)))
        return Figure(float(shares.mean()), len(shares), shares.mean() - margin, shares.mean() + margin)

    def _of_classes(self, name: str) -> Figure:
        """Give the mean or the worst of the shares that are kept for each class."""
        prefix = f"{name.removeprefix('worst_')}/"
        sums = [each for key, each in self._sums.items() if key.startswith(prefix) and each[1]]
        if name == "iou":
            return Figure(sum(kept / count for kept, count in sums) / len(sums), len(sums)) if sums else _NOTHING
        fewest, together = (_FEWEST_PIXELS, _PATCH) if name == "worst_iou" else (_FEWEST_DETECTIONS, 1)
        shares = [
            replace(_share(kept / together, count / together), count=count) for kept, count in sums if count >= fewest
        ]
        return min(shares, key=lambda share: (share.high >= policy.WORST_SHARE, share.value), default=_NOTHING)


def _common(first: Guess, second: Guess) -> Guess:
    """Settle two samples' guesses, whichever came first. A task that is told by the values may show on only one."""
    tasks = Counter(each.task for each in (first, second))
    task = min(tasks, key=list(TASKS).index)
    are_probabilities = first.are_probabilities and second.are_probabilities
    return replace(first, task=task, is_sure=first.is_sure and second.is_sure, are_probabilities=are_probabilities)


def _worst_part_first(part: Part) -> float:
    return -part.error_to_spread


def _similarities(vectors: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        units = np.nan_to_num(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
    return np.where(np.eye(len(units), dtype=bool), -np.inf, units @ units.T)


def _share(hits: float, count: float) -> Figure:
    """Give a share with Clopper and Pearson's interval."""
    from scipy.special import betaincinv

    low = betaincinv(hits, count - hits + 1, _TAIL) if hits else 0
    high = betaincinv(hits + 1, count - hits, 1 - _TAIL) if hits < count else 1
    return Figure(hits / count, round(count), float(low), float(high))


def _margin(values: Signal) -> float:
    """Give half the width of Student's interval for the mean of these values."""
    from scipy.special import stdtrit

    if values.count < 2:
        return math.inf
    margin = float(stdtrit(values.count - 1, 1 - _TAIL)) * math.sqrt(
        values.deviation / (values.count - 1) / values.count
    )
    return margin if math.isfinite(margin) else math.inf


class Scorecard:
    """Running totals of the samples' measurements. With labels, those must be added in the samples' order."""

    def __init__(self, scoring: Scoring) -> None:
        self.scoring = scoring
        self.totals: dict[str, Totals] = {}
        """The main output's come first."""
        self.samples = 0
        self.unmeasured = 0
        """The samples that could not be measured. After one, the labels no longer line up with the rows."""
        self._labelling = None if scoring.labels is None else Labelling(scoring.labels)
        self._worst: list[WorstSample] = []
        self._changed = 0
        self._generated: list[Generated] = []

    def add(self, measurement: Measurement | None, name: str = "") -> None:
        if measurement is None:
            self.unmeasured += 1
            return
        self.samples += 1
        for output, scores in measurement.items():
            self.totals.setdefault(output, Totals(scores)).add(scores)
            if "accuracy" in scores.metrics:
                self._add_accuracy(self.totals[output], scores, name)
        classes = next((scores.classes for scores in measurement.values()), [])
        self._changed += any(ours != theirs for ours, theirs in classes)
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

    def _add_accuracy(self, totals: Totals, scores: Scores, name: str) -> None:
        if not (self._labelling and scores.classes) or self.unmeasured:
            return
        answers, widths = np.array(scores.classes), [view.width for view in totals.views]
        labels = self._labelling.next(name, answers[:, 0], max(*widths, 2) if widths else None)
        ours, theirs = (answers == labels[:, None]).sum(axis=0).tolist()
        totals.add_sums({"accuracy": (theirs, len(labels)), "reference_accuracy": (ours, len(labels))})

    def check_complete(self) -> None:
        """Once every sample is added, refuse labels that do not fit them, and a requirement that measures nothing."""
        if self._labelling and not self.unmeasured:
            self._labelling.check_complete()
        for main in list(self.totals.values())[:1] if self.scoring.class_names else ():
            widths, names = [max(view.width, 2) for view in main.views], len(self.scoring.class_names)
            if main.guess.task == "classify" and widths and names not in widths:
                raise UsageError(f"--classes has {names:,} names, and the model has {widths[0]:,} classes")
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
            is_told = not TASKS[guess.task].is_guessed or (
                guess.task == "detect" and self.scoring.thresholds != Thresholds()
            )
            told = TASKS[guess.task].metrics[0] if is_told else None
            stats.append(replace(found, is_task_sure=guess.is_sure, told_metric=told, unit=totals.unit))
        logits = (figure_of(each, "error_to_spread") for each in stats if each.task == "generate")
        error = min((each.value for each in logits if each and math.isfinite(each.value)), default=0.0)
        return [replace(each, error_of_logits=error) if is_cache(each.name) else each for each in stats]

    def accuracies(self) -> list[Accuracy]:
        """Give each output's error in the terms in which users judge a float16 or quantized model."""
        found = []
        for name, totals in self.totals.items():
            is_measured = math.isfinite(totals.largest_error) and totals.guess.task != "audio"
            if not (is_measured or totals.signal or totals.non_finite):  # as it has another shape on every sample
                continue
            signal = totals.signal if math.isfinite(totals.largest_error) else None
            l2, cosine = (_number(signal.relative_l2), _number(signal.cosine)) if signal else (None, None)
            found.append(Accuracy(name, _number(totals.largest_error), l2, cosine, None))
        return found

    def largest_relative_l2(self) -> float:
        return max((each.relative_l2 or 0 for each in self.accuracies()), default=0)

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
        quality.changed_samples = self._changed
        losing, shown = main.worst_classes(), [each for sample in quality.worst for each in sample.classes or ()]
        if losing or shown:
            named = self.scoring.class_names or self.scoring.stated_class_names()
            quality.worst_classes = [WorstClass(named.get(each, f"class {each}"), *counts) for each, *counts in losing]
            quality.class_names = {each: named[each] for each in shown if each in named}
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
