"""Depthwise fusion: a contraction, and then a window over each channel, as in an inverted bottleneck.

For a band of rows and a panel of channels, the contraction fills scratch, halo included, and the window
reads it from there. So the large image between them never leaves the core.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.ir.choose import Choices
from tilewright.ir.index import Index
from tilewright.ir.stage import contraction_operands
from tilewright.schedule import Schedule
from tilewright.spaces import machine
from tilewright.spaces.contraction import ContractionSpace
from tilewright.spaces.general import GeneralSpace, in_vectors
from tilewright.spaces.machine import LANES, estimate
from tilewright.spaces.microkernel import Microkernel
from tilewright.spaces.space import is_empty
from tilewright.target import Cpu

_BLOCKED = replace(in_vectors(4, 1), skew=(1, LANES))


@dataclass(frozen=True)
class DepthwiseFusionSpace:
    s: Schedule
    cpu: Cpu
    contraction: ContractionSpace
    last: str  # the window's stage

    name = "depthwise_fusion"

    @staticmethod
    def match(s: Schedule, cpu: Cpu) -> DepthwiseFusionSpace | None:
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
            or isinstance(after.axes[1].size, Index)
        ):
            return None
        s.set_layout(first, _BLOCKED)
        found = ContractionSpace.of(s, cpu, first)
        return DepthwiseFusionSpace(s, cpu, found, last) if found and len(found.rows) == 3 else None

    def points(self) -> Iterator[Choices]:
        """The contraction's microkernel is `rows` pixels by `vectors`. A `band` counts rows of the result."""
        _, channels, _, width = self._shape(self.contraction.stage)
        vectors, rows = math.ceil(channels / LANES), self._shape(self.last)[2]
        for microkernel in self.contraction.form.sizes(width, vectors):
            if vectors % microkernel.vectors == 0:
                for band in machine.block_sizes(rows, self.cpu.threads):
                    yield {"vectors": microkernel.vectors, "rows": microkernel.rows, "band": band}

    def cycles(self, choices: Choices) -> float:
        cpu, microkernel, band = self.cpu, self._microkernel(choices), int(choices["band"])
        before, after = (self.s.plan.nests[name].stage for name in (self.contraction.stage, self.last))
        batch, channels, height, width = self._shape(self.contraction.stage)
        rows = self._shape(self.last)[2]
        terms, taps = (math.prod(estimate(x.size) for x in stage.reduce_axes) for stage in (before, after))
        (down,) = (x.indices[2] for x in after.loads if x.array in before.outputs)
        stride, vectors = down.terms.get(after.axes[2], 1), microkernel.vectors
        reach = down - after.axes[2] * down.terms.get(after.axes[2], 0)
        span = reach.range[1] - reach.range[0] + 1
        bands, read = math.ceil(rows / band), min((band - 1) * stride + span, height)
        scratch = 4 * read * width * vectors * LANES
        estimated = (
            microkernel.shifted_cycles if isinstance(before.axes[3].size, Index) else microkernel.cycles
        )
        products = read * estimated(width, vectors, terms / microkernel.depth, 3 / cpu.fma_per_cycle)
        registers = band * width / stride * vectors * microkernel.vector_registers
        windows = registers * (taps + 3) / cpu.fma_per_cycle
        memory = 2 * scratch * machine.spilled(2 * scratch, cpu.l2) / cpu.rates.l3
        items = batch * bands * math.ceil(channels / LANES) // vectors
        cycles = machine.shared_time(items * (products + windows + memory), items, cpu.threads)
        # With fewer bands than threads, the kernels on either side find their rows in other cores.
        return cycles * 1.1 if batch * bands % cpu.threads else cycles

    def apply(self, choices: Choices) -> None:
        s, last, general = self.s, self.last, GeneralSpace(self.s, self.cpu)
        microkernel = self._microkernel(choices)
        n, blocks, y, *_ = general.arrange(last, 0, general.tiles(last)[0])
        panels, block = s.split(last, blocks, microkernel.vectors)
        bands, row = s.split(last, y, int(choices["band"]))
        s.reorder(last, n, bands, panels, block, row)
        s.parallel(last, work := s.fuse(last, n, bands, panels))
        self.contraction.apply_by_lines(microkernel)
        s.compute_at(self.contraction.stage, last, work)

    def _microkernel(self, choices: Choices) -> Microkernel:
        return self.contraction.form.sized(int(choices["rows"]), int(choices["vectors"]))

    def _shape(self, stage: str) -> list[int]:
        return [estimate(axis.size) for axis in self.s.plan.nests[stage].stage.axes]
