"""What all three of TVM's tuners work on: a kernel, or one task of a model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.compat.tvm import native
from tilewright.compat.tvm.function import IRModule, PrimFunc
from tilewright.compat.tvm.gaps import absent
from tilewright.compat.tvm.network import Network, Params, network_of
from tilewright.compat.tvm.target import Spelling, Target, chosen

ONE_SEARCH = "Tilewright has one search, in spaces that come from a kernel's structure."


class ComputeDAG(str):
    flop_ct: float


class Workload:
    """The attributes are those of TVM's SearchTask and ExtractedTask."""

    def __init__(self, task: native.Task, target: Target, model: native.Compilation | None = None) -> None:
        self.native, self.target, self.model = task, target, model
        self.workload_key, self.weight = task.key, task.uses
        self.task_name = self.desc = task.title
        self.mod, self.dispatched = self, [self]

    @property
    def compute_dag(self) -> ComputeDAG:
        dag = ComputeDAG(native.format_stages(self.native.work[0]))
        dag.flop_ct = float(native.flops_of(self.native))
        return dag

    def __getattr__(self, name: str) -> Any:
        absent("a tuning task", name, "Print its compute_dag, or list the tasks with `tilewright tune`.")

    def __repr__(self) -> str:
        return self.task_name


def of_model(mod: IRModule | Network, target: Spelling | None, params: Params) -> list[Workload]:
    network, where = network_of(mod, params), chosen(target)
    model = native.compilation_of(network.source, where.native, network.options())
    return [Workload(task, where, model) for task in model.tasks]


def task_of(function: PrimFunc, target: Target) -> native.KernelTask:
    return native.kernel_task(function.tensors, target.native, None, None)


def at_its_best(function: PrimFunc, target: Target, path: native.Path) -> PrimFunc:
    """For want of a record, this warns and gives the automatic schedule."""
    task = task_of(function, target)
    if (choices := task.recorded(native.read_by_task(path))) is None:
        native.warn(task.no_record_in(path))
    return replace(function, draft=None, tuned=task.schedule(choices or {}, report=True))


def tune(
    workloads: Sequence[Workload], path: native.Path, trials: int, per_task: int | None = None, **options: Any
) -> None:
    """Without a limit `per_task`, a model's tasks share their trials by what each can save."""
    groups: dict[object, list[Workload]] = {}
    for workload in workloads:
        groups.setdefault(workload if per_task or not workload.model else workload.model, []).append(workload)
    waiting = len(workloads)
    for group in groups.values():
        share = min(math.ceil(trials * len(group) / waiting), per_task or trials)
        trials, waiting, model = trials - share, waiting - len(group), group[0].model
        if share:
            numbers = [model.tasks.index(x.native) for x in group] if model else None
            work = model or [group[0].native]
            native.run_tuning(work, path, native.Budget(trials=share), chosen=numbers, **options)
