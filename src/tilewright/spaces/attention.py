"""Two contractions with work on each row between them, as in attention.

A head's keys and values are packed. Then for each block of queries, the scores are summed in a register
tile, normalised a few rows at a time, and multiplied by the values, so they never leave the cache.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from tilewright.ir.choose import Choices
from tilewright.ir.expr import Load
from tilewright.ir.index import Index
from tilewright.ir.layout import Layout
from tilewright.ir.stage import Stage, Tensor, contraction_operands
from tilewright.schedule import Plan, Schedule
from tilewright.spaces import machine
from tilewright.spaces.general import GeneralSpace, is_empty
from tilewright.spaces.machine import LANES, Tile, estimate
from tilewright.spaces.space import Candidate
from tilewright.target import Cpu

_QUERIES = (6, 8, 12, 14, 18, 24, 28, 36, 42, 48, 72, 96)  # in a block
_UNROLL = 4  # steps of a reduction
_ROW_ELEMENTS = 2048  # that are normalised together, so that short rows hide each other's latency
_ROW_CYCLES = 14.0  # for each vector of scores, at one FMA a cycle
_TRANSPOSE_CYCLES, _COPY_CYCLES = 1.5, 0.15  # to pack an element


class Product(NamedTuple):
    """A stage that sums left[..., row, k] * right[..., k, column], or the same with right transposed."""

    stage: str
    left: Load
    right: Load

    @staticmethod
    def of(name: str, stage: Stage) -> Product | None:
        operands = contraction_operands(stage)
        if not operands or len(stage.reduce_axes) != 1 or len(stage.axes) < 2 or len(stage.outputs) > 1:
            return None
        (row, column), (k,) = stage.axes[-2:], stage.reduce_axes
        for left, right in (operands, operands[::-1]):
            if (
                left.array is not right.array
                and right.dtype == "float32"
                and set(right.indices[-2:]) == {k, column}
                and all({row, column, k}.isdisjoint(at.free) for at in right.indices[:-2])
                and row in left.free
                and column not in left.free
            ):
                return Product(name, left, right)
        return None


class Attention(NamedTuple):
    first: Product
    between: list[str]
    second: Product

    @staticmethod
    def find(s: Schedule) -> Attention | None:
        plan = s.plan
        products = [x for name, nest in plan.nests.items() if (x := Product.of(name, nest.stage))]
        if len(products) != 2 or is_empty(s) or any(x.right.array in plan.kernel.constants for x in products):
            return None
        first, second = products
        made, names = set(plan.nests[first.stage].stage.outputs), [first.stage]
        for name, nest in plan.nests.items():
            if name == second.stage:
                break
            if made.intersection(nest.stage.reads):
                made.update(nest.stage.outputs)
                names.append(name)
        stages = [plan.nests[name].stage for name in names]
        rows = plan.nests[second.stage].stage.axes[-2].size
        if (
            [x for x in plan.nests[second.stage].stage.loads if x.array in made] != [second.left]
            or second.left.array not in stages[-1].outputs
            or stages[-1].reduction and len(stages) > 1
            or any(stage.procedure or rows not in [a.size for a in stage.axes[-2:]] for stage in stages)
            or any(len(stage.axes) < 2 for stage in (stages[0], stages[-1]))
            or any(plan.is_output(x) or not {*names, second.stage}.issuperset(plan.consumers(x)) for x in names)
            or plan.layout(out := plan.nests[second.stage].stage.outputs[0]) != Layout.plain(out.rank)
        ):
            return None
        return Attention(first, names[1:], second)


def copy_keys_and_values(s: Schedule) -> list[str]:
    """Give an attention the stages that pack its operands, while those still have the matmuls' own axes."""
    found = Attention.find(s)
    products = (found.first, found.second) if found else ()
    return [s.cache_read(product.stage, _name(s.plan, product.right)) for product in products]


@dataclass(frozen=True)
class AttentionSpace:
    s: Schedule
    cpu: Cpu
    found: Attention

    def candidates(self) -> Iterator[Candidate]:
        """With `shared`, all heads are packed first, so that threads can share one head by its queries."""
        rows = self._axes(self.found.second)[-2]
        counts = machine.row_counts(estimate(rows), isinstance(rows, Index))
        most = max(counts)
        for block in sorted({min(n, most) for n in _QUERIES}):
            for shared in (0, 1) if self.cpu.threads > 1 else (0,):
                cycles = sum(self._cycles(n, block, shared) * weight for n, weight in counts.items())
                yield Candidate({"queries": block, "shared": shared}, cycles)

    def apply(self, choices: Choices) -> None:
        s, (first, between, second) = self.s, self.found
        out, block, shared = second.stage, int(choices["queries"]), int(choices["shared"])
        *heads, rows, _, _ = s.plan.nests[out].order
        blocks, rows = s.split(out, rows, block)
        self._multiply(second, rows, block)
        self._multiply(first, s.plan.nests[first.stage].order[-3], block)
        if shared or not heads:
            blocks = s.fuse(out, *heads, blocks) if heads else blocks
            s.parallel(out, blocks)
            head = None
        else:
            s.parallel(out, head := s.fuse(out, *heads) if len(heads) > 1 else heads[0])
        self._normalise(blocks)
        s.compute_at(first.stage, out, blocks)
        for name in (first.stage, *between):
            if len(axes := s.plan.nests[name].stage.axes) > 1 and axes[-1].size == self._axes(first)[-1]:
                digits = Layout.plain(len(axes)).digits  # whole vectors in a row keep all rows aligned
                s.set_layout(name, Layout((*digits[:-1], (len(axes) - 1, LANES), digits[-1])))
        for product in (first, second):
            self._pack(product, block, head)
        queries = _name(s.plan, first.left)
        if queries in s.plan.nests and s.plan.consumers(queries) == [first.stage]:
            GeneralSpace(s, self.cpu).arrange(queries, 0, 1)
            if not (s.plan.is_output(queries) or s.plan.nests[queries].stage.procedure):
                s.compute_at(queries, out, blocks)

    def _multiply(self, product: Product, rows: str, block: int) -> None:
        s, stage, tile = self.s, product.stage, self._tile(product, block)
        columns, k = s.plan.nests[stage].order[-2:]
        tiles, row = s.split(stage, rows, tile.rows, tail="peel")
        panels, panel = s.split(stage, columns, tile.vectors * LANES, tail="peel")
        vector, lane = s.split(stage, panel, LANES, tail="mask")
        steps, step = s.split(stage, k, _UNROLL, tail="peel")
        s.reorder(stage, panels, tiles, steps, step, row, vector, lane)
        for loop in (step, row, vector):
            s.unroll(stage, loop)
        s.vectorize(stage, lane)

    def _normalise(self, blocks: str) -> None:
        s, (first, between, second) = self.s, self.found
        if not between:
            return
        *inner, last = between
        rows = s.plan.nests[last].order[-2]
        for name in between:
            GeneralSpace(s, self.cpu).arrange(name, 0, 1)
        runs, _ = s.split(last, rows, max(_ROW_ELEMENTS // estimate(self._axes(first)[-1]), 1))
        s.compute_at(last, second.stage, blocks)
        for name in reversed(inner):
            s.compute_at(name, last, runs)

    def _pack(self, product: Product, block: int, head: str | None) -> None:
        """Store the right operand in panels of columns, for one head at a time if there is such a loop."""
        s, copy = self.s, _name(self.s.plan, product.right)
        *heads, _, _ = order = s.plan.nests[copy].order
        column = product.right.indices.index(s.plan.nests[product.stage].stage.axes[-1])
        depth, width = 2 * len(heads) + 1 - column, self._tile(product, block).vectors * LANES
        digits = Layout.plain(len(heads)).digits
        s.set_layout(copy, Layout((*digits, (column, width), (depth, 1), (column, 1))))
        vectors, lane = s.split(copy, order[column], LANES, tail="peel")
        # Keys are transposed, so a vector's lines serve all its steps. Values are copied row by row.
        inner = (vectors, order[depth]) if product is self.found.first else (order[depth], vectors)
        s.reorder(copy, *inner, lane)
        s.vectorize(copy, lane)
        if head:
            s.compute_at(copy, self.found.second.stage, head)
        else:
            s.parallel(copy, s.fuse(copy, *heads, inner[0]) if heads else inner[0])

    def _tile(self, product: Product, block: int) -> Tile:
        depth = estimate(self.s.plan.nests[product.stage].stage.reduce_axes[0].size)
        return _best_tile(self.cpu, block, estimate(self._axes(product)[-1]), depth)

    def _axes(self, product: Product) -> list[int | Index]:
        return [axis.size for axis in self.s.plan.nests[product.stage].stage.axes]

    def _cycles(self, queries: int, block: int, shared: int) -> float:
        cpu, (first, _, second) = self.cpu, self.found
        *outer, _, width = map(estimate, self._axes(second))
        heads, keys = math.prod(outer), estimate(self._axes(first)[-1])
        depth = estimate(self.s.plan.nests[first.stage].stage.reduce_axes[0].size)
        blocks, packed = math.ceil(queries / block), 4 * keys * (depth + width)

        def one(rows: int) -> float:
            products = self._tile(first, block).cycles(rows, math.ceil(keys / LANES), depth, 2)
            products += self._tile(second, block).cycles(rows, math.ceil(width / LANES), keys, 1)
            vectors = rows * math.ceil(keys / LANES) * math.ceil(4 * LANES / cpu.vector_bytes)
            scores = 8 * rows * keys
            from_l2 = packed + 2 * scores * machine.spilled(scores, cpu.l1)
            from_l3 = (packed + 2 * scores) * machine.spilled(packed + scores, cpu.l2)
            compute = products + vectors * _ROW_CYCLES / cpu.fma_per_cycle + 0.3 * from_l2 / machine.L2_RATE
            return machine.overlapped(compute, from_l3 / machine.L3_RATE) if rows else 0

        work = heads * (queries // block * one(block) + one(queries % block))
        packing = heads * keys * (depth * _TRANSPOSE_CYCLES + width * _COPY_CYCLES)
        if not shared and outer:
            return machine.shared_time(work + packing, heads, cpu.threads)
        work += max(heads, min(heads * blocks, cpu.threads)) * 2 * packed / machine.L3_RATE
        packing = machine.shared_time(packing, heads * math.ceil(keys / LANES), cpu.threads)
        return packing + machine.REGION_CYCLES + machine.shared_time(work, heads * blocks, cpu.threads)


@cache
def _best_tile(cpu: Cpu, rows: int, columns: int, depth: int) -> Tile:
    vectors = math.ceil(columns / LANES)
    return min(machine.tiles(cpu, rows, vectors, 4 * LANES), key=lambda x: x.cycles(rows, vectors, depth, 1))


def _name(plan: Plan, read: Load) -> str:
    assert isinstance(read.array, Tensor)
    return plan.names[read.array]
