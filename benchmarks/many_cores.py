"""How much parallel work a model compiled for many threads has, counted on one.

Each parallel loop is timed and its items are counted. The speed-up is what whole items on that many
cores would allow, with a fixed cost for each loop: a ceiling, since it leaves out memory traffic.
"""

import argparse
import collections
import ctypes
import math
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import peers
from race import MODELS

import tilewright as tw
from tilewright.runtime import engine_of

FORK_SECONDS = 2e-6
TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 3)
PARALLEL_FOR = ctypes.CFUNCTYPE(None, ctypes.c_void_p, TASK, ctypes.c_void_p, ctypes.c_int64)


def loops_by_kernel(path, threads):
    """For each kernel, the (items, seconds) of its parallel loops, and of the rest as one item."""
    feeds, loops, found, current = peers.inputs(path), [], {}, []

    @PARALLEL_FOR
    def parallel_for(pool, task, closure, count):
        start = time.thread_time()
        task(closure, 0, count, 0)
        loops.append((count, time.thread_time() - start))

    def hook(kernel, *work):
        if kernel >= 0:
            loops.clear()
            current[:] = kernel, time.thread_time()
        else:
            rest = time.thread_time() - current[1] - sum(seconds for _, seconds in loops)
            # Beside a parallel loop, a short rest is only the cost of this measuring.
            found[current[0]] = [*loops, (1, rest if rest > 20e-6 * (len(loops) + 0.25) else 0)]

    pool = SimpleNamespace(threads=1, address=0, parallel_for=ctypes.cast(parallel_for, ctypes.c_void_p))
    with mock.patch("tilewright.runtime.cpu.shared_pool", return_value=pool):
        model = tw.compile(path, threads=threads, input_shapes={name: x.shape for name, x in feeds.items()})
    for _ in range(2):
        engine_of(model).run(feeds, hook)
    return [(engine_of(model).program.kernel_specs[number], loops) for number, loops in found.items()]


def shared_seconds(loops, threads):
    return sum(
        time / items * math.ceil(items / threads) + (FORK_SECONDS if items > 1 else 0)
        for items, time in loops
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models_dir", type=Path, help="the folder that make_models.py filled")
    parser.add_argument("names", nargs="*", default=MODELS, help="default: all twelve")
    parser.add_argument("--threads", type=int, default=64)
    parser.add_argument("--worst", type=int, default=3, help="how many kinds of kernel to list")
    args = parser.parse_intermixed_args()
    for name in args.names:
        kernels = loops_by_kernel(args.models_dir / f"{name}.onnx", args.threads)
        loops = [loop for _, own in kernels for loop in own]
        alone, shared = sum(seconds for _, seconds in loops), shared_seconds(loops, args.threads)
        enough = sum(seconds for items, seconds in loops if items >= 0.75 * args.threads)
        print(
            f"{name}: {alone * 1e3:.1f} ms on one core, {shared * 1e3:.2f} ms on {args.threads} "
            f"({alone / shared:.0f}x); {enough / alone:.0%} of the time has items for 3/4 of them"
        )
        lost = collections.Counter()
        for spec, own in kernels:
            kind = f"{spec.operators[0]} [{spec.shapes}] in {[items for items, _ in own[:-1]]} items"
            lost[kind] += shared_seconds(own, args.threads) - sum(time for _, time in own) / args.threads
        for kind, seconds in lost.most_common(args.worst):
            print(f"  {seconds / shared:4.0%} is lost in {kind}", flush=True)


if __name__ == "__main__":
    main()
