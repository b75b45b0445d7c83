"""TVM's four tuners, which are all the one native search."""

import contextlib
import math
import os
import tempfile
import time
from collections.abc import Callable, Sequence

from tilewright.compat.tvm.autotvm.callback import Log
from tilewright.compat.tvm.autotvm.measure import MeasureInput, MeasureResult
from tilewright.compat.tvm.autotvm.space import ConfigSpace
from tilewright.compat.tvm.autotvm.task import Task
from tilewright.compat.tvm.gaps import warn_unused
from tilewright.select.records import Record, read_by_task
from tilewright.tuning.tuner import Budget, run_tuning

_RUNTIME_ERROR = 4  # TVM's number for a candidate that failed as it ran


class _NoProgress(Exception):
    pass


class Tuner:
    def __init__(self, task: Task, **options: object) -> None:
        warn_unused("the tuner", options, "every tuner is Tilewright's one search, which has no settings.")
        self.task, self.trials, self.best_iter, self.best_flops = task, 0, 0, 0.0
        self.best_config: ConfigSpace | None = None
        self.latest: Record | None = None

    def tune(
        self,
        n_trial: int,
        measure_option: object = None,
        early_stopping: int | None = None,
        callbacks: Sequence[Callable[..., object]] = (),
        si_prefix: str = "G",
    ) -> None:
        """The first log is the records file, so tuning carries on from what it already holds."""
        log = next((callback for callback in callbacks if isinstance(callback, Log)), None)
        self.trials = self.best_iter = 0

        def on_trial(record: Record) -> None:
            self.latest, self.trials = record, self.trials + 1
            if record.checked:
                self._take(record)
                self.best_iter = self.trials
            tried = MeasureInput(self.task.target, self.task, self.task.config(record.choices))
            cost, error = record.seconds or record.failure, _RUNTIME_ERROR if record.failure else 0
            for callback in callbacks:
                if callback is not log:
                    callback(self, [tried], [MeasureResult((cost,), error, record.seconds or 0, time.time())])
            if self.trials - self.best_iter >= (early_stopping or math.inf):
                raise _NoProgress

        with tempfile.TemporaryDirectory() as folder:
            path = log.path if log else os.path.join(folder, "records.jsonl")
            self._take_from(path)
            with contextlib.suppress(_NoProgress):
                run_tuning([self.task.native], path, Budget(trials=n_trial), quiet=True, on_trial=on_trial)
            self._take_from(path)  # an early stop may have come before the last batch's winner was reported

    def _take_from(self, path: str | os.PathLike[str]) -> None:
        if os.path.exists(path) and (best := self.task.native.best(read_by_task(path))):
            self._take(best)

    def _take(self, best: Record) -> None:
        self.best_config = self.task.config(best.choices)
        self.best_flops = self.task.flop / (best.seconds or math.inf)


RandomTuner = GridSearchTuner = GATuner = XGBTuner = Tuner
