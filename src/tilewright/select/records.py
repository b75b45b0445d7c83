"""The format of tuning records, one JSON object on each line, and how to read a file of them."""

from __future__ import annotations

import errno
import fcntl
import io
import json
import math
import os
import re
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import IO, Any, Literal, TypeAlias

from tilewright.errors import InputError, TuningError, warn
from tilewright.ir.choose import Choices
from tilewright.limits import RECORD_BYTES
from tilewright.runtime.files import LFS_EXPLANATION, LFS_START
from tilewright.target.options import GPU_KINDS

# 2 added verdicts and 3 mixtures. Other records are still written as 1, so earlier releases read them.
VERSION = 3

Path: TypeAlias = str | os.PathLike[str]

_OPTIONAL: dict[str, object] = {"sizes": [], "kind": "trial", "time": 0, "features": {}}
_KINDS = ("trial", "rematch", "model", "verdict", "mixture")
_BOM = "\ufeff"
_OPENING = '{"version"'  # of every line that we write, in this release and all later ones
_STATED_VERSION = re.compile(r'\{\s*"version"\s*:\s*(\d{1,9})')


@dataclass(frozen=True)
class Record:
    """One trial or verdict. Only one that was `checked` against the interpreter is ever compiled.

    A machine's speed drifts, so `seconds` is the best record's time scaled by the ratio of the two when
    they were timed together. That keeps the records of a task comparable.

    A verdict says that in the whole model its choices beat the best record. It has no time of its own.
    A mixture gives the arithmetic of a whole model's layers, and is never taken for a schedule.
    """

    task: str
    device: str
    threads: int
    choices: Choices
    seconds: float | None = None
    checked: bool = False
    failure: str | None = None
    sizes: tuple[int, ...] = ()  # that symbolic sizes were measured at
    kind: str = "trial"  # or "verdict", "model" for a failed check in validation, or the older "rematch"
    time: float = 0  # when it ended, in seconds of Unix time
    features: Mapping[str, float] = field(default_factory=dict)  # what the learned cost model is trained on
    overrules: float | None = None  # a verdict ranks just ahead of the record that took these seconds
    revision: int = 0  # and of earlier verdicts against that record
    tolerance: float | None = None  # that a mixture was tuned for
    error: float | None = None  # and the largest that it showed on the samples

    @property
    def is_usable(self) -> bool:
        return self.checked and bool(self.overrules or self.seconds)

    @property
    def rank(self) -> tuple[float, int]:
        """The least is compiled. It depends on no clock and no order of lines, so files can be merged."""
        return self.overrules or self.seconds or math.inf, -self.revision

    def overruled_by(self, winner: Record) -> Record:
        """The verdict that puts `winner` ahead of this record."""
        overrules, revision = self.rank[0], self.revision + 1
        return replace(winner, kind="verdict", checked=True, overrules=overrules, revision=revision)


@dataclass(frozen=True)
class Line:
    number: int
    text: str  # with its ending, if it has one
    record: Record | None = None
    fields: Mapping[str, object] = field(default_factory=dict)  # of a record, as they were written
    is_plain: bool = False  # a record of which we understand everything, which alone may be dropped
    problem: str = ""  # why it is no record
    newer: bool = False  # a later release wrote it

    @property
    def is_damaged(self) -> bool:
        return not (self.record or self.newer)

    def copied(self) -> bytes:
        """Its own bytes, fit to have a line before and after it."""
        text = self.text.removeprefix(_BOM) if self.record else self.text
        return (text if text.endswith(("\n", "\r")) else text + "\n").encode(errors="surrogateescape")


ByTask: TypeAlias = Mapping[str, Sequence[Record]]  # the task that was tuned last comes last


def by_task(records: Iterable[Record]) -> ByTask:
    found: dict[str, list[Record]] = {}
    for record in records:
        found[record.task] = found.pop(record.task, [])
        found[record.task].append(record)
    return found


def read_by_task(path: Path) -> ByTask:
    return by_task(read_records(path))


def best_of(records: Iterable[Record]) -> Record | None:
    """The one that compiling takes, of those of one task, device and size."""
    return min((record for record in records if record.is_usable), key=lambda r: r.rank, default=None)


def timing_of(choices: Choices, records: Iterable[Record]) -> Record | None:
    """The record whose time people are shown for these choices. Their own trial's is the most faithful."""
    timed = (record for record in records if record.seconds and record.choices == choices)
    return min(timed, key=lambda r: (r.kind != "trial", not r.checked, r.seconds), default=None)


def identity(device: str, threads: int) -> str:
    """Where a record applies, for people."""
    if device.partition("/")[0] in GPU_KINDS:
        return device
    return f"{device} at {threads} {'thread' if threads == 1 else 'threads'}"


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
    for skipped in ([line for line in lines if line.is_damaged], newer):
        if skipped:
            warn(f"{os.fspath(path)!r}: skipped {unread(skipped)}")
    return records


def read_lines(path: Path, whole: bool = False) -> list[Line]:
    with reporting(path, "read"), locked(path, "rb") as file:
        return lines_of(file, path, whole)


def lines_of(file: IO[bytes], path: Path, whole: bool) -> list[Line]:
    """Those that are not blank. A file of another kind is refused, so that nothing is ever added to it.

    Unless they are wanted `whole`, only the start of one that is too long to be a record is kept in memory.
    """
    texts = enumerate(_texts(file, whole), 1)
    lines = [_line(number, text) for number, text in texts if text.strip(f"{_BOM} \t\r\n")]
    if lines and lines[0].copied().startswith(LFS_START):
        raise TuningError(f"{os.fspath(path)!r} is {LFS_EXPLANATION}")
    starts = (line.text.removeprefix(_BOM).strip()[: len(_OPENING)] for line in lines)
    if all(line.is_damaged for line in lines) and not all(map(_OPENING.startswith, starts)):
        raise TuningError(
            f"{os.fspath(path)!r} holds no tuning records: line {lines[0].number} {lines[0].problem}. Name a "
            "file that `tilewright tune` wrote. If this was one, save it again as UTF-8, not UTF-16, with "
            "one JSON object on each line."
        )
    return lines


def unread(lines: Sequence[Line]) -> str:
    """Lines that are not records, for people."""
    shown = ", ".join(str(line.number) for line in lines[:10])
    more = f" and {len(lines) - 10:,} more" if len(lines) > 10 else ""
    return f"lines that are not records: {shown}{more}. Line {lines[0].number} {lines[0].problem}."


@contextmanager
def locked(path: Path, mode: Literal["rb", "r+b", "a+b"]) -> Iterator[IO[bytes]]:
    """Readers share the lock, and a writer has it alone. The system frees it however a process ends."""
    while True:
        with open(path, mode) as file:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(file, fcntl.LOCK_SH if mode == "rb" else fcntl.LOCK_EX)
            try:
                if mode == "rb" or _is_still_at(file, path):
                    yield file
                    return
            finally:
                with suppress(OSError):  # closing would leave the lock to any child that was forked meanwhile
                    fcntl.flock(file, fcntl.LOCK_UN)


def _is_still_at(file: IO[bytes], path: Path) -> bool:
    """Whoever held the lock before may have put another file in this one's place."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except FileNotFoundError:
        return False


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


def _texts(file: IO[bytes], whole: bool) -> Iterator[str]:
    """Each line with its ending, which is LF, CRLF or CR. Bytes that are not UTF-8 survive, as escapes."""
    text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
    most = -1 if whole else len(_BOM) + RECORD_BYTES + len("\r\n")
    try:
        while line := text.readline(most):
            part = line
            while len(part) == most and not part.endswith(("\n", "\r")):
                part = text.readline(most)
            yield line
    finally:
        text.detach()


def _line(number: int, text: str) -> Line:
    bare = text.removeprefix(_BOM).rstrip("\r\n")  # any line may have a mark, since files get concatenated
    newer = Line(number, text, problem="is from a newer Tilewright", newer=True)
    if (stated := _STATED_VERSION.match(bare)) and int(stated[1]) > VERSION:
        return newer
    try:
        if len(bare.encode()) > RECORD_BYTES:
            return Line(number, text, problem=f"is longer than {RECORD_BYTES:,} bytes")
        fields = json.loads(bare, parse_float=_number)
    except UnicodeEncodeError:
        return Line(number, text, problem="is not UTF-8")
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        return Line(number, text, problem="is not one whole JSON object")
    if type(version := fields.get("version")) is int and version > VERSION:  # some tool has sorted its keys
        return newer
    values: dict[str, Any] = _OPTIONAL | fields
    known = FIELDS[version if version in (2, 3) else 1]
    for name, (wanted, is_valid) in known.items():
        if name not in values:
            return Line(number, text, problem=f"has no {name!r}")
        if not is_valid(values[name]):
            shown = reprlib.repr(values[name])
            return Line(number, text, problem=f"has {shown} for {name!r}, which must be {wanted}")
    values["sizes"] = tuple(values["sizes"])
    record = Record(**{name: values[name] for name in known if name != "version"})
    if record.kind == "model" and record.is_usable:
        # Version 1 gave a verdict a made-up time, to rank it first.
        record = replace(record, kind="verdict", seconds=None, overrules=record.seconds)
    return Line(
        number, text, record, fields, is_plain=fields.keys() <= known.keys() and record.kind in _KINDS
    )


def _number(text: str) -> int | float:
    """JSON has one type of number, so 2.0 is 2."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < sys.float_info.max


def _is_time(value: Any) -> bool:
    return _is_finite(value) and value > 0


# What each field must be, in words and as a test.
_Fields: TypeAlias = dict[str, tuple[str, Callable[[Any], bool]]]
_TRIAL: _Fields = {
    "version": ("1, 2 or 3", lambda x: x in (1, 2, 3)),
    "task": ("text", lambda x: isinstance(x, str)),
    "device": ("text", lambda x: isinstance(x, str)),
    "threads": ("a whole number", lambda x: type(x) is int),
    "choices": (
        "an object of whole numbers and texts",
        lambda x: isinstance(x, dict) and all(isinstance(option, int | str) for option in x.values()),
    ),
    "seconds": ("a number above 0, or null", lambda x: x is None or _is_time(x)),
    "checked": ("true or false", lambda x: isinstance(x, bool)),
    "failure": ("text or null", lambda x: isinstance(x, str | None)),
    "sizes": ("a list of whole numbers", lambda x: isinstance(x, list) and all(type(n) is int for n in x)),
    "kind": ("text", lambda x: isinstance(x, str)),
    "time": ("a finite number", _is_finite),
    "features": (
        "an object of finite numbers",
        lambda x: isinstance(x, dict) and all(map(_is_finite, x.values())),
    ),
}
_VERDICT: _Fields = _TRIAL | {
    "kind": ("'verdict' in version 2", lambda x: x == "verdict"),
    "overrules": ("a number above 0", _is_time),
    "revision": ("a whole number", lambda x: type(x) is int),
}
_MIXTURE: _Fields = _TRIAL | {
    "kind": ("'mixture' in version 3", lambda x: x == "mixture"),
    "tolerance": ("a number above 0", _is_time),
    "error": ("a finite number", _is_finite),
}
FIELDS = {1: _TRIAL, 2: _VERDICT, 3: _MIXTURE}  # by version
