"""Where the time goes, and the roofline."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.report.findings import KernelFacts, Roofs
from tilewright.report.plots import Axis, Line, Mark, Plot
from tilewright.report.units import duration, figure, operation_unit, work

_COLOURS, _REST = 6, "rest"


@dataclass(frozen=True)
class Costs:
    """What each kernel costs: its seconds, or its operations if the model was not run."""

    kernels: Sequence[KernelFacts]
    is_time: bool
    each: Sequence[float]
    by_kind: Sequence[tuple[str, float]]  # the dearest first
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
        return Costs(
            kernels, is_time, each, by_kind, colours, operation_unit(k.spec.arithmetic for k in kernels)
        )

    @property
    def total(self) -> float:
        return sum(self.each)

    @property
    def counts(self) -> Counter[str]:
        return Counter(k.kind for k in self.kernels)

    @property
    def dearest_first(self) -> list[KernelFacts]:
        return sorted(self.kernels, key=lambda k: -self.each[k.number])

    def text(self, cost: float) -> str:
        return duration(cost) if self.is_time else work(cost, self.unit)

    def legend(self, kernels: Sequence[KernelFacts]) -> list[tuple[str, str]]:
        shown = {k.kind for k in kernels}
        found = {c: "others" if c == _REST else kind for kind, c in self.colours.items() if kind in shown}
        return list(found.items())


def timeline(costs: Costs) -> Plot:
    scale, title = (1e3, "Time (ms)") if costs.is_time else (1e-6, f"Operations (M{costs.unit})")
    bars = [
        Mark(
            k.number + 0.1,
            0,
            costs.colours[k.kind],
            _tip(k, costs.text(cost)),
            0.8,
            cost * scale,
            0,
            k.number,
        )
        for k, cost in zip(costs.kernels, costs.each)
        if cost
    ]
    x, y = Axis.linear("Kernel", len(costs.each), whole=True), Axis.linear(title, max(costs.each) * scale)
    return Plot(x, y, bars, legend=costs.legend(costs.kernels))


def roofline(costs: Costs, roofs: Roofs) -> Plot | None:
    """Of the kernels that sum products, since only their operations are counted."""
    if not (kernels := [k for k in costs.dearest_first if k.operations and k.seconds and k.nbytes]):
        return None
    dots = [
        Mark(
            k.operations / k.nbytes,
            rate := k.operations / k.seconds / 1e9,
            costs.colours[k.kind],
            _tip(k, f"{duration(k.seconds)}, {figure(rate)} G{costs.unit}/s"),
            radius=round(3 + 6 * math.sqrt(k.seconds / kernels[0].seconds), 1),
            kernel=k.number,
        )
        for k in kernels
    ]
    peaks = {name: rate / 1e9 for name, rate in roofs.operations.items()}
    slopes, top = {name: rate / 1e9 for name, rate in roofs.nbytes.items()}, max(peaks.values())
    corners = [top / slope for slope in slopes.values()]
    x = Axis.log(
        "Operations for each byte moved", [*(dot.x for dot in dots), min(corners) / 2, max(corners) * 2]
    )
    y = Axis.log(f"Speed (G{costs.unit}/s)", [*(dot.y for dot in dots), *peaks.values(), top / 4])
    lines, legend = [], costs.legend(kernels)
    for n, (name, peak) in enumerate(sorted(peaks.items(), key=lambda pair: -pair[1])):
        start = max(peak / max(slopes.values()), x.low)
        lines.append(Line([(start, peak), (x.high, peak)], style := "line faint" if n else "line"))
        legend.append((style, f"{figure(peak)} G{operation_unit([name])}/s in {name}"))
    for style, (name, slope) in zip(("line dotted", "line dashed"), slopes.items()):
        start = max(x.low, y.low / slope)
        lines.append(Line([(start, start * slope), (top / slope, top)], style))
        legend.append((style, f"{figure(slope)} GB/s from {name}"))
    return Plot(x, y, dots, lines, legend)


def _tip(k: KernelFacts, figures: str) -> str:
    return f"{k.number}: {k.kind} {k.spec.shapes}, {figures}"
