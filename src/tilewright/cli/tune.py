"""`tilewright tune`."""

import argparse
import json
import shlex

from tilewright import driver
from tilewright.cli.files import output_path


def execute(args: argparse.Namespace) -> None:
    records = output_path(args.output, ".jsonl", args.model)
    try:
        driver.tune(
            args.model,
            records=records,
            target=args.target,
            seconds=args.time,
            trials=args.trials,
            threads=args.threads,
            input_shapes=args.input_shapes,
            winograd=args.winograd,
            precision=args.precision,
            input_values=args.input_values,
        )
    except KeyboardInterrupt:
        print(f"Every finished trial is in {records}. The same command carries on from there.")
        raise
    command = ["tilewright", "compile", args.model, "--tuning-records", records]
    if args.target != "cpu":
        command += ["--target", args.target]
    if args.precision != "float32":
        command += ["--precision", args.precision]
    if args.threads:
        command += ["--threads", str(args.threads)]
    for flag, given in (("--input-shapes", args.input_shapes), ("--input-values", args.input_values)):
        if given:
            entries = (f"{name}:{json.dumps(value).replace('null', '?')}" for name, value in given.items())
            command += [flag, " ".join(entries)]
    if not args.winograd:
        command.append("--no-winograd")
    print(f"The records are in {records}. Next:\n  {shlex.join(command)}")
