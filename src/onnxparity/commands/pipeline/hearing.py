"""One input at a time: its evidence goes into the ledger, and a failure is announced and explained.

What an input that passes has shown is kept for the notes of the report.
"""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from onnxparity import policy, progress
from onnxparity.causes.diagnose import explain, explained_so_far, problem_of
from onnxparity.causes.problem import Diagnosis
from onnxparity.causes.rounding import inaccurate_operator
from onnxparity.causes.unexplained import drift
from onnxparity.commands.pipeline.ledger import Ledger
from onnxparity.commands.pipeline.plan import Plan, twin_of
from onnxparity.evidence.drift import Steps, beside_own_drift, carried_entry
from onnxparity.evidence.examine import Examination, bare_entry, examine, within
from onnxparity.evidence.experiments import Experiments
from onnxparity.evidence.metrics.measuring import Measurement, measure
from onnxparity.evidence.proof.audit import Usage
from onnxparity.evidence.proof.pair import ReducedPair
from onnxparity.findings import Exemption
from onnxparity.graph import Node
from onnxparity.inputs.samples import Samples
from onnxparity.limits import DEFAULT_DIAGNOSIS_TIME, MAX_PEERS
from onnxparity.report import headlines
from onnxparity.report.statement import NodeName
from onnxparity.sides.trial import Trial
from onnxparity.tensors.files import checksum
from onnxparity.tensors.values import flatten
from onnxparity.verdict.judge import Judgement
from onnxparity.verdict.record import Entry, Kind
from onnxparity.wording import count, listing, percent, quoted

_ENOUGH_VALUES = 128
"""Fewer values may leave most of a sound range empty by chance."""
_log = logging.getLogger(__name__)


class Audits:
    def __init__(self) -> None:
        self._ranges: dict[Node, list[Usage]] = {}
        self._stray: str | None = None

    def add(self, examination: Examination) -> None:
        """Take in one of the user's samples that has passed."""
        experiments = examination.experiments
        if not ((audit := experiments.audited) and (pair := experiments.reduced())):
            return
        for usage in audit.ranges if pair.proof.is_complete else ():  # otherwise a range may stand for any Relu
            self._ranges.setdefault(usage.grid.node, []).append(usage)
        is_told = bool(experiments.localized and experiments.localized.replay.saturated)
        # A narrow graph also strays by its own rounding, so there the optimizer must be seen to make it worse.
        if audit.strays and not (self._stray or is_told) and (not pair.is_narrow or examination.kernel_cost):
            first, runtime = audit.strays[0], pair.runs(experiments.trial)[1].engine.describe()
            self._stray = stray_kernel(runtime, first.nodes, first.error, first.is_in_steps, len(audit.strays) - 1)

    def notes(self) -> list[str]:
        clipping, underused = [], {}
        for usages in self._ranges.values():
            tensor, share = usages[0].grid.tensor, max(each.share for each in usages)
            if all(each.clipping > policy.LIMIT for each in usages):  # the worst of many samples clips by chance
                clipping.append(tensor)
            elif 0 < share <= policy.UNDERUSED and sum(each.size for each in usages) >= _ENOUGH_VALUES:
                underused[tensor] = share
        notes = [self._stray] if self._stray else []
        notes += [ranges_clip(clipping)] if clipping else []
        return notes + ([ranges_underused(underused)] if underused else [])


class Agreement:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._shown: Diagnosis | None = None
        """That of the first input on which the bits differ, or else of the first input."""
        self._notes: dict[object, list[str]] = {}
        """By the kind of exemption, so that each is told once."""
        self._noisy: Experiments | None = None
        """The first float32 sample with enough error to look for an inaccurate operator."""
        self._audits = Audits()

    def add(self, examination: Examination, judgement: Judgement) -> None:
        plan, entry = self._plan, examination.entry
        if not plan.explains or entry.is_bare:
            return
        if entry.kind == "sample" and entry.is_given and not entry.is_as_written:
            self._audits.add(examination)
        kind = examination.removal and examination.removal.kind
        is_shown = self._shown is None or (self._shown.verdict == "identical" and judgement.verdict != "identical")
        if is_shown or not self._notes.get(kind):
            diagnosis = explain(problem_of(examination, judgement))
            self._notes[kind] = self._notes.get(kind) or diagnosis.notes
            self._shown = diagnosis if is_shown else self._shown
        errors = [gap.error_to_spread or 0 for gap in judgement.outputs if gap.basis == "rounding"]
        is_wanted = not (plan.is_one_of_many or entry.kind == "variation" or entry.is_reduced or self._noisy)
        if is_wanted and max(errors, default=0) > policy.NOTEWORTHY:
            self._noisy = examination.experiments

    def diagnosis(self, judgement: Judgement) -> Diagnosis:
        inaccurate = inaccurate_operator(self._noisy) if self._noisy else None
        notes = [*chain(*self._notes.values()), *filter(None, [inaccurate])]
        notes += self._audits.notes() if judgement.passes else []
        shown = self._shown or Diagnosis(judgement.verdict)
        return replace(
            shown, verdict=judgement.verdict, outputs=judgement.outputs, notes=notes, headline=None, trial=None
        )


@dataclass(frozen=True)
class Input:
    """A trial, and what it is to the comparison."""

    trial: Trial
    name: str
    kind: Kind
    is_new: bool = True
    """Whether the user does not have it."""
    step: int | None = None
    may_be_bare: bool = False
    """Whether it needs no audit if its error is like that of the inputs which had one."""
    measurement: Measurement | None = None
    """That of its sample, which tells the metrics that measure each output."""
    bare_error: float = 0.0
    written: Trial | None = None
    """The trial with its float16 as it is written, if that has been run."""


class Hearing:
    """Examines one input at a time, has it judged, and explains it if it fails."""

    def __init__(
        self, samples: Samples, plan: Plan, ledger: Ledger, complete: Callable[[Diagnosis], Diagnosis]
    ) -> None:
        """`complete` gives a failure the figures of all the samples, before it is announced."""
        self._samples, self._plan, self._ledger, self._complete = samples, plan, ledger, complete
        self.agreement = Agreement(plan)
        self.so_far: Callable[[], Diagnosis] = partial(Diagnosis, "inconclusive", headline=headlines.INTERRUPTED)
        """Gives what is known by now, with no further experiment."""
        self.diagnosed_for = 0.0
        """The seconds that the latest diagnosis took."""
        self.reduced: ReducedPair | None = None
        """What is proved of the pair, once a sample has passed an audit."""

    def hear(self, heard: Input) -> Iterator[Diagnosis]:
        """Judge one input as it runs and, if it passes, with its float16 as it is written. Yield a failure."""
        examination, judgement = self._recorded(heard, heard.trial, may_be_bare=heard.may_be_bare)
        if judgement.passes and (written := heard.written or twin_of(heard.trial, self._plan)):
            may_be_bare = heard.may_be_bare or not _sums_may_hide_an_edit(examination.experiments)
            examination, judgement = self._recorded(heard, written, may_be_bare=may_be_bare)
            if judgement.passes and heard.kind == "variation" and self._samples.source == "generated":
                # One generated sample is seldom enough rows to show what varies.
                measurement = measure(written, self._plan.scoring, with_metrics=False)
                self._ledger.add_measurement(measurement, heard.name, is_as_written=True)
        if judgement.verdict in ("different", "crashed"):
            diagnosis = self.diagnosis(
                examination, judgement, partial(headlines.at_step, heard.step) if heard.step else None
            )
            yield replace(diagnosis, trigger=diagnosis.trigger or (heard.name if heard.is_new else None))

    def _recorded(self, heard: Input, trial: Trial, *, may_be_bare: bool) -> tuple[Examination, Judgement]:
        self._ledger.expect(heard.kind, is_as_written=trial.is_as_written)
        # A short limit on the diagnosis must not change a verdict.
        patience = max(self._plan.diagnosis_time, DEFAULT_DIAGNOSIS_TIME)
        experiments = Experiments(trial, patience, partial(self._peers, trial))
        entry = self._without_an_audit(heard, trial) if may_be_bare else None
        examination = (
            Examination(experiments, entry) if entry else examine(experiments, self._plan.tolerance, heard.name)
        )
        is_pooled = heard.kind == "sample" and not trial.is_as_written
        one_of = max(self._ledger.as_run.samples, 1) if is_pooled and trial.given else 1
        examination = replace(examination, entry=replace(_placed(examination.entry, heard), one_of=one_of))
        judgement = self._ledger.add(examination)
        _log.debug(
            "%s%s: %s", heard.name, " as written" if trial.is_as_written else "", judgement.reason or judgement.verdict
        )
        if judgement.passes:
            if experiments.audited and heard.kind == "sample":
                self.reduced = experiments.reduced()
            self.agreement.add(examination, judgement)
            trial.drop_inner_values()
        return examination, judgement

    def _peers(self, trial: Trial) -> list[Trial]:
        is_alone = self._plan.generator or self._plan.is_one_of_many or trial.origin
        trials, own = [] if is_alone else self._samples.held_trials(MAX_PEERS), checksum(flatten(trial.sample))
        return [each for each in trials if checksum(flatten(each.sample)) != own]

    def _without_an_audit(self, heard: Input, trial: Trial) -> Entry | None:
        """Give a trial's bare entry, if an audit could add nothing to it."""
        entry = self.bare(trial, heard.name)
        if trial.is_as_written and any(run.failure and run.failure.loading for run in trial.runs):
            return replace(entry, has_crashed=False, obstacle="not as written")
        if self._ledger.judged_beside_the_audited(_placed(entry, heard)).passes:
            return entry
        if trial.is_as_written and not trial.is_typical:
            told = "as it runs, in float32, it agrees"
            exemptions = (Exemption("out of range", entry.name, name, 0, told, 0, 0) for name in entry.outputs)
            return replace(entry, exemptions=tuple(exemptions))
        return None

    def bare(self, trial: Trial, name: str) -> Entry:
        entry = self._ledger.like_the_audited(bare_entry(trial, name))
        return within(self._plan.tolerance, entry, trial) if self._plan.tolerance else entry

    def hear_on_own_state(self, heard: Input) -> Iterator[Diagnosis]:
        """Judge a step that ran bare, with each side on its own cache."""
        self._ledger.expect(heard.kind)
        yield from self._drift(heard.trial, _placed(self.bare(heard.trial, heard.name), heard))

    def hear_carried(self, heard: Input, steps: Steps, own_drift: Steps | None = None) -> Iterator[Diagnosis]:
        """Judge a whole decoding on each side's own state. `own_drift` is the reference's against itself."""
        self._ledger.expect("carried", is_as_written=heard.trial.is_as_written)
        samples = self._ledger.as_run
        is_scored = heard.trial.given and not self._plan.generator
        entry = carried_entry(heard.trial, steps, self._plan.tolerance, samples, is_scored=is_scored)
        entry = _placed(self._ledger.like_the_audited(entry), heard)
        if own_drift and not self._ledger.judged_beside_the_audited(entry).passes:
            entry = beside_own_drift(entry, carried_entry(heard.trial, own_drift, None, samples))
        yield from self._drift(heard.trial, entry)

    def _drift(self, trial: Trial, entry: Entry) -> Iterator[Diagnosis]:
        judgement = self._ledger.add(Examination(Experiments(trial), entry))
        if judgement.verdict in ("different", "crashed"):
            yield Diagnosis(
                judgement.verdict, [drift(judgement.outputs)], judgement.outputs, trial=replace(trial, origin=trial)
            )

    def diagnosis(
        self, examination: Examination, judgement: Judgement, retell: Callable[[str], str | None] | None = None
    ) -> Diagnosis:
        """Announce a failure, and explain it while there is time. `retell` makes its headline from the usual one."""
        plan = self._plan

        def told(diagnosis: Diagnosis) -> Diagnosis:
            return (
                replace(diagnosis, headline=retell(diagnosis.summary()) or diagnosis.headline) if retell else diagnosis
            )

        problem = problem_of(examination, judgement, plan.tolerance, None if plan.is_one_of_many else self._samples)
        if not plan.explains:
            return told(replace(explained_so_far(problem), explanations=[]))
        self.so_far = lambda: told(explained_so_far(problem))
        # An input that both sides refuse may turn out to be the user's mistake.
        if not all(run.failure for run in problem.trial.runs):
            self.announce(self.so_far())
        diagnosis, start = None, time.monotonic()
        with progress.time_limit(0 if problem.experiments.has_given_up else plan.diagnosis_time):
            progress.check_deadline()
            diagnosis = told(explain(problem))
        self.diagnosed_for = time.monotonic() - start
        return diagnosis or self.so_far().cut_short("out of time")

    def announce(self, diagnosis: Diagnosis) -> None:
        """Tell the verdict. Beside `--accept`, what that means is known only at the end."""
        if self._plan.command and self._plan.known.is_empty:
            progress.announce(diagnosis.verdict, self._complete(diagnosis).summary(one_model=self._plan.is_one_model))


def _sums_may_hide_an_edit(experiments: Experiments) -> bool:
    """Say whether the files may differ within the wide allowance of a device that keeps its sums in float16.

    As it is written, the model runs on this CPU, where it gets no such allowance.
    """
    if not any(run.graph.sums_in_float16 for run in experiments.trial.graph_runs):
        return False
    return not ((pair := experiments.reduced()) and pair.proof.is_complete)


def _placed(entry: Entry, heard: Input) -> Entry:
    """Add to an entry what only the comparison knows: its kind, and the metrics that measure its outputs."""
    answers = dict(entry.answers)
    for name in answers.keys() & (heard.measurement or {}).keys():
        assert heard.measurement
        scores = heard.measurement[name]
        answer = replace(answers[name], task=scores.guess.task, metrics=scores.metrics, bare_error=heard.bare_error)
        answers[name] = replace(answer, by_channel=scores.by_channel) if heard.kind == "sample" else answer
    return replace(entry, kind=heard.kind, answers=answers)


# What the report says


def stray_kernel(runtime: str, nodes: Sequence[NodeName], error: float, is_in_steps: bool, others: int) -> str:
    off = f"up to {error:.3g} steps of its grid" if is_in_steps else percent(error)
    more = f", and so {'are' if others > 1 else 'is'} {count(others, 'later result')}" if others else ""
    return (
        f"As {runtime} runs it, the result of {listing(nodes, 3)} is off from plain arithmetic on the same inputs by "
        f"{off}{more}. The outputs survive it."
    )


def ranges_clip(tensors: Sequence[str]) -> str:
    return f"Calibrated too narrowly for these inputs: {quoted(tensors, 3)}. The outputs survive what is clipped."


def ranges_underused(shares: Mapping[str, float]) -> str:
    told = listing((f'"{name}" spans {percent(share)}' for name, share in shares.items()), 3)
    return f"Calibrated too widely for these inputs: {told} of its range. The outputs survive the coarse steps."
