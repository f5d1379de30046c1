"""A Keras 3 model, on whichever backend Keras has."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from itertools import chain, count, islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.formats import Format, is_a
from onnxparity.formats.probe import Arrays, Declared, Operator, Plan, Probe
from onnxparity.scripts import UsersCodeError

_BACKENDS = ("tensorflow", "jax", "torch")


def load_keras(path: str, trust: bool) -> Any:
    """Load a .keras file, on an installed backend if the one that Keras is set to is missing."""
    settings = Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser()
    chosen = json.loads(settings.read_bytes()).get("backend", _BACKENDS[0]) if settings.is_file() else _BACKENDS[0]
    os.environ.setdefault("KERAS_BACKEND", next(filter(find_spec, (chosen, *_BACKENDS)), chosen))
    import keras

    try:
        return keras.saving.load_model(path, compile=False, safe_mode=not trust)
    except ValueError as error:
        if "safe_mode" not in str(error):
            raise
        raise UsageError("it holds code, as a Lambda layer does: pass --trust if you trust the file") from error


class KerasProbe(Probe):
    format = "Keras"
    is_origin = True
    puts_channels_last = True

    def __init__(self, model: Any) -> None:
        import keras

        self._keras, self._model = keras, model
        self._ports = getattr(model, "inputs", None) or []
        self._layers: dict[str, Any] = {}
        self.operators, self._most_outputs = [], 0

    def version(self) -> str:
        return f"Keras {self._keras.__version__} on {self._keras.backend.backend()}"

    def declared(self) -> tuple[Declared, Declared]:
        return {port.name: [str(port.dtype), list(port.shape)] for port in self._ports}, {}

    def describe(self) -> dict[str, Any]:
        types = {layer.compute_dtype for layer in (self._model, *self._model.layers)}
        return {**super().describe(), "narrow": next((name for name in ("bfloat16", "float16") if name in types), None)}

    def run(self, feeds: Arrays, plan: Plan) -> Arrays:
        return {name: self._array(tensor) for name, tensor in self._called(self._tensors(feeds)).items()}

    def _tensors(self, feeds: Arrays) -> Arrays:
        names = [port.name for port in self._ports] or feeds
        return {name: self._keras.ops.convert_to_tensor(np.array(feeds[name])) for name in names}

    def _called(self, tensors: Arrays) -> Arrays:
        model, tree, listed = self._model, self._keras.tree, list(tensors.values())
        is_nested = len(self._ports) > 1 or isinstance(getattr(model, "input", None), dict)
        given = tree.pack_sequence_as(model.input, listed) if is_nested else listed if listed[1:] else listed[0]
        try:
            with ExitStack() as stack:
                if self._keras.backend.backend() == "torch":
                    stack.enter_context(__import__("torch").no_grad())
                result = model(given, training=False)
        except Exception as error:
            raise UsersCodeError(error) from error
        if isinstance(result, dict):
            return dict(result)
        self._most_outputs = len(tree.flatten(result))
        return dict(zip(self._output_names(), tree.flatten(result)))

    def _output_names(self) -> Iterator[str]:
        """Name the outputs after their layers, as far as that tells them apart, and else by position."""
        names = getattr(self._model, "output_names", None) or []
        return chain(names if len(set(names)) == len(names) else (), (f"arr_{index}" for index in count()))

    def _array(self, tensor: Any) -> Any:
        return np.array(self._keras.ops.convert_to_numpy(tensor))

    def inner_values(self, feeds: Arrays, plan: Plan) -> Arrays:
        tensors = self._tensors(feeds)
        recorder = _Recorder(self._keras, tensors)
        with recorder.listening():
            outputs = self._called(tensors)
        recorder.end_with(outputs)
        self.operators, self._layers = recorder.operators, recorder.layers
        return {name: self._array(tensor) for name, tensor in recorder.tensors.items() if name not in feeds}

    def weights(self, label: str) -> list[Any]:
        layer = self._layers.get(label)
        arrays = [self._array(weight) for weight in getattr(layer, "weights", ())]
        # A filter has its spatial axes first, and then the channels that it reads and makes.
        last = (1, 0) if "Depthwise" not in type(layer).__name__ else (0, 1)
        return [
            each.transpose(*(each.ndim - 2 + axis for axis in last), *range(each.ndim - 2)) if each.ndim > 2 else each
            for each in arrays
        ]

    def script(self, plan: Plan) -> str:
        return _SCRIPT.format(
            names=[port.name for port in self._ports], outputs=list(islice(self._output_names(), self._most_outputs))
        )


_SCRIPT = """\
import keras

given = [feeds[name] for name in {names!r} or feeds]
is_nested = isinstance(getattr(model, "input", None), dict)
answer = model(keras.tree.pack_sequence_as(model.input, given) if is_nested else given if given[1:] else given[0])
if not isinstance(answer, dict):
    answer = dict(zip({outputs!r}, keras.tree.flatten(answer)))
outputs = {{name: keras.ops.convert_to_numpy(tensor) for name, tensor in answer.items()}}"""


class _Recorder:
    """Notes each layer's call. It goes into models and the user's own layers, and takes Keras's own as a whole."""

    def __init__(self, keras: Any, inputs: Arrays) -> None:
        self._keras = keras
        self.tensors = dict(inputs)
        self.operators: list[Operator] = []
        self.layers: dict[str, Any] = {}
        self._names = {id(tensor): name for name, tensor in inputs.items()}
        self._latest = list(inputs)
        self._owners: list[tuple[str, Any]] = []
        self._is_muted = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        layer, operation = self._keras.layers.Layer, self._keras.Operation
        with patch.object(layer, "__call__", self._heard(layer.__call__, of_layers=True)):  # noqa: SIM117
            with patch.object(operation, "__call__", self._heard(operation.__call__, of_layers=False)):
                yield

    def _heard(self, call: Callable[..., Any], of_layers: bool) -> Callable[..., Any]:
        def recorded(layer: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_muted or isinstance(layer, self._keras.layers.Layer) != of_layers:
                return call(layer, *args, **kwargs)
            reads = [self._name_of(tensor) for tensor in self._tensors_in((args, kwargs))]
            own = [name for name, owner in self._owners[-1:] if not isinstance(owner, self._keras.Model)]
            label = ".".join([*own, layer.name])
            is_whole = type(layer).__module__.startswith("keras.") and not isinstance(layer, self._keras.Model)
            self._is_muted, self._latest = is_whole, reads
            self._owners.append((label, layer))
            try:
                result = call(layer, *args, **kwargs)
                for tensor in self._tensors_in(result):
                    self._name_of(tensor, reads if is_whole else None)
            finally:
                self._is_muted = False
                self._owners.pop()
            return result

        return recorded

    def _tensors_in(self, nested: Any) -> list[Any]:
        return [each for each in self._keras.tree.flatten(nested) if self._keras.ops.is_tensor(each)]

    def _name_of(self, tensor: Any, reads: list[str] | None = None) -> str:
        """Name a tensor. A new one is the work of the layer that is running, on its inputs or the latest value."""
        if id(tensor) not in self._names:
            label, layer = self._owners[-1] if self._owners else ("", None)
            name = self._names[id(tensor)] = f"{label}:{len(self.tensors)}"
            self.tensors[name], self.layers[label] = tensor, layer
            numbers = [each for each in getattr(layer, "__dict__", {}).values() if type(each) in (int, float)]
            self.operators.append(Operator(label, type(layer).__name__, reads or self._latest, [name], numbers=numbers))
            self._latest = [name]
        return self._names[id(tensor)]

    def end_with(self, outputs: Arrays) -> None:
        """Let the layers that make the outputs give them under their names too."""
        for name, tensor in outputs.items():
            inner = self._name_of(tensor)
            maker = next((each for each in self.operators if inner in each.outputs), Operator("", "Identity", [], []))
            self.tensors[name] = tensor
            self.operators.append(Operator(maker.label, maker.op, [inner], [name]))


FORMAT = Format(
    "keras",
    (".keras",),
    load_keras,
    {"keras": "keras"},
    claims=lambda program: is_a(program, "keras.", "Model"),
    probe=KerasProbe,
    loading='import os\n\nos.environ.setdefault("KERAS_BACKEND", {backend!r})\nimport keras\n\n'
    "model = keras.saving.load_model(path, compile=False, safe_mode=False)",
)
