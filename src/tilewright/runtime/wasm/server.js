// Runs modules for node.py. A message is the length of some JSON, that JSON, and the blobs that it lists.

import { readSync, writeSync } from "node:fs";
import { Engine } from "./engine.js";

const socket = Number(process.argv[2]); // not a standard stream, since a worker would make those non-blocking
const engines = new Map();

function read(length) {
  const bytes = new Uint8Array(length);
  for (let done = 0, more; done < length; done += more) {
    if (!(more = readSync(socket, bytes, done, Math.min(length - done, 1 << 30)))) process.exit(); // Python has gone
  }
  return bytes;
}

function write(bytes) {
  for (let done = 0; done < bytes.length; ) done += writeSync(socket, bytes, done, Math.min(bytes.length - done, 1 << 30));
}

const requests = {
  async load({ id, program, threads, dropped }, [code, weights]) {
    for (const old of dropped) await engines.get(old)?.engine.release(), engines.delete(old);
    const engine = await Engine.create(code, program, threads);
    engine.bytes(engine.weights, weights.length).set(weights);
    engines.set(id, { engine });
    return [{}, []];
  },
  run({ id, sizes, poison }, inputs) {
    const { engine } = Object.assign(engines.get(id), { inputs, sizes });
    if (poison) engine.bytes(engine.arena, engine.program.arenaBytes).fill(255);
    const results = engine.run(inputs, sizes);
    if (!Array.isArray(results)) return [{ status: results }, []];
    return [{ dims: results.map((x) => x.dims) }, results.map((x) => x.bytes)];
  },
  again({ id }) {
    const { engine, inputs, sizes } = engines.get(id);
    engine.run(inputs, sizes);
    return [{ seconds: engine.milliseconds / 1000 }, []];
  },
};

for (;;) {
  const request = JSON.parse(Buffer.from(read(new DataView(read(4).buffer).getUint32(0, true))).toString());
  let answer, blobs = request.lengths.map(read);
  try {
    [answer, blobs] = await requests[request.verb](request, blobs);
  } catch (error) {
    [answer, blobs] = [{ error: String(error.message) }, []];
  }
  const text = Buffer.from(JSON.stringify({ ...answer, lengths: blobs.map((x) => x.length) }));
  [new Uint8Array(Uint32Array.of(text.length).buffer), text, ...blobs].forEach(write);
}
