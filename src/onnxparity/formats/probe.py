"""What a framework or a file format must answer to be a side, and to show its inner values."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Dict, List

Arrays = Dict[str, Any]
Declared = Dict[str, List[Any]]
"""For each input or output, the name of its type and its shape. What is not known is None."""
Plan = Dict[str, Any]
"""What a probe has settled on, having seen the other side. Each request brings it along, as a worker may be new."""


@dataclass
class Operator:
    """A file's operator, a layer, or a pipeline's step."""

    label: str
    op: str
    reads: list[str]
    """The values that depend on an input. Weights are not listed."""
    outputs: list[str]
    narrow: str | None = None
    """The float type of its weights, if that is narrower than float32."""
    bits: int | None = None
    """The width of its integers, if it is quantized."""
    numbers: Sequence[float] = field(default_factory=list)
    """Its settings that are numbers."""


class Probe:
    """Answers the requests of a `ForeignSide`."""

    format = ""
    """What reports call the framework or the runtime."""
    is_origin = False
    """Whether ONNX files are made from it, and not the other way round."""
    puts_channels_last = False
    notes: Sequence[str] = ()
    """What the report should say of how it is run."""
    operators: list[Operator]
    """In an order that they can run in. Those of a source are known once it has been traced."""

    def version(self) -> str:
        raise NotImplementedError

    def declared(self) -> tuple[Declared, Declared]:
        """Give its inputs and its outputs, as far as it lists them."""
        return {}, {}

    def describe(self) -> dict[str, Any]:
        inputs, outputs = self.declared()
        return {
            "format": self.format,
            "is_origin": self.is_origin,
            "puts_channels_last": self.puts_channels_last,
            "notes": list(self.notes),
            "inputs": inputs,
            "outputs": outputs,
            "narrow": next((each.narrow for each in self.operators if each.narrow), None),
            "grids": {name: levels for name, levels in self.grids().items() if name in inputs},
            "bits": min((each.bits for each in self.operators if each.bits), default=None),
        }

    def plan(self, inputs: Declared, outputs: Declared, classes: list[Any] | None) -> Plan:
        """Fit itself to the other side's inputs and outputs, and to the classes that its scores are for."""
        return {}

    def open(self) -> None:
        """Load the model into its runtime, unless that has been done. A failure is the file's."""

    def run(self, feeds: Arrays, plan: Plan) -> Arrays:
        raise NotImplementedError

    def inner_values(self, feeds: Arrays, plan: Plan) -> Arrays:
        """Give what each operator makes, with the outputs under their own names."""
        raise NotImplementedError

    def grids(self) -> dict[str, list[float]]:
        """Give the step, the lowest and the highest number of each quantized value."""
        return {}

    def trace(self, feeds: Arrays, plan: Plan) -> dict[str, Any]:
        values = self.inner_values(feeds, plan)
        return {"values": values, "operators": [asdict(each) for each in self.operators], "grids": self.grids()}

    def weights(self, label: str) -> list[Any]:
        """Give what an operator has learnt, each array with its axes in the order that ONNX has."""
        return []

    def named_in(self, message: str) -> list[Any] | None:
        """Find the operator that an error is about: its label, its type, and whether the runtime lacks that type."""
        for key in ("label", "op"):
            for each in self.operators:
                word = getattr(each, key)
                if not word.isdecimal() and re.search(rf"(?<![\w/.]){re.escape(word)}(?![\w/])", message):
                    return [each.label, each.op, bool(_UNKNOWN.search(message))]
        return None

    def stops(self) -> list[list[str]]:
        """List the label and type of each operator, if `run_until` can stop at any of them."""
        return []

    def run_until(self, label: str, feeds: Arrays, plan: Plan) -> None:
        raise NotImplementedError

    def script(self, plan: Plan) -> str:
        """Write Python that computes the dict `outputs` from the dict `feeds`, and from its `path` or its `model`."""
        raise NotImplementedError


# As ncnn, LiteRT and OpenVINO put it.
_UNKNOWN = re.compile(
    "not exists or registered|unresolved custom op|Didn't find op|Select TensorFlow op"
    "|Cannot create|doesn't contain the operation"
)
