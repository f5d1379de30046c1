"""A PyTorch module as a side: a function that can also be seeded, put back into its first state, and traced.

Its trace is a graph of PyTorch operations, so that it can be aligned with an ONNX graph like any other.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from onnx import helper

from onnxparity.graph import Graph, Node
from onnxparity.once import once
from onnxparity.sides.engine import Trace
from onnxparity.sides.parts import Call, Program, Source, StatedPrecision, Weight
from onnxparity.sides.python.side import Connection, FunctionSide, Origin
from onnxparity.sides.side import Run, TracedRun
from onnxparity.sides.workspace import Metered
from onnxparity.tensors.values import Array, Values, holds_floats, same_bits, widened
from onnxparity.workers.wire import stored_array

_WEIGHT = "weight:"
_SPOKEN = {"__getitem__": "indexing", "__setitem__": "assignment by index", "_convolution": "convolution"}
Own = dict[Node, dict[str, Array]]
"""For each operation, the float parameters and buffers that it reads, in the order of its arguments."""


@dataclass(frozen=True)
class Submodule:
    class_name: str
    definition: str | None
    is_training: bool


@dataclass(frozen=True)
class Conditions:
    """How a run departs from the module as it was given."""

    evaluate: tuple[str, ...] = ()
    """The submodules to put in eval mode."""
    earlier_calls: tuple[Values, ...] = ()
    seed: int = 0
    fast_path: bool = True
    """Whether PyTorch's transformer layers may take their fused inference path."""
    draws: Sequence[Sequence[Array]] = ()
    """For each random operation in turn, the normal and the uniform numbers that it gives."""
    omitted: tuple[str, ...] = ()
    """The inputs that the module is called without."""
    added: Values = field(default_factory=dict)
    """Keyword arguments that it gets beside its inputs."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ModuleSide(FunctionSide):
    """Every run starts from the module's first state, so that runs can be compared."""

    noun: ClassVar[str] = "module"

    conditions: Conditions = field(default_factory=Conditions)
    submodules: dict[str, Submodule] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, connection: Connection, description: dict[str, Any], origin: Origin | None) -> Self:
        narrow = next((np.dtype(each) for each in ("bfloat16", "float16") if each in description["types"]), None)
        return replace(
            super().of(name, connection, description, origin),
            precision=StatedPrecision(narrow),
            program=Program(widest_float=4),
            submodules={path: Submodule(*entry) for path, entry in description["modules"].items()},
        )

    def run_class(self) -> type[Run]:
        return ModuleRun

    def after(self, earlier: Values) -> "ModuleSide":
        return self.under(earlier_calls=(earlier,))

    def reseeded(self) -> "ModuleSide":
        return self.under(seed=self.conditions.seed + 1)

    def also_given(self, feeds: Values) -> "ModuleSide | None":
        takes_them = feeds.keys() <= {each.name for each in self.parameters}
        return self.under(added=self.conditions.added | feeds) if takes_them else None

    def under(self, **changes: Any) -> "ModuleSide":
        return replace(self, conditions=replace(self.conditions, **changes))

    def _call(self, feeds: Values) -> Values:
        return self._answer(feeds)["outputs"]

    def with_draws(self, draws: Sequence[Sequence[Array]], feeds: Values) -> "ModuleSide | None":
        side = self.under(draws=draws)
        answer, other = (each._answer(feeds) for each in (side, side.reseeded()))
        outputs = answer["outputs"]
        is_repeatable = all(same_bits(array, other["outputs"][name]) for name, array in outputs.items())
        return side if is_repeatable and answer["draws"] == len(draws) else None

    def record(self, feeds: Values, *, with_values: bool) -> dict[str, Any]:
        """Call the module, and get its operations. Their values come in a mapped file, within the memory budget."""
        if not with_values:
            return self._answer(feeds, records=True)
        workspace = self.connection.workspace
        answer = self._answer(feeds, records=True, values_in=str(path := workspace.new_path(".values")))
        data = workspace.mappings.own(path)
        values = {name: stored_array(data, *place) for name, place in answer["values"].items()}
        return answer | {"values": Metered(values, workspace.mappings)}

    def _answer(self, feeds: Values, **recording: object) -> dict[str, Any]:
        calls = [self._passed(each) for each in (*self.conditions.earlier_calls, feeds)]
        answer = self.connection.call("run", calls=calls, conditions=self._conditions(), **recording)
        return answer | {key: self._renamed(answer[key]) for key in answer.keys() & {"outputs", "names"}}

    def export(self, feeds: Values, **settings: Any) -> None:
        """Export the module with these feeds as its example. Raises `RunError` if the exporter fails."""
        self.connection.call("export", arguments=self._passed(feeds), conditions=self._conditions(), **settings)

    def _passed(self, feeds: Values) -> list[list[Any]]:
        added = [[name, [name], value, True] for name, value in self.conditions.added.items()]
        return [each for each in self._arguments(feeds) if each[0] not in self.conditions.omitted] + added

    def _conditions(self) -> dict[str, Any]:
        own = self.conditions
        draws = [list(pools) for pools in own.draws]
        return {"evaluate": list(own.evaluate), "seed": own.seed, "fast_path": own.fast_path, "draws": draws}

    def script(self, run: Run, output: str, text_of: Callable[[Values], str]) -> Call | None:
        if self.conditions.draws:  # a script would draw other numbers
            return None
        return self._script(_MODULE, ", ".join(map(text_of, (*self.conditions.earlier_calls, run.feeds))), output)

    def weights(self, names: list[str]) -> Values:
        return self.connection.call("weights", names=names)


_MODULE = """\
import runpy

import torch


def leaves(value):
    if isinstance(value, (torch.Tensor, bool, int, float)):
        return [torch.as_tensor(value)]
    items = value.values() if hasattr(value, "values") else value if hasattr(value, "__iter__") else ()
    return [leaf for item in items for leaf in leaves(item)]

{build}
with torch.no_grad():
    for feeds in [{calls}]:
        given = {{name: torch.from_numpy(array.copy()) for name, array in feeds.items()}}
        output = leaves(module({arguments}))[{output}]
result = (output.float() if output.dtype == torch.bfloat16 else output).cpu().numpy()"""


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

    side: ModuleSide

    def as_traced(self, other: Run) -> "ModuleTrace | None":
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


def exportable_weights(run: ModuleTrace, piece: Graph) -> list[Weight]:
    """List a piece's weights in the forms that exporters store them in: plain, computed, folded, joined or split.

    A form that the export does not have finds no partner.
    """
    own = {node: _read_by(run, node) for node in piece.nodes}
    plain = [Weight(name, node, array) for node, arrays in own.items() for name, array in arrays.items()]
    return [*plain, *_computed(run, piece, own), *_folded(run, piece, own), *_joined(run, piece), *_split(plain)]


def _read_by(run: ModuleTrace, node: Node) -> dict[str, Array]:
    names = run.operation_of(node).weights
    arrays = run.side.weights(names) if names else {}
    return {name: widened(array) for name, array in arrays.items() if holds_floats(array)}


def _computed(run: ModuleTrace, piece: Graph, own: Own) -> Iterator[Weight]:
    """Yield what the module makes from weights alone and then applies to its data, as with `weight_norm`."""
    data = run.graph.data
    for reader in (node for node in piece.nodes if node.outputs[0] in data):
        for name in (name for name in reader.reads if name in piece.producer and name not in data):
            sources = [weight for node in piece.cut([name]).nodes for weight in own[node]]
            if sources and holds_floats(value := run.values.get(name)):
                yield Weight(" with ".join(sources), reader, value)


def _folded(run: ModuleTrace, piece: Graph, own: Own) -> Iterator[Weight]:
    """Yield each layer's weight and bias with the batch normalization after it folded in."""
    for norm in (node for node in own if node.op == "batch_norm"):
        layer = piece.producer.get(norm.reads[0])
        parts = {name.rpartition(".")[2]: array for name, array in own[norm].items()}
        if not (layer and own[layer] and {"running_mean", "running_var"} <= parts.keys()):
            continue
        # The momentum, which comes before it, is the only other float among the arguments.
        epsilon = next((each for each in reversed(run.operation_of(norm).numbers) if isinstance(each, float)), 0)
        scale = parts.get("weight", 1) / np.sqrt(parts["running_var"] + epsilon)
        (name, kernel), *others = own[layer].items()
        bias = others[0][1] if others else np.zeros_like(scale)
        axis = 1 if "transpose" in layer.op else 0
        if kernel.shape[axis : axis + 1] == bias.shape == scale.shape:
            along_axis = scale.reshape(-1, *[1] * (kernel.ndim - 1 - axis))
            where = run.operation_of(norm).module
            yield Weight(f"{name} with {where}", layer, kernel * along_axis)
            yield Weight(f"the bias of {where}", layer, (bias - parts["running_mean"]) * scale + parts.get("bias", 0))


def _joined(run: ModuleTrace, piece: Graph) -> Iterator[Weight]:
    """Yield the weights, and the biases, of the linear layers that read one value, as a fused QKV product has them.

    The piece may have only one of those layers, where the graph's piece cuts its part out of the fused result.
    """
    for source, reader in {node.reads[0]: node for node in piece.nodes if node.op == "linear"}.items():
        layers = [node for node in run.graph.readers[source] if node.op == "linear"]
        if len(layers) == 1:
            continue
        arrays = {name: array for node in layers for name, array in _read_by(run, node).items()}
        for rank in (2, 1):
            parts = {name: array for name, array in arrays.items() if array.ndim == rank}
            if len(parts) > 1 and len({array.shape[1:] for array in parts.values()}) == 1:
                yield Weight(" with ".join(parts), reader, np.concatenate(list(parts.values())))


def _split(weights: list[Weight]) -> Iterator[Weight]:
    """Yield the parts of the one projection that `MultiheadAttention` keeps for its queries, keys and values."""
    for weight in (each for each in weights if each.name.endswith(("in_proj_weight", "in_proj_bias"))):
        third = len(weight.array) // 3
        # The keys and values stay together where they are made from one input.
        for start, end in ((0, third), (third, 2 * third), (2 * third, 3 * third), (third, 3 * third)):
            yield Weight(f"{weight.name}[{start}:{end}]", weight.reader, weight.array[start:end])
