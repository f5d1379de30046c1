"""The requests that a PyTorch side answers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils import parametrize
from torch.utils import _pytree as pytree

from onnxparity.errors import UsageError
from onnxparity.formats.function import Argument, called_with, named, parameters_of
from onnxparity.formats.pytorch.draws import FixedDraws
from onnxparity.formats.pytorch.exporting import export_flat
from onnxparity.formats.pytorch.recorder import Recorder, definition_of
from onnxparity.formats.pytorch.state import is_training, preserved
from onnxparity.formats.pytorch.torchscript import named_tensors
from onnxparity.scripts import UsersCodeError
from onnxparity.tensors.plain import array_of
from onnxparity.workers.in_torch import leaves, to_array, to_tensor

_RECORDED = ("operations", "values", "returns", "called", "quantized")


def load_program(path: str) -> Any:
    is_exported = path.endswith(".pt2")
    try:
        return torch.export.load(path) if is_exported else torch.jit.load(path, map_location="cpu")
    except Exception as error:
        if is_exported:
            raise UsageError(f"it is not a program saved by torch.export.save: {error}") from error
        hint = "For a checkpoint, write a function that builds the module and loads it, and name that as model.py:build"
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"it does not load as TorchScript ({reason}). {hint}") from error


class ModuleProbe:
    def __init__(self, program: Any) -> None:
        self._program: Any = program if isinstance(program, torch.export.ExportedProgram) else None
        self._module = program if self._program is None else _unflattened(program)
        self._signature = self._parameters()

    def version(self) -> str:
        return f"torch {torch.__version__}"

    def describe(self) -> dict[str, Any]:
        modules = self._module.named_modules()
        described = {path: [_class_of(each), definition_of(each), self._is_training(each)] for path, each in modules}
        types = sorted({str(weight.dtype).rpartition(".")[2] for weight in self._module.parameters()})
        return {"parameters": self._signature, "modules": described, "types": types}

    def _is_training(self, module: torch.nn.Module) -> bool:
        return is_training(module) and self._program is None  # a program's mode was fixed when it was exported

    def _parameters(self) -> list[list[Any]]:
        """Each one's name, its kind, whether it is required, and what it takes."""
        if self._program is not None:
            args, kwargs = self._layout()
            numbered = [f"arg{index}" for index in range(len(args))]
            names = self._program.module_call_graph[0].signature.forward_arg_names or numbered
            return [[name, "POSITIONAL_OR_KEYWORD", True, "tensors"] for name in dict.fromkeys([*names, *kwargs])]
        if isinstance(self._module, torch.jit.ScriptModule):
            arguments = self._module._c._get_method("forward").schema.arguments[1:]
            return [[each.name, "POSITIONAL_OR_KEYWORD", not each.has_default_value(), "tensors"] for each in arguments]
        return parameters_of(self._module.forward)

    def _layout(self) -> Any:
        spec = self._program.call_spec.in_spec
        return pytree.tree_unflatten(list(range(spec.num_leaves)), spec)

    def weights(self, names: list[str]) -> dict[str, Any]:
        known = dict(named_tensors(self._module))
        return {name: to_array(known[name]) for name in names}

    def run(
        self,
        calls: list[list[Argument]],
        conditions: dict[str, Any],
        records: bool = False,
        values_in: str | None = None,
    ) -> dict[str, Any]:
        """Make these calls in turn, from the module's first state, and answer for the last.

        `conditions` are the fields of `Conditions`. A call that `records` gives its operations, and
        writes their values to the file `values_in`, if there is one.
        """
        with self._under(conditions), Path(values_in).open("wb") if values_in else nullcontext() as file:
            for arguments in calls[:-1]:
                self._call_module(self._values(arguments, None))
            recorder = Recorder(self._module, file) if records else None
            values = self._values(calls[-1], recorder)
            draws = FixedDraws(conditions["draws"]) if conditions["draws"] else None
            with draws or nullcontext():
                outputs = named(leaves(self._call_module(values, recorder)))
            tensors = {name: leaf for name, leaf in outputs.items() if torch.is_tensor(leaf)}
            arrays = {name: to_array(leaf) if name in tensors else array_of(leaf) for name, leaf in outputs.items()}
            answer: dict[str, Any] = {"outputs": arrays, "draws": draws.count if draws else 0}
            if recorder:
                answer["names"] = {name: recorder.name_output(leaf) for name, leaf in tensors.items()}
                answer.update((key, getattr(recorder, key)) for key in _RECORDED)
            return answer

    def export(self, arguments: list[Argument], conditions: dict[str, Any], **settings: Any) -> None:
        """Export the module with these arguments as its example. `settings` are those of `export_flat`."""
        with self._under(conditions):
            values = self._values(arguments, None)
            places = {name: place for place, (name, *_) in enumerate(arguments)}
            places = {name: places[name] for name in settings["inputs"]}

            def call(*tensors: Any) -> Any:
                given = dict(zip(places.values(), tensors))
                return self._call_module([(path, given.get(at, value)) for at, (path, value) in enumerate(values)])

            export_flat(self._module, call, [values[place][1] for place in places.values()], **settings)

    @contextmanager
    def _under(self, conditions: dict[str, Any]) -> Iterator[None]:
        fast_path = nullcontext() if conditions["fast_path"] else _without_fast_path()
        with preserved(self._module, conditions["seed"]), fast_path:
            for path in conditions["evaluate"]:
                self._module.get_submodule(path).training = False
            yield

    def _values(self, arguments: list[Argument], recorder: Recorder | None) -> list[tuple[list[Any], Any]]:
        values = []
        weights = [weight for weight in self._module.parameters() if weight.is_floating_point()]
        for name, path, value, is_tensor in arguments:
            values.append((path, _as_argument(value, weights) if is_tensor else value))
            if recorder and is_tensor:
                recorder.name_input(name, values[-1][1])
        return values

    def _call_module(self, values: list[tuple[list[Any], Any]], recorder: Recorder | None = None) -> Any:
        try:
            call = self._prepared(values)
            with recorder.recording() if recorder else nullcontext():
                return call()
        except (Exception, SystemExit) as error:
            raise UsersCodeError(error) from error

    def _prepared(self, values: list[tuple[list[Any], Any]]) -> Callable[[], Any]:
        """Make the call's arguments, which is no part of what is recorded."""
        args, kwargs = called_with(self._signature, values) if self._program is None else self._as_exported(values)
        return partial(self._module, *args, **kwargs)

    def _as_exported(self, values: list[tuple[list[Any], Any]]) -> Any:
        """A program takes only the very containers that it was exported with."""
        order = [name for name, *_ in self._signature]
        flat = [value for _, value in sorted(values, key=lambda item: order.index(item[0][0]))]
        return pytree.tree_unflatten(flat, self._program.call_spec.in_spec)


def _as_argument(array: Any, weights: list[torch.Tensor]) -> torch.Tensor:
    tensor = to_tensor(array)
    # The other side may take its floats in another type, and JSON has only one.
    if tensor.is_floating_point() and weights and not any(weight.dtype == tensor.dtype for weight in weights):
        tensor = tensor.to(weights[0].dtype)
    return tensor.to(weights[0].device) if weights else tensor


@contextmanager
def _without_fast_path() -> Iterator[None]:
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _unflattened(program: Any) -> torch.nn.Module:
    """With its submodules back, so that findings can name them."""
    try:
        return torch.export.unflatten(program)
    except Exception:
        return program.module()


def _class_of(module: torch.nn.Module) -> str:
    name = module.original_name if isinstance(module, torch.jit.ScriptModule) else getattr(module, "_ty", None)
    return str(name or parametrize.type_before_parametrizations(module).__name__).rpartition(".")[2]
