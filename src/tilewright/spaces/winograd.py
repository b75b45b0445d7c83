"""Winograd's convolution, whose stages `ops.winograd` has labelled.

Under a block of tiles, the input is guarded and transformed. Then for each panel of output channels, a
microkernel sums the products, and they are transformed back with the epilogue applied on the way out.

The transforms and the products have the axes (point down, point across, tile, channel).
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.ir.choose import Choices
from tilewright.ir.expr import FLOATS, Op, itemsize
from tilewright.ir.index import Index
from tilewright.ir.layout import Layout
from tilewright.ir.node import walk
from tilewright.ir.stage import Role, Tensor
from tilewright.schedule import Schedule
from tilewright.schedule.nest import Tail
from tilewright.spaces import machine
from tilewright.spaces.general import in_vectors
from tilewright.spaces.machine import LANES, estimate
from tilewright.spaces.microkernel import DotMicrokernel, Microkernel, PairedMicrokernel
from tilewright.spaces.paired import vectorize_terms
from tilewright.spaces.space import stages_by_role, summed_weights
from tilewright.target import Cpu

_REQUANTISING = 10  # operations on each result
_SCALING_CYCLES, _CROSSING_CYCLES = 4.5, 10.0  # to make a vector ready for pairing, and for each row besides
_RISKY_TERMS = 88
_GUARD_CYCLES = 100  # for each tile, to merge the lanes and judge
_UNSCALING_CYCLES = 3  # to take the cross terms and the scales off a vector of paired products
_BY_POINT = Layout(((0, 1), (1, 1), (3, LANES), (2, 1), (3, 1)), skew=(1, LANES))


@dataclass(frozen=True)
class WinogradSpace:
    s: Schedule
    cpu: Cpu
    stages: Mapping[Role, str]
    products: str
    weights: Tensor  # transformed: (point down, point across, output, channel)

    name = "winograd"

    @staticmethod
    def match(s: Schedule, cpu: Cpu) -> WinogradSpace | None:
        stages = stages_by_role(s.plan)
        products = stages.get(Role.PRODUCTS) or stages[Role.PAIRED_PRODUCTS]
        weights = summed_weights(s.plan, products)
        return WinogradSpace(s, cpu, stages, products, weights) if weights else None

    def points(self) -> Iterator[Choices]:
        """The microkernel is `rows` tiles by `vectors`, and a block is `block` times as many tiles.

        With `shared`, the whole input is transformed first, so that threads can share a block by its panels.
        Otherwise a block's panels are cut in `parts`, and each part transforms the block again.
        """
        _, _, tiles, outputs = self._shape(self.products)
        vectors, threads = math.ceil(outputs / LANES), self.cpu.threads
        for microkernel in self._form.sizes(max(self._tile_counts), vectors):
            count, panels = math.ceil(tiles / microkernel.rows), math.ceil(vectors / microkernel.vectors)
            most_parts = math.ceil(panels / math.ceil(panels / threads))
            ways = [(0, parts) for parts in sorted({1, min(most_parts, 2), most_parts})]
            if not self._is_paired:
                ways.append((1, 1))
            size = {"vectors": microkernel.vectors, "rows": microkernel.rows}
            for block in sorted({*machine.block_sizes(count, threads), *range(1, min(count, 7))}):
                for shared, parts in ways:
                    yield size | {"block": block, "shared": shared, "parts": parts}

    def cycles(self, choices: Choices) -> float:
        decided = self._read(choices)
        return sum(self._cycles(tiles, *decided) * weight for tiles, weight in self._tile_counts.items())

    def apply(self, choices: Choices) -> None:
        s, stages, out = self.s, self.stages, self.stages[Role.WINOGRAD_OUTPUT]
        microkernel, block, shared, parts = self._read(choices)
        blocks, panels, tile = self._schedule_output(microkernel, block, shared, parts)
        self._schedule_products(microkernel)
        s.compute_at(stages[Role.OUTPUT_ROWS], out, tile)
        s.compute_at(self.products, out, panels)
        if Role.FALLBACK in stages:
            self._schedule_fallback(tile)
        if self._is_paired:
            vectorize_terms(s, stages[Role.CROSS_TERMS], row_axes=3)
            s.compute_at(stages[Role.CROSS_TERMS], out, blocks)
        self._schedule_input_transform(None if shared else blocks)
        for stage in (stages[Role.INPUT_COLUMNS], stages[Role.OUTPUT_ROWS]):
            point, other, t, channel = s.plan.nests[stage].order
            outer, lane = s.split(stage, channel, LANES, tail="pad")
            s.reorder(stage, t, outer, other, point, lane)
            s.unroll(stage, point)
            s.vectorize(stage, lane)
        if Role.GUARD in stages:
            self._schedule_guard(None if shared else blocks)
        if Role.PHASES in stages:
            self._schedule_phases()

    def _read(self, choices: Choices) -> tuple[Microkernel, int, int, int]:
        microkernel = self._form.sized(int(choices["rows"]), int(choices["vectors"]))
        return microkernel, int(choices["block"]), int(choices["shared"]), int(choices["parts"])

    def _schedule_output(
        self, microkernel: Microkernel, block: int, shared: int, parts: int
    ) -> tuple[str, str, str]:
        """Returns the loops that take a block of tiles, a panel of that, and one vector of one tile."""
        s, out, (height, width) = self.s, self.stages[Role.WINOGRAD_OUTPUT], self._tile
        n, k, *pixels = s.plan.nests[out].order
        down, i = [], []
        if len(pixels) == 2:
            outer, inner = s.split(out, pixels[0], height)
            down, i = [outer], [inner]
        across, j = s.split(out, pixels[-1], width, tail="mask")
        panels, panel = s.split(out, k, microkernel.tile[1])
        vector, lane = s.split(out, panel, LANES, tail="mask")
        s.reorder(out, n, *down, across, panels, vector, *i, j, lane)
        blocks, tile = s.split(out, s.fuse(out, n, *down, across), block * microkernel.rows)
        s.reorder(out, panels, vector, tile)
        if shared:
            blocks = panels = s.fuse(out, blocks, panels)
        elif parts > 1:
            part, panels = s.split(out, panels, parts=parts)
            s.reorder(out, part, blocks)
            blocks = s.fuse(out, part, blocks)
        s.parallel(out, blocks)
        s.unroll(out, j)
        s.vectorize(out, lane)
        return blocks, panels, tile

    def _schedule_products(self, microkernel: Microkernel) -> None:
        s, stage = self.s, self.products
        a, b, t, k, *reduction = s.plan.nests[stage].order
        if self._is_paired:
            tiles, vectors, k_loops = microkernel.apply(s, stage, t, k, reduction, tails=("pad", "pad"))
            s.reorder(stage, a, b, vectors, *tiles, *k_loops)
        else:  # the transformed input is stored in blocks of channels
            reduction = list(s.split(stage, reduction[0], LANES, tail="peel"))
            tails: tuple[Tail, Tail] = "pad" if self._is_symbolic else "peel", "peel"
            tiles, panels, k_loops = microkernel.apply(s, stage, t, k, reduction, tails)
            s.reorder(stage, panels, a, b, *tiles, *k_loops)
        s.set_layout(stage, _BY_POINT)
        s.set_layout(self.weights, microkernel.operand_layout(2, 3, swept=((0, 1), (1, 1))))
        s.prefetch(stage, self.weights, at=k_loops[-1], span=b)

    def _schedule_input_transform(self, blocks: str | None) -> None:
        """Under the output's loop of blocks, or else all at once, before it."""
        s, stage = self.s, self.stages[Role.TRANSFORMED_INPUT]
        a, b, t, c = s.plan.nests[stage].order
        vectors, lane = s.split(stage, c, LANES, tail="pad")
        s.reorder(stage, vectors, t, a, b, lane)
        s.unroll(stage, b)
        s.vectorize(stage, lane)
        s.set_layout(stage, _BY_POINT)
        if blocks:
            s.compute_at(stage, self.stages[Role.WINOGRAD_OUTPUT], blocks)
        else:
            s.parallel(stage, t := s.fuse(stage, vectors, t))
        s.compute_at(self.stages[Role.INPUT_COLUMNS], stage, t)

    def _schedule_guard(self, blocks: str | None) -> None:
        s, stage = self.s, self.stages[Role.GUARD]
        t, c = s.loops(stage)
        _, c = s.split(stage, c, LANES, tail="peel")
        # It has many accumulators, so each gets a single register.
        s.vectorize(stage, s.split(stage, c, self.cpu.vector_bytes // 4, tail="peel")[1])
        if blocks:
            s.compute_at(stage, self.stages[Role.WINOGRAD_OUTPUT], blocks)
        else:
            s.parallel(stage, t)

    def _schedule_fallback(self, tile: str) -> None:
        """One vector of one tile, with as many of its rows at once as the registers hold."""
        s, stage, patch = self.s, self.stages[Role.FALLBACK], self.stages[Role.PATCH]
        height, width = self._tile
        t, i, j, k, *reduction = s.loops(stage)
        room = (self.cpu.vector_registers - 3) * self.cpu.vector_bytes // (4 * LANES)
        rows = max(n for n in range(1, height + 1) if n == 1 or (height % n == 0 and n * width <= room))
        down, row = s.split(stage, i, rows)
        vectors, lane = s.split(stage, k, LANES, tail="pad")
        s.reorder(stage, t, vectors, down, *reduction, row, j, lane)
        for loop in (row, j):
            s.unroll(stage, loop)
        s.vectorize(stage, lane)
        if weights := summed_weights(s.plan, stage):
            s.set_layout(weights, Layout(((0, LANES), (2, 1), (3, 1), (1, 1), (0, 1))))
        s.compute_at(stage, self.stages[Role.WINOGRAD_OUTPUT], tile)
        s.vectorize(patch, s.split(patch, s.loops(patch)[-1], LANES, tail="peel")[1])
        s.compute_at(patch, stage, t)

    def _schedule_phases(self) -> None:
        """An image of few channels, each of which is copied from a place of its own."""
        s, stage = self.s, self.stages[Role.PHASES]
        n, c, y, x = s.loops(stage)
        s.set_layout(stage, in_vectors(4, 1))
        s.reorder(stage, n, y, x, c)
        s.unroll(stage, c)
        s.parallel(stage, s.fuse(stage, n, y))

    def _cycles(self, tiles: int, microkernel: Microkernel, block: int, shared: int, parts: int) -> float:
        cpu, (points, side, channels, vectors, outputs) = self.cpu, self._measures
        per_block, registers = min(block * microkernel.rows, tiles), microkernel.vector_registers
        blocks, panels = math.ceil(tiles / per_block), math.ceil(vectors / microkernel.vectors)
        slowdown = cpu.rates.transform if self.weights.dtype in FLOATS else cpu.rates.integer_transform
        per_vector = registers / cpu.fma_per_cycle * points * (3.0 + 0.35 * side) * slowdown
        forward, back = tiles * math.ceil(channels / LANES) * per_vector, tiles * vectors * per_vector * 0.75
        if Role.GUARD in self.stages:
            forward += tiles * (_GUARD_CYCLES + points * (1 + 1.5 * math.ceil(channels / LANES) * registers))
        ending = 1 / cpu.fma_per_cycle
        if self._is_paired:
            forward += tiles * points * (math.ceil(channels / LANES) * _SCALING_CYCLES + _CROSSING_CYCLES)
            ending += _UNSCALING_CYCLES
        padded = math.ceil(tiles / microkernel.rows) * microkernel.rows if self._is_symbolic else tiles
        compute = points * microkernel.cycles(padded, vectors, channels / microkernel.depth, ending) + back
        compute += tiles * outputs * vectors * registers * self._fallback_cycles
        size = itemsize(self.weights.dtype)
        if size < 4:  # integers, whose requantisation is no small part
            compute += tiles * vectors * outputs * registers * _REQUANTISING / cpu.fma_per_cycle

        weights, inputs = (size * points * channels * n for n in (vectors * LANES, per_block))
        products = 4 * points * per_block * microkernel.vectors * LANES
        # Weights stream through the cache, and push out the block's transformed inputs and its products.
        overflow = machine.spilled(inputs + products + weights / panels, cpu.l2)
        evicted = machine.spilled(weights / parts + inputs + products, cpu.l2) * blocks
        again = max(evicted, min(blocks, cpu.threads / parts), 1) - 1
        from_l3 = again * weights + blocks * panels * (inputs * max(overflow, shared / panels))
        from_l3 += 2 * blocks * panels * products * machine.spilled(2 * products, cpu.l2)
        from_l3 += size * tiles * outputs * (channels * self._stride + vectors * LANES)  # the two images
        cold = weights * (1 + again * machine.spilled(2 * weights, cpu.l3))
        compute += blocks * panels * inputs * cpu.rates.scattered + blocks * weights * cpu.rates.reread
        main = machine.overlapped(compute, cold / cpu.rates.memory + from_l3 / cpu.rates.l3, cpu.rates)
        held = inputs * blocks if shared else inputs
        forward += blocks * inputs * machine.spilled(held, cpu.l2) / cpu.rates.l3
        if shared:  # much of the transformed input crosses between cores
            forward += blocks * inputs * (1 - 1 / cpu.threads) / cpu.rates.crossing
            forward = machine.shared_time(forward, tiles * math.ceil(channels / LANES), cpu.threads)
            return forward + machine.shared_time(main, blocks * panels, cpu.threads)
        uneven = blocks * per_block / tiles * math.ceil(panels / parts) * parts / panels
        total = (main + forward * parts) * uneven
        return machine.shared_time(total, blocks * parts, cpu.threads, lateness=0.05)

    @cached_property
    def _form(self) -> Microkernel:
        """The microkernel, before it is sized. Its vectors are whole blocks of channels."""
        if self._is_paired:
            return PairedMicrokernel(cpu=self.cpu)
        for dot in DotMicrokernel.all_for(self.s.plan, self.products, self.cpu):
            if dot.lanes <= self._shape(self.products)[3]:
                return replace(dot, lanes=LANES)
        return Microkernel(cpu=self.cpu)

    @cached_property
    def _is_paired(self) -> bool:
        return Role.PAIRED_PRODUCTS in self.stages

    @cached_property
    def _tile_counts(self) -> dict[int, float]:
        return machine.row_counts(self._shape(self.products)[2], self._is_symbolic)

    @cached_property
    def _is_symbolic(self) -> bool:
        return isinstance(self.s.plan.tensors[self.products].shape[2], Index)

    @cached_property
    def _measures(self) -> tuple[int, float, int, int, int]:
        """A tile's points and their mean side, the channels in, the vectors out, and a tile's outputs."""
        down, across, _, channels = self._shape(self.stages[Role.TRANSFORMED_INPUT])
        vectors = math.ceil(self._shape(self.products)[3] / LANES)
        side = min((down + across) / 2, max(self._tile) + 3)
        return down * across, side, channels, vectors, math.prod(self._tile)

    @cached_property
    def _fallback_cycles(self) -> float:
        """For each register of results. After a ReLU, windows of few terms often look unsafe to the guard."""
        if Role.FALLBACK not in self.stages:
            return 0
        terms = math.prod(
            estimate(x.size) for x in self.s.plan.nests[self.stages[Role.FALLBACK]].stage.reduce_axes
        )
        risk = 0 if Role.PHASES in self.stages else min(_RISKY_TERMS / terms, 1) ** 4
        return risk * terms * 1.5 / self.cpu.fma_per_cycle

    @cached_property
    def _stride(self) -> float:
        """The input's pixels for each of the output's."""
        (image,) = self.s.plan.nests[self.stages[Role.INPUT_COLUMNS]].stage.reads[:1]
        pixels = math.prod(self._shape(self.stages[Role.WINOGRAD_OUTPUT])[2:])
        return math.prod(map(estimate, image.shape[2:])) / pixels

    @cached_property
    def _tile(self) -> tuple[int, int]:
        """Its outputs down and across. The last half of the transform picks among those across."""
        values = walk(self.s.plan.nests[self.stages[Role.WINOGRAD_OUTPUT]].stage.values)
        across = next((len(x.args) - 1 for x in values if isinstance(x, Op) and x.name == "mux"), 1)
        return self._shape(self.stages[Role.OUTPUT_ROWS])[0], across

    def _shape(self, stage: str) -> list[int]:
        return [estimate(n) for n in self.s.plan.tensors[stage].shape]
