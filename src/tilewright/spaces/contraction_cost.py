"""The analytic cost of a contraction on a CPU: its microkernel, and the traffic that its blocking causes."""

import math
from dataclasses import dataclass

from tilewright.spaces import machine
from tilewright.spaces.microkernel import Microkernel

_MOST_STREAMS = 48  # that a core prefetches
_STORE_CYCLES = 1.6  # for each byte that is stored to a line which was not prefetched


@dataclass(frozen=True)
class ContractionCost:
    """`batch` products of rows x steps by steps x columns. A step is all that one instruction sums."""

    batch: int
    images: int  # each of which has the rows, and which share the vector operand
    rows: int
    columns: int
    steps: int
    size: int  # the bytes of one column's step
    row_bytes: float  # of the broadcast operand, counting once what windows share
    result_size: int
    epilogue: int  # operations
    shifts: bool
    row_major: bool  # said of the result, each of whose rows is then a stream of stores
    constant: bool  # these two are said of the vector operand
    contiguous: bool
    pitches: tuple[int, int]  # the bytes between the broadcast operand's rows, and between the vector one's

    def cycles(self, microkernel: Microkernel, block: int, depth: int, pack: int) -> float:
        cpu, batch, steps, step_bytes = microkernel.cpu, self.batch, self.steps, self.size
        (height, width), rows = microkernel.tile, self.images * self.rows
        rates = cpu.rates
        blocks = math.ceil((tiles := self.images * math.ceil(self.rows / height)) / block)
        panels, k_blocks = math.ceil(self.columns / width), math.ceil(steps / depth) if depth else 1
        ending = (self.epilogue + 3 * (k_blocks - 1)) / cpu.fma_per_cycle
        vectors = math.ceil(self.columns / microkernel.lanes)
        estimated = microkernel.shifted_cycles if self.shifts else microkernel.cycles
        compute = batch * (self.images * estimated(self.rows, vectors, steps, ending) + blocks * panels * 60)

        weights, panel = steps * panels * width * step_bytes, steps / k_blocks * width * step_bytes
        inputs = rows * self.row_bytes
        # Each tile rereads the panel, each panel the block of inputs, and each block all the weights.
        stalls = (
            machine.spilled(panel, cpu.l1) * weights * tiles * rates.reread
            + inputs * panels * rates.scattered
        )
        from_l3 = machine.spilled(2 * panel, cpu.l2) * weights * tiles
        from_l3 += machine.spilled(inputs / blocks + 2 * panel, cpu.l2) * inputs * panels
        evicted = machine.spilled(weights + 2 * inputs / blocks, cpu.l2) * blocks
        again = max(evicted, min(blocks, cpu.threads)) - 1
        cold = weights * (1 + again * machine.spilled(2 * weights, cpu.l3)) if self.constant else 0
        from_l3 += again * weights + inputs + rows * self.columns * self.result_size
        if self.constant:  # each block prefetches all the weights, and brings them to L1 for its first tile
            compute += batch * (blocks - 1) * weights * rates.refetch
        if pack:
            compute += batch * blocks * weights / step_bytes * (0.15 if self.contiguous else 2.5)
        elif not self.constant and rows > height:
            compute *= 1 + 0.5 * machine.crowding(steps // k_blocks, self.pitches[1])
        compute *= 1 + 0.5 * machine.crowding(height, self.pitches[0])
        memory = batch * (cold / cpu.rates.memory + from_l3 / cpu.rates.l3)
        results = rows * self.columns * self.result_size
        if self.row_major and min(block * height, rows) > _MOST_STREAMS:  # so each store waits for its line
            compute = max(
                compute, batch * results * machine.spilled(results / cpu.threads, cpu.l2) * _STORE_CYCLES
            )
        total = machine.overlapped(compute + batch * stalls, memory, rates)
        return machine.shared_time(total, batch * blocks * panels, cpu.threads)
