"""How far one task has come, and what more trials of it promise."""

import math
import re
from collections import Counter
from random import Random

from tilewright.ir.choose import Choices, Chooser
from tilewright.select.records import Record, best_of, timing_of
from tilewright.select.task import ByTask, Task
from tilewright.target import Gpu
from tilewright.tuning.builder import Built
from tilewright.tuning.evolution import PARENTS, offspring
from tilewright.tuning.search import Search

HEAT = 4  # candidates that are built and raced together
_NEW_POINTS = (16, 200)  # bred after each heat, and before a space is taken to be exhausted
_GPU_UNCERTAINTY = 0.3  # one estimate serves every vendor's devices
_MOST_FAILURES = 5  # in one run, before a task with no good trial is left with its default
# An error of the measuring process, or a kill, says nothing of the candidate. So a later run tries it again.
_NOT_ITS_FAULT = re.compile(r"error: |crash: the process ended with (signal 9|status 1)\b")


class Progress:
    def __init__(self, task: Task, earlier: ByTask, number: int = 0) -> None:
        self.task, self.number = task, number  # the number is the one that `tasks` selects it by
        uncertainty = max(task.uncertainty, _GPU_UNCERTAINTY * isinstance(task.target, Gpu))
        self.search = Search(task.candidates, uncertainty)
        self.records: list[Record] = []  # earlier runs' included
        self.trials: list[Record] = []
        self.best: Record | None = None  # the quickest alone, which challengers race
        self.favourite: Choices = {}  # what the last race tries: the earlier runs' winner, until a trial wins
        self.built: Built | None = None  # the best record's kernel
        self.failures: Counter[str] = Counter()  # in this run, by cause
        self.losses = 0  # trials since the last win
        self.trial_seconds = self.build_seconds = 0.1
        self.queue: list[Choices] = []  # its next trials
        self.gain = 0.0  # the share of its time that a trial is expected to save
        for record in filter(task.allows, task.own(earlier)):
            if not _NOT_ITS_FAULT.match(record.failure or ""):
                self.note(record)
        self.failures.clear()
        self.favourite = chosen.choices if (chosen := self.chosen) else {}
        self._random = Random(len(self.trials))
        if task.is_large:  # what earlier runs bred
            points = (task.point(Chooser(record.choices)) for record in self.leaders(4 * PARENTS))
            self.search.add(point for point in points if point)

    def note(self, record: Record, built: Built | None = None) -> None:
        wins = record.checked and (record.seconds or math.inf) < (self.seconds or math.inf)
        self.records.append(record)
        if wins:
            self.best, self.built, self.favourite = record, built, record.choices
        if record.kind == "trial":
            self.trials.append(record)
            self.search.tell(record.choices, record.seconds)
            self.losses = 0 if wins else self.losses + 1
        if record.failure:
            self.failures[record.failure] += 1

    def look_ahead(self) -> None:
        if self.favourite and not (self.best or self.failures):  # pruning left only a verdict
            self.queue = [self.favourite]
            return
        for attempts in _NEW_POINTS:
            if self.task.is_large and (self.trials or attempts > _NEW_POINTS[0]):
                self.search.add(offspring(self.task, self.search.leaders(PARENTS), self._random, attempts))
            self.queue, self.gain = self.search.propose(HEAT if self.best else 1)
            if self.queue or not self.task.is_large:
                return

    def take(self, most: int) -> list[Choices]:
        """The next heat's candidates, which are then never proposed again."""
        taken, self.queue = self.queue[:most], []
        for choices in taken:
            self.search.tell(choices, None)
        return taken

    def leaders(self, count: int) -> list[Record]:
        return sorted((r for r in self.trials if r.seconds), key=lambda record: record.seconds or 0)[:count]

    @property
    def seconds(self) -> float:
        """Of the best, or 0."""
        return (self.best and self.best.seconds) or 0

    @property
    def first(self) -> Record | None:
        """The earliest good trial, which is the default's unless that failed."""
        return next((record for record in self.trials if record.checked), None)

    @property
    def chosen(self) -> Record | None:
        """What compiling takes: the best, unless a verdict overrules it."""
        return best_of(self.records)

    @property
    def untuned_and_now(self) -> tuple[Record | None, Record | None]:
        """The timings of the default and of what is chosen, where the records hold them."""
        default, chosen = self.task.candidates[0].choices, self.chosen
        return timing_of(default, self.records), timing_of(chosen.choices, self.records) if chosen else None

    @property
    def saving(self) -> float:
        """Seconds of each inference that one more trial should save. It is infinite before any is timed."""
        if not self.queue or (not self.best and self.failures.total() >= _MOST_FAILURES):
            return 0
        return self.gain * self.seconds * self.task.uses / (1 + self.losses / HEAT) if self.best else math.inf
