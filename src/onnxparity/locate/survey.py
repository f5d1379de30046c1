"""Replaying every region, and keeping those whose error rounding does not explain."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnxparity import progress
from onnxparity.errors import RunError
from onnxparity.limits import MAX_SUSPECTS
from onnxparity.locate.clipping import clips, saturates
from onnxparity.locate.links import Basis, Cuts, Link, Links
from onnxparity.locate.profile import Reading
from onnxparity.locate.region import Region
from onnxparity.locate.replay import Replayer, Target
from onnxparity.noise.distance import plain_tolerance, relative_error
from onnxparity.policy import LIMIT
from onnxparity.tensors.values import Value
from onnxparity.trial.run import GraphRun, TracedRun

_GUESSED = (Basis.VALUE, Basis.REPAIR)


@dataclass
class Survey:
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
    """The same for a kernel that saturates. Both kinds count only by what they do to the outputs."""


def survey(base: TracedRun, subject: GraphRun, links: Links, *, trust_twins: bool) -> Survey:
    """With `trust_twins`, a region that is the same on both sides is not run."""
    replayer = Replayer(base, subject, links)
    targets = replayer.targets()
    doubtful = [target for target in targets if not (trust_twins and replayer.is_same(target))]
    suspects: dict[Target, Region] = {}
    checked = len(targets) - len(doubtful)
    readings = dict.fromkeys(targets, Reading(0.0, plain_tolerance(replayer.step)))
    unread = set(doubtful)
    clipped, saturated = [], []
    for target, actual in replayer.results(doubtful):
        checked += 1
        progress.say(f"replaying region {checked:,} of {len(targets):,}")
        region = replayer.doubtful(target, actual)
        readings[target] = Reading.of(replayer, target, actual, region)
        unread.remove(target)
        if region and region.score > LIMIT:
            if clips(region):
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
    return Survey(
        replayer,
        [suspects[target] for target in replayer.targets() if target in suspects],
        checked - len(suspects) - len(clipped) - len(saturated),
        not unread,
        readings,
        clipped,
        saturated,
    )


def _without_false_cut(replayer: Replayer, target: Target, suspects: dict[Target, Region]) -> Replayer:
    """Values may only look alike, as a MatMul's output and a Gemm's do where the bias is small.

    A cut between two such makes the regions on both sides fail. It is false if they agree once it is gone, or if the
    later ones agree once it is moved on, which leaves the fault to the region that has it.
    """
    for name in (*suspects[target].sources, target[0]) if target in suspects else ():
        links = replayer.links
        readers = _targets_reading(replayer, name) if name in links and links[name].basis in _GUESSED else []
        if all(own in links and links[own].basis not in _GUESSED for own, _ in readers):
            continue
        error = _error(suspects[target].expected, suspects[target].actual)
        later = [suspects[reader] for reader in readers if reader in suspects]
        tries: list[tuple[Link | None, float]] = [(None, error / 4)]
        if name == target[0] and later:
            tries += [
                (link, _error(later[0].expected, later[0].actual) / 4) for link in _further_on(links[name], later[0])
            ]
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
    """The same link, to each of the first values of its shape that the reader's base computes from it."""
    values, piece = reader.base.run.trace.values, reader.base.graph
    names = [node.outputs[0] for node in piece.downstream([link.base]) if node.outputs[0] != reader.base.output]
    shape = values[link.base].shape
    return (replace(link, base=name) for name in names[:4] if getattr(values.get(name), "shape", None) == shape)


def _error(expected: Value, actual: Value | RunError) -> float:
    return np.inf if isinstance(actual, RunError) else relative_error({"": expected}, {"": actual})


def _targets_reading(replayer: Replayer, name: str) -> list[Target]:
    graph, cuts = replayer.subject.graph, Cuts(replayer.links)
    reached: set[str] = set()
    waiting = [name]
    while waiting:
        for output in {output for node in graph.readers.get(waiting.pop(), ()) for output in node.outputs} - reached:
            reached.add(output)
            if output not in cuts:
                waiting.append(output)
    return [target for target in replayer.targets() if target[0] in reached]
