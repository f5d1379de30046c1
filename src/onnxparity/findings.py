"""What a report holds. Field names are the JSON keys, which users rely on: add to them, never rename."""

import math
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, Literal

from onnxparity import policy

Verdict = Literal["identical", "equivalent", "different", "invalid", "crashed", "inconclusive"]
Role = Literal["reference", "candidate"]
ROLES: tuple[Role, Role] = ("reference", "candidate")
Cause = str
"""Such as "graph-rewrite". Each is named by its hypothesis in `causes`, and described in docs/causes.md."""
CAUSES_IN_THE_FILES: tuple[Cause, ...] = ("graph-rewrite", "weights-differ", "invalid-model")
"""Their evidence is read from the files, so it is the same on every input, and tells two faults at one place apart."""
Basis = Literal[
    "bits",
    "rounding",
    "assumed",
    "tolerance",
    "tie",
    "clipping",
    "saturation",
    "shared grid",
    "noisy reference",
    "no signal",
    "requirement",
    "same detections",
]
"""What an output's pass rests on."""
Reason = Literal[
    "rejected",
    "blank",
    "clipped",
    "swamped",
    "masked",
    "tolerance",
    "dropout",
    "random",
    "too many regions",
    "unmeasured",
    "empty",
    "out of range",
    "nan",
    "not as written",
    "incomplete",
    "unanswered",
    "lacks an output",
    "nothing left",
    "no real inputs",
    "drowned",
    "too few samples",
    "alike samples",
    "not on the device",
]
"""Why an input, or a whole comparison, gives no verdict."""
Waiver = Literal[
    "overall",
    "tie",
    "same detections",
    "shared grid",
    "clipping",
    "saturation",
    "noisy reference",
    "no signal",
    "alike samples",
    "rejected",
    "masked",
    "clipped",
    "swamped",
    "out of range",
]
"""The kinds of `Exemption`."""
Unfinished = Literal["out of time", "interrupted"]
"""Why the work stopped before its end."""
BoxLayout = Literal["xyxy", "xywh", "cxcywh"]
Task = Literal["classify", "embed", "detect", "segment", "generate", "audio", "regress", "rerank", "keypoints"]

SCHEMA = 1
RULES = 2
"""The edition of the verdict's rules. A stored row that an earlier one judged is judged again."""
ALL_SAMPLES = "all samples"
"""The input that an exemption names if it is about all the samples together."""
PASSING: tuple[Verdict, ...] = ("identical", "equivalent")
EXIT_CODES: dict[Verdict, int] = {
    "identical": 0,
    "equivalent": 0,
    "different": 1,
    "invalid": 1,
    "crashed": 1,
    "inconclusive": 3,
}
INTERRUPTED = 130
"""The exit code that shells give a program which Ctrl-C has ended."""
_WORST_FIRST: tuple[Verdict | Literal["error"], ...] = (
    "invalid", "crashed", "different", "error", "inconclusive", "equivalent", "identical"
)  # fmt: skip


@dataclass(frozen=True)
class Signal:
    """The sums that give the error over the spread. Those of several samples add up."""

    count: int = 0
    mean: float = 0.0
    deviation: float = 0.0
    """The sum of the right values' squared distances from their mean."""
    error: float = 0.0
    """The sum of the squared errors."""
    product: float = 0.0
    """The sum of each error times its right value."""

    def __add__(self, other: "Signal") -> "Signal":
        count, shift = self.count + other.count, other.mean - self.mean
        weight = other.count / (count or 1)
        deviation = self.deviation + other.deviation + shift * shift * self.count * weight
        return Signal(
            count, self.mean + shift * weight, deviation, self.error + other.error, self.product + other.product
        )

    @property
    def spread(self) -> float:
        """The standard deviation; for very few values or equal ones, their magnitude."""
        deviation = math.sqrt(self.deviation / (self.count or 1))
        is_constant = deviation <= policy.CONSTANT * abs(self.mean)
        return math.hypot(deviation, self.mean) if is_constant or self.count < policy.FEW_ELEMENTS else deviation

    @property
    def noise(self) -> float:
        """The error's root mean square."""
        return math.sqrt(self.error / (self.count or 1))

    @property
    def relative_l2(self) -> float:
        """The error's length over that of the right values."""
        return self.error and (math.sqrt(self.error / self._squares) if self._squares else math.inf)

    @property
    def cosine(self) -> float:
        lengths = math.sqrt(self._squares * max(self._squares + 2 * self.product + self.error, 0))
        return (self._squares + self.product) / lengths if lengths else math.nan

    @property
    def _squares(self) -> float:
        return self.deviation + self.count * self.mean * self.mean

    @property
    def error_to_spread(self) -> float:
        return self.noise and (self.noise / self.spread if 0 < self.spread < math.inf else math.inf)


def other_role(role: Role) -> Role:
    return "candidate" if role == "reference" else "reference"


@dataclass(frozen=True)
class Statement:
    """Something that was found, as data. Each kind is a function under `@statement`, which has its sentence."""

    kind: str
    facts: dict[str, Any]

    def __post_init__(self) -> None:
        self.facts.update({name: _revived(fact) for name, fact in self.facts.items()})


def _revived(fact: Any) -> Any:
    """Make an inner statement one again, where it was read back from JSON as a dict."""
    if isinstance(fact, dict) and fact.keys() == {"kind", "facts"} and isinstance(fact["facts"], dict):
        return Statement(**fact)
    return list(map(_revived, fact)) if isinstance(fact, list) else fact


@dataclass
class Advice:
    summary: str
    verified: bool = False
    """Whether the whole model, with all the report's fixes applied, was run and passed."""
    code: list[str] = field(default_factory=list)
    """The lines of Python that the summary refers to."""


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
    error_to_spread: float | None = None
    """For a float output, the error's root mean square over the reference's spread, in the part where that is worst."""
    basis: Basis | None = None
    is_ruined: bool = False
    """Whether rounding explains the error, and the signal does not survive it."""
    non_finite: int = 0
    """How many elements are a NaN or an infinity on one side only."""
    as_written: float | None = None
    """Its `error_to_spread` when each float16 result is rounded."""
    by_channel: list[float | None] | None = None
    """Each channel's error over its own spread, for a failing output with a few channels and enough rows."""


@dataclass(frozen=True)
class Exemption:
    """An experiment that removes a difference, and so waives a rule for one output on one input."""

    kind: Waiver
    input: str
    output: str
    elements: int
    """How many of the output's elements it covers or, over all the samples together, how many of its channels."""
    experiment: str
    score: float
    """What the experiment leaves of the error, in units of rounding."""
    error_to_spread: float
    """The same over the output's spread."""
    regions: frozenset[str] = frozenset()
    """The regions at fault that it accounts for, by the names of their results."""


def largest_error(gaps: list[Gap]) -> float:
    return max((float("inf") if gap.mismatch else gap.max_error or 0 for gap in gaps), default=0)


@dataclass
class Box:
    """A node or an input in the drawing of a region."""

    name: str
    op: str
    """For an input, its type and shape."""
    reads: list[int] = field(default_factory=list)
    """The positions of the boxes that it reads from."""
    kind: Literal["input", "node", "blamed"] = "node"


@dataclass
class ErrorMap:
    shape: list[int]
    axes: list[int]
    """The one or two that are shown. A cell stands for the worst element along all others."""
    rows: list[str]
    """A digit for each cell: 0 where the sides agree, and up to 9 for the largest error."""


@dataclass
class Picture:
    reference: list[Box] = field(default_factory=list)
    candidate: list[Box] = field(default_factory=list)
    map: ErrorMap | None = None


@dataclass
class Finding:
    cause: Cause
    summary: str
    reference_nodes: list[str] = field(default_factory=list)
    candidate_nodes: list[str] = field(default_factory=list)
    module: str | None = None
    passes: list[str] = field(default_factory=list)
    at_fault: Role | Literal["unknown"] = "unknown"
    fix: Advice | None = None
    details: list[str] = field(default_factory=list)
    reference_ops: list[str] = field(default_factory=list)
    candidate_ops: list[str] = field(default_factory=list)
    module_class: str | None = None
    source: str | None = None
    """The file and line of the module's code, as `path:line`."""
    gap: Gap | None = None
    """The region's own error, on the reference's inputs."""
    accepted: bool = False
    """Whether an earlier report that was given to `--accept` has it too."""
    picture: Picture | None = None

    key: str | None = None
    """The same for one fault on any input and in any wording. None in a report of the first release."""
    evidence: Statement | None = None
    """What the summary was written from."""
    file: str | None = None
    """With `--app`, the file's path in its folder."""
    call: int | str | None = None
    """The id of the first recorded call on which it shows."""

    @property
    def identity(self) -> tuple[object, ...]:
        return self.cause, self.key


@dataclass
class Point:
    """One region's error, relative to the size of its result. None stands for a NaN or another shape."""

    position: int
    node: str
    error: float | None
    allowance: float | None
    agrees: bool
    carried: float | None = None
    """The error at this place in a free run, with all that it inherits."""


@dataclass
class Accuracy:
    """One output over all samples. A figure is None where a NaN or an infinity spoils it."""

    name: str
    max_error: float | None
    relative_l2: float | None
    cosine: float | None
    top1: float | None
    """The share of rows whose largest element is the same on both sides, where that is the task."""


@dataclass
class Share:
    """A region, or a stretch of small ones, and how much of the outputs' squared error its rounding makes."""

    share: float
    regions: int
    reference_nodes: list[str]
    candidate_nodes: list[str]


@dataclass
class Range:
    """The range that a quantizer was calibrated for, beside the one that the reference's values have."""

    tensor: str
    calibrated: tuple[float, float]
    seen: tuple[float, float]
    clipped: float
    """The share of the values that lie outside the calibrated range."""
    levels_used: int
    levels: int
    is_bad: bool


@dataclass
class Precision:
    kind: str
    """A float type, or "quantized"."""
    outputs: list[Accuracy]
    shares: list[Share]
    ranges: list[Range] = field(default_factory=list)
    """In the graph's order. They are measured only for `--html`."""


@dataclass
class Requirement:
    """One `--require`, and how it came out."""

    metric: str
    operator: Literal[">=", "<=", ">", "<"]
    bound: float
    is_met: bool = False

    def __str__(self) -> str:
        return f"{self.metric}{self.operator}{self.bound:g}"


@dataclass
class WorstSample:
    name: str
    error_to_spread: float | None
    classes: tuple[int, int] | None = None
    """The class that the reference picks and the candidate's, if the sample is one row of a classifier."""
    thumbnail: str | None = None
    """A small JPEG in base64, if the sample was read from a picture."""


@dataclass
class WorstClass:
    name: str
    kept: int
    count: int
    """Of the rows that the reference gives this class, or of the pixels or detections that either side does."""


@dataclass
class Generated:
    """What each side generates from one prompt, when it always picks its likeliest token."""

    prompt: str
    reference: str
    candidate: str
    length: int
    """How many tokens the reference generates."""
    same: int
    """How many come before the first that differs."""
    parting: list[tuple[str, float]] = field(default_factory=list)
    """Each side's token there, with the probability that the reference gives it."""


@dataclass
class Quality:
    """How well the candidate does the reference's job, over all the samples."""

    task: Task
    samples: int
    metrics: dict[str, float | None]
    """None where a NaN or an infinity spoils one."""
    output: str
    """The one that the task's metrics are of."""
    is_guessed: bool
    counts: dict[str, int] = field(default_factory=dict)
    """For each metric that is a mean or a share, how many rows, positions or detections it is over."""
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    """For each share, and each mean over several samples, its 95% confidence interval."""
    box_layout: str | None = None
    requirements: list[Requirement] = field(default_factory=list)
    worst: list[WorstSample] = field(default_factory=list)
    generated: list[Generated] = field(default_factory=list)
    """For the few prompts on which the sides part soonest."""
    worst_output: str | None = None
    """The one that `error_to_spread` is of."""
    rows: int = 0
    """Of `output`: its batch entries or positions, over all the samples."""
    by_output: dict[str, dict[str, float | None]] = field(default_factory=dict)
    """Each output's own metrics. In `metrics`, the worst output's value stands for all."""
    worst_classes: list[WorstClass] = field(default_factory=list)
    class_names: dict[int, str] = field(default_factory=dict)
    """Of the classes in `worst`, where the model or the user names them."""
    changed_samples: int = 0
    """How many samples get another class. `worst` lists only a few."""


@dataclass
class Measured:
    """The quality of the main output on one sample of a sweep."""

    task: Task
    output: str
    sums: dict[str, tuple[float | None, int]]
    """For each metric a total, and how many things it is over. None where a NaN or an infinity spoils it."""
    signals: dict[str, Signal]
    classes: list[tuple[int, int]] = field(default_factory=list)
    """For each row of a classifier, the class that the reference picks and the candidate's."""
    box_layout: str | None = None


@dataclass
class Vertex:
    """A node in the overview of a graph."""

    name: str
    op: str
    reads: list[int]
    """The positions of the earlier nodes that it reads from."""
    region: int | None
    """The position of its region in the overview; None if that was not replayed."""


@dataclass
class RegionFigures:
    error: float | None
    """Its own, relative to the size of its result. None stands for a NaN or another shape."""
    allowance: float | None
    agrees: bool
    counterpart: str
    """The other side's node that gives the same result."""


@dataclass
class Overview:
    """One side's whole graph, but for the nodes that only prepare constants."""

    role: Role
    nodes: list[Vertex]
    regions: list[RegionFigures]


@dataclass
class Cost:
    bytes: int | None
    seconds: float | None
    """For one sample."""


@dataclass
class Written:
    """What came of asking for a file or a folder."""

    summary: str
    path: str | None = None
    """None if nothing was written; the summary says why."""
    nodes_in_float32: list[str] = field(default_factory=list)
    """The reference's nodes that a fixed model no longer rounds, for `nodes_to_exclude` or `node_block_list`."""
    code: list[str] = field(default_factory=list)
    """The call of ONNX Runtime's own tool that the summary refers to."""
    costs: dict[str, Cost] = field(default_factory=dict)
    """Of the "reference", the "candidate" and the "fixed" model."""


@dataclass
class Optimization:
    tool: str
    passes: list[str]
    """Those that were left out."""
    nodes_before: int
    nodes_after: int | None = None
    path: str | None = None


@dataclass
class SetAside:
    """An input that counts neither for nor against the sides."""

    input: str
    reason: Reason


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
    """Inputs that the search made and the reference rejected, or gave a far larger answer to."""
    regions_agreeing: int | None = None
    checks: list[str] = field(default_factory=list)
    merging: Literal["seen", "not seen", "unknown"] | None = None
    """Whether a server merged the requests that were sent to it at once; None if none were."""
    set_aside: list[SetAside] = field(default_factory=list)
    rows: int = 0
    """How many batch entries the samples hold."""
    is_thin: bool = False
    """Whether an output has too few rows to show what varies with the input."""
    float16: Literal["as-written", "as-run"] | None = None
    """How a float16 candidate was judged."""
    exemptions: list[Exemption] = field(default_factory=list)
    """The first of each kind for each output."""
    proved: tuple[int, int] | None = None
    """Of a float16 or quantized graph, how many operations are shown to be the other side's, and how many it has."""
    audited: int | None = None
    """How many of the samples were looked into, where the others' outputs were only compared."""
    files: dict[str, int] = field(default_factory=dict)
    """With `--app`, how many calls of each file were compared."""
    swapped_calls: int | None = None
    """How many calls were judged with the candidates in the program's own loop."""
    placement: dict[Role, dict[str, int]] = field(default_factory=dict)
    """For a side on a device, how many nodes each provider ran. The one that was asked for comes first."""


@dataclass
class Trigger:
    """The input on which the findings show, where the user did not supply it."""

    description: str
    path: str | None = None
    command: str | None = None


@dataclass(kw_only=True)
class Report:
    schema: int = SCHEMA
    verdict: Verdict
    summary: str
    findings: list[Finding] = field(default_factory=list)
    command: Literal["compare", "check", "optimize"] = "compare"
    reference: str | None = None
    candidate: str | None = None
    outputs: list[Gap] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    trigger: Trigger | None = None
    versions: dict[str, str] = field(default_factory=dict)
    precision: Precision | None = None
    repro: Written | None = None
    sound: Written | None = None
    fix: Written | None = None
    optimization: Optimization | None = None
    profile: list[Point] = field(default_factory=list)
    quality: Quality | None = None
    overview: Overview | None = None
    """It is made only for `--html`."""
    unfinished: Unfinished | None = None
    rules: int = 1
    command_line: str | None = None
    """The command that repeats the run. It may hold a prompt, so only the page has it."""

    @property
    def exit_code(self) -> int:
        if self.unfinished == "interrupted":
            return INTERRUPTED
        is_known = self.verdict != "inconclusive" and self.findings and all(each.accepted for each in self.findings)
        return 0 if is_known else EXIT_CODES[self.verdict]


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
    schema: int = SCHEMA
    command: Literal["dump"] = "dump"
    side: str
    path: str | None
    values: list[ValueSummary]
    missing: dict[str, str]
    """The reason for each value that could not be had."""
    notes: list[str]
    versions: dict[str, str]

    @property
    def exit_code(self) -> int:
        return 1 if self.missing else 0


@dataclass(kw_only=True)
class Row:
    """One sample or pair of a sweep: a line of its JSON Lines."""

    schema: int = SCHEMA
    sweep: str = ""
    """The same for all rows of the same sides and options."""
    index: int = 0
    name: str = ""
    digest: str = ""
    verdict: Verdict | Literal["error"]
    summary: str
    error: float | None = None
    """For a sample, relative to the outputs' scale; for a pair, the largest. None where it is no number."""
    diagnosed: bool = False
    """Whether its findings have this sample's own figures. If not, it is their fixes that were tested on it."""
    findings: list[Finding] = field(default_factory=list)
    signals: dict[str, Signal] | None = None
    """Those of its quantized outputs, which are judged over all rows."""
    is_set_aside: bool = False
    """Whether it is inconclusive only because its outputs are empty, which holds no sweep back."""
    measured: Measured | None = None
    rules: int = 1


@dataclass
class Group:
    """The rows that share a finding, told by the worst of them."""

    count: int
    finding: Finding
    worst: str
    verdict: str
    summary: str
    error: float | None
    command: str | None = None


@dataclass(kw_only=True)
class SweepReport:
    schema: int = SCHEMA
    command: Literal["sweep"] = "sweep"
    unit: str
    total: int
    verdicts: dict[str, int]
    groups: list[Group]
    unjudged: list[Row]
    """The first few rows that have no verdict."""
    notes: list[str]
    verdict: Verdict | Literal["error"] | None = None
    """Of the whole sweep. A report of the first release lacks it, and gets the worst of its rows'."""
    outputs: list[Gap] = field(default_factory=list)
    """The outputs that are quantized or fail, over all samples together."""
    together: str | None = None
    """Why they do not pass."""
    quality: Quality | None = None

    def __post_init__(self) -> None:
        self.verdict = self.verdict or worst_verdict(self.verdicts)

    @property
    def failed(self) -> int:
        return sum(self.verdicts.get(verdict, 0) for verdict, code in EXIT_CODES.items() if code == 1)

    @property
    def without_verdict(self) -> int:
        return self.verdicts.get("error", 0) + self.verdicts.get("inconclusive", 0)

    @property
    def exit_code(self) -> int:
        return 2 if self.verdict in ("error", None) else EXIT_CODES[self.verdict]


@dataclass
class Ranked:
    """One side in a ranking."""

    name: str
    verdict: Verdict | Literal["error"] | None
    """None for the reference."""
    summary: str = ""
    quality: Quality | None = None
    bytes: int | None = None
    seconds: float | None = None
    """The median for one sample. None if it gives no answer."""

    @property
    def passes(self) -> bool:
        return self.verdict in PASSING


@dataclass(kw_only=True)
class RankReport:
    schema: int = SCHEMA
    command: Literal["rank"] = "rank"
    best: str | None
    summary: str
    reference: Ranked
    candidates: list[Ranked]
    notes: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    command_line: str | None = None

    @property
    def exit_code(self) -> int:
        """If none passes, it is that of the candidate which comes nearest."""
        codes = {2 if each.verdict in ("error", None) else EXIT_CODES[each.verdict] for each in self.candidates}
        return next((code for code in (0, 3, 1) if code in codes), 2)


def worst_verdict(verdicts: Container[str]) -> Verdict | Literal["error"]:
    return next((verdict for verdict in _WORST_FIRST if verdict in verdicts), "inconclusive")
