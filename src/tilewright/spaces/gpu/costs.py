"""The registers and the cycles that a tiling of a matrix product should take."""

import functools
import math

from tilewright.spaces.gpu import machine
from tilewright.spaces.gpu.tilings import FMA, Problem, Tiling, is_asynchronous, tilings
from tilewright.target import Gpu
from tilewright.target.instructions import MATRIX_INSTRUCTIONS, matrix_instructions


@functools.lru_cache(256)
def ranked_tilings(p: Problem, gpu: Gpu) -> list[tuple[Tiling, float]]:
    found = [(t, cycles) for t in tilings(p, gpu) if (cycles := _cycles(t, p, gpu)) < math.inf]
    return sorted(found, key=lambda pair: pair[1])


def _fetches(t: Tiling, p: Problem) -> tuple[float, float]:
    """At a step, for each thread: the loads that it makes, and the registers that they would fill."""
    sides, threads = ((p.left, t.rows), (p.right, t.columns)), math.prod(t.threads)
    return (
        sum(math.ceil(n * t.depth / x.run / threads) for x, n in sides),
        sum(n * t.depth * max(x.itemsize * x.run, 4) / x.run / 4 / threads for x, n in sides),
    )


def _registers(t: Tiling, p: Problem, gpu: Gpu) -> float:
    loads, words = _fetches(t, p)
    if t.instruction == FMA:
        operands = t.tile_rows * (4 if p.left.deep else 2) + t.tile_columns * (4 if p.right.deep else 2)
        held = (t.tile_rows * t.tile_columns + operands) * max(p.sum_size // 4, 1)
    else:
        instruction = MATRIX_INSTRUCTIONS[t.instruction]
        held = t.tile_rows * t.tile_columns // instruction.threads
        held += (t.tile_rows + t.tile_columns) // 2 * (not instruction.asynchronous)
    addresses = loads * (2 if p.left.is_copy and p.right.is_copy else 4)
    return 24 + held + addresses + words * (not is_asynchronous(p, gpu) or t.copies == 1)


def _cycles(t: Tiling, p: Problem, gpu: Gpu) -> float:
    threads = math.prod(t.threads)
    room = machine.resident_blocks(gpu, threads, t.shared_bytes(p), _registers(t, p, gpu))
    if not room:
        return math.inf
    blocks = p.batch * -(-p.rows // t.rows) * -(-p.columns // t.columns) * t.parts
    steps, each = -(-p.depth // (t.depth * t.parts)), -(-blocks // gpu.units)
    together = min(room, each)
    terms, loads = t.rows * t.columns * t.depth, _fetches(t, p)[0]
    fetched = t.depth * (t.rows * p.left.itemsize + t.columns * p.right.itemsize)
    warps, wide = threads / 32, t.instruction != FMA and MATRIX_INSTRUCTIONS[t.instruction].asynchronous
    if t.instruction == FMA:
        tile = t.tile_rows * t.tile_columns
        runs = [
            (n / 4 if x.deep else math.ceil(n / 4))
            for x, n in ((p.left, t.tile_rows), (p.right, t.tile_columns))
        ]
        compute = terms / gpu.fma_per_cycle * (1 + 1.5 * sum(runs) / tile)
        reads = terms / tile / 32 * (t.tile_rows + t.tile_columns) * 0.5
    else:
        compute = (
            terms / gpu.matrix_fma_per_cycle / (1 if wide or len(matrix_instructions(gpu)) == 1 else 0.62)
        )
        reads = terms * (1 / (64 if wide else t.tile_rows) + 1 / t.tile_columns) * 2 / 128
    issue = warps * (loads * (6 if p.left.is_copy and p.right.is_copy else 20) + 12) / 4
    lags = wide and t.copies > 2
    lead = t.copies - 1 - lags
    work = max(compute, issue) if lags else compute + issue
    rate = min(gpu.cache_bytes_per_cycle * max(1, gpu.units / blocks), 2 * gpu.cache_bytes_per_cycle)
    alone = (work + reads * (not wide) / 2) / min(1.0, warps / 4) + (40 if lags else 200 if wide else 100)
    step = machine.slowest(
        max(together * work / min(1.0, together * warps / 4), alone + machine.LATENCY * (not lead)),
        together * (reads + fetched / 128),
        together * fetched / rate,
        machine.LATENCY / max(lead, 1),
    )
    size = p.sum_size if t.parts > 1 else p.result_size
    partial = t.instruction != FMA and not t.staged and size < 4
    ending = t.rows * t.columns * (size * (1 + partial) / rate + t.staged * t.slices * p.sum_size * 2 / 128)
    rounds = each / together if each > 2 * together else math.ceil(each / together)
    cycles = rounds * (2 * machine.LATENCY + steps * step + together * ending)
    inputs = p.batch * p.depth * p.columns * p.right.itemsize
    cycles = machine.slowest(cycles, inputs / gpu.memory_bytes_per_cycle / gpu.units)
    if t.parts > 1:
        cycles += machine.streamed(gpu, blocks * t.rows * t.columns * size) + 25 * t.parts
    return machine.LAUNCH + cycles
