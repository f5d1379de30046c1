"""The edits that experiments make to a graph."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxparity.graph.constant import Constant
from onnxparity.graph.model import Graph, dtype_of
from onnxparity.graph.node import Node
from onnxparity.tensors.values import DType, is_float

_FLOAT32 = np.dtype(np.float32)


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
    Each comes with the type to cast to on the way, if one is needed.
    """
    opsets = {**graft.opsets, **host.opsets}
    moved = replace(graft, opsets=opsets)
    if not all(_means_the_same(graft, moved, node) for node in graft.nodes):
        return None
    name, target_type = target
    own = {value: f"{value}~for~{name}" for value in (*graft.inputs, *graft.producer, *graft.used_constants)}
    own |= {value: source for value, (source, dtype) in sources.items() if dtype is None}
    nodes = [_cast(source, own[value], dtype) for value, (source, dtype) in sources.items() if dtype is not None]
    result = own[graft.outputs[0]]
    if graft.nodes and target_type is None:
        own[graft.outputs[0]] = name
    else:
        nodes.append(Node.make("Identity", [result], name) if target_type is None else _cast(result, name, target_type))
    nodes += [node.renamed(own, own) for node in graft.nodes]
    nodes += [node.renamed({}, {name: f"{name}~replaced"}) for node in host.nodes]
    constants = {own[value]: constant for value, constant in graft.used_constants.items()}
    whole = replace(host, opsets=opsets).rebuilt(nodes, constants)
    return whole if all(output in whole.producer for output in host.outputs if output in host.producer) else None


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
