// The engine for WebGPU, as model.js asks for one. runtime/gpu/webgpu_limits.py says how a kernel is called.
//
// The script's launches gather into a batch, which goes out when the script reads a result or ends.

import { script } from "./script.js";

const LONGEST_BATCH = 4096;
const padded = (bytes) => Math.ceil(Math.max(bytes, 1) / 16) * 16;

async function openDevice() {
  const otherwise = "Or export the model with no target, for WebAssembly.";
  if (!globalThis.navigator?.gpu) {
    throw new Error(globalThis.isSecureContext === false
      ? `WebGPU is missing, since the page is not secure. Serve it by HTTPS or from localhost. ${otherwise}`
      : `WebGPU is missing: there is no navigator.gpu here. Use a browser that has it. ${otherwise}`);
  }
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) throw new Error(`WebGPU finds no adapter. Turn on the browser's hardware acceleration. ${otherwise}`);
  const { maxBufferSize, maxStorageBufferBindingSize } = adapter.limits;
  const device = await adapter.requestDevice({ requiredLimits: { maxBufferSize, maxStorageBufferBindingSize } });
  return [device, [adapter.info?.vendor, adapter.info?.architecture].filter(Boolean).join(" ")];
}

class Engine {
  constructor(device, program, pipelines) {
    Object.assign(this, { device, program, pipelines, buffers: [], recording: null, lost: null });
    this.mostBytes = Math.min(device.limits.maxBufferSize, device.limits.maxStorageBufferBindingSize, 2 ** 31 - 1);
    device.lost.then((info) => (this.lost = info));
  }

  /** WebGPU reports an error late, and only to who asks. */
  async checked(job) {
    for (const filter of ["internal", "validation", "out-of-memory"]) this.device.pushErrorScope(filter);
    const [outcome] = await Promise.allSettled([job()]);
    const errors = await Promise.all([0, 1, 2].map(() => this.device.popErrorScope().catch(() => null)));
    if (this.lost) throw new Error(`the WebGPU device was lost: ${this.lost.message}. Load the model again.`);
    if (errors[0]) throw new RangeError(`out of GPU memory: ${errors[0].message}. Load it again, and use smaller inputs.`);
    for (const error of errors) if (error) throw new Error(`WebGPU failed: ${error.message}`);
    if (outcome.status === "rejected") throw outcome.reason;
    return outcome.value;
  }

  submit(encode) {
    const encoder = this.device.createCommandEncoder();
    encode(encoder);
    this.device.queue.submit([encoder.finish()]);
  }

  /** Makes a buffer at least that long, and keeps what it holds. */
  reserve(number, bytes) {
    const old = this.buffers[number], size = padded(Number(bytes));
    if (old?.size >= size) return;
    if (size > this.mostBytes) {
      throw new RangeError(`a tensor has ${bytes} bytes, and this WebGPU device allows ${this.mostBytes}. ` +
        "Use a smaller model or smaller inputs.");
    }
    const { STORAGE, COPY_SRC, COPY_DST } = GPUBufferUsage;
    const buffer = this.device.createBuffer({ size, usage: STORAGE | COPY_SRC | COPY_DST });
    if (old) this.submit((encoder) => encoder.copyBufferToBuffer(old, 0, buffer, 0, old.size));
    old?.destroy();
    this.buffers[number] = buffer;
    this.forget();
  }

  write(number, bytes) {
    this.reserve(number, bytes.length);
    const whole = bytes.length - (bytes.length % 4), last = new Uint8Array(4);
    last.set(bytes.subarray(whole));
    this.device.queue.writeBuffer(this.buffers[number], 0, bytes, 0, whole);
    if (whole < bytes.length) this.device.queue.writeBuffer(this.buffers[number], whole, last);
  }

  /** The first bytes of a buffer, after all the launches so far. */
  async read(number, bytes) {
    this.flush();
    const size = padded(bytes), { MAP_READ, COPY_DST } = GPUBufferUsage;
    const staging = this.device.createBuffer({ size, usage: MAP_READ | COPY_DST });
    try {
      this.submit((encoder) => encoder.copyBufferToBuffer(this.buffers[number], 0, staging, 0, size));
      await staging.mapAsync(GPUMapMode.READ);
      return staging.getMappedRange().slice(0, bytes);
    } finally {
      staging.destroy();
    }
  }

  async element(Type, number, position) {
    const at = Number(position);
    return new Type(this.inputs[number]?.buffer ?? await this.read(number, (at + 1) * Type.BYTES_PER_ELEMENT))[at];
  }

  launch(template, ...numbers) {
    const [x, y, z, ...sizes] = numbers.map(Number), { kernels, templates, mostBlocks } = this.program;
    if (Math.min(x, y, z) < 1) return;
    const grid = [Math.min(x, mostBlocks), y, z * Math.ceil(x / mostBlocks)];
    if (Math.max(...grid) > mostBlocks || [x, ...sizes].some((n) => Math.abs(n) >= 2 ** 31)) {
      throw new RangeError(`at these sizes kernel ${kernels[templates.at(template)[0]]} would count beyond 32 bits, ` +
        "which WebGPU cannot. Use smaller inputs.");
    }
    if (this.pending.push([template, grid, [x, ...sizes]]) === LONGEST_BATCH) this.flush();
  }

  /** The last batch's bindings are kept, since the next run is often the same. */
  flush() {
    const launches = this.pending.splice(0), key = JSON.stringify(launches);
    if (!launches.length) return;
    if (this.recording?.key !== key) {
      this.forget();
      this.recording = { key, ...this.record(launches) };
    }
    this.submit((encoder) => {
      const pass = encoder.beginComputePass();
      for (const [pipeline, bindings, grid] of this.recording.dispatches) {
        pass.setPipeline(pipeline);
        pass.setBindGroup(0, bindings);
        pass.dispatchWorkgroups(...grid);
      }
      pass.end();
    });
  }

  record(launches) {
    const { device, program: { templates, uniformWords } } = this, size = 4 * uniformWords;
    const words = new Int32Array(uniformWords * launches.length), { UNIFORM, COPY_DST } = GPUBufferUsage;
    const uniform = device.createBuffer({ size: words.byteLength, usage: UNIFORM | COPY_DST });
    const dispatches = launches.map(([template, grid, sizes], k) => {
      const [kernel, ...operands] = templates.at(template), pipeline = this.pipelines[kernel];
      const resources = [{ buffer: uniform, offset: k * size, size }, ...operands.map((n) => ({ buffer: this.buffers[n] }))];
      const entries = resources.map((resource, binding) => ({ binding, resource }));
      words.set(sizes, k * uniformWords);
      return [pipeline, device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries }), grid];
    });
    device.queue.writeBuffer(uniform, 0, words);
    return { uniform, dispatches };
  }

  forget() {
    this.recording?.uniform.destroy();
    this.recording = null;
  }

  async loadWeights(fill) {
    const weights = new Uint8Array(this.program.weightBytes);
    await fill(weights);
    this.program.leastBytes.forEach((bytes, number) => this.reserve(number, bytes));
    for (const [number, at, bytes] of this.program.constants) this.write(number, weights.subarray(at, at + bytes));
  }

  async run(inputs, given) {
    Object.assign(this, { inputs, pending: [] });
    inputs.forEach((bytes, number) => this.write(number, bytes));
    const { outputs, flags } = this.program, found = await script(this, given.map(BigInt));
    if (!Array.isArray(found)) return found;
    const results = outputs.map(async ([shape, itemBytes], k) => {
      const dims = shape.map((n) => n ?? Number(found.shift())), count = dims.reduce((a, b) => a * b, 1);
      return { dims, bytes: new Uint8Array(await this.read(inputs.length + k, count * itemBytes)) };
    });
    const failures = flags.map(async ([number, status]) => new Uint8Array(await this.read(number, 1))[0] && status);
    const [tensors, statuses] = await Promise.all([Promise.all(results), Promise.all(failures)]);
    return statuses.find(Boolean) ?? tensors;
  }
}

async function compile(device, { kernels, separator }, file) {
  const sources = new TextDecoder().decode(await file()).split(separator);
  return Promise.all(kernels.map((name, k) => {
    const compute = { module: device.createShaderModule({ code: sources[k] }) };
    return device.createComputePipelineAsync({ layout: "auto", compute }).catch(async (cause) => {
      const [first = cause] = (await compute.module.getCompilationInfo()).messages;
      throw new Error(`WebGPU cannot compile kernel ${name}: ${first.message}`, { cause });
    });
  }));
}

export async function create(program, [file]) {
  const [device, name] = await openDevice();
  const pipelines = await compile(device, program, file).catch((error) => {
    device.destroy();
    throw error;
  });
  const engine = new Engine(device, program, pipelines);
  return {
    device: name ? `WebGPU on ${name}` : "WebGPU",
    threads: 1,
    loadWeights: (fill) => engine.checked(() => engine.loadWeights(fill)),
    run: (inputs, sizes) => engine.checked(() => engine.run(inputs, sizes)),
    release: () => device.destroy(),
  };
}
