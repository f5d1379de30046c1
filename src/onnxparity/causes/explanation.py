"""A confirmed cause with what it takes to act on it, and the finding that a report makes of it."""

import hashlib
import linecache
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
import numpy as np

from onnxparity.causes.picture import picture_of
from onnxparity.causes.site import OtherBatch, Site
from onnxparity.errors import RunError
from onnxparity.findings import CAUSES_IN_THE_FILES, ROLES, Cause, Finding, Fix, Gap, Picture, Role, Statement
from onnxparity.graph.edit import Edit
from onnxparity.graph.node import FILE_KEY, FUNCTION_KEY, Node
from onnxparity.localize.naming import nodes_to_name
from onnxparity.localize.region import Region
from onnxparity.repair.cures import Cure, GraphCure
from onnxparity.report.statement import ONE_MODEL, NodeName, Nodes, Text, say, statement
from onnxparity.sides.parts import Source
from onnxparity.sides.side import Fragment
from onnxparity.tensors.pattern import relation, whereabouts
from onnxparity.tensors.values import Array, holds_floats, rounding_step, widened
from onnxparity.trial import Trial
from onnxparity.wording import listing, quoted


@dataclass
class Explanation:
    cause: Cause
    evidence: Statement
    """What the experiment showed, from `report.evidence`."""
    fix: str | None = None
    """What to change, from `report.advice`."""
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
    cures: list[Cure] = field(default_factory=list)
    """The changes that the fix stands for. Only a fix that has some can be verified."""
    code: list[str] = field(default_factory=list)
    """The lines of Python that the fix refers to."""
    kept_wide: list[Node] = field(default_factory=list)
    """The reference's nodes that a converter must leave in float32 to give the same as the cures."""
    site: Site | None = None
    other_batch: OtherBatch | None = None
    is_systematic: bool = False
    """Whether other regions with the same evidence are the same fault, as with a setting that every layer has."""
    is_verified: bool = False
    is_accepted: bool = False

    @property
    def edits(self) -> list[Edit]:
        """The cures that `--fix` can write: the edits to the candidate's graph."""
        return [cure.edit for cure in self.cures if isinstance(cure, GraphCure) and cure.role == "candidate"]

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
        places = [in_file(files)] * bool(files) + [in_functions(sorted(functions))] * bool(functions)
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
            fix=Fix(self.fix, self.is_verified, self.code) if self.fix else None,
            details=places + say(self.details, roles),
            gap=self.gap,
            accepted=self.is_accepted,
            picture=self.picture,
            key=self.key,
            evidence=self.evidence,
        )


def record_verification(explanations: Iterable[Explanation], *, passed: bool) -> None:
    """Set `verified`, as nothing else does. `passed` says whether the whole model, with all these fixes, passed."""
    for explanation in explanations:
        explanation.is_verified = passed


def of_region(
    region: Region, cause: Cause, shown: Statement, fix: str | None = None, only: Iterable[Node] = (), **more: Any
) -> Explanation:
    """Explain a region, with its nodes, its own error, its picture and its site.

    `only` narrows the blame to some of the nodes. `more` are further fields of the explanation.
    """
    chosen = set(only)
    if not chosen and isinstance(region.actual, RunError) and not region.base.can_run:
        chosen = set(list(region.subject.trace().failures)[:1])
    labels = {node.label for node in chosen}
    nodes = {
        part.run.role: [node for node in part.graph.nodes if node.label in labels and part.can_run]
        or nodes_to_name(region, part)
        for part in region.by_role
        if part.run.names_nodes
    }
    are_arrays = isinstance(region.actual, np.ndarray) and isinstance(region.expected, np.ndarray)
    beyond = region.allowance().beyond(region.base.output, np.asarray(region.actual)) if are_arrays else None
    found = Explanation(cause, shown, fix, nodes, details=[_own_error(region, beyond)], gap=region.gap(), **more)
    found.site, found.picture = Site.in_region(region), picture_of(region, nodes, beyond)
    return found


def _own_error(region: Region, beyond: Array | None) -> Statement:
    """Describe the region's own error and its pattern."""
    if isinstance(region.actual, RunError):
        return region_fails(failure_of(region.subject.run.role, region.actual))
    gap, law = region.gap(), None
    assert gap
    if gap.mismatch:
        return region_mismatch("candidate", gap.mismatch)
    if holds_floats(region.actual) and holds_floats(region.expected):
        ours, theirs = map(widened, region.results_by_role)
        law = relation(ours, theirs, max(rounding_step(region.actual.dtype), rounding_step(region.expected.dtype)))
    where = None if beyond is None else whereabouts(beyond)
    return region_error("candidate", gap.differing, gap.size, gap.max_error, where, law)


def of_failing_node(alone: Fragment, cause: Cause, shown: Statement, fix: str | None = None) -> Explanation:
    """Explain the first node of a run that does not run. `alone` is that node, cut out."""
    role, (node, error) = alone.run.role, next(iter(alone.run.unfused_trace().failures.items()))
    failure, site = failure_of(role, error), Site.of(alone, {role: alone.engine.unoptimized()})
    return Explanation(cause, shown, fix, {role: [node]}, details=[fails_alone(failure)], site=site)


def restore(region: Region) -> str:
    """Give the fix for any region in which the files differ."""
    host, donor = sorted(region.by_role, key=lambda part: part.run.role != role_to_repair(region))
    nodes = nodes_to_name(region, donor)
    return restore_nodes(nodes, donor.run.role) if nodes else remove_nodes(nodes_to_name(region, host))


def role_to_repair(region: Region) -> Role:
    """Choose the candidate, unless it is the reference that does not run."""
    return region.subject.run.role if isinstance(region.actual, RunError) else "candidate"


# What the report says


def restore_nodes(nodes: Nodes, donor: Role) -> str:
    return f"restore {listing(nodes, 4)} from the {donor}"


def remove_nodes(nodes: Nodes) -> str:
    return f"remove {listing(nodes, 4)}"


def round_alike(restoring: str) -> str:
    return f"{restoring}, which rounds the same way"


def set_attribute(node: NodeName, name: str, value: object) -> str:
    return f"set {name}={value} on {node}"


@statement
def failure(role: str, how: str, loading: bool, message: str) -> str:
    return f"the {role} {how}{' while loading' * loading}: {message}"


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


def in_functions(names: Iterable[str]) -> str:
    return f"Inside the local function {quoted(names)}."


def in_file(names: list[str]) -> str:
    return f"In {' and '.join(names)}."
