"""The edits that experiments make to a graph."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
from onnx import helper, numpy_helper

from onnxparity.graph.constant import Constant
from onnxparity.graph.load import model_from
from onnxparity.graph.model import Graph, dtype_of
from onnxparity.graph.node import Node
from onnxparity.graph.serialize import to_proto
from onnxparity.tensors.values import DType, Values, is_float

_FLOAT32 = np.dtype(np.float32)

Edit = Callable[[Graph], Graph | None]
"""Gives None where it cannot be done."""


def applied(graph: Graph, edits: Iterable[Edit]) -> Graph | None:
    edited: Graph | None = graph
    for edit in edits:
        edited = edited and edit(edited)
    return edited


def renamed(graph: Graph, names: Mapping[str, str]) -> Graph:
    """Values under other names, which may trade places. The lists of inputs and outputs keep their order of names."""

    def keyed(mapping: Mapping[str, Any]) -> dict[str, Any]:
        kept = {name: item for name, item in mapping.items() if name not in names}
        return kept | {new: mapping[name] for name, new in names.items() if name in mapping}

    return replace(
        graph,
        nodes=tuple(node.renamed(names, names) for node in graph.nodes),
        constants=keyed({name: each for name, each in graph.constants.items() if name in graph.used_constants}),
        declared=keyed(graph.declared),
        dtypes=keyed(graph.dtypes),
    )


def intercepted(graph: Graph, steps: Mapping[str, Sequence[tuple[str, str]]]) -> Graph:
    """Pass values through further nodes before anything reads them.

    Each step is an operator and the name of its second operand, which becomes an input.
    """
    raw = {name: f"{name}~raw" for name in steps if name in graph.producer}
    changed_inputs = {name: f"{name}~changed" for name in steps if name not in raw}
    nodes = [node.renamed(changed_inputs, raw) for node in graph.nodes]
    for name, chain in steps.items():
        stages = [raw.get(name, name), *(f"{name}~{index}" for index in range(1, len(chain)))]
        stages.append(changed_inputs.get(name, name))
        nodes += [
            Node.make(op, [stages[index], operand], stages[index + 1]) for index, (op, operand) in enumerate(chain)
        ]
    return graph.rebuilt(nodes, inputs=[operand for chain in steps.values() for _, operand in chain])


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


def is_training(graph: Graph, node: Node) -> bool:
    if node.op == "BatchNormalization":
        # Before opset 14 there is no attribute, and further outputs ask for training mode.
        return bool(node.attributes.get("training_mode", graph.opsets[""] < 14 and len(node.outputs) > 1))
    if node.op == "Dropout" and len(node.inputs) == 3 and node.inputs[2] in graph.constants:
        return bool(graph.constants[node.inputs[2]].array())
    return False


def in_inference_mode(graph: Graph) -> Graph:
    def switched(node: Node) -> Node:
        if node.op == "Dropout":
            return node.edited(inputs=node.inputs[:2])
        return node.edited(outputs=node.outputs[:1], training_mode=None)

    return graph.rebuilt(switched(node) if is_training(graph, node) else node for node in graph.nodes)


def is_narrow(dtype: DType | None) -> bool:
    return dtype is not None and is_float(dtype) and dtype.itemsize < 4


def in_float32(graph: Graph) -> Graph:
    """The same nodes with every narrower float type made float32. Feeds must be widened to match."""

    def widened(node: Node) -> Node:
        changes: dict[str, object] = {}
        for name, value in node.attributes.items():
            if name in ("to", "dtype") and is_narrow(dtype_of(value)):
                changes[name] = onnx.TensorProto.FLOAT
            elif isinstance(value, onnx.TensorProto) and is_narrow(dtype_of(value.data_type)):
                changes[name] = numpy_helper.from_array(numpy_helper.to_array(value).astype(_FLOAT32))
        return node.edited(None, None, **changes) if changes else node

    constants = {
        name: Constant.of(constant.array().astype(_FLOAT32))
        for name, constant in graph.used_constants.items()
        if is_narrow(constant.dtype)
    }
    dtypes = {name: _FLOAT32 if is_narrow(dtype) else dtype for name, dtype in graph.dtypes.items()}
    return replace(graph.rebuilt(map(widened, graph.nodes), constants), dtypes=dtypes)


def spliced(
    host: Graph, graft: Graph, sources: Mapping[str, tuple[str, DType | None]], target: tuple[str, DType | None]
) -> Graph | None:
    """`host` with one value computed by `graft`, a fragment of another graph; None if it cannot be done.

    `sources` gives the host's value for each of the graft's inputs, and `target` the value to replace.
    Each comes with the type to cast to on the way, if one is needed. The graft must fit the host's opsets.
    """
    name, target_type = target
    if name not in host.producer:
        return None
    own = {value: f"{value}~for~{name}" for value in (*graft.inputs, *graft.producer, *graft.used_constants)}
    # A graft that the host lacks altogether reads the very value that it replaces.
    old = {name: f"{name}~for~itself"}
    sources = {value: (old.get(source, source), dtype) for value, (source, dtype) in sources.items()}
    own |= {value: source for value, (source, dtype) in sources.items() if dtype is None}
    casts = [_cast(source, own[value], dtype) for value, (source, dtype) in sources.items() if dtype is not None]
    nodes = [node.renamed({}, old) for node in host.nodes]
    result = own[graft.outputs[0]]
    if target_type is not None:
        casts.append(_cast(result, name, target_type))
    elif graft.nodes:
        own[graft.outputs[0]] = name
    else:
        nodes.append(Node.make("Identity", [result], name))
    place = host.place_of(name) + 1
    nodes[place:place] = [*casts, *(node.renamed(own, own) for node in graft.nodes)]
    constants = {own[value]: constant for value, constant in graft.used_constants.items()}
    dtypes = {own[value]: graft.dtypes[value] for value in graft.producer if value in graft.dtypes}
    domains = {node.domain for node in graft.nodes}
    opsets = {domain: version for domain, version in graft.opsets.items() if domain in domains} | dict(host.opsets)
    whole = replace(host, opsets=opsets, dtypes={**host.dtypes, **dtypes}).rebuilt(nodes, constants)
    if not all(output in whole.producer for output in host.outputs if output in host.producer):
        return None
    return _without_round_trips(whole, casts)


def _without_round_trips(graph: Graph, casts: Sequence[Node]) -> Graph:
    """Two widened regions that meet must not pass their value through the narrow type. One cast of a pair is new."""
    shortcuts = {}
    for new in casts:
        pairs = [
            (graph.producer.get(new.inputs[0]), new),
            *((new, node) for node in graph.readers.get(new.outputs[0], ())),
        ]
        for down, up in pairs:
            if down and down.op == up.op == "Cast" and is_narrow(dtype_of(down.attributes["to"])):
                wide = graph.dtypes.get(down.inputs[0])
                if wide is not None and wide == dtype_of(up.attributes["to"]):
                    shortcuts[up.outputs[0]] = down.inputs[0]
    if not shortcuts:
        return graph
    # What nothing reads any more goes; an output keeps its name through a copy.
    return graph.rebuilt(
        Node.make("Identity", [shortcuts[node.outputs[0]]], node.outputs[0])
        if node.outputs[0] in shortcuts
        else node.renamed(shortcuts, {})
        for node in graph.nodes
    )


def fits_opsets(graph: Graph, opsets: Mapping[str, int]) -> bool:
    moved = replace(graph, opsets={**graph.opsets, **opsets})
    return all(_means_the_same(graph, moved, node) for node in graph.nodes)


def under_opsets(graph: Graph, feeds: Values, opsets: Mapping[str, int]) -> Graph | None:
    """The graph through ONNX's version converter; None where that refuses."""
    try:
        proto = onnx.shape_inference.infer_shapes(to_proto(graph, feeds))
        return model_from(onnx.version_converter.convert_version(proto, opsets[""]), Path("piece")).graph
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
        return None


def _means_the_same(before: Graph, after: Graph, node: Node) -> bool:
    """Whether the node can be read under another opset. Most new versions of an operator only admit more types."""
    old, new = before.schema(node), after.schema(node)
    if old is None or new is None:
        return old is new
    same_inputs = [entry.name for entry in old.inputs] == [entry.name for entry in new.inputs]
    return (
        same_inputs and before.settings(node) == after.settings(node) and node.attributes.keys() <= set(new.attributes)
    )


def _cast(source: str, result: str, dtype: DType) -> Node:
    return Node.make("Cast", [source], result, to=helper.np_dtype_to_tensor_dtype(dtype))
