"""From paired sides to the `Result`: the verdict first, and then figures, a fix, a reproduction and a page."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path

from onnxparity.causes.device import long_sums
from onnxparity.causes.headroom import float16_overflow, headroom
from onnxparity.causes.problem import Diagnosis
from onnxparity.commands.pipeline.comparison import Comparison
from onnxparity.commands.sound import write_sound
from onnxparity.errors import UsageError
from onnxparity.evidence.experiments import Experiments
from onnxparity.evidence.ranges import survey
from onnxparity.evidence.ranking import precision_of
from onnxparity.evidence.replay.faults import overview, profile
from onnxparity.files import write_text
from onnxparity.findings import RULES, Finding, Report, Trigger, Written
from onnxparity.graph.unreached import note_on, unreached_constants
from onnxparity.inputs.pictures import thumbnail
from onnxparity.limits import MAX_SURVEYED
from onnxparity.options import Options, path_of
from onnxparity.report import text
from onnxparity.report.saved import json_of, without_users_data
from onnxparity.report.sentences import no_model, unmeasured
from onnxparity.sides.side import Side
from onnxparity.sides.trial import reduced_kind
from onnxparity.sides.workspace import Workspace
from onnxparity.tensors.values import Values
from onnxparity.version import __version__
from onnxparity.wording import count, listing

_MOST_UNREACHED = 3


@dataclass(kw_only=True, repr=False)
class Result(Report):
    """A report that can show itself: `print` gives the text that the command prints."""

    failing_input: Values | None = field(default=None, compare=False)
    """The input on which the findings show."""
    _prompts: Sequence[str] = field(default=(), compare=False)

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    def to_json(self) -> str:
        """The report without the user's pictures, prompts and generated texts, since people commit it."""
        return json_of(without_users_data(self, self._prompts), Report)

    def to_html(self) -> str:
        """A whole page, which needs no network."""
        from onnxparity.report import html

        return html.page(self)

    def _repr_html_(self) -> str:
        from onnxparity.report import html

        return html.fragment(self)

    def __str__(self) -> str:
        return text.render(self)

    __repr__ = __str__


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with a report of what was known by then."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result


def conclude(
    comparison: Comparison,
    follow_up: "FollowUp",
    workspace: Workspace,
    procedure: Callable[[Comparison], Diagnosis] | None = None,
) -> Result:
    """Run the comparison, by `procedure` if it is given, verify its fixes, and write what the user asked for."""
    try:
        diagnosis = procedure(comparison) if procedure else comparison.run()
        comparison.settle(diagnosis)
        comparison.verify(diagnosis, procedure)
        result = result_of(comparison, diagnosis)
        follow_up.complete(result, comparison, diagnosis, workspace)
    except KeyboardInterrupt:
        raise Interrupted(result_of(comparison, comparison.hearing.so_far().cut_short("interrupted"))) from None
    return result


def result_of(comparison: Comparison, diagnosis: Diagnosis) -> Result:
    """Put a diagnosis into words."""
    samples, trial = comparison.samples, diagnosis.trial
    one_model, is_interrupted = comparison.plan.command == "check", diagnosis.unfinished == "interrupted"
    sides = samples.as_given.sides
    comparison.coverage.regions_agreeing = diagnosis.replay.agreeing if diagnosis.replay else None
    if diagnosis.agrees and (pair := comparison.hearing.reduced):
        comparison.coverage.proved = pair.proof.operations - len(pair.proof.open), pair.proof.operations
    if diagnosis.agrees and 0 < comparison.ledger.audits < comparison.coverage.samples:
        comparison.coverage.audited = comparison.ledger.audits
    notes = list(diagnosis.notes)
    if diagnosis.agrees:
        notes += _other_constants(comparison)
    notes += samples.notes
    has_later_graph = any(side.onnx and side.onnx.later for side in sides)
    if diagnosis.agrees and has_later_graph and comparison.coverage.steps == 1:
        notes.append("The graph for the later steps of decoding was not run: `compare` with --prompt tests it.")
    return Result(
        verdict=diagnosis.verdict,
        summary=diagnosis.summary(one_model=one_model),
        findings=_findings(comparison, diagnosis),
        outputs=diagnosis.outputs,
        notes=list(dict.fromkeys(notes)),
        coverage=comparison.coverage,
        command="check" if one_model else "compare",
        reference=None if one_model else sides[0].name,
        candidate=sides[1].name,
        trigger=Trigger(diagnosis.trigger) if diagnosis.trigger and diagnosis.explanations else None,
        versions=versions(() if is_interrupted else sides),  # whose workers would have to start again
        unfinished=diagnosis.unfinished,
        rules=RULES,
        _prompts=samples.request.prompts.texts if samples.request.prompts else (),
        failing_input=trial.sample if trial and diagnosis.explanations else None,
    )


def _findings(comparison: Comparison, diagnosis: Diagnosis) -> list[Finding]:
    one_model, call = comparison.plan.command == "check", comparison.call_of(diagnosis.trial)
    return [replace(each.finding(one_model=one_model), call=call) for each in diagnosis.explanations]


def _other_constants(comparison: Comparison) -> list[str]:
    """Notes on the constants in which two files differ, though they agreed on every input."""
    pair, reduced = comparison.samples.as_given, comparison.hearing.reduced
    reference, candidate = (side.onnx for side in pair.sides)
    if not (reference and candidate) or reference.graph is candidate.graph or comparison.is_proved:
        return []
    found = unreached_constants(reference.graph, candidate.graph, pair.outputs)
    if not found and reduced and (edits := reduced.proof.edits):
        told = listing((f'"{each.name}" of {each.node}' for each in edits), 3)
        return [f"The files differ by more than rounding in {told}. On these inputs, the outputs do not show it."]
    return list(map(note_on, found[:_MOST_UNREACHED]))


def versions(sides: Iterable[Side]) -> dict[str, str]:
    runtimes = {side.name: side.version() for side in sides}
    known = {name: text for name, text in runtimes.items() if text}
    return {"onnxparity": __version__, "onnx": version("onnx")} | known


@dataclass
class FollowUp:
    """What the user wants written once the verdict is known."""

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
        kind = reduced_kind(comparison.samples.pair) if comparison.ledger.as_run.totals else None
        trial, replay = diagnosis.trial or getattr(comparison, "first", None), diagnosis.replay
        is_undecided = result.verdict == "inconclusive" and not kind
        can_replay = not (result.verdict == "invalid" or is_undecided or result.unfinished)
        is_ranked = kind and (self.html or self.fix or not diagnosis.agrees)
        is_lacking = replay is None or (self.html and replay.proved)  # the chart has each region's own error
        if is_lacking and trial and (is_ranked or self.html) and can_replay:
            replay = Experiments(trial).replay()
        if kind:
            result.precision = precision_of(kind, replay.replayer if replay and is_ranked else None)
        if result.precision and kind == "quantized" and self.html and replay and trial:
            trials = [trial, *comparison.samples.held_trials(MAX_SURVEYED)]
            result.precision.ranges = list(survey(replay.replayer, trials).values())
        result.notes += float16_notes(comparison, diagnosis)
        if replay:
            result.profile = profile(replay.replayer, replay.readings, carried=self.html is not None)
            result.overview = overview(replay.replayer, replay.readings) if self.html else None
        if self.fix and result.unfinished:
            result.fix = Written(no_model("the diagnosis did not finish"))
        elif self.fix and result.command == "check":
            reason = "a repair takes a reference, as in `compare`. The findings say what to change"
            result.fix = Written(no_model(reason))
        elif self.fix:
            from onnxparity.commands.fix import write_fix

            result.fix = write_fix(comparison, diagnosis, self.fix)
            result.findings = _findings(comparison, diagnosis)
        if self.repro and trial and diagnosis.explanations:
            from onnxparity.commands.repro import Reproducer

            seed = comparison.samples.request.seed if self.random_weights else None
            reproducer = Reproducer(trial, comparison.plan.tolerance, workspace, seed)
            faults = list(zip(diagnosis.explanations, result.findings, strict=False))
            result.repro = reproducer.write(faults, self.repro)
        elif self.repro:
            result.repro = Written("No reproduction was written: there is no finding.")
        if self.wav:
            result.sound = write_sound(trial, self.wav, self.sample_rate)
        add_quality(result, comparison, diagnosis)
        result.notes += workspace.notes()
        if self.html:
            write_text(self.html, result.to_html())


def float16_notes(comparison: Comparison, diagnosis: Diagnosis) -> list[str]:
    """Say what a float16 model that passes here may still do on a device, or on larger inputs."""
    if not (diagnosis.agrees and comparison.ledger.as_run.totals):
        return []
    notes: list[str] = []
    first, coverage = comparison.first, comparison.coverage
    if reduced_kind(comparison.samples.pair) == "float16" and (run := first.candidate.onnx):
        if coverage.float16 != "as-written":
            float16_overflow(run, notes)
        notes += [] if run.graph.sums_in_float16 else long_sums(run)
    out_of_range = [each.input for each in coverage.set_aside if each.reason == "out of range"]
    return notes + [headroom(run, out_of_range) for run in first.graph_runs[-1:] if out_of_range]


def add_quality(result: Result, comparison: Comparison, diagnosis: Diagnosis) -> None:
    """Add the figures that are over all the samples. This comes last, since it reads a recording to its end."""
    if not hasattr(comparison, "first"):
        return
    ledger, scorecard = comparison.ledger, comparison.ledger.as_run
    if comparison.measure_the_rest():
        scorecard.check_complete()
    elif result.outputs and scorecard.samples > 1:
        measured = count(scorecard.samples, "sample")
        result.notes.append(f"The errors are those of the first {measured}; the others were not run.")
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
        result.precision.outputs = ledger.scorecards[is_as_written].accuracies()
        for output in result.precision.outputs:
            output.top1 = quality.by_output.get(output.name, {}).get("top1") if quality else None
