"""The report as text: the answer first, in about one screen."""

import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from onnxparity.findings import EXIT_CODES, Finding, Precision, Quality, Report, SweepReport, Verdict
from onnxparity.report import phrases
from onnxparity.report.quality import figures, remarks
from onnxparity.report.table import columns
from onnxparity.wording import count, listing, printable

Style = Callable[[str, str], str]
"""Wraps a text in the look of "good", "bad", "unsure" or "strong"."""

_FINDINGS_IN_FULL = 3
_FINDINGS_IN_BRIEF = 8
_MOST_NOTES = 6
_MOST_OUTPUTS = 3
_MOST_SHARES = 5
_ERRORS = {"sample": "relative error", "pair": "largest error"}


def render(
    report: Report | SweepReport, width: int = 100, style: Style = lambda text, _: text, announced: str | None = None
) -> str:
    """Write a report. If its verdict was printed already, with the summary `announced`, write only what follows."""
    page = _Page(width, style)
    blocks = list(page.of_sweep(report) if isinstance(report, SweepReport) else page.of_report(report))
    if announced is None or isinstance(report, SweepReport):
        return "\n\n".join(filter(None, map("\n".join, blocks)))
    # A cause may give a better summary than the outputs did.
    indent = " " * (len(report.verdict) + 2)
    better = f"{page.wrapped(report.summary, indent, indent)}\n" if report.summary != announced else ""
    return f"{better}\n" + "\n\n".join(filter(None, map("\n".join, blocks[1:])))


def first_line(verdict: Verdict, summary: str, width: int, style: Style) -> str:
    return _Page(width, style).verdict(verdict, summary, phrases.MOODS.get(EXIT_CODES[verdict], "bad"))


@dataclass(frozen=True)
class _Page:
    width: int
    style: Style

    def of_report(self, report: Report) -> Iterator[Iterable[str]]:
        yield [self.verdict(report.verdict, phrases.summary(report), phrases.mood(report))]
        yield self._quality(report.quality, is_generated=report.coverage.source == "generated")
        if report.command == "optimize" and report.findings and report.exit_code == 0:
            yield ["With all its passes, the optimizer breaks the model:"]
        findings = report.findings[: _FINDINGS_IN_FULL + _FINDINGS_IN_BRIEF]
        titles = [self._title(number, each, report.command == "check") for number, each in enumerate(findings, 1)]
        for title, finding in zip(titles[:_FINDINGS_IN_FULL], findings, strict=False):
            yield [title, *self._indented(phrases.story(finding)), *_code(finding)]
        yield [*titles[_FINDINGS_IN_FULL:], *_more(len(report.findings) - len(findings), "   ")]
        yield self._precision(report.precision) if report.precision else ()
        yield self._notes(report.notes)
        replay = _replay(report.trigger.command if report.trigger else None)
        yield [*map(self.wrapped, phrases.closing(report)), *replay]
        yield [self.wrapped(each.summary) for each in (report.repro, report.fix, report.sound) if each]

    def of_sweep(self, report: SweepReport) -> Iterator[Iterable[str]]:
        counts = listing(f"{number:,} {each}" for each, number in report.verdicts.items())
        summary = f"of {count(report.total, report.unit)}: {counts}"
        yield [self.verdict(str(report.verdict), summary, phrases.mood(report))]
        yield self._quality(report.quality)
        yield map(self.wrapped, phrases.together(report))
        rows = []
        for number, group in enumerate(report.groups, 1):
            error = "-" if group.error is None else f"{group.error:.2g}"
            rows.append((str(number), f"{group.count:,}", error, group.worst, phrases.heading(group.finding)))
        heads = "", f"{report.unit}s", _ERRORS[report.unit], "the worst", "finding"
        yield columns([heads, *rows], right=(1, 2)) if rows else ()
        for number, group in enumerate(report.groups[:_FINDINGS_IN_FULL], 1):
            told = [f"On {group.worst}, {group.summary}.", *phrases.story(group.finding)]
            yield [self._title(number, group.finding, False), *self._indented(told), *_replay(group.command, "   ")]
        yield [self.wrapped(f"{row.name}: {phrases.reason(row)}.", "No verdict: ", "   ") for row in report.unjudged]
        yield self._notes(report.notes)

    def wrapped(self, text: str, first: str = "", rest: str = "") -> str:
        wrapper = textwrap.TextWrapper(self.width, first, rest, break_on_hyphens=False, break_long_words=False)
        return wrapper.fill(printable(text))

    def _indented(self, lines: Iterable[str]) -> list[str]:
        return [self.wrapped(line, "   ", "   ") for line in lines]

    def verdict(self, verdict: str, summary: str, mood: str) -> str:
        word = verdict.upper()
        return self.wrapped(summary, f"{word}  ", " " * (len(word) + 2)).replace(word, self.style(word, mood), 1)

    def _title(self, number: int, finding: Finding, one_model: bool) -> str:
        title = self.wrapped(phrases.heading(finding, one_model=one_model), f"{number:<3}", "   ")
        return title.replace(finding.cause, self.style(finding.cause, "strong"), 1)

    def _notes(self, notes: list[str]) -> list[str]:
        shown = [self.wrapped(note, "Note: ", " " * 6) for note in notes[:_MOST_NOTES]]
        return [*shown, *_more(len(notes) - _MOST_NOTES, " " * 6)]

    def _quality(self, quality: Quality | None, *, is_generated: bool = False) -> list[str]:
        if not quality or not quality.metrics:
            return []
        lead = self.wrapped(f"{figures(quality)}.", "Quality: ", "   ")
        return [lead, *self._indented(remarks(quality, is_generated))]

    def _precision(self, precision: Precision) -> Iterator[str]:
        yield f"The candidate is {precision.kind}:"
        for output in precision.outputs[:_MOST_OUTPUTS]:
            yield self.wrapped(f'"{output.name}": {phrases.accuracy(output)}', "   ", " " * 6)
        if precision.shares:
            yield "Its error comes most from:"
        for share in [each for each in precision.shares[:_MOST_SHARES] if each.share >= 0.01] or precision.shares[:1]:
            yield self.wrapped(phrases.stretch(share), f"{share.share:7.0%}  ", " " * 9)


def _more(unshown: int, indent: str) -> list[str]:
    return [f"{indent}and {unshown} more; --json FILE lists them all."] if unshown > 0 else []


def _code(finding: Finding) -> list[str]:
    """Code must not be wrapped, or it could not be pasted."""
    return [f"      {printable(line)}" for line in (finding.fix.code if finding.fix else ())]


def _replay(command: str | None, indent: str = "") -> list[str]:
    """A command must stay on one line to be pasted."""
    return [f"{indent}To replay it: {printable(command)}"] if command else []
