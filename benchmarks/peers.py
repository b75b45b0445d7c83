"""Time ONNX Runtime and OpenVINO on a model: python peers.py MODEL.onnx [--threads N]

As a module:
    feeds = peers.inputs(model)
    runs = peers.peers(model, feeds, threads=2)    # {name: callable returning a list of arrays}
    runs["mine"] = lambda: mine.run(feeds)
    peers.race(runs)                               # {name: {"median_ms": ..., "min_ms": ..., "ratio": ...}}
"""

import argparse
import json
from pathlib import Path

import numpy as np

from tilewright.bench.peers import PEERS, onnxruntime, session, session_options
from tilewright.bench.rounds import burst, race, settle

__all__ = ["PEERS", "burst", "inputs", "onnxruntime", "peers", "race", "session", "session_options", "settle"]


def inputs(model):
    """The arrays in the .npz beside the model."""
    with np.load(Path(model).with_suffix(".npz")) as arrays:
        return dict(arrays)


def peers(model, feeds, threads, static=True):
    return {name: load(model, feeds, threads, static) for name, load in PEERS.items()}


def main():
    parser = argparse.ArgumentParser(description="Time ONNX Runtime and OpenVINO on a model; prints JSON.")
    parser.add_argument("model", help="NAME.onnx, with NAME.npz beside it")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=24)
    parser.add_argument("--dynamic", action="store_true", help="leave symbolic dimensions symbolic")
    args = parser.parse_args()
    runs = peers(args.model, inputs(args.model), args.threads, not args.dynamic)
    print(json.dumps(race(runs, args.rounds), indent=1))


if __name__ == "__main__":
    main()
