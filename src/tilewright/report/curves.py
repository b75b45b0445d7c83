"""How tuning went: each task's trials, and what they did for the whole model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.report.plots import Axis, Line, Mark, Plot, stairs
from tilewright.report.units import duration
from tilewright.tuning.applying import why_not
from tilewright.tuning.model_tasks import ModelTask
from tilewright.tuning.records import Record, timing_of
from tilewright.tuning.task import ByTask

_MOST_DOTS = 120  # for a task
_SLOWEST_SHOWN = 3  # times the first trial's time; a slower trial lies on the top edge


@dataclass(frozen=True)
class Curve:
    """The history of a task whose chosen schedule has been timed."""

    number: int
    task: ModelTask
    records: Sequence[Record]
    chosen: Sequence[tuple[int, float]]  # the number, from 1, of each record that took the lead, and its time

    @property
    def first(self) -> float:
        return self.chosen[0][1]

    @property
    def now(self) -> float:
        return self.chosen[-1][1]

    @property
    def untuned(self) -> float | None:
        """Unknown if the default's trial failed, or was pruned."""
        timing = timing_of(self.task.candidates[0].choices, self.records)
        return timing.seconds if timing else None

    @property
    def trials(self) -> int:
        return sum(record.kind == "trial" for record in self.records)

    @property
    def failures(self) -> int:
        return sum(bool(record.failure) for record in self.records)

    @property
    def plot(self) -> Plot:
        scale, unit = (1e3, "ms") if self.now >= 1e-3 else (1e6, "µs")
        timed = [(n, r.seconds) for n, r in enumerate(self.records, 1) if r.seconds and self.task.allows(r)]
        highest = max(_SLOWEST_SHOWN * self.first, *(s for _, s in self.chosen))
        y = Axis.linear(f"Time ({unit})", min(max(s for _, s in timed), highest) * scale)
        dots = [
            Mark(n, min(s * scale, y.high), "c0", f"{n}: {duration(s)}", radius=2.5)
            for n, s in timed[:: math.ceil(len(timed) / _MOST_DOTS)]
        ]
        line = Line(stairs(((n, s * scale) for n, s in self.chosen), len(self.records)), "line")
        return Plot(Axis.linear("Record", len(self.records), whole=True), y, dots, [line])


def curves_of(tasks: Sequence[ModelTask], records: ByTask) -> list[Curve]:
    """The tasks that take the most time come first."""
    found = []
    for number, task in enumerate(tasks):
        own, best, timing, chosen = task.own(records), None, None, []
        for n, record in enumerate(own, 1):
            if record.is_usable and task.allows(record) and (not best or record.rank < best.rank):
                best, timing = record, timing_of(record.choices, own)
                if timing and timing.seconds:
                    chosen.append((n, timing.seconds))
        if timing:
            found.append(Curve(number, task, own, chosen))
    return sorted(found, key=lambda curve: -curve.now * curve.task.uses)


def without_curves(
    tasks: Sequence[ModelTask], records: ByTask, curves: Sequence[Curve]
) -> list[tuple[int, ModelTask, str]]:
    """The other tasks, each with the reason."""

    def why(task: ModelTask) -> str:
        if task.best(records):
            return "follows a verdict, and has no trial of those choices"
        return "follows its tuning at fixed sizes" if task.recorded(records) else why_not(task, records)

    drawn = {curve.number for curve in curves}
    return [(number, task, why(task)) for number, task in enumerate(tasks) if number not in drawn]


def totals(curves: Sequence[Curve]) -> tuple[float | None, float]:
    """The tasks' seconds untuned, if all of those are known, and now."""
    untuned = [seconds * curve.task.uses for curve in curves if (seconds := curve.untuned)]
    return sum(untuned) if len(untuned) == len(curves) else None, sum(c.now * c.task.uses for c in curves)


def overall(curves: Sequence[Curve]) -> Plot:
    """The chosen schedules' times so far, summed. Records with no date count in each task's order."""
    events = sorted(
        (record.time, n, k) for k, curve in enumerate(curves) for n, record in enumerate(curve.records, 1)
    )
    leads, latest = [dict(curve.chosen) for curve in curves], [(0, curve.first) for curve in curves]
    points = [(0.0, total := sum(curve.first * curve.task.uses for curve in curves) * 1e3)]
    for count, (_, n, k) in enumerate(events, 1):
        if n in leads[k] and n > latest[k][0]:
            total += (leads[k][n] - latest[k][1]) * curves[k].task.uses * 1e3
            latest[k] = n, leads[k][n]
            points.append((count, total))
    x = Axis.linear("Records of all tasks", len(events), whole=True)
    y = Axis.linear("Time (ms)", max(total for _, total in points))
    return Plot(x, y, lines=[Line(stairs(points, len(events)), "line accent")])
