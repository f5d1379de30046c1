"""A framework's trees beside the ONNX node that was made from them, on the rows that get different answers."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxparity.evidence.replay.region import Region
from onnxparity.graph import Graph, Node, ops
from onnxparity.graph.trees import BY_CATEGORY, Ensemble, Parting, Trees, partings, trees_in
from onnxparity.sides.side import TracedRun
from onnxparity.tensors.values import Array, Values


@dataclass(frozen=True)
class Splits:
    ensemble: Ensemble
    node: Node
    trees: Trees
    """The node's."""
    features: Array
    """What the node is given."""
    rows: Array

    @classmethod
    def of(cls, traced: TracedRun, graph: Graph, values: Values, differs: Array) -> "Splits | None":
        """Pair the traced side's ensemble with the graph's only one. `differs` marks the elements of an output."""
        nodes = [node for node in graph.nodes if node.op in ops.TREES]
        if len(nodes) != 1 or not (ensemble := traced.ensemble()) or not (trees := trees_in(nodes[0])):
            return None
        features, shape = values.get(nodes[0].inputs[0]), ensemble.features.shape
        is_alike = getattr(features, "shape", None) == shape and len(trees.roots) == len(ensemble.trees.roots)
        if not is_alike or differs.shape[:1] != shape[:1]:
            return None
        rows = np.flatnonzero(differs.reshape(len(differs), -1).any(axis=1))
        return cls(ensemble, nodes[0], trees, np.asarray(features), rows)

    @classmethod
    def in_region(cls, region: Region) -> "Splits | None":
        piece = region.replayed
        if region.traced.can_run or not isinstance(region.actual, np.ndarray):
            return None
        if not any(node.op in ops.TREES for node in piece.graph.nodes):
            return None
        differs = region.allowance().beyond(region.traced.output, region.actual)
        return cls.of(region.traced.run, piece.graph, piece.trace().values, differs)

    def partings(self) -> Iterator[Parting]:
        return partings((self.ensemble.trees, self.trees), (self.ensemble.features, self.features), self.rows)

    def is_tie(self) -> bool | None:
        """Say whether each of the rows parts at a split, and only by rounding. None if not all splits can be read."""
        parted = set()
        for parting in self.partings():
            if parting.reason != "float32":
                return False
            parted.add(parting.row)
        is_unread = BY_CATEGORY in self.ensemble.trees.feature
        return True if len(parted) == len(self.rows) else None if is_unread else False

    def is_cured_by_a_step(self, region: Region) -> bool:
        """Say whether trees with float64 thresholds give the file's answer on features one float32 step lower.

        The file has rounded a threshold up onto such a feature. Whole numbers stay, as they may be categories.
        """
        if self.ensemble.trees.is_float32:
            return False
        features = self.ensemble.features.astype(np.float32)
        lower = np.where(features == np.round(features), features, np.nextafter(features, np.float32(-np.inf)))
        return region.admits(self.ensemble.answer(lower).get(region.traced.output), instead_of=region.actual)
