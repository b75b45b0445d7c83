"""Put an export's files in a folder: all of them or none, and never over the user's own.

A manifest there says which model each file came from. It has the checksum of each text, which shows an edit.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import xxhash

from tilewright.errors import InputError

Files: TypeAlias = Mapping[
    str, bytes | Sequence[bytes | memoryview]
]  # by relative path; large ones in chunks

MANIFEST = ".tilewright-export.json"
_VERSION = 1


def checked_folder(output: object) -> Path:
    """So that a mistake shows before the compiling."""
    if not isinstance(output, str | os.PathLike) or not os.fspath(output) or "\0" in str(output):
        raise InputError(f"the output must be the path of a folder, not {output!r}.")
    nearest = _nearest(folder := Path(os.path.realpath(output)))
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):
        problem = "not writable" if os.path.isdir(nearest) else "not a folder"
        raise InputError(f"cannot export to '{output}': '{nearest}' is {problem}. Name another folder.")
    return folder


def write_folder(folder: Path, name: str, files: Files) -> None:
    """Whatever an earlier export of `name` left there, and this one lacks, is removed."""
    stage = (nearest := _nearest(folder)) / f".tilewright-{os.urandom(8).hex()}.tmp"
    try:
        listed = _read_manifest(folder)
        if foreign := [
            p for p in files if os.path.lexists(folder / p) and not _is_ours(folder / p, listed.get(p))
        ]:
            raise InputError(
                f"exporting to '{folder}' would overwrite {', '.join(foreign)}, "
                "which is your own work or has been edited. Move or delete that, or name another folder."
            )
        earlier = [p for p, entry in listed.items() if entry["model"] == name and p not in files]
        stale = [p for p in earlier if _is_ours(folder / p, listed.pop(p))]
        listed |= {path: {"model": name, "checksum": _checksum(data)} for path, data in files.items()}
        files = {**files, MANIFEST: json.dumps({"version": _VERSION, "files": listed}, indent=1).encode()}

        inside = folder.relative_to(nearest)
        for path, data in files.items():
            _write(stage / "new" / inside / path, [data] if isinstance(data, bytes) else data)
        if inside.parts:
            os.rename(stage / "new" / inside.parts[0], nearest / inside.parts[0])
        else:
            _exchange(folder, stage, [*stale, *files])
    except OSError as error:
        raise InputError(
            f"cannot export to '{folder}': {error.strerror or error}. "
            "Name a folder that is writable and has room."
        ) from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def exported_files(folder: Path, name: str) -> list[str]:
    return [path for path, entry in _read_manifest(folder).items() if entry["model"] == name]


def _nearest(path: Path) -> Path:
    return next(found for found in (path, *path.parents) if os.path.lexists(found))


def _checksum(data: object) -> str | None:
    """None for a binary, which may be signed or stripped, and is still ours to replace."""
    return xxhash.xxh64_hexdigest(data) if isinstance(data, bytes) and b"\0" not in data else None


def _is_ours(path: Path, entry: Any) -> bool:
    if not entry or path.is_symlink() or not path.is_file():
        return False
    return entry["checksum"] is None or entry["checksum"] == _checksum(path.read_bytes())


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


def _write(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    mode = 0o777 if path.suffix in (".so", ".dylib", ".dll") else 0o666
    with open(path, "xb", opener=lambda where, flags: os.open(where, flags, mode)) as file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())


def _exchange(folder: Path, stage: Path, paths: Sequence[str]) -> None:
    """By renaming, so that a process that has the old library loaded keeps it."""
    with contextlib.ExitStack() as undo:
        for k, path in enumerate(paths):
            place, new, old = folder / path, stage / "new" / path, stage / str(k)
            for parent in reversed(place.parents):
                if not parent.exists():
                    parent.mkdir()
                    undo.callback(parent.rmdir)
            for source, destination in ((place, old), (new, place)):
                if source.exists():
                    os.rename(source, destination)
                    undo.callback(os.rename, destination, source)
        undo.pop_all()
