"""Getting a result to the user: the terminal, the files that they named, and the exit code."""

import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

import typer

from onnxparity import progress, system
from onnxparity.cli.status import reporting, without_status_line
from onnxparity.errors import UsageError
from onnxparity.files import check_distinct, check_writable, write_text
from onnxparity.findings import DumpReport, Report, SweepReport, Verdict
from onnxparity.options import CommandOptions, path_of
from onnxparity.report import note, terminal
from onnxparity.sides.serving.address import without_credentials

if TYPE_CHECKING:
    from onnxparity.jobs.dump import Dump
    from onnxparity.jobs.result import Result

_COLOURS = {"good": "green", "bad": "red", "unsure": "yellow"}


class Delivery:
    """Made before the work starts, so that a file that cannot be written costs no work."""

    def __init__(
        self, sides: list[str], inputs: str | None, options: CommandOptions, model: Path | None = None
    ) -> None:
        """`model` is where the job writes one."""
        from onnxparity.jobs.folders import files_of_reproductions
        from onnxparity.scenarios.load import files_of, files_read, would_be_read
        from onnxparity.sides.opening import parse
        from onnxparity.tensors.write import check_format

        self._options = options
        json, arrays, repro = options.json, options.save_input or path_of(options.output), path_of(options.repro)
        others = model, path_of(options.html), path_of(options.fix)
        sources = (*(parse(side).program for side in sides), options.accept)
        self._read = [file for source in sources for file in files_of(source)] + files_read(inputs, options)
        if arrays:
            check_format(arrays)
        check_distinct(json, arrays, *others, repro, *(files_of_reproductions(repro) if repro else ()))
        for path in filter(None, (json, arrays)):
            check_writable(path, self._read)
            if inputs and would_be_read(path, inputs):
                raise UsageError(f"will not write {path}: the next run would take it for a sample")

    def report(self, job: Callable[[], "Result"]) -> None:
        from onnxparity.jobs.conclusion import Interrupted

        announced: list[str] = []

        def announce(verdict: str, summary: str) -> None:
            if not announced:
                announced.append(summary)
                with without_status_line(), suppress(OSError):  # which printing the report meets again
                    typer.echo(terminal.first_line(cast(Verdict, verdict), summary, _width(), _styled))

        try:
            with reporting(self._options.verbose), progress.verdict_heard_by(announce):
                result = job()
        except Interrupted as interruption:
            result = interruption.result
        if result.trigger and result.failing_input is not None and result.exit_code and result.command != "optimize":
            self._save_trigger(result)
        echo(result, *announced)
        self._finish(result)

    def table(self, job: Callable[[], "Dump"]) -> None:
        with reporting(self._options.verbose):
            dump = job()
        typer.echo(str(dump))
        self._finish(dump)

    def _finish(self, result: "Result | Dump") -> None:
        if json := self._options.json:
            check_writable(json, result._files)  # external weights are known only now
            write_text(json, result.to_json())
        raise typer.Exit(result.exit_code)

    def _save_trigger(self, result: "Result") -> None:
        from onnxparity.scenarios.load import save_sample

        assert result.trigger and result.failing_input is not None
        try:
            path = save_sample(result.failing_input, self._options.save_input, [*self._read, *result._files])
        except UsageError as error:
            result.notes.append(note.input_not_saved(error))
            return
        result.trigger.path = str(path)
        result.trigger.command = system.command_line(["onnxparity", *_replayed(result.command, path)])


def show_saved(path: Path, page: Path | None) -> None:
    from onnxparity.report import html, table
    from onnxparity.report.saved import read_report

    report = read_report(path)
    if page:
        if not isinstance(report, Report):
            raise UsageError(f"{path} is the table of a {report.command}, which has no page")
        check_writable(page, [path])
        write_text(page, html.page(report))
    if isinstance(report, DumpReport):
        typer.echo(table.render(report))
    else:
        echo(report)
    raise typer.Exit(report.exit_code)


def echo(result: Report | SweepReport, announced: str | None = None) -> None:
    typer.echo(terminal.render(result, _width(), _styled, announced))


def _width() -> int:
    return max(min(shutil.get_terminal_size((100, 24)).columns, 120), 40)


def _styled(text: str, mood: str) -> str:
    return typer.style(text, fg=_COLOURS.get(mood), bold=True)


def _replayed(command: str, inputs: Path) -> list[str]:
    """Give the arguments of this run, with other inputs and without what it wrote."""
    takes_text = {"--inputs": True}  # for each flag to leave out
    for each, option in CommandOptions.taken_by(command):
        takes_text |= dict.fromkeys(option.flags if option.replay != "always" else (), each.type is not bool)
    kept, sides = [command], []
    remaining = iter(sys.argv[sys.argv.index(command) + 1 :] if command in sys.argv else ())
    for argument in remaining:
        if argument == "--":  # after which nothing is a flag
            sides = [argument, *remaining]
        elif takes_text.get(argument):
            next(remaining, None)
        elif argument.partition("=")[0] not in takes_text:
            kept.append(argument)
    return list(map(without_credentials, [*kept, "--inputs", str(inputs), *sides]))
