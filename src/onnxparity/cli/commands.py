"""The commands. Each calls one job and delivers the result. Their flags come from `onnxparity.options`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from onnxparity import system
from onnxparity.cli.delivery import Delivery, echo, show_saved
from onnxparity.cli.flags import GroupedHelp, with_flags
from onnxparity.cli.status import reporting
from onnxparity.files import write_text
from onnxparity.findings import SweepReport
from onnxparity.options import CommandOptions, size_in_bytes
from onnxparity.version import __version__
from onnxparity.wording import printable

_SIDE = Argument(help="MODEL[@RUNTIME[:key=value,...]], such as model.onnx or model.onnx@ort:opt=none.")
_CANDIDATE = Argument(help="The side that should compute the same.")
_INPUTS = "Arrays, a table, a picture, a folder of samples, a recording, or script.py:function. Default: generated."
Side = Annotated[str, _SIDE]
Inputs = Annotated[str | None, Option(metavar="PATH", help=_INPUTS)]

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"onnxparity {__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """A differential debugger for ONNX: whether two sides agree, where they part, why, and what to change.

    Exit codes: 0 they agree; 1 different, invalid or crashed; 2 bad usage or input; 3 inconclusive.
    """


@app.command(cls=GroupedHelp)
@with_flags
def compare(
    options: CommandOptions, reference: Side, candidate: Annotated[str, _CANDIDATE], inputs: Inputs = None
) -> None:
    """Do two sides agree? If not, where and why?"""
    from onnxparity.commands.compare import compare

    job = partial(compare, reference, candidate, inputs, **options.keywords("compare"))
    Delivery([reference, candidate], inputs, options).report(job)


@app.command(cls=GroupedHelp)
@with_flags
def check(options: CommandOptions, side: Side, inputs: Inputs = None) -> None:
    """Does one side agree with itself?

    It should be valid, repeatable, the same with optimizations off and in a batch, and work at every size it declares.
    """
    from onnxparity.commands.check import check

    Delivery([side], inputs, options).report(partial(check, side, inputs, **options.keywords("check")))


@app.command(cls=GroupedHelp)
@with_flags
def rank(
    options: CommandOptions,
    reference: Side,
    candidates: Annotated[list[str], Argument(help="The sides to choose from.")],
    inputs: Inputs = None,
) -> None:
    """Which candidate is the fastest that is good enough? Exits 0 if one passes."""
    from onnxparity.commands.rank import rank

    job = partial(rank, reference, candidates, inputs, **options.keywords("rank"))
    Delivery([reference, *candidates], inputs, options).ranking(job)


@app.command(cls=GroupedHelp)
@with_flags
def dump(options: CommandOptions, side: Side, inputs: Inputs = None) -> None:
    """Get every inner value, by its name in the model."""
    from onnxparity.commands.dump import dump

    Delivery([side], inputs, options).table(partial(dump, side, inputs, **options.keywords("dump")))


@app.command(cls=GroupedHelp)
@with_flags
def optimize(
    options: CommandOptions,
    model: Side,
    tool: Annotated[str, Option("--with", metavar="TOOL", help="onnxscript, onnxoptimizer, onnxslim or onnxsim.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Where to write the optimized model.")],
    inputs: Inputs = None,
) -> None:
    """Optimize a model, leaving out the passes that break it."""
    from onnxparity.commands import optimize as job

    Delivery([model], inputs, options, output).report(partial(job.optimize, model, tool, output, inputs, options))


@app.command(cls=GroupedHelp)
@with_flags
def sweep(
    options: CommandOptions,
    reference: Annotated[str | None, _SIDE] = None,
    candidate: Annotated[str | None, _CANDIDATE] = None,
    inputs: Annotated[
        str | None, Option(metavar="PATH", help="The data set: a folder, texts, a table or script.py:function.")
    ] = None,
    pairs: Annotated[
        Path | None,
        Option(metavar="FILE", help="In place of two sides: a CSV file with the columns reference,candidate[,inputs]."),
    ] = None,
) -> None:
    """Compare on every sample of a data set, or every pair of a list, and group the failures.

    --search is for each of --pairs.
    """
    from onnxparity.commands.outputs import guarded
    from onnxparity.commands.sweep import job
    from onnxparity.commands.sweep.items import items_of
    from onnxparity.report.saved import json_of

    items = items_of(reference, candidate, inputs, pairs, options)
    with guarded(options, *items.sources()):
        with reporting(options.verbose) as start_log:
            report = job.sweep(items, options, start_log)
        echo(report)
        if options.json:
            write_text(options.json, json_of(report, SweepReport))
    raise typer.Exit(report.exit_code)


@app.command(context_settings={"allow_interspersed_args": False})
def record(
    command: Annotated[list[str], Argument(help="The program and its arguments, after --.")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Where to write the recording.")],
    limit: Annotated[str, Option(metavar="SIZE", help="Past this much on disk, keep a share of the calls.")] = "1G",
) -> None:
    """Run a Python program, and save what its ONNX Runtime sessions are fed and return."""
    from onnxparity.commands.record import record_command

    def tell(line: str) -> None:
        typer.echo(f"onnxparity: {printable(line)}", err=True)

    raise typer.Exit(record_command(output, command, size_in_bytes("--limit", [limit]), tell))


@app.command(cls=GroupedHelp)
@with_flags
def show(options: CommandOptions, report: Annotated[Path, Argument(help="A file that --json wrote.")]) -> None:
    """Show a saved report again, and exit as its run did."""
    show_saved(report, options)


@app.command(cls=GroupedHelp)
@with_flags
def example(
    options: CommandOptions, folder: Annotated[Path, Argument(help="Where to write it.")] = Path("onnxparity-example")
) -> None:
    """Write a small model and a faulty optimization of it, and diagnose them."""
    from onnxparity.commands.compare import compare
    from onnxparity.commands.example import write_example

    write_example(folder)
    folder = folder.absolute() if str(folder).startswith("-") else folder  # or the command would take it for a flag
    before, after, inputs = (str(folder / name) for name in ("before.onnx", "after.onnx", "inputs.npz"))
    typer.echo(f"$ {system.command_line(['onnxparity', 'compare', before, after, '--inputs', inputs])}\n")
    with reporting(options.verbose):
        result = compare(before, after, inputs)
    echo(result)
