"""Every region is within its own rounding, and yet an output is ruined, or one operator is far less accurate."""

from collections.abc import Collection, Sequence
from operator import methodcaller

import numpy as np

from onnxparity import policy
from onnxparity.causes.finding import finding_at, picture_of, restore
from onnxparity.causes.located import Located
from onnxparity.errors import RunError
from onnxparity.findings import Fix, Role
from onnxparity.graph.model import Graph
from onnxparity.graph.quantization import Grid, grids, unrounded
from onnxparity.localize.bisect import minimal, shortest_prefix
from onnxparity.localize.clipping import opened_grids, share_clipped
from onnxparity.localize.faults import Localization, with_values_spliced
from onnxparity.localize.naming import nodes_to_name
from onnxparity.localize.region import Region
from onnxparity.localize.replay import Target
from onnxparity.noise.declared import narrowest_type, precision_rank, quantized_nodes
from onnxparity.noise.distance import length_of_difference
from onnxparity.noise.float64 import in_float64
from onnxparity.repair.cures import GraphCure, reconfigured
from onnxparity.repair.edits import splice
from onnxparity.sides.run import GraphRun
from onnxparity.tensors.spread import padding, signal_of, spread_of
from onnxparity.tensors.values import Array, Values, flatten, holds_floats
from onnxparity.verdict.experiments import Experiments
from onnxparity.verdict.survival import Erased, Erasure, erased_outputs
from onnxparity.wording import listing, quoted

_RECALIBRATE = "calibrate on inputs like these, or leave the value in float32"
UNSATURATE = 'quantize with reduce_range=True, or set "session.x64quantprecision" to "1"'
_MOST_REGIONS_IN_FLOAT64 = 3


def ruin(experiments: Experiments, names: Sequence[str]) -> Located:
    """The finding for outputs that rounding or clipping alone ruins."""
    if (erased := erased_outputs(experiments)) and (finding := _erasure(experiments, erased)):
        return finding
    regions = experiments.regions()
    if regions and (finding := _clipping(experiments, regions, names) or _in_one_region(experiments, regions, names)):
        return finding
    noise = experiments.noise()
    if (run := noise.quantized_run()) and (finding := _coarse_grids(experiments, run, names)):
        return finding
    whose = "Each region is within its own rounding, and together they" if regions else "Rounding alone is enough to"
    finding = Located("precision", f"{whose} ruin {quoted(names)}.")
    if noise.is_reduced():
        finding.at_fault = (noise.quantized_run() or noise.subject).role if regions else "unknown"
    return finding


def saturation(experiments: Experiments) -> Located:
    """The finding for a difference that goes once the quantized side's integer products are exact."""
    run, regions = experiments.noise().quantized_run(), experiments.regions()
    assert run and regions and run.engine.runtime.exact_integers
    pieces = [region.subject.graph for region in regions.replayed.saturated]
    nodes = [node for piece in pieces for node in piece.nodes if "MatMul" in node.op or "Conv" in node.op]
    summary = f"On this CPU, {run.engine.describe()} overflows 16 bits as it multiplies int8 weights"
    summary += f" in {listing(nodes, 3)}." if nodes else "."
    finding = finding_at("runtime-kernel", summary, {run.role: nodes[:1]}, UNSATURATE)
    finding.at_fault = run.role
    finding.cures = [reconfigured(run.role, methodcaller("with_options", **run.engine.runtime.exact_integers))]
    return finding


class _Error:
    """The error of some elements of the outputs, which an experiment should remove."""

    def __init__(self, experiments: Experiments, run: GraphRun, counted: dict[str, Array]) -> None:
        self._run, self._counted = run, counted
        self._right = flatten(experiments.trial.other(run).outputs)
        self.whole = self.of(run.outputs)

    @classmethod
    def in_outputs(cls, experiments: Experiments, run: GraphRun, names: Sequence[str]) -> "_Error":
        shapes = {name: array.shape for name, array in flatten(run.outputs).items() if name in names}
        sample = experiments.trial.sample
        return cls(
            experiments, run, {name: np.broadcast_to(~padding(shape, sample), shape) for name, shape in shapes.items()}
        )

    def of(self, outputs: Values) -> float:
        """The first output's error stands for all, as their scales may differ."""
        name, counted = next(iter(self._counted.items()))
        right, actual = self._right[name], flatten(outputs)[name]
        is_same_shape = right.shape == actual.shape == counted.shape
        return length_of_difference(right[counted], actual[counted]) if is_same_shape else np.inf

    def goes_with(self, graph: Graph) -> bool:
        try:
            outputs = self._run.compared(self._run.engine.unoptimized().run(graph, self._run.feeds))
        except RunError:
            return False
        return self.of(outputs) < policy.MOST * self.whole


def _erasure(experiments: Experiments, erased: Erased) -> Located | None:
    run, error = erased.run, _Error(experiments, erased.run, erased.lost)

    def is_cured(erasures: Collection[Erasure]) -> bool:
        return error.goes_with(unrounded(run.graph, [each.grid for each in erasures]))

    if not is_cured(erased.erasures):
        return None
    first, *others = minimal(erased.erasures, is_cured)
    summary = (
        f'The step of {first.grid.node} is {first.grid.step:.2g}, which erases "{first.tensor}", '
        f"whose values have a spread of {first.spread:.2g}."
    )
    finding = _at_grid(run, first.grid, summary)
    without = f"With that grid and {len(others):,} like it" if others else "With that grid"
    finding.details.append(f"{without} left unrounded, most of the error in {quoted(erased.lost)} goes.")
    return finding


def _clipping(experiments: Experiments, regions: Localization, names: Sequence[str]) -> Located | None:
    run = regions.replayer.subject
    if not regions.replayed.clipped:
        return None
    opened = opened_grids(run.graph, run.glance.values, run.graph)
    shares = {grid: share_clipped(grid, run.glance.values[grid.tensor], wider) for grid, wider in opened.items()}
    if not any(shares.values()) or not _Error.in_outputs(experiments, run, names).goes_with(
        unrounded(run.graph, opened.values())
    ):
        return None
    # Later grids clip too once the first is opened, so all are opened; the first that clips much is named.
    grid = next(grid for grid, share in shares.items() if share >= policy.MOST * max(shares.values()))
    tensor = run.glance.values[grid.tensor]
    summary = (
        f'{grid.node} clips {shares[grid]:.1%} of "{grid.tensor}": its calibrated range is {grid.low:.3g} to '
        f"{grid.high:.3g}, and the values reach from {tensor.min():.3g} to {tensor.max():.3g}."
    )
    finding = _at_grid(run, grid, summary)
    finding.details.append("With no activation clipped or rounded, most of the error goes.")
    return finding


def _coarse_grids(experiments: Experiments, run: GraphRun, names: Sequence[str]) -> Located | None:
    values = run.glance.values
    spreads = {grid: spread for grid in grids(run.graph, values) if (spread := spread_of(values[grid.tensor]))}
    if not spreads or not _Error.in_outputs(experiments, run, names).goes_with(unrounded(run.graph, spreads)):
        return None
    grid = max(spreads, key=lambda grid: grid.step / spreads[grid])
    summary = (
        f"The grids are too coarse. The worst is that of {grid.node}, with a step of {grid.step:.2g} for "
        f'"{grid.tensor}", whose values have a spread of {spreads[grid]:.2g}.'
    )
    finding = _at_grid(run, grid, summary)
    finding.details.append(f"With no activation rounded, most of the error in {quoted(names)} goes.")
    return finding


def _at_grid(run: GraphRun, grid: Grid, summary: str) -> Located:
    maker = run.graph.producer.get(grid.tensor)
    finding = finding_at("precision", summary, {run.role: filter(None, [maker, grid.node])}, _RECALIBRATE)
    finding.at_fault = run.role
    return finding


def _in_one_region(experiments: Experiments, regions: Localization, names: Sequence[str]) -> Located | None:
    """The region from which on the base's values remove most of the error, if that region alone makes the step."""
    replayer = regions.replayer
    error = _Error.in_outputs(experiments, replayer.subject, names)

    def left_by(targets: Sequence[Target]) -> float:
        try:
            return error.of(with_values_spliced(replayer, list(targets)))
        except RunError:
            return np.inf

    prefix = shortest_prefix(replayer.targets(), lambda targets: left_by(targets) < policy.MOST * error.whole)
    before, after = left_by(prefix[:-1]), left_by(prefix)
    # At an output, the base's value removes the error wherever it came from.
    region = replayer.region(*next(replayer.results(prefix[-1:])))
    if not after < policy.MOST * before or not policy.MOST * error.whole < before < np.inf:
        return None

    nodes = {part.run.role: nodes_to_name(region, part) for part in region.by_role if part.can_run}
    subject = region.subject
    errors = _errors_against_float64(region)
    noisy = max(errors, key=errors.__getitem__) if errors else subject.run.role
    if experiments.noise().is_reduced():
        noisy = subject.run.role
    kind = "quantization" if quantized_nodes(subject.graph) else f"{narrowest_type(subject.graph).name} rounding"
    summary = f"The {kind} of {listing(nodes.get(noisy) or nodes[subject.run.role])} ruins {quoted(names)}."
    finding = finding_at("precision", summary, nodes)
    finding.at_fault, finding.picture = noisy, picture_of(region, finding)
    finding.details.append(f"With the same result on both sides here, {1 - after / error.whole:.0%} of the error goes.")
    if errors:
        told = listing(f"the {role} by {amount:.2g}" for role, amount in errors.items())
        finding.details.append(f"Against float64, this region is off in {told}.")
    is_edited = region.base.can_run and (
        region.changes or precision_rank(subject.graph) != precision_rank(region.base.graph)
    )
    if is_edited and (edit := splice(region, replayer.links, noisy)):
        advice = f"keep {listing(nodes[noisy])} in float32" if experiments.noise().is_reduced() else restore(region)
        finding.fix, finding.cures = Fix(advice), [GraphCure(noisy, edit)]
    return finding


def _errors_against_float64(region: Region) -> dict[Role, float]:
    """Each side's root mean square error in this region; nothing if there is no float64 run."""
    part = region.base if region.base.can_run else region.subject
    if not (holds_floats(region.expected) and holds_floats(region.actual)) or part.trace.failures:
        return {}
    truth = (in_float64(part.engine, part.graph, part.values) or {}).get(part.output)
    if not holds_floats(truth) or not truth.shape == region.expected.shape == region.actual.shape:
        return {}
    results = zip(("reference", "candidate"), region.results_by_role, strict=True)
    errors: dict[Role, float] = {role: signal_of(truth, result).noise for role, result in results}  # type: ignore[misc]
    return errors if region.admits(truth) else {}


def inaccurate_operator(experiments: Experiments) -> str | None:
    """A note on the region that is far less accurate on one side than on the other, where the outputs survive."""
    if not (regions := experiments.regions()):
        return None
    readings, replayer = regions.replayed.readings, regions.replayer
    noisiest = sorted(readings, key=lambda target: -readings[target].error)[:_MOST_REGIONS_IN_FLOAT64]
    for result in replayer.results([each for each in noisiest if readings[each].error > policy.NOTEWORTHY / 2]):
        region = replayer.region(*result)
        errors = sorted(_errors_against_float64(region).items(), key=lambda entry: entry[1])
        if errors and errors[1][1] > policy.FAR_LESS_ACCURATE * errors[0][1]:
            (_, least), (role, most) = errors
            part = next((part for part in region.by_role if part.run.role == role and part.can_run), region.subject)
            return (
                f"The {role} computes {listing(nodes_to_name(region, part), 3)} far less accurately: against float64 "
                f"it is off by {most:.2g}, and the other side by {least:.2g}. The outputs survive it."
            )
    return None
