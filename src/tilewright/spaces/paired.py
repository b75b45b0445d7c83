"""A sum of paired products, as `ops.paired` defines it.

Under a block of rows, those rows are scaled into scratch in the order that they are read. The register tile
is one vector wide: a broadcast that is part of its instruction is free, and one that is not takes an adder.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.ir.choose import Choices
from tilewright.ir.expr import Op
from tilewright.ir.index import Index, known
from tilewright.ir.layout import Layout
from tilewright.ir.node import walk
from tilewright.ir.stage import Tensor, is_aligned, loads_in
from tilewright.schedule import Plan, Schedule
from tilewright.spaces import machine
from tilewright.spaces.general import is_empty
from tilewright.spaces.guards import Fallback
from tilewright.spaces.machine import LANES, estimate
from tilewright.spaces.space import Candidate, heaviest_stage
from tilewright.target import Cpu

_HEIGHTS = range(7, 18)  # of a tile: enough rows to hide the latency of two multiply-adds, in little code
_SCALING_CYCLES, _ROW_CYCLES = 8.0, 40.0  # to scale a run of terms, and for each row besides
_MOST_TAPS = 9  # that are unrolled, so that tests against the edges are made once for a row
_RUN_CYCLES = 12.0  # for one row of a tile: 11 multiply-adds, with a share of the stalls


class Pairs(NamedTuple):
    """The stages. `scaled` has the axes (..., row, term...), and `crossed` (..., row)."""

    fallback: Fallback
    scaled: str
    crossed: str
    sums: str
    weights: Tensor

    @staticmethod
    def find(plan: Plan, name: str) -> Pairs | None:
        stage = plan.nests[name].stage
        if not stage.reduction or len(stage.reduce_axes) < 2 or not stage.reduction.reducer.is_sum:
            return None
        reads = list(loads_in(stage.reduction.terms))
        operands = list(dict.fromkeys(x.array for x in reads if isinstance(x.array, Tensor)))
        if len(reads) != 6 or len(operands) != 2:
            return None
        rows, weights = sorted(operands, key=lambda tensor: tensor in plan.kernel.constants)
        if weights not in plan.kernel.constants or (scaled := plan.names[rows]) not in plan.nests:
            return None
        if not (fallback := Fallback.find(plan)):
            return None
        (crossed,) = set(plan.consumers(scaled)) - {name, fallback.direct}
        return Pairs(fallback, scaled, crossed, name, weights)

    def place(self, s: Schedule, stage: str, host: str, loop: str) -> None:
        """Schedule one of the stages that come before the sums, under a loop."""
        _, *taps, term = s.loops(stage)[
            s.plan.tensors[self.crossed if stage == self.crossed else self.fallback.guard].rank :
        ]
        extents = s.plan.nests[stage].extents()
        for position, tap in enumerate(taps):
            if math.prod(extents[x].range[1] for x in taps[position:]) <= _MOST_TAPS:
                s.unroll(stage, tap)
        s.vectorize(stage, term)
        s.compute_at(stage, host, loop)

    def sweep(self, s: Schedule, outer: list[str], row: str, lane: str) -> str:
        """Put the reduction between the `outer` loops and the register tile. Returns the last of the runs."""
        *runs, step = (x for x in s.loops(self.sums) if s.plan.nests[self.sums].reduces(x))
        s.reorder(self.sums, *outer, *runs, step, row, lane)
        for loop in (step, row):
            s.unroll(self.sums, loop)
        s.vectorize(self.sums, lane)
        return runs[-1]


@dataclass(frozen=True)
class PairedTile(machine.Tile):
    """Its vectors take turns, and a last tile of fewer rows costs as much as any."""

    def cycles(self, rows: int, vectors: int, depth: float, ending: float) -> float:
        return vectors * tile_cycles(rows, self.rows, depth / LANES, ending + 3)


def heights(rows: int) -> list[int]:
    """The tiles that waste least."""
    return sorted({min(n, rows) for n in _HEIGHTS}, key=lambda n: tile_cycles(rows, n, 8, 0))[:4]


def tile_cycles(rows: int, height: int, runs: float, ending: float) -> float:
    """For one vector of columns."""
    run = max(height, 5.5) * _RUN_CYCLES * (1 + 0.003 * abs(height - 14)) + 2
    return math.ceil(rows / height) * (runs * run + height * ending + 25)


@dataclass(frozen=True)
class PairedSpace:
    s: Schedule
    cpu: Cpu
    pairs: Pairs
    rows: list[str]
    column: str

    name = "paired"

    @staticmethod
    def match(s: Schedule, cpu: Cpu) -> PairedSpace | None:
        stage = heaviest_stage(s)
        if is_empty(s) or not (pairs := Pairs.find(s.plan, stage)):
            return None
        nest = s.plan.nests[stage]
        read = next(x for x in nest.stage.loads if x.array is pairs.weights)
        names = nest.order[: len(nest.stage.axes)]
        columns = [name for name in names if nest.axes[name] in read.free]
        if len(columns) != 1 or len(names) < 2:
            return None
        return PairedSpace(s, cpu, pairs, [name for name in names if name != columns[0]], columns[0])

    def candidates(self) -> Iterator[Candidate]:
        """A block of rows is `block` tiles of `rows`, and its columns are shared in `parts`."""
        size = self.s.plan.tensors[self.pairs.scaled].shape[0]
        counts = machine.row_counts(estimate(size), isinstance(size, Index))
        panels = math.ceil(known(self.pairs.weights.shape[0]) / LANES)
        stage = self.s.plan.nests[self.pairs.sums].stage
        ending = 1 + sum(isinstance(x, Op) for x in walk(stage.values)) * 0.7
        ways = {
            math.ceil(panels / math.ceil(panels / (n * k))) for n in (1, 2, 4) for k in (1, self.cpu.threads)
        }
        for height in heights(max(counts)):
            tiles = math.ceil(max(counts) / height)
            blocks = {*machine.block_sizes(tiles, self.cpu.threads), *range(1, min(tiles, 5))}
            for block, parts in itertools.product(sorted(blocks), sorted(ways)):
                cycles = sum(
                    self._cycles(n, height, block, parts, ending) * share for n, share in counts.items()
                )
                yield Candidate({"rows": height, "block": block, "parts": parts}, cycles)

    def apply(self, choices: Choices) -> None:
        s, stage = self.s, self.pairs.sums
        height, block, parts = (int(choices[name]) for name in ("rows", "block", "parts"))
        s.reorder(stage, *self.rows, self.column)
        flat = s.fuse(stage, *self.rows) if len(self.rows) > 1 else self.rows[0]
        tiles, row = s.split(stage, flat, height, tail="mask")
        blocks, tile = s.split(stage, tiles, block)
        panels, lane = s.split(stage, self.column, LANES, tail="mask")
        part, panel = s.split(stage, panels, parts=parts)
        run = self.pairs.sweep(s, [part, blocks, panel, tile], row, lane)
        s.parallel(stage, work := s.fuse(stage, part, blocks))
        first, *terms, last = Layout.plain(self.pairs.weights.rank).digits
        s.set_layout(self.pairs.weights, Layout(((0, LANES), *terms, last, first)))
        s.set_layout(self.pairs.scaled, Layout(((0, height), *terms, first, last)))
        direct = self.pairs.fallback.direct
        row, column, *reduced = s.loops(direct)
        vectors, lane = s.split(direct, column, LANES, tail="pad")
        s.reorder(direct, row, vectors, *reduced, lane)
        s.vectorize(direct, lane)
        s.compute_at(direct, stage, tile)
        for name in (self.pairs.crossed, self.pairs.scaled, self.pairs.fallback.guard):
            self.pairs.place(s, name, stage, work)
        s.prefetch(stage, self.pairs.weights, at=run, span=panel)
        nest = s.plan.nests[stage].stage
        for read in loads_in(nest.values):  # a residual, which comes from far away if it is large
            if read.array in s.plan.kernel.inputs and is_aligned(read, nest.axes):
                s.prefetch(stage, s.plan.names[read.array], at=run, span=tile)

    def _cycles(self, rows: int, height: int, block: int, parts: int, ending: float) -> float:
        cpu, (columns, *depth) = self.cpu, map(known, self.pairs.weights.shape)
        terms = math.prod(depth)
        runs, panels, per_block = terms // LANES, math.ceil(columns / LANES), min(block * height, rows)
        blocks = math.ceil(rows / per_block)
        share = math.ceil(panels / parts)
        weights, scaled = 4 * terms * share * LANES, 4 * terms * per_block  # the bytes that one item reads
        compute = share * (tile_cycles(per_block, height, runs, ending) + 40)
        overflow = machine.spilled(1.3 * scaled, cpu.l2)
        scaling = per_block * (runs * _SCALING_CYCLES * (1 + overflow) + _ROW_CYCLES)
        # Threads that share rows read them from other cores, and no prefetch covers the first panel.
        waiting = scaled * (parts > 1) / machine.L3_RATE + weights / share / machine.L3_RATE
        # A thread's first item gets its weights from memory, however many later ones find them in a cache.
        first = weights / machine.MEMORY_RATE
        again = weights * machine.spilled(weights + 2 * scaled, cpu.l2) if parts <= cpu.threads else weights
        later = again / (machine.MEMORY_RATE if 2 * weights * parts > cpu.l3 else machine.L3_RATE)
        items, spilled = blocks * parts, 0.5 * overflow * share * scaled / machine.L3_RATE
        firsts = min(items, max(parts, cpu.threads))
        total = sum(
            count
            * (max(compute, memory + spilled) + 0.15 * min(compute, memory + spilled) + scaling + waiting)
            for count, memory in ((firsts, first), (items - firsts, later))
        )
        return machine.shared_time(total, items, cpu.threads, lateness=0.03)
