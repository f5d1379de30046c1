"""A weight or other fixed tensor, whose bytes are read or computed only when they are needed."""

import math
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxparity.tensors.values import Array, DType

LARGE_BYTES = 8192
"""Smaller constants stay inside a model's own bytes, where shape inference can read them."""


class Constant:
    def __init__(self, tensor: onnx.TensorProto, external: tuple[Path, int, int] | None = None) -> None:
        self.tensor = tensor
        self.external = external
        """The file, offset and length of data that `tensor` does not hold."""
        self.shape = tuple(tensor.dims)
        self.size = math.prod(self.shape)

    @staticmethod
    def of(array: Array | np.generic) -> "Constant":
        return Constant(numpy_helper.from_array(np.asarray(array)))

    def derived(self, change: Callable[[Array], Array], dtype: DType) -> "Constant":
        """Of the same shape. It takes no memory, so that all weights of a large model can be changed at once."""
        header = onnx.TensorProto(dims=self.shape, data_type=helper.np_dtype_to_tensor_dtype(dtype))
        return _Derived(header, lambda: change(self.array()).astype(dtype, copy=False))

    @cached_property
    def dtype(self) -> DType:
        return np.dtype(helper.tensor_dtype_to_np_dtype(self.tensor.data_type))

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_large(self) -> bool:
        return self.nbytes >= LARGE_BYTES and self.dtype != object

    def data(self) -> Array:
        """The bytes, as ONNX lays them out."""
        if self.external:
            path, offset, length = self.external
            return np.memmap(path, np.uint8, "r", offset, (length,)) if length else np.empty(0, np.uint8)
        tensor = self.tensor if self.tensor.HasField("raw_data") else numpy_helper.from_array(self.array())
        return np.frombuffer(tensor.raw_data, np.uint8)

    def array(self) -> Array:
        if self.external and self.external[2] == self.nbytes:
            return np.asarray(self.data()).view(self.dtype).reshape(self.shape)
        return numpy_helper.to_array(self.inline() if self.external else self.tensor)

    def inline(self) -> onnx.TensorProto:
        if not self.external:
            return self.tensor
        return onnx.TensorProto(dims=self.shape, data_type=self.tensor.data_type, raw_data=self.data().tobytes())

    def stub(self, location: str, offset: int = 0, length: int = 0) -> onnx.TensorProto:
        """A tensor of this shape and type that points at data elsewhere."""
        tensor = onnx.TensorProto(dims=self.shape, data_type=self.tensor.data_type)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", location), ("offset", offset), ("length", length)):
            tensor.external_data.add(key=key, value=str(value))
        return tensor


class _Derived(Constant):
    def __init__(self, header: onnx.TensorProto, make: Callable[[], Array]) -> None:
        super().__init__(header)
        self._make = make

    def array(self) -> Array:
        return self._make()

    def inline(self) -> onnx.TensorProto:
        return numpy_helper.from_array(self.array())
