"""Writing a model that the user keeps."""

from contextlib import ExitStack
from pathlib import Path

import onnx

from onnxparity.files import replacing
from onnxparity.graph.load import Model
from onnxparity.graph.model import Constant

_MOST_INLINE_BYTES = 2**31 - 2**24
"""Protobuf holds 2 GB in a message, nodes and names included."""
_PAGE = 4096


def data_path_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def write_model(model: Model, path: Path, *, external: bool) -> list[Path]:
    """Write the model, and give its files. The weights go to `NAME.data` if `external`, or if they are too large."""
    size = sum(weight.nbytes for weight in model.weights.values())
    data_path = data_path_of(path)
    is_apart = bool(model.weights) and (external or size > _MOST_INLINE_BYTES)
    with ExitStack() as files:
        partial = files.enter_context(replacing(path))
        data = files.enter_context(files.enter_context(replacing(data_path)).open("wb")) if is_apart else None

        def place(constant: Constant) -> onnx.TensorProto:
            if data is None:
                return constant.inline()
            data.write(bytes(-data.tell() % _PAGE))
            offset = data.tell()
            return constant.stub(data_path.name, offset, data.write(constant.data().data))

        partial.write_bytes(model.as_written(place).SerializeToString())
    return [path, data_path] if is_apart else [path]
