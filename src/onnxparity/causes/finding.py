"""Putting what an experiment showed into a finding."""

from collections.abc import Iterable, Mapping

import numpy as np

from onnxparity.causes.located import Located, Site
from onnxparity.causes.picture import boxes, error_map
from onnxparity.errors import RunError
from onnxparity.findings import Cause, Finding, Fix, Picture, Role
from onnxparity.graph.node import FUNCTION_KEY, Node
from onnxparity.localize.naming import misshaping_node, nodes_to_name
from onnxparity.localize.region import Region
from onnxparity.tensors.pattern import relation, whereabouts
from onnxparity.tensors.values import Array, holds_floats, rounding_step, widened
from onnxparity.wording import listing, one_line, quoted

_MOST_CHANGES = 4


def finding_at(cause: Cause, summary: str, nodes: Mapping[Role, Iterable[Node]], fix: str | None = None) -> Located:
    ours, theirs = ({node.label: node for node in nodes.get(role, ())} for role in ("reference", "candidate"))
    functions = {
        node.metadata[FUNCTION_KEY] for node in (*ours.values(), *theirs.values()) if FUNCTION_KEY in node.metadata
    }
    return Located(
        cause,
        summary,
        reference_nodes=list(ours),
        candidate_nodes=list(theirs),
        reference_ops=[node.op for node in ours.values()],
        candidate_ops=[node.op for node in theirs.values()],
        fix=Fix(fix) if fix else None,
        details=[f"Inside the local function {quoted(sorted(functions))}."] if functions else [],
    )


def finding_in(
    region: Region, cause: Cause, summary: str, fix: str | None = None, only: Iterable[Node] = ()
) -> Located:
    """`only` narrows the blame to some of the region's nodes."""
    chosen = set(only)
    if not chosen and isinstance(region.actual, RunError) and not region.base.can_run:
        chosen = set(list(region.subject.trace.failures)[:1])
    labels = {node.label for node in chosen}
    nodes = {
        part.run.role: [node for node in part.graph.nodes if node in chosen or node.label in labels]
        or nodes_to_name(region, part)
        for part in region.by_role
        if part.can_run
    }
    finding = finding_at(cause, summary, nodes, fix)
    finding.gap, finding.site = region.gap, Site.in_region(region)
    are_arrays = isinstance(region.actual, np.ndarray) and isinstance(region.expected, np.ndarray)
    beyond = region.allowance.beyond(region.base.output, np.asarray(region.actual)) if are_arrays else None
    finding.details.append(_error_in(region, beyond))
    finding.picture = picture_of(region, finding, beyond)
    return finding


def restore(region: Region) -> str:
    """The fix for any region in which the files differ."""
    host, donor = sorted(region.by_role, key=lambda part: part.run.role != role_to_repair(region))
    if nodes := nodes_to_name(region, donor):
        return f"restore {listing(nodes, 4)} from the {donor.run.role}"
    return f"remove {listing(nodes_to_name(region, host), 4)}"


def role_to_repair(region: Region) -> Role:
    """The candidate, unless it is the reference that does not run."""
    return region.subject.run.role if isinstance(region.actual, RunError) else "candidate"


def changes_in(region: Region) -> str:
    named = {node for part in region.by_role for node in nodes_to_name(region, part)}
    texts = [change.text for change in region.changes if named.intersection(change.nodes)]
    if node := misshaping_node(region):
        sizes = one_line(region.subject.values[node.outputs[0]].tolist(), 80)
        texts.insert(0, f"{node} works out {sizes}, a value that the {region.base.run.role} does not have here.")
    more = [f"There are {len(texts) - _MOST_CHANGES} more changes."] if len(texts) > _MOST_CHANGES else []
    return " ".join(texts[:_MOST_CHANGES] + more)


def failure_of(role: str, error: RunError) -> str:
    stage = " while loading" if error.loading else ""
    return f"the {role} {error.how}{stage}: {error}"


def picture_of(region: Region, finding: Finding, beyond: Array | None = None) -> Picture:
    reference, candidate = region.by_role
    return Picture(
        boxes(reference, finding.reference_nodes),
        boxes(candidate, finding.candidate_nodes),
        None if beyond is None else error_map(region.expected, np.asarray(region.actual), beyond),
    )


def _error_in(region: Region, beyond: Array | None) -> str:
    """The region's own error and its pattern."""
    if isinstance(region.actual, RunError):
        return f"On the same input, {failure_of(region.subject.run.role, region.actual)}."
    gap = region.gap
    assert gap is not None
    if gap.mismatch:
        return f"On the same input, the candidate's result {gap.mismatch}."
    remarks = [
        f"{gap.differing:,} of {gap.size:,} values differ"
        + (f", by up to {gap.max_error:.2g}" if gap.max_error else "")
    ]
    law = None
    if beyond is not None:
        remarks += filter(None, [whereabouts(beyond)])
        if holds_floats(region.actual) and holds_floats(region.expected):
            ours, theirs = map(widened, region.results_by_role)
            step = max(rounding_step(region.actual.dtype), rounding_step(region.expected.dtype))
            law = relation(ours, theirs, step)
    return f"On the same input, {', '.join(remarks)}." + (f" The candidate's result {law}." if law else "")
