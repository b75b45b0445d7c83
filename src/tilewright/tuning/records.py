"""Tuning records: one JSON object on each line, only ever appended."""

from __future__ import annotations

import json
import math
import os
import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from tilewright.errors import InputError, TuningError
from tilewright.ir.choose import Choices
from tilewright.target.options import GPU_KINDS

VERSION = 1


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


def identity(device: str, threads: int) -> str:
    """Where a record applies, for people."""
    return device if device.partition("/")[0] in GPU_KINDS else f"{device} at {threads} threads"


def read_records(path: str | os.PathLike[str]) -> list[Record]:
    """A line that is not a record, such as one torn by a crash, is skipped with a warning."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"records must be the path of a file, not {path!r}.")
    try:
        lines = Path(path).read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()
    except OSError as error:
        raise TuningError(
            f"cannot read the tuning records {os.fspath(path)!r}: {error.strerror}. "
            "Check the path, or make them with `tilewright tune`."
        ) from error
    parsed = {number: _parse(line) for number, line in enumerate(lines, 1) if line.strip()}
    records = [record for record in parsed.values() if record]
    if skipped := [number for number, record in parsed.items() if not record]:
        if not records and not (len(skipped) == 1 and lines[skipped[0] - 1].startswith(b'{"version"')):
            raise TuningError(
                f"{os.fspath(path)!r} holds no tuning records of version {VERSION}. "
                "Name a file that `tilewright tune` wrote, or upgrade Tilewright if a newer one wrote it."
            )
        shown = ", ".join(map(str, skipped[:5])) + ", ..." * (len(skipped) > 5)
        warnings.warn(f"{os.fspath(path)!r}: skipped lines that are not records: {shown}", stacklevel=2)
    return records


def append_records(path: str | os.PathLike[str], records: Iterable[Record]) -> None:
    """With no records, only makes sure that the file can be written."""
    text = "".join(json.dumps({"version": VERSION, **asdict(record)}) + "\n" for record in records)
    try:
        with open(path, "a+b") as file:
            if text and file.seek(0, os.SEEK_END):
                file.seek(-1, os.SEEK_END)
                text = text if file.read(1) == b"\n" else "\n" + text  # do not continue a torn line
            file.write(text.encode())
    except OSError as error:
        raise TuningError(
            f"cannot write the tuning records {os.fspath(path)!r}: {error.strerror}. Name another file."
        ) from error


def _parse(line: bytes) -> Record | None:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return None
    match fields:
        case {
            "version": 1,
            "task": str(task),
            "device": str(device),
            "threads": int(threads),
            "choices": dict(choices),
            "seconds": None | float() as seconds,
            "checked": bool(checked),
            "failure": None | str() as failure,
        } if all(isinstance(v, int | str) for v in choices.values()) and 0 < (seconds or 1) < math.inf:
            sizes = fields.get("sizes", [])
            if isinstance(sizes, list) and all(isinstance(n, int) for n in sizes):
                return Record(task, device, threads, choices, seconds, checked, failure, tuple(sizes))
    return None
