"""Values that something else computed earlier: a dump, Polygraphy's saved outputs, or ONNX test data."""

from collections.abc import Iterator
from pathlib import Path

from onnxparity.errors import UsageError
from onnxparity.findings import Role
from onnxparity.sides.base import Run, Side, Trace, TracedRun
from onnxparity.sides.onnx_side import GraphRun
from onnxparity.tensors.read import is_test_data, natural_order, read_samples, read_test_data
from onnxparity.tensors.values import Spec, Values


class Recording(Side):
    """It answers the same whatever it is asked, so it stands for one input only."""

    is_recorded = True

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.path = path
        self.files = tuple(path.iterdir()) if path.is_dir() else (path,)
        self.inputs = {}
        self.outputs = {}
        self._inputs: Values = {}
        self.inner: Values = {}
        """The recorded values that are neither inputs nor outputs of the other side."""
        self._theirs: dict[str, Spec] = {}
        self._answer: Values = {}
        self._later: Iterator[Values] = iter(())

    def meet(self, other: Side, sample: Values | None) -> None:
        """Read the file. Only the other side's declarations tell its inputs, outputs and inner values apart."""
        self.inputs, self.outputs, self._theirs = dict(other.inputs), {}, other.outputs
        if is_test_data(self.path):
            self._inputs = read_test_data(self.path, "input", other.inputs)
            self._answer = read_test_data(self.path, "output", other.outputs)
        else:
            files = sorted(self.path.glob("[!.]*.json"), key=natural_order) if self.path.is_dir() else [self.path]
            self._later = (sample for file in files for sample in read_samples(file))
            self.advance()
        if not self._answer:
            raise UsageError(f"{self.path} holds no outputs")
        self.outputs = {name: Spec.of(value) for name, value in self._answer.items()}

    def run(self, feeds: Values) -> Values:
        return self._answer

    def run_as(self, role: Role, sample: Values, inputs: dict[str, str], names: dict[str, str]) -> Run:
        run = _RecordedRun(**vars(super().run_as(role, sample, inputs, names)))
        run.inner = self.inner
        return run

    def recorded_inputs(self) -> Values:
        return self._inputs

    def advance(self) -> bool:
        if (values := next(self._later, None)) is None:
            return False
        self._inputs = {name: value for name, value in values.items() if name in self.inputs}
        # If it holds any output by name, the rest are inner values; otherwise all may be outputs under other names.
        answers = [name for name in values if name in self._theirs]
        answers = answers or [name for name in values if name not in self.inputs]
        if self.outputs and self.outputs.keys() != set(answers):
            raise UsageError(f"the samples of {self.path} do not all hold the same outputs")
        self._answer = {name: values[name] for name in answers}
        outer = {*self._answer, *self.inputs}
        self.inner = {name: value for name, value in values.items() if name not in outer}
        return True


class _RecordedRun(Run):
    inner: Values

    def traced(self, other: Run) -> TracedRun | None:
        """A dump shares the model's names, so it stands in as the trace of a second copy of that model."""
        live = other.fragments
        if live is None or live.failure or not self.inner.keys() & live.graph.producer:
            return None
        values = {name: value for name, value in self.inner.items() if name in live.graph.producer}
        values |= {own: self.outputs[name] for name, own in live.names.items()}
        copy = _RecordedCopy(self.role, live.side, self.sample, live.inputs, live.names, live.feeds, self.outcome)
        copy.recorded = Trace(live.trace().values | values)
        copy.shared_names = frozenset(live.feeds | values)
        return copy


class _RecordedCopy(GraphRun):
    recorded: Trace

    def unfused_trace(self) -> Trace:
        return self.recorded
