"""The report as a page: no script and no request, so it opens anywhere and names in it stay text."""

from functools import cache

import jinja2

from onnxparity.findings import Report
from onnxparity.report import figures, phrases
from onnxparity.wording import printable


def page(report: Report) -> str:
    return _templates().get_template("page.html.jinja").render(report=report)


def fragment(report: Report) -> str:
    """Render the report without the page around it, for a notebook, whose own styles it leaves alone."""
    return _templates().get_template("report.html.jinja").render(report=report)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
    )
    templates.globals |= {"figures": figures, "phrases": phrases}
    templates.filters |= {"figure": _figure, "ending": _ending}
    return templates


def _visible(value: object) -> object:
    """Make a plain string printable. A macro's markup is of a subclass, and stays as it is."""
    return printable(value) if type(value) is str else value


def _figure(number: float | None, missing: str = "") -> str:
    return missing if number is None else f"{number:.3g}"


def _ending(text: str, most: int) -> str:
    return text if len(text) <= most else f"…{text[1 - most :]}"
