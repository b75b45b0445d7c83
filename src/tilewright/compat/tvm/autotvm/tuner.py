"""TVM's four tuners, which are all the one native search."""

import contextlib
import math
import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence

from tilewright import UnsupportedError
from tilewright.compat.tvm import workload
from tilewright.compat.tvm.autotvm.callback import Log
from tilewright.compat.tvm.autotvm.measure import MeasureInput, MeasureResult, RPCRunner
from tilewright.compat.tvm.autotvm.record import pick_best
from tilewright.compat.tvm.autotvm.space import ConfigSpace
from tilewright.compat.tvm.autotvm.task import ExtractedTask, Task
from tilewright.compat.tvm.gaps import lacking, warn_unused
from tilewright.compat.tvm.native import Path, Record, merge_files, read_by_task, warn

_RUNTIME_ERROR = 4  # TVM's number for a candidate that failed as it ran


class _NoProgress(Exception):
    pass


class Tuner:
    def __init__(self, task: Task | ExtractedTask, **options: object) -> None:
        warn_unused("the tuner", options, "every tuner is Tilewright's one search, which has no settings.")
        self.task, self.trials, self.best_iter, self.best_flops = task, 0, 0, 0.0
        self.best_config: ConfigSpace | None = None
        self.latest: Record | None = None
        self._history: list[Path] = []

    def load_history(self, data_set: Path, min_seed_records: int = 500) -> None:
        self._history.append(data_set)

    def tune(
        self,
        n_trial: int,
        measure_option: Mapping[str, object] | None = None,
        early_stopping: int | None = None,
        callbacks: Sequence[Callable[..., object]] = (),
        si_prefix: str = "G",
    ) -> None:
        """The first log is the records file, so tuning carries on from what it already holds."""
        if isinstance((measure_option or {}).get("runner"), RPCRunner):
            raise UnsupportedError("RPC is not supported. Use LocalRunner, or see docs/cluster.md.")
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
            if self._history:
                merge_files(self._history, path)
            self._take_from(path)
            with contextlib.suppress(_NoProgress):
                workload.tune([self.task], path, n_trial, quiet=True, on_trial=on_trial)
            self._take_from(path)  # an early stop may have come before the last batch's winner was reported

    def _take_from(self, path: str | os.PathLike[str]) -> None:
        if os.path.exists(path) and (best := self.task.native.best(read_by_task(path))):
            self._take(best)

    def _take(self, best: Record) -> None:
        self.best_config = self.task.config(best.choices)
        self.best_flops = self.task.flop / (best.seconds or math.inf)


class GraphTuner:
    """Compiling chooses the layouts between kernels, so this only passes the best records on."""

    def __init__(
        self, graph: object, input_shapes: object, records: Path, *args: object, **options: object
    ) -> None:
        warn("the graph tuner measures nothing: Tilewright chooses the layouts as it compiles.")
        self._records = records

    def run(self, **options: object) -> None:
        pass

    benchmark_layout_transform = run

    def write_opt_sch2record_file(self, record_file: Path = "graph_opt_schedule.log") -> None:
        pick_best(self._records, record_file)


RandomTuner = GridSearchTuner = GATuner = XGBTuner = Tuner
__getattr__ = lacking(__name__)
