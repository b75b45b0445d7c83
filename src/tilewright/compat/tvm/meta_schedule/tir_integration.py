"""Tune a module's functions in the spaces that their structure gives."""

import os
from dataclasses import dataclass
from typing import Any

from tilewright import InputError
from tilewright.compat.tvm import tir
from tilewright.compat.tvm.function import IRModule, PrimFunc
from tilewright.compat.tvm.gaps import lacking
from tilewright.compat.tvm.meta_schedule.database import JSONDatabase
from tilewright.compat.tvm.meta_schedule.tune import TuneContext, tune_tasks
from tilewright.compat.tvm.target import Spelling


@dataclass(frozen=True)
class TuneConfig:
    """The budget as TVM 0.9 takes it."""

    max_trials_global: int
    num_trials_per_iter: int = 64
    max_trials_per_task: int | None = None
    strategy: str | None = None


def tune_tir(
    mod: PrimFunc | IRModule,
    target: Spelling,
    work_dir: str | os.PathLike[str],
    max_trials_global: int | None = None,
    *,
    config: TuneConfig | None = None,
    **options: Any,
) -> JSONDatabase | tir.Schedule:
    """Returns the database or, given a `config` as in TVM 0.9, the best schedule."""
    if config:
        max_trials_global = config.max_trials_global
        options |= {"max_trials_per_task": config.max_trials_per_task, "strategy": config.strategy}
    if max_trials_global is None:
        raise InputError("tune_tir needs max_trials_global, the number of schedules to measure.")
    tasks = [TuneContext(mod, target=target)]
    store = tune_tasks(tasks=tasks, work_dir=work_dir, max_trials_global=max_trials_global, **options)
    return store.query_schedule(mod, target) if config else store


def compile_tir(database: JSONDatabase, mod: PrimFunc | IRModule, target: Spelling) -> tir.Schedule:
    return database.query_schedule(mod, target)


__getattr__ = lacking(__name__)
