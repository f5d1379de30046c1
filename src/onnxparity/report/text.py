"""The report as text: the answer first, in about one screen. The page shares its sentences."""

import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from onnxparity.findings import (
    ALL_SAMPLES,
    EXIT_CODES,
    PASSING,
    Accuracy,
    Basis,
    Coverage,
    Finding,
    Gap,
    Precision,
    Quality,
    RankReport,
    Report,
    Row,
    SetAside,
    Share,
    SweepReport,
    Verdict,
)
from onnxparity.policy import FEW_ROWS, QUANTIZED_CEILING
from onnxparity.report import standings
from onnxparity.report.headlines import REASONS, share_of_spread
from onnxparity.report.quality import figures, remarks
from onnxparity.report.table import columns
from onnxparity.wording import count, listing, one_line, percent, printable, quoted

MOODS = {0: "good", 2: "unsure", 3: "unsure"}
"""By the exit code. Any other is "bad"."""
_LONG_NAME = 48
"""A node name longer than this is cut to its last two parts in a sentence, or it would take up most of a line."""
_MERGING = {
    "seen": "The server merged requests that were sent at once.",
    "not seen": "The server merged none of the requests that were sent at once, so its batcher was not tested.",
    "unknown": "The server does not say whether it merged requests, so its batcher may not have been tested.",
}
_BASES: dict[Basis | None, str] = {
    "assumed": "rounding could not be measured, and a fixed allowance explains the error",
    "tie": "a choice among near-equal values went two ways",
    "clipping": "a calibrated range clips a few values, at little cost",
    "saturation": "a kernel for integers saturates on a few values, at little cost",
    "shared grid": "both sides quantize alike, and a few values round one step apart",
    "noisy reference": "the reference's own rounding is as large as the error, so the regions decided",
    "requirement": "rounding costs more than the usual ceiling allows, and --require decided instead",
    "same detections": "both sides find the same detections, in another order",
    "no signal": "it is zero but for rounding, and so no evidence",
}
_OF_SOME_CHANNELS = {
    "no signal": "some channels vary by no more than the reference's own rounding, and are no evidence",
    "noisy reference": "the reference's own rounding is as large as the error of some channels",
    "alike samples": "the samples are too alike to show what varies, so the task's metric decided",
}
Style = Callable[[str, str], str]
"""Wraps a text in the look of "good", "bad", "unsure" or "strong"."""

_FINDINGS_IN_FULL = 3
_FINDINGS_IN_BRIEF = 8
_MOST_NOTES = 6
_MOST_OUTPUTS = 3
_MOST_SHARES = 5
_ERRORS = {"sample": "relative error", "pair": "largest error"}


def render(
    report: Report | RankReport | SweepReport,
    width: int = 100,
    style: Style = lambda text, _: text,
    announced: str | None = None,
) -> str:
    """Write a report. If its verdict was printed already, with the summary `announced`, write only what follows."""
    page = _Page(width, style)
    blocks = list(page.of(report))
    if announced is None or not isinstance(report, Report):
        return "\n\n".join(filter(None, map("\n".join, blocks)))
    # A cause may give a better summary than the outputs did.
    indent = " " * (len(report.verdict) + 2)
    news = report.summary.removeprefix(f"{announced}. ")
    better = f"{page.wrapped(news, indent, indent)}\n" if news != announced else ""
    return f"{better}\n" + "\n\n".join(filter(None, map("\n".join, blocks[1:])))


def first_line(verdict: Verdict, summary: str, width: int, style: Style) -> str:
    return _Page(width, style).verdict(verdict, summary, MOODS.get(EXIT_CODES[verdict], "bad"))


@dataclass(frozen=True)
class _Page:
    width: int
    style: Style

    def of(self, report: Report | RankReport | SweepReport) -> Iterator[Iterable[str]]:
        if isinstance(report, RankReport):
            return self.of_ranking(report)
        return self.of_sweep(report) if isinstance(report, SweepReport) else self.of_report(report)

    def of_ranking(self, report: RankReport) -> Iterator[Iterable[str]]:
        yield [self.verdict(standings.outcome(report), report.summary, mood(report))]
        heads, *rows = standings.table(report)
        yield columns([heads, *rows], right=range(2, len(heads)))
        yield [self.wrapped(line, "", "   ") for line in standings.reasons(report)]
        yield self._notes(report.notes)
        yield map(self.wrapped, standings.method(report))

    def of_report(self, report: Report) -> Iterator[Iterable[str]]:
        yield [self.verdict(report.verdict, summary(report), mood(report))]
        yield self._quality(report.quality, is_generated=report.coverage.source == "generated")
        if report.command == "optimize" and report.findings and report.exit_code == 0:
            yield ["With all its passes, the optimizer breaks the model:"]
        findings = report.findings[: _FINDINGS_IN_FULL + _FINDINGS_IN_BRIEF]
        titles = [self._title(number, each, report.command == "check") for number, each in enumerate(findings, 1)]
        for title, finding in zip(titles[:_FINDINGS_IN_FULL], findings, strict=False):
            yield [title, *self._indented(story(finding)), *_code(finding.fix.code if finding.fix else [])]
        yield [*titles[_FINDINGS_IN_FULL:], *_more(len(report.findings) - len(findings), "   ")]
        yield self._precision(report.precision) if report.precision else ()
        yield self._notes(report.notes)
        replay = _replay(report.trigger.command if report.trigger else None)
        yield [*map(self.wrapped, closing(report)), *replay]
        written = filter(None, (report.repro, report.fix, report.sound))
        yield [line for each in written for line in (self.wrapped(each.summary), *_code(each.code))]

    def of_sweep(self, report: SweepReport) -> Iterator[Iterable[str]]:
        counts = listing(f"{number:,} {each}" for each, number in report.verdicts.items())
        summary = f"of {count(report.total, report.unit)}: {counts}"
        yield [self.verdict(str(report.verdict), summary, mood(report))]
        yield self._quality(report.quality)
        yield map(self.wrapped, together(report))
        rows = []
        for number, group in enumerate(report.groups, 1):
            error = "-" if group.error is None else f"{group.error:.2g}"
            rows.append((str(number), f"{group.count:,}", error, group.worst, heading(group.finding)))
        heads = "", f"{report.unit}s", _ERRORS[report.unit], "the worst", "finding"
        yield columns([heads, *rows], right=(1, 2)) if rows else ()
        for number, group in enumerate(report.groups[:_FINDINGS_IN_FULL], 1):
            told = [f"On {group.worst}, {group.summary}.", *story(group.finding)]
            yield [self._title(number, group.finding, False), *self._indented(told), *_replay(group.command, "   ")]
        yield [self.wrapped(f"{row.name}: {reason(row)}.", "No verdict: ", "   ") for row in report.unjudged]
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
        title = self.wrapped(heading(finding, one_model=one_model), f"{number:<3}", "   ")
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
        yield f"The candidate is {precision.kind}{':' if precision.outputs else '.'}"
        for output in precision.outputs[:_MOST_OUTPUTS]:
            yield self.wrapped(f'"{output.name}": {accuracy(output)}', "   ", " " * 6)
        if precision.shares:
            yield "Its error comes most from:"
        for share in [each for each in precision.shares[:_MOST_SHARES] if each.share >= 0.01] or precision.shares[:1]:
            yield self.wrapped(stretch(share), f"{share.share:7.0%}  ", " " * 9)


def _more(unshown: int, indent: str) -> list[str]:
    return [f"{indent}and {unshown} more; --json FILE lists them all."] if unshown > 0 else []


def _code(lines: list[str]) -> list[str]:
    """Code must not be wrapped, or it could not be pasted."""
    return [f"      {printable(line)}" for line in lines]


def _replay(command: str | None, indent: str = "") -> list[str]:
    """A command must stay on one line to be pasted."""
    return [f"{indent}To replay it: {printable(command)}"] if command else []


# The sentences that the text shares with the page


def mood(report: Report | RankReport | SweepReport) -> str:
    """Give the style of the verdict, by the exit code: "good", "unsure" or "bad"."""
    return MOODS.get(report.exit_code, "bad")


def summary(report: Report) -> str:
    """Give the report's summary and, if some findings are accepted, how many are new."""
    known = sum(finding.accepted for finding in report.findings)
    if not known:
        return report.summary
    new = len(report.findings) - known
    return f"{report.summary}; {count(new, 'new finding') if new else 'every finding is accepted'}"


def title(finding: Finding) -> str:
    return f"{finding.cause} (accepted)" if finding.accepted else finding.cause


def heading(finding: Finding, *, one_model: bool = False) -> str:
    return "   ".join([title(finding), *places(finding, one_model=one_model)]).rstrip()


def places(finding: Finding, *, one_model: bool) -> list[str]:
    """Say where a finding is: in which file, call and submodule, and at which nodes of each side."""
    call = [] if finding.call is None else [f"call {finding.call}"]
    in_the_program = ", ".join([finding.file, *call] if finding.file else call)
    return [*filter(None, [in_the_program]), *_in_the_model(finding, one_model)]


def _in_the_model(finding: Finding, one_model: bool) -> list[str]:
    reference = _nodes(finding.reference_ops, finding.reference_nodes)
    candidate = _nodes(finding.candidate_ops, finding.candidate_nodes)
    if finding.module is not None:
        module = f"module: {finding.module or 'the root'} ({finding.module_class})"
        return [module, f"nodes: {reference or candidate}"] if reference or candidate else [module]
    if one_model or reference == candidate:
        return [candidate]
    return [f"{role}: {nodes}" for role, nodes in (("reference", reference), ("candidate", candidate)) if nodes]


def _nodes(ops: list[str], labels: list[str]) -> str:
    words = [label if label.startswith(f"{op}:") else f"{op} {label}" for op, label in zip(ops, labels, strict=True)]
    # Six names keep a heading short. Of more, the first few and the last show where the region lies.
    return ", ".join(words if len(words) <= 6 else [*words[:4], f"{len(words) - 5} more", words[-1]])


def story(finding: Finding) -> Iterator[str]:
    """Yield the lines under a finding's heading: its summary, details, source and fix."""
    lines = [finding.summary, *finding.details]
    if finding.source:
        lines.append(f"Source: {finding.source}")
    if finding.fix:
        lines.append(f"Fix, {'verified' if finding.fix.verified else 'not verified'}: {finding.fix.summary}.")
    # The finding's title has the whole names, so its sentences need only their ends.
    labels = {*finding.reference_nodes, *finding.candidate_nodes}
    long = [label for label in labels if len(label) > _LONG_NAME and label.count("/") > 2]
    ends = {label: "/".join(label.split("/")[-2:]) for label in long}
    for line in lines:
        for label in sorted(ends, key=len, reverse=True) if len(set(ends.values())) == len(ends) else ():
            line = line.replace(f" {label}", f" .../{ends[label]}")
        yield line


def accuracy(output: Accuracy) -> str:
    """Write one output's accuracy figures on one line."""
    numbers = [
        ("largest error", output.max_error, ".2g"),
        ("relative L2", output.relative_l2, ".2g"),
        ("cosine", output.cosine, ".6f"),
        ("top-1 agreement", output.top1, ".1%"),
    ]
    told = [f"{name} {number:{form}}" for name, number, form in numbers if number is not None]
    return ", ".join(told if output.max_error is not None else ["a NaN or an infinity on one side", *told])


def errors_of(gap: Gap) -> tuple[str, str]:
    """Write an output's largest error and its error over the spread, to the digits that the headline has."""
    largest = gap.mismatch or ("-" if gap.max_error is None else f"{gap.max_error:.2g}")
    return largest, "-" if gap.error_to_spread is None else percent(gap.error_to_spread)


def stretch(share: Share) -> str:
    nodes = share.reference_nodes or share.candidate_nodes
    if share.regions == 1 or not nodes:
        return listing(nodes, 3)
    return f"{' to '.join(dict.fromkeys((nodes[0], nodes[-1])))} ({share.regions} regions)"


def closing(report: Report) -> Iterator[str]:
    """Yield the report's last paragraphs: what a pass rests on, what was tried or set aside, and the trigger."""
    agrees = report.verdict in PASSING
    if agrees and (grounds := " ".join(_grounds(report))):
        yield grounds
    if told := " ".join(_coverage(report.coverage, [] if report.command == "optimize" else report.findings)):
        yield told
    yield from _set_aside(report.coverage.set_aside)
    if agrees and report.command == "compare" and report.coverage.source != "recorded":
        yield "Still wrong in use? Suspect preprocessing: compare with a .npz of your input and the wanted output."
    if report.trigger:
        yield f"It shows on a generated input: {report.trigger.description}."


def _grounds(report: Report) -> Iterator[str]:
    """Say what a pass rests on, and what it leaves out."""
    outputs, coverage = report.outputs, report.coverage
    alike = {each.output for each in coverage.exemptions if each.kind == "alike samples"}
    measured = [gap for gap in outputs if gap.basis == "rounding" and gap.error_to_spread and gap.name not in alike]
    if worst := max(measured, key=lambda gap: gap.error_to_spread or 0, default=None):
        written = f", and by {percent(worst.as_written)} as its float16 is written" if worst.as_written else ""
        is_borne = (worst.error_to_spread or 0) > QUANTIZED_CEILING and report.quality and report.quality.requirements
        survives = "your requirement accepts it" if is_borne else "the signal survives"
        yield f"Rounding explains the error on each input, and {survives}:"
        yield f'"{worst.name}" is {share_of_spread(worst)}{written}.'
    for basis, told in _BASES.items():
        if names := [gap.name for gap in outputs if gap.basis == basis]:
            yield f"For {quoted(names, 3)}, {told}."
    for kind, told in _OF_SOME_CHANNELS.items():
        if names := [each.output for each in coverage.exemptions if (each.kind, each.input) == (kind, ALL_SAMPLES)]:
            yield f"In {quoted(names, 3)}, {told}."
    if coverage.is_thin and measured and coverage.source != "generated":
        yield f"The evidence is thin: fewer than {FEW_ROWS} rows do not show what varies with the input."
    if coverage.float16 == "as-run":
        yield "Float16 was judged only as it runs here, and not as it is written."


def _coverage(coverage: Coverage, findings: list[Finding]) -> Iterator[str]:
    is_placed = any(each.reference_nodes or each.candidate_nodes or each.module is not None for each in findings)
    if coverage.checks:
        yield f"Checked {listing(coverage.checks, 10)}."
    if coverage.proved and coverage.proved[0] == coverage.proved[1] > 1:
        yield f"All {coverage.proved[0]:,} operations and their weights are the same on both sides, but for rounding."
    elif (coverage.regions_agreeing or 0) > 1 and (is_placed or not findings):
        yield f"{'The other' if findings else 'All'} {coverage.regions_agreeing:,} regions agree."
    for role, placement in coverage.placement.items():
        (asked, nodes), *others = ((name.removesuffix("ExecutionProvider"), each) for name, each in placement.items())
        fallen = (
            " and ".join(f"{number:,} fell back to {name}" for name, number in others) or "none fell back to the CPU"
        )
        yield f"{count(nodes, 'node')} of the {role} ran on {asked}, and {fallen}."
    if coverage.merging:
        yield _MERGING[coverage.merging]
    if coverage.steps > 1:
        yield f"Decoded {coverage.steps} steps."
    if coverage.files:
        each = (f"{file} on {count(calls, 'call')}" for file, calls in coverage.files.items())
        yield f"Compared {listing(each, 12)}."
        if coverage.swapped_calls:
            yield f"Judged {count(coverage.swapped_calls, 'call')} with the candidate in the program's own loop."
    elif coverage.samples:
        made = len(coverage.variations)
        if coverage.source == "generated":
            yield f"Tried {count(1 + made, 'generated input')} (seed {coverage.seed})."
        else:
            whose = "your" if coverage.source == "given" else "the recorded"
            first = f"{whose} input" if coverage.samples == 1 else f"{coverage.samples:,} of {whose} inputs"
            first += f" ({coverage.rows:,} rows)" if coverage.rows > coverage.samples else ""
            yield f"Tried {first}" + (f" and {count(made, 'generated one')} (seed {coverage.seed})." if made else ".")
    if coverage.audited:
        yield f"Looked into {coverage.audited:,} of the samples; the others' errors do not stand out from theirs."


def _set_aside(set_aside: list[SetAside]) -> Iterator[str]:
    for reason in dict.fromkeys(each.reason for each in set_aside):
        inputs = [each.input for each in set_aside if each.reason == reason]
        yield f"Set aside {count(len(inputs), 'input')} ({listing(dict.fromkeys(inputs), 3)}): {REASONS[reason]}."


def together(report: SweepReport) -> Iterator[str]:
    """Say what all of a sweep's samples together show."""
    if report.together:
        yield f"Over all samples, {report.together}."
    for gap in report.outputs if not (report.quality and report.quality.requirements) else ():
        if gap.agrees:
            yield f'Over all samples, "{gap.name}" is {share_of_spread(gap)}: its signal survives.'


def reason(row: Row) -> str:
    """Give a row's summary on one line, though a message about inputs has several."""
    return printable(one_line("; ".join(line.strip().rstrip(":") for line in row.summary.splitlines())))
