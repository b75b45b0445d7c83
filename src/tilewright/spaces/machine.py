"""The analytic model's view of a CPU: what memory costs, and how threads share work."""

import math
from functools import lru_cache

from tilewright.ir.index import Size, typical
from tilewright.target.cpu import Rates

LANES = 16  # of a vector in a schedule; LLVM splits it over narrower registers

REGION_CYCLES = 1500.0  # to start and join a parallel loop
_SET_SPAN, _FREE_WAYS = 4096, 6  # bytes after which L1's sets repeat, and the ways that one operand can have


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


def overlapped(compute: float, memory: float, rates: Rates) -> float:
    return max(compute, memory) + rates.exposed * min(compute, memory)


def spilled(nbytes: float, cache: int) -> float:
    """The share of a working set that misses a cache when it is swept again and again."""
    excess = nbytes / cache - 0.5
    return 0.0 if excess <= 0 else 1.0 if excess >= 0.8 else excess / 0.8


@lru_cache(maxsize=1024)
def crowding(count: int, pitch: int) -> float:
    """From 0 to 1, how badly `count` lines that are `pitch` bytes apart fight over the sets of L1."""
    sets = _SET_SPAN // math.gcd(pitch, _SET_SPAN) if pitch > 64 else math.inf
    return min(max(count / sets - _FREE_WAYS, 0) / _FREE_WAYS, 1.0)
