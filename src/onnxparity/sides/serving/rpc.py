"""The protocol over gRPC."""

import time
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict

from onnxparity.errors import RunError, UsageError
from onnxparity.limits import MAX_REPLY_BYTES
from onnxparity.sides.serving.address import Address
from onnxparity.sides.serving.messages import message
from onnxparity.sides.serving.protocol import (
    RETRY_PAUSES,
    BadReplyError,
    Description,
    Form,
    TensorInfo,
    datatype_of,
    from_bytes,
    from_items,
    refusal,
    to_bytes,
)
from onnxparity.tensors.values import Values
from onnxparity.wording import one_line

_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_REPLY_BYTES),
    ("grpc.max_send_message_length", -1),
    ("grpc.enable_http_proxy", 0),  # the server that the user named is the only host to talk to
)
_REFUSALS = {
    "DEADLINE_EXCEEDED": "slow",
    "UNAUTHENTICATED": "denied",
    "PERMISSION_DENIED": "denied",
    "NOT_FOUND": "unknown",
}


class Grpc:
    def __init__(self, address: Address, timeout: float) -> None:
        self._address = address
        self._timeout = timeout
        self._model = {"name": address.model, "version": address.version}
        if address.scheme == "grpcs":
            credentials = grpc.ssl_channel_credentials(address.ca_cert and address.ca_cert.read_bytes())
            self._channel = grpc.secure_channel(address.host, credentials, _OPTIONS)
        else:
            self._channel = grpc.insecure_channel(address.host, _OPTIONS)

    def close(self) -> None:
        self._channel.close()

    def describe(self) -> Description:
        model = message("ModelName")(**self._model)
        try:
            metadata = self._call("ModelMetadata", model, "Metadata")
            inputs, outputs = ([_info(tensor) for tensor in tensors] for tensors in (metadata.inputs, metadata.outputs))
        except (RunError, BadReplyError) as error:
            raise refusal(self._address, "malformed", error) from None
        if (ready := self._optional("ModelReady", model, "Ready")) and not ready.ready:
            raise refusal(self._address, "unready")
        server = self._optional("ServerMetadata", message("Empty")(), "Server")
        config = self._optional("ModelConfig", model, "ConfigResponse")
        name = f"{server.name} {server.version}" if server else "a server"
        settings = MessageToDict(config.config, preserving_proto_field_name=True) if config else {}
        return Description.of(name, inputs, outputs, settings)

    def forms(self, feeds: Values) -> list[Form]:
        return ["binary"]

    def counts(self) -> tuple[int, int] | None:
        reply = self._optional("ModelStatistics", message("ModelName")(**self._model), "StatisticsResponse")
        if reply is None:
            return None
        requests = sum(each.requests.success.count for each in reply.versions)
        return requests, sum(each.executions for each in reply.versions)

    def infer(self, feeds: Values) -> Values:
        request = message("InferRequest")(**self._model, raw=map(to_bytes, feeds.values()))
        for name, array in feeds.items():
            request.inputs.add(name=name, datatype=datatype_of(array), shape=array.shape)
        reply = self._call("ModelInfer", request, "InferResponse")
        try:
            if reply.raw:
                tensors = zip(reply.outputs, reply.raw, strict=True)
                return {tensor.name: from_bytes(_info(tensor), data) for tensor, data in tensors}
            items = [[item for _, field in each.contents.ListFields() for item in field] for each in reply.outputs]
            return {each.name: from_items(_info(each), own) for each, own in zip(reply.outputs, items, strict=True)}
        except (BadReplyError, ValueError, OverflowError) as error:
            raise refusal(self._address, "malformed", error) from None

    def _optional(self, method: str, request: Any, reply_type: str) -> Any:
        """A method that only some servers have, or let everyone call."""
        try:
            return self._call(method, request, reply_type)
        except (RunError, UsageError):
            return None

    def _call(self, method: str, request: Any, reply_type: str) -> Any:
        path = f"/inference.GRPCInferenceService/{method}"
        stub = self._channel.unary_unary(path, type(request).SerializeToString, message(reply_type).FromString)
        headers = [(name.lower(), value) for name, value in self._address.headers.items()]
        pauses = list(RETRY_PAUSES)
        while True:
            try:
                return stub(request, timeout=self._timeout, metadata=headers)
            except grpc.RpcError as error:
                code, words = error.code().name, error.details() or ""
            if code != "UNAVAILABLE" or not pauses or _unavailability(words) != "busy":
                raise self._failure(code, words)
            time.sleep(pauses.pop(0))

    def _failure(self, code: str, words: str) -> Exception:
        if code == "UNAVAILABLE":
            return refusal(self._address, _unavailability(words), words)
        if code == "RESOURCE_EXHAUSTED" and "larger than max" in words:
            return refusal(self._address, "oversized", words)
        if code in _REFUSALS:
            return refusal(self._address, _REFUSALS[code], words)
        return RunError(one_line(self._address.redacted(f"{code}: {words}")))


def _unavailability(words: str) -> str:
    """gRPC has one code for all of these."""
    kinds = {"connect": "unreachable", "resolv": "unreachable", "not found": "unknown", "model": "unready"}
    return next((kind for word, kind in kinds.items() if word in words.lower()), "busy")


def _info(tensor: Any) -> TensorInfo:
    return TensorInfo.of(tensor.name, tensor.datatype, tensor.shape)
