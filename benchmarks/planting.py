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


def operator(graph, node, rng):
    if node.op_type not in OPERATORS:
        return None
    before, node.op_type = node.op_type, str(rng.choice(OPERATORS[node.op_type]))
    return f"{before} to {node.op_type}"


def operands(graph, node, rng):
    if node.op_type not in ("Sub", "Div", "Pow", "Concat", "Where") or len(set(node.input[-2:])) < 2:
        return None
    node.input[-2], node.input[-1] = node.input[-1], node.input[-2]
    return "swapped"


def edit_constant(graph, node, rng, change, least_size):
    """The node gets a changed copy, so that other readers of the constant stay right."""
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
        if name in tensors and tensors[name].data_type in floats and np.prod(tensors[name].dims) >= least_size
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
    def scale(array):
        factor = float(rng.choice([1.001, 1.02, 1.2, 2]))
        with np.errstate(over="ignore"):
            array *= factor
        return f"times {factor}"

    return edit_constant(graph, node, rng, scale, 1)


def weight(graph, node, rng):
    def nudge(array):
        step = float(rng.choice([0.01, 0.1, 1]))
        array.flat[rng.integers(array.size)] += step
        return f"plus {step}"

    return edit_constant(graph, node, rng, nudge, 16)


KINDS = {kind.__name__: kind for kind in (attribute, operator, constant, weight, operands)}


def plant(model, kind, rng, spare=()):
    """Returns the index of the node that got the fault and a description, or None if no node can take it."""
    for index in map(int, rng.permutation(len(model.graph.node))):
        node = model.graph.node[index]
        if index not in spare and (description := KINDS[kind](model.graph, node, rng)):
            return index, f"{node.op_type} {description}"
    return None
