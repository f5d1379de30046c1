"""Matching each operation of a float16 or quantized graph with the reference's, which needs no run."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

import onnx

from onnxparity import progress
from onnxparity.evidence.proof.lowering import Lowered, Operation
from onnxparity.evidence.proof.weights import is_rounding_of
from onnxparity.graph import Constant, Graph, Node, ops
from onnxparity.graph.likeness import SETTING_SIZE, Likeness, setting_likeness
from onnxparity.graph.model import bodies
from onnxparity.graph.quantization import integer_grid

Bounds = tuple[float, float]


@dataclass(frozen=True)
class Edit:
    """A node that is the reference's, but for a constant or an attribute that no rounding gives."""

    node: Node
    name: str


@dataclass
class Proof:
    """How far the replayed graph is the other with some values rounded. Its names are the replayed side's."""

    partners: dict[str, str]
    """The traced side's name for each value. Behind an open node, that is an assumption."""
    first_of: Callable[[str], str]
    """Gives the name under which a traced value is a partner. Equal values share one."""
    operations: int = 0
    open: dict[Node, Edit | None] = field(default_factory=dict)
    """The nodes that could not be proved."""
    has_same_outputs: bool = False
    cut_later: dict[Node, Bounds] = field(default_factory=dict)
    """For a quantizer, the bounds of the Relu or Clip that the traced side has there. Clipping to these is free."""
    settings: dict[str, Constant] = field(default_factory=dict)
    """The traced side's value of each small constant. A narrow type may have clamped it, which only a run can judge."""

    @property
    def is_complete(self) -> bool:
        return self.has_same_outputs and not self.open

    @property
    def edits(self) -> list[Edit]:
        """List the edits, if they are all that is open. Beside a rewrite, another constant may well be right."""
        edits = list(filter(None, self.open.values()))
        return edits if self.has_same_outputs and len(edits) == len(self.open) else []


def prove(traced: Graph, replayed: Graph, inputs: Mapping[str, str], outputs: list[tuple[str, str]]) -> Proof:
    """Match two graphs. `inputs` and `outputs` pair the replayed side's names with the traced side's."""
    finer = _Base(traced)
    matching = _Matching(finer, Lowered(replayed), Proof(dict(inputs), finer.first_of))
    for operation in matching.replayed.operations:
        progress.check_deadline()
        matching.visit(operation)
    proof, lowered = matching.proof, matching.replayed
    proof.has_same_outputs = all(
        proof.partners.get(lowered.name_of(own)) == finer.first_of(theirs) for own, theirs in outputs
    )
    proof.partners |= {
        name: proof.partners[own] for name in replayed.producer if (own := lowered.name_of(name)) in proof.partners
    }
    return proof


def _reading(operation: Operation, graph: Lowered, name_of: Callable[[str], str | None]) -> Hashable:
    """Give what an operation applies to which values. All weights count as one."""
    reads = (Constant if name in graph.weights else name and name_of(name) for name in operation.inputs)
    return operation.kind.domain, operation.kind.op, *reads


class _Base(Lowered):
    """The finer graph, in which equal operations on the same values are one."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._first: dict[str, str] = {}
        self.by_reading: dict[Hashable, list[Operation]] = defaultdict(list)
        self._readers: dict[str, list[Operation]] = defaultdict(list)
        seen: dict[Hashable, Operation] = {}
        for operation in self.operations:
            reading = _reading(operation, self, self.first_of)
            attributes = (each.SerializeToString() for each in operation.kind.proto.attribute)
            content = (reading, *map(bool, operation.outputs), *attributes, *map(self._content, operation.inputs))
            first = seen.setdefault(content, operation) if _is_pure(operation.node) else operation
            self._first |= zip(operation.outputs, first.outputs, strict=True)
            if first is operation:
                self.by_reading[reading].append(operation)
                for name in operation.inputs:
                    self._readers[self.first_of(name)].append(operation)

    def first_of(self, value: str) -> str:
        name = self.name_of(value)
        return self._first.get(name, name)

    def _content(self, name: str) -> Hashable:
        weight = self.weights.get(name)
        if weight and isinstance(stored := weight.stored, Constant) and stored.size <= SETTING_SIZE:
            return stored.dtype, stored.shape, stored.array().tobytes(), weight.is_turned
        return weight and (weight.name, weight.is_turned)

    def bounding(self, name: str) -> tuple[Operation, Bounds] | None:
        """Find the Relu or Clip that alone reads a value, and its bounds."""
        readers = self._readers.get(name, [])
        if len(readers) != 1 or readers[0].kind.op not in ("Relu", "Clip") or name in self.graph.outputs:
            return None
        (reader,) = readers
        if reader.kind.op == "Relu":
            return reader, (0.0, math.inf)
        bounds = [reader.kind.attributes.get("min", -math.inf), reader.kind.attributes.get("max", math.inf)]
        for place, operand in enumerate(reader.inputs[1:]):
            if operand and operand not in self.graph.used_constants:
                return None
            bounds[place] = self.graph.constants[operand].array().item() if operand else bounds[place]
        return reader, (bounds[0], bounds[1])


def _is_pure(node: Node) -> bool:
    """Say whether a node's inputs and plain attributes are all that its result depends on."""
    return not (node.op in ops.RANDOM or (node.op == "Dropout" and node.inputs[2:]) or any(bodies(node.proto)))


@dataclass
class _Matching:
    traced: _Base
    replayed: Lowered
    proof: Proof
    _before_bounds: dict[str, str] = field(default_factory=dict)
    """For a grid that does a Relu's work, the traced value before that Relu, which may be applied again."""

    def visit(self, operation: Operation) -> None:
        if operation.is_rounding:
            self._rounding(operation)
            return
        partners = self.proof.partners
        self.proof.operations += 1
        options = self.traced.by_reading.get(
            _reading(operation, self.replayed, partners.get)
        ) or self.traced.by_reading.get(_reading(operation, self.replayed, self._before_bounds.get), [])
        # Converters keep most names, so the right one is nearly always the first that is tried.
        options = sorted(
            options, key=lambda each: (each.outputs != operation.outputs, each.node.label != operation.node.label)
        )
        edits = []
        for option in options if _is_pure(operation.node) else ():
            if (edit := self._edit(option, operation)) is None:
                partners |= zip(operation.outputs, option.outputs, strict=False)
                self._keep_settings(option, operation)
                return
            edits.append(edit)
        self.proof.open[operation.node] = Edit(operation.node, edits[0]) if edits else None
        # Assuming a partner lets the rest be proved. Only a replay can bear it out.
        assumed = options[0].outputs if options else map(self.traced.first_of, operation.node.outputs)
        partners |= zip(operation.outputs, assumed, strict=False)

    def _rounding(self, operation: Operation) -> None:
        """Give a grid's result the partner of its input. A grid within a Relu's or a Clip's bounds does their work."""
        (result,), partner = operation.outputs, self.proof.partners.get(operation.inputs[0])
        if partner is None:
            self.proof.operations += 1
            self.proof.open[operation.node] = None
            return
        self.proof.partners[result] = partner
        if (grid := integer_grid(self.replayed.graph, operation.node)) and (found := self.traced.bounding(partner)):
            reader, (low, high) = found
            self.proof.cut_later[operation.node] = low, high
            if low - grid.step / 2 <= grid.low and grid.high <= high + grid.step / 2:
                self.proof.partners[result], self._before_bounds[result] = reader.outputs[0], partner

    def _edit(self, theirs: Operation, own: Operation) -> str | None:
        """Name an attribute or a weight in which two operations on the same values differ."""
        if setting := self._other_setting(theirs.kind, own.kind):
            return setting
        if list(map(bool, theirs.outputs)) != list(map(bool, own.outputs)):
            return "outputs"
        bounding = self.traced.bounding(theirs.outputs[0]) if own.kind.op in ("Add", "ChannelBias") else None
        is_rectified = bool(bounding and bounding[1][0] >= 0 and own.node.op in ("Conv", "Gemm"))
        for original, name in zip(theirs.inputs, own.inputs, strict=True):
            weight = self.replayed.weights.get(name)
            if weight and not is_rounding_of(self.traced.weights[original], weight, is_rectified=is_rectified):
                return weight.name
        return None

    def _other_setting(self, theirs: Node, own: Node) -> str | None:
        traced, replayed = self.traced.graph, self.replayed.graph
        if traced.opsets.get(own.domain) != replayed.opsets.get(own.domain):
            versions = {schema and schema.since_version for schema in (traced.schema(theirs), replayed.schema(own))}
            # Later versions of these only add types.
            if own.op not in ("Add", "ChannelBias", "MatMul") and (len(versions) > 1 or None in versions):
                return "opset"
        if theirs.proto.attribute == own.proto.attribute:
            return None
        one, other = traced.settings(theirs), replayed.settings(own)
        return next((name for name in one | other if not _is_same(name, one.get(name), other.get(name))), None)

    def _keep_settings(self, theirs: Operation, own: Operation) -> None:
        for original, name in zip(theirs.inputs, own.inputs, strict=True):
            ours, wide = self.replayed.graph.used_constants.get(name), self.traced.graph.used_constants.get(original)
            if ours and wide and ours.size <= SETTING_SIZE and ours.dtype != wide.dtype:
                self.proof.settings[name] = wide


def _is_same(name: str, first: object, second: object) -> bool:
    """Say whether two values of an attribute are the same, but for a narrower float type."""
    if first is None or second is None:
        return False
    is_small = not isinstance(first, onnx.TensorProto) or math.prod(first.dims) <= SETTING_SIZE
    return setting_likeness(name, first, second) >= (Likeness.ALIKE if is_small else Likeness.SAME)
