"""A served model as lines of Python that call it without this package."""

from onnxparity.sides.serving.address import HEADERS_VARIABLE, Address
from onnxparity.sides.serving.messages import descriptor_bytes
from onnxparity.sides.serving.protocol import Form, datatype_of
from onnxparity.tensors.values import DType, Values, is_text

_PREAMBLE = f"""\
feeds, tensors = {{feeds}}, {{tensors}}
lines = filter(str.strip, os.environ.get("{HEADERS_VARIABLE}", "").splitlines())  # credentials, as "Name: value"
headers = dict(map(str.strip, line.split(":", 1)) for line in lines)

def packed(array):
    if array.dtype.kind not in "OU":
        return array.tobytes()
    return b"".join(len(word).to_bytes(4, "little") + word for word in map(str.encode, array.flat))

def unpacked(data, dtype):
    if dtype != "str":
        return np.frombuffer(data, dtype)
    words = []
    while data:
        end = 4 + int.from_bytes(data[:4], "little")
        words, data = [*words, data[4:end].decode()], data[end:]
    return np.array(words, str)
"""

_FORMS: dict[Form, str] = {
    "binary": """\
blocks = [packed(array) for array in feeds.values()]
entries = [dict(tensor, parameters=dict(binary_data_size=len(block))) for tensor, block in zip(tensors, blocks)]
head = json.dumps(dict(inputs=entries, parameters=dict(binary_data_output=True))).encode()
requests.append((b"".join([head, *blocks]), {"Content-Type": "application/octet-stream", LENGTH: str(len(head))}))""",
    "json": """\
entries = [dict(tensor, data=array.ravel().tolist()) for tensor, array in zip(tensors, feeds.values())]
requests.append((json.dumps(dict(inputs=entries)), {"Content-Type": "application/json"}))""",
    "strict json": """\
for entry in entries:  # for a server that refuses NaN and Infinity
    if entry["datatype"] in ("BF16", "FP16", "FP32", "FP64"):
        limit = np.inf if entry["datatype"] == "FP64" else 1e300
        entry["data"] = [None if x != x else max(-limit, min(x, limit)) for x in entry["data"]]
requests.append((json.dumps(dict(inputs=entries)), {"Content-Type": "application/json"}))""",
}

_HTTP = """\
import http.client, json, os, ssl

{preamble}
LENGTH, requests = "Inference-Header-Content-Length", []
{forms}
for body, framing in requests:
    server = http.client.{connection}
    server.request("POST", {route!r}, body, dict(headers, **framing))
    response = server.getresponse()
    reply = response.read()
    if response.status == 200:
        break
else:
    raise RuntimeError(reply.decode(errors="replace"))
end = int(response.getheader(LENGTH, len(reply)))
for output in json.loads(reply[:end])["outputs"]:
    size = (output.get("parameters") or dict()).get("binary_data_size")
    start, end = end, end + (size or 0)
    if output["name"] == {output!r}:
        result = np.array(output["data"], {dtype!r}) if size is None else unpacked(reply[start:end], {dtype!r})
        result = result.reshape(output["shape"])"""


_GRPC = """\
import os

import grpc
from google.protobuf import descriptor_pool, message_factory

pool = descriptor_pool.DescriptorPool()
pool.AddSerializedFile({descriptor!r})
Request = message_factory.GetMessageClass(pool.FindMessageTypeByName("InferRequest"))
Reply = message_factory.GetMessageClass(pool.FindMessageTypeByName("InferResponse"))
{preamble}
request = Request(name={model!r}, version={version!r}, inputs=tensors, raw=map(packed, feeds.values()))
channel = grpc.{channel}
infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer", Request.SerializeToString, Reply.FromString)
reply = infer(request, metadata=[(name.lower(), value) for name, value in headers.items()])
index = [tensor.name for tensor in reply.outputs].index({output!r})
items = [item for _, field in reply.outputs[index].contents.ListFields() for item in field]
result = unpacked(reply.raw[index], {dtype!r}) if reply.raw else np.array(items, {dtype!r})
result = result.reshape(reply.outputs[index].shape)"""


def server_code(
    address: Address, feeds: str, served: Values, output: str, dtype: DType | None, forms: list[Form]
) -> str:
    """`feeds` is an expression for the inputs, and `served` has them in the shapes in which they are sent."""
    authority = address.ca_cert and str(address.ca_cert.absolute())
    tensors = [{"name": name, "datatype": datatype_of(array), "shape": array.shape} for name, array in served.items()]
    type_name = None if dtype is None else "str" if is_text(dtype) else dtype.name
    preamble = _PREAMBLE.format(feeds=feeds, tensors=tensors)
    if "bfloat16" in (type_name, *(array.dtype.name for array in served.values())):
        preamble = f"import ml_dtypes\n\n{preamble}"
    shared = {"preamble": preamble, "output": output, "dtype": type_name}
    if address.scheme.startswith("http"):
        secure = f"HTTPSConnection({address.host!r}, context=ssl.create_default_context(cafile={authority!r}))"
        connection = secure if address.scheme == "https" else f"HTTPConnection({address.host!r})"
        sending = {"connection": connection, "route": f"{address.route}/infer"}
        return _HTTP.format(forms="\n".join(_FORMS[form] for form in forms), **sending, **shared)
    trusted = f"Path({authority!r}).read_bytes()" if authority else ""
    credentials = f"grpc.ssl_channel_credentials({trusted}), " if address.scheme == "grpcs" else ""
    opening = "secure_channel" if credentials else "insecure_channel"
    channel = f"{opening}({address.host!r}, {credentials}[('grpc.enable_http_proxy', 0)])"
    place = {"model": address.model, "version": address.version, "channel": channel}
    return _GRPC.format(descriptor=descriptor_bytes(), **place, **shared)
