"""Reports as JSON, and back."""

import json
import re
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import msgspec

from onnxparity.errors import UsageError
from onnxparity.files import sums_path_of
from onnxparity.findings import SCHEMA, DumpReport, Quality, RankReport, Report, SweepReport
from onnxparity.report.sentences import failing_sample
from onnxparity.wording import one_line

_TYPES: dict[str, Any] = {"dump": DumpReport, "rank": RankReport, "sweep": SweepReport}
_REPORT = re.compile(
    rb'\{\s*"schema": ?\d+,\s*"(verdict|command|sweep)":'
    rb'|<\?xml .*<testsuite name="onnxparity"'
    rb"|<!doctype html>.*default-src 'none'; style-src 'unsafe-inline'; img-src data:",
    re.DOTALL,
)
_HEAD_BYTES = 512
"""Each of those marks lies well within this many."""


class _Head(msgspec.Struct):
    schema: int
    command: str = "compare"


def json_of(result: object, report_type: type) -> str:
    """The fields that `report_type` declares, and not the arrays that a result adds for Python callers."""
    document = {entry.name: getattr(result, entry.name) for entry in fields(report_type)}
    return msgspec.json.format(encoded(document)).decode() + "\n"


def without_users_data(report: Report, prompts: Sequence[str]) -> Report:
    """Leave out the command, the pictures and the generated texts, and name each prompt by its number."""
    notes = {failing_sample(prompt): failing_sample(name) for prompt, name in _numbered(prompts).items()}
    quality = report.quality and _quality_without_users_data(report.quality, prompts)
    return replace(report, notes=[notes.get(each, each) for each in report.notes], quality=quality, command_line=None)


def _quality_without_users_data(quality: Quality, prompts: Sequence[str]) -> Quality:
    names = _numbered(prompts)
    worst = [replace(each, name=names.get(each.name, each.name), thumbnail=None) for each in quality.worst]
    generated = [
        replace(
            each,
            prompt=names.get(each.prompt, each.prompt),
            reference="",
            candidate="",
            parting=[("", chance) for _, chance in each.parting],
        )
        for each in quality.generated
    ]
    return replace(quality, worst=worst, generated=generated)


def _numbered(prompts: Sequence[str]) -> dict[str, str]:
    return {prompt: f"prompt {number}" for number, prompt in enumerate(prompts, 1)}


def encoded(document: object) -> bytes:
    """Encode as JSON. A file's name need not be UTF-8, as JSON must, so its stray bytes are spelled out."""
    try:
        return msgspec.json.encode(document)
    except UnicodeEncodeError:
        return msgspec.json.encode(_spelled_out(msgspec.to_builtins(document)))


def _spelled_out(value: object) -> object:
    if isinstance(value, dict):
        return {_spelled_out(key): _spelled_out(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_spelled_out, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def is_report(path: Path) -> bool:
    """Tell a file that we wrote as a report: JSON, a sweep's rows or their sums, JUnit XML or a page."""
    if path.suffix and path == sums_path_of(rows := path.with_suffix("")):
        return is_report(rows)
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return False
    return bool(_REPORT.match(head))


def read_report(path: Path) -> Report | DumpReport | RankReport | SweepReport:
    try:
        document = json.loads(path.read_bytes())
        head = msgspec.convert(document, _Head)
        if head.schema > SCHEMA:
            raise UsageError(f"{path} has format {head.schema}, from a later release: upgrade onnxparity")
        return msgspec.convert(document, _TYPES.get(head.command, Report))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise UsageError(f"{path} is not a report that --json wrote: {one_line(error)}") from error
