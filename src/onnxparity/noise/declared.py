"""The precision that a graph declares, and what the other side must allow it for that."""

from dataclasses import dataclass

import numpy as np

from onnxparity.graph import Graph, ops
from onnxparity.graph.likeness import float_types
from onnxparity.graph.node import BITS_KEY
from onnxparity.tensors.values import DType, rounding_step

FLOAT32_RANK = (False, rounding_step(np.dtype(np.float32)))
"""The `precision_rank` of a graph that is neither quantized nor narrow."""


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


def narrowest_type(graph: Graph) -> DType:
    """Give the coarsest float type that the graph computes in; float32 if it has none."""
    # float8 and float4 are storage for quantized values; nothing computes in them.
    computing = [dtype for dtype in float_types(graph) if dtype.itemsize > 1]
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
