"""Open a file that several processes read, append to and replace."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Literal


@contextmanager
def locked(path: str | os.PathLike[str], mode: Literal["rb", "r+b", "a+b"]) -> Iterator[IO[bytes]]:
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


def append_lines(file: IO[bytes], text: bytes) -> None:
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


def _is_still_at(file: IO[bytes], path: str | os.PathLike[str]) -> bool:
    """Whoever held the lock before may have put another file in this one's place."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except FileNotFoundError:
        return False
