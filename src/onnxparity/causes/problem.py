"""What a cause is asked about, and what is known once all have answered."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from onnxparity.causes.explanation import Explanation
from onnxparity.evidence.examine import Examination
from onnxparity.evidence.exemptions import Removal
from onnxparity.evidence.experiments import Experiments
from onnxparity.findings import Gap, Requirement, Unfinished, Verdict
from onnxparity.localize.inside import inner_trials
from onnxparity.localize.region import Region
from onnxparity.localize.replay_result import ReplayResult
from onnxparity.noise.tolerance import Tolerance
from onnxparity.report import details, headlines, note
from onnxparity.report.statement import ONE_MODEL, Text, say
from onnxparity.scenarios.samples import Samples
from onnxparity.sides.engine import Engine
from onnxparity.sides.side import Fragment, Run
from onnxparity.trial import Trial
from onnxparity.verdict.judge import Judgement


@dataclass
class Diagnosis:
    """A verdict with its explanations."""

    verdict: Verdict
    explanations: list[Explanation] = field(default_factory=list)
    outputs: list[Gap] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    headline: Text | None = None
    """The report's first line, where the outputs' errors do not tell the story."""
    replayed: ReplayResult | None = None
    trial: Trial | None = None
    """The one on which the faults show."""
    trigger: str | None = None
    """What its input is, if the user did not supply it."""
    is_rounding: bool = False
    """Whether rounding alone fails the outputs, by the ceiling or by the user's tolerance."""
    unfinished: Unfinished | None = None
    accepting: list[Requirement] = field(default_factory=list)
    """The requirements under which that loss would pass."""
    tolerance: Tolerance | None = None

    def __post_init__(self) -> None:
        for first in self.explanations[:1]:
            self.headline = self.headline or first.headline
            self.trigger, self.trial = first.trigger or (self.trigger, self.trial)

    @property
    def agrees(self) -> bool:
        return self.verdict in ("identical", "equivalent")

    def cut_short(self, why: Unfinished) -> "Diagnosis":
        """Mark it as unfinished. None of its findings is then accepted, since there may be others."""
        self.unfinished, self.notes = why, [note.unfinished(why), *self.notes]
        for each in self.explanations:
            each.is_accepted = False
        return self

    def summary(self, *, one_model: bool = False) -> str:
        """Write the report's first line."""
        told = say(self.headline, ONE_MODEL if one_model else None)
        if not told and self.tolerance and self.outputs and self.verdict in ("equivalent", "different"):
            told = headlines.against_tolerance(self.outputs, self.tolerance)
        told = told or headlines.of_outputs(self.verdict, self.outputs)
        return headlines.correct_and_lossy(told, self.accepting) if self.accepting else told


@dataclass(frozen=True)
class Problem:
    """A trial that was judged, with the experiments that were made on it so far."""

    examination: Examination
    judgement: Judgement
    diagnose: Callable[[Trial], Diagnosis]
    """Diagnoses another trial, for a cause that changes a side and asks what is left."""
    explain_region: Callable[[Region, "Problem"], Explanation]
    """Asks every cause about a region that replay did not find at fault."""
    tolerance: Tolerance | None = None
    samples: Samples | None = None
    """Where the trial's sample came from; None for a trial that a cause made."""
    found: list[Explanation] = field(default_factory=list)
    """The explanations so far, for a diagnosis that is cut short."""

    @property
    def experiments(self) -> Experiments:
        return self.examination.experiments

    @property
    def trial(self) -> Trial:
        return self.experiments.trial

    @property
    def failing(self) -> list[str]:
        """The outputs that do not pass."""
        return [gap.name for gap in self.judgement.outputs if not gap.agrees]

    @property
    def is_beyond_rounding(self) -> bool:
        """Whether an output fails, and the judge has not already seen why."""
        return bool(self.failing) and not (self.judgement.is_rounding or self.removal or self.examination.unsteady)

    @property
    def removal(self) -> Removal | None:
        """The tie or the saturation that an experiment has shown to be the whole difference."""
        found = None if self.judgement.is_rounding else self.examination.removal
        return found if found and found.kind in ("tie", "saturation") else None

    @property
    def crashed(self) -> Run | None:
        """The run that gave no answer; the candidate's if both did."""
        return next((run for run in reversed(self.trial.runs) if run.failure), None)

    def explanation_inside(
        self, reference: tuple[Fragment, Engine], candidate: tuple[Fragment, Engine]
    ) -> Explanation | None:
        """Follow a fault into the bodies of the two pieces' If, Loop or Scan, if they have one."""
        for place, trial in inner_trials(reference, candidate, given=self.trial.given):
            if all(run.failure for run in trial.runs):
                break
            for found in self.diagnose(trial).explanations:
                return replace(found, details=[*found.details, details.in_body(place)])
        return None
