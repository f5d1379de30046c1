"""Replaying every region, keeping those whose error rounding does not explain, and charting all their errors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnxparity import progress
from onnxparity.errors import RunError
from onnxparity.findings import Overview, Point, RegionFigures, Vertex
from onnxparity.graph import Node
from onnxparity.limits import MAX_SUSPECTS
from onnxparity.localize.alignment import Alignment, Cuts, Link, LinkKind
from onnxparity.localize.clipping import clips, saturates
from onnxparity.localize.region import Region
from onnxparity.localize.replay import Replayer, Target
from onnxparity.policy import LIMIT
from onnxparity.proof.pair import Vouches
from onnxparity.sides.side import GraphRun, TracedRun
from onnxparity.tensors.distance import plain_tolerance, relative_error
from onnxparity.tensors.values import Value, sample

_GUESSED = (LinkKind.VALUE, LinkKind.RESYNC)
_MOST_POINTS = 400
"""How many stretches the page's chart shows. With more, the points would overlap and only make the report larger."""
_SAMPLED = 2048
"""Elements from which the chart's errors are estimated. It caps the cost, and no verdict depends on it."""


@dataclass(frozen=True)
class Reading:
    """One region's relative error and allowance, for the chart."""

    error: float
    allowance: float
    agrees: bool = True

    @classmethod
    def of(cls, replayer: Replayer, target: Target, actual: Value | RunError, measured: Region | None) -> "Reading":
        """Work out a region's reading. `measured` is the region, or None if it was plainly close."""
        expected, floor = replayer.values[target[1]], plain_tolerance(replayer.step)
        if measured is None or measured.score() == 0:
            return cls(error := _sampled_error(expected, actual), max(floor, error))
        if measured.score() <= LIMIT:
            error = _sampled_error(expected, actual)
            return cls(error, error * LIMIT / measured.score() or floor)
        error = math.inf if isinstance(actual, RunError) else relative_error({"": expected}, {"": actual})
        return cls(error, error * LIMIT / measured.score() if measured.score() < math.inf else floor, agrees=False)


@dataclass
class ReplayResult:
    """The outcome of replaying every region."""

    replayer: Replayer
    suspects: list[Region]
    """The regions whose error rounding does not explain, earliest first."""
    agreeing: int
    complete: bool
    """False if it stopped at `MAX_SUSPECTS`."""
    readings: dict[Target, Reading]
    clipped: list[Region]
    """The regions that have nothing beyond rounding but what a calibrated range clips."""
    saturated: list[Region]
    """The regions that agree but for a kernel that saturates. Both kinds count only by their effect on outputs."""
    proved: int = 0
    """How many of those that agree were not replayed, and so have no reading."""


def replay_regions(
    base: TracedRun, subject: GraphRun, links: Alignment, vouches: Vouches | None = None, *, trust_matches: bool
) -> ReplayResult:
    """Replay the regions that nothing vouches for, and find those beyond rounding.

    `trust_matches` also skips those that both sides share.
    """
    replayer = Replayer(base, subject, links, base.unfused_trace().values)
    targets = replayer.targets()
    to_replay = [target for target in targets if not (trust_matches and replayer.is_same(target))]
    proved = {target for target in to_replay if vouches and replayer.is_vouched_for(target, vouches)}
    to_replay = [target for target in to_replay if target not in proved]
    suspects: dict[Target, Region] = {}
    checked = len(targets) - len(to_replay)
    readings = {target: Reading(0.0, plain_tolerance(replayer.step)) for target in targets if target not in proved}
    unread = set(to_replay)
    clipped, saturated = [], []
    for target, actual in replayer.results(to_replay):
        checked += 1
        progress.say(f"replaying region {checked:,} of {len(targets):,}")
        region = replayer.unless_plainly_close(target, actual)
        readings[target] = Reading.of(replayer, target, actual, region)
        unread.remove(target)
        if region and region.score() > LIMIT:
            if region.misquantization():
                suspects[target] = region
            elif clips(region):
                clipped.append(region)
            elif saturates(region):
                saturated.append(region)
            else:
                suspects[target] = region
        if len(suspects) >= MAX_SUSPECTS:
            break
    for target in list(suspects):
        replayer = _without_false_cut(replayer, target, suspects)
    readings = {target: each for target, each in readings.items() if target not in unread and each.agrees}
    readings |= {target: Reading.of(replayer, target, region.actual, region) for target, region in suspects.items()}
    ordered = [suspects[target] for target in replayer.targets() if target in suspects]
    agreeing = checked - len(suspects) - len(clipped) - len(saturated)
    return ReplayResult(replayer, ordered, agreeing, not unread, readings, clipped, saturated, len(proved))


def _without_false_cut(replayer: Replayer, target: Target, suspects: dict[Target, Region]) -> Replayer:
    """Remove or move a cut that pairs two values which only look alike, and update `suspects`.

    A MatMul's output and a Gemm's look alike where the bias is small.

    A cut between two such makes the regions on both sides fail. It is false if they agree once it is gone, or if the
    later ones agree once it is moved on, which leaves the fault to the region that has it.
    """
    for name in (*suspects[target].sources, target[0]) if target in suspects else ():
        links = replayer.links
        readers = _targets_reading(replayer, name) if name in links and links[name].kind in _GUESSED else []
        if all(own in links and links[own].kind not in _GUESSED for own, _ in readers):
            continue
        error = _error(suspects[target].expected, suspects[target].actual)
        later = [suspects[reader] for reader in readers if reader in suspects]
        # The error must also fall to a quarter, since a region that grows may pass merely by being allowed more.
        tries: list[tuple[Link | None, float]] = [(None, error / 4)]
        if name == target[0] and later:
            later_error = _error(later[0].expected, later[0].actual)
            tries += [(link, later_error / 4) for link in _further_on(links[name], later[0])]
        for link, bound in tries:
            changed = replayer.relinked(name, link)
            results = changed.results(readers)
            if all(
                _error(changed.values[reader[1]], actual) < bound and not changed.suspect(reader, actual)
                for reader, actual in results
            ):
                for gone in [other for other in suspects if other in readers or other[0] == name]:
                    del suspects[gone]
                for moved, actual in changed.results([(name, link.base)] if link else []):
                    suspects.update((moved, region) for region in filter(None, [changed.suspect(moved, actual)]))
                return changed
    return replayer


def _further_on(link: Link, reader: Region) -> Iterator[Link]:
    """Yield the link moved on to each of the first values of its shape that the reader's base computes from it."""
    values, piece = reader.values, reader.base.graph
    names = [node.outputs[0] for node in piece.downstream([link.base]) if node.outputs[0] != reader.base.output]
    shape = values[link.base].shape
    # Four values cap the cost, since each is tried by a replay.
    return (replace(link, base=name) for name in names[:4] if getattr(values.get(name), "shape", None) == shape)


def _error(expected: Value, actual: Value | RunError) -> float:
    return np.inf if isinstance(actual, RunError) else relative_error({"": expected}, {"": actual})


def _targets_reading(replayer: Replayer, name: str) -> list[Target]:
    """Find the regions that read a value."""
    graph, cuts = replayer.subject.graph, Cuts(replayer.links)
    reached: set[str] = set()
    waiting = [name]
    while waiting:
        for output in {output for node in graph.readers.get(waiting.pop(), ()) for output in node.outputs} - reached:
            reached.add(output)
            if output not in cuts:
                waiting.append(output)
    return [target for target in replayer.targets() if target[0] in reached]


def profile(replayer: Replayer, readings: dict[Target, Reading], *, carried: bool) -> list[Point]:
    """Give the chart's points: every region that differs and, in a long graph, the worst of each stretch.

    `carried` adds the error that the subject has gathered by each point, which costs a trace of the subject.
    """
    graph, whole = replayer.subject.graph, replayer.subject.side.graph
    computed = graph.data & graph.producer.keys()
    targets = [target for target in replayer.targets() if target in readings and target[0] in computed]
    stride = -(-len(targets) // _MOST_POINTS) or 1
    shown = {target for target in targets if not readings[target].agrees} | {
        max(targets[start : start + stride], key=lambda target: readings[target].error / readings[target].allowance)
        for start in range(0, len(targets), stride)
    }
    free = replayer.subject.trace().values if carried else {}
    return [
        Point(
            whole.place_of(own),
            repr(graph.producer[own]),
            _figure(readings[own, theirs].error),
            _figure(readings[own, theirs].allowance),
            readings[own, theirs].agrees,
            _figure(_sampled_error(replayer.values[theirs], free[own])) if own in free else None,
        )
        for own, theirs in targets
        if (own, theirs) in shown
    ]


def overview(replayer: Replayer, readings: dict[Target, Reading]) -> Overview:
    """Give the subject's graph for the page, with each node's region."""
    graph, cuts = replayer.subject.graph, Cuts(replayer.links)
    regions: list[RegionFigures] = []
    region_of: dict[Node, int] = {}
    for (own, theirs), reading in readings.items():
        for node in graph.cut([own], cuts).nodes:
            if node not in region_of or not reading.agrees:  # a node that regions share shows the one at fault
                region_of[node] = len(regions)
        counterpart = str(replayer.base.graph.producer.get(theirs, theirs))
        regions.append(RegionFigures(_figure(reading.error), _figure(reading.allowance), reading.agrees, counterpart))
    nodes = [node for node in graph.nodes if node.outputs[0] in graph.variable]
    places = {name: place for place, node in enumerate(nodes) for name in node.outputs}
    reads = (sorted({places[name] for name in node.reads if name in places}) for node in nodes)
    vertices = [Vertex(node.label, node.op, read, region_of.get(node)) for node, read in zip(nodes, reads, strict=True)]
    return Overview(replayer.subject.role, vertices, regions)


def _sampled_error(expected: Value, actual: Value) -> float:
    if isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray) and expected.shape == actual.shape:
        expected, actual = sample(expected, _SAMPLED), sample(actual, _SAMPLED)
    return relative_error({"": expected}, {"": actual})


def _figure(number: float) -> float | None:
    return float(f"{number:.3g}") if math.isfinite(number) else None
