"""A sweep from start to end."""

import hashlib
import os
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from onnxparity import progress, system
from onnxparity.commands.outputs import measuring_sources
from onnxparity.commands.sweep.executors import Executor, executor
from onnxparity.commands.sweep.items import DataSet, Item, Pairs, digest_of
from onnxparity.commands.sweep.journal import Journal, Outcome
from onnxparity.commands.sweep.judging import Settings, judge_pair, judge_sample, measure_baseline
from onnxparity.commands.sweep.known import FIXED_BY_A_KNOWN_FIX
from onnxparity.commands.sweep.results import Totals
from onnxparity.errors import UsageError
from onnxparity.evidence.metrics.tasks import Scoring
from onnxparity.evidence.rounding.allowance import Tolerance
from onnxparity.files import replacing, temporary_folder
from onnxparity.findings import RULES, Group, Row, SweepReport
from onnxparity.inputs.load import files_of, name_for, save_sample
from onnxparity.inputs.pictures import PRESETS
from onnxparity.options import CommandOptions, Options
from onnxparity.report import junit
from onnxparity.scripts import imported_by
from onnxparity.sides.serving.address import without_credentials
from onnxparity.tensors.files import recorded_folder
from onnxparity.wording import count


def sweep(items: DataSet | Pairs, options: CommandOptions, start_log: Callable[[], None]) -> SweepReport:
    """Each local job begins with `start_log`."""
    has_tolerance = Tolerance.of(options.atol, options.rtol) is not None
    settings = Settings(uuid.uuid4().hex, _for_any_folder(options))
    identity = _identity(items, options)
    totals = Totals(items.unit, Scoring.of(options), has_tolerance=has_tolerance)
    waiting, measuring = iter(items), _measuring_digest(options)
    waiting = chain(list(islice(waiting, 1)), waiting)  # the loader may read the very file that --restart would empty
    report = totals.report
    with (
        temporary_folder() as folder,
        executor(options, folder, start_log) as running,
        closing(
            Journal(options.jsonl or folder / "rows.jsonl", restart=options.restart, keeps_sums=bool(options.jsonl))
        ) as journal,
    ):
        for row, sums in journal.resumed():
            totals.add(row, sums, _item_of(row, report.total, next(waiting, None), identity, measuring, journal))
        if report.total:
            report.notes.append(resumed(report.total, items.unit))
        if stale := journal.stale:
            report.notes.append(judged_again(len(stale), items.unit))
        again = (
            _item_of(row, index, next(waiting, None), identity, measuring, journal)
            for index, row in enumerate(stale, report.total)
        )
        last: list[Row] = []
        for item, (row, sums) in _judged(
            chain(again, _until_failure(waiting, last)), running, settings, items.unit == "sample"
        ):
            digest = f"{item.digest}+{item.imports}+{measuring}"
            row = replace(row, sweep=identity, index=report.total, name=item.name, digest=digest, rules=RULES)
            journal.add(row, sums)
            totals.add(row, sums, item)
        if not report.total:
            raise UsageError(last[0].summary if last else "the inputs hold no sample")
        for row in last:  # not in the journal, so that a later run can go on from here
            totals.add(row, None, Item(row.name, "", ("", ""), None))
        worst = totals.finish(lambda *call: running.submit(measure_baseline, settings, *call)())
        _diagnose_afresh(report.groups, worst, running, settings)
        report.notes += items.notes()
        if options.junit:
            with replacing(options.junit) as partial, partial.open("w", encoding="utf-8", errors="replace") as file:
                file.writelines(junit.lines(report, chain(journal.rows(), last)))
    for item, group in zip(worst, report.groups, strict=True):
        group.command = replay_command(item, settings.options)
    return report


def _item_of(row: Row, index: int, item: Item | None, identity: str, measuring: str, journal: Journal) -> Item:
    """Give the item that a stored row is of, and refuse a journal whose sweep was another."""
    if row.sweep != identity:
        raise journal.refusal("it is of other sides or options")
    content, *code = row.digest.split("+")
    if not item or (row.index, content) != (index, item.digest):
        raise journal.refusal(f"{row.name} has changed since")
    if row.rules == RULES and code[:1] != [item.imports]:
        raise journal.refusal(f"a file that a script imports for {row.name} has changed since")
    if row.rules == RULES and code[1:] != [measuring]:
        raise journal.refusal("--labels, --metric or --preprocess has changed since")
    return item


def _diagnose_afresh(groups: list[Group], worst: list[Item], running: Executor, settings: Settings) -> None:
    """Give each group the figures of its own worst sample, where only known fixes were tested on that."""
    for group, item in zip(groups, worst, strict=True):
        if FIXED_BY_A_KNOWN_FIX in group.finding.details:
            row, _ = running.submit(judge_sample, replace(settings, reuses_findings=False), item)()
            if own := [each for each in row.findings if each.identity == group.finding.identity]:
                group.finding, group.summary = own[0], row.summary


def _for_any_folder(options: Options) -> Options:
    """Make the paths among the options absolute, since a worker has another working folder."""
    named = {"ca_cert": options.ca_cert, "labels": options.labels, "preprocess": options.preprocess}
    named |= {"tokenizer": options.tokenizer} if os.path.lexists(options.tokenizer or "") else {}
    named |= {"classes": options.classes}
    files: dict[str, Any] = {
        name: str(Path(path).absolute()) for name, path in named.items() if path not in (None, *PRESETS)
    }
    return replace(options, metric=[str(Path(each).absolute()) for each in options.metric], **files)


def _identity(items: DataSet | Pairs, options: Options) -> str:
    """Of the items and the options that decide a verdict. Stored sweeps hold it, so its text may not change."""
    decisive = (
        f"Settings(outputs={list(options.outputs)}, map={options.map or {}}, search={options.search!r}, "
        f"seed={options.seed}, atol={options.atol}, rtol={options.rtol})"
    )
    text = f"({items.unit!r}, {items.digest!r}, {decisive}, {options.timeout})"
    if any(asked := (options.task, options.boxes, options.require, options.metric, options.labels is not None)):
        text += repr(asked)
    if options.float16 != "as-written":
        text += options.float16
    if any(more := (options.confidence is not None, options.iou is not None, options.steps)):
        text += repr((options.confidence, options.iou, more))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _measuring_digest(options: Options) -> str:
    sources = [str(source) for source in measuring_sources(options) if source is not None]
    files = [file for source in sources for file in (*files_of(source), *imported_by(source))]
    return digest_of([Path(source).name for source in sources], files)


def _until_failure(items: Iterator[Item], failures: list[Row]) -> Iterator[Item]:
    """A loader that raises ends the data set, but what it gave before is still judged."""
    try:
        yield from items
    except UsageError as error:
        failures.append(Row(name="the rest of the inputs", verdict="error", summary=str(error)))


def _judged(
    items: Iterator[Item], running: Executor, settings: Settings, are_samples: bool
) -> Iterator[tuple[Item, Outcome]]:
    """Each item with its row, in order."""
    under_way: deque[tuple[Item, Callable[[], Outcome]]] = deque()

    def finished(leaving: int) -> Iterator[tuple[Item, Outcome]]:
        while len(under_way) > leaving:
            item, result = under_way.popleft()
            with progress.heard_by(lambda _: None):
                outcome = result()
            yield item, outcome

    for item in items:
        under_way.append((item, running.submit(judge_sample if are_samples else judge_pair, settings, item)))
        yield from finished(running.width - 1)
    yield from finished(0)


def _inputs_to_replay(item: Item) -> object:
    if not isinstance(item.inputs, dict):
        return item.inputs
    if os.path.lexists(item.name) or recorded_folder(item.name):
        return item.name
    return item.source if item.is_prompt else save_sample(item.inputs, name_for(item.inputs))


def replay_command(item: Item, options: Options) -> str | None:
    """A sample that has no file of its own is saved; None if it cannot be."""
    try:
        inputs = _inputs_to_replay(item)
    except UsageError:
        return None
    words = [*map(without_credentials, item.sides), *(["--inputs", str(inputs)] if inputs else [])]
    for each, option in Options.taken_by("sweep"):
        is_repeated = option.replay != "never" or (each.name, options.task) == ("task", "rerank")  # which batches
        is_repeated = is_repeated and (each.name != "batch_size" or item.is_prompt)  # a table's rows are saved
        if is_repeated and (value := getattr(options, each.name)) not in (each.default, [], {}):
            words += [option.flags[0]] if value is True else [option.flags[0], option.text(value)]
    return system.command_line(["onnxparity", "compare", *map(_from_here, words)])


def _from_here(word: str) -> str:
    """Shorten a path in the working folder, but not into something that looks like a flag."""
    short = word.removeprefix(f"{Path.cwd()}{os.sep}")
    return f".{os.sep}{short}" if short.startswith("-") and short != word else short


# What the report says


def resumed(number: int, unit: str) -> str:
    return f"{count(number, unit)} came from an earlier run."


def judged_again(number: int, unit: str) -> str:
    return f"{count(number, unit)} of an earlier run could not be taken over, and had to be judged again."
