"""`tvm.auto_scheduler`: tuning with no template, of a kernel or of a model's tasks."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tilewright as tw
from tilewright.compat.tvm import native, workload
from tilewright.compat.tvm.autotvm.callback import Log as RecordToFile
from tilewright.compat.tvm.function import IRModule, PrimFunc
from tilewright.compat.tvm.gaps import lacking, settings, warn_unused
from tilewright.compat.tvm.history import History, listed
from tilewright.compat.tvm.network import Network, Params
from tilewright.compat.tvm.target import Spelling, chosen
from tilewright.compat.tvm.workload import ONE_SEARCH, Workload

_workloads: dict[str, Callable[..., Any]] = {}


def register_workload(func_name: Any, f: Callable[..., Any] | None = None, override: bool = False) -> Any:
    """As a decorator, with or without a name."""
    if callable(func_name):
        func_name, f = func_name.__name__, func_name
    if f is None:
        return lambda function: register_workload(func_name, function)
    _workloads[func_name] = f
    return f


class TuningOptions:
    def __init__(
        self,
        num_measure_trials: int = 0,
        *,
        verbose: int = 1,
        measure_callbacks: Sequence[Any] = (),
        **options: Any,
    ) -> None:
        logs = [callback for callback in measure_callbacks or () if isinstance(callback, RecordToFile)]
        if not logs:
            raise tw.InputError(
                "tuning needs a file for its results: give measure_callbacks=[RecordToFile(path)]."
            )
        warn_unused(
            "TuningOptions", {**options, "other callbacks": measure_callbacks[1:] or None}, ONE_SEARCH
        )
        self.num_measure_trials, self.verbose, self.path = num_measure_trials, verbose, logs[0].path


class TaskScheduler:
    """It weighs each task by how often the model runs it."""

    def __init__(
        self,
        tasks: Sequence[Workload],
        task_weights: Sequence[float] | None = None,
        *,
        load_log_file: native.Path | None = None,
        **options: object,
    ) -> None:
        is_changed = task_weights is not None and list(task_weights) != [task.weight for task in tasks]
        warn_unused("TaskScheduler", {"task_weights": is_changed or None, **options}, ONE_SEARCH)
        self.tasks, self._earlier = tasks, load_log_file

    def tune(self, tune_option: TuningOptions, search_policy: object = None, **options: object) -> None:
        """Tuning carries on from what the log holds."""
        warn_unused("tune", {"search_policy": search_policy, **options}, ONE_SEARCH)
        if self._earlier and os.path.exists(self._earlier):
            native.merge_files([self._earlier], tune_option.path)
        trials = tune_option.num_measure_trials
        workload.tune(self.tasks, tune_option.path, trials, quiet=not tune_option.verbose)


class SearchTask(Workload):
    def __init__(
        self,
        func: Callable[..., Any] | str,
        args: Sequence[Any] = (),
        *,
        target: Spelling | None = None,
        target_host: Spelling | None = None,
        **options: object,
    ) -> None:
        warn_unused("SearchTask", options, ONE_SEARCH)
        if isinstance(func, str) and func not in _workloads:
            raise native.unknown_name("workload", func, _workloads, owner="script")
        tensors, where = (_workloads[func] if isinstance(func, str) else func)(*args), chosen(target)
        self._function = PrimFunc(tuple(tensors), attrs={"target": where})
        super().__init__(workload.task_of(self._function, where), where)

    def tune(self, tuning_options: TuningOptions, search_policy: object = None, **options: object) -> None:
        TaskScheduler([self]).tune(tuning_options, search_policy, **options)

    def apply_best(self, log_file: native.Path, **options: object) -> tuple[PrimFunc, list[Any]]:
        warn_unused("apply_best", options, "arguments keep their layouts, and a record is for one shape.")
        return workload.at_its_best(self._function, self.target, log_file), list(self._function.params)

    def print_best(self, log_file: native.Path, print_mode: str = "schedule") -> str:
        """The native primitives, or else the source for a GPU."""
        s = self.apply_best(log_file)[0].schedule(self.target.native)
        return str(s) if print_mode == "schedule" else tw.build(s, target=self.target.native).source()


def extract_tasks(
    mod: IRModule | Network,
    params: Params,
    target: Spelling,
    target_host: Spelling | None = None,
    **options: object,
) -> tuple[list[Workload], list[int]]:
    warn_unused("extract_tasks", {name: value or None for name, value in options.items()}, ONE_SEARCH)
    tasks = workload.of_model(mod, target, params)
    return tasks, [task.weight for task in tasks]


class ApplyHistoryBest(History):
    """As in TVM, a log need not exist: scripts name one before they have tuned."""

    def __init__(self, records: native.Path | Iterable[native.Path] | None, **options: object) -> None:
        warn_unused("ApplyHistoryBest", options, "every record in a log counts, for its own shapes.")
        self.paths = tuple(filter(os.path.exists, listed(records)))
        for path in listed(records):
            if path not in self.paths:
                native.warn(f"there is no log {os.fspath(path)!r}, so it gives no records.")


globals().update(
    settings("HardwareParams", "LocalBuilder", "LocalRunner", "PreloadMeasuredStates", "SketchPolicy"),
    **settings("LocalRPCMeasureContext", runner="local"),
    **settings(
        "RandomModel", "XGBModel", update_from_file=lambda path: None
    ),  # the tuner learns from its log
)
__getattr__ = lacking(
    __name__, "tw.tune takes a model or a kernel, and docs/cluster.md covers other machines."
)
