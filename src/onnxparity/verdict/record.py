"""What the judge is given: the criteria, and the record. Both are plain data.

In the record, each default stands for "not shown".
"""

import math
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, Decimal, localcontext
from typing import Literal

from onnxparity import policy
from onnxparity.findings import Exemption, Gap, Reason, Requirement, Task

SHARES = (
    "top1", "expected_accuracy", "accuracy", "reference_accuracy", "cosine", "neighbours", "matched", "worst_matched",
    "iou", "worst_iou", "same_tokens", "kept", "ndcg",
)  # fmt: skip
"""The metrics that are perfect at 1."""
ERRORS = ("kl", "max_error", "error_to_spread", "spectral_distance", "peak_distance", "wer")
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
    "rerank": [Requirement("ndcg", ">=", policy.NDCG)],
    "keypoints": [Requirement("peak_distance", "<=", policy.PEAK_DISTANCE)],
}
"""For a float16 or quantized candidate."""
KEEPS_ITS_VALUES = Requirement("kept", ">=", policy.WORST_SHARE)
"""For its flags, counts and indices, which have no ceiling, and no task's metric."""

_HOLDS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
Kind = Literal["sample", "step", "carried", "variation"]
"""A sample, a later step of decoding, a decoding on each side's own state, or an input of the search."""
Check = Literal[
    "validity", "runs", "every size", "finite values", "same outputs", "same preprocessing", "independent rows"
]
"""A test of a whole side, which no one input's outputs decide."""


@dataclass(frozen=True)
class Criteria:
    requirements: Sequence[Requirement] = ()
    """Each takes the place of the ceiling and the default bounds of the outputs that it measures."""
    has_tolerance: bool = False
    """Whether a bound on each element's error takes the place of rounding, the ceilings and the default bounds."""
    forbids_nan: bool = False
    """For `check`, where both sides are one model, and so agree on any NaN."""
    states: frozenset[str] = frozenset()
    """Outputs that a program only feeds back. Whether they survive shows in its loop, in the answers that follow."""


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


@dataclass(frozen=True)
class Answer:
    """What is known of one output on one input."""

    gap: Gap
    """Its figures, for the report."""
    is_float: bool = True
    is_identical: bool = False
    is_empty: bool = False
    is_all_nan: bool = False
    score: float | None = None
    """The error in units of rounding; None if rounding was not measured."""
    is_in_last_bits: bool = False
    """Whether the error is so small that no fault could hide in it."""
    is_assumed: bool = False
    """Whether a fixed allowance stood in for a measured one."""
    error_to_spread: float = math.inf
    """Zero for values that are no floats."""
    bare_error: float = 0.0
    """The same at an audited step of decoding when each side has its own cache, as the other steps have it."""
    by_channel: tuple[float, ...] = ()
    """On one of the user's samples, the error's root mean square in each of a few channels."""
    is_within_tolerance: bool = False
    is_quantized: bool = False
    """Whether it passes through a grid, so that its ceiling holds over all the samples together."""
    keeps_its_parts: bool = False
    """Whether no grid erases one operand of a Concat in it."""
    is_reference_sound: bool = True
    """False if the reference's own rounding may be the whole error, and no float64 run could tell."""
    task: Task = "regress"
    metrics: frozenset[str] = frozenset()
    """Those that measure it."""
    over_steps: "OutputStats | None" = None
    """For a whole decoding, its task's metrics over all the steps."""

    @property
    def largest_error(self) -> float:
        return max(self.error_to_spread, self.bare_error)


@dataclass(frozen=True)
class Replay:
    """What came of running each region alone."""

    faults: frozenset[str] = frozenset()
    """The regions that are beyond their own rounding, and reach an output."""
    is_complete: bool = False
    is_possible: bool = True
    """False if a side shows no inner values."""


@dataclass(frozen=True)
class Entry:
    """The evidence on one input."""

    name: str
    kind: Kind = "sample"
    is_given: bool = True
    is_typical: bool = True
    """Whether its values are of the samples' size. The search also scales them."""
    is_as_written: bool = False
    """Whether each float16 result was rounded, which a CPU does not do by itself."""
    is_reduced: bool = False
    """Whether one side declares a coarser precision than the other."""
    is_bare: bool = False
    """Whether only its outputs were compared. It then rests on the inputs that were audited."""
    outputs: tuple[str, ...] = ()
    """Those that need an answer."""
    answers: Mapping[str, Answer] = field(default_factory=dict)
    replay: Replay = Replay()
    exemptions: tuple[Exemption, ...] = ()
    one_of: int = 1
    """For one of the user's samples, how many are judged together."""
    has_crashed: bool = False
    is_unsteady: bool = False
    """Whether a side gave another answer when it was asked again."""
    makes_nan: bool = False
    """Whether a finite input gave a NaN."""
    obstacle: Reason | None = None
    """Why rounding could not be told from a fault."""

    @property
    def largest_error(self) -> float:
        return max((each.error_to_spread for each in self.answers.values() if not each.gap.mismatch), default=0.0)


@dataclass(frozen=True)
class Part:
    """Channels of one output that are in the same units, over the rows of all samples or of all but a few."""

    error: float
    """The root mean square."""
    spread: float
    view: int = 0
    """Which of the axes that may hold the output's channels it is along."""
    channels: tuple[int, ...] = ()
    """Empty for all of the output's values together."""
    exemption: Exemption | None = None
    is_trimmed: bool = False
    """Whether the rows that stand out are left out."""

    @property
    def error_to_spread(self) -> float:
        return self.error and (self.error / self.spread if 0 < self.spread < math.inf else math.inf)


@dataclass(frozen=True)
class Figure:
    """A metric's value, with its 95% interval."""

    value: float
    count: int
    """How many rows, pixels or detections it is over. With none, there was nothing to measure."""
    low: float = -math.inf
    high: float = math.inf


@dataclass(frozen=True)
class OutputStats:
    """One output over all the samples together."""

    name: str
    task: Task = "regress"
    parts: tuple[Part, ...] | None = None
    """Empty for values that are no floats."""
    figures: Mapping[str, Figure | None] = field(default_factory=dict)
    """Has a key for each metric that measures this output, but for `error_to_spread`."""
    is_reduced: bool = True
    """Whether the candidate rounds more than the reference, and so must keep the task's answers."""
    is_quantized: bool = False
    """Whether quantization explains the error, and the rounding of floats does not."""
    is_as_written: bool = False
    is_task_sure: bool = False
    """Whether more than its shape speaks for its task."""
    told_metric: str | None = None
    """One that the user's options are about. It is not met where there is nothing to measure it on."""
    unit: float = 1.0
    """What its task's default bound is a multiple of."""
    error_of_logits: float = 0.0
    """For a quantized decoder's cache, which is no answer itself. It may err as much as the logits that it leads to."""


@dataclass
class Scope:
    """What a pass must cover."""

    has_real_inputs: bool = False
    needs_real_inputs: bool = True
    """Whether the candidate is quantized and the reference is not."""
    inputs: Counter[tuple[Kind, bool]] = field(default_factory=Counter)
    """How many entries there must be of each kind, as it runs and as it is written."""
    pooled: set[tuple[str, bool]] = field(default_factory=set)
    """The outputs that need statistics over all samples, in the same two ways."""


@dataclass
class Evidence:
    entries: list[Entry] = field(default_factory=list)
    stats: list[OutputStats] = field(default_factory=list)
    checks: dict[Check, bool | None] = field(default_factory=dict)
    """Whether each check that was begun has passed; None until that is known."""
    lacking: tuple[str, ...] = ()
    """The reference's outputs that the candidate does not have, and that the user has not excluded."""
    is_off_the_device: bool = False
    """Whether a provider that the user asked for took none of the nodes."""
    earlier: list[Entry] = field(default_factory=list)
    """For a piece of a comparison, the audited entries that have passed, on which a bare one may rest."""
    scope: Scope | None = None
    """None for a piece of a comparison, such as one row of a sweep. Its pass says nothing of the rest."""
