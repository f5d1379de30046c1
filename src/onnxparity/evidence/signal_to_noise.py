"""Whether an output that rounding explains still carries its signal, on one input and over all the samples.

These experiments are made only for an output that is over its ceiling.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import numpy as np

from onnxparity import policy
from onnxparity.errors import RunError
from onnxparity.evidence.experiments import Experiments
from onnxparity.evidence.metrics.measuring import MOST_COLUMNS, Measurement, measure
from onnxparity.evidence.metrics.scorecard import Scorecard
from onnxparity.evidence.metrics.tasks import Scoring
from onnxparity.evidence.proof.twin import unclipped
from onnxparity.evidence.replay.replayer import Replayer, levels_of, outputs_on_levels
from onnxparity.evidence.rounding.allowance import Allowance
from onnxparity.evidence.rounding.measure import measure_rounding
from onnxparity.findings import ALL_SAMPLES, Exemption
from onnxparity.graph import Graph
from onnxparity.graph.precision import FLOAT32_RANK, DeclaredPrecision, narrowest_type, precision_rank, quantized_nodes
from onnxparity.graph.quantization import Grid, concatenated, grids, unrounded
from onnxparity.sides.engine import trace
from onnxparity.sides.parts import Levels
from onnxparity.sides.side import GraphRun
from onnxparity.sides.trial import Trial
from onnxparity.tensors.distance import signal_of, spread_of
from onnxparity.tensors.values import Array, Values, flatten, holds_floats, is_text, precise
from onnxparity.verdict.judge import ceiling_of
from onnxparity.verdict.record import OutputStats, Part

Baseline = Literal[
    "own rounding", "float64", "rounding of floats", "rounding of grids", "same inputs", "redrawn inputs"
]
"""What an output's error or its spread is held against."""

_MOST_MEASURED = 2
"""Of the samples on which the reference's own rounding is measured. It is much the same on each."""


def arbitrate(experiments: Experiments, name: str, sample: str) -> Exemption | Literal["ruined", "beyond", "unknown"]:
    """Say why an output's error is large beside its spread, asking float64 where the reference may be the reason."""
    trial, noise = experiments.trial, experiments.noise()
    own, expected = noise.own(), flatten(trial.reference.outputs)[name]
    signal = signal_of(expected, flatten(trial.candidate.outputs)[name], trial.padding)
    measured = signal_of(expected, precise(expected) + own.noise.get(name, 0), trial.padding).noise
    smaller = min(signal.noise, signal.spread)

    def noisy(experiment: str, error: float, rounding: float) -> Exemption | Literal["ruined"]:
        if error > policy.AS_NOISY * rounding:
            return "ruined"
        return Exemption("noisy reference", sample, name, signal.count, experiment, error / (rounding or 1), 0)

    if measured * policy.AS_NOISY * policy.LIMIT < smaller:
        return "ruined"
    if noise.perturbed.onnx and narrowest_type(noise.perturbed.onnx.graph) == np.float64:  # nothing is finer to ask
        return noisy("the reference's own rounding was measured", smaller, measured)
    if (truth := experiments.truth()) is None:
        return "unknown"
    against_truth = signal_of(flatten(truth)[name], expected, trial.padding)
    if against_truth.spread <= policy.NO_SIGNAL * measured:
        return Exemption("no signal", sample, name, signal.count, "in float64 the output is zero", 0, 0)
    found = noisy(
        "the reference was held against float64", min(signal.noise, against_truth.spread), against_truth.noise
    )
    if found == "ruined" or not is_truth_for_reference(experiments):
        return "ruined"
    # The reference's noise is no excuse for a side that has little noise of its own, and still misses the truth.
    own = noise.of_replayed().centred_on(truth).only([name])
    is_sound = noise.is_reduced() or not own.measured or own.admits_overall(noise.opposite.outputs)
    return found if is_sound else "beyond"


def is_truth_for_reference(experiments: Experiments) -> bool:
    """Say whether the reference and the graph that ran in float64 declare one precision.

    If the reference is the coarser, the sides were only named the other way round. If the graph is, its rounded
    weights would count as the reference's error.
    """
    traced, reference = experiments.noise().perturbed.onnx, experiments.trial.reference.onnx
    assert traced
    return precision_rank(traced.graph) == (precision_rank(reference.graph) if reference else FLOAT32_RANK)


@dataclass(frozen=True)
class Erasure:
    """A grid whose step is larger than the spread of what it rounds."""

    grid: Grid
    tensor: str
    """The grid's own, or one operand of the Concat that makes it."""
    spread: float

    @property
    def is_of_a_part(self) -> bool:
        return self.tensor != self.grid.tensor


@dataclass(frozen=True)
class Erased:
    """A quantized run's erasures, and the outputs that they ruin."""

    run: GraphRun
    erasures: list[Erasure]
    """None are listed for a file that is not ONNX. `run` is then the other side's."""
    lost: dict[str, Array]
    """For each output that they ruin, the elements that no other rounding explains."""

    @property
    def is_of_a_part(self) -> bool:
        if self.erasures:
            return any(each.is_of_a_part for each in self.erasures)
        return any(elements.mean() < policy.ACCOUNTS_FOR for elements in self.lost.values())


def erased_outputs(experiments: Experiments) -> Erased | None:
    """Find the outputs that are ruined in part, once the grids that erase a tensor no longer count as rounding."""
    run, regions = experiments.noise().quantized_run(), experiments.localized
    if run is None and regions and (erasing := erasing_levels(regions.replayer)):
        return _erased_in_a_file(experiments, regions.replayer, erasing)
    if run is None or not (found := erasures(run.graph, run.trace().values)):
        return None
    graph = unrounded(run.graph, {erasure.grid for erasure in found})
    traced = trace(run.engine, graph, run.feeds)
    if traced.failures:
        return None
    measured = measure_rounding(run.engine, graph, traced.values, DeclaredPrecision(quantized=True))
    lost = _lost(measured.centred_on(experiments.trial.other(run).outputs, run.names), flatten(run.outputs))
    return Erased(run, found, lost) if lost else None


def erasing_levels(replayer: Replayer) -> dict[str, Levels]:
    """Find the replayed values that a file which is not ONNX erases: on their own grid, or on that of a Concat."""
    graph, found = replayer.replayed.graph, {}
    for name, levels in levels_of(replayer).items():
        for part in concatenated(graph, name):
            if holds_floats(value := replayer.replayed.trace().values.get(part)) and 0 < spread_of(value) < levels.step:
                found[part] = levels
    return found


def _erased_in_a_file(experiments: Experiments, replayer: Replayer, erasing: dict[str, Levels]) -> Erased | None:
    """Find the elements that these grids move in the ONNX model, and see whether the file ruins them.

    The allowance is for a grid over each value's own range, which erases nothing.
    """
    replayed, actual = replayer.replayed, flatten(replayer.traced.outputs)
    moved = flatten(outputs_on_levels(replayed, erasing))
    allowance = experiments.noise().declared().centred_on(replayed.outputs)
    for name, right in allowance.expected.items():
        if holds_floats(right) and name in moved and right.shape == actual[name].shape == moved[name].shape:
            actual[name] = np.where(allowance.beyond(name, moved[name]), actual[name], right)
    return Erased(replayed, [], lost) if (lost := _lost(allowance, actual)) else None


def _lost(allowance: Allowance, actual: dict[str, Array]) -> dict[str, Array]:
    lost = {}
    for name, expected in allowance.expected.items():
        if holds_floats(expected) and holds_floats(actual.get(name)) and not allowance.only([name]).admits(actual):
            beyond = allowance.beyond(name, actual[name])
            if beyond.shape == expected.shape and _is_ruined(expected[beyond], actual[name][beyond]):
                lost[name] = beyond
    return lost


def _is_ruined(expected: Array, actual: Array) -> bool:
    return signal_of(expected, actual).error_to_spread > policy.QUANTIZED_CEILING


def erasures(graph: Graph, values: Values) -> list[Erasure]:
    """Find the grids that erase one of these values."""
    found = []
    for grid in grids(graph, values):
        parts = [name for name in concatenated(graph, grid.tensor) if holds_floats(values.get(name))]
        spreads = {name: spread_of(values[name]) for name in parts}
        found += [Erasure(grid, name, spread) for name, spread in spreads.items() if 0 < spread < grid.step][:1]
    return found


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
    if not (noise.own().measured and noise.perturbed.onnx and is_truth_for_reference(experiments)):
        return trial.with_answer(trial.reference.outputs)
    truth = experiments.truth() if asks_float64 else None
    if not truth:
        return _disturbed(trial, noise.own())
    # The graph may be the candidate's, and then all that is wrong with it lies between float64 and the reference.
    exact, rounded = flatten(truth), flatten(noise.perturbed.outputs)
    errors = {name: precise(each) - exact[name] for name, each in rounded.items() if holds_floats(each)}
    return _disturbed(trial, replace(noise.own(), noise=errors))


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
