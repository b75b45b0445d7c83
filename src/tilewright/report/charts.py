"""The report's charts: where the time goes, the roofline, the memory plan, and how tuning went."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.graph.graph import Value
from tilewright.link import KernelCall
from tilewright.report import plots
from tilewright.report.findings import Findings, KernelFacts
from tilewright.report.plots import Axis, Mark, Plot, Polyline, duration, figure, operation_unit
from tilewright.report.roofline import Roofline
from tilewright.select.coverage import why_not
from tilewright.select.model_tasks import ModelTask
from tilewright.select.records import ByTask, Record, timing_of

_COLOURS = 6  # for the costliest kinds of kernel
_REST = "rest"  # the colour of the other kinds, and of workspaces
_MOST_DOTS = 120  # for a task
_SLOWEST_SHOWN = 3  # times the first trial's time; a slower trial lies on the top edge


@dataclass(frozen=True)
class Costs:
    """What each kernel costs: its seconds, or its operations if the model was not run."""

    kernels: Sequence[KernelFacts]
    is_time: bool
    each: Sequence[float]
    by_kind: Sequence[tuple[str, float]]  # the costliest first
    colours: Mapping[str, str]
    unit: str  # of operations

    @staticmethod
    def of(kernels: Sequence[KernelFacts]) -> "Costs":
        is_time, sums = any(k.seconds for k in kernels), dict[str, float]()
        each = [k.seconds if is_time else k.operations for k in kernels]
        for k, cost in zip(kernels, each):
            sums[k.kind] = sums.get(k.kind, 0) + cost
        by_kind = sorted(sums.items(), key=lambda pair: -pair[1])
        colours = {kind: f"c{n}" if n < _COLOURS else _REST for n, (kind, _) in enumerate(by_kind)}
        unit = operation_unit(k.spec.arithmetic for k in kernels)
        return Costs(kernels, is_time, each, by_kind, colours, unit)

    @property
    def total(self) -> float:
        return sum(self.each)

    @property
    def counts(self) -> Counter[str]:
        return Counter(k.kind for k in self.kernels)

    @property
    def costliest_first(self) -> list[KernelFacts]:
        return sorted(self.kernels, key=lambda k: -self.each[k.number])

    def text(self, cost: float) -> str:
        return duration(cost) if self.is_time else plots.work(cost, self.unit)

    def legend(self, kernels: Sequence[KernelFacts]) -> list[tuple[str, str]]:
        shown = {k.kind for k in kernels}
        found = {c: "others" if c == _REST else kind for kind, c in self.colours.items() if kind in shown}
        return list(found.items())


def timeline(costs: Costs) -> Plot:
    scale, title = (1e3, "Time (ms)") if costs.is_time else (1e-6, f"Operations (M{costs.unit})")
    bars = []
    for k, cost in zip(costs.kernels, costs.each):
        if cost:
            colour, tip = costs.colours[k.kind], _tip(k, costs.text(cost))
            bars.append(Mark(k.number + 0.1, 0, colour, tip, width=0.8, height=cost * scale, kernel=k.number))
    x, y = Axis.linear("Kernel", len(costs.each), whole=True), Axis.linear(title, max(costs.each) * scale)
    return Plot(x, y, bars, legend=costs.legend(costs.kernels))


def roofline_plot(costs: Costs, roofline: Roofline) -> Plot | None:
    """Of the kernels that sum products, since only their operations are counted."""
    kernels = [k for k in costs.costliest_first if k.operations and k.seconds and k.nbytes]
    if not kernels:
        return None
    dots = []
    for k in kernels:
        rate = k.operations / k.seconds / 1e9
        tip = _tip(k, f"{duration(k.seconds)}, {figure(rate)} G{costs.unit}/s")
        radius = round(3 + 6 * math.sqrt(k.seconds / kernels[0].seconds), 1)
        colour = costs.colours[k.kind]
        dots.append(Mark(k.operations / k.nbytes, rate, colour, tip, radius=radius, kernel=k.number))
    peaks = {name: rate / 1e9 for name, rate in roofline.peaks.items()}
    slopes = {"the caches": roofline.cache_rate / 1e9, "the weights": roofline.weight_rate / 1e9}
    top = max(peaks.values())
    corners = [top / slope for slope in slopes.values()]
    intensities = [*(dot.x for dot in dots), min(corners) / 2, max(corners) * 2]
    x = Axis.log("Operations for each byte moved", intensities)
    y = Axis.log(f"Speed (G{costs.unit}/s)", [*(dot.y for dot in dots), *peaks.values(), top / 4])
    lines, legend = [], costs.legend(kernels)
    for n, (name, peak) in enumerate(sorted(peaks.items(), key=lambda pair: -pair[1])):
        start = max(peak / max(slopes.values()), x.low)
        style = "line faint" if n else "line"
        lines.append(Polyline([(start, peak), (x.high, peak)], style))
        legend.append((style, f"{figure(peak)} G{operation_unit([name])}/s in {name}"))
    for style, (name, slope) in zip(("line dotted", "line dashed"), slopes.items()):
        start = max(x.low, y.low / slope)
        lines.append(Polyline([(start, start * slope), (top / slope, top)], style))
        legend.append((style, f"{figure(slope)} GB/s from {name}"))
    return Plot(x, y, dots, lines, legend)


def _tip(k: KernelFacts, figures: str) -> str:
    return f"{k.number}: {k.kind} {k.spec.shapes}, {figures}"


# The memory plan: where each intermediate lies, and for how long.


@dataclass(frozen=True)
class Memory:
    planned: int  # bytes, of the arena and the buffers
    unshared: int  # if nothing were reused
    peak: int  # the most that is in use at once
    plot: Plot | None


def memory_of(findings: Findings, colours: Mapping[str, str]) -> Memory:
    """Buffers are drawn above the arena, each as large as the largest item that it holds."""
    plan, by_call = findings.plan, {k.call: k for k in findings.kernels}
    sizes = {item: findings.at(plan.nbytes[item]) for item in (*plan.offsets, *plan.buffers)}
    buffers: dict[int, int] = {}
    for item, number in plan.buffers.items():
        buffers[number] = max(buffers.get(number, 0), sizes[item])
    arena = max((offset + sizes[item] for item, offset in plan.offsets.items()), default=0)
    bases = dict(zip(buffers, itertools.accumulate(buffers.values(), initial=arena)))
    starts = {**plan.offsets, **{item: bases[number] for item, number in plan.buffers.items()}}

    lives: dict[Hashable, tuple[int, int]] = {}  # in kernels that have run
    makers: dict[Hashable, KernelFacts | None] = {}
    now = 0
    for items in plan.touches:
        kernel = next((by_call[item] for item in items if isinstance(item, KernelCall)), None)
        after = now + 1 if kernel else now
        for item in filter(sizes.get, items):
            first = lives[item][0] if item in lives else now
            lives[item] = first, max(after, first + 1)
            makers.setdefault(item, kernel)
        now = after
    end = max([now, *(stop for _, stop in lives.values())])
    changes = [0] * (end + 1)
    for item, (first, stop) in lives.items():
        changes[first] += sizes[item]
        changes[stop] -= sizes[item]

    planned = arena + sum(buffers.values())
    scale, unit = (1e-6, "MB") if planned >= 1e6 else (1e-3, "kB")
    boxes, legend = [], {}
    for item, (first, stop) in lives.items():
        maker, is_value = makers[item], isinstance(item, Value)
        colour = colours[maker.kind] if maker and is_value else _REST
        legend[colour] = maker.kind if maker and colour != _REST else "workspaces and others"
        tip = f"{item.name if isinstance(item, Value) else 'workspace'}, {plots.volume(sizes[item])}"
        link = maker.number if maker else None
        bottom, height = starts[item] * scale, sizes[item] * scale
        boxes.append(Mark(first, bottom, colour, tip, width=stop - first, height=height, kernel=link))
    x, y = Axis.linear("Kernels run", end, whole=True), Axis.linear(f"Address ({unit})", planned * scale)
    plot = Plot(x, y, boxes, legend=sorted(legend.items())) if boxes else None
    return Memory(planned, sum(sizes[item] for item in lives), max(itertools.accumulate(changes)), plot)


# How tuning went: each task's trials, and what they did for the whole model.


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
        line = Polyline(plots.stairs(((n, s * scale) for n, s in self.chosen), len(self.records)), "line")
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
    before = sum(untuned) if len(untuned) == len(curves) else None
    return before, sum(curve.now * curve.task.uses for curve in curves)


def overall(curves: Sequence[Curve]) -> Plot:
    """The chosen schedules' times so far, summed. Records with no date count in each task's order."""
    events = sorted(
        (record.time, n, k) for k, curve in enumerate(curves) for n, record in enumerate(curve.records, 1)
    )
    leads, latest = [dict(curve.chosen) for curve in curves], [(0, curve.first) for curve in curves]
    total = sum(curve.first * curve.task.uses for curve in curves) * 1e3
    points = [(0.0, total)]
    for count, (_, n, k) in enumerate(events, 1):
        if n in leads[k] and n > latest[k][0]:
            total += (leads[k][n] - latest[k][1]) * curves[k].task.uses * 1e3
            latest[k] = n, leads[k][n]
            points.append((count, total))
    x = Axis.linear("Records of all tasks", len(events), whole=True)
    y = Axis.linear("Time (ms)", max(total for _, total in points))
    return Plot(x, y, lines=[Polyline(plots.stairs(points, len(events)), "line accent")])
