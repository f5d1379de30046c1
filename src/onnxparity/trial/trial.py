"""The runs of two sides on one sample. Each is made when first needed, and kept."""

from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property
from threading import Thread

import numpy as np

from onnxparity.errors import RunError
from onnxparity.findings import Role
from onnxparity.graph.model import Graph
from onnxparity.sides.base import Side
from onnxparity.sides.onnx_side import Engine, OnnxSide
from onnxparity.tensors.values import Spec, Value, Values, cast
from onnxparity.trial.pair import Pair, unchanged
from onnxparity.trial.trace import Trace, trace


class Run:
    """One side on one sample."""

    def __init__(self, role: Role, side: Side, sample: Values, inputs: dict[str, str], names: dict[str, str]) -> None:
        self.role = role
        self.side = side
        self.inputs = inputs
        """Its own name for each input that it takes."""
        self.feeds = {own: _typed(sample[name], side.inputs[own]) for name, own in inputs.items()}
        self.names = names
        """Its own name for each output that is compared."""
        self._outcome: Values | RunError | None = None

    def outcome(self) -> Values | RunError:
        if self._outcome is None:
            try:
                self._outcome = self.again()
            except RunError as error:
                self._outcome = error
        return self._outcome

    def again(self) -> Values:
        return self.compared(self.side.run(self.feeds))

    @property
    def failure(self) -> RunError | None:
        outcome = self.outcome()
        return outcome if isinstance(outcome, RunError) else None

    @property
    def outputs(self) -> Values:
        """As its user would get them, under the reference's names."""
        outcome = self.outcome()
        if isinstance(outcome, RunError):
            raise outcome
        return outcome

    def compared(self, values: Values) -> Values:
        return {name: values[own] for name, own in self.names.items()}


class GraphRun(Run):
    """A run that can be looked into."""

    side: OnnxSide

    @property
    def engine(self) -> Engine:
        return self.side.engine

    @cached_property
    def graph(self) -> Graph:
        """The part of the side's graph that the compared outputs need."""
        return self.side.graph.cut(self.names.values())

    @cached_property
    def glance(self) -> Trace:
        """Inner values from one run. A runtime that always optimizes may have fused the nodes that made them."""
        return trace(self.engine, self.graph, self.feeds)

    @cached_property
    def trace(self) -> Trace:
        """Inner values with each node run as it is written."""
        if self.engine.runtime.as_written is None:
            return trace(self.engine, self.graph, self.feeds, apart=True)
        return self.glance


class Trial:
    def __init__(self, pair: Pair, sample: Values, *, given: bool = True) -> None:
        self.pair = pair
        self.sample = sample
        self.given = given
        """Whether the user supplied the sample."""
        self.reference = run_of(
            "reference", pair.reference, sample, unchanged(pair.reference.inputs), unchanged(pair.outputs)
        )
        self.candidate = run_of("candidate", pair.candidate, sample, pair.inputs, pair.outputs)

    @property
    def runs(self) -> tuple[Run, Run]:
        return self.reference, self.candidate

    def other(self, run: Run) -> Run:
        return self.candidate if run.role == "reference" else self.reference

    @property
    def graph_runs(self) -> list[GraphRun]:
        return [run for run in self.runs if isinstance(run, GraphRun)]

    def run_both(self) -> None:
        """At the same time, since loading a model keeps only one core busy."""
        if self.reference.side is self.candidate.side:
            self.reference.outcome()
            return
        done: Future[object] = Future()

        def run_candidate() -> None:
            try:
                done.set_result(self.candidate.outcome())
            except Exception as error:
                done.set_exception(error)

        # A daemon, so that Ctrl-C does not wait for a side that hangs.
        Thread(target=run_candidate, daemon=True).start()
        self.reference.outcome()
        done.result()

    def with_side(self, role: Role, side: Side) -> "Trial":
        """The same sample with one side changed. The other keeps what it has run."""
        if role == "reference":
            trial = Trial(replace(self.pair, reference=side), self.sample, given=self.given)
            trial.candidate = self.candidate
        else:
            trial = Trial(replace(self.pair, candidate=side), self.sample, given=self.given)
            trial.reference = self.reference
        return trial


def run_of(role: Role, side: Side, sample: Values, inputs: dict[str, str], names: dict[str, str]) -> Run:
    return (GraphRun if isinstance(side, OnnxSide) else Run)(role, side, sample, inputs, names)


def _typed(value: Value, spec: Spec) -> Value:
    return cast(value, spec.dtype) if isinstance(value, np.ndarray) and spec.dtype is not None else value
