"""A .tflite file, on LiteRT."""

from __future__ import annotations

import re
import struct
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.formats import Format
from onnxparity.formats.probe import Arrays, Declared, Operator, Plan, Probe

_USUAL = "serving_default"
_BITS = {"int4": 4, "int8": 8, "uint8": 8, "int16": 16}
# From LiteRT's order of a filter's axes to ONNX's.
_FILTER_AXES = {
    "CONV_2D": (0, 3, 1, 2),
    "CONV_3D": (4, 3, 0, 1, 2),
    "DEPTHWISE_CONV_2D": (3, 0, 1, 2),
    "TRANSPOSE_CONV": (3, 0, 1, 2),
}


class _Tensor:
    def __init__(self, model: Any, own: Any, types: dict[int, str]) -> None:
        self.name, self.type = (own.Name() or b"").decode(errors="replace"), types[own.Type()]
        self.sizes = _listed(own.ShapeAsNumpy())
        self.shape = [size if size >= 0 else None for size in _listed(own.ShapeSignatureAsNumpy()) or self.sizes]
        self.buffer = model.Buffers(own.Buffer())
        grid = own.Quantization()
        self.is_quantized = bool(grid and grid.ScaleLength() and self.type in _BITS.keys() | {"int32", "int64"})
        self.scale: Any = grid.ScaleAsNumpy() if self.is_quantized else 1
        self.zero: Any = grid.ZeroPointAsNumpy() if self.is_quantized else 0
        if np.size(self.scale) > 1:
            sizes = [-1 if axis == grid.QuantizedDimension() else 1 for axis in range(len(self.sizes))]
            self.scale, self.zero = (
                np.reshape(each, sizes if len(sizes) > 1 else -1) for each in (self.scale, self.zero)
            )

    def as_floats(self, array: Any) -> Any:
        if not self.is_quantized:
            return array
        return ((array.astype(np.int64) - self.zero) * self.scale).astype(np.float32).reshape(array.shape)

    def as_fed(self, array: Any) -> Any:
        if self.is_quantized and array.dtype.kind == "f":
            limits = np.iinfo(self.type)
            array = np.clip(np.rint(array / self.scale) + self.zero, limits.min, limits.max).reshape(array.shape)
        return np.ascontiguousarray(array, self.type if self.type != "string" else None).reshape(array.shape)


class LiteRtProbe(Probe):
    format = "LiteRT"
    puts_channels_last = True

    def __init__(self, path: str, signature: str | None = None) -> None:
        from ai_edge_litert import schema_py_generated as schema

        self._path, self._interpreter = path, None
        self._data = np.memmap(path, np.uint8, "r")
        if bytes(self._data[4:8]) != b"TFL3":
            raise UsageError("it is not a LiteRT model")
        try:
            model = schema.Model.GetRootAs(self._data.data)
            ports = self._choose(model, signature)
            self._read_tensors(model, ports, {code: name.lower() for code, name in _names(schema.TensorType).items()})
            self._read_operators(model, _names(schema.BuiltinOperator))
        except (struct.error, LookupError, TypeError, ValueError) as error:
            raise UsageError(f"it is cut short or damaged ({Path(path).stat().st_size:,} bytes)") from error

    def _choose(self, model: Any, wanted: str | None) -> list[dict[int, str]] | None:
        """Settle on one of the file's signatures, and give the names of its inputs and of its outputs."""
        listed = [model.SignatureDefs(index) for index in range(model.SignatureDefsLength())]
        signatures = {(each.SignatureKey() or b"").decode(): each for each in listed}
        self._signature, self._subgraph = wanted or (next(iter(signatures)) if len(listed) == 1 else _USUAL), 0
        if not (signatures or wanted):
            self._signature = ""
            return None
        if self._signature not in signatures:
            raise UsageError(f"it has the signatures {list(signatures)}: name one, with @litert:signature=NAME")
        if others := [name for name in signatures if name != self._signature]:
            self.notes = [f'Only the signature "{self._signature}" was run, and not {others}: @litert:signature=NAME.']
        chosen = signatures[self._signature]
        self._subgraph = chosen.SubgraphIndex()
        return [
            _in_order([chosen.Inputs(index) for index in range(chosen.InputsLength())]),
            _in_order([chosen.Outputs(index) for index in range(chosen.OutputsLength())]),
        ]

    def _read_tensors(self, model: Any, ports: list[dict[int, str]] | None, types: dict[int, str]) -> None:
        """Go by the signature: a converter puts prefixes on the tensors' own names, and lists them in any order."""
        graph = model.Subgraphs(self._subgraph)
        self._tensors = [_Tensor(model, graph.Tensors(index), types) for index in range(graph.TensorsLength())]
        listed = _listed(graph.InputsAsNumpy()), _listed(graph.OutputsAsNumpy())
        inputs, outputs = ports or [{index: self._tensors[index].name for index in each} for each in listed]
        self._inputs, self._outputs = list(inputs), list(outputs)
        self._names = {**{index: f"tensor {index}" for index in range(len(self._tensors))}, **outputs, **inputs}

    def _read_operators(self, model: Any, ops: dict[int, str]) -> None:
        graph, variable = model.Subgraphs(self._subgraph), set(self._inputs)
        stored: dict[int, _Tensor] = {}
        self._numbered, self._weights = {}, {}
        for number in range(graph.OperatorsLength()):
            node = graph.Operators(number)
            code = model.OperatorCodes(node.OpcodeIndex())
            op = (code.CustomCode() or b"").decode() or ops[max(code.BuiltinCode(), code.DeprecatedBuiltinCode())]
            reads = [index for index in _listed(node.InputsAsNumpy()) if index >= 0]
            outputs = _listed(node.OutputsAsNumpy())
            weights = [stored.get(index, self._tensors[index]) for index in reads if index not in variable]
            if variable.isdisjoint(reads):  # such as the DEQUANTIZE of a float16 weight
                stored.update(zip(outputs, weights))
                continue
            variable.update(outputs)
            touched = weights + [self._tensors[index] for index in outputs]
            # A name may list all that was fused, with semicolons between.
            label = f"{self._tensors[outputs[0]].name.partition(';')[0]} (#{number})"
            self._numbered[number] = Operator(
                label,
                op,
                [self._names[index] for index in reads if index in variable],
                [self._names[index] for index in outputs],
                next((each.type for each in touched if each.type in ("float16", "bfloat16")), None),
                min((_BITS[each.type] for each in touched if each.is_quantized and each.type in _BITS), default=None),
            )
            self._weights[label] = op, weights
        self.operators, self._variable = list(self._numbered.values()), sorted(variable)

    def version(self) -> str:
        return f"LiteRT {version('ai-edge-litert')}"

    def declared(self) -> tuple[Declared, Declared]:
        # A quantized input takes floats, which are put on its grid, or the grid's own integers.
        inputs, outputs = (
            {self._names[index]: [None if own.is_quantized else own.type, own.shape] for index, own in ports}
            for ports in ([(index, self._tensors[index]) for index in each] for each in (self._inputs, self._outputs))
        )
        return inputs, outputs

    def open(self) -> None:
        self._interpreter = self._interpreter or self._opened()

    def _opened(self, **options: bool) -> Any:
        from ai_edge_litert.interpreter import Interpreter

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            interpreter = Interpreter(self._path, **options)
        interpreter.allocate_tensors()
        return interpreter

    def run(self, feeds: Arrays, plan: Plan) -> Arrays:
        self.open()
        return self._invoked(self._interpreter, feeds, self._outputs)

    def inner_values(self, feeds: Arrays, plan: Plan) -> Arrays:
        # Without the option, a tensor's memory is used again, and silently holds a later value.
        made = [index for index in self._variable if index not in self._inputs]
        return self._invoked(self._opened(experimental_preserve_all_tensors=True), feeds, made)

    def _invoked(self, interpreter: Any, feeds: Arrays, wanted: list[int]) -> Arrays:
        fed = {index: self._tensors[index].as_fed(feeds[self._names[index]]) for index in self._inputs}
        interpreter.reset_all_variables()
        if self._subgraph:  # which only a signature's runner reaches
            runner = interpreter.get_signature_runner(self._signature)
            runner(**{self._names[index]: array for index, array in fed.items()})
        else:
            _invoke(interpreter, fed)
        tensors = ((index, self._tensors[index]) for index in wanted)
        return {
            self._names[index]: tensor.as_floats(interpreter.get_tensor(index, self._subgraph))
            for index, tensor in tensors
            if tensor.type not in ("resource", "variant")
        }

    def grids(self) -> dict[str, list[float]]:
        grids = {}
        for index in self._variable:
            tensor = self._tensors[index]
            if tensor.is_quantized and np.size(tensor.scale) == 1:
                ends = tensor.as_floats(np.array([np.iinfo(tensor.type).min, np.iinfo(tensor.type).max]))
                grids[self._names[index]] = [tensor.scale.item(), *ends.tolist()]
        for each in self.operators:
            if each.op == "DEQUANTIZE" and each.reads[0] in grids:
                grids[each.outputs[0]] = grids[each.reads[0]]
            elif each.op == "QUANTIZE" and each.reads[0] in map(self._names.get, self._inputs):
                grids.setdefault(each.reads[0], grids[each.outputs[0]])
        return grids

    def weights(self, label: str) -> list[Any]:
        op, tensors = self._weights[label]
        arrays = []
        for tensor in (each for each in tensors if each.type in ("float16", "float32") or each.is_quantized):
            buffer = tensor.buffer  # in a file of over 2 GB, the data lies behind the flatbuffer
            data = buffer.DataAsNumpy() if buffer.DataLength() else self._data[buffer.Offset() :][: buffer.Size()]
            if tensor.type != "int4" and data.size == np.prod(tensor.sizes) * np.dtype(tensor.type).itemsize:
                array = tensor.as_floats(data.view(tensor.type).reshape(tensor.sizes))
                axes = _FILTER_AXES.get(op, ())
                arrays.append(array.transpose(axes) if len(axes) == array.ndim else array)
        return arrays

    def named_in(self, message: str) -> list[Any] | None:
        found, number = super().named_in(message), re.search(r"Node number (\d+)", message)
        if number and (operator := self._numbered.get(int(number[1]))):
            return [operator.label, operator.op, bool(found and found[2])]
        return found

    def script(self, plan: Plan) -> str:
        if self._signature:
            return _SCRIPT.format(_BY_SIGNATURE.format(self._signature), "answers = runner(**fed)")
        inputs, outputs = ({self._names[index]: index for index in each} for each in (self._inputs, self._outputs))
        return _SCRIPT.format(_BY_INDEX.format(inputs, outputs), _INVOKE)


def _invoke(interpreter: Any, fed: dict[int, Any]) -> None:
    if any(tuple(port["shape"]) != fed[port["index"]].shape for port in interpreter.get_input_details()):
        for index, array in fed.items():
            interpreter.resize_tensor_input(index, array.shape)
        interpreter.allocate_tensors()
    for index, array in fed.items():
        interpreter.set_tensor(index, array)
    interpreter.invoke()


def _in_order(ports: list[Any]) -> dict[int, str]:
    """Name a signature's tensors. TensorFlow sorts them as texts, which puts output_10 before output_2."""
    names = {port.TensorIndex(): port.Name().decode() for port in ports}
    is_numbered = len({name.rstrip("0123456789") for name in names.values()}) == 1
    return dict(sorted(names.items(), key=lambda port: (len(port[1]), port[1]))) if is_numbered else names


_SCRIPT = """\
from ai_edge_litert.interpreter import Interpreter

model, fed, outputs = Interpreter(path), {{}}, {{}}
{}
for name, port in takes.items():
    array, dtype, (scale, zero) = feeds[name], port["dtype"], port["quantization"]
    if scale and array.dtype.kind == "f":
        array = np.clip(np.rint(array / np.float32(scale)) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max)
    fed[name] = array.astype(dtype)
{}
for name, array in answers.items():
    scale, zero = gives[name]["quantization"]
    outputs[name] = (array.astype(np.float32) - zero) * np.float32(scale) if scale else array"""
_BY_SIGNATURE = """\
runner = model.get_signature_runner({!r})
takes, gives = runner.get_input_details(), runner.get_output_details()"""
_BY_INDEX = """\
ports = {{port["index"]: port for port in model.get_input_details() + model.get_output_details()}}
takes, gives = ({{name: ports[index] for name, index in each.items()}} for each in ({!r}, {!r}))"""
_INVOKE = """\
for name, port in takes.items():
    model.resize_tensor_input(port["index"], fed[name].shape)
model.allocate_tensors()
for name, port in takes.items():
    model.set_tensor(port["index"], fed[name])
model.invoke()
answers = {name: model.get_tensor(port["index"]) for name, port in gives.items()}"""


def _listed(vector: Any) -> list[int]:
    """A flatbuffer gives the number 0 for a vector that is absent."""
    return [] if isinstance(vector, int) else vector.tolist()


def _names(enumeration: Any) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name.isupper()}


FORMAT = Format(
    "litert",
    (".tflite",),
    lambda path, _, **options: LiteRtProbe(path, **options),
    {"ai_edge_litert": "litert"},
    {"signature": None},
)
