"""The files that a job has read: whether they have changed since, and that no result replaces one."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from tilewright.errors import InputError

LFS_START = b"version https://git-lfs"
LFS_EXPLANATION = "a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`."


@dataclass(frozen=True)
class SourceFile:
    """A file as it was at one moment. It equals a later one only if nothing has touched it."""

    path: str  # absolute, with no links
    identity: str = ""  # its inode, size and time of writing, which survive a move; empty if it is missing
    changed: int = 0  # the inode's own time, which no program can set back

    @staticmethod
    def at(path: str | os.PathLike[str], descriptor: int | None = None) -> "SourceFile":
        """`descriptor` is that of the file, if it is open."""
        real = os.path.realpath(os.fsdecode(path))
        try:
            found = os.stat(real if descriptor is None else descriptor)
        except OSError:
            return SourceFile(real)
        identity = f"{found.st_dev}:{found.st_ino}:{found.st_size}:{found.st_mtime_ns}"
        return SourceFile(real, identity, found.st_ctime_ns)


def sources_at(*paths: object) -> tuple[SourceFile, ...]:
    """Whatever is not a path is left out, for its reader to refuse."""
    named = (path for path in paths if isinstance(path, str | os.PathLike) and "\0" not in os.fsdecode(path))
    return tuple(map(SourceFile.at, named))


def check_not_a_source(output: object, sources: Iterable[SourceFile], advice: str) -> None:
    """A source is known by its path, which may hold a later version, and by itself, which may have moved."""
    for target in sources_at(output):
        if not os.path.isfile(target.path):  # a device or a pipe holds nothing to lose
            return
        for source in sources:
            if target.identity in (source.identity, SourceFile.at(source.path).identity):
                raise InputError(f"writing {target.path!r} would destroy an input. {advice}")


# What a clone holds in place of a large file, if it was made without Git LFS.
