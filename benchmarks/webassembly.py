"""Race exports for the web against onnxruntime-web's WebAssembly back end, in Node.js or in Chromium.

Both run in one process and take turns. Install the peer with `npm install onnxruntime-web`.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import tilewright as tw

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from web import feeding, in_chromium, in_node

PEER = "./node_modules/onnxruntime-web/dist"
HOSTS = {"node": (in_node, "onnxruntime-web"), "chromium": (in_chromium, f"{PEER}/ort.wasm.min.mjs")}
PEER_FILES = ("ort.wasm.min.mjs", "ort-wasm-simd-threaded.mjs", "ort-wasm-simd-threaded.wasm")
RACE = """
const ort = await import("MODULE"), model = await load({ threads: THREADS }); FEEDING
ort.env.wasm.numThreads = THREADS;
const session = await ort.InferenceSession.create(await read("model.onnx"), { executionProviders: ["wasm"] });
const tensors = {};
for (const [name, x] of Object.entries(feeds)) tensors[name] = new ort.Tensor(x.data, x.dims);
const runs = [() => model.run(tensors), () => session.run(tensors)], times = [[], []];
async function turn(run, milliseconds) {
  await new Promise((done) => setTimeout(done, 60)); // for the other's threads to stop spinning
  await run();
  let count = 0, start = performance.now();
  do await run(), count++; while (performance.now() - start < milliseconds);
  return (performance.now() - start) / count;
}
for (const run of runs) await turn(run, 1500); // in which the engine optimises the code
for (let n = 0; n < ROUNDS; n++) for (const k of [n % 2, 1 - n % 2]) times[k].push(await turn(runs[k], 100));
for (const [k, run] of runs.entries()) await save(`out${k}`, (await run())[model.outputs[0].name].data);
await Promise.all([model.release(), session.release()]);
return [times, model.device];
"""


def race(path, options):
    """The ratio of their time to ours, and a row of the table."""
    host, module = HOSTS[options.host]
    feeds = dict(np.load(path.with_suffix(".npz")))
    expected = onnxruntime.InferenceSession(path).run(None, feeds)[0].ravel()
    with tempfile.TemporaryDirectory() as name:
        tw.export(path, folder := Path(name), platform="web", name="model", threads=options.threads)
        own = [folder / "model.js", folder / "model.relaxed.wasm", *folder.glob("model_runtime/*")]
        (folder / "model.onnx").symlink_to(path.resolve())
        (folder / "node_modules").symlink_to(options.modules.resolve())
        sizes = [
            sum(x.stat().st_size for x in files) for files in (own, (folder / PEER / x for x in PEER_FILES))
        ]
        script = RACE.replace("MODULE", module).replace("THREADS", str(options.threads))
        script = script.replace("ROUNDS", str(options.rounds)).replace("FEEDING", feeding(folder, feeds))
        (ours, theirs), device = host(folder, script)
        answers = (np.fromfile(folder / f"out{k}", expected.dtype) for k in range(2))
        errors = [np.abs(x - expected).max() / np.abs(expected).max() for x in answers]
    ratio = statistics.median(b / a for a, b in zip(ours, theirs))
    cells = [path.stem, *(f"{statistics.median(x):.1f}" for x in (theirs, ours)), f"{ratio:.2f}"]
    cells += [f"{sizes[0] / 1e3:.0f} kB, {sizes[0] / sizes[1]:.1%}", *(f"{x:.0e}" for x in errors), device]
    return ratio, f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="NAME.onnx, with its inputs in NAME.npz")
    parser.add_argument("--host", choices=HOSTS, default="chromium")
    parser.add_argument("--modules", type=Path, default=Path("node_modules"), help="where the peer is")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=10)
    options, ratios = parser.parse_args(), []
    print("| Model | Theirs, ms | Ours, ms | Speed-up | Our code | Our error | Theirs | Instructions |")
    for path in options.models:
        ratio, row = race(path, options)
        ratios.append(ratio)
        print(row, flush=True)
    print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
