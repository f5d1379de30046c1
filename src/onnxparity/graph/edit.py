"""The edits that experiments and fixes make to a graph, up to putting a piece of another into it."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
from onnx import helper, numpy_helper

from onnxparity.graph.load import ELSEWHERE, Model, copy_of, model_from
from onnxparity.graph.model import OWN_KEYS, Constant, Graph, Node, all_nodes, dtype_of, is_training
from onnxparity.graph.serialize import to_proto
from onnxparity.tensors.values import DType, Values, is_float

_FLOAT32 = np.dtype(np.float32)

Edit = Callable[[Graph], Graph | None]
"""A function that gives the edited graph, or None if the edit cannot be made."""
_NEW = "~for~"
"""Keeps the name of a new value apart from the host's."""


def applied(graph: Graph, edits: Iterable[Edit]) -> Graph | None:
    """Apply the edits in turn; None if one cannot be made."""
    edited: Graph | None = graph
    for edit in edits:
        edited = edited and edit(edited)
    return edited


def renamed(graph: Graph, names: Mapping[str, str]) -> Graph:
    """Rename values, which may trade names. The graph's lists of inputs and outputs stay as they are."""

    def keyed(mapping: Mapping[str, Any]) -> dict[str, Any]:
        kept = {name: item for name, item in mapping.items() if name not in names}
        return kept | {new: mapping[name] for name, new in names.items() if name in mapping}

    nodes = tuple(node.renamed(names, names) for node in graph.nodes)
    constants = keyed({name: each for name, each in graph.constants.items() if name in graph.used_constants})
    return replace(graph, nodes=nodes, constants=constants, declared=keyed(graph.declared), dtypes=keyed(graph.dtypes))


def with_names(graph: Graph, names: Mapping[str, str]) -> Graph:
    """Rename values, in the graph's lists of inputs and outputs too."""
    inputs, outputs = (tuple(names.get(name, name) for name in each) for each in (graph.inputs, graph.outputs))
    return replace(renamed(graph, names), inputs=inputs, outputs=outputs)


def with_nodes(graph: Graph, nodes: Iterable[Node]) -> Graph:
    """Put each of these nodes in place of the one that has its outputs."""
    new = {node.outputs: node for node in nodes}
    return graph.rebuilt(new.get(node.outputs, node) for node in graph.nodes)


def intercepted(graph: Graph, steps: Mapping[str, Sequence[tuple[str, str]]]) -> Graph:
    """Pass values through further nodes before anything reads them.

    Each step is an operator and the name of its second operand, if it has one, which becomes an input.
    """
    raw = {name: f"{name}~raw" for name in steps if name in graph.producer}
    changed_inputs = {name: f"{name}~changed" for name in steps if name not in raw}
    nodes = [node.renamed(changed_inputs, raw) for node in graph.nodes]
    for name, chain in steps.items():
        stages = [raw.get(name, name), *(f"{name}~{index}" for index in range(1, len(chain)))]
        stages.append(changed_inputs.get(name, name))
        for index, (op, operand) in enumerate(chain):
            nodes.append(Node.make(op, filter(None, [stages[index], operand]), stages[index + 1]))
    return graph.rebuilt(nodes, inputs={operand: None for chain in steps.values() for _, operand in chain if operand})


def with_constants(graph: Graph, constants: Mapping[str, Constant]) -> Graph:
    return replace(graph, constants={**graph.constants, **constants})


def without_unused_outputs(graph: Graph, labels: Iterable[str]) -> Graph:
    """Drop the trailing outputs that nothing reads from the nodes of these labels."""
    chosen, used = set(labels), graph.readers.keys() | graph.outputs

    def trimmed(node: Node) -> Node:
        outputs = list(node.proto.output)
        while len(outputs) > 1 and outputs[-1] not in used:
            outputs.pop()
        return node.edited(outputs=outputs)

    return graph.rebuilt(trimmed(node) if node.label in chosen else node for node in graph.nodes)


def in_inference_mode(graph: Graph) -> Graph:
    """Switch every node that is in training mode to inference mode."""

    def switched(node: Node) -> Node:
        if node.op == "Dropout":
            return node.edited(inputs=node.inputs[:2])
        return node.edited(outputs=node.outputs[:1], training_mode=None)

    return graph.rebuilt(switched(node) if is_training(graph, node) else node for node in graph.nodes)


def is_narrow(dtype: DType | None) -> bool:
    return dtype is not None and is_float(dtype) and dtype.itemsize < 4


def in_float32(graph: Graph) -> Graph:
    return widened_to(graph, _FLOAT32)


def widened_to(graph: Graph, wide: DType) -> Graph:
    """Make every narrower float type `wide`, in subgraphs too. The caller must widen the feeds to match."""
    code = helper.np_dtype_to_tensor_dtype(wide)

    def is_narrower(dtype: DType | None) -> bool:
        return dtype is not None and is_float(dtype) and dtype.itemsize < wide.itemsize

    def widen(tensor: onnx.TensorProto) -> None:
        if is_narrower(dtype_of(tensor.data_type)):
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(wide), tensor.name))

    def widened(node: Node) -> Node:
        copy = node.edited().proto
        for proto in all_nodes([copy]):
            for attribute in proto.attribute:
                if attribute.name in ("to", "dtype") and is_narrower(dtype_of(attribute.i)):
                    attribute.i = code
                for tensor in (attribute.t, *attribute.g.initializer):
                    widen(tensor)
                for value in (*attribute.g.input, *attribute.g.value_info, *attribute.g.output):
                    if is_narrower(dtype_of(value.type.tensor_type.elem_type)):
                        value.type.tensor_type.elem_type = code
        return node if copy == node.proto else Node(copy, node.label)

    used = graph.used_constants
    constants = {name: used[name].derived(np.asarray, wide) for name in used if is_narrower(used[name].dtype)}
    dtypes = {name: wide if is_narrower(dtype) else dtype for name, dtype in graph.dtypes.items()}
    return replace(graph.rebuilt(map(widened, graph.nodes), constants), dtypes=dtypes)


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


def with_graph(model: Model, graph: Graph) -> Model:
    """The model with an edited graph. Whatever the edit did not touch stays: metadata, Constant nodes, shapes."""
    graph = with_plain_names(graph)
    proto = copy_of(model.skeleton)
    old, new = model.skeleton.graph, proto.graph
    for field in ("node", "initializer", "sparse_initializer", "input", "output", "value_info"):
        new.ClearField(field)
    del proto.functions[:], proto.opset_import[:]  # the graph has them inlined
    proto.opset_import.extend(helper.make_opsetid(*entry) for entry in graph.opsets.items())

    constant_nodes = {node.output[0]: node for node in old.node if node.op_type == "Constant" and node.output}
    for name, constant in graph.used_constants.items():
        if name in constant_nodes and constant is model.graph.constants.get(name):
            new.node.append(constant_nodes[name])
        else:
            new.initializer.append(constant.stub(ELSEWHERE) if constant.is_large else constant.inline())
            new.initializer[-1].name = name
    new.node.extend(node.proto for node in graph.nodes)
    _tidy_nodes(new.node)

    docs = {value.name: value.doc_string or None for value in (*old.input, *old.output)}
    for values, names in ((new.input, graph.inputs), (new.output, graph.outputs)):
        for name in names:
            values.add(name=name, type=graph.declared[name], doc_string=docs.get(name))
    # An initializer that is listed as an input stays one. Before IR 4, all had to be.
    listed = {value.name for value in old.input}
    for tensor in new.initializer:
        if tensor.name in listed or proto.ir_version < 4:
            new.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    # So does the default of an input that was fed.
    new.initializer.extend(tensor for tensor in old.initializer if tensor.name in graph.inputs)
    # A faulty rewrite may have left wrong shapes on whatever follows it.
    edited = [name for node in graph.nodes if node not in model.graph.position for name in node.outputs]
    stale = {*edited, *(name for node in graph.downstream(edited) for name in node.outputs)}
    new.value_info.extend(value for value in old.value_info if value.name in graph.producer and value.name not in stale)
    weights = {name: constant for name, constant in graph.used_constants.items() if constant.is_large}
    weights |= {name: weight for name, weight in model.weights.items() if name in graph.inputs}
    return replace(model, graph=graph, skeleton=proto, weights=weights)


def _tidy_nodes(nodes: Iterable[onnx.NodeProto]) -> None:
    """Make the nodes' names unique, as runtimes demand, and take our own marks out of the user's file."""
    taken: set[str] = set()
    for index, node in enumerate(nodes):
        if node.name and node.name in taken:
            node.name = f"{node.name}_{index}"
        taken.add(node.name)
        for inner in all_nodes([node]):
            for entry in [entry for entry in inner.metadata_props if entry.key in OWN_KEYS]:
                inner.metadata_props.remove(entry)
