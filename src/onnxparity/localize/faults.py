"""From a trial to the regions at fault: those beyond their own rounding whose error reaches an output."""

import logging
from dataclasses import dataclass

import numpy as np

from onnxparity.errors import RunError
from onnxparity.graph.draws import random_nodes
from onnxparity.graph.edit import intercepted
from onnxparity.localize.align import align
from onnxparity.localize.alignment import Alignment, Cuts, Link, can_feed
from onnxparity.localize.bisect import shortest_prefix
from onnxparity.localize.naming import misshaping_node
from onnxparity.localize.region import Region
from onnxparity.localize.replay import Replayer, Target
from onnxparity.localize.replay_result import ReplayResult, replay_regions
from onnxparity.noise.allowance import Allowance
from onnxparity.noise.model import NoiseModel
from onnxparity.policy import ACCOUNTS_FOR, CLEAR, LIMIT, MOST
from onnxparity.proof.pair import Vouches
from onnxparity.sides.side import GraphRun, TracedRun
from onnxparity.sides.trace import Tensors
from onnxparity.tensors.distance import norm_of_difference
from onnxparity.tensors.values import Value, Values, cast, holds_floats, widened
from onnxparity.trial import Trial

_log = logging.getLogger(__name__)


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

    replayed: ReplayResult
    faults: list[Fault]
    """Earliest first."""
    harmless: list[Fault]
    """Those that differ, but reach no output on this input."""
    is_whole: bool = False
    """Whether one fault, put into the base's plain graph, gives the subject's outputs, so that no optimizer errs."""

    @property
    def replayer(self) -> Replayer:
        return self.replayed.replayer


def localize(trial: Trial, noise: NoiseModel, vouches: Vouches | None = None) -> Localization | None:
    """Replay one side's regions on the other's inner values, whatever kinds of side they are.

    None unless one can run pieces and the other can be traced. Raises `RunError` if tracing that one fails.
    """
    subject = noise.subject.fragments or noise.base.fragments
    base = trial.other(subject).traced(subject) if subject else None
    if not (subject and base):
        return None
    replayed = _replayed(base, subject, vouches)

    reproduced = []

    def reaches_an_output(fault: Fault) -> bool:
        if not base.fragments:
            return _moves_the_subject(fault.region, replayed.replayer, noise.declared())
        try:
            moved = _with_error_of(fault, base.fragments)
        except RunError:
            return True
        # What the file itself shows to be wrong need not stand out from the other regions' quantization.
        allowance = (noise.of_base() if fault.region.misquantization() else noise.declared()).centred_on(base.outputs)
        reproduced.append(not subject.failure and allowance.centred_on(moved).score(subject.outputs) <= CLEAR)
        return _moves_the_base(moved, base.fragments, allowance, subject)

    suspects = _grouped([region for region in replayed.suspects if not _draws_apart(region, trial)])
    faults = list(filter(reaches_an_output, suspects))
    _log.debug("replayed the %s: %d regions agree", subject.role, replayed.agreeing)
    for fault in suspects:
        _log.debug("%s differs, and reaches %s output", fault.region.subject.output, "an" if fault in faults else "no")
    is_whole = any(reproduced) and noise.declared().centred_on(base.outputs).score(_plain_outputs(base)) <= CLEAR
    return Localization(replayed, faults, [fault for fault in suspects if fault not in faults], is_whole)


def _replayed(base: TracedRun, subject: GraphRun, vouches: Vouches | None) -> ReplayResult:
    """Align and replay. The links that an earlier input gave are kept, unless a region differs under those."""
    graphs, values = base.fragments, base.unfused_trace().values
    is_same_runtime = graphs is not None and graphs.engine.computes_like(subject.engine)
    # A side that is no graph records its dataflow on each input, and may take another path on the next.
    dataflow = base.graph if graphs else tuple((node.op, node.inputs, node.outputs) for node in base.graph.nodes)
    known: list[Alignment] = [] if base.shared_names else subject.engine.workspace.once((dataflow, subject.graph), list)
    for old in known:
        if all(_is_unchanged(link, values) for link in old.values()):
            replayed = replay_regions(base, subject, old, vouches, trust_matches=is_same_runtime)
            if not replayed.suspects:
                return replayed
    replayed = replay_regions(base, subject, align(base, subject), vouches, trust_matches=is_same_runtime)
    if not (known or replayed.suspects):
        known.append(replayed.replayer.links)
    return replayed


def _is_unchanged(link: Link, values: Values) -> bool:
    """Say whether a link ends a region on these values just as it did on those that it was made from."""
    return link.base in values and link.is_cut == can_feed(values[link.base], link.dtype)


def _plain_outputs(base: TracedRun) -> Values:
    """Give the outputs of the traced run, in which nothing was fused."""
    traced = base.unfused_trace().values
    return base.compared(traced) if set(base.names.values()) <= traced.keys() else base.outputs


def _draws_apart(region: Region, trial: Trial) -> bool:
    """Say whether a region differs by design, as it draws numbers that the other side could not be given."""
    return not trial.pair.has_same_draws and any(random_nodes(part.graph) for part in region.by_role if part.can_run)


def _grouped(suspects: list[Region]) -> list[Fault]:
    """Group the regions that share a last node, a set of changes, or a node that gives a wrong shape."""
    faults: dict[object, Fault] = {}
    for region in suspects:
        edits = frozenset(change.key for change in region.changes)
        keys: list[object] = [key for key in (region.subject.graph.nodes[-1:], edits, misshaping_node(region)) if key]
        fault = next((faults[key] for key in keys if key in faults), Fault([]))
        fault.regions.append(region)
        faults |= dict.fromkeys(keys or [region], fault)
    return list(dict.fromkeys(faults.values()))


def _moves_the_base(moved: Values, base: GraphRun, allowance: Allowance, subject: GraphRun) -> bool:
    """Say whether a fault's error alone moves an output. `moved` are the base's outputs with that error put in."""
    observed, clean = None if subject.failure else subject.outputs, _plain_outputs(base)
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


def _with_error_of(fault: Fault, base: GraphRun) -> Values:
    """Give the base's outputs with the fault's error put in."""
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
                actual = np.where(region.allowance().beyond(region.base.output, region.actual), actual, region.expected)
        if (error := additive_error(region.expected, actual)) is not None and len(fault.regions) > 1:
            errors[region.base.output] = error  # added, so that a later region does not wipe out an earlier one's
        else:
            replaced[region.base.output] = actual
    stale = {name for node in base.graph.downstream([*replaced, *errors]) for name in node.outputs}
    stale |= errors.keys() & base.graph.producer.keys()
    known = {name: value for name, value in base.unfused_trace().values.items() if name not in stale} | replaced
    if wanted := [name for name in base.names.values() if name not in known]:
        additions = {name: [("Add", f"{name}~error")] for name in errors}
        tail = intercepted(base.graph.cut(wanted, Tensors(known)), additions)
        known |= base.engine.unoptimized().run(tail, known | {f"{name}~error": error for name, error in errors.items()})
    return base.compared(known)


def additive_error(expected: Value, actual: Value) -> Value:
    """Give `actual - expected`; None unless both are floats of one shape, and `expected` is finite."""
    are_alike = holds_floats(expected) and holds_floats(actual) and expected.shape == actual.shape
    if not (are_alike and np.isfinite(expected).all()):
        return None
    with np.errstate(over="ignore"):
        return cast(np.asarray(widened(actual) - widened(expected)), expected.dtype)


def with_values_spliced(replayer: Replayer, targets: list[Target]) -> Values:
    """Give the subject's outputs when the base's values are fed in at these places."""
    subject = replayer.subject
    cuts = Alignment({own: replayer.links[own] for own, _ in targets if own in Cuts(replayer.links)})
    known = {own: replayer.values[theirs] for own, theirs in targets}
    if wanted := [name for name in subject.names.values() if name not in known]:
        tail = subject.graph.cut(wanted, cuts)
        known |= subject.engine.unoptimized().run(tail, cuts.feeds(tail.inputs, replayer.values, subject.feeds))
    return subject.compared(known)


def last_needed_splice(replayer: Replayer, allowance: Allowance) -> Region:
    """Find the region from which feeding in the base's values cures a difference that no region seems to make."""

    def cures(targets: list[Target]) -> bool:
        try:
            return allowance.admits(with_values_spliced(replayer, targets))
        except RunError:
            return False

    target = shortest_prefix(replayer.targets(), lambda targets: cures(list(targets)))[-1]
    return replayer.region(*next(replayer.results([target])))


def _moves_the_subject(region: Region, replayer: Replayer, allowance: Allowance) -> bool:
    """Say whether the region's own result, put into the subject, moves an output. For a base that cannot run."""
    observed = None if replayer.subject.failure else replayer.base.outputs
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
    stored = region.misquantization()
    result = cast(np.asarray(region.expected + stored.effect), region.actual.dtype) if stored else region.actual
    try:
        runs = (subject.engine.unoptimized().run(tail, each) for each in (feeds, feeds | {output: result}))
        right, wrong = ({name: run[own] for name, own in subject.names.items() if own in run} for run in runs)
    except RunError:
        return True
    if observed is None:  # a later node that fails is what matters, if anything
        return False
    effect, whole = norm_of_difference(right, wrong), norm_of_difference(subject.outputs, observed)
    if stored:  # what the file itself shows to be wrong need not stand out from the other regions' quantization
        return any(effect.values())
    is_telling = not allowance.admits(observed) and allowance.centred_on(right).score(wrong) > CLEAR
    return is_telling or any(effect[name] > MOST * whole[name] > 0 for name in effect)
