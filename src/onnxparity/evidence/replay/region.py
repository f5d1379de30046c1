"""A piece of each graph that should compute one value from the same inputs, and the nodes to name for it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import chain

import numpy as np

from onnxparity.errors import RunError
from onnxparity.evidence.misquantized import Misquantization, misquantized
from onnxparity.evidence.rounding.allowance import Allowance
from onnxparity.evidence.rounding.measure import least_quantization_noise, measure_rounding, sampled
from onnxparity.findings import Gap
from onnxparity.graph import Constant, Graph, Node
from onnxparity.graph.edit import with_constants
from onnxparity.graph.likeness import SETTING_SIZE, Change, changes, is_narrowed, only_retypes
from onnxparity.graph.model import DRAW_KEY
from onnxparity.graph.precision import (
    DeclaredPrecision,
    exported_precision,
    is_quantized_alone,
    narrower_type,
    stated_bits,
)
from onnxparity.graph.quantization import scale_and_zero
from onnxparity.once import once
from onnxparity.policy import DRAWS_TO_CONFIRM, FEW_ELEMENTS, FEW_NODES, LAST_BITS, LIMIT, REQUANTIZED
from onnxparity.sides.engine import Tensors
from onnxparity.sides.side import Fragment, Run
from onnxparity.tensors.distance import length_of_difference
from onnxparity.tensors.values import Array, Value, Values, cast, holds_floats, is_float, sample


@dataclass(frozen=True, eq=False)
class Region:
    """Both sides' pieces for one value, with the result of the replay."""

    traced: Fragment
    replayed: Fragment
    sources: dict[str, str]
    """The traced side's name for each input of the replayed side's piece."""
    actual: Value | RunError
    """What the replayed side's piece gives on the traced side's values."""
    values: Values
    """All the traced side's inner values."""

    @property
    def expected(self) -> Value:
        return self.values[self.traced.output]

    @property
    def by_role(self) -> tuple[Fragment, Fragment]:
        """The reference's piece, and the candidate's."""
        return (self.traced, self.replayed) if self.traced.run.role == "reference" else (self.replayed, self.traced)

    @property
    def results_by_role(self) -> tuple[Value, Value]:
        return (self.expected, self.actual) if self.traced.run.role == "reference" else (self.actual, self.expected)

    @cached_property
    def changes(self) -> list[Change]:
        """What was edited, from the reference's piece to the candidate's."""
        reference, candidate = self.by_role
        inputs = self.sources if reference is self.traced else {theirs: own for own, theirs in self.sources.items()}
        return changes(reference.graph, candidate.graph, inputs)

    @property
    def has_edited_setting(self) -> bool:
        """Whether an attribute or a small constant changed while the nodes stayed. Reads no large weights."""
        reference, candidate = (replace(part.graph, constants=small_constants(part.graph)) for part in self.by_role)
        found = changes(reference, candidate, {})
        return bool(found) and not any(change.structural for change in found)

    @once
    def misquantization(self) -> Misquantization | None:
        """Find what the replayed piece stores wrongly if it alone is quantized, whatever the allowance says."""
        traced, replayed, expected, actual = self.traced, self.replayed, self.expected, self.actual
        if not is_quantized_alone(replayed.graph, traced.graph):
            return None
        if not (holds_floats(expected) and holds_floats(actual) and expected.shape == actual.shape):
            return None
        return misquantized(traced, replayed, expected, actual)

    @once
    def allowance(self) -> Allowance:
        """Measure one piece's rounding and, if that falls short, the other's too. The likelier one goes first."""
        allowance = Allowance.around({self.traced.output: self.expected})
        if isinstance(self.actual, RunError):
            return allowance.joined(self._rounding_of(self.traced, self.replayed)) if self.traced.can_run else allowance
        if known := self._rounding_without_edits() or self._rounding_on_one_grid():
            return known
        tries = [(self.replayed, self.traced, 0)]
        if self.traced.can_run:
            tries.insert(0, (self.traced, self.replayed, 0))
        if is_quantized_alone(self.replayed.graph, self.traced.graph):
            if holds_floats(self.actual) and holds_floats(self.expected):
                replayed = self.replayed
                level = least_quantization_noise(replayed.engine, replayed.graph, replayed.feeds, self.actual)
                noise = np.broadcast_to(np.float32(level), self.expected.shape)
                allowance = replace(allowance, noise={self.traced.output: noise})
                if allowance.admits({self.traced.output: self.actual}):
                    return allowance
            tries = [tries[-1], (self.replayed, self.traced, DRAWS_TO_CONFIRM), *tries[:-1]]
        for part, other, draws in tries:
            allowance = allowance.joined(self._rounding_of(part, other, draws))
            if allowance.admits({self.traced.output: self.actual}):
                return allowance
        last_resorts = chain(self._rounding_of_tied_weights(), self._rounding_of_stated_weights())
        return reduce(Allowance.joined, last_resorts, allowance)

    def _rounding_of_stated_weights(self) -> Iterator[Allowance]:
        """Measure what it does to the replayed piece to round its weights, as a quantized file that is not ONNX has.

        Noise on the inputs mostly stands in for that, but not on a smooth picture, over which a weight's error adds up.
        """
        graph, bits = self.replayed.graph, stated_bits(self.traced.graph)
        weights = {
            name: each for name, each in graph.used_constants.items() if len(each.shape) > 1 and is_float(each.dtype)
        }
        if bits and weights and holds_floats(self.actual):
            rng = np.random.default_rng(0)
            dithered = {name: Constant.of(_dithered(each.array(), bits, rng)) for name, each in weights.items()}
            if holds_floats(result := self.replayed.result_of(with_constants(graph, dithered))):
                yield sampled({self.traced.output: self.actual}, {self.traced.output: result}).levelled()

    def _rounding_of_tied_weights(self) -> Iterator[Allowance]:
        """Measure what it does to a piece that quantizes its own weights if those on a boundary go the other way.

        A symmetric range puts each channel's largest weight there, and a module multiplies where a graph divides.
        """
        graph = self.replayed.graph
        names = {node.inputs[0] for node in graph.nodes if node.op == "QuantizeLinear"} & graph.used_constants.keys()
        weights = {name: graph.constants[name].array() for name in names if not self.traced.can_run}
        for sign in (-1, 1) if weights and holds_floats(self.actual) else ():
            factor, output = 1 + sign * LAST_BITS, self.traced.output
            nudged = {name: Constant.of(each * factor) for name, each in weights.items()}
            if holds_floats(result := self.replayed.result_of(with_constants(graph, nudged))):
                yield sampled({output: self.actual}, {output: result})

    def _rounding_without_edits(self) -> Allowance | None:
        """Give the rounding of a narrow piece with the traced constants, if their edits are nearly all of its error.

        A narrow type's allowance is wide enough to hide an edit of a few steps, which no conversion makes.
        """
        traced, replayed = self.traced.graph, self.replayed.graph
        if not (self.traced.can_run and narrower_type(replayed, than=traced) and self.has_edited_setting):
            return None
        order = 1 if self.traced.run.role == "reference" else -1
        edits = [change.constants[::order] for change in self.changes if change.constants]
        restored = {
            own: Constant.of(cast(traced.constants[theirs].array(), replayed.constants[own].dtype))
            for theirs, own in edits
            if not is_narrowed(traced.constants[theirs].array(), replayed.constants[own].array())
        }
        result = self.replayed.edited(with_constants(replayed, restored)).result() if restored else None
        expected, actual = self.expected, self.actual
        if not (holds_floats(expected) and holds_floats(actual) and holds_floats(result)):
            return None
        left, whole = length_of_difference(expected, result), length_of_difference(expected, actual)
        return sampled({self.traced.output: expected}, {self.traced.output: result}) if LIMIT * left < whole else None

    def _rounding_on_one_grid(self) -> Allowance | None:
        """Allow a step on a minority of values, if a module's result lies on the grid that the graph's piece ends in.

        The module is then quantized alike, so the graph's quantization earns nothing more.
        """
        graph = self.replayed.graph
        last = graph.producer.get(self.replayed.output)
        grid = scale_and_zero(graph, last) if last and last.op == "DequantizeLinear" else None
        if self.traced.can_run or not (grid and grid[0] > 0 and holds_floats(self.expected)):
            return None
        levels = sample(self.expected, 4096) / grid[0]
        # Float32 keeps a level of an 8-bit or a 16-bit grid to within a hundredth.
        if len(np.unique(levels)) < FEW_ELEMENTS or not np.allclose(levels, np.round(levels), 0, 0.01):
            return None
        noise = np.broadcast_to(np.float32(grid[0] * math.sqrt(REQUANTIZED) / LIMIT), self.expected.shape)
        return Allowance({self.traced.output: self.expected}, {self.traced.output: noise})

    def _rounding_of(self, part: Fragment, other: Fragment, draws: int = 0) -> Allowance:
        """Measure one piece's rounding around the traced result, at the other's precision if that is the coarser."""
        exported = None if other.can_run else exported_precision(part.graph)
        narrow = narrower_type(other.graph, than=part.graph) or exported
        values = self.values if part is self.traced else part.trace().values
        is_quantized = is_quantized_alone(part.graph, other.graph)
        sums_narrowly = bool(narrow) and other.graph.sums_in_float16
        precision = DeclaredPrecision(narrow, is_quantized, bits=stated_bits(other.graph), sums_narrowly=sums_narrowly)
        own = measure_rounding(part.engine, part.graph, values, precision, draws)
        # Within one region, a grid's noise does not depend on the size of the element.
        own = own.levelled() if is_quantized or precision.bits else own
        own = own.centred_on({self.traced.output: self.expected}, {self.traced.output: part.output})
        if levels := other.run.grids.get(other.output):
            noise = np.broadcast_to(np.float32(levels.step / 2), self.expected.shape)
            return own.joined(replace(own, noise={self.traced.output: noise}))
        return own

    @once
    def score(self) -> float:
        """Give the region's own error in units of its rounding; infinite if the replayed side's piece fails."""
        if wrong := self.misquantization():
            return LIMIT * wrong.growth
        actual = self.actual
        return math.inf if isinstance(actual, RunError) else self.allowance().score({self.traced.output: actual})

    def admits(self, result: Value | RunError, instead_of: Value | RunError = None) -> bool:
        """Say whether a result is within rounding of the traced side's value, or of `instead_of` in its place."""
        if isinstance(result, RunError) or isinstance(instead_of, RunError):
            return False
        own = self.allowance()
        allowance = own if instead_of is None else own.centred_on({self.traced.output: instead_of})
        return allowance.admits({self.traced.output: result})

    def is_fixed_by(self, result: Value | RunError, instead_of: Value | RunError = None) -> bool:
        """Say whether an experiment's result agrees, as for `admits`, and has lost most of the region's error."""
        if not (agrees := self.admits(result, instead_of)) or isinstance(self.actual, RunError):
            return agrees
        name, right = self.traced.output, self.expected if instead_of is None else instead_of
        wrong = self.expected if right is self.actual else self.actual
        # What is stored wrongly may be within the allowance, so that any edit would seem to fix it.
        if (stored := self.misquantization()) and not stored.is_removed(right, wrong, result):
            return False
        return self.allowance().centred_on({name: right}).confirms_fix({name: wrong}, {name: result})

    @once
    def gap(self) -> Gap | None:
        """Give the gap between the two pieces' results; None if the replayed side's piece fails."""
        if isinstance(self.actual, RunError):
            return None
        ours, theirs = self.results_by_role
        gaps = self.allowance().centred_on({self.traced.output: ours}).gaps({self.traced.output: theirs})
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
    if not (run and run.onnx and (trace := run.onnx.unfused_trace()).failures):
        return None
    node = next(iter(trace.failures))
    alone = run.onnx.graph.cut(node.outputs[:1], Tensors(trace.values))
    return node, Fragment(run.onnx, alone, trace.values)


def nodes_to_name(region: Region, part: Fragment) -> list[Node]:
    """Choose the nodes that a finding names: all of a small piece, and of a large one those that changed."""
    nodes = [node for node in part.graph.nodes if not _is_plumbing(part, node)] or list(part.graph.nodes)
    if max(len(region.traced.graph.nodes), len(region.replayed.graph.nodes)) <= FEW_NODES:
        return nodes
    changed = {node for change in region.changes for node in change.nodes}
    edited = {node for change in region.changes if not change.structural for node in change.nodes}
    if part is region.replayed:
        edited.update(_wrong_shape_node(region))
    elif misshaping_node(region):
        edited.update(_size_nodes(part)[-1:])
    nodes = [node for node in nodes if node in changed | edited] or (nodes[-1:] if changed else nodes)
    # An optimizer folds the nodes that compute shapes and constants, so their going says little.
    on_data = [node for node in nodes if node in edited or node.outputs[0] in part.run.graph.data]
    return on_data if len(nodes) > FEW_NODES and on_data else nodes


def misshaping_node(region: Region) -> Node | None:
    """Find the replayed node that works out wrong sizes, if its result has another shape than the traced one."""
    ours, theirs = region.expected, region.actual
    if not (isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray)) or ours.shape == theirs.shape:
        return None
    nodes = _wrong_shape_node(region)
    return next((node for node in nodes if region.replayed.trace().values[node.outputs[0]].ndim <= 1), None)


def _size_nodes(part: Fragment) -> list[Node]:
    graph = part.run.graph
    return [node for node in part.graph.nodes if (name := node.outputs[0]) in graph.variable and name not in graph.data]


def _is_plumbing(part: Fragment, node: Node) -> bool:
    """Say whether the node is a conversion's cast, an exporter's copy of a weight, or a step towards fixed draws."""
    if DRAW_KEY in node.metadata:
        return any(each.label == node.label for each in part.graph.readers.get(node.outputs[0], ()))
    return only_retypes(part.graph, node) and (node.op == "Cast" or node.outputs[0] not in part.run.graph.variable)


def _wrong_shape_node(region: Region) -> list[Node]:
    """Find the last replayed node that works out, from shapes alone, a value that the traced piece never sees."""
    traced, replayed = region.traced, region.replayed
    if not traced.can_run:  # a module keeps its shapes in Python
        return []
    known: list[Value] = [region.values.get(name) for name in traced.graph.readers.keys() - traced.run.graph.data]
    known += [constant.array() for constant in small_constants(traced.graph).values()]
    for node in reversed(_size_nodes(replayed)):
        value = replayed.trace().values.get(node.outputs[0])
        if isinstance(value, np.ndarray) and not any(np.array_equal(value, other) for other in known):
            return [node]
    return []


def main_path(region: Region) -> list[Node]:
    """List the operations from the region's latest input on. A mask that was built long before is not its work."""
    piece, whole = region.traced.graph, region.traced.run.graph
    made = [name for name in piece.inputs if name in whole.data and name in whole.producer]
    starts = sorted(made, key=whole.place_of)[-1:] or piece.inputs
    return list(piece.downstream(starts)) or list(piece.nodes)
