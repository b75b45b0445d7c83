"""One run of the tuner: its budget, its records file, its processes and its table."""

import math
import os
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import numpy as np

from tilewright.errors import InputError, TuningError, printable
from tilewright.select.records import Path, Record, append_records, read_records
from tilewright.select.task import Task, by_task
from tilewright.tuning.builder import CandidateBuilder
from tilewright.tuning.finals import Finals
from tilewright.tuning.heats import Referee
from tilewright.tuning.learned import Experience
from tilewright.tuning.progress import Progress
from tilewright.tuning.rig import LocalRig, Rig
from tilewright.tuning.table import progress_table
from tilewright.tuning.tuner import Tuner

DEFAULT_SECONDS = 60.0
_FINALS_SHARE = 0.45  # of the time, at most
_MOST_CAUSES = 3  # of failure, in one message


@dataclass(frozen=True)
class Budget:
    seconds: float | None = None
    trials: int | None = None
    start: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        for name, amount in (("seconds", self.seconds), ("trials", self.trials)):
            if amount is not None and not (isinstance(amount, int | float) and amount > 0):
                raise InputError(f"{name} must be a number above 0, not {amount!r}.")

    @property
    def length(self) -> float:
        return self.seconds or (math.inf if self.trials else DEFAULT_SECONDS)


def run_tuning(
    tasks: Sequence[Task],
    path: Path,
    budget: Budget,
    *,
    rig: Rig | None = None,
    chosen: Iterable[int] | None = None,
    finals: Finals | None = None,
    cold_bytes: int = 0,
    quiet: bool = False,
    on_trial: Callable[[Record], object] | None = None,
) -> None:
    """Tune the tasks with the `chosen` numbers, or all, on `rig` or else on this machine.

    `cold_bytes` of other weights pass through the cache between a kernel's runs.
    """
    numbers = _numbers(chosen, len(tasks))
    with ExitStack() as stack:
        if tasks:
            rig = rig or stack.enter_context(closing(LocalRig(tasks[0].target)))
        is_new = isinstance(path, str | os.PathLike) and not os.path.exists(path)
        records = [] if is_new else read_records(path)
        append_records(path, [])
        if not (rig and tasks):
            return
        builder, earlier = stack.enter_context(closing(CandidateBuilder(rig.device))), by_task(records)
        progress = [Progress(tasks[number], earlier, number) for number in numbers]
        table = stack.enter_context(progress_table(progress, quiet))

        def report(current: Progress, record: Record) -> None:
            table.draw(current)
            if on_trial and record.kind == "trial":
                on_trial(record)

        def deadline() -> float:
            kept = (
                min(finals.seconds(progress, budget.length), _FINALS_SHARE * budget.length) if finals else 0
            )
            return budget.start + budget.length - kept

        here = rig.device.device, rig.device.threads
        experience = Experience(record for record in records if (record.device, record.threads) == here)
        tuner = Tuner(progress, builder, Referee(rig, cold_bytes), experience, path, report)
        tuner.search(budget.trials or math.inf, deadline)
        table.notes += _explain_failures(progress)
        elapsed = time.monotonic() - budget.start
        if not any(p.queue for p in progress):
            table.notes.append("Every promising candidate has been tried.")
        elif not budget.trials and time.monotonic() < deadline():
            table.notes.append("Stopped early: no task is likely to save much more.")
        elif all(len(p.trials) < 2 for p in progress):
            table.notes.append("No alternative has been tried yet. Tune again, for longer, to carry on.")
        if finals:
            table.notes.append(finals.hold(tuner, elapsed, budget.length - elapsed))


def _numbers(chosen: Iterable[int] | None, count: int) -> list[int]:
    if chosen is None:
        return list(range(count))
    found = set[int]()
    for number in chosen if isinstance(chosen, Iterable) else [None]:
        if isinstance(number, bool) or not isinstance(number, int | np.integer):
            raise InputError(f"tasks must be a list of numbers, such as [0, 2, 3], not {chosen!r}.")
        if not 0 <= int(number) < count:
            known = f"The tasks are 0 to {count - 1}" if count else "The model has none"
            raise InputError(
                f"there is no task {number}. {known}: `tilewright tune --tasks list` shows them."
            )
        found.add(int(number))
    if not found:
        raise InputError("tasks is empty. Name some by number, or leave it out to tune them all.")
    return sorted(found)


def _explain_failures(progress: Sequence[Progress]) -> list[str]:
    """Each cause is told once: as an error if no task has a good trial, else as a warning or in a note."""
    lost: dict[str, list[Progress]] = {}
    told = set[str]()
    for p in progress:
        if not p.best and (causes := sorted({r.failure for r in p.trials if r.failure})[:_MOST_CAUSES]):
            lost.setdefault("; ".join(causes), []).append(p)
            told.update(causes)
    if lost and not any(p.best for p in progress):
        shown = "; ".join(sorted(told)[:_MOST_CAUSES])
        raise TuningError(f"every trial failed ({shown}). It still compiles untuned.")
    for why, listed in lost.items():
        named = " and of ".join(f"task {p.number}, {p.task.title}," for p in listed)
        keeps = "It keeps" if len(listed) == 1 else "Each keeps"
        warnings.warn(f"every trial of {named} failed ({why}). {keeps} its default schedule.", stacklevel=4)
    counts = sum((p.failures for p in progress), Counter[str]()).most_common()
    others = [f"{count} failed ({printable(cause)})." for cause, count in counts if cause not in told]
    return others[:_MOST_CAUSES]
