"""`tilewright tune`."""

import argparse
import json
import os
import sys

from tilewright import driver
from tilewright.cli.compile import device_of
from tilewright.cli.files import result_path
from tilewright.cli.options import options_of
from tilewright.cli.printing import print_json, shell_word
from tilewright.cli.records import tasks_json
from tilewright.errors import InputError
from tilewright.select.records import read_records


def execute(args: argparse.Namespace) -> None:
    if args.tasks == "list":
        if args.json:
            raise InputError("--tasks list has no JSON form. Leave out --json.")
        print(*driver.list_tasks(args.model, device_of(args), options_of(args)), sep="\n")
        return
    records = result_path(args, args.output, ".jsonl")
    try:
        driver.tune(
            getattr(args, "opened", args.model),  # if it is not open yet, the cluster's flags come first
            records=records,
            target=args.target,
            seconds=args.time,
            trials=args.trials,
            threads=args.threads,
            input_shapes=args.input_shapes,
            winograd=args.winograd,
            precision=args.precision,
            input_values=args.input_values,
            tasks=args.tasks,
            scheduler=args.scheduler,
            certificates=args.certificates,
        )
    except KeyboardInterrupt:
        print(
            f"Every finished trial is in {records}. The same command carries on from there.",
            file=sys.stderr if args.json else None,
        )
        raise
    command = _compile_command(args, records)
    if args.json:
        found = read_records(records) if os.path.exists(records) else []
        print_json({"records": records, "next": command, "tasks": tasks_json(found)})
    else:
        print(f"The records are in {records}. Next:\n  {' '.join(map(shell_word, command))}")


def _compile_command(args: argparse.Namespace, records: str) -> list[str]:
    command = ["tilewright", "compile", args.model, "--tuning-records", records]
    if args.target != "cpu":
        command += ["--target", args.target]
    if args.precision != "float32":
        command += ["--precision", args.precision]
    for name in ("threads", "scheduler", "certificates"):
        if value := getattr(args, name):
            command += [f"--{name}", str(value)]
    for flag, given in (("--input-shapes", args.input_shapes), ("--input-values", args.input_values)):
        if given:
            entries = (f"{name}:{json.dumps(value).replace('null', '?')}" for name, value in given.items())
            command += [flag, " ".join(entries)]
    if not args.winograd:
        command.append("--no-winograd")
    return command
