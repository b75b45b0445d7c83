"""Products with a packed matrix, which stays packed in the device's memory.

Many rows are a tiled matmul, which unpacks as it fills shared memory. One row is limited by memory, so each
thread unpacks whole groups in registers, and neighbouring threads read neighbouring words of a panel.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tilewright.ir.choose import Choices
from tilewright.ir.expr import itemsize
from tilewright.ir.index import known
from tilewright.ir.stage import Role, Stage, Tensor
from tilewright.schedule import Schedule
from tilewright.spaces.gpu import machine
from tilewright.spaces.gpu.contraction import GpuContractionSpace
from tilewright.spaces.gpu.machine import usual_steps
from tilewright.spaces.space import Space, stages_by_role
from tilewright.target import Gpu

_UNPACKING = 6  # instructions for each weight
_SHORTEST_GROUP = 16


def packed_space(s: Schedule, gpu: Gpu) -> Space:
    stages = stages_by_role(s.plan)
    matrix = s.plan.nests[stages[Role.UNPACKED]].stage.reads
    for tensor in (x for x in matrix if x in s.plan.kernel.constants):
        s.set_layout(tensor, s.plan.layout(tensor))  # as it is, so that all its readers share one copy
    s.compute_inline(stages[Role.UNPACKED])
    stage = stages[Role.PACKED_PRODUCTS]
    return GpuContractionSpace.of(s, gpu, stage) or GpuPackedSpace(s, gpu, stage, max(matrix, key=_rank))


def _rank(tensor: Tensor) -> int:
    return tensor.rank


@dataclass(frozen=True)
class GpuPackedSpace:
    s: Schedule
    gpu: Gpu
    stage: str
    codes: Tensor

    name = "packed"

    def points(self) -> Iterator[Choices]:
        """A block has `columns` results of one row, and a `team` of threads shares the groups of each."""
        gpu, (_, groups, _, panel) = self.gpu, map(known, self.codes.shape)
        for columns in dict.fromkeys(min(n * panel, gpu.max_threads, gpu.max_block[0]) for n in (1, 2, 4)):
            most = min(gpu.max_threads // columns, 512 // columns, gpu.max_block[1], groups)
            for team in dict.fromkeys(
                math.ceil(groups / math.ceil(groups / min(2**n, most))) for n in range(6)
            ):
                yield {"columns": columns, "team": team}

    def cycles(self, choices: Choices) -> float:
        gpu, columns, team = self.gpu, int(choices["columns"]), int(choices["team"])
        *rows, count = map(usual_steps, self._stage.axes)
        blocks = math.ceil(math.prod(rows) * math.ceil(count / columns) / gpu.units)  # of one unit
        turns, threads = math.ceil(known(self.codes.shape[1]) / team), math.ceil(columns * team / 32) * 32
        waves = math.ceil(blocks / max(machine.resident_blocks(gpu, threads, 0, 64), 1))
        work = turns * self._group * _UNPACKING + 20 * math.log2(team)
        nbytes = math.prod(map(known, self.codes.shape)) * itemsize(self.codes.dtype)
        return machine.LAUNCH + machine.slowest(
            waves * (turns * machine.LATENCY + work),
            blocks * threads * work / gpu.fma_per_cycle,
            nbytes / gpu.units / gpu.memory_bytes_per_cycle,
        )

    def apply(self, choices: Choices) -> None:
        s, stage = self.s, self.stage
        *rows, column, k = s.loops(stage)
        panels, x = s.split(stage, column, int(choices["columns"]))
        s.bind(stage, s.fuse(stage, *rows, panels), "block.x")
        s.bind(stage, x, "thread.x")
        groups, inside = s.split(stage, k, self._group, tail="mask")
        turns, y = s.split(stage, groups, int(choices["team"]))
        s.reorder(stage, y, turns)
        s.bind(stage, y, "thread.y")
        words, lane = s.split(stage, inside, 4)
        s.unroll(stage, words)
        s.vectorize(stage, lane)

    @cached_property
    def _stage(self) -> Stage:
        return self.s.plan.nests[self.stage].stage

    @cached_property
    def _group(self) -> int:
        depth, groups = known(self._stage.reduce_axes[0].size), known(self.codes.shape[1])
        return _SHORTEST_GROUP * math.ceil(depth / (groups * _SHORTEST_GROUP))
