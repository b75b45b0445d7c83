"""A sum of paired products, as `ops.paired` defines it.

Each block of rows is guarded, and then scaled into scratch in the order that the microkernel reads it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from tilewright.ir.choose import Choices
from tilewright.ir.expr import Op
from tilewright.ir.index import Index, known
from tilewright.ir.layout import Layout
from tilewright.ir.node import walk
from tilewright.ir.stage import Role, Tensor, is_aligned, loads_in
from tilewright.schedule import Schedule
from tilewright.spaces import machine
from tilewright.spaces.general import unroll_taps
from tilewright.spaces.machine import LANES, estimate
from tilewright.spaces.microkernel import PairedMicrokernel
from tilewright.spaces.space import stages_by_role, summed_weights
from tilewright.target import Cpu

_SCALING_CYCLES, _ROW_CYCLES = 8.0, 40.0  # to scale a run of terms, and for each row besides
_MOST_TAPS = 9  # that are unrolled, so that tests against the edges are made once for a row


@dataclass(frozen=True)
class PairedSpace:
    """The scaled input has the axes (row, term...), and the weights (column, term...)."""

    s: Schedule
    cpu: Cpu
    stages: Mapping[Role, str]
    weights: Tensor
    rows: list[str]
    column: str

    name = "paired"

    @staticmethod
    def match(s: Schedule, cpu: Cpu) -> PairedSpace | None:
        stages = stages_by_role(s.plan)
        if not (weights := summed_weights(s.plan, stages[Role.PAIRED_PRODUCTS])):
            return None
        nest = s.plan.nests[stages[Role.PAIRED_PRODUCTS]]
        read = next(x for x in nest.stage.loads if x.array is weights)
        names = nest.order[: len(nest.stage.axes)]
        columns = [name for name in names if nest.axes[name] in read.free]
        rows = [name for name in names if name not in columns]
        return PairedSpace(s, cpu, stages, weights, rows, columns[0]) if rows and len(columns) == 1 else None

    def points(self) -> Iterator[Choices]:
        """The microkernel has `rows`, and a block is `block` of its tiles. Its columns are cut in `parts`."""
        rows, threads = max(self._row_counts), self.cpu.threads
        panels = math.ceil(known(self.weights.shape[0]) / LANES)
        ways = {math.ceil(panels / math.ceil(panels / (n * k))) for n in (1, 2, 4) for k in (1, threads)}
        for microkernel in PairedMicrokernel(cpu=self.cpu).sizes(rows, 1):
            tiles = math.ceil(rows / microkernel.rows)
            blocks = {*machine.block_sizes(tiles, threads), *range(1, min(tiles, 5))}
            for block, parts in itertools.product(sorted(blocks), sorted(ways)):
                yield {"rows": microkernel.rows, "block": block, "parts": parts}

    def cycles(self, choices: Choices) -> float:
        decided = self._read(choices)
        return sum(self._cycles(rows, *decided) * weight for rows, weight in self._row_counts.items())

    def apply(self, choices: Choices) -> None:
        s, stage, rank = self.s, self.stages[Role.PAIRED_PRODUCTS], self.weights.rank
        microkernel, block, parts = self._read(choices)
        reduction = s.loops(stage)[len(self.rows) + 1 :]
        s.reorder(stage, *self.rows, self.column)
        row = s.fuse(stage, *self.rows) if len(self.rows) > 1 else self.rows[0]
        (tiles,), panels, runs = microkernel.apply(s, stage, row, self.column, reduction, ("mask", "mask"))
        blocks, tile = s.split(stage, tiles, block)
        part, panel = s.split(stage, panels, parts=parts)
        s.reorder(stage, part, blocks, panel, tile, *runs)
        s.parallel(stage, work := s.fuse(stage, part, blocks))
        s.set_layout(
            self.weights, microkernel.operand_layout(0, rank - 1, swept=Layout.plain(rank).digits[1:-1])
        )
        s.set_layout(self.stages[Role.SCALED_INPUT], microkernel.broadcast_layout(rank))

        self._schedule_fallback(tile)
        for role in (Role.CROSS_TERMS, Role.SCALED_INPUT, Role.GUARD):
            vectorize_terms(s, self.stages[role], row_axes=1)
            s.compute_at(self.stages[role], stage, work)
        s.prefetch(stage, self.weights, at=runs[-1], span=panel)
        products = s.plan.nests[stage].stage
        for read in loads_in(products.values):  # a residual, which comes from far away if it is large
            if read.array in s.plan.kernel.inputs and is_aligned(read, products.axes):
                s.prefetch(stage, s.plan.names[read.array], at=runs[-1], span=tile)

    def _read(self, choices: Choices) -> tuple[PairedMicrokernel, int, int]:
        microkernel = PairedMicrokernel(cpu=self.cpu, rows=int(choices["rows"]))
        return microkernel, int(choices["block"]), int(choices["parts"])

    def _schedule_fallback(self, tile: str) -> None:
        s, stage = self.s, self.stages[Role.FALLBACK]
        row, column, *reduction = s.loops(stage)
        vectors, lane = s.split(stage, column, LANES, tail="pad")
        s.reorder(stage, row, vectors, *reduction, lane)
        s.vectorize(stage, lane)
        s.compute_at(stage, self.stages[Role.PAIRED_PRODUCTS], tile)

    @cached_property
    def _row_counts(self) -> dict[int, float]:
        rows = self.s.plan.tensors[self.stages[Role.SCALED_INPUT]].shape[0]
        return machine.row_counts(estimate(rows), isinstance(rows, Index))

    @cached_property
    def _ending(self) -> float:
        """The cycles of the epilogue, for one vector."""
        stage = self.s.plan.nests[self.stages[Role.PAIRED_PRODUCTS]].stage
        return 1 + sum(isinstance(x, Op) for x in walk(stage.values)) * 0.7

    def _cycles(self, rows: int, microkernel: PairedMicrokernel, block: int, parts: int) -> float:
        cpu, (columns, *depth) = self.cpu, map(known, self.weights.shape)
        terms = math.prod(depth)
        runs, panels = terms // microkernel.depth, math.ceil(columns / LANES)
        per_block = min(block * microkernel.rows, rows)
        blocks = math.ceil(rows / per_block)
        share = math.ceil(panels / parts)
        weights, scaled = 4 * terms * share * LANES, 4 * terms * per_block  # the bytes that one item reads
        compute = share * (microkernel.cycles(per_block, 1, runs, self._ending) + 40)
        overflow = machine.spilled(1.3 * scaled, cpu.l2)
        scaling = per_block * (runs * _SCALING_CYCLES * (1 + overflow) + _ROW_CYCLES)
        # Threads that share rows read them from other cores, and no prefetch covers the first panel.
        waiting = (scaled if parts > 1 else 0) / cpu.rates.l3 + weights / share / cpu.rates.l3
        # A thread's first item gets its weights from memory, however many later ones find them in a cache.
        first = weights / cpu.rates.memory
        again = weights * machine.spilled(weights + 2 * scaled, cpu.l2) if parts <= cpu.threads else weights
        later = again / (cpu.rates.memory if 2 * weights * parts > cpu.l3 else cpu.rates.l3)
        items, spilled = blocks * parts, 0.5 * overflow * share * scaled / cpu.rates.l3
        firsts = min(items, max(parts, cpu.threads))

        def item(memory: float) -> float:
            memory += spilled
            return max(compute, memory) + 0.15 * min(compute, memory) + scaling + waiting

        total = firsts * item(first) + (items - firsts) * item(later)
        return machine.shared_time(total, items, cpu.threads, lateness=0.03)


def vectorize_terms(s: Schedule, stage: str, row_axes: int) -> None:
    """Schedule a stage that goes through each row's terms, whose loops are (row..., run, tap..., term)."""
    _, *taps, term = s.loops(stage)[row_axes:]
    unroll_taps(s, stage, taps, _MOST_TAPS)
    s.vectorize(stage, term)
