"""The analytic model's view of a CPU: register tiles, what they cost, and what memory costs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.ir.index import Size, typical
from tilewright.target import Cpu

LANES = 16  # of a vector in a schedule; LLVM splits it over narrower registers

# Bytes that one core moves in a cycle.
L2_RATE = 28.0
L3_RATE = 14.0
MEMORY_RATE = 6.0

REGION_CYCLES = 1500.0  # to start and join a parallel loop
_FMA_LATENCY = 4.5  # 4 on most cores, but a tile with no slack at all loses every stall
_SET_SPAN, _FREE_WAYS = 4096, 6  # bytes after which L1's sets repeat, and the ways that one operand can have
_MOST_ROWS = 14  # each may need an address register


@dataclass(frozen=True)
class Tile:
    """`rows` x `vectors` sums held in registers. A vector takes `width` of them."""

    cpu: Cpu
    rows: int
    vectors: int
    width: int
    issues: int = 1  # instructions for each product

    def step_cycles(self, rows: int, vectors: int) -> float:
        """One step of the reduction, for this tile or a narrower copy of it."""
        registers = vectors * self.width
        # Wide loads issue at the rate of wide FMAs, and a broadcast costs a little more than its load.
        loads = (registers + rows * 1.1) / min(self.cpu.fma_per_cycle, 2)
        sums = rows * registers * (1 + (self.issues - 1) / 2) / self.cpu.fma_per_cycle
        return max(sums, loads, _FMA_LATENCY) + 0.06 * loads

    def cycles(self, rows: int, vectors: int, depth: float, ending: float) -> float:
        """A whole rows x vectors result. `ending` is the cost of finishing one register of sums."""
        return sum(
            down * across * (depth * self.step_cycles(r, v) + r * v * self.width * ending + 25)
            for r, down in _pieces(rows, self.rows)
            for v, across in _pieces(vectors, self.vectors)
        )


def tiles(cpu: Cpu, rows: int, vectors: int, vector_bytes: int, issues: int = 1) -> Iterator[Tile]:
    """The tiles that fit the register file and fill at least half of what they could."""
    width = math.ceil(vector_bytes / cpu.vector_bytes)
    widest = max(1, min(vectors, (cpu.vector_registers - 1) // (2 * width), 4 if rows > 2 else 8))
    for count in range(1, widest + 1):
        spare = cpu.vector_registers - count * width - issues  # one row of weights, a broadcast, temporaries
        tallest = max(1, min(spare // (count * width), rows, _MOST_ROWS))
        for height in range(tallest, tallest // 2, -1):
            yield Tile(cpu, height, count, width, issues)


def estimate(size: Size) -> int:
    """The extent that a cost is worked out for."""
    return size if isinstance(size, int) else max(typical(size), 1)


def row_counts(rows: int, symbolic: bool) -> dict[int, float]:
    """The numbers of rows to estimate at, and the weight of each: one schedule serves small and large."""
    if not symbolic:
        return {rows: 1}
    few, many = math.ceil(rows / 6), max(rows * 4, 32)
    return {few: 0.2 * rows / few, many: 0.2 * rows / many} | {rows: 0.6}


def block_sizes(count: int, threads: int) -> list[int]:
    """Sizes that cut `count` items into nearly even blocks, from one block to one item each."""
    ways = {n * k for n in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256) for k in (1, threads)}
    return sorted({math.ceil(count / n) for n in ways})


def shared_time(cycles: float, items: int, threads: int, lateness: float = 0.1) -> float:
    """How long work in equal items takes. With few of them, a late thread cannot be made up for."""
    if threads == 1:
        return cycles
    return cycles / items * (math.ceil(items / threads) + lateness) + REGION_CYCLES


def overlapped(compute: float, memory: float) -> float:
    return max(compute, memory) + 0.3 * min(compute, memory)


def spilled(nbytes: float, cache: int) -> float:
    """The share of a working set that misses a cache when it is swept again and again."""
    return min(max(nbytes / cache - 0.5, 0.0) / 0.8, 1.0)


def crowding(count: int, pitch: int) -> float:
    """From 0 to 1, how badly `count` lines that are `pitch` bytes apart fight over the sets of L1."""
    sets = _SET_SPAN // math.gcd(pitch, _SET_SPAN) if pitch > 64 else math.inf
    return min(max(count / sets - _FREE_WAYS, 0) / _FREE_WAYS, 1.0)


def _pieces(whole: int, piece: int) -> list[tuple[int, int]]:
    return [(n, count) for n, count in ((piece, whole // piece), (whole % piece, 1)) if n and count]
