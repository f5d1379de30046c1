"""Which submodule a faulty region belongs to."""

import ast
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product, takewhile

import numpy as np

from onnxparity.errors import RunError
from onnxparity.graph import ops
from onnxparity.graph.node import Node
from onnxparity.localize.alignment import Alignment, Cuts
from onnxparity.localize.region import Fragment, Region
from onnxparity.localize.replay import Replayer
from onnxparity.noise.allowance import Allowance
from onnxparity.noise.distance import norm_of_difference
from onnxparity.policy import CLEAR, MOST
from onnxparity.sides.pytorch.run import ModuleRun, Operation
from onnxparity.tensors.values import Array, Values, cast, holds_floats, precise, rounding_step

# These change no number, so they are never the ones at fault while a region has others.
REARRANGING = ops.names("""
    T clone contiguous detach dropout expand flatten float permute reshape squeeze t to transpose type_as unsqueeze view
""")


@dataclass(frozen=True)
class Blame:
    module: str
    operations: list[Operation]
    is_missing: bool = False
    """Whether the graph has nothing for these operations."""

    @property
    def source(self) -> str | None:
        return next((operation.source for operation in reversed(self.operations) if operation.source), None)


def common_module(paths: list[str]) -> str:
    levels = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def is_within(path: str, module: str) -> bool:
    return not module or f"{path}.".startswith(f"{module}.")


def blame(region: Region, run: ModuleRun) -> Blame:
    nodes = main_path(region)
    if not nodes:  # the graph goes on where the module has stopped
        returning = run.modules_returning(region.base.output)
        hints = [scope_of(node) for node in region.subject.graph.nodes]
        inner = [module for module in returning if module in hints] or [module for module in returning[::-1] if module]
        return Blame(inner[0] if inner else "", [])
    if skipped := _skipped(region):
        return replace(_blame_of(skipped, run), is_missing=True)
    if branch := _side_branch(region, nodes):
        return _blame_of(branch, run)
    if region.gap and region.gap.max_error is None and (reshapes := _other_rank(region, nodes)):
        return _blame_of(reshapes, run)
    if between := _skipped_inside_fold(region, nodes):
        return replace(_blame_of(between, run), is_missing=True)
    if fold := folded(region, run):
        return _blame_of([fold.guilty], run)
    return _blame_of(nodes, run)


def _blame_of(nodes: list[Node], run: ModuleRun) -> Blame:
    operations = [run.operation_of(node) for node in nodes]
    operations = [operation for operation in operations if operation.name not in REARRANGING] or operations
    return Blame(common_module([operation.module for operation in operations]), operations)


def main_path(region: Region) -> list[Node]:
    """The operations from the region's latest input on. A mask that was built long before is not its work."""
    piece, whole = region.base.graph, region.base.run.graph
    made = [name for name in piece.inputs if name in whole.data and name in whole.producer]
    starts = sorted(made, key=whole.place_of)[-1:] or piece.inputs
    return list(piece.downstream(starts)) or list(piece.nodes)


def scope_of(node: Node) -> str | None:
    """The submodule that an exporter says the node came from. It is only a hint: folding moves it."""
    with suppress(KeyError, ValueError, SyntaxError, IndexError, TypeError):
        return str(ast.literal_eval(node.metadata["pkg.torch.onnx.name_scopes"])[-2])
    return ".".join(node.label.split("/")[1:-1]) if node.label.startswith("/") else None


def _skipped(region: Region) -> list[Node]:
    """The first operations, if the graph's piece is right on what they give: then it merely leaves them out."""
    subject, values = region.subject, region.base.run.trace.values
    nodes = [node for node in region.base.graph.nodes if node.outputs[0] in region.base.run.graph.data]
    for node in [node for node in nodes if node.op not in REARRANGING][:24]:
        value = values.get(node.outputs[0])
        for own, fed in subject.feeds.items():
            if (
                isinstance(value, np.ndarray)
                and getattr(fed, "shape", None) == value.shape
                and own in subject.run.graph.data
            ):
                moved = replace(subject, feeds=subject.feeds | {own: cast(value, fed.dtype)})
                if region.admits(moved.result()):
                    before = region.base.graph.cut(node.outputs[:1]).position
                    return [each for each in nodes if each in before]
    return []


def _other_rank(region: Region, nodes: list[Node]) -> list[Node]:
    """Where the results differ in rank, the first operation that changed it."""
    values = region.base.run.trace.values
    if _rank(region.actual) == _rank(region.expected):
        return []
    return [
        node for node in nodes if node.reads and _rank(values.get(node.reads[0])) != _rank(values.get(node.outputs[0]))
    ][:1]


def _rank(value: object) -> int | None:
    return getattr(value, "ndim", None)


def _side_branch(region: Region, main: list[Node]) -> list[Node]:
    """Operations off the main path, such as a position embedding, if the graph is right once given their result."""
    piece, subject, values = region.base.graph, region.subject, region.base.run.trace.values
    joining = [
        name for node in main for name in node.reads if name in piece.producer and piece.producer[name] not in main
    ]
    data = subject.run.graph.data
    fixed = [name for node in subject.graph.nodes if node.outputs[0] in data for name in node.reads if name not in data]
    for name, own in product(dict.fromkeys(joining), dict.fromkeys(fixed)):
        constant = subject.graph.constants.get(own)
        ours, theirs = values.get(name), constant.array() if constant else subject.values.get(own)
        if holds_floats(ours) and holds_floats(theirs) and ours.size == theirs.size > 1:
            fed = subject.feeds | {own: cast(ours, theirs.dtype).reshape(theirs.shape)}
            if region.admits(Fragment(subject.run, subject.graph.cut([subject.output], fed), fed).result()):
                branch = [node for node in piece.cut([name]).nodes if holds_floats(values.get(node.outputs[0]))]
                return branch if any(node.op not in REARRANGING for node in branch) else []
    return []


@dataclass(frozen=True)
class Fold:
    """A layer with a normalization after it, which exporters merge into one node."""

    layer: Node
    guilty: Node
    scale: Array
    shift: Array
    """With `scale`, what the normalization does to each channel."""


def folded(region: Region, run: ModuleRun) -> Fold | None:
    """If the graph's result is the layer's own, scaled and shifted by channel, the layer's weights are right."""
    nodes = [node for node in main_path(region) if node.op not in REARRANGING]
    if (
        len(nodes) != 2
        or nodes[1].op != "batch_norm"
        or not run.operation_of(nodes[0]).weights
        or not holds_floats(region.actual)
    ):
        return None
    inner = run.trace.values[nodes[0].outputs[0]]
    if not inner.shape == region.actual.shape == region.expected.shape:
        return None
    scale, shift, _ = _fit(inner, region.expected)
    _, their_shift, residual = _fit(inner, region.actual)
    error = float(np.linalg.norm(precise(region.actual) - precise(region.expected)))
    noise = 8 * rounding_step(region.actual.dtype) * float(np.linalg.norm(precise(region.actual)))
    # A layer that was scaled as a whole passes that test too, but leaves the shift alone.
    shifted = float(np.linalg.norm(their_shift - shift)) * np.sqrt(inner.size / shift.size) > max(
        error / 1000, noise / 8
    )
    return Fold(nodes[0], nodes[1] if residual < max(error / 20, noise) and shifted else nodes[0], scale, shift)


def _skipped_inside_fold(region: Region, nodes: list[Node]) -> list[Node]:
    """Operations between a layer and its normalization, if the graph's result is just the layer's own, rescaled."""
    if len(nodes) < 3 or nodes[-1].op != "batch_norm" or not holds_floats(region.actual):
        return []
    inner = region.base.run.trace.values.get(nodes[0].outputs[0])
    if not holds_floats(inner) or not inner.shape == region.actual.shape == region.expected.shape:
        return []
    ours, theirs = (_fit(inner, result)[2] for result in (region.expected, region.actual))
    return nodes[1:-1] if theirs < ours / 20 else []


def _fit(inner: Array, outer: Array) -> tuple[Array, Array, float]:
    """The least-squares line through each channel, and the length of what it leaves."""
    x, y = (np.moveaxis(precise(array), 1, 0).reshape(array.shape[1], -1) for array in (inner, outer))
    dx, dy = x - x.mean(1, keepdims=True), y - y.mean(1, keepdims=True)
    with np.errstate(all="ignore"):
        scale = np.nan_to_num((dx * dy).sum(1) / (dx * dx).sum(1))
        return scale, y.mean(1) - scale * x.mean(1), float(np.linalg.norm(dy - scale[:, None] * dx))


def reaches_an_output(region: Region, replayer: Replayer, allowance: Allowance, observed: Values | None) -> bool:
    """Whether the graph's outputs move when the region's own result takes the place of the module's.

    `allowance` is around the graph's outputs, and `observed` is what the module gave.
    """
    if isinstance(region.actual, RunError):
        return True
    subject, output = replayer.subject, region.subject.output
    stale = {name for node in subject.graph.downstream([output]) for name in node.outputs}
    cuts = Alignment({name: link for name, link in replayer.links.items() if name not in stale})
    wanted = [name for name in subject.names.values() if name in stale]
    if output not in Cuts(cuts) or output in subject.names.values():
        return True
    tail = subject.graph.cut(wanted, Cuts(cuts))
    feeds = cuts.feeds(tail.inputs, replayer.values, subject.feeds)
    try:
        right, wrong = (
            {name: result[own] for name, own in subject.names.items() if own in result}
            for result in (
                subject.engine.unoptimized().run(tail, each) for each in (feeds, feeds | {output: region.actual})
            )
        )
    except RunError:
        return True
    if observed is None:  # a later node that fails is what matters, if anything
        return False
    effect, whole = norm_of_difference(right, wrong), norm_of_difference(subject.outputs, observed)
    is_telling = not allowance.admits(observed) and allowance.centred_on(right).score(wrong) > CLEAR
    return is_telling or any(effect[name] > MOST * whole[name] > 0 for name in effect)
