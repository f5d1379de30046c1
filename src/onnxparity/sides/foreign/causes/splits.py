"""A framework's trees and the file's send a row different ways, or the file drops a setting of the ensemble."""

from dataclasses import replace
from functools import partial

import numpy as np

from onnxparity.causes.explanation import Explanation, of_region
from onnxparity.causes.problem import Problem
from onnxparity.findings import Statement
from onnxparity.graph.edit import with_nodes
from onnxparity.graph.trees import Parting, with_missing_directions
from onnxparity.localize.region import Region
from onnxparity.localize.splits import Splits
from onnxparity.repair.cures import GraphCure
from onnxparity.report import foreign
from onnxparity.sides.foreign_side import ForeignTrace
from onnxparity.tensors.values import Array, cast, holds_floats

_TINY = 1e-20
"""A number that is neither missing nor zero to any framework, and lies on the same side of a threshold as zero."""


def in_trial(problem: Problem) -> list[Explanation]:
    """Tell the row and the split of a tie that the judge found to be the whole difference."""
    if not (problem.removal and problem.removal.kind == "tie" and (regions := problem.experiments.regions())):
        return []
    base, subject = regions.replayer.base, regions.replayer.subject
    if not isinstance(base, ForeignTrace):
        return []
    allowance = problem.experiments.noise().of_both().centred_on(base.outputs)
    for name in reversed(subject.outputs):  # the scores, which come after the labels, differ in more rows
        splits = Splits.of(base, subject.graph, subject.trace().values, allowance.beyond(name, subject.outputs[name]))
        if splits and (parting := next(splits.partings(), None)) and parting.reason == "float32":
            source = base.source_of(base.graph.producer[base.names[name]])
            found = Explanation("tie", _told(splits, parting), foreign.SPLIT_ADVICE["float32"], source=source)
            return [replace(found, nodes={subject.role: [splits.node]}, details=[_counted(splits)])]
    return []


def in_region(region: Region, problem: Problem) -> Explanation | None:
    run = region.base.run
    if not isinstance(run, ForeignTrace) or not (splits := Splits.in_region(region)):
        return None
    parting = next((each for each in splits.partings() if each.reason != "float32"), None)
    if parting is None:
        return _dropped_setting(region, run, splits)
    if parting.reason == "other split":
        found = of_region(region, "weights-differ", foreign.trees_differ(), foreign.CONVERT_THIS_MODEL, [splits.node])
        return replace(found, details=[_told(splits, parting), _counted(splits)])
    if not _agree_on(_without(parting.reason, splits.ensemble.features), region, run, splits):
        return None
    fix = foreign.SPLIT_ADVICE[parting.reason]
    found = of_region(region, "export-mistranslation", _told(splits, parting), fix, [splits.node])
    found.details = [_counted(splits, foreign.AGREE_WITHOUT[parting.reason])]
    if parting.reason == "missing":
        edit = partial(with_nodes, nodes=[with_missing_directions(splits.node, splits.ensemble.trees, splits.trees)])
        if region.is_cured(region.subject.result_of(edit(region.subject.graph))):
            found.fix, found.cures = foreign.SET_MISSING_DIRECTIONS, [GraphCure(region.subject.run.role, edit)]
    return found


def _without(reason: str, features: Array) -> Array:
    """Change the features just enough that no split meets the kind of value on which the sides part."""
    features = features if holds_floats(features) else cast(features, np.dtype(np.float32))
    if reason == "at the threshold":
        return np.nextafter(cast(features, np.dtype(np.float32)), np.float32(-np.inf))
    return np.where(np.isnan(features) | ((features == 0) & (reason == "zero")), _TINY, features)


def _agree_on(features: Array, region: Region, run: ForeignTrace, splits: Splits) -> bool:
    piece, fed = region.subject, {splits.node.inputs[0]: cast(features, splits.features.dtype)}
    result = replace(piece, graph=piece.graph.cut([piece.output], fed), feeds=piece.feeds | fed).result()
    return region.admits(result, instead_of=run.last_step(features)[region.base.output])


def _dropped_setting(region: Region, run: ForeignTrace, splits: Splits) -> Explanation | None:
    for setting in splits.ensemble.settings:
        if region.is_cured(run.last_step(without=setting)[region.base.output], instead_of=region.actual):
            shown = foreign.setting_is_dropped(run.side.format, setting)
            return of_region(region, "export-mistranslation", shown, foreign.train_without(setting), [splits.node])
    return None


def _told(splits: Splits, parting: Parting) -> Statement:
    names = splits.ensemble.names or []
    feature = names[parting.feature] if parting.feature < len(names) else f"feature {parting.feature}"
    where = parting.reason, parting.row, parting.tree, feature
    numbers = [None if np.isnan(value) else value for value in parting.values]
    return foreign.split_differs(*where, numbers, parting.thresholds, parting.first_goes_left)


def _counted(splits: Splits, experiment: str | None = None) -> Statement:
    return foreign.rows_differ(len(splits.rows), len(splits.features), experiment)
