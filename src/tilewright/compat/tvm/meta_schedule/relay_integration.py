"""Tune and compile a model. Relay's and Relax's functions are the same here."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.compat.tvm import workload
from tilewright.compat.tvm.executor import Library
from tilewright.compat.tvm.function import IRModule
from tilewright.compat.tvm.gaps import lacking, warn_unused
from tilewright.compat.tvm.history import snapshot
from tilewright.compat.tvm.meta_schedule.database import JSONDatabase
from tilewright.compat.tvm.meta_schedule.tune import TuneContext, tune_tasks
from tilewright.compat.tvm.native import Path
from tilewright.compat.tvm.network import Params, network_of
from tilewright.compat.tvm.target import Spelling
from tilewright.compat.tvm.transform import FIXED
from tilewright.compat.tvm.workload import ONE_SEARCH, Workload


def extract_tasks(
    mod: IRModule, target: Spelling, params: Params = None, **options: object
) -> list[Workload]:
    warn_unused("extract_tasks", options, FIXED)
    return workload.of_model(mod, target, params)


def extracted_tasks_to_tune_contexts(
    extracted_tasks: Sequence[Workload], work_dir: Path, **options: object
) -> tuple[list[TuneContext], list[float]]:
    warn_unused("extracted_tasks_to_tune_contexts", options, ONE_SEARCH)
    contexts = [TuneContext(x, target=x.target, task_name=x.task_name) for x in extracted_tasks]
    return contexts, [x.weight for x in extracted_tasks]


def tune_relay(
    mod: IRModule, params: Params, target: Spelling, work_dir: Path, max_trials_global: int, **options: Any
) -> JSONDatabase:
    tasks, _ = extracted_tasks_to_tune_contexts(extract_tasks(mod, target, params), work_dir)
    return tune_tasks(tasks=tasks, work_dir=work_dir, max_trials_global=max_trials_global, **options)


def compile_relay(
    database: JSONDatabase | None,
    mod: IRModule,
    target: Spelling,
    params: Params = None,
    *,
    backend: str = "graph",
    **options: object,
) -> Library:
    """The result serves either `backend`."""
    warn_unused("compile_relay", options, FIXED)
    records = None if database is None else snapshot(database.paths)
    return Library.of(replace(network_of(mod, params), records=records), target)


tune_relax, compile_relax = tune_relay, compile_relay
__getattr__ = lacking(__name__)
