"""Five seconds of our tuning against 128 trials of TVM's MetaSchedule, on Linux.

Both sides tune on the same cores, one after the other, and each winner is checked against NumPy. Both get
float32, row-major activations in and out, and constant weights that they may pack beforehand. Ours is a
one-node ONNX model, and its time is a whole call from Python, with any change of layout. TVM's is its own
`time_evaluator`'s. TVM's space has only the direct algorithm, so we tune both with and without the others.
The winners then take turns, and a ratio is the median over the rounds.

TVM needs an environment of its own:
    python -m venv tvm && tvm/bin/pip install "apache-tvm==0.27.*" apache-tvm-ffi==0.1.14.post1 \\
        xgboost-cpu psutil cloudpickle tornado
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import tilewright as tw
from tilewright.select import selector
from tilewright.select.records import read_records
from tilewright.target import parse_target

KERNELS = {"matmul": ((128, 384), (384, 1536)), "conv": ((1, 64, 56, 56), (64, 64, 3, 3))}
ROUNDS, CALLS = 60, 5


def workload(kernel):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in KERNELS[kernel])
    if kernel == "matmul":
        node, y = helper.make_node("MatMul", ["x", "w"], ["y"]), x @ w
    else:
        padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
        node = helper.make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4)
        y = np.ascontiguousarray(np.einsum("ncijuv,ocuv->noij", windows, w, optimize=True))
    ports = [[helper.make_tensor_value_info(n, TensorProto.FLOAT, a.shape)] for n, a in (("x", x), ("y", y))]
    graph = helper.make_graph([node], kernel, *ports, [numpy_helper.from_array(w, "w")])
    return helper.make_model(graph), {"x": x, "w": w, "y": y}


def ours(model, arrays, records, args, direct):
    """What tuning cost, and a function that times the winner."""
    only_direct = mock.patch.object(selector, "variants", lambda group, *_: {"direct": group})
    with only_direct if direct else nullcontext():
        start = time.perf_counter()
        tw.tune(model, records=records, seconds=args.seconds, threads=args.cores, quiet=True)
        seconds = time.perf_counter() - start
        compiled, feeds = tw.compile(model, records=records, threads=args.cores), {"x": arrays["x"]}
    np.testing.assert_allclose(compiled.run(feeds)["y"], arrays["y"], atol=2e-4 * np.abs(arrays["y"]).max())
    trials = [record for record in read_records(records) if record.kind == "trial"]

    def timer():
        compiled.run(feeds)
        start = time.perf_counter()
        for _ in range(CALLS):
            compiled.run(feeds)
        return (time.perf_counter() - start) / CALLS

    return {"seconds": seconds, "trials": len(trials), "good": sum(not r.failure for r in trials)}, timer


def race(kernel, args, folder):
    model, arrays = workload(kernel)
    np.savez(path := folder / "arrays.npz", **arrays)
    sides = {
        name: ours(model, arrays, folder / f"{direct}.jsonl", args, direct)
        for name, direct in (("ours, direct only", True), ("ours", False))
    }
    script, chip = Path(__file__).with_name("tvm_side.py"), parse_target("cpu").name
    with subprocess.Popen(
        [args.tvm_python, script, kernel, path, str(args.trials), str(args.cores), chip],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"TVM_NUM_THREADS": str(args.cores), "TVM_BIND_THREADS": "0"},
    ) as tvm:

        def theirs():
            print(file=tvm.stdin, flush=True)
            return float(tvm.stdout.readline())

        sides["TVM"] = json.loads(next(line for line in tvm.stdout if line.startswith('{"'))), theirs
        times, names = {name: [] for name in sides}, list(sides)
        for turn in range(ROUNDS):
            for name in names[turn % 3 :] + names[: turn % 3]:
                time.sleep(0.05 if args.cores > 1 else 0)  # the last one's threads spin for a while
                times[name].append(sides[name][1]())
    each = {name: cost["seconds"] / cost["trials"] for name, (cost, _) in sides.items()}
    for name, (cost, _) in sides.items():
        speed = statistics.median(a / b for a, b in zip(times["TVM"], times[name]))
        print(
            f"| {kernel} | {name} | {cost['seconds']:.1f} | {cost['good']} of {cost['trials']} "
            f"| {each[name]:.3f} | {each[name] / each['TVM']:.3f} "
            f"| {statistics.median(times[name]) * 1e3:.3f} | {speed:.2f} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tvm_python", help="the Python of TVM's environment")
    parser.add_argument("kernels", nargs="*", default=list(KERNELS), help=" or ".join(KERNELS))
    parser.add_argument("--cores", type=int, default=1, help="for tuning and for the kernels")
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--trials", type=int, default=128)
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-args.cores :])
    _ = tw.tune  # neither side's imports are counted
    print("| Kernel | Tuner | Tuning s | Good trials | s a trial | of TVM's | Winner ms | TVM's over it |")
    print("| --- | --- |" + " --: |" * 6)
    for kernel in args.kernels:
        with tempfile.TemporaryDirectory() as folder:
            race(kernel, args, Path(folder))


if __name__ == "__main__":
    main()
