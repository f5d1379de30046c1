"""Reading a model's file without its weights.

Protobuf would copy every weight into memory. Here the large ones are stepped over, and stay where they are in the file.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from onnxparity.graph.constant import LARGE_BYTES

_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}
# The tags of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_GRAPH, _INITIALIZER, _RAW_DATA = (number << 3 | _DELIMITED for number in (7, 5, 9))


def skimmed(path: Path) -> tuple[onnx.ModelProto, dict[int, tuple[int, int]]]:
    """The model, and the offset and length of the data left out of each initializer, by its position."""
    model, left_out = onnx.ModelProto(), {}
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        rest, graphs = _split(data, (0, len(data)), _GRAPH)
        model.ParseFromString(rest)
        for graph in graphs:
            rest, tensors = _split(data, graph, _INITIALIZER)
            model.graph.MergeFromString(rest)
            for start, end in tensors:
                rest, raw = _split(data, (start, end), _RAW_DATA) if end - start > LARGE_BYTES else (b"", [])
                if raw:
                    left_out[len(model.graph.initializer)] = raw[-1][0], raw[-1][1] - raw[-1][0]
                model.graph.initializer.add().ParseFromString(rest if raw else data[start:end])
    return model, left_out


def _split(data: mmap.mmap, span: tuple[int, int], wanted: int) -> tuple[bytes, list[tuple[int, int]]]:
    """A message without the fields of one tag, and where their contents lie."""
    kept, found, start = [], [], span[0]
    for tag, head, content, end in _fields(data, *span):
        if tag == wanted:
            kept.append(data[start:head])
            found.append((content, end))
            start = end
    return b"".join([*kept, data[start : span[1]]]), found


def _fields(data: mmap.mmap, head: int, limit: int) -> Iterator[tuple[int, int, int, int]]:
    while head < limit:
        tag, content = _varint(data, head, limit)
        kind = tag & 7
        if kind == _DELIMITED:
            size, content = _varint(data, content, limit)
            end = content + size
        else:
            end = _varint(data, content, limit)[1] if kind == 0 else content + _FIXED_SIZES.get(kind, limit)
        if end > limit or tag < 8:
            raise DecodeError("not a field")
        yield tag, head, content, end
        head = end


def _varint(data: mmap.mmap, start: int, limit: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[start : min(start + 10, limit)]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError("not a number")
