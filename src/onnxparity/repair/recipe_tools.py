"""ONNX Runtime's own quantizer and converter, as a worker runs them."""

from typing import Any


class Tools:
    def run(self, code: str, samples: list[dict[str, Any]]) -> None:
        """Run the lines that the report prints, so that what is verified is what the user pastes."""
        from onnxruntime.quantization import CalibrationDataReader

        class Reader(CalibrationDataReader):
            remaining = iter(samples)

            def get_next(self) -> dict[str, Any] | None:
                return next(self.remaining, None)

        exec(code, {"reader": Reader()})
