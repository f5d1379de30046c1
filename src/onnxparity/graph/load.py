"""From a file to a `Graph`, with a clear refusal for whatever is not a whole ONNX model.

Protobuf would copy every weight into memory, so the large ones are stepped over, and stay where they are in the file.
Local functions are inlined, so that a fault in one can be located.
"""

import math
import mmap
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnxparity.errors import UsageError
from onnxparity.graph.model import (
    FUNCTION_KEY,
    LABEL_KEY,
    LARGE_BYTES,
    Constant,
    Graph,
    Node,
    all_nodes,
    bodies,
    dtype_of,
    in_order,
    label_of,
)
from onnxparity.limits import MAX_INLINED_BYTES, MAX_INLINED_NODES, MAX_SUBGRAPH_DEPTH
from onnxparity.tensors.files import check_readable
from onnxparity.tensors.values import DType

_DELIMITED = 2
"""Protobuf's wire type for a field that starts with its length."""
_FIXED_SIZES = {1: 8, 5: 4}
"""The bytes that a field takes, for each of protobuf's wire types of fixed size."""
# The tags of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_GRAPH, _INITIALIZER, _RAW_DATA = (number << 3 | _DELIMITED for number in (7, 5, 9))
_Id = tuple[str, str, str]
"""A function's domain, name and overload."""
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
    def metadata(self) -> dict[str, str]:
        return {entry.key: entry.value for entry in self.skeleton.metadata_props}

    @property
    def defaults(self) -> dict[str, Constant]:
        """The initializers that are inputs too, and so may be fed. Before IR 4, every one had to be an input."""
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
    """Make a model, taking `proto` over. Its external data lies beside `path`, and `left_out` is from `skimmed`."""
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
        if attribute.HasField("t"):
            yield (name, attribute.t)
        yield from ((None, tensor) for tensor in attribute.tensors)
        sparse += attribute.sparse_tensors
        if attribute.HasField("sparse_tensor"):
            sparse.append(attribute.sparse_tensor)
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


def skimmed(path: Path) -> tuple[onnx.ModelProto, dict[int, tuple[int, int]]]:
    """Read a model without its large weights. Also give the offset and length of each, by initializer position."""
    model, left_out = onnx.ModelProto(), {}
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        rest, graphs = _split(data, (0, len(data)), _GRAPH)
        model.ParseFromString(rest)
        for graph in graphs:
            rest, tensors = _split(data, graph, _INITIALIZER)
            model.graph.MergeFromString(rest)
            for start, end in tensors:
                rest, raw = _split(data, (start, end), _RAW_DATA) if end - start > LARGE_BYTES else (b"", [])
                if raw:
                    left_out[len(model.graph.initializer)] = raw[-1][0], raw[-1][1] - raw[-1][0]
                model.graph.initializer.add().ParseFromString(rest if raw else data[start:end])
    return model, left_out


def _split(data: mmap.mmap, span: tuple[int, int], wanted: int) -> tuple[bytes, list[tuple[int, int]]]:
    """Give a message without the fields of one tag, and the spans of those fields' contents."""
    kept, found, start = [], [], span[0]
    for tag, head, content, end in _fields(data, *span):
        if tag == wanted:
            kept.append(data[start:head])
            found.append((content, end))
            start = end
    return b"".join([*kept, data[start : span[1]]]), found


def _fields(data: mmap.mmap, head: int, limit: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield each field's tag, and the offsets of its start, its content and its end."""
    while head < limit:
        tag, content = _varint(data, head, limit)
        kind = tag & 7
        if kind == _DELIMITED:
            size, content = _varint(data, content, limit)
            end = content + size
        else:
            end = _varint(data, content, limit)[1] if kind == 0 else content + _FIXED_SIZES.get(kind, limit)
        # A tag below 8 would have the field number 0, which protobuf forbids.
        if end > limit or tag < 8:
            raise DecodeError("not a field")
        yield tag, head, content, end
        head = end


def _varint(data: mmap.mmap, start: int, limit: int) -> tuple[int, int]:
    """Read a varint, which has 10 bytes at most. Give its value and the offset after it."""
    value = 0
    for index, byte in enumerate(data[start : min(start + 10, limit)]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError("not a number")


def inlined(model: onnx.ModelProto, name: object) -> onnx.ModelProto:
    """Give the model without functions, or as it is if they are invalid. Refuses one that would grow too large."""
    if not model.functions:
        return model
    marked = copy_of(model)
    functions = {(each.domain, each.name, each.overload): each for each in marked.functions}
    try:
        _check_size(marked, functions, name)
    except CycleError:
        return model  # the validity check says what is wrong with its functions
    for function in marked.functions:
        for node in all_nodes(function.node):  # the inliner renames nodes, and findings need the user's names
            node.metadata_props.add(key=LABEL_KEY, value=label_of(node))
            node.metadata_props.add(key=FUNCTION_KEY, value=function.name)
        imported = {entry.domain for entry in marked.opset_import}
        marked.opset_import.extend(entry for entry in function.opset_import if entry.domain not in imported)
    if any(function.attribute_proto for function in marked.functions):
        _spell_out_defaults(marked, functions)
    try:
        return onnx.inliner.inline_local_functions(marked, convert_version=True)
    except (onnx.checker.ValidationError, RuntimeError):
        return model


def _callee(node: onnx.NodeProto) -> _Id:
    return node.domain, node.op_type, node.overload


def _check_size(model: onnx.ModelProto, functions: dict[_Id, onnx.FunctionProto], name: object) -> None:
    """Count what inlining would make. Functions that each call the next twice double it at every level."""
    calls = {key: functions.keys() & map(_callee, all_nodes(each.node)) for key, each in functions.items()}
    callees_first = list(TopologicalSorter(calls).static_order())

    def total(size_of: Callable[[onnx.NodeProto], int]) -> int:
        sizes: dict[_Id, int] = {}
        for key in callees_first:
            sizes[key] = sum(sizes.get(_callee(node)) or size_of(node) for node in all_nodes(functions[key].node))
        return sum(sizes.get(_callee(node), 0) for node in all_nodes(model.graph.node))

    if total(lambda _: 1) > MAX_INLINED_NODES or total(onnx.NodeProto.ByteSize) > MAX_INLINED_BYTES:
        limit = f"{MAX_INLINED_NODES:,} nodes or {MAX_INLINED_BYTES >> 30} GiB"
        raise UsageError(f"the local functions of {name} expand to more than {limit}, which is the limit")


def _spell_out_defaults(model: onnx.ModelProto, functions: dict[_Id, onnx.FunctionProto]) -> None:
    """Write each default into the calls that rely on it, as onnx's inliner ignores defaults.

    A call inside a function may pass on an attribute that only some callers give. So each function is copied for
    each set of attributes that it is given.
    """
    copies: dict[tuple[_Id, frozenset[str]], onnx.FunctionProto] = {}
    waiting: list[tuple[Iterable[onnx.NodeProto], frozenset[str]]] = [(model.graph.node, frozenset())]
    while waiting:
        nodes, available = waiting.pop()
        for call in [node for node in all_nodes(nodes) if _callee(node) in functions]:
            function = functions[_callee(call)]
            given = [each for each in call.attribute if not each.ref_attr_name or each.ref_attr_name in available]
            attributes = {each.name: each for each in (*function.attribute_proto, *given)}
            stale = len(call.attribute)
            call.attribute.extend(attributes.values())
            del call.attribute[:stale]
            if (key := (_callee(call), frozenset(attributes))) not in copies:
                copies[key] = model.functions.add()
                copies[key].CopyFrom(function)
                copies[key].name = f"{function.name}~{len(copies)}"
                waiting.append((copies[key].node, key[1]))
            call.op_type = copies[key].name
