// Runs models on onnxruntime-web for web.py. A request or a reply is a line of JSON, and then the bytes of its tensors.
"use strict";
const fs = require("fs");
const { dirname, join } = require("path");
const { runtimeFor } = require("./web_loader.js");

const ARRAYS = {
  bool: Uint8Array, float16: Uint16Array, float32: Float32Array, float64: Float64Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};
const sessions = new Map();
let weights = {};

// Standard output is the channel. The runtime's log is read from standard error.
for (const level of ["debug", "log", "info"]) console[level] = console.error;

function read(size) {
  const bytes = new Uint8Array(size);
  for (let done = 0, count; done < size; done += count) {
    if (!(count = fs.readSync(0, bytes, done, size - done))) process.exit(0);
  }
  return bytes;
}

function readLine() {
  const bytes = [];
  for (let byte; (byte = read(1)[0]) !== 10; ) bytes.push(byte);
  return Buffer.from(bytes).toString();
}

function write(bytes) {
  for (let done = 0; done < bytes.length; ) done += fs.writeSync(1, bytes, done);
}

// Every piece of a model points into one file of weights, which is read again only when it has grown.
function externalData(folder, name) {
  const path = join(folder, name), size = fs.statSync(path).size;
  if (weights.path !== path || weights.data.length !== size) weights = { path, data: fs.readFileSync(path) };
  return { path: name, data: weights.data };
}

async function create({ path, data, settings }, logSeverityLevel) {
  const ort = await runtimeFor(settings), files = data.map((name) => externalData(dirname(path), name));
  const options = { ...settings, externalData: files, logSeverityLevel };
  return { ort, session: await ort.InferenceSession.create(fs.readFileSync(path), options) };
}

const methods = {
  async version() {
    const { versions } = (await runtimeFor()).env;
    return { result: `onnxruntime-web ${versions.web ?? versions.common}` };
  },
  async open(request) {
    // Only the verbose log tells which nodes run on the GPU.
    sessions.set(request.key, await create(request, request.settings.executionProviders ? 0 : 4));
  },
  async log(request) {
    await create(request, 1).then(({ session }) => session.release(), () => {});
  },
  async run({ key }, fed) {
    const { ort, session } = sessions.get(key), feeds = {};
    for (const name of session.inputNames) {
      const { type, dims, texts, bytes } = fed[name];
      feeds[name] = new ort.Tensor(type, texts ?? new ARRAYS[type](bytes.buffer), dims);
    }
    return { outputs: await session.run(feeds) };
  },
};

async function answer(request) {
  for (const key of request.dropped) {
    await sessions.get(key)?.session.release();
    sessions.delete(key);
  }
  const { result, outputs = {} } = (await methods[request.method](request, request.tensors)) ?? {};
  const tensors = {}, parts = [];
  for (const [name, { type, dims, data }] of Object.entries(outputs)) {
    tensors[name] = type === "string" ? { type, dims, texts: data } : { type, dims, size: data.byteLength };
    if (type !== "string") parts.push(new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
  }
  return [{ result, tensors }, parts];
}

(async () => {
  for (;;) {
    const request = JSON.parse(readLine());
    for (const tensor of Object.values(request.tensors)) tensor.bytes = read(tensor.size ?? 0);
    const [reply, parts] = await answer(request).catch((error) => [{ error: `${error.message ?? error}`, code: error.code }, []]);
    [Buffer.from(JSON.stringify(reply) + "\n"), ...parts].forEach(write);
  }
})();
