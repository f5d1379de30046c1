"""Runtimes from another package: ONNX Runtime, but for what it does on meeting a Cos, or with its optimizations on."""

import faulthandler
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import ClassVar

import numpy as np

from onnxparity import Runtime
from onnxparity.runtimes.ort import OnnxRuntime


class Unruly(Runtime):
    options: ClassVar = {"does": ("nothing", "kill", "segfault", "abort", "hang", "wobble")}
    as_written: ClassVar = {}

    def version(self):
        return "unruly 1.0"

    def load(self, path, options):
        import onnx
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        nodes = onnx.load(path, load_external_data=False).graph.node
        does = options["does"] if any(node.op_type == "Cos" for node in nodes) else "nothing"
        after_cos = set()
        for node in nodes:
            if node.op_type == "Cos" or after_cos & set(node.input):
                after_cos.update(node.output)

        def run(feeds):
            print("chatter on standard output")
            if does == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if does == "segfault":
                faulthandler._read_null()
            if does == "abort":
                print("assertion failed in cos_kernel", file=sys.stderr, flush=True)
                os.abort()
            if does == "hang":
                time.sleep(600)
            results = dict(
                zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True)
            )
            if does == "wobble":
                results |= {name: results[name] + np.float32(np.random.rand()) for name in after_cos & results.keys()}
            return results

        return run


class Skewed(OnnxRuntime):
    """Stands in for a wrong fused kernel: the last `channels` of the constant `of` are multiplied `by` a factor."""

    options: ClassVar = OnnxRuntime.options | {"of": None, "by": None, "channels": None}

    def load(self, path, options):
        import onnx

        model = onnx.load(path)
        for tensor in model.graph.initializer:
            if tensor.name == options["of"] and options.get("opt") != "none":
                values = onnx.numpy_helper.to_array(tensor).copy()
                values[..., -int(options.get("channels", 0)) :] *= float(options["by"])
                tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, edited := Path(folder, "edited.onnx"))
            return super().load(str(edited), options)
