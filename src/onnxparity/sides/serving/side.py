"""A served model as a side."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.limits import MAX_CONCURRENT_REQUESTS
from onnxparity.sides.base import Call, Run, Side
from onnxparity.sides.serving.address import HEADERS_VARIABLE, Address
from onnxparity.sides.serving.protocol import DATATYPES, TensorInfo, Transport, datatype_of, refusal
from onnxparity.sides.serving.reshaping import Reshape, Shape
from onnxparity.sides.serving.script import server_call
from onnxparity.sides.workspace import Workspace
from onnxparity.tensors.values import Array, Spec, Values, is_text


class ServerSide(Side):
    def __init__(self, address: Address, workspace: Workspace) -> None:
        self.name = address.name
        self.address = address
        self.batcher = self
        self._transport = _transport(address, workspace.timeout)
        workspace.callback(self._transport.close)
        self._description = self._transport.describe()
        self.max_batch_size = self._description.max_batch_size
        self.inputs = {info.name: self._spec(info.datatype, info.shape) for info in self._description.inputs}
        self.outputs = {info.name: self._spec(info.datatype, info.shape) for info in self._description.outputs}
        self._other: Side = self
        self._reshaped_inputs: dict[str, Reshape] = {}
        self._reshaped_outputs: dict[str, Reshape] = {}

    def _spec(self, datatype: str, sizes: Shape) -> Spec:
        shape = [size if size >= 0 else None for size in sizes]
        return Spec(DATATYPES[datatype], ("batch", *shape[1:]) if self.max_batch_size else tuple(shape))

    def version(self) -> str:
        return self.address.redacted(self._description.server)

    def meet(self, other: Side, sample: Values | None) -> None:
        """Take the inputs in the shapes that the other side or the sample has; and their names, if none is listed."""
        self._other = other
        given = {name: Spec.of(value) for name, value in (sample or {}).items()}
        theirs = {} if other is self or other.is_source or other.is_recorded else other.inputs
        if not self._description.inputs:
            self.inputs = dict(theirs) or dict.fromkeys(other.inputs or sample or (), Spec())
            if not self.inputs:
                raise UsageError(f"{self.name} lists no inputs: pass them with --inputs, or compare it with its file")
            return
        if theirs:  # a file keeps its own value for an input that has an initializer
            spare = {info.name for info in self._description.inputs if info.is_optional} - {*theirs, *given}
            self.inputs = {name: spec for name, spec in self.inputs.items() if name not in spare}
        twins = {name: twin for name, twin in _twins(self.inputs, theirs or given).items() if twin.shape is not None}
        for info in self._description.inputs:
            if info.name in twins and (reshape := self._reshape(info, twins[info.name])):
                self._reshaped_inputs[info.name] = reshape
                self.inputs[info.name] = self._spec(info.datatype, reshape.inner)

    def _reshape(self, info: TensorInfo, twin: Spec) -> Reshape | None:
        return Reshape.of(info, twin.shape, batches=self.max_batch_size > 0)

    def run(self, feeds: Values) -> Values:
        """A batch past the server's own limit goes in several requests, as its clients would send it."""
        limit, rows = self.max_batch_size, len(next(iter(feeds.values()))) if self.max_batch_size else 0
        if rows <= limit:
            return self._infer(feeds)
        windows = [slice(start, start + limit) for start in range(0, rows, limit)]
        parts = [self._infer({name: array[window] for name, array in feeds.items()}) for window in windows]
        return {name: np.concatenate([part[name] for part in parts]) for name in self.outputs}

    def run_at_once(self, requests: list[Values]) -> tuple[list[Values], bool | None]:
        """The answers, and whether the server merged any of the requests; None if it does not say."""
        before = self._transport.counts()
        with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
            answers = list(pool.map(self._infer, requests))
        after = self._transport.counts()
        if before is None or after is None:
            return answers, None
        successes, executions = (now - then for now, then in zip(after, before, strict=True))
        return answers, 0 < executions < successes

    def script(self, run: Run, output: str, text_of: Callable[[Values], str]) -> Call:
        served = self._served(run.feeds)
        call = server_call(self, text_of(run.feeds), served, output, self._transport.forms(served))
        if (reshape := self._reshaped_outputs.get(output)) and not run.failure:
            shape = next(run.outputs[name].shape for name, own in run.names.items() if own == output)
            undoing = f"if result.shape == {reshape.outward(shape)}:\n    result = result.reshape({shape})"
            call = replace(call, code=f"{call.code}\n{undoing}")
        headers = "\n".join(f"{name}: {value}" for name, value in self.address.headers.items())
        return replace(call, environment={HEADERS_VARIABLE: headers})

    def _served(self, feeds: Values) -> Values:
        for name, value in feeds.items():
            if not isinstance(value, np.ndarray) or not (is_text(value.dtype) or value.dtype in DATATYPES.values()):
                raise UsageError(f'{self.name}: the protocol cannot carry "{name}", which is {Spec.of(value)}')
        shapes = {name: each.outward(feeds[name].shape) for name, each in self._reshaped_inputs.items()}
        return feeds | {name: feeds[name].reshape(shape) for name, shape in shapes.items()}

    def _infer(self, feeds: Values) -> Values:
        outputs = self._transport.infer(self._served(feeds))
        if not self.outputs:  # the metadata lists none, so the first answer names them
            self.outputs = {name: Spec(array.dtype) for name, array in outputs.items()}
        if missing := [name for name in self.outputs if name not in outputs]:
            raise refusal(self.address, "malformed", f'it lacks the output "{missing[0]}"')
        twins = {} if self._other is self else _twins(self.outputs, self._other.outputs)
        return outputs | {name: self._as_in_the_model(name, outputs[name], twin) for name, twin in twins.items()}

    def _as_in_the_model(self, name: str, array: Array, twin: Spec) -> Array:
        """Undo a reshape that the configuration declares, or else one that only the answer shows."""
        if twin.shape is None and self._other.batcher:  # another server, which may well have reshaped it too
            return array
        declared = (info for info in self._description.outputs if info.name == name and info.reshape is not None)
        # The rows are left free, so that what is remembered holds for a batch of any size.
        shown = TensorInfo(name, datatype_of(array), (-1, *array.shape[1:]) if twin.shape else array.shape)
        if not (reshape := self._reshape(next(declared, shown), twin)):
            return array
        self._reshaped_outputs[name] = reshape
        return array.reshape(reshape.inward(array.shape))


def _twins(ours: dict[str, Spec], theirs: dict[str, Spec]) -> dict[str, Spec]:
    """The other side's declaration of each tensor: by name, and then by position."""
    left, right = [name for name in ours if name not in theirs], [theirs[own] for own in theirs if own not in ours]
    return {name: theirs[name] for name in ours if name in theirs} | dict(zip(left, right, strict=False))


def _transport(address: Address, timeout: float) -> Transport:
    if not address.scheme.startswith("grpc"):
        from onnxparity.sides.serving.http import Http

        return Http(address, timeout)
    try:
        from onnxparity.sides.serving.rpc import Grpc
    except ModuleNotFoundError as error:
        raise UsageError(f'{address.name} needs grpcio: pip install "onnxparity[grpc]"') from error
    return Grpc(address, timeout)
