"""What a graph does with its inputs, which decides the values that make sense for them.

It may quantize them to a fixed range, look them up among keys, index a table with them, or compare them.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper

from onnxparity import policy
from onnxparity.graph import Constant, Graph, Node, ops
from onnxparity.graph.likeness import origin
from onnxparity.graph.load import graph_from
from onnxparity.graph.model import LARGE_BYTES, all_nodes, bodies, dtype_of
from onnxparity.graph.quantization import grids
from onnxparity.graph.trees import thresholds_of
from onnxparity.tensors.values import Array, DType, Values, is_float, is_integer, is_text, precise

_DEVIATIONS = 4
"""The largest of 10,000 to 100,000 normal values, which is what calibration sees, lies about this far out."""
_PIXEL_SLACK = 0.05
"""Of the range. Calibration images need not hold pure black and white."""
_FAR_OFF = 100
"""A ratio of widths counts as no more than this, so that one range that a mask has set does not decide."""
Key = str | int | float
Columns = tuple[int, ...] | None
"""Places on an input's last axis; None for all of it."""

_LOOKUPS = ops.names("CategoryMapper DictVectorizer Equal LabelEncoder OneHotEncoder TfIdfVectorizer")
_PASSING = ops.REARRANGING | ops.names("ArrayFeatureExtractor Cast CastLike StringNormalizer Tokenizer")


@dataclass(frozen=True)
class CalibratedRange:
    """The range that a quantizer holds, in the input's own units.

    The arrays have one shape, as for a mean and a deviation for each channel.
    """

    low: Array
    high: Array
    centre: Array
    """What the quantizer sees as zero."""

    @classmethod
    def between(cls, one: Array, other: Array, centre: Array) -> "CalibratedRange":
        return cls(*np.broadcast_arrays(np.minimum(one, other), np.maximum(one, other), centre))

    def common(self) -> "CalibratedRange":
        """Give one range that suits every element or, where none does, the median one."""
        low, high = self.low.max(), self.high.min()
        if low >= high:
            low, high = np.median(self.low), np.median(self.high)
        return self.between(low, high, np.clip(self.centre.mean(), low, high))

    def fitted(self, shape: tuple[int, ...]) -> "CalibratedRange":
        """Give a range that broadcasts to `shape`: this one, or else the common one."""
        sizes = zip(self.low.shape[::-1], shape[::-1], strict=False)
        return self if self.low.ndim <= len(shape) and all(own in (1, size) for own, size in sizes) else self.common()

    def narrowed_by(self, other: "CalibratedRange") -> "CalibratedRange":
        """Give the overlap of two ranges; this one, if they have none."""
        other = other.fitted(self.low.shape) if self.low.ndim else other
        low, high = np.maximum(self.low, other.low), np.minimum(self.high, other.high)
        return self.between(low, high, np.clip(self.centre, low, high)) if (low < high).all() else self

    def clip(self, array: Array, *, whole: bool = False) -> Array:
        fitted = self.fitted(array.shape)
        if whole:
            return np.asarray(np.clip(np.rint(precise(array)), np.ceil(fitted.low), np.floor(fitted.high)))
        return np.asarray(np.clip(precise(array), fitted.low, fitted.high))

    def share_outside(self, array: Array) -> float:
        return float(np.mean(self.clip(array) != precise(array)))

    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        """Draw values like calibration data: evenly spread for pixels, and otherwise normal.

        Evenly spread values of other data would clip inside the model.
        """
        fitted = self.fitted(shape)
        low, high, centre = fitted.low, fitted.high, fitted.centre
        if any((np.maximum(np.abs(low), np.abs(high - white)) <= _PIXEL_SLACK * white).all() for white in (1, 255)):
            return np.asarray(rng.uniform(low, high, shape))
        offset = rng.standard_normal(shape) * np.maximum(high - centre, centre - low) / _DEVIATIONS
        # Mirrored, so that a range with one short side gives half a bell and no heap at its end.
        is_inside = (low <= centre + offset) & (centre + offset <= high)
        return self.clip(np.asarray(centre + np.where(is_inside, offset, -offset)))


def calibrated_ranges(graph: Graph, name: str) -> Iterator[CalibratedRange]:
    """Yield a range for each quantizer that reads the value: as it is, rearranged, cast, shifted or scaled."""
    seen = {name}
    waiting: list[tuple[str, tuple[tuple[Node, int], ...]]] = [(name, ())]
    while waiting:
        value, way = waiting.pop()
        for node in graph.readers.get(value, ()):
            inner = [each for body in bodies(node.proto) for each in calibrated_ranges(graph_from(body, graph), value)]
            slot = node.inputs.index(value) if value in node.inputs else -1
            if node.op == "QuantizeLinear" and slot == 0 and (held := _held_by(graph, node)):
                inner.append(held)
            elif _passes_on(graph, node, slot):
                waiting += [(output, (*way, (node, slot))) for output in node.outputs if output not in seen]
                seen.update(node.outputs)
            for found in inner:
                for step in reversed(way):
                    found = _before(graph, *step, found)
                yield found


def misfit(graph: Graph, values: Values) -> float:
    """Measure how unlike calibration a run was, by how the width of each range compares with that of its values."""
    costs = []
    for grid in (grid for grid in grids(graph, values) if grid.is_calibrated and grid.step > 0):
        seen = values[grid.tensor]
        # A range that starts at zero may stand for a Relu. It then cuts values off on any input, at the same cost.
        width = max(float(seen.max()), 0) - (min(float(seen.min()), 0) if grid.low < 0 else 0)
        ratio = np.clip(np.nan_to_num(width / (grid.high - grid.low)), 1 / _FAR_OFF, _FAR_OFF)
        is_cut = np.mean(seen < grid.low - grid.step) > policy.RANGE_TAIL
        costs.append(abs(np.log(ratio)) + np.log(_FAR_OFF) * is_cut)
    return float(np.mean(costs)) if costs else 0.0


def fixed_value(graph: Graph, name: str) -> Array | None:
    """Give a constant's values, also where it is read through a Cast."""
    constant = graph.constants.get(origin(graph, name)[0])
    try:
        return constant.array() if constant and constant.size else None
    except ValueError:  # the data does not fill its shape, as the checker or the runtime will say
        return None


def _held_by(graph: Graph, node: Node) -> CalibratedRange | None:
    scale_name, zero_name, *_ = (*node.inputs[1:], "", "")
    unsaid = np.zeros((), dtype_of(node.attributes.get("output_dtype", 0)) or np.uint8)
    scale, zero = fixed_value(graph, scale_name), fixed_value(graph, zero_name) if zero_name else unsaid
    if scale is None or zero is None or zero.size not in (1, scale.size):
        return None
    if not (is_float(scale.dtype) and (is_float(zero.dtype) or is_integer(zero.dtype))):
        return None
    grid = ml_dtypes.finfo(zero.dtype) if is_float(zero.dtype) else ml_dtypes.iinfo(zero.dtype)
    low, high = ((float(end) - precise(zero).ravel()) * precise(scale).ravel() for end in (grid.min, grid.max))
    return CalibratedRange.between(low, high, np.zeros(())).common() if np.isfinite([low, high]).all() else None


def _passes_on(graph: Graph, node: Node, slot: int) -> bool:
    if node.op in ("Add", "Sub", "Mul", "Div"):
        if len(node.inputs) != 2 or (node.op, slot) == ("Div", 1):
            return False
        operand = fixed_value(graph, node.inputs[1 - slot])
        if operand is None or not np.isfinite(precise(operand)).all():
            return False
        return node.op in ("Add", "Sub") or bool(precise(operand).all())
    if node.op in ("Concat", "Where"):
        return node.op == "Concat" or slot > 0
    return slot == 0 and (node.op in ops.REARRANGING or node.op in ("Cast", "CastLike"))


def _before(graph: Graph, node: Node, slot: int, after: CalibratedRange) -> CalibratedRange:
    """Work out the range of what the node reads from the range of what it makes."""
    if node.op in ("Cast", "CastLike", "Identity"):
        return after
    if node.op in ops.REARRANGING or (operand := fixed_value(graph, node.inputs[1 - slot])) is None:
        return after.common()
    after = after.fitted(operand.shape) if operand.size > 1 and after.low.ndim else after
    undo = {"Add": np.subtract, "Sub": np.add, "Mul": np.divide, "Div": np.multiply}[node.op]
    sign = -1 if (node.op, slot) == ("Sub", 1) else 1
    return after.between(*(undo(sign * each, precise(operand)) for each in (after.low, after.high, after.centre)))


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


@dataclass
class Roles:
    """What the sides' graphs tell about the values that each input may take."""

    index_limits: dict[str, int] = field(default_factory=dict)
    """For an input that indexes a table, the number of rows that it may reach."""
    channels: dict[str, int] = field(default_factory=dict)
    """For an input that a Conv reads, the channels that its weights expect."""

    tables: dict[str, list[Constant]] = field(default_factory=dict)
    """For an input that looks up rows, the tables of both sides."""
    has_branches: bool = False
    calibrated: dict[str, CalibratedRange] = field(default_factory=dict)
    """For an input that is quantized with a fixed scale, the range that all its quantizers hold."""
    keys: dict[str, dict[Columns, Keys]] = field(default_factory=dict)
    """For an input that is looked up among keys or categories, those of both sides."""
    thresholds: dict[str, dict[int, Array]] = field(default_factory=dict)
    """For an input that trees read as it is, the thresholds of each column."""
    head_size: int | None = None
    """That of a GroupQueryAttention, whose cache may not declare it."""
    graphs: int = 0
    """How many graphs were learned from."""

    def learn(self, graph: Graph, names: dict[str, str], *, thresholds: bool = False) -> None:
        """Add what one graph does with its inputs. `names` maps the names used here to the graph's own."""
        self.has_branches |= any(node.op == "If" for node in graph.nodes)
        attention = next((node for node in graph.nodes if node.op == "GroupQueryAttention"), None)
        self.head_size = self.head_size or (_head_size(graph, attention) if attention else None)
        for name, columns, listed, closed in listed_keys(graph, names):
            keys = self.keys.setdefault(name, {}).setdefault(columns, Keys())
            keys.closed |= closed
            for key, meaning in listed.items():
                keys.sides.setdefault(self.graphs, {}).setdefault(key, set()).add(meaning)
        self.graphs += 1
        for name, column, found_there in listed_thresholds(graph, names) if thresholds else ():
            self.thresholds.setdefault(name, {})[column] = found_there
        for name, own in names.items():
            for found in calibrated_ranges(graph, own):
                self.calibrated[name] = self.calibrated.get(name, found).narrowed_by(found)
            for node, slot, owner in _uses(graph, own):
                if node.op == "Conv" and slot == 0 and (weights := _shape_of(owner, node.inputs[1])):
                    self.channels[name] = weights[1] * node.attributes.get("group", 1)
                elif limit := _rows_indexed(owner, node, slot):
                    self.index_limits[name] = min(limit, self.index_limits.get(name, limit))
                    if node.op == "Gather" and node.inputs[0] in owner.constants and not node.attributes.get("axis"):
                        self.tables.setdefault(name, []).append(owner.constants[node.inputs[0]])

    def changed_rows(self, name: str) -> Array:
        """Find the rows in which the sides' tables differ. Random indices would miss a few among thousands."""
        tables = self.tables.get(name, [])
        if len(tables) != 2 or (tables[0].shape, tables[0].dtype) != (tables[1].shape, tables[1].dtype):
            return np.empty(0, np.int64)
        differs = tables[0].array() != tables[1].array()
        return np.flatnonzero(differs.reshape(len(differs), -1).any(axis=1))


def _head_size(graph: Graph, attention: Node) -> int | None:
    """Divide the width of the layer that makes the queries, perhaps with the keys and values, among the heads."""

    def product_behind(name: str) -> Node | None:
        nodes = reversed(graph.cut([name]).nodes) if name else ()
        return next((node for node in nodes if ops.CODED.get(node.op, node.op) == "MatMul"), None)

    queries, keys = map(product_behind, attention.inputs[:2])
    if not (queries and (shape := _shape_of(graph, queries.inputs[1]))):
        return None
    heads = attention.attributes["num_heads"] + 2 * attention.attributes["kv_num_heads"] * (keys in (None, queries))
    return queries.attributes.get("N", shape[-1]) // heads


def _uses(graph: Graph, name: str) -> Iterator[tuple[Node, int, Graph]]:
    """Yield the nodes that read an input's elements, even rearranged or cast, each with its slot and its graph."""
    copies, waiting = {name}, [name]
    while waiting:
        value = waiting.pop()
        for node in graph.readers.get(value, ()):
            for body in bodies(node.proto):
                yield from _uses(graph_from(body, graph), value)
            for slot in (slot for slot, read in enumerate(node.inputs) if read == value):
                yield node, slot, graph
                moves = node.op in ops.REARRANGING and (slot == 0 or node.op in ("Concat", "Where"))
                if moves or node.op == "Cast":
                    waiting += set(node.outputs) - copies
                    copies.update(node.outputs)


def _rows_indexed(graph: Graph, node: Node, slot: int) -> int | None:
    if node.op == "EmbedLayerNormalization" and slot < 2:
        table, axis = node.inputs[2 + 2 * slot], 0
    elif node.op in ("Gather", "GatherElements", "GatherBlockQuantized", "ScatterElements") and slot == 1:
        table, axis = node.inputs[0], node.attributes.get("axis", 0)
    else:
        return None
    shape = _shape_of(graph, table)
    return shape[axis] if shape and -len(shape) <= axis < len(shape) else None


def _shape_of(graph: Graph, name: str) -> tuple[int, ...] | None:
    while (node := graph.producer.get(name)) and node.op in ("Cast", "Identity", "DequantizeLinear"):
        name = node.inputs[0]
    if name in graph.constants:
        return graph.constants[name].shape
    declared = graph.spec(name).shape
    return tuple(dim if isinstance(dim, int) else 0 for dim in declared) if declared else None
