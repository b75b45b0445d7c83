"""The microkernel: a tile of accumulators that stays in registers while the K loop runs.

At each step it loads a few vectors of one operand, the vector operand, and multiplies them by one element of
the other, the broadcast operand, for each of its rows. The forms differ in the instructions of that step.
A space picks a microkernel's size, blocks the loops around it, and places its operands.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self, TypeAlias

from tilewright.ir.expr import itemsize
from tilewright.ir.layout import Layout
from tilewright.schedule import Plan, Schedule
from tilewright.schedule.nest import Tail
from tilewright.spaces.machine import LANES
from tilewright.target import Cpu
from tilewright.target.instructions import INSTRUCTIONS, usable_instructions

Digits: TypeAlias = Sequence[tuple[int, int]]  # of a Layout

_FEW_ROWS, _PAGE = 2, 4096
_MOST_ROWS = 14  # each may need an address register
_FMA_LATENCY = 4.5  # 4 on most cores, but a tile with no slack at all loses every stall
_TILE_CYCLES = 25  # to enter and leave the K loop

_PAIRED_ROWS = range(7, 18)  # enough to hide the latency of two multiply-adds, in little code
_PAIRED_RUN = 16  # terms, as `ops.paired` groups them
_PAIRED_RUN_CYCLES = 12.0  # for one row: 11 multiply-adds, with a share of the stalls


class OuterLoops(NamedTuple):
    """The loops around a microkernel, which are its space's to block, order and share among threads."""

    tiles: list[str]  # down the rows; there is no such loop if the stage has no rows
    panels: str  # across the columns
    k_loops: list[str]


@dataclass(frozen=True, kw_only=True)
class Microkernel:
    """`rows` x `vectors` vectors of accumulators. This is the FMA form: a step adds one product to each."""

    cpu: Cpu
    rows: int = 1
    vectors: int = 1
    lanes: int = LANES
    accumulator: str = "float32"
    unrolling: int = 4  # steps of the K loop

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and the columns of the result that it computes."""
        return self.rows, self.vectors * self.lanes

    @property
    def depth(self) -> int:
        """The terms of each sum that one step takes."""
        return 1

    @cached_property
    def issues(self) -> int:
        """The machine instructions of one step, for each register of accumulators."""
        return 1

    @cached_property
    def vector_registers(self) -> int:
        """How many of the CPU's registers one vector takes."""
        return math.ceil(self.lanes * itemsize(self.accumulator) / self.cpu.vector_bytes)

    @property
    def registers(self) -> int:
        """For the accumulators, one row of the vector operand, a broadcast and the temporaries."""
        return (self.rows + 1) * self.vectors * self.vector_registers + self.issues

    def sized(self, rows: int, vectors: int) -> Self:
        if (rows, vectors) not in self._sized:  # ranking asks for the same few, thousands of times
            self._sized[rows, vectors] = replace(self, rows=rows, vectors=vectors)
        return self._sized[rows, vectors]

    @cached_property
    def _sized(self) -> dict[tuple[int, int], Self]:
        return {}

    def sizes(self, rows: int, vectors: int) -> Iterator[Self]:
        """This form at each size worth trying for a result of rows x vectors.

        Those are the sizes that fit the register file, and fill at least half of what they could.
        """
        room = self.cpu.vector_registers
        widest = min(vectors, (room - 1) // (2 * self.vector_registers), 4 if rows > 2 else 8)
        for count in range(1, max(widest, 1) + 1):
            heights = range(min(rows, _MOST_ROWS), 1, -1)
            tallest = next((n for n in heights if self.sized(n, count).registers <= room), 1)
            for height in range(tallest, tallest // 2, -1):
                yield self.sized(height, count)

    def cycles(self, rows: int, vectors: int, steps: float, ending: float) -> float:
        """For a whole result of rows x vectors. `ending` is the cost of finishing one register of it."""
        if (rows, vectors) not in self._totals:  # ranking asks again for each way of blocking
            tiles = [
                (down * across, r, v)
                for r, down in _pieces(rows, self.rows)
                for v, across in _pieces(vectors, self.vectors)
            ]
            step = sum(count * self._step_cycles(r, v) for count, r, v in tiles)
            self._totals[rows, vectors] = step, sum(count for count, _, _ in tiles)
        step, count = self._totals[rows, vectors]
        return steps * step + rows * vectors * self.vector_registers * ending + count * _TILE_CYCLES

    @cached_property
    def _totals(self) -> dict[tuple[int, int], tuple[float, int]]:
        """By the size of a result: the cycles of one step of all its tiles, and their number."""
        return {}

    def shifted_cycles(self, rows: int, vectors: int, steps: float, ending: float) -> float:
        """For about that many rows, of which the last tile repeats some. With too few, each is a tile."""
        if rows < self.rows:
            return rows * self.cycles(1, vectors, steps, ending)
        return (rows + 0.4 * (self.rows - 1)) / self.rows * self.cycles(self.rows, vectors, steps, ending)

    def operand_layout(self, column: int, k: int | None, outer: Digits = (), swept: Digits = ()) -> Layout:
        """The vector operand packed in the order that it is read, given its column and K dimensions.

        `outer` is stored outside a panel of columns, and `swept` between a panel and K.
        """
        steps = [] if k is None else [(k, self.depth)]
        terms = [] if k is None or self.depth == 1 else [(k, 1)]
        return Layout((*outer, (column, self.tile[1]), *swept, *steps, (column, 1), *terms))

    def apply(
        self,
        s: Schedule,
        stage: str,
        row: str | None,
        column: str,
        reduction: Sequence[str],
        tails: tuple[Tail, Tail] = ("peel", "peel"),
        unroll_k: bool = True,
    ) -> OuterLoops:
        """Make it a stage's innermost loops, cut from `row`, `column` and the last of `reduction`.

        `tails` are for the last tile of rows and the last panel of columns.
        """
        tiles, rows = [], []
        if row:
            tile, row = s.split(stage, row, self.rows, tail=tails[0])
            tiles, rows = [tile], [row]
        panels, vectors, lane = self._split_columns(s, stage, column, tails[1])
        k_loops, step, terms = self._split_k(s, stage, reduction, unroll_k)
        unrolled = [step, *rows, *vectors]
        inner = [*unrolled, *terms, lane]
        s.reorder(stage, *(loop for loop in s.loops(stage) if loop not in inner), *inner)
        for loop in unrolled:
            s.unroll(stage, loop)
        s.vectorize(stage, lane)
        self._tensorize(s, stage, terms)
        return OuterLoops(tiles, panels, k_loops)

    def _split_columns(self, s: Schedule, stage: str, column: str, tail: Tail) -> tuple[str, list[str], str]:
        """Returns the loop of panels, those over the vectors of one, and that of a vector's lanes."""
        panels, panel = s.split(stage, column, self.tile[1], tail=tail)
        vector, lane = s.split(stage, panel, self._step_lanes, tail="mask")
        return panels, [vector], lane

    def _split_k(
        self, s: Schedule, stage: str, reduction: Sequence[str], unroll: bool
    ) -> tuple[list[str], str, list[str]]:
        """Returns the K loops, the unrolled loop of steps, and any loop over the terms of one step."""
        count = s.plan.nests[stage].extents()[reduction[-1]].constant or 0
        if unroll and (streams := self._streams(count)) > 1:
            stream, steps = s.split(stage, reduction[-1], count // streams)
            return [*reduction[:-1], steps], stream, []
        steps, step = s.split(stage, reduction[-1], self.unrolling if unroll else 1, tail="peel")
        return [*reduction[:-1], steps], step, []

    def _streams(self, steps: int) -> int:
        """A tile of few rows waits for memory, which is faster if read at several places at once."""
        pages = steps * self.tile[1] * itemsize(self.accumulator) // _PAGE if self.rows <= _FEW_ROWS else 0
        return next((n for n in (8, 6, 4, 2) if steps % n == 0 and pages >= n), 1)

    def _tensorize(self, s: Schedule, stage: str, terms: list[str]) -> None:
        """Lowering finds a multiply-add by itself."""

    @property
    def _step_lanes(self) -> int:
        return self.lanes

    def _step_cycles(self, rows: int, vectors: int) -> float:
        """One step, for this tile or a smaller one at the edge."""
        registers = vectors * self.vector_registers
        # Wide loads issue at the rate of wide FMAs, and a broadcast costs a little more than its load.
        loads = (registers + rows * 1.1) / min(self.cpu.fma_per_cycle, 2)
        arithmetic = rows * registers * (1 + (self.issues - 1) / 2) / self.cpu.fma_per_cycle
        if (rows + 1) * registers + self.issues >= self.cpu.vector_registers - 1:
            arithmetic *= 1 + self.cpu.rates.crowded
        return max(arithmetic, loads, _FMA_LATENCY) + self.cpu.rates.load * loads


@dataclass(frozen=True, kw_only=True)
class DotMicrokernel(Microkernel):
    """A step is a dot-product instruction, which adds several products of narrow operands to each lane."""

    instruction: str

    @staticmethod
    def all_for(plan: Plan, stage: str, cpu: Cpu) -> Iterator[DotMicrokernel]:
        """One for each of the CPU's instructions that gives the stage's sums, fastest first."""
        for name, dot in usable_instructions(cpu).items():
            if dot.suits(plan.nests[stage].stage, plan.kernel):
                yield DotMicrokernel(cpu=cpu, lanes=dot.n, accumulator=dot.accumulator, instruction=name)

    @property
    def depth(self) -> int:
        return INSTRUCTIONS[self.instruction].k

    @cached_property
    def issues(self) -> int:
        return INSTRUCTIONS[self.instruction].issues

    @property
    def pairs_rows(self) -> bool:
        return INSTRUCTIONS[self.instruction].m == 2

    def sizes(self, rows: int, vectors: int) -> Iterator[Self]:
        found = super().sizes(rows, vectors)
        return (x for x in found if not self.pairs_rows or x.rows % 2 == 0 or x.rows == rows)

    def _split_k(
        self, s: Schedule, stage: str, reduction: Sequence[str], unroll: bool
    ) -> tuple[list[str], str, list[str]]:
        steps, terms = s.split(stage, reduction[-1], self.depth, tail="peel")
        # Unrolled, additions that are instructions of their own get regrouped by LLVM, which then spills.
        k_loops, step, _ = super()._split_k(s, stage, [*reduction[:-1], steps], unroll and self.issues == 1)
        return k_loops, step, [terms]

    def _tensorize(self, s: Schedule, stage: str, terms: list[str]) -> None:
        s.tensorize(stage, terms[0], self.instruction)

    @property
    def _step_lanes(self) -> int:
        """A space may count in vectors that take several instructions."""
        return INSTRUCTIONS[self.instruction].n


@dataclass(frozen=True, kw_only=True)
class PairedMicrokernel(Microkernel):
    """A step is a run of paired products, as `ops.paired` defines them.

    The vectors of a panel take turns in the registers. With one at a time, each broadcast is part of its
    instruction and so is free, where one that is kept in a register would take an adder.
    """

    @property
    def depth(self) -> int:
        return _PAIRED_RUN

    @cached_property
    def vector_registers(self) -> int:
        return 1

    @property
    def registers(self) -> int:
        """For the accumulators, a step's three vectors of weights, and its two sums."""
        return self.rows + 5

    def sizes(self, rows: int, vectors: int) -> Iterator[Self]:
        """At the four heights that waste least."""
        heights = {min(n, rows) for n in _PAIRED_ROWS}
        for height in sorted(heights, key=lambda n: self.sized(n, 1).cycles(rows, 1, 8, 0))[:4]:
            yield from (self.sized(height, count) for count in (1, 2, 4) if count <= vectors)

    def cycles(self, rows: int, vectors: int, steps: float, ending: float) -> float:
        """A last tile of fewer rows costs as much as any."""
        run = max(self.rows, 5.5) * _PAIRED_RUN_CYCLES * (1 + 0.003 * abs(self.rows - 14)) + 2
        return vectors * (math.ceil(rows / self.rows) * (steps * run + self.rows * ending + _TILE_CYCLES))

    def operand_layout(self, column: int, k: int | None, outer: Digits = (), swept: Digits = ()) -> Layout:
        assert k is not None
        turns = [(column, self.lanes)] if self.vectors > 1 else []
        return Layout((*outer, (column, self.tile[1]), *swept, *turns, (k, 1), (column, 1)))

    def broadcast_layout(self, rank: int) -> Layout:
        """The other operand, (row, term...), with each run's rows side by side."""
        row, *runs, term = Layout.plain(rank).digits
        return Layout(((0, self.rows), *runs, row, term))

    def _split_columns(self, s: Schedule, stage: str, column: str, tail: Tail) -> tuple[str, list[str], str]:
        vectors, lane = s.split(stage, column, self.lanes, tail=tail)
        return vectors, [], lane

    def _split_k(
        self, s: Schedule, stage: str, reduction: Sequence[str], unroll: bool
    ) -> tuple[list[str], str, list[str]]:
        """The stage's last axis is already the inside of a run."""
        return list(reduction[:-1]), reduction[-1], []


def _pieces(whole: int, piece: int) -> list[tuple[int, int]]:
    """The sizes that `whole` is cut into, and how many there are of each."""
    return [(n, count) for n, count in ((piece, whole // piece), (whole % piece, 1)) if n and count]
