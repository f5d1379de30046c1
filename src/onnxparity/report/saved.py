"""Reports as JSON, and back."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import msgspec

from onnxparity.errors import UsageError
from onnxparity.findings import SCHEMA, DumpReport, Report, SweepReport
from onnxparity.wording import one_line

_TYPES: dict[str, Any] = {"dump": DumpReport, "sweep": SweepReport}


class _Head(msgspec.Struct):
    schema: int
    command: str = "compare"


def json_of(result: object, report_type: type) -> str:
    """The fields that `report_type` declares, and not the arrays that a result adds for Python callers."""
    document = {entry.name: getattr(result, entry.name) for entry in fields(report_type)}
    return msgspec.json.format(encoded(document)).decode() + "\n"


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


def read_report(path: Path) -> Report | DumpReport | SweepReport:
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
