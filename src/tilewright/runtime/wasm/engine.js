// Runs one linked WebAssembly module, in a page, a worker or Node.js. Every field of a context takes 8 bytes.

export const inNode = Boolean(globalThis.process?.versions?.node) && !globalThis.document;
// By way of a variable, so that a bundler for the browser does not look for it.
export const fromNode = (name) => import(/* webpackIgnore: true */ /* @vite-ignore */ `node:${name}`);

const PAGE = 65536, LINE = 128, MOST_PAGES = 65536, OUT_OF_MEMORY = -1;
const roundUp = (n, unit) => Math.ceil(n / unit) * unit;
export const count = (dims) => dims.reduce((a, b) => a * b, 1);

function erf(x) {
  if (!(Math.abs(x) < 6)) return Math.sign(x);
  let term = x, sum = x;
  for (let n = 1; Math.abs(term) > 1e-17 * Math.abs(sum); n++) sum += term *= (2 * x * x) / (2 * n + 1);
  return (2 / Math.sqrt(Math.PI)) * Math.exp(-x * x) * sum;
}

/** The C library's functions that generated code calls, where WebAssembly has no instruction. */
const { exp, log, sin, cos, tanh } = Math;
const pow = (x, y) => (x === 1 || (x === -1 && Math.abs(y) === Infinity) ? 1 : x ** y);
const LIBRARY = Object.entries({ exp, log, sin, cos, tanh, erf, pow, fmod: (x, y) => x % y });

export function imports(memory, host = {}) {
  const absent = () => 0; // only the caller's thread allocates, and starts others
  const env = { host_allocate: absent, host_release: absent, host_start: absent, ...host, memory };
  for (const [name, value] of LIBRARY) env[name] = env[`${name}f`] = value;
  return { env: { ...env, host_now: () => performance.now() } };
}

/** First fit, in a memory that only grows. */
class Heap {
  #used = []; // [start, end], in order

  constructor(memory, start) {
    Object.assign(this, { memory, start });
  }

  /** 0 if there is no room. */
  allocate(bytes) {
    let start = this.start, at = 0;
    for (; at < this.#used.length && start + bytes >= this.#used[at][0]; at++) start = this.#used[at][1];
    const end = roundUp(start + bytes + 1, LINE), lacking = end - this.memory.buffer.byteLength;
    try {
      if (lacking > 0) this.memory.grow(Math.ceil(lacking / PAGE));
    } catch {
      return 0;
    }
    this.#used.splice(at, 0, [start, end]);
    return start;
  }

  release(address) {
    this.#used = this.#used.filter(([start]) => start !== address);
  }
}

/** A phone may refuse to set aside all that 32 bits can address. */
function newMemory(initial, shared) {
  for (let maximum = MOST_PAGES; ; maximum /= 2) {
    try {
      return new WebAssembly.Memory({ initial, maximum, shared });
    } catch (error) {
      if (maximum <= 1024) throw error;
    }
  }
}

function browsersWorker(url) {
  try {
    return new Worker(new URL("./worker.js", import.meta.url), { type: "module" }); // as bundlers look for it
  } catch { // another origin's script can only be imported
    const script = new Blob([`import ${JSON.stringify(url)};`], { type: "text/javascript" });
    return new Worker(URL.createObjectURL(script), { type: "module" });
  }
}

async function startWorker(message) {
  const url = new URL("./worker.js", import.meta.url);
  const worker = inNode
    ? new (await fromNode("worker_threads")).Worker(url, { execArgv: [] })
    : browsersWorker(url);
  const failure = await new Promise((resolve) => {
    if (inNode) worker.once("message", resolve).once("error", resolve);
    else Object.assign(worker, { onmessage: (event) => resolve(event.data), onerror: resolve });
    worker.postMessage(message);
  });
  worker.unref?.();
  if (!failure) return worker;
  worker.terminate();
  throw new Error(`cannot start a thread from ${url}: ${failure.message ?? "it did not load"}. Serve that ` +
    "file beside the module, or load with { threads: 1 }.");
}

export class Engine {
  #workers = [];

  /** `program` describes the module, whose bytes are `code`. Fill `weights` before the first run. */
  static async create(code, program, threads) {
    if (threads === 1) (code = code.slice())[program.sharedFlag] = 1;
    const engine = new Engine(), module = await WebAssembly.compile(code);
    try {
      await engine.#start(module, program, threads);
    } catch (error) {
      await engine.release();
      throw error;
    }
    return engine;
  }

  async #start(module, program, threads) {
    const memory = newMemory(program.staticBytes / PAGE, threads > 1), heap = new Heap(memory, program.staticBytes);
    let started = 0;
    const { exports } = await WebAssembly.instantiate(module, imports(memory, {
      host_allocate: (bytes) => heap.allocate(Number(bytes)),
      host_release: (address) => heap.release(address >>> 0),
      host_start: (...call) => (this.#workers[started++].postMessage(call), 1),
    }));
    Object.assign(this, { program, threads, memory, heap, exports });

    const ports = [...program.inputs, ...program.outputs], stride = roundUp(program.scratchBytes, 4096);
    this.weights = this.#allocate(program.weightBytes);
    this.arena = this.#allocate(program.arenaBytes);
    this.tensors = this.#allocate(8 * ports.length);
    this.sizes = this.#allocate(8 * ports.reduce((n, port) => n + port.dims.length, 0));
    this.context = this.#allocate(80);
    this.blocks = this.#allocate(24 * program.blocks);
    const scratch = this.#allocate(threads * stride);
    const pool = exports.tw_pool_create(BigInt(threads)) >>> 0;
    this.#store(this.context, [0, pool, scratch, stride, threads, 0, 0, this.sizes, this.blocks]);
    exports.tw_prepare(this.context);
    while (this.#workers.length < threads - 1) {
      const stack = this.#allocate(program.stackBytes) + program.stackBytes;
      this.#workers.push(await startWorker({ module, memory, stack }));
    }
  }

  /** A view, which holds until the memory next grows. */
  bytes(address, length) {
    return new Uint8Array(this.memory.buffer, address, length);
  }

  /**
   * `inputs` are bytes, and `sizes` those of the inputs' named dimensions, in the order that they first appear.
   * It gives each output's bytes and dims, or else the number of the check that failed.
   */
  run(inputs, sizes) {
    try {
      return this.#attempt(inputs, sizes);
    } catch (error) { // what earlier runs left may be in the way
      if (!(error instanceof RangeError)) throw error;
      for (let k = 0; k < this.program.blocks; k++) this.heap.release(this.#load(this.blocks, 3 * k + 2));
      this.bytes(this.blocks, 24 * this.program.blocks).fill(0);
      return this.#attempt(inputs, sizes);
    }
  }

  #attempt(inputs, sizes) {
    const { outputs } = this.program, held = [], isFixed = (port) => port.dims.every(Number.isInteger);
    try {
      for (const { length } of inputs) held.push(this.#allocate(length));
      for (const port of outputs) held.push(isFixed(port) ? this.#allocate(count(port.dims) * port.itemBytes) : 0);
      inputs.forEach((bytes, k) => this.bytes(held[k], bytes.length).set(bytes));
      this.#store(this.tensors, held);
      this.#store(this.sizes, sizes);
      const start = performance.now();
      const status = this.exports.tw_main(this.context, this.weights, this.arena, this.tensors);
      this.milliseconds = performance.now() - start;
      if (status === OUT_OF_MEMORY) throw this.#outOfMemory("the model's intermediate results");
      if (status) return status;
      let next = sizes.length;
      return outputs.map((port, k) => {
        const dims = port.dims.map((n) => (Number.isInteger(n) ? n : this.#load(this.sizes, next++)));
        const address = this.#load(this.tensors, inputs.length + k);
        return { bytes: this.bytes(address, count(dims) * port.itemBytes).slice(), dims };
      });
    } finally {
      for (const address of held) this.heap.release(address);
    }
  }

  async release() {
    await Promise.all(this.#workers.splice(0).map((worker) => worker.terminate()));
    this.memory = this.heap = this.exports = null;
  }

  #allocate(bytes) {
    const address = this.heap.allocate(bytes);
    if (!address) throw this.#outOfMemory(`${bytes.toLocaleString("en")} bytes`);
    return address;
  }

  #outOfMemory(what) {
    return new RangeError(`out of memory for ${what}: WebAssembly has at most 4 GiB, and a phone less. Use ` +
      "smaller inputs, or a smaller model.");
  }

  #store(address, numbers) {
    new BigInt64Array(this.memory.buffer, address, numbers.length).set(numbers.map(BigInt));
  }

  #load(address, position) {
    return Number(new BigInt64Array(this.memory.buffer, address + 8 * position, 1)[0]);
  }
}
