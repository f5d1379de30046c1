"""From a trial to the regions at fault: those beyond their own rounding whose error reaches an output.

`localize` aligns, replays and confirms. The readings that it takes on the way give the page its chart and its overview.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxparity import progress
from onnxparity.errors import RunError
from onnxparity.evidence.bisect import shortest_prefix
from onnxparity.evidence.proof.pair import Vouches
from onnxparity.evidence.replay.region import Region, misshaping_node
from onnxparity.evidence.replay.replayer import Replayer, Target, clips, saturates
from onnxparity.evidence.rounding.allowance import Allowance
from onnxparity.evidence.rounding.model import NoiseModel
from onnxparity.evidence.structure.align import align
from onnxparity.evidence.structure.alignment import Alignment, Cuts, Link, LinkKind, can_feed
from onnxparity.findings import Overview, Point, RegionFigures, Vertex
from onnxparity.graph import Node
from onnxparity.graph.edit import intercepted
from onnxparity.graph.model import random_nodes
from onnxparity.limits import MAX_SUSPECTS
from onnxparity.policy import ACCOUNTS_FOR, CLEAR, LIMIT, MOST
from onnxparity.sides.engine import Tensors
from onnxparity.sides.side import GraphRun, TracedRun
from onnxparity.sides.trial import Trial
from onnxparity.tensors.distance import norm_of_difference, plain_tolerance, relative_error
from onnxparity.tensors.values import Value, Values, cast, holds_floats, sample, widened

_GUESSED = (LinkKind.VALUE, LinkKind.RESYNC)
_MOST_POINTS = 400
"""How many stretches the page's chart shows. With more, the points would overlap and only make the report larger."""
_SAMPLED = 2048
"""Elements from which the chart's errors are estimated. It caps the cost, and no verdict depends on it."""
_log = logging.getLogger(__name__)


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
        error = _error(expected, actual)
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


@dataclass(eq=False)
class Fault:
    """The regions that fail for one reason."""

    regions: list[Region]
    """More than one where several nodes read the same changed thing."""

    @property
    def region(self) -> Region:
        return self.regions[0]


@dataclass
class Localization:
    """The replay of a trial's regions, and the faults that it found."""

    replay: ReplayResult
    faults: list[Fault]
    """Earliest first."""
    harmless: list[Fault]
    """Those that differ, but reach no output on this input."""
    is_whole: bool = False
    """Whether one fault's error, put into the traced side, gives the other's outputs. Then no optimizer errs."""

    @property
    def replayer(self) -> Replayer:
        return self.replay.replayer


def localize(trial: Trial, noise: NoiseModel, vouches: Vouches | None = None) -> Localization | None:
    """Replay one side's regions on the other's inner values, whatever kinds of side they are.

    None unless one can run pieces and the other can be traced. Raises `RunError` if tracing that one fails.
    """
    replayed = noise.opposite.onnx or noise.perturbed.onnx
    traced = trial.other(replayed).as_traced(replayed) if replayed else None
    if not (replayed and traced):
        return None
    replay = _replay_all(traced, replayed, vouches)
    reproduced = []  # for each fault, whether its error alone gives the replayed side's outputs

    def reaches_an_output(fault: Fault) -> bool:
        if not traced.onnx:
            return _moves_replayed_outputs(fault.region, replay.replayer, noise.declared())
        try:
            moved = _with_error_of(fault, traced.onnx)
        except RunError:
            return True
        # What the file itself shows to be wrong need not stand out from the other regions' quantization.
        rounding = noise.own() if fault.region.misquantization() else noise.declared()
        allowance = rounding.centred_on(traced.outputs)
        reproduced.append(not replayed.failure and allowance.centred_on(moved).score(replayed.outputs) <= CLEAR)
        return _moves_traced_outputs(moved, traced.onnx, allowance, replayed)

    suspects = _grouped([region for region in replay.suspects if not _draws_apart(region, trial)])
    faults = list(filter(reaches_an_output, suspects))
    _log.debug("replayed the %s: %d regions agree", replayed.role, replay.agreeing)
    for fault in suspects:
        _log.debug("%s differs, and reaches %s output", fault.region.replayed.output, "an" if fault in faults else "no")
    is_whole = any(reproduced) and noise.declared().centred_on(traced.outputs).score(_plain_outputs(traced)) <= CLEAR
    return Localization(replay, faults, [fault for fault in suspects if fault not in faults], is_whole)


def _replay_all(traced: TracedRun, replayed: GraphRun, vouches: Vouches | None) -> ReplayResult:
    """Align and replay. The links that an earlier input gave are kept, unless a region differs under those."""
    graphs, values = traced.onnx, traced.unfused_trace().values
    is_same_runtime = graphs is not None and graphs.engine.computes_like(replayed.engine)
    # A side that is no graph records its dataflow on each input, and may take another path on the next.
    dataflow = traced.graph if graphs else tuple((node.op, node.inputs, node.outputs) for node in traced.graph.nodes)
    known: list[Alignment] = (
        [] if traced.shared_names else replayed.engine.workspace.once((dataflow, replayed.graph), list)
    )
    for old in known:
        if all(_is_unchanged(link, values) for link in old.values()):
            replay = replay_regions(traced, replayed, old, vouches, trust_matches=is_same_runtime)
            if not replay.suspects:
                return replay
    replay = replay_regions(traced, replayed, align(traced, replayed), vouches, trust_matches=is_same_runtime)
    if not (known or replay.suspects):
        known.append(replay.replayer.links)
    return replay


def _is_unchanged(link: Link, values: Values) -> bool:
    """Say whether a link ends a region on these values just as it did on those that it was made from."""
    return link.traced in values and link.is_cut == can_feed(values[link.traced], link.dtype)


def replay_regions(
    traced: TracedRun, replayed: GraphRun, links: Alignment, vouches: Vouches | None = None, *, trust_matches: bool
) -> ReplayResult:
    """Replay the regions that nothing vouches for, and find those beyond rounding.

    `trust_matches` also skips those that both sides share.
    """
    replayer = Replayer(traced, replayed, links, traced.unfused_trace().values)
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

    A MatMul's output and a Gemm's look alike where the bias is small. A cut between them fails the regions before and
    after it. It is false if they agree once it is gone, or if the later ones agree once it is moved on, which leaves
    the fault to the region that has it.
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
                for moved, actual in changed.results([(name, link.traced)] if link else []):
                    suspects.update((moved, region) for region in filter(None, [changed.suspect(moved, actual)]))
                return changed
    return replayer


def _further_on(link: Link, reader: Region) -> Iterator[Link]:
    """Yield the link moved on to each of the first values of its shape that the reader's partner computes from it."""
    values, piece = reader.values, reader.traced.graph
    names = [node.outputs[0] for node in piece.downstream([link.traced]) if node.outputs[0] != reader.traced.output]
    shape = values[link.traced].shape
    # Four values cap the cost, since each is tried by a replay.
    return (replace(link, traced=name) for name in names[:4] if getattr(values.get(name), "shape", None) == shape)


def _error(expected: Value, actual: Value | RunError) -> float:
    return np.inf if isinstance(actual, RunError) else relative_error({"": expected}, {"": actual})


def _targets_reading(replayer: Replayer, name: str) -> list[Target]:
    """Find the regions that read a value."""
    graph, cuts = replayer.replayed.graph, Cuts(replayer.links)
    reached: set[str] = set()
    waiting = [name]
    while waiting:
        for output in {output for node in graph.readers.get(waiting.pop(), ()) for output in node.outputs} - reached:
            reached.add(output)
            if output not in cuts:
                waiting.append(output)
    return [target for target in replayer.targets() if target[0] in reached]


def _plain_outputs(traced: TracedRun) -> Values:
    """Give the outputs of the traced run, in which nothing was fused."""
    values = traced.unfused_trace().values
    return traced.compared(values) if set(traced.names.values()) <= values.keys() else traced.outputs


def _draws_apart(region: Region, trial: Trial) -> bool:
    """Say whether a region differs by design, as it draws numbers that the other side could not be given."""
    return not trial.pair.has_same_draws and any(random_nodes(part.graph) for part in region.by_role if part.can_run)


def _grouped(suspects: list[Region]) -> list[Fault]:
    """Group the regions that share a last node, a set of changes, or a node that gives a wrong shape."""
    faults: dict[object, Fault] = {}
    for region in suspects:
        edits = frozenset(change.key for change in region.changes)
        keys: list[object] = [key for key in (region.replayed.graph.nodes[-1:], edits, misshaping_node(region)) if key]
        fault = next((faults[key] for key in keys if key in faults), Fault([]))
        fault.regions.append(region)
        faults |= dict.fromkeys(keys or [region], fault)
    return list(dict.fromkeys(faults.values()))


def _moves_traced_outputs(moved: Values, traced: GraphRun, allowance: Allowance, replayed: GraphRun) -> bool:
    """Say whether a fault's error alone moves an output. `moved` are the traced outputs with that error put in."""
    observed, clean = None if replayed.failure else replayed.outputs, _plain_outputs(traced)
    effect = allowance.centred_on(clean).score(moved)
    if observed is None:
        return effect > LIMIT
    score = allowance.score(observed)
    if effect > CLEAR and score > LIMIT:
        return True
    # With the outputs within rounding, they must bear the fault out: its error may be undone further on.
    # Even below that rounding, it counts if it is much of the difference that there is.
    left = 1 if effect > CLEAR and score > CLEAR else ACCOUNTS_FOR
    before, after = norm_of_difference(clean, observed), norm_of_difference(moved, observed)
    return any(after[name] < left * before[name] for name in before)


def _with_error_of(fault: Fault, traced: GraphRun) -> Values:
    """Give the traced side's outputs with the fault's error put in."""
    replaced: Values = {}
    errors: Values = {}
    for region in fault.regions:
        if isinstance(region.actual, RunError):
            raise region.actual
        actual = region.actual
        if wrong := region.misquantization():
            actual = cast(np.asarray(region.expected + wrong.effect), region.expected.dtype)
        elif holds_floats(actual) and holds_floats(region.expected):
            actual = cast(actual, region.expected.dtype)
            if actual.shape == region.expected.shape:  # the rest is honest rounding, which may well reach an output
                beyond = region.allowance().beyond(region.traced.output, region.actual)
                actual = np.where(beyond, actual, region.expected)
        if (error := additive_error(region.expected, actual)) is not None and len(fault.regions) > 1:
            errors[region.traced.output] = error  # added, so that a later region does not wipe out an earlier one's
        else:
            replaced[region.traced.output] = actual
    stale = {name for node in traced.graph.downstream([*replaced, *errors]) for name in node.outputs}
    stale |= errors.keys() & traced.graph.producer.keys()
    known = {name: value for name, value in traced.unfused_trace().values.items() if name not in stale} | replaced
    if wanted := [name for name in traced.names.values() if name not in known]:
        additions = {name: [("Add", f"{name}~error")] for name in errors}
        tail = intercepted(traced.graph.cut(wanted, Tensors(known)), additions)
        known |= traced.engine.unoptimized().run(
            tail, known | {f"{name}~error": error for name, error in errors.items()}
        )
    return traced.compared(known)


def additive_error(expected: Value, actual: Value) -> Value:
    """Give `actual - expected`; None unless both are floats of one shape, and `expected` is finite."""
    are_alike = holds_floats(expected) and holds_floats(actual) and expected.shape == actual.shape
    if not (are_alike and np.isfinite(expected).all()):
        return None
    with np.errstate(over="ignore"):
        return cast(np.asarray(widened(actual) - widened(expected)), expected.dtype)


def _moves_replayed_outputs(region: Region, replayer: Replayer, allowance: Allowance) -> bool:
    """Say whether the region's own result moves a replayed output. This is for a traced side that runs no pieces."""
    observed = None if replayer.replayed.failure else replayer.traced.outputs
    if isinstance(region.actual, RunError):
        return True
    replayed, output = replayer.replayed, region.replayed.output
    stale = {name for node in replayed.graph.downstream([output]) for name in node.outputs}
    cuts = Alignment({name: link for name, link in replayer.links.items() if name not in stale})
    wanted = [name for name in replayed.names.values() if name in stale]
    if output not in Cuts(cuts) or output in replayed.names.values():
        return True
    tail = replayed.graph.cut(wanted, Cuts(cuts))
    feeds = cuts.feeds(tail.inputs, replayer.values, replayed.feeds)
    stored = region.misquantization()
    result = cast(np.asarray(region.expected + stored.effect), region.actual.dtype) if stored else region.actual
    try:
        runs = (replayed.engine.unoptimized().run(tail, each) for each in (feeds, feeds | {output: result}))
        right, wrong = ({name: run[own] for name, own in replayed.names.items() if own in run} for run in runs)
    except RunError:
        return True
    if observed is None:  # a later node that fails is what matters, if anything
        return False
    effect, whole = norm_of_difference(right, wrong), norm_of_difference(replayed.outputs, observed)
    if stored:  # what the file itself shows to be wrong need not stand out from the other regions' quantization
        return any(effect.values())
    is_telling = not allowance.admits(observed) and allowance.centred_on(right).score(wrong) > CLEAR
    return is_telling or any(effect[name] > MOST * whole[name] > 0 for name in effect)


def with_values_spliced(replayer: Replayer, targets: Sequence[Target]) -> Values:
    """Give the replayed side's outputs when the traced side's values are fed in at these places."""
    replayed = replayer.replayed
    cuts = Alignment({own: replayer.links[own] for own, _ in targets if own in Cuts(replayer.links)})
    known = {own: replayer.values[theirs] for own, theirs in targets}
    if wanted := [name for name in replayed.names.values() if name not in known]:
        tail = replayed.graph.cut(wanted, cuts)
        known |= replayed.engine.unoptimized().run(tail, cuts.feeds(tail.inputs, replayer.values, replayed.feeds))
    return replayed.compared(known)


def last_needed_splice(replayer: Replayer, allowance: Allowance) -> Region:
    """Find the region from which feeding in the traced values fixes a difference that no region seems to make."""

    def is_fixed_by(targets: Sequence[Target]) -> bool:
        try:
            return allowance.admits(with_values_spliced(replayer, targets))
        except RunError:
            return False

    target = shortest_prefix(replayer.targets(), is_fixed_by)[-1]
    return replayer.region(*next(replayer.results([target])))


def joined_with_readers(replayer: Replayer, name: str) -> Region | None:
    """Find a region that differs once it starts before this cut, as a device fuses nodes without telling."""
    readers, joined = _targets_reading(replayer, name), replayer.relinked(name, None)
    return next(filter(None, (joined.suspect(*result) for result in joined.results(readers))), None)


def profile(replayer: Replayer, readings: dict[Target, Reading], *, carried: bool) -> list[Point]:
    """Give the chart's points: every region that differs and, in a long graph, the worst of each stretch.

    `carried` adds the error that the replayed side has gathered by each point, which costs a trace of it.
    """
    graph, whole = replayer.replayed.graph, replayer.replayed.side.graph
    computed = graph.data & graph.producer.keys()
    targets = [target for target in replayer.targets() if target in readings and target[0] in computed]
    stride = -(-len(targets) // _MOST_POINTS) or 1
    shown = {target for target in targets if not readings[target].agrees} | {
        max(targets[start : start + stride], key=lambda target: readings[target].error / readings[target].allowance)
        for start in range(0, len(targets), stride)
    }
    free = replayer.replayed.trace().values if carried else {}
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
    """Give the replayed side's graph for the page, with each node's region."""
    graph, cuts = replayer.replayed.graph, Cuts(replayer.links)
    regions: list[RegionFigures] = []
    region_of: dict[Node, int] = {}
    for (own, theirs), reading in readings.items():
        for node in graph.cut([own], cuts).nodes:
            if node not in region_of or not reading.agrees:  # a node that regions share shows the one at fault
                region_of[node] = len(regions)
        counterpart = str(replayer.traced.graph.producer.get(theirs, theirs))
        regions.append(RegionFigures(_figure(reading.error), _figure(reading.allowance), reading.agrees, counterpart))
    nodes = [node for node in graph.nodes if node.outputs[0] in graph.variable]
    places = {name: place for place, node in enumerate(nodes) for name in node.outputs}
    reads = (sorted({places[name] for name in node.reads if name in places}) for node in nodes)
    vertices = [Vertex(node.label, node.op, read, region_of.get(node)) for node, read in zip(nodes, reads, strict=True)]
    return Overview(replayer.replayed.role, vertices, regions)


def _sampled_error(expected: Value, actual: Value) -> float:
    if isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray) and expected.shape == actual.shape:
        expected, actual = sample(expected, _SAMPLED), sample(actual, _SAMPLED)
    return relative_error({"": expected}, {"": actual})


def _figure(number: float) -> float | None:
    return float(f"{number:.3g}") if math.isfinite(number) else None
