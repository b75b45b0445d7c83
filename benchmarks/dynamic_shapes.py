"""Time a model compiled with dynamic shapes against one compiled for the shapes of its sample inputs."""

import argparse
from pathlib import Path

import peers

import tilewright as tw
from tilewright.bench.rounds import paired


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="with NAME.npz beside it")
    parser.add_argument("--short", type=int, default=16, help="also run with the last axis cut to this")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=24)
    args = parser.parse_args()
    feeds = peers.inputs(args.model)
    short, shapes = (
        {k: x[..., : args.short] for k, x in feeds.items()},
        {k: x.shape for k, x in feeds.items()},
    )
    fixed, again, dynamic = (
        tw.compile(args.model, threads=args.threads, input_shapes=given) for given in (shapes, shapes, None)
    )
    runs = {
        "fixed": lambda: fixed.run(feeds),
        "fixed, again": lambda: again.run(feeds),
        "dynamic": lambda: dynamic.run(feeds),
        f"dynamic, at {args.short}": lambda: dynamic.run(short),
    }
    times = peers.race(runs, args.rounds)
    print("| Build | ms | Time over the fixed build's |\n| --- | --: | --: |")
    for name, found in times.items():
        print(f"| {name} | {found['median_ms']:.1f} | {paired(found, times['fixed']):.2f} |")


if __name__ == "__main__":
    main()
