"""Where the reference's node does not fit the candidate's opset or runtime: an attribute that cures its own."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from onnxparity.graph.edit import Edit
from onnxparity.graph.model import Graph
from onnxparity.graph.node import Node
from onnxparity.locate.region import Part, Region

# The attributes that later opsets added to choose among behaviours that an earlier one had only one of.
_CHOICES: dict[str, list[str | int]] = {
    "nearest_mode": ["ceil", "floor", "round_prefer_ceil", "round_prefer_floor"],
    "coordinate_transformation_mode": ["align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel"],
    **{name: [0, 1] for name in ("allowzero", "ceil_mode", "count_include_pad", "noop_with_empty_axes")},
}


def retuned(region: Region) -> tuple[str, Edit] | None:
    """The change in words, and as an edit to the candidate."""
    candidate = region.by_role[1]
    for node in candidate.graph.nodes:
        for name, value in _guesses(candidate, node):
            edit = partial(_with_setting, node=node, name=name, value=value)
            if region.is_cured(candidate.edited(edit(candidate.graph)).result(), instead_of=region.results_by_role[0]):
                return f"set {name}={value} on {node}", edit
    return None


def _guesses(part: Part, node: Node) -> Iterator[tuple[str, object]]:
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
    return graph.rebuilt(
        each.edited(None, None, **{name: value}) if each.outputs == node.outputs else each for each in graph.nodes
    )
