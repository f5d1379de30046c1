"""Values that something else computed earlier: a dump, Polygraphy's saved outputs, or ONNX test data."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from onnxparity.errors import UsageError
from onnxparity.findings import Role
from onnxparity.sides.engine import Trace
from onnxparity.sides.side import GraphRun, Run, Side, TracedRun
from onnxparity.tensors.files import is_test_data, natural_order, read_samples, read_test_data
from onnxparity.tensors.values import Spec, Values


class _Answers:
    """A recording's answers, one at a time. Only the other side tells its inputs, outputs and inner values apart."""

    def __init__(self, path: Path, other: Side | None = None) -> None:
        self.path = path
        self.inputs: Values = {}
        self.outputs: Values = {}
        self.inner: Values = {}
        self._their_inputs, self._their_outputs = (other.inputs, other.outputs) if other else ({}, {})
        self._later: Iterator[Values] = iter(())
        if other and is_test_data(path):
            self.inputs = read_test_data(path, "input", other.inputs)
            self.outputs = read_test_data(path, "output", other.outputs)
        elif other:
            files = sorted(path.glob("[!.]*.json"), key=natural_order) if path.is_dir() else [path]
            self._later = (sample for file in files for sample in read_samples(file))
            self.advance()

    def advance(self) -> bool:
        if (values := next(self._later, None)) is None:
            return False
        self.inputs = {name: value for name, value in values.items() if name in self._their_inputs}
        # If it holds any output by name, the rest are inner values; otherwise all may be outputs under other names.
        answers = [name for name in values if name in self._their_outputs]
        answers = answers or [name for name in values if name not in self.inputs]
        if self.outputs and self.outputs.keys() != set(answers):
            raise UsageError(f"the samples of {self.path} do not all hold the same outputs")
        self.outputs = {name: values[name] for name in answers}
        outer = {*answers, *self.inputs}
        self.inner = {name: value for name, value in values.items() if name not in outer}
        return True


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Recording(Side):
    """It gives its present answer whatever it is asked."""

    recording: _Answers

    @classmethod
    def of(cls, name: str, path: Path) -> "Recording":
        files = tuple(path.iterdir()) if path.is_dir() else (path,)
        return cls(name=name, inputs={}, outputs={}, files=files, recording=_Answers(path))

    def fitted_to(self, other: Side, sample: Values | None) -> "Recording":
        """Read the first answer."""
        answers = _Answers(self.recording.path, other)
        if not answers.outputs:
            raise UsageError(f"{answers.path} holds no outputs")
        outputs = {name: Spec.of(value) for name, value in answers.outputs.items()}
        return replace(self, inputs=dict(other.inputs), outputs=outputs, recording=answers)

    def run(self, feeds: Values) -> Values:
        return self.recording.outputs

    def run_as(self, role: Role, sample: Values, inputs: dict[str, str], names: dict[str, str]) -> Run:
        run = _RecordedRun(**vars(super().run_as(role, sample, inputs, names)))
        run.inner = self.recording.inner
        return run


class _RecordedRun(Run):
    inner: Values

    def as_traced(self, other: Run) -> TracedRun | None:
        """A dump shares the model's names, so it stands in as the trace of a second copy of that model."""
        live = other.onnx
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
