"""Values that something else computed earlier: a program's calls, a dump, Polygraphy's outputs or ONNX test data."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.findings import Role
from onnxparity.graph.precision import FLOAT16
from onnxparity.recordings.calls import Calls
from onnxparity.sides.engine import Trace
from onnxparity.sides.parts import StatedPrecision
from onnxparity.sides.side import GraphRun, Run, Side, TracedRun
from onnxparity.tensors.files import is_test_data, natural_order, read_samples, read_test_data, recorded_folder
from onnxparity.tensors.values import Spec, Values
from onnxparity.wording import listing, quoted

_PRECISIONS = ("float32", "float16", "bfloat16")


class _Answers:
    """A recording's answers, one at a time. Only the other side tells its inputs, outputs and inner values apart."""

    ids: Sequence[int | str] = ()
    rare: Sequence[str] = ()

    def __init__(self, path: Path, other: Side | None = None) -> None:
        self.path, self._place = path, 0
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
            self._take(next(self._later, {}))

    def turn_to(self, place: int, id: int | str | None = None) -> bool:
        while self._place < place and (values := next(self._later, None)) is not None:
            self._take(values)
            self._place += 1
        return self._place == place

    def _take(self, values: Values) -> None:
        self.inputs = {name: value for name, value in values.items() if name in self._their_inputs}
        # If it holds any output by name, the rest are inner values; otherwise all may be outputs under other names.
        answers = [name for name in values if name in self._their_outputs]
        answers = answers or [name for name in values if name not in self.inputs]
        if self.outputs and self.outputs.keys() != set(answers):
            raise UsageError(f"the samples of {self.path} do not all hold the same outputs")
        self.outputs = {name: values[name] for name in answers}
        outer = {*answers, *self.inputs}
        self.inner = {name: value for name, value in values.items() if name not in outer}


class _AnswersToCalls(_Answers):
    """Those of a program's calls, which have ids."""

    def __init__(self, calls: Calls, other: Side) -> None:
        super().__init__(calls.folder)
        self._their_inputs = other.inputs
        self.calls, self.ids = calls, [call.id for call in calls]
        self._by_id = {str(call.id): call for call in calls}
        held = Counter(name for call in calls for name in call.outputs)
        self.rare = [name for name, times in held.items() if times < len(self.ids)]
        self.turn_to(0, self.ids[0])

    def turn_to(self, place: int, id: int | str | None = None) -> bool:
        # Beside numbered calls, a file called cat.npz can only be meant by its place.
        is_by_place = id is None or (not str(id).isdecimal() and all(map(str.isdecimal, self._by_id)))
        wanted = str(place if is_by_place else id)
        if not (call := self._by_id.get(wanted) or self._by_id.get(wanted.lstrip("0") or "0")):
            return False
        self.inputs = self.calls.inputs_for(call, self._their_inputs)
        self.outputs = self.calls.read({name: each for name, each in call.outputs.items() if name not in self.rare})
        return True


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Recording(Side):
    """It gives its present answer whatever it is asked."""

    recording: _Answers

    @classmethod
    def of(cls, name: str, path: Path, *, is_float16: bool = False) -> "Recording":
        files = tuple(path.iterdir()) if path.is_dir() else (path,)
        side = cls(name=name, inputs={}, outputs={}, files=files, recording=_Answers(path))
        return side.in_float16() if is_float16 else side

    def in_float16(self) -> "Recording":
        return replace(self, precision=StatedPrecision(FLOAT16))

    def fitted_to(self, other: Side, sample: Values | None) -> "Recording":
        """Read the first answer."""
        side, path, answers = self, self.recording.path, self.recording
        if recorded_folder(str(path)):
            calls = getattr(self.recording, "calls", None) or Calls.named(str(path), other.inputs, other.files[:1])
            answers = of_calls = _AnswersToCalls(calls, other)
            if of_calls.rare and not answers.outputs:
                raise UsageError(f"no output is in all the calls of {path}: use it as --inputs, or name one call")
            notes = [*calls.manifest.notes(calls.model), *([only_at_times(of_calls.rare)] if of_calls.rare else [])]
            side = replace(self, precision=self.precision or _stated(calls), notes=tuple(notes))
        else:
            answers = _Answers(path, other)
        if not answers.outputs:
            raise UsageError(f"{path} holds no outputs")
        inputs = dict(other.inputs) or {name: Spec(Spec.of(value).dtype) for name, value in answers.inputs.items()}
        outputs = {name: Spec.of(value) for name, value in answers.outputs.items()}
        return replace(side, inputs=inputs, outputs=outputs, recording=answers)

    def run(self, feeds: Values) -> Values:
        return self.recording.outputs

    def run_as(self, role: Role, sample: Values, inputs: dict[str, str], names: dict[str, str]) -> Run:
        run = _RecordedRun(**vars(super().run_as(role, sample, inputs, names)))
        run.inner = self.recording.inner
        return run


def _stated(calls: Calls) -> StatedPrecision | None:
    precision = calls.manifest.precision or "float32"
    if precision not in _PRECISIONS:
        raise UsageError(f"{calls.folder} states the precision {precision!r}: use {listing(_PRECISIONS, last='or')}")
    return None if precision == "float32" else StatedPrecision(np.dtype(precision))


class _RecordedRun(Run):
    inner: Values

    def as_traced(self, other: Run) -> TracedRun | None:
        """A dump shares the model's names, so it stands in as the trace of a second copy of that model."""
        live = other.onnx
        if live is None or live.failure or not self.inner.keys() & live.graph.producer:
            return None
        values = {name: value for name, value in self.inner.items() if name in live.graph.producer}
        values |= {own: self.outputs[name] for name, own in live.names.items()}
        side = live.side
        if self.side.narrow == FLOAT16:
            side = side.with_graph(replace(side.graph, computes_in_float16=True))
        copy = _RecordedCopy(self.role, side, self.sample, live.inputs, live.names, live.feeds, self.outcome)
        copy.recorded = Trace(live.trace().values | values)
        copy.shared_names = frozenset(live.feeds | values)
        return copy


class _RecordedCopy(GraphRun):
    recorded: Trace

    def unfused_trace(self) -> Trace:
        return self.recorded


# What the report says


def only_at_times(outputs: Sequence[str]) -> str:
    return (
        f"Not compared, as only some of the recorded calls have {'them' if outputs[1:] else 'it'}: {quoted(outputs)}."
    )
