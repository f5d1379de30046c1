"""The requests that a PyTorch side answers."""

from __future__ import annotations

from contextlib import contextmanager, nullcontext
from typing import Any, Iterator

import torch
from torch.utils import _pytree as pytree

from onnxparity.errors import UsageError
from onnxparity.scripts import UsersCodeError
from onnxparity.sides.python.probe import Argument, called_with, named, parameters_of
from onnxparity.sides.pytorch.recorder import Recorder, definition_of
from onnxparity.sides.pytorch.state import preserved
from onnxparity.sides.pytorch.structure import leaves, to_array, to_tensor
from onnxparity.tensors.plain import array_of


def load_program(path: str) -> Any:
    try:
        return torch.export.load(path)
    except Exception as error:
        raise UsageError(f"it is not a program saved by torch.export.save: {error}") from error


class ModuleProbe:
    def __init__(self, program: Any) -> None:
        self._program: Any = program if isinstance(program, torch.export.ExportedProgram) else None
        self._module = program if self._program is None else _unflattened(program)

    def version(self) -> str:
        return f"torch {torch.__version__}"

    def describe(self) -> dict[str, Any]:
        modules = self._module.named_modules()
        described = {path: [_class_of(each), definition_of(each), self._is_training(each)] for path, each in modules}
        types = sorted({str(weight.dtype).rpartition(".")[2] for weight in self._module.parameters()})
        return {"parameters": self._parameters(), "modules": described, "types": types}

    def _is_training(self, module: torch.nn.Module) -> bool:
        return module.training and self._program is None  # a program's mode was fixed when it was exported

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
        known = dict((*self._module.named_parameters(), *self._module.named_buffers()))
        return {name: to_array(known[name]) for name in names}

    def run(
        self, calls: list[list[Argument]], evaluate: list[str], seed: int, fast_path: bool, record: str | None = None
    ) -> dict[str, Any]:
        """Make these calls in turn, from the module's first state, and answer for the last.

        The submodules in `evaluate` are put in eval mode. `record` is "operations", or "values" for those too.
        """
        with preserved(self._module, seed), nullcontext() if fast_path else _without_fast_path():
            for path in evaluate:
                self._module.get_submodule(path).training = False
            for arguments in calls[:-1]:
                self._call_module(arguments, None)
            recorder = Recorder(self._module, keep_values=record == "values") if record else None
            result = self._call_module(calls[-1], recorder)
            outputs = named(leaves(result))
            tensors = {name: leaf for name, leaf in outputs.items() if torch.is_tensor(leaf)}
            arrays = {name: to_array(leaf) if name in tensors else array_of(leaf) for name, leaf in outputs.items()}
            answer: dict[str, Any] = {"outputs": arrays}
            if recorder:
                answer["names"] = {name: recorder.name_output(leaf) for name, leaf in tensors.items()}
                answer.update((key, getattr(recorder, key)) for key in ("operations", "values", "returns", "called"))
            return answer

    def _call_module(self, arguments: list[Argument], recorder: Recorder | None) -> Any:
        values = []
        for name, path, value, is_tensor in arguments:
            values.append((path, self._tensor(value) if is_tensor else value))
            if recorder and is_tensor:
                recorder.name_input(name, values[-1][1])
        try:
            is_module = self._program is None
            args, kwargs = called_with(self._parameters(), values) if is_module else self._as_exported(values)
            with recorder.recording() if recorder else nullcontext():
                return self._module(*args, **kwargs)
        except (Exception, SystemExit) as error:
            raise UsersCodeError(error) from error

    def _as_exported(self, values: list[tuple[list[Any], Any]]) -> Any:
        """A program takes only the very containers that it was exported with."""
        order = [name for name, *_ in self._parameters()]
        flat = [value for _, value in sorted(values, key=lambda item: order.index(item[0][0]))]
        return pytree.tree_unflatten(flat, self._program.call_spec.in_spec)

    def _tensor(self, array: Any) -> torch.Tensor:
        tensor = to_tensor(array)
        weights = [weight for weight in self._module.parameters() if weight.is_floating_point()]
        # The other side may take its floats in another type, and JSON has only one.
        if tensor.is_floating_point() and weights and tensor.dtype not in {weight.dtype for weight in weights}:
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
    return str(getattr(module, "_ty", None) or type(module).__name__).rpartition(".")[2]
