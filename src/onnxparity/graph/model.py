"""A graph that is never changed. Cutting or editing one gives another, which shares its nodes and weights."""

import heapq
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import onnx
from onnx import helper

from onnxparity.graph import ops
from onnxparity.graph.constant import Constant
from onnxparity.graph.node import Node, schema_of
from onnxparity.tensors.values import DType, Spec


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
