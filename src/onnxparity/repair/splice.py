"""Putting one side's piece of a region in place of the other's."""

from functools import partial

from onnxparity.errors import RunError
from onnxparity.findings import Role
from onnxparity.graph.edit import Edit
from onnxparity.graph.model import Graph
from onnxparity.graph.splice import fits_opsets, spliced, under_opsets
from onnxparity.locate.links import Links
from onnxparity.locate.region import Part, Region
from onnxparity.tensors.values import DType, Value


def splice(region: Region, links: Links, into: Role) -> Edit | None:
    """The edit to the graph of `into`; None if the other side's piece does not fit in."""
    if region.subject.run.role == into:
        host, donor, result = region.subject, region.base, region.expected
        counterparts = {link.base: name for name, link in reversed(links.items()) if link.is_cut}
        counterparts |= {theirs: own for own, theirs in region.sources.items()}
        dtypes = {name: links[name].dtype for name in (*counterparts.values(), host.output) if name in links}
    else:
        host, donor, result = region.base, region.subject, region.actual
        counterparts = region.sources
        dtypes = {name: _dtype(host.run.trace.values[name]) for name in (*counterparts.values(), host.output)}
    graft = _fit_for(host, donor, region, result)
    if graft is None or not counterparts.keys() >= set(graft.inputs):
        return None
    sources = {
        name: (counterparts[name], _cast_needed(dtypes[counterparts[name]], _dtype(donor.feeds[name])))
        for name in graft.inputs
    }
    wanted = dtypes.get(host.output, host.graph.spec(host.output).dtype)
    return partial(spliced, graft=graft, sources=sources, target=(host.output, _cast_needed(_dtype(result), wanted)))


def _fit_for(host: Part, donor: Part, region: Region, result: Value) -> Graph | None:
    """The donor's piece under the host's opsets, if it works under them and on the host's runtime."""
    fits = fits_opsets(donor.graph, host.graph.opsets)
    if fits and (host.engine.computes_like(donor.engine) or not isinstance(donor.result(host.engine), RunError)):
        return donor.graph
    # The version converter may be what made the fault, so its work is checked.
    graph = None if fits else under_opsets(donor.graph, donor.feeds, host.graph.opsets)
    return graph if graph and region.admits(donor.edited(graph).result(host.engine), instead_of=result) else None


def _dtype(value: Value) -> DType | None:
    return getattr(value, "dtype", None)


def _cast_needed(have: DType | None, want: DType | None) -> DType | None:
    return want if have is not None and want is not None and have != want else None
