"""Every inner value of a graph, even where asking for all of them at once brings the runtime down."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxparity import progress
from onnxparity.errors import RunError
from onnxparity.graph import Graph, Node
from onnxparity.sides.engine import Engine
from onnxparity.sides.workspace import Metered
from onnxparity.tensors.values import Values

_FIRST_WINDOW = 32
"""The most values that the first run asks for: few, since their sizes are not known yet."""
_GROWTH = 4
"""Each run asks for up to this many times the values of the last. More could overshoot the memory budget further."""


@dataclass
class Trace:
    """The inner values of a run."""

    values: Values
    """The feeds too."""
    failures: dict[Node, RunError] = field(default_factory=dict)
    """The nodes that do not run by themselves, in order."""
    blocked: dict[str, Node] = field(default_factory=dict)
    """The values that could not be had, each with the failed node that is the reason."""


class Tensors:
    """The names of the values that can be fed into the middle of a graph; sequences and maps are computed again."""

    def __init__(self, values: Values) -> None:
        self._values = values

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and isinstance(dict.get(self._values, name), np.ndarray)


def trace(engine: Engine, graph: Graph, feeds: Values, *, apart: bool = False, past_failures: bool = False) -> Trace:
    """Run the graph as it is written, and give all its inner values.

    `apart` runs each node alone on a runtime that cannot be told to leave a graph as it is.
    `past_failures` goes round a failed node with the optimizer on, which may fuse that node away.
    """
    progress.say("reading inner values")
    tracer = _Tracer(engine, graph, Trace(Metered(feeds, engine.workspace.mappings)), past_failures)
    names = list(dict.fromkeys([*graph.inner_values, *(name for name in graph.outputs if name not in feeds)]))
    if apart and engine.runtime.as_written is None:
        for name in names:
            tracer.fetch([name])
    else:
        tracer.fetch_in_windows(names)
    return tracer.trace


@dataclass
class _Tracer:
    engine: Engine
    graph: Graph
    trace: Trace
    past_failures: bool

    def fetch_in_windows(self, names: Sequence[str]) -> None:
        """Fetch the values, as many to a run as fit the memory budget. Their sizes are known only as they come."""
        budget, largest, start, length = self.engine.workspace.window_bytes, 1, 0, _FIRST_WINDOW // _GROWTH
        known: Iterable[str] = list(self.trace.values)
        while start < len(names):
            largest = max([largest, *(getattr(self.trace.values.get(name), "nbytes", 0) for name in known)])
            length = max(min(length * _GROWTH, budget // largest), 1)
            self.fetch(known := names[start : start + length])
            start += length

    def fetch(self, names: Sequence[str]) -> None:
        """Halve the request until it runs, or is down to the one node that does not."""
        wanted = [name for name in names if not self._is_blocked(name)]
        if not wanted:
            return
        fragment = self.graph.cut(wanted, Tensors(self.trace.values))
        try:
            self.trace.values |= self.engine.unoptimized().run(fragment, self.trace.values)
        except RunError as error:
            if len(wanted) > 1:
                self.fetch(wanted[: len(wanted) // 2])
                self.fetch(wanted[len(wanted) // 2 :])
            elif fragment.nodes:
                self._fail(wanted[0], fragment, error)

    def _is_blocked(self, name: str) -> bool:
        node = self.graph.producer.get(name)
        reasons = [self.trace.blocked[read] for read in node.reads if read in self.trace.blocked] if node else []
        if reasons:
            self.trace.blocked[name] = reasons[0]
        return bool(reasons)

    def _fail(self, name: str, fragment: Graph, error: RunError) -> None:
        node = self._culprit(fragment)
        self.trace.failures.setdefault(node, error)
        if not (self.past_failures and self._fetch_fused(name)):
            self.trace.blocked[name] = node

    def _culprit(self, fragment: Graph) -> Node:
        """Find the node that fails. It may be one that works on constants alone, and so is run with its reader."""
        for node in fragment.nodes[:-1]:
            try:
                self.engine.unoptimized().run(fragment.cut(node.outputs), self.trace.values)
            except RunError:
                return node
        return fragment.nodes[-1]

    def _fetch_fused(self, name: str) -> bool:
        """Fetch a value with the optimizer on and nothing before it exposed, so it is fused as in the whole model."""
        whole = self.graph.cut([name])
        try:
            self.trace.values |= self.engine.run(whole, self.trace.values)
        except RunError:
            return False
        return True
