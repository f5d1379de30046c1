"""The program with candidates swapped in, so that their errors flow through its own loop, and the verdict on that."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path

from onnxparity import policy, progress, system
from onnxparity.commands.app.files import File
from onnxparity.commands.app.program import Program, ProgramRun
from onnxparity.commands.app.twins import Parting, Twins, answers, twins_of
from onnxparity.evidence.drift import beside_own_drift, carried_entry
from onnxparity.findings import Gap, Reason, Signal, Verdict, worst_verdict
from onnxparity.once import once
from onnxparity.recordings.manifest import Call
from onnxparity.sides.trial import Trial
from onnxparity.verdict.judge import Judgement, ceiling_of, judge, metrics_of, stands_out
from onnxparity.verdict.record import Answer, Entry, Evidence, holds

_JUMP = 30
"""An input whose error is this many times that of any output before it follows from a choice, such as where to crop.
What a program's arithmetic does to an error, as guidance does in diffusion, stays below that."""


@dataclass(frozen=True)
class Outcome:
    """What came of one run with other files."""

    judgements: dict[str, Judgement] = field(default_factory=dict)
    """On each file's calls, up to where the runs part."""
    twins: Sequence[Twins] = ()
    parting: Parting | None = None
    crash: ProgramRun | None = None
    ceiling: float = policy.FLOAT_CEILING
    states: frozenset[tuple[str, str]] = frozenset()
    """Each with its file."""
    is_chaotic: bool = False
    """Whether it passes only because the reference, when it is nudged, drifts as far."""

    @property
    def verdict(self) -> Verdict:
        verdict = worst_verdict([each.verdict for each in self.judgements.values()] or ["identical"])
        assert verdict != "error"
        return "crashed" if self.crash else verdict

    @property
    def fails(self) -> bool:
        return self.verdict in ("different", "crashed")

    @property
    def doubt(self) -> tuple[str, Reason] | None:
        return next(((file, each.reason) for file, each in self.judgements.items() if each.reason), None)

    @property
    def gaps(self) -> list[tuple[str, Gap]]:
        return [(file, gap) for file, each in self.judgements.items() for gap in each.outputs]

    @property
    def failing_answers(self) -> list[tuple[str, Gap]]:
        """The outputs that fail, but for states."""
        return [(file, gap) for file, gap in self.gaps if not gap.agrees and (file, gap.name) not in self.states]

    @property
    def failing(self) -> list[tuple[str, Gap]]:
        """Those that tell most of a failure."""
        return self.failing_answers or [(file, gap) for file, gap in self.gaps if not gap.agrees]

    def first_failing(self, file: File) -> Call | None:
        """Find the file's call at which an answer first goes past the ceiling, or its last one before that."""
        failing, found = {(name, gap.name) for name, gap in self.failing_answers}, None
        for each in self.twins:
            found = each.ours if each.ours.model == file.name else found
            errors = (error for name, error in each.errors.items() if (each.ours.model, name) in failing)
            if found and max(errors, default=0) > self.ceiling:
                break
        return found


class Loop:
    def __init__(self, program: Program, files: Sequence[File]) -> None:
        self._program, self._files = program, {file.name: file for file in files}
        self._references = {file.name: path for file in files if (path := file.as_reference())}

    @once
    def _standard(self) -> ProgramRun:
        return self._program.with_files(self._references) if self._references else self._program.as_it_is()

    def unsteady_call(self) -> Call | None:
        """Run the program again as it was, and give the first call that is then another."""
        progress.say("running the program again")
        again = self._program.with_files(self._references)
        twins, parting = twins_of(self._standard(), again, self._files, with_outputs=False)
        system.remove(again.folder)
        return next((each.ours for each in twins if not each.has_close_inputs), parting.call if parting else None)

    def judged(self, stand_ins: Mapping[str, Path]) -> Outcome:
        """Run the program with these files in the place of the reference's, and judge the outputs of its calls."""
        run = self._program.with_files(self._references | dict(stand_ins))
        try:
            if run.failure:
                return Outcome(crash=run)
            kinds = {self._files[name].kind for name in stand_ins}
            twins, parting = twins_of(self._standard(), run, self._files)
            outcome = self._outcome(run, twins, parting, kinds)
            if outcome.fails and (jump := _first_jump(twins)) is not None:
                parting = Parting(twins[jump].ours, "its input is another, and not only rounded otherwise")
                outcome = self._outcome(run, twins[:jump], parting, kinds)
            if (
                outcome.fails
                and not (excused := self._outcome(run, outcome.twins, parting, kinds, self._own_drift())).fails
            ):
                return replace(excused, is_chaotic=True)
            return outcome
        finally:
            system.remove(run.folder)

    @once
    def _own_drift(self) -> dict[str, Entry]:
        """Measure how far the program takes the reference from itself, from one rounding step on each output."""
        progress.say("running the program with the reference nudged")
        nudged = {name: file.nudged() for name, file in self._files.items() if file.is_changed}
        run = self._program.with_files(self._references | nudged)
        twins = [] if run.failure else twins_of(self._standard(), run, self._files)[0]
        entries = dict(self._entries(run, twins[: _first_jump(twins)], set()))
        system.remove(run.folder)
        return entries

    def _outcome(
        self,
        run: ProgramRun,
        twins: Sequence[Twins],
        parting: Parting | None,
        kinds: set[str | None],
        own_drift: Mapping[str, Entry] | None = None,
    ) -> Outcome:
        judgements = {}
        for name, entry in self._entries(run, twins, kinds):
            entry = beside_own_drift(entry, own_drift[name]) if own_drift and name in own_drift else entry
            judgements[name] = judge(Evidence([entry]), self._files[name].comparison.plan.criteria)
        states = frozenset((name, each) for name, file in self._files.items() for each in file.comparison.plan.states)
        return Outcome(judgements, twins, parting, None, ceiling_of(is_quantized="quantized" in kinds), states)

    def _entries(self, run: ProgramRun, twins: Sequence[Twins], kinds: set[str | None]) -> Iterator[tuple[str, Entry]]:
        """Give the evidence on each file's calls. What the swapped files' rounding may cost holds for every file."""
        for name, file in self._files.items():
            comparison = file.comparison
            if not (calls := _new_evidence(file, [each for each in twins if each.ours.model == name])):
                continue
            first, steps = next(self._trials(file, run, calls)), self._trials(file, run, calls)
            entry = carried_entry(
                first, steps, comparison.plan.tolerance, comparison.ledger.as_run, is_scored=True, is_reduced=any(kinds)
            )
            found = dict(entry.answers)
            for output, answer in entry.answers.items():
                metrics = frozenset(metrics_of(answer.over_steps) if answer.over_steps else ())
                if output in comparison.plan.states:  # which no metric measures, so only a bound on its error counts
                    answer = _over_its_stream(answer, output, calls)
                    bounds = (
                        each for each in comparison.plan.criteria.requirements if each.metric == "error_to_spread"
                    )
                    metrics = frozenset(each.metric for each in bounds if holds(each, answer.error_to_spread))
                found[output] = replace(answer, is_quantized="quantized" in kinds, metrics=metrics)
            if found:
                yield name, replace(entry, answers=found)

    def _trials(self, file: File, run: ProgramRun, calls: Sequence[Twins]) -> Iterator[Trial]:
        """Make a trial of each call, with the outputs that were recorded."""
        ours, theirs = self._standard().calls_of(file.name), run.calls_of(file.name)
        samples, like = file.comparison.samples, file.comparison.first
        states = file.comparison.plan.states
        for each, following in zip(calls, [*calls[1:], None], strict=True):
            ends = {name for name in states if _ends(name, each, following)}
            names = samples.pair.outputs.keys() - states | ends
            sample = samples.bound(ours.read(each.ours.inputs))
            reference, candidate = (
                replace(old, sample=sample, outcome={name: outputs[name] for name in outputs if name in names})
                for old, outputs in zip(
                    like.runs, (answers(ours, each.ours), answers(theirs, each.theirs)), strict=True
                )
            )
            yield Trial(like.pair, reference, candidate)


def _ends(state: str, call: Twins, following: Twins | None) -> bool:
    """Say whether a state goes no further, and so is an answer. A call that was not kept is taken to have used it."""
    if following is None:
        return True
    is_next = int(following.ours.id) == int(call.ours.id) + 1
    return is_next and call.ours.outputs.get(state) not in following.ours.inputs.values()


def _over_its_stream(answer: Answer, state: str, calls: Sequence[Twins]) -> Answer:
    """Hold a state's last error against how much it has varied since its start. In one call, it may hardly vary."""
    if answer.gap.mismatch:
        return answer
    error, stream = 0.0, Signal()
    for call, following in zip(calls, [*calls[1:], None], strict=True):
        stream += (own := call.signals.get(state, Signal()))
        if _ends(state, call, following):
            # Not `own.spread`: for few or equal values that is their size, which hides that a state has stopped.
            spread = max(stream.spread, math.sqrt(own.deviation / (own.count or 1)))
            error = max(error, own.noise and (own.noise / spread if spread else math.inf))
            stream = Signal()
    return replace(answer, error_to_spread=error, gap=replace(answer.gap, error_to_spread=min(error, 1e9)))


def _new_evidence(file: File, calls: Sequence[Twins]) -> list[Twins]:
    """Give no call if each was judged already: on the same inputs, with an error like the one that it has now."""
    entries = file.comparison.ledger.evidence.entries
    seen: dict[str, float] = {}
    for name, answer in (item for entry in entries for item in entry.answers.items()):
        seen[name] = max(
            seen.get(name, 0), answer.error_to_spread if answer.is_float or answer.is_identical else math.inf
        )

    def is_known(call: Twins) -> bool:
        errors = ((error, seen[name]) for name, error in call.errors.items() if name in seen)
        return call.has_same_inputs and not any(stands_out(*each) for each in errors)

    return [] if all(map(is_known, calls)) else list(calls)


def _first_jump(twins: Sequence[Twins]) -> int | None:
    earlier = accumulate((each.error for each in twins), max, initial=0.0)
    jumps = (
        each.input_error > max(policy.FLOAT_CEILING, _JUMP * error) for each, error in zip(twins, earlier, strict=False)
    )
    return next((place for place, is_jump in enumerate(jumps) if is_jump), None)
