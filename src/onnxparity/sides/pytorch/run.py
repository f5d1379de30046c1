"""A module's run as a graph of PyTorch operations, so that it can be aligned with an ONNX graph like any other."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onnx import helper

from onnxparity.graph.model import Graph
from onnxparity.graph.node import Node
from onnxparity.sides.pytorch.side import ModuleSide
from onnxparity.sides.run import TracedRun
from onnxparity.sides.trace import Trace

_WEIGHT = "weight:"


@dataclass(frozen=True, eq=False)
class Operation:
    index: int
    name: str
    module: str
    source: str | None
    reads: list[str]
    outputs: list[str]
    shapes: list[list[int]]
    numbers: Sequence[float] = ()
    """Its arguments that are Python numbers."""
    readout: str | None = None
    """What it handed to Python, for an operation such as `item` or `bool`."""

    @property
    def weights(self) -> list[str]:
        return [name.removeprefix(_WEIGHT) for name in self.reads if name.startswith(_WEIGHT)]


class ModuleRun(TracedRun):
    side: ModuleSide

    @cached_property
    def _recording(self) -> dict[str, Any]:
        return self.side.record(self.feeds, "values")

    @cached_property
    def _outline(self) -> dict[str, Any]:
        """A recording without the values, unless they have been recorded anyway."""
        return vars(self).get("_recording") or self.side.record(self.feeds, "operations")

    @cached_property
    def operations(self) -> list[Operation]:
        return [Operation(index, **entry) for index, entry in enumerate(self._outline["operations"])]

    @property
    def modules_called(self) -> list[str]:
        return self._outline["called"]

    @cached_property
    def value_names(self) -> dict[str, str]:
        recorded = self._recording["names"]
        return {name: recorded[own] for name, own in self.names.items() if own in recorded}

    @cached_property
    def trace(self) -> Trace:
        return Trace(self._recording["values"])

    @cached_property
    def graph(self) -> Graph:
        dtypes = {name: value.dtype for name, value in self.trace.values.items()}
        nodes = tuple(
            Node(helper.make_node(each.name, each.reads, each.outputs, str(each.index), domain="torch"))
            for each in self.operations
            if each.outputs
        )
        outputs = tuple(self.value_names.values())
        return Graph(nodes, tuple(self.feeds), outputs, {}, {}, 0, dtypes=dtypes).cut(outputs)

    def operation_of(self, node: Node) -> Operation:
        return self.operations[int(node.label)]

    def modules_returning(self, name: str) -> list[str]:
        """Innermost first."""
        return self._recording["returns"].get(name, [])
