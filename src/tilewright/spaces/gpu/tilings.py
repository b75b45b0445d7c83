"""The ways to tile a matrix product that fit a GPU."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.lower.gpu.launch import most_blocks
from tilewright.target import Gpu
from tilewright.target.instructions import MATRIX_INSTRUCTIONS, copies_asynchronously, matrix_instructions

FMA = "fma"
STAGING_SKEW = 8  # elements after each row of staged sums, so that a fragment's rows meet different banks
_SIDES = (8, 16, 32, 64, 128, 256)
_PARTS = (1, 2, 3, 4, 6, 8, 9, 12, 16, 18, 32, 64, 128)


class Operand(NamedTuple):
    itemsize: int
    deep: bool  # whether neighbours in memory are along the reduction
    run: int  # aligned elements that lie side by side there, up to 16 bytes
    as_stored: bool  # whether its elements are only loaded, with no arithmetic or conversion

    @property
    def is_copy(self) -> bool:
        return self.as_stored and self.run * self.itemsize >= 4


class Problem(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int
    left: Operand
    right: Operand
    sum_size: int  # bytes
    result_size: int
    known_depth: bool  # if not, `depth` is a guess
    halves: bool  # whether tensor cores can take it


@dataclass(frozen=True)
class Tiling:
    """A block computes `rows` x `columns` sums, and takes `depth` terms of each at a step.

    A thread, or the threads of one matrix instruction, hold `tile_rows` x `tile_columns` of them. The
    reduction is shared among `slices` groups of a block's threads, and among `parts` blocks. With
    `staged`, the sums go through shared memory, so that the epilogue moves whole vectors.
    """

    instruction: str
    rows: int
    columns: int
    tile_rows: int
    tile_columns: int
    depth: int
    slices: int
    parts: int
    copies: int
    staged: int

    @property
    def threads(self) -> tuple[int, int, int]:
        down, across = self.rows // self.tile_rows, self.columns // self.tile_columns
        if self.instruction == FMA:
            return across, down, self.slices
        return MATRIX_INSTRUCTIONS[self.instruction].threads, down * across, self.slices

    def row_skew(self, operand: Operand) -> int:
        """Threads that read down a column of shared memory should each meet their own banks."""
        return 16 // operand.itemsize * (self.instruction == FMA and operand.deep)

    def shared_bytes(self, p: Problem) -> int:
        sides = (p.left, self.rows), (p.right, self.columns)
        tiles = [side * (self.depth + self.row_skew(x)) * x.itemsize for x, side in sides]
        unit = 16 if self.instruction == FMA else 1024
        operands = self.copies * sum(-(-nbytes // unit) * unit for nbytes in tiles)
        return max(
            operands, self.staged * self.slices * self.rows * (self.columns + STAGING_SKEW) * p.sum_size
        )


def tilings(p: Problem, gpu: Gpu) -> Iterator[Tiling]:
    for instruction in (p.halves and matrix_instructions(gpu)) or [FMA]:
        for rows, columns, tile_rows, tile_columns, depth, slices in _shapes(instruction, p):
            first = Tiling(instruction, rows, columns, tile_rows, tile_columns, depth, slices, 1, 1, 0)
            threads = math.prod(first.threads)
            fits = all(n <= most for n, most in zip(first.threads, gpu.max_block))
            if not (fits and min(32, gpu.max_threads) <= threads <= min(gpu.max_threads, 512)):
                continue
            blocks, steps = p.batch * -(-p.rows // rows) * -(-p.columns // columns), -(-p.depth // depth)
            if slices > 1 and blocks * threads > 2 * gpu.units * gpu.unit_threads:
                continue
            for parts in _PARTS if p.known_depth else (1,):
                each = -(-steps // parts)
                if parts > 1 and (blocks * parts > 4 * gpu.units or each * (parts - 1) >= steps or each < 2):
                    continue
                staged = (1,) if slices > 1 else (0,) if parts > 1 or instruction == FMA else (0, 1)
                counts = (1, 2, 3, 4, 6) if is_asynchronous(p, gpu) else (1, 2)
                for copies, stage in itertools.product(counts, staged):
                    if copies <= each + (each > 1) and blocks * parts <= most_blocks(first.threads, gpu)[0]:
                        yield Tiling(
                            instruction,
                            rows,
                            columns,
                            tile_rows,
                            tile_columns,
                            depth,
                            slices,
                            parts,
                            copies,
                            stage,
                        )


def _shapes(instruction: str, p: Problem) -> Iterator[tuple[int, int, int, int, int, int]]:
    """(rows, columns, tile rows, tile columns, depth, slices). No side is twice as long as it needs to be."""
    if instruction == FMA:
        tiles = [(a, b) for a in (1, 2, 4, 8) for b in (1, 2, 4, 8) if a <= 2 * b and b <= 4 * a]
        least, steps = (8, 8), (8, 16, 32)
    elif MATRIX_INSTRUCTIONS[instruction].asynchronous:
        tiles = [(a, b) for a in (64, 128) for b in _SIDES[1:] if a == 64 or b in (64, 128)]
        least, steps = (64, 16), (32, 64, 128)
    else:
        tiles = [(a, b) for a in (16, 32, 64) for b in (16, 32, 64)]
        least, steps = (16, 16), (16, 32, 64)
    sides = [
        [n for n in _SIDES if n == low or low < n < 2 * size] for low, size in zip(least, (p.rows, p.columns))
    ]
    for rows, columns, (tile_rows, tile_columns) in itertools.product(sides[0], sides[1], tiles):
        if tile_rows <= rows <= 4 * max(columns, 16) and tile_columns <= columns <= 4 * max(rows, 16):
            for step, slices in itertools.product(steps, (1, 2, 4, 8)):
                if step * slices < 2 * p.depth or (step, slices) == (steps[0], 1):
                    yield rows, columns, tile_rows, tile_columns, step * slices, slices


def is_asynchronous(p: Problem, gpu: Gpu) -> bool:
    return copies_asynchronously(gpu) and p.left.is_copy and p.right.is_copy
