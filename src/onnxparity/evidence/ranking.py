"""How much of the outputs' error each region's rounding makes.

Each region's own error is added to the traced side's graph, alone, and the outputs' movement is its effect. One run
measures one stretch of regions, so a large graph is first taken in stretches, and the heaviest are then halved.
A module has no graph to add to, so there the replayed side's own graph carries the error.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnxparity import progress
from onnxparity.errors import RunError
from onnxparity.evidence.replay.faults import additive_error
from onnxparity.evidence.replay.region import nodes_to_name
from onnxparity.evidence.replay.replayer import Replayer, Target
from onnxparity.evidence.structure.alignment import Cuts
from onnxparity.findings import Precision, Share
from onnxparity.graph import ops
from onnxparity.graph.edit import intercepted
from onnxparity.graph.likeness import only_retypes
from onnxparity.graph.serialize import type_with_free_sizes
from onnxparity.tensors.distance import norm_of_difference
from onnxparity.tensors.values import Values, holds_floats

_HEAVY = 4
"""A stretch is halved only if its share is this many times 1 / runs. Where the error is even, no more is learnt."""
_RUNS = 40
"""How many runs of the traced side the report's ranking may take. More tell the regions apart better, at a run each."""
_MOST_SHOWN = 10
"""How many stretches the report lists. It only keeps the list short."""


@dataclass(frozen=True)
class Stretch:
    """Neighbouring regions that were measured together, with their share of the outputs' error."""

    targets: list[Target]
    share: float
    """Of the sum of all stretches' squared effects."""


def shares(replayer: Replayer, runs: int) -> list[Stretch]:
    """Measure each stretch's share of the error, in at most `runs` runs of the traced side. The largest comes first."""
    traced = replayer.traced.onnx or replayer.replayed
    targets = [target for target in replayer.targets() if _rounds(replayer, target)]
    if not targets:
        return []
    places = {target: target[traced is not replayer.replayed] for target in targets}
    values = replayer.values if traced is not replayer.replayed else traced.trace().values
    zeros = {f"{name}~error": np.zeros((1,) * values[name].ndim, values[name].dtype) for name in places.values()}
    graph = intercepted(traced.graph, {name: [("Add", f"{name}~error")] for name in places.values()})
    declared = {name: type_with_free_sizes(zero) for name, zero in zeros.items()}
    graph = replace(graph, declared={**graph.declared, **declared})

    # Two fifths of the runs go to the first stretches, which leaves the rest for halving the heaviest.
    first = len(targets) if len(targets) <= runs else runs * 2 // 5
    waiting = [targets[len(targets) * index // first : len(targets) * (index + 1) // first] for index in range(first)]
    measured: list[tuple[float, list[Target]]] = []

    def feeds() -> Iterator[Values]:
        yield traced.feeds | zeros
        while waiting:
            yield traced.feeds | zeros | _errors(replayer, {target: places[target] for target in waiting[0]}, values)

    # The replayed side's worker is needed for the regions' errors in between.
    engine = traced.engine.in_new_worker() if traced is replayer.replayed else traced.engine
    results = engine.unoptimized().run_each(graph, feeds())
    try:
        clean = next(results)
        for done, moved in enumerate(results, 1):
            progress.say(f"ranking the regions by their error: run {done}")
            measured.append((_squared_effect(clean, moved), waiting.pop(0)))
            heavy = _HEAVY / runs * sum(effect for effect, _ in measured)
            divisible = [entry for entry in measured if len(entry[1]) > 1 and entry[0] > heavy]
            if not waiting and divisible and done + 2 <= runs:
                measured.remove(heaviest := max(divisible))
                middle = len(heaviest[1]) // 2
                waiting += [heaviest[1][:middle], heaviest[1][middle:]]
    except RunError:
        return []
    total = sum(effect for effect, _ in measured) or 1
    return [Stretch(stretch, effect / total) for effect, stretch in sorted(measured, reverse=True)]


def _rounds(replayer: Replayer, target: Target) -> bool:
    own, theirs = target
    graph = replayer.replayed.graph
    if (
        replayer.is_same(target)
        or not holds_floats(replayer.values[theirs])
        or theirs not in replayer.traced.graph.data
    ):
        return False
    piece = graph.cut([own], Cuts(replayer.links))
    # Moving data does not round it, though a table that is looked up may have been rounded.
    computes = any(node.op not in ops.EXACT and not only_retypes(graph, node) for node in piece.nodes)
    return computes or any(constant.is_large for constant in piece.used_constants.values())


def _errors(replayer: Replayer, places: dict[Target, str], values: Values) -> Values:
    """Give the regions' own errors, each for its place. A node and the quantizer after it may share one."""
    errors: Values = {}
    for target, actual in replayer.results(list(places)):
        error, like, name = additive_error(replayer.values[target[1]], actual), values[places[target]], places[target]
        if error is not None and error.size == like.size:
            errors[f"{name}~error"] = np.asarray(errors.get(f"{name}~error", 0) + error.reshape(like.shape), like.dtype)
    return errors


def _squared_effect(clean: Values, moved: Values) -> float:
    """Sum the outputs' squared movements, each relative to its own size. One with a NaN outweighs any rounding."""
    floats = {name: value for name, value in clean.items() if holds_floats(value)} or clean
    sizes = norm_of_difference(floats, {name: np.zeros_like(value) for name, value in floats.items()})
    lengths = norm_of_difference(floats, moved)
    relative = (length / sizes[name] if 0 < sizes[name] < np.inf else length for name, length in lengths.items())
    # The cap of 1e6 keeps that finite, so that shares can still be taken.
    return sum(min(each, 1e6) ** 2 for each in relative)


def can_rank(replayer: Replayer) -> bool:
    return replayer.replayed.role == "candidate" and not replayer.replayed.failure


def precision_of(kind: str, replayer: Replayer | None) -> Precision:
    """Give the report's account of reduced precision, with the regions that cost most."""
    ranked = shares(replayer, _RUNS) if replayer and can_rank(replayer) else []
    shown = [_share(each, replayer) for each in ranked[:_MOST_SHOWN] if replayer and each.share]
    return Precision(kind, [], shown)


def _share(stretch: Stretch, replayer: Replayer) -> Share:
    """Describe a stretch for the report, by the nodes of its first and last region."""
    regions = [replayer.region(target, None) for target in dict.fromkeys([stretch.targets[0], stretch.targets[-1]])]
    parts = ([(region, region.by_role[side]) for region in regions] for side in (0, 1))
    named = ([node for region, part in each if part.can_run for node in nodes_to_name(region, part)] for each in parts)
    ours, theirs = ([node.label for node in nodes] for nodes in named)
    return Share(round(stretch.share, 4), len(stretch.targets), ours, theirs)
