"""A .ort file as a side. The file itself is run. ONNX Runtime writes its graph as ONNX, to be looked into."""

from dataclasses import replace
from pathlib import Path

from onnxparity.errors import RunError, UsageError
from onnxparity.graph.load import load_model
from onnxparity.sides.base import Side
from onnxparity.sides.engine import Engine
from onnxparity.sides.foreign.side import Unloadable
from onnxparity.sides.onnx_side import OnnxSide, built_in_engine
from onnxparity.sides.runtimes.ort import OnnxRuntime
from onnxparity.tensors.read import check_readable


class OrtFormatSide(OnnxSide):
    def violation(self) -> None:
        """It is no ONNX file, and may hold ONNX Runtime's own operators in any domain."""


def ort_format_side(name: str, path: Path, engine: Engine) -> Side:
    if check_readable(path)[4:8] != b"ORTM":
        raise UsageError(f"{path} is not in ONNX Runtime's own format")
    is_native = isinstance(engine.runtime, OnnxRuntime)
    try:
        copy = (engine if is_native else built_in_engine(OnnxRuntime, engine.workspace)).as_onnx(path.absolute())
    except RunError as error:
        return Unloadable(name, path, error)
    return OrtFormatSide(name, replace(load_model(copy), files=(path,)), path.absolute(), engine)
