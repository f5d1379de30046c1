"""What it takes to reproduce a fault: small graphs with their inputs, or a second batch."""

from dataclasses import dataclass

import numpy as np

from onnxparity.findings import Role
from onnxparity.graph import Graph
from onnxparity.localize.region import Region
from onnxparity.sides.engine import Engine
from onnxparity.sides.side import Fragment
from onnxparity.tensors.values import DType, Values, cast


@dataclass(frozen=True)
class Piece:
    engine: Engine
    graph: Graph
    wiring: dict[str, tuple[str, DType]]
    """For each of the graph's inputs, the site's input that it gets, and the type that it gets it in."""

    def feeds(self, inputs: Values) -> Values:
        return {name: cast(inputs[self.wiring[name][0]], self.wiring[name][1]) for name in self.graph.inputs}


@dataclass(frozen=True)
class Site:
    """Small graphs that show a fault by themselves. Their outputs pair by position."""

    pieces: dict[Role, Piece]
    """The reference's first. A piece that does not run needs no other."""
    inputs: Values

    @classmethod
    def of(cls, part: Fragment, engines: dict[Role, Engine]) -> "Site | None":
        """One piece on one or two engines."""
        inputs = {name: part.feeds.get(name) for name in part.graph.inputs}
        if not all(isinstance(value, np.ndarray) for value in inputs.values()):
            return None
        wiring = {name: (name, part.feeds[name].dtype) for name in inputs}
        return cls({role: Piece(engines[role], part.graph, wiring) for role in sorted(engines, reverse=True)}, inputs)

    @classmethod
    def in_region(cls, region: Region) -> "Site | None":
        if not region.base.can_run:
            return None
        pieces: dict[Role, Piece] = {}
        inputs: Values = {}
        for part in region.by_role:
            if not all(isinstance(value, np.ndarray) for value in part.feeds.values()):
                return None
            shared = {name: region.sources.get(name, name) if part is region.subject else name for name in part.feeds}
            inputs |= {theirs: region.values.get(theirs, part.feeds[name]) for name, theirs in shared.items()}
            wiring = {name: (theirs, part.feeds[name].dtype) for name, theirs in shared.items()}
            pieces[part.run.role] = Piece(part.engine.unoptimized(), part.graph, wiring)
        return cls(pieces, inputs)


@dataclass(frozen=True)
class OtherBatch:
    """A second batch, in which a row of the first gets another answer."""

    sample: Values
    output: str
    axis: int
    places: dict[int, int]
    """Where rows of the first batch are in this one."""
