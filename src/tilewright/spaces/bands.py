"""A contraction, and then a window over each channel of its result, as in an inverted bottleneck.

For a band of rows and a panel of channels, the contraction fills scratch, halo included, and the window
reads it from there. So the large image between them never leaves the core.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.ir.choose import Choices
from tilewright.ir.index import Index
from tilewright.ir.layout import Layout
from tilewright.ir.stage import contraction_operands
from tilewright.schedule import Schedule
from tilewright.spaces import machine
from tilewright.spaces.contraction import ContractionSpace
from tilewright.spaces.general import GeneralSpace, is_empty
from tilewright.spaces.machine import LANES, estimate
from tilewright.spaces.space import Candidate
from tilewright.target import Cpu

_BLOCKED = Layout(((0, 1), (1, LANES), (2, 1), (3, 1), (1, 1)), skew=(1, LANES))


@dataclass(frozen=True)
class BandSpace:
    s: Schedule
    cpu: Cpu
    first: str
    last: str

    name = "depthwise_fusion"

    @staticmethod
    def match(s: Schedule, cpu: Cpu) -> BandSpace | None:
        plan = s.plan
        reducing = {name: nest.stage for name, nest in plan.nests.items() if nest.stage.reduction}
        if len(reducing) != 2 or is_empty(s):
            return None
        (first, before), (last, after) = reducing.items()
        reads = [x for x in after.loads if x.array in before.outputs]
        if len(reads) != 1 or plan.consumers(first) != [last] or {len(before.axes), len(after.axes)} != {4}:
            return None
        if (
            plan.is_output(first)
            or not contraction_operands(before)
            or reads[0].indices[1].terms.get(after.axes[1]) != 1
            or reads[0].indices[1].range[1] != after.axes[1].range[1]
            or plan.layout(after.outputs[0]).digits != _BLOCKED.digits
            or any(isinstance(axis.size, Index) for axis in (*before.axes[1:], *after.axes[1:]))
        ):
            return None
        s.set_layout(first, _BLOCKED)
        found = ContractionSpace.of(s, cpu, first)
        return BandSpace(s, cpu, first, last) if found and len(found.rows) == 3 else None

    def candidates(self) -> Iterator[Candidate]:
        """The contraction's tile is `rows` pixels by `vectors`. A `band` counts rows of the result."""
        cpu, before, after = self.cpu, *(self.s.plan.nests[name].stage for name in (self.first, self.last))
        (batch, channels, height, width), rows = (
            (estimate(x.size) for x in before.axes),
            estimate(after.axes[2].size),
        )
        terms, taps = (math.prod(estimate(x.size) for x in stage.reduce_axes) for stage in (before, after))
        (down,) = (x.indices[2] for x in after.loads if x.array in before.outputs)
        stride, vectors = down.terms.get(after.axes[2], 1), math.ceil(channels / LANES)
        span = down.range[1] - down.range[0] + 1 - stride * (rows - 1)
        for tile in machine.tiles(cpu, width, vectors, 4 * LANES):
            for band in machine.block_sizes(rows, cpu.threads) if vectors % tile.vectors == 0 else ():
                bands, read = math.ceil(rows / band), min((band - 1) * stride + span, height)
                scratch = 4 * read * width * tile.vectors * LANES
                products = read * tile.cycles(width, tile.vectors, terms, 3 / cpu.fma_per_cycle)
                windows = band * width / stride * tile.vectors * tile.width * (taps + 3) / cpu.fma_per_cycle
                memory = 2 * scratch * machine.spilled(2 * scratch, cpu.l2) / machine.L3_RATE
                items = batch * bands * vectors // tile.vectors
                cycles = machine.shared_time(items * (products + windows + memory), items, cpu.threads)
                # With fewer bands than threads, the kernels on either side find their rows in other cores.
                cycles *= 1 + 0.1 * (batch * bands % cpu.threads > 0)
                yield Candidate({"vectors": tile.vectors, "rows": tile.rows, "band": band}, cycles)

    def apply(self, choices: Choices) -> None:
        s, last, general = self.s, self.last, GeneralSpace(self.s, self.cpu)
        vectors, height, band = (int(choices[name]) for name in ("vectors", "rows", "band"))
        n, blocks, y, *_ = general.arrange(last, 0, general.tiles(last)[0])
        (panels, block), (bands, row) = s.split(last, blocks, vectors), s.split(last, y, band)
        s.reorder(last, n, bands, panels, block, row)
        s.parallel(last, work := s.fuse(last, n, bands, panels))
        contraction = ContractionSpace.of(s, self.cpu, self.first)
        assert contraction
        contraction.apply_by_lines(vectors, height)
        s.compute_at(self.first, last, work)
