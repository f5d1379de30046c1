"""Decoding with each side on its own state, where errors add up that no single step shows."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from onnxparity import policy
from onnxparity.evidence.examine import blank_entry
from onnxparity.evidence.metrics.measuring import MOST_COLUMNS, measure
from onnxparity.evidence.metrics.scorecard import Scorecard, Totals
from onnxparity.evidence.metrics.tasks import Scoring
from onnxparity.evidence.rounding.allowance import Allowance, Tolerance
from onnxparity.findings import Exemption, Gap, Signal
from onnxparity.sides.trial import Trial, without_caches
from onnxparity.tensors.distance import signal_of
from onnxparity.tensors.values import Array, flatten, is_float
from onnxparity.verdict.judge import figure_of
from onnxparity.verdict.record import Answer, Entry

Steps = Iterable[Trial | None]
"""Both sides' runs at each step; None where the candidate gave no answer."""

NAME = "the decoding on each side's own state"
_STRETCH = 32
"""Steps whose error is taken together. Over all steps a late drift would vanish, and one step may err by chance."""


def carried_entry(
    first: Trial,
    steps: Steps,
    tolerance: Tolerance | None,
    samples: Scorecard,
    *,
    is_scored: bool = False,
    is_reduced: bool = False,
) -> Entry:
    """Give each float output's error in the stretch of steps where that is largest. Caches show in the others.

    `is_scored` asks for the task's metrics too, where the samples' own do not cover the later steps. `is_reduced`
    says that the steps' inputs carry another model's rounding.
    """
    entry = replace(blank_entry(first, NAME), kind="carried", is_bare=True)
    entry = replace(entry, is_reduced=entry.is_reduced or is_reduced)
    signals: dict[str, dict[int, Signal]] = defaultdict(lambda: defaultdict(Signal))
    gaps: dict[str, Gap] = {}
    scoring = Scoring(
        samples.scoring.task, samples.scoring.boxes, skips_caches=True, thresholds=samples.scoring.thresholds
    )
    over_steps = Scorecard(replace(scoring, requirements=samples.scoring.requirements))
    last = first
    for number, step in enumerate(steps):
        if step is None:
            return replace(entry, has_crashed=True)
        expected = {
            name: each for name, each in without_caches(flatten(step.reference.outputs)).items() if is_float(each.dtype)
        }
        actual = flatten(step.candidate.outputs)
        for gap in tolerance.gaps(expected, actual) if tolerance else Allowance.around(expected).gaps(actual):
            gaps[gap.name] = max(gaps.get(gap.name, gap), gap, key=_badness)
            if not gap.mismatch:
                signals[gap.name][number // _STRETCH] += signal_of(expected[gap.name], actual[gap.name])
        if is_scored:
            over_steps.add(measure(step, scoring))
        last = step
    answers, by_channel = {}, _by_channel(last)
    stats = {each.name: each for each in over_steps.stats(is_reduced=entry.is_reduced)}
    for name, gap in gaps.items():
        error = max((signal.error_to_spread for signal in signals[name].values()), default=math.inf)
        if not gap.mismatch:
            start, ours, theirs = (flatten(run.outputs).get(name) for run in (first.reference, *last.runs))
            error = max(error, by_channel.get(name, 0), _lag(start, ours, theirs, samples.totals.get(name)))
        is_detector = name in stats and any(each.task == "detect" for each in stats.values())
        if is_detector and not gap.non_finite and (paired := figure_of(stats[name], "error_to_spread")):
            error, gap = paired.value, replace(gap, mismatch=None)  # the order and number of detections may change
        answers[name] = Answer(
            replace(gap, error_to_spread=error if np.isfinite(error) else None),
            is_identical=not (error or gap.mismatch or gap.max_error != 0),
            error_to_spread=error,
            is_within_tolerance=bool(tolerance and gap.agrees),
            keeps_its_parts=True,
            over_steps=stats.get(name),
        )
    for name, each in stats.items():
        if name not in answers and (totals := over_steps.totals[name]).signal is None:  # labels, with no spread
            gap = Gap(name, True, totals.largest_error, None, *totals.changed.tolist())
            answers[name] = Answer(
                gap, False, not gap.differing, error_to_spread=0, keeps_its_parts=True, over_steps=each
            )
            answers[name] = replace(answers[name], is_within_tolerance=True)  # each step was held to it alone
    return replace(entry, outputs=tuple(answers), answers=answers)


def _by_channel(trial: Trial) -> dict[str, float]:
    """Give each output's error at one step over what varies between its rows, which an offset does not hide."""
    scorecard = Scorecard(Scoring())
    scorecard.add(measure(trial, Scoring(skips_caches=True), with_metrics=False))
    parts = {name: [part for part in totals.parts() if part.channels] for name, totals in scorecard.totals.items()}
    return {name: max((part.error_to_spread for part in each), default=0) for name, each in parts.items()}


def _lag(start: Array | None, expected: Array | None, actual: Array | None, samples: Totals | None) -> float:
    """Give the last step's error over what varies between the samples, or over how far the output has moved."""
    if start is None or expected is None or actual is None or start.shape != expected.shape:
        return 0
    if not (samples and samples.views and samples.rows >= policy.FEW_ROWS):
        return 0
    view = samples.views[0]
    varies = max(view.sums.spread(np.arange(view.width)), signal_of(expected, start).noise)
    lag = signal_of(expected, actual).noise / varies if varies else 0
    if expected.ndim < 2 or not expected.shape[-1] == view.width <= MOST_COLUMNS or samples.guess.task != "regress":
        return lag
    # A regressor's columns each have a spread of their own.
    for column, spread in enumerate(view.sums.spreads):
        first, ours, theirs = (each[..., column] for each in (start, expected, actual))
        if spread and (moved := signal_of(ours, first).noise) < math.inf:
            lag = max(lag, signal_of(ours, theirs).noise / max(spread, moved))
    return lag


def _badness(gap: Gap) -> tuple[object, ...]:
    return bool(gap.mismatch), not gap.agrees, gap.max_error or 0


def beside_own_drift(entry: Entry, own: Entry) -> Entry:
    """Exempt the outputs in which the reference drifts as far from itself, when its state is rounded otherwise."""
    told, exemptions = "the reference's state was moved by one rounding step at each step", []
    for name, answer in entry.answers.items():
        drift = own.answers[name].error_to_spread if name in own.answers else 0
        if 0 < answer.error_to_spread <= policy.AS_NOISY * drift < math.inf:
            score = answer.error_to_spread / drift
            exemptions.append(Exemption("noisy reference", entry.name, name, answer.gap.size, told, score, 0))
    return replace(entry, exemptions=tuple(exemptions))
