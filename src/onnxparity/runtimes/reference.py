"""`onnx.reference`, the evaluator in numpy that comes with ONNX."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from onnxparity.workers.runtime import Options, Runtime, Session

_PIECE = 1 << 16


class Reference(Runtime):
    name = "reference"
    as_written: ClassVar[Options | None] = {}
    install = "pip install onnx"

    def version(self) -> str:
        import onnx

        return f"onnx.reference {onnx.__version__}"

    def load(self, path: str, options: Options) -> Session:
        import onnx
        from onnx.reference import ReferenceEvaluator

        evaluator = ReferenceEvaluator(onnx.load(path, format="protobuf"), new_ops=[_erf_in_pieces()])

        def run(feeds: dict[str, Any]) -> dict[str, Any]:
            with np.errstate(all="ignore"):
                return dict(zip(evaluator.output_names, evaluator.run(None, feeds)))

        return run

    def script(self, options: Options) -> str:
        return "import onnx.reference\n\noutputs = onnx.reference.ReferenceEvaluator(onnx.load(path)).run(None, feeds)"


def _erf_in_pieces() -> Any:
    """Give the evaluator's own Erf, made to take a piece at a time.

    It turns each element into a Python float, so a whole tensor of a GELU would take 20 times its own memory.
    """
    from onnx.reference.ops import op_erf

    class Erf(op_erf.Erf):
        op_domain = ""

        def _run(self, x: Any) -> tuple[Any]:
            pieces = np.array_split(x.reshape(-1), x.size // _PIECE + 1)
            of_piece: Any = super()._run
            return (np.concatenate([of_piece(piece)[0] for piece in pieces]).reshape(x.shape),)

    return Erf
