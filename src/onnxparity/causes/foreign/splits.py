"""A framework's trees and the file's send a row different ways."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from onnxparity.causes.explanation import Explanation, of_region
from onnxparity.causes.foreign.weights import CONVERT_THIS_MODEL
from onnxparity.causes.problem import Problem, has_a_foreign_side, hypothesis, is_removed
from onnxparity.evidence.replay.region import Region
from onnxparity.evidence.replay.splits import Splits
from onnxparity.findings import Statement
from onnxparity.graph.edit import with_nodes
from onnxparity.graph.trees import Parting, with_missing_directions
from onnxparity.repair.fixes import GraphFix
from onnxparity.report.statement import Text, statement
from onnxparity.sides.foreign import ForeignTrace
from onnxparity.tensors.values import Array, cast, holds_floats
from onnxparity.wording import count

_TINY = 1e-20
"""A number that is neither missing nor zero to any framework, and lies on the same side of a threshold as zero."""


@hypothesis("tie", has_a_foreign_side, is_removed)
def in_trial(problem: Problem) -> list[Explanation]:
    """Tell the row and the split of a tie that the judge found to be the whole difference."""
    if not (problem.removal and problem.removal.kind == "tie" and (regions := problem.experiments.regions())):
        return []
    traced, replayed = regions.replayer.traced, regions.replayer.replayed
    if not isinstance(traced, ForeignTrace):
        return []
    allowance = problem.experiments.noise().of_both().centred_on(traced.outputs)
    for name in reversed(replayed.outputs):  # the scores, which come after the labels, differ in more rows
        splits = Splits.of(
            traced, replayed.graph, replayed.trace().values, allowance.beyond(name, replayed.outputs[name])
        )
        if splits and (parting := next(splits.partings(), None)) and parting.reason == "float32":
            source = traced.source_of(traced.graph.producer[traced.names[name]])
            found = Explanation("tie", _told(splits, parting), SPLIT_ADVICE["float32"], source=source)
            return [replace(found, nodes={replayed.role: [splits.node]}, details=[_counted(splits)])]
    return []


@hypothesis("tie", has_a_foreign_side)
def in_region(region: Region, problem: Problem) -> Explanation | None:
    if not (splits := Splits.in_region(region)):
        return None
    parting = next((each for each in splits.partings() if each.reason != "float32"), None)
    if parting is None:
        return None
    if parting.reason == "other split":
        found = of_region(region, "weights-differ", trees_differ(), CONVERT_THIS_MODEL, [splits.node])
        return replace(found, details=[_told(splits, parting), _counted(splits)])
    if not _agree_on(_without(parting.reason, splits.ensemble.features), region, splits):
        return None
    advice = SPLIT_ADVICE[parting.reason]
    found = of_region(region, "export-mistranslation", _told(splits, parting), advice, [splits.node])
    found.details = [_counted(splits, AGREE_WITHOUT[parting.reason])]
    if parting.reason == "missing":
        edit = partial(with_nodes, nodes=[with_missing_directions(splits.node, splits.ensemble.trees, splits.trees)])
        if region.is_fixed_by(region.replayed.result_of(edit(region.replayed.graph))):
            found.advice, found.fixes = SET_MISSING_DIRECTIONS, [GraphFix(region.replayed.run.role, edit)]
    return found


def _without(reason: str, features: Array) -> Array:
    """Change the features just enough that no split meets the kind of value on which the sides part."""
    features = features if holds_floats(features) else cast(features, np.dtype(np.float32))
    if reason == "at the threshold":
        return np.nextafter(cast(features, np.dtype(np.float32)), np.float32(-np.inf))
    return np.where(np.isnan(features) | ((features == 0) & (reason == "zero")), _TINY, features)


def _agree_on(features: Array, region: Region, splits: Splits) -> bool:
    piece, fed = region.replayed, {splits.node.inputs[0]: cast(features, splits.features.dtype)}
    result = replace(piece, graph=piece.graph.cut([piece.output], fed), feeds=piece.feeds | fed).result()
    return region.admits(result, instead_of=splits.ensemble.answer(features)[region.traced.output])


def _told(splits: Splits, parting: Parting) -> Statement:
    names = splits.ensemble.names or []
    feature = names[parting.feature] if parting.feature < len(names) else f"feature {parting.feature}"
    where = parting.reason, parting.row, parting.tree, feature
    numbers = [None if np.isnan(value) else value for value in parting.values]
    return split_differs(*where, numbers, parting.thresholds, parting.first_goes_left)


def _counted(splits: Splits, experiment: str | None = None) -> Statement:
    return rows_differ(len(splits.rows), len(splits.features), experiment)


# What the report says

AGREE_WITHOUT = {
    "missing": "With a number in place of each missing value, both sides agree.",
    "zero": "With a tiny number in place of each zero, both sides agree.",
    "at the threshold": "With each value a hair smaller, both sides agree.",
}
SPLIT_ADVICE = {
    "missing": "fill missing values before the trees, as SimpleImputer does, and fit again",
    "zero": "train with zero_as_missing off and on dense features (sparse_threshold=0), and convert again",
    "at the threshold": "correct the node's nodes_modes, or convert with a newer converter",
    "float32": "fit on features that are cast to float32 (skl2onnx's CastTransformer), or convert for float64 inputs",
}
SET_MISSING_DIRECTIONS = "set nodes_missing_value_tracks_true as the model has learnt it; --fix FILE writes that"


@statement
def split_differs(
    reason: str,
    row: int,
    tree: int,
    feature: str,
    values: Sequence[float | None],
    thresholds: Sequence[float],
    goes_left: bool,
) -> str:
    ways = "left and the file right" if goes_left else "right and the file left"
    at = f"at the split {feature} <= {thresholds[0]:.9g} of tree {tree}, the model goes {ways}"
    exact = " against ".join(f"{value or 0:.12g}" for value in values)
    told = {
        "missing": f"{feature} is missing (NaN); {at}",
        "zero": f"{feature} is zero, which the model takes for missing and the file does not; {at}",
        "at the threshold": f"{feature} equals a threshold, and one side tests with < where the other has <=; {at}",
        "float32": f"{feature} crosses the threshold only in float32 ({exact}); {at}",
        "other split": f"the file splits otherwise; {at}",
    }
    return f"Row {row}: {told[reason]}."


@statement
def trees_differ() -> str:
    return "The file's trees have other splits than the model's."


@statement
def rows_differ(rows: int, of: int, experiment: Text | None = None) -> str:
    return f"{rows:,} of {count(of, 'row')} differ." + (f" {experiment}" if experiment else "")
