"""A contraction between two separable transforms, as in Winograd convolution.

Under a block of tiles, the input is transformed. Then for each panel of outputs, the products are
summed in the ordinary register tile and transformed back, with the epilogue applied on the way out.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tilewright.ir.choose import Choices
from tilewright.ir.expr import Op, itemsize
from tilewright.ir.index import Index
from tilewright.ir.layout import Layout
from tilewright.ir.node import walk
from tilewright.ir.stage import Stage, contraction_operands
from tilewright.schedule import Schedule
from tilewright.spaces import machine
from tilewright.spaces.general import is_empty
from tilewright.spaces.guards import Fallback
from tilewright.spaces.machine import LANES, Tile, estimate
from tilewright.spaces.paired import PairedTile, Pairs, heights
from tilewright.spaces.space import Candidate, is_transform
from tilewright.target import Cpu
from tilewright.target.instructions import INSTRUCTIONS, suits, usable_instructions

_REQUANTISING = 10  # operations on each result
_SCALING_CYCLES, _CROSSING_CYCLES = 4.5, 10.0  # to make a vector ready for pairing, and for each row besides
_BY_POINT = Layout(((0, 1), (1, 1), (3, LANES), (2, 1), (3, 1)), skew=(1, LANES))


def _sums_rows(stage: Stage) -> bool:
    """Whether it is the stage that paired products need beside the chain."""
    return stage.reduction is not None and len(stage.axes) == 3


class Chain(NamedTuple):
    """Winograd's stages. All but the last have the axes (point down, point across, tile, channel)."""

    columns: str
    spectrum: str
    products: str
    rows: str
    output: str

    @staticmethod
    def find(s: Schedule) -> Chain | None:
        plan = s.plan
        for first in plan.nests:
            chain = [first]
            while len(chain) < 5:
                users = [x for x in plan.consumers(chain[-1]) if not _sums_rows(plan.nests[x].stage)]
                if len(users) != 1:
                    break
                chain += users
            stages = [plan.nests[name].stage for name in chain]
            if (
                len(chain) == 5
                and [len(stage.axes) for stage in stages] in ([4, 4, 4, 4, 4], [4, 4, 4, 4, 3])
                and all(is_transform(stages[i]) for i in (0, 1, 3))
                and (
                    (
                        (operands := contraction_operands(stages[2]))
                        and operands[1].array in plan.kernel.constants
                    )
                    or Pairs.find(plan, chain[2])
                )
                and [name for name in plan.nests if plan.is_output(name)] == chain[-1:]
                and not stages[4].reduction
                and not is_empty(s)
            ):
                return Chain(*chain)
        return None


@dataclass(frozen=True)
class WinogradSpace:
    s: Schedule
    cpu: Cpu
    chain: Chain

    name = "winograd"

    @staticmethod
    def match(s: Schedule, cpu: Cpu) -> WinogradSpace | None:
        chain = Chain.find(s)
        return WinogradSpace(s, cpu, chain) if chain else None

    def candidates(self) -> Iterator[Candidate]:
        _, _, tiles, outputs = self._shape(self.chain.products)
        symbolic = isinstance(self.s.plan.nests[self.chain.products].stage.axes[2].size, Index)
        counts = machine.row_counts(tiles, symbolic)
        vectors, threads = math.ceil(outputs / LANES), self.cpu.threads
        kinds: Iterable[Tile] = machine.tiles(self.cpu, max(counts), vectors, 4 * LANES, self._issues)
        if self._pairs:
            kinds = [
                PairedTile(self.cpu, n, v, 1) for n in heights(max(counts)) for v in (1, 2, 4) if v <= vectors
            ]
        for tile in kinds:
            count, panels = math.ceil(tiles / tile.rows), math.ceil(vectors / tile.vectors)
            parts = math.ceil(panels / math.ceil(panels / threads))
            ways = sorted({(0, 1), (0, parts), (0, min(parts, 2)), *[(1, 1)] * (not self._pairs)})
            for block in sorted({*machine.block_sizes(count, threads), *range(1, min(count, 7))}):
                for shared, parts in ways:
                    choices = {"vectors": tile.vectors, "rows": tile.rows, "block": block, "shared": shared}
                    cycles = sum(
                        self._cycles(n, tile, block, shared, parts) * share for n, share in counts.items()
                    )
                    yield Candidate(choices | {"parts": parts}, cycles)

    def apply(self, choices: Choices) -> None:
        s, out = self.s, self.chain.output
        vectors, height, block, shared, parts = (
            int(choices[name]) for name in ("vectors", "rows", "block", "shared", "parts")
        )
        width, (n, k, *pixels) = vectors * LANES, s.plan.nests[out].order
        down, i = zip(s.split(out, pixels[0], self._tile[0])) if pixels[1:] else ((), ())
        across, j = s.split(out, pixels[-1], self._tile[1], tail="mask")
        panels, panel = s.split(out, k, width)
        vector, lane = s.split(out, panel, LANES, tail="mask")
        s.reorder(out, n, *down, across, panels, vector, *i, j, lane)
        blocks, tile = s.split(out, s.fuse(out, n, *down, across), block * height)
        s.reorder(out, panels, vector, tile)
        if shared:  # the whole input is transformed first, so that threads can share a block by panels
            blocks = panels = s.fuse(out, blocks, panels)
        elif parts > 1:  # or else each part of the panels transforms its block again
            part, panels = s.split(out, panels, parts=parts)
            s.reorder(out, part, blocks)
            blocks = s.fuse(out, part, blocks)
        s.parallel(out, blocks)
        s.unroll(out, j)
        s.vectorize(out, lane)

        pairs = self._pairs
        if pairs:
            self._schedule_pairs(pairs, width, height)
        else:
            self._schedule_products(width, height)
        s.compute_at(self.chain.rows, out, tile)
        s.compute_at(self.chain.products, out, panels)
        if fallback := Fallback.find(s.plan):
            self._schedule_direct(fallback, tile)
        place = self._schedule_spectrum(shared)
        if pairs:
            pairs.place(s, pairs.crossed, out, blocks)
        if not shared:
            s.compute_at(self.chain.spectrum, out, blocks)
        s.compute_at(self.chain.columns, self.chain.spectrum, place)
        for name in (self.chain.columns, self.chain.rows):
            point, other, t, channel = s.plan.nests[name].order
            outer, lane = s.split(name, channel, LANES, tail="pad")
            s.reorder(name, t, outer, other, point, lane)
            s.unroll(name, point)
            s.vectorize(name, lane)
        if fallback:
            t, c = s.loops(guard := fallback.guard)
            _, c = s.split(guard, c, LANES, tail="peel")
            # It has many sums, so each gets a single register.
            s.vectorize(guard, s.split(guard, c, self.cpu.vector_bytes // 4, tail="peel")[1])
            if shared:
                s.parallel(guard, t)
            else:
                s.compute_at(guard, out, blocks)
        for tensor in s.plan.nests[self.chain.columns].stage.reads:
            if (
                tensor.rank == 4
                and (name := s.plan.names[tensor]) in s.plan.nests
                and tensor.shape[1] in range(2 * LANES)
            ):
                self._schedule_phases(name)

    def _schedule_direct(self, fallback: Fallback, place: str) -> None:
        """One tile of one vector of outputs, in as few register tiles as will hold it."""
        s, (_, stage, patch), (height, width) = self.s, fallback, self._tile
        assert patch
        t, i, j, k, *reduced = s.loops(stage)
        room = (self.cpu.vector_registers - 3) * self.cpu.vector_bytes // (4 * LANES)
        rows = max(n for n in range(1, height + 1) if n == 1 or (height % n == 0 and n * width <= room))
        down, row = s.split(stage, i, rows)
        vectors, lane = s.split(stage, k, LANES, tail="pad")
        s.reorder(stage, t, vectors, down, *reduced, row, j, lane)
        for loop in (row, j):
            s.unroll(stage, loop)
        s.vectorize(stage, lane)
        kernel = s.plan.nests[stage].stage.reads[1]
        s.set_layout(kernel, Layout(((0, LANES), (2, 1), (3, 1), (1, 1), (0, 1))))
        s.compute_at(stage, self.chain.output, place)
        s.vectorize(patch, s.split(patch, s.loops(patch)[-1], LANES, tail="peel")[1])
        s.compute_at(patch, stage, t)

    def _schedule_phases(self, stage: str) -> None:
        """An image of few channels, each of which is copied from a place of its own."""
        s = self.s
        n, c, y, x = s.loops(stage)
        s.set_layout(stage, Layout(((0, 1), (1, LANES), (2, 1), (3, 1), (1, 1))))
        s.reorder(stage, n, y, x, c)
        s.unroll(stage, c)
        s.parallel(stage, s.fuse(stage, n, y))

    def _schedule_pairs(self, pairs: Pairs, width: int, height: int) -> None:
        s, stage = self.s, self.chain.products
        a, b, t, k, *_ = s.plan.nests[stage].order
        tiles, row = s.split(stage, t, height, tail="pad")
        vector, lane = s.split(stage, k, LANES, tail="pad")
        run = pairs.sweep(s, [a, b, vector, tiles], row, lane)
        s.set_layout(stage, _BY_POINT)
        s.set_layout(
            pairs.weights,
            Layout(((2, width), (0, 1), (1, 1), *[(2, LANES)] * (width > LANES), (3, 1), (2, 1))),
        )
        s.prefetch(stage, pairs.weights, at=run, span=b)

    def _schedule_products(self, width: int, height: int) -> None:
        s, stage = self.s, self.chain.products
        a, b, t, k, c = s.plan.nests[stage].order
        weights = s.plan.names[s.plan.nests[stage].stage.reads[1]]
        tiles, row = s.split(stage, t, height, tail="peel")
        panels, panel = s.split(stage, k, width, tail="peel")
        dot, terms = self._instruction, list[str]()
        vector, lane = s.split(stage, panel, INSTRUCTIONS[dot].lanes if dot else LANES, tail="mask")
        blocks, channel = s.split(stage, c, LANES, tail="peel")
        if dot:
            channel, *terms = s.split(stage, channel, self._terms, tail="peel")
        # LLVM would regroup integer additions that are instructions of their own, and spill the sums.
        steps, step = s.split(stage, channel, 4 if self._issues == 1 else 1, tail="peel")
        s.reorder(stage, panels, a, b, tiles, blocks, steps, step, row, vector, *terms, lane)
        for loop in (step, row, vector):
            s.unroll(stage, loop)
        s.vectorize(stage, lane)
        s.set_layout(stage, _BY_POINT)
        digits = ((2, width), (0, 1), (1, 1), (3, self._terms), (2, 1), *[(3, 1)] * len(terms))
        s.set_layout(weights, Layout(digits))
        if dot:
            s.tensorize(stage, terms[0], dot)
        s.prefetch(stage, weights, at=steps, span=b)

    def _schedule_spectrum(self, shared: int) -> str:
        """Returns the loop that handles one tile of one block of channels."""
        s, stage = self.s, self.chain.spectrum
        a, b, t, c = s.plan.nests[stage].order
        blocks, lane = s.split(stage, c, LANES, tail="pad")
        s.reorder(stage, blocks, t, a, b, lane)
        if shared:
            s.parallel(stage, t := s.fuse(stage, blocks, t))
        s.unroll(stage, b)
        s.vectorize(stage, lane)
        s.set_layout(stage, _BY_POINT)
        return t

    def _cycles(self, tiles: int, tile: Tile, block: int, shared: int, parts: int) -> float:
        cpu, (points, side, channels, vectors, outputs) = self.cpu, self._measures
        per_block = min(block * tile.rows, tiles)
        blocks, panels = math.ceil(tiles / per_block), math.ceil(vectors / tile.vectors)
        per_vector = tile.width / cpu.fma_per_cycle * points * (3.0 + 0.35 * side)
        forward, back = tiles * math.ceil(channels / LANES) * per_vector, tiles * vectors * per_vector * 0.75
        compute = points * tile.cycles(tiles, vectors, channels / self._terms, 1 / cpu.fma_per_cycle) + back
        if self._pairs:
            forward += tiles * points * (math.ceil(channels / LANES) * _SCALING_CYCLES + _CROSSING_CYCLES)
        size = itemsize(self.s.plan.nests[self.chain.spectrum].stage.outputs[0].dtype)
        if size < 4:  # integers, whose requantisation is no small part
            compute += tiles * vectors * outputs * tile.width * _REQUANTISING / cpu.fma_per_cycle

        weights, spectrum = (size * points * channels * n for n in (vectors * LANES, per_block))
        products = 4 * points * per_block * tile.vectors * LANES
        # Weights stream through the cache, and push out the block's spectrum and products.
        overflow = machine.spilled(spectrum + products + weights / panels, cpu.l2)
        swept = machine.spilled(weights / parts + spectrum + products, cpu.l2) * blocks
        again = max(swept, min(blocks, cpu.threads / parts), 1) - 1
        from_l3 = again * weights + blocks * panels * (spectrum * max(overflow, shared / panels))
        from_l3 += 2 * blocks * panels * products * machine.spilled(2 * products, cpu.l2)
        cold = weights * (1 + again * machine.spilled(2 * weights, cpu.l3))
        memory = cold / machine.MEMORY_RATE + from_l3 / machine.L3_RATE
        forward += (
            blocks
            * spectrum
            * machine.spilled(spectrum * (blocks if shared else 1), cpu.l2)
            / machine.L3_RATE
        )
        main = machine.overlapped(compute, memory)
        if shared:  # much of the spectrum crosses between cores
            forward += blocks * spectrum * (1 - 1 / cpu.threads) / machine.MEMORY_RATE
            forward = machine.shared_time(forward, tiles * math.ceil(channels / LANES), cpu.threads)
            return forward + machine.shared_time(main, blocks * panels, cpu.threads)
        uneven = blocks * per_block / tiles * math.ceil(panels / parts) * parts / panels
        return machine.shared_time(
            (main + forward * parts) * uneven, blocks * parts, cpu.threads, lateness=0.05
        )

    @cached_property
    def _measures(self) -> tuple[int, float, int, int, int]:
        """A tile's points and their mean side, the channels in, the vectors out, and a tile's outputs."""
        down, across, _, channels = self._shape(self.chain.spectrum)
        vectors = math.ceil(self._shape(self.chain.products)[3] / LANES)
        side = min((down + across) / 2, max(self._tile) + 3)
        return down * across, side, channels, vectors, math.prod(self._tile)

    @cached_property
    def _tile(self) -> tuple[int, int]:
        """Its outputs down and across."""
        values = walk(self.s.plan.nests[self.chain.output].stage.values)
        across = next((len(x.args) - 1 for x in values if isinstance(x, Op) and x.name == "mux"), 1)
        return self._shape(self.chain.rows)[0], across

    @cached_property
    def _pairs(self) -> Pairs | None:
        return Pairs.find(self.s.plan, self.chain.products)

    @cached_property
    def _instruction(self) -> str | None:
        """The dot product that sums integer products."""
        plan, usable = self.s.plan, usable_instructions(self.cpu)
        stage = plan.nests[self.chain.products].stage
        fitting = [name for name, dot in usable.items() if suits(dot, stage, plan.kernel)]
        return next((x for x in fitting if self._shape(self.chain.products)[3] >= usable[x].lanes), None)

    @property
    def _terms(self) -> int:
        return INSTRUCTIONS[self._instruction].depth if self._instruction else 1

    @property
    def _issues(self) -> int:
        return INSTRUCTIONS[self._instruction].issues if self._instruction else 1

    def _shape(self, stage: str) -> list[int]:
        return [estimate(n) for n in self.s.plan.nests[stage].stage.outputs[0].shape]
