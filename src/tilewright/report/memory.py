"""The memory plan as pictures: where each intermediate lies, and for how long."""

import itertools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from tilewright.assemble import Step
from tilewright.graph.graph import Value
from tilewright.report.findings import Findings, KernelFacts
from tilewright.report.plots import Axis, Mark, Plot
from tilewright.report.units import volume

_WORKSPACE = "rest"


@dataclass(frozen=True)
class Memory:
    planned: int  # bytes, of the arena and the buffers
    unshared: int  # if nothing were reused
    peak: int  # the most that is in use at once
    plot: Plot | None


def memory_of(findings: Findings, colours: Mapping[str, str]) -> Memory:
    """Buffers are drawn above the arena, each as large as the largest item that it holds."""
    plan, by_step = findings.plan, {k.step: k for k in findings.kernels}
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
        kernel = next((by_step[item] for item in items if isinstance(item, Step)), None)
        for item in filter(sizes.get, items):
            first = lives[item][0] if item in lives else now
            lives[item] = first, max(now + bool(kernel), first + 1)
            makers.setdefault(item, kernel)
        now += bool(kernel)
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
        colour = colours[maker.kind] if maker and is_value else _WORKSPACE
        legend[colour] = maker.kind if maker and colour != _WORKSPACE else "workspaces and others"
        tip = f"{item.name if isinstance(item, Value) else 'workspace'}, {volume(sizes[item])}"
        link = maker.number if maker else None
        boxes.append(
            Mark(first, starts[item] * scale, colour, tip, stop - first, sizes[item] * scale, 0, link)
        )
    x, y = Axis.linear("Kernels run", end, whole=True), Axis.linear(f"Address ({unit})", planned * scale)
    plot = Plot(x, y, boxes, legend=sorted(legend.items())) if boxes else None
    return Memory(planned, sum(sizes[item] for item in lives), max(itertools.accumulate(changes)), plot)
