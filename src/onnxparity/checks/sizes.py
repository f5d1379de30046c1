"""Whether a side works at other sizes of every axis that it declares dynamic."""

import numpy as np

from onnxparity.causes.finding import failure_of, finding_at
from onnxparity.findings import Finding
from onnxparity.graph.node import Node
from onnxparity.scenarios.axes import Axis, dynamic_axes, resized
from onnxparity.scenarios.vary import Variation
from onnxparity.sides.run import GraphRun, Run
from onnxparity.tensors.values import is_float, sample, widened
from onnxparity.trial import run_of
from onnxparity.wording import listing


def frozen_axis(run: Run, variations: list[Variation], notes: list[str]) -> tuple[Finding, Variation] | None:
    """The first axis that works only at the size that it was given."""
    axes = dynamic_axes(run.side.inputs, run.feeds)
    for axis in axes:
        tried = [(variation, _rerun(run, variation)) for variation in variations if variation.axis == axis]
        failed = [(variation, other) for variation, other in tried if other.failure]
        if not failed:
            continue
        variation, other = failed[0]
        assert other.failure
        node = next(iter(other.trace.failures), None) if isinstance(other, GraphRun) else None
        place = f" at {node}" if node else ""
        if node and isinstance(other, GraphRun) and _reads_a_weight(other, node) and not axis.is_batch:
            notes.append(f"With {variation.description}, the model fails{place}, where a weight's shape sets the size.")
        elif not isinstance(other, GraphRun) and not axis.is_batch:
            notes.append(f"With {variation.description}, {failure_of('model', other.failure)}.")
        elif len(failed) < len(tried) and "batch" not in axis.name.lower():
            notes.append(f"With {variation.description}, the model fails{place}, though it works at other sizes.")
        elif _works_together(run, axis, axes):
            notes.append(
                f'The axis "{axis.name}" works only at the size of other axes, which the model names differently.'
            )
        else:
            sizes = listing(each.description for each, _ in failed)
            summary = f'The axis "{axis.name}" is declared dynamic, but the model fails with {sizes}.'
            finding = finding_at(
                "unexplained",
                summary,
                {run.role: [node] if node else []},
                "compute the size from the input's shape, or declare the axis fixed",
            )
            finding.details.append(f"With {variation.description}, {failure_of('model', other.failure)}.")
            return finding, variation
    return None


def _rerun(run: Run, variation: Variation) -> Run:
    return run_of(run.role, run.side, variation.sample, run.inputs, run.names)


def _works_together(run: Run, axis: Axis, axes: list[Axis]) -> bool:
    places = [place for other in axes if other.size == axis.size for place in other.places]
    if len(places) == len(axis.places):
        return False
    joint = Axis(axis.name, tuple(dict.fromkeys(places)), axis.size)
    return _rerun(run, Variation("", resized(run.feeds, joint, 2 * axis.size))).failure is None


def _reads_a_weight(run: GraphRun, node: Node) -> bool:
    """A learned table, as against the shapes, masks and zeros that tracing leaves behind."""
    graph = run.graph
    # A table of positions is often sliced to the input's length first, which makes it depend on a shape.
    for name in (name for name in node.reads if name not in graph.data):
        for constant in graph.cut([name], graph.data).used_constants.values():
            if (
                constant.size > 1
                and is_float(constant.dtype)
                and np.unique(widened(sample(constant.array(), 64))).size > 2
            ):
                return True
            if constant.size > 8 and np.array_equal(constant.array().reshape(-1), np.arange(constant.size)):
                return True
    return False
