"""Faults to plant in a model. Each edits one node and says what it did, or returns None if it does not apply."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPERATORS = {
    "Add": ["Sub", "Mul"],
    "Sub": ["Add"],
    "Mul": ["Add", "Div"],
    "Div": ["Mul"],
    "Relu": ["LeakyRelu", "Abs", "Identity"],
    "Erf": ["Tanh"],
    "Tanh": ["Erf", "Sigmoid"],
    "Sqrt": ["Abs"],
    "Softmax": ["LogSoftmax"],
    "ReduceMean": ["ReduceMax"],
    "Gelu": ["FastGelu"],
    "BiasGelu": ["FastGelu"],
    "GlobalAveragePool": ["GlobalMaxPool"],
}
LOOKALIKES = {
    "Sigmoid": ["HardSigmoid", "Tanh"],
    "HardSigmoid": ["Sigmoid"],
    "HardSwish": ["Relu", "Mish"],
    "Softplus": ["Relu"],
    "Softsign": ["Tanh"],
    "Elu": ["Selu", "Celu", "LeakyRelu"],
    "Selu": ["Elu"],
    "Sin": ["Cos"],
    "MaxPool": ["AveragePool"],
    "AveragePool": ["MaxPool"],
    "ReduceSum": ["ReduceMean"],
    "ReduceMax": ["ReduceMin"],
    "ReduceL2": ["ReduceL1"],
    "Greater": ["Less"],
    "Max": ["Min"],
}
SETTINGS = {
    "Resize": [("coordinate_transformation_mode", "align_corners"), ("mode", "nearest"), ("mode", "cubic")],
    "Pad": [("mode", "edge"), ("mode", "reflect"), ("mode", "constant")],
    "AveragePool": [("count_include_pad", 1)],
    "LeakyRelu": [("alpha", 0.01), ("alpha", 0.3)],
    "HardSigmoid": [("alpha", 1 / 6)],
    "Gemm": [("transB", 0), ("transB", 1), ("beta", 0.0)],
    "GRU": [("linear_before_reset", 1), ("direction", "reverse")],
    "LSTM": [("input_forget", 1), ("direction", "reverse")],
    "LpNormalization": [("p", 1), ("axis", 1)],
    "Softmax": [("axis", 1)],
}


def set_attribute(node, name, value):
    kept = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    node.attribute.extend([*kept, helper.make_attribute(name, value)])
    return f"{name}={value}"


def attribute(graph, node, rng):
    now = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
    if "Normalization" in node.op_type:
        return set_attribute(node, "epsilon", float(rng.choice([1e-4, 1e-3, 1e-2])))
    if node.op_type == "Softmax":
        return set_attribute(node, "axis", 2)
    if node.op_type in ("Gemm", "FusedMatMul", "FusedGemm"):
        return set_attribute(node, "alpha", now.get("alpha", 1.0) * float(rng.choice([1.01, 1.1, 0.5])))
    if node.op_type == "ReduceMean" and now.get("axes") == [-1]:
        return set_attribute(node, "axes", [1])
    if node.op_type == "Attention":
        return set_attribute(node, "num_heads", now["num_heads"] // 2)
    if any(now.get("pads", ())):
        half = len(now["pads"]) // 2
        return set_attribute(node, "pads", [0] * half + [2 * pad for pad in now["pads"][half:]])
    return None


def setting(graph, node, rng):
    choices = SETTINGS.get(node.op_type)
    return choices and set_attribute(node, *choices[rng.integers(len(choices))])


def operator(graph, node, rng, replacements=OPERATORS):
    if node.op_type not in replacements:
        return None
    before, node.op_type = node.op_type, str(rng.choice(replacements[node.op_type]))
    return f"{before} to {node.op_type}"


def lookalike(graph, node, rng):
    return operator(graph, node, rng, LOOKALIKES)


def operands(graph, node, rng):
    if node.op_type not in ("Sub", "Div", "Pow", "Concat", "Where") or len(set(node.input[-2:])) < 2:
        return None
    node.input[-2], node.input[-1] = node.input[-1], node.input[-2]
    return "swapped"


def edit_constant(graph, node, rng, change, least_size, suffix=None):
    """The node gets a changed copy, so that other readers of the constant stay right.

    The constant is any float one, or one of any type whose name ends in `suffix`.
    """
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for other in graph.node:
        if other.op_type == "Constant":
            tensors[other.output[0]] = other.attribute[0].t
        elif other.op_type == "Identity" and other.input[0] in tensors:
            tensors[other.output[0]] = tensors[other.input[0]]
    floats = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
    slots = [
        slot
        for slot, name in enumerate(node.input)
        if name in tensors
        and (name.endswith(suffix) if suffix else tensors[name].data_type in floats)
        and np.prod(tensors[name].dims) >= least_size
    ]
    if not slots or node.op_type == "Identity":
        return None
    slot = int(rng.choice(slots))
    array = numpy_helper.to_array(tensors[node.input[slot]]).copy()
    description = change(array)
    node.input[slot] = f"{node.input[slot]}_{len(graph.initializer)}"
    graph.initializer.append(numpy_helper.from_array(array, node.input[slot]))
    return description


def constant(graph, node, rng):
    def multiply(array):
        factor = float(rng.choice([1.001, 1.02, 1.2, 2]))
        with np.errstate(over="ignore"):
            array *= factor
        return f"times {factor}"

    return edit_constant(graph, node, rng, multiply, 1)


def weight(graph, node, rng):
    def nudge(array):
        step = float(rng.choice([0.01, 0.1, 1]))
        array.flat[rng.integers(array.size)] += step
        return f"plus {step}"

    return edit_constant(graph, node, rng, nudge, 16)


def layout(graph, node, rng, suffix=None):
    def flip(array):
        axis = int(rng.choice(np.flatnonzero(np.array(array.shape) > 1)))
        array[...] = np.flip(array, axis).copy()
        return f"flipped along axis {axis}"

    return edit_constant(graph, node, rng, flip, 4, suffix)


def channel(graph, node, rng, suffix=None):
    def clear(array):
        axis = int(rng.choice(np.flatnonzero(np.array(array.shape) > 1)))
        np.moveaxis(array, axis, 0)[rng.integers(array.shape[axis])] = 0
        return f"with one slice of axis {axis} zeroed"

    return edit_constant(graph, node, rng, clear, 4, suffix)


def scale(graph, node, rng):
    def stretch(array):
        factor = float(rng.choice([0.5, 1.1, 1.3, 2]))
        array *= factor
        return f"scale times {factor}"

    return edit_constant(graph, node, rng, stretch, 1, "_scale")


def zero_point(graph, node, rng):
    def shift(array):
        step = int(rng.choice([4, 16, 64]))
        array += np.where(array > 63, -step, step).astype(array.dtype)
        return f"zero point off by {step}"

    return edit_constant(graph, node, rng, shift, 1, "_zero_point")


def integer_weights(graph, node, rng):
    description = (layout, channel)[rng.integers(2)](graph, node, rng, "_quantized")
    return description and f"integers {description}"


def by_name(*kinds):
    return {kind.__name__: kind for kind in kinds}


KINDS = by_name(attribute, operator, constant, weight, operands)
FLOAT_KINDS = KINDS | by_name(setting, lookalike, layout, channel)
# These find their constants by the names that ONNX Runtime's quantizer gives.
QUANTIZED_KINDS = by_name(scale, zero_point, integer_weights)


def plant(model, kind, rng, spare=()):
    """Returns the index of the node that got the fault and a description, or None if no node can take it."""
    for index in map(int, rng.permutation(len(model.graph.node))):
        node = model.graph.node[index]
        if index not in spare and (description := (FLOAT_KINDS | QUANTIZED_KINDS)[kind](model.graph, node, rng)):
            return index, f"{node.op_type} {description}"
    return None


# Faults in the integers, scales and zero points that ONNX Runtime's quantizers store for one weight. Each takes those
# arrays, with a row of integers for each output channel, and a strength from 0 to 2.


def all_scales(integers, scales, zeros, rng, strength):
    scales *= (factor := [1.02, 1.1, 1.5][strength])
    return f"scales times {factor}"


def one_scale(integers, scales, zeros, rng, strength):
    if scales.size == 1:
        return None
    scales.flat[rng.integers(scales.size)] *= (factor := [1.5, 3, 8][strength])
    return f"one scale times {factor}"


def zero_points(integers, scales, zeros, rng, strength):
    if zeros is None:
        return None
    step = [1, 2, 5][strength]
    zeros += np.where(zeros > 63, -step, step).astype(zeros.dtype)
    return f"zero points off by {step}"


def reversed_channels(integers, scales, zeros, rng, strength):
    for row in (rows := rng.choice(len(integers), min([1, 3, 9][strength], len(integers)), replace=False)):
        integers[row] = np.flip(integers[row]).copy()
    return f"{len(rows)} channels reversed"


def swapped_channels(integers, scales, zeros, rng, strength):
    rows = rng.choice(len(integers), min([2, 4, 8][strength], len(integers)), replace=False)
    integers[rows] = integers[np.roll(rows, 1)]
    return f"{len(rows)} channels swapped"


def cleared_inputs(integers, scales, zeros, rng, strength):
    columns = rng.choice(integers.shape[1], min([1, 2, 4][strength], integers.shape[1]), replace=False)
    integers[:, columns] = 0
    return f"the integers of {len(columns)} inputs cleared"


STORED_KINDS = by_name(all_scales, one_scale, zero_points, reversed_channels, swapped_channels, cleared_inputs)


def stored_for(model, weight):
    """The tensors that stand for a float weight: its integers, scales and zero points. The first is None if none do."""
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    endings = [("_quantized", "_Q4"), ("_scale", "_scales"), ("_zero_point", "_zero_points")]
    return [next((tensors[weight + end] for end in ends if weight + end in tensors), None) for ends in endings]


def plant_in_store(model, weight, kind, rng, strength, is_transposed=True):
    """Returns a description, or None if the fault does not apply. `is_transposed` is for a MatMul's matrix."""
    tensors = stored_for(model, weight)
    integers, *rest = arrays = [tensor and numpy_helper.to_array(tensor).copy() for tensor in tensors]
    description = STORED_KINDS[kind](
        integers.T if is_transposed and integers.ndim == 2 else integers, *rest, rng, strength
    )
    for tensor, array in zip(tensors, arrays, strict=True):
        if tensor:
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return description
