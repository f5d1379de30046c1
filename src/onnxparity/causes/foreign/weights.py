"""The ONNX nodes agree with a foreign operator once they are given its weights."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxparity.causes.explanation import Explanation, of_region
from onnxparity.causes.problem import Problem, has_a_foreign_side, hypothesis
from onnxparity.errors import RunError
from onnxparity.evidence.replay.region import Region
from onnxparity.graph import Constant, Graph, Node
from onnxparity.graph.edit import Edit, applied, with_constants, with_nodes
from onnxparity.graph.likeness import origin
from onnxparity.policy import MOST
from onnxparity.repair.fixes import Fix, GraphFix
from onnxparity.report.statement import statement
from onnxparity.sides.foreign import ForeignTrace
from onnxparity.tensors.distance import norm_of_difference
from onnxparity.tensors.values import Array, is_float, is_text
from onnxparity.wording import quoted

_BIAS = "~bias"
_MOST_TRIES = 24
"""Of one array in one place, for one region. It caps the cost, since each takes a run."""


@dataclass(frozen=True, eq=False)
class _Slot:
    """A constant, or an attribute in which an operator of ai.onnx.ml keeps what it has learnt."""

    node: Node
    name: str
    array: Array
    is_attribute: bool = False

    def filled(self, weights: list[Array]) -> Iterator[Edit]:
        """Yield an edit for each of the weights that fits here, a matrix either way round."""
        present = self.array
        for array in (each for each in weights if each.size == present.size):
            if is_text(array.dtype) == is_text(present.dtype):
                turns = [array, array.T] if array.ndim == 2 and min(array.shape) > 1 else [array]
                fitting = [each for each in turns if present.ndim != 2 or each.ndim != 2 or each.shape == present.shape]
                yield from (self._edit(each.reshape(present.shape)) for each in fitting)

    def _edit(self, array: Array) -> Edit:
        if not self.is_attribute:
            return partial(with_constants, constants={self.name: Constant.of(array.astype(self.array.dtype))})
        listed = list(map(str if is_text(array.dtype) else float, array))
        return partial(_with_attribute, self.node, self.name, listed)


@hypothesis("weights-differ", has_a_foreign_side)
def in_region(region: Region, problem: Problem) -> Explanation | None:
    run, piece = region.traced.run, region.replayed.graph
    if not isinstance(run, ForeignTrace) or not isinstance(region.actual, np.ndarray):
        return None
    if not (weights := run.weights_in(region.traced.graph)):
        return None
    for graph in dict.fromkeys([piece, _folded(piece)]):
        if edits := _fixing(region, graph, weights):
            names = [f"{slot.name} of {slot.node.label}" if slot.is_attribute else slot.name for slot in edits]
            shown = other_weights(run.side.format, [name for name in names if name != _BIAS] or ["the bias"])
            can_fix = run.side.is_origin and graph is piece
            fixes: list[Fix] = [GraphFix(region.replayed.run.role, edit) for edit in edits.values() if can_fix]
            blamed = [slot.node for slot in edits] if graph is piece else []
            advice = TAKE_THE_WEIGHTS if fixes else CONVERT_THIS_MODEL
            return of_region(region, "weights-differ", shown, advice, blamed, fixes=fixes)
    return None


def _fixing(region: Region, graph: Graph, weights: list[Array]) -> dict[_Slot, Edit]:
    """Put in each weight that lessens the error, the largest first. Gives them if the region then agrees."""

    def error_of(*edits: Edit) -> float:
        result = region.replayed.result_of(applied(graph, edits) or graph)
        return np.inf if isinstance(result, RunError) else norm_of_difference({"": region.expected}, {"": result})[""]

    slots = sorted(_slots(graph), key=lambda slot: -slot.array.size)
    tries = [(slot, edit) for slot in slots for edit in slot.filled(weights)][:_MOST_TRIES]
    kept: dict[_Slot, Edit] = {}
    error = error_of() if tries else 0.0
    for slot, edit in tries:
        if (left := error_of(*(kept | {slot: edit}).values())) < error:
            kept[slot], error = edit, left
    if not kept or not region.is_fixed_by(region.replayed.result_of(applied(graph, kept.values()) or graph)):
        return {}
    # A weight that is only rounded otherwise helps a little too, and is no part of the fault.
    others = {slot: [edit for other, edit in kept.items() if other is not slot] for slot in kept}
    return {slot: edit for slot, edit in kept.items() if MOST * error_of(*others[slot]) > error} or kept


def _slots(graph: Graph) -> Iterator[_Slot]:
    for node in graph.nodes:
        for name in (origin(graph, each)[0] for each in node.inputs if node.op not in ("Cast", "Identity")):
            if name in graph.constants and is_float(graph.constants[name].dtype):
                yield _Slot(node, name, graph.constants[name].array())
        for attribute in node.proto.attribute if node.domain == "ai.onnx.ml" and "Tree" not in node.op else ():
            if listed := list(attribute.floats) or [each.decode(errors="replace") for each in attribute.strings]:
                yield _Slot(node, attribute.name, np.array(listed), is_attribute=True)


def _with_attribute(node: Node, name: str, value: list[object], graph: Graph) -> Graph:
    present = graph.producer[node.outputs[0]]
    return with_nodes(graph, [present.edited(None, None, **{name: value})])


def _folded(piece: Graph) -> Graph:
    """Take out a BatchNormalization after a Conv, which converters fold into that Conv's filter and bias."""
    for node in (each for each in piece.nodes if each.op == "BatchNormalization"):
        conv = piece.producer.get(node.inputs[0])
        if conv and conv.op == "Conv" and (weight := piece.constants.get(conv.inputs[1])):
            bias = Constant.of(np.zeros(weight.shape[0], weight.dtype))
            merged = conv.edited([*conv.inputs[:2], _BIAS], node.outputs[:1])
            return piece.rebuilt([merged if each is node else each for each in piece.nodes], {_BIAS: bias})
    return piece


# What the report says

CONVERT_THIS_MODEL = "convert this very model again; the file was made from other weights"
TAKE_THE_WEIGHTS = "put the model's values into the file, as --fix FILE does, or convert this very model again"


@statement
def other_weights(format: str, names: Iterable[str]) -> str:
    return f"{format} has other values for {quoted(names)}. With those, the ONNX nodes agree with it."
