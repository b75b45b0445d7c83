"""The files that a job has read: whether they have changed since, and that no result replaces one."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from tilewright.errors import InputError


@dataclass(frozen=True)
class SourceFile:
    path: str  # absolute, with no links
    version: str  # differs for another file, and once this one is written to; empty if there is none

    @staticmethod
    def at(path: str | os.PathLike[str]) -> "SourceFile":
        real = os.path.realpath(os.fsdecode(path))
        try:
            return SourceFile(real, version_of(os.stat(real)))
        except OSError:
            return SourceFile(real, "")


def version_of(status: os.stat_result) -> str:
    return f"{status.st_dev}:{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"


def sources_at(*paths: object) -> tuple[SourceFile, ...]:
    """Whatever is not a path is left out, for its reader to refuse."""
    named = (path for path in paths if isinstance(path, str | os.PathLike) and "\0" not in os.fsdecode(path))
    return tuple(map(SourceFile.at, named))


def check_not_a_source(output: object, sources: Iterable[SourceFile], advice: str) -> None:
    """A source is known by its path, which may hold a later version, and by itself, which may have moved."""
    for target in sources_at(output):
        if not os.path.isfile(target.path):
            return
        for source in sources:
            if target.version in (source.version, SourceFile.at(source.path).version):
                raise InputError(f"writing {target.path!r} would destroy an input. {advice}")
