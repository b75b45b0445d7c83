"""Merge and prune files of records, whole or not at all, while tuners may be appending to them.

Lines are copied byte for byte, and only a record of which this release understands everything is dropped.
"""

import json
import os
import warnings
from collections.abc import Hashable, Iterable, Sequence

from tilewright.runtime import write_atomically
from tilewright.select.records import (
    Line,
    Path,
    Record,
    best_of,
    lines_of,
    locked,
    read_lines,
    reporting,
    timing_of,
    unread,
)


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
            warnings.warn(
                f"{os.fspath(path)!r}: kept {count:,} of the records only for a field or a kind that this "
                "release does not know.",
                stacklevel=2,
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


def _content(line: Line) -> str:
    """Equal for two lines that say the same, however they were saved."""
    return json.dumps(line.fields, sort_keys=True) if line.record else line.text.rstrip("\r\n")


def _useful(lines: Sequence[Line]) -> set[int]:
    """The numbers of the best records: one for each algorithm, since a compilation may rule some out.

    A finalist keeps the trial that timed it.
    """
    rivals: dict[Hashable, list[Record]] = {}
    for record in filter(None, (line.record for line in lines)):
        rivals.setdefault((subject(record), record.choices.get("algorithm")), []).append(record)
    useful = set[int]()
    for records in rivals.values():
        if best := best_of(records):
            useful.add(id(best))
            if best.kind != "trial":
                useful.add(id(timing_of(best.choices, records) or best))
    return {line.number for line in lines if id(line.record) in useful}


def _warn_of_damage(lines: Sequence[Line], path: Path, verb: str) -> None:
    if damaged := [line for line in lines if line.is_damaged]:
        warnings.warn(f"{os.fspath(path)!r}: {verb} {unread(damaged)}", stacklevel=3)


def _replace(path: Path, lines: Iterable[Line]) -> None:
    write_atomically(path, (line.copied() for line in lines))
