"""Running every region of the subject on the base's values, which shows each one's own error and none inherited."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxparity.errors import RunError
from onnxparity.graph.likeness import origin
from onnxparity.limits import MAX_SUSPECTS
from onnxparity.locate.links import Basis, Cuts, Links
from onnxparity.locate.region import Part, Region
from onnxparity.noise.coarseness import narrowest_type
from onnxparity.noise.distance import identical, plainly_close, relative_error
from onnxparity.tensors.values import Value, rounding_step
from onnxparity.trial.run import GraphRun, TracedRun

_BATCH_BYTES = 1 << 26
_BATCH_SIZE = 64

Target = tuple[str, str]
"""A value of the subject, and the base's value that it should equal."""


@dataclass
class Survey:
    replayer: "Replayer"
    suspects: list[Region]
    """The regions whose error rounding does not explain, earliest first."""
    agreeing: int
    complete: bool
    """False if it stopped at `MAX_SUSPECTS`."""


def survey(base: TracedRun, subject: GraphRun, links: Links, *, trust_twins: bool) -> Survey:
    """With `trust_twins`, a region that is the same on both sides is not run."""
    replayer = Replayer(base, subject, links)
    targets = replayer.targets()
    doubtful = [target for target in targets if not (trust_twins and replayer.is_same(target))]
    suspects: dict[Target, Region] = {}
    checked = len(targets) - len(doubtful)
    for target, actual in replayer.results(doubtful):
        checked += 1
        if region := replayer.suspect(target, actual):
            suspects[target] = region
        if len(suspects) >= MAX_SUSPECTS:
            break
    _dissolve_false_cuts(replayer, suspects)
    return Survey(replayer, list(suspects.values()), checked - len(suspects), checked == len(targets))


class Replayer:
    def __init__(self, base: TracedRun, subject: GraphRun, links: Links) -> None:
        self.base = base
        self.subject = subject
        self.links = links
        self.values = base.trace.values
        self._base_cuts = {link.base for link in links.values() if link.is_cut}
        self._step = max(rounding_step(narrowest_type(run.graph)) for run in (base, subject))

    def without(self, name: str) -> "Replayer":
        return Replayer(
            self.base, self.subject, Links({other: link for other, link in self.links.items() if other != name})
        )

    def targets(self) -> list[Target]:
        """In the subject's order."""
        graph = self.subject.graph
        cuts = [(name, link.base) for name, link in self.links.items() if link.is_cut and name in graph.producer]
        outputs = [(self.subject.names[name], theirs) for name, theirs in self.base.value_names.items()]
        targets = [target for target in dict.fromkeys(cuts + outputs) if target[1] in self.values]
        return sorted(targets, key=lambda target: graph.position.get(graph.producer.get(target[0]), len(graph.nodes)))  # type: ignore[arg-type]

    def is_same(self, target: Target) -> bool:
        own, theirs = target
        return own in self.links and self.links[own].base == theirs and self.links[own].basis is Basis.SAME

    def results(self, targets: Sequence[Target]) -> Iterator[tuple[Target, Value | RunError]]:
        """Many regions to a run, since each session costs more than a small region does."""
        batch: list[Target] = []
        size = 0
        for target in targets:
            batch.append(target)
            size += getattr(self.values[target[1]], "nbytes", 0)
            if size >= _BATCH_BYTES or len(batch) == _BATCH_SIZE:
                yield from self._run(batch)
                batch, size = [], 0
        yield from self._run(batch)

    def _run(self, batch: Sequence[Target]) -> Iterator[tuple[Target, Value | RunError]]:
        if not batch:
            return
        part = self._subject_part([own for own, _ in batch])
        try:
            results = self.subject.engine.as_written().run(part.graph, part.feeds)
        except RunError as error:
            if len(batch) == 1:
                yield batch[0], error
            else:
                yield from self._run(batch[: len(batch) // 2])
                yield from self._run(batch[len(batch) // 2 :])
        else:
            yield from ((target, results[target[0]]) for target in batch)

    def _subject_part(self, names: list[str]) -> Part:
        graph = self.subject.graph.cut(names, Cuts(self.links))
        return Part(self.subject, graph, self.links.feeds(graph.inputs, self.values, self.subject.feeds))

    def region(self, target: Target, actual: Value | RunError) -> Region:
        own, theirs = target
        subject = self._subject_part([own])
        sources = {name: self.links[name].base for name in subject.graph.inputs if name in self.links}
        graph = self.base.graph
        if theirs in sources.values():  # the subject has nodes here that the base does without
            piece = replace(graph, nodes=(), inputs=(theirs,), outputs=(theirs,))
        else:
            piece = graph.cut([theirs], self._base_cuts)
        return Region(
            Part(self.base, piece, {name: self.values.get(name) for name in piece.inputs}), subject, sources, actual
        )

    def suspect(self, target: Target, actual: Value | RunError) -> Region | None:
        expected = self.values[target[1]]
        if not isinstance(actual, RunError) and identical({"": expected}, {"": actual}):
            return None
        is_close = (
            isinstance(actual, np.ndarray)
            and isinstance(expected, np.ndarray)
            and plainly_close(expected, actual, self._step)
        )
        link = self.links.get(origin(self.subject.graph, target[0])[0])
        if is_close and link and link.basis is Basis.SAME:
            return None
        region = self.region(target, actual)
        # A small change to a setting or a scalar may do its damage further on, so it always gets measured.
        if is_close and not region.has_edited_setting:
            return None
        return None if region.admits(actual) else region


def _dissolve_false_cuts(replayer: Replayer, suspects: dict[Target, Region]) -> None:
    """Drop cuts between values that only looked alike, such as a MatMul's output and a Gemm's with a small bias.

    The regions on both sides of such a cut make up for each other, so the error vanishes without it.
    """
    for target in list(suspects):
        if (region := suspects.get(target)) is None or isinstance(region.actual, RunError):
            continue
        error = relative_error({"": region.expected}, {"": region.actual})
        for name in (*region.sources, target[0]):
            if name not in replayer.links or replayer.links[name].basis not in (Basis.VALUE, Basis.REPAIR):
                continue
            readers = _targets_reading(replayer, name)
            if not readers or all(
                replayer.links[own].basis in (Basis.SAME, Basis.ALIKE) for own, _ in readers if own in replayer.links
            ):
                continue
            wider = replayer.without(name)
            if all(
                not isinstance(actual, RunError)
                and relative_error({"": wider.values[reader[1]]}, {"": actual}) < error / 4
                and not wider.suspect(reader, actual)
                for reader, actual in wider.results(readers)
            ):
                for healed in [other for other in suspects if other in readers or other[0] == name]:
                    del suspects[healed]
                del replayer.links[name]
                break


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
