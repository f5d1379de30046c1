"""The precision that a graph declares, and the graph with its float16 rounded as written, or kept in float32.

One rewrite makes both. A node reads its operands through casts to float32, and its result goes back through a cast
to float16. With no float16 node left, a runtime has no casts of its own to merge with these, so it keeps them. Sums
within a node stay in float32, as on a GPU.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np
import onnx
from onnx import helper

from onnxparity.graph import ops
from onnxparity.graph.likeness import float_types
from onnxparity.graph.model import BITS_KEY, Graph, Node, all_nodes, bodies, dtype_of
from onnxparity.once import kept
from onnxparity.tensors.values import DType, rounding_step

FLOAT32_RANK = (False, rounding_step(np.dtype(np.float32)))
"""The `precision_rank` of a graph that is neither quantized nor narrow."""
FLOAT16 = np.dtype(np.float16)
_FLOAT32 = np.dtype(np.float32)
_HALF, _SINGLE = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


@dataclass(frozen=True)
class DeclaredPrecision:
    """Rounding to allow for beyond a graph's own, because the other side declares it."""

    narrow: DType | None = None
    """A float type narrower than the graph's."""
    quantized: bool = False
    """Count the graph's own quantization as rounding."""
    choices: bool = False
    """Let discrete choices flip. Otherwise they are held, since a flip would excuse anything after it."""
    bits: int | None = None
    """Let each value lie on a grid of this many bits over its own range, as it does in a file that is not ONNX."""
    sums_narrowly: bool = False
    """Whether a sum's running total is in the narrow type too."""


def narrowest_type(graph: Graph) -> DType:
    """Give the coarsest float type that the graph computes in; float32 if it has none."""
    # float8 and float4 are storage for quantized values; nothing computes in them.
    computing = [dtype for dtype in float_types(graph) if dtype.itemsize > 1]
    computing += [FLOAT16] if graph.computes_in_float16 else []
    return max(computing, key=rounding_step, default=np.dtype(np.float32))


def narrower_type(graph: Graph, than: Graph) -> DType | None:
    """Give the graph's narrowest type if that is coarser than any in `than`."""
    dtype = narrowest_type(graph)
    return dtype if rounding_step(dtype) > rounding_step(narrowest_type(than)) else None


def exported_precision(graph: Graph) -> DType | None:
    """Give float32 for a float64 graph, whose exporter may have written the module's Python numbers in float32.

    Attributes are float32 whatever the tensors are.
    """
    return np.dtype(np.float32) if np.dtype(np.float64) in float_types(graph) else None


def quantized_nodes(graph: Graph) -> int:
    return sum(node.op in ops.QUANTIZED for node in graph.nodes)


def stated_bits(graph: Graph) -> int | None:
    """Give the width of the narrowest integers among the operators of a quantized file that is not ONNX."""
    return min((int(node.metadata[BITS_KEY]) for node in graph.nodes if BITS_KEY in node.metadata), default=None)


def is_quantized_alone(graph: Graph, other: Graph) -> bool:
    """Say whether only `graph` is quantized. Quantization that both declare earns nothing, however it is spelled."""
    return quantized_nodes(graph) > 0 and quantized_nodes(other) == 0


def precision_rank(graph: Graph) -> tuple[bool, float]:
    """Give a key that sorts graphs from the finest precision to the coarsest."""
    return quantized_nodes(graph) > 0, rounding_step(narrowest_type(graph))


def rounding_nodes(graph: Graph) -> list[Node]:
    """List the nodes that round what they compute from the inputs to float16, in their bodies too."""
    narrow = (FLOAT16, _FLOAT32) if graph.computes_in_float16 else (FLOAT16,)

    def rounds(proto: onnx.NodeProto) -> bool:
        return proto.op_type not in ops.EXACT and any(
            name in graph.dtypes and graph.dtypes[name] in narrow for name in proto.output
        )

    computing = (node for node in graph.nodes if node.outputs[0] in graph.data)
    return [node for node in computing if any(map(rounds, all_nodes([node.proto])))]


def has_float16(graph: Graph) -> bool:
    return kept(graph, "has float16", lambda: bool(rounding_nodes(graph)))


def as_written(graph: Graph, unrounded: Collection[Node] = ()) -> Graph:
    """Make a CPU round each float16 result, but those of the nodes in `unrounded`."""
    if graph.computes_in_float16:
        graph = _through_float16(graph, set(rounding_nodes(graph)).difference(unrounded))
    return _rewritten(graph, set(graph.nodes), set(unrounded))


def _through_float16(graph: Graph, chosen: Collection[Node]) -> Graph:
    """Round these nodes' float32 results to float16 numbers."""
    nodes = []
    for node in graph.nodes:
        results = [name for name in node.outputs if node in chosen and name in graph.dtypes]
        exact = {name: f"{name}~exact" for name in results if graph.dtypes[name] == _FLOAT32}
        nodes.append(node.renamed({}, exact))
        for name, unrounded in exact.items():
            nodes += [Node(_cast(unrounded, f"{name}~half", _HALF)), Node(_cast(f"{name}~half", name, _SINGLE))]
    return graph.rebuilt(nodes)


def kept_in_float32(graph: Graph, results: Collection[str]) -> Graph:
    """Keep these results in float32, and make the nodes that read them take them so."""
    chosen = {graph.producer[name] for name in results if name in graph.producer}
    return _rewritten(graph, chosen.union(readers_of(graph, chosen)), chosen)


def readers_of(graph: Graph, nodes: Iterable[Node]) -> list[Node]:
    """List the nodes that compute with these nodes' results, and those that only pass the results on to them."""
    carried, readers = {name for node in nodes for name in node.outputs}, []
    for node in graph.downstream(list(carried)):
        if not carried.isdisjoint(node.reads):
            readers.append(node)
            if node.op in ops.EXACT:
                carried.update(name for name in node.outputs if graph.dtypes.get(name) == FLOAT16)
    return readers


def _rewritten(graph: Graph, widened: Collection[Node], unrounded: Collection[Node]) -> Graph:
    types = {name: each.dtype for name, each in graph.used_constants.items()} | dict(graph.dtypes)
    for body in (body for node in graph.nodes for proto in all_nodes([node.proto]) for body in bodies(proto)):
        types |= {each.name: dtype for each in body.initializer if (dtype := dtype_of(each.data_type))}
    taken, numbers = {*types, *graph.producer}, count()

    def fresh(name: str) -> str:
        return next(new for number in numbers if (new := f"{name}_float32_{number}") not in taken)

    scope, nodes = _Scope(types, fresh), []
    for node in graph.nodes:
        protos = scope.widened(node.proto, is_rounded=node not in unrounded) if node in widened else [node.proto]
        nodes += [node if proto is node.proto else Node(proto) for proto in protos]
    return graph.rebuilt(nodes)


class _Scope:
    """Rewrites the nodes of one graph or body, in order."""

    def __init__(self, types: dict[str, np.dtype[np.generic]], fresh: Callable[[str], str]) -> None:
        self._types, self._fresh = types, fresh
        self._wide: dict[str, str] = {}
        """For a float16 value, the float32 one that stands for it."""

    def widened(self, original: onnx.NodeProto, *, is_rounded: bool) -> Iterator[onnx.NodeProto]:
        """Yield the nodes that compute this one in float32. One whose types are not all known stays as it is."""
        proto = onnx.NodeProto()
        proto.CopyFrom(original)
        if any(bodies(proto)):
            for body in bodies(proto):
                inner = _Scope(self._types, self._fresh)
                nodes = [each for node in body.node for each in inner.widened(node, is_rounded=is_rounded)]
                copies = onnx.GraphProto(node=nodes).node
                del body.node[:]
                body.node.extend(copies)
            yield proto
            return
        reads_half = any(self._is_half(name) for name in proto.input)
        is_known = all(name in self._types for name in (*proto.input, *proto.output) if name)
        if not is_known or not (reads_half or (proto.op_type == "Cast" and self._is_half(proto.output[0]))):
            yield original
            return
        for place, name in enumerate(proto.input):
            if self._is_half(name):
                if name not in self._wide:
                    self._wide[name] = self._fresh(name)
                    yield _cast(name, self._wide[name], _SINGLE)
                proto.input[place] = self._wide[name]
        for attribute in proto.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i == _HALF:
                attribute.i = _SINGLE
        results = {name: self._fresh(name) for name in proto.output if self._is_half(name)}
        proto.output[:] = [results.get(name, name) for name in proto.output]
        yield proto
        yield from (_cast(wide, name, _HALF) for name, wide in results.items())
        if not is_rounded or proto.op_type in ops.EXACT:
            self._wide |= results

    def _is_half(self, name: str) -> bool:
        return name in self._types and self._types[name] == FLOAT16


def _cast(source: str, target: str, to: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [target], f"{target}_cast", to=to)
