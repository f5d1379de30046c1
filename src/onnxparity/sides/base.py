"""What a side can do. The rest of the package asks a side or its run for a capability, and never for its class.

Every side can `run`. The other capabilities are absent unless a kind of side overrides them:

- `fragments`: it has an ONNX graph, any piece of which it can run on given values. That allows replay.
- `Run.traced`: it shows its inner values, their dataflow, and perhaps where in the source each comes from.
- `after`, `reseeded` and `with_draws`: it can be run after an earlier call, and with other or given random numbers.
- `folder` and `next_step`: it has a configuration, and perhaps another graph for the later steps of decoding.
- `batcher`: it merges the requests of several callers.
- `layouts`: it has a layout of its own, into which inputs are put, and out of which outputs are taken.
- `script`: it can be written out as Python that needs no onnxparity.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from onnxparity import deadline
from onnxparity.errors import RunError
from onnxparity.findings import Role
from onnxparity.graph import Graph, Node
from onnxparity.graph.trees import Ensemble
from onnxparity.once import once
from onnxparity.policy import RANGE_TAIL
from onnxparity.tensors.layout import Turn
from onnxparity.tensors.values import Array, DType, Spec, Value, Values, cast, is_float

_log = logging.getLogger(__name__)

if TYPE_CHECKING:
    from onnxparity.localize.region import Region
    from onnxparity.sides.onnx_side import GraphRun, OnnxSide
    from onnxparity.sides.pretrained.folder import Folder


class Batcher(Protocol):
    max_batch_size: int
    """The most rows that one request may hold; 0 for no limit."""

    def run_at_once(self, requests: list[Values]) -> tuple[list[Values], bool | None]:
        """Send the requests together. Gives the answers, and whether any were merged; None if that is unknown."""


@dataclass(frozen=True)
class Call:
    """One side, as a reproduction's script runs it."""

    code: str
    """Lines that compute `result` from the dict `inputs`."""
    version: str
    python: str | None = None
    """The interpreter of another environment."""
    path: str | None = None
    """An expression for its model's file."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """The variables that it needs, such as credentials, which are never written to a file."""


@dataclass
class Layouts:
    """The turns that put each input into a side's own layout, and each of its outputs into the other side's."""

    may_be_channels_last: bool
    inputs: dict[str, tuple[Turn, ...]] = field(default_factory=dict)
    outputs: dict[str, tuple[Turn, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Classifier:
    """The names of a classifier's two outputs, and the class of each column of its scores."""

    labels: str
    scores: str
    classes: list[str]


@dataclass(frozen=True)
class Levels:
    """The grid of a quantized value, in a file that is not ONNX."""

    step: float
    low: float
    high: float

    def rounded(self, array: Array) -> Array:
        return cast(np.clip(np.rint(array / self.step) * self.step, self.low, self.high), array.dtype)

    def clipped(self, array: Array) -> Array:
        """Cut off what lies outside the range. One that starts at zero, with many values below, stands for a Relu."""
        is_relu = self.low == 0 and np.mean(array < -self.step / 2) > RANGE_TAIL
        return np.clip(array, -np.inf if is_relu else self.low, self.high)


class Side(ABC):
    name: str
    """As the user would type it."""
    inputs: dict[str, Spec]
    outputs: dict[str, Spec]
    files: tuple[Path, ...] = ()
    """What it was read from, which no output may overwrite."""
    is_source = False
    """Whether it is a program that graphs are made from. It declares no types or shapes, and is not quantized."""
    is_recorded = False
    """Whether it only repeats what was computed earlier, and so takes no new input."""
    narrow: DType | None = None
    """A float type narrower than float32 that it computes in, where no graph says so."""
    bits: int | None = None
    """The width of its integers, if it is quantized and no graph says so."""
    input_levels: Mapping[str, Levels] = {}
    """The grids that it then puts its inputs on."""
    states_precision = False
    """Whether `narrow` and `bits` are known. A server or a recording may compute in anything."""
    layouts: Layouts | None = None
    widest_input = 0
    """If it declares no types, the bytes of the widest float that it may take."""
    takes_tables = False
    """Whether it is an estimator, whose inputs are rows in any float type."""
    columns: list[str] | None = None
    """The names of the columns that it was fitted on."""
    classifier: Classifier | None = None
    batcher: Batcher | None = None
    folder: "Folder | None" = None
    """The model's folder, with its configuration and perhaps its tokenizer."""
    pads_left = True
    """Whether it is meant to take text that is padded on the left."""

    @abstractmethod
    def run(self, feeds: Values) -> Values:
        """Run it exactly as its user would. Raises `RunError` if there is no answer."""

    def run_as(self, role: Role, sample: Values, inputs: dict[str, str], names: dict[str, str]) -> "Run":
        """Run it on a sample, given its own names for the inputs and the compared outputs. A failure is kept too."""
        feeds = {own: _typed(sample[name], self.inputs[own]) for name, own in inputs.items()}
        return self.run_class()(role, self, sample, inputs, names, feeds, _attempt(self, feeds, names))

    def run_class(self) -> type["Run"]:
        """The kind of run that offers this side's capabilities."""
        return Run

    def version(self) -> str | None:
        """What runs it, for reports."""
        return None

    @property
    def fragments(self) -> "OnnxSide | None":
        """The side as one that can run any piece of its graph."""
        return None

    def after(self, earlier: Values) -> "Side | None":
        """The side as it is after a call on these feeds; None if it cannot remember."""
        return None

    def reseeded(self) -> "Side | None":
        """The side with other random numbers, if every run of it gets the same seed."""
        return None

    def with_draws(self, draws: Sequence[Sequence[Array]], feeds: Values) -> "Side | None":
        """The side with given numbers for each of its random operations in turn: normal ones, and uniform ones.

        None unless, on these feeds, it has just that many such operations, and nothing else in it is random.
        """
        return None

    def also_given(self, feeds: Values) -> "Side | None":
        """The side with optional inputs set that it does not list; None if it has no such inputs."""
        return None

    def next_step(self) -> "Side":
        """The side as it takes the steps of decoding after the first."""
        return self

    def script(self, run: "Run", output: str, text_of: Callable[[Values], str]) -> Call | None:
        """Code that repeats a run and picks one output. `text_of` stores feeds, and gives an expression for them."""
        return None

    # A side that does not declare its inputs and outputs learns them from the other side and from the samples.

    def meet(self, other: "Side", sample: Values | None) -> None:  # noqa: B027
        """Settle `inputs`, given the other side and the first sample, if there is one yet."""

    def adopt(self, sample: Values) -> Values:
        """A user's sample under the names of `inputs`."""
        return sample

    def name_outputs(self, names: dict[str, str]) -> None:  # noqa: B027
        """Give nameless outputs the names that the other side has for them."""

    def recorded_inputs(self) -> Values:
        """The inputs that its present answer was recorded on, if it holds them."""
        return {}

    def advance(self) -> bool:
        """Go on to the next sample. False if it has no answer to one."""
        return True


@dataclass(eq=False)
class Run:
    """One side's answer to one sample."""

    role: Role
    side: Side
    sample: Values
    inputs: dict[str, str]
    """The side's own name for each input that it takes."""
    names: dict[str, str]
    """The side's own name for each output that is compared."""
    feeds: Values
    """The sample, under the side's names and in its types."""
    outcome: Values | RunError
    overlay: Callable[[Values], Values] | None = None
    """What was done to the side's answer to give `outcome`, and must be done to a second one too."""

    @property
    def failure(self) -> RunError | None:
        return self.outcome if isinstance(self.outcome, RunError) else None

    @property
    def outputs(self) -> Values:
        """The compared outputs, under the reference's names. Raises the failure, if there was one."""
        if isinstance(self.outcome, RunError):
            raise self.outcome
        return self.outcome

    def compared(self, values: Values) -> Values:
        """Pick the compared outputs from values under the side's own names."""
        return {name: values[own] for name, own in self.names.items()}

    def overlaid(self, values: Values) -> Values:
        """Pick the compared outputs, and do to them what was done to the run's own."""
        return self.overlay(self.compared(values)) if self.overlay else self.compared(values)

    @once
    def second_outcome(self) -> Values | RunError:
        """Ask the side the same again."""
        again = _attempt(self.side, self.feeds, self.names)
        return self.overlay(again) if self.overlay and not isinstance(again, RunError) else again

    def rerun(self, sample: Values | None = None, side: Side | None = None) -> "Run":
        """Run again, on another sample or with another side of the same names."""
        return (side or self.side).run_as(self.role, self.sample if sample is None else sample, self.inputs, self.names)

    @property
    def fragments(self) -> "GraphRun | None":
        """The run as one whose graph can be cut up and run again."""
        return None

    def traced(self, other: "Run") -> "TracedRun | None":
        """Get the run's inner values. `other` lends its dataflow to a side that has values and no graph."""
        return None


@dataclass
class Trace:
    """The inner values of a run."""

    values: Values
    """The feeds too."""
    failures: dict[Node, RunError] = field(default_factory=dict)
    """The nodes that do not run by themselves, in order."""
    blocked: dict[str, Node] = field(default_factory=dict)
    """The values that could not be had, each with the failed node that is the reason."""


@dataclass(frozen=True)
class Source:
    """A place in the program that a side is."""

    module: str
    module_class: str
    line: str | None
    """As `path:line`."""


@dataclass(frozen=True, eq=False)
class Weight:
    """Floats that a side has learnt, which a quantized copy of it should store rounded."""

    name: str
    reader: Node
    array: Array


class TracedRun(Run, ABC):
    """A run that can be looked into."""

    shared_names: frozenset[str] = frozenset()
    """Where its graph is the other side's, the values that it has of its own. They pair by name."""
    quantized_values: frozenset[str] = frozenset()
    """Those that one operation computes and puts on a grid. They are given as floats, like a dequantizer's result."""
    grids: Mapping[str, Levels] = {}
    """For a quantized file that is not ONNX, the grid of each value. These too are given as floats."""
    names_nodes = False
    """Whether findings list the nodes of its graph. A source is told by `source_of`."""

    @cached_property
    @abstractmethod
    def graph(self) -> Graph:
        """The dataflow of the compared outputs."""

    @abstractmethod
    def unfused_trace(self) -> Trace:
        """Get the inner values, with each node computed as it is written."""

    @cached_property
    def value_names(self) -> dict[str, str]:
        """The graph's name for each output that is compared."""
        return self.names

    def source_of(self, node: Node) -> Source | None:
        """Where in the program a node comes from."""
        return None

    def numbers_in(self, piece: Graph) -> list[float]:
        """The Python numbers that the program passes to a piece's operations."""
        return []

    def weights_of(self, piece: Graph) -> list[Weight]:
        """Get the weights that a piece computes with, in each form in which an exporter may store them."""
        return [
            Weight(name, piece.readers[name][0], constant.array())
            for name, constant in piece.used_constants.items()
            if is_float(constant.dtype) and name in piece.readers
        ]

    def ensemble(self) -> Ensemble | None:
        """Get the trees that it ends in, if it is an estimator that has some."""
        return None

    def source_at_fault(self, region: "Region") -> Source | None:
        """Find the part of the program that a region's error comes from."""
        return None


def _attempt(side: Side, feeds: Values, names: dict[str, str]) -> Values | RunError:
    deadline.check()
    try:
        values = side.run(feeds)
    except RunError as error:
        _log.debug("%s gives no answer: %s", side.name, error)
        return error
    return {name: values[own] for name, own in names.items()}


def _typed(value: Value, spec: Spec) -> Value:
    return cast(value, spec.dtype) if isinstance(value, np.ndarray) and spec.dtype is not None else value
