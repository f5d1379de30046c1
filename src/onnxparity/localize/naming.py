"""Which of a region's nodes a finding should name."""

import numpy as np

from onnxparity.graph import Node
from onnxparity.graph.likeness import only_retypes
from onnxparity.graph.node import DRAW_KEY
from onnxparity.localize.region import Region, small_constants
from onnxparity.sides.side import Fragment
from onnxparity.tensors.values import Value

FEW_NODES = 4
"""A piece of up to this many nodes is named whole. A longer list would no longer point at the fault."""


def nodes_to_name(region: Region, part: Fragment) -> list[Node]:
    """Choose the nodes that a finding names: all of a small piece, and of a large one those that changed."""
    nodes = [node for node in part.graph.nodes if not _is_plumbing(part, node)] or list(part.graph.nodes)
    if max(len(region.base.graph.nodes), len(region.subject.graph.nodes)) <= FEW_NODES:
        return nodes
    changed = {node for change in region.changes for node in change.nodes}
    edited = {node for change in region.changes if not change.structural for node in change.nodes}
    if part is region.subject:
        edited.update(_wrong_shape_node(region))
    elif misshaping_node(region):
        edited.update(_size_nodes(part)[-1:])
    nodes = [node for node in nodes if node in changed | edited] or (nodes[-1:] if changed else nodes)
    # An optimizer folds the nodes that compute shapes and constants, so their going says little.
    on_data = [node for node in nodes if node in edited or node.outputs[0] in part.run.graph.data]
    return on_data if len(nodes) > FEW_NODES and on_data else nodes


def misshaping_node(region: Region) -> Node | None:
    """Find the subject's node that works out wrong sizes, if the region's result has another shape than the base's."""
    ours, theirs = region.expected, region.actual
    if not (isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray)) or ours.shape == theirs.shape:
        return None
    nodes = _wrong_shape_node(region)
    return next((node for node in nodes if region.subject.trace().values[node.outputs[0]].ndim <= 1), None)


def _size_nodes(part: Fragment) -> list[Node]:
    graph = part.run.graph
    return [node for node in part.graph.nodes if (name := node.outputs[0]) in graph.variable and name not in graph.data]


def _is_plumbing(part: Fragment, node: Node) -> bool:
    """Say whether the node is a conversion's cast, an exporter's copy of a weight, or a step towards fixed draws."""
    if DRAW_KEY in node.metadata:
        return any(each.label == node.label for each in part.graph.readers.get(node.outputs[0], ()))
    return only_retypes(part.graph, node) and (node.op == "Cast" or node.outputs[0] not in part.run.graph.variable)


def _wrong_shape_node(region: Region) -> list[Node]:
    """Find the subject's last node that works out, from shapes alone, a value that the base's piece never sees."""
    base, subject = region.base, region.subject
    if not base.can_run:  # a module keeps its shapes in Python
        return []
    known: list[Value] = [region.values.get(name) for name in base.graph.readers.keys() - base.run.graph.data]
    known += [constant.array() for constant in small_constants(base.graph).values()]
    for node in reversed(_size_nodes(subject)):
        value = subject.trace().values.get(node.outputs[0])
        if isinstance(value, np.ndarray) and not any(np.array_equal(value, other) for other in known):
            return [node]
    return []


def main_path(region: Region) -> list[Node]:
    """List the operations from the region's latest input on. A mask that was built long before is not its work."""
    piece, whole = region.base.graph, region.base.run.graph
    made = [name for name in piece.inputs if name in whole.data and name in whole.producer]
    starts = sorted(made, key=whole.place_of)[-1:] or piece.inputs
    return list(piece.downstream(starts)) or list(piece.nodes)
