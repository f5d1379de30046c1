"""What `compare` and `check` return."""

from dataclasses import dataclass, field, fields
from pathlib import Path

import msgspec

from onnxparity.findings import EXIT_CODES, Report
from onnxparity.report import terminal
from onnxparity.tensors.values import Values


@dataclass(kw_only=True, repr=False)
class Result(Report):
    """A report that can show itself: `print` gives the text that the command prints."""

    failing_input: Values | None = field(default=None, compare=False)
    """The input on which the findings show."""
    _files: tuple[Path, ...] = field(default=(), compare=False)

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]

    def to_json(self) -> str:
        return json_of(self, Report)

    def __str__(self) -> str:
        return terminal.render(self)

    __repr__ = __str__


def json_of(result: object, report_type: type) -> str:
    """The fields that `report_type` declares, and not the arrays that a result adds for Python callers."""
    document = {entry.name: getattr(result, entry.name) for entry in fields(report_type)}
    return msgspec.json.format(msgspec.json.encode(document)).decode() + "\n"
