"""A classifier's labels that differ only where two classes have the same score."""

from dataclasses import dataclass, replace

import numpy as np

from onnxparity.formats.estimator import class_name
from onnxparity.policy import ASSUMED_NOISE, LIMIT
from onnxparity.sides.trial import Trial
from onnxparity.tensors.values import holds_floats, typical_magnitude


@dataclass(frozen=True)
class TiedLabels:
    name: str
    """Of the output."""
    rows: int
    rest: Trial
    """The trial without that output."""


def tied_labels(trial: Trial) -> TiedLabels | None:
    """Find labels that differ, if in each such row both are among the best classes by the estimator's own scores."""
    run = next((run for run in trial.runs if run.side.classifier), None)
    if not (run and (classifier := run.side.classifier)):
        return None
    names = {own: name for name, own in run.names.items()}
    name, scores = names.get(classifier.labels), run.outputs.get(names.get(classifier.scores, ""))
    if not name or not holds_floats(scores):
        return None
    labels = [each.outputs[name] for each in trial.runs]
    if np.shape(labels[0]) != np.shape(labels[1]) or scores.shape != (np.size(labels[0]), len(classifier.classes)):
        return None
    if not (rows := np.flatnonzero(labels[0] != labels[1])).size:
        return None
    columns = {class_name(each): column for column, each in enumerate(classifier.classes)}
    margin = LIMIT * ASSUMED_NOISE * typical_magnitude(scores)
    for each in labels:
        picked = np.array([columns.get(class_name(label), -1) for label in each.reshape(-1)[rows]])
        if (picked < 0).any() or not (scores[rows, picked] >= scores[rows].max(axis=1) - margin).all():
            return None
    return TiedLabels(name, len(rows), _without(trial, name))


def _without(trial: Trial, output: str) -> Trial:
    def others(named: dict[str, str]) -> dict[str, str]:
        return {name: each for name, each in named.items() if name != output}

    ours, theirs = (replace(run, names=others(run.names), outcome=others(run.outputs)) for run in trial.runs)
    pair = replace(trial.pair, outputs=others(trial.pair.outputs))
    return replace(trial, pair=pair, reference=ours, candidate=theirs)
