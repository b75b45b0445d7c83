"""Tuning records: one JSON object on each line, only ever appended."""

from __future__ import annotations

import errno
import json
import os
import re
import sys
import warnings
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import IO, Any, TypeAlias

from tilewright.errors import InputError, TuningError
from tilewright.ir.choose import Choices
from tilewright.limits import RECORD_BYTES
from tilewright.runtime import lfs
from tilewright.target.options import GPU_KINDS
from tilewright.tuning.locked_file import append_lines, locked

VERSION = 1

Path: TypeAlias = str | os.PathLike[str]

_OPTIONAL: dict[str, object] = {"sizes": [], "kind": "trial", "time": 0, "features": {}}
_OPENING = b'{"version"'  # of every line that we write, in this release and all later ones
_STATED_VERSION = re.compile(rb'\{\s*"version"\s*:\s*(\d{1,9})')


@dataclass(frozen=True)
class Record:
    """One trial. Only one that was `checked` against the interpreter is ever compiled.

    A machine's speed drifts, so `seconds` is the best record's time scaled by the ratio of the two in
    an interleaved race. That keeps the records of a task comparable.
    """

    task: str
    device: str
    threads: int
    choices: Choices
    seconds: float | None = None
    checked: bool = False
    failure: str | None = None
    sizes: tuple[int, ...] = ()  # that symbolic sizes were measured at
    kind: str = "trial"  # or "rematch" or "model", for a finalist timed again alone or in the whole model
    time: float = 0  # when it ended, in seconds of Unix time
    features: Mapping[str, float] = field(default_factory=dict)  # what the learned cost model is trained on


@dataclass(frozen=True)
class Line:
    number: int
    text: bytes  # without its ending; only the start, if it is too long to be a record
    record: Record | None
    newer: bool = False  # a later release wrote it, so it is kept whole although we cannot read it


def identity(device: str, threads: int) -> str:
    """Where a record applies, for people."""
    is_gpu = device.partition("/")[0] in GPU_KINDS
    return device if is_gpu else f"{device} at {threads} thread{'s' * (threads != 1)}"


def read_records(path: Path) -> list[Record]:
    """A line that is not a record, such as one torn by a crash, is skipped with a warning."""
    lines = read_lines(path)
    records = [line.record for line in lines if line.record]
    newer = [line for line in lines if line.newer]
    if newer and not records:
        raise TuningError(
            f"a newer Tilewright wrote the records in {os.fspath(path)!r}, and this one reads up to version "
            f"{VERSION}. Name another file, or upgrade Tilewright."
        )
    for skipped, what in (
        ([line for line in lines if not (line.record or line.newer)], "are not records"),
        (newer, "a newer Tilewright wrote, and that to this one are not records"),
    ):
        if skipped:
            warnings.warn(f"{os.fspath(path)!r}: skipped lines that {what}: {numbers(skipped)}", stacklevel=2)
    return records


def read_lines(path: Path) -> list[Line]:
    with reporting(path, "read"), locked(path, "rb") as file:
        return lines_of(file, path)


def append_records(path: Path, records: Iterable[Record]) -> None:
    """With no records, only makes sure that the file can be written."""
    lines = [json.dumps({"version": VERSION, **asdict(record)}).encode() for record in records]
    if any(len(line) > RECORD_BYTES for line in lines):
        raise TuningError(
            f"a record would be longer than {RECORD_BYTES:,} bytes. Give the options shorter names or reprs."
        )
    with reporting(path, "write"), locked(path, "a+b") as file:
        append_lines(file, b"".join(line + b"\n" for line in lines))


def lines_of(file: IO[bytes], path: Path) -> list[Line]:
    """Those that are not blank. A file of another kind is refused, so that nothing is ever added to it."""
    lines = [_line(number, text) for number, text in enumerate(_texts(file), 1) if text]
    if lines and lines[0].text.startswith(lfs.START):
        raise TuningError(f"{os.fspath(path)!r} is {lfs.EXPLANATION}")
    if not any(line.record or line.newer for line in lines) and not all(
        _OPENING.startswith(line.text[: len(_OPENING)]) for line in lines
    ):
        raise TuningError(
            f"{os.fspath(path)!r} holds no tuning records. Name a file that `tilewright tune` wrote."
        )
    return lines


def numbers(lines: Sequence[Line]) -> str:
    shown = ", ".join(str(line.number) for line in lines[:10])
    return f"{shown} and {len(lines) - 10:,} more" if len(lines) > 10 else shown


@contextmanager
def reporting(path: Path, verb: str) -> Iterator[None]:
    """Turns the system's errors about a file of records into ours."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"records must be the path of a file, not {path!r}.")
    try:
        yield
    except OSError as error:
        advice = "Check the path, or make them with `tilewright tune`."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            advice = "The earlier records are intact. Make room, and run the same command again."
        elif verb == "write":
            advice = "Name another file."
        raise TuningError(
            f"cannot {verb} the tuning records {os.fspath(path)!r}: {error.strerror or error}. {advice}"
        ) from error


def _texts(file: IO[bytes]) -> Iterator[bytes]:
    most = len(BOM_UTF8) + RECORD_BYTES + len(b"\r\n")
    while part := file.readline(most):
        parts = [part.removeprefix(BOM_UTF8)]  # on any line, since files may have been concatenated
        wanted = _states_newer_version(parts[0])
        while len(part) == most and not part.endswith(b"\n"):
            part = file.readline(most)
            parts += [part] * wanted
        yield b"".join(parts).strip()


def _states_newer_version(text: bytes) -> bool:
    return (match := _STATED_VERSION.match(text)) is not None and int(match[1]) > VERSION


def _line(number: int, text: bytes) -> Line:
    if _states_newer_version(text):
        return Line(number, text, None, newer=True)
    if len(text) > RECORD_BYTES:
        return Line(number, text[: len(_OPENING)], None)
    try:
        fields = json.loads(text.decode())
    except (ValueError, RecursionError):
        fields = None
    match fields:
        case {"version": int(version)} if version > VERSION:  # some tool has sorted its keys
            return Line(number, text, None, newer=True)
    return Line(number, text, _record(fields))


def _record(fields: object) -> Record | None:
    match _OPTIONAL | fields if isinstance(fields, dict) else None:
        case {
            "version": 1,
            "task": str(task),
            "device": str(device),
            "threads": int(threads),
            "choices": dict(choices),
            "seconds": None | int() | float() as seconds,
            "checked": bool(checked),
            "failure": None | str() as failure,
            "sizes": list(sizes),
            "kind": str(kind),
            "time": int() | float() as time,
            "features": dict(features),
        } if (
            all(isinstance(option, int | str) for option in choices.values())
            and all(type(n) is int for n in (threads, *sizes))
            and all(map(_is_finite, (time, *features.values())))
            and (seconds is None or (_is_finite(seconds) and seconds > 0))
        ):
            return Record(
                task, device, threads, choices, seconds, checked, failure, tuple(sizes), kind, time, features
            )
    return None


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < sys.float_info.max
