"""The rows of a sweep as JUnit XML: a test case for each."""

from collections.abc import Iterable, Iterator
from itertools import chain
from xml.etree.ElementTree import Element, SubElement, tostring

from onnxparity.findings import EXIT_CODES, Row, SweepReport
from onnxparity.report import text
from onnxparity.wording import printable


def lines(report: SweepReport, rows: Iterable[Row]) -> Iterator[str]:
    yield '<?xml version="1.0" encoding="utf-8"?>\n<testsuites>\n'
    ruined = [
        Row(name=f'"{gap.name}" over all samples', verdict="different", summary=sentence)
        for gap, sentence in zip(report.outputs, text.together(report), strict=True)
        if not gap.agrees
    ]
    total, failed = report.total + len(ruined), report.failed + len(ruined)
    counts = f'tests="{total}" failures="{failed}" errors="{report.without_verdict}"'
    yield f'<testsuite name="onnxparity" {counts}>\n'
    for row in chain(rows, ruined):
        case = Element("testcase", classname=f"onnxparity.{report.unit}s", name=printable(row.name))
        code = 2 if row.verdict == "error" else EXIT_CODES[row.verdict]
        if code:
            tag = "failure" if code == 1 else "error"
            outcome = SubElement(case, tag, type=row.verdict, message=text.reason(row))
            told = [line for each in row.findings for line in (text.heading(each), *text.story(each))]
            outcome.text = "\n".join(map(printable, told))
        yield tostring(case, "unicode") + "\n"
    yield "</testsuite>\n</testsuites>\n"
