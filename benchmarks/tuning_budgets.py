"""A minute of tuning against a quarter of an hour, and both against no tuning, on Linux.

Each model is tuned at one thread on a core of its own, all at once if there are cores enough. The long run
starts afresh and never stops early, unless it has tried every candidate. The three models then take turns,
and a ratio is the median over the rounds. The untuned model also races a second copy of itself, which
shows the noise. Records are kept in the work folder, and a run whose file is there is not repeated.
"""

import argparse
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import tilewright as tw
from tilewright.select.records import read_records

ROUNDS = 60


def feeds_of(path):
    return dict(np.load(path.with_suffix(".npz")))


def options_for(path):
    return {"threads": 1, "input_shapes": {name: x.shape for name, x in feeds_of(path).items()}}


def tune(path, core, runs):
    os.sched_setaffinity(0, {core})
    for records, budget in runs:
        if not records.exists():
            tw.tune(path, records=records, quiet=True, **budget, **options_for(path))


def compare(path, runs):
    files, feeds = [None, None, *(records for records, _ in runs)], feeds_of(path)
    models = [tw.compile(path, records=records, **options_for(path)) for records in files]
    times, rng = [[] for _ in models], np.random.default_rng(0)
    for _ in range(ROUNDS):
        for n in rng.permutation(len(models)):
            models[n].run(feeds)
            start = time.perf_counter()
            models[n].run(feeds)
            times[n].append(time.perf_counter() - start)

    def ratio(a, b):
        return f"{statistics.median(x / y for x, y in zip(times[a], times[b])):.3f}"

    def effort(records):
        found = read_records(records)
        return f"{sum(r.kind == 'trial' for r in found)} in {found[-1].time - found[0].time:.0f} s"

    cells = [path.stem, f"{statistics.median(times[0]) * 1e3:.2f}", *map(effort, files[2:])]
    print(f"| {' | '.join([*cells, ratio(2, 0), ratio(3, 0), ratio(2, 3), ratio(1, 0)])} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path, help="the folder that make_models.py filled")
    parser.add_argument("work", type=Path, help="a folder for the records")
    parser.add_argument("names", nargs="*", default=["resnet50", "minilm"])
    parser.add_argument("--short", type=float, default=60, help="seconds")
    parser.add_argument("--long", type=float, default=900, help="seconds")
    args = parser.parse_args()
    args.work.mkdir(exist_ok=True)
    budgets = {"short": {"seconds": args.short}, "long": {"seconds": args.long, "trials": 10**9}}
    runs = {
        args.models / f"{name}.onnx": [(args.work / f"{name}-{k}.jsonl", x) for k, x in budgets.items()]
        for name in args.names
    }
    cores, paths = sorted(os.sched_getaffinity(0)), list(runs)
    for first in range(0, len(paths), len(cores)):
        with ProcessPoolExecutor(len(cores), get_context("spawn")) as pool:
            for job in [
                pool.submit(tune, path, core, runs[path]) for path, core in zip(paths[first:], cores)
            ]:
                job.result()
    print("| Model | Untuned ms | Short: trials | Long: trials | Short / untuned | Long / untuned", end="")
    print(" | Short / long | Noise |\n| --- |" + " --: |" * 7)
    for path in paths:
        compare(path, runs[path])


if __name__ == "__main__":
    main()
