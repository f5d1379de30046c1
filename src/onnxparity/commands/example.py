"""A small model and a faulty optimization of it, for a first run that needs no download.

The fault is one that onnxoptimizer's `fuse_pad_into_pool` makes: a Pad fills with 0, and MaxPool's own pads with -inf.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxparity.errors import UsageError
from onnxparity.files import replacing
from onnxparity.tensors.files import write_arrays
from onnxparity.tensors.values import Array


def write_example(folder: Path) -> None:
    rng = np.random.default_rng(0)
    files = {name: folder / name for name in ("before.onnx", "after.onnx", "inputs.npz")}
    if taken := [path for path in files.values() if path.exists()]:
        raise UsageError(f"will not overwrite {taken[0]}: name another folder")
    weights = {
        "stem.weight": rng.normal(0, 0.3, (8, 3, 3, 3)).astype(np.float32),
        "head.weight": rng.normal(0, 0.3, (4, 8, 1, 1)).astype(np.float32),
    }
    # Up to 1.31.1, ONNX Runtime makes the same mistake as it loads a model, unless the Pad names its axes.
    padding = {"pads": np.array([0, 0, 1, 1, 0, 0, 1, 1], np.int64), "axes": np.arange(4, dtype=np.int64)}
    padded = [
        helper.make_node("Pad", ["squashed", "pads", "", "axes"], ["padded"], "pad"),
        helper.make_node("MaxPool", ["padded"], ["pooled"], "pool", kernel_shape=[3, 3]),
    ]
    fused = [helper.make_node("MaxPool", ["squashed"], ["pooled"], "pool", kernel_shape=[3, 3], pads=[1, 1, 1, 1])]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from error
    # All or none, since a second try would not overwrite what the first had left.
    with replacing(files["before.onnx"]) as before, replacing(files["after.onnx"]) as after:
        onnx.save(_model(padded, weights | padding), before)
        onnx.save(_model(fused, weights), after)
        write_arrays(files["inputs.npz"], {"image": rng.standard_normal((1, 3, 16, 16), np.float32)})


def _model(pooling: list[onnx.NodeProto], weights: dict[str, Array]) -> onnx.ModelProto:
    nodes = [
        helper.make_node("Conv", ["image", "stem.weight"], ["features"], "stem", pads=[1, 1, 1, 1]),
        helper.make_node("Tanh", ["features"], ["squashed"], "squash"),
        *pooling,
        helper.make_node("Conv", ["pooled", "head.weight"], ["logits"], "head"),
        helper.make_node("Sigmoid", ["logits"], ["heatmap"], "sigmoid"),
    ]
    graph = helper.make_graph(
        nodes,
        "example",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 3, 16, 16])],
        [helper.make_tensor_value_info("heatmap", onnx.TensorProto.FLOAT, ["batch", 4, 16, 16])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
