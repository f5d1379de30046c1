"""Correct rewrites of a model, by the tools that people use: the clean twins that faults are then planted in."""

import logging
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace

import onnx


def same(model):
    return model


def fused(model):
    """ONNX Runtime's own fusions, as it saves them: LayerNorm, Gelu, Attention, Conv with its activation."""
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(Path(folder) / "fused.onnx")
        onnxruntime.InferenceSession(model.SerializeToString(), options)
        return onnx.load(options.optimized_model_filepath)


def slimmed(model):
    import onnxslim

    return onnxslim.slim(model)


def scripted(model):
    import onnxscript.optimizer

    return onnxscript.optimizer.optimize(model)


def float16(model, **options):
    import onnx_ir
    from onnxruntime.transformers.float16 import convert_float_to_float16

    # The converter appends its Casts, which leaves the nodes out of order.
    converted = onnx_ir.from_proto(convert_float_to_float16(model, keep_io_types=True, **options))
    converted.graph.sort()
    return onnx_ir.to_proto(converted)


def mixed_float16(model, kept):
    """Float16 but for the nodes named in `kept`, which also hand each other their results in float32."""
    import onnx_ir
    from onnx_ir.passes.common import RemoveUnusedNodesPass

    def is_cast(node, to):
        return node is not None and node.op_type == "Cast" and node.attributes["to"].value == to

    # The converter leaves a cast to float16 and one back after each node that it keeps.
    converted = onnx_ir.from_proto(float16(model, node_block_list=kept))
    for node in converted.graph:
        if is_cast(node, onnx.TensorProto.FLOAT):
            narrowing = node.inputs[0].producer()
            if is_cast(narrowing, onnx.TensorProto.FLOAT16):
                node.replace_input_with(0, narrowing.inputs[0])
                node.op_type = "Identity"
                node.attributes.clear()
    RemoveUnusedNodesPass()(converted)
    return onnx_ir.to_proto(converted)


def slimmed_float16(model):
    return float16(slimmed(model))


REWRITES = {rewrite.__name__: rewrite for rewrite in (same, fused, slimmed, scripted, float16, slimmed_float16)}


def rename(model, rng):
    """Give every node and inner value a meaningless name, in place."""
    graph = model.graph
    kept = {value.name for value in (*graph.input, *graph.output)} | {""}
    names = [name for node in graph.node for name in node.output] + [tensor.name for tensor in graph.initializer]
    new = {
        name: f"v{number}" for name, number in zip(names, rng.permutation(len(names)), strict=True) if name not in kept
    }
    for node, number in zip(graph.node, rng.permutation(len(graph.node)), strict=True):
        node.name = f"m{number}"
        node.input[:] = [new.get(name, name) for name in node.input]
        node.output[:] = [new.get(name, name) for name in node.output]
        del node.metadata_props[:]
    for value in (*graph.initializer, *graph.value_info):
        value.name = new.get(value.name, value.name)


def algebraic(model):
    """The same arithmetic in other operators and another order, which rounds differently."""
    nodes = []

    def add(op_type, *inputs, **attributes):
        name = f"{op_type}_{len(nodes)}"
        nodes.append(onnx.helper.make_node(op_type, inputs, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    rules = {
        "Sub": lambda a, b: add("Add", add("Neg", b), a),
        "Div": lambda a, b: add("Mul", a, add("Reciprocal", b)),
        "Mul": lambda a, b: add("Mul", b, a),
        "Relu": lambda x: add("Max", x, add("Constant", value_float=0.0)),
        "Sigmoid": lambda x: add("Exp", add("Neg", add("Softplus", add("Neg", x)))),
        "Tanh": lambda x: add("Sub", add("Sigmoid", add("Add", x, x)), add("Sigmoid", add("Neg", add("Add", x, x)))),
        "Sqrt": lambda x: add("Pow", x, add("Constant", value_float=0.5)),
        "Greater": lambda a, b: add("Less", b, a),
    }
    for node in list(model.graph.node):
        if node.op_type in rules:
            rules[node.op_type](*node.input)
            nodes[-1].output[:] = node.output
        else:
            nodes.append(node)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model


def static_int8(model, samples, **options):
    from onnxruntime.quantization import quantize_static

    remaining = iter(samples)
    return quantized(quantize_static, model, SimpleNamespace(get_next=lambda: next(remaining, None)), **options)


def dynamic_int8(model, **options):
    from onnxruntime.quantization import quantize_dynamic

    return quantized(quantize_dynamic, model, **options)


def int4(model, block_size=32, **options):
    try:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    except ModuleNotFoundError:  # its name in the oldest ONNX Runtime that we allow
        from onnxruntime.quantization.matmul_4bits_quantizer import MatMul4BitsQuantizer as MatMulNBitsQuantizer

    logging.getLogger("onnxruntime.quantization.matmul_nbits_quantizer").setLevel(logging.ERROR)
    quantizer = MatMulNBitsQuantizer(
        onnx.ModelProto.FromString(model.SerializeToString()), block_size=block_size, **options
    )
    quantizer.process()
    quantizer.model.topological_sort()
    return quantizer.model.model


def quantized(quantize, model, *arguments, **options):
    with tempfile.TemporaryDirectory() as folder:
        before, after = Path(folder) / "float.onnx", Path(folder) / "quantized.onnx"
        onnx.save(model, before)
        logging.disable(logging.WARNING)  # the quantizer gives advice on each call
        try:
            with warnings.catch_warnings(action="ignore"):  # of NaN, while a faulty model is calibrated
                quantize(before, after, *arguments, **options)
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(after)
