"""Put an export's files in a folder: all of them or none, and never over the user's own.

A manifest there says which model each file came from. Its checksums show which have been edited.
"""

import contextlib
import errno
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import xxhash

from tilewright.deploy import weights
from tilewright.deploy.switch import is_switch_link, recover, switch
from tilewright.errors import InputError
from tilewright.runtime.atomic import copy_permissions, draft_folder, lock_file
from tilewright.runtime.sources import SourceFile, check_not_a_source

Files: TypeAlias = Mapping[
    str, bytes | Sequence[bytes | memoryview]
]  # by relative path; large ones in chunks

MANIFEST = ".tilewright-export.json"
_VERSION = 1
_LOCK = ".tilewright-export.lock"
_SHARED_LIBRARIES = (".so", ".dylib", ".dll")
_LIBRARIES = (*_SHARED_LIBRARIES, ".a", ".lib")


def checked_folder(output: object) -> Path:
    """So that a mistake shows before the compiling."""
    if not isinstance(output, str | os.PathLike) or not os.fspath(output) or "\0" in os.fsdecode(output):
        raise InputError(f"the output must be the path of a folder, not {output!r}.")
    nearest = _nearest(folder := Path(os.path.realpath(os.fsdecode(output))))
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):
        problem = "not writable" if os.path.isdir(nearest) else "not a folder"
        raise InputError(f"cannot export to '{output}': '{nearest}' is {problem}. Name another folder.")
    return folder


def write_folder(folder: Path, name: str, files: Files, sources: Sequence[SourceFile] = ()) -> None:
    """Whatever an earlier export of `name` left there, and this one lacks, is removed."""
    try:
        while not os.path.lexists(folder):
            if _create(folder, _with_manifest(files, name, {})):
                return
        with lock_file(folder / _LOCK):
            recover(folder)
            _update(folder, name, files, sources)
    except OSError as error:
        raise InputError(
            f"cannot export to '{folder}': {error.strerror or error}. "
            "Name a folder that is writable and has room."
        ) from error


def exported_files(folder: Path, name: str) -> list[str]:
    return [path for path, entry in _read_manifest(folder).items() if entry["model"] == name]


def _create(folder: Path, files: Files) -> bool:
    """False if another process has just made the folder, or one above it."""
    if (nearest := _nearest(folder)) == folder:
        return False
    outermost, *inside = folder.relative_to(nearest).parts
    with draft_folder(nearest) as draft:
        for path, data in files.items():
            _write(Path(draft, *inside, path), data, folder / path)
        try:
            os.rename(draft, nearest / outermost)
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                raise
            return False
    return True


def _update(folder: Path, name: str, files: Files, sources: Sequence[SourceFile]) -> None:
    listed = _read_manifest(folder)
    if foreign := [p for p in files if _is_taken(folder / p) and not _is_ours(folder / p, listed.get(p))]:
        raise InputError(
            f"exporting to '{folder}' would overwrite {', '.join(foreign)}, "
            "which is your own work or has been edited. Move or delete that, or name another folder."
        )
    earlier = [p for p, entry in listed.items() if entry["model"] == name and p not in files]
    stale = [p for p in earlier if _is_ours(folder / p, listed.pop(p))]
    files = _with_manifest(files, name, listed)
    for path in (*stale, *files):
        check_not_a_source(folder / path, sources, "Export to another folder, or under another name.")
    with draft_folder(folder) as draft:
        for path, data in files.items():
            _write(draft / "new" / path, data, folder / path)
        switch(folder, draft, [*stale, *files])


def _with_manifest(files: Files, name: str, listed: Mapping[str, Any]) -> Files:
    own = {path: {"model": name, "checksum": _checksum(path, data)} for path, data in files.items()}
    manifest = {"version": _VERSION, "files": {**listed, **own}}
    return {**files, MANIFEST: json.dumps(manifest, indent=1).encode()}


def _nearest(path: Path) -> Path:
    return next(found for found in (path, *path.parents) if os.path.lexists(found))


def _checksum(path: str, data: object) -> str | None:
    """None for a library, which may be signed or stripped, and for weights, which a copy may have damaged."""
    return xxhash.xxh64_hexdigest(data) if isinstance(data, bytes) and not path.endswith(_LIBRARIES) else None


def _is_taken(path: Path) -> bool:
    return path.exists() if is_switch_link(path) else os.path.lexists(path)


def _is_ours(path: Path, entry: Any) -> bool:
    if not entry or not path.is_file() or (path.is_symlink() and not is_switch_link(path)):
        return False
    if path.suffix == ".weights":
        with path.open("rb") as file:
            return weights.MAGIC.startswith(file.read(len(weights.MAGIC)))
    return entry["checksum"] is None or entry["checksum"] == _checksum(path.name, path.read_bytes())


def _read_manifest(folder: Path) -> dict[str, Any]:
    """One that cannot be read vouches for nothing."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        if (manifest := json.loads((folder / MANIFEST).read_bytes()))["version"] > _VERSION:
            raise InputError(f"a newer Tilewright exported to '{folder}'. Name another folder, or upgrade.")
        return {
            path: {"model": entry["model"], "checksum": entry["checksum"]}
            for path, entry in manifest["files"].items()
            if (folder / path).resolve().is_relative_to(folder)
        }
    return {}


def _write(path: Path, data: bytes | Iterable[bytes | memoryview], replaced: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    exists, usual = replaced.exists(), 0o777 if path.suffix in _SHARED_LIBRARIES else 0o666
    mode = 0o600 if exists else usual
    with open(path, "xb", opener=lambda where, flags: os.open(where, flags, mode)) as file:
        if exists:
            copy_permissions(replaced, file.fileno())
        file.writelines([data] if isinstance(data, bytes) else data)
        file.flush()
        os.fsync(file.fileno())
