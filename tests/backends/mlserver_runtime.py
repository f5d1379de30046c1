"""An ONNX file behind MLServer, whose own codec reads and writes the tensors."""

import numpy as np
import onnxruntime
from mlserver import MLModel
from mlserver.codecs import NumpyCodec, StringCodec
from mlserver.types import InferenceResponse
from mlserver.utils import get_model_uri


def decoded(tensor):
    if tensor.datatype == "BYTES":
        return np.array(StringCodec.decode_input(tensor), object).reshape(tensor.shape)
    return NumpyCodec.decode_input(tensor)


class Runtime(MLModel):
    async def load(self):
        self.session = onnxruntime.InferenceSession(await get_model_uri(self.settings))
        return True

    async def predict(self, request):
        results = self.session.run(None, {tensor.name: decoded(tensor) for tensor in request.inputs})
        names = [output.name for output in self.session.get_outputs()]
        arrays = [array.astype(str) if array.dtype == object else array for array in results]
        return InferenceResponse(model_name=self.name, outputs=list(map(NumpyCodec.encode_output, names, arrays)))
