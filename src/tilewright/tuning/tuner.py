"""The tuning loop: give each trial to the task that can still save the most for its cost."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tilewright.errors import ScheduleError, TargetError, TuningError, UnsupportedError
from tilewright.ir.choose import Choices
from tilewright.target import Gpu
from tilewright.tuning.builder import Builder, Built, depth
from tilewright.tuning.measure import Measurer, TrialFailure, failure_of
from tilewright.tuning.records import Record, append_records
from tilewright.tuning.search import Search
from tilewright.tuning.task import Task

_FIRST_LOOK, _SECOND_LOOK = 0.02, 0.08  # seconds of racing
_CLEAR_WIN = 0.985  # a challenger must be this fast in both looks, or noise would pick the winners
_NEW_POINTS = (8, 200)  # sampled after each trial, and before a space is taken to be exhausted
_LIKELY_TASKS = 4  # whose next candidates are built ahead
_GPU_UNCERTAINTY = 0.3  # one estimate serves every vendor's devices
_MOST_FAILURES = 5  # before a task with no good trial is left with its default


@dataclass(eq=False)
class Progress:
    """How far one task has come."""

    task: Task
    search: Search
    best: Record | None = None
    latest: Record | None = None
    first: Record | None = None  # the earliest that was checked, which is the default's unless that failed
    trials: int = 0  # earlier runs' included
    failures: int = 0
    losses: int = 0  # trials since the last win
    trial_seconds: float = 0.3
    built: Built | None = None  # the best record's kernel
    queue: list[Choices] = field(
        default_factory=list
    )  # its next trials, kept once picked, as they may be built
    gain: float = 0  # the share of its time that a trial is expected to save

    @staticmethod
    def resume(task: Task, records: Sequence[Record]) -> Progress:
        uncertainty = max(task.uncertainty, _GPU_UNCERTAINTY * isinstance(task.target, Gpu))
        progress = Progress(task, Search(task.candidates, uncertainty), task.best(records))
        for record in task.own(records):
            progress.note(record)
        progress.look_ahead()
        return progress

    def note(self, record: Record) -> None:
        self.search.tell(record.choices, record.seconds)
        self.first = self.first or (record if record.checked else None)
        self.trials += 1

    def look_ahead(self) -> None:
        count = depth(self.task.target)
        for attempts in _NEW_POINTS:
            self.search.add(self.task.more_candidates(self.best.choices if self.best else {}, attempts))
            proposed, self.gain = self.search.propose(count)
            self.queue = [*self.queue, *(c for c in proposed if c not in self.queue)][:count]
            if self.queue:
                return

    @property
    def promise(self) -> tuple[float, float]:
        """Seconds of each inference that a second of tuning should save. Unmeasured tasks come first."""
        if not self.queue or (not self.best and self.failures >= _MOST_FAILURES):
            return 0, 0
        if not self.best or not self.best.seconds:
            return math.inf, self.task.candidates[0].cycles * self.task.uses
        saving = self.gain * self.best.seconds * self.task.uses
        return saving / self.trial_seconds / (1 + self.losses / 2), 0


def tune_tasks(
    tasks: Sequence[Progress],
    builder: Builder,
    measurer: Measurer,
    path: str | os.PathLike[str],
    more: Callable[[int], bool],
    report: Callable[[Progress], None],
) -> None:
    """Run trials while `more(trials so far)`, appending each one's record."""
    count = 0
    while more(count) and (current := max(tasks, key=lambda p: p.promise)).promise[0]:
        start = time.perf_counter()
        if depth(current.task.target) > 1:
            _build_ahead(tasks, builder)
        current.latest = record = _trial(current, current.queue.pop(0), builder, measurer)
        append_records(path, [record])
        current.note(record)
        current.look_ahead()
        current.trial_seconds += (time.perf_counter() - start - current.trial_seconds) / 2
        current.failures += record.failure is not None
        current.losses = 0 if record.checked else current.losses + 1
        count += 1
        report(current)
    if count and not any(progress.best for progress in tasks):
        reasons = sorted({p.latest.failure for p in tasks if p.latest and p.latest.failure})
        raise TuningError(f"every trial failed ({'; '.join(reasons)}). It still compiles untuned.")


def _build_ahead(tasks: Sequence[Progress], builder: Builder) -> None:
    likely = sorted((p for p in tasks if p.promise[0]), key=lambda p: p.promise, reverse=True)[:_LIKELY_TASKS]
    upcoming = [(turn, p.task, choices) for p in likely for turn, choices in enumerate(p.queue)]
    for turn, task, choices in sorted(upcoming, key=lambda entry: entry[0]):
        # Until every task has its first trial, no second one is near.
        if not turn or all(p.best for p in likely):
            with suppress(ScheduleError):  # its trial reports that
                builder.start(task, choices)


def _trial(progress: Progress, choices: Choices, builder: Builder, measurer: Measurer) -> Record:
    task, best = progress.task, progress.best
    record = Record(task.key, task.target.device, task.target.threads, choices, sizes=task.measured_at)
    try:
        built = builder.build(task, choices)
    except (ScheduleError, TargetError, UnsupportedError) as error:  # what only lowering or a compiler knows
        return replace(record, failure=failure_of(error))
    if best and not progress.built:
        progress.built = builder.build(task, best.choices)
    try:
        seconds, ratio = measurer.race(built, progress.built, _FIRST_LOOK)
        if best and best.seconds:
            if ratio < _CLEAR_WIN:
                ratio = measurer.race(built, progress.built, _SECOND_LOOK)[1]
            seconds = best.seconds * ratio
            if ratio >= _CLEAR_WIN:
                return replace(record, seconds=seconds)
        measurer.check(built)
    except TrialFailure as failure:
        return replace(record, failure=str(failure))
    progress.best, progress.built = replace(record, seconds=seconds, checked=True), built
    return progress.best
