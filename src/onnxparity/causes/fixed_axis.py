"""Whether a side works at other sizes of every axis that it declares dynamic."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from onnxparity.causes.explanation import Explanation, failure_of
from onnxparity.errors import RunError
from onnxparity.evidence.replay.region import first_failing_node
from onnxparity.graph import Graph, Node
from onnxparity.inputs.axes import Axis, dynamic_axes, resized
from onnxparity.inputs.vary import Variation
from onnxparity.report import headlines
from onnxparity.report.statement import NodeName, say, statement
from onnxparity.sides.side import Run
from onnxparity.sides.trial import Trial
from onnxparity.tensors.values import is_float, sample, widened
from onnxparity.wording import listing


def frozen_axis(trial: Trial, variations: list[Variation], notes: list[str]) -> Explanation | None:
    """Find the first axis of the candidate that works only at the size that it was given."""
    run = trial.candidate
    axes = dynamic_axes(run.side.inputs, run.feeds)
    for axis in axes:
        tried = [(each.description, run.rerun(each.sample)) for each in variations if each.axis == axis]
        if not (failed := [(size, other) for size, other in tried if other.failure]):
            continue
        size, other = failed[0]
        assert other.failure
        node, alone = first_failing_node(other) or (None, None)
        if node and alone and _reads_a_weight(alone.run.graph, node) and not axis.is_batch:
            notes.append(size_set_by_weight(size, node))
        elif not other.onnx and not axis.is_batch:
            notes.append(fails_with(size, other.failure))
        elif len(failed) < len(tried) and "batch" not in axis.name.lower():
            notes.append(some_sizes_fail(size, node))
        elif _works_together(run, axis, axes):
            notes.append(axes_are_tied(axis.name))
        else:
            shown = axis_is_fixed(axis.name, [each for each, _ in failed])
            found = Explanation("unexplained", shown, FREE_THE_AXIS, {run.role: [node] if node else []})
            found.details, found.headline = [fails_with(size, other.failure)], headlines.fails_with(size)
            return replace(found, trigger=(size, trial.pair.run(other.sample, given=False)))
    return None


def _works_together(run: Run, axis: Axis, axes: list[Axis]) -> bool:
    places = [place for other in axes if other.size == axis.size for place in other.places]
    if len(places) == len(axis.places):
        return False
    joint = Axis(axis.name, tuple(dict.fromkeys(places)), axis.size)
    return run.rerun(resized(run.feeds, joint, 2 * axis.size)).failure is None


def _reads_a_weight(graph: Graph, node: Node) -> bool:
    """Whether it reads a learned table, as against the shapes, masks and zeros that tracing leaves behind."""
    # A table of positions is often sliced to the input's length first, which makes it depend on a shape.
    for name in (name for name in node.reads if name not in graph.data):
        for constant in graph.cut([name], graph.data).used_constants.values():
            is_floats = constant.size > 1 and is_float(constant.dtype)
            if is_floats and np.unique(widened(sample(constant.array(), 64))).size > 2:
                return True
            if constant.size > 8 and np.array_equal(constant.array().reshape(-1), np.arange(constant.size)):
                return True
    return False


# What the report says

FREE_THE_AXIS = "compute the size from the input's shape, or declare the axis fixed"


@statement
def axis_is_fixed(axis: str, sizes: Iterable[str]) -> str:
    return f'The axis "{axis}" is declared dynamic, but the model fails with {listing(sizes)}.'


def fails_with(variation: str, error: RunError) -> str:
    return f"With {variation}, {say(failure_of('model', error))}."


def size_set_by_weight(variation: str, node: NodeName) -> str:
    return f"With {variation}, the model fails at {node}, where a weight's shape sets the size."


def some_sizes_fail(variation: str, node: "NodeName | None") -> str:
    return f"With {variation}, the model fails{f' at {node}' if node else ''}, though it works at other sizes."


def axes_are_tied(axis: str) -> str:
    return f'The axis "{axis}" works only at the size of other axes, which the model names differently.'
