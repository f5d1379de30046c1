"""A quantizer's range clips or erases the signal."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from onnxparity import policy
from onnxparity.causes.explanation import Explanation
from onnxparity.causes.problem import Problem, has_low_precision, has_no_finding, hypothesis, is_rounding
from onnxparity.causes.rounding import OutputError, has_ruined_scores, nodes_at
from onnxparity.evidence.bisect import minimal
from onnxparity.evidence.error_left import error_left
from onnxparity.evidence.experiments import Experiments
from onnxparity.evidence.ranges import range_of, refitted, survey
from onnxparity.evidence.replay.faults import Localization
from onnxparity.evidence.replay.region import Region
from onnxparity.evidence.replay.replayer import Replayer, acts_as_relu, opened_grids, share_clipped
from onnxparity.evidence.signal_to_noise import erased_outputs
from onnxparity.findings import Cause, Range
from onnxparity.graph.quantization import Grid, dequantizers, grids, unrounded
from onnxparity.limits import MAX_SURVEYED
from onnxparity.repair.fixes import GraphFix, splice
from onnxparity.repair.rescue import nodes_to_exclude
from onnxparity.report.statement import NodeName, statement
from onnxparity.sides.side import GraphRun
from onnxparity.sides.trial import Trial
from onnxparity.tensors.values import Array, precise, sample, without_sentinels
from onnxparity.wording import count, quoted

_MOST_TO_PRUNE = 8
"""Up to this many bad ranges are each tried for leaving out. With more, the calibration as a whole is wrong."""
_ENOUGH = 1 << 15
"""Elements of a value that are looked at. It caps the cost."""
_NEARLY = 0.05
"""A range is left out if fitting it removes less than this share of the error."""


@hypothesis("calibration", is_rounding)
def in_trial(problem: Problem) -> list[Explanation]:
    return _explained(problem)


@hypothesis("calibration", has_low_precision)
def in_region(region: Region, problem: Problem) -> Explanation | None:
    """Explain a range that starts at zero as if it stood for a Relu, where the reference has negative values."""
    if not (grid := acts_as_relu(region)):
        return None
    replayed = region.replayed
    seen = range_of(grid, region.sources.get(grid.tensor, grid.tensor), [replayed.trace().values[grid.tensor]])
    assert replayed.run.onnx
    return replace(_at_grid(replayed.run.onnx, grid, seen, RECALIBRATE), details=[REGION_UNCLIPPED])


@hypothesis("calibration", has_no_finding)
def in_the_end(problem: Problem, found: list[Explanation]) -> list[Explanation]:
    return _explained(problem) if has_ruined_scores(problem) else found


def _explained(problem: Problem) -> list[Explanation]:
    experiments, names = problem.experiments, problem.failing
    if not (run := experiments.noise().quantized_run()) or not names:
        return []
    regions = experiments.regions()
    found = regions and _bad_ranges(problem, regions.replayer)
    found = found or _erasure(experiments) or _outliers(experiments, run, names)
    found = found or (regions and _clipping(experiments, regions, names))
    return [found] if found else []


def _bad_ranges(problem: Problem, replayer: Replayer) -> Explanation | None:
    """Fit the ranges that do not suit the inputs, and see whether most of the error goes, here or on all of them.

    The fix is left to `--fix` to verify, which keeps some samples out of the fitting.
    """
    trial, run = problem.trial, replayer.replayed
    trials = (problem.samples.held_trials(MAX_SURVEYED) if problem.samples and trial.given else []) or [trial]
    ranges = survey(replayer, [trial, *trials])

    def left_by(chosen: Iterable[Grid], tried: list[Trial]) -> float:
        return error_left(run, refitted(replayer, ranges, chosen), tried, problem.failing)

    if not (bad := [grid for grid, each in ranges.items() if each.is_bad]):
        return None
    tried = trials if left_by(bad, trials) < policy.MOST else [trial]
    if not (left := left_by(bad, tried)) < policy.MOST:
        return None
    if len(bad) <= _MOST_TO_PRUNE:
        nearly = min(left + _NEARLY, policy.MOST)
        left = left_by(bad := minimal(bad, lambda chosen: left_by(chosen, tried) < nearly), tried)
    found = _at_grid(run, bad[0], ranges[bad[0]], RECALIBRATE)
    found.details = [ranges_fitted(len(bad) - 1, len(trials), left)]
    return found


def _erasure(experiments: Experiments) -> Explanation | None:
    if not (erased := erased_outputs(experiments)):
        return None
    run, error = erased.run, OutputError(experiments, erased.run, erased.lost)
    tensors = {each.grid: each.tensor for each in erased.erasures}
    return _too_coarse(experiments, run, error, tensors, erased.lost)


def _outliers(experiments: Experiments, run: GraphRun, names: Sequence[str]) -> Explanation | None:
    """Test the grids whose range is set by a mask's fill value or by an outlier."""
    arrays = {grid: run.trace().values[grid.tensor] for grid in grids(run.graph, run.trace().values)}
    masked = (grid for grid, array in arrays.items() if not without_sentinels(precise(sample(array, _ENOUGH))).all())
    tensors = {grid: grid.tensor for grid in [*masked, *(grid for grid, array in arrays.items() if _outlier(array))]}
    return _too_coarse(experiments, run, OutputError.in_outputs(experiments, run, names), tensors, names)


def _outlier(array: Array) -> tuple[float, float] | None:
    """Give an array's largest magnitude, and the one that 99% stay within, if the two are far apart."""
    sizes = np.abs(precise(sample(array, _ENOUGH)))
    usual, largest = np.quantile(sizes[sizes > 0], 0.99) if (sizes > 0).any() else np.inf, np.abs(precise(array)).max()
    return (float(largest), float(usual)) if largest > policy.OUTLIER * usual else None


def _too_coarse(
    experiments: Experiments, run: GraphRun, error: OutputError, tensors: dict[Grid, str], outputs: Iterable[str]
) -> Explanation | None:
    """Explain grids whose range holds all their values, and is too wide for the part of each that `tensors` names."""

    def is_fixed_by(chosen: Collection[Grid]) -> bool:
        return error.goes_with(unrounded(run.graph, [opened.get(grid, grid) for grid in chosen]))

    # One step can be so large that the end of the range lies short of the ordinary values.
    opened = opened_grids(run.graph, run.trace().values, run.graph)

    if not tensors or not is_fixed_by(tensors):
        return None
    grid, *others = minimal(list(tensors), is_fixed_by)
    whole, part = (precise(run.trace().values[name]).ravel() for name in (grid.tensor, tensors[grid]))
    part = part[np.isfinite(part)]
    regions = experiments.regions()
    name = (regions and regions.replayer.links.partner(tensors[grid])) or tensors[grid]
    is_ordinary, advice, reasons = without_sentinels(part), RECALIBRATE, []
    if not is_ordinary.all():
        advice, reasons = MASK_IN_FLOAT, [mask_sets_range(part[~is_ordinary][0])]
        part = part[is_ordinary]
    elif tensors[grid] != grid.tensor:
        concat = next(node for node in run.graph.readers[tensors[grid]] if node.op == "Concat")
        advice, reasons = OPERANDS_APART, [concat_sets_range(concat, name)]
    elif outlier := _outlier(whole):
        advice, reasons = OUTLIER_IN_FLOAT, [outlier_sets_range(*outlier)]
        part = part[np.abs(part) <= outlier[1]]
    found = _at_grid(run, grid, range_of(grid, name, [part]), advice)
    found.details = [*reasons, grids_unrounded(len(others), outputs)]
    if reasons and regions and regions.replayer.traced.onnx:
        _add_widening(found, regions.replayer, tensors)
    return found


def _add_widening(found: Explanation, replayer: Replayer, removed: Iterable[Grid]) -> None:
    """Fix an explanation by taking these grids out, if each is a region of its own."""
    graph, links = replayer.replayed.graph, replayer.links
    names = [node.outputs[0] for grid in removed for node in dequantizers(graph, grid.node.outputs[0]) or ()]
    regions = [replayer.region((name, links[name].traced), None) for name in names if name in links]
    edits = [splice(region, links, replayer.replayed.role) for region in regions]
    if len(regions) == len(names) and None not in edits:
        found.fixes = [GraphFix(replayer.replayed.role, edit) for edit in edits if edit]
        found.kept_wide = nodes_to_exclude(regions)


def _clipping(experiments: Experiments, regions: Localization, names: Sequence[str]) -> Explanation | None:
    """Explain clipping that is most of the error only together with the rounding of the activations."""
    run = regions.replayer.replayed
    if not regions.replay.clipped:
        return None
    values = run.trace().values
    opened = opened_grids(run.graph, values, run.graph)
    shares = {grid: share_clipped(grid, values[grid.tensor], wider) for grid, wider in opened.items()}
    error = OutputError.in_outputs(experiments, run, names)
    if not any(shares.values()) or not error.goes_with(unrounded(run.graph, opened.values())):
        return None
    # Later grids clip too once the first is opened, so all are opened; the first that clips much is named.
    grid = next(grid for grid, share in shares.items() if share >= policy.MOST * max(shares.values()))
    tensor = np.maximum(values[grid.tensor], opened[grid].low)
    found = _at_grid(run, grid, range_of(grid, grid.tensor, [tensor]), RECALIBRATE)
    found.details = [ACTIVATIONS_UNCLIPPED]
    return found


def _at_grid(run: GraphRun, grid: Grid, seen: Range, advice: str) -> Explanation:
    cause: Cause = "calibration" if grid.is_calibrated else "precision"
    shown = range_is_wrong(seen.tensor, seen.calibrated, seen.seen, seen.clipped, seen.levels_used, seen.levels)
    return Explanation(cause, shown, advice, {run.role: nodes_at(run, grid)}, run.role)


# What the report says

RECALIBRATE = "calibrate on inputs like these, or let --fix FILE fit the ranges to them"
MASK_IN_FLOAT = "leave the mask and the scores that it is added to in float32, or use a fill value such as -30"
OPERANDS_APART = "leave the Concat in float32, or give its operands as separate outputs"
OUTLIER_IN_FLOAT = "leave this value in float32, or smooth its outliers away, as SmoothQuant does"
REGION_UNCLIPPED = "Without that clipping, the region agrees."
ACTIVATIONS_UNCLIPPED = "With no activation clipped or rounded, most of the error goes away."


@statement
def range_is_wrong(
    tensor: str, calibrated: Sequence[float], seen: Sequence[float], clipped: float, levels_used: int, levels: int
) -> str:
    ranges = "is calibrated for {:.3g} to {:.3g}, and its values reach from {:.3g} to {:.3g}".format(*calibrated, *seen)
    return f'"{tensor}" {ranges}: {clipped:.1%} are clipped, and they use {levels_used:,} of {levels:,} levels.'


def ranges_fitted(others: int, samples: int, left: float) -> str:
    which = f"that range and {count(others, 'other')}" if others else "that range"
    return f"With {which} fitted to {count(samples, 'input')}, {1 - left:.0%} of the error goes away."


def mask_sets_range(fill: float) -> str:
    return f"A mask's fill value of {fill:.3g} sets the range."


def concat_sets_range(node: NodeName, tensor: str) -> str:
    return f'{node} gives "{tensor}" one scale with operands that are far larger.'


def outlier_sets_range(largest: float, usual: float) -> str:
    return f"An outlier of {largest:.3g} sets the range, while 99% of the values are within {usual:.2g}."


def grids_unrounded(others: int, outputs: Iterable[str]) -> str:
    grids = f"that grid and {others:,} like it" if others else "that grid"
    return f"Without the rounding to {grids}, most of the error in {quoted(outputs)} goes away."
