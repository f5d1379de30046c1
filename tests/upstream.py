"""Some tests rely on a bug in another project. If one fails and the bug is gone from what is installed, it is skipped.

onnxparity has no say in that: this file, run as a program, runs both sides by itself and prints how they compare.
"""

import json
import subprocess
import sys
from functools import partial

import numpy as np
import onnx
import pytest
from helpers import CASES


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except (Exception, pytest.fail.Exception):
        if not all(mark.kwargs["is_there"]() for mark in item.iter_markers("upstream")):
            pytest.skip("the bug that it relies on is not in this release")
        raise


def relies_on(name, optimizer=None):
    """A mark for the bug that a case shows: a runtime's, or with `optimizer` that tool's."""
    (folder,) = CASES.glob(f"*/{name}")
    case = json.loads((folder / "case.json").read_text())
    reference, candidate = case["args"][1:3]
    sides = (reference, f"before.onnx@{optimizer}" if optimizer else candidate)
    outcomes = {"different" if verdict == "different" else "fails" for verdict in case["expect"]["verdicts"]}
    inputs = "trigger.npz" if (folder / "trigger.npz").exists() else "inputs.npz"
    return pytest.mark.upstream(is_there=lambda: outcome(*sides, folder / inputs, folder) in outcomes)


def relies_on_a_difference(reference, candidate):
    """A mark for two sides that the test writes into its own folder."""
    return pytest.mark.upstream(is_there=lambda: outcome(reference, candidate) == "different")


def outcome(reference, candidate, inputs="", folder="."):
    """Gives "same", "different" or "fails". Without inputs, it draws some."""
    done = subprocess.run([sys.executable, __file__, reference, candidate, inputs], cwd=folder, capture_output=True)
    return "fails" if done.returncode else done.stdout.decode().split()[-1]


def on_ort(proto, feeds, level="ORT_ENABLE_ALL"):
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    return onnxruntime.InferenceSession(proto.SerializeToString(), settings).run(None, feeds)


def on_reference(proto, feeds):
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(proto).run(None, feeds)


def on_openvino(proto, feeds):
    import openvino

    core, config = openvino.Core(), {"INFERENCE_PRECISION_HINT": "f32"}
    return core.compile_model(core.read_model(proto.SerializeToString()), "CPU", config)(feeds).to_tuple()


def on_converter(package, proto, feeds):
    import torch

    converter, proto = __import__(package), onnx.shape_inference.infer_shapes(proto)
    module = converter.convert(proto) if package == "onnx2torch" else converter.ConvertModel(proto, experimental=True)
    with torch.no_grad():
        outputs = module(*(torch.from_numpy(feeds[value.name]) for value in proto.graph.input if value.name in feeds))
    return [outputs] if torch.is_tensor(outputs) else outputs


def after_optimizer(tool, proto, feeds):
    import onnxoptimizer
    import onnxscript.optimizer
    import onnxslim

    optimize = {"onnxoptimizer": onnxoptimizer.optimize, "onnxscript": onnxscript.optimizer.optimize}
    optimized = optimize.get(tool, onnxslim.slim)(proto)
    onnx.checker.check_model(optimized, full_check=True)
    return on_ort(optimized, feeds)


RUNNERS = {
    "": on_ort,
    "ort:opt=none": partial(on_ort, level="ORT_DISABLE_ALL"),
    "reference": on_reference,
    "openvino": on_openvino,
    **{name: partial(on_converter, name) for name in ("onnx2torch", "onnx2pytorch")},
    **{name: partial(after_optimizer, name) for name in ("onnxoptimizer", "onnxscript", "onnxslim")},
}


def outputs(side, inputs):
    file, _, runner = side.partition("@")
    proto, rng = onnx.load(file), np.random.default_rng(0)
    feeds = dict(np.load(inputs)) if inputs else {}
    for value in () if inputs else proto.graph.input:
        declared = value.type.tensor_type
        drawn = rng.standard_normal([dim.dim_value or 1 for dim in declared.shape.dim])
        feeds[value.name] = drawn.astype(onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type))
    return map(np.asarray, RUNNERS[runner](proto, feeds))


def are_close(one, other):
    """Within a thousand rounding steps of the largest value, which is far from any of these bugs."""
    if one.shape != other.shape or one.dtype.kind != "f":
        return np.array_equal(one, other)
    scale = np.abs(one[np.isfinite(one)]).max(initial=0)
    return np.allclose(one, other, rtol=0, atol=1000 * np.finfo(one.dtype).eps * scale, equal_nan=True)


if __name__ == "__main__":
    *sides, inputs = sys.argv[1:]
    print("same" if all(map(are_close, *(outputs(side, inputs) for side in sides))) else "different")
