"""What a graph does with its inputs, which decides the values that make sense for them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from onnxparity.graph import Constant, Graph, ops
from onnxparity.graph.load import graph_from
from onnxparity.graph.node import Node, bodies
from onnxparity.scenarios.calibrated import CalibratedRange, calibrated_ranges
from onnxparity.scenarios.keys import Columns, Keys, listed_keys, listed_thresholds
from onnxparity.tensors.values import Array


@dataclass
class Roles:
    """What the sides' graphs tell about the values that each input may take."""

    index_limits: dict[str, int] = field(default_factory=dict)
    """For an input that indexes a table, the number of rows that it may reach."""
    channels: dict[str, int] = field(default_factory=dict)
    """For an input that a Conv reads, the channels that its weights expect."""

    tables: dict[str, list[Constant]] = field(default_factory=dict)
    """For an input that looks up rows, the tables of both sides."""
    has_branches: bool = False
    calibrated: dict[str, CalibratedRange] = field(default_factory=dict)
    """For an input that is quantized with a fixed scale, the range that all its quantizers hold."""
    keys: dict[str, dict[Columns, Keys]] = field(default_factory=dict)
    """For an input that is looked up among keys or categories, those of both sides."""
    thresholds: dict[str, dict[int, Array]] = field(default_factory=dict)
    """For an input that trees read as it is, the thresholds of each column."""
    head_size: int | None = None
    """That of a GroupQueryAttention, whose cache may not declare it."""
    graphs: int = 0
    """How many graphs were learned from."""

    def learn(self, graph: Graph, names: dict[str, str], *, thresholds: bool = False) -> None:
        """Add what one graph does with its inputs. `names` maps the names used here to the graph's own."""
        self.has_branches |= any(node.op == "If" for node in graph.nodes)
        attention = next((node for node in graph.nodes if node.op == "GroupQueryAttention"), None)
        self.head_size = self.head_size or (_head_size(graph, attention) if attention else None)
        for name, columns, listed, closed in listed_keys(graph, names):
            keys = self.keys.setdefault(name, {}).setdefault(columns, Keys())
            keys.closed |= closed
            for key, meaning in listed.items():
                keys.sides.setdefault(self.graphs, {}).setdefault(key, set()).add(meaning)
        self.graphs += 1
        for name, column, found_there in listed_thresholds(graph, names) if thresholds else ():
            self.thresholds.setdefault(name, {})[column] = found_there
        for name, own in names.items():
            for found in calibrated_ranges(graph, own):
                self.calibrated[name] = self.calibrated.get(name, found).narrowed_by(found)
            for node, slot, owner in _uses(graph, own):
                if node.op == "Conv" and slot == 0 and (weights := _shape_of(owner, node.inputs[1])):
                    self.channels[name] = weights[1] * node.attributes.get("group", 1)
                elif limit := _rows_indexed(owner, node, slot):
                    self.index_limits[name] = min(limit, self.index_limits.get(name, limit))
                    if node.op == "Gather" and node.inputs[0] in owner.constants and not node.attributes.get("axis"):
                        self.tables.setdefault(name, []).append(owner.constants[node.inputs[0]])

    def changed_rows(self, name: str) -> Array:
        """Find the rows in which the sides' tables differ. Random indices would miss a few among thousands."""
        tables = self.tables.get(name, [])
        if len(tables) != 2 or (tables[0].shape, tables[0].dtype) != (tables[1].shape, tables[1].dtype):
            return np.empty(0, np.int64)
        differs = tables[0].array() != tables[1].array()
        return np.flatnonzero(differs.reshape(len(differs), -1).any(axis=1))


def _head_size(graph: Graph, attention: Node) -> int | None:
    """Divide the width of the layer that makes the queries, perhaps with the keys and values, among the heads."""
    heads = attention.attributes["num_heads"] + 2 * attention.attributes["kv_num_heads"] * (not attention.inputs[1])
    for node in reversed(graph.cut(attention.inputs[:1]).nodes):
        if node.op in ("MatMul", "MatMulNBits") and (shape := _shape_of(graph, node.inputs[1])):
            return node.attributes.get("N", shape[-1]) // heads
    return None


def _uses(graph: Graph, name: str) -> Iterator[tuple[Node, int, Graph]]:
    """Yield the nodes that read an input's elements, even rearranged or cast, each with its slot and its graph."""
    copies, waiting = {name}, [name]
    while waiting:
        value = waiting.pop()
        for node in graph.readers.get(value, ()):
            for body in bodies(node.proto):
                yield from _uses(graph_from(body, graph), value)
            for slot in (slot for slot, read in enumerate(node.inputs) if read == value):
                yield node, slot, graph
                moves = node.op in ops.REARRANGING and (slot == 0 or node.op in ("Concat", "Where"))
                if moves or node.op == "Cast":
                    waiting += set(node.outputs) - copies
                    copies.update(node.outputs)


def _rows_indexed(graph: Graph, node: Node, slot: int) -> int | None:
    if node.op == "EmbedLayerNormalization" and slot < 2:
        table, axis = node.inputs[2 + 2 * slot], 0
    elif node.op in ("Gather", "GatherElements", "GatherBlockQuantized", "ScatterElements") and slot == 1:
        table, axis = node.inputs[0], node.attributes.get("axis", 0)
    else:
        return None
    shape = _shape_of(graph, table)
    return shape[axis] if shape and -len(shape) <= axis < len(shape) else None


def _shape_of(graph: Graph, name: str) -> tuple[int, ...] | None:
    while (node := graph.producer.get(name)) and node.op in ("Cast", "Identity", "DequantizeLinear"):
        name = node.inputs[0]
    if name in graph.constants:
        return graph.constants[name].shape
    declared = graph.spec(name).shape
    return tuple(dim if isinstance(dim, int) else 0 for dim in declared) if declared else None
