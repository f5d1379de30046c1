"""One call of a module as a list of PyTorch operations, each with its values, its submodule and its line of source."""

from __future__ import annotations

import inspect
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from onnxparity.formats.pytorch.torchscript import instrumented, named_tensors
from onnxparity.workers.in_torch import leaves, to_array
from onnxparity.workers.wire import append_array

# These hand a tensor's content to Python, where a tracer cannot follow it.
_READOUTS = {
    "__array__",
    "__bool__",
    "__float__",
    "__index__",
    "__int__",
    "allclose",
    "equal",
    "item",
    "numpy",
    "tolist",
}
_NOT_SOURCE = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}", "<")
_IN_TORCH = re.compile(r"-packages[/\\]torch[/\\]|^code/__torch__")
"""PyTorch's own files in any environment, and the code that a TorchScript file holds."""


class _Scope(NamedTuple):
    """A submodule that is running."""

    path: str
    inputs: list[str]
    line: str | None = None
    """Where TorchScript called it, since Python's stack does not show that."""


class Recorder(TorchFunctionMode):
    """Records each PyTorch operation of a call, and names the tensors that it reads and makes."""

    def __init__(self, root: torch.nn.Module, file: IO[bytes] | None) -> None:
        super().__init__()
        self.operations: list[dict[str, Any]] = []
        self.values: dict[str, Any] = {}
        """Where each lies in the file. All together, they may not fit in memory."""
        self.returns: dict[str, list[str]] = {}
        """For each value, the submodules that returned it, innermost first."""
        self.called: dict[str, list[str]] = {}
        """For each submodule that was called, the values that it was given."""
        self.quantized: list[str] = []
        self._root = root
        self._file = file
        self._scopes = [_Scope("", [])]
        self._names = WeakTensorKeyDictionary()
        self._last_write: dict[int, int] = {}
        """For each storage, the index of the operation that last wrote to it."""
        self._is_busy = False
        self._begun: tuple[Any, list[tuple[torch.Tensor, int, str]]] = (), []
        """The arguments of the operation that is running, and each tensor among them with its version and its name."""
        # Held, because a tensor that only TorchScript refers to loses its name.
        self._held = named_tensors(root)
        for name, tensor in self._held:
            self._names[tensor] = f"weight:{name}", self._state_of(tensor)

    def name_input(self, name: str, tensor: torch.Tensor) -> None:
        self._remember(tensor, name)

    def name_output(self, tensor: torch.Tensor) -> str:
        with self._unrecorded():
            return self._name_of(tensor)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the operations inside the block, and the submodule that each is in."""
        with ExitStack() as stack:
            scripted: list[str] = []
            for path, module in self._root.named_modules():
                if path.startswith(tuple(scripted)) or "parametrizations" in path.split("."):
                    continue  # a parametrization's work counts as that of the layer whose weight it makes
                if not isinstance(module, torch.jit.ScriptModule):
                    # First among the hooks, since those of `weight_norm` and its like are the module's own work.
                    enter = partial(self._before_forward, path)
                    stack.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(lambda _, __, result: self.leave(result)))
                elif module._c._has_method("forward"):
                    stack.enter_context(instrumented(module, path, self))
                    scripted.append(f"{path}." if path else "")
            with self:
                yield

    def _before_forward(self, path: str, _: Any, args: Any, kwargs: Any) -> None:
        self.enter(path, (args, kwargs))

    def enter(self, path: str, arguments: Any, places: Sequence[str] = ()) -> None:
        with self._unrecorded():
            inputs = [self._name_of(tensor) for tensor in _tensors(arguments)]
        self.called.setdefault(path, []).extend(inputs)
        self._scopes.append(_Scope(path, inputs, _users_line(places) or self._scopes[-1].line))

    def leave(self, result: Any) -> None:
        with self._unrecorded():
            for tensor in _tensors(result):
                self.returns.setdefault(self._name_of(tensor), []).append(self._scopes[-1].path)
        self._scopes.pop()

    @contextmanager
    def _unrecorded(self) -> Iterator[None]:
        was_busy, self._is_busy = self._is_busy, True
        try:
            with torch._C._DisableFuncTorch():
                yield
        finally:
            self._is_busy = was_busy

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_busy:
            return func(*args, **(kwargs or {}))
        self.before_operation((args, kwargs))
        result = func(*args, **(kwargs or {}))
        self.after_operation(_name_of_function(func), (), result)
        return result

    def before_operation(self, arguments: Any) -> None:
        with self._unrecorded():
            self._begun = arguments, [(each, _version(each), self._name_of(each)) for each in _tensors(arguments)]

    def after_operation(self, name: str, places: Sequence[str], result: Any) -> None:
        """Add the operation that has just run. `places` are its lines of source, if it is in TorchScript."""
        (arguments, operands), self._begun = self._begun, ((), [])
        with self._unrecorded():
            reads = [read for _, _, read in operands]
            written = [tensor for tensor, version, _ in operands if _version(tensor) != version]
            fresh = [each for each in _tensors(result) if not any(each is tensor for tensor, _, _ in operands)]
            if written or fresh:
                self._last_write.update((_storage(tensor), len(self.operations)) for tensor in written)
                operation = self._add(name, reads, [*fresh, *written[:1]])
                operation["source"] = _users_line(places) or operation["source"]
                # These caps only keep the recording small. The numbers and readouts serve to tell two calls apart.
                operation["numbers"] = [leaf for _, leaf in leaves(arguments) if not torch.is_tensor(leaf)][:16]
                if name == "data":  # a tracer keeps what it holds as a constant
                    operation["readout"] = repr(_unwrapped(result).reshape(-1)[:16].tolist())
                if places:
                    self._held += [(name, tensor) for tensor in fresh]
            elif name in _READOUTS:
                readout = repr(result.tolist() if hasattr(result, "tolist") else result)
                self._add(name, reads, [])["readout"] = readout[:2000]

    def _add(self, name: str, reads: list[str], results: list[torch.Tensor], like: Any = None) -> dict[str, Any]:
        outputs = [f"value:{len(self.operations)}.{index}" for index in range(len(results))]
        for output, tensor in zip(outputs, results):
            self._remember(tensor, output)
            if tensor.is_quantized or name == "dequantize":
                self.quantized.append(output)
        operation = {
            "name": name,
            "module": like["module"] if like else self._scopes[-1].path,
            "source": like["source"] if like else self._scopes[-1].line or _calling_line(),
            "reads": reads,
            "outputs": outputs,
            "shapes": [list(tensor.shape) for tensor in results if not tensor.is_nested],
        }
        self.operations.append(operation)
        return operation

    def _remember(self, tensor: torch.Tensor, name: str) -> None:
        self._names[tensor] = name, self._state_of(tensor)
        if self._file:
            with suppress(RuntimeError, TypeError):  # sparse and nested tensors have no plain array
                self.values[name] = append_array(self._file, to_array(tensor))

    def _state_of(self, tensor: torch.Tensor) -> tuple[int, int | None]:
        """Give a tensor's version and its storage's last write, since a write through `data` keeps the version."""
        return _version(tensor), self._last_write.get(_storage(tensor))

    def _name_of(self, tensor: torch.Tensor) -> str:
        """Name a tensor's present value, and add an operation for it if it was made or changed unseen."""
        name, state = self._names.get(tensor, (None, None))
        if name is None:
            self._add(*self._origin_of(tensor), [tensor])
        elif state != self._state_of(tensor):
            index = self._last_write.get(_storage(tensor))
            write = None if index is None else self.operations[index]
            self._add("write through a view", [name, *(write["outputs"] if write else ())], [tensor], like=write)
        return str(self._names[tensor][0])

    def _origin_of(self, tensor: torch.Tensor) -> tuple[str, list[str]]:
        """Say what made a tensor that no recorded operation did, and from which values."""
        for module in self._root.modules():
            for attribute, value in vars(module).items():
                if any(tensor is each for each in (value if isinstance(value, list) else [value])):
                    return f"stored {attribute}", []
        if tensor._base is not None and tensor._base in self._names:  # as `vmap` returns its results
            return "view", [self._name_of(tensor._base)]
        # What it depends on can only be guessed.
        latest = [operation["outputs"] or operation["reads"] for operation in self.operations[-1:]]
        return "code outside PyTorch", next(iter(latest), self._scopes[-1].inputs)


def _tensors(value: Any) -> list[torch.Tensor]:
    return [_unwrapped(leaf) for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Give the whole tensor behind one that `vmap` or `grad` hands to a function. That is what an export computes."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr()) if tensor.layout == torch.strided else id(tensor)


def _version(tensor: torch.Tensor) -> int:
    """Give a counter that rises with every write to the tensor or to a view of it."""
    return 0 if tensor.is_inference() else int(tensor._version)


def _name_of_function(func: Any) -> str:
    name = getattr(func, "__name__", str(func))
    return str(func.__self__.__name__ if name == "__get__" else name.partition(".")[0])  # x.T, and aten's add.Tensor


def _users_line(places: Sequence[str]) -> str | None:
    return next((each for each in places if not each.startswith(_NOT_SOURCE) and not _IN_TORCH.search(each)), None)


def _calling_line() -> str | None:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "_call_module":
        if not frame.f_code.co_filename.startswith(_NOT_SOURCE):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return None


def definition_of(module: torch.nn.Module) -> str | None:
    """Give the file and line of the module's `forward`; None if it is not the user's own code."""
    with suppress(OSError, TypeError, AttributeError):
        forward = inspect.unwrap(type(module).forward)
        if not (file := inspect.getfile(forward)).startswith(_NOT_SOURCE):
            return f"{file}:{forward.__code__.co_firstlineno}"
    return None
