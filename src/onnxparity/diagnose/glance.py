"""The quick way to `equivalent`, for outputs that differ in their last few bits.

Measuring the allowance of a large model takes every inner value and several runs. But the reference with its
optimizations off is a second, correct rounding, and a candidate that is about as close needs no more.
"""

import numpy as np

from onnxparity.errors import RunError
from onnxparity.locate.optimizer import optimizes
from onnxparity.noise.allowance import Allowance
from onnxparity.noise.distance import relative_error
from onnxparity.noise.measure import sampled
from onnxparity.tensors.values import rounding_step
from onnxparity.trial.run import GraphRun
from onnxparity.trial.trial import Trial

_LAST_BITS = 32 * rounding_step(np.dtype(np.float32))
_COSTLY_BYTES = 1 << 22
"""Of weights. A smaller model is measured in no time."""


def at_a_glance(trial: Trial) -> Allowance | None:
    """An allowance around the reference's outputs that admits the candidate's; None if it takes a closer look."""
    run, actual = trial.reference, trial.candidate.outputs
    if not isinstance(run, GraphRun) or run.engine.runtime.as_written is None or not optimizes(run.engine):
        return None
    if run.graph.weight_bytes < _COSTLY_BYTES:
        return None
    if relative_error(run.outputs, actual) > _LAST_BITS:
        return None
    try:
        plain = run.compared(run.side.run_once(run.engine.as_written(), run.feeds))
    except RunError:
        return None
    if relative_error(run.outputs, plain) > _LAST_BITS:
        return None
    allowance = sampled(run.outputs, plain)
    return allowance if allowance.admits(actual) else None
