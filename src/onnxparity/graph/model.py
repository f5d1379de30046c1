"""A graph, its nodes and its constants. None is ever changed: a cut or an edit gives another, which shares the rest."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxparity.graph import ops
from onnxparity.tensors.values import Array, DType, Spec

LARGE_BYTES = 8192
"""Smaller constants stay inside a model's own bytes, where shape inference can read them."""
LABEL_KEY = "onnxparity.label"
FUNCTION_KEY = "onnxparity.function"
DRAW_KEY = "onnxparity.draws"
"""On the nodes that stand in for a random one: its operator."""
FILE_KEY = "onnxparity.file"
"""In a graph that is put together from several files: the one that a node is from."""
BITS_KEY = "onnxparity.bits"
"""On a quantized operator of a file that is not ONNX: the width of its integers."""
PART_KEY = "onnxparity.part_of"
"""On the nodes that spell out one of the file's: its operator."""
OWN_KEYS = (LABEL_KEY, FUNCTION_KEY, DRAW_KEY, FILE_KEY, PART_KEY)


class Constant:
    def __init__(self, tensor: onnx.TensorProto, external: tuple[Path, int, int] | None = None) -> None:
        self.tensor = tensor
        self.external = external
        """The file, offset and length of data that `tensor` does not hold."""
        self.shape = tuple(tensor.dims)
        self.size = math.prod(self.shape)

    @staticmethod
    def of(array: Array | np.generic) -> "Constant":
        return Constant(numpy_helper.from_array(np.asarray(array)))

    def derived(self, change: Callable[[Array], Array], dtype: DType) -> "Constant":
        """Give a changed constant of the same shape. It is computed when read, so it takes no memory until then."""
        header = onnx.TensorProto(dims=self.shape, data_type=helper.np_dtype_to_tensor_dtype(dtype))
        return _Derived(header, lambda: change(self.array()).astype(dtype, copy=False))

    @cached_property
    def dtype(self) -> DType:
        return np.dtype(helper.tensor_dtype_to_np_dtype(self.tensor.data_type))

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_large(self) -> bool:
        return self.nbytes >= LARGE_BYTES and self.dtype != object

    def data(self) -> Array:
        """The bytes, as ONNX lays them out."""
        if self.external:
            path, offset, length = self.external
            return np.memmap(path, np.uint8, "r", offset, (length,)) if length else np.empty(0, np.uint8)
        tensor = self.tensor if self.tensor.HasField("raw_data") else numpy_helper.from_array(self.array())
        return np.frombuffer(tensor.raw_data, np.uint8)

    def array(self) -> Array:
        if self.external and self.external[2] == self.nbytes:
            return np.asarray(self.data()).view(self.dtype).reshape(self.shape)
        return numpy_helper.to_array(self.inline() if self.external else self.tensor)

    def inline(self) -> onnx.TensorProto:
        if not self.external:
            return self.tensor
        return onnx.TensorProto(dims=self.shape, data_type=self.tensor.data_type, raw_data=self.data().tobytes())

    def stub(self, location: str, offset: int = 0, length: int = 0) -> onnx.TensorProto:
        """A tensor of this shape and type that points at data elsewhere."""
        tensor = onnx.TensorProto(dims=self.shape, data_type=self.tensor.data_type)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", location), ("offset", offset), ("length", length)):
            tensor.external_data.add(key=key, value=str(value))
        return tensor


class _Derived(Constant):
    def __init__(self, header: onnx.TensorProto, make: Callable[[], Array]) -> None:
        super().__init__(header)
        self._make = make

    def array(self) -> Array:
        return self._make()

    def inline(self) -> onnx.TensorProto:
        return numpy_helper.from_array(self.array())


class Node:
    """An immutable node. Graphs and their fragments share nodes, and compare them by identity."""

    def __init__(self, proto: onnx.NodeProto, label: str | None = None) -> None:
        self.proto = proto
        self.op: str = proto.op_type
        self.domain: str = "" if proto.domain == "ai.onnx" else proto.domain
        self.inputs = tuple(proto.input)
        self.outputs = tuple(name for name in proto.output if name)
        self.label = label or self.metadata.get(LABEL_KEY) or label_of(proto)
        captured = [name for body in bodies(proto) for name in _captured(body)]
        self.reads = tuple(dict.fromkeys(filter(None, [*self.inputs, *captured])))
        """Its inputs, and the outer values that its subgraphs use."""

    def __repr__(self) -> str:
        return self.label if self.label.startswith(f"{self.shown_op}:") else f"{self.shown_op} {self.label}"

    @property
    def shown_op(self) -> str:
        """The operator that the user's file has in its place."""
        return self.metadata.get(DRAW_KEY) or self.metadata.get(PART_KEY, self.op)

    @classmethod
    def make(cls, op: str, inputs: Iterable[str], output: str, **attributes: Any) -> "Node":
        return cls(helper.make_node(op, list(inputs), [output], **attributes))

    @cached_property
    def metadata(self) -> dict[str, str]:
        return {entry.key: entry.value for entry in self.proto.metadata_props}

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return {attribute.name: helper.get_attribute_value(attribute) for attribute in self.proto.attribute}

    def edited(
        self, inputs: Iterable[str] | None = None, outputs: Iterable[str] | None = None, **attributes: Any
    ) -> "Node":
        """Give a copy with other inputs, outputs or attributes. An attribute given as None is removed."""
        proto = self._copy()
        if inputs is not None:
            proto.input[:] = list(inputs)
        if outputs is not None:
            proto.output[:] = list(outputs)
        if attributes:
            kept = [attribute for attribute in self.proto.attribute if attribute.name not in attributes]
            del proto.attribute[:]
            proto.attribute.extend(kept)
            given = {name: value for name, value in attributes.items() if value is not None}
            proto.attribute.extend(helper.make_attribute(name, value) for name, value in given.items())
        return Node(proto, self.label)

    def renamed(self, reads: Mapping[str, str], outputs: Mapping[str, str]) -> "Node":
        """Give the node with the values that it reads, in its subgraphs too, and its outputs renamed."""
        if not any(name in reads for name in self.reads) and not any(name in outputs for name in self.outputs):
            return self
        proto = self._copy()
        proto.output[:] = [outputs.get(name, name) for name in proto.output]
        _rename_reads(proto, {name: reads[name] for name in self.reads if name in reads})
        return Node(proto, self.label)

    def marked(self, key: str, value: str) -> "Node":
        """Give the node with this entry in its metadata, unless it has one under that key."""
        if key in self.metadata:
            return self
        proto = self._copy()
        proto.metadata_props.add(key=key, value=value)
        return Node(proto, self.label)

    def _copy(self) -> onnx.NodeProto:
        proto = onnx.NodeProto()
        proto.CopyFrom(self.proto)
        return proto


def label_of(proto: onnx.NodeProto) -> str:
    return proto.name or f"{proto.op_type}:{next(filter(None, proto.output), '')}"


@cache
def schema_of(op: str, domain: str, version: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op, version, domain)
    except onnx.defs.SchemaError:
        return None


def bodies(proto: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """Yield the node's own subgraphs."""
    for attribute in proto.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_nodes(protos: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield these nodes and those in their subgraphs, at any depth."""
    for proto in protos:
        yield proto
        for body in bodies(proto):
            yield from all_nodes(body.node)


def _rename_reads(proto: onnx.NodeProto, names: Mapping[str, str]) -> None:
    """Rename what a node reads, in its bodies too, but for the names that a body's own inputs hide."""
    proto.input[:] = [names.get(name, name) for name in proto.input]
    for body in bodies(proto):
        own = {value.name for value in (*body.input, *body.initializer)}
        for node in body.node:
            _rename_reads(node, {name: new for name, new in names.items() if name not in own})


def _captured(body: onnx.GraphProto) -> list[str]:
    """List the outer values that a subgraph reads."""
    own = {value.name for value in (*body.input, *body.initializer)}
    own.update(name for node in body.node for name in node.output)
    read = [name for node in body.node for name in Node(node).reads] + [value.name for value in body.output]
    return [name for name in read if name not in own]


class _Names(tuple[str, ...]):
    """A tuple with a fast `in`, since a perturbed or exposed graph has thousands of inputs or outputs."""

    @cached_property
    def _members(self) -> frozenset[str]:
        return frozenset(self)

    def __contains__(self, name: object) -> bool:
        return name in self._members


@dataclass(frozen=True, eq=False)
class Graph:
    """An ONNX graph or a fragment of one, with cached lookups of its structure."""

    nodes: tuple[Node, ...]
    """In an order that they can run in."""
    inputs: tuple[str, ...]
    """In a fragment, a name can be both an input and a node's output: readers then get the input, and
    the graph's output of that name is the node's. That is how one run replays many regions."""
    outputs: tuple[str, ...]
    constants: Mapping[str, Constant]
    """Initializers and the values of Constant nodes. A fragment shares its parent's, used or not."""
    opsets: Mapping[str, int]
    ir_version: int
    declared: Mapping[str, onnx.TypeProto] = field(default_factory=dict)
    """The types of the file's own inputs and outputs."""
    dtypes: Mapping[str, DType] = field(default_factory=dict)
    """Element types of inner values, as far as they can be inferred."""
    computes_in_float16: bool = False
    """Whether its runtime computes its float32 values in float16."""
    sums_in_float16: bool = False
    """Whether its runtime also keeps the running total of a float16 sum in float16."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "inputs", _Names(self.inputs))
        object.__setattr__(self, "outputs", _Names(self.outputs))

    @cached_property
    def producer(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs}

    @cached_property
    def readers(self) -> dict[str, list[Node]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for name in node.reads:
                readers[name].append(node)
        return dict(readers)

    @cached_property
    def position(self) -> dict[Node, int]:
        return {node: index for index, node in enumerate(self.nodes)}

    @cached_property
    def variable(self) -> frozenset[str]:
        """The values that depend on an input, if only on its shape."""
        reached = set(self.inputs)
        for node in self.nodes:
            # A module's `arange` takes Python numbers, so its link to a shape cannot be seen.
            if node.op in ops.RANDOM or node.op == "arange" or not reached.isdisjoint(node.reads):
                reached.update(node.outputs)
        return frozenset(reached)

    @cached_property
    def from_inputs(self) -> frozenset[str]:
        """The inputs, and the values that are computed from them."""
        return frozenset((*self.inputs, *(name for node in self.downstream(self.inputs) for name in node.outputs)))

    @cached_property
    def data(self) -> frozenset[str]:
        """The values that depend on what an input holds, or on positions in it."""
        reached = set(self.inputs)
        for node in self.nodes:
            is_source = node.op in ops.RANDOM or (node.op in ops.COUNTING and node.outputs[0] in self.variable)
            if is_source or (node.op not in ops.SHAPE_READERS and not reached.isdisjoint(node.reads)):
                reached.update(node.outputs)
        return frozenset(reached)

    @cached_property
    def used_constants(self) -> dict[str, Constant]:
        names = (*self.readers, *self.outputs)
        return {name: self.constants[name] for name in names if name in self.constants and name not in self.inputs}

    @cached_property
    def weight_bytes(self) -> int:
        return sum(constant.nbytes for constant in self.used_constants.values())

    @cached_property
    def inner_values(self) -> list[str]:
        """The values worth looking at: those that depend on an input, and that something uses."""
        used = self.readers.keys() | self.outputs
        return [name for name in self.producer if name in self.variable and name in used]

    def place_of(self, name: str) -> int:
        """Give the position of the node that makes a value; -1 for an input or a constant."""
        return self.position[self.producer[name]] if name in self.producer else -1

    def spec(self, name: str) -> Spec:
        return spec_of(self.declared[name]) if name in self.declared else Spec(self.dtypes.get(name))

    def schema(self, node: Node) -> onnx.defs.OpSchema | None:
        return schema_of(node.op, node.domain, self.opsets.get(node.domain, 1))

    def settings(self, node: Node) -> dict[str, Any]:
        """Give the node's attributes, with the defaults of those that it does not set."""
        schema = self.schema(node)
        defaults = [entry.default_value for entry in schema.attributes.values()] if schema else []
        return {entry.name: helper.get_attribute_value(entry) for entry in defaults if entry.type} | node.attributes

    def cut(self, outputs: Iterable[str], given: Container[str] = ()) -> "Graph":
        """Cut out the smallest fragment that computes `outputs`, where values in `given` are fed and not computed."""
        outputs = tuple(dict.fromkeys(outputs))
        nodes = {self.producer[name] for name in outputs if name in self.producer}
        fed = dict.fromkeys(name for name in outputs if name not in self.producer and name not in self.constants)
        waiting = sorted(nodes, key=self.position.__getitem__)
        while waiting:
            for name in waiting.pop().reads:
                if name in given or name in self.inputs:
                    fed[name] = None
                elif name in self.producer and self.producer[name] not in nodes:
                    nodes.add(self.producer[name])
                    waiting.append(self.producer[name])
        ordered = tuple(sorted(nodes, key=self.position.__getitem__))
        return replace(self, nodes=ordered, inputs=tuple(fed), outputs=outputs)

    def downstream(self, names: Iterable[str]) -> Iterator[Node]:
        """Yield the nodes that depend on any of `names`, in order. The walk goes only as far as the caller reads."""
        seen = {self.position[node] for name in names for node in self.readers.get(name, ())}
        queue = sorted(seen)
        while queue:
            node = self.nodes[heapq.heappop(queue)]
            yield node
            for name in node.outputs:
                for index in {self.position[reader] for reader in self.readers.get(name, ())} - seen:
                    seen.add(index)
                    heapq.heappush(queue, index)

    def following(self, name: str, most: int) -> list[str]:
        """List a value and those that depend on it, breadth first, until there are at least `most`.

        Each level is taken whole, however far off in the graph's order its nodes lie.
        """
        found, step = {name: None}, [name]
        while step and len(found) < most:
            readers = (node for value in step for node in self.readers.get(value, ()))
            step = list(dict.fromkeys(each for node in readers for each in node.outputs if each not in found))
            found |= dict.fromkeys(step)
        return list(found)

    def rebuilt(
        self, nodes: Iterable[Node], constants: Mapping[str, Constant] | None = None, inputs: Iterable[str] = ()
    ) -> "Graph":
        """Give this graph with other nodes, in any order, and any further constants and inputs. Dead nodes go."""
        all_inputs = (*self.inputs, *inputs)
        constants = {**self.constants, **constants} if constants else self.constants
        graph = replace(self, nodes=in_order(nodes, set(all_inputs)), constants=constants, inputs=all_inputs)
        return replace(graph, nodes=graph.cut(self.outputs).nodes)


def in_order(nodes: Iterable[Node], inputs: Container[str] = ()) -> tuple[Node, ...]:
    """Sort nodes topologically, keeping the given order where possible. Nodes on a cycle are left out."""
    listed = list(nodes)
    made = {name for node in listed for name in node.outputs if name not in inputs}
    missing = [{name for name in node.reads if name in made} for node in listed]
    waiting = defaultdict(list)
    for index, names in enumerate(missing):
        for name in names:
            waiting[name].append(index)
    ready = [index for index, names in enumerate(missing) if not names]
    ordered = []
    while ready:
        ordered.append(listed[heapq.heappop(ready)])
        for name in ordered[-1].outputs:
            for index in waiting.pop(name, ()):
                missing[index].discard(name)
                if not missing[index]:
                    heapq.heappush(ready, index)
    return tuple(ordered)


def dtype_of(code: int) -> DType | None:
    return helper.tensor_dtype_to_np_dtype(code) if code in helper.get_all_tensor_dtypes() else None


def spec_of(declared: onnx.TypeProto) -> Spec:
    """Convert an ONNX type to a `Spec`."""
    kind = (declared.WhichOneof("value") or "tensor_type").removesuffix("_type")
    if kind in ("sequence", "optional"):
        return replace(spec_of(getattr(declared, f"{kind}_type").elem_type), kind=kind)
    tensor = declared.tensor_type
    # Some exporters write -1 for a size that they do not know.
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    return Spec(dtype_of(tensor.elem_type), shape if tensor.HasField("shape") else None, kind)


def is_training(graph: Graph, node: Node) -> bool:
    """Say whether the node is a BatchNormalization or a Dropout that is always in training mode."""
    if node.op == "BatchNormalization":
        # Before opset 14 there is no attribute, and further outputs ask for training mode.
        return bool(node.attributes.get("training_mode", graph.opsets[""] < 14 and len(node.outputs) > 1))
    if node.op == "Dropout" and len(node.inputs) == 3 and node.inputs[2] in graph.constants:
        return bool(graph.constants[node.inputs[2]].array())
    return False


def random_nodes(graph: Graph) -> list[Node]:
    """Find the nodes that draw random numbers, in subgraphs too."""
    inner = [Node(proto) for node in graph.nodes for proto in list(all_nodes([node.proto]))[1:]]
    nodes = (*graph.nodes, *inner)
    return [node for node in nodes if node.op in ops.RANDOM or (node.op == "Dropout" and is_training(graph, node))]
