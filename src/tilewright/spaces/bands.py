"""Kernels that make a large image and use it a band of rows at a time, so that it never leaves the core.

Depthwise fusion is a contraction, and then a window over each channel. For a band and a panel of channels,
the contraction fills scratch, halo included, and the window reads it from there.

Projection fusion is any image, and then a pointwise convolution. All the channels of a band go to scratch.
If that image is a window's, it may itself be a depthwise fusion, as in an inverted bottleneck.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.ir.choose import Choices
from tilewright.ir.index import Index
from tilewright.ir.stage import contraction_operands
from tilewright.schedule import Schedule
from tilewright.spaces import machine
from tilewright.spaces.contraction import ContractionSpace
from tilewright.spaces.general import GeneralSpace, block_inner_stages, in_vectors
from tilewright.spaces.machine import LANES, estimate
from tilewright.spaces.microkernel import Microkernel
from tilewright.spaces.space import is_empty, tensor_of
from tilewright.target import Cpu

_BLOCKED = replace(in_vectors(4, 1), skew=(1, LANES))
_BAND_CYCLES = 100  # to start on a block of channels, whose lines the core has yet to prefetch


@dataclass(frozen=True)
class DepthwiseFusionSpace:
    s: Schedule
    cpu: Cpu
    contraction: ContractionSpace
    last: str  # the window's stage

    name = "depthwise_fusion"

    @staticmethod
    def match(s: Schedule, cpu: Cpu) -> DepthwiseFusionSpace | None:
        reducing = [name for name, nest in s.plan.nests.items() if nest.stage.reduction]
        return DepthwiseFusionSpace.of(s, cpu, *reducing) if len(reducing) == 2 and not is_empty(s) else None

    @staticmethod
    def of(s: Schedule, cpu: Cpu, first: str, last: str) -> DepthwiseFusionSpace | None:
        plan = s.plan
        before, after = plan.nests[first].stage, plan.nests[last].stage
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
        cpu, microkernel, band = self.cpu, self.microkernel(choices), int(choices["band"])
        batch, channels, rows, _ = self._shape(self.last)
        bands = batch * math.ceil(rows / band)
        items = bands * math.ceil(channels / LANES) // microkernel.vectors
        cycles = machine.shared_time(items * self.item_cycles(microkernel, band), items, cpu.threads)
        # With fewer bands than threads, the kernels on either side find their rows in other cores.
        return cycles * 1.1 if bands % cpu.threads else cycles

    def item_cycles(self, microkernel: Microkernel, band: int) -> float:
        """For one band of one panel."""
        cpu = self.cpu
        before, after = (self.s.plan.nests[name].stage for name in (self.contraction.stage, self.last))
        _, _, height, width = self._shape(self.contraction.stage)
        taps = math.prod(estimate(x.size) for x in after.reduce_axes)
        (down,) = (x.indices[2] for x in after.loads if x.array in before.outputs)
        stride, vectors = down.terms.get(after.axes[2], 1), microkernel.vectors
        reach = down - after.axes[2] * down.terms.get(after.axes[2], 0)
        span = reach.range[1] - reach.range[0] + 1
        read = min((band - 1) * stride + span, height)
        scratch = 4 * read * width * vectors * LANES
        products = read * self.contraction.line_cycles(microkernel, vectors)
        registers = band * width / stride * vectors * microkernel.vector_registers
        windows = registers * (taps + 3) / cpu.fma_per_cycle
        memory = 2 * scratch * machine.spilled(2 * scratch, cpu.l2) / cpu.rates.l3
        return products + windows + memory

    def apply(self, choices: Choices) -> None:
        s, last = self.s, self.last
        n, panels, block, y = self._arrange(self.microkernel(choices))
        bands, row = s.split(last, y, int(choices["band"]))
        s.reorder(last, n, bands, panels, block, row)
        s.parallel(last, work := s.fuse(last, n, bands, panels))
        s.compute_at(self.contraction.stage, last, work)

    def apply_to_a_band(self, microkernel: Microkernel) -> None:
        """For a window that will itself be placed under another stage."""
        _, panels, _, _ = self._arrange(microkernel)
        self.s.compute_at(self.contraction.stage, self.last, panels)

    def _arrange(self, microkernel: Microkernel) -> tuple[str, str, str, str]:
        """Returns the window's loops over images, panels, the blocks of one panel, and rows."""
        general = GeneralSpace(self.s, self.cpu)
        n, blocks, y, *_ = general.arrange(self.last, 0, general.tiles(self.last)[0])
        self.contraction.apply_by_lines(microkernel)
        return n, *self.s.split(self.last, blocks, microkernel.vectors), y

    def microkernel(self, choices: Choices) -> Microkernel:
        return self.contraction.form.sized(int(choices["rows"]), int(choices["vectors"]))

    def _shape(self, stage: str) -> list[int]:
        return [estimate(axis.size) for axis in self.s.plan.nests[stage].stage.axes]


@dataclass(frozen=True)
class ProjectionFusionSpace:
    s: Schedule
    cpu: Cpu
    projection: ContractionSpace
    image: str  # the stage that it reads
    expansion: DepthwiseFusionSpace | None  # which ends in that stage

    name = "projection_fusion"

    @staticmethod
    def match(s: Schedule, cpu: Cpu) -> ProjectionFusionSpace | None:
        plan, last = s.plan, s.stages()[-1]
        stage = plan.nests[last].stage
        operands = contraction_operands(stage)
        if not operands or len(stage.axes) != 4 or plan.layout(stage.outputs[0]).digits != _BLOCKED.digits:
            return None
        read, weights = operands
        image = plan.names[tensor_of(read)]
        if image not in plan.nests or plan.is_output(image) or plan.consumers(image) != [last] or is_empty(s):
            return None
        reaches = [(at - axis).range for at, axis in zip(read.indices[2:], stage.axes[2:])]
        is_pointwise = reaches == [(0, 0)] * 2 and stage.axes[1] not in read.free
        if (
            not is_pointwise
            or weights.array not in plan.kernel.constants
            or plan.nests[image].stage.procedure
        ):
            return None
        block_inner_stages(s)
        s.set_layout(image, _BLOCKED)
        projection = ContractionSpace.of(s, cpu, last)
        if not projection or len(projection.rows) != 3:
            return None
        earlier = [
            name for name in plan.nests if name not in (image, last) and plan.nests[name].stage.reduction
        ]
        expansion = DepthwiseFusionSpace.of(s, cpu, earlier[0], image) if len(earlier) == 1 else None
        return ProjectionFusionSpace(s, cpu, projection, image, expansion)

    def points(self) -> Iterator[Choices]:
        """The projection's microkernel is `rows` pixels by `vectors`. A `band` counts rows of the result."""
        _, outputs, height, width = self._shape
        for microkernel in self.projection.form.sizes(width, math.ceil(outputs / LANES)):
            for band in machine.block_sizes(height, self.cpu.threads):
                yield {"vectors": microkernel.vectors, "rows": microkernel.rows, "band": band}

    def cycles(self, choices: Choices) -> float:
        cpu, microkernel, band = self.cpu, self._microkernel(choices), int(choices["band"])
        (batch, outputs, height, width), image = self._shape, self.s.plan.nests[self.image].stage
        vectors = math.ceil(estimate(image.axes[1].size) / LANES)
        if self.expansion:
            expanding = self._expanding(band)
            making = self.expansion.item_cycles(expanding, band) * vectors / expanding.vectors
        else:
            taps = math.prod(estimate(axis.size) for axis in image.reduce_axes)
            making = (
                (band * (taps + 3) + 2 * math.isqrt(taps)) * width * vectors * microkernel.vector_registers
            )
            making /= cpu.fma_per_cycle
        # An image of symbolic size may well be wider than the guess.
        scratch = 4 * band * width * vectors * LANES * (2 if isinstance(image.axes[3].size, Index) else 1)
        passes = math.ceil(outputs / microkernel.tile[1])
        memory = scratch * (
            passes * cpu.rates.scattered + 2 * machine.spilled(4 * scratch, cpu.l2) / cpu.rates.l3
        )
        using = band * self.projection.line_cycles(microkernel, math.ceil(outputs / LANES))
        items = batch * math.ceil(height / band)
        return machine.shared_time(
            items * (making + using + memory + _BAND_CYCLES * vectors), items, cpu.threads
        )

    def apply(self, choices: Choices) -> None:
        s, last, band = self.s, self.projection.stage, int(choices["band"])
        (n, y, _), panels = self.projection.rows, self.projection.apply_by_lines(self._microkernel(choices))
        bands, row = s.split(last, y, band)
        s.reorder(last, n, bands, panels, row)
        s.parallel(last, work := s.fuse(last, n, bands))
        if self.expansion:
            self.expansion.apply_to_a_band(self._expanding(band))
        else:
            general = GeneralSpace(s, self.cpu)
            general.arrange(self.image, 0, general.tiles(self.image)[0])
        s.compute_at(self.image, last, work)

    def _expanding(self, band: int) -> Microkernel:
        """The first contraction's microkernel, which is no choice: the best estimate for such a band."""
        space = self.expansion
        assert space
        if band not in self._best:
            sizes = dict.fromkeys(map(space.microkernel, space.points()))
            self._best[band] = min(sizes, key=lambda x: space.item_cycles(x, band) / x.vectors)
        return self._best[band]

    @cached_property
    def _best(self) -> dict[int, Microkernel]:
        return {}

    def _microkernel(self, choices: Choices) -> Microkernel:
        return self.projection.form.sized(int(choices["rows"]), int(choices["vectors"]))

    @cached_property
    def _shape(self) -> list[int]:
        return [estimate(axis.size) for axis in self.s.plan.nests[self.projection.stage].stage.axes]
