"""Where a runtime's optimizer changes the answer, and which of its passes does it.

Exposing a value blocks the fusions across it, so such a fault vanishes when it is looked at. Instead,
ever smaller windows of the graph are run with the optimizer on, until no node can go.
"""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from difflib import get_close_matches

from onnxparity.errors import RunError
from onnxparity.evidence.bisect import minimal, shortest_prefix
from onnxparity.evidence.rounding.measure import choices_of, measure_rounding
from onnxparity.graph import Graph, Node, ops
from onnxparity.graph.precision import DeclaredPrecision
from onnxparity.sides.engine import Engine, Tensors
from onnxparity.sides.side import Fragment, GraphRun
from onnxparity.tensors.distance import plainly_close
from onnxparity.tensors.values import Values, flatten
from onnxparity.wording import listing

_log = logging.getLogger(__name__)

_MOST_WINDOWS = 4
"""How many faulty windows are looked for. It caps the cost, since each takes three searches."""


def unoptimized_outputs(run: GraphRun) -> Values | RunError:
    """Give the run's outputs with the optimizer off, or the error that this brings."""
    if run.engine.runtime.as_written is None:
        return next(iter(run.unfused_trace().failures.values()), None) or run.compared(run.unfused_trace().values)
    try:
        return run.compared(run.side.run_once(run.engine.unoptimized(), run.feeds))
    except RunError as error:
        return error


def optimizes(engine: Engine) -> bool:
    """Say whether the engine may rewrite a graph before it runs it."""
    return engine.runtime.as_written is None or engine.unoptimized().options != engine.options


class Windows:
    """Stretches of a graph that are run with the optimizer on, on the values of the unoptimized run."""

    def __init__(self, run: GraphRun, values: Values) -> None:
        self._run = run
        self._graph = run.graph
        self._values = values
        # A choice or a quantizer turns rounding into a jump, so both are fed the values of the clean run.
        jumps = {name for node in self._graph.nodes for name in self._jumps(node)}
        self._held = {name for name in jumps if name in self._graph.producer and name in Tensors(self._values)}

    @property
    def holds_any(self) -> bool:
        return bool(self._held)

    def _jumps(self, node: Node) -> Sequence[str]:
        if node.op == "QuantizeLinear" or node.op.startswith("QLinear"):
            return node.outputs
        if node.op in ops.QUANTIZERS or choices_of(self._graph, node, self._values):
            return node.inputs[:1]
        return ()

    def faulty(self) -> Iterator[Fragment]:
        """Yield the smallest windows on which the optimizer changes the answer, earliest first."""
        yield from self._among([node for node in self._graph.nodes if node.outputs[0] in self._graph.variable])
        # Held integers part each quantizer from its dequantizer, so those windows cannot show a grid that is dropped.
        whole_grids = copy.copy(self)
        whole_grids._held = set()
        yield from whole_grids._among(self._grids())

    def _grids(self) -> list[Node]:
        """List the quantizers, and the nodes that only pass their results on. None of those can flip a value."""
        nodes: dict[Node, None] = {}
        for node in self._graph.nodes:
            passes_on = node.op == "DequantizeLinear" or node.op in ops.REARRANGING
            is_behind_one = passes_on and self._graph.producer.get(node.inputs[0]) in nodes
            if (is_behind_one or node.op == "QuantizeLinear") and node.outputs[0] in self._graph.variable:
                nodes[node] = None
        return list(nodes)

    def _among(self, nodes: list[Node]) -> Iterator[Fragment]:
        for _ in range(_MOST_WINDOWS):
            if not nodes or not self._shows(nodes):
                return
            prefix = shortest_prefix(nodes, self._shows)
            suffix = shortest_prefix(prefix[::-1], self._shows)[::-1]
            window = minimal(suffix, self._shows)
            yield self.part(window)
            nodes = [node for node in nodes if node not in window]

    def part(self, nodes: Sequence[Node]) -> Fragment:
        """Cut these nodes out as a fragment that is fed the values of the unoptimized run."""
        inside, graph = set(nodes), self._graph
        ordered = sorted(nodes, key=graph.position.__getitem__)
        made = [name for node in ordered for name in node.outputs if name in self._values]
        kept = self._held.union(graph.outputs)
        leaving = [name for name in made if name in kept or not inside.issuperset(graph.readers[name])]
        read = {name for node in nodes for name in node.reads if name in Tensors(self._values)}
        given = {name for name in read if name in self._held or graph.producer.get(name) not in inside}
        window = graph.cut(leaving, given)
        return Fragment(self._run, window, {name: self._values[name] for name in window.inputs})

    def _shows(self, nodes: Sequence[Node]) -> bool:
        return not self.agrees(self.part(nodes), self._run.engine)

    def agrees(self, part: Fragment, engine: Engine) -> bool:
        """Say whether the window, run on `engine`, is free of the run's symptom: its crash, or its wrong values."""
        try:
            actual = engine.run(part.graph, part.feeds)
        except RunError:
            return self._run.failure is None
        if self._run.failure:
            return True
        expected = self._as_written(part.graph, part.feeds)
        ours, theirs = flatten(expected), flatten(actual)
        if all(name in theirs and plainly_close(array, theirs[name]) for name, array in ours.items()):
            return True
        return (
            measure_rounding(engine, part.graph, self._values, DeclaredPrecision()).centred_on(expected).admits(actual)
        )

    def _as_written(self, graph: Graph, feeds: Values) -> Values:
        # An exposed float16 value is rounded, where the CPU otherwise keeps it wide, so a run is the better witness.
        if self._run.engine.runtime.as_written is not None:
            with suppress(RunError):
                return self._run.engine.unoptimized().run(graph, feeds)
        return {name: self._values[name] for name in graph.outputs}


def without_passes(engine: Engine, passes: Sequence[str]) -> Engine:
    return engine.with_options(disable=",".join(filter(None, [engine.options.get("disable"), *passes])))


def guilty_passes(engine: Engine, graph: Graph, feeds: Values, is_fixed_by: Callable[[Engine], bool]) -> list[str]:
    """Find a minimal set of passes to turn off; none if turning off all that have names is no fix.

    It starts from all of them, since with one pass off another may make the same mistake.
    """
    passes = _known_passes(engine, graph, feeds)

    def fixes(subset: Sequence[str]) -> bool:
        is_right = is_fixed_by(without_passes(engine, subset))
        _log.debug("with %s off: %s", listing(subset), "fixed" if is_right else "still wrong")
        return is_right

    return minimal(passes, fixes) if passes and fixes(passes) else []


def _known_passes(engine: Engine, graph: Graph, feeds: Values) -> list[str]:
    """List the runtime's passes. They are the same for any graph, so an empty one is used, on which none can crash."""
    try:
        return engine.passes(graph.cut([*graph.inputs, *graph.used_constants][:1]), feeds)
    except RunError:
        return []


def unknown_passes(run: GraphRun) -> list[str]:
    """Write a note for each name under `disable` that the runtime would silently ignore."""
    names = list(filter(None, run.engine.options.get("disable", "").split(",")))
    known = _known_passes(run.engine.with_options(disable=""), run.graph, run.feeds) if names else []
    unknown = [name for name in names if name not in known]
    return [unknown_pass(run.engine.describe(), name, get_close_matches(name, known, 1)) for name in unknown]


# What the report says


def unknown_pass(runtime: str, name: str, guesses: Iterable[str]) -> str:
    hint = "".join(f" Did you mean {guess}?" for guess in guesses)
    return f"{runtime} lists no pass {name}, and ignores names that it does not know.{hint}"
