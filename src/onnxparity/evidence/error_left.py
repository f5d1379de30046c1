"""The error that is left when another graph takes the candidate's place, by which fixes are chosen."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from onnxparity.errors import RunError
from onnxparity.findings import Role, Signal, other_role
from onnxparity.graph import Graph
from onnxparity.sides.side import GraphRun
from onnxparity.sides.trial import Trial
from onnxparity.tensors.distance import signal_of
from onnxparity.tensors.values import Values, flatten, is_text, precise


def error_left(run: GraphRun, graph: Graph, trials: Sequence[Trial], outputs: Collection[str] = ()) -> float:
    """Give the share of the error that is left with `graph` in the place of the run's, over these trials.

    It is that of the worst of `outputs`, or of all.
    """
    own = [getattr(trial, run.role) for trial in trials]
    try:
        results = list(map(run.compared, run.engine.run_each(graph, (each.feeds for each in own))))
    except RunError:
        return math.inf
    before, after = (
        relative_l2(zip(trials, each, strict=True), other_role(run.role), outputs)
        for each in ([old.outputs for old in own], results)
    )
    return after / before if before else math.inf


def relative_l2(
    results: Iterable[tuple[Trial, Values]], right: Role = "reference", outputs: Collection[str] = ()
) -> float:
    """Give the largest relative L2 error of any output in these results; infinite for a NaN on one side."""
    signals: dict[str, Signal] = defaultdict(Signal)
    for trial, result in results:
        actual = flatten(result)
        for name, expected in flatten(getattr(trial, right).outputs).items():
            if name in (outputs or actual) and not is_text(expected.dtype) and expected.shape == actual[name].shape:
                if (np.isfinite(precise(expected)) != np.isfinite(precise(actual[name]))).any():
                    return math.inf
                signals[name] += signal_of(expected, actual[name], trial.padding)
    return max((each.relative_l2 for each in signals.values() if each.relative_l2 < math.inf), default=0.0)
