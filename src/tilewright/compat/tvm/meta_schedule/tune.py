"""Tune a list of tasks into a database."""

import time
from collections.abc import Sequence
from typing import Any, Self

from tilewright.compat.tvm import native, workload
from tilewright.compat.tvm.function import IRModule, PrimFunc, as_module
from tilewright.compat.tvm.gaps import lacking, warn_unused
from tilewright.compat.tvm.meta_schedule.database import JSONDatabase
from tilewright.compat.tvm.target import Spelling, chosen
from tilewright.compat.tvm.workload import ONE_SEARCH, Workload


class TuneContext:
    """Of one task that was extracted from a model, or of each function of a module."""

    def __init__(
        self,
        mod: Workload | PrimFunc | IRModule,
        *,
        target: Spelling | None = None,
        task_name: str = "main",
        **options: object,
    ) -> None:
        warn_unused("TuneContext", options, ONE_SEARCH)
        self.mod, self.target, self.task_name = mod, chosen(target), task_name
        self.workloads = [mod] if isinstance(mod, Workload) else []
        for name, function in () if isinstance(mod, Workload) else as_module(mod).functions.items():
            if function.draft and not function.draft.is_blank:
                native.warn(f"tuning starts from the formulas of {name!r}, and does not keep its directives.")
            self.workloads.append(Workload(workload.task_of(function, self.target), self.target))

    def clone(self) -> Self:
        return self


def tune_tasks(
    *,
    tasks: Sequence[TuneContext],
    work_dir: native.Path,
    max_trials_global: int,
    task_weights: Sequence[float] = (),
    max_trials_per_task: int | None = None,
    num_trials_per_iter: int = 64,
    database: JSONDatabase | str = "json",
    **options: Any,
) -> JSONDatabase:
    """The search picks a few trials at a time, and weighs each task by how often its model runs it."""
    warn_unused("tuning", options, ONE_SEARCH)
    store = database if isinstance(database, JSONDatabase) else JSONDatabase(work_dir=work_dir)
    workloads = [x for context in tasks for x in context.workloads]
    workload.tune(workloads, store.path, max_trials_global, max_trials_per_task, quiet=True)
    return store


class Profiler:
    """It has only the total."""

    def __enter__(self) -> Self:
        self._start = self._end = time.monotonic()
        return self

    def __exit__(self, *_: object) -> None:
        self._end = time.monotonic()

    def table(self) -> str:
        return f"Total: {self._end - self._start:.1f} s"


__getattr__ = lacking(__name__)
