"""Models that users keep: an edited graph in the form of the file that it came from, and the writing of one."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import onnx
from onnx import helper

from onnxparity.files import replacing
from onnxparity.graph.constant import Constant
from onnxparity.graph.load import ELSEWHERE, Model, copy_of
from onnxparity.graph.model import Graph
from onnxparity.graph.node import OWN_KEYS, all_nodes
from onnxparity.graph.splice import with_plain_names

_MOST_INLINE_BYTES = 2**31 - 2**24
"""Protobuf holds 2 GB in a message, nodes and names included."""
_PAGE = 4096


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
    """Runtimes refuse two nodes of one name, and our own marks are not for the user's file."""
    taken: set[str] = set()
    for index, node in enumerate(nodes):
        if node.name and node.name in taken:
            node.name = f"{node.name}_{index}"
        taken.add(node.name)
        for inner in all_nodes([node]):
            for entry in [entry for entry in inner.metadata_props if entry.key in OWN_KEYS]:
                inner.metadata_props.remove(entry)


def data_path_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def write_model(model: Model, path: Path, *, external: bool) -> list[Path]:
    """The weights go to `NAME.data` if `external`, or if they are too large for one file. Returns the files."""
    size = sum(weight.nbytes for weight in model.weights.values())
    data_path = data_path_of(path)
    is_apart = bool(model.weights) and (external or size > _MOST_INLINE_BYTES)
    with ExitStack() as files:
        partial = files.enter_context(replacing(path))
        data = files.enter_context(files.enter_context(replacing(data_path)).open("wb")) if is_apart else None

        def place(constant: Constant) -> onnx.TensorProto:
            if data is None:
                return constant.inline()
            data.write(bytes(-data.tell() % _PAGE))
            offset = data.tell()
            return constant.stub(data_path.name, offset, data.write(constant.data().data))

        partial.write_bytes(model.as_written(place).SerializeToString())
    return [path, data_path] if is_apart else [path]
