"""The `sweep` command."""

import uuid
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from onnxparity.cli import options
from onnxparity.cli.delivery import echo
from onnxparity.cli.status import status_line
from onnxparity.errors import UsageError
from onnxparity.files import check_distinct, check_writable, write_text
from onnxparity.findings import SweepReport
from onnxparity.limits import DEFAULT_TIMEOUT
from onnxparity.sides.serving.address import parse_headers


def sweep(
    reference: Annotated[str | None, Argument(help=options.SIDE)] = None,
    candidate: Annotated[str | None, Argument(help="The side that should compute the same.")] = None,
    inputs: Annotated[
        str | None, Option(metavar="PATH", help="The data set: a folder, a .json file or script.py:function.")
    ] = None,
    pairs: Annotated[
        Path | None,
        Option(metavar="FILE", help="In place of two sides: a CSV file with the columns reference,candidate[,inputs]."),
    ] = None,
    jobs: Annotated[
        int, Option("--jobs", "-j", min=1, max=256, metavar="N", help="How many local processes to use.")
    ] = 1,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")] = None,
    jsonl: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write a line for each result. If the file exists, go on from its end."),
    ] = None,
    restart: Annotated[bool, Option("--restart", help="Replace the --jsonl file instead.")] = False,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Also write JUnit XML.")] = None,
    json: options.JsonFile = None,
    outputs: options.Outputs = None,
    mapped: options.Map = None,
    search: Annotated[options.SearchDepth, Option(help="For each of --pairs.")] = options.SearchDepth.QUICK,
    seed: options.Seed = 0,
    atol: options.Atol = None,
    rtol: options.Rtol = None,
    trust: options.Trust = False,
    headers: options.Headers = None,
    ca_cert: options.CaCert = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    memory: options.Memory = None,
) -> None:
    """Compare on every sample of a data set, or every pair of a list, and group the failures."""
    from onnxparity.report.saved import json_of
    from onnxparity.sweep import job
    from onnxparity.sweep.items import DataSet, Pairs
    from onnxparity.sweep.judging import Plan, Settings
    from onnxparity.verdict.tolerance import Tolerance

    items: DataSet | Pairs
    if pairs and not reference:
        items = Pairs(pairs, inputs)
    elif reference and candidate and inputs and not pairs:
        items = DataSet(reference, candidate, inputs)
    else:
        raise UsageError("sweep takes either two sides and --inputs, or --pairs FILE")
    Tolerance.of(atol, rtol)
    check_distinct(jsonl, junit, json)
    for path in filter(None, (jsonl, junit, json)):
        check_writable(path, ())
        if items.is_read(path):
            raise UsageError(f"will not write {path}: this run, or the next, reads it")
    settings = Settings(options.split(outputs), options.names_of(mapped), search.value, seed, atol, rtol)
    plan = Plan(
        uuid.uuid4().hex,
        settings,
        trust,
        parse_headers(headers or []),
        ca_cert and ca_cert.absolute(),
        timeout,
        options.bytes_of(memory),
    )
    with status_line():
        report = job.sweep(items, plan, job.ResultFiles(jsonl, junit, restart), jobs, scheduler)
    echo(report)
    if json:
        write_text(json, json_of(report, SweepReport))
    raise typer.Exit(report.exit_code)
