"""Whether an output that rounding explains still carries its signal."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from onnxparity import policy
from onnxparity.evidence.experiments import Experiments
from onnxparity.findings import Exemption
from onnxparity.graph import Graph
from onnxparity.graph.quantization import Grid, concatenated, grids, unrounded
from onnxparity.localize.clipping import levels_of, outputs_on_levels
from onnxparity.localize.replay import Replayer
from onnxparity.noise.allowance import Allowance
from onnxparity.noise.declared import FLOAT32_RANK, DeclaredPrecision, narrowest_type, precision_rank
from onnxparity.noise.measure import measure
from onnxparity.sides.parts import Levels
from onnxparity.sides.side import GraphRun
from onnxparity.sides.trace import trace
from onnxparity.tensors.spread import signal_of, spread_of
from onnxparity.tensors.values import Array, Values, flatten, holds_floats, precise


def arbitrate(experiments: Experiments, name: str, sample: str) -> Exemption | Literal["ruined", "beyond", "unknown"]:
    """Say why an output's error is large beside its spread, asking float64 where the reference may be the reason."""
    trial, noise = experiments.trial, experiments.noise()
    own, expected = noise.of_base(), flatten(trial.reference.outputs)[name]
    signal = signal_of(expected, flatten(trial.candidate.outputs)[name], trial.padding)
    measured = signal_of(expected, precise(expected) + own.noise.get(name, 0), trial.padding).noise
    smaller = min(signal.noise, signal.spread)

    def noisy(experiment: str, error: float, rounding: float) -> Exemption | Literal["ruined"]:
        if error > policy.AS_NOISY * rounding:
            return "ruined"
        return Exemption("noisy reference", sample, name, signal.count, experiment, error / (rounding or 1), 0)

    if measured * policy.AS_NOISY * policy.LIMIT < smaller:
        return "ruined"
    if noise.base.fragments and narrowest_type(noise.base.fragments.graph) == np.float64:  # nothing is finer to ask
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
    own = noise.of_subject().centred_on(truth).only([name])
    is_sound = noise.is_reduced() or not own.measured or own.admits_overall(noise.subject.outputs)
    return found if is_sound else "beyond"


def is_truth_for_reference(experiments: Experiments) -> bool:
    """Say whether the reference and the graph that ran in float64 declare one precision.

    If the reference is the coarser, the sides were only named the other way round. If the graph is, its rounded
    weights would count as the reference's error.
    """
    base, reference = experiments.noise().base.fragments, experiments.trial.reference.fragments
    assert base
    return precision_rank(base.graph) == (precision_rank(reference.graph) if reference else FLOAT32_RANK)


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
    measured = measure(run.engine, graph, traced.values, DeclaredPrecision(quantized=True))
    lost = _lost(measured.centred_on(experiments.trial.other(run).outputs, run.names), flatten(run.outputs))
    return Erased(run, found, lost) if lost else None


def erasing_levels(replayer: Replayer) -> dict[str, Levels]:
    """Find the subject's values that a file which is not ONNX erases: on their own grid, or on that of a Concat."""
    graph, found = replayer.subject.graph, {}
    for name, levels in levels_of(replayer).items():
        for part in concatenated(graph, name):
            if holds_floats(value := replayer.subject.trace().values.get(part)) and 0 < spread_of(value) < levels.step:
                found[part] = levels
    return found


def _erased_in_a_file(experiments: Experiments, replayer: Replayer, erasing: dict[str, Levels]) -> Erased | None:
    """Find the elements that these grids move in the ONNX model, and see whether the file ruins them.

    The allowance is for a grid over each value's own range, which erases nothing.
    """
    subject, actual = replayer.subject, flatten(replayer.base.outputs)
    moved = flatten(outputs_on_levels(subject, erasing))
    allowance = experiments.noise().declared().centred_on(subject.outputs)
    for name, right in allowance.expected.items():
        if holds_floats(right) and name in moved and right.shape == actual[name].shape == moved[name].shape:
            actual[name] = np.where(allowance.beyond(name, moved[name]), actual[name], right)
    return Erased(subject, [], lost) if (lost := _lost(allowance, actual)) else None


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
