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
"""Protobuf's wire type for a field that starts with its length."""
_FIXED_SIZES = {1: 8, 5: 4}
"""The bytes that a field takes, for each of protobuf's wire types of fixed size."""
# The tags of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_GRAPH, _INITIALIZER, _RAW_DATA = (number << 3 | _DELIMITED for number in (7, 5, 9))


def skimmed(path: Path) -> tuple[onnx.ModelProto, dict[int, tuple[int, int]]]:
    """Read a model without its large weights. Also give the offset and length of each, by initializer position."""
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
    """Give a message without the fields of one tag, and the spans of those fields' contents."""
    kept, found, start = [], [], span[0]
    for tag, head, content, end in _fields(data, *span):
        if tag == wanted:
            kept.append(data[start:head])
            found.append((content, end))
            start = end
    return b"".join([*kept, data[start : span[1]]]), found


def _fields(data: mmap.mmap, head: int, limit: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield each field's tag, and the offsets of its start, its content and its end."""
    while head < limit:
        tag, content = _varint(data, head, limit)
        kind = tag & 7
        if kind == _DELIMITED:
            size, content = _varint(data, content, limit)
            end = content + size
        else:
            end = _varint(data, content, limit)[1] if kind == 0 else content + _FIXED_SIZES.get(kind, limit)
        # A tag below 8 would have the field number 0, which protobuf forbids.
        if end > limit or tag < 8:
            raise DecodeError("not a field")
        yield tag, head, content, end
        head = end


def _varint(data: mmap.mmap, start: int, limit: int) -> tuple[int, int]:
    """Read a varint, which has 10 bytes at most. Give its value and the offset after it."""
    value = 0
    for index, byte in enumerate(data[start : min(start + 10, limit)]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError("not a number")
