"""One node of a graph, as the user's file has it."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from typing import Any

import onnx
from onnx import helper

LABEL_KEY = "onnxparity.label"
FUNCTION_KEY = "onnxparity.function"
DRAW_KEY = "onnxparity.draws"
"""On the nodes that stand in for a random one: its operator."""
FILE_KEY = "onnxparity.file"
"""In a graph that is put together from several files: the one that a node is from."""
BITS_KEY = "onnxparity.bits"
"""On a quantized operator of a file that is not ONNX: the width of its integers."""
OWN_KEYS = (LABEL_KEY, FUNCTION_KEY, DRAW_KEY, FILE_KEY)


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
        return self.metadata.get(DRAW_KEY, self.op)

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
