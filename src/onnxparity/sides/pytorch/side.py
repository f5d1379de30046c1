"""A PyTorch module as a side: a function that can also be traced, seeded, and put back into its first state."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxparity.sides.base import Call, Run
from onnxparity.sides.python.side import Connection, FunctionSide, Origin
from onnxparity.sides.pytorch.run import ModuleRun
from onnxparity.sides.wire import stored_array
from onnxparity.sides.workspace import Metered
from onnxparity.tensors.values import Array, Values, same_bits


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


class ModuleSide(FunctionSide):
    """Every run starts from the module's first state, so that runs can be compared."""

    noun, widest_input = "module", 4

    def __init__(self, name: str, connection: Connection, description: dict[str, Any], origin: Origin | None) -> None:
        super().__init__(name, connection, description, origin)
        self.conditions = Conditions()
        self.submodules = {path: Submodule(*entry) for path, entry in description["modules"].items()}
        self.narrow = next((np.dtype(name) for name in ("bfloat16", "float16") if name in description["types"]), None)

    def run_class(self) -> type[Run]:
        return ModuleRun

    def after(self, earlier: Values) -> "ModuleSide":
        return self.under(earlier_calls=(earlier,))

    def reseeded(self) -> "ModuleSide":
        return self.under(seed=self.conditions.seed + 1)

    def also_given(self, feeds: Values) -> "ModuleSide | None":
        return self.under(added=feeds) if feeds.keys() <= {each.name for each in self._parameters} else None

    def under(self, **changes: Any) -> "ModuleSide":
        other = copy.copy(self)
        other.conditions = replace(self.conditions, **changes)
        return other

    def _call(self, feeds: Values) -> Values:
        return self._answer(feeds)["outputs"]

    def with_draws(self, draws: Sequence[Sequence[Array]], feeds: Values) -> "ModuleSide | None":
        side = self.under(draws=draws)
        answer, other = (each._answer(feeds) for each in (side, side.reseeded()))
        outputs = answer["outputs"]
        is_fixed = all(same_bits(array, other["outputs"][name]) for name, array in outputs.items())
        return side if is_fixed and answer["draws"] == len(draws) else None

    def record(self, feeds: Values, *, with_values: bool) -> dict[str, Any]:
        """Call the module, and get its operations. Their values come in a mapped file, within the memory budget."""
        if not with_values:
            return self._answer(feeds, records=True)
        workspace = self._connection.workspace
        answer = self._answer(feeds, records=True, values_in=str(path := workspace.new_path(".values")))
        data = workspace.mappings.own(path)
        values = {name: stored_array(data, *place) for name, place in answer["values"].items()}
        return answer | {"values": Metered(values, workspace.mappings)}

    def _answer(self, feeds: Values, **recording: object) -> dict[str, Any]:
        calls = [self._passed(each) for each in (*self.conditions.earlier_calls, feeds)]
        answer = self._connection.call("run", calls=calls, conditions=self._conditions(), **recording)
        return answer | {key: self._renamed(answer[key]) for key in answer.keys() & {"outputs", "names"}}

    def export(self, feeds: Values, **settings: Any) -> None:
        """Export the module with these feeds as its example. Raises `RunError` if the exporter fails."""
        self._connection.call("export", arguments=self._passed(feeds), conditions=self._conditions(), **settings)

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
        return self._connection.call("weights", names=names)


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
