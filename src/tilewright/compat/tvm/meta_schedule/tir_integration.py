"""Tune a module's functions in the spaces that their structure gives."""

import math
import os
from dataclasses import dataclass

from tilewright.compat.tvm import tir
from tilewright.compat.tvm.function import IRModule, PrimFunc, as_module
from tilewright.compat.tvm.gaps import warn_unused
from tilewright.compat.tvm.meta_schedule.database import JSONDatabase
from tilewright.compat.tvm.target import Spelling, Target
from tilewright.errors import InputError, warn
from tilewright.kernels import kernel_task
from tilewright.tuning.tuner import Budget, run_tuning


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
    max_trials_per_task: int | None = None,
    num_trials_per_iter: int = 64,
    database: JSONDatabase | str = "json",
    config: TuneConfig | None = None,
    **options: object,
) -> JSONDatabase | tir.Schedule:
    """Returns the database or, given a `config` as in TVM 0.9, the best schedule.

    The search picks a few trials at a time, so no batch of `num_trials_per_iter` forms.
    """
    if config:
        max_trials_global, max_trials_per_task = config.max_trials_global, config.max_trials_per_task
        options["strategy"] = config.strategy
    if max_trials_global is None:
        raise InputError("tune_tir needs max_trials_global, the number of schedules to measure.")
    warn_unused(
        "tune_tir", options, "Tilewright has one search, in spaces that come from a kernel's structure."
    )
    store = database if isinstance(database, JSONDatabase) else JSONDatabase(work_dir=work_dir)
    functions, device = as_module(mod).functions, Target(target).native
    for name, function in functions.items():
        if function.draft and not function.draft.is_blank:
            warn(f"tune_tir starts from the formulas of {name!r}, and does not keep its directives.")
        trials = min(math.ceil(max_trials_global / len(functions)), max_trials_per_task or max_trials_global)
        task = kernel_task(function.tensors, device, None, None)
        run_tuning([task], store.path, Budget(trials=trials), quiet=True)
    return store.query_schedule(mod, target) if config else store


def compile_tir(database: JSONDatabase, mod: PrimFunc | IRModule, target: Spelling) -> tir.Schedule:
    return database.query_schedule(mod, target)
