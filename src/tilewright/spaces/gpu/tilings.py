"""The ways to tile a matrix product that fit a GPU, with the registers and the cycles of each."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tilewright.spaces.gpu import machine
from tilewright.target import Gpu
from tilewright.target.instructions import (
    MATRIX_INSTRUCTIONS,
    THREAD_DOTS,
    copies_asynchronously,
    matrix_instructions,
    thread_dot,
)

FMA = "fma"
# Elements after each row of staged accumulators, so that a fragment's rows meet different banks.
STAGING_PADDING = 8
_SIDES = (8, 16, 32, 64, 128, 256)
_FRAGMENT = 16  # the fewest rows and columns that tensor cores take
_PARTS = (1, 2, 3, 4, 6, 8, 9, 12, 16, 18, 32, 64, 128)

_Shape: TypeAlias = tuple[int, int, int, int, int, int]  # a Tiling's fields from `rows` to `slices`


class Operand(NamedTuple):
    itemsize: int
    deep: bool  # whether neighbours in memory are along the reduction
    run: int  # aligned elements that lie side by side there, up to 16 bytes
    as_stored: bool  # whether its elements are only loaded, with no arithmetic or conversion

    @property
    def is_copy(self) -> bool:
        return self.as_stored and self.run * self.itemsize >= 4


class MatmulProblem(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int
    left: Operand
    right: Operand
    accumulator_size: int  # bytes
    result_size: int
    known_depth: bool  # if not, `depth` is a guess
    types: tuple[str, str]  # of the operands, before they are widened for their product


@dataclass(frozen=True)
class Tiling:
    """A block computes `rows` x `columns` results, and takes a K block of `depth` terms at a step.

    A thread, or the threads of one matrix instruction, hold `tile_rows` x `tile_columns` accumulators. With
    `staged`, those go through shared memory, so that the epilogue moves whole vectors. Records store the
    fields as choices, by these names.
    """

    instruction: str
    rows: int
    columns: int
    tile_rows: int
    tile_columns: int
    depth: int
    slices: int  # sliced-K: the groups of a block's threads that share the reduction
    parts: int  # split-K: the blocks that share it
    copies: int  # pipeline stages: the copies of each operand's tile in shared memory
    staged: int

    @property
    def by_threads(self) -> bool:
        """Whether each thread has its own tile, and no tensor core is used."""
        return self.instruction not in MATRIX_INSTRUCTIONS

    @property
    def threads(self) -> tuple[int, int, int]:
        down, across = self.rows // self.tile_rows, self.columns // self.tile_columns
        if self.by_threads:
            return across, down, self.slices
        return MATRIX_INSTRUCTIONS[self.instruction].threads, down * across, self.slices

    def row_padding(self, operand: Operand) -> int:
        """Threads that read down a column of shared memory should each meet their own banks."""
        return 16 // operand.itemsize if self.by_threads and operand.deep else 0

    def shared_bytes(self, p: MatmulProblem) -> int:
        sides = (p.left, self.rows), (p.right, self.columns)
        tiles = [side * (self.depth + self.row_padding(x)) * x.itemsize for x, side in sides]
        unit = 16 if self.by_threads else 1024
        operands = self.copies * sum(-(-nbytes // unit) * unit for nbytes in tiles)
        staging = self.slices * self.rows * (self.columns + STAGING_PADDING) * p.accumulator_size
        return max(operands, staging) if self.staged else operands


@functools.lru_cache(256)
def tilings(p: MatmulProblem, gpu: Gpu) -> list[Tiling]:
    """Those of which a unit has room for a block, in shared memory and in registers."""
    instructions, dot = matrix_instructions(gpu, p.types), thread_dot(gpu, p.types)
    if not instructions or (dot and min(p.rows, p.columns) < _FRAGMENT):  # which would be mostly padding
        instructions.append(dot or FMA)
    shapes = [(name, shape) for name in instructions for shape in _shapes(name, p)]
    found = (t for name, shape in shapes for t in _variants(name, shape, p, gpu))
    return [t for t in found if _resident_blocks(t, p, gpu)]


def _variants(instruction: str, shape: _Shape, p: MatmulProblem, gpu: Gpu) -> Iterator[Tiling]:
    """One shape with each split-K, each number of pipeline stages, and staged or not."""
    t = Tiling(instruction, *shape, parts=1, copies=1, staged=0)
    threads = math.prod(t.threads)
    fits = all(n <= most for n, most in zip(t.threads, gpu.max_block))
    if not (fits and min(32, gpu.max_threads) <= threads <= min(gpu.max_threads, 512)):
        return
    blocks, steps = p.batch * -(-p.rows // t.rows) * -(-p.columns // t.columns), -(-p.depth // t.depth)
    if t.slices > 1 and blocks * threads > 2 * gpu.units * gpu.unit_threads:
        return
    for parts in _PARTS if p.known_depth else (1,):
        each = -(-steps // parts)
        if parts > 1 and (blocks * parts > 4 * gpu.units or each * (parts - 1) >= steps or each < 2):
            continue
        if blocks * parts > gpu.most_blocks(t.threads)[0]:
            continue
        staging = [0, 1]
        if t.slices > 1:  # the slices' results meet in shared memory
            staging = [1]
        elif parts > 1 or t.by_threads:
            staging = [0]
        for copies in (1, 2, 3, 4, 6) if _is_asynchronous(p, gpu) else (1, 2):
            if copies <= (each + 1 if each > 1 else each):
                yield from (Tiling(instruction, *shape, parts, copies, staged) for staged in staging)


def _shapes(instruction: str, p: MatmulProblem) -> Iterator[_Shape]:
    """No side is twice as long as it needs to be."""
    if instruction not in MATRIX_INSTRUCTIONS:
        tiles = [(a, b) for a in (1, 2, 4, 8) for b in (1, 2, 4, 8) if a <= 2 * b and b <= 4 * a]
        least, steps = (8, 8), (8, 16, 32) if instruction == FMA else (16, 32, 64)
    elif MATRIX_INSTRUCTIONS[instruction].asynchronous:
        tiles = [(a, b) for a in (64, 128) for b in _SIDES[1:] if a == 64 or b in (64, 128)]
        least, steps = (64, 16), (32, 64, 128)
    else:
        tiles = [(a, b) for a in (16, 32, 64) for b in (16, 32, 64)]
        least, steps = (16, 16), (32, 64, 128) if p.left.itemsize == 1 else (16, 32, 64)
    sides = [
        [n for n in _SIDES if n == low or low < n < 2 * size] for low, size in zip(least, (p.rows, p.columns))
    ]
    for rows, columns, (tile_rows, tile_columns) in itertools.product(sides[0], sides[1], tiles):
        if tile_rows <= rows <= 4 * max(columns, 16) and tile_columns <= columns <= 4 * max(rows, 16):
            for step, slices in itertools.product(steps, (1, 2, 4, 8)):
                if step * slices < 2 * p.depth or (step, slices) == (steps[0], 1):
                    yield rows, columns, tile_rows, tile_columns, step * slices, slices


def _is_asynchronous(p: MatmulProblem, gpu: Gpu) -> bool:
    return copies_asynchronously(gpu) and p.left.is_copy and p.right.is_copy


def _fetches(t: Tiling, p: MatmulProblem) -> tuple[float, float]:
    """At a step, for each thread: the loads that it makes, and the registers that they would fill."""
    sides, threads = ((p.left, t.rows), (p.right, t.columns)), math.prod(t.threads)
    return (
        sum(math.ceil(n * t.depth / x.run / threads) for x, n in sides),
        sum(n * t.depth * max(x.itemsize * x.run, 4) / x.run / 4 / threads for x, n in sides),
    )


def _registers(t: Tiling, p: MatmulProblem, gpu: Gpu) -> float:
    loads, words = _fetches(t, p)
    if t.by_threads:
        operands = t.tile_rows * (4 if p.left.deep else 2) + t.tile_columns * (4 if p.right.deep else 2)
        held = (t.tile_rows * t.tile_columns + operands) * max(p.accumulator_size // 4, 1)
    else:
        instruction = MATRIX_INSTRUCTIONS[t.instruction]
        held = t.tile_rows * t.tile_columns // instruction.threads
        if not instruction.asynchronous:
            held += (t.tile_rows + t.tile_columns) // 2
    addresses = loads * (2 if p.left.is_copy and p.right.is_copy else 4)
    in_flight = 0 if _is_asynchronous(p, gpu) and t.copies > 1 else words
    return 24 + held + addresses + in_flight


def _resident_blocks(t: Tiling, p: MatmulProblem, gpu: Gpu) -> int:
    return machine.resident_blocks(gpu, math.prod(t.threads), t.shared_bytes(p), _registers(t, p, gpu))


def tiling_cycles(t: Tiling, p: MatmulProblem, gpu: Gpu) -> float:
    threads, room = math.prod(t.threads), _resident_blocks(t, p, gpu)
    blocks = p.batch * -(-p.rows // t.rows) * -(-p.columns // t.columns) * t.parts
    steps, each = -(-p.depth // (t.depth * t.parts)), -(-blocks // gpu.units)
    together = min(room, each)
    terms, loads = t.rows * t.columns * t.depth, _fetches(t, p)[0]
    fetched = t.depth * (t.rows * p.left.itemsize + t.columns * p.right.itemsize)
    warps, is_async = threads / 32, not t.by_threads and MATRIX_INSTRUCTIONS[t.instruction].asynchronous
    if t.by_threads:
        tile = t.tile_rows * t.tile_columns
        terms //= THREAD_DOTS[t.instruction].k if t.instruction in THREAD_DOTS else 1
        runs = [
            (n / 4 if x.deep else math.ceil(n / 4))
            for x, n in ((p.left, t.tile_rows), (p.right, t.tile_columns))
        ]
        compute = terms / gpu.fma_per_cycle * (1 + 1.5 * sum(runs) / tile)
        reads = terms / tile / 32 * (t.tile_rows + t.tile_columns) * 0.5
    else:
        terms = terms * p.left.itemsize // 2  # bytes go twice as fast
        compute = (
            terms / gpu.matrix_fma_per_cycle / (1 if is_async or len(matrix_instructions(gpu)) == 1 else 0.62)
        )
        reads = terms * (1 / (64 if is_async else t.tile_rows) + 1 / t.tile_columns) * 2 / 128
    issue = warps * (loads * (6 if p.left.is_copy and p.right.is_copy else 20) + 12) / 4
    lags = is_async and t.copies > 2  # a product is still running while the next is issued
    lead = t.copies - (2 if lags else 1)  # steps by which the fetches run ahead
    work = max(compute, issue) if lags else compute + issue
    rate = min(gpu.cache_bytes_per_cycle * max(1, gpu.units / blocks), 2 * gpu.cache_bytes_per_cycle)
    if is_async:
        alone = work / min(1.0, warps / 4) + (40 if lags else 200)
    else:
        alone = (work + reads / 2) / min(1.0, warps / 4) + 100
    if not lead:
        alone += machine.LATENCY
    step = machine.slowest(
        max(together * work / min(1.0, together * warps / 4), alone),
        together * (reads + fetched / 128),
        together * fetched / rate,
        machine.LATENCY / max(lead, 1),
    )
    size = p.accumulator_size if t.parts > 1 else p.result_size
    stored = 2 * size if not t.by_threads and not t.staged and size < 4 else size  # in partial sectors
    staging = t.slices * p.accumulator_size * 2 / 128 if t.staged else 0
    ending = t.rows * t.columns * (stored / rate + staging)
    rounds = each / together if each > 2 * together else math.ceil(each / together)
    cycles = rounds * (2 * machine.LATENCY + steps * step + together * ending)
    inputs = p.batch * p.depth * p.columns * p.right.itemsize
    cycles = machine.slowest(cycles, inputs / gpu.memory_bytes_per_cycle / gpu.units)
    if t.parts > 1:
        cycles += machine.streamed(gpu, blocks * t.rows * t.columns * size) + 25 * t.parts
    return machine.LAUNCH + cycles
