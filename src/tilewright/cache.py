"""The cache on disk: where it is, and how it is kept within its size.

It has two parts, "kernels" and "models". It only saves time: whatever is missing or damaged is compiled.
"""

import functools
import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tilewright.errors import InputError

PARTS = ("models", "kernels")
_DEFAULT_BYTES = 5 * 10**9
_SIZE = re.compile(r"(\d+(?:\.\d*)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)
_OURS = re.compile(r"tw_[0-9a-f]{32}(\.tw|\.json)?")  # the folder may hold a user's own files too


class CachedFile(NamedTuple):
    used: float  # when it was last written or read, in seconds of Unix time
    path: Path
    nbytes: int


def root() -> Path:
    """Raises RuntimeError for a user with no home."""
    if chosen := os.environ.get("TILEWRIGHT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tilewright"


def most_bytes() -> int:
    text = os.environ.get("TILEWRIGHT_CACHE_SIZE", "").strip()
    if not text:
        return _DEFAULT_BYTES
    match = _SIZE.fullmatch(text)
    if not match:
        raise InputError(
            f"TILEWRIGHT_CACHE_SIZE is {text!r}. Give a size such as 500MB or 20GB, or 0 to cache no models."
        )
    number, prefix, is_binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if is_binary else 1000) ** power)


def entry_name(*identity: object) -> str:
    """A name for everything that decides what a compiler makes."""
    return "tw_" + hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def is_private(folder: Path) -> bool:
    """Entries are native code, so a folder in which someone else could put one is not used."""
    if not folder.exists():
        return True
    status = folder.stat()
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022


def touch(*paths: Path) -> None:
    """Say that entries have been used."""
    with suppress(OSError):  # a read-only cache still serves
        for path in paths:
            os.utime(path)


def files_in(part: str) -> list[CachedFile]:
    found = []
    with suppress(OSError):
        for path in (root() / part).iterdir():
            if _OURS.fullmatch(path.name):
                with suppress(OSError):  # another process has just removed it
                    status = path.stat()
                    found.append(CachedFile(status.st_mtime, path, status.st_size))
    return found


@functools.cache
def trim_once() -> None:
    """For the writer of many small files, since listing them all takes a while."""
    shrink_to(most_bytes() or _DEFAULT_BYTES)


def shrink_to(nbytes: int) -> None:
    """Remove what was used longest ago. A process that has a file open still reads all of it."""
    files = sorted(file for part in PARTS for file in files_in(part))
    total = sum(file.nbytes for file in files)
    for file in files:
        if nbytes and total <= nbytes:
            break
        with suppress(OSError):
            file.path.unlink()
        total -= file.nbytes
