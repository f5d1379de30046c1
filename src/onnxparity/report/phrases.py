"""The sentences that the terminal and the page share."""

from collections.abc import Iterator

from onnxparity.findings import (
    ALL_SAMPLES,
    Accuracy,
    Basis,
    Coverage,
    Finding,
    Report,
    Row,
    SetAside,
    Share,
    SweepReport,
)
from onnxparity.policy import FEW_ROWS
from onnxparity.report.headlines import REASONS, share_of_spread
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


def together(report: SweepReport) -> Iterator[str]:
    """Say what all of a sweep's samples together show."""
    if report.together:
        yield f"Over all samples, {report.together}."
    for gap in report.outputs if not (report.quality and report.quality.requirements) else ():
        if gap.agrees:
            yield f'Over all samples, "{gap.name}" is {share_of_spread(gap)}: its signal survives.'


def _grounds(report: Report) -> Iterator[str]:
    """Say what a pass rests on, and what it leaves out."""
    outputs, coverage = report.outputs, report.coverage
    alike = {each.output for each in coverage.exemptions if each.kind == "alike samples"}
    measured = [gap for gap in outputs if gap.basis == "rounding" and gap.error_to_spread and gap.name not in alike]
    if worst := max(measured, key=lambda gap: gap.error_to_spread or 0, default=None):
        written = f", and by {percent(worst.as_written)} as its float16 is written" if worst.as_written else ""
        yield "Rounding explains the error on each input, and the signal survives:"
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


def _set_aside(set_aside: list[SetAside]) -> Iterator[str]:
    for reason in dict.fromkeys(each.reason for each in set_aside):
        inputs = [each.input for each in set_aside if each.reason == reason]
        yield f"Set aside {count(len(inputs), 'input')} ({listing(dict.fromkeys(inputs), 3)}): {REASONS[reason]}."


def mood(report: Report | SweepReport) -> str:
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


def accuracy(output: Accuracy) -> str:
    """Write one output's accuracy figures on one line."""
    figures = [
        ("largest error", output.max_error, ".2g"),
        ("relative L2", output.relative_l2, ".2g"),
        ("cosine", output.cosine, ".6f"),
        ("top-1 agreement", output.top1, ".1%"),
    ]
    told = [f"{name} {number:{form}}" for name, number, form in figures if number is not None]
    return ", ".join(told if output.max_error is not None else ["a NaN or an infinity on one side", *told])


def stretch(share: Share) -> str:
    nodes = share.reference_nodes or share.candidate_nodes
    if share.regions == 1 or not nodes:
        return listing(nodes, 3)
    return f"{' to '.join(dict.fromkeys((nodes[0], nodes[-1])))} ({share.regions} regions)"


def reason(row: Row) -> str:
    """Give a row's summary on one line, though a message about inputs has several."""
    return printable(one_line("; ".join(line.strip().rstrip(":") for line in row.summary.splitlines())))


def closing(report: Report) -> Iterator[str]:
    """Yield the report's last paragraphs: what a pass rests on, what was tried or set aside, and the trigger."""
    if report.verdict in ("identical", "equivalent") and (grounds := " ".join(_grounds(report))):
        yield grounds
    if told := " ".join(_coverage(report.coverage, bool(report.findings) and report.command != "optimize")):
        yield told
    yield from _set_aside(report.coverage.set_aside)
    if (
        report.command == "compare"
        and report.verdict in ("identical", "equivalent")
        and report.coverage.source != "recorded"
    ):
        yield NEXT_SUSPECT
    if report.trigger:
        yield f"It shows on a generated input: {report.trigger.description}."


def heading(finding: Finding, *, one_model: bool = False) -> str:
    return "   ".join([title(finding), *places(finding, one_model=one_model)]).rstrip()


def places(finding: Finding, *, one_model: bool) -> list[str]:
    """Say where a finding is: in which submodule, and at which nodes of each side."""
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


def _coverage(coverage: Coverage, has_findings: bool) -> Iterator[str]:
    if coverage.checks:
        yield f"Checked {listing(coverage.checks, 10)}."
    if coverage.proved and coverage.proved[0] == coverage.proved[1] > 1:
        yield f"All {coverage.proved[0]:,} operations and their weights are the same on both sides, but for rounding."
    elif (coverage.regions_agreeing or 0) > 1:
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
            first += f" ({coverage.rows:,} rows)" if coverage.rows > coverage.samples else ""
            yield f"Tried {first}" + (f" and {count(made, 'generated one')} (seed {coverage.seed})." if made else ".")
    if coverage.audited:
        yield f"Looked into {coverage.audited:,} of the samples; the others' errors do not stand out from theirs."


NEXT_SUSPECT = "Still wrong in use? Suspect preprocessing: compare with a .npz of your input and the wanted output."
