"""The changes that advice stands for: the other side's nodes spliced in, another attribute, or a runtime's option."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from onnxparity.errors import RunError
from onnxparity.evidence.replay.region import Region
from onnxparity.evidence.structure.alignment import Alignment
from onnxparity.findings import Role
from onnxparity.graph import Graph, Node, ops
from onnxparity.graph.edit import Edit, applied, fits_opsets, spliced, under_opsets
from onnxparity.graph.load import copy_of
from onnxparity.sides.side import Fragment, OnnxSide, Side
from onnxparity.sides.trial import Pair
from onnxparity.tensors.values import DType, Value

# The attributes that choose among a few behaviours, which converters and exporters are apt to get wrong.
_CHOICES: dict[str, Sequence[str | int]] = {
    "approximate": ["none", "tanh"],
    "coordinate_transformation_mode": ["align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel"],
    "nearest_mode": ["ceil", "floor", "round_prefer_ceil", "round_prefer_floor"],
    "padding_mode": ["border", "reflection", "zeros"],
    "reduction": ["add", "max", "min", "mul", "none"],
    **dict.fromkeys(
        ops.names("""
            align_corners allowzero antialias ceil_mode count_include_pad exclusive fmod keepdims largest
            linear_before_reset noop_with_empty_axes reverse select_last_index transA transB upper
        """),
        (0, 1),
    ),
}
_MODES = {
    "DepthToSpace": ["CRD", "DCR"],
    "GridSample": ["bicubic", "bilinear", "cubic", "linear", "nearest"],
    "Pad": ["constant", "edge", "reflect", "wrap"],
    "Resize": ["cubic", "linear", "nearest"],
}
_MOST_SETTINGS = 48
"""How many settings are tried for one region. It caps the cost, since each takes a run."""


@dataclass(frozen=True)
class GraphFix:
    """An edit to one side's graph."""

    role: Role
    edit: Edit
    is_for_later_steps: bool = False


Fix = GraphFix | Callable[[Pair], Pair]
"""Any other fix changes how a side is run, or how the sides are paired."""


def reconfigured(role: Role, change: Callable[..., Side]) -> Fix:
    """Make a fix that puts `change(side)` in a side's place."""
    return lambda pair: pair.with_side(role, change(pair.by_role[role]))


def for_later_steps(fix: Fix) -> Fix:
    """Make a fix that was found at a later step of decoding edit the graph that takes those steps."""
    return replace(fix, is_for_later_steps=True) if isinstance(fix, GraphFix) else fix


def with_fixes(pair: Pair, fixes: Iterable[Fix], *, is_invalid: bool = False) -> Pair | None:
    """Apply all the fixes to the pair; None if an edit does not fit."""
    edits: dict[Role, list[Edit]] = {}
    for fix in fixes:
        if isinstance(fix, GraphFix) and fix.is_for_later_steps and _graph_side(pair, fix.role).later:
            side = _graph_side(pair, fix.role)
            if (graph := applied((later := side.next_step()).graph, [fix.edit])) is None:
                return None
            pair = pair.with_side(fix.role, replace(side, later=later.reloaded(later.model, graph)))
        elif isinstance(fix, GraphFix):
            edits.setdefault(fix.role, []).append(fix.edit)
        else:
            pair = fix(pair)
    for role, own in edits.items():
        if (graph := applied(_graph_side(pair, role).graph, own)) is None:
            return None
        pair = with_graph(pair, role, graph, is_invalid=is_invalid)
    return pair


def with_graph(pair: Pair, role: Role, graph: Graph, *, is_invalid: bool = False) -> Pair:
    """Give the pair with one side's graph replaced, and saved and loaded again as a user would get it."""
    side, reference = _graph_side(pair, role), pair.reference.onnx
    model = side.model
    if is_invalid:  # its declared shapes may be the very thing that is wrong with it
        model = replace(model, skeleton=copy_of(model.skeleton))
        del model.skeleton.graph.value_info[:]
        if role == "candidate" and reference:
            declared = {
                own: reference.graph.declared[name]
                for name, own in pair.outputs.items()
                if reference.graph.spec(name).dtype == graph.spec(own).dtype
            }
            graph = replace(graph, declared={**graph.declared, **declared})
    return pair.with_side(role, side.reloaded(model, graph))


def _graph_side(pair: Pair, role: Role) -> OnnxSide:
    side = pair.by_role[role].onnx
    assert side
    return side


def splice(region: Region, links: Alignment, into: Role) -> Edit | None:
    """Make the edit that puts the other side's piece into the graph of `into`; None if it does not fit."""
    if region.replayed.run.role == into:
        host, donor, result = region.replayed, region.traced, region.expected
        counterparts = {link.traced: name for name, link in reversed(links.items()) if link.is_cut}
        counterparts |= {theirs: own for own, theirs in region.sources.items()}
        dtypes = {name: links[name].dtype for name in (*counterparts.values(), host.output) if name in links}
    else:
        host, donor, result = region.traced, region.replayed, region.actual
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


@dataclass(frozen=True)
class Setting:
    """Another value for one attribute of one node."""

    node: Node
    name: str
    old: object
    new: object

    def apply(self, graph: Graph) -> Graph:
        change = {self.name: self.new}
        return graph.rebuilt(
            each.edited(None, None, **change) if each.outputs == self.node.outputs else each for each in graph.nodes
        )


def retuned(region: Region, part: Fragment, numbers: Sequence[float] = ()) -> Setting | None:
    """Find an attribute in one of a region's pieces whose other value fixes it. `numbers` are further guesses."""
    right = region.expected if part is region.replayed else region.actual
    guesses = (each for node in reversed(part.graph.nodes) for each in _settings(part.graph, node, numbers))
    for setting in islice(guesses, _MOST_SETTINGS):
        if region.is_fixed_by(part.result_of(setting.apply(part.graph)), instead_of=right):
            return setting
    return None


def as_typed(value: Any) -> Any:
    """Give an attribute's value as its author wrote it, without the digits that float32 adds."""
    return float(f"{value:.7g}") if isinstance(value, float) else value


def _settings(graph: Graph, node: Node, numbers: Sequence[float]) -> Iterator[Setting]:
    schema, present = graph.schema(node), graph.settings(node)
    for name in sorted(schema.attributes) if schema else ():
        old = present.get(name)
        old = old.decode() if isinstance(old, bytes) else as_typed(old)
        yield from (Setting(node, name, old, new) for new in _values(graph, node, name, old, numbers) if new != old)


def _values(graph: Graph, node: Node, name: str, old: object, numbers: Sequence[float]) -> Sequence[object]:
    """List what an attribute might have been meant to be."""
    numbers = list(dict.fromkeys(number for number in numbers if not isinstance(number, bool)))
    if isinstance(old, float):
        return [float(number) for number in numbers]
    if name == "axis":
        return [number for number in numbers if isinstance(number, int)]
    if name == "axes" and isinstance(old, list) and numbers:
        fewer = [[axis for axis in old if axis != gone] for gone in old if len(old) > 1]
        return [*fewer, *([number] for number in numbers if isinstance(number, int))]
    weight = graph.constants.get(node.inputs[1]) if node.op == "Conv" else None
    kernel = weight.shape[2:] if weight else node.attributes.get("kernel_shape")
    if name == "pads" and old and kernel:  # auto_pad=SAME, written out for a stride of 1
        total = (np.array(kernel) - 1) * node.attributes.get("dilations", 1)
        less, more = (total // 2).tolist(), (total - total // 2).tolist()
        return [less + more, more + less]
    return _MODES.get(node.op, []) if name == "mode" else _CHOICES.get(name, [])
