"""One call of a module as a list of PyTorch operations, each with its values, its submodule and its line of source."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from onnxparity.sides.pytorch.structure import leaves, to_array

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


class Recorder(TorchFunctionMode):
    """Records each PyTorch operation of a call, and names the tensors that it reads and makes."""

    def __init__(self, root: torch.nn.Module, keep_values: bool) -> None:
        super().__init__()
        self.operations: list[dict[str, Any]] = []
        self.values: dict[str, Any] = {}
        self.returns: dict[str, list[str]] = {}
        """For each value, the submodules that returned it, innermost first."""
        self.called: list[str] = []
        self._root = root
        self._keep_values = keep_values
        self._scopes: list[tuple[str, list[str]]] = []
        self._names = WeakTensorKeyDictionary()
        self._last_write: dict[int, int] = {}
        """For each storage, the index of the operation that last wrote to it."""
        self._is_busy = False
        for name, tensor in (*root.named_parameters(), *root.named_buffers()):
            self._names[tensor] = f"weight:{name}", self._state_of(tensor)

    def name_input(self, name: str, tensor: torch.Tensor) -> None:
        self._remember(tensor, name)

    def name_output(self, tensor: torch.Tensor) -> str:
        with self._unrecorded():
            return self._name_of(tensor)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the operations inside the block, and the submodule that each is in."""
        with ExitStack() as hooks:
            for path, module in self._root.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, path), with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(partial(self._leave, path)))
            with self:
                yield

    def _enter(self, path: str, _: Any, args: Any, kwargs: Any) -> None:
        self.called.append(path)
        with self._unrecorded():
            self._scopes.append((path, [self._name_of(tensor) for tensor in _tensors((args, kwargs))]))

    def _leave(self, path: str, _: Any, __: Any, result: Any) -> None:
        with self._unrecorded():
            for tensor in _tensors(result):
                self.returns.setdefault(self._name_of(tensor), []).append(path)
            self._scopes.pop()

    @contextmanager
    def _unrecorded(self) -> Iterator[None]:
        was_busy, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = was_busy

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_busy:
            return func(*args, **(kwargs or {}))
        operands = _tensors((args, kwargs))
        versions = list(map(_version, operands))
        reads = [self._name_of(tensor) for tensor in operands]
        result = func(*args, **(kwargs or {}))
        written = [tensor for tensor, version in zip(operands, versions) if _version(tensor) != version]
        fresh = [tensor for tensor in _tensors(result) if not any(tensor is operand for operand in operands)]
        name = _name_of_function(func)
        if written or fresh:
            self._last_write.update((_storage(tensor), len(self.operations)) for tensor in written)
            operation = self._add(name, reads, [*fresh, *written[:1]])
            # These caps only keep the recording small. The numbers and readouts serve to tell two calls apart.
            operation["numbers"] = [leaf for _, leaf in leaves((args, kwargs)) if not torch.is_tensor(leaf)][:16]
            if name == "data":  # a tracer keeps what it holds as a constant
                operation["readout"] = repr(result.reshape(-1)[:16].tolist())
        elif name in _READOUTS:
            readout = repr(result.tolist() if hasattr(result, "tolist") else result)
            self._add(name, reads, [])["readout"] = readout[:2000]
        return result

    def _add(self, name: str, reads: list[str], results: list[torch.Tensor], like: Any = None) -> dict[str, Any]:
        outputs = [f"value:{len(self.operations)}.{index}" for index in range(len(results))]
        for output, tensor in zip(outputs, results):
            self._remember(tensor, output)
        module = self._scopes[-1][0] if self._scopes else ""
        operation = {
            "name": name,
            "module": like["module"] if like else module,
            "source": like["source"] if like else _calling_line(),
            "reads": reads,
            "outputs": outputs,
            "shapes": [list(tensor.shape) for tensor in results if not tensor.is_nested],
        }
        self.operations.append(operation)
        return operation

    def _remember(self, tensor: torch.Tensor, name: str) -> None:
        self._names[tensor] = name, self._state_of(tensor)
        if self._keep_values:
            with suppress(RuntimeError, TypeError):  # sparse, nested and quantized tensors have no plain array
                self.values[name] = to_array(tensor)

    def _state_of(self, tensor: torch.Tensor) -> tuple[int, int | None]:
        """Give a tensor's version and its storage's last write, since a write through `data` keeps the version."""
        return _version(tensor), self._last_write.get(_storage(tensor))

    def _name_of(self, tensor: torch.Tensor) -> str:
        """Name a tensor's present value, and add an operation for it if it was made or changed unseen."""
        name, state = self._names.get(tensor, (None, None))
        if name is None:
            # It came from numpy, TorchScript or an attribute, so what it depends on can only be guessed.
            latest = [operation["outputs"] or operation["reads"] for operation in self.operations[-1:]]
            is_attribute = any(tensor is value for module in self._root.modules() for value in vars(module).values())
            sources = [] if is_attribute else next(iter(latest), self._scopes[-1][1] if self._scopes else [])
            self._add("untracked", sources, [tensor])
        elif state != self._state_of(tensor):
            index = self._last_write.get(_storage(tensor))
            write = None if index is None else self.operations[index]
            self._add("write through a view", [name, *(write["outputs"] if write else ())], [tensor], like=write)
        return str(self._names[tensor][0])


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr()) if tensor.layout == torch.strided else id(tensor)


def _version(tensor: torch.Tensor) -> int:
    """Give a counter that rises with every write to the tensor or to a view of it."""
    return 0 if tensor.is_inference() else int(tensor._version)


def _name_of_function(func: Any) -> str:
    name = getattr(func, "__name__", str(func))
    return str(func.__self__.__name__ if name == "__get__" else name.partition(".")[0])  # x.T, and aten's add.Tensor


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
