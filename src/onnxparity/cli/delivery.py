"""Getting a result to the user: the terminal, the files that they named, and the exit code."""

import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import typer

from onnxparity import progress, system
from onnxparity.cli.status import reporting, without_status_line
from onnxparity.errors import UsageError
from onnxparity.files import write_text
from onnxparity.findings import DumpReport, RankReport, Report, SweepReport, Verdict
from onnxparity.options import CommandOptions, path_of
from onnxparity.report import text
from onnxparity.sides.serving.address import without_credentials

if TYPE_CHECKING:
    from onnxparity.commands.dump import Dump
    from onnxparity.commands.rank import Ranking
    from onnxparity.commands.result import Result

_COLOURS = {"good": "green", "bad": "red", "unsure": "yellow"}


class Delivery:
    """Runs a job under the guard on its outputs, among which are those that only the command has."""

    def __init__(
        self, sides: list[str], inputs: str | None, options: CommandOptions, model: Path | None = None
    ) -> None:
        """`model` is where the job writes one."""
        from onnxparity.commands.outputs import guarded

        self._options = options
        self._guarded = partial(guarded, sides=sides, inputs=[inputs], model=model)

    def report(self, job: Callable[[], "Result"]) -> None:
        from onnxparity.commands.result import Interrupted

        announced: list[str] = []

        def announce(verdict: str, summary: str) -> None:
            if not announced:
                announced.append(summary)
                with without_status_line(), suppress(OSError):  # which printing the report meets again
                    typer.echo(text.first_line(cast(Verdict, verdict), summary, _width(), _styled))

        with self._guarded(self._options):
            try:
                with reporting(self._options.verbose), progress.verdict_heard_by(announce):
                    result = job()
            except Interrupted as interruption:
                result = interruption.result
            has_trigger = result.trigger and result.failing_input is not None
            if has_trigger and result.exit_code and result.command != "optimize":
                self._save_trigger(result)
            echo(result, *announced)
            self._finish(result)

    def ranking(self, job: Callable[[], "Ranking"]) -> None:
        with self._guarded(self._options):
            with reporting(self._options.verbose):
                ranking = job()
            echo(ranking)
            self._finish(ranking)

    def table(self, job: Callable[[], "Dump"]) -> None:
        with self._guarded(self._options):
            with reporting(self._options.verbose):
                dump = job()
            typer.echo(str(dump))
            self._finish(dump)

    def _finish(self, result: "Result | Dump | Ranking") -> None:
        if (page := path_of(self._options.html)) and not isinstance(result, DumpReport):
            # The job has written the page, without what only the command knows.
            result.command_line = system.command_line(["onnxparity", *_without_secrets(sys.argv[1:])])
            write_text(page, result.to_html())
        if json := self._options.json:
            write_text(json, result.to_json())
        raise typer.Exit(result.exit_code)

    def _save_trigger(self, result: "Result") -> None:
        from onnxparity.inputs.load import name_for, save_sample

        assert result.trigger and result.failing_input is not None
        path = self._options.save_input or name_for(result.failing_input)
        try:
            with self._guarded(replace(self._options, save_input=path, fix=None, repro=None, wav=None)):
                save_sample(result.failing_input, path)
        except UsageError as error:
            result.notes.append(input_not_saved(error))
            return
        result.trigger.path = str(path)
        result.trigger.command = system.command_line(["onnxparity", *_replayed(result.command, path)])


def show_saved(path: Path, options: CommandOptions) -> None:
    from onnxparity.report import html, table
    from onnxparity.report.saved import read_report

    report = read_report(path)
    if options.html:
        from onnxparity.commands.outputs import guarded

        if not isinstance(report, Report | RankReport):
            raise UsageError(f"{path} is the table of a {report.command}, which has no page")
        with guarded(options, [], [path]):
            write_text(Path(options.html), html.page(report))
    if isinstance(report, DumpReport):
        typer.echo(table.render(report))
    else:
        echo(report)
    raise typer.Exit(report.exit_code)


def echo(result: Report | RankReport | SweepReport, announced: str | None = None) -> None:
    typer.echo(text.render(result, _width(), _styled, announced))


def _width() -> int:
    return max(min(shutil.get_terminal_size((100, 24)).columns, 120), 40)


def _styled(text: str, mood: str) -> str:
    return typer.style(text, fg=_COLOURS.get(mood), bold=True)


def _without_secrets(arguments: list[str]) -> Iterator[str]:
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--header":
            next(remaining, None)
        elif not argument.startswith("--header="):
            yield re.sub(r"(?<=://)[^/@\s]*@", "", without_credentials(argument))  # as inside --app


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


# What the report says


def input_not_saved(reason: Exception) -> str:
    return f"The input was not saved: {reason}. --save-input FILE chooses another place."
