"""`tilewright records`."""

import argparse
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from tilewright.cli.files import output_path
from tilewright.cli.printing import print_json
from tilewright.errors import InputError, printable
from tilewright.select.records import Record, best_of, identity, read_records, timing_of
from tilewright.tuning.record_files import merge_files, prune_file, subject


def execute(args: argparse.Namespace) -> None:
    match args.action:
        case "show":
            records = [record for path in args.files for record in read_records(path)]
            if args.json:
                print_json({"tasks": tasks_json(records)})
            else:
                print("\n".join(map(printable, _summary(tasks_json(records)))) or "There are no records.")
        case "merge":
            added, total = merge_files(args.files, output_path(args.output, ".jsonl"))
            print(f"Added {added:,} records to {args.output}, which now has {total:,}.")
        case "prune":
            if not os.path.isfile(args.file):
                raise InputError(f"{args.file!r} is not a file. Name records that `tilewright tune` wrote.")
            before, after = prune_file(args.file)
            print(f"Kept {after:,} of the {before:,} lines of {args.file}.")


def tasks_json(records: Sequence[Record]) -> list[dict[str, Any]]:
    """Each task's best record and its failures, by device."""
    by_subject: dict[object, list[Record]] = {}
    for record in sorted(records, key=lambda record: (record.device, record.threads)):
        by_subject.setdefault(subject(record), []).append(record)
    return [_task(own) for own in by_subject.values()]


def _task(own: Sequence[Record]) -> dict[str, Any]:
    best = best_of(own)
    timing = timing_of(best.choices, own) if best else None
    ms = timing.seconds * 1e3 if timing and timing.seconds else None
    return {
        **{name: getattr(own[0], name) for name in ("task", "device", "threads", "sizes")},
        "records": len(own),
        "best": best and {"ms": ms, "choices": best.choices, "verdict": bool(best.overrules)},
        "failures": Counter(record.failure.partition(":")[0] for record in own if record.failure),
    }


def _summary(tasks: Sequence[dict[str, Any]]) -> Iterator[str]:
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
            if failures := task["failures"]:
                yield " " * 25 + f"failed: {', '.join(f'{n} {kind}' for kind, n in failures.items())}"
