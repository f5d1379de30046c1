"""The parts that a side may have, each for something that it can do or is known of it, and what its methods give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from onnxparity.graph import Node
from onnxparity.policy import RANGE_TAIL
from onnxparity.tensors.layout import Turn
from onnxparity.tensors.values import Array, DType, Values, cast


class Batcher(Protocol):
    @property
    def max_batch_size(self) -> int:
        """The most rows that one request may hold; 0 for no limit."""

    def run_at_once(self, requests: list[Values]) -> tuple[list[Values], bool | None]:
        """Send the requests together. Gives the answers, and whether any were merged; None if that is unknown."""


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class StatedPrecision:
    """What a side without an ONNX graph computes in. A server or a recording does not tell."""

    narrow: DType | None = None
    """A float type narrower than float32."""
    bits: int | None = None
    """The width of its integers, if it is quantized."""
    input_levels: Mapping[str, Levels] = field(default_factory=dict)
    """The grids that it then puts its inputs on."""


@dataclass(frozen=True)
class Program:
    """Code that graphs are made from. It declares no types or shapes, and is not quantized."""

    widest_float: int
    """The bytes of the widest float that it may take."""


@dataclass(frozen=True)
class Table:
    """The rows that an estimator takes, in any float type."""

    columns: list[str] | None
    """The names of the columns that it was fitted on."""
    coded: Mapping[str, list[str]] = field(default_factory=dict)
    """For each column of text that it turns into numbers by itself, the texts in the order of their codes."""


class Playback(Protocol):
    """The answers of a side that only repeats what was computed earlier, and so takes no new input."""

    inputs: Values
    """Those that the present answer was recorded on, if the recording holds them."""
    ids: Sequence[int | str]
    """Of its answers. Empty if it has none, and answers the samples in their order."""
    rare: Sequence[str]
    """The outputs that only some of its answers have, and that it therefore does not give."""

    def turn_to(self, place: int, id: int | str | None = None) -> bool:
        """Take up the answer for a sample: by its id if it has one, or else by its place. False if there is none."""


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
    host: str | None = None
    """Where it must run, if not on this machine. `python` is then quoted for its shell."""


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
