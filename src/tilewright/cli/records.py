"""`tilewright records`."""

import argparse
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from tilewright.cli.files import output_path
from tilewright.errors import InputError
from tilewright.tuning.record_files import merge_files, prune_file, subject
from tilewright.tuning.records import Record, identity, read_records


def execute(args: argparse.Namespace) -> None:
    match args.action:
        case "show":
            records = [record for path in args.files for record in read_records(path)]
            print("\n".join(_summary(records)) or "There are no records.")
        case "merge":
            added, total = merge_files(args.files, output_path(args.output, ".jsonl"))
            print(f"Added {added:,} records to {args.output}, which now has {total:,}.")
        case "prune":
            if not os.path.isfile(args.file):
                raise InputError(f"{args.file!r} is not a file. Name records that `tilewright tune` wrote.")
            before, after = prune_file(args.file)
            print(f"Kept {after:,} of the {before:,} lines of {args.file}.")


def _summary(records: Sequence[Record]) -> Iterator[str]:
    by_subject: dict[tuple[str, int, str, tuple[int, ...]], list[Record]] = {}
    for record in sorted(records, key=lambda record: (record.device, record.threads)):
        by_subject.setdefault(subject(record), []).append(record)
    for place, tasks in groupby(by_subject.values(), key=lambda own: (own[0].device, own[0].threads)):
        yield _printable(identity(*place))
        yield f"{'records':>9}{'best (us)':>12}  task"
        for own in tasks:
            yield from _task(own)


def _task(own: Sequence[Record]) -> Iterator[str]:
    best = min((r for r in own if r.checked and r.seconds), key=lambda r: r.seconds or 0, default=None)
    time = f"{best.seconds * 1e6:.3f}" if best and best.seconds else "-"
    sizes = f" at sizes {', '.join(map(str, own[0].sizes))}" if own[0].sizes else ""
    yield f"{len(own):9,}{time:>12}  {_printable(own[0].task)}{sizes}"
    if best and best.choices:
        yield " " * 25 + _printable(" ".join(f"{name}={option}" for name, option in best.choices.items()))
    if failures := Counter(record.failure.partition(":")[0] for record in own if record.failure):
        yield " " * 25 + _printable(f"failed: {', '.join(f'{n} {kind}' for kind, n in failures.items())}")


def _printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)
