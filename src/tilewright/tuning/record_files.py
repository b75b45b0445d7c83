"""Append to, merge and prune files of records: whole or not at all, even beside other tuners.

Lines are copied byte for byte, and only a record of which this release understands everything is dropped.
"""

import json
import os
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import IO

from tilewright.errors import TuningError, warn
from tilewright.limits import RECORD_BYTES
from tilewright.runtime import write_atomically
from tilewright.select.records import (
    FIELDS,
    Line,
    Path,
    Record,
    best_of,
    lines_of,
    locked,
    read_lines,
    read_records,
    reporting,
    timing_of,
    unread,
)


def append_records(path: Path, records: Iterable[Record]) -> None:
    """With no records, only makes sure that the file can be written."""
    lines = [json.dumps(_fields_of(record)).encode() for record in records]
    if any(len(line) > RECORD_BYTES for line in lines):
        raise TuningError(
            f"a record would be longer than {RECORD_BYTES:,} bytes. Give the options shorter names or reprs."
        )
    with reporting(path, "write"), locked(path, "a+b") as file:
        _append(file, b"".join(line + b"\n" for line in lines))


def records_to_extend(path: Path) -> list[Record]:
    """Those of a file that need not exist yet. Another kind of file is refused."""
    is_new = isinstance(path, str | os.PathLike) and not os.path.exists(path)
    return [] if is_new else read_records(path)


def merge_files(sources: Iterable[Path], into: Path) -> tuple[int, int]:
    """Add the sources' lines that `into` lacks. Returns how many records it gained, and how many it has."""
    # Read before the lock is taken, since `into` may be among them.
    offered = [(source, read_lines(source, whole=True)) for source in sources]
    with reporting(into, "write"), locked(into, "a+b") as file:
        file.seek(0)
        held = lines_of(file, into, whole=True)
        known, added = set(map(_content, held)), list[Line]()
        for source, lines in offered:
            contents, new = list(map(_content, lines)), []
            for line, content in zip(lines, contents):
                if content not in known:
                    new.append(line)
                    if line.record:  # any other line may be one of several like pieces of something
                        known.add(content)
            known.update(contents)
            _warn_of_damage(new, source, "copied")
            added += new
        if added:
            _replace(into, [*held, *added])
    gained, had = (sum(not line.is_damaged for line in lines) for lines in (added, held))
    return gained, had + gained


def prune_file(path: Path) -> tuple[int, int]:
    """Drop the records that compiling cannot use, and nothing else. Returns the lines before and after."""
    with reporting(path, "rewrite"), locked(path, "r+b") as file:
        lines = lines_of(file, path, whole=True)
        _warn_of_damage(lines, path, "kept")
        useful = _useful(lines)
        if count := sum(1 for x in lines if x.record and not x.is_plain and x.number not in useful):
            warn(
                f"{os.fspath(path)!r}: kept {count:,} of the records only for a field or a kind that this "
                "release does not know."
            )
        # Compiling follows the sizes that were tuned last, so subjects keep the order of their last trials.
        latest = {subject(line.record): line.number for line in lines if line.record}
        kept = [line for line in lines if line.number in useful or not line.is_plain]
        kept.sort(key=lambda line: latest[subject(line.record)] if line.record else line.number)
        if len(kept) < len(lines):
            _replace(path, kept)
    return len(lines), len(kept)


def subject(record: Record) -> tuple[str, int, str, tuple[int, ...]]:
    """Only records with the same subject have times that compare."""
    return record.device, record.threads, record.task, record.sizes


def _fields_of(record: Record) -> dict[str, object]:
    version = 3 if record.tolerance else 2 if record.overrules else 1
    values = {"version": version, **asdict(record)}
    return {name: values[name] for name in FIELDS[version]}


def _append(file: IO[bytes], text: bytes) -> None:
    """Add all of the text or, if the disk is full, none of it."""
    descriptor = file.fileno()
    size = os.fstat(descriptor).st_size
    if text and size and os.pread(descriptor, 1, size - 1) != b"\n":
        text = b"\n" + text  # do not continue a line that a killed process tore
    try:
        while text:
            text = text[os.write(descriptor, text) :]
    except OSError:
        with suppress(OSError):
            os.ftruncate(descriptor, size)
        raise


def _content(line: Line) -> str:
    """Equal for two lines that say the same, however they were saved."""
    return json.dumps(line.fields, sort_keys=True) if line.record else line.text.rstrip("\r\n")


def _useful(lines: Sequence[Line]) -> set[int]:
    """The numbers of the best records: one for each algorithm, since a compilation may rule some out.

    A verdict keeps the trial that timed its choices, and every mixture stays.
    """
    by_algorithm: dict[Hashable, list[Record]] = {}
    for record in filter(None, (line.record for line in lines)):
        by_algorithm.setdefault((subject(record), record.choices.get("algorithm")), []).append(record)
    useful = {id(line.record) for line in lines if line.record and line.record.tolerance}
    for records in by_algorithm.values():
        if best := best_of(records):
            useful.add(id(best))
            if best.kind != "trial":
                useful.add(id(timing_of(best.choices, records) or best))
    return {line.number for line in lines if id(line.record) in useful}


def _warn_of_damage(lines: Sequence[Line], path: Path, verb: str) -> None:
    if damaged := [line for line in lines if line.is_damaged]:
        warn(f"{os.fspath(path)!r}: {verb} {unread(damaged)}")


def _replace(path: Path, lines: Iterable[Line]) -> None:
    write_atomically(path, (line.copied() for line in lines))
