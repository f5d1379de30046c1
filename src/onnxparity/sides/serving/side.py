"""A served model as a side."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from onnxparity.errors import RunError, UsageError
from onnxparity.limits import MAX_CONCURRENT_REQUESTS
from onnxparity.sides.parts import Call
from onnxparity.sides.serving.address import HEADERS_VARIABLE, Address
from onnxparity.sides.serving.protocol import DATATYPES, Description, TensorInfo, Transport, datatype_of, refusal
from onnxparity.sides.serving.reshaping import Reshape, Shape
from onnxparity.sides.serving.script import server_code
from onnxparity.sides.side import Run, Side
from onnxparity.sides.workspace import Workspace
from onnxparity.tensors.values import Array, Spec, Values, is_text


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ServerSide(Side):
    address: Address
    transport: Transport
    description: Description
    reshaped_inputs: dict[str, Reshape] = field(default_factory=dict)
    their_outputs: dict[str, Spec] = field(default_factory=dict)
    """The other side's, whose shapes tell how the server has reshaped its own."""

    @classmethod
    def of(cls, address: Address, workspace: Workspace) -> "ServerSide":
        transport = _transport(address, workspace.timeout)
        workspace.callback(transport.close)
        told = transport.describe()
        inputs, outputs = (
            {info.name: _spec(info.datatype, info.shape, told) for info in infos}
            for infos in (told.inputs, told.outputs)
        )
        return cls(
            name=address.name, inputs=inputs, outputs=outputs, address=address, transport=transport, description=told
        )

    @property
    def batcher(self) -> "ServerSide":
        return self

    @property
    def max_batch_size(self) -> int:
        return self.description.max_batch_size

    def version(self) -> str:
        return self.address.redacted(self.description.server)

    def fitted_to(self, other: Side, sample: Values | None) -> "ServerSide":
        """Take the inputs in the shapes that the other side or the sample has; and their names, if none is listed."""
        given = {name: Spec.of(value) for name, value in (sample or {}).items()}
        theirs, their_outputs = ({}, {}) if other is self else (other.declared_inputs, other.outputs)
        if other.batcher:  # another server that tells no shape may well have reshaped its output too
            their_outputs = {name: spec for name, spec in their_outputs.items() if spec.shape is not None}
        if not self.description.inputs:
            if not (inputs := self.inputs or dict(theirs) or dict.fromkeys(other.inputs or given, Spec())):
                raise UsageError(f"{self.name} lists no inputs: pass them with --inputs, or compare it with its file")
            return replace(self, inputs=inputs, their_outputs=their_outputs)
        # A file keeps its own value for an input that has an initializer.
        spare = {info.name for info in self.description.inputs if info.is_optional and theirs} - {*theirs, *given}
        inputs, reshaped = {name: spec for name, spec in self.inputs.items() if name not in spare}, {}
        twins = {name: twin for name, twin in _twins(inputs, theirs or given).items() if twin.shape is not None}
        for info in self.description.inputs:
            if info.name in twins and (reshape := self._reshape(info, twins[info.name])):
                reshaped[info.name] = reshape
                inputs[info.name] = _spec(info.datatype, reshape.inner, self.description)
        return replace(self, inputs=inputs, reshaped_inputs=reshaped, their_outputs=their_outputs)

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
        before = self.transport.counts()
        with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
            answers = list(pool.map(self._infer, requests))
        after = self.transport.counts()
        if before is None or after is None:
            return answers, None
        successes, executions = (now - then for now, then in zip(after, before, strict=True))
        return answers, 0 < executions < successes

    def script(self, run: Run, output: str, text_of: Callable[[Values], str]) -> Call:
        served = self._served(run.feeds)
        forms, dtype = self.transport.forms(served), self.outputs[output].dtype
        call = Call(server_code(self.address, text_of(run.feeds), served, output, dtype, forms), self.version())
        with suppress(RunError):
            shape = next(run.outputs[name].shape for name, own in run.names.items() if own == output)
            limit = self.max_batch_size or None
            sent = self.transport.infer({name: array[:limit] if limit else array for name, array in served.items()})
            if (reshape := self._reshape_of(output, sent[output])) and (outward := reshape.outward(shape)) != shape:
                undoing = f"if result.shape == {outward}:\n    result = result.reshape({shape})"
                call = replace(call, code=f"{call.code}\n{undoing}")
        headers = "\n".join(f"{name}: {value}" for name, value in self.address.headers.items())
        return replace(call, environment={HEADERS_VARIABLE: headers})

    def _served(self, feeds: Values) -> Values:
        for name, value in feeds.items():
            if not isinstance(value, np.ndarray) or not (is_text(value.dtype) or value.dtype in DATATYPES.values()):
                raise UsageError(f'{self.name}: the protocol cannot carry "{name}", which is {Spec.of(value)}')
        shapes = {name: each.outward(feeds[name].shape) for name, each in self.reshaped_inputs.items()}
        return feeds | {name: feeds[name].reshape(shape) for name, shape in shapes.items()}

    def _infer(self, feeds: Values) -> Values:
        outputs = self.transport.infer(self._served(feeds))
        if missing := [name for name in self.outputs if name not in outputs]:
            raise refusal(self.address, "malformed", f'it lacks the output "{missing[0]}"')
        reshapes = {name: self._reshape_of(name, array) for name, array in outputs.items()}
        undone = {
            name: outputs[name].reshape(each.inward(outputs[name].shape)) for name, each in reshapes.items() if each
        }
        return outputs | undone

    def _reshape_of(self, name: str, array: Array) -> Reshape | None:
        """Find an output's reshape: the one that the configuration declares, or else one that the answer shows."""
        if not (twin := _twins(self.outputs, self.their_outputs).get(name)):
            return None
        declared = (info for info in self.description.outputs if info.name == name and info.reshape is not None)
        # The rows are left free, so that it holds for a batch of any size.
        shown = TensorInfo(name, datatype_of(array), (-1, *array.shape[1:]) if twin.shape else array.shape)
        return self._reshape(next(declared, shown), twin)


def _spec(datatype: str, sizes: Shape, description: Description) -> Spec:
    shape = [size if size >= 0 else None for size in sizes]
    return Spec(DATATYPES[datatype], ("batch", *shape[1:]) if description.max_batch_size else tuple(shape))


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
