"""A confirmed cause with what it takes to draw, reproduce and fix it, and the finding that a report makes of it."""

import hashlib
import linecache
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
import numpy as np

from onnxparity.errors import RunError
from onnxparity.evidence.replay.region import Region, nodes_to_name
from onnxparity.findings import (
    CAUSES_IN_THE_FILES,
    ROLES,
    Advice,
    Box,
    Cause,
    ErrorMap,
    Finding,
    Gap,
    Picture,
    Role,
    Statement,
)
from onnxparity.graph import Graph, Node
from onnxparity.graph.edit import Edit
from onnxparity.graph.model import FILE_KEY, FUNCTION_KEY
from onnxparity.repair.fixes import Fix, GraphFix
from onnxparity.report.statement import ONE_MODEL, NodeName, Nodes, Text, say, statement
from onnxparity.sides.engine import Engine
from onnxparity.sides.parts import Source
from onnxparity.sides.side import Fragment
from onnxparity.sides.trial import Trial
from onnxparity.tensors.pattern import relation, whereabouts
from onnxparity.tensors.values import Array, DType, Spec, Values, cast, holds_floats, is_text, rounding_step, widened
from onnxparity.wording import listing, quoted

_MOST_BOXES = 16
_MOST_CELLS = (32, 64)


@dataclass(frozen=True)
class Piece:
    """One side's graph in a site."""

    engine: Engine
    graph: Graph
    wiring: dict[str, tuple[str, DType]]
    """For each of the graph's inputs, the site's input that it gets, and the type that it gets it in."""

    def feeds(self, inputs: Values) -> Values:
        return {name: cast(inputs[self.wiring[name][0]], self.wiring[name][1]) for name in self.graph.inputs}


@dataclass(frozen=True)
class Site:
    """Small graphs that show a fault by themselves. Their outputs pair by position."""

    pieces: dict[Role, Piece]
    """The reference's first. A piece that does not run needs no other."""
    inputs: Values

    @classmethod
    def of(cls, part: Fragment, engines: dict[Role, Engine]) -> "Site | None":
        """One piece on one or two engines."""
        inputs = {name: part.feeds.get(name) for name in part.graph.inputs}
        if not all(isinstance(value, np.ndarray) for value in inputs.values()):
            return None
        wiring = {name: (name, part.feeds[name].dtype) for name in inputs}
        return cls({role: Piece(engines[role], part.graph, wiring) for role in sorted(engines, reverse=True)}, inputs)

    @classmethod
    def in_region(cls, region: Region) -> "Site | None":
        if not region.traced.can_run:
            return None
        pieces: dict[Role, Piece] = {}
        inputs: Values = {}
        for part in region.by_role:
            if not all(isinstance(value, np.ndarray) for value in part.feeds.values()):
                return None
            shared = {name: region.sources.get(name, name) if part is region.replayed else name for name in part.feeds}
            inputs |= {theirs: region.values.get(theirs, part.feeds[name]) for name, theirs in shared.items()}
            wiring = {name: (theirs, part.feeds[name].dtype) for name, theirs in shared.items()}
            pieces[part.run.role] = Piece(part.engine.unoptimized(), part.graph, wiring)
        return cls(pieces, inputs)


@dataclass(frozen=True)
class OtherBatch:
    """A second batch, in which a row of the first gets another answer."""

    sample: Values
    output: str
    axis: int
    places: dict[int, int]
    """Where rows of the first batch are in this one."""


@dataclass
class Explanation:
    cause: Cause
    evidence: Statement
    """What the experiment showed."""
    advice: str | None = None
    """What to change, in words."""
    nodes: Mapping[Role, Sequence[Node]] = field(default_factory=dict)
    at_fault: Role | Literal["unknown"] = "unknown"
    source: Source | None = None
    passes: list[str] = field(default_factory=list)
    details: list[Text] = field(default_factory=list)
    gap: Gap | None = None
    picture: Picture | None = None
    headline: str | None = None
    """The report's first line, where the outputs' errors do not tell the story."""
    trigger: tuple[str, Trial] | None = None
    """The input that shows it, with its description, if that is not the one that was being judged."""
    fixes: list[Fix] = field(default_factory=list)
    """The changes that the advice stands for. Only advice that has some can be verified."""
    code: list[str] = field(default_factory=list)
    """The lines of Python that the advice refers to."""
    kept_wide: list[Node] = field(default_factory=list)
    """The reference's nodes that a converter must leave in float32 to give the same as the fixes."""
    site: Site | None = None
    other_batch: OtherBatch | None = None
    is_systematic: bool = False
    """Whether other regions with the same evidence are the same fault, as with a setting that every layer has."""
    is_verified: bool = False
    is_accepted: bool = False

    @property
    def edits(self) -> list[Edit]:
        """The fixes that `--fix` can write: the edits to the candidate's graph."""
        return [fix.edit for fix in self.fixes if isinstance(fix, GraphFix) and fix.role == "candidate"]

    @property
    def all_nodes(self) -> list[Node]:
        return [node for nodes in self.nodes.values() for node in nodes]

    @property
    def labels(self) -> set[str]:
        return {node.label for node in self.all_nodes}

    @property
    def key(self) -> str:
        """Identify the fault, whatever the input and the wording. Stored reports hold this, so it may not change."""
        place: object = sorted(self.labels)
        what: object = sorted(self.passes)
        if self.cause in CAUSES_IN_THE_FILES:
            what = self.evidence
            # One input may have the region cut wider than another, so nodes that the evidence names stand for it.
            if any(msgspec.json.encode(str(node)) in msgspec.json.encode(what) for node in self.all_nodes):
                place = None
        elif self.cause == "frozen-by-tracing" and self.source and self.source.line:
            # The graph parts at another node on each input. The line's text lasts while the code around it changes.
            path, _, number = self.source.line.rpartition(":")
            place = linecache.getline(path, int(number)).strip()
        identity = msgspec.json.encode([self.cause, self.source and self.source.module, place, what], order="sorted")
        return hashlib.sha256(identity).hexdigest()[:16]

    def finding(self, *, one_model: bool = False) -> Finding:
        """Put it into words. With `one_model`, both sides are one model, whose nodes are listed once."""
        ours, theirs = ({node.label: node.shown_op for node in self.nodes.get(role, ())} for role in ROLES)
        ours, theirs, roles = ({}, theirs or ours, ONE_MODEL) if one_model else (ours, theirs, None)
        functions = {node.metadata[FUNCTION_KEY] for node in self.all_nodes if FUNCTION_KEY in node.metadata}
        files = list(dict.fromkeys(node.metadata[FILE_KEY] for node in self.all_nodes if FILE_KEY in node.metadata))
        places = [f"In {' and '.join(files)}."] if files else []
        if functions:
            places.append(f"Inside the local function {quoted(sorted(functions))}.")
        return Finding(
            self.cause,
            say(self.evidence, roles),
            reference_nodes=list(ours),
            candidate_nodes=list(theirs),
            reference_ops=list(ours.values()),
            candidate_ops=list(theirs.values()),
            module=self.source.module if self.source else None,
            module_class=self.source.module_class if self.source else None,
            source=self.source.line if self.source else None,
            passes=self.passes,
            at_fault=self.at_fault,
            fix=Advice(self.advice, self.is_verified, self.code) if self.advice else None,
            details=places + say(self.details, roles),
            gap=self.gap,
            accepted=self.is_accepted,
            picture=self.picture,
            key=self.key,
            evidence=self.evidence,
        )


def record_verification(explanations: Iterable[Explanation], *, passed: bool) -> None:
    """Set `is_verified`, as nothing else does. `passed` says whether the whole model, with all these fixes, passed."""
    for explanation in explanations:
        explanation.is_verified = passed


def of_region(
    region: Region, cause: Cause, shown: Statement, advice: str | None = None, only: Iterable[Node] = (), **more: Any
) -> Explanation:
    """Explain a region, with its nodes, its own error, its picture and its site.

    `only` narrows the blame to some of the nodes. `more` are further fields of the explanation.
    """
    chosen = set(only)
    if not chosen and isinstance(region.actual, RunError) and not region.traced.can_run:
        chosen = set(list(region.replayed.trace().failures)[:1])
    labels = {node.label for node in chosen}
    nodes = {
        part.run.role: [node for node in part.graph.nodes if node.label in labels and part.can_run]
        or nodes_to_name(region, part)
        for part in region.by_role
        if part.run.names_nodes
    }
    are_arrays = isinstance(region.actual, np.ndarray) and isinstance(region.expected, np.ndarray)
    beyond = region.allowance().beyond(region.traced.output, np.asarray(region.actual)) if are_arrays else None
    found = Explanation(cause, shown, advice, nodes, details=[_own_error(region, beyond)], gap=region.gap(), **more)
    found.site, found.picture = Site.in_region(region), picture_of(region, nodes, beyond)
    return found


def _own_error(region: Region, beyond: Array | None) -> Statement:
    """Describe the region's own error and its pattern."""
    if isinstance(region.actual, RunError):
        return region_fails(failure_of(region.replayed.run.role, region.actual))
    gap, law = region.gap(), None
    assert gap
    if gap.mismatch:
        return region_mismatch("candidate", gap.mismatch)
    if holds_floats(region.actual) and holds_floats(region.expected):
        ours, theirs = map(widened, region.results_by_role)
        law = relation(ours, theirs, max(rounding_step(region.actual.dtype), rounding_step(region.expected.dtype)))
    where = None if beyond is None else whereabouts(beyond)
    return region_error("candidate", gap.differing, gap.size, gap.max_error, where, law)


def of_failing_node(alone: Fragment, cause: Cause, shown: Statement, advice: str | None = None) -> Explanation:
    """Explain the first node of a run that does not run. `alone` is that node, cut out."""
    role, (node, error) = alone.run.role, next(iter(alone.run.unfused_trace().failures.items()))
    failure, site = failure_of(role, error), Site.of(alone, {role: alone.engine.unoptimized()})
    return Explanation(cause, shown, advice, {role: [node]}, details=[fails_alone(failure)], site=site)


def restore(region: Region) -> str:
    """Give the advice for any region in which the files differ."""
    host, donor = sorted(region.by_role, key=lambda part: part.run.role != role_to_repair(region))
    nodes = nodes_to_name(region, donor)
    if not nodes:
        return remove_nodes(nodes_to_name(region, host))
    return f"restore {listing(nodes, 4)} from the {donor.run.role}"


def role_to_repair(region: Region) -> Role:
    """Choose the candidate, unless it is the reference that does not run."""
    return region.replayed.run.role if isinstance(region.actual, RunError) else "candidate"


def picture_of(region: Region, blamed: Mapping[Role, Sequence[Node]], beyond: Array | None = None) -> Picture:
    """Draw both sides of a region. `beyond` marks the elements that rounding does not explain."""
    ours, theirs = (boxes(part, blamed.get(part.run.role, ())) for part in region.by_role)
    drawn = None if beyond is None else error_map(region.expected, np.asarray(region.actual), beyond)
    return Picture(ours, theirs, drawn)


def boxes(part: Fragment, named: Iterable[Node]) -> list[Box]:
    """Draw a piece; of a large one, the nodes around the first that is named."""
    nodes, blamed = part.graph.nodes, {node.label for node in named}
    first = next((index for index, node in enumerate(nodes) if node.label in blamed), len(nodes))
    start = max(min(first - _MOST_BOXES // 4, len(nodes) - _MOST_BOXES), 0)
    nodes = nodes[start : start + _MOST_BOXES]
    made = {name for node in nodes for name in node.outputs}
    reads = dict.fromkeys(name for node in nodes for name in node.reads) or part.graph.inputs
    inputs = [name for name in reads if name in part.feeds and name not in made][:3]
    place = {name: index for index, name in enumerate(inputs)}
    place |= {name: index for index, node in enumerate(nodes, len(inputs)) for name in node.outputs}
    drawn = [Box(name, str(Spec.of(part.feeds[name])), kind="input") for name in inputs]
    for node in nodes:
        title = source.module if (source := part.run.source_of(node)) else node.label
        sources = [place[name] for name in node.reads if name in place]
        drawn.append(Box(title, node.op, sources, "blamed" if node.label in blamed or not part.can_run else "node"))
    return drawn


def error_map(expected: Array, actual: Array, beyond: Array) -> ErrorMap | None:
    """Map the error along the two axes on which it varies most."""
    if not expected.size or expected.shape != actual.shape or is_text(expected.dtype) or not beyond.any():
        return None
    with np.errstate(all="ignore"):
        error = np.where(beyond, np.abs(widened(actual) - widened(expected)), 0)
    largest = error.max(initial=0, where=np.isfinite(error)) or 1
    shares = np.nan_to_num(error / largest, nan=1, posinf=1)
    levels = np.where(beyond, np.clip(np.ceil(9 * shares), 1, 9), 0).astype(np.uint8)

    def others(*kept: int) -> tuple[int, ...]:
        return tuple(axis for axis in range(levels.ndim) if axis not in kept)

    def variation(axis: int) -> tuple[float, int]:
        return round(float(levels.mean(others(axis), np.float32).std() / levels.mean(dtype=np.float32)), 1), axis

    axes = sorted(sorted((axis for axis in others() if levels.shape[axis] > 1), key=variation)[-2:])
    grid = np.atleast_2d(levels.max(others(*axes)))
    for axis, most in enumerate(_MOST_CELLS):
        grid = np.maximum.reduceat(grid, np.unique(np.arange(most) * grid.shape[axis] // most), axis)
    return ErrorMap(list(expected.shape), axes, ["".join(map(str, row)) for row in grid.tolist()])


# What the report says


def remove_nodes(nodes: Nodes) -> str:
    return f"remove {listing(nodes, 4)}"


def round_alike(restoring: str) -> str:
    return f"{restoring}, which rounds the same way"


def set_attribute(node: NodeName, name: str, value: object) -> str:
    return f"set {name}={value} on {node}"


@statement
def files_differ(changes: Sequence[Text], more: int) -> str:
    told = " ".join(map(str, changes)) or "The two files compute different functions here."
    return f"{told} There are {more} more changes." if more else told


@statement
def failure(role: str, how: str, loading: bool, message: str) -> str:
    return f"the {role} {how}{' while loading' if loading else ''}: {message}"


def failure_of(role: str, error: RunError) -> Statement:
    return failure(role, error.how, error.loading, str(error))


@statement
def region_fails(failure: Text) -> str:
    return f"On the same input, {failure}."


@statement
def fails_alone(failure: Text) -> str:
    return f"Alone, {failure}."


@statement
def region_mismatch(role: Role, mismatch: str) -> str:
    return f"On the same input, the {role}'s result {mismatch}."


@statement
def region_error(
    role: Role, differing: int, size: int, largest: float | None, where: str | None, law: Text | None
) -> str:
    remarks = [f"{differing:,} of {size:,} values differ", largest and f"by up to {largest:.2g}", where]
    told = ", ".join(str(remark) for remark in remarks if remark)
    return f"On the same input, {told}." + (f" The {role}'s result {law}." if law else "")


def runtime_message(error: RunError) -> str:
    return f"The runtime's message: {error}."
