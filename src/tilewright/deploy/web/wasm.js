// The engine for WebAssembly, as model.js asks for one: with the best instructions and threads on offer.

import { Engine, fromNode, inNode } from "./engine.js";

/** Whether a function of three vectors is valid, if it ends in this instruction. */
function has(...opcode) {
  const body = [0, 0x20, 0, 0x20, 1, 0x20, 2, 0xfd, ...opcode, 0x0b];
  const types = [1, 8, 1, 0x60, 3, 0x7b, 0x7b, 0x7b, 1, 0x7b], functions = [3, 2, 1, 0];
  const code = [10, body.length + 2, 1, body.length, ...body];
  return WebAssembly.validate(Uint8Array.of(0, 0x61, 0x73, 0x6d, 1, 0, 0, 0, ...types, ...functions, ...code));
}

async function availableThreads() {
  if (!inNode) return globalThis.crossOriginIsolated && globalThis.Worker ? navigator.hardwareConcurrency : 1;
  const os = await fromNode("os");
  return os.availableParallelism?.() ?? os.cpus().length;
}

export async function create(variants, files, options) {
  if (!globalThis.WebAssembly || !has(0x52)) { // v128.bitselect
    throw new Error("this needs WebAssembly with SIMD: Chrome 91, Firefox 89, Safari 16.4, Node.js 18, or later.");
  }
  const chosen = variants.findIndex(({ relaxed }) => !relaxed || has(0x85, 2)); // f32x4.relaxed_madd
  if (chosen < 0) throw new Error("this model needs relaxed SIMD. Export it with no target, for other engines too.");
  const program = variants[chosen];
  const threads = Math.max(Math.min(options.threads ?? program.threads, await availableThreads()), 1);
  const engine = await Engine.create(await files[chosen](), program, threads);
  return {
    device: `WebAssembly with ${program.relaxed ? "relaxed " : ""}SIMD`,
    threads,
    loadWeights: (fill) => fill(engine.bytes(engine.weights, program.weightBytes)),
    run: (inputs, sizes) => engine.run(inputs, sizes),
    release: () => engine.release(),
  };
}
