"""Put an export's files in a folder: all of them or none, and never over the user's own.

A manifest there says which model each file came from. Its checksums show which have been edited.
"""

import errno
import filecmp
import json
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import xxhash

from tilewright.deploy.source import MAGIC as WEIGHTS_MAGIC
from tilewright.errors import InputError
from tilewright.runtime.files import SourceFile, check_not_a_source, copy_permissions, draft_folder, lock_file

Files: TypeAlias = Mapping[str, bytes | Sequence[bytes | memoryview]]  # by relative path; chunks if large

MANIFEST = ".tilewright-export.json"
_VERSION = 1
_LOCK = ".tilewright-export.lock"
_SHARED_LIBRARIES = (".so", ".dylib", ".dll")
_LIBRARIES = (*_SHARED_LIBRARIES, ".a", ".lib")


def checked_folder(output: object) -> Path:
    """Called before compiling, so that a wrong path is reported at once."""
    if not isinstance(output, str | os.PathLike) or not os.fspath(output) or "\0" in os.fsdecode(output):
        raise InputError(f"the output must be the path of a folder, not {output!r}.")
    folder = Path(os.path.realpath(os.fsdecode(output)))
    nearest = _nearest(folder)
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
            _recover(folder)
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
    nearest = _nearest(folder)
    if nearest == folder:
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
    stale = [p for p in earlier if _is_ours(folder / p, listed[p])]
    files = _with_manifest(files, name, {p: entry for p, entry in listed.items() if p not in earlier})
    for path in (*stale, *files):
        check_not_a_source(folder / path, sources, "Export to another folder, or under another name.")
    with draft_folder(folder) as draft:
        for path, data in files.items():
            _write(draft / "new" / path, data, folder / path)
        _switch(folder, draft, [*stale, *files])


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
    return path.exists() if _is_switch_link(path) else os.path.lexists(path)


def _is_ours(path: Path, entry: Any) -> bool:
    if not entry or not path.is_file() or (path.is_symlink() and not _is_switch_link(path)):
        return False
    if path.suffix == ".weights":
        with path.open("rb") as file:
            return WEIGHTS_MAGIC.startswith(file.read(len(WEIGHTS_MAGIC)))
    return entry["checksum"] is None or entry["checksum"] == _checksum(path.name, path.read_bytes())


def _read_manifest(folder: Path) -> dict[str, Any]:
    """A manifest that cannot be read counts as empty, so no file is taken to be ours."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] > _VERSION:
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


# Replace several files of a folder at once, so that even a killed process leaves all old or all new.
#
# No system call renames several files, but one can redirect several symbolic links:
#
# 1. A hidden stage holds `old/` and `new/`, and `current`, which is a link to `old`.
# 2. Each file becomes a link to its namesake in `current`. That changes nothing that a reader sees.
# 3. `current` is redirected to `new`. That changes everything.
# 4. Each link is replaced by the file that it leads to.
#
# The folder itself and its other files are never touched, and a process that has the old library loaded keeps
# it. Where the file system has no links, step 4 alone does the work, and `_recover` undoes half of it.

_IN_USE = ".switch"  # a stage's suffix while links lead into it, so that it is not removed as a stale draft
_STAGE = re.compile(rf"\.tilewright-[0-9a-f]{{16}}{re.escape(_IN_USE)}")
_NO_LINKS = (errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


def _switch(folder: Path, draft: Path, paths: list[str]) -> None:
    """Give each of `paths` what it has in `draft/new`, which may be nothing. A failure changes nothing."""
    for path in paths:
        if (folder / path).exists():
            (draft / "old" / path).parent.mkdir(parents=True, exist_ok=True)
            _duplicate(folder / path, draft / "old" / path)
    stage = draft.with_suffix(_IN_USE)
    try:
        os.rename(draft, stage)
        _turn(folder, stage, "new")
        _discard(stage)
    except BaseException:
        if stage.exists():
            _turn(folder, stage, "old")
            _discard(stage)
        raise


def _recover(folder: Path) -> None:
    """Turn the links that a killed export left back into plain files. The caller holds the folder's lock."""
    for name in filter(_STAGE.fullmatch, os.listdir(folder)):
        stage = folder / name
        if stage.lstat().st_uid in (os.geteuid(), folder.stat().st_uid):  # another user's might link anywhere
            _settle(folder, stage, _current(stage))
            _discard(stage)


def _is_switch_link(path: Path) -> bool:
    return path.is_symlink() and any(map(_STAGE.fullmatch, path.readlink().parts))


def _turn(folder: Path, stage: Path, side: str) -> None:
    if _has_links(stage) and _current(stage) != side:
        for path in _paths(stage):
            place = folder / path
            place.parent.mkdir(parents=True, exist_ok=True)
            _put_link(os.path.relpath(stage / "current" / path, place.parent.resolve()), place, stage)
        _put_link(side, stage / "current", stage)
    _settle(folder, stage, side)


def _has_links(stage: Path) -> bool:
    try:
        with suppress(FileExistsError):
            os.symlink("old", stage / "current")
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        return False
    return True


def _current(stage: Path) -> str:
    return "new" if (stage / "current").is_symlink() and os.readlink(stage / "current") == "new" else "old"


def _settle(folder: Path, stage: Path, side: str) -> None:
    for path in _paths(stage):
        place, wanted = folder / path, stage / side / path
        if _is_unsettled(place, stage, stage / ("old" if side == "new" else "new") / path):
            if wanted.exists():
                place.parent.mkdir(parents=True, exist_ok=True)
                spare = _spare(stage)
                _duplicate(wanted, spare)
                os.rename(spare, place)
            else:
                place.unlink(missing_ok=True)
        if not wanted.exists():
            with suppress(OSError):  # stop at the first folder that is not empty
                for parent in path.parents[:-1]:
                    (folder / parent).rmdir()


def _is_unsettled(place: Path, stage: Path, unwanted: Path) -> bool:
    """False for a file that the user has put there since the export was killed."""
    if (stage / "current").is_symlink():
        return _is_switch_link(place)
    return not place.exists() or (unwanted.exists() and filecmp.cmp(place, unwanted, shallow=False))


def _paths(stage: Path) -> list[Path]:
    sides = (stage / "old", stage / "new")
    return sorted({path.relative_to(side) for side in sides for path in side.rglob("*") if path.is_file()})


def _put_link(target: str, place: Path, stage: Path) -> None:
    spare = _spare(stage)
    os.symlink(target, spare)
    os.rename(spare, place)


def _spare(stage: Path) -> Path:
    (stage / "spare").unlink(missing_ok=True)
    return stage / "spare"


def _duplicate(source: Path, destination: Path) -> None:
    try:
        os.link(source.resolve(), destination)
    except OSError:  # no hard links here, or none to another user's file
        shutil.copy2(source, destination)


def _discard(stage: Path) -> None:
    """Rename it to a draft first, so that a half-deleted stage is never recovered from."""
    draft = stage.with_suffix(".tmp")
    os.rename(stage, draft)
    shutil.rmtree(draft, ignore_errors=True)
