"""The few regions of a float16 or quantized candidate to keep in float32, so that it meets a budget."""

from collections.abc import Callable, Sequence

from onnxparity import progress
from onnxparity.graph.edit import applied
from onnxparity.graph.model import Graph
from onnxparity.locate.bisect import minimal, shortest_prefix
from onnxparity.locate.region import Region
from onnxparity.locate.replay import Replayer
from onnxparity.locate.shares import shares
from onnxparity.repair.splice import splice
from onnxparity.wording import count

_RUNS = 96
_MOST_TO_PRUNE = 16
_LEAST_COST = 0.25
"""A region with no weights still costs time in float32: this much of the average region's bytes."""


class Widening:
    def __init__(self, replayer: Replayer) -> None:
        self._replayer = replayer
        stretches = shares(replayer, _RUNS)
        groups = [[replayer.region(target, None) for target in stretch.targets] for stretch in stretches]
        sizes = [sum(map(_weight_bytes, group)) for group in groups]
        least = 1 + _LEAST_COST * sum(sizes) / max(sum(map(len, groups)), 1)
        worth = [each.share / (size + least * len(each.targets)) for each, size in zip(stretches, sizes, strict=True)]
        self._groups = [groups[index] for index in sorted(range(len(groups)), key=lambda index: -worth[index])]
        self.regions = sum(map(len, groups))

    def fewest(self, meets: Callable[[Graph], bool]) -> tuple[Graph, list[Region]] | None:
        """The regions that remove the most error for their bytes; None if it would take them all."""

        def suffices(groups: Sequence[list[Region]]) -> bool:
            progress.say(f"trying {count(sum(map(len, groups)), 'region')} in float32")
            graph = self._widened(groups)
            return graph is not None and meets(graph)

        # With the last one too, the result would be the reference.
        if len(self._groups) < 2 or not suffices(self._groups[:-1]):
            return None
        chosen = list(shortest_prefix(self._groups[:-1], suffices))
        if len(chosen) <= _MOST_TO_PRUNE:
            chosen = minimal(sorted(chosen, key=lambda group: -sum(map(_weight_bytes, group))), suffices)
        graph = self._widened(chosen)
        return (graph, [region for group in chosen for region in group]) if graph else None

    def _widened(self, groups: Sequence[list[Region]]) -> Graph | None:
        subject = self._replayer.subject
        regions = sorted(
            (region for group in groups for region in group),
            key=lambda each: subject.graph.place_of(each.subject.output),
        )
        edits = (splice(region, self._replayer.links, subject.role) for region in regions)
        return applied(subject.side.graph, filter(None, edits))


def _weight_bytes(region: Region) -> int:
    return sum(constant.size * constant.dtype.itemsize for constant in region.base.graph.used_constants.values())
