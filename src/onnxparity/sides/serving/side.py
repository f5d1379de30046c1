"""A served model as a side."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.limits import MAX_CONCURRENT_REQUESTS
from onnxparity.sides.base import Call, Run, Side
from onnxparity.sides.serving.address import HEADERS_VARIABLE, Address
from onnxparity.sides.serving.protocol import DATATYPES, TensorInfo, Transport, refusal
from onnxparity.sides.serving.script import server_call
from onnxparity.sides.workspace import Workspace
from onnxparity.tensors.values import Spec, Values


class ServerSide(Side):
    def __init__(self, address: Address, workspace: Workspace) -> None:
        self.name = address.name
        self.address = address
        self.batcher = self
        self._transport = _transport(address, workspace.timeout)
        workspace.callback(self._transport.close)
        self._description = self._transport.describe()
        self.max_batch_size = self._description.max_batch_size
        self.inputs = {info.name: self._spec(info) for info in self._description.inputs}
        self.outputs = {info.name: self._spec(info) for info in self._description.outputs}
        if not self.inputs or not self.outputs:
            raise refusal(address, "malformed", "its metadata lists no inputs or no outputs")

    def _spec(self, info: TensorInfo) -> Spec:
        shape = [size if size >= 0 else None for size in info.shape]
        return Spec(DATATYPES[info.datatype], ("batch", *shape[1:]) if self.max_batch_size else tuple(shape))

    def version(self) -> str:
        return self.address.redacted(self._description.server)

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
        headers = "\n".join(f"{name}: {value}" for name, value in self.address.headers.items())
        call = server_call(self, text_of(run.feeds), run.feeds, output)
        return replace(call, environment={HEADERS_VARIABLE: headers})

    def _infer(self, feeds: Values) -> Values:
        outputs = self._transport.infer(feeds)
        if missing := [name for name in self.outputs if name not in outputs]:
            raise refusal(self.address, "malformed", f'it lacks the output "{missing[0]}"')
        return outputs


def _transport(address: Address, timeout: float) -> Transport:
    if not address.scheme.startswith("grpc"):
        from onnxparity.sides.serving.http import Http

        return Http(address, timeout)
    try:
        from onnxparity.sides.serving.rpc import Grpc
    except ModuleNotFoundError as error:
        raise UsageError(f'{address.name} needs grpcio: pip install "onnxparity[grpc]"') from error
    return Grpc(address, timeout)
