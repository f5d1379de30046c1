"""A quantized graph with some of its stored weights replaced by floats, which may lie off their grids."""

from collections.abc import Mapping

import numpy as np
import onnx

from onnxparity.graph.coded import InFloats, in_floats
from onnxparity.graph.model import Constant, Graph, Node
from onnxparity.graph.quantization import INTEGER_PRODUCTS
from onnxparity.graph.quantized_weights import StoredWeight
from onnxparity.tensors.values import Array, cast

_BIAS_SLOTS = {"DynamicQuantizeMatMul": 4, "MatMulIntegerToFloat": 6}


def with_float_weights(graph: Graph, weights: Mapping[StoredWeight, Array]) -> Graph:
    """Make the graph compute with these values, each laid out as its weight's `decode` gives them."""
    replaced: dict[Node, list[Node]] = {}
    constants: dict[str, Constant] = {}
    for weight, values in weights.items():
        stored, *grid = weight.names
        if not grid:
            constants[stored] = Constant.of(cast(values, graph.constants[stored].dtype))
            continue
        floats, scale = f"{stored}~floats", graph.constants[grid[0]]
        constants[floats] = Constant.of(cast(values, scale.dtype))
        for node in graph.readers[stored]:
            if coded := in_floats(graph, node):
                replaced[node] = _spelled_out(node, coded, constants)
            replaced |= _reading_floats(graph, node, floats)
            if node.op in INTEGER_PRODUCTS:  # whose scale is applied further on
                constants[grid[0]] = Constant.of(np.ones(scale.shape, scale.dtype))
    return graph.rebuilt([each for node in graph.nodes for each in replaced.get(node, [node])], constants)


def _spelled_out(node: Node, coded: InFloats, constants: dict[str, Constant]) -> list[Node]:
    """Give a coded operator's float twin. Adds to `constants` those of its weights that they do not hold yet."""
    nodes, operands, output = [], [], node.outputs[0]
    for each in coded.operands:
        operands.append(each if isinstance(each, str) else f"{each.names[0]}~floats")
        if isinstance(each, str):
            continue
        if operands[-1] not in constants:
            constants[operands[-1]] = Constant.of(cast(each.codes.decode()[0], each.codes.scale.dtype))
        if each.is_turned:
            nodes.append(Node.make("Transpose", operands[-1:], f"{output}~turned"))
            operands[-1] = f"{output}~turned"
    nodes.append(coded.kind.edited(operands, [f"{output}~product" if coded.bias else output]))
    return [*nodes, Node.make("Add", [f"{output}~product", coded.bias], output)] if coded.bias else nodes


def _reading_floats(graph: Graph, node: Node, floats: str) -> dict[Node, list[Node]]:
    """Give the replacements that make a reader of stored integers take floats in their place."""
    inputs, output = (*node.inputs, *[""] * 6), node.outputs[0]
    if node.op == "DequantizeLinear":
        return {node: [Node.make("Identity", [floats], output)]}
    if node.op == "Gather":
        readers = [each for each in graph.readers.get(output, ()) if each.op == "DequantizeLinear"]
        passed_on = {each: [Node.make("Identity", [output], each.outputs[0])] for each in readers}
        return passed_on | {node: [node.edited([floats, inputs[1]])]}
    data, nodes = f"{output}~data", []
    if node.op in INTEGER_PRODUCTS:
        nodes.append(Node.make("Cast", inputs[:1], data, to=onnx.TensorProto.FLOAT))
        if inputs[2]:
            nodes.append(Node.make("Cast", inputs[2:3], f"{output}~zero", to=onnx.TensorProto.FLOAT))
            nodes.append(Node.make("Sub", [data, f"{output}~zero"], f"{output}~centred"))
        product = Node.make(INTEGER_PRODUCTS[node.op], [nodes[-1].outputs[0], floats], output, **node.attributes)
        return {node: [*nodes, product]}
    if node.op not in _BIAS_SLOTS:
        return {}
    if node.op == "MatMulIntegerToFloat":
        nodes.append(Node.make("DequantizeLinear", filter(None, (inputs[0], inputs[2], inputs[4])), data))
    else:
        nodes.append(Node.make("Identity", inputs[:1], data))
    if bias := inputs[_BIAS_SLOTS[node.op]]:
        nodes.append(Node.make("MatMul", [data, floats], f"{output}~product"))
        return {node: [*nodes, Node.make("Add", [f"{output}~product", bias], output)]}
    return {node: [*nodes, Node.make("MatMul", [data, floats], output)]}
