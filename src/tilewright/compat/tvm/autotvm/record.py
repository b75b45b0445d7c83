"""Logs, which are Tilewright's records files."""

import os
from collections.abc import Iterable

from tilewright.compat.tvm.autotvm.task import DispatchContext, Task
from tilewright.compat.tvm.gaps import lacking
from tilewright.ir.choose import Choices
from tilewright.select.records import Path, by_task, read_records
from tilewright.tuning.record_files import merge_files, prune_file


class ApplyHistoryBest(DispatchContext):
    def __init__(self, records: Path | Iterable[Path] | None) -> None:
        paths = [records] if isinstance(records, str | os.PathLike) else records or []
        self._records = by_task(record for path in paths for record in read_records(path))

    def choices(self, task: Task) -> Choices | None:
        return task.native.recorded(self._records)


def pick_best(in_file: Path, out_file: Path) -> None:
    """Leave in `out_file` only the best record of each task, from both files, and all that is no record."""
    merge_files([in_file], out_file)
    prune_file(out_file)


__getattr__ = lacking(__name__, "A log holds one JSON object on each line: read it with the json module.")
