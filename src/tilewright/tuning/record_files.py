"""Merge and prune files of records, whole or not at all, while tuners may be appending to them.

Lines are copied as they were written, so fields and versions that this release does not know survive.
"""

import os
import shutil
import stat
import warnings
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from typing import IO

from tilewright.runtime import write_atomically
from tilewright.tuning.locked_file import locked
from tilewright.tuning.records import Line, Path, Record, lines_of, numbers, read_lines, reporting


def merge_files(sources: Iterable[Path], into: Path) -> tuple[int, int]:
    """Add the sources' lines that `into` lacks. Returns how many were added, and how many it has now."""
    # Read before the lock is taken, since `into` may be among them.
    offered = [_worth_keeping(read_lines(source), source) for source in sources]
    with reporting(into, "write"), locked(into, "a+b") as file:
        file.seek(0)
        held = _worth_keeping(lines_of(file, into), into)
        known = {line.text for line in held}
        new = {line.text: line for lines in offered for line in lines}
        added = [line for text, line in new.items() if text not in known]
        _replace(file, into, [*held, *added])
    return len(added), len(held) + len(added)


def prune_file(path: Path) -> tuple[int, int]:
    """Leave only what compiling can use. Returns how many lines there were, and how many are left."""
    with reporting(path, "rewrite"), locked(path, "r+b") as file:
        lines = lines_of(file, path)
        kept = _best(_worth_keeping(lines, path))
        _replace(file, path, kept)
    return len(lines), len(kept)


def subject(record: Record) -> tuple[str, int, str, tuple[int, ...]]:
    """Only records with the same subject have times that compare."""
    return record.device, record.threads, record.task, record.sizes


def _best(lines: Sequence[Line]) -> list[Line]:
    """One for each algorithm, since a compilation may rule some out."""
    latest: dict[Hashable, int] = {}
    best: dict[tuple[Hashable, object], tuple[float, Line]] = {}
    for line in lines:
        if record := line.record:
            latest[subject(record)] = line.number
            key = subject(record), record.choices.get("algorithm")
            if record.checked and record.seconds and (key not in best or record.seconds < best[key][0]):
                best[key] = record.seconds, line
    # Compiling follows the sizes that were tuned last, so the subjects keep the order of their last trials.
    placed = [(latest[of], line.number, line) for (of, _), (_, line) in best.items()]
    placed += [(line.number, line.number, line) for line in lines if line.newer]
    return [line for *_, line in sorted(placed)]


def _worth_keeping(lines: Sequence[Line], path: Path) -> list[Line]:
    if others := [line for line in lines if not (line.record or line.newer)]:
        warnings.warn(
            f"{os.fspath(path)!r}: left out lines that are not records: {numbers(others)}", stacklevel=2
        )
    return [line for line in lines if line.record or line.newer]


def _replace(old: IO[bytes], path: Path, lines: Iterable[Line]) -> None:
    before = os.fstat(old.fileno())
    write_atomically(path, (line.text + b"\n" for line in lines))
    if stat.S_ISREG(before.st_mode):
        with suppress(OSError):  # whoever shared the file can still append to it
            os.chmod(path, stat.S_IMODE(before.st_mode))
            shutil.chown(path, group=before.st_gid)
