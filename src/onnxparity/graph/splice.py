"""Putting a fragment of one graph into another."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import onnx
import onnx.version_converter
from onnx import helper

from onnxparity.graph.constant import Constant
from onnxparity.graph.edit import is_narrow, renamed, with_constants
from onnxparity.graph.load import model_from
from onnxparity.graph.model import Graph, dtype_of
from onnxparity.graph.node import Node, all_nodes
from onnxparity.graph.serialize import to_proto
from onnxparity.tensors.values import DType, Values

_NEW = "~for~"
"""Keeps the name of a new value apart from the host's."""


def spliced(
    host: Graph, graft: Graph, sources: Mapping[str, tuple[str, DType | None]], target: tuple[str, DType | None]
) -> Graph | None:
    """Make `host` compute one value by `graft`, a fragment of another graph; None if that cannot be done.

    `sources` gives the host's value for each of the graft's inputs, and `target` the value to replace.
    Each comes with the type to cast to on the way, if one is needed. The graft must fit the host's opsets.
    """
    name, target_type = target
    if name in host.constants and graft.outputs[0] in graft.constants:
        array = graft.constants[graft.outputs[0]].array()
        return with_constants(host, {name: Constant.of(array.astype(target_type or array.dtype))})
    if name not in host.producer:
        return None
    # A graft that the host lacks altogether reads the very value that it replaces.
    displaced = {name: f"{name}{_NEW}itself"}
    sources = {value: (displaced.get(source, source), dtype) for value, (source, dtype) in sources.items()}
    uncast = {value: source for value, (source, dtype) in sources.items() if dtype is None}
    names = _names_in_host(host, graft, name) | uncast
    casts = [_cast(source, names[value], dtype) for value, (source, dtype) in sources.items() if dtype is not None]
    (result,) = graft.outputs
    if target_type is not None:
        casts.append(_cast(names[result], name, target_type))
    elif graft.nodes:
        names[result] = name
    added = [*casts, *(node.renamed(names, names) for node in graft.nodes)]
    if not graft.nodes and target_type is None:
        added.append(Node.make("Identity", [names[result]], name))
    nodes, place = [node.renamed({}, displaced) for node in host.nodes], host.place_of(name) + 1
    nodes[place:place] = added
    constants = {names[value]: constant for value, constant in graft.used_constants.items()}
    dtypes = {names[value]: graft.dtypes[value] for value in graft.producer if value in graft.dtypes}
    domains = {node.domain for node in graft.nodes}
    opsets = {domain: version for domain, version in graft.opsets.items() if domain in domains} | dict(host.opsets)
    whole = replace(host, opsets=opsets, dtypes={**host.dtypes, **dtypes}).rebuilt(nodes, constants)
    if not all(output in whole.producer for output in host.outputs if output in host.producer):
        return None
    return _without_round_trips(_with_sizes_and_casts_shared(_without_doubles(whole, graft)), casts)


def _names_in_host(host: Graph, graft: Graph, target: str) -> dict[str, str]:
    """Give the graft's values new names. A weight that the host already has keeps the host's name."""
    present = {constant: name for name, constant in host.used_constants.items()}
    names = {name: f"{name}{_NEW}{target}" for name in (*graft.inputs, *graft.producer, *graft.used_constants)}
    return names | {name: present[constant] for name, constant in graft.used_constants.items() if constant in present}


def _without_doubles(graph: Graph, graft: Graph) -> Graph:
    """Merge the copies of a node with several outputs, which the graft for each output brings along."""
    for label in {node.label for node in graft.nodes if len(node.outputs) > 1}:
        for one, other in combinations([node for node in graph.nodes if node.label == label], 2):
            slots = list(zip(one.proto.output, other.proto.output, strict=False))
            is_same = (one.op, one.reads, len(one.outputs)) == (other.op, other.reads, len(other.outputs))
            is_one_new = all(_NEW in a + b or a == b for a, b in slots)
            if is_same and is_one_new and one.proto.attribute == other.proto.attribute:
                kept = [b if _NEW in a else a for a, b in slots]
                names = {name: stays for slot, stays in zip(slots, kept, strict=True) for name in slot}
                merged, rest = one.edited(outputs=kept), (node for node in graph.nodes if node is not other)
                nodes = (merged if node is one else node.renamed(names, {}) for node in rest)
                return _without_doubles(graph.rebuilt(nodes), graft)
    return graph


def _with_sizes_and_casts_shared(graph: Graph) -> Graph:
    """Drop a graft's size computations and casts where the host or an earlier graft has the same.

    An exporter works out sizes anew for each node. And where a norm reads two casts of one value, ONNX Runtime's
    fusion leaves a graph that it cannot load.
    """

    def operand(name: str) -> Hashable:
        constant = graph.constants.get(name)
        if constant is None or constant.is_large or name in graph.inputs or constant.dtype.kind != "i":
            return name
        return constant.dtype, constant.shape, constant.array().tobytes()

    first: dict[Hashable, Node] = {}
    copies: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        nodes.append(node := node.renamed(copies, {}))
        if len(node.proto.output) == 1 and (node.op == "Cast" or node.outputs[0] not in graph.data):
            attributes = tuple(attribute.SerializeToString() for attribute in node.proto.attribute)
            earlier = first.setdefault((node.domain, node.op, attributes, *map(operand, node.inputs)), node)
            if earlier is not node and _NEW in node.outputs[0]:
                copies[node.outputs[0]] = earlier.outputs[0]
    return graph.rebuilt(nodes) if copies else graph


def with_plain_names(graph: Graph) -> Graph:
    """Take the suffix off each spliced value whose plain name is free again."""
    taken = {*graph.inputs, *graph.used_constants}
    taken.update(name for node in all_nodes(node.proto for node in graph.nodes) for name in node.output)
    names = {}
    for name in (*graph.producer, *graph.used_constants):
        plain, suffixed, _ = name.partition(_NEW)
        if suffixed and plain not in taken and name not in graph.outputs:
            names[name] = plain
            taken.add(plain)
    return renamed(graph, names)


def _without_round_trips(graph: Graph, casts: Sequence[Node]) -> Graph:
    """Bypass each cast to a narrow type and straight back, where one of the pair is among the new `casts`.

    Two widened regions that meet must not pass their value through the narrow type.
    """
    shortcuts = {}
    for new in casts:
        readers = graph.readers.get(new.outputs[0], ())
        pairs = [(graph.producer.get(new.inputs[0]), new), *((new, node) for node in readers)]
        for down, up in pairs:
            if down and down.op == up.op == "Cast" and is_narrow(dtype_of(down.attributes["to"])):
                wide = graph.dtypes.get(down.inputs[0])
                if wide is not None and wide == dtype_of(up.attributes["to"]):
                    shortcuts[up.outputs[0]] = down.inputs[0]
    if not shortcuts:
        return graph
    # What nothing reads any more goes; an output keeps its name through a copy.
    copies = {name: Node.make("Identity", [source], name) for name, source in shortcuts.items()}
    return graph.rebuilt(copies.get(node.outputs[0]) or node.renamed(shortcuts, {}) for node in graph.nodes)


def fits_opsets(graph: Graph, opsets: Mapping[str, int]) -> bool:
    """Say whether every node means the same under other opsets."""
    moved = replace(graph, opsets={**graph.opsets, **opsets})
    return all(_means_the_same(graph, moved, node) for node in graph.nodes)


def under_opsets(graph: Graph, feeds: Values, opsets: Mapping[str, int]) -> Graph | None:
    """Convert the graph to other opsets with ONNX's version converter; None if it refuses."""
    try:
        proto = onnx.shape_inference.infer_shapes(to_proto(graph, feeds))
        return model_from(onnx.version_converter.convert_version(proto, opsets[""]), Path("piece")).graph
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
        return None


def _means_the_same(before: Graph, after: Graph, node: Node) -> bool:
    """Say whether the node means the same under another opset. Most new versions only admit more types."""
    old, new = before.schema(node), after.schema(node)
    if old is None or new is None:
        return old is new
    same_inputs = [entry.name for entry in old.inputs] == [entry.name for entry in new.inputs]
    knows_attributes = node.attributes.keys() <= set(new.attributes)
    return same_inputs and knows_attributes and before.settings(node) == after.settings(node)


def _cast(source: str, result: str, dtype: DType) -> Node:
    return Node.make("Cast", [source], result, to=helper.np_dtype_to_tensor_dtype(dtype))
