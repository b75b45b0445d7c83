"""Time a whole process that opens a model by InferenceSession and runs it once, against ONNX Runtime's.

Our first process has an empty cache. The later ones find the model there, and take turns with ONNX Runtime's.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROCESS = """
import sys, importlib, numpy as np
ort = importlib.import_module(sys.argv[1])
options = ort.SessionOptions()
options.intra_op_num_threads = int(sys.argv[2])
ort.InferenceSession(sys.argv[3] + ".onnx", options).run(None, dict(np.load(sys.argv[3] + ".npz")))
"""
OURS, THEIRS = "tilewright.compat.onnxruntime", "onnxruntime"


def seconds(module, model, threads):
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", PROCESS, module, str(threads), str(model.with_suffix(""))], check=True
    )
    return time.perf_counter() - start


def row(model, threads, rounds):
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TILEWRIGHT_CACHE=folder, TILEWRIGHT_CACHE_SIZE="", ORT_DISABLE_TELEMETRY="1")
        seconds(THEIRS, model, threads)  # which brings the files into memory
        first = seconds(OURS, model, threads)
        times = {OURS: [], THEIRS: []}
        for turn in range(rounds):
            for module in sorted(times, reverse=turn % 2 == 1):
                times[module].append(seconds(module, model, threads))
    later, theirs = (statistics.median(times[module]) for module in (OURS, THEIRS))
    ratio = statistics.median(a / b for a, b in zip(times[OURS], times[THEIRS]))
    return f"| {model.stem} | {theirs:.2f} | {first:.1f} | {first / theirs:.0f} | {later:.2f} | {ratio:.2f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="NAME.onnx, with its inputs in NAME.npz")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    print("| Model | ONNX Runtime, s | Our first, s | Over theirs | Our later ones, s | Over theirs |")
    print("| --- | --: | --: | --: | --: | --: |")
    for model in args.models:
        print(row(model, args.threads, args.rounds), flush=True)


if __name__ == "__main__":
    main()
