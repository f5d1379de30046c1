// Loads the build of onnxruntime-web that suits a session's settings, from the user's own packages.
const users = require("module").createRequire(require("path").join(process.cwd(), "index.js"));

async function runtimeFor(settings) {
  const isOnGpu = Boolean(settings?.executionProviders);
  if (isOnGpu && !globalThis.navigator?.gpu) await installWebGpu();
  const ort = users(isOnGpu ? "onnxruntime-web/webgpu" : "onnxruntime-web");
  ort.env.wasm.numThreads = 1;
  return ort;
}

// Node has no WebGPU of its own. The package `webgpu` is Dawn, which Chrome uses too.
async function installWebGpu() {
  const { create, globals } = await import(require("url").pathToFileURL(users.resolve("webgpu")));
  // V8's optimizing compiler takes minutes over this build, and the first run waits for it.
  require("v8").setFlagsFromString("--liftoff-only");
  const gpu = create([]);
  if (!(await gpu.requestAdapter())) throw Object.assign(new Error("WebGPU finds no GPU here"), { code: "NO_ADAPTER" });
  Object.assign(globalThis, globals);
  Object.defineProperty(globalThis, "navigator", { value: { gpu, hardwareConcurrency: 1, userAgent: "" } });
  // Dawn's binding takes no shared memory, which is what the runtime's heap is, so it gets a copy.
  const { writeBuffer } = GPUQueue.prototype;
  GPUQueue.prototype.writeBuffer = function (buffer, offset, data, start = 0, size) {
    const view = ArrayBuffer.isView(data) ? data : new Uint8Array(data);
    return writeBuffer.call(this, buffer, offset, view.slice(start, size === undefined ? undefined : start + size));
  };
}

module.exports = { runtimeFor };
