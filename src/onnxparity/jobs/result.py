"""What `compare` and `check` return."""

from dataclasses import dataclass, field
from pathlib import Path

from onnxparity.findings import Report
from onnxparity.report import terminal
from onnxparity.report.saved import json_of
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

    def to_json(self) -> str:
        return json_of(self, Report)

    def to_html(self) -> str:
        """A whole page, which needs no network."""
        from onnxparity.report import html

        return html.page(self)

    def _repr_html_(self) -> str:
        from onnxparity.report import html

        return html.fragment(self)

    def __str__(self) -> str:
        return terminal.render(self)

    __repr__ = __str__
