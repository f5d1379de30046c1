"""A served model as lines of Python that call it without this package."""

from typing import TYPE_CHECKING

from onnxparity.sides.base import Call
from onnxparity.sides.serving.address import HEADERS_VARIABLE
from onnxparity.sides.serving.messages import descriptor_bytes
from onnxparity.sides.serving.protocol import DATATYPES, datatype_of
from onnxparity.tensors.values import Values

if TYPE_CHECKING:
    from onnxparity.sides.serving.side import ServerSide

_HEADERS = f"""\
lines = filter(str.strip, os.environ.get("{HEADERS_VARIABLE}", "").splitlines())  # credentials, as "Name: value"
headers = [tuple(part.strip() for part in line.split(":", 1)) for line in lines]"""


_HTTP = """\
import http.client, json, os, ssl

feeds, types = {feeds}, {types}
{headers}
tensors = [dict(name=name, datatype=types[name], shape=x.shape, data=x.ravel().tolist()) for name, x in feeds.items()]
server = http.client.{connection}
server.request("POST", {route!r}, json.dumps(dict(inputs=tensors)), dict(headers))
reply = json.load(server.getresponse())
if "error" in reply:
    raise RuntimeError(reply["error"])
(output,) = (entry for entry in reply["outputs"] if entry["name"] == {output!r})
result = np.array(output["data"], {dtype!r}).reshape(output["shape"])"""


_GRPC = """\
import os

import grpc
from google.protobuf import descriptor_pool, message_factory

pool = descriptor_pool.DescriptorPool()
pool.AddSerializedFile({descriptor!r})
Request = message_factory.GetMessageClass(pool.FindMessageTypeByName("InferRequest"))
Reply = message_factory.GetMessageClass(pool.FindMessageTypeByName("InferResponse"))
feeds, types = {feeds}, {types}
{headers}
request = Request(name={model!r}, version={version!r}, raw=[array.tobytes() for array in feeds.values()])
for name, array in feeds.items():
    request.inputs.add(name=name, datatype=types[name], shape=array.shape)
channel = grpc.{channel}
infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer", Request.SerializeToString, Reply.FromString)
reply = infer(request, metadata=[(name.lower(), value) for name, value in headers])
index = [tensor.name for tensor in reply.outputs].index({output!r})
result = np.frombuffer(reply.raw[index], {dtype!r}).reshape(reply.outputs[index].shape)"""


def server_call(side: "ServerSide", feeds: str, arrays: Values, output: str) -> Call:
    address = side.address
    authority = address.ca_cert and str(address.ca_cert.absolute())
    shared = {
        "feeds": feeds,
        "types": {name: datatype_of(array) for name, array in arrays.items()},
        "headers": _HEADERS,
        "output": output,
        "dtype": "str" if side.outputs[output].dtype == DATATYPES["BYTES"] else str(side.outputs[output].dtype),
    }
    if address.scheme.startswith("http"):
        secure = f"HTTPSConnection({address.host!r}, context=ssl.create_default_context(cafile={authority!r}))"
        connection = secure if address.scheme == "https" else f"HTTPConnection({address.host!r})"
        return Call(_HTTP.format(connection=connection, route=f"{address.route}/infer", **shared), side.version())
    trusted = f"Path({authority!r}).read_bytes()" if authority else ""
    credentials = f"grpc.ssl_channel_credentials({trusted}), " if address.scheme == "grpcs" else ""
    opening = "secure_channel" if credentials else "insecure_channel"
    channel = f"{opening}({address.host!r}, {credentials}[('grpc.enable_http_proxy', 0)])"
    place = {"model": address.model, "version": address.version, "channel": channel}
    code = _GRPC.format(descriptor=descriptor_bytes(), **place, **shared)
    return Call(code, side.version())
