"""Small loopback servers that have only a part of the protocol, or misbehave."""

import json
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import grpc
import ml_dtypes
import numpy as np
import pytest
import trustme
from helpers import chain, model, normal, only_finding, repro, run, saved
from hypothesis import given
from hypothesis import strategies as st

from onnxparity import UsageError, check, compare
from onnxparity.sides.serving.messages import message
from onnxparity.sides.serving.protocol import TensorInfo, datatype_of, from_bytes, from_items, to_bytes

SECRET = "s3cret-token"
TENSOR = {"datatype": "FP32", "shape": [4, 8]}
JSON_LENGTH = "Inference-Header-Content-Length"
NEGATION = chain("y = Neg(x)")


class Negating(BaseHTTPRequestHandler):
    """It has only the core of the protocol: no binary extension, no configuration, no statistics."""

    inputs = ("x",)

    def do_GET(self):
        self.server.requests.append((self.path, dict(self.headers)))
        self.answer(self.path.partition("?")[0].rpartition("/")[2], None)

    def do_POST(self):
        self.server.requests.append((self.path, dict(self.headers)))
        self.answer("infer", json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def answer(self, endpoint, request):
        if self.server.misbehave(self, endpoint):
            return
        if endpoint == "infer":
            first, *others = (np.array(entry["data"]) for entry in request["inputs"])
            self.reply(200, {"outputs": [{"name": "y", **TENSOR, "data": (sum(others) - first).tolist()}]})
        elif endpoint == "m":
            self.reply(
                200,
                {"inputs": [{"name": name, **TENSOR} for name in self.inputs], "outputs": [{"name": "y", **TENSOR}]},
            )
        else:
            self.reply(200 if endpoint == "ready" else 404, {})

    def reply(self, status, document, tail=b"", **headers):
        body = (document if isinstance(document, bytes) else json.dumps(document).encode()) + tail
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)
        return True

    def log_message(self, *_):
        pass


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def start(misbehave=lambda handler, endpoint: False, handler=Negating, tls=None):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), handler))
            server.misbehave, server.requests = misbehave, []
            server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/v2/models/m"
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start


def on(where, status, document, tail=b"", **headers):
    return lambda handler, endpoint: endpoint == where and handler.reply(status, document, tail, **headers)


def short_binary_reply():
    head = json.dumps({"outputs": [{"name": "y", **TENSOR, "parameters": {"binary_data_size": 0}}]}).encode()
    return on("infer", 200, head, Inference_Header_Content_Length=len(head))


def test_plain_json_with_nan(serve):
    inputs = {"x": np.where(np.eye(4, 8), np.nan, 1.5)}
    assert compare(NEGATION, serve().url, inputs).verdict == "identical"
    assert "shows no inner values" in only_finding(compare(chain("y = Abs(x)"), serve().url), "unexplained").summary


def test_the_local_file_shows_that_names_are_swapped(serve):
    server = serve(handler=type("Subtracting", (Negating,), {"inputs": ("a", "b")}))
    only_finding(
        compare(model("(float[4,8] a, float[4,8] b) => (float[4,8] y) { y = Sub(a, b) }"), server.url), "names-swapped"
    )


class Computing(Negating):
    """It gives y = `function`(x). Like KServe, it has the binary extension unlisted, and no float16 in JSON."""

    metadata = {"inputs": [], "outputs": []}  # noqa: RUF012
    has_binary = True
    function = None

    def do_GET(self):
        self.reply(*((200, self.metadata) if self.path.endswith(("/m", "/ready")) else (404, {})))

    def do_POST(self):
        body, length = self.rfile.read(int(self.headers["Content-Length"])), self.headers[JSON_LENGTH]
        self.server.requests.append("binary" if length else "json")
        if length and not self.has_binary:
            return self.reply(422, {"detail": "not JSON"})
        end = int(length or len(body))
        (entry,) = json.loads(body[:end])["inputs"]
        info = TensorInfo.of("x", entry["datatype"], entry["shape"])
        y = type(self).function(from_bytes(info, body[end:]) if length else from_items(info, entry["data"]))
        output = {"name": "y", "datatype": datatype_of(y), "shape": y.shape}
        if length:
            head = json.dumps({"outputs": [output | {"parameters": {"binary_data_size": y.nbytes}}]}).encode()
            return self.reply(200, head, y.tobytes(), Inference_Header_Content_Length=len(head))
        if self.has_binary and "FP16" in (info.datatype, output["datatype"]):
            return self.reply(400, {"error": "FP16 cannot be JSON"})
        return self.reply(200, {"outputs": [output | {"data": y.ravel().tolist()}]})


def computing(function, x=None, y=None, **settings):
    """With no types and shapes for x and y, its metadata lists neither."""
    if x:
        entries = [[{"name": name, "datatype": each[0], "shape": each[1:]}] for name, each in (("x", x), ("y", y))]
        settings["metadata"] = dict(zip(("inputs", "outputs"), entries, strict=True))
    return type("Server", (Computing,), {"function": function} | settings)


MAXIMA = model("(float[batch,3] x) => (float[batch] y) { y = ReduceMax<keepdims=0, axes=[1]>(x) }")


@pytest.mark.parametrize("listed", [(), (("FP32", -1, 3), ("FP32", -1, 1))], ids=["unlisted", "listed"])
@pytest.mark.parametrize(
    ("function", "verdict"),
    [
        (lambda x: x.max(1)[:, None], "identical"),
        (lambda x: x.min(1)[:, None], "different"),
        (lambda x: x.max(1)[::-1, None], "different"),
        (lambda x: x.max(1)[None, :], "different"),
        (lambda x: x.max(1)[:, None].repeat(2, 1), "different"),
    ],
    ids=["right", "other values", "another order", "a row", "two columns"],
)
def test_a_vector_may_come_as_a_column_but_no_fault_beside_that(serve, listed, function, verdict):
    url = serve(handler=computing(function, *listed)).url
    assert compare(MAXIMA, url).verdict == compare(url, MAXIMA).verdict == verdict


def test_an_axis_of_1_is_no_excuse_for_a_matrix(serve):
    assert compare(NEGATION, serve(handler=computing(lambda x: -x[..., None])).url).verdict == "different"


@pytest.mark.parametrize("metadata", [{"inputs": [], "outputs": []}, {"inputs": None}, {"name": "m"}])
def test_metadata_with_no_inputs_needs_a_file_or_inputs(serve, metadata):
    url = serve(handler=computing(np.negative, metadata=metadata)).url
    assert compare(NEGATION, url).ok and check(url, {"x": normal(4, 8)}).ok
    assert compare(url, url, {"x": normal(4, 8)}).ok
    for sides in ([url], [url, url]):
        with pytest.raises(UsageError, match="lists no inputs: pass them with --inputs"):
            (compare if sides[1:] else check)(*sides)


@pytest.mark.parametrize(
    ("given", "handler"),
    [
        ("float16", computing(np.negative, ("FP16", 4), ("FP16", 4))),
        ("float16", computing(np.negative)),
        ("float16", computing(np.negative, has_binary=False)),
        ("float", computing(lambda x: -x.astype(np.float16), ("FP32", 4), ("FP16", 4))),
        ("float", computing(lambda x: -x.astype(np.float16))),
    ],
    ids=["listed", "unlisted", "only JSON", "a listed output", "an unlisted output"],
)
def test_float16_goes_in_the_form_that_the_server_takes(serve, given, handler):
    text, server = f"({given}[4] x) => (float16[4] y) {{ h = Cast<to=10>(x) y = %s(h) }}", serve(handler=handler)
    assert compare(saved(model(text % "Abs"), "model.onnx"), server.url, repro="repro").verdict == "different"
    # Only the first request may be in a form that the server refuses.
    assert set(server.requests[1:]) == {"binary" if handler.has_binary else "json"}
    assert repro() == 1
    assert compare(saved(model(text % "Neg"), "model.onnx"), server.url).ok and repro() == 0


def test_a_sweep_against_a_server_that_lists_nothing(serve):
    Path("data").mkdir()
    for seed in range(3):
        np.savez(f"data/{seed}.npz", x=normal(seed + 1, 3, seed=seed))
    for reduce, code in ((np.max, 0), (np.min, 1)):
        url = serve(handler=computing(partial(reduce, axis=1, keepdims=True))).url
        assert run("sweep", saved(MAXIMA, "model.onnx"), url, "--inputs", "data").code == code


def test_a_dropped_connection_is_tried_once_more(serve):
    drops = [True]
    assert check(serve(lambda handler, endpoint: endpoint == "infer" and drops and drops.pop()).url).ok
    server = serve(lambda handler, endpoint: endpoint == "infer")
    with pytest.raises(UsageError, match="breaks the Open Inference Protocol"):
        check(server.url)
    assert sum(path.endswith("infer") for path, _ in server.requests) == 2


@pytest.mark.parametrize(
    ("misbehave", "phrase"),
    [
        (on("m", 404, {"error": "unknown model"}), 'has no model "m"'),
        (on("ready", 400, {}), "is not ready"),
        (on("m", 401, {}), "refuses access"),
        (on("m", 200, b"<html>a login page</html>"), "breaks the Open Inference Protocol"),
        (on("infer", 200, {"outputs": []}), 'lacks the output "y"'),
        (on("infer", 200, {"outputs": [{"name": "y", **TENSOR, "data": [1]}]}), "does not fit its shape"),
        (short_binary_reply(), "has 0 bytes, where its shape"),
        (on("infer", 200, b"{", Content_Length=999), "breaks the Open Inference Protocol"),
        (on("infer", 200, b"{", Content_Length=2**40), "past the limit on its size"),
        (on("m", 307, {}, Location="/v2/models/m"), "redirects without end"),
        (lambda handler, endpoint: time.sleep(1.5) or True, "no answer in time"),
    ],
)
def test_each_failure_gets_one_clear_message(serve, misbehave, phrase):
    with pytest.raises(UsageError, match=phrase):
        check(serve(misbehave).url, timeout=1)


def test_a_reply_of_unstated_length_is_cut_off_at_the_limit(serve, monkeypatch):
    def endless(handler, endpoint):
        handler.send_response(200)
        handler.end_headers()
        handler.wfile.write(b" " * 5000)
        return True

    monkeypatch.setattr("onnxparity.sides.serving.http.MAX_REPLY_BYTES", 1000)
    with pytest.raises(UsageError, match="past the limit"):
        check(serve(endless).url)


@pytest.mark.parametrize("form", ["http://127.0.0.1:{}/v2/models/m", "grpc://127.0.0.1:{}/m"])
def test_a_refused_connection(form):
    with socket.socket() as bound:  # it holds the port, and does not listen
        bound.bind(("127.0.0.1", 0))
        outcome = run("check", form.format(bound.getsockname()[1]))
    assert outcome.code == 2 and "cannot connect" in outcome.err and outcome.err.count("\n") == 1


def test_retries_are_few(serve):
    server = serve(on("infer", 503, {}))
    with pytest.raises(UsageError, match="after 3 tries"):
        check(server.url)
    assert sum(path.endswith("infer") for path, _ in server.requests) == 3
    refusals = [True]
    assert check(serve(lambda handler, endpoint: refusals and refusals.pop() and handler.reply(503, {})).url).ok


def test_a_model_that_rejects_an_input_has_crashed(serve):
    result = compare(NEGATION, serve(on("infer", 500, {"error": "kernel fault"})).url)
    assert result.verdict == "crashed" and "kernel fault" in result.findings[0].summary


def test_a_redirect_is_followed_on_its_own_host_only(serve):
    elsewhere = serve()
    with pytest.raises(UsageError, match="redirects to another host"):
        check(serve(on("m", 307, {}, Location=elsewhere.url)).url, headers={"Authorization": SECRET})
    assert not elsewhere.requests
    moved = serve(lambda handler, _: "/old/" in handler.path and handler.reply(308, {}, Location=handler.path[4:]))
    assert check(moved.url.replace("/v2", "/old/v2")).ok


@pytest.mark.parametrize("how", ["flag", "environment", "userinfo", "query"])
def test_credentials_reach_the_server_and_nothing_else(serve, monkeypatch, how):
    def echoing(handler, endpoint):
        is_first = sum(path.partition("?")[0].endswith("infer") for path, _ in handler.server.requests) == 1
        return (
            endpoint == "infer"
            and not is_first
            and handler.reply(400, {"error": f"{handler.path} {handler.headers['Authorization']}"})
        )

    server = serve(echoing)
    url = {"userinfo": server.url.replace("//", f"//me:{SECRET}@"), "query": f"{server.url}?key={SECRET}"}.get(
        how, server.url
    )
    if how == "environment":
        monkeypatch.setenv("ONNXPARITY_HEADERS", f"X-Other: 1\nAuthorization: Bearer {SECRET}")
    flags = ["--header", f"Authorization: Bearer {SECRET}"] * (how == "flag")
    outcome = run("compare", saved(NEGATION, "model.onnx"), url, *flags, "--json", "report.json")
    path, headers = server.requests[-1]
    sent = path.partition("=")[2] or headers["Authorization"].split()[1]
    assert outcome.code == 1 and "***" in outcome.out and "To replay it" in outcome.out
    written = outcome.out + outcome.err + Path("report.json").read_text()
    assert SECRET not in written and sent not in written


@pytest.fixture
def certificate():
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    return authority.issue_cert("127.0.0.1")


def test_https(serve, certificate):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    certificate.configure_cert(tls)
    url = serve(tls=tls).url
    assert check(url, ca_cert="ca.pem").ok
    with pytest.raises(UsageError, match="certificate verify failed"):
        check(url)


def test_grpc_with_tls_credentials_and_typed_contents(certificate):
    def metadata(request, context):
        if dict(context.invocation_metadata()).get("authorization") != SECRET:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "who are you?")
        return message("Metadata")(
            inputs=[{"name": "x", **TENSOR}], outputs=[{"name": "y", **TENSOR}]
        ).SerializeToString()

    def infer(request, context):
        values = -np.frombuffer(message("InferRequest").FromString(request).raw[0], np.float32)
        return message("InferResponse")(
            outputs=[{"name": "y", **TENSOR, "contents": {"floats": values}}]
        ).SerializeToString()

    methods = {"ModelMetadata": metadata, "ModelInfer": infer}
    handlers = {name: grpc.unary_unary_rpc_method_handler(method) for name, method in methods.items()}
    server = grpc.server(
        ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)]
    )
    keys = [(certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes())]
    url = f"grpcs://127.0.0.1:{server.add_secure_port('127.0.0.1:0', grpc.ssl_server_credentials(keys))}/m"
    server.start()
    try:
        assert compare(NEGATION, url, headers={"Authorization": SECRET}, ca_cert="ca.pem").verdict == "identical"
        with pytest.raises(UsageError, match="refuses access"):
            check(url, ca_cert="ca.pem")
    finally:
        server.stop(None)


@given(st.lists(st.text(st.characters(codec="utf-8")), max_size=5), st.lists(st.integers(-99, 99), max_size=5))
def test_strings_and_bfloat16_come_back_from_their_bytes(words, numbers):
    for array in (np.array(words, object), np.array(numbers, ml_dtypes.bfloat16)):
        assert from_bytes(TensorInfo("x", datatype_of(array), array.shape), to_bytes(array)).tolist() == array.tolist()
