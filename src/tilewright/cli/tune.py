"""`tilewright tune`, which writes tuning records, and `tilewright records`, which shows and tidies them."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tilewright.cli import flags
from tilewright.cli.printing import print_json, shell_word
from tilewright.errors import InputError, OpenInputsError, printable

if TYPE_CHECKING:
    from tilewright.select.records import Record


def add_tune(commands: flags.Subcommands) -> None:
    parser = commands.add(
        "tune", "measure schedules for a model", "model.onnx -o model.jsonl --time 120", _tune
    )
    flags.model_flags(parser, "an ONNX or .pt2 file", records=False)
    flags.output_flag(parser, "records to append to", ".jsonl")
    flags.time_flag(parser, "stop after this long (default: 60)")
    parser.add_argument("--trials", type=flags.count, metavar="N", help="stop after this many measurements")
    parser.add_argument(
        "--tasks",
        type=task_numbers,
        metavar="TASKS",
        help='"list" to number them, or those to tune, as in 0,2-4',
    )
    parser.add_argument(
        "--samples",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="real inputs for --tolerance, an .npz file each",
    )
    flags.scheduler_flags(parser, "measure on the workers of this scheduler")
    flags.json_flag(parser)


def task_numbers(text: str) -> list[int] | Literal["list"]:
    """As tvmc's: numbers and inclusive ranges, or the word "list"."""
    if text.strip().lower() == "list":
        return "list"
    found: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,5})\s*(?:-\s*([0-9]{1,5})\s*)?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else ()
        if not span:
            raise argparse.ArgumentTypeError(f"cannot read {part!r}. Give numbers as in 0,2-4, or say list")
        found.update(span)
    return sorted(found)


def _tune(args: argparse.Namespace) -> None:
    from tilewright import driver
    from tilewright.cli.arrays import given_inputs
    from tilewright.cli.files import result_path
    from tilewright.select.records import read_records
    from tilewright.tuning.table import list_tasks

    options = flags.options_of(args)
    if args.tasks == "list":
        if options.tolerance:
            raise InputError("a tolerance changes which tasks there are. Leave it out to list them.")
        if args.json:
            raise InputError("--tasks list has no JSON form. Leave out --json.")
        earlier = args.output or Path(args.model).stem + ".jsonl"  # which may decide the fusions
        options = replace(options, records=earlier if os.path.isfile(earlier) else None)
        try:
            model = driver.compilation_of(args.model, flags.device_of(args), options)
        except OpenInputsError as needed:
            raise needed.advising("tune") from None
        print(*list_tasks(model.tasks), sep="\n")
        return
    records = result_path(args, args.output, ".jsonl")
    try:
        driver.tune(
            args.opened or args.model,  # if still unopened, a wrong --scheduler is reported first
            target=args.target,
            seconds=args.time,
            trials=args.trials,
            threads=args.threads,
            tasks=args.tasks,
            samples=args.samples and [given_inputs(args, [path]) for path in args.samples],
            scheduler=args.scheduler,
            certificates=args.certificates,
            **{**vars(options), "records": records},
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
    """The command that compiles the model as it was tuned."""
    command = ["tilewright", "compile", args.model, "--tuning-records", records]
    for flag, words in flags.given_options(args).items():
        command += [flag, *words]
    for name in ("threads", "scheduler", "certificates"):
        if value := getattr(args, name):
            command += [f"--{name}", str(value)]
    return command


def add_records(commands: flags.Subcommands) -> None:
    parser = commands.add("records", "show, merge or prune tuning records", "show model.jsonl")
    actions = flags.Subcommands(parser, "action")

    show = actions.add("show", "list each task's best record and its failures", "model.jsonl", _show)
    flags.json_flag(show)
    show.add_argument("files", nargs="+", metavar="FILE", help="records that `tune` wrote")

    merge = actions.add(
        "merge", "add the records of several files to one, each once", "a.jsonl b.jsonl -o all.jsonl", _merge
    )
    merge.add_argument("files", nargs="+", metavar="FILE", help="records that `tune` wrote")
    merge.add_argument("-o", "--output", required=True, metavar="FILE", help="the file to add to, or to make")

    prune = actions.add("prune", "drop all but the records that compiling can use", "model.jsonl", _prune)
    prune.add_argument("file", metavar="FILE", help="the records to rewrite")


def _merge(args: argparse.Namespace) -> None:
    from tilewright.cli.files import output_path
    from tilewright.tuning.record_files import merge_files

    added, total = merge_files(args.files, output_path(args.output, ".jsonl"))
    print(f"Added {added:,} records to {args.output}, which now has {total:,}.")


def _prune(args: argparse.Namespace) -> None:
    from tilewright.tuning.record_files import prune_file

    if not os.path.isfile(args.file):
        raise InputError(f"{args.file!r} is not a file. Name records that `tilewright tune` wrote.")
    before, after = prune_file(args.file)
    print(f"Kept {after:,} of the {before:,} lines of {args.file}.")


def _show(args: argparse.Namespace) -> None:
    from tilewright.select.records import read_records

    tasks = tasks_json([record for path in args.files for record in read_records(path)])
    if args.json:
        print_json({"tasks": tasks})
    else:
        print("\n".join(map(printable, _summary(tasks))) or "There are no records.")


def tasks_json(records: Sequence[Record]) -> list[dict[str, Any]]:
    """Each task's best record and its failures, by device."""
    from tilewright.tuning.record_files import subject

    by_subject: dict[object, list[Record]] = {}
    for record in sorted(records, key=lambda record: (record.device, record.threads)):
        by_subject.setdefault(subject(record), []).append(record)
    return [_task(own) for own in by_subject.values()]


def _task(own: Sequence[Record]) -> dict[str, Any]:
    from tilewright.select.records import best_of, timing_of

    best, mixtures = best_of(own), [{"tolerance": x.tolerance, "error": x.error} for x in own if x.tolerance]
    timing = timing_of(best.choices, own) if best else None
    ms = timing.seconds * 1e3 if timing and timing.seconds else None
    return {
        **{name: getattr(own[0], name) for name in ("task", "device", "threads", "sizes")},
        "records": len(own),
        "best": best and {"ms": ms, "choices": best.choices, "verdict": bool(best.overrules)},
        **({"mixtures": mixtures} if mixtures else {}),
        "failures": Counter(record.failure.partition(":")[0] for record in own if record.failure),
    }


def _summary(tasks: Sequence[dict[str, Any]]) -> Iterator[str]:
    from tilewright.select.records import identity

    for place, own in groupby(tasks, key=lambda task: (task["device"], task["threads"])):
        yield identity(*place)
        yield f"{'records':>9}{'best (us)':>12}  task"
        for task in own:
            best = task["best"]
            time = f"{best['ms'] * 1e3:.3f}" if best and best["ms"] else "-"
            sizes = f" at sizes {', '.join(map(str, task['sizes']))}" if task["sizes"] else ""
            yield f"{task['records']:9,}{time:>12}  {task['task']}{sizes}"
            if best and best["choices"]:
                yield " " * 25 + " ".join(f"{name}={x}" for name, x in sorted(best["choices"].items()))
            if best and best["verdict"]:
                yield " " * 25 + "chosen in the whole model, by a verdict"
            for mixture in task.get("mixtures", ()):
                yield " " * 25 + "for a tolerance of {tolerance:g}, with an error of {error:.1e}".format(
                    **mixture
                )
            if failures := task["failures"]:
                yield " " * 25 + f"failed: {', '.join(f'{n} {kind}' for kind, n in failures.items())}"
