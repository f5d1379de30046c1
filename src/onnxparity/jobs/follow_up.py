"""What comes after the verdict, while the sides are still open: figures, a reproduction, a fix, a page."""

from dataclasses import dataclass
from pathlib import Path

from onnxparity.causes.headroom import float16_overflow, headroom
from onnxparity.causes.problem import Diagnosis
from onnxparity.errors import UsageError
from onnxparity.evidence.experiments import Experiments
from onnxparity.files import write_text
from onnxparity.findings import Written
from onnxparity.jobs.listening import write_sound
from onnxparity.jobs.result import Result
from onnxparity.limits import MAX_SURVEYED
from onnxparity.localize.replay_result import overview, profile
from onnxparity.options import Options, path_of
from onnxparity.pipeline.comparison import Comparison
from onnxparity.quality.calibration import survey
from onnxparity.quality.ranking import precision_of, reduced_kind
from onnxparity.report.sentences import no_model, unmeasured
from onnxparity.scenarios.pictures import thumbnail
from onnxparity.sides.workspace import Workspace
from onnxparity.wording import count


@dataclass
class FollowUp:
    html: Path | None = None
    repro: Path | None = None
    fix: Path | None = None
    random_weights: bool = False
    wav: Path | None = None
    sample_rate: int = 0

    def __post_init__(self) -> None:
        if self.random_weights and not self.repro:
            raise UsageError("--random-weights is for a reproduction, so it needs --repro DIR")

    @classmethod
    def of(cls, options: Options) -> "FollowUp":
        html, repro, fix, wav = map(path_of, (options.html, options.repro, options.fix, options.wav))
        return cls(html, repro, fix, options.random_weights, wav, options.sample_rate)

    def complete(self, result: Result, comparison: Comparison, diagnosis: Diagnosis, workspace: Workspace) -> None:
        """Add to the result what the user asked for, and write the files."""
        kind = reduced_kind(comparison.samples.pair) if comparison.tallies[False].accuracies() else None
        trial, replayed = diagnosis.trial or getattr(comparison, "first", None), diagnosis.replayed
        is_undecided = result.verdict == "inconclusive" and not kind
        can_replay = not (result.verdict == "invalid" or is_undecided or result.unfinished)
        is_ranked = kind and (self.html or self.fix or not diagnosis.agrees)
        is_lacking = replayed is None or (self.html and replayed.proved)  # the chart has each region's own error
        if is_lacking and trial and (is_ranked or self.html) and can_replay:
            replayed = Experiments(trial).replayed()
        if kind:
            result.precision = precision_of(kind, replayed.replayer if replayed and is_ranked else None)
        if result.precision and kind == "quantized" and self.html and replayed and trial:
            trials = [trial, *comparison.samples.held_trials(MAX_SURVEYED)]
            result.precision.ranges = list(survey(replayed.replayer, trials).values())
        is_untested = kind == "float16" and result.coverage.float16 != "as-written"
        if is_untested and diagnosis.agrees and trial and trial.candidate.fragments:
            float16_overflow(trial.candidate.fragments, result.notes)
        if (
            unborne := [each.input for each in result.coverage.set_aside if each.reason == "out of range"]
        ) and diagnosis.agrees:
            result.notes += [headroom(run, unborne) for run in comparison.first.graph_runs[-1:]]
        if replayed:
            result.profile = profile(replayed.replayer, replayed.readings, carried=self.html is not None)
            result.overview = overview(replayed.replayer, replayed.readings) if self.html else None
        if self.fix and (result.command == "check" or result.unfinished):
            reason = UNFINISHED if result.unfinished else NEEDS_A_REFERENCE
            result.fix = Written(no_model(reason))
        elif self.fix:
            from onnxparity.jobs.fix import write_fix

            result.fix = write_fix(comparison, diagnosis, self.fix)
            result.findings = [each.finding() for each in diagnosis.explanations]
        if self.repro and trial and diagnosis.explanations:
            from onnxparity.jobs.repro import Reproducer

            seed = comparison.samples.request.seed if self.random_weights else None
            reproducer = Reproducer(trial, comparison.plan.tolerance, workspace, seed)
            faults = list(zip(diagnosis.explanations, result.findings, strict=False))
            result.repro = reproducer.write(faults, self.repro)
        elif self.repro:
            result.repro = Written(NO_FINDING)
        if self.wav:
            result.sound = write_sound(trial, self.wav, self.sample_rate)
        _add_quality(result, comparison, diagnosis)
        result.notes += workspace.notes()
        if self.html:
            write_text(self.html, result.to_html())


def _add_quality(result: Result, comparison: Comparison, diagnosis: Diagnosis) -> None:
    """Add the figures that are over all the samples. This comes last, since it reads a recording to its end."""
    if not hasattr(comparison, "first"):
        return
    ledger, scorecard = comparison.ledger, comparison.ledger.scorecards[False]
    if comparison.measure_the_rest():
        scorecard.check_complete()
    elif result.outputs and scorecard.samples > 1:
        result.notes.append(errors_are_of(scorecard.samples))
    whole = comparison.over_all_samples(diagnosis)
    if result.command != "optimize":
        result.outputs, result.summary = whole.outputs, whole.summary(one_model=comparison.plan.is_one_model)
    result.coverage.is_thin = ledger.is_thin
    exempt = (part.exemption for stats in ledger.evidence.stats for part in stats.parts or () if part.exemption)
    result.coverage.exemptions += {(each.kind, each.output): each for each in exempt}.values()
    is_as_written = bool(diagnosis.trial and diagnosis.trial.is_as_written and diagnosis.trial.given)
    quality = result.quality = ledger.quality(is_as_written=is_as_written) if comparison.measures_quality else None
    result.notes += comparison.samples.files.notes()
    if quality and scorecard.unmeasured:
        result.notes.append(unmeasured(scorecard.unmeasured))
    for sample in quality.worst if quality and comparison.samples.request.preprocess else ():
        sample.thumbnail = thumbnail(Path(sample.name))
    if result.precision:
        result.precision.outputs = comparison.tallies[is_as_written].accuracies()
        for output in result.precision.outputs:
            output.top1 = quality.by_output.get(output.name, {}).get("top1") if quality else None


# What the report says

UNFINISHED = "the diagnosis did not finish"
NEEDS_A_REFERENCE = "a repair takes a reference, as in `compare`. The findings say what to change"
NO_FINDING = "No reproduction was written: there is no finding."


def errors_are_of(samples: int) -> str:
    return f"The errors are those of the first {count(samples, 'sample')}; the others were not run."
