"""One setting of attention is wrong: heads, window, rotary embedding, the cache's order, or the side of padding."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from onnxparity.causes.explanation import Explanation, of_region
from onnxparity.causes.problem import Problem, has_attention, hypothesis
from onnxparity.evidence.examine import passes
from onnxparity.evidence.replay.region import Region
from onnxparity.findings import Cause, Role, Statement
from onnxparity.graph import Constant, Graph, Node, ops
from onnxparity.graph.edit import with_constants, with_nodes
from onnxparity.inputs.text.feeds import MASK, PAST, SOURCE_MASK, without_padding
from onnxparity.repair.fixes import GraphFix, as_typed
from onnxparity.report.statement import statement
from onnxparity.sides.pytorch import ModuleTrace
from onnxparity.sides.side import Fragment
from onnxparity.sides.trial import Trial
from onnxparity.tensors.values import Array, Value, cast, precise
from onnxparity.wording import quoted

_SWITCHES = ("do_rotary", "interleaved", "is_causal", "rotary_interleaved", "unidirectional")
_HEADS = ("num_heads", "kv_num_heads", "q_num_heads")
_USUAL_BASES = (1e4, 1e5, 5e5, 1e6, 5e4, 1e7)
_MOST_TRIES = 48
"""For one region. It caps the cost, since each takes a run."""


@dataclass(frozen=True)
class _Guess:
    node: Node
    edit: Callable[[Graph], Graph]
    """For this node alone."""
    shown: Statement
    advice: str
    cause: Cause | None = None


@hypothesis("graph-rewrite", has_attention)
def in_region(region: Region, problem: Problem) -> Explanation | None:
    """Explain a region that one other setting fixes."""
    part, other = region.by_role[::-1] if region.by_role[1].can_run else region.by_role
    if not part.can_run:
        return None
    right = region.expected if part is region.replayed else region.actual
    for guess in islice(_guesses(part, other, problem), _MOST_TRIES):
        if region.is_fixed_by(part.result_of(guess.edit(part.graph)), instead_of=right):
            cause = guess.cause or ("graph-rewrite" if other.can_run else "export-mistranslation")
            found = of_region(region, cause, guess.shown, guess.advice, [guess.node], is_systematic=True)
            twins = [node for node in other.graph.nodes if node.label == guess.node.label]
            nodes = {other.run.role: twins, part.run.role: [guess.node]}
            return replace(found, nodes=nodes, fixes=[GraphFix(part.run.role, guess.edit)])
    return _ignored_mask(region, problem)


def _ignored_mask(region: Region, problem: Problem) -> Explanation | None:
    """Explain a region in which only one side reads the padding mask, if the sides agree without padding."""
    trial = problem.trial
    for name in (name for name in (MASK, SOURCE_MASK) if _has_padding(trial.sample.get(name))):
        deaf = [part for part in region.by_role if not _reads_mask(part, name)]
        unpadded = trial.sample | {name: np.ones_like(trial.sample[name])}
        if len(deaf) == 1 and _passes(problem, trial.pair.run(unpadded, given=trial.given)):
            shown = mask_ignored(deaf[0].run.role, name)
            return of_region(region, "input-ignored", shown, EXPORT_WITH_PADDING, is_systematic=True)
    return None


def _has_padding(mask: Value) -> bool:
    return isinstance(mask, np.ndarray) and mask.ndim == 2 and set(mask.flat) == {0, 1}


def _reads_mask(part: Fragment, name: str) -> bool:
    """Say whether a piece reads a value that is made from what the mask holds, and from no other input's content."""
    graph, own = part.run.graph, part.run.inputs.get(name)
    reached = {each: {each} for each in graph.inputs}
    for node in (node for node in graph.nodes if node.op not in ops.SHAPE_READERS):
        reached |= dict.fromkeys(node.outputs, set().union(*(reached.get(read, ()) for read in node.reads)))
    return any(reached.get(each) == {own} for each in part.graph.inputs)


def _guesses(part: Fragment, other: Fragment, problem: Problem) -> Iterator[_Guess]:
    role = part.run.role
    for node in part.graph.nodes:
        if node.op == "Concat" and len(node.inputs) == 2 and node.inputs[1].startswith(PAST):
            edit = partial(with_nodes, nodes=[node.edited(node.inputs[::-1])])
            yield _Guess(node, edit, cache_in_wrong_order(role), CACHE_FIRST)
        elif node.op in ops.ATTENTION or node.op == "RotaryEmbedding":
            yield from _tables_of_the_module(node, part, other)
            for name, new in dict.fromkeys(_settings(node, other, problem)):
                if new != (old := as_typed(node.attributes.get(name))):
                    shown = attention_setting(role, node.op, name, old, new)
                    edit = partial(with_nodes, nodes=[node.edited(None, None, **{name: new})])
                    yield _Guess(node, edit, shown, set_everywhere(name, new, node.op, 1))
            yield from _other_bases(node, part, other, problem)


def _settings(node: Node, other: Fragment, problem: Problem) -> Iterator[tuple[str, float]]:
    """Yield other values for a node's attributes: first those that the other side has, and then the usual ones."""
    own = node.attributes
    names = (*_HEADS, *_SWITCHES, "local_window_size", "scale", "softcap")
    for twin in (each for each in other.graph.nodes if other.can_run and each.op == node.op):
        yield from ((name, as_typed(twin.attributes[name])) for name in names if name in twin.attributes)
    yield from ((name, 1 - own[name]) for name in _SWITCHES if name in own)
    if node.op == "RotaryEmbedding":
        yield ("interleaved", 1)
    if "local_window_size" in own:
        yield from (("local_window_size", size) for size in (-1, *_configured(problem, "sliding_window")))
    if own.get("softcap"):
        yield ("softcap", 0.0)
    if "scale" in own and not other.can_run:
        numbers = other.run.numbers_in(other.graph)
        yield from (("scale", as_typed(number)) for number in numbers if isinstance(number, float) and 0 < number <= 1)
    for name in (name for name in _HEADS if own.get(name)):
        counts = sorted(
            range(1, 65), key=lambda each: (bool(each % own[name] and own[name] % each), abs(each - own[name]))
        )
        yield from ((name, each) for each in counts[:16])


def _configured(problem: Problem, key: str) -> list[float]:
    """List what the sides' folders set a key to."""
    settings = [side.folder.settings for side in problem.trial.pair.sides if side.folder]
    return [group[key] for each in settings for group in (each, each.get("rope_parameters") or {}) if group.get(key)]


def _other_bases(node: Node, part: Fragment, other: Fragment, problem: Problem) -> Iterator[_Guess]:
    """Yield the node's rotary tables, made again from another base."""
    if not (tables := _tables(node, part.graph)):
        return
    old, width = _base_of(tables), next(iter(tables.values())).shape[1]
    twins = (_tables(each, other.graph) for each in other.graph.nodes if other.can_run)
    bases = [*map(_base_of, filter(None, twins)), *_configured(problem, "rope_theta"), *_USUAL_BASES]
    for base in (each for each in dict.fromkeys(bases) if each != old and each > 1 < old):
        edit = _with_tables(tables, base ** -(np.arange(width) / width))
        yield _Guess(node, edit, rotary_base(part.run.role, old, base), rebuild_tables(base), "weights-differ")


def _tables_of_the_module(node: Node, part: Fragment, other: Fragment) -> Iterator[_Guess]:
    """Yield the node's rotary tables, made from the module's own frequencies, if no base gives those."""
    if not (tables := _tables(node, part.graph)) or not isinstance(run := other.run, ModuleTrace):
        return
    width = next(iter(tables.values())).shape[1]
    buffers = {name: each.module for each in run.operations for name in each.weights if name.endswith("inv_freq")}
    for name, frequencies in run.side.weights(list(buffers)).items():
        inside = [each for each in run.operations if each.module == buffers[name]]
        factor = next((number for each in inside for number in each.numbers if isinstance(number, float)), 1.0)
        steps = np.diff(np.log(precise(frequencies)))
        if frequencies.shape == (width,) and not (factor == frequencies[0] == 1 and np.allclose(steps, steps[0])):
            edit, shown = _with_tables(tables, frequencies, factor), rotary_tables(part.run.role, list(tables), name)
            yield _Guess(node, edit, shown, scale_tables(name, factor), "weights-differ")


def _with_tables(tables: dict[str, Constant], frequencies: Array, factor: float = 1.0) -> Callable[[Graph], Graph]:
    made = {}
    for (name, table), function in zip(tables.items(), (np.cos, np.sin), strict=True):
        angles = np.outer(np.arange(table.shape[0]), frequencies)
        made[name] = Constant.of(cast(factor * function(angles), table.dtype))
    return partial(with_constants, constants=made)


def _tables(node: Node, graph: Graph) -> dict[str, Constant]:
    """Find a node's constant tables of cosines and sines, which have a row for each position."""
    names = [name for name in node.inputs if name in graph.constants and len(graph.constants[name].shape) == 2]
    is_rotary = node.op in ("GroupQueryAttention", "RotaryEmbedding") and len(names) == 2
    return (
        {name: graph.constants[name] for name in names}
        if is_rotary and min(graph.constants[names[0]].shape) > 1
        else {}
    )


def _base_of(tables: dict[str, Constant]) -> float:
    """Read the base from the angle at position 1 of the middle frequency, to the three digits that people write."""
    cosines, sines = (precise(table.array()[1]) for table in tables.values())
    middle = len(cosines) // 2
    with np.errstate(all="ignore"):
        return float(f"{np.arctan2(sines[middle], cosines[middle]) ** (-len(cosines) / middle):.3g}")


@hypothesis("graph-rewrite", has_attention)
def in_the_end(problem: Problem, found: list[Explanation]) -> list[Explanation]:
    """Extend the fix for one node to all nodes like it, if the sides then agree."""
    for each in (each for each in found if each.evidence.kind == "attention_setting"):
        facts = each.evidence.facts
        role, name, op = facts["role"], facts["name"], facts["op"]
        side = problem.trial.pair.by_role[role].onnx
        assert side
        alike = [
            node for node in side.graph.nodes if node.op == op and as_typed(node.attributes.get(name)) == facts["old"]
        ]
        edit = partial(with_nodes, nodes=[node.edited(None, None, **{name: facts["new"]}) for node in alike])
        if len(alike) > 1 and _passes(problem, problem.trial.with_side(role, side.with_graph(edit(side.graph)))):
            advice = set_everywhere(name, facts["new"], op, len(alike))
            return [replace(each, advice=advice, fixes=[GraphFix(role, edit)])]
    return found


@hypothesis("graph-rewrite", has_attention)
def in_trial(problem: Problem) -> list[Explanation]:
    """Explain a difference that goes when the same tokens are padded on the right."""
    trial, mask = problem.trial, problem.trial.sample.get(MASK, np.empty(0))
    fused = {run.role: [node for node in run.graph.nodes if node.op in ops.ATTENTION] for run in trial.graph_runs}
    roles: list[Role] = [role for role in fused if fused[role]]
    if len(roles) != 1 or not _has_padding(mask) or not (mask[:, 1:] > mask[:, :-1]).any():
        return []
    order = np.argsort(mask == 0, axis=1, kind="stable")
    moved = {
        name: np.take_along_axis(each, order, 1) for name, each in trial.sample.items() if np.shape(each) == mask.shape
    }
    if not _passes(problem, trial.pair.run(trial.sample | moved, given=trial.given)) or _passes(problem, trial):
        return []
    role = roles[0]
    cause: Cause = "graph-rewrite" if len(fused) == 2 else "export-mistranslation"
    shown = right_padding_only(role, fused[role][0].op)
    return [Explanation(cause, shown, PAD_RIGHT, {role: fused[role][:1]})]


def _passes(problem: Problem, trial: Trial) -> bool:
    return passes(without_padding(trial), problem.tolerance)


# What the report says

_MEANINGS = {
    "num_heads": "head count",
    "q_num_heads": "head count",
    "kv_num_heads": "count of key and value heads",
    "local_window_size": "sliding window",
    "rotary_interleaved": "rotary interleaving",
    "interleaved": "rotary interleaving",
    "do_rotary": "rotary embedding",
    "unidirectional": "causal mask",
    "is_causal": "causal mask",
    "scale": "scale of the scores",
    "softcap": "cap on the scores",
}
CACHE_FIRST = "concatenate the cache first, and then the new keys or values"
EXPORT_WITH_PADDING = "a guess: export with a padded example, since Transformers skips a mask of all ones"
PAD_RIGHT = "pad on the right, or leave the attention unfused"


@statement
def attention_setting(role: Role, op: str, name: str, old: object, new: object) -> str:
    present = f"no {name}" if old is None else f"{name}={old}"
    return f"The {_MEANINGS[name]} differs. The {role}'s {op} has {present}, and agrees with {name}={new}."


@statement
def rotary_base(role: Role, old: float, new: float) -> str:
    return f"The {role}'s rotary base (rope_theta) is {old:,.0f}. With tables made from {new:,.0f}, it agrees."


@statement
def rotary_tables(role: Role, tables: list[str], frequencies: str) -> str:
    return (
        f"The {role}'s rotary tables {quoted(tables)} are not those that the module computes, as when a scaling such "
        f'as YaRN is left out. With tables made from "{frequencies}", it agrees.'
    )


@statement
def cache_in_wrong_order(role: Role) -> str:
    return f"The {role} puts the new keys or values before those in its cache. With the cache first, it agrees."


@statement
def right_padding_only(role: Role, op: str) -> str:
    return (
        f"The {role}'s fused {op} takes right padding only. With the same tokens padded on the right, the sides agree."
    )


@statement
def mask_ignored(role: Role, name: str) -> str:
    return f'The {role} does not apply "{name}" here, and so attends to padding. Without padding, the sides agree.'


def set_everywhere(name: str, value: object, op: str, number: int) -> str:
    return f"set {name}={value} on {f'all {number} {op} nodes' if number > 1 else f'that {op}'}"


def rebuild_tables(base: float) -> str:
    return f"make the rotary tables with rope_theta={base:.0f}"


def scale_tables(frequencies: str, factor: float) -> str:
    return f'make the rotary tables from "{frequencies}"' + (f", times {factor:.6g}" if factor != 1 else "")
