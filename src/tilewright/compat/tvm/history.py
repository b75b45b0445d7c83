"""The contexts in which scripts apply tuning logs, which are Tilewright's records files."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Self

from tilewright.compat.tvm.native import Path, RecordsSnapshot, by_task, read_records

entered: ContextVar[tuple[History, ...]] = ContextVar("histories", default=())


class History:
    paths: tuple[Path, ...] = ()

    def __enter__(self) -> Self:
        entered.set((*entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        entered.set(entered.get()[:-1])


def listed(paths: Path | Iterable[Path] | None) -> tuple[Path, ...]:
    return (paths,) if isinstance(paths, str | os.PathLike) else tuple(paths or ())


def snapshot(paths: Iterable[Path]) -> RecordsSnapshot:
    names = [os.fspath(path) for path in paths]
    return RecordsSnapshot(", ".join(names), by_task(x for name in names for x in read_records(name)))


def applied_records() -> RecordsSnapshot | None:
    paths = [path for history in entered.get() for path in history.paths]
    return snapshot(paths) if paths else None
