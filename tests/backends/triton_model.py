"""A model for Triton's Python backend, the only one on PyPI: it runs whatever the batcher merged as one ONNX batch."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, settings):
        self.config = json.loads(settings["model_config"])
        path = Path(settings["model_repository"], settings["model_version"], "model.onnx")
        self.session = onnxruntime.InferenceSession(path)

    def execute(self, requests):
        inputs, outputs = ([entry["name"] for entry in self.config[kind]] for kind in ("input", "output"))
        parts = {name: [triton.get_input_tensor_by_name(each, name).as_numpy() for each in requests] for name in inputs}
        feeds = {name: np.concatenate(arrays) for name, arrays in parts.items()}
        feeds |= {name: np.char.decode(array.astype(bytes)) for name, array in feeds.items() if array.dtype == object}
        results = dict(zip(outputs, self.session.run(outputs, feeds), strict=True))
        responses, start = [], 0
        for part in parts[inputs[0]]:
            tensors = [triton.Tensor(name, array[start : start + len(part)]) for name, array in results.items()]
            responses.append(triton.InferenceResponse(tensors))
            start += len(part)
        return responses
