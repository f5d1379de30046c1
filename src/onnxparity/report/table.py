"""A dump as a table."""

from onnxparity.findings import DumpReport, ValueSummary
from onnxparity.wording import count, printable


def render(report: DumpReport) -> str:
    rows = [("value", "op", "type", "min", "max", "NaN", "inf"), *map(_row, report.values)]
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    lines = [
        "  ".join(
            cell.ljust(width) if column < 3 else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
    lines += ["", *(printable(f"Note: {note}") for note in report.notes)]
    lines += [printable(f'Could not get "{name}": {reason}.') for name, reason in report.missing.items()]
    written = (
        f"Wrote {count(len(report.values), 'value')} to {report.path}"
        if report.path
        else f"Got {count(len(report.values), 'value')}"
    )
    return "\n".join(
        [*lines, printable(written) + (f"; {len(report.missing):,} are missing." if report.missing else ".")]
    )


def _row(value: ValueSummary) -> tuple[str, ...]:
    low, high = ("" if number is None else f"{number:.4g}" for number in (value.min, value.max))
    return (
        printable(value.name),
        printable(value.op),
        f"{value.dtype}{value.shape}",
        low,
        high,
        str(value.nan),
        str(value.inf),
    )
