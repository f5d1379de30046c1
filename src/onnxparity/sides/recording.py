"""Values that something else computed earlier: a dump, Polygraphy's saved outputs, or ONNX test data."""

from pathlib import Path

from onnxparity.errors import UsageError
from onnxparity.sides.base import Side
from onnxparity.tensors.read import read_samples, read_test_data
from onnxparity.tensors.values import Spec, Values


class Recording(Side):
    """It answers the same whatever it is asked, so it stands for one input only."""

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.path = path
        self.files = tuple(path.iterdir()) if path.is_dir() else (path,)
        self.inputs = {}
        self.outputs = {}
        self.recorded_inputs: Values = {}
        self.inner: Values = {}
        """The recorded values that are neither inputs nor outputs of the other side."""
        self._answers: list[Values] = []

    def meet(self, other: Side) -> None:
        """Read the file. Only the other side's declarations tell its inputs, outputs and inner values apart."""
        if self.path.is_dir():
            self.recorded_inputs = read_test_data(self.path, "input", other.inputs)
            self._answers = [read_test_data(self.path, "output", other.outputs)]
        else:
            samples = read_samples(self.path)
            self.recorded_inputs = {name: value for name, value in samples[0].items() if name in other.inputs}
            # If it holds any output by name, the rest are inner values; otherwise all may be outputs under other names.
            named = [name for name in samples[0] if name in other.outputs]
            answers = named or [name for name in samples[0] if name not in other.inputs]
            self.inner = {name: value for name, value in samples[0].items() if name not in (*answers, *other.inputs)}
            self._answers = [{name: values[name] for name in answers} for values in samples]
        if not self._answers[0]:
            raise UsageError(f"{self.path} holds no outputs")
        self.inputs = dict(other.inputs)
        self.outputs = {name: Spec.of(value) for name, value in self._answers[0].items()}

    def run(self, feeds: Values) -> Values:
        return self._answers[0]

    def advance(self) -> bool:
        """Go on to the next recorded sample, if there is one."""
        self._answers, self.inner = self._answers[1:], {}
        return bool(self._answers)
