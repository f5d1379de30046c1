"""Holding the kernels that really run, fused ones too, against plain arithmetic on their own inputs.

The side runs with its optimizations on, and shows its values at the cuts. Its twin takes those, and measures how far
each is from what the nodes before it should give. A quantizer must give the nearest integer, so no noise is estimated.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onnxparity import policy, progress
from onnxparity.evidence.proof.matching import Proof
from onnxparity.evidence.proof.twin import Cut, cuts_of, in_plain_floats, taking, twin_of, unclipped
from onnxparity.graph import Constant, Graph, Node, ops
from onnxparity.graph.edit import is_narrow
from onnxparity.graph.precision import narrowest_type
from onnxparity.graph.quantization import Grid, scale_and_zero
from onnxparity.graph.serialize import output_names
from onnxparity.sides.engine import Engine, picked
from onnxparity.sides.side import GraphRun
from onnxparity.tensors.distance import identical
from onnxparity.tensors.values import Array, Values, flatten, holds_floats, is_integer, is_text, rounding_step, widened

_PASSING = ops.RESHAPING | ops.QUANTIZERS | ops.names("Cast DequantizeLinear")


@dataclass(frozen=True)
class Stray:
    """A piece of the graph whose result, as it runs, is not what its nodes specify."""

    piece: Graph
    error: float
    """The largest in steps of its grid or, without one, relative to the result's length."""
    is_in_steps: bool

    @property
    def nodes(self) -> list[Node]:
        """Those that compute: the ones with weights, if there are any."""
        computing = [
            node for node in self.piece.nodes if node.outputs[0] in self.piece.data and node.op not in _PASSING
        ]
        products = [node for node in computing if "MatMul" in node.op or "Conv" in node.op or node.op == "Gemm"]
        return products or computing or list(self.piece.nodes)


@dataclass(frozen=True)
class Usage:
    """How one input fills a calibrated range."""

    grid: Grid
    size: int
    clipping: float
    """The error that the range's ends make, in units of the error that rounding makes."""
    share: float
    """Of the range, that the values span."""


@dataclass(frozen=True)
class Audit:
    outputs: Values
    """Of the run that was looked into. Showing a value can block a fusion."""
    strays: list[Stray]
    ranges: list[Usage]
    concatenated: Values
    """Each Concat that is put on a grid, and its operands."""

    @property
    def clips(self) -> bool:
        return any(not each.clipping <= policy.LIMIT for each in self.ranges)


class Auditor:
    """Audits any number of runs of one side, in sessions that stay open. Its methods raise `RunError`."""

    def __init__(self, run: GraphRun, proof: Proof, witness: Engine) -> None:
        """`witness` runs the twin."""
        self._graph, self._proof, self._witness = run.graph, proof, witness.unoptimized()
        self._cuts = cuts_of(run.graph)
        self._plain = in_plain_floats(run.graph, proof)
        self._exposed: _Session | None = None
        self._twin: _Session | None = None
        self._whole: dict[bool, _Session] = {}

    def fits(self, run: GraphRun) -> bool:
        """Guess whether all the cuts' values fit the memory budget. A token stands for a row of the model's width."""
        matrices = (each.shape for each in self._graph.used_constants.values() if len(each.shape) == 2)
        width = max(map(min, matrices), default=1)
        sizes = [
            each.size * (width if is_integer(each.dtype) and each.ndim < 3 else 1)
            for each in flatten(run.feeds).values()
        ]
        sizes += [each.size for each in flatten(run.outputs).values() if each.ndim > 3]
        return 4 * max(sizes, default=0) * len(self._cuts) <= run.engine.workspace.memory // 2

    def audit(self, run: GraphRun) -> Audit:
        progress.say("checking the kernels")
        values = self._shown(run)
        if self._twin is None:
            self._cuts = [cut for cut in self._cuts if cut.grid or holds_floats(values[cut.name])]
        feeds = _in_float32(run.feeds | {cut.name: values[cut.name] for cut in self._cuts})
        self._twin = self._twin or _Session.of(
            self._witness, "twin", twin_of(self._plain, self._cuts, self._proof), feeds
        )
        figures = self._twin.run(feeds)
        strays = [stray for cut in self._cuts if (stray := self._stray(cut, figures))]
        ranges = [
            _usage(cut.grid, values[cut.name], float(figures[cut.figure("clipped")])) for cut in self._cuts if cut.grid
        ]
        joined = {name: each for name, each in figures.items() if name in self._graph.producer or name in run.feeds}
        return Audit(run.overlaid(values), strays, ranges, joined)

    def plain_outputs(self, run: GraphRun, *, clips: bool = True) -> Values:
        """Give the outputs that the graph specifies, with its grids and without its kernels."""
        feeds = _in_float32(run.feeds)
        if clips not in self._whole:
            graph = self._plain if clips else unclipped(self._plain, self._proof)
            self._whole[clips] = _Session.of(self._witness, "plain" if clips else "unclipped", graph, feeds)
        return run.overlaid(self._whole[clips].run(feeds))

    def _shown(self, run: GraphRun) -> Values:
        """Run the side with the cuts as outputs. The first run settles which form of the graph keeps its bits."""
        if self._exposed is None:
            side = run.side
            as_loaded = side.model.graph if side.path and not side.shipped else side.graph
            graph = as_loaded.cut([*run.names.values(), *(cut.name for cut in self._cuts)])
            unsigned, shifted = _with_unsigned_activations(graph)
            if shifted:
                session = replace(_Session.of(run.engine, "exposed", unsigned), shifted=shifted)
                if identical(run.overlaid(values := session.run(run.feeds)), run.outputs):
                    self._exposed = session
                    return values
            self._exposed = _Session.of(run.engine, "exposed", graph)
        return self._exposed.run(run.feeds)

    def _stray(self, cut: Cut, figures: Values) -> Stray | None:
        error = float(figures[cut.figure("error")])
        if cut.grid:
            limit = 0.5 + policy.KERNEL_STEPS * cut.grid.steps
        else:
            error, limit = error and error / (float(figures[cut.figure("length")]) or math.nan), self._float_limit
        if error <= limit:
            return None
        piece = self._graph.cut([cut.name], {each.name for each in self._cuts})
        rounds_inside = any(
            node.op == "MatMulNBits" and node.attributes.get("accuracy_level", 0) > 1 for node in piece.nodes
        )
        if rounds_inside and not cut.grid and error <= policy.KERNEL_OF_LOW_ACCURACY:
            return None
        return Stray(piece, error, bool(cut.grid))

    @property
    def _float_limit(self) -> float:
        return max(policy.KERNEL_FLOAT32, policy.KERNEL_NARROW * rounding_step(narrowest_type(self._graph)))


def _usage(grid: Grid, integers: Array, clipped: float) -> Usage:
    span = int(integers.max(initial=grid.zero)) - int(integers.min(initial=grid.zero))
    # An even rounding errs by 1 / √12 of a step.
    return Usage(grid, integers.size, clipped / math.sqrt((integers.size or 1) / 12), span / grid.steps)


@dataclass(frozen=True)
class _Session:
    engine: Engine
    key: str
    graph: Graph
    path: Path
    shifted: frozenset[str] = frozenset()
    """The results that it holds unsigned, and that are signed in the user's graph."""

    @classmethod
    def of(cls, engine: Engine, key: str, graph: Graph, feeds: Values | None = None) -> "_Session":
        """`feeds` give the types of a graph's inputs, where those are not the file's."""
        types = {
            name: each.dtype
            for name, each in (feeds or {}).items()
            if isinstance(each, np.ndarray) and not is_text(each.dtype)
        }
        graph = taking(graph, types)
        return cls(engine, key, graph, engine.save(graph, {}))

    def run(self, feeds: Values) -> Values:
        taken = {name: feeds[name] for name in self.graph.inputs}
        values = picked(self.engine.run_again(self.graph, self.path, taken, self.key), output_names(self.graph))
        return values | {name: (values[name] ^ np.uint8(0x80)).view(np.int8) for name in self.shifted}


def _in_float32(values: Values) -> Values:
    return {name: widened(each) if is_narrow(getattr(each, "dtype", None)) else each for name, each in values.items()}


def _with_unsigned_activations(graph: Graph) -> tuple[Graph, frozenset[str]]:
    """Do what ONNX Runtime does on x86 before it fuses, and no longer does once a quantizer's result is an output.

    It makes a signed grid unsigned if one node alone reads it (`QDQS8ToU8Transformer`).
    """
    edited: dict[Node, Node] = {}
    constants: dict[str, Constant] = {}
    for node in (node for node in graph.nodes if node.op == "QuantizeLinear" and node.inputs[0] in graph.variable):
        integers, stored = node.outputs[0], scale_and_zero(graph, node)
        readers = graph.readers.get(integers, [])
        if not (stored and stored[1].dtype == np.int8 and [each.op for each in readers] == ["DequantizeLinear"]):
            continue
        result = readers[0].outputs[0]
        if (
            stored == scale_and_zero(graph, readers[0])
            and len(graph.readers.get(result, ())) + (result in graph.outputs) == 1
        ):
            constants[zero := f"{integers}~unsigned"] = Constant.of(np.uint8(stored[1].item() + 128))
            edited |= {each: each.edited([*each.inputs[:2], zero]) for each in (node, readers[0])}
    shifted = frozenset(
        node.outputs[0] for node in edited if node.op == "QuantizeLinear" and node.outputs[0] in graph.outputs
    )
    nodes = tuple(edited.get(node, node) for node in graph.nodes)
    return replace(graph, nodes=nodes, constants={**graph.constants, **constants}), shifted
