"""The protocol over HTTP: with the binary extension where the server has it, and as JSON where it does not."""

import json
import math
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import httpx
import numpy as np

from onnxparity.errors import RunError, UsageError
from onnxparity.limits import MAX_REPLY_BYTES
from onnxparity.sides.serving.address import Address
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
from onnxparity.tensors.values import Array, Values, holds_floats, widened
from onnxparity.wording import one_line

_JSON_LENGTH = "Inference-Header-Content-Length"
_BUSY = (429, 502, 503, 504)
_MOST_REDIRECTS = 3
_NOT_FOR_JSON = {"FP16", "BF16"}
"""The types that most servers neither read nor write as JSON."""


@dataclass(frozen=True)
class _Reply:
    status: int
    headers: httpx.Headers
    body: bytes

    @property
    def error(self) -> str:
        with suppress(ValueError, KeyError, TypeError):
            reply = json.loads(self.body)  # a server made with FastAPI calls its own refusals "detail"
            return f"HTTP {self.status}: {reply['error' if 'error' in reply else 'detail']}"
        return f"HTTP {self.status}"


class Http:
    def __init__(self, address: Address, timeout: float) -> None:
        self._address = address
        self._timeout = timeout
        self._root = f"{address.scheme}://{address.host}{address.prefix}/v2"
        self._model = f"{address.scheme}://{address.host}{address.route}"
        self._is_binary: bool | None = None
        """None while unknown: some servers have the extension, and do not list it."""
        self._output_types: set[str] = set()
        try:
            trusted = ssl.create_default_context(cafile=address.ca_cert)
        except ssl.SSLError as error:
            raise UsageError(f"{address.ca_cert} is not a certificate in PEM form") from error
        # No proxy from the environment: the server that the user named is the only host to talk to.
        self._client = httpx.Client(headers=address.headers, verify=trusted, timeout=timeout, trust_env=False)

    def close(self) -> None:
        self._client.close()

    def describe(self) -> Description:
        reply = self._send(self._model)
        if reply.status != 200:
            is_unready = any(words in reply.error.lower() for words in ("not ready", "no available", "unavailable"))
            kind = "unready" if is_unready else "unknown" if reply.status < 500 else "busy"
            raise refusal(self._address, kind, reply.error)
        if (ready := self._send(f"{self._model}/ready", patient=False)).status in (400, 503):
            raise refusal(self._address, "unready", ready.error)
        server, config = self._optional(self._root), self._optional(f"{self._model}/config")
        with self._parsing():
            self._is_binary = "binary_tensor_data" in (server.get("extensions") or ()) or None
            metadata = json.loads(reply.body)
            inputs, outputs = ([_info(entry) for entry in metadata.get(key) or ()] for key in ("inputs", "outputs"))
            self._output_types = {info.datatype for info in outputs}
            name = f"{server.get('name', 'a server')} {server.get('version', '')}".strip()
            return Description.of(name, inputs, outputs, config)

    def counts(self) -> tuple[int, int] | None:
        with suppress(KeyError, TypeError, ValueError):
            versions = self._optional(f"{self._model}/stats")["model_stats"]
            successes = sum(int(version["inference_stats"]["success"]["count"]) for version in versions)
            return successes, sum(int(version["execution_count"]) for version in versions)
        return None

    def forms(self, feeds: Values) -> list[Form]:
        if self._is_binary:
            return ["binary"]
        is_finite = all(np.isfinite(widened(array)).all() for array in feeds.values() if holds_floats(array))
        forms: list[Form] = ["json"] if is_finite else ["json", "strict json"]
        if self._is_binary is False:
            return forms
        if not is_finite or _NOT_FOR_JSON & {*map(datatype_of, feeds.values()), *self._output_types}:
            return ["binary", *forms]
        return forms if self._output_types else [*forms, "binary"]  # an output that is not listed may be float16

    def _post(self, feeds: Values) -> _Reply:
        """Send the feeds in each form until one is taken, and remember whether binary was."""
        forms, errors = self.forms(feeds), {}
        for form in forms:
            try:
                reply = self._send(f"{self._model}/infer", *_request(feeds, form))
            except UsageError:
                if form != "binary" or self._is_binary:
                    raise
                continue  # a server that knows only JSON may just hang up
            if reply.status == 200:
                if "binary" in (form, forms[0]):
                    self._is_binary = form == "binary"
                return reply
            if reply.status == 404:
                raise refusal(self._address, "unknown", reply.error)
            errors[one_line(self._address.redacted(reply.error), 400 // len(forms))] = form
        raise RunError(
            "; ".join(error + (f" (as {form})" if len(errors) > 1 else "") for error, form in errors.items())
        )

    def infer(self, feeds: Values) -> Values:
        reply = self._post(feeds)
        with self._parsing():
            end = int(reply.headers.get(_JSON_LENGTH, len(reply.body)))
            outputs = {}
            for entry in json.loads(reply.body[:end])["outputs"]:
                info, size = _info(entry), (entry.get("parameters") or {}).get("binary_data_size")
                start, end = end, end + (size or 0)
                self._output_types = self._output_types | {info.datatype}
                outputs[info.name] = (
                    from_items(info, entry["data"]) if size is None else from_bytes(info, reply.body[start:end])
                )
            return outputs

    def _optional(self, url: str) -> dict[str, Any]:
        """An endpoint that only some servers have, or let everyone see."""
        with suppress(ValueError, UsageError):
            reply = self._send(url, patient=False)
            if reply.status == 200 and isinstance(found := json.loads(reply.body), dict):
                return found
        return {}

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except (BadReplyError, ValueError, TypeError, AttributeError, OverflowError) as error:
            raise refusal(self._address, "malformed", error) from None
        except KeyError as error:
            raise refusal(self._address, "malformed", f"it lacks {error}") from None

    def _send(
        self, url: str, body: bytes | None = None, headers: dict[str, str] | None = None, *, patient: bool = True
    ) -> _Reply:
        target = httpx.URL(f"{url}?{self._address.query}" if self._address.query else url)
        pauses = list(RETRY_PAUSES)
        for _ in range(1 + len(pauses) + _MOST_REDIRECTS):
            reply = self._exchange(target, body, headers)
            if reply.status in (401, 403):
                raise refusal(self._address, "denied", reply.error)
            if 300 <= reply.status < 400 and "location" in reply.headers:
                onward = target.join(reply.headers["location"])
                if (onward.scheme, onward.host, onward.port) != (target.scheme, target.host, target.port):
                    raise refusal(self._address, "redirected", f"{onward.scheme}://{onward.netloc.decode()}")
                target = onward
            elif reply.status not in _BUSY or not patient:
                return reply
            elif pauses:
                time.sleep(pauses.pop(0))
            else:
                raise refusal(self._address, "busy", reply.error)
        raise refusal(self._address, "malformed", "it redirects without end")

    def _exchange(
        self, url: httpx.URL, body: bytes | None, headers: dict[str, str] | None, *, is_first: bool = True
    ) -> _Reply:
        deadline = time.monotonic() + self._timeout
        oversized = refusal(self._address, "oversized", f"{MAX_REPLY_BYTES:,} bytes")
        # The causes are left out, since httpx quotes the whole URL in them.
        try:
            with self._client.stream("GET" if body is None else "POST", url, content=body, headers=headers) as response:
                if int(response.headers.get("content-length", 0)) > MAX_REPLY_BYTES:
                    raise oversized
                received = bytearray()
                for chunk in response.iter_bytes():
                    received += chunk
                    if len(received) > MAX_REPLY_BYTES:
                        raise oversized
                    if time.monotonic() > deadline:  # httpx only limits the wait for each chunk
                        raise httpx.ReadTimeout("")
                return _Reply(response.status_code, response.headers, bytes(received))
        except httpx.TimeoutException:
            raise refusal(self._address, "slow", f"{self._timeout:g} s") from None
        except httpx.ConnectError as error:
            raise refusal(self._address, "unreachable", error) from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            if is_first and isinstance(error, httpx.NetworkError | httpx.RemoteProtocolError):
                time.sleep(RETRY_PAUSES[0])  # after a failed request, MLServer drops a connection that it left open
                return self._exchange(url, body, headers, is_first=False)
            raise refusal(self._address, "malformed", error) from None


def _request(feeds: Values, form: Form) -> tuple[bytes, dict[str, str]]:
    entries: list[dict[str, Any]] = [
        {"name": name, "datatype": datatype_of(array), "shape": array.shape} for name, array in feeds.items()
    ]
    if form != "binary":
        for entry, array in zip(entries, feeds.values(), strict=True):
            entry["data"] = _items(array.reshape(-1), is_strict=form == "strict json")
        return json.dumps({"inputs": entries}).encode(), {"Content-Type": "application/json"}
    blocks = list(map(to_bytes, feeds.values()))
    for entry, block in zip(entries, blocks, strict=True):
        entry["parameters"] = {"binary_data_size": len(block)}
    head = json.dumps({"inputs": entries, "parameters": {"binary_data_output": True}}).encode()
    return b"".join([head, *blocks]), {"Content-Type": "application/octet-stream", _JSON_LENGTH: str(len(head))}


def _items(flat: Array, *, is_strict: bool) -> list[Any]:
    """In strict JSON a NaN is null, as MLServer reads it, and an infinity is a number that overflows its type."""
    if not holds_floats(flat):
        return flat.tolist()
    numbers = flat.astype(float)
    if is_strict and flat.itemsize < numbers.itemsize:
        numbers = numbers.clip(-1e300, 1e300)
    return [None if math.isnan(each) else each for each in numbers.tolist()] if is_strict else numbers.tolist()


def _info(entry: dict[str, Any]) -> TensorInfo:
    return TensorInfo.of(entry["name"], entry["datatype"], entry["shape"])
