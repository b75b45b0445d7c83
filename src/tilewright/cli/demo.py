"""`tilewright demo`."""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np

from tilewright import driver
from tilewright.bench.rounds import is_same_build
from tilewright.cli.resnet import INPUT_SHAPE, resnet18
from tilewright.cli.run import run_milliseconds
from tilewright.errors import Error
from tilewright.frontend.onnx import import_model
from tilewright.select.records import identity
from tilewright.target import parse_target
from tilewright.tuning.reference import TOLERANCE
from tilewright.tuning.rig import check_measurable

_ROUNDS = 40


def execute(args: argparse.Namespace) -> None:
    check_measurable(target := parse_target(args.target, args.threads))
    model = resnet18()
    feeds = {"image": np.random.default_rng(1).standard_normal(INPUT_SHAPE, np.float32)}
    print(f"Compiling ResNet-18 for {identity(target.device, target.threads)}.", flush=True)
    (expected,) = import_model(model, None).interpret(feeds).values()
    models = {"Before tuning": driver.compile(model, target=target)}
    print(f"Tuning for {args.time:g} s.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        records = Path(folder, "resnet18.jsonl")
        driver.tune(model, records=records, seconds=args.time, target=target)
        tuned = driver.compile(model, records=records, target=target)
    if not is_same_build(models["Before tuning"], tuned):
        models["After tuning"] = tuned
    # In turns, so that the machine's drift falls on both alike.
    rounds = [[run_milliseconds(compiled, feeds) for compiled in models.values()] for _ in range(_ROUNDS)]
    for (title, compiled), times in zip(models.items(), zip(*rounds)):
        (got,) = compiled.run(feeds).values()
        error = np.abs(got - expected).max() / np.abs(expected).max()
        if not error <= TOLERANCE:
            raise Error(
                f"{title.lower()}, the answer is off by {error:.1e}. This is a bug: please report it."
            )
        print(f"{title + ':':15}{statistics.median(times):7.2f} ms, {error:.1e} from the interpreter")
    if len(models) == 1:
        print("After tuning:  the same code, since nothing that was tried beat the default schedules")
    print("The answers are right. For your own model: tilewright tune model.onnx")
