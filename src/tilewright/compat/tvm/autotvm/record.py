"""Logs, which are Tilewright's records files."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NoReturn

from tilewright.compat.tvm.autotvm.task import DispatchContext, Task
from tilewright.compat.tvm.gaps import absent, lacking
from tilewright.compat.tvm.history import listed, snapshot
from tilewright.compat.tvm.native import Choices, Path, merge_files, prune_file

_READING = "A log holds one JSON object on each line: read it with the json module."


class ApplyHistoryBest(DispatchContext):
    def __init__(self, records: Path | Iterable[Path] | None) -> None:
        self.paths = listed(records)
        self._records = snapshot(self.paths).by_task

    def choices(self, task: Task) -> Choices | None:
        return task.native.recorded(self._records)


@dataclass(frozen=True)
class load_from_file:
    """It stands for the log, wherever one is taken."""

    path: Path

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __iter__(self) -> NoReturn:
        absent("autotvm.record", "load_from_file, as a list of TVM's objects,", _READING)


def pick_best(in_file: Path, out_file: Path) -> None:
    """Leave in `out_file` only the best record of each task, from both files, and all that is no record."""
    merge_files([in_file], out_file)
    prune_file(out_file)


__getattr__ = lacking(__name__, _READING)
