"""What a cause is asked about, and what is known once all have answered."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from onnxparity.causes.explanation import Explanation
from onnxparity.evidence.examine import Examination
from onnxparity.evidence.exemptions import Removal
from onnxparity.evidence.experiments import Experiments
from onnxparity.evidence.replay.faults import ReplayResult
from onnxparity.evidence.replay.inside import inner_trials
from onnxparity.evidence.replay.region import Region
from onnxparity.evidence.rounding.allowance import Tolerance
from onnxparity.evidence.rounding.model import is_reduced
from onnxparity.findings import PASSING, Cause, Gap, Requirement, Unfinished, Verdict
from onnxparity.graph import ops
from onnxparity.inputs.samples import Samples
from onnxparity.inputs.text.feeds import MASK, PAST, SOURCE_MASK, TOKENS
from onnxparity.report import headlines
from onnxparity.report.statement import ONE_MODEL, Text, say
from onnxparity.sides.engine import Engine
from onnxparity.sides.foreign import ForeignRun
from onnxparity.sides.pytorch import ModuleRun
from onnxparity.sides.side import Fragment, Run
from onnxparity.sides.trial import Trial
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
    replay: ReplayResult | None = None
    trial: Trial | None = None
    """The one on which the faults show."""
    trigger: str | None = None
    """What its input is, if the user did not supply it."""
    is_rounding: bool = False
    """Whether rounding alone fails the outputs, by the ceiling or by the user's tolerance."""
    accepting: list[Requirement] = field(default_factory=list)
    """If so, the requirements under which that loss would pass."""
    unfinished: Unfinished | None = None
    tolerance: Tolerance | None = None

    def __post_init__(self) -> None:
        for first in self.explanations[:1]:
            self.headline = self.headline or first.headline
            self.trigger, self.trial = first.trigger or (self.trigger, self.trial)

    @property
    def agrees(self) -> bool:
        return self.verdict in PASSING

    def cut_short(self, why: Unfinished) -> "Diagnosis":
        """Mark it as unfinished. None of its findings is then accepted, since there may be others."""
        self.unfinished, self.notes = why, [unfinished(why), *self.notes]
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
                return replace(found, details=[*found.details, f"Inside {place}."])
        return None


@dataclass(frozen=True)
class Hypothesis:
    """One test of a cause. It gives nothing unless an experiment confirms it, and its name says when it is asked:

    - `in_trial(problem)`: first, about the whole difference. The first answer ends the diagnosis.
    - `in_region(region, problem)`: about each region at fault, until one answers.
    - `in_the_end(problem, found)`: last, with what was found so far, which it returns with additions or replaces.
    """

    cause: Cause
    test: Callable[..., Any]
    needs: tuple[Callable[[Problem], object], ...]


def hypothesis(cause: Cause, *needs: Callable[[Problem], object]) -> Callable[[Callable[..., Any]], Hypothesis]:
    """Mark a test of a cause. It is asked only about a problem that meets all its needs."""
    return lambda test: Hypothesis(cause, test, needs)


# What a hypothesis may need


def has_a_module(problem: Problem) -> bool:
    return any(isinstance(run, ModuleRun) for run in problem.trial.runs)


def has_a_foreign_side(problem: Problem) -> bool:
    return any(isinstance(run, ForeignRun) for run in problem.trial.runs)


def has_a_server(problem: Problem) -> bool:
    return any(side.batcher for side in problem.trial.pair.sides)


def has_two_runtimes(problem: Problem) -> bool:
    """Say whether one node may get two answers. A side that is not ONNX counts as another runtime."""
    engines = [run.engine for run in problem.trial.graph_runs]
    return len(engines) < 2 or not engines[0].computes_like(engines[1])


def has_several_names(problem: Problem) -> bool:
    return len(problem.trial.pair.inputs) > 1 or len(problem.trial.pair.outputs) > 1


def takes_tokens(problem: Problem) -> bool:
    return TOKENS in problem.trial.sample


def has_attention(problem: Problem) -> bool:
    """Say whether a graph has a fused attention or a rotary embedding, or the sides take a mask or a cache."""
    is_fused = _has_any(problem, {*ops.ATTENTION, "RotaryEmbedding"})
    names = [*problem.trial.sample, *problem.trial.pair.inputs.values()]
    return is_fused or any(name in (MASK, SOURCE_MASK) or name.startswith(PAST) for name in names)


def has_a_training_mode(problem: Problem) -> bool:
    return _has_any(problem, {"BatchNormalization", "Dropout"})


def _has_any(problem: Problem, operators: set[str]) -> bool:
    return any(node.op in operators for run in problem.trial.graph_runs for node in run.graph.nodes)


def has_low_precision(problem: Problem) -> bool:
    """Say whether either side is quantized, or has a type narrower than float32."""
    return any(is_reduced(run) for run in problem.trial.runs)


def is_rounding(problem: Problem) -> bool:
    return problem.judgement.is_rounding


def is_beyond_rounding(problem: Problem) -> bool:
    return problem.is_beyond_rounding


def is_removed(problem: Problem) -> bool:
    """Say whether an experiment has already shown a tie or a saturation to be the whole difference."""
    return problem.removal is not None


def is_unsteady(problem: Problem) -> bool:
    return problem.examination.unsteady is not None


def makes_nan(problem: Problem) -> bool:
    return problem.judgement.reason == "nan"


def has_crashed(problem: Problem) -> bool:
    return problem.crashed is not None


def has_no_finding(problem: Problem) -> bool:
    return not problem.found


def is_not_all_found(problem: Problem) -> bool:
    regions = problem.experiments.localized
    return not (problem.found and regions and regions.is_whole)


# What the report says


def unfinished(why: Unfinished) -> str:
    if why == "interrupted":
        return "Unfinished: the run was interrupted, and this is what was known by then."
    return "Unfinished: the diagnosis ran out of time, and this is what was known by then. --diagnosis-time gives more."
