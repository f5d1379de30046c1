"""What a candidate is held to: the user's requirements, and the bounds that stand where there are none."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, Decimal, localcontext

from onnxparity import policy
from onnxparity.findings import Requirement, Task

SHARES = (
    "top1", "expected_accuracy", "accuracy", "reference_accuracy", "cosine", "neighbours", "matched", "worst_matched",
    "iou", "worst_iou", "same_tokens", "kept",
)  # fmt: skip
"""The metrics that are perfect at 1."""
ERRORS = ("kl", "max_error", "error_to_spread", "spectral_distance")
"""Those that are perfect at 0."""
RATIOS = ("perplexity_ratio", "length_ratio")

_KEEPS_ITS_CLASS = [Requirement("expected_accuracy", ">=", policy.EXPECTED_ACCURACY)]
DEFAULT_BOUNDS: dict[Task, list[Requirement]] = {
    "classify": _KEEPS_ITS_CLASS,
    "generate": _KEEPS_ITS_CLASS,
    "embed": [Requirement("neighbours", ">=", policy.NEIGHBOURS)],
    "segment": [Requirement("worst_iou", ">=", policy.WORST_SHARE)],
    "detect": [Requirement("matched", ">=", policy.MATCHED), Requirement("worst_matched", ">=", policy.WORST_SHARE)],
    "audio": [Requirement("spectral_distance", "<=", policy.SPECTRAL_DISTANCE)],
    "regress": [],
}
"""For a float16 or quantized candidate."""
KEEPS_ITS_VALUES = Requirement("kept", ">=", policy.WORST_SHARE)
"""For its flags, counts and indices, which have no ceiling, and no task's metric."""

_HOLDS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


@dataclass(frozen=True)
class Criteria:
    requirements: Sequence[Requirement] = ()
    """Each takes the place of the ceiling and the default bounds of the outputs that it measures."""
    has_tolerance: bool = False
    """Whether a bound on each element's error takes the place of rounding, the ceilings and the default bounds."""
    forbids_nan: bool = False
    """For `check`, where both sides are one model, and so agree on any NaN."""


def holds(requirement: Requirement, value: float) -> bool:
    """Say whether a value meets a requirement. A NaN meets none."""
    return bool(_HOLDS[requirement.operator](value, requirement.bound))


def accepting(metric: str, values: Sequence[float]) -> Requirement | None:
    """Give a round bound that all these values of a metric meet."""
    if not values or not all(map(math.isfinite, values)):
        return None
    if metric in SHARES:
        return Requirement(metric, ">=", math.floor(min(values) * 100) / 100)
    with localcontext(prec=2, rounding=ROUND_CEILING):
        return Requirement(metric, "<=", float(+Decimal(max(values))))
