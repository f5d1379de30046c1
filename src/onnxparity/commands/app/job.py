"""`compare --app` from start to end, with `--fix`."""

from dataclasses import fields, replace
from pathlib import Path

from onnxparity import progress
from onnxparity.commands.app.examination import Application, Examination
from onnxparity.commands.app.files import File, onnx_files_of
from onnxparity.commands.app.program import Program, words_of
from onnxparity.commands.app.report import merged
from onnxparity.commands.fix import nothing_to_fix, write_fix
from onnxparity.commands.fixed_folder import FolderCopy
from onnxparity.commands.pipeline.accept import Accepted
from onnxparity.commands.pipeline.plan import Plan
from onnxparity.commands.result import FollowUp, Result
from onnxparity.errors import UsageError
from onnxparity.files import write_text
from onnxparity.findings import PASSING, Advice, Written
from onnxparity.graph.edit import with_graph
from onnxparity.graph.load import load_model
from onnxparity.graph.saving import write_model
from onnxparity.inputs.comparable import relaid
from onnxparity.inputs.samples import Request
from onnxparity.limits import MAX_REPAIRS
from onnxparity.options import Options
from onnxparity.report.sentences import no_model
from onnxparity.sides.workspace import Workspace
from onnxparity.wording import listing

_OF_OTHER_INPUTS = ("labels", "wav")
"""Beside the options that choose inputs, those that have no meaning for a program's calls."""


def compare_under_program(
    reference: object, candidate: object, inputs: object, options: Options, plan: Plan, workspace: Workspace
) -> Result:
    _refuse_other_inputs(inputs, options)
    ours, theirs, references = onnx_files_of(reference, candidate)
    follow_up, program = FollowUp.of(options), Program(words_of(options.app or ()), references, workspace)
    plan = replace(
        plan, search="none", command=None, is_of_calls=True, scoring=replace(plan.scoring, skips_caches=True)
    )
    app = Application(program, ours, references, Request.of(None, options), plan, workspace)
    examination = Examination(app, theirs).run()
    page = follow_up.html and workspace.new_path(".html")  # the figures for a page are gathered only if one is written
    result = merged(examination, replace(follow_up, html=page, fix=None))
    result.reference, result.candidate = str(reference), str(candidate)
    if follow_up.fix:
        result.fix = _write_fix(examination, result, follow_up.fix)
    if follow_up.html:
        write_text(follow_up.html, result.to_html())
    return result


def _refuse_other_inputs(inputs: object, options: Options) -> None:
    flags = ["--inputs"] if inputs is not None else []
    for each in fields(Options):
        option, value = each.metadata["option"], getattr(options, each.name)
        is_for_inputs = option.replay == "for other inputs" or each.name in _OF_OTHER_INPUTS
        is_set = value is not each.default and not (isinstance(value, str | int | tuple) and value == each.default)
        if is_for_inputs and is_set and each.name != "seed" and (each.name, value) != ("search", "none"):
            flags.append(option.flags[0])
    if flags:
        raise UsageError(f"with --app, the program's own calls are the inputs: leave out {listing(flags)}")


def _write_fix(examination: Examination, result: Result, target: Path) -> Written:
    """Repair each file that fails, and examine the whole again. That may show a drift which a fault has hidden."""
    if result.verdict in PASSING:
        return Written(nothing_to_fix(can_widen=False))
    app = replace(examination.app, plan=replace(examination.app.plan, known=Accepted()))
    repaired: list[str] = []
    latest = result
    for _ in range(MAX_REPAIRS):
        if latest.unfinished or not latest.findings:
            break
        copy = FolderCopy(examination.candidate, app.workspace)
        for file in examination.files:
            path = copy.path_of(examination.path_of(file.name))
            if (written := _repair(examination, file, path)) and not written.path:
                return replace(written, summary=f"{file.name}: {written.summary}")
            if written and file.name not in repaired:
                repaired.append(file.name)
        progress.say("verifying the repair with the program")
        examination = Examination(app, copy.path).run()
        if (latest := merged(examination, FollowUp())).ok:
            if app.is_folder:
                copy.deliver(target)
            else:
                write_model(model := load_model(copy.path), target, external=len(model.files) > 1)
            for finding in result.findings:
                finding.fix = finding.fix or Advice(f"use {target}", verified=True)
            return Written(written_and_run(target, repaired), str(target))
    told = f"after the repair of {listing(repaired)}, {latest.summary}" if repaired else "no fix is known"
    return Written(no_model(told))


def _repair(examination: Examination, file: File, path: Path) -> Written | None:
    """Write a file's repair; None if it needs none."""
    if file.diagnosis.explanations:
        return write_fix(file.comparison, file.diagnosis, path)
    for drift in (each for each in examination.drifts if file in each.files):
        if drift.files[1:]:
            return Written(no_model("no one file is at fault"))
        side = file.given("candidate" if drift.graph else "reference")
        model = with_graph(side.model, relaid(drift.graph, side.inputs | side.outputs)) if drift.graph else side.model
        return Written("", str(write_model(model, path, external=len(side.files) > 1)[0]))
    return None


# What the report says


def written_and_run(target: Path, repaired: list[str]) -> str:
    return (
        f"Wrote {target}, with {listing(repaired)} repaired. Verified on the program's calls, and by running it again."
    )
