"""One report from those on each file, and from what the loop showed."""

import filecmp
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from onnxparity.causes.problem import Diagnosis, unfinished
from onnxparity.commands.app.examination import Examination
from onnxparity.commands.app.files import File, have_same_bytes
from onnxparity.commands.app.loop import Outcome
from onnxparity.commands.result import FollowUp, Result, result_of
from onnxparity.errors import UsageError
from onnxparity.files import files_under
from onnxparity.findings import EXIT_CODES, ROLES, Coverage, Gap
from onnxparity.graph.load import load_model
from onnxparity.recordings.manifest import Call
from onnxparity.report import headlines
from onnxparity.wording import listing, quoted

_SETTINGS = (".json", ".txt", ".yaml", ".yml")


def merged(examination: Examination, follow_up: FollowUp) -> Result:
    """Tell of the file that matters most in full, and add the others' findings. `follow_up` is for that file."""
    app, files = examination.app, examination.files
    lead = min(files, key=_rank)
    results = {}
    for file in files:
        result = result_of(file.comparison, file.diagnosis)
        (follow_up if file is lead else FollowUp()).complete(result, file.comparison, file.diagnosis, app.workspace)
        for gap in (gap for gap in result.outputs if gap.agrees and gap.name in file.comparison.plan.states):
            gap.error_to_spread = gap.as_written = None  # in one call, a state's spread says nothing
        results[file.name] = _in_file(result, file.name, app.prefix(file.name))
        app.workspace.rest()
    ordered = [results[file.name] for file in sorted(files, key=_rank)]
    result = replace(
        ordered[0],
        findings=[finding for each in ordered for finding in each.findings],
        outputs=[gap for each in ordered for gap in each.outputs],
        notes=list(dict.fromkeys([*_left_out(examination), *(note for each in ordered for note in each.notes)])),
        coverage=_coverage(results, ordered[0].coverage, examination.outcome),
        versions={name: text for each in ordered for name, text in each.versions.items()},
        unfinished=next(filter(None, (each.unfinished for each in ordered)), None),
    )
    if result.exit_code == 0 and examination.outcome and examination.outcome.fails:
        return _with_drifts(result, examination, examination.outcome)
    if result.exit_code == 0 and (doubt := _doubt(examination)):
        return replace(result, verdict="inconclusive", summary=doubt)
    if examination.outcome and result.exit_code == 0:
        result.notes[:0] = _of_a_sound_loop(examination, examination.outcome)
    return result


def _rank(file: File) -> tuple[object, ...]:
    """Put a new failure first, then a doubt, then an accepted failure, and then the pass with the largest error."""
    diagnosis = file.diagnosis
    is_accepted = bool(diagnosis.explanations) and all(each.is_accepted for each in diagnosis.explanations)
    error = max((gap.error_to_spread or 0 for gap in diagnosis.outputs), default=0) if diagnosis.agrees else 0
    return diagnosis.agrees, is_accepted, EXIT_CODES[diagnosis.verdict], diagnosis.verdict == "identical", -error


def _in_file(result: Result, file: str, prefix: str) -> Result:
    """Put the file's name on all that a result says."""
    result.findings = [replace(finding, file=file) for finding in result.findings]
    result.outputs = [replace(gap, name=prefix + gap.name) for gap in result.outputs]
    if prefix:
        result.summary = result.summary if result.verdict == "identical" else f"in {file}, {result.summary}"
        result.notes = [note if file in note else f"{file}: {note}" for note in result.notes]
    if quality := result.quality:
        quality.output = prefix + quality.output
        for sample in quality.worst:
            sample.name = f"call {sample.name.rpartition('#')[2]}"
    for output in result.precision.outputs if result.precision else ():
        output.name = prefix + output.name
    return result


def _coverage(results: dict[str, Result], lead: Coverage, outcome: Outcome | None) -> Coverage:
    each = [result.coverage for result in results.values()]
    is_alone = len(each) == 1
    return replace(
        lead,
        source="recorded",
        samples=sum(coverage.samples for coverage in each),
        rows=sum(coverage.rows for coverage in each),
        files={file: result.coverage.samples for file, result in results.items()},
        swapped_calls=len(outcome.twins) if outcome else None,
        proved=lead.proved if is_alone else None,
        audited=lead.audited if is_alone else None,
        regions_agreeing=lead.regions_agreeing if is_alone else None,
        exemptions=[exemption for coverage in each for exemption in coverage.exemptions],
        set_aside=[aside for coverage in each for aside in coverage.set_aside],
    )


def _named(examination: Examination, gaps: list[tuple[str, Gap]]) -> list[Gap]:
    return [replace(gap, name=examination.app.prefix(file) + gap.name) for file, gap in gaps]


def _with_drifts(result: Result, examination: Examination, outcome: Outcome) -> Result:
    gaps, findings, notes = _named(examination, outcome.gaps), [], list[str]()
    for drift in examination.drifts:
        file = None if drift.files[1:] else drift.files[0].name
        diagnosis = Diagnosis(outcome.verdict, [drift.explanation], gaps)
        examination.app.plan.known.of_file(file, "").accepts(diagnosis)
        call, notes = drift.outcome.first_failing(drift.files[0]), notes + diagnosis.notes
        findings.append(replace(drift.explanation.finding(), file=file, call=call.id if call and file else None))
    told = "the program fails with the candidate swapped in"
    if failing := _named(examination, outcome.failing):
        worst = max(failing, key=lambda gap: gap.error_to_spread or 0)
        how = worst.mismatch or f"is {headlines.share_of_spread(worst)}"
        told = f'each call agrees, but in the program\'s own loop, output "{worst.name}" {how}'
    result = replace(result, verdict=outcome.verdict, summary=told, quality=None, precision=None, profile=[])
    result.findings, result.outputs, result.notes = findings + result.findings, gaps, notes + result.notes
    if examination.is_out_of_time:
        result.unfinished, result.findings = "out of time", []
        result.notes.insert(0, unfinished("out of time"))
    return result


def _doubt(examination: Examination) -> str | None:
    """Say why there is no pass, though nothing fails."""
    app, outcome = examination.app, examination.outcome
    skipped = app.program.as_it_is().manifest.skipped
    if name := next((name for name in skipped if name in app.references), None):
        return f"some calls of {name} could not be recorded, as {skipped[name]}"
    if uncalled := _changed_and_uncalled(examination):
        called = [app.references[name] for name in app.called()]
        copies = [name for name in uncalled if any(filecmp.cmp(app.references[name], each, False) for each in called)]
        if strangers := _strangers(examination):
            return f"the program calls {listing(strangers)}, which may be made from {listing(uncalled, last='or')}"
        if copies:
            return f"the reference's {copies[0]} has another file's bytes, so it cannot be told whose calls are whose"
        if not any(file.is_changed for file in examination.files):
            return f"the sides differ only in {listing(uncalled)}, which the program does not call"
    if examination.unsteady:
        return not_repeated(examination.unsteady)
    if parting := examination.parting:
        return f"{another_path(parting.call, parting.how)}. {SAY_WHAT_MAY_CHANGE if parting.is_choice else CALLS_AGREE}"
    if outcome and outcome.verdict == "inconclusive" and (doubt := outcome.doubt):
        return headlines.no_verdict(f"the calls of {doubt[0]} in the program's own loop", doubt[1])
    return None


def _of_a_sound_loop(examination: Examination, outcome: Outcome) -> Iterator[str]:
    if parting := outcome.parting:
        told = another_path(parting.call, parting.how)
        yield f"{told[0].upper()}{told[1:]}. The loop was judged up to there, and --require decided for the rest."
    if outcome.is_chaotic:
        yield CHAOTIC
    elif worst := max(_named(examination, outcome.gaps), key=lambda gap: gap.error_to_spread or 0, default=None):
        yield f'In the program\'s own loop, "{worst.name}" errs most: it is {headlines.share_of_spread(worst)}.'


def _changed_and_uncalled(examination: Examination) -> list[str]:
    app = examination.app
    uncalled = {name: path for name, path in app.references.items() if name not in app.called()}
    paths = {name: (path, examination.path_of(name)) for name, path in uncalled.items()}
    return [name for name, (ours, theirs) in paths.items() if theirs.is_file() and not _has_same_weights(ours, theirs)]


def _has_same_weights(ours: Path, theirs: Path) -> bool:
    try:
        return have_same_bytes(load_model(ours).files, load_model(theirs).files)
    except UsageError:
        return False


def _strangers(examination: Examination) -> list[str]:
    """List the models that the program calls, and that are none of the reference's files."""
    return [
        name for name in examination.app.program.as_it_is().manifest.models if name not in examination.app.references
    ]


def _other_metadata(file: File) -> list[str]:
    ours, theirs = (file.given(role).model.metadata for role in ROLES)
    return [key for key, value in ours.items() if theirs.get(key) != value]


def _left_out(examination: Examination) -> Iterator[str]:
    app = examination.app
    if uncalled := _changed_and_uncalled(examination):
        yield f"Not compared, as the program makes no call to {'them' if uncalled[1:] else 'it'}: {listing(uncalled)}."
    if app.is_folder and (strangers := _strangers(examination)):
        yield f"The program also calls {listing(strangers)}, which is no file of the reference, and was left as it is."
    for file in examination.files:
        if not file.comparison.samples.pair.lacking and file.diagnosis.verdict != "invalid" and file.is_adapted:
            yield adapted(file.name)
        if keys := _other_metadata(file):
            yield f"The metadata of {file.name} differs in {quoted(keys)}. Its effect on the program is not judged."
    if accepted := [file.name for file in examination.files if examination.outcome and not file.diagnosis.agrees]:
        yield f"Not swapped into the program's loop, because of an accepted finding: {listing(accepted)}."
    paths = files_under(examination.candidate) if app.is_folder else ()
    settings = {path.relative_to(examination.candidate): path for path in paths if path.suffix in _SETTINGS}
    pairs = {name: (app.reference / name, path) for name, path in settings.items() if (app.reference / name).is_file()}
    if others := [name.as_posix() for name, pair in sorted(pairs.items()) if not filecmp.cmp(*pair, shallow=False)]:
        yield f"Only the .onnx files are swapped, though the folders differ in {listing(others)} too."


# What the report says

SAY_WHAT_MAY_CHANGE = "Each single call agrees. If a few answers may change, say so, as with --require 'top1>=0.98'"
CALLS_AGREE = "Each single call agrees: `record` and --inputs give a verdict on those alone"
CHAOTIC = (
    "The program magnifies any rounding: moved by one step in float32, the reference drifts as far as the candidate. "
    "So its loop is no evidence, and the single calls decided."
)


def not_repeated(call: Call) -> str:
    return (
        f"each single call agrees, but the program does not repeat itself: in a second run, call {call.id} of "
        f"{call.model} is another. Fix its seed, so that its loop can be judged"
    )


def another_path(call: Call, how: str) -> str:
    return f"with the candidate, the program takes another path at call {call.id} of {call.model}: {how}"


def adapted(file: str) -> str:
    return (
        f"The candidate's {file} has other names or types for its inputs and outputs. It was adapted "
        "for this test, and the program must change to load it."
    )
