"""Whether a model keeps to the ONNX specification, and at which node it stops doing so."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

import onnx
from onnx import helper

from onnxparity.graph.load import ELSEWHERE, copy_of
from onnxparity.graph.model import Constant, Graph, Node, all_nodes, bodies, in_order, label_of, schema_of, spec_of
from onnxparity.graph.serialize import to_proto
from onnxparity.report.statement import Text
from onnxparity.tensors.values import Dim, Values
from onnxparity.wording import one_line

_UNKNOWN_DOMAIN = "onnxparity.unknown"
_MARK = re.compile(r"<node (\d+)>")
_NOISE = re.compile(
    r"\[\w+Error\]|Inference error\(s\):|\(op_type:\w+, node name: <node \d+>\):|==> Context: Bad node spec.*",
    re.DOTALL,
)


Harmless = Literal["unsorted-nodes", "stale-inner-shape", "stale-output-shape", "flat-signal"]


@dataclass(frozen=True)
class Violation:
    message: Text
    nodes: tuple[Node, ...]
    harmless: tuple[Harmless, ...] = ()
    """If not empty, all that is wrong: with these put right, which changes no computation, the checker passes."""


def unknown_operators(graph: Graph) -> list[onnx.NodeProto]:
    """Nodes that the checker has no schema for. A runtime may know them all the same."""
    return [node for node in all_nodes(node.proto for node in graph.nodes) if _is_unknown(node, dict(graph.opsets))]


def violation_in_graph(graph: Graph) -> Violation | None:
    return violation_in(to_proto(graph, {}, _elsewhere, typed_outputs=True))


def specified_shape(graph: Graph, feeds: Values) -> tuple[Dim, ...] | None:
    """The shape that ONNX's own inference gives the graph's first output, for these inputs."""
    try:
        undeclared = to_proto(replace(graph, declared={}), feeds, _elsewhere)
        model = onnx.shape_inference.infer_shapes(undeclared, strict_mode=True)
    except onnx.shape_inference.InferenceError:
        return None
    return spec_of(model.graph.output[0].type).shape


def is_wired(skeleton: onnx.ModelProto, graph: Graph) -> bool:
    """Whether it is clear what computes each output. A model can be invalid in other ways and still be run."""
    defined = [name for node in skeleton.graph.node for name in node.output if name]
    known = {*graph.producer, *graph.inputs, *graph.constants}
    return len(defined) == len(set(defined) - set(graph.inputs)) and known.issuperset(graph.outputs)


def _elsewhere(constant: Constant) -> onnx.TensorProto:
    return constant.stub(ELSEWHERE)


def violation_in(skeleton: onnx.ModelProto) -> Violation | None:
    """What the full checker objects to. A harmless violation is returned only if there is no other."""
    if (first := _first_violation(skeleton)) is None:
        return None
    needed = list(_MENDS)
    if remaining := _first_violation(_mended(skeleton, needed)):
        return remaining
    # From the last, so that an output's declared shape is blamed only if dropping the inner ones is not enough.
    for kind in reversed(_MENDS):
        others = [each for each in needed if each != kind]
        if others and _first_violation(_mended(skeleton, others)) is None:
            needed = others
    return replace(first, harmless=tuple(needed))


def _bodies(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [body for node in _nodes(model) for body in bodies(node)]


def _sort_nodes(model: onnx.ModelProto) -> None:
    # Inner bodies first, since sorting copies nodes, and their bodies with them.
    owners: list[onnx.GraphProto | onnx.FunctionProto] = [*reversed(_bodies(model)), model.graph, *model.functions]
    for owner in owners:
        ordered = [node.proto for node in in_order(map(Node, owner.node))]
        if len(ordered) == len(owner.node):  # no order fixes a cycle
            owner.node.extend(ordered)
            del owner.node[: len(ordered)]


def _drop_inner_shapes(model: onnx.ModelProto) -> None:
    """Clear the shapes of inner values. The element types stay: a runtime chooses its kernels by them."""
    for graph in (model.graph, *_bodies(model)):
        # Inference prefers an annotation to the weight itself, so one without a shape would hide the weight's.
        weights = {tensor.name for tensor in graph.initializer}
        for index in reversed(range(len(graph.value_info))):
            if graph.value_info[index].name in weights:
                del graph.value_info[index]
    values = [*model.graph.value_info, *(value for function in model.functions for value in function.value_info)]
    values += [value for body in _bodies(model) for value in (*body.input, *body.value_info, *body.output)]
    for value in values:
        declared = value.type.sequence_type.elem_type if value.type.HasField("sequence_type") else value.type
        if declared.HasField("tensor_type"):
            declared.tensor_type.ClearField("shape")


def _free_output_sizes(model: onnx.ModelProto) -> None:
    """Clear the outputs' sizes. The rank stays: the checker demands one."""
    for value in model.graph.output:
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()


def _give_signals_a_channel(model: onnx.ModelProto) -> None:
    """Give each STFT's real signal the last axis of 1 that PyTorch's exporter leaves out. Any other keeps its shape."""
    for place, node in reversed(list(enumerate(model.graph.node))):
        if node.op_type == "STFT" and node.input:
            sizes, signal = f"~sizes{place}", f"~signal{place}"
            model.graph.node.insert(place, helper.make_node("Reshape", [node.input[0], sizes], [signal]))
            model.graph.initializer.append(helper.make_tensor(sizes, onnx.TensorProto.INT64, [3], [0, 0, -1]))
            node.input[0] = signal


_MENDS: dict[Harmless, Callable[[onnx.ModelProto], None]] = {
    "unsorted-nodes": _sort_nodes,
    "stale-inner-shape": _drop_inner_shapes,
    "stale-output-shape": _free_output_sizes,
    "flat-signal": _give_signals_a_channel,
}


def _mended(skeleton: onnx.ModelProto, kinds: Iterable[Harmless]) -> onnx.ModelProto:
    model = copy_of(skeleton)
    for kind in kinds:
        _MENDS[kind](model)
    return model


def _first_violation(skeleton: onnx.ModelProto) -> Violation | None:
    """The first thing that the full checker objects to, passing over operators that it does not know."""
    model = copy_of(skeleton)
    nodes = _nodes(model)
    opsets = {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in model.opset_import}
    functions = {(function.domain, function.name) for function in model.functions}
    for index, node in enumerate(nodes):
        node.name = f"<node {index}>"  # the user's names may be missing, repeated, or part of one another
        if node.domain in opsets and (node.domain, node.op_type) not in functions and _is_unknown(node, opsets):
            node.domain = _UNKNOWN_DOMAIN
    if model.ir_version >= 3:
        for owner in (model, *model.functions):
            owner.opset_import.add(domain=_UNKNOWN_DOMAIN, version=1)
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RuntimeError, ValueError) as error:
        return _violation(str(error), _nodes(skeleton))
    return None


def _nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return list(all_nodes([*model.graph.node, *(node for function in model.functions for node in function.node)]))


def _is_unknown(node: onnx.NodeProto, opsets: dict[str, int]) -> bool:
    domain = "" if node.domain == "ai.onnx" else node.domain
    return schema_of(node.op_type, domain, opsets.get(domain, 1)) is None


def _violation(error: str, nodes: list[onnx.NodeProto]) -> Violation:
    # Shape inference lists every node that fails, one to a line; all but the first only inherit the failure.
    first = error.split("\n(op_type:")[0]
    if marks := [int(mark) for mark in _MARK.findall(first)]:
        culprits = [nodes[max(marks)]]  # a subgraph's nodes are numbered after the node that holds them
    else:
        names = set(re.findall(r"'([^']+)'", first))
        culprits = [node for node in nodes if names.intersection(node.output)]
    message = _MARK.sub(lambda mark: label_of(nodes[int(mark[1])]), _NOISE.sub("", first))
    return Violation(one_line(message), tuple(map(Node, culprits)))
