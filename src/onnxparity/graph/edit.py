"""The edits that experiments make to a graph."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxparity.graph.constant import Constant
from onnxparity.graph.model import Graph, dtype_of
from onnxparity.graph.node import Node, all_nodes
from onnxparity.tensors.values import DType, is_float

_FLOAT32 = np.dtype(np.float32)

Edit = Callable[[Graph], Graph | None]
"""A function that gives the edited graph, or None if the edit cannot be made."""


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


def is_training(graph: Graph, node: Node) -> bool:
    """Say whether the node is a BatchNormalization or a Dropout that is fixed in training mode."""
    if node.op == "BatchNormalization":
        # Before opset 14 there is no attribute, and further outputs ask for training mode.
        return bool(node.attributes.get("training_mode", graph.opsets[""] < 14 and len(node.outputs) > 1))
    if node.op == "Dropout" and len(node.inputs) == 3 and node.inputs[2] in graph.constants:
        return bool(graph.constants[node.inputs[2]].array())
    return False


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
