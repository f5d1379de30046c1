"""The experiments on all the samples together, which are made only for an output that is over the lowest ceiling."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Literal

import numpy as np

from onnxparity import policy
from onnxparity.errors import RunError
from onnxparity.evidence.experiments import Experiments
from onnxparity.evidence.survival import is_truth_for_reference
from onnxparity.findings import ALL_SAMPLES, Exemption
from onnxparity.graph.quantization import grids, unrounded
from onnxparity.noise.allowance import Allowance
from onnxparity.noise.declared import DeclaredPrecision, quantized_nodes
from onnxparity.noise.measure import measure as measure_rounding
from onnxparity.proof.twin import unclipped
from onnxparity.quality.guess import MOST_COLUMNS
from onnxparity.quality.measuring import Measurement, measure
from onnxparity.quality.scorecard import Scorecard
from onnxparity.quality.scoring import Scoring
from onnxparity.sides.trace import trace
from onnxparity.tensors.values import Array, Values, flatten, holds_floats, is_text, precise
from onnxparity.trial import Trial
from onnxparity.verdict.judge import ceiling_of
from onnxparity.verdict.record import OutputStats, Part

Baseline = Literal[
    "own rounding", "float64", "rounding of floats", "rounding of grids", "same inputs", "redrawn inputs"
]
"""What an output's error or its spread is held against."""

_MOST_MEASURED = 2
"""Of the samples on which the reference's own rounding is measured. It is much the same on each."""


def settled(
    stats: list[OutputStats], scoring: Scoring, measured: Callable[[Baseline], list[Measurement]]
) -> list[OutputStats]:
    """Add to the statistics what the experiments show. `measured` makes one on a few of the samples."""

    @cache
    def scorecard(baseline: Baseline) -> Scorecard:
        card = Scorecard(replace(scoring, labels=None))
        for measurement in measured(baseline):
            card.add(measurement)
        return card

    def baseline(kind: Baseline, output: str, part: Part) -> Part:
        totals = scorecard(kind).totals.get(output)
        return totals.like(part) if totals else Part(0, 0)

    return [_settled(each, baseline) for each in stats]


def _settled(stats: OutputStats, baseline: Callable[[Baseline, str, Part], Part]) -> OutputStats:
    def by(kind: Baseline, part: Part) -> Exemption | None:
        return _no_evidence(stats.name, part, baseline(kind, stats.name, part))

    def is_of_grids(part: Part) -> bool:
        if part.error <= policy.FLOATS_EXPLAIN * baseline("rounding of floats", stats.name, part).error:
            return False
        # A whole output's clipping shows on each sample. That of a few quiet channels does not.
        steps = baseline("rounding of grids", stats.name, part).error if 0 < len(part.channels) <= MOST_COLUMNS else 0
        return not 0 < policy.CLIPPING_OVER_ROUNDING * steps < part.error

    def no_evidence(part: Part) -> Exemption | None:
        # The measured rounding errs on the high side, and float64, which settles it, is slow.
        if not (measured := by("own rounding", part)):
            return None
        # On a few rows one channel may round to the exact result by chance, so all together are asked too.
        whole = next((by("float64", each) for each in stats.parts or () if not each.channels), None)
        return by("float64", part) or (measured if whole and whole.kind == measured.kind == "no signal" else None)

    parts, is_quantized = [], stats.is_quantized
    for part in stats.parts or ():
        is_of_floats = part.error_to_spread > policy.FLOAT_CEILING and not (stats.is_quantized and is_of_grids(part))
        if is_of_floats or part.error_to_spread > policy.QUANTIZED_CEILING:
            part = replace(part, exemption=no_evidence(part))
            is_quantized &= not is_of_floats or part.exemption is not None
        parts.append(part)
    for place, part in enumerate(parts):
        if part.channels and not part.exemption and part.error_to_spread > ceiling_of(is_quantized=is_quantized):
            redrawn = baseline("redrawn inputs", stats.name, part).spread
            # A part leaves the outlying rows out, and the redrawn inputs have their values too.
            if math.inf > redrawn > policy.ALIKE * max(part.spread, baseline("same inputs", stats.name, part).spread):
                told = "inputs that were redrawn from the samples' values move the output far more"
                exemption = Exemption(
                    "alike samples", ALL_SAMPLES, stats.name, len(part.channels), told, 0, part.error / redrawn
                )
                parts[place] = replace(part, exemption=exemption)
    return replace(stats, parts=None if stats.parts is None else tuple(parts), is_quantized=is_quantized)


def _no_evidence(output: str, part: Part, rounding: Part) -> Exemption | None:
    """Waive the ceiling of channels that vary, or differ, by no more than the reference's own rounding."""
    if not 0 < rounding.error < math.inf or (score := min(part.spread, part.error) / rounding.error) > policy.LIMIT:
        return None
    told = "the reference's own rounding was measured"
    if part.spread <= policy.LIMIT * rounding.error:
        return Exemption("no signal", ALL_SAMPLES, output, len(part.channels), told, score, 0)
    return Exemption("noisy reference", ALL_SAMPLES, output, len(part.channels), told, score, 0)


def measured_baseline(baseline: Baseline, trials: Sequence[Trial], scoring: Scoring) -> list[Measurement]:
    """Make one experiment on these trials, of which the first has the largest error."""
    if baseline == "same inputs":
        made = iter(trials)
    elif baseline == "redrawn inputs":
        made = _redrawn(trials)
    elif baseline in ("own rounding", "float64"):
        made = (_with_own_rounding(each, asks_float64=baseline == "float64") for each in trials[:_MOST_MEASURED])
    elif baseline == "rounding of grids":
        made = _with_unclipped_grids(trials)
    else:
        made = map(_with_rounding_of_floats, trials[:1])
    plain = replace(scoring, metrics={})
    return [each for trial in made if (each := measure(trial, plain, with_metrics=False))]


def _disturbed(trial: Trial, allowance: Allowance) -> Trial:
    """Give the trial with the reference's outputs, each moved by its noise, in the place of the candidate's."""
    noise, expected = allowance.noise, flatten(trial.reference.outputs)
    return trial.with_answer(
        {name: precise(each) + noise[name] if name in noise else each for name, each in expected.items()}
    )


def _with_own_rounding(trial: Trial, *, asks_float64: bool) -> Trial:
    """Show how far the reference is from float64 or, where that cannot be had, how far rounding moves it."""
    experiments = Experiments(trial)
    noise = experiments.noise()
    if not (noise.of_base().measured and noise.base.fragments and is_truth_for_reference(experiments)):
        return trial.with_answer(trial.reference.outputs)
    truth = experiments.truth() if asks_float64 else None
    if not truth:
        return _disturbed(trial, noise.of_base())
    # The graph may be the candidate's, and then all that is wrong with it lies between float64 and the reference.
    exact, rounded = flatten(truth), flatten(noise.base.outputs)
    errors = {name: precise(each) - exact[name] for name, each in rounded.items() if holds_floats(each)}
    return _disturbed(trial, replace(noise.of_base(), noise=errors))


def _with_unclipped_grids(trials: Sequence[Trial]) -> Iterator[Trial]:
    """Give each trial with the error that is left once the quantized side's ranges have no ends."""
    runs = [run for trial in trials for run in trial.graph_runs if quantized_nodes(run.graph)]
    if not trials or len(runs) != len(trials):
        return
    pair, first = Experiments(trials[0]).reduced(), runs[0]
    if (graph := unclipped(first.graph, pair.proof if pair else None)) is first.graph:
        return
    try:
        results = list(first.engine.unoptimized().run_each(graph, (run.feeds for run in runs)))
    except RunError:
        return
    for trial, run, result in zip(trials, runs, results, strict=True):
        yield trial.with_run(replace(run, outcome=run.overlaid(result)))


def _with_rounding_of_floats(trial: Trial) -> Trial:
    """Show how far rounding moves the quantized side once its grids no longer round."""
    experiments = Experiments(trial)
    # A proved graph in float32 has the reference's own floats.
    is_same = (pair := experiments.reduced()) and pair.proof.is_complete and not pair.is_narrow
    if not is_same and (run := experiments.noise().quantized_run()):
        graph = unrounded(run.graph, list(grids(run.graph, run.trace().values)))
        if not (traced := trace(run.engine, graph, run.feeds)).failures:
            allowance = measure_rounding(run.engine, graph, traced.values, DeclaredPrecision())
            return _disturbed(trial, allowance.centred_on(trial.reference.outputs, run.names))
    return trial.with_answer(trial.reference.outputs)


def _redrawn(trials: Iterable[Trial]) -> Iterator[Trial]:
    """Run the reference on each sample with its values shuffled."""
    rng = np.random.default_rng(0)
    for trial in trials:
        run = next(run for run in trial.runs if not run.side.recording)
        again = run.rerun(_shuffled(trial.sample, rng))
        yield replace(trial, reference=again, candidate=again)


def _shuffled(sample: Values, rng: np.random.Generator) -> Values:
    """Shuffle each input among its columns of one order of magnitude, so that a price stays among prices."""

    def shuffled(array: Array) -> Array:
        rows = array.reshape(len(array), -1)
        with np.errstate(all="ignore"):
            orders = np.floor(np.log10(np.abs(precise(rows)).mean(0)))
        result = rows.copy()
        for order in np.unique(orders[np.isfinite(orders)]):
            values = rows[:, orders == order]
            result[:, orders == order] = rng.permutation(values.ravel()).reshape(values.shape)
        return result.reshape(array.shape)

    arrays = {name: each for name, each in sample.items() if isinstance(each, np.ndarray) and each.ndim and each.size}
    return sample | {name: shuffled(each) for name, each in arrays.items() if not is_text(each.dtype)}
