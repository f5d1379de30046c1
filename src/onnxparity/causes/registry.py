"""Every cause, most specific first. A new one is a file beside this one, and a line in `CAUSES`."""

from collections.abc import Callable
from dataclasses import dataclass

from onnxparity.causes import (
    attention,
    batch_dependence,
    calibration,
    float16,
    fused,
    invalid_model,
    kernel,
    misquantized,
    non_finite,
    nondeterminism,
    optimization,
    positions,
    precision,
    rewrite,
    rounding,
    swapped,
    tie,
    training_mode,
    unexplained,
    weights,
)
from onnxparity.causes.explanation import Explanation
from onnxparity.causes.preprocessing import cause as preprocessing
from onnxparity.causes.problem import Problem
from onnxparity.findings import Cause
from onnxparity.localize.region import Region
from onnxparity.sides.foreign.causes import conversion, crash, grids, splits
from onnxparity.sides.foreign.causes import weights as foreign_weights
from onnxparity.sides.pytorch.causes import (
    exported_weights,
    fresh_export,
    frozen,
    hidden_state,
    ignored,
    mistranslation,
    module_mode,
    randomness,
    statistics,
)


@dataclass(frozen=True)
class Hypothesis:
    """The tests of one cause. It has those that it needs, and each gives nothing unless an experiment confirms it."""

    cause: Cause
    in_trial: Callable[[Problem], list[Explanation]] | None = None
    """Asked first, about the whole difference. The first answer ends the diagnosis."""
    in_region: Callable[[Region, Problem], Explanation | None] | None = None
    """Asked about each region at fault, until one answers."""
    in_the_end: Callable[[Problem, list[Explanation]], list[Explanation]] | None = None
    """Asked last, with what was found so far, which it returns with additions or replaces."""


CAUSES = (
    Hypothesis("unexplained", non_finite.in_trial),
    Hypothesis("precision", float16.in_trial),
    Hypothesis("runtime-kernel", fused.in_trial),
    Hypothesis("hidden-state", hidden_state.in_trial),
    Hypothesis("nondeterminism", nondeterminism.in_trial),
    Hypothesis("export-mistranslation", positions.in_trial),
    Hypothesis("input-ignored", in_region=ignored.in_region),
    Hypothesis("graph-rewrite", attention.in_trial, attention.in_region, attention.in_the_end),
    Hypothesis("training-mode", in_region=training_mode.in_region),
    Hypothesis("training-mode", in_region=statistics.in_region),
    Hypothesis("weights-differ", in_region=exported_weights.in_region),
    Hypothesis("weights-differ", in_region=misquantized.in_region),
    Hypothesis("precision", in_region=precision.in_region),
    Hypothesis("weights-differ", in_region=weights.in_region),
    Hypothesis("weights-differ", in_region=foreign_weights.in_region),
    Hypothesis("tie", splits.in_trial, splits.in_region),
    Hypothesis("tie", tie.in_trial, tie.in_region, tie.in_the_end),
    Hypothesis("names-swapped", swapped.in_trial, in_the_end=swapped.in_the_end),
    Hypothesis("training-mode", module_mode.in_trial),
    Hypothesis("nondeterminism", randomness.in_trial),
    Hypothesis("frozen-by-tracing", in_region=frozen.in_region),
    Hypothesis("runtime-optimization", optimization.in_trial, in_the_end=optimization.in_the_end),
    Hypothesis("calibration", calibration.in_trial, calibration.in_region, calibration.in_the_end),
    Hypothesis("calibration", grids.in_trial),
    Hypothesis("precision", rounding.in_trial, in_the_end=rounding.in_the_end),
    Hypothesis("invalid-model", in_the_end=invalid_model.in_the_end),
    Hypothesis("runtime-kernel", kernel.in_trial, kernel.in_region, kernel.in_the_end),
    Hypothesis("graph-rewrite", in_region=rewrite.in_region),
    Hypothesis("export-mistranslation", mistranslation.in_trial, mistranslation.in_region),
    Hypothesis("export-mistranslation", in_the_end=fresh_export.in_the_end),
    Hypothesis("export-mistranslation", in_region=conversion.in_region),
    Hypothesis("export-mistranslation", in_the_end=crash.in_the_end),
    Hypothesis("batch-dependence", in_the_end=batch_dependence.in_the_end),
    Hypothesis("preprocessing", in_the_end=preprocessing.in_the_end),
    Hypothesis("unexplained", unexplained.in_trial, unexplained.in_region, unexplained.in_the_end),
)
