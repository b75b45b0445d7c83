// What every exported model shares: checking its feeds, and reading its files.
//
// `create(description, files, options)` makes an engine: { device, threads, loadWeights(fill), run(inputs, sizes),
// release() }. Each of `files` reads one file of code. `fill(target)` reads the weights into a Uint8Array.
// `run` takes each input's bytes and the named sizes in the order that they first appear.
// It gives each output's { bytes, dims }, or else the number of a failure.

const inNode = Boolean(globalThis.process?.versions?.node) && !globalThis.document;
const quoted = JSON.stringify;
const shapeOf = (dims) => `[${dims.join(", ")}]`;

/** A file's contents, a piece at a time. A string is a path in Node.js, unless it starts with a scheme. */
async function* pieces(source) {
  if (source instanceof ArrayBuffer || source instanceof Uint8Array) {
    return yield source instanceof Uint8Array ? source : new Uint8Array(source);
  }
  try {
    if (inNode && !/^(https?|data|blob):/.test(source)) {
      const { createReadStream } = await import(/* webpackIgnore: true */ /* @vite-ignore */ `node:${"fs"}`);
      return yield* createReadStream(/^file:/.test(source) ? new URL(source) : source, { highWaterMark: 1 << 22 });
    }
    const response = await fetch(source);
    if (!response.ok) throw new Error(`the server answered ${response.status}`);
    for (let next, reader = response.body.getReader(); !(next = await reader.read()).done; ) yield next.value;
  } catch (cause) {
    throw new Error(`cannot read ${source}: ${cause.message}. Check that it lies beside the module, and that ` +
      "a page comes from a server and not from a file.", { cause });
  }
}

function hasChecksum(words, checksum) {
  let sum = 0, sums = 0;
  for (let k = 0; k < words.length; k++) sums = (sums + (sum = (sum + words[k]) | 0)) | 0;
  return sum >>> 0 === checksum[0] && sums >>> 0 === checksum[1];
}

async function readCode(url, checksum) {
  const found = [];
  for await (const piece of pieces(url)) found.push(piece);
  const code = new Uint8Array(await new Blob(found).arrayBuffer());
  if (hasChecksum(code, checksum)) return code;
  throw new Error(`${url} is cut short, damaged or another model's. Copy it again, and clear any cache of it.`);
}

async function readWeights(source, { header, bytes, checksum }, target, progress) {
  const subject = typeof source === "string" || source instanceof URL ? `the weights in ${source}` : "the weights";
  const total = header.length + bytes;
  let loaded = 0;
  for await (const piece of pieces(source)) {
    const head = piece.subarray(0, Math.max(header.length - loaded, 0));
    if (head.some((byte, k) => byte !== header[loaded + k]) || loaded + piece.length > total) {
      throw new Error(`${subject} are not this model's. Use the .weights file that was exported with it.`);
    }
    if (piece.length > head.length) target.set(piece.subarray(head.length), loaded + head.length - header.length);
    loaded += piece.length;
    progress?.(loaded, total);
  }
  if (loaded < total) throw new Error(`${subject} are cut short, at ${loaded} of ${total} bytes. Copy them again.`);
  const words = new Int32Array(target.buffer, target.byteOffset, bytes / 4);
  if (!hasChecksum(words, checksum)) throw new Error(`${subject} are damaged. Copy them again.`);
}

/** The input's bytes. `sizes` learns the value of each named dimension. */
function checked(port, tensor, sizes) {
  const subject = `input ${quoted(port.name)}`, { data, dims, type = port.type } = tensor ?? {};
  if (!ArrayBuffer.isView(data) || !Array.isArray(dims)) {
    throw new TypeError(`${subject} must be { data, dims }, with a ${port.array} and the sizes ${shapeOf(port.dims)}.`);
  }
  const array = data[Symbol.toStringTag], others = { float16: "Float16Array", uint8: "Uint8ClampedArray" };
  if ((array !== port.array && array !== others[port.type]) || type !== port.type) {
    const given = type === port.type ? `in a ${array}` : type;
    throw new TypeError(`${subject} is ${given}, but the model takes ${port.type} in a ${port.array}.`);
  }
  const fits = (n, axis) => n === port.dims[axis] || (typeof port.dims[axis] === "string" && Number.isSafeInteger(n) && n >= 0);
  if (dims.length !== port.dims.length || !dims.every(fits)) {
    throw new RangeError(`${subject} has the dims ${shapeOf(dims)}, but the model takes ${shapeOf(port.dims)}.`);
  }
  const count = dims.reduce((a, b) => a * b, 1);
  if (data.length !== count) {
    throw new RangeError(`${subject} has ${data.length} elements, but the dims ${shapeOf(dims)} need ${count}.`);
  }
  port.dims.forEach((name, axis) => {
    if (typeof name !== "string") return;
    if ((sizes.get(name) ?? dims[axis]) !== dims[axis]) {
      throw new RangeError(`the size ${quoted(name)} is ${dims[axis]} in ${subject}, but was ${sizes.get(name)} before.`);
    }
    sizes.set(name, dims[axis]);
  });
  return new Uint8Array(data.buffer, data.byteOffset, data.byteLength).slice();
}

function checkNames(feeds, ports) {
  const names = ports.map((port) => port.name), given = Object.keys(feeds ?? {});
  const problems = [
    ...given.filter((name) => !names.includes(name)).map((name) => `unknown input ${quoted(name)}`),
    ...names.filter((name) => !given.includes(name)).map((name) => `missing input ${quoted(name)}`),
  ];
  const expected = ports.map((port) => `${quoted(port.name)}: ${port.type}${shapeOf(port.dims)}`).join(", ");
  if (problems.length) throw new TypeError(`${problems.join("; ")}. The model takes ${expected || "no inputs"}.`);
}

const forgotten = new FinalizationRegistry((release) => release()); // since workers are never collected

export async function loadModel(description, create, urls, ownWeights, options) {
  if (typeof options !== "object") throw new TypeError("load takes an object, such as { weights, threads }.");
  const { threads, weights = ownWeights, progress, ...others } = options;
  for (const name of Object.keys(others)) {
    throw new TypeError(`unknown option ${quoted(name)}. The options are threads, weights and progress.`);
  }
  if (threads !== undefined && !(Number.isInteger(threads) && threads > 0)) {
    throw new RangeError(`threads must be a whole number, 1 or more, not ${threads}.`);
  }
  if (typeof weights !== "string" && ![URL, ArrayBuffer, Uint8Array].some((kind) => weights instanceof kind)) {
    throw new TypeError("weights must be a string, a URL, an ArrayBuffer or a Uint8Array.");
  }
  const files = urls.map((url, k) => () => readCode(url, description.code[k]));
  const { inputs, outputs } = description, engine = await create(description.engine, files, { threads });
  try {
    await engine.loadWeights((target) => readWeights(weights, description.weights, target, progress));
  } catch (error) {
    await engine.release();
    throw error;
  }
  let turn = Promise.resolve(), runs = 0n, released;
  const inTurn = (job) => {
    const result = turn.then(job);
    turn = result.catch(() => {});
    return result;
  };
  const model = {
    inputs: structuredClone(inputs),
    outputs: structuredClone(outputs),
    device: engine.device,
    threads: engine.threads,
    async run(feeds) {
      if (released) throw new Error("the model has been released. Load it again.");
      checkNames(feeds, inputs);
      const sizes = new Map(), bytes = inputs.map((port) => checked(port, feeds[port.name], sizes));
      if (description.countsRuns) bytes.push(new Uint8Array(BigInt64Array.of(runs++).buffer));
      const results = await inTurn(() => engine.run(bytes, [...sizes.values()]));
      if (!Array.isArray(results)) throw new RangeError(description.failures[results - 1]);
      return Object.fromEntries(outputs.map(({ name, type, array }, k) => (
        [name, { data: new globalThis[array](results[k].bytes.buffer), dims: results[k].dims, type }]
      )));
    },
    release: () => (released ??= inTurn(() => engine.release())),
  };
  forgotten.register(model.run, model.release);
  return model;
}
