"""Making a float16 or quantized candidate meet a target, by computing a few regions in float32."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from onnxparity import progress
from onnxparity.errors import RunError
from onnxparity.evidence.bisect import minimal, shortest_prefix
from onnxparity.evidence.error_left import relative_l2
from onnxparity.evidence.ranking import Stretch, shares
from onnxparity.evidence.replay.region import Region, nodes_to_name
from onnxparity.evidence.replay.replayer import Replayer
from onnxparity.evidence.rounding.allowance import Tolerance
from onnxparity.findings import Quality
from onnxparity.graph import Constant, Graph, Node
from onnxparity.graph.edit import Edit, applied
from onnxparity.graph.precision import quantized_nodes
from onnxparity.inputs.samples import Samples
from onnxparity.repair.fixes import splice
from onnxparity.repair.holdout import Split
from onnxparity.report.quality import figures
from onnxparity.report.sentences import keep_wide
from onnxparity.sides.side import Side
from onnxparity.sides.trial import Trial
from onnxparity.tensors.values import Values
from onnxparity.wording import count, listing, sentences

_RUNS = 96
"""How many runs the ranking may take. It is more than the report's, since a stretch is widened whole."""
_MOST_TO_PRUNE = 12
"""Up to this many steps are each tried for leaving out. It caps the cost, since each try runs the model."""
_LEAST_COST = 0.25
"""A region with no weights still costs time in float32: this much of the average region's bytes."""
_LEFT_BY_CHANNEL = 1 / 32
"""About how much of a region's squared error is left with a scale for each channel. It only orders the steps."""
WORTH_CUTTING = 0.01
"""Without a budget, a relative L2 error above this is cut to `_CUT` of itself."""
_CUT = 1 / 6
"""The share of the error that may be left without a budget. A smaller one keeps more regions in float32."""
_FRESH = 8
"""How many generated inputs a rescue is also tried on, so that it does not fit the user's alone. It caps the cost."""
_MOST_GROWTH = 4 / 3
"""How much larger than the candidate's the weights may grow for the sake of an input that is not the user's."""
_SMALL_BYTES = 1 << 20
"""Growth that is allowed on top of that, since a third of a small model's bytes would hardly hold one region."""


@dataclass(frozen=True, eq=False)
class WideStretch:
    """One stretch of regions made wider. It takes the place of an earlier step on the same stretch."""

    regions: tuple[Region, ...]
    edits: list[tuple[int, Edit]]
    """Each with its place in the graph."""
    by_channel: bool
    """Whether the weights stay in int8, with a scale for each channel."""
    gain: float
    size: int


class Widening:
    """The steps that make a candidate's regions wider, ordered by the error that they remove for their bytes."""

    def __init__(self, replayer: Replayer, stretches: list[Stretch]) -> None:
        self._replayer = replayer
        steps, self.regions = [], 0
        for stretch in stretches:
            regions = tuple(replayer.region(target, None) for target in stretch.targets)
            self.regions += len(regions)
            exact = self._step(regions, stretch.share, by_channel=False)
            # One scale for a whole matrix is what spoils most quantized weights, and mending that costs no bytes.
            is_quantized = any(quantized_nodes(region.replayed.graph) for region in regions)
            if is_quantized and (small := self._step(regions, stretch.share, by_channel=True)).size < exact.size:
                steps += [small, replace(exact, gain=exact.gain * _LEFT_BY_CHANNEL)]
            else:
                steps.append(exact)
        least = 1 + _LEAST_COST * sum(step.size for step in steps) / max(self.regions, 1)
        # With every step, the result would be the reference.
        kept = sorted(steps, key=lambda step: -step.gain)[:-1]
        self._steps = sorted(kept, key=lambda step: -step.gain / (step.size + least * len(step.regions)))

    def fewest(self, meets: Callable[[Graph], bool]) -> tuple[Graph, list[WideStretch]] | None:
        """Find the fewest of the best steps that meet the target, and their graph; None if it would take them all."""

        def suffices(steps: Sequence[WideStretch]) -> bool:
            progress.say(f"trying {count(sum(len(step.regions) for step in _latest(steps)), 'region')} in float32")
            graph = self._widened(steps)
            return graph is not None and meets(graph)

        if not self._steps or not suffices(self._steps):
            return None
        chosen = _latest(shortest_prefix(self._steps, suffices))
        if len(chosen) <= _MOST_TO_PRUNE:
            chosen = minimal(sorted(chosen, key=lambda step: -step.size), suffices)
        graph = self._widened(chosen)
        return (graph, chosen) if graph else None

    def longest(self, fits: Callable[[Graph], bool]) -> tuple[Graph, list[WideStretch]] | None:
        """Take as many of the best steps as fit, and give their graph too."""

        def is_too_long(length: int) -> bool:
            return (graph := self._widened(self._steps[:length])) is None or not fits(graph)

        steps = _latest(self._steps[: bisect_left(range(1, len(self._steps) + 1), True, key=is_too_long)])
        graph = self._widened(steps)
        return (graph, steps) if graph and steps else None

    def _step(self, regions: tuple[Region, ...], gain: float, *, by_channel: bool) -> WideStretch:
        replayed, edits, size = self._replayer.replayed, [], 0
        for region in regions:
            graph = _with_int8_weights(region.traced.graph) if by_channel else region.traced.graph
            size += graph.weight_bytes
            if edit := splice(replace(region, traced=region.traced.edited(graph)), self._replayer.links, replayed.role):
                edits.append((replayed.graph.place_of(region.replayed.output), edit))
        return WideStretch(regions, edits, by_channel, gain, size)

    def _widened(self, steps: Sequence[WideStretch]) -> Graph | None:
        edits = sorted((entry for step in _latest(steps) for entry in step.edits), key=lambda entry: entry[0])
        return applied(self._replayer.replayed.side.graph, (edit for _, edit in edits))


def _latest(steps: Sequence[WideStretch]) -> list[WideStretch]:
    return list({step.regions: step for step in steps}.values())


def _with_int8_weights(graph: Graph) -> Graph:
    """Store the large weights of products in int8, with a scale for each channel.

    A table that is looked up stays as it is, or every run would dequantize all of it.
    """
    nodes = list(graph.nodes)
    constants: dict[str, Constant] = {}
    for name, constant in graph.used_constants.items():
        is_multiplied = all(node.op in ("MatMul", "Gemm", "Conv") for node in graph.readers.get(name, ()))
        if is_multiplied and constant.is_large and constant.dtype == np.float32 and len(constant.shape) > 1:
            weights = constant.array()
            peaks = (np.abs(weights).max(tuple({*range(weights.ndim)} - {axis}), keepdims=True) for axis in (0, 1))
            scale = np.maximum(min(peaks, key=lambda peak: np.square(peak).mean()) / 127, np.finfo(np.float32).tiny)
            grid, unit, scales, steps, wide = (f"{name}_{part}" for part in ("int8", "unit", "scales", "steps", "wide"))
            constants[grid] = Constant.of(np.round(weights / scale).astype(np.int8))
            constants[unit], constants[scales] = Constant.of(np.float32(1)), Constant.of(scale)
            nodes = [node.renamed({name: wide}, {}) for node in nodes]
            # DequantizeLinear takes a scale for each channel only from opset 13 on.
            nodes += [Node.make("DequantizeLinear", [grid, unit], steps), Node.make("Mul", [steps, scales], wide)]
    return graph.rebuilt(nodes, constants) if constants else graph


@dataclass(frozen=True)
class Met:
    """A graph that meets the target, with the advice and the account of it for the report."""

    graph: Graph
    advice: str
    account: str
    kept_wide: list[Node]

    @classmethod
    def by(cls, graph: Graph, steps: list[WideStretch], regions: int, target: str, outcome: str) -> "Met":
        """Describe the steps that were taken. `outcome` says what they gained."""
        weights = graph.used_constants.values()
        narrow = sum(each.nbytes for each in weights if each.dtype.itemsize < 4) / (graph.weight_bytes or 1)
        widened = [region for step in steps for region in step.regions]
        small = sum(len(step.regions) for step in steps if step.by_channel)
        account = sentences(_account_of(target, len(widened), regions, small, narrow), outcome)
        named = (node for region in widened for node in _name_of(region))
        return cls(graph, keep_wide(named), account, nodes_to_exclude(widened))


def meet_requirements(replayer: Replayer, split: Split) -> Met | None:
    """Widen the fewest regions with which the requirements hold on the samples that are fitted to, with a margin.

    If they then fail on the others, those are fitted to as well.
    """

    def holds(judged: Split, parts: list[list[Trial]], graph: Graph) -> bool:
        try:
            scorecards = (judged.scorecard(outputs_on(replayer, graph, trials)) for trials in parts if trials)
            return all(each.meets_requirements() for each in scorecards)
        except RunError:
            return False

    widening, strict = Widening(replayer, shares(replayer, _RUNS)), replace(split, scoring=split.scoring.stricter())
    found = widening.fewest(partial(holds, strict, [split.fitting]))
    found, unseen = found or widening.fewest(partial(holds, split, [split.fitting])), None
    if found and split.held_out and holds(split, [split.held_out, split.trials], found[0]):
        unseen = split.scorecard(outputs_on(replayer, found[0], split.held_out)).quality()
    elif split.held_out:
        found = widening.fewest(partial(holds, split, [split.trials]))
    target = listing(split.scoring.requirements)
    return Met.by(*found, widening.regions, target, on_unseen(unseen)) if found else None


def fewest_wide(replayer: Replayer, meets: Callable[[Graph], bool], target: str) -> Met | None:
    """Widen the fewest regions with which a graph passes a test of the caller's, which `target` describes."""
    widening = Widening(replayer, shares(replayer, _RUNS))
    found = widening.fewest(meets)
    return Met.by(*found, widening.regions, target, "") if found else None


def outputs_on(replayer: Replayer, graph: Graph, trials: list[Trial]) -> Iterator[tuple[Trial, Values]]:
    """Run a graph in the candidate's place on each trial."""
    runs = replayer.replayed.engine.run_each(graph, (trial.candidate.feeds for trial in trials))
    return zip(trials, map(replayer.replayed.compared, runs), strict=True)


def nodes_to_exclude(regions: Iterable[Region]) -> list[Node]:
    """List the reference's nodes that a converter must leave alone for these regions to stay in float32.

    A quantizer puts a grid on a value if the node that makes it, or any that reads it, is quantized.
    """
    nodes: list[Node] = []
    for region in regions:
        whole, name = region.traced.run.graph, region.traced.output
        nodes += region.traced.graph.nodes
        if any(node.op == "QuantizeLinear" for node in region.replayed.graph.nodes):
            makers = filter(None, map(whole.producer.get, [name, *region.sources.values()]))
            nodes += [*makers, *whole.readers.get(name, ())]
        nodes = [node for node in nodes if node.outputs[0] in whole.data]
    return list(dict.fromkeys(nodes))


@dataclass
class Rescue:
    """The search for the few regions that must be in float32 for the candidate to meet a target."""

    tolerance: Tolerance | None
    replayer: Replayer
    own: list[Trial]
    """The user's samples, on which the target must be met."""
    fresh: list[Trial]
    """Generated ones like them, on which it is met if that costs few bytes."""

    @classmethod
    def run_on(cls, tolerance: Tolerance | None, samples: Samples, trial: Trial, replayer: Replayer) -> "Rescue":
        """Run both sides on the samples that a rescue is measured by."""
        own = list(samples.trials()) if trial.given else [trial]
        alike = (samples.pair.run(sample, given=False) for sample in samples.variations(trial.sample).alike())
        return cls(tolerance, replayer, own, [each for each in islice(alike, _FRESH) if not each.has_failed()])

    @property
    def target(self) -> str:
        return str(self.tolerance or DEFAULT_TARGET)

    def met(self, original: Side) -> Met | None:
        """Widen the fewest regions that meet the target. The gain is told against `original`, the unrepaired side."""
        widening = Widening(self.replayer, shares(self.replayer, _RUNS))
        most = _MOST_GROWTH * self.replayer.replayed.graph.weight_bytes + _SMALL_BYTES
        found = self._meeting(widening, self.own + self.fresh)
        if found is None or found[0].weight_bytes > most:
            roomy = widening.longest(lambda graph: graph.weight_bytes <= most)
            found = roomy if roomy and not self._miss(roomy[0], self.own) else self._meeting(widening, self.own)
        return self._told(*found, widening.regions, original) if found else None

    def _meeting(self, widening: Widening, trials: list[Trial]) -> tuple[Graph, list[WideStretch]] | None:
        """Find the fewest steps that meet the target on all `trials`. Each try runs only those that missed it."""
        hard = trials[:1]
        while (found := widening.fewest(lambda graph: self._miss(graph, hard) is None)) and (
            missed := self._miss(found[0], trials)
        ):
            if missed in hard:  # the runtime does not repeat itself
                return None
            hard.insert(0, missed)
        return found

    def _misses(self, trial: Trial, result: Values) -> bool:
        expected = trial.reference.outputs
        if self.tolerance:
            return self.tolerance.is_exceeded(expected, result)
        return relative_l2([(trial, result)]) > _CUT * relative_l2([(trial, trial.candidate.outputs)])

    def _miss(self, graph: Graph, trials: list[Trial]) -> Trial | None:
        try:
            return next(
                (trial for trial, result in outputs_on(self.replayer, graph, trials) if self._misses(trial, result)),
                None,
            )
        except RunError:
            return trials[0]

    def _told(self, graph: Graph, steps: list[WideStretch], regions: int, original: Side) -> Met:
        unmet = sum(self._misses(*outcome) for outcome in outputs_on(self.replayer, graph, self.fresh))
        before = relative_l2([(trial, trial.with_side("candidate", original).candidate.outputs) for trial in self.own])
        after = relative_l2(outputs_on(self.replayer, graph, self.own))
        return Met.by(graph, steps, regions, self.target, gain(before, after, unmet, len(self.fresh)))


def _name_of(region: Region) -> list[Node]:
    """Choose a node to name a region by: the reference's, or the candidate's if the region is only a quantizer."""
    return list(nodes_to_name(region, region.traced) or nodes_to_name(region, region.replayed))[:1]


# What the report says

DEFAULT_TARGET = "a sixth of its error"
_MOSTLY_WIDE = 0.1
"""With this share of bytes in int8, the weights are still three quarters as large as in float32."""


def _account_of(target: str, wide: int, regions: int, by_channel: int, narrow: float) -> str:
    told = f"To meet {target}, it computes {wide:,} of its {count(regions, 'rounding region')} in float32."
    kept = by_channel and f"In {by_channel:,} of those the weights stay int8, with a scale for each channel."
    share = f"{narrow:.0%} of weight bytes stay narrow"
    is_mostly_wide = narrow < _MOSTLY_WIDE
    return sentences(told, kept, f"Only {share}, so it is hardly reduced any more." if is_mostly_wide else f"{share}.")


def gain(before: float, after: float, unmet: int, fresh: int) -> str:
    missed = unmet and f"On {unmet} of {fresh} generated inputs it misses that, short of a far larger model."
    return sentences(f"The relative L2 error goes from {before:.2g} to {after:.2g}.", missed)


def on_unseen(held_out: Quality | None) -> str:
    if held_out is None:
        return "That took all of your inputs, so check it on others."
    return f"On the third of them that it was not fitted to: {figures(held_out)}."
