"""A .ort file as a side. The file itself is run. ONNX Runtime writes its graph as ONNX, to be looked into."""

from dataclasses import dataclass, replace
from pathlib import Path

from onnxparity.errors import RunError, UsageError
from onnxparity.graph.load import load_model
from onnxparity.runtimes.ort import OnnxRuntime
from onnxparity.sides.engine import Engine
from onnxparity.sides.side import OnnxSide, Side, built_in_engine
from onnxparity.tensors.files import check_readable
from onnxparity.tensors.values import Values


class OrtFormatSide(OnnxSide):
    def violation(self) -> None:
        """It is no ONNX file, and may hold ONNX Runtime's own operators in any domain."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Unloadable(Side):
    """A file of which nothing is known, as its runtime does not load it. The other side's inputs stand in."""

    failure: RunError

    def fitted_to(self, other: Side, sample: Values | None) -> Side:
        return replace(self, inputs=dict(other.inputs))

    def run(self, feeds: Values) -> Values:
        raise self.failure


def ort_format_side(name: str, path: Path, engine: Engine) -> Side:
    if check_readable(path)[4:8] != b"ORTM":
        raise UsageError(f"{path} is not in ONNX Runtime's own format")
    is_native = engine.is_ort_on_this_cpu
    try:
        copy = (engine if is_native else built_in_engine(OnnxRuntime, engine.workspace)).as_onnx(path.absolute())
    except RunError as error:
        return Unloadable(name=name, inputs={}, outputs={}, files=(path,), failure=error)
    return OrtFormatSide.of(name, replace(load_model(copy), files=(path,)), path.absolute(), engine)
