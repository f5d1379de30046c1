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

_BITS = {"int4": 4, "int8": 8, "uint8": 8, "int16": 16}
# From LiteRT's order of a filter's axes to ONNX's.
_FILTER_AXES = {
    "CONV_2D": (0, 3, 1, 2),
    "CONV_3D": (4, 3, 0, 1, 2),
    "DEPTHWISE_CONV_2D": (3, 0, 1, 2),
    "TRANSPOSE_CONV": (3, 0, 1, 2),
}


class _Tensor:
    def __init__(self, model: Any, index: int, types: dict[int, str]) -> None:
        own = model.Subgraphs(0).Tensors(index)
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

    def __init__(self, path: str) -> None:
        from ai_edge_litert import schema_py_generated as schema

        self._path, self._interpreter = path, None
        self._data = np.memmap(path, np.uint8, "r")
        if bytes(self._data[4:8]) != b"TFL3":
            raise UsageError("it is not a LiteRT model")
        try:
            model = schema.Model.GetRootAs(self._data.data)
            self._read_tensors(model, {code: name.lower() for code, name in _names(schema.TensorType).items()})
            self._read_operators(model, _names(schema.BuiltinOperator))
        except (struct.error, LookupError, TypeError, ValueError) as error:
            raise UsageError(f"it is cut short or damaged ({Path(path).stat().st_size:,} bytes)") from error

    def _read_tensors(self, model: Any, types: dict[int, str]) -> None:
        graph = model.Subgraphs(0)
        self._tensors = [_Tensor(model, index, types) for index in range(graph.TensorsLength())]
        self._names = {index: f"tensor {index}" for index in range(len(self._tensors))}
        self._inputs, self._outputs = _listed(graph.InputsAsNumpy()), _listed(graph.OutputsAsNumpy())
        self._names.update({index: self._tensors[index].name for index in self._outputs + self._inputs})
        # The tensors' own names have a converter's prefixes, and the signature keeps the model's.
        if model.SignatureDefsLength() and not (signature := model.SignatureDefs(0)).SubgraphIndex():
            ports = [signature.Outputs(index) for index in range(signature.OutputsLength())]
            ports += [signature.Inputs(index) for index in range(signature.InputsLength())]
            self._names.update({port.TensorIndex(): port.Name().decode() for port in ports})

    def _read_operators(self, model: Any, ops: dict[int, str]) -> None:
        graph, variable = model.Subgraphs(0), set(self._inputs)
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
        if any(tuple(port["shape"]) != fed[port["index"]].shape for port in interpreter.get_input_details()):
            for index, array in fed.items():
                interpreter.resize_tensor_input(index, array.shape)
            interpreter.allocate_tensors()
        interpreter.reset_all_variables()
        for index, array in fed.items():
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        tensors = ((index, self._tensors[index]) for index in wanted)
        return {
            self._names[index]: tensor.as_floats(interpreter.get_tensor(index))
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
        inputs, outputs = ({self._names[index]: index for index in each} for each in (self._inputs, self._outputs))
        return _SCRIPT.format(inputs=inputs, outputs=outputs)


_SCRIPT = """\
from ai_edge_litert.interpreter import Interpreter

model = Interpreter(path)
for name, index in {inputs!r}.items():
    model.resize_tensor_input(index, feeds[name].shape)
model.allocate_tensors()
ports = {{port["index"]: port for port in model.get_input_details() + model.get_output_details()}}
for name, index in {inputs!r}.items():
    array, dtype, (scale, zero) = feeds[name], ports[index]["dtype"], ports[index]["quantization"]
    if scale and array.dtype.kind == "f":
        array = np.clip(np.rint(array / np.float32(scale)) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max)
    model.set_tensor(index, array.astype(dtype))
model.invoke()
outputs = {{}}
for name, index in {outputs!r}.items():
    array, (scale, zero) = model.get_tensor(index), ports[index]["quantization"]
    outputs[name] = (array.astype(np.float32) - zero) * np.float32(scale) if scale else array"""


def _listed(vector: Any) -> list[int]:
    """A flatbuffer gives the number 0 for a vector that is absent."""
    return [] if isinstance(vector, int) else vector.tolist()


def _names(enumeration: Any) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name.isupper()}


FORMAT = Format("litert", (".tflite",), lambda path, _: LiteRtProbe(path), {"ai_edge_litert": "litert"})
