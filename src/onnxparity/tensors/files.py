"""The files of arrays that users have, in every type of ONNX. None of these readers can run code."""

import base64
import io
import json
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import ml_dtypes  # noqa: F401  (teaches numpy the names of the narrow types)
import numpy as np
import onnx
import safetensors
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnxparity.errors import UsageError
from onnxparity.files import replacing
from onnxparity.tensors.plain import array_of
from onnxparity.tensors.values import Array, Spec, Value, Values, is_text
from onnxparity.wording import listing, one_line

# A leading slash stays: exporters put one in most names, users look values up by it, and unzip drops it.
_UNSAFE_NAME = re.compile(r"(^|/)\.\./|^[A-Za-z]:/|[\\\x00-\x1f]")
_TRUE_NAME = b"onnxparity.name="
MANIFEST = "manifest.json"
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
_DAMAGE = (ValueError, KeyError, TypeError, EOFError, RecursionError, zlib.error, zipfile.BadZipFile, DecodeError)


def check_format(path: Path) -> None:
    if path.suffix.lower() not in (".npz", ".safetensors"):
        raise UsageError(f"cannot write {path}: its name should end in .npz or .safetensors")


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    write = _write_npz if path.suffix.lower() == ".npz" else _write_safetensors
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


def _write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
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


def _write_safetensors(path: Path, arrays: Mapping[str, Array]) -> None:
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


def positional_name(index: int) -> str:
    """What a value is called when its file gives it no name; `np.savez` sets the pattern."""
    return f"arr_{index}"


def read_text(path: Path, save_as: str = "that") -> str:
    """Read a user's text file, with or without a byte order mark. `save_as` is the advice if it is no UTF-8."""
    check_readable(path)
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text: save it as {save_as}") from None


def check_readable(path: Path) -> bytes:
    """Refuse what is plainly no data, whatever the format. Returns the file's first bytes."""
    try:
        with path.open("rb") as file:
            head = file.read(256)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if not head:
        raise UsageError(f"{path} is empty")
    if head.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
    return head


def read_samples(path: Path) -> list[Values]:
    """The sets of named values in one file. Only JSON can hold more than one."""
    check_readable(path)
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise UsageError(f"cannot tell the format of {path}: its name should end in {listing(READERS, last='or')}")
    try:
        return reader(path)
    except (MemoryError, OverflowError) as error:
        raise UsageError(f"cannot read {path}: it is damaged, or its arrays are too large for memory") from error
    except (*_DAMAGE, safetensors.SafetensorError) as error:
        raise UsageError(f"cannot read {path} as {path.suffix}: {_reason(error)}") from error


def _reason(error: Exception) -> str:
    if "pickle" in str(error):
        return "it is damaged, or holds pickled objects, which could run code. Save plain arrays"
    return one_line(error)


def _npz(path: Path) -> list[Values]:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        members = zipfile.ZipFile(file).infolist()
        return [{name_of_member(member): restored(archive[member.filename]) for member in members}]


def _npy(path: Path) -> list[Values]:
    with path.open("rb") as file:
        return [{positional_name(0): restored(np.lib.format.read_array(file, allow_pickle=False))}]


def _safetensors(path: Path) -> list[Values]:
    with safetensors.safe_open(path, "numpy") as file:
        extras = json.loads((file.metadata() or {}).get(METADATA_KEY, "{}"))
    values = {}
    for name, tensor in sorted(safetensors.deserialize(path.read_bytes())):
        array = np.frombuffer(tensor["data"], SAFETENSORS_TYPES[tensor["dtype"]]).reshape(tensor["shape"])
        if extras.get(name) == "string":
            values[name] = np.array(json.loads(array.tobytes()), object)
        else:
            values[name] = array.view(extras.get(name, array.dtype))
    return [values]


def _json(path: Path) -> list[Values]:
    document = json.loads(path.read_bytes())
    if isinstance(document, dict) and "lst" in document:  # Polygraphy's saved outputs; its first runner counts
        _, iterations = document["lst"][0]
        return [
            {name: _json_array(name, entry["values"]) for name, entry in iteration["outputs"].items()}
            for iteration in iterations
        ]
    if isinstance(document, dict):
        document = [document]
    elif not (isinstance(document, list) and document and all(isinstance(item, dict) for item in document)):
        document = [{positional_name(0): document}]
    return [{name: _json_array(name, entry) for name, entry in sample.items()} for sample in document]


def _json_array(name: str, entry: Any) -> Array:
    if isinstance(entry, dict):
        if entry.get("polygraphy_class") == "Tensor":
            raise ValueError("pickle")
        if "array" not in entry:
            raise ValueError(f'"{name}" is an object, where a number or nested lists should be')
        return np.lib.format.read_array(io.BytesIO(base64.b64decode(entry["array"])), allow_pickle=False)
    try:
        array = array_of(entry)
    except ValueError:
        raise ValueError(f'the lists of "{name}" differ in length') from None
    if array.dtype == object:
        raise ValueError(f'"{name}" holds a null, or a number that fits no type')
    return array


READERS: dict[str, Callable[[Path], list[Values]]] = {
    ".npz": _npz,
    ".npy": _npy,
    ".safetensors": _safetensors,
    ".json": _json,
}


def natural_order(path: Path | str) -> str:
    """A sort key under which `input_2` comes before `input_10`."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(path))


def is_test_data(path: Path) -> bool:
    return path.is_dir() and any(any(path.glob(f"{kind}_*.pb")) for kind in ("input", "output"))


def recorded_folder(text: str) -> str | None:
    """Give the folder, if the text names a recording of a program: as `DIR`, or as `DIR#MODEL`."""
    starts = [text, *(text[:index] for index, character in enumerate(text) if character == "#" and index)]
    return next((start for start in starts if os.path.lexists(Path(start, MANIFEST))), None)


def read_test_data(folder: Path, kind: str, declared: dict[str, Spec]) -> Values:
    """The `input_N.pb` or `output_N.pb` files of an ONNX test-data folder.

    A file does not say whether it holds a tensor or a sequence, so the model's declarations must.
    """
    kinds = [spec.kind for spec in declared.values()]
    values = {}
    for index, path in enumerate(sorted(folder.glob(f"{kind}_*.pb"), key=natural_order)):
        try:
            name, value = _protobuf(path.read_bytes(), kinds[index] if index < len(kinds) else "tensor")
        except _DAMAGE as error:
            raise UsageError(f"cannot read {path} as an ONNX value: {one_line(error)}") from error
        values[name if name in declared else positional_name(index)] = value
    return values


def _protobuf(data: bytes, kind: str) -> tuple[str, Value]:
    message, convert = {
        "sequence": (onnx.SequenceProto, numpy_helper.to_list),
        "optional": (onnx.OptionalProto, numpy_helper.to_optional),
        "map": (onnx.MapProto, numpy_helper.to_dict),
    }.get(kind, (onnx.TensorProto, numpy_helper.to_array))
    proto: Any = message.FromString(data)
    if kind == "tensor" and proto.data_location == onnx.TensorProto.EXTERNAL:
        raise ValueError("its data lies in another file")
    return proto.name, convert(proto)
