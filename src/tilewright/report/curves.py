"""How tuning went: each task's trials, and what they did for the whole model."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.report.plots import Axis, Line, Mark, Plot, stairs
from tilewright.report.units import duration
from tilewright.tuning.applying import why_not
from tilewright.tuning.model_tasks import ModelTask
from tilewright.tuning.records import Record
from tilewright.tuning.task import ByTask

_MOST_DOTS = 120  # for a task
_SLOWEST_SHOWN = 3  # times the first trial's time; a slower trial lies on the top edge


@dataclass(frozen=True)
class Curve:
    """The history of a task that has at least one good record."""

    number: int
    task: ModelTask
    records: Sequence[Record]
    good: Sequence[tuple[int, float]]  # each usable record's number, from 1, and its seconds

    @property
    def first(self) -> float:
        return self.good[0][1]

    @property
    def best(self) -> float:
        return min(seconds for _, seconds in self.good)

    @property
    def trials(self) -> int:
        return sum(record.kind == "trial" for record in self.records)

    @property
    def failures(self) -> int:
        return sum(bool(record.failure) for record in self.records)

    @property
    def plot(self) -> Plot:
        scale, unit = (1e3, "ms") if self.best >= 1e-3 else (1e6, "µs")
        timed = [
            (n, r, r.seconds) for n, r in enumerate(self.records, 1) if r.seconds and self.task.allows(r)
        ]
        y = Axis.linear(f"Time ({unit})", min(max(s for *_, s in timed), _SLOWEST_SHOWN * self.first) * scale)
        dots = [
            Mark(
                n,
                min(s * scale, y.high),
                "c0" if r.kind == "trial" else "c1",
                f"{n}: {duration(s)}",
                radius=2.5,
            )
            for n, r, s in timed[:: math.ceil(len(timed) / _MOST_DOTS)]
        ]
        bests = itertools.accumulate((seconds * scale for _, seconds in self.good), min)
        line = Line(stairs(zip((n for n, _ in self.good), bests), len(self.records)), "line")
        return Plot(Axis.linear("Record", len(self.records), whole=True), y, dots, [line])


def curves_of(tasks: Sequence[ModelTask], records: ByTask) -> list[Curve]:
    """The tasks that take the most time come first."""
    found = []
    for number, task in enumerate(tasks):
        own = task.own(records)
        if good := [
            (n, r.seconds) for n, r in enumerate(own, 1) if r.checked and r.seconds and task.allows(r)
        ]:
            found.append(Curve(number, task, own, good))
    return sorted(found, key=lambda curve: -curve.best * curve.task.uses)


def without_curves(tasks: Sequence[ModelTask], records: ByTask) -> list[tuple[int, ModelTask, str]]:
    """The tasks that have no good record of their own, and why."""
    return [
        (
            number,
            task,
            "follows its tuning at fixed sizes" if task.recorded(records) else why_not(task, records),
        )
        for number, task in enumerate(tasks)
        if not task.best(records)
    ]


def overall(curves: Sequence[Curve]) -> Plot:
    """The tasks' best times so far, summed. Records with no time of their own count in each task's order."""
    events = sorted(
        (record.time, n, k) for k, curve in enumerate(curves) for n, record in enumerate(curve.records, 1)
    )
    good, bests = [dict(curve.good) for curve in curves], [curve.first for curve in curves]
    points = [(0.0, total := sum(curve.first * curve.task.uses for curve in curves) * 1e3)]
    for count, (_, n, k) in enumerate(events, 1):
        if (seconds := good[k].get(n, math.inf)) < bests[k]:
            total -= (bests[k] - seconds) * curves[k].task.uses * 1e3
            bests[k] = seconds
            points.append((count, total))
    x, y = (
        Axis.linear("Records of all tasks", len(events), whole=True),
        Axis.linear("Time (ms)", points[0][1]),
    )
    return Plot(x, y, lines=[Line(stairs(points, len(events)), "line accent")])
