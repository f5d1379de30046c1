"""The experiments behind the exemptions. Each takes one supposed reason away, and measures what error is left."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from onnxparity import policy
from onnxparity.errors import RunError
from onnxparity.evidence.as_written import collisions, values_in_float32
from onnxparity.evidence.experiments import Experiments
from onnxparity.evidence.replay.faults import Localization, with_values_spliced
from onnxparity.evidence.replay.flips import Flip, first_flip, tied_nodes
from onnxparity.evidence.replay.optimizer import Windows, optimizes, unoptimized_outputs
from onnxparity.evidence.replay.region import Region
from onnxparity.evidence.replay.replayer import (
    acts_as_relu,
    has_signed_weights,
    levels_of,
    opened_grids,
    outputs_on_levels,
)
from onnxparity.evidence.rounding.measure import choices_of, with_ties_as_in
from onnxparity.findings import Role, Signal, Waiver
from onnxparity.graph import Node
from onnxparity.graph.likeness import is_narrowed
from onnxparity.graph.precision import DeclaredPrecision, quantized_nodes, rounding_nodes
from onnxparity.graph.quantization import unrounded
from onnxparity.runtimes.ort import OnnxRuntime
from onnxparity.sides.engine import trace
from onnxparity.sides.side import GraphRun, Run, built_in_engine
from onnxparity.sides.trial import Trial
from onnxparity.tensors.detections import Detections, could_hold_boxes
from onnxparity.tensors.distance import identical, norm_of_difference, signal_of
from onnxparity.tensors.values import Array, Values, flatten, has_nan, holds_floats, is_float, widened

_RANKING = ("NonMaxSuppression", "TopK")


@dataclass(frozen=True)
class Removal:
    """An experiment that leaves no more than rounding of a difference."""

    kind: Waiver
    experiment: str
    score: float = 0.0
    """What it leaves, in units of rounding."""
    outputs: Mapping[Role, Values] = field(default_factory=dict)
    """What the side that it changes gives with the difference taken out."""
    regions: frozenset[str] = frozenset()
    flip: Flip | None = None


def removal(experiments: Experiments) -> Removal | None:
    """Look for a harmless reason for an output that is beyond its allowance, or for a region at fault."""
    if not (regions := experiments.regions()):
        return _tie_without_regions(experiments)
    faulty = _faulty(regions)
    if faulty and all(map(tied_nodes, faulty)):
        return _tie(experiments, regions, faulty)
    if faulty or not regions.replay.complete:
        return None
    is_sound, replayed = _is_optimizer_sound(experiments), experiments.noise().opposite
    told = "every region agrees, and the whole error is within the whole measured noise"
    has_own_grids = bool(regions.replayer.traced.side.bits)
    if is_sound and not has_own_grids and (found := _left("overall", told, experiments, replayed, replayed.outputs)):
        return found
    if found := _tie(experiments, regions, []) or _shared_grid(experiments):
        return found
    if is_sound and has_own_grids:
        return _by_its_own_grids(experiments, regions)
    if is_sound and (found := _unclipped("clipping", experiments, regions)):
        return found
    return _saturation(experiments, regions)


def _faulty(regions: Localization | None) -> list[Region]:
    return [region for fault in regions.faults for region in fault.regions] if regions else []


def _left(
    kind: Waiver, experiment: str, experiments: Experiments, run: Run, outputs: Values, regions: Iterable[Region] = ()
) -> Removal | None:
    """Give the removal, if these outputs in the place of a run's agree with the other side's."""
    score = experiments.noise().of_both().centred_on(experiments.trial.other(run).outputs).overall_score(outputs)
    names = frozenset(region.replayed.output for region in regions)
    return Removal(kind, experiment, score, {run.role: outputs}, names) if score <= policy.LIMIT else None


def _spliced(
    kind: Waiver, experiment: str, experiments: Experiments, regions: Localization, chosen: list[Region]
) -> Removal | None:
    """Put the traced side's results in the place of these regions'."""
    try:
        outputs = with_values_spliced(regions.replayer, [(each.replayed.output, each.traced.output) for each in chosen])
    except RunError:
        return None
    return _left(kind, experiment, experiments, regions.replayer.replayed, outputs, chosen)


def _is_optimizer_sound(experiments: Experiments) -> bool:
    """Say whether each side agrees with its unoptimized run. Regions are replayed unoptimized, and cannot tell."""
    for run in experiments.trial.graph_runs:
        plain = unoptimized_outputs(run) if optimizes(run.engine) else run.outputs
        if isinstance(plain, RunError):
            return False
        allowance = experiments.noise().of_both().centred_on(plain)
        # A reduced precision moves the tails of a saturated softmax by factors that no few draws can bound.
        if not (allowance.above_last_bits() if experiments.noise().is_reduced() else allowance).admits(run.outputs):
            return False
    return True


def _by_its_own_grids(experiments: Experiments, regions: Localization) -> Removal | None:
    """Explain a quantized file that is not ONNX, each operator of which is right on its own grid.

    The outputs' allowance only guesses at those grids. Clipping is no rounding, so it may not dwarf what is.
    """
    replayer = regions.replayer
    traced, replayed = replayer.traced, replayer.replayed
    score = experiments.noise().declared().centred_on(traced.compared(replayer.values)).score(traced.outputs)
    if score > policy.LIMIT:
        return None  # the run that was looked into is not the one that was judged
    levels, clipped = levels_of(replayer), {*replayed.feeds, *(each.replayed.output for each in regions.replay.clipped)}
    ranges = {name: levels[name] for name in levels.keys() & clipped}
    endless = {name: replace(each, low=-np.inf, high=np.inf) for name, each in levels.items()}
    clipping, rounding = (
        norm_of_difference(replayed.outputs, outputs)
        for outputs in (outputs_on_levels(replayed, ranges, rounds=False), outputs_on_levels(replayed, endless))
    )
    is_slight = all(clipping[name] <= policy.CLIPPING_OVER_ROUNDING * rounding[name] < np.inf for name in clipping)
    told = "each operator is right on its own grid, and the operators together give the outputs"
    return Removal("overall" if is_slight or not ranges else "clipping", told, score)


def _saturation(experiments: Experiments, regions: Localization) -> Removal | None:
    """Run a quantized side with exact integer products, and see whether it then agrees or only clips."""
    run = experiments.noise().quantized_run()
    if run is None or run.engine.runtime.exact_integers is None or not has_signed_weights(run.graph):
        return None
    try:
        exact = run.compared(run.side.run_once(run.engine.with_options(**run.engine.runtime.exact_integers), run.feeds))
    except RunError:
        return None
    if identical(exact, run.outputs):
        return None
    if found := _left("saturation", "the integer products were made exact", experiments, run, exact):
        return found
    clipped, allowance = regions.replay.clipped, experiments.noise().of_both()
    if not (clipped and allowance.centred_on(run.compared(run.trace().values)).admits_overall(exact)):
        return None
    told = "the regions that clip or saturate were given the reference's results"
    return _spliced("clipping", told, experiments, regions, clipped + regions.replay.saturated)


def _tie(experiments: Experiments, regions: Localization, tied: list[Region]) -> Removal | None:
    """Hold both sides to the same choices, if the choices' operands kept their signal."""
    if experiments.noise().is_reduced() and ruined_operands(experiments, regions):
        return None
    replayed, told = regions.replayer.replayed, "both sides were held to the same choices"
    found = _spliced("tie", told, experiments, regions, tied) if tied else None
    right = experiments.trial.other(replayed).outputs
    if not found and (flip := first_flip(regions.replayer, experiments.noise().of_both().centred_on(right))):
        names = frozenset(region.replayed.output for region in tied)
        found = Removal("tie", told, flip.score, {replayed.role: flip.outputs}, names, flip)
    if not found:
        return None
    # Two ids that float16 makes one number are no near tie.
    choosers = [node for region in tied for node in region.replayed.graph.nodes]
    choosers += [found.flip.replayed_node] if found.flip else []
    colliding = collisions(replayed) if experiments.noise().is_reduced() else []
    behind = {*colliding, *replayed.graph.downstream(name for node in colliding for name in node.outputs)}
    if not behind.isdisjoint(choosers):
        return None
    return _same_detections(experiments, found) or found


def _tie_without_regions(experiments: Experiments) -> Removal | None:
    """Disturb the one graph by as much as rounding does, and see whether it then gives the other side's answer."""
    noise = experiments.noise()
    if not (run := noise.perturbed.onnx) or run.trace().failures:
        return None
    theirs = {own: noise.opposite.outputs[name] for name, own in run.names.items()}
    flipped = run.compared(with_ties_as_in(theirs, run.engine, run.graph, run.trace().values, DeclaredPrecision()))
    if not noise.of_both().centred_on(noise.opposite.outputs).admits(flipped):
        return None  # no region vouches for the single elements here, so their error in all shows nothing
    found = _left(
        "tie", "disturbances of the size of rounding gave the other side's choices", experiments, run, flipped
    )
    return found and (_same_detections(experiments, found) or found)


def _same_detections(experiments: Experiments, tie: Removal) -> Removal | None:
    """Put a detector's rows in one order, and see whether a tie has changed anything else."""
    trial = experiments.trial
    if not (trial.given and any(node.op in _RANKING for run in trial.graph_runs for node in run.graph.nodes)):
        return None
    expected, actual = flatten(trial.reference.outputs), flatten(trial.candidate.outputs)
    allowance = experiments.noise().of_both().centred_on(expected)
    if allowance.only(name for name, array in expected.items() if is_float(array.dtype)).admits(actual):
        return None
    for name in (name for name, array in expected.items() if could_hold_boxes(array) and name in actual):
        reordered = Detections.of(expected, name).reordered(expected, actual)
        if (score := allowance.score(reordered)) <= policy.LIMIT:
            return Removal(
                "same detections", "the detections were put in one order", score, {"candidate": reordered}, tie.regions
            )
    return None


def ruined_operands(experiments: Experiments, regions: Localization) -> dict[Node, Signal]:
    """Find the replayed nodes that give a choice an operand whose signal is lost. A label from that is no tie."""
    replayer, replayed = regions.replayer, regions.replayer.replayed
    ceiling = policy.QUANTIZED_CEILING if experiments.noise().quantized_run() else policy.FLOAT_CEILING
    chooser = replayer.traced.onnx or replayed
    choices = [node for node in chooser.graph.nodes if choices_of(chooser.graph, node, chooser.trace().values)]
    operands = {name for node in choices for name in node.inputs}
    ruined = {}
    for own, link in replayer.links.items():
        expected, actual = replayer.values.get(link.traced), replayed.trace().values.get(own)
        is_operand = (own if chooser is replayed else link.traced) in operands and own in replayed.graph.producer
        if is_operand and holds_floats(expected) and holds_floats(actual) and expected.shape == actual.shape:
            ruined[replayed.graph.producer[own]] = signal_of(expected, actual, experiments.trial.padding)
    return {node: signal for node, signal in ruined.items() if signal.error_to_spread > ceiling}


def _shared_grid(experiments: Experiments) -> Removal | None:
    """Explain sides that quantize alike, where a few values land one step apart and later layers spread that.

    The regions have counted those values at each grid. The optimizers' windows count them again, with each grid's
    integers held the same.
    """
    noise, runs = experiments.noise(), experiments.trial.graph_runs
    if len(runs) < 2 or not all(quantized_nodes(run.graph) for run in runs):
        return None
    if (score := noise.with_shared_grids().score(noise.opposite.outputs)) > policy.LIMIT:
        return None
    is_about_a_device = any(run.engine.is_on_a_device for run in runs)
    for run in (run for run in runs if optimizes(run.engine)):
        # That this CPU's kernels saturate says nothing against a device.
        if is_about_a_device and run.role == "reference" and (exact := run.engine.runtime.exact_integers):
            run = run.rerun(side=run.side.with_options(**exact).in_its_own_session("exact")).onnx or run
        if next(Windows(run, run.unfused_trace().values).faulty(), None):
            return None
    return Removal("shared grid", "on the same integers, each grid gives all but a few values alike", score)


# Generated inputs that are unfair to the model


def unfair_input(experiments: Experiments) -> Removal | None:
    """Look for a reason why a generated input, on which the sides differ, is none that the model is meant for."""
    trial = experiments.trial
    if trial.has_failed():
        is_refused = all(run.failure.is_refusal for run in trial.runs if run.failure)
        is_invalid = is_refused and (_invalid_nodes(trial) or _is_outside_the_domain(trial))
        return Removal("rejected", "the reference's model breaks a rule on it too") if is_invalid else None
    regions = experiments.localized
    found = _invalid_for_the_reference(experiments, _faulty(regions)) or _out_of_range(experiments)
    if found or not regions or not _is_optimizer_sound(experiments):
        return found
    faulty = _faulty(regions)
    if faulty and all(map(_is_clamped_mask, faulty)):
        return _spliced(
            "masked", "the wholly masked rows were given the reference's results", experiments, regions, faulty
        )
    return _unclipped("clipped", experiments, regions) or _swamped_choices(experiments, regions)


def _out_of_range(experiments: Experiments) -> Removal | None:
    """Run a float16 graph in float32, on an input that the search has scaled."""
    for run in experiments.trial.graph_runs if not experiments.trial.is_typical else ():
        if run is experiments.noise().opposite and rounding_nodes(run.graph):
            values = values_in_float32(run)
            if set(run.names.values()) <= values.keys():
                return _left("out of range", "the graph was run in float32", experiments, run, run.compared(values))
    return None


def _unclipped(kind: Waiver, experiments: Experiments, regions: Localization) -> Removal | None:
    """Take the ends off the calibrated ranges.

    One that starts at zero may stand for a Relu. It is opened only if the sample that was varied has passed.
    """
    run, faulty, told = regions.replayer.replayed, _faulty(regions), "the calibrated ranges were opened"
    like_relus = [acts_as_relu(region) if experiments.trial.is_variation else None for region in faulty]
    if not all(like_relus) or not (clipping := faulty + regions.replay.clipped):
        return None
    if found := _spliced(kind, told, experiments, regions, clipping):
        return found
    opened = opened_grids(run.graph, run.trace().values, run.graph)
    opened |= {grid: replace(grid, low=-np.inf, high=np.inf) for grid in like_relus if grid}
    try:
        outputs = run.engine.unoptimized().run(unrounded(run.graph, opened.values()), run.feeds)
    except RunError:
        return None
    return _left(kind, told, experiments, run, run.compared(outputs))


def _swamped_choices(experiments: Experiments, regions: Localization) -> Removal | None:
    """Hold the choices whose operands rounding has swamped, where every region agrees or is a tie."""
    replayer, told = regions.replayer, "the choices were given the reference's results"
    if not (experiments.noise().is_reduced() and all(map(tied_nodes, _faulty(regions)))):
        return None
    if not (swamped := ruined_operands(experiments, regions)):
        return None
    graph, values = replayer.replayed.graph, replayer.replayed.trace().values
    later = graph.downstream(name for node in swamped for name in node.outputs)
    choices = {name for node in later for name in choices_of(graph, node, values)}
    chosen = [replayer.region(target, None) for target in replayer.targets() if target[0] in choices]
    return _spliced("swamped", told, experiments, regions, chosen + _faulty(regions))


def _is_clamped_mask(region: Region) -> bool:
    """Say whether the only change is a huge negative constant that the narrow type holds at its own limit.

    That shows only in attention rows that are wholly masked, whose results are padding.
    """
    reference, candidate = (part.graph.constants for part in region.by_role)
    edits = [change.constants for change in region.changes if not change.structural]
    arrays = [(reference[edit[0]].array(), candidate[edit[1]].array()) for edit in edits if edit]
    masks = [(one, other) for one, other in arrays if is_float(one.dtype) and (one < -policy.SENTINEL_SIZE).all()]
    is_mask = [is_narrowed(one, other) or is_narrowed(other, one) for one, other in masks]
    return len(is_mask) == len(edits) > 0 and all(is_mask)


def _invalid_for_the_reference(experiments: Experiments, faulty: list[Region]) -> Removal | None:
    """Say that an input is invalid, if the sides differ only behind the nodes that it is invalid for.

    Runtimes differ in what they check, and the specification is silent on invalid inputs and on most NaNs.
    """
    trial = experiments.trial
    if (nodes := _invalid_nodes(trial)) and (run := trial.reference.onnx):
        behind = {*nodes, *run.graph.downstream(name for node in nodes for name in node.outputs)}
        if all(not behind.isdisjoint(region.by_role[0].graph.nodes) for region in faulty):
            return Removal("rejected", "the sides differ only from the node on that the input is invalid for")
    if not _is_outside_the_domain(trial):
        return None
    expected, actual = flatten(trial.reference.outputs), flatten(trial.candidate.outputs)
    allowance = experiments.noise().of_both().centred_on(expected)
    if faulty and all(map(_differs_only_by_nan, faulty)):
        return Removal("rejected", "the regions agree but for the NaNs that the input gives")
    overlaid = {name: _beside_nan(array, actual.get(name, array)) for name, array in expected.items()}
    if faulty or (score := allowance.score(overlaid)) > policy.LIMIT:
        return None
    return Removal("rejected", "the outputs agree but for the NaNs that the input gives", score)


def _is_outside_the_domain(trial: Trial) -> bool:
    """Say whether an ordinary input of the search gives the reference a NaN, and its sample does not."""
    if not trial.origin or trial.reference.failure or trial.is_extreme:
        return False
    return has_nan(trial.reference.outputs) and not has_nan(trial.origin.reference.outputs)


def _beside_nan(expected: Array, actual: Array) -> Array:
    """Give `actual` with the right values wherever a NaN may be the reason for the wrong ones."""
    if not (is_float(expected.dtype) and is_float(actual.dtype)):
        return expected
    return (
        np.where(np.isnan(widened(expected) + widened(actual)), expected, actual)
        if expected.shape == actual.shape
        else actual
    )


def _differs_only_by_nan(region: Region) -> bool:
    reads_nan, gives_nan = has_nan(region.replayed.feeds), has_nan({"": region.expected})
    if not (holds_floats(region.expected) and holds_floats(region.actual) and gives_nan):
        return reads_nan
    return region.admits(_beside_nan(region.expected, region.actual))


def _invalid_nodes(trial: Trial) -> list[Node]:
    """List the reference's nodes that an input is invalid for. What holds for its passing sample excuses nothing."""
    usual = {node.label for node in _nodes_that_break_a_rule(trial.origin)} if trial.origin else set()
    return [node for node in _nodes_that_break_a_rule(trial) if node.label not in usual]


def _nodes_that_break_a_rule(trial: Trial) -> Iterator[Node]:
    """Yield the nodes whose window does not fit, and those that ONNX Runtime refuses, though their own runtime ran."""
    if (run := trial.reference.onnx) is None or run.failure:
        return
    yield from (node for node in run.graph.nodes if _window_does_not_fit(run, node))
    if not isinstance(run.engine.runtime, OnnxRuntime):
        failures = trace(built_in_engine(OnnxRuntime, run.engine.workspace), run.graph, run.feeds).failures
        yield from (node for node, error in failures.items() if error.how == "raised")


def _window_does_not_fit(run: GraphRun, node: Node) -> bool:
    weight = run.graph.constants.get(node.inputs[1]) if node.op == "Conv" else None
    kernel = node.attributes.get("kernel_shape") or (weight.shape[2:] if weight else None)
    if not kernel or "Transpose" in node.op or b"SAME" in node.attributes.get("auto_pad", b""):
        return False
    shape = getattr(run.trace().values.get(node.inputs[0]), "shape", ())
    reach = (np.array(kernel) - 1) * node.attributes.get("dilations", 1) + 1
    padding = np.reshape(node.attributes.get("pads", [0] * 2 * len(kernel)), (2, -1)).sum(axis=0)
    return len(shape) == len(kernel) + 2 and bool((shape[2:] + padding < reach).any())
