"""What a contraction costs in each register tile and blocking, by arithmetic alone."""

import math
from dataclasses import dataclass

from tilewright.spaces import machine
from tilewright.spaces.machine import Tile
from tilewright.target import Cpu


@dataclass(frozen=True)
class Problem:
    """`batch` products of rows x steps by steps x columns. A step is all that one instruction sums."""

    cpu: Cpu
    batch: int
    rows: int
    columns: int
    steps: int
    lanes: int
    size: int  # the bytes of one column's step
    row_bytes: float  # of the narrow operand, counting once what windows share
    result_size: int
    epilogue: int  # operations
    constant: bool  # these two are said of the wide operand
    contiguous: bool
    pitches: tuple[int, int]  # the bytes between the narrow operand's rows, and between the wide one's

    def cycles(self, tile: Tile, block: int, depth: int, pack: int) -> float:
        """With `block` tiles to a block of rows, and `depth` steps to a pass, or 0 for a single pass."""
        cpu, batch, rows, steps, size = self.cpu, self.batch, self.rows, self.steps, self.size
        blocks = math.ceil(rows / (block * tile.rows))
        panel_width = tile.vectors * self.lanes
        panels, passes = math.ceil(self.columns / panel_width), math.ceil(steps / depth) if depth else 1
        ending = (self.epilogue + 3 * (passes - 1)) / cpu.fma_per_cycle
        compute = batch * (
            tile.cycles(rows, math.ceil(self.columns / self.lanes), steps, ending) + blocks * panels * 60
        )

        weights, panel = steps * panels * panel_width * size, steps / passes * panel_width * size
        inputs = rows * self.row_bytes
        # Each tile rereads the panel, each panel the block of inputs, and each block all the weights.
        from_l2 = machine.spilled(panel, cpu.l1) * weights * math.ceil(rows / tile.rows) + inputs * panels
        from_l3 = machine.spilled(2 * panel, cpu.l2) * weights * math.ceil(rows / tile.rows)
        from_l3 += machine.spilled(inputs / blocks + 2 * panel, cpu.l2) * inputs * panels
        again = (
            max(machine.spilled(weights + 2 * inputs / blocks, cpu.l2) * blocks, min(blocks, cpu.threads)) - 1
        )
        cold = weights * (1 + again * machine.spilled(2 * weights, cpu.l3)) * self.constant
        from_l3 += again * weights + inputs + rows * self.columns * self.result_size
        if pack:
            compute += batch * blocks * weights / size * (0.15 if self.contiguous else 2.5)
        elif not self.constant and rows > tile.rows:
            compute *= 1 + 0.5 * machine.crowding(steps // passes, self.pitches[1])
        compute *= 1 + 0.5 * machine.crowding(tile.rows, self.pitches[0])
        memory = batch * (cold / machine.MEMORY_RATE + from_l3 / machine.L3_RATE)
        total = machine.overlapped(compute + 0.1 * batch * from_l2 / machine.L2_RATE, memory)
        return machine.shared_time(total, batch * blocks * panels, cpu.threads)
