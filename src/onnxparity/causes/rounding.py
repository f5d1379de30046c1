"""Every region is within its own rounding, and yet an output is ruined, or one operator is far less accurate."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from onnxparity import policy
from onnxparity.causes.device import SUMS_IN_FLOAT16
from onnxparity.causes.explanation import Explanation, picture_of, restore
from onnxparity.causes.problem import Problem, has_no_finding, hypothesis, is_rounding
from onnxparity.errors import RunError
from onnxparity.evidence.bisect import shortest_prefix
from onnxparity.evidence.exemptions import ruined_operands
from onnxparity.evidence.experiments import Experiments
from onnxparity.evidence.replay.faults import Localization, with_values_spliced
from onnxparity.evidence.replay.region import Region, nodes_to_name
from onnxparity.evidence.replay.replayer import Target
from onnxparity.evidence.rounding.float64 import in_float64
from onnxparity.findings import ROLES, Role
from onnxparity.graph import Graph, Node
from onnxparity.graph.precision import narrowest_type, precision_rank, quantized_nodes
from onnxparity.graph.quantization import Grid, grids, unrounded
from onnxparity.repair.fixes import GraphFix, splice
from onnxparity.repair.rescue import nodes_to_exclude
from onnxparity.report.sentences import keep_wide
from onnxparity.report.statement import NodeName, Nodes, statement
from onnxparity.sides.side import GraphRun
from onnxparity.tensors.distance import is_padding, length_of_difference, signal_of, spread_of
from onnxparity.tensors.values import Array, Values, flatten, holds_floats
from onnxparity.wording import listing, quoted

_MOST_REGIONS_IN_FLOAT64 = 3


@hypothesis("precision", is_rounding)
def in_trial(problem: Problem) -> list[Explanation]:
    is_unmeasured = any(side.bits for side in problem.trial.pair.sides) and not problem.experiments.regions()
    return [] if problem.tolerance or is_unmeasured else [_ruin(problem.experiments, problem.failing)]


@hypothesis("precision", has_no_finding)
def in_the_end(problem: Problem, found: list[Explanation]) -> list[Explanation]:
    return [_ruin(problem.experiments, problem.failing)] if has_ruined_scores(problem) else found


def has_ruined_scores(problem: Problem) -> bool:
    """Say whether labels differ because the scores which they are drawn from are ruined."""
    experiments = problem.experiments
    if not problem.is_beyond_rounding or not (regions := experiments.regions()):
        return False
    return experiments.noise().is_reduced() and bool(ruined_operands(experiments, regions))


def _ruin(experiments: Experiments, names: Sequence[str]) -> Explanation:
    """Explain outputs that rounding alone ruins, as narrowly as an experiment allows."""
    regions, noise = experiments.regions(), experiments.noise()
    if regions and regions.replayer.traced.names_nodes and not regions.replayer.traced.onnx:
        return Explanation("precision", regions_ruin(names), at_fault=regions.replayer.traced.role)
    if regions and (found := _in_one_region(experiments, regions, names)):
        return found
    if (run := noise.quantized_run()) and (found := _coarse_grids(experiments, run, names)):
        return found
    if not regions:
        return Explanation("precision", rounding_ruins(names))
    coarser = (noise.quantized_run() or noise.opposite).role
    return Explanation("precision", regions_ruin(names), at_fault=coarser if noise.is_reduced() else "unknown")


class OutputError:
    """The error of some elements of the outputs, which an experiment should remove."""

    def __init__(self, experiments: Experiments, run: GraphRun, counted: dict[str, Array]) -> None:
        self._run, self._counted = run, counted
        self._right = flatten(experiments.trial.other(run).outputs)
        self.whole = self.of(run.outputs)

    @classmethod
    def in_outputs(cls, experiments: Experiments, run: GraphRun, names: Sequence[str]) -> "OutputError":
        shapes = {name: array.shape for name, array in flatten(run.outputs).items() if name in names}
        padding = experiments.trial.padding
        counted = {name: np.broadcast_to(~is_padding(shape, padding), shape) for name, shape in shapes.items()}
        return cls(experiments, run, counted)

    def of(self, outputs: Values) -> float:
        """Measure it in other outputs. The first output's error stands for all, as their scales may differ."""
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


def _coarse_grids(experiments: Experiments, run: GraphRun, names: Sequence[str]) -> Explanation | None:
    values = run.trace().values
    spreads = {grid: spread for grid in grids(run.graph, values) if (spread := spread_of(values[grid.tensor]))}
    if not spreads or not OutputError.in_outputs(experiments, run, names).goes_with(unrounded(run.graph, spreads)):
        return None
    grid = max(spreads, key=lambda grid: grid.step / spreads[grid])
    shown = grids_too_coarse(grid.node, grid.step, grid.tensor, spreads[grid])
    nodes, told = {run.role: nodes_at(run, grid)}, [activations_unrounded(names)]
    return Explanation("precision", shown, keep_wide(nodes[run.role]), nodes, run.role, details=[*told])


def nodes_at(run: GraphRun, grid: Grid) -> list[Node]:
    return list(filter(None, [run.graph.producer.get(grid.tensor), grid.node]))


def _in_one_region(experiments: Experiments, regions: Localization, names: Sequence[str]) -> Explanation | None:
    """Find the region from which on the traced values remove most of the error, if that region alone makes the step."""
    replayer = regions.replayer
    error = OutputError.in_outputs(experiments, replayer.replayed, names)

    def left_by(targets: Sequence[Target]) -> float:
        try:
            return error.of(with_values_spliced(replayer, targets))
        except RunError:
            return np.inf

    prefix = shortest_prefix(replayer.targets(), lambda targets: left_by(targets) < policy.MOST * error.whole)
    before, after = left_by(prefix[:-1]), left_by(prefix)
    # At an output, the traced side's value removes the error wherever it came from.
    region = replayer.region(*next(replayer.results(prefix[-1:])))
    if not after < policy.MOST * before or not policy.MOST * error.whole < before < np.inf:
        return None

    nodes = {part.run.role: nodes_to_name(region, part) for part in region.by_role if part.can_run}
    traced, replayed, is_reduced = region.traced, region.replayed, experiments.noise().is_reduced()
    errors = _errors_against_float64(region)
    noisy = max(errors, key=errors.__getitem__) if errors and not is_reduced else replayed.run.role
    dtype = None if quantized_nodes(replayed.graph) else narrowest_type(replayed.graph).name
    shown = region_ruins(nodes.get(noisy) or nodes[replayed.run.role], dtype, names)
    found = Explanation("precision", shown, nodes=nodes, at_fault=noisy, picture=picture_of(region, nodes))
    found.details = [region_held(1 - after / error.whole)]
    if noisy == replayed.run.role and replayed.graph.sums_in_float16:
        found.details.append(SUMS_IN_FLOAT16)
    if errors:
        found.details.append(against_float64(errors))
    is_edited = traced.can_run and (region.changes or precision_rank(replayed.graph) != precision_rank(traced.graph))
    if is_edited and not replayed.graph.computes_in_float16 and (edit := splice(region, replayer.links, noisy)):
        found.advice = keep_wide(nodes[noisy]) if is_reduced else restore(region)
        found.fixes = [GraphFix(noisy, edit)]
        found.kept_wide = nodes_to_exclude([region]) if is_reduced else []
    return found


def _errors_against_float64(region: Region) -> dict[Role, float]:
    """Measure each side's root mean square error in this region; nothing if there is no float64 run."""
    part = region.traced if region.traced.can_run else region.replayed
    if not (holds_floats(region.expected) and holds_floats(region.actual)) or part.trace().failures:
        return {}
    truth = (in_float64(part.engine, part.graph, part.trace().values) or {}).get(part.output)
    if not holds_floats(truth) or not truth.shape == region.expected.shape == region.actual.shape:
        return {}
    results = zip(ROLES, region.results_by_role, strict=True)
    return {role: signal_of(truth, result).noise for role, result in results} if region.admits(truth) else {}


def inaccurate_operator(experiments: Experiments) -> str | None:
    """Write a note on the region that is far less accurate on one side than on the other, where the outputs survive."""
    if not (regions := experiments.regions()):
        return None
    readings, replayer = regions.replay.readings, regions.replayer
    noisiest = sorted(readings, key=lambda target: -readings[target].error)[:_MOST_REGIONS_IN_FLOAT64]
    for result in replayer.results([each for each in noisiest if readings[each].error > policy.NOTEWORTHY / 2]):
        region = replayer.region(*result)
        errors = sorted(_errors_against_float64(region).items(), key=lambda entry: entry[1])
        if errors and errors[1][1] > policy.FAR_LESS_ACCURATE * errors[0][1]:
            (_, least), (role, most) = errors
            part = next((part for part in region.by_role if part.run.role == role and part.can_run), region.replayed)
            return _less_accurate(role, nodes_to_name(region, part), most, least)
    return None


# What the report says


@statement
def grids_too_coarse(node: NodeName, step: float, tensor: str, spread: float) -> str:
    worst = f'{node}, with a step of {step:.2g} for "{tensor}", whose values have a spread of {spread:.2g}'
    return f"The grids are too coarse. The worst is that of {worst}."


@statement
def region_ruins(nodes: Nodes, dtype: str | None, outputs: Iterable[str]) -> str:
    rounding = f"{dtype} rounding" if dtype else "quantization"
    return f"The {rounding} of {listing(nodes)} causes most of the error in {quoted(outputs)}."


@statement
def regions_ruin(outputs: Iterable[str]) -> str:
    return f"Each region is within its own rounding, and together they cause the error in {quoted(outputs)}."


@statement
def rounding_ruins(outputs: Iterable[str]) -> str:
    return f"Rounding alone is enough to ruin {quoted(outputs)}."


def activations_unrounded(outputs: Iterable[str]) -> str:
    return f"With no activation rounded, most of the error in {quoted(outputs)} goes."


def region_held(share: float) -> str:
    return f"With the same result on both sides here, {share:.0%} of the error goes."


def against_float64(errors: Mapping[Role, float]) -> str:
    told = listing(f"the {role} by {amount:.2g}" for role, amount in errors.items())
    return f"Against float64, this region is off in {told}."


def _less_accurate(role: Role, nodes: Nodes, error: float, other_error: float) -> str:
    errors = f"against float64 it is off by {error:.2g}, and the other side by {other_error:.2g}"
    return f"The {role} computes {listing(nodes, 3)} far less accurately: {errors}. The outputs survive it."
