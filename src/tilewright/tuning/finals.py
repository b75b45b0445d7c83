"""After the search: time the finalists again, and last of all race the tuned model against the untuned.

Where the whole model prefers other choices than a task's best record has, a verdict is appended to say so.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeAlias

from tilewright.ir.choose import Choices
from tilewright.select.task import Task, read_by_task
from tilewright.target import Cpu
from tilewright.tuning.builder import Built
from tilewright.tuning.jobs import PATIENCE, AnyProgram, Feeds, RaceModels
from tilewright.tuning.progress import Progress
from tilewright.tuning.rig import TrialFailure
from tilewright.tuning.tuner import Tuner

Lineup: TypeAlias = Mapping[Task, Choices]

_CLOSE = 1.15  # times the best's time: what is slower alone is no finalist
_REMATCH = 0.04  # seconds for each finalist
_LINEUPS = 3  # of finalists, beside the untuned one
_WIN = 0.99  # of the default's time in the model, which a finalist must be under
_ROUNDS = 11  # at least, in a race of models
_PACKING, _SENDING = 6e7, 1e8  # bytes of weights a second, roughly


class Finals(Protocol):
    def seconds(self, tasks: Sequence[Progress], length: float) -> float:
        """About how long they would take now, at the end of a run of `length` seconds."""

    def hold(self, tuner: Tuner, elapsed: float, left: float) -> str:
        """Append any verdicts, and say what was found."""


class Rematch:
    """For a kernel alone. Among many trials the best is partly the luckiest, so the leaders race again."""

    def seconds(self, tasks: Sequence[Progress], length: float) -> float:
        return sum((_LINEUPS + 1) * (p.build_seconds + 2 * _REMATCH) for p in tasks)

    def hold(self, tuner: Tuner, elapsed: float, left: float) -> str:
        for p in tuner.tasks:
            rivals = [*_finalists(p), *([p.first.choices] if p.first else [])]
            wanted = [
                c for n, c in enumerate(rivals) if c not in rivals[:n] and p.best and c != p.best.choices
            ]
            if entrants := [x for x in tuner.builder.build(p.task, wanted) if isinstance(x, Built)]:
                records = tuner.referee.heat(p.task, tuner.best_of(p), entrants, _REMATCH)
                tuner.keep(p, [replace(r, kind="rematch") for r in records if r.checked], entrants)
        return ""


@dataclass(frozen=True)
class Entry:
    """A whole model, with the numbers of the kernels that each task's choices bear on."""

    program: AnyProgram
    kernels: Mapping[Task, Sequence[int]]
    conversions: Mapping[Task, Sequence[int]]  # which lay out its inputs, as its algorithm wants them


@dataclass(frozen=True)
class ModelRace:
    """A kernel alone has the caches to itself, so what counts in the end is its time in the model."""

    build: Callable[[Lineup], Entry]  # a task that is left out gets its default
    feeds: Feeds
    weight_bytes: int
    lineups: int = _LINEUPS  # of finalists to time in the model, at most

    def seconds(self, tasks: Sequence[Progress], length: float) -> float:
        building = 1.5 * sum(p.build_seconds for p in tasks) + self.weight_bytes / _PACKING
        return (
            (self.lineups + 1.5) * building
            + (self.lineups + 3) * self._racing(tasks)
            + 2 * _race_seconds(length)
        )

    def hold(self, tuner: Tuner, elapsed: float, left: float) -> str:
        tasks = [p for p in tuner.tasks if p.best]
        untuned = {p.task: _default(p) for p in tasks}
        tuned = {p.task: p.favourite for p in tasks}
        has_time = self.lineups and left > self.seconds(tasks, elapsed) / 2
        if tuned == untuned and not (has_time and any(len(_finalists(p)) > 1 for p in tasks)):
            return ""
        seconds, start = _race_seconds(elapsed), time.monotonic()
        try:
            baseline = self.build(untuned)
            if isinstance(tuner.referee.rig.device, Cpu):
                building, racing = time.monotonic() - start, self._racing(tasks)
                spare = left - 1.5 * building - 3 * racing - 2 * seconds  # after what the last race needs
                if (count := int(min(spare / (building + racing), self.lineups))) > 0:
                    tuned = self._by_kernel(tuner, tasks, baseline, count, seconds)
            ratio = None
            if tuned != untuned:
                entries = [baseline, self.build(tuned)]
                spare = start + left - time.monotonic() - 2 * self._racing(tasks)
                rounds = self._race(tuner, entries, False, min(max(spare, seconds), 4 * seconds))
                ratio = statistics.median(ours[0] / theirs[0] for theirs, ours in rounds)
        except TrialFailure as failure:
            return f"The whole model could not be timed on made-up inputs ({failure}). The records stand."
        wins = ratio is not None and ratio < 1
        _declare(tuner, tasks, tuned if wins else untuned)
        if ratio is None:
            return "No other schedules reached the last race, so the records keep the untuned ones."
        if wins:
            return f"In a last race the whole model, tuned, took {ratio:.3f} of its untuned time."
        return (
            "In a last race of the whole model nothing beat the untuned schedules, so the records keep them."
        )

    def _by_kernel(
        self, tuner: Tuner, tasks: Sequence[Progress], baseline: Entry, count: int, seconds: float
    ) -> dict[Task, Choices]:
        """Each task's quickest finalist, as timed inside the model. A lineup tries one of every task's."""
        lineups, entries = [{p.task: _default(p) for p in tasks}], [baseline]
        rivals = {p.task: [c for c in _finalists(p) if c != _default(p)] for p in tasks}
        for rank in range(min(count, max(map(len, rivals.values())))):
            lineups.append(
                lineups[-1] | {task: found[rank] for task, found in rivals.items() if found[rank:]}
            )
            entries.append(self.build(lineups[-1]))
        rounds, winners = self._race(tuner, entries, True, seconds), dict(lineups[0])

        favourites = {p.task: p.favourite for p in tasks}

        def ratio(task: Task, n: int) -> float:
            converts = lineups[n][task].get("algorithm") != lineups[0][task].get("algorithm")
            kernels = [*baseline.kernels[task], *(baseline.conversions[task] if converts else ())]
            pairs = [[sum(times[m].get(k, 0) for k in kernels) for m in (n, 0)] for times in rounds]
            if found := [a / b for a, b in pairs if b]:
                return statistics.median(found)
            return float(lineups[n][task] != favourites[task])  # in a branch that these inputs do not take

        for p in tasks:
            ranked = sorted((ratio(p.task, n), n) for n in range(1, len(lineups))[: len(rivals[p.task])])
            quicker = (lineups[n][p.task] for share, n in ranked if share < _WIN)
            winners[p.task] = next((c for c in quicker if _is_right(tuner, p, c)), winners[p.task])
        return winners

    def _race(
        self, tuner: Tuner, entries: Sequence[Entry], by_kernel: bool, seconds: float
    ) -> list[list[dict[int, float]]]:
        device, programs = tuner.referee.rig.device, [entry.program for entry in entries]
        fits = isinstance(device, Cpu) and self.weight_bytes < 2 * device.l3
        patience = PATIENCE + seconds + 20 * len(entries) * self._racing(tuner.tasks)
        job = RaceModels(programs, self.feeds, by_kernel, fits, _ROUNDS, seconds, patience)
        return list(tuner.referee.rig.measure(job))

    def _racing(self, tasks: Sequence[Progress]) -> float:
        """The seconds to send one model and run its rounds."""
        return self.weight_bytes / _SENDING + _ROUNDS * sum(p.seconds * p.task.uses for p in tasks)


def _race_seconds(length: float) -> float:
    return min(0.04 * length, 15.0)


def _default(p: Progress) -> Choices:
    """What an untuned model gets, unless that has failed a trial."""
    default = p.task.candidates[0].choices
    return p.best.choices if p.best and any(r.failure and r.choices == default for r in p.trials) else default


def _finalists(p: Progress) -> list[Choices]:
    """The favourite and the best, then each other algorithm's best, then the runners-up."""
    leaders = p.leaders(len(p.trials))
    failed = [record.choices for record in p.trials if record.failure]
    close = [r.choices for r in leaders if (r.seconds or 0) <= _CLOSE * (leaders[0].seconds or 0)]
    others = {c.get("algorithm"): c for c in reversed(close)}.values()
    ordered = [
        *([p.favourite] if p.favourite else []),
        *([p.best.choices] if p.best else []),
        *(c for c in close if c in others),
        *close[: _LINEUPS + 1],
    ]
    return [c for n, c in enumerate(ordered) if c not in ordered[:n] and c not in failed][: _LINEUPS + 1]


def _is_right(tuner: Tuner, p: Progress, choices: Choices) -> bool:
    if any(record.checked and record.choices == choices for record in p.records):
        return True
    (built,) = tuner.builder.build(p.task, [choices])
    if failure := tuner.referee.check(p.task, built) if isinstance(built, Built) else built:
        tuner.keep(p, [replace(p.task.record(choices), failure=str(failure), kind="model")])
    return not failure


def _declare(tuner: Tuner, tasks: Sequence[Progress], winners: Lineup) -> None:
    records = read_by_task(tuner.path)  # another tuner may have added to them
    for p in tasks:
        best, choices = p.task.best(records), winners[p.task]
        if best and best.choices != choices:
            is_default = choices == _default(p)  # which is unchecked if the records were pruned
            if not is_default or _is_right(tuner, p, choices):
                tuner.keep(p, [best.overruled_by(p.task.record(choices))])
