"""Correct rewrites of a model, by the tools that people use: the clean twins that faults are then planted in."""

import tempfile
from pathlib import Path

import onnx
from published import CACHE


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


def float16(model):
    import onnx_ir
    from onnxruntime.transformers.float16 import convert_float_to_float16

    # The converter appends its Casts, which leaves the nodes out of order.
    converted = onnx_ir.from_proto(convert_float_to_float16(model, keep_io_types=True))
    converted.graph.sort()
    return onnx_ir.to_proto(converted)


def slimmed_float16(model):
    return float16(slimmed(model))


REWRITES = {rewrite.__name__: rewrite for rewrite in (same, fused, slimmed, scripted, float16, slimmed_float16)}


def twin(published, rewrite):
    path = CACHE / f"{published.name}.{rewrite}.onnx"
    if not path.exists():
        onnx.save(REWRITES[rewrite](onnx.load(published.path())), path)
    return path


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
