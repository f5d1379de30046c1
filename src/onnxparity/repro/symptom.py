"""What goes wrong at a site. Shrinking keeps a step only if the same thing still does."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from onnxparity.causes.explanation import Piece, Site
from onnxparity.errors import RunError
from onnxparity.evidence.rounding.allowance import Allowance
from onnxparity.evidence.rounding.measure import measure_rounding
from onnxparity.findings import Role
from onnxparity.graph.precision import DeclaredPrecision, is_quantized_alone, narrower_type
from onnxparity.graph.serialize import to_proto
from onnxparity.graph.validity import violation_in
from onnxparity.report.statement import say
from onnxparity.sides.engine import trace
from onnxparity.tensors.values import Array, Values, is_float, same_bits, widened


@dataclass(frozen=True)
class Symptom:
    """How a site goes wrong, in terms that stay the same as it shrinks."""

    kind: Literal["invalid", "fails", "shape", "nan", "values"]
    role: Role = "candidate"
    message: str = ""
    """The checker's or the runtime's."""


@dataclass(frozen=True)
class Sighting:
    """A symptom as one run showed it, with the results and the tolerance that a reproduction checks."""

    symptom: Symptom
    output: int = 0
    """The position of the output that differs."""
    results: dict[Role, Array] = field(default_factory=dict)
    tolerance: Array | None = None

    @classmethod
    def of(cls, allowance: Allowance, name: str, actual: Array, output: int) -> "Sighting | None":
        """Describe how `actual` differs; None if the allowance admits it."""
        if allowance.only([name]).admits({name: actual}):
            return None
        expected = allowance.expected[name]
        is_reshaped = expected.shape != actual.shape
        symptom = Symptom("shape" if is_reshaped else "nan" if _has_stray(expected, actual) else "values")
        return cls(symptom, output, {"reference": expected, "candidate": actual}, allowance.tolerance(name, actual))


def sighting_at(site: Site, *, checked: bool = False) -> Sighting | None:
    """Run the site's pieces, and give what goes wrong, if anything. With `checked`, ask ONNX's checker first."""
    results: dict[Role, list[Array]] = {}
    failures = []
    for role, piece in site.pieces.items():
        feeds = piece.feeds(site.inputs)
        if checked and (violation := violation_in(to_proto(piece.graph, feeds, typed_outputs=True))):
            return Sighting(Symptom("invalid", role, say(violation.message)))
        try:
            results[role] = list(piece.engine.run(piece.graph, feeds).values())
        except RunError as error:
            failures.append(Symptom("fails", role, f"{error.how}: {error}"))
    if failures or len(results) < 2:
        return Sighting(failures[0]) if len(failures) == 1 else None
    for index, (expected, actual) in enumerate(zip(*results.values(), strict=True)):
        if not (isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)) or same_bits(expected, actual):
            continue
        if sighting := Sighting.of(_allowance(site, index, expected), "", actual, index):
            return sighting
    return None


def _allowance(site: Site, index: int, expected: Array) -> Allowance:
    """Measure the wider of the two pieces' rounding, at the precision of the coarser."""
    allowance = Allowance.around({"": expected})
    pieces = list(site.pieces.values())
    for piece, other in (pieces, pieces[::-1]):
        narrow = narrower_type(other.graph, than=piece.graph)
        precision = DeclaredPrecision(narrow, is_quantized_alone(piece.graph, other.graph))
        own = measure_rounding(piece.engine, piece.graph, values_in(piece, site), precision)
        allowance = allowance.joined(own.centred_on({"": expected}, {"": piece.graph.outputs[index]}))
    return allowance


def values_in(piece: Piece, site: Site) -> Values:
    return trace(piece.engine, piece.graph, piece.feeds(site.inputs)).values


def _has_stray(expected: Array, actual: Array) -> bool:
    are_floats = is_float(expected.dtype) and is_float(actual.dtype)
    return are_floats and bool((np.isfinite(widened(expected)) != np.isfinite(widened(actual))).any())
