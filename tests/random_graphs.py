"""Small seeded graphs from a wide mix of operators, with ill-conditioned parts, sentinels and several outputs.

A graph is a chain of blocks on an image (N, C, H, W), a sequence (N, T, D), or first one and then the other. Weights
keep values near 1 and many blocks are residual, as in trained models, so that most graphs survive int8.

Up to three heads read the chain. Classifiers, regressors and embeddings are fitted to the graph's inputs, so that their
answers vary as a trained model's do. They have what hides a loss from a careless measure: a large constant level,
columns in different units, and classes that are rare or switched off.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "unit": lambda rng, shape: rng.random(shape),
    "offset": lambda rng, shape: 2 + rng.standard_normal(shape),
}
SENTINELS = (-1e4, -1e4, -1e9, 1e9)  # -1e4 twice, since float16 holds no other
# What users call an output of each role, when they do not call it `y`.
NAMES = {
    "logits": ("logits",),
    "probabilities": ("probabilities", "probs"),
    "tags": ("probabilities", "scores"),
    "labels": ("labels",),
    "regressor": ("prediction", "value"),
    "embedding": ("embedding", "sentence_embedding"),
    "features": ("features", "output"),
    "residue": ("residue",),
}
FITTING_BATCH = 64  # gives a column's level and spread to about a tenth of that spread


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def plain_session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


class Builder:
    """Collects nodes. `g.Relu(x)` adds one and returns its output's name; an operand that is no name is a constant."""

    def __init__(self, rng, shape):
        self.rng, self.shape = rng, shape  # of the chain's current value, without the batch axis
        self.opset = pick(rng, 17, 18, 20)
        self.nodes, self.constants, self.block = [], [], "input"
        self.input_shape, self.distribution = shape, pick(rng, *DISTRIBUTIONS)

    def __getattr__(self, op_type):
        def add(*operands, outputs=1, **attributes):
            name = f"{self.block}/{op_type}_{len(self.nodes)}"
            results = [f"{name}_out{index}" for index in range(outputs)]
            self.nodes.append(helper.make_node(op_type, map(self.named, operands), results, name, **attributes))
            return results if outputs > 1 else results[0]

        return add

    def named(self, operand):
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, f"{self.block}.c{len(self.constants)}"))
        return self.constants[-1].name

    def pick(self, *choices):
        return pick(self.rng, *choices)

    def weights(self, *shape, fan_in):
        return self.rng.standard_normal(shape) / math.sqrt(fan_in)

    def bias(self, *shape):
        return 0.2 * self.rng.standard_normal(shape)

    def gain(self, *shape):
        return self.rng.uniform(0.7, 1.3, shape)

    def reduce(self, kind, x, axes, keepdims=1):
        add = getattr(self, f"Reduce{kind}")
        if self.opset >= 18 or kind == "Sum":
            return add(x, axes, keepdims=keepdims)
        return add(x, axes=axes, keepdims=keepdims)

    def dense(self, x, width, new_width):
        return self.Add(self.MatMul(x, self.weights(width, new_width, fan_in=width)), self.bias(new_width))

    def model(self, batch, outputs):
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, (batch, *self.input_shape))
        graph = helper.make_graph(self.nodes, "random", [x], outputs, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=9)

    def observed(self, value):
        """What a value holds on a batch of typical inputs."""
        model = self.model(FITTING_BATCH, [onnx.ValueInfoProto(name=value)])
        x = DISTRIBUTIONS[self.distribution](self.rng, (FITTING_BATCH, *self.input_shape))
        return plain_session(model).run(None, {"x": x.astype(np.float32)})[0].astype(np.float64)

    def fitted(self, x, spreads, levels):
        """A dense layer on the last axis, whose columns have these standard deviations and means."""
        seen = self.observed(x)
        weights = self.rng.standard_normal((seen.shape[-1], len(spreads)))
        rows = seen.reshape(-1, seen.shape[-1])
        weights *= spreads / np.maximum((rows @ weights).std(axis=0), 1e-3)  # the chain may be nearly constant
        bias = levels - (rows @ weights).mean(axis=0)
        if seen.ndim == 2 and self.pick(True, False):
            return self.Gemm(x, weights.T, bias, transB=1)
        return self.Add(self.MatMul(x, weights), bias)


# Blocks for any rank.


def activation(g, x):
    plain = ["Relu", "Relu", "Tanh", "Sigmoid", "Elu", "Selu", "Softplus", "Softsign", "HardSwish", "HardSigmoid"]
    plain += ["Erf", "Sin", "Abs"] + ["Mish"] * (g.opset >= 18) + ["Gelu"] * (g.opset >= 20)
    if g.rng.random() < 0.65:
        return getattr(g, g.pick(*plain))(x)
    return g.pick(
        lambda: g.LeakyRelu(x, alpha=0.1),
        lambda: g.PRelu(x, [0.25]),
        lambda: g.Clip(x, g.pick(0.0, -1.0), g.pick(2.0, 6.0)),
        lambda: g.Mul(x, g.Sigmoid(x)),
        lambda: g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, math.sqrt(2))), 1.0)), 0.5),
        lambda: g.Max(x, g.Mul(x, 0.2)),
    )()


def affine(g, x):
    return g.Sub(g.Div(x, g.gain(g.shape[-1])), g.bias(g.shape[-1]))


def threshold(g, x):
    """Continuous at 0, and a step at 0.5."""
    return g.Where(g.Greater(x, g.pick(0.0, 0.0, 0.5)), x, g.Mul(x, 0.5))


def halves(g, x):
    first, second = g.Split(x, [g.shape[0] // 2, g.shape[0] - g.shape[0] // 2], axis=1, outputs=2)
    return g.Concat(g.Tanh(second), first, axis=1)


def shift(g, x):
    pads = [0] * (2 * len(g.shape) + 2)
    pads[len(g.shape)] = 1
    return g.Slice(g.Pad(x, pads, mode=g.pick("constant", "reflect", "edge")), [0], [-1], [-1])


def centre(g, x):
    return g.Sub(x, g.Mul(g.reduce(g.pick("Mean", "Max", "Min", "L2", "LogSumExp"), x, [-1]), 0.3))


def cancellation(g, x):
    return g.Sub(g.Add(x, 30.0), 30.0)


def variance(g, x):
    """A normalization by the mean of squares less the square of the mean."""
    mean = g.reduce("Mean", x, [-1])
    spread = g.Sub(g.reduce("Mean", g.Mul(x, x), [-1]), g.Mul(mean, mean))
    return g.Div(g.Sub(x, mean), g.Sqrt(g.Add(spread, g.pick(1e-3, 0.1))))


def reciprocal(g, x):
    floor = g.pick(0.05, 0.5)
    return g.Mul(g.Reciprocal(g.Add(g.Abs(x), floor)), 2 * floor)


def long_sum(g, x):
    terms = g.Mul(g.Unsqueeze(x, [-1]), g.rng.uniform(-1, 3, 256) / 256)
    return g.reduce("Sum", terms, [-1], keepdims=0)


# Blocks for images.


def conv(g, x, channels=None):
    now, kernel = g.shape[0], g.pick(1, 3, 3)
    group, dilation = (1 if channels else g.pick(1, 1, 2, now)), g.pick(1, 1, 2)
    g.shape = (channels or now, *g.shape[1:])
    weights = g.weights(g.shape[0], now // group, kernel, kernel, fan_in=now // group * kernel**2)
    pads = [kernel // 2 * dilation] * 4
    return g.Conv(x, weights, g.bias(g.shape[0]), group=group, pads=pads, dilations=[dilation] * 2)


def batch_norm(g, x):
    channels = g.shape[0]
    return g.BatchNormalization(x, g.gain(channels), g.bias(channels), g.bias(channels), g.gain(channels))


def conv_unit(g, x):
    return activation(g, batch_norm(g, conv(g, x)))


def instance_norm(g, x):
    return g.InstanceNormalization(x, g.gain(g.shape[0]), g.bias(g.shape[0]))


def pool(g, x):
    return g.pick(g.MaxPool, g.AveragePool)(x, kernel_shape=[3, 3], pads=[1] * 4)


def down_and_up(g, x):
    small = g.pick(g.MaxPool, g.AveragePool)(x, kernel_shape=[2, 2], strides=[2, 2])
    if g.pick(True, False):
        return g.Resize(small, "", [1.0, 1.0, 2.0, 2.0], mode=g.pick("nearest", "linear"))
    channels = g.shape[0]
    return g.ConvTranspose(small, g.weights(channels, channels, 2, 2, fan_in=channels), strides=[2, 2])


def excite(g, x):
    channels = g.shape[0]
    return g.Mul(x, g.Sigmoid(g.Conv(g.GlobalAveragePool(x), g.weights(channels, channels, 1, 1, fan_in=channels))))


# Blocks for sequences.


def linear(g, x):
    return g.dense(x, g.shape[1], g.shape[1])


def feed_forward(g, x):
    width = g.shape[1]
    return g.dense(activation(g, g.dense(x, width, 2 * width)), 2 * width, width)


def einsum(g, x):
    length = g.shape[0]
    return g.Einsum(x, g.weights(length, length, fan_in=length), equation="btd,ts->bsd")


def layer_norm(g, x):
    gain, bias = g.gain(g.shape[1]), g.bias(g.shape[1])
    if g.pick(True, False):
        return g.LayerNormalization(x, gain, bias)
    centred = g.Sub(x, g.reduce("Mean", x, [-1]))
    deviation = g.Sqrt(g.Add(g.reduce("Mean", g.Pow(centred, 2.0), [-1]), 1e-5))
    return g.Add(g.Mul(g.Div(centred, deviation), gain), bias)


def lp_norm(g, x):
    return g.Mul(g.LpNormalization(x, axis=-1), math.sqrt(g.shape[1]))


def attention(g, x):
    length, width = g.shape
    query, key, value = (
        g.Transpose(g.Reshape(linear(g, x), [0, length, 2, width // 2]), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    scores, seen, sentinel = g.Div(g.MatMul(query, key), math.sqrt(width)), np.tri(length) > 0, g.pick(-1e4, -1e9)
    masked = g.Where(seen, scores, sentinel) if g.pick(True, False) else g.Add(scores, ~seen * sentinel)
    return g.Reshape(g.Transpose(g.MatMul(g.Softmax(masked, axis=-1), value), perm=[0, 2, 1, 3]), [0, length, width])


def recurrence(g, x):
    width, (add, gates) = g.shape[1], g.pick((g.GRU, 3), (g.LSTM, 4))
    matrices = [g.weights(1, gates * width, width, fan_in=width) for _ in range(2)]
    states = add(g.Transpose(x, perm=[1, 0, 2]), *matrices, g.bias(1, 2 * gates * width), hidden_size=width)
    return g.Mul(g.Transpose(g.Squeeze(states, [1]), perm=[1, 0, 2]), 2.0)


def to_sequence(g, x):
    channels, height, width = g.shape
    g.shape = (height * width // 4, channels)
    patches = g.Conv(x, g.weights(channels, channels, 2, 2, fan_in=4 * channels), strides=[2, 2])
    return g.Transpose(g.Reshape(patches, [0, channels, -1]), perm=[0, 2, 1])


ANY_RANK = (activation, activation, affine, threshold, halves, shift, centre)
ILL_CONDITIONED = (cancellation, variance, reciprocal, long_sum)
BLOCKS = {
    3: (*ANY_RANK, conv, conv, conv_unit, conv_unit, batch_norm, instance_norm, pool, down_and_up, down_and_up, excite),
    2: (*ANY_RANK, linear, feed_forward, feed_forward, einsum, layer_norm, lp_norm, attention, attention, recurrence),
}


# Heads: each returns its outputs, as the value, the shape without the batch axis, and the role.


def class_scores(g, x, classes):
    """Logits that mostly have a clear winner."""
    spreads, levels = np.full(classes, g.pick(2.0, 3.0, 4.0)), np.zeros(classes)
    some = g.rng.permutation(classes) < classes // 3
    kind = g.pick("even", "rare", "rare", "switched off", "masked")
    if kind == "rare":  # such a class wins a few rows in a hundred, or none
        levels[some] = -g.pick(1.0, 2.0, 5.0) * spreads[some]
    if kind == "switched off":
        spreads[some], levels[some] = g.pick(0.0, 1.0), g.pick(-100.0, -1e4)
    scores = g.fitted(x, spreads, levels)
    return g.Where(~some, scores, g.pick(-1e4, -1e4, -1e9)) if kind == "masked" else scores


def classifier(g, x):
    classes = g.pick(4, 10, 16, 24)
    scores = class_scores(g, g.Flatten(x), classes)
    scores, role = g.pick(
        lambda: (scores, "logits"),
        lambda: (scores, "logits"),
        lambda: (g.Add(scores, g.pick(100.0, 1000.0, 8000.0)), "logits"),
        lambda: (g.LogSoftmax(scores), "logits"),
        lambda: (g.Softmax(scores), "probabilities"),
        lambda: (g.Softmax(scores), "probabilities"),
        lambda: (g.Sigmoid(scores), "tags"),
    )()
    labels = [(g.ArgMax(scores, axis=1, keepdims=0), (), "labels")] if g.rng.random() < 0.2 else []
    return [(scores, (classes,), role), *labels]


def segmenter(g, x):
    """A class for each pixel or token."""
    classes = g.pick(3, 6)
    if len(g.shape) == 2:
        return [(class_scores(g, x, classes), (g.shape[0], classes), "logits")]
    scores = class_scores(g, g.Transpose(x, perm=[0, 2, 3, 1]), classes)
    return [(g.Transpose(scores, perm=[0, 3, 1, 2]), (classes, *g.shape[1:]), "logits")]


def regressor(g, x):
    """Columns such as a price, a rate and a count. The units are in the weights, or are applied afterwards."""
    columns, ratio = g.pick(1, 2, 3, 3, 5), g.pick(1, 10, 100, 1000, 10_000)
    spreads = g.pick(0.01, 0.1, 1.0) * g.rng.permutation(np.geomspace(1, ratio, columns))
    levels = spreads * g.rng.choice([0, 0, 3, 3, 30, 1000, 10_000], columns)
    if g.pick(True, False):
        return [(g.fitted(g.Flatten(x), spreads, levels), (columns,), "regressor")]
    standard = g.fitted(g.Flatten(x), np.ones(columns), np.zeros(columns))
    return [(g.Add(g.Mul(standard, spreads), levels), (columns,), "regressor")]


def embedding(g, x):
    width = g.pick(24, 32, 64)
    spreads, levels = np.ones(width), g.pick(0, 0, 1, 10) * g.rng.standard_normal(width)
    if g.rng.random() < 0.4:  # as in transformers, which keep a few dimensions huge and nearly constant
        spreads[:2], levels[:2] = g.pick(0.0, 1.0), g.pick(30.0, 300.0, 1000.0)
    vectors = g.fitted(g.Flatten(x), spreads, levels)
    return [(g.pick(g.Identity, g.LpNormalization)(vectors), (width,), "embedding")]


def features(g, x):
    y = g.pick(g.Identity, g.Tanh)(x)
    return [(g.Add(y, g.pick(30.0, 1000.0)) if g.rng.random() < 0.3 else y, g.shape, "features")]


def pooled(g, x):
    axes, channels = ([2, 3], g.shape[0]) if len(g.shape) == 3 else ([1], g.shape[1])
    return [(g.reduce(g.pick("Mean", "Max", "Sum"), x, axes, keepdims=0), (channels,), "features")]


def score(g, x):
    return [(g.reduce("Mean", g.Abs(g.Flatten(x)), [1]), (1,), "regressor")]


def masked(g, x):
    keep = np.arange(g.shape[-1]) < g.shape[-1] - 2 if g.rng.random() < 0.8 else g.Greater(x, -1.0)
    return [(g.Where(keep, x, g.pick(*SENTINELS)), g.shape, "features")]


def residue(g, x):
    """Zero but for rounding."""
    centred = g.Sub(x, g.reduce("Mean", x, [-1]))
    return [(g.reduce("Mean", centred, [-1], keepdims=0), g.shape[:-1], "residue")]


FIRST_HEADS = (*[classifier] * 5, *[regressor] * 2, *[embedding] * 2, segmenter, features, pooled, masked)
OTHER_HEADS = (*[regressor] * 4, *[embedding] * 2, features, pooled, score, masked, residue)


@dataclass(frozen=True)
class Output:
    name: str
    role: str  # a key of NAMES
    head: str  # the names of its head's nodes start with this

    @property
    def is_bare(self):
        return self.name not in NAMES[self.role]


@dataclass(frozen=True)
class RandomGraph:
    model: onnx.ModelProto
    shape: tuple  # of the input, where a dynamic batch axis is a name
    distribution: str
    outputs: tuple

    def samples(self, rng, entries):
        """Samples whose batches hold at least so many entries in all."""
        samples = []
        while sum(len(sample["x"]) for sample in samples) < entries:
            shape = [int(rng.integers(8, 33)) if isinstance(size, str) else size for size in self.shape]
            samples.append({"x": DISTRIBUTIONS[self.distribution](rng, shape).astype(np.float32)})
        return samples


def chain(g):
    """Adds the blocks, and returns the value after each, with its shape."""
    rng, is_image = g.rng, len(g.shape) == 3
    count, residual_share, ill_share = rng.integers(3, 11), g.pick(0.3, 0.7, 0.9), g.pick(0, 0.1, 0.2)
    turn = rng.integers(2, 2 * count) if is_image else None
    x = conv(g, "x", g.pick(4, 8)) if is_image and g.pick(True, g.shape[0] % 2) else "x"
    values = []
    for index in range(count):
        choices = ILL_CONDITIONED if rng.random() < ill_share else BLOCKS[len(g.shape)]
        block = to_sequence if index == turn else g.pick(*choices)
        g.block = f"{block.__name__}{index}"
        y = block(g, x)
        x = g.Add(x, g.Mul(y, g.pick(0.2, 0.4))) if index != turn and rng.random() < residual_share else y
        values.append((x, g.shape))
    return values


def heads(g, values):
    """Adds the heads, and returns each output with its value and its shape."""
    chosen = [g.pick(*FIRST_HEADS), *(g.pick(*OTHER_HEADS) for _ in range(g.pick(0, 0, 1, 1, 1, 2)))]
    found = []
    for index, head in enumerate(dict.fromkeys(chosen)):
        g.block = f"head{index}"
        x, g.shape = g.pick(*values[len(values) // 2 :]) if index else values[-1]
        for value, shape, role in head(g, x):
            name = g.pick(*NAMES[role])
            if g.rng.random() < 0.3 or any(name == output.name for output, _, _ in found):
                name = f"y{len(found) or ''}"
            found.append((Output(name, role, g.block), value, shape))
    return found


def random_graph(seed):
    rng = np.random.default_rng(seed)
    image = (pick(rng, 3, 4), pick(rng, 4, 6), pick(rng, 6, 8))
    shape = pick(rng, image, (pick(rng, 4, 6, 8), pick(rng, 8, 16)))
    # Small batches are rare, since they take many samples to give enough rows.
    batch, g = pick(rng, *["batch"] * 6, *[16] * 4, 4, 1), Builder(rng, shape)
    found = heads(g, chain(g))
    names = {value: output.name for output, value, _ in found}
    for node in g.nodes:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    declared = [
        helper.make_tensor_value_info(
            output.name, TensorProto.INT64 if output.role == "labels" else TensorProto.FLOAT, (batch, *dims)
        )
        for output, _, dims in found
    ]
    outputs = tuple(output for output, _, _ in found)
    return RandomGraph(g.model(batch, declared), (batch, *shape), g.distribution, outputs)
