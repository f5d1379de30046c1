"""Discrete choices that go two ways although the values that they rest on agree."""

from dataclasses import dataclass, replace

import numpy as np

from onnxparity import policy
from onnxparity.errors import RunError
from onnxparity.evidence.replay.faults import with_values_spliced
from onnxparity.evidence.replay.region import Region
from onnxparity.evidence.replay.replayer import Replayer, Target
from onnxparity.evidence.replay.splits import Splits
from onnxparity.evidence.rounding.allowance import Allowance
from onnxparity.evidence.rounding.measure import choices_of, measure_rounding, with_ties_as_in
from onnxparity.evidence.structure.alignment import Alignment
from onnxparity.findings import Role
from onnxparity.graph import Node
from onnxparity.graph.likeness import origin
from onnxparity.graph.precision import DeclaredPrecision, is_quantized_alone, narrower_type
from onnxparity.sides.engine import trace
from onnxparity.sides.side import GraphRun
from onnxparity.tensors.distance import identical
from onnxparity.tensors.values import Array, Spec, Values, cast, holds_floats, rounding_step, same_bits

_MOST_REGIONS_BEHIND = 6


@dataclass(frozen=True)
class Flip:
    traced_node: Node | None
    replayed_node: Node
    flipped: int
    size: int
    target: Target
    outputs: Values
    """The replayed side's, when it is held to the traced side's choices."""
    score: float
    """Their error, in units of rounding."""


def tied_nodes(region: Region) -> list[Node]:
    """The choices inside a region, if perturbations of the size of rounding make it give the other side's result."""
    if node := _picks_equal_values(region):
        return [node]
    part = region.traced if region.traced.can_run else region.replayed
    values = region.values if part is region.traced else part.trace().values
    choices = [node for node in part.graph.nodes if choices_of(part.graph, node, values)]
    edited = {node for change in region.changes for node in change.nodes} if region.traced.can_run else set()
    if not choices or edited.intersection(choices) or isinstance(region.actual, RunError):
        return []
    if suppresses_other_boxes(region):
        return choices
    if (splits := Splits.in_region(region)) and (is_tie := splits.is_tie()) is not None:
        return [splits.node] if is_tie else []
    if splits and splits.is_cured_by_a_step(region):
        return [splits.node]
    precision = DeclaredPrecision(narrower_type(region.replayed.graph, than=part.graph))
    other = region.actual if part is region.traced else region.expected
    flipped = with_ties_as_in({part.output: other}, part.engine, part.graph, values, precision)[part.output]
    return choices if region.admits(flipped, instead_of=other) else []


def suppresses_other_boxes(region: Region) -> bool:
    """Say whether a NonMaxSuppression differs only because a narrow type rounds its boxes and scores.

    Perturbation cannot show that, since each flip moves all the later rows.
    """
    traced, replayed = region.traced, region.replayed
    narrow = narrower_type(replayed.graph, than=traced.graph)
    ours, theirs = traced.graph.producer.get(traced.output), replayed.graph.producer.get(replayed.output)
    if (
        not (traced.can_run and narrow and ours and theirs and ours.op == theirs.op == "NonMaxSuppression")
        or region.changes
    ):
        return False
    right: Values = {name: region.values.get(name) for name in ours.inputs[:2]}
    rounded: Values = {name: replayed.trace().values.get(own) for name, own in zip(right, theirs.inputs, strict=False)}
    if not all(holds_floats(each) and Spec.of(rounded[name]).shape == each.shape for name, each in right.items()):
        return False
    # Scores far below the best are lost to underflow, and to the score's threshold in any case.
    step = policy.LIMIT * rounding_step(narrow)
    if not all(np.allclose(rounded[name], each, 0, step * np.abs(each).max(initial=0)) for name, each in right.items()):
        return False
    feeds = region.values | {name: cast(array, right[name].dtype) for name, array in rounded.items()}
    alone = replace(traced, graph=traced.graph.cut([traced.output], right), feeds=feeds)
    return identical({"": alone.result()}, {"": region.actual})


def _picks_equal_values(region: Region) -> Node | None:
    """Two sets of indices that select the very same values, which no perturbation shows where those are integers."""
    replayed, indices = region.replayed, region.results_by_role
    node = replayed.graph.producer.get(replayed.output)
    if node is None or node.op not in ("TopK", "ArgMax", "ArgMin") or (region.traced.can_run and region.changes):
        return None
    are_indices = all(isinstance(each, np.ndarray) and each.dtype.kind == "i" for each in indices)
    if not are_indices or indices[0].shape != indices[1].shape:
        return None
    settings, scores = replayed.graph.settings(node), replayed.trace().values.get(node.inputs[0])
    if not isinstance(scores, np.ndarray) or (node.op == "TopK" and replayed.output == node.outputs[0]):
        return None
    try:
        places = [each if settings.get("keepdims", 1) else np.expand_dims(each, settings["axis"]) for each in indices]
        picked = [np.take_along_axis(scores, each, settings["axis"]) for each in places]
    except IndexError:
        return None
    return node if same_bits(*picked) else None


def first_flip(replayer: Replayer, allowance: Allowance) -> Flip | None:
    """The first flip, if holding the replayed side to the traced side's choices brings the outputs into agreement."""
    traced, replayed, links = replayer.traced.onnx, replayer.replayed, replayer.links
    if traced is None:
        return _first_flip_from_recorded(replayer, allowance)
    choices = {name for node in traced.graph.nodes for name in choices_of(traced.graph, node, replayer.values)}
    cuts = {own: link.traced for own, link in links.items() if link.is_cut and own in replayed.graph.producer}
    pairs = {own: name for own, name in cuts.items() if name in choices}
    if not pairs:
        return None
    try:
        # With the optimizer on, since that is where the rounding comes from.
        theirs = _exposed(traced, list(pairs.values()), {})
        held = Alignment({own: links[own] for own in pairs}).feeds(pairs, theirs, {})
        ours = _exposed(replayed, list(pairs), held)
    except RunError:
        return None
    flipped = [own for own, name in pairs.items() if not same_bits(ours[own], cast(theirs[name], ours[own].dtype))]
    outputs = replayed.compared(ours | {own: theirs[name] for own, name in pairs.items()})
    nodes = [(traced.graph.producer[pairs[own]], replayed.graph.producer[own]) for own in flipped]
    is_resized = any(Spec.of(each).shape != Spec.of(replayed.outputs[name]).shape for name, each in outputs.items())
    noise = None
    if flipped and is_resized and is_quantized_alone(replayed.graph, traced.graph):
        noise = _noise_when_held(replayed, held, [name for _, node in nodes for name in _operands(replayed, node)])
        allowance = allowance.joined(noise.centred_on(traced.outputs, replayed.names))
    if not flipped or (score := allowance.overall_score(outputs)) > policy.LIMIT:
        return None
    if not all(_operands_agree(traced, replayed, *pair, theirs, ours, noise) for pair in nodes):
        return None
    # A length is settled by the last choice before the shapes part, and those before that one may be harmless.
    unresized = [own for own in flipped if Spec.of(replayed.trace().values.get(own)).shape == ours[own].shape]
    in_turn = sorted(unresized or flipped, key=replayed.graph.place_of)
    own = in_turn[-1 if is_resized else 0]
    mine, other = ours[own], theirs[pairs[own]]
    count = int((mine != other).sum()) if mine.shape == other.shape else other.size
    target = own, pairs[own]
    choosers = traced.graph.producer[pairs[own]], replayed.graph.producer[own]
    return Flip(*choosers, count, other.size, target, outputs, score)


def _noise_when_held(run: GraphRun, held: Values, operands: list[str]) -> Allowance:
    """Measure the grids' noise with the choices held. That of the run itself is of an output of another length."""
    graph = run.graph.cut([*run.names.values(), *operands], held)
    values = trace(run.engine, graph, run.feeds | held).values
    return measure_rounding(run.engine, graph, values, DeclaredPrecision(quantized=True))


def _first_flip_from_recorded(replayer: Replayer, allowance: Allowance) -> Flip | None:
    """The same for a traced side that cannot be run in pieces. Its regions agree, so what differs was flipped."""
    graph, values = replayer.replayed.graph, replayer.replayed.trace().values
    choices = [name for node in graph.nodes for name in choices_of(graph, node, values) if name in replayer.links]
    targets = [(name, replayer.links[name].traced) for name in choices]
    for own, theirs in targets:
        ours, other = values[own], cast(replayer.values[theirs], values[own].dtype)
        if not same_bits(ours, other):
            outputs = with_values_spliced(replayer, targets)
            count = int((ours != other).sum()) if ours.shape == other.shape else other.size
            score = allowance.overall_score(outputs)
            flip = Flip(None, graph.producer[own], count, other.size, (own, theirs), outputs, score)
            return flip if allowance.admits(outputs) else None
    return None


def region_behind(flip: Flip, replayer: Replayer) -> Region | None:
    """The choice, with as many regions before it as it takes for their rounding to flip it."""
    for _ in range(_MOST_REGIONS_BEHIND):
        region = replayer.region(*next(replayer.results([flip.target])))
        actual, expected = region.actual, region.expected
        if isinstance(actual, np.ndarray) and not same_bits(cast(actual, expected.dtype), expected):
            return region
        for name in region.sources.keys() & replayer.replayed.graph.producer.keys():
            replayer = replayer.relinked(name, None)
    return None


def _exposed(run: GraphRun, choices: list[str], held: Values) -> Values:
    """The run's outputs, its choices and what they rest on, with later nodes reading `held` in place of its choices."""
    operands = [name for choice in choices for name in _operands(run, run.graph.producer[choice])]
    graph = run.graph.cut([*run.names.values(), *choices, *operands], held)
    return run.engine.run(graph, run.feeds | held)


def _operands(run: GraphRun, node: Node) -> list[str]:
    """List the values that a choice reads. For a quantizer's integers, those are the floats that they stand for."""
    names = [origin(run.graph, name)[0] for name in node.inputs if name in run.graph.data]
    makers = [run.graph.producer.get(name) for name in names]
    return [
        maker.inputs[0] if maker and maker.op == "QuantizeLinear" else name
        for name, maker in zip(names, makers, strict=True)
    ]


def _operands_agree(
    traced: GraphRun,
    replayed: GraphRun,
    first: Node,
    second: Node,
    theirs: Values,
    ours: Values,
    noise: Allowance | None,
) -> bool:
    """Otherwise the flip only inherits a real error. `noise` is the replayed side's, if that is known."""
    names = dict(zip(_operands(traced, first), _operands(replayed, second), strict=False))
    names = {name: own for name, own in names.items() if holds_floats(theirs[name])}
    expected, actual = {name: theirs[name] for name in names}, {name: ours[own] for name, own in names.items()}
    precision = DeclaredPrecision(narrower_type(replayed.graph, than=traced.graph))
    allowance = measure_rounding(
        traced.engine, traced.graph.cut(names), traced.unfused_trace().values, precision
    ).centred_on(expected)
    if not allowance.admits(actual):
        precision = DeclaredPrecision(quantized=is_quantized_alone(replayed.graph, traced.graph))
        piece, values = replayed.graph.cut(names.values()), replayed.trace().values
        own = noise or measure_rounding(replayed.engine, piece, values, precision)
        allowance = allowance.joined(own.centred_on(expected, names))
    # An earlier choice that is held, such as the bin of a spline, may take a value further than rounding did.
    free = {name: replayed.trace().values.get(own) for name, own in names.items()}
    return allowance.admits_overall(actual) or allowance.admits_overall(free)


def breakers_of_order(region: Region) -> list[Role]:
    """Find the graphs that pick among equal values in another order than ONNX specifies: the lower index first."""
    if not (node := _picks_equal_values(region)):
        return []
    settings, scores = region.replayed.graph.settings(node), region.replayed.trace().values[node.inputs[0]]
    axis, length = settings["axis"], scores.shape[settings["axis"]]
    # Ranks, as negating would overflow integers.
    ranks = np.unique(scores, return_inverse=True)[1].reshape(scores.shape)
    ranks = -ranks if settings.get("largest", node.op == "ArgMax") else ranks
    if settings.get("select_last_index"):
        order = length - 1 - np.argsort(np.flip(ranks, axis), axis, kind="stable")
    else:
        order = np.argsort(ranks, axis, kind="stable")

    def is_specified(indices: Array) -> bool:
        indices = indices if settings.get("keepdims", 1) else np.expand_dims(indices, axis)
        right = np.take(order, range(indices.shape[axis]), axis)
        both = (right, indices) if settings.get("sorted", 1) else (np.sort(right, axis), np.sort(indices, axis))
        return np.array_equal(*both)

    results = zip(region.by_role, region.results_by_role, strict=True)
    return [part.run.role for part, indices in results if part.can_run and not is_specified(indices)]
