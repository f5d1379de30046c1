"""From a `Graph` back to a model that a runtime can open."""

from collections.abc import Callable, Mapping

import numpy as np
import onnx
from onnx import helper

from onnxparity.graph.model import Constant, Graph
from onnxparity.tensors.values import Array, Value, is_text

_FIRST_IR_WITH_PLAIN_INITIALIZERS = 4


def output_names(graph: Graph) -> dict[str, str]:
    """What each output is called in the serialized model, where a name cannot be defined twice."""
    return {name: f"{name}~own" if name in graph.inputs or name in graph.constants else name for name in graph.outputs}


def to_proto(
    graph: Graph,
    feeds: Mapping[str, Value],
    place: Callable[[Constant], onnx.TensorProto] = Constant.inline,
    *,
    typed_outputs: bool = False,
) -> onnx.ModelProto:
    """Make a model of a graph. `feeds` types the inputs that are not declared, and `place` stores large constants."""
    model = onnx.ModelProto(ir_version=max(graph.ir_version, _FIRST_IR_WITH_PLAIN_INITIALIZERS))
    model.opset_import.extend(helper.make_opsetid(*entry) for entry in graph.opsets.items())
    body = model.graph
    body.name = "fragment"

    shadowed = {name: f"{name}~own" for name in graph.inputs if name in graph.producer}
    taken: set[str] = set()
    for index, node in enumerate(graph.nodes):
        body.node.append(node.renamed({}, shadowed).proto)
        # Runtimes quote a node's name in their errors, and refuse two nodes of one name.
        body.node[-1].name = f"{node.label}~{index}" if node.label in taken else node.label
        taken.add(node.label)
    for name, constant in graph.used_constants.items():
        body.initializer.append(place(constant) if constant.is_large else constant.inline())
        body.initializer[-1].name = name
    for name in graph.inputs:
        body.input.add(name=name, type=_input_type(graph, name, feeds))
    for name, serialized in output_names(graph).items():
        body.output.add(name=serialized, type=graph.declared.get(name) if typed_outputs else None)
        if name not in graph.producer:
            body.node.append(helper.make_node("Identity", [name], [serialized]))
    return model


def _input_type(graph: Graph, name: str, feeds: Mapping[str, Value]) -> onnx.TypeProto:
    value, spec = feeds.get(name), graph.spec(name)
    if name in graph.declared and (spec.kind != "tensor" or not isinstance(value, np.ndarray)):
        return graph.declared[name]
    if isinstance(value, np.ndarray) and spec.shape is not None and spec.dtype == value.dtype:
        sizes = zip(spec.shape, value.shape, strict=False)
        if len(spec.shape) == value.ndim and all(dim == size or not isinstance(dim, int) for dim, size in sizes):
            return graph.declared[name]  # an optimizer treats a dynamic axis differently, so it stays one
    return _type_of(value, spec.dtype)


def type_with_free_sizes(array: Array) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(_code_of(array), [None] * array.ndim)


def _code_of(array: Array) -> int:
    return onnx.TensorProto.STRING if is_text(array.dtype) else helper.np_dtype_to_tensor_dtype(array.dtype)


def _type_of(value: Value, fallback: object, *, shaped: bool = True) -> onnx.TypeProto:
    if isinstance(value, list):
        first = value[0] if value else np.empty(0, fallback or np.float32)  # type: ignore[call-overload]
        return helper.make_sequence_type_proto(_type_of(first, fallback, shaped=False))
    # A fixed size of 0 kills or misleads some of OpenVINO's operators, which are right where it is dynamic.
    return helper.make_tensor_type_proto(_code_of(value), [size or None for size in value.shape] if shaped else None)
