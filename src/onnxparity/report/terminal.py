"""The report as text: the answer first, in about one screen."""

import textwrap
from collections.abc import Callable, Iterator

from onnxparity.findings import Coverage, Finding, Report
from onnxparity.wording import count, listing, printable

Style = Callable[[str, str], str]
"""Wraps a text in the look of "good", "bad", "unsure" or "strong"."""

_FINDINGS_IN_FULL = 3
_FINDINGS_IN_BRIEF = 8
_MOST_NOTES = 6
_MERGING = {
    "seen": "The server merged requests that were sent at once.",
    "not seen": "The server merged none of the requests that were sent at once, so its batcher was not tested.",
    "unknown": "The server does not say whether it merged requests, so its batcher may not have been tested.",
}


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

    mood = {"identical": "good", "equivalent": "good", "inconclusive": "unsure"}.get(report.verdict, "bad")
    verdict = report.verdict.upper()
    blocks = [
        wrapped(report.summary, f"{verdict}  ", " " * (len(verdict) + 2)).replace(verdict, style(verdict, mood), 1)
    ]
    brief = []
    for number, finding in enumerate(report.findings[: _FINDINGS_IN_FULL + _FINDINGS_IN_BRIEF], 1):
        title = wrapped(f"{finding.cause}   {_place(finding, report)}".rstrip(), f"{number:<3}", "   ")
        title = title.replace(finding.cause, style(finding.cause, "strong"), 1)
        if number <= _FINDINGS_IN_FULL:
            blocks.append("\n".join([title, *(wrapped(line, "   ", "   ") for line in _story(finding))]))
        else:
            brief.append(title)
    if (unshown := len(report.findings) - _FINDINGS_IN_FULL - _FINDINGS_IN_BRIEF) > 0:
        brief.append(f"   and {unshown} more; --json FILE lists them all.")
    notes = [wrapped(note, "Note: ", "      ") for note in report.notes[:_MOST_NOTES]]
    if len(report.notes) > _MOST_NOTES:
        notes.append(f"      and {len(report.notes) - _MOST_NOTES} more; --json FILE lists them all.")
    closing = [wrapped(" ".join(_coverage(report.coverage, bool(report.findings))))]
    if report.trigger:
        closing.append(wrapped(f"It shows on a generated input: {report.trigger.description}."))
        # A command must stay on one line to be pasted.
        closing += [f"To replay it: {printable(report.trigger.command)}"] if report.trigger.command else []
    return "\n\n".join(filter(None, [*blocks, "\n".join(brief), "\n".join(notes), "\n".join(filter(None, closing))]))


def _place(finding: Finding, report: Report) -> str:
    reference = _nodes(finding.reference_ops, finding.reference_nodes)
    candidate = _nodes(finding.candidate_ops, finding.candidate_nodes)
    if finding.module is not None:
        module = f"module: {finding.module or 'the root'} ({finding.module_class})"
        return f"{module}   nodes: {reference or candidate}" if reference or candidate else module
    if report.command == "check" or reference == candidate:
        return candidate
    named = [f"{role}: {nodes}" for role, nodes in (("reference", reference), ("candidate", candidate)) if nodes]
    return "   ".join(named)


def _nodes(ops: list[str], labels: list[str]) -> str:
    words = [label if label.startswith(f"{op}:") else f"{op} {label}" for op, label in zip(ops, labels, strict=True)]
    return ", ".join(words if len(words) <= 6 else [*words[:4], f"{len(words) - 5} more", words[-1]])


def _story(finding: Finding) -> Iterator[str]:
    yield finding.summary
    yield from finding.details
    if finding.source:
        yield f"Source: {finding.source}"
    if finding.fix:
        yield f"Fix, {'verified' if finding.fix.verified else 'not verified'}: {finding.fix.summary}."


def _coverage(coverage: Coverage, has_findings: bool) -> Iterator[str]:
    if coverage.checks:
        yield f"Checked {listing(coverage.checks, 10)}."
    if (coverage.regions_agreeing or 0) > 1:
        yield f"{'The other' if has_findings else 'All'} {coverage.regions_agreeing:,} regions agree."
    if coverage.merging:
        yield _MERGING[coverage.merging]
    if coverage.steps > 1:
        yield f"Decoded {coverage.steps} steps."
    if coverage.samples:
        made = len(coverage.variations)
        if coverage.source == "generated":
            yield f"Tried {count(1 + made, 'generated input')} (seed {coverage.seed})."
        else:
            whose = "your" if coverage.source == "given" else "the recorded"
            first = f"{whose} input" if coverage.samples == 1 else f"{coverage.samples:,} of {whose} inputs"
            yield f"Tried {first}" + (f" and {count(made, 'generated one')} (seed {coverage.seed})." if made else ".")
