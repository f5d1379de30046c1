"""The report as a page: it makes no request, names in it stay text, and only its graph and buttons need a script."""

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files
from pathlib import Path

import jinja2

from onnxparity.findings import RankReport, Report, WorstSample
from onnxparity.report import figures, quality, standings, text
from onnxparity.wording import count, printable

_JPEG = re.compile(r"/9j/[A-Za-z0-9+/]*={0,2}")
"""A JPEG in base64. A stored report may hold anything in its place."""


def page(report: Report | RankReport) -> str:
    graph = _graph(report) if isinstance(report, Report) and report.overview and report.overview.nodes else None
    names = ["copy.js", "graph.js"] if graph else ["copy.js"]
    script = "".join((files(__package__) / "templates" / name).read_text(encoding="utf-8") for name in names)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    context = {"report": report, "graph": graph, "script": script, "digest": digest}
    return _templates().get_template("page.html.jinja").render(context, is_ranking=isinstance(report, RankReport))


def fragment(report: Report) -> str:
    """Render the report without the page around it or the graph, for a notebook, whose own styles it leaves alone."""
    return _templates().get_template("report.html.jinja").render(report=report, graph=None)


def _graph(report: Report) -> dict[str, object]:
    """Give the data that `graph.js` reads, without the positions in a stored report that point nowhere."""
    overview = report.overview
    assert overview
    # `check` lists its one model's nodes as the candidate's.
    is_candidate = overview.role == "candidate" or report.command == "check"
    blamed = {
        name: number
        for number, each in reversed(list(enumerate(report.findings, 1)))
        for name in (each.candidate_nodes if is_candidate else each.reference_nodes)
    }
    reads = [[read for read in node.reads if 0 <= read < place] for place, node in enumerate(overview.nodes)]
    nodes = [
        {
            "name": printable(node.name),
            "op": printable(node.op),
            "reads": sources,
            "region": node.region if node.region is not None and 0 <= node.region < len(overview.regions) else None,
            "finding": blamed.get(node.name),
            "column": column,
            "row": row,
        }
        for node, sources, (column, row) in zip(overview.nodes, reads, figures.grid(reads), strict=True)
    ]
    regions = [
        {
            "error": _figure(region.error, "a failure, a NaN or another shape"),
            "allowance": _figure(region.allowance, "no number"),
            "agrees": region.agrees,
            "counterpart": printable(region.counterpart),
        }
        for region in overview.regions
    ]
    return {"nodes": nodes, "regions": regions, "causes": [printable(each.cause) for each in report.findings]}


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
    templates.globals |= {
        "figures": figures,
        "phrases": text,
        "quality": quality,
        "standings": standings,
        "count": count,
    }
    templates.filters |= {"figure": _figure, "ending": _ending, "percent": _percent, "labelled": _labelled}
    templates.tests |= {"jpeg": _is_jpeg}
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return templates


def _visible(value: object) -> object:
    """Make a plain string printable. A macro's markup is of a subclass, and stays as it is."""
    return printable(value) if type(value) is str else value


def _figure(number: float | None, missing: str = "") -> str:
    return missing if number is None else f"{number:.3g}"


def _percent(share: float) -> str:
    """Write a share so that a small one does not read as none."""
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def _labelled(samples: list[WorstSample]) -> list[tuple[str, WorstSample]]:
    """Name each sample that is a file without the folder that they all lie in, which tells only of this machine."""
    paths = {each.name: Path(each.name) for each in samples if Path(each.name).is_absolute()}
    folders = (folder for path in paths.values() for folder in path.parents)
    shared = next((each for each in folders if all(each in path.parents for path in paths.values())), None)
    labels = {name: str(path.relative_to(shared)) for name, path in paths.items()} if shared else {}
    return [(labels.get(each.name, each.name), each) for each in samples]


def _is_jpeg(thumbnail: str | None) -> bool:
    return bool(thumbnail and _JPEG.fullmatch(thumbnail))


def _ending(name: str, most: int) -> str:
    return name if len(name) <= most else f"…{name[1 - most :]}"
