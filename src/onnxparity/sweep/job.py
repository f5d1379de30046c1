"""A sweep from start to end."""

import hashlib
import os
import shlex
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from onnxparity import progress
from onnxparity.errors import UsageError
from onnxparity.files import replacing
from onnxparity.findings import Row, SweepReport
from onnxparity.limits import DEFAULT_TIMEOUT
from onnxparity.report import junit
from onnxparity.scenarios.load import save_sample
from onnxparity.sides.serving.address import without_credentials
from onnxparity.sweep.executors import Executor, executor
from onnxparity.sweep.items import DataSet, Item, Pairs
from onnxparity.sweep.judging import Plan, judge_pair, judge_sample
from onnxparity.sweep.results import Journal, Totals
from onnxparity.wording import count


@dataclass(frozen=True)
class ResultFiles:
    jsonl: Path | None
    junit: Path | None
    restart: bool


def sweep(items: DataSet | Pairs, plan: Plan, files: ResultFiles, jobs: int, scheduler: str | None) -> SweepReport:
    identity = hashlib.sha256(repr((items.unit, items.digest, plan.settings, plan.timeout)).encode()).hexdigest()[:16]
    totals, waiting = Totals(items.unit), iter(items)
    report = totals.report
    with (
        tempfile.TemporaryDirectory(prefix="onnxparity-", ignore_cleanup_errors=True) as folder,
        executor(jobs, scheduler, Path(folder), plan.timeout) as running,
        closing(Journal(files.jsonl or Path(folder, "rows.jsonl"), restart=files.restart)) as journal,
    ):
        for row in journal.rows():
            if row.sweep != identity:
                raise journal.refusal("it is of other sides or options")
            if not (item := next(waiting, None)) or (row.index, row.digest) != (report.total, item.digest):
                raise journal.refusal(f"{row.name} has changed since")
            totals.add(row, item)
        if report.total:
            report.notes.append(f"{count(report.total, items.unit)} came from an earlier run.")
        last: list[Row] = []
        for item, row in _judged(_until_failure(waiting, last), running, plan, items.unit == "sample"):
            row = replace(row, sweep=identity, index=report.total, name=item.name, digest=item.digest)
            journal.add(row)
            totals.add(row, item)
        if not report.total:
            raise UsageError(last[0].summary if last else "the inputs hold no sample")
        for row in last:  # not in the journal, so that a later run can go on from here
            totals.add(row, Item(row.name, "", ("", ""), None))
        worst = totals.finish()
        if files.junit:
            with replacing(files.junit) as partial, partial.open("w", encoding="utf-8") as file:
                file.writelines(junit.lines(report, chain(journal.rows(), last)))
    for item, group in zip(worst, report.groups, strict=True):
        group.command = replay_command(item, plan)
    return report


def _until_failure(items: Iterator[Item], failures: list[Row]) -> Iterator[Item]:
    """A loader that raises ends the data set, but what it gave before is still judged."""
    try:
        yield from items
    except UsageError as error:
        failures.append(Row(name="the rest of the inputs", verdict="error", summary=str(error)))


def _judged(items: Iterator[Item], running: Executor, plan: Plan, are_samples: bool) -> Iterator[tuple[Item, Row]]:
    """Each item with its row, in order."""
    under_way: deque[tuple[Item, Callable[[], Row]]] = deque()

    def finished(leaving: int) -> Iterator[tuple[Item, Row]]:
        while len(under_way) > leaving:
            item, result = under_way.popleft()
            with progress.heard_by(lambda _: None):
                row = result()
            yield item, row

    for item in items:
        under_way.append((item, running.submit(judge_sample if are_samples else judge_pair, plan, item)))
        yield from finished(running.width - 1)
    yield from finished(0)


def replay_command(item: Item, plan: Plan) -> str | None:
    """A sample that has no file of its own is saved; None if it cannot be."""
    inputs, settings = item.inputs, plan.settings
    try:
        if isinstance(inputs, dict):
            inputs = item.name if Path(item.name).exists() else str(save_sample(inputs, None, ()))
    except UsageError:
        return None
    options = [
        ("--inputs", inputs, None),
        ("--outputs", ",".join(settings.outputs), ""),
        ("--map", ",".join(map("=".join, settings.map.items())), ""),
        ("--search", settings.search, "quick"),
        ("--seed", settings.seed, 0),
        ("--atol", settings.atol, None),
        ("--rtol", settings.rtol, None),
        ("--timeout", plan.timeout, DEFAULT_TIMEOUT),
        ("--ca-cert", plan.ca_cert, None),
    ]
    words = [*map(without_credentials, item.sides), *(["--trust"] if plan.trust else [])]
    words += [word for flag, value, default in options if value != default for word in (flag, str(value))]
    return shlex.join(["onnxparity", "compare", *(word.removeprefix(f"{Path.cwd()}{os.sep}") for word in words)])
