"""Race this tree's untuned builds against those of another checkout, such as the last release's.

Each tree compiles the models, and this one runs both files. Where weights land in memory can change a model's
time, so each file is loaded several times. Prints a Markdown table.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peers
from race import MODELS

import tilewright as tw
from tilewright.bench.rounds import paired


def build(tree, model, feeds, output, args):
    """The seconds that it took, with an empty cache."""
    shapes = " ".join(f"{name}:{list(x.shape)}".replace(" ", "") for name, x in feeds.items())
    command = [sys.executable, "-m", "tilewright", "compile", model, "-o", output, "--input-shapes", shapes]
    command += ["--target", args.target, "--threads", str(args.threads)]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONPATH": str(tree / "src"), "TILEWRIGHT_CACHE": cache}
        start = time.perf_counter()
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start


def speedup(theirs, ours, feeds, args):
    ratios = []
    for load in range(args.loads):
        models = {path: tw.load(path) for path in (theirs, ours)[:: -1 if load % 2 else 1]}
        times = peers.race({path: lambda m=m: m.run(feeds) for path, m in models.items()}, args.rounds)
        ratios.append(paired(times[theirs], times[ours]))
    return statistics.median(ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("folder", type=Path, help="of the models")
    parser.add_argument("names", nargs="*", default=MODELS)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--loads", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    print("| Model | Their time over ours | Our file over theirs | Our compile over theirs |")
    print("| --- | --: | --: | --: |")
    rows = []
    for name in args.names:
        feeds = peers.inputs(model := args.folder / f"{name}.onnx")
        with tempfile.TemporaryDirectory() as folder:
            theirs, ours = Path(folder, "theirs.tw"), Path(folder, "ours.tw")
            before = build(args.other, model, feeds, theirs, args)
            after = build(Path(__file__).parent.parent, model, feeds, ours, args)
            size = ours.stat().st_size / theirs.stat().st_size
            rows.append((speedup(theirs, ours, feeds, args), size, after / before))
        print(f"| {name} | {' | '.join(f'{x:.3f}' for x in rows[-1])} |", flush=True)
    print(f"| Geometric mean | {' | '.join(f'{statistics.geometric_mean(x):.3f}' for x in zip(*rows))} |")


if __name__ == "__main__":
    main()
