"""`onnx.reference`, the evaluator in numpy that comes with ONNX."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from onnxparity.sides.runtimes import Options, Runtime, Session


class Reference(Runtime):
    as_written: ClassVar[Options | None] = {}
    install = "pip install onnx"

    def version(self) -> str:
        import onnx

        return f"onnx.reference {onnx.__version__}"

    def load(self, path: str, options: Options) -> Session:
        import onnx
        from onnx.reference import ReferenceEvaluator

        evaluator = ReferenceEvaluator(onnx.load(path, format="protobuf"))

        def run(feeds: dict[str, Any]) -> dict[str, Any]:
            with np.errstate(all="ignore"):
                return dict(zip(evaluator.output_names, evaluator.run(None, feeds)))

        return run

    def script(self, options: Options) -> str:
        return "import onnx.reference\n\noutputs = onnx.reference.ReferenceEvaluator(onnx.load(path)).run(None, feeds)"
