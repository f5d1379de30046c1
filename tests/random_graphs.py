"""Small seeded graphs from a wide mix of operators, with ill-conditioned parts, sentinels and several outputs.

A graph is a chain of blocks on an image (N, C, H, W), a sequence (N, T, D), or first one and then the other. Weights
keep values near 1 and many blocks are residual, as in trained models, so that most graphs survive int8.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "unit": lambda rng, shape: rng.random(shape),
    "offset": lambda rng, shape: 2 + rng.standard_normal(shape),
}
# The names of the outputs that are not ordinary floats.
ZERO, LABELS = "residue", "labels"
SENTINELS = (-1e4, -1e4, -1e9, 1e9)  # -1e4 twice, since no other has a clean copy in float16


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


class Builder:
    """Collects nodes. `g.Relu(x)` adds one and returns its output's name; an operand that is no name is a constant."""

    def __init__(self, rng, shape):
        self.rng, self.shape = rng, shape  # of the chain's current value, without the batch axis
        self.opset = pick(rng, 17, 18, 20)
        self.nodes, self.constants, self.block = [], [], "input"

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


# Heads: each returns its outputs, as the value, the shape without the batch axis, and a name if it must have one.


def features(g, x):
    return [(g.pick(g.Identity, g.Tanh)(x), g.shape, None)]


def logits(g, x):
    size, classes = math.prod(g.shape), g.pick(10, 16)
    scores = g.Gemm(g.Flatten(x), g.weights(classes, size, fan_in=size), g.bias(classes), transB=1)
    scores = g.pick(g.Identity, g.Identity, g.Softmax, g.LogSoftmax, g.Sigmoid)(scores)
    labels = [(g.ArgMax(scores, axis=1, keepdims=0), (), LABELS)] if g.rng.random() < 0.3 else []
    return [(scores, (classes,), None), *labels]


def pooled(g, x):
    return [(g.reduce(g.pick("Mean", "Max", "Sum"), x, [1], keepdims=0), g.shape[1:], None)]


def score(g, x):
    return [(g.reduce("Mean", g.Abs(g.Flatten(x)), [1]), (1,), None)]


def masked(g, x):
    keep = np.arange(g.shape[-1]) < g.shape[-1] - 2 if g.rng.random() < 0.8 else g.Greater(x, -1.0)
    return [(g.Where(keep, x, g.pick(*SENTINELS)), g.shape, None)]


def residue(g, x):
    """Zero but for rounding."""
    centred = g.Sub(x, g.reduce("Mean", x, [-1]))
    return [(g.reduce("Mean", centred, [-1], keepdims=0), g.shape[:-1], ZERO)]


@dataclass(frozen=True)
class RandomGraph:
    model: onnx.ModelProto
    shape: tuple  # of the input, where a dynamic batch axis is a name
    distribution: str

    def sample(self, rng):
        shape = [int(rng.integers(1, 4)) if isinstance(size, str) else size for size in self.shape]
        return {"x": DISTRIBUTIONS[self.distribution](rng, shape).astype(np.float32)}


def chain(g):
    """Adds the blocks, and returns the value after each, with its shape."""
    rng, is_image = g.rng, len(g.shape) == 3
    count, residual_share, ill_share = rng.integers(6, 21), g.pick(0.3, 0.7, 0.9), g.pick(0, 0.1, 0.2)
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


def random_graph(seed):
    rng = np.random.default_rng(seed)
    image = (pick(rng, 3, 4), pick(rng, 4, 6, 8), pick(rng, 6, 8))
    shape = pick(rng, image, (pick(rng, 4, 6, 8), pick(rng, 8, 16)))
    batch, g = pick(rng, 1, 2, "batch"), Builder(rng, shape)
    values = chain(g)
    heads = [g.pick(features, features, logits, logits, pooled, masked)]
    heads += rng.choice([features, pooled, score, masked, residue], rng.integers(3), replace=False).tolist()
    outputs = []
    for index, head in enumerate(heads):
        if len(outputs) < 3:
            g.block, (x, g.shape) = f"head{index}", g.pick(*values[len(values) // 2 :]) if index else values[-1]
            outputs += head(g, x)
    names = {value: name or f"y{index}" for index, (value, _, name) in enumerate(outputs)}
    for node in g.nodes:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    declared = [
        helper.make_tensor_value_info(
            names[value], TensorProto.INT64 if name == LABELS else TensorProto.FLOAT, (batch, *dims)
        )
        for value, dims, name in outputs
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, (batch, *shape))
    graph = helper.make_graph(g.nodes, f"random{seed}", [x], declared, g.constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", g.opset)], ir_version=9)
    return RandomGraph(model, (batch, *shape), g.pick(*DISTRIBUTIONS))
