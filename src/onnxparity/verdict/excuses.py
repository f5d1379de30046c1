"""Differences that are no fault. Each excuse is an experiment which must account for the whole difference."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from onnxparity import policy
from onnxparity.errors import RunError
from onnxparity.findings import Gap
from onnxparity.graph import Node
from onnxparity.graph.likeness import is_narrowed
from onnxparity.localize.clipping import acts_as_relu, has_signed_weights, levels_of, outputs_on_levels
from onnxparity.localize.faults import Localization, with_values_spliced
from onnxparity.localize.flips import Flip, first_flip, tied_nodes
from onnxparity.localize.optimizer import Windows, optimizes, unoptimized_outputs
from onnxparity.localize.region import Region
from onnxparity.noise.declared import quantized_nodes
from onnxparity.noise.distance import identical, norm_of_difference
from onnxparity.noise.measure import choices_of
from onnxparity.sides.onnx_side import GraphRun, built_in_engine
from onnxparity.sides.runtimes.ort import OnnxRuntime
from onnxparity.signals import Signal
from onnxparity.tensors.detections import Detections, could_hold_boxes
from onnxparity.tensors.spread import signal_of
from onnxparity.tensors.values import Values, flatten, holds_floats, is_float
from onnxparity.trial import Trial
from onnxparity.verdict.experiments import Experiments

_RANKING = ("NonMaxSuppression", "TopK")


@dataclass(frozen=True)
class Excuse:
    """A harmless reason for a difference that the allowance does not explain."""

    kind: Literal[
        "tie", "shared grid", "clipping", "saturation", "overall", "unmeasured", "masked", "clipped", "swamped"
    ]
    """The last three excuse a generated input, which then counts for nothing."""
    outputs: Values | None = None
    """What the subject gives with the excused difference taken out."""
    flip: Flip | None = None


def excuse(experiments: Experiments) -> Excuse | None:
    """Look for an excuse for a trial that has an output beyond its allowance, or a region at fault."""
    noise, regions = experiments.noise(), experiments.regions()
    if regions is None and any(side.bits for side in experiments.trial.pair.sides):
        return Excuse("unmeasured")
    if regions is None:
        can_flip = noise.base.fragments and noise.with_flips().admits(noise.subject.outputs)
        return _shared_grid(experiments) or (Excuse("tie") if can_flip else None)
    faulty = [region for fault in regions.faults for region in fault.regions]
    if faulty and all(map(tied_nodes, faulty)):
        return _tie(experiments, regions, faulty)
    # The sample that was varied has passed, so calibration on its like would give the same range.
    if faulty and experiments.trial.is_variation and all(map(acts_as_relu, faulty)):
        return Excuse("clipped")
    if faulty:
        is_masked = not experiments.trial.given and all(map(_is_clamped_mask, faulty))
        held = _without(experiments, regions, faulty) if is_masked and _is_optimizer_sound(experiments) else None
        return Excuse("masked", held) if held else None
    if found := _tie(experiments, regions, []) or _shared_grid(experiments):
        return found
    if not regions.replayed.complete:
        return None
    if _is_optimizer_sound(experiments):
        if regions.replayer.base.side.bits:
            return _by_its_own_grids(experiments, regions)
        if noise.of_both().admits_overall(noise.subject.outputs):
            return Excuse("overall")
        if regions.replayed.clipped and (held := _without(experiments, regions, regions.replayed.clipped)):
            return Excuse("clipping", held)
        if not experiments.trial.given and regions.replayed.clipped:
            return Excuse("clipped")
        if not experiments.trial.given and noise.is_reduced() and ruined_operands(experiments, regions):
            return Excuse("swamped")
    return _saturation(experiments, regions)


def _by_its_own_grids(experiments: Experiments, regions: Localization) -> Excuse | None:
    """Excuse a quantized file that is not ONNX, each operator of which is right on its own grid.

    The outputs' allowance only guesses at those grids. Clipping is no rounding, so it may not dwarf what is.
    """
    replayer = regions.replayer
    base, subject = replayer.base, replayer.subject
    if not experiments.noise().declared().centred_on(base.compared(replayer.values)).admits(base.outputs):
        return None  # the run that was looked into is not the one that was judged
    levels, clipped = levels_of(replayer), {*subject.feeds, *(each.subject.output for each in regions.replayed.clipped)}
    ranges = {name: levels[name] for name in levels.keys() & clipped}
    endless = {name: replace(each, low=-np.inf, high=np.inf) for name, each in levels.items()}
    clipping, rounding = (
        norm_of_difference(subject.outputs, outputs)
        for outputs in (outputs_on_levels(subject, ranges, rounds=False), outputs_on_levels(subject, endless))
    )
    is_slight = all(clipping[name] <= policy.CLIPPING_OVER_ROUNDING * rounding[name] < np.inf for name in clipping)
    return Excuse("overall" if is_slight or not ranges else "clipping")


def _saturation(experiments: Experiments, regions: Localization) -> Excuse | None:
    """Excuse a quantized side that, with exact integer products, is within its allowance or only clips."""
    run = experiments.noise().quantized_run()
    if run is None or run.engine.runtime.exact_integers is None or not has_signed_weights(run.graph):
        return None
    try:
        exact = run.compared(run.side.run_once(run.engine.with_options(**run.engine.runtime.exact_integers), run.feeds))
    except RunError:
        return None
    right = experiments.trial.other(run).outputs
    allowance = experiments.noise().of_both().centred_on(right)
    if identical(exact, run.outputs):
        return None
    if allowance.admits_overall(exact):
        return Excuse("saturation", exact)
    excused = regions.replayed.clipped + regions.replayed.saturated
    traced = allowance.centred_on(run.compared(run.trace().values)) if regions.replayed.clipped else None
    is_clipping = traced and traced.admits_overall(exact)
    return Excuse("clipping", held) if is_clipping and (held := _without(experiments, regions, excused)) else None


def _without(experiments: Experiments, regions: Localization, excused: list[Region]) -> Values | None:
    """Give the subject's outputs with the base's results in place of these regions', if they then agree."""
    replayer = regions.replayer
    try:
        outputs = with_values_spliced(replayer, [(region.subject.output, region.base.output) for region in excused])
    except RunError:
        return None
    right = experiments.trial.other(replayer.subject).outputs
    return outputs if experiments.noise().of_both().centred_on(right).admits_overall(outputs) else None


def _is_optimizer_sound(experiments: Experiments) -> bool:
    """Say whether each side agrees with its unoptimized run. Regions are replayed unoptimized, and cannot tell."""
    for run in experiments.trial.graph_runs:
        plain = unoptimized_outputs(run) if optimizes(run.engine) else run.outputs
        if isinstance(plain, RunError) or not experiments.noise().of_both().centred_on(plain).admits(run.outputs):
            return False
    return True


def _tie(experiments: Experiments, regions: Localization, tied: list[Region]) -> Excuse | None:
    """Excuse outputs that agree once the choices are held equal, if the choices' operands kept their signal."""
    if experiments.noise().is_reduced() and ruined_operands(experiments, regions):
        return None
    right = experiments.trial.other(regions.replayer.subject).outputs
    if held := _without(experiments, regions, tied) if tied else None:
        return Excuse("tie", held)
    flip = first_flip(regions.replayer, experiments.noise().of_both().centred_on(right))
    return Excuse("tie", flip.outputs, flip) if flip else None


def same_detections(experiments: Experiments) -> list[Gap] | None:
    """Give the outputs' gaps with a detector's rows put in one order, if the outputs then agree."""
    if not any(node.op in _RANKING for run in experiments.trial.graph_runs for node in run.graph.nodes):
        return None
    noise = experiments.noise()
    expected, actual = flatten(noise.base.outputs), flatten(noise.subject.outputs)
    for name in (name for name, array in expected.items() if could_hold_boxes(array) and name in actual):
        gaps = noise.of_both().gaps(Detections.of(expected, name).reordered(expected, actual))
        if all(gap.agrees for gap in gaps):
            return gaps
    return None


def ruined_operands(experiments: Experiments, regions: Localization) -> dict[Node, Signal]:
    """Find the subject's nodes that give a choice an operand whose signal is lost. A label from that is no tie."""
    replayer, subject = regions.replayer, regions.replayer.subject
    ceiling = policy.QUANTIZED_CEILING if experiments.noise().quantized_run() else policy.FLOAT_CEILING
    chooser = replayer.base.fragments or subject
    choices = [node for node in chooser.graph.nodes if choices_of(chooser.graph, node, chooser.trace().values)]
    operands = {name for node in choices for name in node.inputs}
    ruined = {}
    for own, link in replayer.links.items():
        expected, actual = replayer.values.get(link.base), subject.trace().values.get(own)
        is_operand = (own if chooser is subject else link.base) in operands and own in subject.graph.producer
        if is_operand and holds_floats(expected) and holds_floats(actual) and expected.shape == actual.shape:
            ruined[subject.graph.producer[own]] = signal_of(expected, actual, experiments.trial.sample)
    return {node: signal for node, signal in ruined.items() if signal.error_to_spread > ceiling}


def _shared_grid(experiments: Experiments) -> Excuse | None:
    """Excuse sides that quantize alike, where rounding sent a few values one step apart and later layers spread it."""
    noise, runs = experiments.noise(), experiments.trial.graph_runs
    if len(runs) < 2 or not all(quantized_nodes(run.graph) for run in runs):
        return None
    if not noise.with_shared_grids().admits(noise.subject.outputs):
        return None
    windows = (Windows(run, run.unfused_trace().values) for run in runs if optimizes(run.engine))
    is_optimizer_at_fault = any(next(each.faulty(), None) for each in windows)
    return None if is_optimizer_at_fault else Excuse("shared grid")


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


def is_invalid_input(trial: Trial) -> bool:
    """Say whether a generated input is invalid for the reference's model, though its own runtime let it pass.

    Runtimes differ in what they check, and the specification is silent on invalid inputs.
    """
    run = trial.reference.fragments
    if run is None or run.failure:
        return False
    if any(_window_does_not_fit(run, node) for node in run.graph.nodes):
        return True
    try:
        built_in_engine(OnnxRuntime, run.engine.workspace).run(run.graph, run.feeds)
    except RunError as error:
        return error.is_refusal
    return False


def _window_does_not_fit(run: GraphRun, node: Node) -> bool:
    weight = run.graph.constants.get(node.inputs[1]) if node.op == "Conv" else None
    kernel = node.attributes.get("kernel_shape") or (weight.shape[2:] if weight else None)
    if not kernel or "Transpose" in node.op or b"SAME" in node.attributes.get("auto_pad", b""):
        return False
    shape = getattr(run.trace().values.get(node.inputs[0]), "shape", ())
    reach = (np.array(kernel) - 1) * node.attributes.get("dilations", 1) + 1
    padding = np.reshape(node.attributes.get("pads", [0] * 2 * len(kernel)), (2, -1)).sum(axis=0)
    return len(shape) == len(kernel) + 2 and bool((shape[2:] + padding < reach).any())
