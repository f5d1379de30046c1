"""One pair of files or folders under the program: first each file on its recorded calls, and then the loop."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from onnxparity import progress
from onnxparity.commands.app.drift import Drift, explain_drift
from onnxparity.commands.app.files import File, have_same_bytes
from onnxparity.commands.app.loop import Loop, Outcome
from onnxparity.commands.app.program import Program
from onnxparity.commands.app.twins import Parting
from onnxparity.commands.pipeline.comparison import Comparison
from onnxparity.commands.pipeline.plan import Plan
from onnxparity.errors import UsageError
from onnxparity.evidence.metrics.measuring import measure
from onnxparity.evidence.metrics.tasks import Scoring
from onnxparity.findings import PASSING
from onnxparity.inputs.samples import Request, Samples, pair_up
from onnxparity.recordings.calls import Calls
from onnxparity.recordings.manifest import Call
from onnxparity.sides.opening import open_sides
from onnxparity.sides.side import Side
from onnxparity.sides.workspace import Workspace
from onnxparity.wording import listing, quoted

_OF_CHOICES = ("top1", "expected_accuracy", "kept", "kl", "perplexity_ratio")
"""A bound on one of these says how many of a model's choices may change."""


@dataclass
class Application:
    """What stays the same for each candidate that is tried."""

    program: Program
    reference: Path
    references: Mapping[str, Path]
    """The reference's files, by their paths in its folder."""
    request: Request
    plan: Plan
    workspace: Workspace

    @property
    def is_folder(self) -> bool:
        return self.reference.is_dir()

    def called(self) -> list[str]:
        return [name for name in self.program.as_it_is().manifest.models if name in self.references]

    def prefix(self, file: str) -> str:
        """Give what the report puts before the names of a file's outputs."""
        return f"{file}:" if self.is_folder else ""


@dataclass
class Examination:
    app: Application
    candidate: Path
    files: list[File] = field(default_factory=list)
    unsteady: Call | None = None
    """The first call that differs when the program is run twice as it is."""
    outcome: Outcome | None = None
    """Of the run with the candidates swapped in."""
    parting: Parting | None = None
    """Where that run takes another path, unless a requirement allows it."""
    drifts: list[Drift] = field(default_factory=list)
    is_out_of_time: bool = False

    def path_of(self, file: str) -> Path:
        return self.candidate / file if self.app.is_folder else self.candidate

    @property
    def swapped(self) -> list[File]:
        """A file with a finding that is accepted stays out, or that would only show again."""
        return [file for file in self.files if file.is_changed and file.diagnosis.agrees]

    def run(self) -> "Examination":
        for name, samples, plan in list(self._paired()):
            progress.say(f"comparing {name}")
            comparison = Comparison(samples, plan)
            diagnosis = comparison.run()
            comparison.verify(diagnosis)
            self.files.append(File(name, comparison, diagnosis, _differ(*samples.as_given.sides)))
            self.app.workspace.rest()
        findings = (file.diagnosis.explanations for file in self.files if not file.diagnosis.agrees)
        if all(each and all(found.is_accepted for found in each) for each in findings) and self.swapped:
            self._swap()
        return self

    def _swap(self) -> None:
        loop = Loop(self.app.program, self.files)
        if unsteady := loop.unsteady_call():
            self.unsteady = unsteady
            return None
        # A quantized file is allowed more error, and another must not hide behind that.
        unquantized = [file for file in self.swapped if file.kind != "quantized"]
        for files in [self.swapped, *([unquantized] if 0 < len(unquantized) < len(self.swapped) else [])]:
            progress.say("running the program with the candidate swapped in")
            outcome = loop.judged({file.name: file.as_candidate() for file in files})
            self.outcome = outcome if outcome.fails or not self.outcome else self.outcome
            if outcome.fails:
                return self._explain(loop, files, outcome)
            if outcome.parting and not self._is_allowed(loop, files, outcome.parting):
                self.parting = outcome.parting
                return None
        return None

    def _explain(self, loop: Loop, files: list[File], outcome: Outcome) -> None:
        self.outcome = outcome
        with progress.time_limit(self.app.plan.diagnosis_time) as limit:
            explain_drift(loop, files, outcome, self.drifts)
        self.is_out_of_time = limit.has_cut_short and not self.drifts

    def _is_allowed(self, loop: Loop, files: list[File], parting: Parting) -> bool:
        """Say whether the program parts only by the choices of files whose answers a requirement allows to change.

        Each other file must then pass the whole loop by itself.
        """
        if not (parting.is_choice and any(map(_may_choose_otherwise, files))):
            return False
        for file in files if files[1:] else ():
            alone = loop.judged({file.name: file.as_candidate()})
            if alone.fails:
                self._explain(loop, [file], alone)
            is_allowed = not alone.parting or (alone.parting.is_choice and _may_choose_otherwise(file))
            if not (is_allowed and alone.verdict in PASSING):
                return False
        return True

    def _paired(self) -> Iterator[tuple[str, Samples, Plan]]:
        """Open each called file with its candidate, and give it those of the options that concern it."""
        app, names = self.app, self.app.called()
        if lacking := [name for name in names if not self.path_of(name).is_file()]:
            raise UsageError(f"{self.candidate} lacks {listing(lacking)}, which the program calls")
        last = [call.model for call in app.program.as_it_is().manifest.calls if call.model in names][-1]
        unused = {*app.request.outputs, *app.request.names, *map(str, app.plan.scoring.requirements)}
        for name in names:
            sides = open_sides(app.workspace, app.references[name], self.path_of(name))
            calls = app.program.as_it_is().calls_of(name)
            has = {each for side in sides for each in (*side.inputs, *side.outputs)}
            request = replace(
                app.request,
                inputs=calls if _differ(*sides) else replace(calls, calls=calls.calls[:1]),
                outputs=[each for each in app.request.outputs if each in has],
                names={ours: theirs for ours, theirs in app.request.names.items() if {ours, theirs} <= has},
            )
            samples = pair_up(sides[0], sides[1], request)
            if new := [own for own in samples.pair.inputs if own not in samples.pair.reference.inputs]:
                raise UsageError(f"{self.path_of(name)} takes {quoted(new)}, which the program does not feed")
            scoring = _scoring_of(samples, app.plan.scoring, is_last=name == last)
            unused -= {*request.outputs, *request.names, *map(str, scoring.requirements)}
            app.workspace.rest()
            yield (
                name,
                samples,
                replace(
                    app.plan,
                    scoring=scoring,
                    states=_states(calls, samples),
                    known=app.plan.known.of_file(name, app.prefix(name)),
                ),
            )
        if unused:
            raise UsageError(f"{listing(sorted(unused))} fits none of the files that the program calls")


def _may_choose_otherwise(file: File) -> bool:
    return any(each.metric in _OF_CHOICES for each in file.comparison.plan.scoring.requirements)


def _scoring_of(samples: Samples, asked: Scoring, *, is_last: bool) -> Scoring:
    """The task and its options are for the file that is called last. A requirement holds wherever it measures."""
    scoring = asked if is_last else Scoring(requirements=asked.requirements, skips_caches=asked.skips_caches)
    if not asked.requirements:
        return scoring
    measured = measure(samples.pair.run(next(samples.values())), replace(scoring, requirements=[])) or {}
    metrics = {metric for scores in measured.values() for metric in scores.metrics}
    return replace(
        scoring, requirements=[each for each in asked.requirements if each.metric in metrics or not measured]
    )


def _states(calls: Calls, samples: Samples) -> frozenset[str]:
    """Find the outputs that go back into the next call unchanged, if the file also has outputs that do not."""
    steps = [(one, two) for one, two in pairwise(calls) if int(two.id) == int(one.id) + 1]
    fed = Counter(name for one, two in steps for name, each in one.outputs.items() if each in two.inputs.values())
    states = {name for name, times in fed.items() if 2 * times > len(steps)}  # a constant may be equal by chance
    has_others = any(name in samples.pair.outputs for call in calls for name in call.outputs.keys() - states)
    return frozenset(states if has_others else ())


def _differ(reference: Side, candidate: Side) -> bool:
    return not have_same_bytes(reference.files, candidate.files)
