"""Writing arrays to .npz and .safetensors, in every type that ONNX has."""

import json
import re
import struct
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

import ml_dtypes  # noqa: F401  (teaches numpy the names of the narrow types)
import numpy as np

from onnxparity.errors import UsageError
from onnxparity.files import replacing
from onnxparity.tensors.values import Array, is_text

# A leading slash stays: exporters put one in most names, users look values up by it, and unzip drops it.
_UNSAFE_NAME = re.compile(r"(^|/)\.\./|^[A-Za-z]:/|[\\\x00-\x1f]")
_TRUE_NAME = b"onnxparity.name="
METADATA_KEY = "onnxparity.types"
SAFETENSORS_TYPES = {
    "BOOL": "bool",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "complex64",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def check_format(path: Path) -> None:
    if path.suffix.lower() not in (".npz", ".safetensors"):
        raise UsageError(f"cannot write {path}: its name should end in .npz or .safetensors")


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    write = _npz if path.suffix.lower() == ".npz" else _safetensors
    with replacing(path) as partial:
        write(partial, arrays)


def checksum(arrays: Mapping[str, Array]) -> str:
    crc = 0
    for name, array in arrays.items():
        data = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
        crc = zlib.crc32(data, zlib.crc32(ascii((name, array.dtype.name, array.shape)).encode(), crc))
    return f"{crc:08x}"


def portable(array: Array) -> Array:
    """The array in a type that plain numpy knows. A narrow type becomes a record whose one field is named after it."""
    if is_text(array.dtype):
        return array.astype(str)
    if array.dtype.type.__module__ == "ml_dtypes":
        return array.view([(array.dtype.name, f"u{array.itemsize}")])
    return array


def restored(array: Array) -> Array:
    """The inverse of `portable`."""
    if array.dtype.names:
        return array.view(array.dtype.names[0])
    if is_text(array.dtype):
        return (np.char.decode(array) if array.dtype.kind == "S" else array).astype(object)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _npz(path: Path, arrays: Mapping[str, Array]) -> None:
    # np.savez takes names as keywords, so it cannot store a value called "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(_member(name), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, portable(array), allow_pickle=False)


def member_name(name: str) -> str:
    """Give the name that plain numpy finds a value under in a .npz. One that could climb out of a folder is escaped."""
    return quote(name, safe="") if _UNSAFE_NAME.search(name) else name


def _member(name: str) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(f"{member_name(name)}.npy")
    if member_name(name) != name:
        member.comment = _TRUE_NAME + name.encode()
    return member


def name_of_member(member: zipfile.ZipInfo) -> str:
    is_escaped = member.comment.startswith(_TRUE_NAME)
    return member.comment.removeprefix(_TRUE_NAME).decode() if is_escaped else member.filename.removesuffix(".npy")


def _safetensors(path: Path, arrays: Mapping[str, Array]) -> None:
    # The library's writer wants a copy of everything in memory; this one streams.
    codes = {name: code for code, name in SAFETENSORS_TYPES.items()}
    stored, extras = {}, {}
    for name, array in arrays.items():
        if is_text(array.dtype):
            stored[name], extras[name] = np.frombuffer(json.dumps(array.tolist()).encode(), np.uint8), "string"
        elif array.dtype.name in codes:
            stored[name] = array
        else:
            stored[name], extras[name] = array.view(f"u{min(array.itemsize, 8)}"), array.dtype.name
    header: dict[str, object] = {"__metadata__": {METADATA_KEY: json.dumps(extras)}}
    widest_first = sorted(stored.items(), key=lambda item: -item[1].itemsize)  # keeps every tensor aligned
    end = 0
    for name, array in widest_first:
        start, end = end, end + array.nbytes
        header[name] = {"dtype": codes[array.dtype.name], "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _, array in widest_first:
            file.write(array.tobytes())
