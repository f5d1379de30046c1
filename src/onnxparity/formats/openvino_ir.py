"""A .xml file with its .bin, on OpenVINO."""

from __future__ import annotations

from contextlib import suppress
from typing import Any
from xml.etree import ElementTree

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.formats import Format
from onnxparity.formats.probe import Arrays, Declared, Operator, Plan, Probe
from onnxparity.runtimes.openvino import OpenVino

_CONFIG = {"INFERENCE_PRECISION_HINT": "f32"}
"""Left alone, it picks bfloat16 on the CPUs that have it."""
_AS_WRITTEN = {"LP_TRANSFORMS_MODE": "NO"}
"""Computes a quantized file in floats, between its FakeQuantize nodes. Kernels for integers may saturate."""
_KEEPS_STATE = "The OpenVINO model keeps a state between calls. Each run starts from the reset state."
_NARROW = {"f16": "float16", "bf16": "bfloat16"}
_BITS = {"i8": 8, "u8": 8, "i4": 4, "u4": 4, "nf4": 4}


class OpenVinoProbe(Probe):
    format = "OpenVINO"

    def __init__(self, path: str) -> None:
        import openvino

        self._path, self._core = path, openvino.Core()
        self._model: Any = None
        self._request: Any = None
        try:
            layers = ElementTree.parse(path).findall("./layers/layer")
        except ElementTree.ParseError as error:
            raise UsageError(f"it is cut short or damaged: {error}") from error
        if not layers:
            raise UsageError("it is not an OpenVINO IR: it lists no layers")
        # Enough to name an operator that keeps the file from loading.
        self.operators = [Operator(each.get("name", ""), each.get("type", ""), [], []) for each in layers]
        with suppress(RuntimeError):  # `open` raises it again, as the file's failure
            self._model = self._core.read_model(path)
        self._grids: dict[str, list[float]] = {}
        if self._model:
            self._read(self._model)
            self.notes = [_KEEPS_STATE] if self._model.get_variables() else []

    def _read(self, model: Any) -> None:
        self._inputs = {_name_of(port): port for port in model.inputs}
        self._outputs = {_name_of(port): port.node.input_value(0) for port in model.outputs}
        names = {_key(port): name for name, port in (*self._outputs.items(), *self._inputs.items())}
        variable = {_key(port) for port in model.inputs}
        stored: dict[str, list[Any]] = {}
        self.operators, self._inner, self._weights = [], {}, {}
        for node in model.get_ordered_ops():
            op, sources = node.get_type_name(), node.input_values()
            reads = [_key(port) for port in sources if _key(port) in variable]
            constants = [each for port in sources for each in stored.get(port.node.name, ())]
            if not reads:
                stored[node.name] = [node] if op == "Constant" else constants
            elif op not in ("Assign", "Result", "ShapeOf"):
                made = {names.get(_key(port), _key(port)): port for port in node.outputs()}
                types = [
                    each.element_type.get_type_name() for each in (*made.values(), *(c.output(0) for c in constants))
                ]
                bits = [_BITS[name] for name in types[len(made) :] if name in _BITS] + (
                    [8] if op == "FakeQuantize" else []
                )
                narrow = next((_NARROW[name] for name in types if name in _NARROW), None)
                own = [names.get(key, key) for key in reads]
                self.operators.append(
                    Operator(node.friendly_name, op, own, list(made), narrow, min(bits, default=None))
                )
                self._weights[node.friendly_name] = constants
                self._inner.update(made)
                variable.update(map(_key, made.values()))
                if op == "FakeQuantize":
                    self._add_grid(node, own[0], next(iter(made)))

    def _add_grid(self, node: Any, source: str, result: str) -> None:
        """Let a grid stand for the value that it rounds, where nothing reads that unrounded."""
        ends = [port.node for port in node.input_values()[1:]]
        if any(each.get_type_name() != "Constant" for each in ends):
            return
        low, high = float(ends[2].data.min()), float(ends[3].data.max())
        self._grids[result] = [(high - low) / (node.get_attributes()["levels"] - 1), low, high]
        if len(node.input_value(0).get_target_inputs()) == 1 and source in self._inputs:
            self._grids[source] = self._grids[result]
        elif len(node.input_value(0).get_target_inputs()) == 1:
            self._inner.pop(source, None)

    def grids(self) -> dict[str, list[float]]:
        return self._grids

    def version(self) -> str:
        return OpenVino().version()

    def declared(self) -> tuple[Declared, Declared]:
        if not self._model:
            return {}, {}
        inputs, outputs = ({name: _spec(port) for name, port in each.items()} for each in (self._inputs, self._outputs))
        return inputs, outputs

    def open(self) -> None:
        self._request = self._request or self._opened(self._model or self._path)

    def _opened(self, model: Any, **config: str) -> Any:
        return self._core.compile_model(model, "CPU", {**_CONFIG, **config}).create_infer_request()

    def run(self, feeds: Arrays, plan: Plan) -> Arrays:
        self.open()
        self._request.reset_state()
        results = self._request.infer([feeds[name] for name in self._inputs]).to_tuple()
        return dict(zip(map(_name_of, self._model.outputs), results))

    def inner_values(self, feeds: Arrays, plan: Plan) -> Arrays:
        import openvino

        exposed = openvino.Model(list(self._inner.values()), self._model.get_sinks(), self._model.get_parameters())
        results = self._opened(exposed, **_AS_WRITTEN).infer([feeds[name] for name in self._inputs])
        return dict(zip(self._inner, results.to_tuple()))

    def weights(self, label: str) -> list[Any]:
        floats = (each for each in self._weights[label] if each.get_element_type().get_type_name() in ("f16", "f32"))
        return [np.array(each.data) for each in floats]

    def script(self, plan: Plan) -> str:
        inputs, outputs = map(list, self.declared())
        return (
            'import os\n\nos.environ["CI"] = "true"  # no usage data\nimport openvino\n\n'
            f'model = openvino.Core().compile_model(path, "CPU", {_CONFIG!r})\n'
            f"outputs = dict(zip({outputs!r}, model([feeds[name] for name in {inputs!r}]).to_tuple()))"
        )


def _key(port: Any) -> str:
    return f"{port.node.name}:{port.index}"


def _name_of(port: Any) -> str:
    return min(port.names) if port.names else port.node.friendly_name


def _spec(port: Any) -> list[Any]:
    shape = port.partial_shape
    sizes = [size.get_length() if size.is_static else None for size in shape] if shape.rank.is_static else None
    return [port.element_type.to_dtype().name if port.element_type.is_static() else None, sizes]


FORMAT = Format(
    "openvino", (".xml",), lambda path, _: OpenVinoProbe(path), {"openvino": "openvino"}, weights_suffix=".bin"
)
