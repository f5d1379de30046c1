"""The keys and categories that a graph looks its inputs up in, column by column."""

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnxparity.graph import ops
from onnxparity.graph.constant import LARGE_BYTES
from onnxparity.graph.load import graph_from
from onnxparity.graph.model import Graph, dtype_of
from onnxparity.graph.node import Node, all_nodes, bodies
from onnxparity.graph.trees import thresholds_of
from onnxparity.scenarios.calibrated import fixed_value
from onnxparity.tensors.values import Array, DType, is_float, is_integer, is_text

Key = str | int | float
Columns = tuple[int, ...] | None
"""Places on an input's last axis; None for all of it."""

_LOOKUPS = ops.names("CategoryMapper DictVectorizer Equal LabelEncoder OneHotEncoder TfIdfVectorizer")
_PASSING = ops.REARRANGING | ops.names("ArrayFeatureExtractor Cast CastLike StringNormalizer Tokenizer")


@dataclass
class Keys:
    """What the sides list for some columns of one input."""

    sides: dict[int, dict[Key, set[str]]] = field(default_factory=dict)
    """For each side that lists any, its keys and what it maps each to."""
    closed: bool = False
    """Whether other values are the exception, as for an encoder. Equal picks out a few, such as a padding token."""

    def shared(self) -> list[Key]:
        first, *others = self.sides.values()
        return [key for key in first if all(key in other for other in others)]

    def differing(self) -> list[list[Key]]:
        """List the keys that only the first side has, that only the second has, and that they map differently."""
        if len(self.sides) != 2:
            return [[], [], []]
        one, other = self.sides.values()
        changed = [key for key in one if key in other and one[key] != other[key]]
        return [[key for key in one if key not in other], [key for key in other if key not in one], changed]

    def union(self) -> list[Key]:
        return list({key: None for listed in self.sides.values() for key in listed})


def placed(array: Array, columns: Columns, keys: list[Key], where: Array | bool = True) -> Array:
    """Give a copy of the array whose columns hold the keys in their order, over and over."""
    chosen = np.zeros(array.shape, bool)
    chosen[... if columns is None else (..., list(columns))] = True
    chosen &= where
    result = array.astype(object if is_text(array.dtype) else array.dtype)
    if keys:
        result[chosen] = np.resize(np.array(keys, result.dtype), int(chosen.sum()))
    return result


def every_other(shape: tuple[int, ...], columns: Columns) -> Array:
    """Mark every other place in the columns, from the first: where to put keys that stand among other values."""
    counted = shape if columns is None else (*shape[:-1], 1)
    return np.broadcast_to(np.arange(math.prod(counted)).reshape(counted) % 2 == 0, shape)


def drawn(keys: list[Key], count: int, rng: np.random.Generator) -> list[Key]:
    """Draw `count` keys at random, with none twice before each has come once."""
    order = np.concatenate([rng.permutation(len(keys)), rng.integers(0, len(keys), count)]) if keys else ()
    return [keys[index] for index in order[:count]]


@dataclass(frozen=True)
class _Origins:
    """For a value, the numbers of the input columns that it holds."""

    numbers: Array
    rank: int | None
    """None once it is not known which column lies where on the last axis."""


def listed_keys(graph: Graph, names: Mapping[str, str]) -> Iterator[tuple[str, Columns, dict[Key, str], bool]]:
    """Yield, for each lookup, the input, its columns, what each key maps to, and whether the list is closed."""
    if not any(node.op_type in _LOOKUPS for node in all_nodes(node.proto for node in graph.nodes)):
        return
    origins, spans = _numbered_columns(graph, names)
    for node, owner, read in _readers(graph, origins, _LOOKUPS):
        numbers = np.concatenate([each.numbers for each in read])
        pairs = [(key, repr(meaning)) for key, meaning in _listed(owner, node)]
        for name, span in spans.items():
            columns = tuple(sorted({number - span.start for number in numbers.tolist() if number in span}))
            if columns and (dtype := _key_type(graph, names[name])):
                typed = {key: meaning for listed, meaning in pairs if (key := _as_type(listed, dtype)) is not None}
                if typed:
                    yield name, None if len(columns) == len(span) else columns, typed, node.op != "Equal"


def listed_thresholds(graph: Graph, names: Mapping[str, str]) -> Iterator[tuple[str, int, Array]]:
    """Yield each input and column that an ensemble of trees reads as it is, with the thresholds of its splits."""
    origins, spans = _numbered_columns(graph, names)
    for node, _, (read,) in _readers(graph, origins, ops.TREES):
        if read.rank and "nodes_modes" in node.attributes:
            listed, thresholds = node.attributes, thresholds_of(node)
            is_split = (np.array(listed["nodes_modes"]) != b"LEAF") & np.isfinite(thresholds)
            numbers = np.where(is_split, np.take(read.numbers, listed["nodes_featureids"], mode="clip"), -1)
            for name, span in spans.items():
                for number in np.intersect1d(numbers, span).tolist():
                    yield name, number - span.start, thresholds[numbers == number]


def _numbered_columns(graph: Graph, names: Mapping[str, str]) -> tuple[dict[str, _Origins], dict[str, range]]:
    """Number the columns of all inputs through. Gives the origins by the graph's names, and the spans by the pair's."""
    origins, spans, start = {}, {}, 0
    for name, own in names.items():
        shape = graph.spec(own).shape
        width = shape[-1] if shape and isinstance(shape[-1], int) else None
        spans[name] = range(start, start := start + (width or 1))
        origins[own] = _Origins(np.array(spans[name]), len(shape) if shape and width else None)
    return origins, spans


def _readers(
    graph: Graph, outer: dict[str, _Origins], kinds: Container[str]
) -> Iterator[tuple[Node, Graph, list[_Origins]]]:
    """Yield the nodes of these kinds that read columns of an input, each with its graph and what it reads."""
    origins = dict(outer)
    for node in graph.nodes:
        if origins.keys().isdisjoint(node.reads):
            continue
        for body in bodies(node.proto):
            yield from _readers(graph_from(body, graph), origins, kinds)
        data = node.inputs if node.op in ("Concat", "Equal") else node.inputs[1:] if node.op == "Where" else None
        if not (read := [origins[name] for name in data or node.inputs[:1] if name in origins]):
            continue
        numbers = np.concatenate([each.numbers for each in read])
        if node.op in kinds:
            yield node, graph, read
        elif node.op in _PASSING:
            results = [_Origins(np.unique(numbers), None)] * len(node.outputs)
            # Indices or axes that are computed, or out of range, leave only which columns there may be.
            with suppress(LookupError, ValueError, TypeError):
                if (rank := read[0].rank) and all(each.rank == rank for each in read):
                    results = _moved(graph, node, numbers, rank, len(read)) or results
            origins |= dict(zip(node.outputs, results, strict=False))


def _moved(graph: Graph, node: Node, numbers: Array, rank: int, operands: int) -> list[_Origins] | None:
    """Work out where the columns go through a node of the kinds that converters take a table apart with."""

    def argument(slot: int, attribute: str, default: Any = None) -> Any:
        is_input = slot < len(node.inputs) and node.inputs[slot]
        return graph.constants[node.inputs[slot]].array() if is_input else node.attributes.get(attribute, default)

    is_last = node.attributes.get("axis", 0) in (-1, rank - 1)
    joins_columns = node.op == "Concat" and is_last and operands == len(node.inputs)
    if joins_columns or node.op in ("Cast", "CastLike", "Identity"):
        return [_Origins(numbers, rank)]
    if node.op == "ArrayFeatureExtractor":
        return [_Origins(numbers[argument(1, "").ravel()], max(rank, 2))]
    if node.op == "Gather" and is_last:
        indices = argument(1, "")
        return [_Origins(numbers[indices.ravel()], rank if indices.ndim == 1 else None)]
    if node.op == "Split" and is_last:
        sizes = argument(1, "split", [math.ceil(len(numbers) / len(node.outputs))] * len(node.outputs))
        return [_Origins(part, rank) for part in np.split(numbers, np.cumsum(sizes)[:-1])]
    if node.op == "Slice":
        starts = argument(1, "starts")
        axes, steps = argument(3, "axes", range(len(starts))), argument(4, "", [1] * len(starts))
        for axis, *bounds in zip(axes, starts, argument(2, "ends"), steps, strict=True):
            numbers = numbers[slice(*bounds)] if axis in (-1, rank - 1) else numbers
        return [_Origins(numbers, rank)]
    return None


def _listed(graph: Graph, node: Node) -> Iterator[tuple[Any, object]]:
    """Yield each key that a lookup node lists, with what the node makes of it."""

    def attribute(*prefixes: str) -> list[Any]:
        value: Any = next((value for name, value in node.attributes.items() if name.startswith(prefixes)), [])
        items = numpy_helper.to_array(value).ravel().tolist() if isinstance(value, onnx.TensorProto) else value
        return [item.decode(errors="replace") if isinstance(item, bytes) else item for item in items]

    if node.op == "Equal":
        for name in node.inputs:
            if (values := fixed_value(graph, name)) is not None and values.nbytes < LARGE_BYTES:
                yield from ((key, place) for place, key in enumerate(values.ravel().tolist()))
    elif node.op == "CategoryMapper":
        pairs = zip(attribute("cats_strings"), attribute("cats_int64s"), strict=False)
        yield from (pair[::-1] if is_integer(graph.dtypes.get(node.inputs[0])) else pair for pair in pairs)
    elif node.op == "TfIdfVectorizer":
        pool = attribute("pool_")
        grams = [
            pool[first : first + length]
            for length, (start, end) in enumerate(pairwise([*attribute("ngram_counts"), len(pool)]), 1)
            for first in range(start, end, length)
        ]
        weights, uses = dict(enumerate(attribute("weights"))), defaultdict(list)
        for gram, index in zip(grams, attribute("ngram_indexes"), strict=False):
            for token in gram:
                uses[token].append((gram, index, weights.get(index)))
        yield from uses.items()
    elif keys := attribute("keys_"):
        yield from zip(keys, attribute("values_"), strict=False)
    else:
        categories = attribute("cats_", "classes_", "string_vocabulary", "int64_vocabulary")
        yield from ((key, place) for place, key in enumerate(categories))


def _key_type(graph: Graph, name: str) -> DType | None:
    spec = graph.spec(name)
    if spec.kind == "map":
        declared = graph.declared[name].map_type
        holds_floats = is_float(dtype_of(declared.value_type.tensor_type.elem_type))
        return dtype_of(declared.key_type) if holds_floats else None
    return spec.dtype if spec.kind == "tensor" else None


def _as_type(key: Any, dtype: DType) -> Key | None:
    """Convert a key to what the input would hold before any Cast; None if it cannot hold it."""
    if is_text(dtype):
        return str(key)
    with suppress(ValueError, OverflowError, TypeError):
        if is_float(dtype) and math.isfinite(float(key)):
            return float(key)
        if dtype.kind in "iu" and float(int(key)) == float(key):
            return int(key) if np.iinfo(dtype).min <= int(key) <= np.iinfo(dtype).max else None
    return None
