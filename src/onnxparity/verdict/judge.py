"""The one place that gives verdicts. An output passes only on evidence from that output on that input.

`equivalent` needs two things of every output: rounding explains its error, and its signal survives. Where rounding
explains much, outputs alone are weak evidence, so each region must be within its own rounding too.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from onnxparity import policy
from onnxparity.findings import Basis, Gap, Quality, Reason, Requirement, Verdict
from onnxparity.localize.flips import tied_nodes
from onnxparity.noise.allowance import Allowance
from onnxparity.noise.distance import identical
from onnxparity.noise.model import is_reduced
from onnxparity.sides.base import Run
from onnxparity.signals import Signal
from onnxparity.tensors.values import Values, flatten, is_float, widened
from onnxparity.verdict.excuses import Excuse, excuse, is_invalid_input, same_detections
from onnxparity.verdict.experiments import Experiments, answers_differently, second_answer, steady_part
from onnxparity.verdict.labels import TiedLabels, tied_labels
from onnxparity.verdict.survival import arbitrate, erased_outputs
from onnxparity.verdict.tolerance import Tolerance

_log = logging.getLogger(__name__)

_BEAR_TIES = ("matched", "spectral_distance")
"""Metrics that tell what a tie has cost, where it reorders detections or shifts speech in time."""


@dataclass(frozen=True)
class Judgement:
    """The verdict on one input."""

    verdict: Verdict
    outputs: list[Gap] = field(default_factory=list)
    reason: Reason | None = None
    """Why it is inconclusive."""
    is_set_aside: bool = False
    """Whether that speaks against the input alone, so that other inputs may still decide."""
    is_rounding: bool = False
    """Whether rounding or clipping is all there is, though the outputs fail."""
    pooled: dict[str, Signal] = field(default_factory=dict)
    """The signals of quantized outputs, whose ceiling holds over all the given samples together."""
    excuse: Excuse | None = None
    unsteady: Run | None = None
    """A side that does not repeat its own answer."""
    tied_labels: TiedLabels | None = None

    @property
    def passes(self) -> bool:
        return self.verdict in ("identical", "equivalent")


def judge(
    experiments: Experiments, tolerance: Tolerance | None = None, requirements: Sequence[Requirement] = ()
) -> Judgement:
    """Give the verdict on one trial.

    A tolerance takes the place of the tests of rounding and of the signal. Requirements take that of the signal's
    alone, and `judge_together` must then find them met.
    """
    trial = experiments.trial
    if trial.has_failed():
        is_refused = not trial.given and all(run.failure.is_refusal for run in trial.runs if run.failure)
        return _set_aside("rejected") if is_refused and is_invalid_input(trial) else Judgement("crashed")
    if not trial.pair.has_same_draws:
        return _beside_random_values(experiments, tolerance)
    expected, actual = trial.reference.outputs, trial.candidate.outputs
    if identical(expected, actual):
        gaps = _gaps(experiments, Allowance.around(expected), "bits")
        return Judgement("identical", gaps) if _says_something(expected) else _set_aside("blank")

    if (tied := tied_labels(trial)) and (rest := judge(Experiments(tied.rest), tolerance, requirements)).passes:
        gap = Gap(tied.name, False, None, None, tied.rows, expected[tied.name].size, basis="tie")
        return replace(rest, verdict="equivalent", outputs=[gap, *rest.outputs], excuse=None, tied_labels=tied)

    judgement = _by_tolerance(experiments, tolerance) if tolerance else _by_rounding(experiments)
    if requirements and trial.given and not tolerance:
        judgement = _left_to(requirements, experiments, judgement)
    if judgement.verdict == "different" and not trial.given and is_invalid_input(trial):
        return _set_aside("rejected")
    return _set_aside("blank") if judgement.passes and not _says_something(expected) else judgement


def judge_if_plainly_different(experiments: Experiments) -> Judgement | None:
    """Fail a trial whose outputs are so far apart that `judge` would look for a faulty region. None for any other.

    That is a verdict only together with an experiment which shows such a region.
    """
    trial = experiments.trial
    if trial.has_failed() or identical(expected := trial.reference.outputs, actual := trial.candidate.outputs):
        return None
    worst = max((signal.error_to_spread for signal in experiments.signals(expected, actual).values()), default=0.0)
    if worst > policy.WIDE and not is_reduced(*trial.runs):
        gaps = _gaps(experiments, Allowance.assumed(expected), "rounding")
        return Judgement("different", [replace(gap, allowance=None) for gap in gaps])
    if worst <= policy.NEGLIGIBLE and Allowance.assumed(expected).admits(actual):
        return None
    noise = experiments.noise()
    is_beyond = not noise.declared().admits(noise.subject.outputs)
    return Judgement("different", _gaps(experiments, noise.declared(), "rounding")) if is_beyond else None


def _beside_random_values(experiments: Experiments, tolerance: Tolerance | None) -> Judgement:
    """Judge sides that draw their own random numbers, by the outputs that those do not reach, and by the regions.

    That can show a fault, but never that there is none.
    """
    steady, unknown = steady_part(experiments.trial), Judgement("inconclusive", reason="random")
    if steady.pair.outputs:
        judgement = judge(Experiments(steady), tolerance)
        if judgement.verdict == "different":
            return judgement
        unknown = replace(unknown, outputs=judgement.outputs)
    regions = experiments.regions()
    has_faults = regions and not all(map(tied_nodes, (fault.region for fault in regions.faults)))
    return Judgement("different", unknown.outputs) if has_faults and not tolerance else unknown


def _left_to(requirements: Sequence[Requirement], experiments: Experiments, judgement: Judgement) -> Judgement:
    """Pass a sample on which rounding is all there is, since the requirements say how much of that is too much.

    A metric of the whole output can overlook an erased part of it, so that still fails.
    """
    is_tie = judgement.excuse and judgement.excuse.kind == "tie"
    is_left = judgement.is_rounding or (is_tie and any(each.metric in _BEAR_TIES for each in requirements))
    erased = erased_outputs(experiments) if judgement.is_rounding else None
    if is_left and not (erased and erased.is_of_a_part):
        gaps = [
            gap if gap.agrees else replace(gap, agrees=True, is_ruined=False, differing=0, basis="requirement")
            for gap in judgement.outputs
        ]
        return Judgement("equivalent", gaps, pooled=judgement.pooled)
    return judgement


def judge_together(outputs: list[Gap], pooled: Mapping[str, Signal], quality: Quality | None = None) -> Judgement:
    """Give the verdict on samples that each passed.

    Over all of them, the requirements must be met or, if there are none, each quantized output's signal must survive.
    """
    gaps, requirements = {gap.name: gap for gap in outputs}, quality.requirements if quality else []
    for name, signal in pooled.items():
        ratio, gap = signal.error_to_spread, gaps.get(name) or Gap(name, True, None, None, 0, signal.count)
        gaps[name] = replace(gap, error_to_spread=ratio if ratio < np.inf else None)
        if ratio > policy.QUANTIZED_CEILING:
            gaps[name] = replace(gaps[name], basis="requirement") if requirements else _ruined(gaps[name])
    if quality and not all(each.is_met for each in requirements):
        gap = gaps.get(quality.output) or Gap(quality.output, False, None, None, 0, 0)
        gaps[quality.output] = replace(gap, agrees=False, basis=None, allowance=None)
        return Judgement("different", list(gaps.values()), is_rounding=True)
    is_ruined = any(gap.is_ruined for gap in gaps.values())
    return Judgement("different" if is_ruined else "equivalent", list(gaps.values()), is_rounding=is_ruined)


def judge_drift(name: str, signal: Signal | None, *, has_ceiling: bool) -> Judgement:
    """Give the verdict on a decoding whose steps each passed, by its signal on each side's own cache.

    There is none if a side gave no answer there.
    """
    if signal is None:
        return Judgement("crashed")
    if not has_ceiling or signal.error_to_spread <= policy.FLOAT_CEILING:
        return Judgement("equivalent")
    ratio = signal.error_to_spread if signal.error_to_spread < np.inf else None
    return Judgement("different", [_ruined(Gap(name, False, None, None, 0, signal.count, error_to_spread=ratio))])


def _ruined(gap: Gap) -> Gap:
    return replace(gap, agrees=False, basis=None, allowance=None, is_ruined=True)


def judge_repeatability(run: Run) -> Judgement:
    """Give the verdict on one side against itself: asked again and, if every run gets one seed, with another."""
    reseeded = run.side.reseeded()
    if second_answer(run) is not None or (reseeded and answers_differently(run, run.rerun(side=reseeded))):
        return Judgement("different", unsteady=run)
    return Judgement("equivalent")


def _by_tolerance(experiments: Experiments, tolerance: Tolerance) -> Judgement:
    """Give the verdict by the user's tolerance. Where that fails, measure whether rounding is the reason."""
    trial = experiments.trial
    gaps = _annotated(experiments, tolerance.gaps(trial.reference.outputs, trial.candidate.outputs), "tolerance")
    if all(gap.agrees for gap in gaps):
        return Judgement("equivalent", gaps)
    measured = _by_rounding(experiments)
    is_rounding = measured.verdict != "different" or measured.is_rounding
    if is_rounding and trial.is_variation:  # a tolerance is set with inputs in mind, and the search makes louder ones
        return _set_aside("tolerance")
    return replace(measured, verdict="different", outputs=gaps, is_rounding=is_rounding, is_set_aside=False, pooled={})


def _by_rounding(experiments: Experiments) -> Judgement:
    """Give the verdict by the measured allowance, making the cheapest measurements first."""
    trial = experiments.trial
    expected, actual = trial.reference.outputs, trial.candidate.outputs
    worst = max((signal.error_to_spread for signal in experiments.signals(expected, actual).values()), default=0.0)

    # The last few bits need no measurement.
    if worst <= policy.NEGLIGIBLE:
        estimates = chain([Allowance.around(expected)], experiments.second_roundings())
        if quick := next((each for each in estimates if each.admits(actual)), None):
            return Judgement("equivalent", _gaps(experiments, quick, "rounding"))

    # A side that does not hold still would spoil every measurement.
    # Sides of two precisions are always this far apart, and were tested on the sample that a variation comes from.
    is_tested = trial.is_variation and is_reduced(*trial.runs)
    if not is_tested and not Allowance.assumed(expected).admits(actual):
        for run in (run for run in trial.runs if second_answer(run) is not None):
            if run.fragments and any(node.op == "Dropout" and node.inputs[2:] for node in run.fragments.graph.nodes):
                return Judgement("inconclusive", reason="dropout")  # which an input has switched on
            return Judgement("different", _gaps(experiments, Allowance.around(expected), "rounding"), unsteady=run)

    noise = experiments.noise()
    allowance, observed = noise.declared(), noise.subject.outputs
    score = allowance.score(observed)
    _log.debug("the outputs score %.3g against rounding; the worst error is %.2g of its spread", score, worst)
    is_wide = worst > policy.WIDE or (noise.is_reduced() and not trial.is_variation)
    if score > policy.LIMIT and not noise.is_reduced():
        regions = experiments.regions_of_a_failure()
    else:
        regions = experiments.regions() if score > policy.CLEAR or is_wide else None
    has_faults = bool(regions and regions.faults)
    if score > policy.LIMIT and not has_faults:
        allowance = noise.of_both()
    gaps = _gaps(experiments, allowance, "rounding" if allowance.measured else "assumed")

    is_incomplete = experiments.has_given_up or (regions and not regions.replayed.complete and not has_faults)
    if is_incomplete and allowance.admits(observed):
        return Judgement("inconclusive", gaps, "too many regions")
    if has_faults or not allowance.admits(observed):
        return _excused(experiments, gaps, excuse(experiments))
    return _by_signal(experiments, Judgement("equivalent", gaps), observed)


def _excused(experiments: Experiments, gaps: list[Gap], found: Excuse | None) -> Judgement:
    """Give the verdict where an output or a region is beyond rounding."""
    trial, subject = experiments.trial, experiments.noise().subject
    different = Judgement("different", gaps, excuse=found)
    _log.debug("beyond rounding; excuse: %s", found.kind if found else "none")
    if found is None:
        return different
    beyond = [gap for gap in gaps if not gap.agrees]
    if found.kind == "masked" or found.kind == "clipped" or found.kind == "swamped":
        return _set_aside(found.kind)
    if found.kind == "unmeasured":  # the ceiling can fail it, and only a requirement can pass it
        signals = experiments.signals(trial.reference.outputs, trial.candidate.outputs)
        unknown = Judgement("inconclusive", gaps, "unmeasured", is_rounding=True, pooled=signals)
        is_misshapen = any(gap.mismatch for gap in gaps)
        return Judgement("different", gaps) if is_misshapen else unknown if trial.given else _set_aside("unmeasured")
    if found.kind == "tie":
        floats = {name for name, array in flatten(trial.reference.outputs).items() if is_float(array.dtype)}
        if trial.given and any(gap.name in floats for gap in beyond):
            if not (matched := same_detections(experiments)):
                return different
            gaps = [replace(gap, basis="same detections") for gap in matched]
        tied = Judgement("equivalent", [gap if gap.agrees else replace(gap, basis="tie") for gap in gaps], excuse=found)
        return _by_signal(experiments, tied, found.outputs or subject.outputs)
    # Any calibration clips a few new values, so clipping counts only once it costs more than float rounding may.
    if found.kind == "clipping" and not all(_is_slight(gap) for gap in beyond):
        return replace(different, is_rounding=True) if trial.given else _set_aside("clipped")
    if found.kind == "saturation" and not all(_is_slight(gap) for gap in beyond):
        return different
    basis: Basis = "rounding" if found.kind == "overall" else found.kind
    gaps = [gap if gap.agrees else replace(gap, agrees=True, differing=0, basis=basis) for gap in gaps]
    return _by_signal(experiments, Judgement("equivalent", gaps, excuse=found), subject.outputs)


def _is_slight(gap: Gap) -> bool:
    return gap.error_to_spread is not None and gap.error_to_spread <= policy.FLOAT_CEILING and not gap.mismatch


def _by_signal(experiments: Experiments, explained: Judgement, observed: Values) -> Judgement:
    """Give the verdict on outputs whose error is explained. `observed` stands for the replayed side's outputs."""
    trial, noise = experiments.trial, experiments.noise()
    subject = experiments.localized.replayer.subject if experiments.localized else noise.subject
    held = explained.excuse and explained.excuse.outputs is observed
    sides = {run.role: observed if held and run.role == subject.role else run.outputs for run in trial.runs}
    signals = experiments.signals(sides["reference"], sides["candidate"])
    quantized = noise.quantized_outputs()
    is_shared = bool(explained.excuse and explained.excuse.kind == "shared grid")
    erased = erased_outputs(experiments) if quantized else None

    gaps, pooled, is_unknown = {gap.name: gap for gap in explained.outputs}, {}, False
    ruined = set(erased.lost) if erased else set()
    for name, signal in signals.items():
        is_quantized = name in quantized or name.rpartition("/")[0] in quantized
        ceiling = policy.QUANTIZED_CEILING if is_quantized or is_shared else policy.FLOAT_CEILING
        state = arbitrate(experiments, name, signal) if signal.error_to_spread > ceiling else None
        _log.debug("%s: error over spread %.2g, ceiling %g: %s", name, signal.error_to_spread, ceiling, state or "ok")
        if state == "beyond":
            gaps[name] = replace(gaps[name], agrees=False, basis=None, allowance=None)
            return Judgement("different", list(gaps.values()))
        if state == "no signal" or (state == "noisy reference" and experiments.regions()):
            ruined.discard(name)
            gaps[name] = replace(gaps[name], basis=state)
        elif state in ("noisy reference", "unknown"):
            is_unknown = True
        elif is_quantized and trial.given:
            pooled[name] = signal
        elif state == "ruined":
            ruined.add(name)

    if (ruined or is_unknown) and not trial.given:
        return _set_aside("swamped")
    outputs = [_ruined(gap) if name in ruined else gap for name, gap in gaps.items()]
    if ruined:
        return Judgement("different", outputs, is_rounding=True, pooled=pooled)
    if is_unknown:
        return Judgement("inconclusive", outputs, "swamped")
    return replace(explained, outputs=outputs, pooled=pooled)


def _set_aside(reason: Reason) -> Judgement:
    return Judgement("inconclusive", reason=reason, is_set_aside=True)


def _gaps(experiments: Experiments, allowance: Allowance, basis: Basis) -> list[Gap]:
    trial = experiments.trial
    return _annotated(experiments, allowance.centred_on(trial.reference.outputs).gaps(trial.candidate.outputs), basis)


def _annotated(experiments: Experiments, gaps: list[Gap], basis: Basis) -> list[Gap]:
    """Add to each gap its error over spread, and `basis` if it agrees."""
    trial = experiments.trial
    signals = {} if basis == "bits" else experiments.signals(trial.reference.outputs, trial.candidate.outputs)
    ratios = {name: signal.error_to_spread for name, signal in signals.items() if signal.error_to_spread < np.inf}
    return [replace(gap, basis=basis if gap.agrees else None, error_to_spread=ratios.get(gap.name)) for gap in gaps]


def _says_something(outputs: Values) -> bool:
    """Say whether the outputs are evidence at all. Any two models agree on outputs that are empty, or all NaN."""
    arrays = [array for array in flatten(outputs).values() if array.size]
    return not all(is_float(array.dtype) and np.isnan(widened(array)).all() for array in arrays)
