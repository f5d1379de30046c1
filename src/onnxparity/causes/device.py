"""A device rounds more than its file says: it computes float32 in float16, or keeps its sums in float16."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from operator import methodcaller

import numpy as np

from onnxparity import policy
from onnxparity.causes.explanation import Explanation, of_region
from onnxparity.causes.headroom import overflow
from onnxparity.causes.problem import Problem, has_low_precision, has_two_runtimes, hypothesis, is_beyond_rounding
from onnxparity.errors import RunError
from onnxparity.evidence.long_sums import PRODUCTS, one_signed_products, summed_in_float16
from onnxparity.evidence.replay.region import Region
from onnxparity.evidence.rounding.allowance import Allowance
from onnxparity.findings import Role
from onnxparity.graph import Node
from onnxparity.graph.precision import FLOAT16, as_written, narrowest_type
from onnxparity.repair.fixes import reconfigured
from onnxparity.report.sentences import keep_wide
from onnxparity.report.statement import NodeName, Text, statement
from onnxparity.sides.side import GraphRun, Run
from onnxparity.tensors.distance import relative_error, signal_of
from onnxparity.tensors.values import Value, Values, flatten, float_range, holds_floats, sample
from onnxparity.wording import percent

_UNUSED_BITS = 0x1FFE
"""Those of a float32 that a float16 leaves empty, but for the last, which Qualcomm's NPU sets."""
_ENOUGH_FRACTIONS = 4
"""A float32 number has those bits empty once in 4,096 times, so this many are no chance."""
_LARGEST = float_range(FLOAT16)[1]


@hypothesis("precision", is_beyond_rounding, has_two_runtimes)
def in_trial(problem: Problem) -> list[Explanation]:
    """Find a side whose float32 values are float16 numbers, and judge it as if the user had declared so."""
    trial = problem.trial
    for run in reversed(trial.runs):
        if run.side.narrow or (run.onnx and (run.onnx.engine.is_ort_on_this_cpu or _is_float16(run.onnx))):
            continue
        if _has_remedy(run) or not _gives_float16(run, trial.other(run)) or _gives_float16(trial.other(run), run):
            continue
        if not (declared := run.side.in_float16()):
            continue
        rest = problem.diagnose(trial.with_side(run.role, declared))
        found = Explanation("precision", computes_in_float16(run.role), declare_it(run.role), at_fault=run.role)
        found.details = [ALL_IS_ROUNDING] if rest.agrees else []
        found.fixes = [reconfigured(run.role, methodcaller("in_float16"))]
        return [*rest.explanations, found] if rest.agrees or rest.explanations else []
    return []


def _is_float16(run: GraphRun) -> bool:
    return narrowest_type(run.graph) == FLOAT16


def _has_remedy(run: Run) -> bool:
    """Say whether the user has asked its runtime for a narrow type, so that the finding can name that setting."""
    return bool(run.onnx and "precision" in run.onnx.engine.options)


def _gives_float16(run: Run, other: Run) -> bool:
    """Say whether most of the float32 values that a side has computed hold only float16 numbers."""
    traced = run.as_traced(other) if run.onnx or run.side.recording else None
    values: Values = run.outputs
    if traced:
        computed = (traced.shared_names or traced.graph.data) - set(traced.feeds)
        values = {name: each for name, each in traced.unfused_trace().values.items() if name in computed}
    verdicts = []
    for array in (sample(each, 256) for each in flatten(values).values() if each.dtype == np.float32):
        fractions = np.unique(array[np.isfinite(array) & (array != np.round(array))])
        if fractions.size >= _ENOUGH_FRACTIONS:
            verdicts.append(not (fractions.view(np.uint32) & _UNUSED_BITS).any())
    return 2 * sum(verdicts) > len(verdicts)


@hypothesis("precision", has_low_precision, has_two_runtimes)
def in_region(region: Region, problem: Problem) -> Explanation | None:
    """Explain a region that the device gets wrong though its kernels are right."""
    traced, replayed = region.traced, region.replayed
    if not (traced.can_run and holds_floats(region.actual) and holds_floats(region.expected)):
        return None
    if replayed.graph.computes_in_float16 and (found := _overflow(region)):
        return found
    if not replayed.graph.sums_in_float16 or not is_right_on_the_other_runtime(region):
        return None
    error = relative_error({"": region.expected}, {"": region.actual})
    for node in (node for node in replayed.graph.nodes if node.op in PRODUCTS):
        sums = summed_in_float16(replayed.graph, node, replayed.trace().values)
        if sums and relative_error({"": sums[0]}, {"": sums[1]}) >= policy.MOST * error:
            shown = sum_in_float16(node, replayed.engine.describe())
            return of_region(region, "precision", shown, keep_wide([node]), [node], at_fault=replayed.run.role)
    return None


def is_right_on_the_other_runtime(region: Region) -> bool:
    """Say whether the replayed piece agrees on the traced side's runtime, with each float16 result rounded."""
    written = region.replayed.edited(as_written(region.replayed.graph))
    return region.is_fixed_by(written.result(region.traced.engine))


def _overflow(region: Region) -> Explanation | None:
    """Find a value that float16 cannot hold, in a piece that agrees once its inputs are scaled down to fit."""
    traced, replayed = region.traced, region.replayed
    peaks = {node: _peak(map(region.values.get, (*node.inputs, *node.outputs))) for node in traced.graph.nodes}
    if not (node := next((node for node, peak in peaks.items() if peak > _LARGEST), None)):
        return None
    factor = _LARGEST / max(peaks.values()) / 2
    feeds = {
        name: each * each.dtype.type(factor) if holds_floats(each) else each for name, each in replayed.feeds.items()
    }
    right, scaled = (replace(replayed, feeds=feeds).result(part.engine) for part in (traced, replayed))
    if not (
        holds_floats(right) and holds_floats(scaled) and Allowance.assumed({"": right}, FLOAT16).admits({"": scaled})
    ):
        return None
    shown = fits_when_smaller(overflow(node, peaks[node], "float16", _LARGEST))
    return of_region(region, "precision", shown, rescale(node), [node], at_fault=replayed.run.role)


def _peak(values: Iterable[Value]) -> float:
    return max(
        (float(np.abs(each).max(initial=0, where=np.isfinite(each))) for each in values if holds_floats(each)),
        default=0,
    )


def long_sums(run: GraphRun) -> list[str]:
    """Write a note on each sum that a device would ruin, for a run that keeps its sums in float32."""
    notes = []
    with suppress(RunError):
        nodes = one_signed_products(run.graph)
        operands = run.graph.cut(node.inputs[0] for node in nodes)
        values = run.engine.unoptimized().run(operands, run.feeds) if nodes else {}
        for node in nodes:
            sums = summed_in_float16(run.graph, node, values)
            if sums and not (error := signal_of(*sums).error_to_spread) <= policy.FLOAT_CEILING:
                notes.append(long_sum(node, values[node.inputs[0]].shape[-1], error))
    return notes


# What the report says

ALL_IS_ROUNDING = "Judged as a float16 model, it agrees: no kernel is wrong."
SUMS_IN_FLOAT16 = "This runtime also keeps the running totals of its sums in float16, which an x86 CPU does not."


@statement
def computes_in_float16(role: Role) -> str:
    return f"The {role} computes this float32 model in float16: its results hold only float16 numbers."


def declare_it(role: Role) -> str:
    declaring = "add the option precision=float16 to it (@recording:precision=float16 for a recording)"
    return f"if the {role} is meant to, {declaring}; otherwise turn float16 off on the device"


@statement
def sum_in_float16(node: NodeName, runtime: str) -> str:
    return f"{runtime} adds up {node} in float16. The same terms, added in turn in float16, are as far off."


@statement
def fits_when_smaller(loss: Text) -> str:
    return f"{loss} On smaller inputs the region agrees."


def rescale(node: Node) -> str:
    return f"scale the values at {node} down, or run it in float32 on the CPU"


def long_sum(node: Node, terms: int, error: float) -> str:
    loss = f"is off by {percent(error)} of its spread" if error < np.inf else "overflows"
    return (
        f"{node} adds {terms:,} terms. This runtime does that in float32. Added in float16, as on Arm and WebGPU, "
        f"the result {loss}: compare on that device, or keep the node in float32."
    )
