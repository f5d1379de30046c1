"""A quantized foreign file's ranges do not fit the inputs, or a grid erases a part of an output."""

from collections.abc import Sequence

import numpy as np

from onnxparity import policy
from onnxparity.causes.calibration import OPERANDS_APART
from onnxparity.causes.explanation import Explanation
from onnxparity.causes.problem import (
    Problem,
    has_a_foreign_side,
    has_no_finding,
    hypothesis,
    is_beyond_rounding,
    is_rounding,
)
from onnxparity.evidence.replay.replayer import Replayer, levels_of, outputs_on_levels
from onnxparity.evidence.signal_to_noise import erased_outputs, erasing_levels
from onnxparity.findings import Role
from onnxparity.graph import Node
from onnxparity.report.statement import statement
from onnxparity.sides.parts import Levels
from onnxparity.tensors.distance import length_of_difference, norm_of_difference, spread_of
from onnxparity.tensors.values import Array, Values, flatten
from onnxparity.wording import count, percent


@hypothesis("calibration", has_a_foreign_side, is_rounding)
def in_trial(problem: Problem) -> list[Explanation]:
    regions = problem.experiments.regions()
    if not (regions and regions.replayer.traced.grids):
        return []
    return list(filter(None, [_erasure(problem, regions.replayer) or _bad_ranges(regions.replayer)]))


@hypothesis("runtime-kernel", has_a_foreign_side, has_no_finding, is_beyond_rounding)
def in_the_end(problem: Problem, found: list[Explanation]) -> list[Explanation]:
    """Blame the runtime, if the file agrees when it is run with each operator apart."""
    regions = problem.experiments.regions()
    if not (regions and (traced := regions.replayer.traced).grids):
        return found
    allowance = problem.experiments.noise().declared().centred_on(regions.replayer.replayed.outputs)
    if not allowance.confirms_fix(traced.outputs, traced.compared(regions.replayer.values)):
        return found
    return [Explanation("runtime-kernel", right_when_apart(traced.side.version()), FEWER_BITS, at_fault=traced.role)]


def _erasure(problem: Problem, replayer: Replayer) -> Explanation | None:
    """Put the ONNX model on one erasing grid alone, and see whether it loses the same part of an output."""
    if not (erased := erased_outputs(problem.experiments)) or not erased.is_of_a_part:
        return None
    traced, replayed = replayer.traced, replayer.replayed
    output, lost = next(iter(erased.lost.items()))
    right, wrong = (flatten(run.outputs)[output][lost] for run in (replayed, traced))
    for name, levels in erasing_levels(replayer).items():
        moved = flatten(outputs_on_levels(replayed, {name: levels})).get(output)
        left = np.inf if moved is None else length_of_difference(moved[lost], wrong)
        if left < policy.MOST * length_of_difference(right, wrong):
            shown = part_erased(name, levels.step, spread_of(replayed.trace().values[name]))
            return Explanation("calibration", shown, OPERANDS_APART, _makers(replayer, name), traced.role)
    return None


def _bad_ranges(replayer: Replayer) -> Explanation | None:
    """Put the ONNX model on the file's grids, and then on grids of as many levels that are fitted to this input."""
    traced, replayed = replayer.traced, replayer.replayed
    values, levels = replayed.trace().values, levels_of(replayer)
    fitted = {name: _fitted(each, values[name]) for name, each in levels.items()}
    if not (bad := {name: fitted[name] for name in levels if _is_bad(levels[name], fitted[name], values[name])}):
        return None

    def error_of(outputs: Values) -> float:
        return sum(norm_of_difference(replayed.outputs, outputs).values())

    real = error_of(traced.outputs)
    before, after = (error_of(outputs_on_levels(replayed, each)) for each in (levels, levels | bad))
    if not (policy.MOST * real < before < np.inf and after < policy.MOST * min(before, real)):
        return None
    name = min(bad, key=replayed.graph.place_of)
    calibrated, seen = (levels[name].low, levels[name].high), (values[name].min(), values[name].max())
    shown, nodes = ranges_do_not_fit(name, calibrated, seen, len(bad) - 1), _makers(replayer, name)
    told = fitted_ranges_cure(1 - after / before)
    return Explanation("calibration", shown, CALIBRATE_AGAIN, nodes, traced.role, details=[told])


def _makers(replayer: Replayer, name: str) -> dict[Role, list[Node]]:
    """Give each side's node that makes one of the replayed side's values."""
    places = (replayer.replayed, name), (replayer.traced, replayer.links.partner(name) or "")
    return {run.role: [run.graph.producer[own]] for run, own in places if own in run.graph.producer}


def _fitted(levels: Levels, array: Array) -> Levels:
    low, high = min(float(array.min()), 0), max(float(array.max()), 0)
    return Levels(levels.step * (high - low) / (levels.high - levels.low) or levels.step, low, high)


def _is_bad(levels: Levels, fitted: Levels, array: Array) -> bool:
    outside = np.mean((array < levels.low - levels.step) | (array > levels.high + levels.step))
    return bool(outside > policy.CLIPS_MUCH or levels.step > policy.TOO_WIDE * fitted.step)


# What the report says

CALIBRATE_AGAIN = "convert again, with calibration data like these inputs"
FEWER_BITS = "a guess: on x86 without VNNI, products of bytes saturate, so use 7-bit weights (NNCF's overflow_fix)"


@statement
def right_when_apart(runtime: str | None) -> str:
    return f"The file is right when each operator runs apart. The kernels that {runtime} fuses them into are not."


@statement
def ranges_do_not_fit(value: str, calibrated: Sequence[float], seen: Sequence[float], others: int) -> str:
    spans = "calibrated for {:.3g} to {:.3g}, and holds {:.3g} to {:.3g} here".format(*calibrated, *seen)
    return f'"{value}" is {spans}.' + (f" The same goes for {count(others, 'other range')}." if others else "")


@statement
def fitted_ranges_cure(share: float) -> str:
    return f"On the file's grids, the ONNX model errs as the file does. Fitted ranges remove {percent(share)} of that."


@statement
def part_erased(operand: str, step: float, spread: float) -> str:
    return f'One step of the grid is {step:.3g}, which erases "{operand}", whose spread is {spread:.3g}.'
