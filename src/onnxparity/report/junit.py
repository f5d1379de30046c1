"""The rows of a sweep as JUnit XML: a test case for each."""

from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element, SubElement, tostring

from onnxparity.findings import EXIT_CODES, Row, SweepReport
from onnxparity.report import phrases
from onnxparity.wording import printable


def lines(report: SweepReport, rows: Iterable[Row]) -> Iterator[str]:
    yield '<?xml version="1.0" encoding="utf-8"?>\n<testsuites>\n'
    counts = f'tests="{report.total}" failures="{report.failed}" errors="{report.without_verdict}"'
    yield f'<testsuite name="onnxparity" {counts}>\n'
    for row in rows:
        case = Element("testcase", classname=f"onnxparity.{report.unit}s", name=printable(row.name))
        code = 2 if row.verdict == "error" else EXIT_CODES[row.verdict]
        if code:
            outcome = SubElement(
                case, "failure" if code == 1 else "error", type=row.verdict, message=phrases.reason(row)
            )
            told = [line for each in row.findings for line in (phrases.heading(each), *phrases.story(each))]
            outcome.text = "\n".join(map(printable, told))
        yield tostring(case, "unicode") + "\n"
    yield "</testsuite>\n</testsuites>\n"
