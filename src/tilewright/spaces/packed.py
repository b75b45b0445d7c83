"""Products with a packed matrix. A tile of rows shares each vector of weights as it is unpacked.

One row alone is limited by memory, so it goes through one panel after another, and prefetches the next.
Unpacking codes to floats takes as long as several rows do, so a block of rows shares a panel in scratch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from tilewright.ir.choose import Choices
from tilewright.ir.expr import Load, itemsize
from tilewright.ir.index import Index, index, known, product
from tilewright.ir.stage import Role, Stage, loads_in
from tilewright.schedule import Schedule
from tilewright.spaces import machine
from tilewright.spaces.machine import LANES, estimate
from tilewright.spaces.space import stages_by_role, tensor_of
from tilewright.target import Cpu
from tilewright.target.instructions import byte_instruction

_TILES_IN_A_BLOCK = (8, 4, 16)  # that go through a panel while it is in the cache
_UNPACKING = 4  # instructions for each vector of floats
_MOST_INLINE = 4  # rows that unpack for themselves
_CHAINS = 8  # of multiply-adds, which hide their latency
_WORTH_SHARING = 2**15  # products


@dataclass(frozen=True)
class PackedSpace:
    s: Schedule
    cpu: Cpu
    stages: Mapping[Role, str]

    name = "packed"

    @staticmethod
    def match(s: Schedule, cpu: Cpu) -> PackedSpace:
        return PackedSpace(s, cpu, stages_by_role(s.plan))

    def points(self) -> Iterator[Choices]:
        """A tile has `rows` by `vectors` of sums, and a block has `tiles` of those."""
        registers, most = self.cpu.vector_registers, index(self._rows).range[1]
        for vectors in (1, 2, 4):
            width = vectors * self._lanes * 4 // self.cpu.vector_bytes
            if self._accumulates:  # each sum has an integer beside it, and weights come a word at a time
                each, held = 2 * width, 3 * width + 4
            else:
                each, held = width, (self._group // 4 if self._in_bytes else 2) * width + 3
            fitting = [n for n in (16, 12, 8, 6, 4, 2, 1) if n * each + held <= registers and n <= most]
            if vectors == 1 or (vectors - 1) * self._lanes < self._columns:
                for rows in fitting[:3] or ([1] if vectors == 1 else []):
                    for tiles in _TILES_IN_A_BLOCK[: 1 if most == 1 else None]:
                        yield {"rows": rows, "vectors": vectors, "tiles": tiles}

    def cycles(self, choices: Choices) -> float:
        rows, vectors, tiles = (int(choices[name]) for name in ("rows", "vectors", "tiles"))
        width, dots = vectors * self._lanes * 4 / self.cpu.vector_bytes, self._group / 4
        if self._in_bytes:  # for a group
            tile = width * (1.5 * dots + rows * (dots + 3)) + 0.5 * rows * dots / vectors
        else:
            unpacking = _UNPACKING / tiles if self._is_staged else _UNPACKING if self._has_codes else 1
            tile = self._group * max(width * (unpacking + rows) + 0.25 * rows, _CHAINS)
        tile *= known(self._codes.array.shape[1]) / self.cpu.fma_per_cycle
        panels = math.ceil(self._columns / (vectors * self._lanes))
        nbytes = estimate(product(self._codes.array.shape)) * itemsize(self._codes.dtype)

        def at(count: int) -> float:
            blocks = math.ceil(count / (rows * tiles))
            memory = nbytes / self.cpu.rates.memory + (blocks - 1) * nbytes / self.cpu.rates.l3
            work = machine.overlapped(math.ceil(count / rows) * panels * tile, memory, self.cpu.rates)
            return machine.shared_time(work * (1 + 0.001 * tiles), blocks * panels, self.cpu.threads)

        counts = machine.row_counts(estimate(self._rows), isinstance(self._rows, Index))
        return sum(at(count) * weight for count, weight in counts.items())

    def apply(self, choices: Choices) -> None:
        s, stage = self.s, self.stages[Role.PACKED_PRODUCTS]
        unpacked, tensors = self.stages.get(Role.UNPACKED), dict.fromkeys(map(tensor_of, self._weights))
        if unpacked and not self._is_staged:
            s.compute_inline(unpacked)
        *leading, column, k = s.loops(stage)
        panels, inside = s.split(stage, column, int(choices["vectors"]) * self._lanes, tail="mask")
        vector, lane = s.split(stage, inside, self._lanes, tail="mask")
        k_loops = [k] if self._in_bytes else [*s.split(stage, k, self._group, tail="peel")]
        shared, tiles, unrolled = panels, [], [vector]
        if self._rows != 1:
            row = s.fuse(stage, *leading) if len(leading) > 1 else leading[0]
            tile, row = s.split(stage, row, int(choices["rows"]), tail="shift")
            blocks, tile = s.split(stage, tile, int(choices["tiles"]))
            s.reorder(stage, blocks, panels, tile, row)
            shared, tiles, unrolled = s.fuse(stage, blocks, panels), [tile], [row, vector]
        s.reorder(stage, shared, *tiles, *k_loops, *unrolled, lane)
        for loop in (
            *unrolled,
            *(() if self._is_staged or (self._rows != 1 and not self._has_codes) else k_loops[1:]),
        ):
            s.unroll(stage, loop)
        s.vectorize(stage, lane)
        if self._rows != 1 or math.prod(self._codes.array.shape[:2]) * self._group * LANES >= _WORTH_SHARING:
            s.parallel(stage, shared)
        if unpacked and self._is_staged:
            self._unpack_at(unpacked, shared)
            return
        for tensor in tensors:
            s.prefetch(stage, tensor, k_loops[0], shared)
        for role in (Role.GROUP_STEPS, Role.GROUP_BYTES, Role.GROUP_SUMS) if self._in_bytes else ():
            if role in self.stages:
                self._along_groups(self.stages[role])

    def _unpack_at(self, stage: str, panel: str) -> None:
        s = self.s
        k, column = s.loops(stage)
        groups, inside = s.split(stage, k, self._group, tail="peel")
        vectors, lane = s.split(stage, column, self._lanes, tail="mask")
        s.reorder(stage, vectors, groups, inside, lane)
        s.unroll(stage, inside)
        s.vectorize(stage, lane)
        s.compute_at(stage, self.stages[Role.PACKED_PRODUCTS], panel)

    def _along_groups(self, stage: str) -> None:
        s = self.s
        *leading, _, inside = s.loops(stage)
        part, lane = s.split(stage, inside, LANES)
        s.unroll(stage, part)
        s.vectorize(stage, lane)
        if self._rows != 1:
            s.parallel(stage, s.fuse(stage, *leading) if len(leading) > 1 else leading[0])

    @cached_property
    def _stage(self) -> Stage:
        return self.s.plan.nests[self.stages[Role.PACKED_PRODUCTS]].stage

    @cached_property
    def _weights(self) -> list[Load]:
        if not self._in_bytes:
            return list(self.s.plan.nests[self.stages[Role.UNPACKED]].stage.loads)
        assert self._stage.reduction
        return [x for x in loads_in(self._stage.reduction.terms) if self._stage.axes[-1] in x.free]

    @property
    def _has_codes(self) -> bool:
        return self._codes.dtype == "int32"

    @property
    def _is_staged(self) -> bool:
        return self._has_codes and not self._in_bytes and index(self._rows).range[1] > _MOST_INLINE

    @cached_property
    def _codes(self) -> Load:
        return max(self._weights, key=lambda read: len(read.indices))

    @property
    def _in_bytes(self) -> bool:
        return Role.GROUP_BYTES in self.stages

    @property
    def _accumulates(self) -> bool:
        found = byte_instruction(self.cpu) if self._in_bytes else None
        return bool(found and found[1].accumulates)

    @cached_property
    def _group(self) -> int:
        if self._in_bytes:
            return known(self.s.plan.tensors[self.stages[Role.GROUP_BYTES]].shape[-1])
        depth, groups = known(self._stage.reduce_axes[0].size), known(self._codes.array.shape[1])
        return LANES * math.ceil(depth / (groups * LANES))

    @cached_property
    def _lanes(self) -> int:
        found = byte_instruction(self.cpu) if self._in_bytes else None
        return found[1].n if found else self.cpu.vector_bytes // 4

    @cached_property
    def _rows(self) -> int | Index:
        return product(axis.size for axis in self._stage.axes[:-1])

    @property
    def _columns(self) -> int:
        return known(self._stage.axes[-1].size)
