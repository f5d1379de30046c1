"""The one place that makes verdicts. It runs nothing, and reads nothing but the record and the criteria.

A pass must be earned. For each sample, step and output, the record must show two things:

1. Rounding explains the error. Where it explains much, each region must be within its own rounding too.
2. The answer survives: the error is under its ceiling, and the task's metric keeps its bound.

What shows the opposite is a failure, and what is missing gives `inconclusive`. Only an `Exemption` waives anything,
for the one input and output that it names, and only if its experiment leaves no more than rounding.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from onnxparity import policy
from onnxparity.findings import PASSING, Basis, Exemption, Gap, Reason, Requirement, Verdict, Waiver
from onnxparity.verdict.record import (
    DEFAULT_BOUNDS,
    KEEPS_ITS_VALUES,
    SHARES,
    Answer,
    Check,
    Criteria,
    Entry,
    Evidence,
    Figure,
    OutputStats,
    Part,
    Scope,
    holds,
)

_WORST_FIRST: tuple[Verdict, ...] = ("invalid", "crashed", "different", "inconclusive", "equivalent", "identical")
_FAILED_CHECK: dict[Check, Verdict] = {"validity": "invalid", "runs": "crashed", "every size": "crashed"}
"""Any other gives `different`."""
_UNFAIR: dict[Waiver, Reason] = {name: name for name in ("rejected", "masked", "clipped", "swamped", "out of range")}
"""The exemptions which show that a generated input is unfair to the model. It then counts for nothing."""
_NO_EVIDENCE: dict[Waiver, Basis] = {"noisy reference": "noisy reference", "no signal": "no signal"}
"""Those which show that an output says nothing, so that it has no ceiling."""
_EXPLAINING: dict[Waiver, Basis] = {
    "overall": "rounding",
    "tie": "tie",
    "same detections": "same detections",
    "shared grid": "shared grid",
    "clipping": "clipping",
    "saturation": "saturation",
}
"""Those which explain an error that is beyond the allowance."""
_CUTTING = ("clipping", "saturation")
"""Neither is the rounding of a grid, so over all samples neither may cost more than that of floats."""
_BEAR_TIES = ("matched", "worst_matched", "spectral_distance")
"""Metrics that tell what a tie has cost, where it drops a detection or shifts speech in time."""

State = Literal["passes", "beyond", "ruined", "unknown"]
"""Of one output on one input: it passes, rounding does not explain it, rounding ruins it, or that was not shown."""


def stands_out(error_to_spread: float, audited: float) -> bool:
    """Say whether an input that ran bare errs too much to rest on those that were audited."""
    return not error_to_spread <= max(policy.STANDS_OUT * audited, policy.LAST_BITS)


@dataclass(frozen=True)
class _Errors:
    """The largest of one output on some samples. A fault that few elements have shows only in the last two."""

    error_to_spread: float
    peak: float
    by_channel: tuple[float, ...]

    @classmethod
    def of(cls, answer: Answer) -> "_Errors":
        return cls(answer.error_to_spread, answer.gap.max_error or 0.0, answer.by_channel)

    def joined(self, other: "_Errors") -> "_Errors":
        fit = len(self.by_channel) == len(other.by_channel)
        by_channel = tuple(map(max, self.by_channel, other.by_channel)) if fit else self.by_channel
        return _Errors(max(self.error_to_spread, other.error_to_spread), max(self.peak, other.peak), by_channel)

    def covers(self, other: "_Errors") -> bool:
        channels = (
            zip(other.by_channel, self.by_channel, strict=True) if len(self.by_channel) == len(other.by_channel) else ()
        )
        if not all(error <= policy.CHANNEL_STANDS_OUT * usual for error, usual in channels):
            return False
        return other.peak <= policy.STANDS_OUT * self.peak and not stands_out(
            other.error_to_spread, self.error_to_spread
        )


class Audited:
    def __init__(self) -> None:
        self._on_any: dict[str, float] = {}
        self._on_samples: dict[str, _Errors] = {}

    def add(self, entry: Entry) -> bool:
        """Take in an entry, and say whether any bare one may rest on it that could not before."""
        if entry.is_bare:
            return False
        before = dict(self._on_any), dict(self._on_samples)
        for name, answer in entry.answers.items():
            if answer.is_identical or answer.is_within_tolerance or answer.score is not None:
                self._on_any[name] = max(self._on_any.get(name, 0), answer.largest_error)
            if entry.kind == "sample" and not entry.is_as_written and _rests_on_rounding(entry, name):
                own = _Errors.of(answer)
                self._on_samples[name] = self._on_samples.get(name, own).joined(own)
        return before != (self._on_any, self._on_samples)

    def covers(self, entry: Entry, name: str) -> bool:
        answer = entry.answers[name]
        if entry.kind == "sample":
            return name in self._on_samples and self._on_samples[name].covers(_Errors.of(answer))
        return name in self._on_any and not stands_out(answer.error_to_spread, self._on_any[name])


def _rests_on_rounding(entry: Entry, name: str) -> bool:
    """What a tie or clipping costs is added up over the samples, so no other sample may rest on it."""
    answer = entry.answers[name]
    if answer.is_identical or answer.is_within_tolerance or (answer.score is not None and answer.score <= policy.LIMIT):
        return True
    return any(
        (each.kind, each.output) == ("overall", name) and each.score <= policy.LIMIT for each in entry.exemptions
    )


@dataclass(frozen=True)
class Miss:
    """A bound that an output misses over all the samples."""

    output: str
    bound: Requirement
    figure: Figure
    is_required: bool = False
    """Whether the bound is the user's."""
    is_as_written: bool = False
    doubt: Reason | None = None
    """Why it may be no miss on other samples."""


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    outputs: list[Gap] = field(default_factory=list)
    input: str | None = None
    """The input that decided, if one did."""
    reason: Reason | None = None
    """Why it is inconclusive."""
    is_set_aside: bool = False
    """Whether that speaks against a generated input alone, so that other inputs may still decide."""
    is_rounding: bool = False
    """Whether rounding or clipping is all there is, though the outputs fail."""
    misses: list[Miss] = field(default_factory=list)
    doubt: "Judgement | None" = None
    """Beside a failure, what else would prevent a pass. Accepting the failure does not settle that."""

    @property
    def passes(self) -> bool:
        return self.verdict in PASSING


def judge(evidence: Evidence, criteria: Criteria) -> Judgement:
    """Give the verdict: the worst of those on the checks, on each input, and on all the samples together."""
    audited = Audited()
    for entry in (*evidence.earlier, *evidence.entries):
        audited.add(entry)
    inputs = [(entry, _on_input(entry, criteria, audited)) for entry in evidence.entries]
    counted = [each for _, each in inputs if not each.is_set_aside]
    passed = [(entry, each) for entry, each in inputs if each.passes]
    missing = _missing(evidence, evidence.scope, inputs) if evidence.scope else ()
    outputs = _weakest(passed)
    # Where rounding could not be told from the sides' own randomness or noise, the error over all samples says nothing.
    is_unexplained = any(each.reason in ("random", "dropout", "swamped") for each in counted)
    together = () if is_unexplained else _on_all_samples(evidence, criteria, outputs)
    found = [*_on_checks(evidence), *counted, *map(_unknown, missing), *together]
    if not found:
        return inputs[0][1] if inputs else _unknown("incomplete")
    worst = min(found, key=lambda each: _WORST_FIRST.index(each.verdict))
    if worst.passes or (not worst.outputs and not worst.input):
        worst = replace(worst, outputs=outputs)
    return replace(worst, doubt=next((each for each in found if each.verdict == "inconclusive"), None))


def _unknown(reason: Reason) -> Judgement:
    return Judgement("inconclusive", reason=reason)


def _on_checks(evidence: Evidence) -> Iterator[Judgement]:
    for check, has_passed in evidence.checks.items():
        if has_passed is None:
            yield _unknown("incomplete")
        elif not has_passed:
            yield Judgement(_FAILED_CHECK.get(check, "different"))
    if evidence.lacking:
        yield _unknown("lacks an output")
    if evidence.is_off_the_device:
        yield _unknown("not on the device")


def _missing(evidence: Evidence, scope: Scope, inputs: list[tuple[Entry, Judgement]]) -> Iterator[Reason]:
    """Say what the record of a whole comparison lacks for a pass."""
    recorded = Counter((entry.kind, entry.is_as_written) for entry in evidence.entries)
    if recorded["sample", False] < scope.inputs["sample", False]:
        yield "unanswered"
    if not recorded >= scope.inputs or not {(each.name, each.is_as_written) for each in evidence.stats} >= scope.pooled:
        yield "incomplete"
    is_exact = all(each.verdict == "identical" for _, each in inputs)
    if scope.needs_real_inputs and not scope.has_real_inputs and not is_exact:
        yield "no real inputs"
    # Variations that pass cannot stand in for the user's samples, or for a generated one that rounding swamps.
    if all(each.is_set_aside for entry, each in inputs if entry.is_given or not scope.has_real_inputs):
        yield "nothing left"
    if any(each.reason == "swamped" for entry, each in inputs if entry.kind == "sample" and entry.is_typical):
        yield "nothing left"


# One input


def needs_replay(entry: Entry) -> bool:
    """Say whether rounding explains so much on this input that a fault could hide in it."""
    unsure = [each for each in entry.answers.values() if not (each.is_identical or each.is_in_last_bits)]
    is_wide = any((each.score or 0) > policy.CLEAR or each.error_to_spread > policy.WIDE for each in unsure)
    return is_wide or bool(unsure and entry.is_reduced and entry.kind != "variation")


def _on_input(entry: Entry, criteria: Criteria, audited: Audited) -> Judgement:
    exemptions = [each for each in entry.exemptions if each.input == entry.name and each.score <= policy.LIMIT]
    unfair = next((_UNFAIR[each.kind] for each in exemptions if each.kind in _UNFAIR), None)
    if unfair and _can_set_aside(entry, unfair):
        return Judgement("inconclusive", input=entry.name, reason=unfair, is_set_aside=True)
    if entry.has_crashed:
        return Judgement("crashed", input=entry.name)

    judged = {name: _on_output(name, entry, exemptions, criteria, audited) for name in entry.answers}
    states, gaps = {state for state, _ in judged.values()}, [gap for _, gap in judged.values()]
    explained = {region for each in exemptions if each.kind in _EXPLAINING for region in each.regions}
    is_faulty = "beyond" in states or entry.is_unsteady or bool(entry.replay.faults - explained)
    gaps = [replace(gap, is_ruined=False) for gap in gaps] if is_faulty else gaps
    different = Judgement("different", gaps, entry.name, is_rounding=not is_faulty)

    def undecided(reason: Reason) -> Judgement:
        is_set_aside = _can_set_aside(entry, reason)
        return Judgement("inconclusive", [] if is_set_aside else gaps, entry.name, reason, is_set_aside)

    if criteria.has_tolerance:
        gaps = [_by_tolerance(answer) for answer in entry.answers.values()]
        if not all(gap.agrees for gap in gaps):
            # A tolerance is set with inputs in mind, and the search makes louder ones.
            is_unfair = entry.kind == "variation" and not is_faulty
            return undecided("tolerance") if is_unfair else replace(different, outputs=gaps)
    elif is_faulty:
        return different
    elif "ruined" in states:
        reason: Reason = "clipped" if any(each.kind == "clipping" for each in exemptions) else "swamped"
        return undecided(reason) if _can_set_aside(entry, reason) else different

    if criteria.forbids_nan and entry.makes_nan and (entry.is_given or entry.is_typical):
        return Judgement("different", gaps, entry.name, "nan") if entry.is_given else undecided("nan")
    if reason_of_doubt := _doubt(entry, "unknown" in states, criteria):
        return undecided(reason_of_doubt)
    is_identical = all(answer.is_identical for answer in entry.answers.values())
    return Judgement("identical" if is_identical else "equivalent", gaps, entry.name)


def _doubt(entry: Entry, has_unknown_output: bool, criteria: Criteria) -> Reason | None:
    """Say why an input on which nothing fails is still no evidence for a pass."""
    answers = entry.answers.values()
    if entry.obstacle not in (None, "unmeasured"):
        return entry.obstacle
    if not entry.outputs or not entry.answers.keys() >= set(entry.outputs):
        return "incomplete"
    if all(answer.is_empty for answer in answers):
        return "empty"
    if all(answer.is_empty or answer.is_all_nan for answer in answers):
        return "blank"
    if criteria.has_tolerance:
        return None
    if has_unknown_output and any(answer.over_steps for answer in answers):
        return "too few samples"
    if has_unknown_output:
        return entry.obstacle or ("incomplete" if all(each.is_reference_sound for each in answers) else "swamped")
    is_replayed = entry.replay.is_complete or not entry.replay.is_possible
    return "too many regions" if not (entry.is_bare or is_replayed) and needs_replay(entry) else None


def _can_set_aside(entry: Entry, reason: Reason) -> bool:
    """Say whether an input may count for nothing. Of the user's own, only one to which both sides find nothing may."""
    if entry.is_given or reason in ("incomplete", "too many regions", "dropout", "random", "nan"):
        return reason == "empty"
    if reason in ("swamped", "out of range"):
        # Float16 must bear any input of the samples' size. A grid is fitted to the real ones.
        must_bear_it = entry.kind == "carried" or (entry.is_typical and entry.is_reduced)
        return not must_bear_it or any(each.is_quantized for each in entry.answers.values())
    return True


def _by_tolerance(answer: Answer) -> Gap:
    agrees = answer.is_identical or answer.is_within_tolerance
    return replace(answer.gap, agrees=agrees, basis="bits" if answer.is_identical else "tolerance" if agrees else None)


def _on_output(
    name: str, entry: Entry, exemptions: list[Exemption], criteria: Criteria, audited: Audited
) -> tuple[State, Gap]:
    """Judge one output on one input: first whether rounding explains its error, and then whether it survives."""
    answer, own = entry.answers[name], [each for each in exemptions if each.output == name]
    is_required = entry.is_given and any(each.metric in answer.metrics for each in criteria.requirements)
    failed, error = replace(answer.gap, agrees=False, basis=None), answer.error_to_spread
    exemption = next((each for each in own if each.kind in _EXPLAINING), None)
    basis: Basis
    if answer.is_identical:
        return "passes", replace(answer.gap, agrees=True, basis="bits")
    if entry.is_bare:
        if answer.gap.mismatch or not (answer.is_float or answer.gap.agrees):
            return "beyond", failed
        # Rounding that is written out, or carried from step to step, explains an error of any size.
        is_more_rounding = entry.is_as_written or entry.kind == "carried"
        if not is_more_rounding and not audited.covers(entry, name):
            return "unknown", answer.gap
        basis = "rounding"
    elif entry.obstacle == "unmeasured" and not answer.gap.mismatch:
        return ("passes", _passed(answer, "requirement")) if is_required else ("unknown", answer.gap)
    elif answer.score is None:
        return "unknown", answer.gap
    elif answer.score <= policy.LIMIT:
        basis = "assumed" if answer.is_assumed else "rounding"
        if exemption and exemption.kind in ("tie", "same detections"):  # which a wide allowance may take in
            error = exemption.error_to_spread
    elif exemption is None or (exemption.kind == "tie" and not _bears_a_tie(answer, entry, criteria)):
        return "beyond", failed
    elif exemption.kind in _CUTTING and (error > _most_cut(entry) or answer.gap.mismatch):
        if exemption.kind == "saturation":
            return "beyond", failed
        return ("passes", _passed(answer, "requirement")) if is_required else ("ruined", failed)
    else:
        basis, error = _EXPLAINING[exemption.kind], exemption.error_to_spread

    ruined = replace(failed, allowance=None, is_ruined=True)
    ceiling = ceiling_of(is_quantized=answer.is_quantized)
    misses = _misses(answer.over_steps, criteria) if answer.over_steps else ()
    doubts = {miss.doubt for miss in misses if miss.is_required or miss.bound.metric != "error_to_spread"}
    changes_answers = None in doubts
    for each in own if error > ceiling or changes_answers else ():
        is_vouched_for = each.kind == "no signal" or entry.kind == "carried" or entry.replay.is_complete
        if each.kind in _NO_EVIDENCE and is_vouched_for:
            return "passes", _passed(answer, _NO_EVIDENCE[each.kind])
    if changes_answers:
        return "ruined", failed
    if not answer.keeps_its_parts:  # which a metric of the whole output can overlook
        return "ruined", ruined
    is_judged_later = ((answer.is_quantized and entry.is_given) or name in criteria.states) and entry.kind != "carried"
    if error <= ceiling or is_judged_later:
        return ("unknown", answer.gap) if doubts else ("passes", _passed(answer, basis))
    if is_required:
        return "passes", _passed(answer, "requirement")
    return ("ruined", ruined) if answer.is_reference_sound else ("unknown", answer.gap)


def _most_cut(entry: Entry) -> float:
    """Give the error that clipping or a tie may cause on one input, if it causes none on the other samples."""
    return min(policy.FLOAT_CEILING * math.sqrt(entry.one_of), policy.QUANTIZED_CEILING)


def _bears_a_tie(answer: Answer, entry: Entry, criteria: Criteria) -> bool:
    """Say whether a tie may change this output. On the user's own input, a float's change needs a metric to bear it.

    In a float16 or quantized pair, the ceiling over all the samples does, as it bears any other rounding.
    """
    is_small = entry.is_reduced and not answer.gap.mismatch and answer.error_to_spread <= _most_cut(entry)
    if is_small or not (entry.is_given and answer.is_float):
        return True
    is_detector = entry.is_reduced and any(each.task == "detect" for each in entry.answers.values())
    return is_detector or any(each.metric in _BEAR_TIES for each in criteria.requirements)


def _passed(answer: Answer, basis: Basis) -> Gap:
    if basis == "tie":
        return replace(answer.gap, basis=basis)  # the values do differ, and the report says by how much
    return replace(answer.gap, agrees=True, differing=0, basis=basis)


def ceiling_of(*, is_quantized: bool) -> float:
    return policy.QUANTIZED_CEILING if is_quantized else policy.FLOAT_CEILING


def _weakest(passed: list[tuple[Entry, Judgement]]) -> list[Gap]:
    """Give each output's weakest pass on the samples; or, where those gave the same bits, on their variations."""

    def weakness(gap: Gap) -> tuple[object, ...]:
        return not gap.agrees, gap.basis not in ("bits", "rounding"), gap.max_error or 0, gap.basis != "bits"

    as_run = (each for entry, each in passed if entry.kind != "variation" and not entry.is_as_written)
    on_samples = [gap for each in as_run for gap in each.outputs]
    if all(gap.basis == "bits" for gap in on_samples):
        on_samples = [gap for _, each in passed for gap in each.outputs]
    weakest: dict[str, Gap] = {}
    for gap in on_samples:
        weakest[gap.name] = max(weakest.get(gap.name, gap), gap, key=weakness)
    return list(weakest.values())


# All the samples together


def _on_all_samples(evidence: Evidence, criteria: Criteria, passed: list[Gap]) -> Iterator[Judgement]:
    """Hold each output against its bounds. `passed` are the outputs' gaps so far, which a failure's gaps start from."""
    meant = {metric for stats in evidence.stats if stats.is_task_sure for metric in stats.figures}
    misses = [miss for stats in evidence.stats for miss in _misses(stats, criteria, meant)]
    if evidence.scope and not evidence.scope.has_real_inputs:
        # Generated rows need not vary as real ones do, and a tie may change them. They only raise a doubt of float16.
        exempt = {each.output for entry in evidence.entries for each in entry.exemptions if each.kind == "tie"}
        doubted = {each.name for each in evidence.stats if each.is_reduced} - exempt
        ceilings = (miss for miss in misses if miss.bound.metric == "error_to_spread" and miss.output in doubted)
        misses = [replace(miss, doubt="drowned") for miss in ceilings]
    if certain := [miss for miss in misses if not miss.doubt]:
        is_rounding = {miss.output for miss in certain}.isdisjoint(gap.name for gap in passed if gap.basis == "assumed")
        yield Judgement("different", _with_misses(passed, certain), is_rounding=is_rounding, misses=certain)
    if doubtful := [miss for miss in misses if miss.doubt]:
        yield Judgement("inconclusive", passed, reason=doubtful[0].doubt, misses=doubtful)
    for kind, miss in _cut_too_much(evidence.entries, criteria):
        outputs = [replace(gap, is_ruined=False) for gap in _with_misses(passed, [miss])]
        yield Judgement("different", outputs, is_rounding=kind == "clipping", misses=[miss])
    measured = {metric for stats in evidence.stats for metric in metrics_of(stats)}
    if (evidence.scope or evidence.stats) and not measured >= {each.metric for each in criteria.requirements}:
        yield _unknown("incomplete")
    elif evidence.stats and not evidence.entries:  # it is for the entries, which a sweep has elsewhere, to say more
        yield Judgement("identical")


def _cut_too_much(entries: Iterable[Entry], criteria: Criteria) -> Iterator[tuple[Waiver, Miss]]:
    """Add up, for each output, the errors of the samples that only clipping or saturation explains."""
    squares: defaultdict[tuple[Waiver, str], float] = defaultdict(float)
    for entry in (each for each in entries if each.one_of > 1 and not criteria.has_tolerance):
        for each in (each for each in entry.exemptions if each.kind in _CUTTING and each.output in entry.answers):
            answer = entry.answers[each.output]
            is_required = any(bound.metric in answer.metrics for bound in criteria.requirements)
            if (answer.score or 0) > policy.LIMIT and not (is_required and each.kind == "clipping"):
                squares[each.kind, each.output] += answer.error_to_spread**2 / entry.one_of
    bound = Requirement("error_to_spread", "<=", policy.FLOAT_CEILING)
    for (kind, output), square in squares.items():
        if not holds(bound, math.sqrt(square)):
            yield kind, Miss(output, bound, Figure(math.sqrt(square), 1))


def metrics_of(stats: OutputStats) -> Collection[str]:
    """List the metrics that measure an output."""
    metrics = {each for each in stats.figures if not (each in SHARES and _is_only_rounding(stats))}
    return metrics if stats.parts == () else {*metrics, "error_to_spread"}


def _is_only_rounding(stats: OutputStats) -> bool:
    """Say whether no part of an output carries a signal, so that it has no answers to keep."""
    return bool(stats.parts) and all(_is_exempt(part, stats, "no signal") for part in stats.parts or ())


def figure_of(stats: OutputStats, metric: str) -> Figure | None:
    """Give a metric's figure. That of `error_to_spread` is the worst of the parts that carry a signal."""
    if metric != "error_to_spread":
        return stats.figures.get(metric)
    if stats.parts is None:
        return None
    parts = [part for part in stats.parts if not any(_is_exempt(part, stats, kind) for kind in _NO_EVIDENCE)]
    return Figure(max((part.error_to_spread for part in parts), default=0.0), 1)


def _is_exempt(part: Part, stats: OutputStats, kind: Waiver) -> bool:
    exemption = part.exemption
    if not (exemption and (exemption.kind, exemption.output) == (kind, stats.name)):
        return False
    return exemption.score <= policy.LIMIT


def _misses(stats: OutputStats, criteria: Criteria, meant_for_others: Collection[str] = ()) -> Iterator[Miss]:
    """Hold one output against the requirements that measure it or, if there are none, against the defaults.

    `meant_for_others` are the metrics of the outputs whose task is sure. Those lift no default of any other output.
    """
    if stats.name in criteria.states:
        return
    required = [each for each in criteria.requirements if each.metric in metrics_of(stats)]
    most = max(ceiling_of(is_quantized=stats.is_quantized), stats.error_of_logits * stats.is_quantized)
    ceiling = Requirement("error_to_spread", "<=", most)
    of_the_task = DEFAULT_BOUNDS[stats.task] or ([KEEPS_ITS_VALUES] if "kept" in stats.figures else [])
    of_the_task = [replace(each, bound=each.bound * stats.unit) for each in of_the_task]
    if not stats.is_reduced or _is_only_rounding(stats):
        of_the_task = []
    # The reference's accuracy is no measure of the candidate.
    lifts_nothing = {"reference_accuracy", *(() if stats.is_task_sure else {*meant_for_others} - {"max_error"})}
    is_left_to_the_user = criteria.has_tolerance or any(each.metric not in lifts_nothing for each in required)
    for bound in required if is_left_to_the_user else [*required, *of_the_task, ceiling]:
        is_required = any(bound is each for each in required)
        figure = figure_of(stats, bound.metric)
        miss = Miss(stats.name, bound, figure or Figure(math.nan, 0), is_required, stats.is_as_written)
        if figure is None:
            yield replace(miss, doubt="incomplete")
        elif figure.count == 0:
            if is_required or bound.metric == stats.told_metric:
                yield replace(miss, doubt="too few samples")
        elif holds(bound, figure.value):
            continue
        elif is_required:
            yield miss
        elif bound is not ceiling:
            yield replace(miss, doubt="too few samples" if figure.low < bound.bound < figure.high else None)
        elif not _are_samples_alike(stats, ceiling.bound):
            yield miss
        elif not (
            stats.is_task_sure and any((each := figure_of(stats, it.metric)) and each.count for it in of_the_task)
        ):
            yield replace(miss, doubt="alike samples")  # and no metric of the task can decide in the ceiling's place


def _are_samples_alike(stats: OutputStats, ceiling: float) -> bool:
    """Say whether each part that misses the ceiling keeps it on inputs that vary more than the samples do."""
    for part in stats.parts or ():
        if part.error_to_spread > ceiling and not any(_is_exempt(part, stats, kind) for kind in _NO_EVIDENCE):
            is_alike = _is_exempt(part, stats, "alike samples")
            if not (is_alike and part.exemption and part.exemption.error_to_spread <= ceiling):
                return False
    return True


def _with_misses(passed: list[Gap], misses: list[Miss]) -> list[Gap]:
    gaps = {gap.name: gap for gap in passed}
    for miss in misses:
        gap = gaps.get(miss.output) or Gap(miss.output, False, None, None, 0, 0)
        is_measured = gap.basis != "assumed"
        gap = gaps[miss.output] = replace(gap, agrees=False, basis=None, allowance=None)
        if miss.bound.metric == "error_to_spread" and not miss.is_required:
            ratio = miss.figure.value if math.isfinite(miss.figure.value) else None
            gaps[miss.output] = replace(gap, is_ruined=is_measured, error_to_spread=ratio)
    return list(gaps.values())
