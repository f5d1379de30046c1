"""From one trial to its entry in the record, making the cheapest measurements first."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from onnxparity import policy
from onnxparity.evidence.exemptions import Removal, removal, unfair_input
from onnxparity.evidence.experiments import Experiments, second_answer, steady_part
from onnxparity.evidence.kernels import KernelCost, cost_of_fusing
from onnxparity.evidence.labels import TiedLabels, tied_labels
from onnxparity.evidence.proved import clips_much, is_rounding_or_clipping
from onnxparity.evidence.replay.faults import Localization
from onnxparity.evidence.replay.flips import tied_nodes
from onnxparity.evidence.rounding.allowance import Allowance, Tolerance
from onnxparity.evidence.rounding.model import is_reduced
from onnxparity.evidence.signal_to_noise import arbitrate, erased_outputs
from onnxparity.findings import Exemption, Gap
from onnxparity.sides.side import Run
from onnxparity.sides.trial import Trial
from onnxparity.tensors.distance import identical, signals_of, spread_of
from onnxparity.tensors.values import Array, Values, flatten, has_nan, is_finite, is_float, same_bits, widened
from onnxparity.verdict.judge import Judgement, ceiling_of, judge, needs_replay
from onnxparity.verdict.record import Answer, Criteria, Entry, Evidence, Replay

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Examination:
    """A trial's entry, with what the causes can use of the experiments behind it."""

    experiments: Experiments
    entry: Entry
    removal: Removal | None = None
    unsteady: Run | None = None
    """A side that does not repeat its own answer."""
    tied_labels: TiedLabels | None = None
    kernel_cost: KernelCost | None = None

    def with_entry(self, **changes: object) -> "Examination":
        return replace(self, entry=replace(self.entry, **changes))  # type: ignore[arg-type]

    def judged(self, criteria: Criteria) -> Judgement:
        """Ask the judge about this input alone."""
        return judge(Evidence([self.entry]), criteria)


def passes(trial: Trial, tolerance: Tolerance | None = None) -> bool:
    """Say whether the sides agree on this one input."""
    return examine(Experiments(trial), tolerance).judged(Criteria(has_tolerance=bool(tolerance))).passes


def examine(experiments: Experiments, tolerance: Tolerance | None = None, name: str = "the input") -> Examination:
    """Audit one trial: measure all that the judge needs to know of it."""
    trial = experiments.trial
    if trial.has_failed():
        found = Examination(experiments, replace(blank_entry(trial, name), has_crashed=True))
    elif not trial.pair.has_same_draws:
        return _beside_random_values(experiments, tolerance, name)
    elif identical(trial.reference.outputs, trial.candidate.outputs):
        return Examination(experiments, bare_entry(trial, name, is_bare=False))
    elif any(side.classifier for side in trial.pair.sides) and (
        tied := _beside_tied_labels(experiments, tolerance, name)
    ):
        return tied
    else:
        found = _by_tolerance(experiments, tolerance, name) if tolerance else _by_rounding(experiments, name)
    if trial.given or found.judged(Criteria(has_tolerance=bool(tolerance))).verdict not in ("different", "crashed"):
        return found
    unfair = unfair_input(experiments)
    return _with_removal(found, unfair) if unfair else found


def blank_entry(trial: Trial, name: str) -> Entry:
    """Begin a trial's entry, with nothing shown yet."""
    return Entry(
        name,
        "variation" if trial.is_variation else "sample",
        trial.given,
        trial.is_typical,
        trial.is_as_written,
        is_reduced(*trial.runs) or trial.is_as_written,
        outputs=() if trial.reference.failure else tuple(flatten(trial.reference.outputs)),
    )


def bare_entry(trial: Trial, name: str, *, is_bare: bool = True) -> Entry:
    """Give the entry of a trial whose outputs are only compared."""
    if trial.has_failed():
        return replace(blank_entry(trial, name), has_crashed=True)
    expected, actual = flatten(trial.reference.outputs), flatten(trial.candidate.outputs)
    errors = _errors(trial, expected, actual)
    answers = {}
    for gap in Allowance.around(expected).gaps(actual):
        ours, theirs = expected.get(gap.name), actual.get(gap.name)
        if ours is None or theirs is None:
            answers[gap.name] = Answer(gap, score=math.inf)
            continue
        is_identical, has_floats = same_bits(ours, theirs), is_float(ours.dtype)
        error = errors.get(gap.name, 0.0)
        answers[gap.name] = Answer(
            replace(gap, error_to_spread=error if gap.name in errors and error < math.inf else None),
            is_float=has_floats,
            is_identical=is_identical,
            is_empty=not ours.size and not theirs.size,
            is_all_nan=has_floats and bool(ours.size and np.isnan(widened(ours)).all()),
            error_to_spread=error,
            keeps_its_parts=True,
        )
    makes_nan = has_nan(actual) and is_finite(trial.sample)
    return replace(blank_entry(trial, name), is_bare=is_bare, answers=answers, makes_nan=makes_nan)


def _errors(trial: Trial, expected: dict[str, Array], actual: dict[str, Array]) -> dict[str, float]:
    """Give each float output's error over its spread.

    A variation's spread is at least that of the sample that it varies. A few values can be nearly zero by chance.
    """
    differing = {name: each for name, each in expected.items() if name in actual and not same_bits(each, actual[name])}
    signals = signals_of(differing, actual, trial.padding if differing else None)
    errors = {name: signal.error_to_spread for name, signal in signals.items()}
    usual = flatten(trial.origin.reference.outputs) if trial.origin and trial.is_variation else {}
    for name in (name for name in usual.keys() & errors.keys() if errors[name] > policy.FLOAT_CEILING):
        if is_float(usual[name].dtype) and (spread := spread_of(usual[name])) > 0:
            errors[name] = min(errors[name], signals[name].noise / spread)
    return errors


def _scored(entry: Entry, trial: Trial, allowance: Allowance, observed: Values, **more: bool) -> Entry:
    """Add each output's score. `observed` are the outputs of the side that the allowance is not around."""
    scores = allowance.scores(observed)
    answers = dict(entry.answers)
    for gap in allowance.centred_on(trial.reference.outputs).gaps(trial.candidate.outputs):
        answer = answers[gap.name]
        gap.error_to_spread, score = answer.gap.error_to_spread, scores.get(gap.name, math.inf)
        answers[gap.name] = replace(answer, gap=gap, score=score, is_assumed=not allowance.measured, **more)  # type: ignore[arg-type]
    return replace(entry, answers=answers)


def _by_tolerance(experiments: Experiments, tolerance: Tolerance, name: str) -> Examination:
    """Hold the outputs against the user's tolerance. Where that fails, measure whether rounding is the reason."""
    trial = experiments.trial
    found = Examination(experiments, within(tolerance, bare_entry(trial, name, is_bare=False), trial))
    if all(answer.is_within_tolerance for answer in found.entry.answers.values()):
        return found
    found = _by_rounding(experiments, name)
    return replace(found, entry=within(tolerance, found.entry, trial))


def within(tolerance: Tolerance, entry: Entry, trial: Trial) -> Entry:
    """Add to an entry how each output compares with the user's tolerance."""
    answers = dict(entry.answers)
    for gap in tolerance.gaps(trial.reference.outputs, trial.candidate.outputs) if answers else ():
        gap.error_to_spread = answers[gap.name].gap.error_to_spread
        answers[gap.name] = replace(answers[gap.name], gap=gap, is_within_tolerance=gap.agrees)
    return replace(entry, answers=answers)


def _by_rounding(experiments: Experiments, name: str) -> Examination:
    """Show whether rounding explains the error: by its size, by the proof and the audit, or else by measuring it."""
    trial = experiments.trial
    entry = bare_entry(trial, name, is_bare=False)
    expected, actual = trial.reference.outputs, trial.candidate.outputs
    if entry.largest_error <= policy.NEGLIGIBLE:
        estimates = chain([Allowance.around(expected)], experiments.second_roundings())
        if quick := next((each for each in estimates if each.admits(actual)), None):
            return Examination(experiments, _scored(entry, trial, quick, actual, is_in_last_bits=True))
    return _by_proof(experiments, entry) or _with_kernel_cost(_by_measuring(experiments, entry))


def _by_proof(experiments: Experiments, entry: Entry) -> Examination | None:
    """Give the entry of an input whose error is all rounding, or of a variation that a range clips."""
    if not ((pair := experiments.reduced()) and is_rounding_or_clipping(experiments, entry)):
        return None
    if (clips := clips_much(experiments)) and entry.kind != "variation":
        return None
    answers = {name: replace(each, score=0.0) for name, each in entry.answers.items()}
    told = "the graph is proved, its kernels are right, and most of the error goes once the ranges are opened"
    clipped = [Exemption("clipped", entry.name, name, 0, told, 0, 0) for name in pair.quantized_outputs if clips]
    entry = replace(entry, answers=answers, replay=Replay(is_complete=True), exemptions=tuple(clipped))
    return Examination(experiments, _with_quantized(entry, pair.quantized_outputs))


def _with_kernel_cost(found: Examination) -> Examination:
    """Look for fused kernels that are wrong. No replay has those, and a grid's allowance is too wide to show them."""
    experiments, entry = found.experiments, found.entry
    if not experiments.trial.given or entry.replay.faults or entry.is_unsteady or entry.obstacle:
        return found
    pair, audit = experiments.reduced(), experiments.audit()
    if not (pair and audit and audit.strays and cost_of_fusing([experiments.trial], pair)):
        return found
    if not (cost := cost_of_fusing([experiments.trial, *experiments.peers()], pair)):
        return found
    if harmed := cost.harmed:
        answers = {name: _beyond(entry.answers[name]) for name in harmed}
        faults = frozenset(stray.piece.outputs[0] for stray in audit.strays)
        entry = replace(entry, answers={**entry.answers, **answers}, replay=Replay(faults, True), exemptions=())
    return replace(found, entry=entry, kernel_cost=cost, removal=None if harmed else found.removal)


def _beyond(answer: Answer) -> Answer:
    """Mark an answer that a further experiment has shown to be no rounding, whatever its allowance."""
    return replace(answer, gap=replace(answer.gap, allowance=None), score=math.inf)


def _by_measuring(experiments: Experiments, entry: Entry) -> Examination:
    """Measure the allowance, replay the regions if that is wide, and make the experiments that may remove the rest."""
    trial, name = experiments.trial, entry.name
    expected, actual = trial.reference.outputs, trial.candidate.outputs
    # A side that does not hold still would spoil every measurement.
    # Sides of two precisions are always this far apart, and were tested on the sample that a variation comes from.
    if not (trial.is_variation and entry.is_reduced) and not Allowance.assumed(expected).admits(actual):
        for run in (run for run in trial.runs if second_answer(run) is not None):
            if run.onnx and any(node.op == "Dropout" and node.inputs[2:] for node in run.onnx.graph.nodes):
                return Examination(experiments, replace(entry, obstacle="dropout"))  # which an input has switched on
            return unsteady(experiments, run, name)

    noise = experiments.noise()
    allowance, observed = noise.declared(), noise.opposite.outputs
    entry, is_beyond = _scored(entry, trial, allowance, observed), not allowance.admits(observed)
    _log.debug("%s: beyond rounding: %s; the worst error is %.2g of its spread", name, is_beyond, entry.largest_error)
    if needs_replay(entry):
        experiments.audit()  # which spares the regions that are proved
        regions = experiments.regions_of_a_failure() if is_beyond and not entry.is_reduced else experiments.regions()
        entry = replace(entry, replay=_replay(experiments, regions))
    if is_beyond and not entry.replay.faults:
        entry = _scored(entry, trial, allowance := noise.of_both(), observed)
    found = Examination(experiments, _with_quantized(entry, noise.quantized_outputs()))
    if not entry.replay.faults and allowance.admits(observed):
        return _with_signal_to_noise(found)
    if not entry.replay.is_possible and any(side.bits for side in trial.pair.sides):
        return found.with_entry(obstacle="unmeasured")
    removed = removal(experiments)
    _log.debug("%s: removed by %s", name, removed.kind if removed else "nothing")
    return _with_signal_to_noise(_with_removal(found, removed)) if removed else found


def unsteady(experiments: Experiments, run: Run, name: str) -> Examination:
    """Record a side that gave another answer when it was asked again."""
    entry = bare_entry(experiments.trial, name, is_bare=False)
    answers = {name: replace(each, score=0 if each.gap.agrees else math.inf) for name, each in entry.answers.items()}
    return Examination(experiments, replace(entry, answers=answers, is_unsteady=True), unsteady=run)


def at_a_glance(trial: Trial) -> Examination:
    """Score the outputs, and look no further. That shows a fault only together with an experiment which removes it."""
    experiments, entry = Experiments(trial), bare_entry(trial, "the input", is_bare=False)
    if entry.has_crashed or all(answer.is_identical for answer in entry.answers.values()):
        return Examination(experiments, entry)
    assumed, actual, largest = Allowance.assumed(trial.reference.outputs), trial.candidate.outputs, entry.largest_error
    if (largest > policy.WIDE and not entry.is_reduced) or (largest <= policy.NEGLIGIBLE and assumed.admits(actual)):
        return Examination(experiments, _scored(entry, trial, assumed, actual))
    noise = experiments.noise()
    return Examination(experiments, _scored(entry, trial, noise.declared(), noise.opposite.outputs))


def _replay(experiments: Experiments, regions: Localization | None) -> Replay:
    if regions is None:
        return Replay(is_possible=experiments.has_given_up)
    faults = frozenset(region.replayed.output for fault in regions.faults for region in fault.regions)
    return Replay(faults, regions.replay.complete)


def _with_quantized(entry: Entry, outputs: list[str]) -> Entry:
    """Mark the answers that belong to these outputs, which pass through a grid."""
    quantized = set(outputs)
    marked = [name for name in entry.answers if name in quantized or name.rpartition("/")[0] in quantized]
    return replace(
        entry, answers={**entry.answers, **{name: replace(entry.answers[name], is_quantized=True) for name in marked}}
    )


def _with_removal(found: Examination, removed: Removal) -> Examination:
    """Add an exemption for each output that the experiment is about."""
    entry, trial = found.entry, found.experiments.trial
    sides = [flatten(removed.outputs.get(run.role) or ({} if run.failure else run.outputs)) for run in trial.runs]
    left = _errors(trial, *sides)
    differing = {name: each.gap.differing for name, each in entry.answers.items() if not each.is_identical}
    exemptions = (
        Exemption(
            removed.kind,
            entry.name,
            name,
            count,
            removed.experiment,
            removed.score,
            left.get(name, 0.0),
            removed.regions,
        )
        for name, count in (differing or dict.fromkeys(trial.pair.outputs, 0)).items()
    )
    entry = replace(entry, exemptions=(*entry.exemptions, *exemptions))
    if removed.kind == "shared grid":
        entry = _with_quantized(entry, list(differing))
    if removed.kind == "same detections":
        gaps = found.experiments.noise().of_both().centred_on(sides[0]).gaps(sides[1])
        entry = _with_gaps(entry, {gap.name: replace(gap, error_to_spread=left.get(gap.name)) for gap in gaps})
    return replace(found, entry=entry, removal=removed)


def _with_gaps(entry: Entry, gaps: Mapping[str, Gap]) -> Entry:
    return replace(
        entry, answers={name: replace(each, gap=gaps.get(name, each.gap)) for name, each in entry.answers.items()}
    )


def _with_signal_to_noise(found: Examination) -> Examination:
    """Look for erased parts and, where an error is over its ceiling, for a reference that is as noisy."""
    experiments, entry = found.experiments, found.entry
    erased = erased_outputs(experiments) if experiments.noise().quantized_outputs() else None
    left = {each.output: each.error_to_spread for each in entry.exemptions}
    answers, exemptions = dict(entry.answers), list(entry.exemptions)
    for name, answer in entry.answers.items():
        if erased and name in erased.lost and erased.is_of_a_part:
            answer = replace(answer, keeps_its_parts=False)
        answer = _beside_the_usual_size(experiments, name, answer) if entry.is_reduced and entry.is_given else answer
        is_over = left.get(name, answer.error_to_spread) > ceiling_of(is_quantized=answer.is_quantized)
        if is_over and not answer.gap.mismatch:
            outcome = arbitrate(experiments, name, entry.name)
            _log.debug("%s is over its ceiling: %s", name, getattr(outcome, "kind", outcome))
            if isinstance(outcome, Exemption):
                exemptions.append(outcome)
            elif outcome == "beyond":
                answer = _beyond(answer)
                exemptions = [each for each in exemptions if each.output != name]
            is_noisy = outcome == "unknown" or isinstance(outcome, Exemption)
            answer = replace(answer, is_reference_sound=not is_noisy)
        answers[name] = answer
    return found.with_entry(answers=answers, exemptions=tuple(exemptions))


def _beside_the_usual_size(experiments: Experiments, name: str, answer: Answer) -> Answer:
    """Hold the error of a few values against their usual size in the samples, since they may be near zero by chance."""
    if answer.gap.size >= policy.FEW_ELEMENTS or not policy.FLOAT_CEILING < answer.error_to_spread < math.inf:
        return answer
    trials = (experiments.trial, *experiments.peers())
    own, *others = (spread_of(each[name]) for trial in trials if name in (each := flatten(trial.reference.outputs)))
    usual = float(np.median(others)) if others else 0
    return replace(answer, error_to_spread=answer.error_to_spread * own / usual) if usual > own else answer


def _beside_tied_labels(experiments: Experiments, tolerance: Tolerance | None, name: str) -> Examination | None:
    """Examine an estimator's other outputs, if its labels differ only between tied classes and all else agrees."""
    if not (tied := tied_labels(experiments.trial)):
        return None
    rest = examine(Experiments(tied.rest), tolerance, name)
    if not rest.judged(Criteria(has_tolerance=bool(tolerance))).passes:
        return None
    whole = bare_entry(experiments.trial, name)
    labels = replace(whole.answers[tied.name], score=math.inf, is_in_last_bits=True, is_within_tolerance=True)
    exemption = Exemption("tie", name, tied.name, tied.rows, "both labels have the best score, within rounding", 0, 0)
    changes = {"outputs": whole.outputs, "answers": {tied.name: labels, **rest.entry.answers}}
    return replace(rest.with_entry(**changes, exemptions=(exemption, *rest.entry.exemptions)), tied_labels=tied)


def _beside_random_values(experiments: Experiments, tolerance: Tolerance | None, name: str) -> Examination:
    """Examine sides that draw their own random numbers, by the outputs that those do not reach, and by the regions.

    That can show a fault, but never that there is none.
    """
    steady, entry = steady_part(experiments.trial), blank_entry(experiments.trial, name)
    if steady.pair.outputs:
        found = examine(Experiments(steady), tolerance, name)
        entry = found.entry
        if found.judged(Criteria(has_tolerance=bool(tolerance))).verdict == "different":
            return Examination(experiments, entry)
    regions = experiments.regions()
    if regions and not all(tied_nodes(fault.region) for fault in regions.faults):
        entry = replace(entry, replay=_replay(experiments, regions))
    return Examination(experiments, replace(entry, obstacle="random"))
