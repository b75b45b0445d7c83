"""One run of the tuner: its budget, its records file, its worker and its table."""

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing

from tilewright.errors import InputError
from tilewright.runtime.host import check_host
from tilewright.target import Device, Gpu
from tilewright.target.parse_gpu import check_present
from tilewright.tuning.builder import Builder
from tilewright.tuning.measure import Measurer
from tilewright.tuning.records import Record, append_records, read_records
from tilewright.tuning.table import progress_table
from tilewright.tuning.task import Task
from tilewright.tuning.tuner import Progress, tune_tasks

DEFAULT_SECONDS = 60.0


def check_measurable(target: Device) -> None:
    """Raise unless this machine can run what is built for the target."""
    if isinstance(target, Gpu):
        check_present(target)
    else:
        check_host(target.triple, target.required_features)


def run_tuning(
    tasks: Sequence[Task],
    path: str | os.PathLike[str],
    seconds: float | None = None,
    trials: int | None = None,
    quiet: bool = False,
    on_trial: Callable[[Record], object] | None = None,
    weight_bytes: int = 0,
    start: float | None = None,
) -> None:
    """`weight_bytes` of other weights pass through the cache between a kernel's runs.

    `seconds` count from `start`, on the monotonic clock, or else from now.
    """
    for name, budget in (("seconds", seconds), ("trials", trials)):
        if budget is not None and not (isinstance(budget, int | float) and budget > 0):
            raise InputError(f"{name} must be a number above 0, not {budget!r}.")
    deadline = (start or time.monotonic()) + (seconds or (math.inf if trials else DEFAULT_SECONDS))
    for target in {task.target for task in tasks}:
        check_measurable(target)
    is_new = isinstance(path, str | os.PathLike) and not os.path.exists(path)
    earlier = [] if is_new else read_records(path)
    append_records(path, [])
    if not tasks:
        return
    progress = [Progress.resume(task, earlier) for task in tasks]

    def more(count: int) -> bool:
        return count == 0 or (count < (trials or math.inf) and time.monotonic() < deadline)

    with (
        closing(Builder()) as builder,
        closing(Measurer(weight_bytes)) as measurer,
        progress_table(progress, quiet) as draw,
    ):

        def report(current: Progress) -> None:
            draw(current)
            if on_trial and current.latest:
                on_trial(current.latest)

        tune_tasks(progress, builder, measurer, path, more, report)
