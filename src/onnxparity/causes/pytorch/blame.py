"""Which submodule a faulty region belongs to."""

import ast
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product, takewhile, zip_longest

import numpy as np

from onnxparity.evidence.replay.region import Region, main_path
from onnxparity.graph import Node, ops
from onnxparity.once import kept
from onnxparity.sides.parts import Source
from onnxparity.sides.pytorch import ModuleRun, ModuleTrace, Operation
from onnxparity.sides.side import Fragment
from onnxparity.tensors.distance import plainly_close
from onnxparity.tensors.pattern import fit_channels
from onnxparity.tensors.values import Array, cast, holds_floats, precise, rounding_step

# These change no number, so they are never the ones at fault while a region has others.
REARRANGING = ops.names("""
    T clone contiguous dequantize detach dropout expand flatten float permute reshape squeeze t to transpose type_as
    unsqueeze view
""")


@dataclass(frozen=True)
class Blame:
    """The submodule and the operations that an error comes from."""

    module: str
    operations: list[Operation]
    is_missing: bool = False
    """Whether the graph has nothing for these operations."""

    def source_in(self, run: ModuleRun) -> Source:
        """Give the line of the last blamed operation that has one, or else that of the submodule's definition."""
        lines = (operation.source for operation in reversed(self.operations) if operation.source)
        return run.source_in(self.module, next(lines, None))


def module_trace(region: Region) -> ModuleTrace:
    """Give the module's side of a region. A module cannot be replayed, so it is always the traced one."""
    run = region.traced.run
    assert isinstance(run, ModuleTrace)
    return run


def common_module(paths: list[str]) -> str:
    """Give the path of the innermost module that contains all of these."""
    levels = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def is_within(path: str, module: str) -> bool:
    return not module or f"{path}.".startswith(f"{module}.")


def blame(region: Region, run: ModuleTrace) -> Blame:
    """Find the operations that a region's error comes from. That takes runs, so the answer is kept."""
    return kept(region, "blame", partial(_blame, region, run))


def _blame(region: Region, run: ModuleTrace) -> Blame:
    stored = region.misquantization()
    if stored and (readers := [node for node in region.traced.graph.nodes if node in stored.nodes]):
        return _blame_of(readers, run)
    nodes = main_path(region)
    if not nodes:  # the graph goes on where the module has stopped
        returning = run.modules_returning(region.traced.output)
        hints = [scope_of(node) for node in region.replayed.graph.nodes]
        inner = [module for module in returning if module in hints] or [module for module in returning[::-1] if module]
        return Blame(inner[0] if inner else "", [])
    if skipped := _skipped(region):
        return replace(_blame_of(skipped, run), is_missing=True)
    if branch := _side_branch(region, nodes):
        return _blame_of(branch, run)
    if (gap := region.gap()) and gap.max_error is None and (reshapes := _other_rank(region, nodes)):
        return _blame_of(reshapes, run)
    if between := _skipped_inside_fold(region, nodes):
        return replace(_blame_of(between, run), is_missing=True)
    if fold := folded(region, run):
        return _blame_of([fold.guilty], run)
    return _blame_of(nodes, run)


def _blame_of(nodes: list[Node], run: ModuleTrace) -> Blame:
    operations = [run.operation_of(node) for node in nodes]
    operations = [operation for operation in operations if operation.name not in REARRANGING] or operations
    return Blame(common_module([operation.module for operation in operations]), operations)


def scope_of(node: Node) -> str | None:
    """Give the submodule that an exporter says the node came from. It is only a hint: folding moves it."""
    with suppress(KeyError, ValueError, SyntaxError, IndexError, TypeError):
        return str(ast.literal_eval(node.metadata["pkg.torch.onnx.name_scopes"])[-2])
    if not node.label.startswith("/"):
        return None
    path: list[str] = []
    for scope in node.label.split("/")[1:-1]:
        # The legacy exporter repeats a container's name before an index: "/blocks/blocks.1/Add".
        *container, last = scope.split(".")
        path += [last] if path[len(path) - len(container) :] == container else [*container, last]
    return ".".join(path)


def hinted(node: Node, region: Region, run: ModuleTrace) -> Blame:
    """Narrow the blame to the submodule that a node came from, once an experiment has singled out that node."""
    place, scope = blame(region, run), scope_of(node)
    inside = [operation for operation in place.operations if operation.module == scope]
    return Blame(inside[0].module, inside) if inside else place


def _skipped(region: Region) -> list[Node]:
    """Find the first operations that the graph's piece leaves out: it is right when it is fed what they give."""
    replayed, values = region.replayed, region.values
    nodes = [node for node in region.traced.graph.nodes if node.outputs[0] in region.traced.run.graph.data]
    # 24 operations cap the cost, since each is tried by a run.
    for node in [node for node in nodes if node.op not in REARRANGING][:24]:
        if not isinstance(value := values.get(node.outputs[0]), np.ndarray):
            continue
        for own, fed in replayed.feeds.items():
            # Nodes that do change their input may yet leave the right result alone, as a LeakyRelu does a Relu's.
            is_changed = holds_floats(fed) and holds_floats(region.actual) and not plainly_close(fed, region.actual)
            is_vacuous = is_changed and node.outputs[0] == region.traced.output
            if getattr(fed, "shape", None) == value.shape and own in replayed.run.graph.data and not is_vacuous:
                moved = replace(replayed, feeds=replayed.feeds | {own: cast(value, fed.dtype)})
                if region.admits(moved.result()):
                    before = region.traced.graph.cut(node.outputs[:1]).position
                    return [each for each in nodes if each in before]
    return []


def _other_rank(region: Region, nodes: list[Node]) -> list[Node]:
    """Find the first operation that changed the rank, if the results differ in rank."""
    values = region.values
    if _rank(region.actual) == _rank(region.expected):
        return []
    reading = (node for node in nodes if node.reads)
    return [node for node in reading if _rank(values.get(node.reads[0])) != _rank(values.get(node.outputs[0]))][:1]


def _rank(value: object) -> int | None:
    return getattr(value, "ndim", None)


def _side_branch(region: Region, main: list[Node]) -> list[Node]:
    """Find operations off the main path, such as a position embedding, whose result makes the graph's piece right."""
    piece, replayed, values = region.traced.graph, region.replayed, region.values
    read = [name for node in main for name in node.reads]
    joining = [name for name in read if name in piece.producer and piece.producer[name] not in main]
    data = replayed.run.graph.data
    fixed = [
        name for node in replayed.graph.nodes if node.outputs[0] in data for name in node.reads if name not in data
    ]
    for name, own in product(dict.fromkeys(joining), dict.fromkeys(fixed)):
        constant = replayed.graph.constants.get(own)
        ours, theirs = values.get(name), constant.array() if constant else replayed.trace().values.get(own)
        if holds_floats(ours) and holds_floats(theirs) and ours.size == theirs.size > 1:
            fed = replayed.feeds | {own: cast(ours, theirs.dtype).reshape(theirs.shape)}
            if region.admits(Fragment(replayed.run, replayed.graph.cut([replayed.output], fed), fed).result()):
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


def folded(region: Region, run: ModuleTrace) -> Fold | None:
    """Recognize a layer with a batch normalization after it, and tell which of the two is at fault.

    If the graph's result is the layer's own, scaled and shifted by channel, the layer's weights are right.
    """
    nodes = [node for node in main_path(region) if node.op not in REARRANGING]
    is_fold = len(nodes) == 2 and nodes[1].op == "batch_norm" and run.operation_of(nodes[0]).weights
    if not is_fold or not holds_floats(region.actual):
        return None
    inner = run.unfused_trace().values[nodes[0].outputs[0]]
    if not inner.shape == region.actual.shape == region.expected.shape:
        return None
    scale, shift, _ = fit_channels(inner, region.expected)
    _, their_shift, residual = fit_channels(inner, region.actual)
    error = float(np.linalg.norm(precise(region.actual) - precise(region.expected)))
    # Eight rounding steps of the result: what the fit may leave over although it holds exactly.
    noise = 8 * rounding_step(region.actual.dtype) * float(np.linalg.norm(precise(region.actual)))
    # A layer that was scaled as a whole passes that test too, but leaves the shift alone.
    moved = float(np.linalg.norm(their_shift - shift)) * np.sqrt(inner.size / shift.size)
    shifted = moved > max(error / 1000, noise / 8)
    # The fit holds if it leaves under a twentieth of the error, or no more than rounding.
    return Fold(nodes[0], nodes[1] if residual < max(error / 20, noise) and shifted else nodes[0], scale, shift)


def _skipped_inside_fold(region: Region, nodes: list[Node]) -> list[Node]:
    """Find the operations between a layer and its normalization, if the graph only rescales the layer's result."""
    if len(nodes) < 3 or nodes[-1].op != "batch_norm" or not holds_floats(region.actual):
        return []
    inner = region.values.get(nodes[0].outputs[0])
    if not holds_floats(inner) or not inner.shape == region.actual.shape == region.expected.shape:
        return []
    ours, theirs = (fit_channels(inner, result)[2] for result in (region.expected, region.actual))
    # The line must fit the graph's result far better than the module's, or it says nothing about what lies between.
    return nodes[1:-1] if theirs < ours / 20 else []


def first_to_differ(run: ModuleRun, other: ModuleRun) -> Blame:
    """Find the first operation whose result another run of the module does not have in the same submodule."""
    ours, theirs = run.record(), other.record()
    results: dict[tuple[str, str], list[list[str]]] = {}
    for operation in theirs.operations:
        results.setdefault((operation.module, operation.name), []).append(operation.outputs)
    for operation in ours.operations:
        counterparts = results.get((operation.module, operation.name))
        for name, same in zip_longest(operation.outputs, counterparts.pop(0) if counterparts else []):
            # What no output needs, such as a count of batches, is not where the answers part.
            is_needed = name in ours.graph.producer and name in ours.values
            if is_needed and not (same and plainly_close(ours.values[name], theirs.values[same])):
                return Blame(operation.module, [operation])
    return Blame("", [])
