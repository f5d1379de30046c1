"""The edits that cure a region: the other side's nodes spliced in or, where they do not fit, another attribute."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from onnxparity.errors import RunError
from onnxparity.findings import Role
from onnxparity.graph import Graph, Node
from onnxparity.graph.edit import Edit
from onnxparity.graph.splice import fits_opsets, spliced, under_opsets
from onnxparity.localize.alignment import Alignment
from onnxparity.localize.region import Fragment, Region
from onnxparity.report import advice
from onnxparity.tensors.values import DType, Value

# The attributes that later opsets added to choose among behaviours that an earlier one had only one of.
_CHOICES: dict[str, list[str | int]] = {
    "nearest_mode": ["ceil", "floor", "round_prefer_ceil", "round_prefer_floor"],
    "coordinate_transformation_mode": ["align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel"],
    **{name: [0, 1] for name in ("allowzero", "ceil_mode", "count_include_pad", "noop_with_empty_axes")},
}


def splice(region: Region, links: Alignment, into: Role) -> Edit | None:
    """Make the edit that puts the other side's piece into the graph of `into`; None if it does not fit."""
    if region.subject.run.role == into:
        host, donor, result = region.subject, region.base, region.expected
        counterparts = {link.base: name for name, link in reversed(links.items()) if link.is_cut}
        counterparts |= {theirs: own for own, theirs in region.sources.items()}
        dtypes = {name: links[name].dtype for name in (*counterparts.values(), host.output) if name in links}
    else:
        host, donor, result = region.base, region.subject, region.actual
        counterparts = region.sources
        dtypes = {name: _dtype(region.values[name]) for name in (*counterparts.values(), host.output)}
    graft = _fit_for(host, donor, region, result)
    if graft is None or not counterparts.keys() >= set(graft.inputs):
        return None
    casts = {name: _cast_needed(dtypes[counterparts[name]], _dtype(donor.feeds[name])) for name in graft.inputs}
    sources = {name: (counterparts[name], dtype) for name, dtype in casts.items()}
    wanted = dtypes.get(host.output, host.graph.spec(host.output).dtype)
    return partial(spliced, graft=graft, sources=sources, target=(host.output, _cast_needed(_dtype(result), wanted)))


def _fit_for(host: Fragment, donor: Fragment, region: Region, result: Value) -> Graph | None:
    """Give the donor's piece under the host's opsets, if it works under them and on the host's runtime."""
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


def retuned(region: Region) -> tuple[str, Edit] | None:
    """Find an attribute whose other value cures the region. Give the advice, and the edit to the candidate."""
    candidate = region.by_role[1]
    for node in candidate.graph.nodes:
        for name, value in _guesses(candidate, node):
            edit = partial(_with_setting, node=node, name=name, value=value)
            if region.is_cured(candidate.edited(edit(candidate.graph)).result(), instead_of=region.results_by_role[0]):
                return advice.set_attribute(node, name, value), edit
    return None


def _guesses(part: Fragment, node: Node) -> Iterator[tuple[str, object]]:
    schema = part.graph.schema(node)
    for name in sorted(_CHOICES.keys() & schema.attributes.keys()) if schema else ():
        yield from ((name, value) for value in _CHOICES[name])
    weight = part.graph.constants.get(node.inputs[1]) if node.op == "Conv" else None
    kernel = weight.shape[2:] if weight else node.attributes.get("kernel_shape")
    if kernel and "pads" in node.attributes:  # auto_pad=SAME, written out for a stride of 1
        total = (np.array(kernel) - 1) * node.attributes.get("dilations", 1)
        less, more = (total // 2).tolist(), (total - total // 2).tolist()
        yield from (("pads", less + more), ("pads", more + less))


def _with_setting(graph: Graph, node: Node, name: str, value: object) -> Graph:
    nodes = (each.edited(None, None, **{name: value}) if each.outputs == node.outputs else each for each in graph.nodes)
    return graph.rebuilt(nodes)
