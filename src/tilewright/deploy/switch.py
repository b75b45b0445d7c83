"""Replace several files of a folder at once, so that even a killed process leaves all old or all new.

No system call renames several files, but one can redirect several symbolic links:

1. A hidden stage holds `old/` and `new/`, and `current`, which is a link to `old`.
2. Each file becomes a link to its namesake in `current`. That changes nothing that a reader sees.
3. `current` is redirected to `new`. That changes everything.
4. Each link is replaced by the file that it leads to.

The folder itself and its other files are never touched, and a process that has the old library loaded keeps
it. Where the file system has no links, step 4 alone does the work, and `recover` undoes half of it.
"""

import errno
import filecmp
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

_IN_USE = ".switch"  # a stage's suffix while links may lead into it. As a draft, it might be removed.
_STAGE = re.compile(rf"\.tilewright-[0-9a-f]{{16}}{re.escape(_IN_USE)}")
_NO_LINKS = (errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


def switch(folder: Path, draft: Path, paths: list[str]) -> None:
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


def recover(folder: Path) -> None:
    """Make plain files of what a killed process left. No other may be switching in the folder."""
    for name in filter(_STAGE.fullmatch, os.listdir(folder)):
        stage = folder / name
        if stage.lstat().st_uid in (os.geteuid(), folder.stat().st_uid):  # a stranger's could name any file
            _settle(folder, stage, _current(stage))
            _discard(stage)


def is_switch_link(path: Path) -> bool:
    return path.is_symlink() and any(map(_STAGE.fullmatch, path.readlink().parts))


def _turn(folder: Path, stage: Path, side: str) -> None:
    if _has_links(stage) and _current(stage) != side:
        for path in _paths(stage):
            (place := folder / path).parent.mkdir(parents=True, exist_ok=True)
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
                _duplicate(wanted, spare := _spare(stage))
                os.rename(spare, place)
            else:
                place.unlink(missing_ok=True)
        if not wanted.exists():
            with suppress(OSError):  # at the first that holds something else
                for parent in path.parents[:-1]:
                    (folder / parent).rmdir()


def _is_unsettled(place: Path, stage: Path, unwanted: Path) -> bool:
    """Never true of what the user has put there since a kill."""
    if (stage / "current").is_symlink():
        return is_switch_link(place)
    return not place.exists() or (unwanted.exists() and filecmp.cmp(place, unwanted, shallow=False))


def _paths(stage: Path) -> list[Path]:
    sides = (stage / "old", stage / "new")
    return sorted({path.relative_to(side) for side in sides for path in side.rglob("*") if path.is_file()})


def _put_link(target: str, place: Path, stage: Path) -> None:
    os.symlink(target, spare := _spare(stage))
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
    """It becomes a draft first, so that half of it is never taken for the whole."""
    os.rename(stage, draft := stage.with_suffix(".tmp"))
    shutil.rmtree(draft, ignore_errors=True)
