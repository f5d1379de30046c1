"""Each kind of side as lines of Python that run it without this package."""

from collections.abc import Mapping, Sequence

from onnxparity.shrink.script import Call
from onnxparity.sides.arguments import Path
from onnxparity.sides.onnx_side import Engine
from onnxparity.sides.pytorch.side import ModuleSide
from onnxparity.sides.serving.address import HEADERS_VARIABLE
from onnxparity.sides.serving.messages import descriptor_bytes
from onnxparity.sides.serving.protocol import DATATYPES, datatype_of
from onnxparity.sides.serving.side import ServerSide
from onnxparity.tensors.values import DType, Values, is_text

Wiring = Mapping[str, tuple[str, DType]]


def feeds_text(wiring: Wiring, inputs: Values) -> str:
    def item(key: str, dtype: DType) -> str:
        wanted = "object" if is_text(dtype) else None if dtype == inputs[key].dtype else repr(dtype.name)
        return f"inputs[{key!r}]" + (f".astype({wanted})" if wanted else "")

    return "{" + ", ".join(f"{name!r}: {item(*source)}" for name, source in wiring.items()) + "}"


def engine_call(engine: Engine, path: str, feeds: str, output: int) -> Call:
    code = f"path = {path}\nfeeds = {feeds}\n{engine.runtime.script(engine.options)}\nresult = outputs[{output}]"
    return Call(code, engine.describe(), engine.options.get("python"), path)


_MODULE = """\
import runpy

import torch

def leaves(value):
    if isinstance(value, (torch.Tensor, bool, int, float)):
        return [torch.as_tensor(value)]
    items = value.values() if hasattr(value, "values") else value if hasattr(value, "__iter__") else ()
    return [leaf for item in items for leaf in leaves(item)]

{build}
with torch.no_grad():
    for feeds in [{calls}]:
        given = {{name: torch.from_numpy(array.copy()) for name, array in feeds.items()}}
        output = leaves(module({arguments}))[{output}]
result = (output.float() if output.dtype == torch.bfloat16 else output).cpu().numpy()"""


def module_call(side: ModuleSide, calls: Sequence[str], output: int) -> Call | None:
    """`calls` are the feeds of each call in turn. A live module cannot be built again."""
    if side.origin is None:
        return None
    file, function = side.origin.file.absolute(), side.origin.function
    build = f"module = torch.export.load({str(file)!r}).module()"
    if function:
        build = f"sys.path.insert(0, {str(file.parent)!r})\nmodule = runpy.run_path({str(file)!r})[{function!r}]()"
    arguments = ", ".join(f"{name}={text}" if name else text for name, text in side.call_text(_nested_text))
    code = _MODULE.format(build=build, calls=", ".join(calls), arguments=arguments, output=output)
    return Call(code if function else code.removeprefix("import runpy\n\n"), side.version(), side.origin.python)


def _nested_text(items: list[tuple[Path, str]], is_cache: bool) -> str:
    if not items[0][0]:
        return items[0][1]
    keys = dict.fromkeys(path[0] for path, _ in items)
    texts = {key: _nested_text([(path[1:], text) for path, text in items if path[0] == key], False) for key in keys}
    if not all(str(key).isdecimal() for key in keys):
        return "{" + ", ".join(f"{key!r}: {text}" for key, text in texts.items()) + "}"
    layers = f"({''.join(f'{texts[key]}, ' for key in sorted(keys, key=int))})"
    return f"__import__('transformers').DynamicCache({layers})" if is_cache else layers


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


def server_call(side: ServerSide, feeds: str, arrays: Values, output: str) -> Call:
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
    channel = (
        f"{'' if credentials else 'in'}secure_channel({address.host!r}, {credentials}[('grpc.enable_http_proxy', 0)])"
    )
    code = _GRPC.format(
        descriptor=descriptor_bytes(), model=address.model, version=address.version, channel=channel, **shared
    )
    return Call(code, side.version())
