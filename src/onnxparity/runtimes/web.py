"""onnxruntime-web as WebAssembly or on WebGPU, in a Node process that `web.js` serves."""

from __future__ import annotations

import json
import shutil
import subprocess
import tempfile
import weakref
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.runtimes.ort import CLUTTER, passes_in, placement_in
from onnxparity.workers.runtime import Options, Placed, Remedy, Runtime, Session, external_data

_SERVER = Path(__file__).with_suffix(".js")
_LOADER = Path(__file__).with_name("web_loader.js")


class Web(Runtime):
    name = "web"
    options: ClassVar[dict[str, tuple[str, ...] | None]] = {
        "opt": ("none", "basic", "extended", "all"),
        "disable": None,
        "provider": ("wasm", "webgpu"),
        "cpu_nodes": None,
    }
    as_written: ClassVar[Options | None] = {"opt": "none"}
    follows_links = True

    def __init__(self) -> None:
        self._node: Any = None
        self._log: Any = None
        self._keys = count()
        self._dropped: list[int] = []

    def version(self) -> str:
        return str(self._ask("version")[0])

    def load(self, path: str, options: Options) -> Session:
        key = next(self._keys)
        self._ask("open", key=key, path=path, data=external_data(Path(path)), settings=_settings(options))

        def run(feeds: dict[str, Any]) -> dict[str, Any]:
            return self._ask("run", feeds, key=key)[1]

        weakref.finalize(run, self._dropped.append, key)
        return Placed(
            run, {"WebGpuExecutionProvider": 0, **placement_in(self._logged())} if _is_on_gpu(options) else {}
        )

    def passes(self, path: str, options: Options) -> list[str]:
        self._ask("log", path=path, data=external_data(Path(path)), settings=_settings(options))
        return passes_in(self._logged())

    def advice(self, passes: list[str]) -> str:
        settings = _settings({"disable": ",".join(passes)} if passes else {"opt": "none"})
        return f"InferenceSession.create(model, {json.dumps(settings)})"

    def script(self, options: Options) -> str:
        loader = _LOADER.read_text(encoding="utf-8").partition("\nmodule.exports")[0]
        packages = ["onnxruntime-web", "webgpu"] if _is_on_gpu(options) else ["onnxruntime-web"]
        return _SCRIPT.format(settings=_settings(options), loader=loader, packages=packages)

    def off_the_device(self, options: Options, nodes: list[str]) -> Remedy | None:
        if not _is_on_gpu(options):
            return None
        moved = {"cpu_nodes": ",".join(filter(None, [options.get("cpu_nodes"), *nodes]))}
        settings = json.dumps(_settings({"provider": "webgpu", **moved}))
        return Remedy("runtime-kernel", moved, "", f"InferenceSession.create(model, {settings})")

    def _ask(self, method: str, tensors: dict[str, Any] | None = None, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        """Send a line of JSON and the tensors' bytes, and read the same in reply."""
        if self._node is None:
            if not (node := shutil.which("node")):
                raise UsageError("@web needs Node.js, and there is no node on the PATH")
            self._log, pipe = tempfile.TemporaryFile(buffering=0), subprocess.PIPE  # noqa: SIM115
            self._node = subprocess.Popen([node, str(_SERVER)], stdin=pipe, stdout=pipe, stderr=self._log)
            weakref.finalize(self, self._node.communicate)
        self._log.truncate(self._log.seek(0))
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
            status = self._node.wait()
            raise SystemExit(f"{self._logged()}node exited with status {status}")  # and its sessions went with it
        reply = json.loads(line)
        if reply.get("code") == "MODULE_NOT_FOUND":
            package = "webgpu" if "'webgpu'" in reply["error"] else "onnxruntime-web"
            raise UsageError(f"Node does not find {package} from this folder: npm install {package}")
        if reply.get("code") == "NO_ADAPTER":
            raise UsageError(reply["error"])
        if "error" in reply:
            raise RuntimeError(CLUTTER.sub("", reply["error"]))
        return reply.get("result"), {name: self._array(**each) for name, each in reply["tensors"].items()}

    def _logged(self) -> str:
        """Give what the runtime has logged during the last request."""
        self._log.seek(0)
        return str(self._log.readall().decode(errors="replace"))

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
    if _is_on_gpu(options):
        on_cpu = {"forceCpuNodeNames": options["cpu_nodes"].split(",")} if "cpu_nodes" in options else {}
        settings["executionProviders"] = [{"name": "webgpu", **on_cpu}]
    elif "cpu_nodes" in options:
        raise UsageError("cpu_nodes= is for provider=webgpu")
    return settings


def _is_on_gpu(options: Options) -> bool:
    return options.get("provider") == "webgpu"


_SCRIPT = '''\
import json
import subprocess

PROGRAM = """
{loader}
const fs = require("fs");
const {{ path, data, feeds, settings }} = JSON.parse(fs.readFileSync(0));
const arrays = {{ float32: Float32Array, float64: Float64Array, float16: Uint16Array, int64: BigInt64Array,
  uint64: BigUint64Array, int32: Int32Array, uint32: Uint32Array, int16: Int16Array, uint16: Uint16Array,
  int8: Int8Array, uint8: Uint8Array, bool: Uint8Array }};
const numbers = (type, hex) => new arrays[type](new Uint8Array(Buffer.from(hex, "hex")).buffer);
const plain = ({{ type, dims, data }}) =>
  [type, dims, type == "string" ? data : Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString("hex")];
const externalData = Object.entries(data).map(([name, file]) => ({{ path: name, data: fs.readFileSync(file) }}));
runtimeFor(settings).then(async (ort) => {{
  const tensor = ([type, dims, data]) => new ort.Tensor(type, type == "string" ? data : numbers(type, data), dims);
  const session = await ort.InferenceSession.create(fs.readFileSync(path), {{ ...settings, externalData }});
  const outputs = await session.run(Object.fromEntries(session.inputNames.map((name) => [name, tensor(feeds[name])])));
  process.stdout.write(JSON.stringify(session.outputNames.map((name) => plain(outputs[name]))), () => process.exit());
}});
"""
fed = {{
    name: ["string", array.shape, array.ravel().tolist()] if array.dtype == object
    else [array.dtype.name, array.shape, array.tobytes().hex()]
    for name, array in feeds.items()
}}
data = {{file.name: str(file) for file in Path(path).parent.glob(Path(path).name + "?*")}}
request = json.dumps({{"path": path, "data": data, "feeds": fed, "settings": {settings!r}}})
for package in {packages!r}:
    if subprocess.run(["node", "-e", f"require.resolve('{{package}}')"]).returncode:
        raise ImportError(f"Node does not find {{package}} from this folder")
reply = subprocess.run(["node", "-e", PROGRAM], input=request, stdout=subprocess.PIPE, text=True, check=True).stdout
outputs = [
    (np.array(data, object) if type == "string" else np.frombuffer(bytes.fromhex(data), type)).reshape(dims)
    for type, dims, data in json.loads(reply)
]'''
