"""A .param file with its .bin, on ncnn."""

from __future__ import annotations

import mmap
import platform
import re
from pathlib import Path
from typing import Any

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.formats import Format
from onnxparity.formats.probe import Arrays, Declared, Operator, Plan, Probe
from onnxparity.workers.runtime import captured_log

HIDDEN_ON_X86 = "On an x86 CPU ncnn computes in float32 all the same. Run this on Arm to test its float16."
_MAGIC = "7767517"
# The four bytes before a weight, which say how it is stored.
_FLOAT32, _FLOAT16, _INT8 = (tag.to_bytes(4, "little") for tag in (0, 0x01306B47, 0x000D4B38))
_FILTERS = ("Convolution", "Deconvolution")
_PER_CHANNEL = {"BatchNorm": 4, "Bias": 1, "PReLU": 1}
"""How many arrays these layers have, each with a number for each channel."""
_NARROW_OPTIONS = ("use_fp16_packed", "use_fp16_storage", "use_fp16_arithmetic", "use_bf16_storage", "use_bf16_packed")


class NcnnProbe(Probe):
    format = "ncnn"

    def __init__(self, path: str, precision: str = "float32") -> None:
        import ncnn

        self._has_its_defaults = precision == "float16"
        """Whether its options stay as they are. It then uses float16 wherever the CPU has that."""
        is_on_x86 = platform.machine() in ("x86_64", "AMD64")
        self.notes = [HIDDEN_ON_X86] if self._has_its_defaults and is_on_x86 else []
        self._turned_off = () if self._has_its_defaults else _NARROW_OPTIONS
        self._ncnn = ncnn
        self._net: Any = None
        self._path, self._weights_path = path, str(Path(path).with_suffix(".bin"))
        magic, *lines = [line.split() for line in Path(path).read_text(errors="replace").splitlines() if line.strip()]
        if magic != [_MAGIC]:
            raise UsageError(f"it is not an ncnn model, whose first line is {_MAGIC}")
        with Path(self._weights_path).open("rb") as file:  # that of a model without weights is empty
            is_empty = not Path(self._weights_path).stat().st_size
            self._bin: Any = b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        try:
            self._read(lines[1:])
        except ValueError as error:
            raise UsageError("it is cut short or damaged") from error
        if lines[0][:1] != [str(len(lines) - 1)]:
            raise UsageError(f"it is cut short or damaged: it lists {len(lines) - 1} layers, and not {lines[0][0]}")

    def _read(self, layers: list[list[str]]) -> None:
        self._inputs, self._settings, self.operators = [], {}, []
        copies: dict[str, str] = {}
        unread: dict[str, None] = {}
        for op, label, read, made, *rest in layers:
            reads, outputs = rest[: int(read)], rest[int(read) : int(read) + int(made)]
            self._settings[label] = dict(each.split("=", 1) for each in rest[int(read) + int(made) :])
            unread = dict.fromkeys([*(name for name in unread if name not in reads), *outputs])
            if op == "Input":
                self._inputs += outputs
            elif op == "Split":  # which only hands one value to several readers
                copies.update(dict.fromkeys(outputs, copies.get(reads[0], reads[0])))
            else:
                self.operators.append(Operator(label, op, [copies.get(name, name) for name in reads], outputs))
        # A layer such as Slice may make blobs that nothing needs. pnnx names the real outputs out0, out1 and so on.
        spare = {name for each in self.operators if not unread.keys() >= set(each.outputs) for name in each.outputs}
        named = [name for name in unread if re.fullmatch(r"out\d+", name)]
        self._outputs = sorted(named or unread, key=lambda name: (name in spare, len(name), name))
        self.operators += [Operator(name, "Split", [copies[name]], [name]) for name in self._outputs if name in copies]
        narrow, bits = "float16" if self._has_tag(_FLOAT16) else None, 8 if self._has_tag(_INT8) else None
        for each in self.operators:
            if each.op.startswith((*_FILTERS, "InnerProduct", "Gemm", "Embed", "MultiHead", "LSTM", "GRU", "RNN")):
                each.narrow, each.bits = narrow, bits
            each.narrow = "float16" if self._has_its_defaults else each.narrow

    def _has_tag(self, tag: bytes) -> bool:
        """A tag starts at a multiple of four. Across two weights, its bytes turn up by chance in a large file."""
        at = self._bin.find(tag)
        while at > 0 and at % 4:
            at = self._bin.find(tag, at + 1)
        return bool(at >= 0)

    def version(self) -> str:
        return f"ncnn {self._ncnn.__version__}"

    def declared(self) -> tuple[Declared, Declared]:
        return {name: [None, None] for name in self._inputs}, {name: [None, None] for name in self._outputs}

    def plan(self, inputs: Declared, outputs: Declared, classes: list[Any] | None) -> Plan:
        """ncnn has no batch axis, so it gets one row at a time. A matrix of a fixed height has no rows of that kind."""
        shapes = [shape or [] for _, shape in inputs.values()]
        return {"batched": any(len(shape) > 3 or (len(shape) > 1 and shape[0] in (1, None)) for shape in shapes)}

    def open(self) -> None:
        if self._net is not None:
            return
        net = self._ncnn.Net()
        for option in (each for each in self._turned_off if hasattr(net.opt, each)):
            setattr(net.opt, option, False)
        with captured_log() as log:
            has_failed = net.load_param(self._path) or net.load_model(self._weights_path)
        if has_failed:
            raise RuntimeError(log.getvalue() or "it does not load")
        self._net = net

    def run(self, feeds: Arrays, plan: Plan) -> Arrays:
        return self._extracted(feeds, self._outputs, plan)

    def inner_values(self, feeds: Arrays, plan: Plan) -> Arrays:
        return self._extracted(feeds, [name for each in self.operators for name in each.outputs], plan)

    def stops(self) -> list[list[str]]:
        return [[each.label, each.op] for each in self.operators]

    def run_until(self, label: str, feeds: Arrays, plan: Plan) -> None:
        last = [each.label for each in self.operators].index(label)
        self._extracted(feeds, [each.outputs[0] for each in self.operators[: last + 1]], plan)

    def _extracted(self, feeds: Arrays, names: list[str], plan: Plan) -> Arrays:
        self.open()
        if not plan["batched"]:
            return self._of_one_row(feeds, names)
        count = max(len(array) for array in feeds.values() if array.ndim > 1)
        rows = [
            self._of_one_row({name: _row(array, index, count) for name, array in feeds.items()}, names)
            for index in range(count)
        ]
        return {name: np.stack([row[name] for row in rows]) for name in names}

    def _of_one_row(self, feeds: Arrays, names: list[str]) -> Arrays:
        values = {}
        with self._net.create_extractor() as extractor:
            extractor.set_light_mode(names == self._outputs)  # in which a value is dropped once it has been read
            for name, array in feeds.items():
                fed = np.ascontiguousarray(array, np.int32 if array.dtype.kind in "iu" else np.float32)
                extractor.input(name, self._ncnn.Mat(fed).clone())
            for name in names:
                code, result = extractor.extract(name)
                if code or result.empty():
                    raise RuntimeError(f"it gives no value for its blob {name} (code {code})")
                values[name] = np.array(result)
        return values

    def weights(self, label: str) -> list[Any]:
        """The .bin has no index, so the layers' weights are counted off. A wrong count gives no fix, and no cause."""
        start = 0
        for each in self.operators:
            arrays = []
            for size, is_tagged in _stored(each.op, self._settings.get(each.label, {})):
                dtype = {_FLOAT32: "<f4", _FLOAT16: "<f2"}.get(self._bin[start : start + 4]) if is_tagged else "<f4"
                start += 4 * is_tagged
                if dtype is None or start + size * np.dtype(dtype).itemsize > len(self._bin):
                    return []
                arrays.append(np.frombuffer(self._bin, dtype, size, start))
                start += arrays[-1].nbytes + -arrays[-1].nbytes % 4
            if each.label == label:
                return arrays
        return []

    def script(self, plan: Plan) -> str:
        rows = "[dict(zip(feeds, row)) for row in zip(*feeds.values())]" if plan["batched"] else "[feeds]"
        gather = "np.stack(arrays)" if plan["batched"] else "arrays[0]"
        return _SCRIPT.format(options=self._turned_off, outputs=self._outputs, rows=rows, gather=gather)


_SCRIPT = """\
import ncnn

net = ncnn.Net()
for option in {options!r}:
    if hasattr(net.opt, option):
        setattr(net.opt, option, False)
assert not (net.load_param(path) or net.load_model(str(Path(path).with_suffix(".bin"))))
outputs = {{name: [] for name in {outputs!r}}}
for row in {rows}:
    with net.create_extractor() as extractor:
        for name, array in row.items():
            array = np.ascontiguousarray(array, np.int32 if array.dtype.kind in "iu" else np.float32)
            extractor.input(name, ncnn.Mat(array).clone())
        for name, arrays in outputs.items():
            code, array = extractor.extract(name)
            assert not code
            arrays.append(np.array(array))
outputs = {{name: {gather} for name, arrays in outputs.items()}}"""


def _row(array: Any, index: int, count: int) -> Any:
    return array[index] if array.ndim > 1 and len(array) == count else array


def _stored(op: str, settings: dict[str, str]) -> list[tuple[int, bool]]:
    """List the size of each array that a layer has in the .bin, and whether a tag comes before it."""

    def number(key: int) -> int:
        return int(settings.get(str(key), 0))

    if op.startswith(_FILTERS):
        arrays = [(number(6), True), (number(0) * number(5), False)]
    elif op == "InnerProduct":
        arrays = [(number(2), True), (number(0) * number(1), False)]
    elif op == "Embed":
        arrays = [(number(3), True), (number(0) * number(2), False)]
    elif op == "MemoryData":
        arrays = [(int(np.prod([number(key) or 1 for key in (0, 1, 11, 2)])), False)]
    elif op in ("LayerNorm", "InstanceNorm"):
        arrays = [(number(0) * int(settings.get("2", 1)), False)] * 2
    else:
        arrays = [(number(0), False)] * _PER_CHANNEL[op] if op in _PER_CHANNEL else []
    return [(size, is_tagged) for size, is_tagged in arrays if size]


FORMAT = Format(
    "ncnn",
    (".param",),
    lambda path, _, **options: NcnnProbe(path, **options),
    {"ncnn": "ncnn"},
    {"precision": ("float32", "float16")},
    weights_suffix=".bin",
)
