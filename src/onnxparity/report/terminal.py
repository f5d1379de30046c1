"""The report as text: the answer first, in about one screen."""

import textwrap
from collections.abc import Callable, Iterator

from onnxparity.findings import Precision, Report
from onnxparity.report import phrases
from onnxparity.wording import printable

Style = Callable[[str, str], str]
"""Wraps a text in the look of "good", "bad", "unsure" or "strong"."""

_FINDINGS_IN_FULL = 3
_FINDINGS_IN_BRIEF = 8
_MOST_NOTES = 6
_MOST_OUTPUTS = 3
_MOST_SHARES = 5


def render(report: Report, width: int = 100, style: Style = lambda text, _: text) -> str:
    def wrapped(text: str, first: str = "", rest: str = "") -> str:
        return textwrap.fill(
            printable(text),
            width,
            initial_indent=first,
            subsequent_indent=rest,
            break_on_hyphens=False,
            break_long_words=False,
        )

    mood = phrases.mood(report)
    verdict = report.verdict.upper()
    blocks = [
        wrapped(phrases.summary(report), f"{verdict}  ", " " * (len(verdict) + 2)).replace(
            verdict, style(verdict, mood), 1
        )
    ]
    if report.command == "optimize" and report.findings and report.exit_code == 0:
        blocks.append("With all its passes, the optimizer breaks the model:")
    brief = []
    for number, finding in enumerate(report.findings[: _FINDINGS_IN_FULL + _FINDINGS_IN_BRIEF], 1):
        title = wrapped(
            "   ".join([phrases.title(finding), *phrases.places(finding, report)]).rstrip(), f"{number:<3}", "   "
        )
        title = title.replace(finding.cause, style(finding.cause, "strong"), 1)
        if number <= _FINDINGS_IN_FULL:
            blocks.append("\n".join([title, *(wrapped(line, "   ", "   ") for line in phrases.story(finding))]))
        else:
            brief.append(title)
    if (unshown := len(report.findings) - _FINDINGS_IN_FULL - _FINDINGS_IN_BRIEF) > 0:
        brief.append(f"   and {unshown} more; --json FILE lists them all.")
    notes = [wrapped(note, "Note: ", "      ") for note in report.notes[:_MOST_NOTES]]
    if len(report.notes) > _MOST_NOTES:
        notes.append(f"      and {len(report.notes) - _MOST_NOTES} more; --json FILE lists them all.")
    figures = list(_precision(report.precision, wrapped)) if report.precision else []
    closing = [*map(wrapped, phrases.closing(report))]
    if report.trigger and report.trigger.command:  # a command must stay on one line to be pasted
        closing.append(f"To replay it: {printable(report.trigger.command)}")
    written = [wrapped(each.summary) for each in (report.repro, report.fix) if each]
    return "\n\n".join(filter(None, [*blocks, *map("\n".join, (brief, figures, notes, closing, written))]))


def _precision(precision: Precision, wrapped: Callable[..., str]) -> Iterator[str]:
    yield f"The candidate is {precision.kind}:"
    for output in precision.outputs[:_MOST_OUTPUTS]:
        yield wrapped(f'"{output.name}": {phrases.accuracy(output)}', "   ", "      ")
    if precision.shares:
        yield "Its error comes most from:"
    for share in [each for each in precision.shares[:_MOST_SHARES] if each.share >= 0.01] or precision.shares[:1]:
        yield wrapped(phrases.stretch(share), f"{share.share:7.0%}  ", " " * 9)
