"""What the HTTP and gRPC forms of the protocol share: its types, its byte layout, and its failures."""

import math
import struct
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.sides.serving.address import HEADERS_VARIABLE, Address
from onnxparity.tensors.values import Array, DType, Values, is_text
from onnxparity.wording import one_line

DATATYPES: dict[str, DType] = {
    name: np.dtype(dtype)
    for name, dtype in {
        "BOOL": "bool",
        "BYTES": "object",
        "BF16": "bfloat16",
        **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
        **{f"INT{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"UINT{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    }.items()
}
RETRY_PAUSES = (0.2, 0.8)
"""Seconds before each further try, for a server that says it is busy."""
_LENGTH = struct.Struct("<I")

Form = Literal["binary", "json", "strict json"]
"""How a request holds its tensors. Strict JSON has no NaN or Infinity."""


class BadReplyError(Exception):
    """The reply breaks the protocol."""


@dataclass(frozen=True)
class TensorInfo:
    name: str
    datatype: str
    shape: tuple[int, ...]
    reshape: tuple[int, ...] | None = None
    """Its shape in the model behind the server, less the batch axis, if the server says that it differs."""
    is_optional: bool = False

    @classmethod
    def of(cls, name: Any, datatype: Any, shape: Any) -> "TensorInfo":
        if datatype not in DATATYPES:
            raise BadReplyError(f'"{name}" has the unknown type {datatype}')
        return cls(str(name), datatype, tuple(map(int, shape)))


@dataclass(frozen=True)
class Description:
    server: str
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    max_batch_size: int
    """0 if the server does not batch, or does not say."""

    @classmethod
    def of(cls, server: str, inputs: list[TensorInfo], outputs: list[TensorInfo], config: Any) -> "Description":
        """The metadata, with what Triton's configuration adds to it. That is a dict, and empty on other servers."""

        def configured(info: TensorInfo, kind: str) -> TensorInfo:
            entry: Any = next((entry for entry in config.get(kind, ()) if entry.get("name") == info.name), {})
            reshape = None if entry.get("reshape") is None else tuple(map(int, entry["reshape"].get("shape", ())))
            return replace(info, reshape=reshape, is_optional=bool(entry.get("optional")))

        inputs = [configured(info, "input") for info in inputs]
        outputs = [configured(info, "output") for info in outputs]
        return cls(server, inputs, outputs, int(config.get("max_batch_size", 0)))


class Transport(Protocol):
    """Raises `RunError` where the model rejects an input, and `UsageError` for any other failure."""

    def describe(self) -> Description: ...

    def infer(self, feeds: Values) -> Values: ...

    def forms(self, feeds: Values) -> list[Form]:
        """The forms in which these feeds are sent, in turn, until the server takes one."""

    def counts(self) -> tuple[int, int] | None:
        """How many requests have succeeded, and in how many executions; None if the server does not say."""

    def close(self) -> None: ...


def datatype_of(array: Array) -> str:
    return "BYTES" if is_text(array.dtype) else next(name for name, dtype in DATATYPES.items() if dtype == array.dtype)


def to_bytes(array: Array) -> bytes:
    if not is_text(array.dtype):
        return array.tobytes()
    words = [word if isinstance(word, bytes) else str(word).encode() for word in array.flat]
    return b"".join(_LENGTH.pack(len(word)) + word for word in words)


def from_bytes(info: TensorInfo, data: bytes) -> Array:
    if info.datatype != "BYTES":
        dtype = DATATYPES[info.datatype]
        if len(data) != (wanted := math.prod(info.shape) * dtype.itemsize):
            shape = list(info.shape)
            raise BadReplyError(f'"{info.name}" has {len(data):,} bytes, where its shape {shape} takes {wanted:,}')
        return np.frombuffer(data, dtype).reshape(info.shape)
    words, end = [], 0
    while end + _LENGTH.size <= len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        words.append(data[start:end])
    if end != len(data):
        raise BadReplyError(f'the strings of "{info.name}" are cut short')
    return from_items(info, words)


def from_items(info: TensorInfo, items: Any) -> Array:
    if info.datatype == "BYTES":
        items = [item.decode(errors="backslashreplace") if isinstance(item, bytes) else item for item in items]
    array = np.array(items, DATATYPES[info.datatype])
    if array.size != math.prod(info.shape):
        shape = list(info.shape)
        raise BadReplyError(f'"{info.name}" has {array.size:,} elements, which does not fit its shape {shape}')
    return array.reshape(info.shape)


def refusal(address: Address, kind: str, words: object = "") -> UsageError:
    """One wording for each failure, whichever transport met it."""
    said = f" ({one_line(address.redacted(words), 200)})" if str(words) else ""
    version = f" of version {address.version}" if address.version else ""
    reasons = {
        "unreachable": f"cannot connect to {address.host}{said}",
        "slow": f"no answer in time{said}; --timeout sets the limit",
        "denied": f"the server refuses access{said}; send credentials with --header or {HEADERS_VARIABLE}",
        "unknown": f'the server has no model "{address.model}"{version}{said}',
        "unready": f'the model "{address.model}" is not ready{said}',
        "busy": f"the server is unavailable, after {len(RETRY_PAUSES) + 1} tries{said}",
        "oversized": f"the reply is past the limit on its size{said}",
        "malformed": f"the reply breaks the Open Inference Protocol{said}",
        "redirected": f"the server redirects to another host{said}, which is not followed",
    }
    return UsageError(f"{address.name}: {reasons[kind]}")
