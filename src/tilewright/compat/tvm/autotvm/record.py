"""Logs, which are Tilewright's records files."""

import os
from collections.abc import Iterable
from pathlib import Path as File
from typing import TypeAlias

from tilewright.compat.tvm.autotvm.task import DispatchContext, Task
from tilewright.compat.tvm.gaps import lacking
from tilewright.ir.choose import Choices
from tilewright.tuning.records import append_records, read_records
from tilewright.tuning.task import by_task

Path: TypeAlias = str | os.PathLike[str]


class ApplyHistoryBest(DispatchContext):
    def __init__(self, records: Path | Iterable[Path] | None) -> None:
        paths = [records] if isinstance(records, str | os.PathLike) else records or []
        self._records = by_task(record for path in paths for record in read_records(path))

    def choices(self, task: Task) -> Choices | None:
        return task.native.recorded(self._records)


def pick_best(in_file: Path, out_file: Path) -> None:
    """Leave in `out_file` only the best record of each task, from both files."""
    records = read_records(in_file) + (read_records(out_file) if os.path.exists(out_file) else [])
    slowest_first = sorted((r for r in records if r.checked), key=lambda record: -(record.seconds or 0))
    best = {(record.task, record.device, record.threads): record for record in slowest_first}
    fresh = File(f"{os.fspath(out_file)}.new")
    fresh.unlink(missing_ok=True)
    append_records(fresh, best.values())
    fresh.replace(out_file)


__getattr__ = lacking(__name__, "A log holds one JSON object on each line: read it with the json module.")
