"""What a report holds. Field names are the JSON keys, which users rely on: add to them, never rename."""

from dataclasses import dataclass, field
from typing import Literal

Verdict = Literal["identical", "equivalent", "different", "invalid", "crashed", "inconclusive"]
Role = Literal["reference", "candidate"]
Cause = Literal[
    "invalid-model",
    "graph-rewrite",
    "weights-differ",
    "precision",
    "runtime-optimization",
    "runtime-kernel",
    "training-mode",
    "tie",
    "frozen-by-tracing",
    "input-ignored",
    "names-swapped",
    "hidden-state",
    "export-mistranslation",
    "batch-dependence",
    "nondeterminism",
    "unexplained",
]

EXIT_CODES: dict[Verdict, int] = {
    "identical": 0,
    "equivalent": 0,
    "different": 1,
    "invalid": 1,
    "crashed": 1,
    "inconclusive": 3,
}


@dataclass
class Fix:
    summary: str
    verified: bool = False
    """True only if the change was made and run, and the difference went away."""


@dataclass
class Gap:
    """How far one value is from its counterpart."""

    name: str
    agrees: bool
    max_error: float | None
    """The largest absolute difference among finite elements; None where the shapes differ, or for text."""
    allowance: float | None
    """What rounding explains at that element; None where it was not measured."""
    differing: int
    """How many elements are beyond their allowance."""
    size: int
    mismatch: str | None = None
    """A difference that is no number: of shape, of type, or a NaN on one side."""


@dataclass
class Finding:
    cause: Cause
    summary: str
    reference_nodes: list[str] = field(default_factory=list)
    candidate_nodes: list[str] = field(default_factory=list)
    module: str | None = None
    passes: list[str] = field(default_factory=list)
    at_fault: Role | Literal["unknown"] = "unknown"
    fix: Fix | None = None
    details: list[str] = field(default_factory=list)
    reference_ops: list[str] = field(default_factory=list)
    candidate_ops: list[str] = field(default_factory=list)
    module_class: str | None = None
    source: str | None = None
    """The file and line of the module's code, as `path:line`."""
    gap: Gap | None = None
    """The region's own error, on the reference's inputs."""


@dataclass
class Coverage:
    """What the verdict rests on."""

    source: Literal["given", "generated", "recorded"] = "given"
    seed: int = 0
    samples: int = 0
    variations: list[str] = field(default_factory=list)
    """The inputs that the search made and both sides ran."""
    steps: int = 1
    """How many steps of decoding were compared."""
    discarded: int = 0
    """Inputs that the search made and the reference rejected."""
    regions_agreeing: int | None = None
    checks: list[str] = field(default_factory=list)
    merging: Literal["seen", "not seen", "unknown"] | None = None
    """Whether a server merged the requests that were sent to it at once; None if none were."""


@dataclass
class Trigger:
    """The input on which the findings show, where the user did not supply it."""

    description: str
    path: str | None = None
    command: str | None = None


@dataclass(kw_only=True)
class Report:
    schema: int = 1
    verdict: Verdict
    summary: str
    findings: list[Finding] = field(default_factory=list)
    command: Literal["compare", "check"] = "compare"
    reference: str | None = None
    candidate: str | None = None
    outputs: list[Gap] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    trigger: Trigger | None = None
    versions: dict[str, str] = field(default_factory=dict)


@dataclass
class ValueSummary:
    name: str
    op: str
    dtype: str
    shape: list[int]
    min: float | None
    """Of the finite elements."""
    max: float | None
    nan: int
    inf: int


@dataclass(kw_only=True)
class DumpReport:
    schema: int = 1
    command: Literal["dump"] = "dump"
    side: str
    path: str | None
    values: list[ValueSummary]
    missing: dict[str, str]
    """The reason for each value that could not be had."""
    notes: list[str]
    versions: dict[str, str]
