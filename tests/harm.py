"""Whether a copy of a random graph is harmful or healthy, from plain ONNX Runtime and numpy.

Nothing here comes from onnxparity, so that a blind spot of its judge is not one of this measure too.

A copy is *harmful* if it changes over a tenth of an output's clear answers, or if a column of a regressor is off by
more than its own spread, or if a planted fault moves any channel by over 5% of its own spread and ten times the clean
copy's error there. It is *healthy* if nothing was planted, under 1% of each output's clear answers change, and each
channel that matters is within half its ceiling. The ceiling is 5% of the spread for floats, and 50% for a quantized
copy. Many copies are neither.

A *row* is a batch entry, a token or a pixel. A *channel* is a column, or a map's channel. Its *spread* is the
reference's standard deviation over all rows of all samples, and its *error* is a root mean square over the same rows.
A sentinel counts in neither while the copy keeps it. A changed sentinel, a NaN, an infinity or another shape is an
infinite error, and no healthy copy has one.

An answer is *clear* if the reference prefers it two to one:

- a row's class, if it is at least twice as probable as the next;
- a tag's yes or no, if the odds are at least two to one;
- for each vector of an embedding, that its nearest other is nearer than the first one at twice that cosine distance.

A channel *matters* unless it is a class whose probability stays far from any decision (under 1% in every row, on both
sides), or its spread is no more than the reference's own rounding. That rounding is how far the channel moves when each
input moves by one step of float32, and at least one such step of its own. The clean copy's error counts as no less.

A float16 copy runs twice: as a CPU runs it, mostly in float32, and with each node's result rounded to float16. The
worse figure counts, for each channel and for each output's answers.
"""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from random_graphs import SENTINELS, Output, plain_session

# The two definitions above.
HARMFUL_CHANGES, HARMFUL_COLUMN, HARMFUL_FAULT, TIMES_CLEAN = 0.1, 1.0, 0.05, 10
HEALTHY_CHANGES, FLOAT_CEILING, QUANTIZED_CEILING = 0.01, 0.05, 0.5
CLEAR = 2  # nobody would call two to one a near tie
FAR_FROM_DECISION = 0.01  # among 24 classes, the most that a graph has, the winner has over four times this
SAME_SENTINEL = 0.01  # float16 and an 8-bit grid keep a value far closer than this
CLASS_ROLES = ("logits", "probabilities", "tags")


def rounding_each_node(model):
    """A float16 model with float32 inputs and outputs, rewritten to compute in float32 and round every result.

    No float16 node is left, so the runtime has none to widen and no cast of its own to drop.
    """
    model = onnx.shape_inference.infer_shapes(model, strict_mode=True)
    graph, nodes = model.graph, []
    narrow = {value.name for value in graph.value_info if value.type.tensor_type.elem_type == TensorProto.FLOAT16}
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for node in list(graph.node):
        nodes.append(node)
        if node.op_type == "Cast" and node.output[0] in narrow:
            node.op_type = "Identity"
            node.ClearField("attribute")
        for slot, name in enumerate(node.output):
            if name in narrow:
                node.output[slot] = f"{name}.exact"
                nodes.append(helper.make_node("Cast", [f"{name}.exact"], [f"{name}.half"], to=TensorProto.FLOAT16))
                nodes.append(helper.make_node("Cast", [f"{name}.half"], [name], to=TensorProto.FLOAT))
    graph.ClearField("node")
    graph.ClearField("value_info")
    graph.node.extend(nodes)
    return model


def rows_of(model, samples):
    """Each output over all the samples, as a table of rows by channels."""
    session = plain_session(model)
    results = [session.run(None, sample) for sample in samples]
    tables = {}
    for output, arrays in zip(session.get_outputs(), zip(*results, strict=True), strict=True):
        array = np.concatenate(arrays).astype(np.float64)
        array = np.moveaxis(array, 1, -1) if array.ndim == 4 else array
        tables[output.name] = array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1)
    return tables


def channel_spreads(expected):
    return np.ma.masked_array(expected, np.isin(expected, SENTINELS)).std(axis=0).filled(0)


def channel_errors(expected, actual):
    is_sentinel = np.isin(expected, SENTINELS)
    is_kept = np.isclose(actual, expected, SAME_SENTINEL, 0)
    errors = np.where(is_sentinel, np.where(is_kept, 0, np.inf), actual - expected)
    errors[~np.isfinite(actual)] = np.inf
    return np.sqrt((errors**2).sum(axis=0) / np.maximum((~is_sentinel).sum(axis=0), 1))


def probabilities(role, rows):
    if role != "logits":
        return rows
    powers = np.exp(rows - rows.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def unit_vectors(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def changed_classes(role, expected, actual):
    second, first = np.sort(probabilities(role, expected), axis=1)[:, -2:].T
    is_changed = (expected.argmax(axis=1) != actual.argmax(axis=1)) | np.isnan(actual).any(axis=1)
    return is_changed[first >= CLEAR * second]


def changed_tags(expected, actual):
    is_changed = ((expected > 0.5) != (actual > 0.5)) | np.isnan(actual)
    return is_changed[np.maximum(expected, 1 - expected) >= CLEAR * np.minimum(expected, 1 - expected)]


def changed_neighbours(expected, actual):
    before, after = (1 - unit_vectors(rows) @ unit_vectors(rows).T for rows in (expected, actual))
    changes = []
    for row, distances in enumerate(before):
        nearest, *others = (other for other in np.argsort(distances) if other != row)
        far = [other for other in others if distances[other] >= CLEAR * distances[nearest]]
        if far:
            changes.append(not after[row, nearest] < after[row, far[0]])
    return np.array(changes)


def changed_share(role, expected, actual):
    """The share of the clear answers that change. It is 0 for an output that has none."""
    if role in ("logits", "probabilities"):
        changes = changed_classes(role, expected, actual)
    elif role == "tags":
        changes = changed_tags(expected, actual)
    elif role == "embedding":
        changes = changed_neighbours(expected, actual)
    else:
        changes = []
    return float(np.mean(changes)) if len(changes) else 0.0


@dataclass(frozen=True)
class Change:
    """What a copy does to one output. The arrays have an entry for each channel."""

    output: Output
    expected: np.ndarray
    runs: list  # the copy's rows, for each way to run it
    answers: float  # the share of the clear answers that change
    errors: np.ndarray
    spreads: np.ndarray
    rounding: np.ndarray
    matters: np.ndarray

    @property
    def worst(self):
        """The largest error over the spread, among the channels that matter."""
        return float((self.errors[self.matters] / self.spreads[self.matters]).max(initial=0))

    def is_healthy(self, ceiling):
        return self.answers < HEALTHY_CHANGES and self.worst <= ceiling / 2 and np.isfinite(self.errors).all()

    def harm(self, clean=None):
        """Says how the change is harmful, or returns None. `clean` is the change without the planted fault."""
        if self.answers > HARMFUL_CHANGES:
            return f"{self.answers:.0%} of the clear answers of {self.output.name} change"
        if self.output.role == "regressor" and self.worst > HARMFUL_COLUMN:
            return f"a column of {self.output.name} is off by {self.worst:.2g} of its spread"
        if clean:
            least = np.maximum(HARMFUL_FAULT * self.spreads, TIMES_CLEAN * np.maximum(clean.errors, self.rounding))
            for channel in np.flatnonzero(self.errors > least):
                error, spread = self.errors[channel], self.spreads[channel]
                return f"channel {channel} of {self.output.name} moves by {error:.2g}, and its spread is {spread:.2g}"
        return None


class Truth:
    """The reference's outputs on the samples, to hold copies against."""

    def __init__(self, graph, samples, rng):
        self.outputs = [output for output in graph.outputs if output.role != "labels"]  # their scores speak for them
        self.samples, self.expected = samples, rows_of(graph.model, samples)
        nudged = [
            {"x": np.nextafter(each["x"], rng.choice(np.float32([-np.inf, np.inf]), each["x"].shape))}
            for each in samples
        ]
        self.nudged = rows_of(graph.model, nudged)

    def changes(self, model, is_float16):
        """A `Change` for each output, by name. Raises if the full checker or ONNX Runtime rejects the copy."""
        onnx.checker.check_model(model, full_check=True)
        models = [model, rounding_each_node(model)] if is_float16 else [model]
        runs = [rows_of(each, self.samples) for each in models]
        with np.errstate(all="ignore"):  # a ruined copy gives NaN and infinities
            return {each.name: self.change(each, [run[each.name] for run in runs]) for each in self.outputs}

    def change(self, output, runs):
        expected = self.expected[output.name]
        runs = [rows if rows.shape == expected.shape else np.full_like(expected, np.nan) for rows in runs]
        spreads = channel_spreads(expected)
        sizes = np.where(np.isin(expected, SENTINELS), 0, np.abs(expected)).mean(axis=0)
        rounding = np.maximum(channel_errors(expected, self.nudged[output.name]), np.spacing(np.float32(sizes)))
        # A residue is nothing but rounding, which the estimate of it can miss by a little.
        matters = (spreads > rounding) & (output.role != "residue")
        if output.role in CLASS_ROLES:
            highest = probabilities(output.role, np.concatenate([expected, *runs])).max(axis=0)
            matters &= ~(highest < FAR_FROM_DECISION)  # NaN is not far
        answers = max(changed_share(output.role, expected, rows) for rows in runs)
        errors = np.max([channel_errors(expected, rows) for rows in runs], axis=0)
        return Change(output, expected, runs, answers, errors, spreads, rounding, matters)
