"""From a trial to the regions at fault: those beyond their own rounding whose error reaches an output."""

from dataclasses import dataclass

import numpy as np

from onnxparity.errors import RunError
from onnxparity.graph.edit import intercepted
from onnxparity.localize.align import align
from onnxparity.localize.alignment import Alignment, Cuts, Link, LinkKind, can_feed
from onnxparity.localize.bisect import shortest_prefix
from onnxparity.localize.naming import misshaping_node
from onnxparity.localize.region import Region
from onnxparity.localize.replay import Replayer, Target
from onnxparity.localize.replay_result import ReplayResult, replay_regions
from onnxparity.noise.allowance import Allowance
from onnxparity.noise.distance import norm_of_difference
from onnxparity.noise.model import NoiseModel
from onnxparity.policy import ACCOUNTS_FOR, CLEAR, LIMIT
from onnxparity.sides.pytorch.blame import reaches_an_output
from onnxparity.sides.pytorch.run import ModuleRun
from onnxparity.sides.recording import Recording
from onnxparity.sides.run import GraphRun, Run
from onnxparity.sides.trace import Tensors, Trace
from onnxparity.tensors.values import Value, Values, cast, holds_floats, widened
from onnxparity.trial import Trial


@dataclass(eq=False)
class Fault:
    regions: list[Region]
    """More than one where several nodes read the same changed thing."""

    @property
    def region(self) -> Region:
        return self.regions[0]


@dataclass
class Localization:
    replayed: ReplayResult
    faults: list[Fault]
    """Earliest first."""
    harmless: list[Fault]
    """Those that differ, but reach no output on this input."""

    @property
    def replayer(self) -> Replayer:
        return self.replayed.replayer


def localize(trial: Trial, noise: NoiseModel) -> Localization | None:
    """None unless both sides show inner values. Raises `RunError` if a module's cannot be recorded."""
    if not trial.graph_runs:
        return None
    graph = trial.graph_runs[0]
    other = trial.other(graph)
    if isinstance(noise.base, GraphRun) and isinstance(noise.subject, GraphRun):
        base, subject = noise.base, noise.subject
        found = replay_regions(
            base, subject, align(base, subject), trust_matches=base.engine.computes_like(subject.engine)
        )
    elif isinstance(other, ModuleRun) and not other.failure:
        found = replay_regions(other, graph, align(other, graph), trust_matches=False)
    elif isinstance(other.side, Recording) and not graph.failure and other.side.inner.keys() & graph.graph.producer:
        found = _against_dump(trial, graph, other, other.side.inner)
    else:
        return None

    def reaches(fault: Fault) -> bool:
        base, subject = found.replayer.base, found.replayer.subject
        if isinstance(base, ModuleRun):
            observed = None if subject.failure else base.outputs
            return reaches_an_output(fault.region, found.replayer, noise.declared(), observed)
        allowance = noise.declared().centred_on(trial.other(subject).outputs)
        return matters(fault, allowance, None if subject.failure else subject.outputs)

    suspects = grouped(found.suspects)
    faults = list(filter(reaches, suspects))
    return Localization(found, faults, [fault for fault in suspects if fault not in faults])


def _against_dump(trial: Trial, live: GraphRun, recorded: Run, inner: Values) -> ReplayResult:
    """A dump shares the model's names, so it stands in as the trace of a second copy, with no need to align."""
    values = {name: value for name, value in inner.items() if name in live.graph.producer}
    values |= {own: recorded.outputs[name] for name, own in live.names.items()}
    copy = GraphRun(recorded.role, live.side, trial.sample, live.inputs, live.names)
    copy.trace = Trace(live.glance.values | values)
    links = Alignment()
    for name, value in (live.feeds | values).items():
        dtype = getattr(live.glance.values.get(name), "dtype", None)
        links[name] = Link(name, dtype, LinkKind.ALIKE, can_feed(value, dtype))
    return replay_regions(copy, live, links, trust_matches=False)


def grouped(suspects: list[Region]) -> list[Fault]:
    faults: dict[object, Fault] = {}
    for region in suspects:
        edits = frozenset(change.key for change in region.changes)
        keys: list[object] = [key for key in (region.subject.graph.nodes[-1:], edits, misshaping_node(region)) if key]
        fault = next((faults[key] for key in keys if key in faults), Fault([]))
        fault.regions.append(region)
        faults |= dict.fromkeys(keys or [region], fault)
    return list(dict.fromkeys(faults.values()))


def matters(fault: Fault, allowance: Allowance, observed: Values | None) -> bool:
    """Whether the fault's error, and nothing else, put into the base's graph moves an output.

    `allowance` is around the base's outputs. `observed` is what the subject gave, if it gave anything.
    """
    base = fault.region.base.run
    assert isinstance(base, GraphRun)
    clean = base.compared(base.trace.values) if set(base.names.values()) <= base.trace.values.keys() else base.outputs
    try:
        moved = _with_error_of(fault, base)
    except RunError:
        return True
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
    replaced: Values = {}
    errors: Values = {}
    for region in fault.regions:
        if isinstance(region.actual, RunError):
            raise region.actual
        actual = region.actual
        if holds_floats(actual) and holds_floats(region.expected):
            actual = cast(actual, region.expected.dtype)
            if actual.shape == region.expected.shape:  # the rest is honest rounding, which may well reach an output
                actual = np.where(region.allowance.beyond(region.base.output, region.actual), actual, region.expected)
        if (error := additive_error(region.expected, actual)) is not None and len(fault.regions) > 1:
            errors[region.base.output] = error  # added, so that a later region does not wipe out an earlier one's
        else:
            replaced[region.base.output] = actual
    stale = {name for node in base.graph.downstream([*replaced, *errors]) for name in node.outputs} | (
        errors.keys() & base.graph.producer.keys()
    )
    known = {name: value for name, value in base.trace.values.items() if name not in stale} | replaced
    if wanted := [name for name in base.names.values() if name not in known]:
        tail = intercepted(
            base.graph.cut(wanted, Tensors(known)), {name: [("Add", f"{name}~error")] for name in errors}
        )
        known |= base.engine.unoptimized().run(tail, known | {f"{name}~error": error for name, error in errors.items()})
    return base.compared(known)


def additive_error(expected: Value, actual: Value) -> Value:
    if (
        holds_floats(expected)
        and holds_floats(actual)
        and expected.shape == actual.shape
        and np.isfinite(expected).all()
    ):
        with np.errstate(over="ignore"):
            return cast(np.asarray(widened(actual) - widened(expected)), expected.dtype)
    return None


def with_values_spliced(replayer: Replayer, targets: list[Target]) -> Values:
    """The subject's outputs when the base's values are fed in at these places."""
    subject = replayer.subject
    cuts = Alignment({own: replayer.links[own] for own, _ in targets if own in Cuts(replayer.links)})
    known = {own: replayer.values[theirs] for own, theirs in targets}
    if wanted := [name for name in subject.names.values() if name not in known]:
        tail = subject.graph.cut(wanted, cuts)
        known |= subject.engine.unoptimized().run(tail, cuts.feeds(tail.inputs, replayer.values, subject.feeds))
    return subject.compared(known)


def last_needed_splice(replayer: Replayer, allowance: Allowance) -> Region:
    """For a difference that no region seems to have made: the place from which the base's values cure it."""

    def cures(targets: list[Target]) -> bool:
        try:
            return allowance.admits(with_values_spliced(replayer, targets))
        except RunError:
            return False

    target = shortest_prefix(replayer.targets(), lambda targets: cures(list(targets)))[-1]
    return replayer.region(*next(replayer.results([target])))
