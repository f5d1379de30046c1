"""From a file to a `Graph`, with a clear refusal for whatever is not a whole ONNX model."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnxparity.errors import UsageError
from onnxparity.graph.constant import Constant
from onnxparity.graph.functions import inlined
from onnxparity.graph.model import Graph, dtype_of, in_order
from onnxparity.graph.node import Node, all_nodes, bodies
from onnxparity.graph.skim import skimmed
from onnxparity.limits import MAX_SUBGRAPH_DEPTH
from onnxparity.tensors.read import check_readable
from onnxparity.tensors.values import DType

ELSEWHERE = "#elsewhere"
"""The checker looks for no file behind a location that starts with #."""

_CONSTANT_TYPES = {"float": np.float32, "int": np.int64, "string": object}


@dataclass(frozen=True)
class Model:
    graph: Graph
    skeleton: onnx.ModelProto
    """The file as written, less the data of its large weights."""
    weights: dict[str, Constant]
    files: tuple[Path, ...]
    """The model's own, and then those of its external data."""
    lacks_lengths: bool = False
    """Whether some external data does not state its length, which is optional."""

    @property
    def defaults(self) -> dict[str, Constant]:
        """The initializers that are inputs too, and so may be fed. Before IR 4, that was no way to say so."""
        listed = [value.name for value in self.skeleton.graph.input] if self.skeleton.ir_version >= 4 else []
        return {name: self.graph.constants[name] for name in listed if name in self.graph.constants}

    def with_fed(self, names: Container[str]) -> "Model":
        """Turn those of the defaults that are named into inputs."""
        if not (fed := [name for name in self.defaults if name in names]):
            return self
        constants = {name: each for name, each in self.graph.constants.items() if name not in fed}
        return replace(self, graph=replace(self.graph, inputs=(*self.graph.inputs, *fed), constants=constants))

    def as_written(self, place: Callable[[Constant], onnx.TensorProto]) -> onnx.ModelProto:
        """The skeleton with its weights back, wherever `place` puts them."""
        model = copy_of(self.skeleton)
        for name, tensor in _tensors(model):
            if name in self.weights:
                _overwrite(tensor, _copy(place(self.weights[name])))
        return model


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.ModelProto.FromString(model.SerializeToString())


def load_model(path: Path) -> Model:
    head = check_readable(path)
    if head.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        raise UsageError(
            f"{path} is a zip archive or a pickle, as PyTorch checkpoints are, and not an ONNX model. "
            "Export it with torch.onnx.export"
        )
    if head[8:10] == b'{"':
        raise UsageError(f"{path} holds safetensors weights, not an ONNX model")
    try:
        proto, left_out = skimmed(path)
    except DecodeError as error:
        # Field 1, the IR version, comes first in every file that ONNX writes.
        state = "is cut short or damaged" if head[0] == 0x08 else "is not an ONNX model"
        raise UsageError(f"{path} {state}: it does not parse ({path.stat().st_size:,} bytes)") from error
    return model_from(proto, path, left_out)


def model_from(proto: onnx.ModelProto, path: Path, left_out: Mapping[int, tuple[int, int]] | None = None) -> Model:
    """Takes `proto` over. External data is looked for beside `path`; `left_out` is what `skimmed` left in it."""
    if not proto.graph.output:
        raise UsageError(f"{path} is not a whole ONNX model: it has no graph with outputs")
    if not proto.opset_import and proto.ir_version >= 3:
        raise UsageError(f"{path} is cut short or damaged: it names no opset")
    if _depth(proto.graph) > MAX_SUBGRAPH_DEPTH:
        raise UsageError(f"{path} nests subgraphs more than {MAX_SUBGRAPH_DEPTH} deep, which is the limit")

    if not all(isinstance(name, str) for name in _names(proto)):  # protobuf gives bytes for what is not UTF-8
        raise UsageError(f"{path} is damaged: a name in it is not UTF-8 text")

    weights = {}
    files, lacks_lengths = {path: None}, False
    for index, (name, tensor) in enumerate(_tensors(proto)):
        if dtype_of(tensor.data_type) is None:
            raise UsageError(f'{path}: "{tensor.name}" has element type {tensor.data_type}, unknown to this onnx')
        external = _external_data(tensor, path) if tensor.data_location == onnx.TensorProto.EXTERNAL else None
        files |= dict.fromkeys(external[:1] if external else ())
        lacks_lengths |= bool(external) and all(entry.key != "length" for entry in tensor.external_data)
        if left_out and index in left_out:
            external = external or (path.absolute(), *left_out[index])
        constant = Constant(tensor, external)
        if name and constant.is_large:
            weights[name] = Constant(_copy(tensor), external)
            _overwrite(tensor, constant.stub(ELSEWHERE))
        elif external:
            _overwrite(tensor, _copy(constant.inline()))
    # A message never gives memory back, so the skeleton starts afresh.
    skeleton = copy_of(proto)
    flat = inlined(skeleton, path)
    opsets = {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in flat.opset_import}
    outer = Graph((), (), (), weights, opsets or {"": 1}, flat.ir_version, dtypes=_inferred_types(flat))
    return Model(graph_from(flat.graph, outer), skeleton, weights, tuple(files), lacks_lengths)


def graph_from(proto: onnx.GraphProto, outer: Graph) -> Graph:
    """A model's main graph or a subgraph. It sees the constants of `outer`; other outer values become inputs."""
    constants = {tensor.name: Constant(tensor) for tensor in proto.initializer}
    constants |= {sparse.values.name: _dense(sparse) for sparse in proto.sparse_initializer}
    nodes = []
    for node in map(Node, proto.node):
        if node.op == "Constant" and not node.domain and len(node.attributes) == len(node.outputs) == 1:
            constants[node.outputs[0]] = _constant_of(node)
        else:
            nodes.append(node)
    inputs = tuple(value.name for value in proto.input if value.name not in constants)
    # A body's input hides an outer value of the same name.
    visible = {name: constant for name, constant in outer.constants.items() if name not in inputs}
    graph = replace(
        outer,
        nodes=in_order(nodes),
        inputs=inputs,
        outputs=tuple(value.name for value in proto.output),
        constants=visible | {name: each for name, each in constants.items() if not each.tensor.external_data},
        declared={value.name: value.type for value in (*proto.output, *proto.input)},
        dtypes={**outer.dtypes, **_types_of(proto.input)},
    )
    return replace(graph, nodes=graph.cut(graph.outputs).nodes)


def _tensors(model: onnx.ModelProto) -> Iterator[tuple[str | None, onnx.TensorProto]]:
    """Every tensor in the file, the initializers first, with its name if it is a constant of the main graph."""
    for tensor in model.graph.initializer:
        yield tensor.name, tensor
    sparse = list(model.graph.sparse_initializer)
    attributes: list[tuple[str | None, onnx.AttributeProto]] = []
    attributes += [(None, each) for function in model.functions for each in function.attribute_proto]
    for top in (*model.graph.node, *(node for function in model.functions for node in function.node)):
        for node in all_nodes([top]):
            named = node is top and node.op_type == "Constant" and not model.functions and node.output
            attributes += [(node.output[0] if named else None, each) for each in node.attribute]
            for body in bodies(node):
                yield from ((None, tensor) for tensor in body.initializer)
                sparse += body.sparse_initializer
    for name, attribute in attributes:
        yield from [(name, attribute.t)] * attribute.HasField("t")
        yield from ((None, tensor) for tensor in attribute.tensors)
        sparse += [*attribute.sparse_tensors, *[attribute.sparse_tensor] * attribute.HasField("sparse_tensor")]
    yield from ((None, tensor) for each in sparse for tensor in (each.values, each.indices))


def _names(model: onnx.ModelProto) -> Iterator[str | bytes]:
    graph = model.graph
    yield from (value.name for value in (*graph.input, *graph.output, *graph.initializer))
    for node in all_nodes([*graph.node, *(node for function in model.functions for node in function.node)]):
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)


def _external_data(tensor: onnx.TensorProto, model: Path) -> tuple[Path, int, int]:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location = fields.get("location", "")
    file = (model.parent / location).resolve()
    # In a Hugging Face cache, the model and its data are both links into one folder of blobs.
    folders = model.parent.resolve(), model.resolve().parent
    if Path(location).is_absolute() or not any(map(file.is_relative_to, folders)):
        raise UsageError(f'{model}: the data of "{tensor.name}" lies outside the model\'s folder, at {location}')
    if not file.is_file():
        raise UsageError(f"{model} keeps its weights in {model.parent / location}, which is missing")
    if not all(fields.get(key, "0").isdecimal() for key in ("offset", "length")):
        raise UsageError(f'{model} is damaged: the offset or length of "{tensor.name}" is not a whole number')
    offset, size, length = int(fields.get("offset", 0)), file.stat().st_size, _stored_bytes(tensor)
    if length:
        check_readable(file)
    if int(fields.get("length", 0)) not in (0, length):
        raise UsageError(f'{model} is damaged: "{tensor.name}" takes {length:,} bytes, not {int(fields["length"]):,}')
    if length < 0 or offset + length > size:
        raise UsageError(f'{model.parent / location} is cut short: "{tensor.name}" ends past its {size:,} bytes')
    return file, offset, length


def _stored_bytes(tensor: onnx.TensorProto) -> int:
    """Compute the length of a tensor's data. Types of under 8 bits are packed."""
    dtype = Constant(tensor).dtype
    bits = 8 * dtype.itemsize
    if dtype.type.__module__ == "ml_dtypes":
        bits = (ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo)(dtype).bits
    return -(-math.prod(tensor.dims) * bits // 8)


def _copy(tensor: onnx.TensorProto) -> onnx.TensorProto:
    copy = onnx.TensorProto()
    copy.CopyFrom(tensor)
    return copy


def _overwrite(tensor: onnx.TensorProto, content: onnx.TensorProto) -> None:
    content.name = tensor.name
    tensor.CopyFrom(content)


def _depth(graph: onnx.GraphProto) -> int:
    return max((1 + _depth(body) for node in graph.node for body in bodies(node)), default=0)


def _inferred_types(model: onnx.ModelProto) -> dict[str, DType]:
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError):
        model = onnx.shape_inference.infer_shapes(model)
    graphs = [model.graph, *(body for node in all_nodes(model.graph.node) for body in bodies(node))]
    # The outer graphs come last, so that a body's input does not retype the outer value that it hides.
    return _types_of(value for graph in graphs[::-1] for value in (*graph.input, *graph.value_info, *graph.output))


def _types_of(values: Iterable[onnx.ValueInfoProto]) -> dict[str, DType]:
    return {value.name: dtype for value in values if (dtype := dtype_of(value.type.tensor_type.elem_type)) is not None}


def _constant_of(node: Node) -> Constant:
    ((name, value),) = node.attributes.items()
    if isinstance(value, onnx.TensorProto):
        return Constant(value)
    if isinstance(value, onnx.SparseTensorProto):
        return _dense(value)
    return Constant.of(np.array(value, _CONSTANT_TYPES.get(name.removeprefix("value_").removesuffix("s"))))


def _dense(sparse: onnx.SparseTensorProto) -> Constant:
    try:
        values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
        dense = np.zeros(sparse.dims, values.dtype)
        np.put(dense, indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape), values)
    except (ValueError, IndexError, TypeError, MemoryError) as error:
        raise UsageError(f'the sparse tensor "{sparse.values.name}" cannot be read: {error}') from error
    return Constant.of(dense)
