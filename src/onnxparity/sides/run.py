"""One side on one sample. Each kind of run is made when first needed, and kept."""

from functools import cached_property

import numpy as np

from onnxparity.errors import RunError
from onnxparity.findings import Role
from onnxparity.graph.model import Graph
from onnxparity.once import once
from onnxparity.sides.base import Side
from onnxparity.sides.onnx_side import Engine, OnnxSide
from onnxparity.sides.trace import Trace, trace
from onnxparity.tensors.values import Spec, Value, Values, cast


class Run:
    def __init__(self, role: Role, side: Side, sample: Values, inputs: dict[str, str], names: dict[str, str]) -> None:
        self.role = role
        self.side = side
        self.inputs = inputs
        """Its own name for each input that it takes."""
        self.feeds = {own: _typed(sample[name], side.inputs[own]) for name, own in inputs.items()}
        self.names = names
        """Its own name for each output that is compared."""

    @once
    def outcome(self) -> Values | RunError:
        return self._attempt()

    @once
    def second_outcome(self) -> Values | RunError:
        """What the side gives when it is asked the same again."""
        return self._attempt()

    def _attempt(self) -> Values | RunError:
        try:
            return self.compared(self.side.run(self.feeds))
        except RunError as error:
            return error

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


class TracedRun(Run):
    """A run that can be looked into."""

    @cached_property
    def graph(self) -> Graph:
        raise NotImplementedError

    @cached_property
    def trace(self) -> Trace:
        raise NotImplementedError

    @cached_property
    def value_names(self) -> dict[str, str]:
        """The graph's name for each output that is compared."""
        return self.names


class GraphRun(TracedRun):
    """A run whose graph can be cut up and run again."""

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


def _typed(value: Value, spec: Spec) -> Value:
    return cast(value, spec.dtype) if isinstance(value, np.ndarray) and spec.dtype is not None else value
