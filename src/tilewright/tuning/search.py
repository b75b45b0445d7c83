"""One task's search: what has been tried, which candidates come next, and what they are likely to save."""

import math
import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from random import Random

import numpy as np

from tilewright.ir.choose import Choices, Chooser, key_of
from tilewright.kernels.tasks import TemplateTask
from tilewright.select.records import ByTask, Record, best_of
from tilewright.select.task import Task
from tilewright.tuning.cost_model import CostModel, Features, Observation, traits_of
from tilewright.tuning.measurer import Built, TrialResult
from tilewright.tuning.timing import timer_for

BATCH = 4  # candidates that are compiled and timed together
HOPELESS = 2.0  # times the best estimate: slower candidates are never tried
# The error to expect of an estimate, as the deviation of its log. One formula serves every vendor's GPUs, and
# all that is known of a user's space is that its options come best first.
_CPU_SPREAD, _GPU_SPREAD, _TEMPLATE_SPREAD = 0.1, 0.3, 0.6
_PARENTS = 8
_STALE = 1.2  # how much the cost model may grow before a queue is filled again
_OFFSPRING = (16, 200)  # bred for each batch, and before a space is taken to be exhausted
_MOST_FAILURES = 5  # in one run, before a task with no good trial is left with its default
# An error of the measuring process, or a kill, says nothing of the candidate. So a later run tries it again.
_NOT_ITS_FAULT = re.compile(r"error: |crash: the process ended with (signal 9|status 1)\b")


class Search:
    """The default is tried first, and after it the candidates that the cost model expects to gain most."""

    def __init__(self, task: Task, earlier: ByTask, model: CostModel, number: int = 0) -> None:
        self.task, self.number = task, number  # the number is the one that `tasks` selects it by
        self.records: list[Record] = []  # earlier runs' included
        self.trials: list[Record] = []
        self.best: Record | None = None  # the quickest, which candidates are timed against
        self.built: Built | None = None  # the best record's kernel
        self.failures: Counter[str] = Counter()  # in this run, by cause
        self.trial_seconds = self.build_seconds = 0.1
        self.queue: list[Choices] = []  # the next batch
        self._gain = 0.0  # the share of the task's time that the queue's first trial is expected to save
        self._losses = 0  # trials since the last win
        self._model, self._model_size = model, 0  # as it was when the queue was filled
        self._times: dict[str, float | None] = {}  # logs, or None for a trial that failed or is under way
        limit = HOPELESS * task.candidates[0].cycles
        self._candidates = {key_of(c.choices): c for c in task.candidates if c.cycles <= limit}
        self._spread = _GPU_SPREAD if timer_for(task.target).gpu else _CPU_SPREAD
        self._unrefined = {name for c in task.candidates for name in c.choices}
        self._refined = set[str]()  # the keys of those whose refinements are among the candidates
        self._suggested = task.borrowed(earlier)
        for record in filter(task.allows, task.own(earlier)):
            if not _NOT_ITS_FAULT.match(record.failure or ""):
                self.note(record)
        self.failures.clear()
        self._random = Random(len(self.trials))
        if isinstance(task, TemplateTask):
            self._spread = _TEMPLATE_SPREAD
            self._visit(self.leaders(4 * _PARENTS))  # what earlier runs bred

    @cached_property
    def traits(self) -> Features:
        return traits_of(self.task)

    @property
    def default(self) -> Choices:
        return self.task.candidates[0].choices

    @property
    def seconds(self) -> float:
        """Of the best, or 0."""
        return (self.best and self.best.seconds) or 0

    @property
    def chosen(self) -> Record | None:
        """What compiling takes: the best, unless a verdict overrules it."""
        return best_of(self.records)

    @property
    def saving(self) -> float:
        """Seconds of each inference that one more trial should save. It is infinite before any is timed."""
        if not self.queue:
            return 0
        if not self.best:
            return math.inf if self.failures.total() < _MOST_FAILURES else 0
        return self._gain * self.seconds * self.task.uses / (1 + self._losses / BATCH)

    def leaders(self, count: int) -> list[Choices]:
        timed = sorted((r for r in self.trials if r.seconds), key=lambda record: record.seconds or 0)
        return [record.choices for record in timed[:count]]

    def record(self, outcome: TrialResult) -> Record:
        task, features = self.task, {}
        if candidate := self._candidates.get(key_of(outcome.choices)):
            estimate, behind = math.log(max(candidate.cycles, 1)), self._behind(candidate.cycles)
            features = {**self.traits, "estimate": round(estimate, 4), "behind": round(behind, 4)}
        found = Record(task.key, task.target.device, task.target.threads, **outcome._asdict())
        return replace(found, sizes=task.measured_at, time=round(time.time(), 3), features=features)

    def note(self, record: Record, built: Built | None = None) -> None:
        wins = record.checked and (record.seconds or math.inf) < (self.seconds or math.inf)
        self.records.append(record)
        self._admit(record.choices)
        if wins:
            self.best, self.built = record, built
        if record.kind == "trial":
            self.trials.append(record)
            self._times[key_of(record.choices)] = math.log(record.seconds) if record.seconds else None
            self._losses = 0 if wins else self._losses + 1
        if record.failure:
            self.failures[record.failure] += 1

    def look_ahead(self) -> None:
        """Fill the queue. It is left empty when every candidate has been tried."""
        self._model_size = self._model.size
        if self.chosen and not (self.best or self.failures):  # pruning left only a verdict
            self.queue = [self.chosen.choices]
            return
        if isinstance(self.task, TemplateTask) and self.trials:
            for count in _OFFSPRING:
                parents = self.leaders(_PARENTS)
                self._visit([_offspring(parents, self._random, number) for number in range(count)])
                if self._candidates.keys() - self._times.keys():
                    break
        if self.best:
            self._refine(self.best.choices)
        self.queue, self._gain = self._propose(BATCH if self.best else 1)
        if self.best and self._suggested and key_of(self._suggested) not in self._times:
            self._admit(self._suggested)
            self.queue = [self._suggested, *(x for x in self.queue if x != self._suggested)][:BATCH]

    def take(self, most: int) -> list[Choices]:
        """The next batch, whose candidates are then never proposed again."""
        if self._model.size > _STALE * self._model_size:  # other tasks have been measured meanwhile
            self.look_ahead()
        taken, self.queue = self.queue[:most], []
        self._times |= dict.fromkeys(map(key_of, taken))
        return taken

    def _propose(self, count: int) -> tuple[list[Choices], float]:
        pool = self._candidates
        points = [
            Observation(c.choices, self._behind(c.cycles), self._times.get(key)) for key, c in pool.items()
        ]
        untried = np.array([key not in self._times for key in pool])
        if not untried.any() or all(point.log_seconds is None for point in points):
            return [points[n].choices for n in np.flatnonzero(untried)[:count]], 1.0
        forecast = self._model.forecast(self.task, self.traits, points, self._spread)
        picked, gain = [], max(float(forecast.expected_gains()[untried].max()), 1e-9)
        for _ in range(min(count, int(untried.sum()))):
            n = int(np.argmax(np.where(untried, forecast.expected_gains(), -np.inf)))
            picked.append(points[n].choices)
            untried[n] = False
            forecast.assume_tried(n)
        return picked, gain

    def _refine(self, choices: Choices) -> None:
        """Add the candidates that differ from this one in a single refinement."""
        if key_of(choices) in self._candidates.keys() - self._refined:
            self._refined.add(key_of(choices))
            for name, options in self.task.refinements(self._point(choices)).items():
                for option in options:
                    self._admit({**choices, name: option})

    def _admit(self, choices: Choices) -> None:
        """A refined candidate has the estimate of its point."""
        if point := self._candidates.get(key_of(self._point(choices))):
            self._candidates.setdefault(key_of(choices), point._replace(choices=choices))

    def _point(self, choices: Choices) -> Choices:
        return {name: option for name, option in choices.items() if name in self._unrefined}

    def _behind(self, cycles: float) -> float:
        return math.log(max(cycles, 1) / max(self.task.candidates[0].cycles, 1))

    def _visit(self, wanted: Sequence[Choices]) -> None:
        """Add the points of a user's space that are nearest to these. A choice that is left out is random."""
        assert isinstance(self.task, TemplateTask)
        for choices in wanted:
            if found := self.task.visit(Chooser(choices, self._random)):
                self._candidates[key_of(found.choices)] = found


def _offspring(parents: Sequence[Choices], random: Random, number: int) -> Choices:
    """Evolution, for a space that is too large to list. `parents` come quickest first."""
    if not parents or number % 8 == 7:  # a point from anywhere
        return {}
    child = dict(parents[0])
    if number % 2:  # a crossover of two parents, each the quicker of a random pair
        mother, father = (parents[min(random.choices(range(len(parents)), k=2))] for _ in range(2))
        child = {name: random.choice((option, father.get(name, option))) for name, option in mother.items()}
    if child:  # one choice mutates: to any option or, if it is a number, perhaps to a near one
        name = random.choice(list(child))
        option = child.pop(name)
        if isinstance(option, int) and random.random() < 0.5:
            child[name] = round(option * 2 ** random.choice((-1, -0.5, 0.5, 1)))
    return child
