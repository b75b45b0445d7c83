"""Attention by an online softmax. A block takes a tile of queries through its chunks of keys.

The queries, and a chunk's keys, scores, weights and values, are in shared memory, and the merged results stay
in registers. Where the tiles are too few to fill the device, as in decoding, blocks share the chunks, and a
second launch merges their results.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from tilewright.ir.choose import Choices
from tilewright.ir.expr import TRUE, itemsize
from tilewright.ir.index import index, known, typical
from tilewright.ir.layout import Layout
from tilewright.ir.stage import Role, Tensor, is_inside
from tilewright.lower.gpu.vectors import WIDEST
from tilewright.schedule import Schedule
from tilewright.spaces.gpu import machine
from tilewright.spaces.gpu.general import GpuGeneralSpace
from tilewright.spaces.gpu.machine import bind_threads, share_tile, stride_along
from tilewright.spaces.gpu.tilings import FMA
from tilewright.spaces.space import apply_best, stages_by_role
from tilewright.target import Gpu
from tilewright.target.instructions import MATRIX_INSTRUCTIONS

_MMA = "mma.sync"
_PARTS = (1, 2, 4, 8, 16, 32, 64)
_MOST_PARTIAL_ROWS = 96  # for each tile, if there may be any number of those
_UNROLLED = 8  # terms of a product
_LONG_CONTEXT = 4096  # keys, that a kernel for any number of them should also be good at


@dataclass(frozen=True)
class GpuAttentionSpace:
    s: Schedule
    gpu: Gpu
    stages: Mapping[Role, str]

    name = "attention"

    @staticmethod
    def match(s: Schedule, gpu: Gpu) -> GpuAttentionSpace:
        """Whatever works on the scores is inlined, however long, since stored they would be whole."""
        stages = stages_by_role(s.plan)
        while between := [x for x in s.plan.consumers(stages[Role.SCORES]) if x not in stages.values()]:
            s.compute_inline(between[0])
        for name in reversed(s.stages()):  # and so are the views of keys and values that may be skipped
            stage = s.plan.nests[name].stage
            is_operand = {stages[Role.KEYS], stages[Role.VALUES]}.issuperset(s.plan.consumers(name))
            if is_operand and not (stage.reduction or stage.procedure or s.plan.is_output(name)):
                s.compute_inline(name)
        return GpuAttentionSpace(s, gpu, stages)

    def points(self) -> Iterator[Choices]:
        """A block's threads are `across` by `down`, and `parts` blocks share the keys of a tile."""
        gpu, (*tiles, chunks, rows, _) = self.gpu, self._tensor(Role.MIXED_VALUES).shape
        shapes: dict[tuple[int, int], None] = {}
        if self._tensor(Role.WEIGHTS).dtype == "float32":
            instruction = FMA
            for threads in (min(n, gpu.max_threads) for n in (256, 128)):
                for across in (min(n, threads, gpu.max_block[0]) for n in (16, 32, 64, 128)):
                    shapes[across, min(threads // across, known(rows), gpu.max_block[1])] = None
        else:
            instruction, mma = _MMA, MATRIX_INSTRUCTIONS[_MMA]
            shapes = dict.fromkeys((mma.threads, known(rows) // mma.m * n) for n in (2, 1, 4))
        most = min(index(chunks).range[1], 8 * gpu.units / max(self._tiles, 1))
        if not all(isinstance(n, int) for n in tiles):
            most = min(most, _MOST_PARTIAL_ROWS / known(rows))
        for across, down in shapes:
            for parts in (n for n in _PARTS if n <= max(most, 1)):
                yield {"instruction": instruction, "across": across, "down": down, "parts": parts}

    def cycles(self, choices: Choices) -> float:
        gpu, (across, down, parts) = self.gpu, (int(choices[x]) for x in ("across", "down", "parts"))
        *_, chunks, rows, depth = map(typical, self._tensor(Role.MIXED_VALUES).shape)
        keys, width = map(typical, self._tensor(Role.KEYS).shape[-2:])
        threads, held = across * down, math.ceil(rows / down)
        work = (keys * (width + depth) * 2 + rows * keys * 20) / threads + 3 * keys  # steps of one thread
        for columns, terms in ((keys, width), (depth, keys)):
            each = math.ceil(columns / across)
            work += terms * (held * each + held + each) / (1 if choices["instruction"] == FMA else 8)
        registers = 48 + held * (2 * math.ceil(depth / across) + 4)
        room = machine.resident_blocks(gpu, threads, 0, registers)
        blocks = math.ceil(self._tiles * parts / gpu.units)  # of one unit
        waiting = (2 * machine.LATENCY + 2 * work) * math.ceil(blocks / max(min(room, 4), 1))
        step = machine.slowest(waiting, blocks * work * max(threads, 32) / gpu.fma_per_cycle)
        counts = [chunks]
        if not isinstance(self._tensor(Role.KEYS).shape[-3], int):
            counts.append(_LONG_CONTEXT // keys)
        steps = sum(math.ceil(n / parts) for n in counts) / len(counts)
        merging = machine.streamed(gpu, 24 * parts * self._tiles * rows * depth) if parts > 1 else 0
        return machine.LAUNCH + steps * step * (1 if room else 4) + merging

    def apply(self, choices: Choices) -> None:
        s, stages, out = self.s, dict(self.stages), self.stages[Role.ONLINE_SOFTMAX]
        threads, parts = (int(choices["across"]), int(choices["down"]), 1), int(choices["parts"])
        if parts > 1:  # each takes every so many chunks, so the grid does not grow with the keys
            whole, out = out, s.rfactor(out, s.split(out, s.loops(out)[-1], parts)[1])
            apply_best(GpuGeneralSpace(s, self.gpu, whole, is_partial=True))
        if self._masks_in_registers:
            s.compute_inline(stages[Role.SCORES])
            stages[Role.SCORES] = stages.pop(Role.MASKED_SCORES)
        block, chunk = self._merge(out, threads)
        for role, name in reversed(list(stages.items())):
            if role is not Role.ONLINE_SOFTMAX:
                s.compute_at(name, out, block if role is Role.QUERIES else chunk)
        for role, name in stages.items():
            if role in (Role.CHUNK_PEAKS, Role.CHUNK_MASSES):
                self._one_row_each(name, threads)
            elif role is Role.MIXED_VALUES and choices["instruction"] == FMA:
                self._in_registers(name)
            elif role in (Role.SCORES, Role.MIXED_VALUES):
                self._share(name)
                (self._by_threads if choices["instruction"] == FMA else self._by_warps)(name, threads)
            elif role is not Role.ONLINE_SOFTMAX:
                self._share(name)
                self._fill(name, threads)

    def _merge(self, stage: str, threads: tuple[int, int, int]) -> tuple[str, str]:
        """Returns the loops over blocks and over chunks."""
        s, nest, mixed = self.s, self.s.plan.nests[stage], self._tensor(Role.MIXED_VALUES)
        (*outer, column, chunk), (rows, depth) = s.loops(stage), map(known, mixed.shape[-2:])
        read = next(x for x in nest.stage.loads if x.array is mixed)
        along = next((name for name in outer if nest.axes[name] in read.indices[-2].free), outer[-1])
        tiles, row = s.split(stage, along, rows, tail="mask")
        y, row = s.split(stage, row, math.ceil(rows / threads[1]), tail="mask")
        x, column = s.split(stage, column, math.ceil(depth / threads[0]), tail="mask")
        outer[outer.index(along)] = tiles
        extents = s.plan.nests[stage].extents()
        outer.sort(key=lambda loop: not extents[loop].terms)  # a block then divides only by constants
        s.reorder(stage, *outer, y, x, chunk, row, column)
        s.bind(stage, block := s.fuse(stage, *outer), "block.x")
        s.bind(stage, y, "thread.y")
        s.bind(stage, x, "thread.x")
        s.unroll(stage, row)
        s.vectorize(stage, column)
        return block, chunk

    def _share(self, stage: str) -> None:
        """Rows are an odd multiple of 16 bytes apart, if they can be, so that they meet different banks."""
        tensor = self.s.plan.tensors[stage]
        run, length = WIDEST // itemsize(tensor.dtype), known(tensor.shape[-1])
        skew = tensor.rank - 2, (math.ceil(length / run) | 1) * run - length
        self.s.set_layout(stage, Layout(Layout.plain(tensor.rank).digits, skew=skew))
        self.s.set_scope(stage, "shared")

    def _fill(self, stage: str, threads: tuple[int, int, int]) -> None:
        s, nest = self.s, self.s.plan.nests[stage]
        (row, column), read = s.loops(stage)[-2:], max(nest.stage.loads, key=lambda x: len(x.free))
        lanes = math.gcd(WIDEST // itemsize(read.dtype), known(nest.axes[column].size))
        if stride_along(s.plan, read, nest.axes[row]) == 1:  # its source is transposed
            s.reorder(stage, column, row)
            row, column, lanes = column, row, 1
        share_tile(s, stage, row, column, lanes, threads)

    def _one_row_each(self, stage: str, threads: tuple[int, int, int]) -> None:
        """Few threads work, but that takes fewer instructions than shuffles would."""
        s, (*_, row, key) = self.s, self.s.loops(stage)
        bind_threads(s, stage, s.split(stage, row, math.prod(threads))[1], threads)
        steps, lane = s.split(stage, key, 4)
        s.unroll(stage, steps)
        s.vectorize(stage, lane)
        s.set_scope(stage, "shared")

    def _by_threads(self, stage: str, threads: tuple[int, int, int]) -> None:
        s, (*_, row, column, k) = self.s, self.s.loops(stage)
        (row, y), (column, x) = (s.split(stage, *pair, "mask") for pair in zip((row, column), threads[1::-1]))
        steps, term = s.split(stage, k, _UNROLLED)
        s.reorder(stage, y, x, steps, term, row, column)
        s.bind(stage, y, "thread.y")
        s.bind(stage, x, "thread.x")
        for loop in (term, row, column):
            s.unroll(stage, loop)

    def _in_registers(self, stage: str) -> None:
        """Each thread mixes the very values that it then merges."""
        s, (*_, row, column, k) = self.s, self.s.loops(stage)
        steps, term = s.split(stage, k, _UNROLLED)
        s.reorder(stage, steps, term, row, column)
        s.unroll(stage, term)
        s.unroll(stage, row)
        s.vectorize(stage, column)

    def _by_warps(self, stage: str, threads: tuple[int, int, int]) -> None:
        s, (*_, row, column, k), mma = self.s, self.s.loops(stage), MATRIX_INSTRUCTIONS[_MMA]
        rows, columns = map(known, s.plan.tensors[stage].shape[-2:])
        sharing = math.gcd(threads[1] * mma.m // rows, columns // mma.n)  # warps, that have the same rows
        each = max(n for n in range(1, mma.most_columns // mma.n + 1) if columns // mma.n // sharing % n == 0)
        fragments, column = s.split(stage, column, mma.n, "mask")  # whole, even if fewer columns are read
        down, across, row, fragments = s.tile(stage, row, fragments, mma.m, each, "mask")
        column = s.fuse(stage, fragments, column)
        s.bind(stage, s.split(stage, s.fuse(stage, down, across), threads[1])[1], "thread.y")
        steps, terms = s.split(stage, k, mma.k)
        s.reorder(stage, steps, row, column, terms)
        s.unroll(stage, steps)
        s.tensorize(stage, row, _MMA)

    @property
    def _masks_in_registers(self) -> bool:
        """Whether the masking can be the epilogue of the first product."""
        masking = self.s.plan.nests[self.stages[Role.MASKED_SCORES]].stage
        reads = [x for x in masking.loads if x.array is self._tensor(Role.SCORES)]
        return len(reads) == 1 and is_inside(reads[0]) is TRUE

    @cached_property
    def _tiles(self) -> int:
        return math.prod(map(typical, self._tensor(Role.MIXED_VALUES).shape[:-3]))

    def _tensor(self, role: Role) -> Tensor:
        return self.s.plan.tensors[self.stages[role]]
