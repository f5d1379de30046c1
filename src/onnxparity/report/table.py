"""Tables, and a dump as one."""

from collections.abc import Container, Sequence

from onnxparity.findings import DumpReport, ValueSummary
from onnxparity.wording import count, printable


def columns(rows: Sequence[Sequence[str]], right: Container[int]) -> list[str]:
    """Lay rows out in aligned columns. `right` has the indices of those that are aligned to the right."""
    cells = [[*map(printable, row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    line = "  ".join(f"{{:{'>' if index in right else '<'}{width}}}" for index, width in enumerate(widths))
    return [line.format(*row).rstrip() for row in cells]


def render(report: DumpReport) -> str:
    """Write a dump as a table of its values, followed by its notes and a summary."""
    lines = columns([("value", "op", "type", "min", "max", "NaN", "inf"), *map(_row, report.values)], right=range(3, 7))
    lines += ["", *(printable(f"Note: {note}") for note in report.notes)]
    lines += [printable(f'Could not get "{name}": {reason}.') for name, reason in report.missing.items()]
    values = count(len(report.values), "value")
    written = f"Wrote {values} to {report.path}" if report.path else f"Got {values}"
    missing = f"; {len(report.missing):,} are missing" if report.missing else ""
    return "\n".join([*lines, f"{printable(written)}{missing}."])


def _row(value: ValueSummary) -> tuple[str, ...]:
    low, high = ("" if number is None else f"{number:.4g}" for number in (value.min, value.max))
    return value.name, value.op, f"{value.dtype}{value.shape}", low, high, str(value.nan), str(value.inf)
