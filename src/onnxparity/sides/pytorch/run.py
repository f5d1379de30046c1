"""A module's run as a graph of PyTorch operations, so that it can be aligned with an ONNX graph like any other."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx import helper

from onnxparity.graph import Graph, Node
from onnxparity.once import once
from onnxparity.sides.base import Run, Source, Trace, TracedRun, Weight
from onnxparity.sides.pytorch.weights import exportable_weights

if TYPE_CHECKING:
    from onnxparity.localize.region import Region
    from onnxparity.sides.pytorch.causes.blame import Blame
    from onnxparity.sides.pytorch.side import ModuleSide

_WEIGHT = "weight:"
_SPOKEN = {"__getitem__": "indexing", "__setitem__": "assignment by index", "_convolution": "convolution"}


@dataclass(frozen=True, eq=False)
class Operation:
    """One PyTorch operation in a recorded call."""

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

    @property
    def stored(self) -> list[str]:
        """The parameters, buffers and tensor attributes that it reads."""
        return [self.name.removeprefix("stored ")] if self.name.startswith("stored ") else self.weights

    @property
    def spoken(self) -> str:
        """Its name as the module's author would know it."""
        return _SPOKEN.get(self.name) or (self.name.strip("_") if self.name.startswith("__") else self.name)


class Outline:
    """What one call of a module did, without its values."""

    def __init__(self, recording: dict[str, Any]) -> None:
        self.operations = [Operation(index, **entry) for index, entry in enumerate(recording["operations"])]
        self.modules_called: dict[str, list[str]] = recording["called"]
        """Each with the values that it was given."""


class ModuleRun(Run):
    """A module's answer to one sample. The module can be called again, to record it or under other conditions."""

    side: "ModuleSide"

    def traced(self, other: Run) -> "ModuleTrace | None":
        return None if self.failure else self.record()

    @once
    def record(self) -> "ModuleTrace":
        """Call the module again, and keep each operation and its result. Raises `RunError` if that fails."""
        return ModuleTrace(self, self.side.record(self.feeds, with_values=True))

    @once
    def outline(self) -> Outline:
        """Call the module again, and keep only its operations."""
        return Outline(self.side.record(self.feeds, with_values=False))

    def under(self, **conditions: Any) -> "ModuleRun":
        """Run the module on the same sample under other conditions."""
        run = self.rerun(side=self.side.under(**conditions))
        assert isinstance(run, ModuleRun)
        return run

    def source_in(self, module: str, line: str | None = None) -> Source:
        """Give the source of a line in a submodule, by default that of its definition."""
        submodule = self.side.submodules[module]
        line = line or submodule.definition
        return Source(module, submodule.class_name, line and line.removeprefix(f"{Path.cwd()}{os.sep}"))


def module_runs(runs: Iterable[Run | None]) -> list[ModuleRun]:
    return [run for run in runs if isinstance(run, ModuleRun)]


class ModuleTrace(ModuleRun, TracedRun, Outline):
    """A module's run with all its operations and their values."""

    def __init__(self, run: ModuleRun, recording: dict[str, Any]) -> None:
        Run.__init__(self, run.role, run.side, run.sample, run.inputs, run.names, run.feeds, run.outcome)
        Outline.__init__(self, recording)
        self._recording = recording
        self.values = recording["values"]
        self.quantized_values = frozenset(recording["quantized"])
        self.blames: dict[Region, Blame] = {}

    def unfused_trace(self) -> Trace:
        return Trace(self.values)

    @cached_property
    def value_names(self) -> dict[str, str]:
        recorded = self._recording["names"]
        return {name: recorded[own] for name, own in self.names.items() if own in recorded}

    @cached_property
    def graph(self) -> Graph:
        dtypes = {name: value.dtype for name, value in self.values.items()}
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
        """List the submodules that return a value, innermost first."""
        return self._recording["returns"].get(name, [])

    def source_of(self, node: Node) -> Source:
        return self.source_in(self.operation_of(node).module, self.operation_of(node).source)

    def numbers_in(self, piece: Graph) -> list[float]:
        return [number for node in piece.nodes for number in self.operation_of(node).numbers]

    def weights_of(self, piece: Graph) -> list[Weight]:
        return exportable_weights(self, piece)

    def source_at_fault(self, region: "Region") -> Source:
        from onnxparity.sides.pytorch.causes.blame import blame  # which stands on the layers above the sides

        return blame(region, self).source_in(self)
