"""Ensembles of decision trees, and the splits at which two of them send a row different ways."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from onnx import numpy_helper

from onnxparity.graph.model import Node
from onnxparity.tensors.values import Array, Values, cast, precise

LEAF, BY_CATEGORY = -1, -2
"""In place of a node's feature."""
_MOST_WALKS = 1 << 18
"""Rows times trees that are walked at once. It caps the memory."""
_ZERO = 1e-35
"""What LightGBM takes for zero."""

Reason = Literal["other split", "missing", "zero", "at the threshold", "float32"]


@dataclass(frozen=True)
class Trees:
    """The arrays have an element for each node of all the trees. A value under the threshold goes left."""

    feature: Array
    threshold: Array
    left: Array
    right: Array
    missing_goes_left: Array
    zero_is_missing: Array
    is_strict: Array
    """Whether a value that equals the threshold goes right."""
    roots: Array
    is_float32: bool = False
    """Whether the features are rounded to float32 first."""

    def seen(self, features: Array) -> Array:
        """Give the features as the splits see them."""
        return precise(cast(features, np.dtype(np.float32)) if self.is_float32 else features)

    def goes_left(self, nodes: Array, values: Array) -> Array:
        is_missing = np.isnan(values) | (self.zero_is_missing[nodes] & (np.abs(values) <= _ZERO))
        is_under = np.where(self.is_strict[nodes], values < self.threshold[nodes], values <= self.threshold[nodes])
        return np.where(is_missing, self.missing_goes_left[nodes], is_under)


@dataclass(frozen=True)
class Ensemble:
    """A framework's trees, with what they were given in one run."""

    trees: Trees
    features: Array
    names: list[str] | None
    """Of the features."""
    answer: Callable[[Array], Values]
    """Gives the framework's outputs for other features."""


def trees_in(node: Node) -> Trees | None:
    """Read a TreeEnsembleClassifier or a TreeEnsembleRegressor; None for any other node."""
    listed = node.attributes
    if not listed.get("nodes_modes"):
        return None
    modes, trees, ids = (np.array(listed[f"nodes_{name}"]) for name in ("modes", "treeids", "nodeids"))
    order = np.argsort(keys := trees * (ids.max() + 1) + ids)
    true, false = (
        order[np.searchsorted(keys, keys - ids + listed[f"nodes_{branch}nodeids"], sorter=order) % len(keys)]
        for branch in ("true", "false")
    )
    is_flipped = np.isin(modes, [b"BRANCH_GT", b"BRANCH_GTE"])
    kinds = [modes == b"LEAF", np.isin(modes, [b"BRANCH_EQ", b"BRANCH_NEQ"])]
    return Trees(
        np.select(kinds, [LEAF, BY_CATEGORY], listed["nodes_featureids"]),
        thresholds_of(node),
        np.where(is_flipped, false, true),
        np.where(is_flipped, true, false),
        np.array(listed.get("nodes_missing_value_tracks_true") or np.zeros(len(ids)), bool) != is_flipped,
        np.zeros(len(ids), bool),
        np.isin(modes, [b"BRANCH_LT", b"BRANCH_GTE"]),
        np.unique(trees, return_index=True)[1],
    )


def thresholds_of(node: Node) -> Array:
    wide = node.attributes.get("nodes_values_as_tensor")
    return precise(numpy_helper.to_array(wide) if wide else np.array(node.attributes["nodes_values"]))


def with_missing_directions(node: Node, ours: Trees, theirs: Trees) -> Node:
    """Make a node, whose trees are `theirs`, send missing values as `ours` do, as far as the trees are alike."""
    changed, one, other = np.zeros(len(theirs.feature), bool), ours.roots, theirs.roots
    while one.size:
        is_alike = (ours.feature[one] == theirs.feature[other]) & (ours.feature[one] >= 0)
        one, other = one[is_alike], other[is_alike]
        changed[other] = ours.missing_goes_left[one] != theirs.missing_goes_left[other]
        one, other = np.append(ours.left[one], ours.right[one]), np.append(theirs.left[other], theirs.right[other])
    tracks = np.array(node.attributes.get("nodes_missing_value_tracks_true") or np.zeros(len(changed)), bool)
    return node.edited(nodes_missing_value_tracks_true=(tracks != changed).astype(int).tolist())


@dataclass(frozen=True)
class Parting:
    """The first split of one tree at which two ensembles send a row different ways."""

    reason: Reason
    row: int
    tree: int
    feature: int
    values: tuple[float, float]
    thresholds: tuple[float, float]
    first_goes_left: bool


def partings(trees: tuple[Trees, Trees], features: tuple[Array, Array], rows: Array) -> Iterator[Parting]:
    """Walk two ensembles in step, row by row. A tree is left at a split by category, which converters unroll."""
    count = len(trees[0].roots)
    for chunk in np.array_split(rows, 1 + len(rows) * count // _MOST_WALKS):
        seen = [each.seen(table[chunk]) for each, table in zip(trees, features, strict=True)]
        row, tree = np.divmod(np.arange(len(chunk) * count), count)
        ends = _walked(trees, seen, row, tree)
        for at in np.flatnonzero(ends[0] >= 0):
            nodes = int(ends[0][at]), int(ends[1][at])
            yield _parting(trees, nodes, (seen[0][row[at]], seen[1][row[at]]), int(chunk[row[at]]), int(tree[at]))


def _walked(trees: tuple[Trees, Trees], seen: list[Array], row: Array, tree: Array) -> Array:
    """Give, for each pair of a row and a tree, both sides' nodes at which they part; -1 where they do not."""
    (ours, theirs), ends, walks = trees, np.full((2, len(row)), -1), np.arange(len(row))
    one, other = ours.roots[tree], theirs.roots[tree]
    while walks.size:
        feature, their_feature = ours.feature[one], theirs.feature[other]
        is_split = (feature == their_feature) & (feature >= 0)
        column = np.where(is_split, feature, 0)
        left = ours.goes_left(one, seen[0][row[walks], column])
        goes_on = is_split & (left == theirs.goes_left(other, seen[1][row[walks], column]))
        is_over = ((feature == LEAF) & (their_feature == LEAF)) | (np.minimum(feature, their_feature) == BY_CATEGORY)
        parts = ~goes_on & ~is_over
        ends[:, walks[parts]] = one[parts], other[parts]
        one = np.where(left, ours.left[one], ours.right[one])[goes_on]
        other = np.where(left, theirs.left[other], theirs.right[other])[goes_on]
        walks = walks[goes_on]
    return ends


def _parting(
    trees: tuple[Trees, Trees], nodes: tuple[int, int], seen: tuple[Array, Array], row: int, tree: int
) -> Parting:
    (ours, theirs), (one, other) = trees, nodes
    feature = int(ours.feature[one] if ours.feature[one] >= 0 else theirs.feature[other])
    values = float(seen[0][feature]), float(seen[1][feature])
    thresholds = float(ours.threshold[one]), float(theirs.threshold[other])
    # A converter may round a threshold either way.
    is_same = abs(thresholds[0] - thresholds[1]) <= np.spacing(np.float32(abs(thresholds[1])))
    reason: Reason = "float32"
    if ours.feature[one] != theirs.feature[other] or not (is_same or np.isnan(values[0])):
        reason = "other split"
    elif np.isnan(values[0]):
        reason = "missing"
    elif ours.zero_is_missing[one] and abs(values[0]) <= _ZERO:
        reason = "zero"
    elif values[0] == values[1] and thresholds[0] == thresholds[1]:
        reason = "at the threshold"
    goes_left = bool(ours.goes_left(np.array([one]), np.array(values[:1]))[0])
    return Parting(reason, row, tree, feature, values, thresholds, goes_left)
