"""The exported nodes compute something other than the module's operations, and no narrower cause holds."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import product
from operator import methodcaller

import numpy as np

from onnxparity.causes.explanation import Explanation, of_region, remove_nodes, set_attribute
from onnxparity.causes.problem import Problem, has_a_module, hypothesis, is_beyond_rounding
from onnxparity.causes.pytorch.blame import REARRANGING, Blame, blame, common_module, hinted, module_trace, scope_of
from onnxparity.evidence.replay.region import Region, main_path, nodes_to_name
from onnxparity.graph import Node, ops
from onnxparity.graph.edit import with_nodes
from onnxparity.policy import ASSUMED_NOISE
from onnxparity.repair.fixes import Fix, GraphFix, reconfigured, retuned
from onnxparity.report.statement import NodeName, Nodes, statement
from onnxparity.sides.pytorch import ModuleTrace, module_runs
from onnxparity.tensors.distance import plainly_close
from onnxparity.tensors.values import Value
from onnxparity.wording import listing

_WITH_A_FAST_PATH = ("TransformerEncoder", "TransformerEncoderLayer", "MultiheadAttention")
_MOST_LEFT_OUT = 12
"""Of a region's nodes, each in turn. It caps the cost, since each takes a run."""


@hypothesis("export-mistranslation", has_a_module, is_beyond_rounding)
def in_trial(problem: Problem) -> list[Explanation]:
    """Try the fast path. Recording a module turns it off, as exporting does, so no region shows this difference."""
    for run in module_runs(problem.trial.runs):
        paths = [path for path, submodule in run.side.submodules.items() if submodule.class_name in _WITH_A_FAST_PATH]
        allowance = problem.experiments.noise().declared().centred_on(problem.trial.other(run).outputs)
        slow = run.under(fast_path=False) if paths else None
        if slow and not slow.failure and allowance.confirms_fix(run.outputs, slow.outputs):
            found = Explanation("export-mistranslation", fast_path(), NO_FAST_PATH)
            fix = reconfigured(run.role, methodcaller("under", fast_path=False))
            return [replace(found, source=run.source_in(paths[0]), fixes=[fix])]
    return []


@hypothesis("export-mistranslation", has_a_module)
def in_region(region: Region, problem: Problem) -> Explanation | None:
    """Explain a region as a wrong export: of operations that are missing, mistranslated or added."""
    run = module_trace(region)
    place, nodes = blame(region, run), nodes_to_name(region, region.replayed)
    calls = list(dict.fromkeys(operation.spoken for operation in place.operations))
    found = _stops_early(region, run) or _with_other_attribute(region, run, calls) or _one_node_too_many(region, run)
    if found:
        return found
    if place.is_missing:
        is_in_place = any(call.endswith(("_", "by index", "through a view")) for call in calls)
        shown = operations_missing(calls)
        advice = ASSIGN_PLAINLY if is_in_place else write_otherwise(calls)
    elif wrapped := _wrapped_around(region):
        shown, advice = integers_overflow(*wrapped), widen_first(wrapped[0])
    elif calls:
        shown, advice = mistranslated(calls, nodes), write_otherwise(calls)
    else:
        shown, advice = nodes_added(nodes), FIND_EXPORT_BRANCH
    return of_region(region, "export-mistranslation", shown, advice)


def _stops_early(region: Region, run: ModuleTrace) -> Explanation | None:
    """Explain an output that is one of the module's inner values: what a submodule returns, and others then work on."""
    replayed, piece, actual = region.replayed, region.traced.graph, region.actual
    if replayed.output not in replayed.run.names.values() or not isinstance(actual, np.ndarray):
        return None
    for name in reversed([*piece.inputs, *piece.producer]):
        returning, value = run.modules_returning(name), region.values.get(name)
        if not (returning and isinstance(value, np.ndarray) and plainly_close(value, actual, ASSUMED_NOISE)):
            continue
        later = [run.operation_of(node) for node in run.graph.cut([region.traced.output]).downstream([name])]
        if later := [each for each in later if each.name not in REARRANGING]:
            # What follows in the caller's own code is known by its operations, and a submodule by its name.
            outer = common_module([returning[-1], *(each.module for each in later)])
            inner = [each.module.removeprefix(outer).strip(".").partition(".")[0] for each in later]
            steps = [f'"{child}"' if child else each.spoken for child, each in zip(inner, later, strict=True)]
            shown = export_stops_early(replayed.output, returning[-1], list(dict.fromkeys(steps)))
            source = Blame(".".join(filter(None, [outer, inner[0]])), later[:1]).source_in(run)
            return of_region(region, "export-mistranslation", shown, EXPORT_IT_ALL, source=source)
    return None


def _with_other_attribute(region: Region, run: ModuleTrace, calls: list[str]) -> Explanation | None:
    """Explain a region that one attribute fixes, set to a usual choice or to a number that the module passes."""
    if not (calls and (setting := retuned(region, region.replayed, run.numbers_in(region.traced.graph)))):
        return None
    shown = attribute_differs(calls, setting.node, setting.name, setting.old, setting.new)
    fix = GraphFix(region.replayed.run.role, setting.apply)
    advice = set_attribute(setting.node, setting.name, setting.new)
    source = hinted(setting.node, region, run).source_in(run)
    return of_region(region, "export-mistranslation", shown, advice, [setting.node], fixes=[fix], source=source)


def _one_node_too_many(region: Region, run: ModuleTrace) -> Explanation | None:
    """Explain a region that is fixed by leaving out a node, such as one from code that runs only during export."""
    path, values, replayed = main_path(region), region.values, region.replayed
    working = [node for node in path if node.op not in REARRANGING and node.reads]
    # An operation that is idle on this input, as a clamp may be, would make its own wrong translation look spare.
    if not working or any(_is_idle(values.get(node.reads[0]), values.get(node.outputs[0])) for node in working):
        return None
    for node in replayed.graph.nodes[:_MOST_LEFT_OUT]:
        data = [name for name in node.reads if name in replayed.run.graph.data]
        if len(data) != 1 or len(node.outputs) != 1 or node.op in ops.REARRANGING:
            continue
        edit = partial(with_nodes, nodes=[Node.make("Identity", data, node.outputs[0])])
        if region.is_fixed_by(replayed.result_of(edit(replayed.graph))):
            scope = scope_of(node)
            source = run.source_in(scope) if scope is not None and scope in run.modules_called else None
            shown, advice = node_too_many(node), remove_nodes([node])
            fixes: list[Fix] = [GraphFix(replayed.run.role, edit)]
            return of_region(region, "export-mistranslation", shown, advice, [node], fixes=fixes, source=source)
    return None


def _is_idle(operand: Value, result: Value) -> bool:
    are_arrays = isinstance(operand, np.ndarray) and isinstance(result, np.ndarray)
    return are_arrays and plainly_close(operand, result, ASSUMED_NOISE)


def _wrapped_around(region: Region) -> tuple[str, str] | None:
    """Give the types of an integer value of the module, and of the graph's copy of it, if that has overflowed."""
    ours = [region.values.get(name) for name in region.traced.graph.producer]
    integers = [value for value in ours if isinstance(value, np.ndarray) and value.dtype.kind == "i"]
    for wide, narrow in product(integers, region.replayed.trace().values.values() if integers else ()):
        is_narrower = isinstance(narrow, np.ndarray) and narrow.dtype.kind in "iu" and narrow.itemsize < wide.itemsize
        if is_narrower and np.array_equal(wide.astype(narrow.dtype), narrow) and not np.array_equal(wide, narrow):
            return wide.dtype.name, narrow.dtype.name
    return None


# What the report says

EXPORT_IT_ALL = "export the whole module"
ASSIGN_PLAINLY = "a guess: build a new tensor in place of writing into one, above all through a view"
FIND_EXPORT_BRANCH = "a guess: look for code that runs only during export, as under torch.onnx.is_in_onnx_export()"
NO_FAST_PATH = "call torch.backends.mha.set_fastpath_enabled(False), or mask the padded positions yourself"


@statement
def operations_missing(operations: Iterable[str]) -> str:
    return f"The graph has nothing for the module's {listing(operations)}. Given their result, the later nodes agree."


@statement
def export_stops_early(output: str, module: str, steps: Iterable[str]) -> str:
    return f'The file stops before {listing(steps, 4)}: its output "{output}" is what "{module}" returns.'


@statement
def attribute_differs(operations: Iterable[str], node: NodeName, name: str, old: object, new: object) -> str:
    present = f"no {name}" if old is None else f"{name}={old}"
    return f"{node} has {present}. With {name}={new}, it agrees with the module's {listing(operations)}."


@statement
def integers_overflow(wide: str, narrow: str) -> str:
    return f"The module computes in {wide} here. The graph keeps to {narrow}, which overflows."


@statement
def nodes_added(nodes: Nodes) -> str:
    return f"The graph applies {listing(nodes, 4)} to a value that the module returns as it is."


@statement
def node_too_many(node: NodeName) -> str:
    return f"The module has nothing for {node}. Without it, the nodes agree."


@statement
def mistranslated(operations: Iterable[str], nodes: Nodes) -> str:
    return f"The module's {listing(operations)} and the exported {listing(nodes, 4)} compute different functions."


@statement
def fast_path() -> str:
    return "Under no_grad this layer takes a fast path that zeroes padded positions. An export does not."


def write_otherwise(operations: Iterable[str]) -> str:
    return f"a guess: express {listing(operations)} by other operations"


def widen_first(dtype: str) -> str:
    return f"cast the operand to torch.{dtype} yourself"
