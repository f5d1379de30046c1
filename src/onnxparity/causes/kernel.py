"""The same nodes on the same input give two answers on two runtimes."""

from operator import methodcaller
from typing import cast

import numpy as np

from onnxparity.causes.finding import finding_in
from onnxparity.errors import RunError
from onnxparity.findings import Cause, Finding
from onnxparity.graph.node import Node
from onnxparity.graph.validity import specified_shape
from onnxparity.localize.region import Region
from onnxparity.noise.declared import DeclaredPrecision
from onnxparity.noise.distance import plainly_close
from onnxparity.noise.measure import measure
from onnxparity.repair.cures import reconfigured
from onnxparity.tensors.values import holds_floats
from onnxparity.wording import listing


def explain(region: Region) -> Finding | None:
    base, subject = region.base, region.subject
    if base.engine.computes_like(subject.engine):
        return None
    for part, other_result in ((subject, region.expected), (base, region.actual)):
        engine = part.engine
        for remedy in engine.runtime.remedies(engine.options):
            if region.is_cured(part.result(engine.with_options(**remedy.options)), instead_of=other_result):
                finding = finding_in(region, cast(Cause, remedy.cause), remedy.explanation, remedy.advice)
                finding.at_fault = part.run.role
                finding.cures = [reconfigured(part.run.role, methodcaller("with_options", **remedy.options))]
                return finding
    if not region.is_cured(subject.result(base.engine)):
        return None

    if _only_lacks_float64(region):
        summary = f"{subject.engine.describe()} computes float64 in float32."
        finding = finding_in(region, "precision", summary, "use a runtime with float64 kernels, or compare in float32")
        finding.at_fault = subject.run.role
        return finding
    nodes = [_first_to_differ(region)] if len(subject.graph.nodes) > 1 else list(subject.graph.nodes)
    if isinstance(region.actual, RunError):
        summary = f"{listing(nodes)} runs on {base.engine.describe()}, and not on {subject.engine.describe()}."
    else:
        summary = (
            f"{listing(nodes)} gives different answers on {listing(part.engine.describe() for part in region.by_role)}."
        )
    finding = finding_in(region, "runtime-kernel", summary, only=nodes)
    _blame_by_shape(region, finding)
    return finding


def _only_lacks_float64(region: Region) -> bool:
    """Whether the subject's float64 results are all float32 numbers, and right to that precision."""
    actual, float32 = region.actual, np.dtype(np.float32)
    if (
        not holds_floats(actual)
        or actual.dtype != np.float64
        or not np.array_equal(actual, actual.astype(float32), equal_nan=True)
    ):
        return False
    base = region.base
    return measure(base.engine, base.graph, base.run.trace.values, DeclaredPrecision(float32)).admits(
        {base.output: actual}
    )


def _first_to_differ(region: Region) -> Node:
    """Nodes that work on constants alone are replayed with their reader, and one of them may be the one."""
    subject = region.subject
    for node in subject.graph.nodes[:-1]:
        piece = subject.edited(subject.graph.cut(node.outputs[:1]))
        expected, actual = piece.result(region.base.engine), piece.result()
        if isinstance(actual, RunError) or (isinstance(expected, np.ndarray) and not plainly_close(expected, actual)):
            return node
    return subject.graph.nodes[-1]


def _blame_by_shape(region: Region, finding: Finding) -> None:
    """No runtime is an oracle for values, but the specification fixes shapes."""
    shapes = [getattr(value, "shape", None) for value in (region.expected, region.actual)]
    if None in shapes or shapes[0] == shapes[1]:
        return
    specified = specified_shape(region.subject.graph, region.subject.feeds)
    if specified in shapes:
        finding.at_fault = (region.subject if specified == shapes[0] else region.base).run.role
        finding.details.append(
            f"The specification gives the shape {list(specified or ())}, so the {finding.at_fault} is wrong."
        )
