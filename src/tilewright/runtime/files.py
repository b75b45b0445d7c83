"""The files that a job reads and writes: no result replaces an input, and no reader sees half of one.

A file is written as a hidden draft, and then renamed. A writer holds a lock on its draft, which the system
frees however the process ends. So a draft with no lock is abandoned, and the next writer there removes it.
"""

import errno
import fcntl
import hashlib
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tilewright import cache
from tilewright.errors import InputError, ModelError
from tilewright.fork import Threads

# What a clone holds in place of a large file, if it was made without Git LFS.
LFS_START = b"version https://git-lfs"
LFS_EXPLANATION = "a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`."

_DRAFT = re.compile(r"\.tilewright-[0-9a-f]{16}\.tmp")
_PIECE, _READ, _MOST_HASHERS = 4 << 20, 256 << 10, 4
_WORTH_REMEMBERING, _COARSEST_TICK = 1 << 30, 2 * 10**9  # bytes, and nanoseconds
_ACCESS_LIST = "system.posix_acl_access"

_swept: set[Path] = set()  # caches, which have too many files to list at each write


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

    def check_unchanged(self, descriptor: int | None = None) -> None:
        if SourceFile.at(self.path, descriptor) != self:
            raise ModelError(
                f"{self.path!r} changed while it was being read. Try again once it has been saved."
            )

    def digest(self) -> str | None:
        """Of its contents, or None if they are no longer what they were at that moment."""
        if os.path.isfile(self.path):  # a pipe can be read only once
            with suppress(OSError), open(self.path, "rb") as file:
                found = _remembered_digest(self, file.fileno())
                if SourceFile.at(self.path, file.fileno()) == self:
                    return found
        return None


def _remembered_digest(file: SourceFile, descriptor: int) -> str:
    """Hashing a huge file takes longer than loading its model, so the cache keeps its digest.

    That holds while the inode's own time stands, and any write moves it, on two conditions. The clock has
    ticked since the last write. And the file has been synced, so that no page of it is mapped and dirty.
    """
    status = os.fstat(descriptor)
    if status.st_size < _WORTH_REMEMBERING or not cache.most_bytes() or _is_in_memory(status):
        return _digest(descriptor)
    try:
        entry = cache.root() / "models" / f"{cache.entry_name(file)}.json"
        if time.time_ns() - file.changed < _COARSEST_TICK or not cache.is_private(entry.parent):
            return _digest(descriptor)
        if entry.exists() and len(found := entry.read_bytes()) == 66:
            cache.touch(entry)
            return found[1:-1].decode()
        os.fsync(descriptor)
    except (OSError, RuntimeError, ValueError):
        return _digest(descriptor)
    digest = _digest(descriptor)
    with suppress(OSError, InputError, ModelError):
        file.check_unchanged(descriptor)
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(entry, [f'"{digest}"'.encode()], durable=False)
    return digest


def _is_in_memory(status: os.stat_result) -> bool:
    """On Linux's tmpfs, a write through a mapping moves no time."""
    with suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        device = f"{os.major(status.st_dev)}:{os.minor(status.st_dev)}".encode()
        return any(line.split()[2] == device and b" - tmpfs " in line for line in mounts)
    return False


def _digest(descriptor: int) -> str:
    """SHA-256 of the hashes of a file's pieces, which several cores work out at once."""

    def of_piece(start: int) -> bytes:
        digest = hashlib.sha256()
        for offset in range(start, start + _PIECE, _READ):
            digest.update(os.pread(descriptor, _READ, offset))
        return digest.digest()

    with Threads(_MOST_HASHERS) as hashers:
        pieces = hashers.map(of_piece, range(0, os.fstat(descriptor).st_size, _PIECE))
        return hashlib.sha256(b"".join(pieces)).hexdigest()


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


def write_atomically(
    path: str | os.PathLike[str], chunks: Iterable[bytes | memoryview], durable: bool = True
) -> None:
    """Replace `path` with the chunks. A cache can skip the wait for the disk with `durable=False`.

    The file keeps its permissions, and a symbolic link stays one: the file that it leads to is replaced.
    """
    name = os.fsdecode(path)
    try:
        if name.endswith(os.sep) or (os.path.exists(name) and not os.path.isfile(name)):
            # A device or a pipe, such as /dev/null, must be written to and never replaced.
            with open(name, "wb") as file:
                file.writelines(chunks)
        else:
            _replace(Path(os.path.realpath(name)), chunks, durable)
    except OSError as error:
        raise InputError(
            f"cannot write '{name}': {error.strerror or error}. "
            "Choose a file in a folder that exists, is writable and has room."
        ) from error


@contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """An empty hidden folder, which is removed at the end unless it has been renamed."""
    _remove_abandoned_drafts(parent)
    with _draft(parent, stat.S_IFDIR | 0o777) as (draft, _):
        yield draft


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Waits for whoever else holds a lock by this name. Its file is there only while it is needed."""
    while True:
        with _holding(descriptor := _open_lock(path)):
            if _is_still_at(descriptor, path):
                try:
                    yield
                finally:
                    _remove(path)
                return


def copy_permissions(old: Path, descriptor: int) -> None:
    """Let nobody read the open file who cannot read `old`, and as far as we may, everybody who can."""
    before = old.stat()
    mode = stat.S_IMODE(before.st_mode) & 0o777
    for owner, group in ((-1, before.st_gid), (before.st_uid, -1)):
        with suppress(OSError):  # only root gives a file away, and others only to a group of their own
            os.fchown(descriptor, owner, group)
    if sys.platform == "linux":
        with suppress(OSError):
            os.removexattr(descriptor, _ACCESS_LIST)  # the folder's default
        with suppress(OSError):
            os.setxattr(descriptor, _ACCESS_LIST, os.getxattr(old, _ACCESS_LIST))
    if os.fstat(descriptor).st_gid != before.st_gid:
        mode = mode & ~0o070 | (mode & 0o007) << 3  # the new group gets what it had as "others"
    with suppress(OSError):  # FAT has no modes
        os.fchmod(descriptor, mode)


def _replace(path: Path, chunks: Iterable[bytes | memoryview], durable: bool) -> None:
    if path.is_symlink():  # which `realpath` leaves only where links form a circle
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
    if durable or path.parent not in _swept:
        _remove_abandoned_drafts(path.parent)
    if not durable:
        _swept.add(path.parent)
    exists = path.exists()
    with _draft(path.parent, 0o600 if exists else 0o666) as (draft, descriptor):
        if exists:
            with suppress(FileNotFoundError):
                copy_permissions(path, descriptor)
        with open(descriptor, "wb", closefd=False) as file:
            file.writelines(chunks)
        if durable:
            os.fsync(descriptor)
        os.replace(draft, path)


@contextmanager
def _draft(parent: Path, mode: int) -> Iterator[tuple[Path, int]]:
    """A new file or folder, and its descriptor. Another writer may remove it until it is locked."""
    is_folder = stat.S_ISDIR(mode)
    flags = os.O_RDONLY if is_folder else os.O_WRONLY | os.O_CREAT | os.O_EXCL
    while True:
        draft = parent / f".tilewright-{os.urandom(8).hex()}.tmp"
        try:
            if is_folder:
                draft.mkdir(stat.S_IMODE(mode))
            try:
                descriptor = os.open(draft, flags, mode)
            except FileNotFoundError:
                if is_folder:
                    continue
                raise
            with _holding(descriptor):
                if _is_still_at(descriptor, draft):
                    yield draft, descriptor
                    return
        finally:
            _remove(draft)


def _remove_abandoned_drafts(folder: Path) -> None:
    with suppress(OSError):
        for name in filter(_DRAFT.fullmatch, os.listdir(folder)):
            with suppress(OSError):  # its writer is alive, or is another user
                descriptor = os.open(folder / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    _remove(folder / name)
                finally:
                    os.close(descriptor)


def _open_lock(path: Path) -> int:
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    except PermissionError:  # another user's, which only NFS needs us to open for writing
        return os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)


@contextmanager
def _holding(descriptor: int) -> Iterator[None]:
    """Locks a file, and closes it at the end."""
    try:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with suppress(OSError):  # closing would leave the lock to any child that was forked meanwhile
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _is_still_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _remove(path: Path) -> None:
    try:
        path.unlink()
    except OSError:
        shutil.rmtree(path, ignore_errors=True)
