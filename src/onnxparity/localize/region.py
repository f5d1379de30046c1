"""A piece of each graph that should compute one value from the same inputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import chain

import numpy as np

from onnxparity.errors import RunError
from onnxparity.findings import Gap
from onnxparity.graph import Constant, Graph, Node
from onnxparity.graph.changes import Change, changes
from onnxparity.graph.edit import with_constants
from onnxparity.graph.likeness import SETTING_SIZE, is_narrowed
from onnxparity.graph.quantization import scale_and_zero
from onnxparity.localize.misquantized import Misquantization, misquantized
from onnxparity.noise.allowance import Allowance
from onnxparity.noise.declared import (
    DeclaredPrecision,
    exported_precision,
    is_quantized_alone,
    narrower_type,
    stated_bits,
)
from onnxparity.noise.measure import least_quantization_noise, measure, sampled
from onnxparity.once import once
from onnxparity.policy import DRAWS_TO_CONFIRM, FEW_ELEMENTS, LAST_BITS, LIMIT, REQUANTIZED
from onnxparity.sides.side import Fragment, Run
from onnxparity.sides.trace import Tensors
from onnxparity.tensors.distance import length_of_difference
from onnxparity.tensors.values import Array, Value, Values, cast, holds_floats, is_float, sample


@dataclass(frozen=True, eq=False)
class Region:
    """The base's and the subject's pieces for one value, with the result of the subject's replay."""

    base: Fragment
    subject: Fragment
    sources: dict[str, str]
    """The base's name for each input of the subject's piece."""
    actual: Value | RunError
    """What the subject's piece gives on the base's values."""
    values: Values
    """All the base's inner values."""

    @property
    def expected(self) -> Value:
        return self.values[self.base.output]

    @property
    def by_role(self) -> tuple[Fragment, Fragment]:
        """The reference's piece, and the candidate's."""
        return (self.base, self.subject) if self.base.run.role == "reference" else (self.subject, self.base)

    @property
    def results_by_role(self) -> tuple[Value, Value]:
        return (self.expected, self.actual) if self.base.run.role == "reference" else (self.actual, self.expected)

    @cached_property
    def changes(self) -> list[Change]:
        """What was edited, from the reference's piece to the candidate's."""
        reference, candidate = self.by_role
        inputs = self.sources if reference is self.base else {theirs: own for own, theirs in self.sources.items()}
        return changes(reference.graph, candidate.graph, inputs)

    @property
    def has_edited_setting(self) -> bool:
        """Whether an attribute or a small constant changed while the nodes stayed. Reads no large weights."""
        reference, candidate = (replace(part.graph, constants=small_constants(part.graph)) for part in self.by_role)
        found = changes(reference, candidate, {})
        return bool(found) and not any(change.structural for change in found)

    @once
    def misquantization(self) -> Misquantization | None:
        """Find what a quantized subject's piece stores wrongly, whatever the allowance says."""
        base, subject, expected, actual = self.base, self.subject, self.expected, self.actual
        if not is_quantized_alone(subject.graph, base.graph):
            return None
        if not (holds_floats(expected) and holds_floats(actual) and expected.shape == actual.shape):
            return None
        return misquantized(base, subject, expected, actual)

    @once
    def allowance(self) -> Allowance:
        """Measure one piece's rounding and, if that falls short, the other's too. The likelier one goes first."""
        allowance = Allowance.around({self.base.output: self.expected})
        if isinstance(self.actual, RunError):
            return allowance.joined(self._rounding_of(self.base, self.subject)) if self.base.can_run else allowance
        if known := self._rounding_without_edits() or self._rounding_on_one_grid():
            return known
        parts = [(self.base, self.subject)] * self.base.can_run + [(self.subject, self.base)]
        tries = [(*pair, 0) for pair in parts]
        if is_quantized_alone(self.subject.graph, self.base.graph):
            if holds_floats(self.actual) and holds_floats(self.expected):
                subject = self.subject
                level = least_quantization_noise(subject.engine, subject.graph, subject.feeds, self.actual)
                noise = np.broadcast_to(np.float32(level), self.expected.shape)
                allowance = replace(allowance, noise={self.base.output: noise})
                if allowance.admits({self.base.output: self.actual}):
                    return allowance
            tries = [tries[-1], (self.subject, self.base, DRAWS_TO_CONFIRM), *tries[:-1]]
        for part, other, draws in tries:
            allowance = allowance.joined(self._rounding_of(part, other, draws))
            if allowance.admits({self.base.output: self.actual}):
                return allowance
        last_resorts = chain(self._rounding_of_tied_weights(), self._rounding_of_stated_weights())
        return reduce(Allowance.joined, last_resorts, allowance)

    def _rounding_of_stated_weights(self) -> Iterator[Allowance]:
        """Measure what it does to the subject's piece to round its weights, as a quantized base that is not ONNX has.

        Noise on the inputs mostly stands in for that, but not on a smooth picture, over which a weight's error adds up.
        """
        graph, bits = self.subject.graph, stated_bits(self.base.graph)
        weights = {
            name: each for name, each in graph.used_constants.items() if len(each.shape) > 1 and is_float(each.dtype)
        }
        if bits and weights and holds_floats(self.actual):
            rng = np.random.default_rng(0)
            dithered = {name: Constant.of(_dithered(each.array(), bits, rng)) for name, each in weights.items()}
            if holds_floats(result := self.subject.result_of(with_constants(graph, dithered))):
                yield sampled({self.base.output: self.actual}, {self.base.output: result}).levelled()

    def _rounding_of_tied_weights(self) -> Iterator[Allowance]:
        """Measure what it does to a piece that quantizes its own weights if those on a boundary go the other way.

        A symmetric range puts each channel's largest weight there, and a module multiplies where a graph divides.
        """
        graph = self.subject.graph
        names = {node.inputs[0] for node in graph.nodes if node.op == "QuantizeLinear"} & graph.used_constants.keys()
        weights = {name: graph.constants[name].array() for name in names if not self.base.can_run}
        for sign in (-1, 1) if weights and holds_floats(self.actual) else ():
            factor, output = 1 + sign * LAST_BITS, self.base.output
            nudged = {name: Constant.of(each * factor) for name, each in weights.items()}
            if holds_floats(result := self.subject.result_of(with_constants(graph, nudged))):
                yield sampled({output: self.actual}, {output: result})

    def _rounding_without_edits(self) -> Allowance | None:
        """Give the rounding of a narrow piece with the base's constants, if their edits are nearly all of its error.

        A narrow type's allowance is wide enough to hide an edit of a few steps, which no conversion makes.
        """
        base, subject = self.base.graph, self.subject.graph
        if not (self.base.can_run and narrower_type(subject, than=base) and self.has_edited_setting):
            return None
        order = 1 if self.base.run.role == "reference" else -1
        edits = [change.constants[::order] for change in self.changes if change.constants]
        restored = {
            own: Constant.of(cast(base.constants[theirs].array(), subject.constants[own].dtype))
            for theirs, own in edits
            if not is_narrowed(base.constants[theirs].array(), subject.constants[own].array())
        }
        result = self.subject.edited(with_constants(subject, restored)).result() if restored else None
        expected, actual = self.expected, self.actual
        if not (holds_floats(expected) and holds_floats(actual) and holds_floats(result)):
            return None
        left, whole = length_of_difference(expected, result), length_of_difference(expected, actual)
        return sampled({self.base.output: expected}, {self.base.output: result}) if LIMIT * left < whole else None

    def _rounding_on_one_grid(self) -> Allowance | None:
        """Allow a step on a minority of values, if a module's result lies on the grid that the graph's piece ends in.

        The module is then quantized alike, so the graph's quantization earns nothing more.
        """
        graph = self.subject.graph
        last = graph.producer.get(self.subject.output)
        grid = scale_and_zero(graph, last) if last and last.op == "DequantizeLinear" else None
        if self.base.can_run or not (grid and grid[0] > 0 and holds_floats(self.expected)):
            return None
        levels = sample(self.expected, 4096) / grid[0]
        # Float32 keeps a level of an 8-bit or a 16-bit grid to within a hundredth.
        if len(np.unique(levels)) < FEW_ELEMENTS or not np.allclose(levels, np.round(levels), 0, 0.01):
            return None
        noise = np.broadcast_to(np.float32(grid[0] * math.sqrt(REQUANTIZED) / LIMIT), self.expected.shape)
        return Allowance({self.base.output: self.expected}, {self.base.output: noise})

    def _rounding_of(self, part: Fragment, other: Fragment, draws: int = 0) -> Allowance:
        """Measure one piece's rounding around the base's result, at the other's precision if that is the coarser."""
        exported = None if other.can_run else exported_precision(part.graph)
        narrow = narrower_type(other.graph, than=part.graph) or exported
        values = self.values if part is self.base else part.trace().values
        is_quantized = is_quantized_alone(part.graph, other.graph)
        precision = DeclaredPrecision(narrow, is_quantized, bits=stated_bits(other.graph))
        own = measure(part.engine, part.graph, values, precision, draws)
        # Within one region, a grid's noise does not depend on the size of the element.
        own = own.levelled() if is_quantized or precision.bits else own
        own = own.centred_on({self.base.output: self.expected}, {self.base.output: part.output})
        if levels := other.run.grids.get(other.output):
            noise = np.broadcast_to(np.float32(levels.step / 2), self.expected.shape)
            return own.joined(replace(own, noise={self.base.output: noise}))
        return own

    @once
    def score(self) -> float:
        """Give the region's own error in units of its rounding; infinite if the subject's piece fails."""
        if wrong := self.misquantization():
            return LIMIT * wrong.growth
        actual = self.actual
        return math.inf if isinstance(actual, RunError) else self.allowance().score({self.base.output: actual})

    def admits(self, result: Value | RunError, instead_of: Value | RunError = None) -> bool:
        """Say whether a result is within rounding of the base's value, or of `instead_of` in its place."""
        if isinstance(result, RunError) or isinstance(instead_of, RunError):
            return False
        own = self.allowance()
        allowance = own if instead_of is None else own.centred_on({self.base.output: instead_of})
        return allowance.admits({self.base.output: result})

    def is_cured(self, result: Value | RunError, instead_of: Value | RunError = None) -> bool:
        """Say whether an experiment's result agrees, as for `admits`, and has lost most of the region's error."""
        if not self.admits(result, instead_of) or isinstance(self.actual, RunError):
            return self.admits(result, instead_of)
        name, right = self.base.output, self.expected if instead_of is None else instead_of
        wrong = self.expected if right is self.actual else self.actual
        # What is stored wrongly may be within the allowance, so that any edit would seem to cure it.
        if (stored := self.misquantization()) and not stored.is_removed(right, wrong, result):
            return False
        return self.allowance().centred_on({name: right}).is_cured({name: wrong}, {name: result})

    @once
    def gap(self) -> Gap | None:
        """Give the gap between the two pieces' results; None if the subject's piece fails."""
        if isinstance(self.actual, RunError):
            return None
        ours, theirs = self.results_by_role
        gaps = self.allowance().centred_on({self.base.output: ours}).gaps({self.base.output: theirs})
        return replace(min(gaps, key=lambda gap: gap.agrees), name=self.by_role[1].output)


def _dithered(weight: Array, bits: int, rng: np.random.Generator) -> Array:
    """Move each weight by up to half a step of a symmetric grid for each output channel."""
    steps = np.abs(weight).max(axis=tuple(range(1, weight.ndim)), keepdims=True) / 2 ** (bits - 1)
    return cast(weight + steps * rng.uniform(-0.5, 0.5, weight.shape), weight.dtype)


def small_constants(graph: Graph) -> dict[str, Constant]:
    """Give the constants that are settings, and cheap to read."""
    return {name: constant for name, constant in graph.used_constants.items() if constant.size <= SETTING_SIZE}


def first_failing_node(run: Run | None) -> tuple[Node, Fragment] | None:
    """Find the first node of a run's graph that does not run by itself, and cut it out."""
    if not (run and run.fragments and (traced := run.fragments.unfused_trace()).failures):
        return None
    node = next(iter(traced.failures))
    alone = run.fragments.graph.cut(node.outputs[:1], Tensors(traced.values))
    return node, Fragment(run.fragments, alone, traced.values)
