"""Two contractions with work on each row between them, as in attention.

A head's keys and values are packed. Then for each block of queries, the scores are summed by a
microkernel, normalised a few rows at a time, and multiplied by the values, so they never leave the cache.

It is found by its structure, so an attention that a user writes as a tensor expression gets it too.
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
from tilewright.ir.stage import Role, Stage, contraction_operands
from tilewright.schedule import Plan, Schedule
from tilewright.spaces import machine
from tilewright.spaces.general import GeneralSpace
from tilewright.spaces.machine import LANES, estimate
from tilewright.spaces.microkernel import Microkernel
from tilewright.spaces.space import is_empty, tensor_of
from tilewright.target import Cpu

_QUERIES = (1, 4, 6, 8, 12, 18, 20, 24, 30, 36, 48, 60, 72, 96)  # in a block
_ROW_ELEMENTS = 2048  # that are normalised together, so that short rows hide each other's latency
_ROW_CYCLES = 14.0  # for each vector of scores, at one FMA a cycle
_L2_CYCLES = 0.0107  # that are lost for each byte from L2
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
                and left.indices[-2:] == (row, k)
                and all(
                    {row, column, k}.isdisjoint(at.free) for at in (*left.indices[:-2], *right.indices[:-2])
                )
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
            or (isinstance(rows, int) and rows == 1)
            or second.left.array not in stages[-1].outputs
            or (stages[-1].reduction and len(stages) > 1)
            or any(stage.procedure or rows not in [a.size for a in stage.axes[-2:]] for stage in stages)
            or any(len(stage.axes) < 2 for stage in (stages[0], stages[-1]))
            or any(
                plan.is_output(x) or not {*names, second.stage}.issuperset(plan.consumers(x)) for x in names
            )
            or plan.layout(out := plan.nests[second.stage].stage.outputs[0]) != Layout.plain(out.rank)
        ):
            return None
        return Attention(first, names[1:], second)


def copy_operands(s: Schedule) -> None:
    """Give an attention the stages that pack its operands, while those still have the matmuls' own axes."""
    if not (found := Attention.find(s)):
        return
    first, _, second = found
    operands = (first.stage, first.left), (first.stage, first.right), (second.stage, second.right)
    for stage, read in operands:
        s.cache_read(stage, _name(s.plan, read))


@dataclass(frozen=True)
class AttentionSpace:
    s: Schedule
    cpu: Cpu
    found: Attention

    name = "attention"

    @staticmethod
    def match(s: Schedule, cpu: Cpu) -> AttentionSpace | None:
        if not any(nest.stage.role is Role.COPY for nest in s.plan.nests.values()):  # see `copy_operands`
            return None
        found = Attention.find(s)
        return AttentionSpace(s, cpu, found) if found else None

    def points(self) -> Iterator[Choices]:
        """A block has `queries`. With `shared`, all heads are packed first, so that threads can share one."""
        most = max(self._query_counts())
        for block in (n for n in _QUERIES if n < 2 * most):
            for shared in (0, 1) if self.cpu.threads > 1 else (0,):
                yield {"queries": block, "shared": shared}

    def cycles(self, choices: Choices) -> float:
        block, shared = int(choices["queries"]), int(choices["shared"])
        return sum(self._cycles(n, block, shared) * weight for n, weight in self._query_counts().items())

    def apply(self, choices: Choices) -> None:
        s, (first, between, second) = self.s, self.found
        out, block, shared = second.stage, int(choices["queries"]), int(choices["shared"])
        # The others are attached to a plain copy, so that their last tile can run whole into spare rows.
        second = second._replace(stage=s.cache_write(out, "global"))
        queries, (*heads, rows, _) = _name(s.plan, first.left), s.plan.nests[out].order
        for name in (queries, *between, out):
            GeneralSpace(s, self.cpu).arrange(name, 0, 1)
        blocks, _ = s.split(out, rows, block)
        head = None
        if shared or not heads:
            s.parallel(out, blocks := s.fuse(out, *heads, blocks))
        else:
            s.parallel(out, head := s.fuse(out, *heads))
        for product in (first, second):
            self._multiply(product, block)
            self._pad_rows(_name(s.plan, product.left))
        s.compute_at(second.stage, out, blocks)
        if between:
            self._normalise(block, blocks)
        for name in (first.stage, queries):
            s.compute_at(name, out, blocks)
        for product in (first, second):
            self._pack(product, block, head)

    def _multiply(self, product: Product, block: int) -> None:
        s, stage = self.s, product.stage
        row, column, k = s.plan.nests[stage].order[-3:]
        loops = self._microkernel(product, block).apply(s, stage, row, column, [k], tails=("pad", "peel"))
        s.reorder(stage, loops.panels, *loops.tiles, *loops.k_loops)

    def _pad_rows(self, stage: str) -> None:
        """An odd number of whole lines in a row keeps rows aligned, and out of each other's cache sets."""
        *leading, length = self.s.plan.tensors[stage].shape
        if isinstance(length, int):
            skew = len(leading) - 1, (math.ceil(length / LANES) | 1) * LANES - length
            self.s.set_layout(stage, Layout(Layout.plain(len(leading) + 1).digits, skew=skew))

    def _normalise(self, block: int, blocks: str) -> None:
        s, (first, (*inner, last), second) = self.s, self.found
        most = max(_ROW_ELEMENTS // estimate(self._axes(first)[-1]), 1)
        run = max(n for n in range(1, most + 1) if block % n == 0)
        runs, _ = s.split(last, s.plan.nests[last].order[len(s.plan.nests[last].stage.axes) - 2], run)
        s.compute_at(last, second.stage, blocks)
        for name in reversed(inner):
            s.compute_at(name, last, runs)
        self._pad_rows(first.stage)

    def _pack(self, product: Product, block: int, head: str | None) -> None:
        """Store the right operand in panels of columns, for one head at a time if there is such a loop."""
        s, copy = self.s, _name(self.s.plan, product.right)
        *heads, _, _ = order = s.plan.nests[copy].order
        column = product.right.indices.index(s.plan.nests[product.stage].stage.axes[-1])
        depth, outer = 2 * len(heads) + 1 - column, Layout.plain(len(heads)).digits
        s.set_layout(copy, self._microkernel(product, block).operand_layout(column, depth, outer))
        vectors, lane = s.split(copy, order[column], LANES, tail="peel")
        # Keys are transposed, so a vector's lines serve all its steps. Values are copied row by row.
        inner = (vectors, order[depth]) if product is self.found.first else (order[depth], vectors)
        s.reorder(copy, *inner, lane)
        s.vectorize(copy, lane)
        if head:
            s.compute_at(copy, self.found.second.stage, head)
        else:
            s.parallel(copy, s.fuse(copy, *heads, inner[0]) if heads else inner[0])

    def _microkernel(self, product: Product, block: int) -> Microkernel:
        depth = estimate(self.s.plan.nests[product.stage].stage.reduce_axes[0].size)
        return _best_microkernel(self.cpu, block, estimate(self._axes(product)[-1]), depth)

    def _query_counts(self) -> dict[int, float]:
        rows = self._axes(self.found.second)[-2]
        return machine.row_counts(estimate(rows), isinstance(rows, Index))

    def _axes(self, product: Product) -> list[int | Index]:
        return [axis.size for axis in self.s.plan.nests[product.stage].stage.axes]

    def _cycles(self, queries: int, block: int, shared: int) -> float:
        cpu, (first, _, second) = self.cpu, self.found
        *outer, _, width = map(estimate, self._axes(second))
        heads, keys = math.prod(outer), estimate(self._axes(first)[-1])
        depth = estimate(self.s.plan.nests[first.stage].stage.reduce_axes[0].size)
        blocks, packed = math.ceil(queries / block), 4 * keys * (depth + width)

        def one(rows: int) -> float:
            products = _cycles(self._microkernel(first, block), rows, keys, depth)
            products += _cycles(self._microkernel(second, block), rows, width, keys)
            vectors = rows * math.ceil(keys / LANES) * math.ceil(4 * LANES / cpu.vector_bytes)
            scores = 8 * rows * keys
            from_l2 = packed + 2 * scores * machine.spilled(scores, cpu.l1)
            from_l3 = (packed + 2 * scores) * machine.spilled(packed + scores, cpu.l2)
            compute = products + vectors * _ROW_CYCLES / cpu.fma_per_cycle + from_l2 * _L2_CYCLES
            return machine.overlapped(compute, from_l3 / cpu.rates.l3, cpu.rates) if rows else 0

        work = heads * (queries // block * one(block) + one(queries % block))
        packing = heads * keys * (depth * _TRANSPOSE_CYCLES + width * _COPY_CYCLES)
        if not shared and outer:
            return machine.shared_time(work + packing, heads, cpu.threads)
        work += max(heads, min(heads * blocks, cpu.threads)) * 2 * packed / cpu.rates.l3
        packing = machine.shared_time(packing, heads * math.ceil(keys / LANES), cpu.threads)
        return packing + machine.REGION_CYCLES + machine.shared_time(work, heads * blocks, cpu.threads)


@cache
def _best_microkernel(cpu: Cpu, rows: int, columns: int, depth: int) -> Microkernel:
    """Its height divides the rows, so only the last block has a ragged tile."""
    sizes = Microkernel(cpu=cpu).sizes(rows, math.ceil(columns / LANES))
    fitting = [x.sized(max(n for n in range(1, x.rows + 1) if rows % n == 0), x.vectors) for x in sizes]
    return min(fitting, key=lambda microkernel: _cycles(microkernel, rows, columns, depth))


def _cycles(microkernel: Microkernel, rows: int, columns: int, depth: int) -> float:
    padded = math.ceil(rows / microkernel.rows) * microkernel.rows
    return microkernel.cycles(padded, math.ceil(columns / LANES), depth, 2)


def _name(plan: Plan, read: Load) -> str:
    return plan.names[tensor_of(read)]
