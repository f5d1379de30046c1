"""onnxruntime-web as WebAssembly, in a Node process that `web.js` serves."""

from __future__ import annotations

import json
import re
import shutil
import subprocess
import weakref
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.runtimes.ort import CLUTTER, passes_in
from onnxparity.workers.runtime import Options, Runtime, Session

_SERVER = Path(__file__).with_suffix(".js")
_LOCATION = re.compile(rb"\n\x08location\x12([\x01-\x7f])")
"""How onnx.proto stores the name of a file of external data, up to its length. A worker need not have onnx."""


class Web(Runtime):
    name = "web"
    options: ClassVar[dict[str, tuple[str, ...] | None]] = {
        "opt": ("none", "basic", "extended", "all"),
        "disable": None,
    }
    as_written: ClassVar[Options | None] = {"opt": "none"}
    follows_links = True

    def __init__(self) -> None:
        self._node: Any = None
        self._keys = count()
        self._dropped: list[int] = []

    def version(self) -> str:
        return str(self._ask("version")[0])

    def load(self, path: str, options: Options) -> Session:
        key = next(self._keys)
        self._ask("open", key=key, path=path, data=_external_data(path), settings=_settings(options))

        def run(feeds: dict[str, Any]) -> dict[str, Any]:
            return self._ask("run", feeds, key=key)[1]

        weakref.finalize(run, self._dropped.append, key)
        return run

    def passes(self, path: str, options: Options) -> list[str]:
        log = self._ask("log", path=path, data=_external_data(path), settings=_settings(options))[0]
        return passes_in(log)

    def advice(self, passes: list[str]) -> str:
        settings = _settings({"disable": ",".join(passes)} if passes else {"opt": "none"})
        return f"InferenceSession.create(model, {json.dumps(settings)})"

    def script(self, options: Options) -> str:
        return _SCRIPT.format(settings=json.dumps(_settings(options)))

    def _ask(self, method: str, tensors: dict[str, Any] | None = None, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        """Send a line of JSON and the tensors' bytes, and read the same in reply."""
        if self._node is None:
            if not (node := shutil.which("node")):
                raise UsageError("@web needs Node.js, and there is no node on the PATH")
            self._node = subprocess.Popen([node, str(_SERVER)], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            weakref.finalize(self, self._node.communicate)
        arrays = {name: np.asarray(value) for name, value in (tensors or {}).items()}
        dropped, self._dropped[:] = list(self._dropped), []
        request = {
            "method": method,
            "tensors": {name: _header(each) for name, each in arrays.items()},
            "dropped": dropped,
        }
        with suppress(BrokenPipeError):  # it has ended since the last request, which the missing reply shows
            self._node.stdin.write(json.dumps({**request, **arguments}).encode() + b"\n")
            self._node.stdin.writelines(each.tobytes() for each in arrays.values() if each.dtype.kind not in "OUS")
            self._node.stdin.flush()
        if not (line := self._node.stdout.readline()):
            raise SystemExit(f"node exited with status {self._node.wait()}")  # and its sessions went with it
        reply = json.loads(line)
        if reply.get("code") == "MODULE_NOT_FOUND":
            raise UsageError("Node does not find onnxruntime-web from this folder: npm install onnxruntime-web")
        if "error" in reply:
            raise RuntimeError(CLUTTER.sub("", reply["error"]))
        return reply.get("result"), {name: self._array(**each) for name, each in reply["tensors"].items()}

    def _array(self, type: str, dims: list[int], size: int = 0, texts: list[str] | None = None) -> Any:
        flat = np.array(texts, object) if texts is not None else np.frombuffer(self._node.stdout.read(size), type)
        return flat.reshape(dims)


def _header(array: Any) -> dict[str, Any]:
    if array.dtype.kind in "OUS":
        return {"type": "string", "dims": array.shape, "texts": list(map(str, array.flat))}
    return {"type": array.dtype.name, "dims": array.shape, "size": array.nbytes}


def _settings(options: Options) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if "opt" in options:
        settings["graphOptimizationLevel"] = {"none": "disabled"}.get(options["opt"], options["opt"])
    if options.get("disable"):
        settings["extra"] = {"optimization": {"disable_specified_optimizers": options["disable"].replace(",", ";")}}
    return settings


def _external_data(path: str) -> list[str]:
    """List the files that hold a model's weights. WebAssembly sees no disk, so each must be handed in."""
    model = Path(path).read_bytes()
    names = {model[each.end() : each.end() + each[1][0]].decode(errors="replace") for each in _LOCATION.finditer(model)}
    folder = Path(path).parent
    return [
        name
        for name in names
        if ".." not in Path(name).parts and not Path(name).is_absolute() and (folder / name).is_file()
    ]


_SCRIPT = '''\
import json
import subprocess

PROGRAM = """
const ort = require("onnxruntime-web"), fs = require("fs");
ort.env.wasm.numThreads = 1;
const {{ path, data, feeds }} = JSON.parse(fs.readFileSync(0));
const arrays = {{ float32: Float32Array, float64: Float64Array, float16: Uint16Array, int64: BigInt64Array,
  uint64: BigUint64Array, int32: Int32Array, uint32: Uint32Array, int16: Int16Array, uint16: Uint16Array,
  int8: Int8Array, uint8: Uint8Array, bool: Uint8Array }};
const numbers = (type, hex) => new arrays[type](new Uint8Array(Buffer.from(hex, "hex")).buffer);
const tensor = ([type, dims, data]) => new ort.Tensor(type, type == "string" ? data : numbers(type, data), dims);
const plain = ({{ type, dims, data }}) =>
  [type, dims, type == "string" ? data : Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString("hex")];
const externalData = Object.entries(data).map(([name, file]) => ({{ path: name, data: fs.readFileSync(file) }}));
ort.InferenceSession.create(fs.readFileSync(path), {{ ...{settings}, externalData }}).then(async (session) => {{
  const outputs = await session.run(Object.fromEntries(session.inputNames.map((name) => [name, tensor(feeds[name])])));
  console.log(JSON.stringify(session.outputNames.map((name) => plain(outputs[name]))));
}});
"""
fed = {{
    name: ["string", array.shape, array.ravel().tolist()] if array.dtype == object
    else [array.dtype.name, array.shape, array.tobytes().hex()]
    for name, array in feeds.items()
}}
data = {{file.name: str(file) for file in Path(path).parent.glob(Path(path).name + "?*")}}
request = json.dumps({{"path": path, "data": data, "feeds": fed}})
if subprocess.run(["node", "-e", "require('onnxruntime-web')"]).returncode:
    raise ImportError("Node does not find onnxruntime-web from this folder")
reply = subprocess.run(["node", "-e", PROGRAM], input=request, stdout=subprocess.PIPE, text=True, check=True).stdout
outputs = [
    (np.array(data, object) if type == "string" else np.frombuffer(bytes.fromhex(data), type)).reshape(dims)
    for type, dims, data in json.loads(reply)
]'''
