"""Running every region of the subject on the base's values, which shows each one's own error and none inherited."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnxparity.errors import RunError
from onnxparity.graph import Graph
from onnxparity.graph.likeness import origin
from onnxparity.localize.alignment import Alignment, Cuts, Link, LinkKind
from onnxparity.localize.region import Region
from onnxparity.noise.declared import narrowest_type
from onnxparity.policy import LIMIT
from onnxparity.proof.pair import Vouches
from onnxparity.sides.side import Fragment, GraphRun, TracedRun
from onnxparity.tensors.distance import identical, plainly_close
from onnxparity.tensors.values import Value, Values, rounding_step

_BATCH_BYTES = 1 << 26
"""A run takes no more regions once their results have this many bytes, which are all in memory at once."""
_BATCH_SIZE = 64
"""The most regions in one run. Fewer need more sessions, and with more a failing run takes longer to halve."""

Target = tuple[str, str]
"""A value of the subject, and the base's value that it should equal."""


class Replayer:
    """Cuts the subject into regions at its links, and runs them on the base's values."""

    def __init__(self, base: TracedRun, subject: GraphRun, links: Alignment, values: Values) -> None:
        self.base = base
        self.subject = subject
        self.links = links
        self.values = values
        """The base's inner values."""
        self._base_cuts = {link.base for link in links.values() if link.is_cut}
        self.step = max(rounding_step(narrowest_type(run.graph)) for run in (base, subject))

    def relinked(self, name: str, link: Link | None) -> "Replayer":
        """Give a replayer in which one link is replaced or, for None, removed."""
        links = {other: link if other == name else old for other, old in self.links.items()}
        kept = Alignment({other: each for other, each in links.items() if each})
        return Replayer(self.base, self.subject, kept, self.values)

    def targets(self) -> list[Target]:
        """List the values at which regions end, in the subject's order."""
        graph = self.subject.graph
        cuts = [(name, link.base) for name, link in self.links.items() if link.is_cut and name in graph.producer]
        outputs = [(self.subject.names[name], theirs) for name, theirs in self.base.value_names.items()]
        targets = [target for target in dict.fromkeys(cuts + outputs) if target[1] in self.values]
        return sorted(targets, key=lambda target: graph.place_of(target[0]))

    def is_same(self, target: Target) -> bool:
        own, theirs = target
        return own in self.links and self.links[own].base == theirs and self.links[own].kind is LinkKind.SAME

    def is_vouched_for(self, target: Target, vouches: Vouches) -> bool:
        piece = self.subject.graph.cut([target[0]], Cuts(self.links))
        return vouches(
            piece, {name: self.links[name].base for name in piece.inputs if name in self.links} | dict([target])
        )

    def results(self, targets: Sequence[Target]) -> Iterator[tuple[Target, Value | RunError]]:
        """Replay these regions, and yield each one's result. Many share a run, since a session costs more than one."""
        batch: list[Target] = []
        size = 0
        for target in targets:
            batch.append(target)
            size += getattr(self.values[target[1]], "nbytes", 0)
            if size >= min(_BATCH_BYTES, self.subject.engine.workspace.window_bytes // 2) or len(batch) == _BATCH_SIZE:
                yield from self._run(batch)
                batch, size = [], 0
        yield from self._run(batch)

    def _run(self, batch: Sequence[Target]) -> Iterator[tuple[Target, Value | RunError]]:
        if not batch:
            return
        part = self._fed(self.subject.graph.cut([own for own, _ in batch], Cuts(self.links)))
        try:
            results = self.subject.engine.unoptimized().run(part.graph, part.feeds)
        except RunError as error:
            if len(batch) == 1:
                yield batch[0], error
            else:
                yield from self._run(batch[: len(batch) // 2])
                yield from self._run(batch[len(batch) // 2 :])
        else:
            yield from ((target, results[target[0]]) for target in batch)

    def _fed(self, graph: Graph) -> Fragment:
        return Fragment(self.subject, graph, self.links.feeds(graph.inputs, self.values, self.subject.feeds))

    def region(self, target: Target, actual: Value | RunError) -> Region:
        """Cut out both sides' pieces for a target, given what the subject's piece gave."""
        return self._with_feeds(self._outline(target, actual))

    def _with_feeds(self, region: Region) -> Region:
        return replace(region, subject=self._fed(region.subject.graph))

    def _outline(self, target: Target, actual: Value | RunError) -> Region:
        """Give a region whose subject has no feeds yet, since converting those to a narrow type is slow."""
        own, theirs = target
        subject = Fragment(self.subject, self.subject.graph.cut([own], Cuts(self.links)), {})
        sources = {name: self.links[name].base for name in subject.graph.inputs if name in self.links}
        graph = self.base.graph
        if theirs in sources.values():  # the subject has nodes here that the base does without
            piece = replace(graph, nodes=(), inputs=(theirs,), outputs=(theirs,))
        else:
            piece = graph.cut([theirs], self._base_cuts)
        base = Fragment(self.base, piece, {name: self.values.get(name) for name in piece.inputs})
        return Region(base, subject, sources, actual, self.values)

    def suspect(self, target: Target, actual: Value | RunError) -> Region | None:
        """Give the region if its error is beyond its allowance."""
        region = self.unless_plainly_close(target, actual)
        return region if region and region.score() > LIMIT else None

    def unless_plainly_close(self, target: Target, actual: Value | RunError) -> Region | None:
        """Give the region, unless it agrees so plainly that its allowance need not be measured."""
        expected = self.values[target[1]]
        if not isinstance(actual, RunError) and identical({"": expected}, {"": actual}):
            return None
        are_arrays = isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)
        is_close = are_arrays and plainly_close(expected, np.asarray(actual), self.step)
        link = self.links.get(origin(self.subject.graph, target[0])[0])
        if is_close and link and link.kind is LinkKind.SAME:
            return None
        region = self._outline(target, actual)
        # A narrow type elsewhere in the graph earns this region nothing.
        step = max(rounding_step(narrowest_type(part.graph)) for part in region.by_role)
        is_close = is_close and (step >= self.step or plainly_close(expected, np.asarray(actual), step))
        # A small change to a setting or a scalar may do its damage further on, so it always gets measured.
        return None if is_close and not region.has_edited_setting else self._with_feeds(region)
