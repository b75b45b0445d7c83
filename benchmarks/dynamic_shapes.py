"""Time a model compiled with dynamic shapes against one compiled for the shapes of its sample inputs."""

import argparse
from functools import partial
from pathlib import Path

import peers

import tilewright as tw
from tilewright.bench.rounds import paired


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="each with NAME.npz beside it")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=24)
    args = parser.parse_args()
    print("| Model | Fixed ms | Dynamic ms | Dynamic over fixed | Noise |\n| --- | --: | --: | --: | --: |")
    for path in args.models:
        feeds = peers.inputs(path)
        shapes = {name: x.shape for name, x in feeds.items()}
        models = [
            tw.compile(path, threads=args.threads, input_shapes=given) for given in (shapes, None, shapes)
        ]
        runs = {number: partial(model.run, feeds) for number, model in enumerate(models)}
        fixed, dynamic, again = peers.race(runs, args.rounds).values()
        ratios = f"{paired(dynamic, fixed):.2f} | {paired(again, fixed):.2f}"
        print(
            f"| {path.stem} | {fixed['median_ms']:.1f} | {dynamic['median_ms']:.1f} | {ratios} |", flush=True
        )


if __name__ == "__main__":
    main()
