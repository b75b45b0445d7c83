"""Matmul and convolution as a matrix product whose tiles go through shared memory, direct or by Winograd."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilewright.ir.choose import Choices
from tilewright.ir.expr import Load, itemsize, value_of
from tilewright.ir.index import typical
from tilewright.ir.layout import Layout
from tilewright.ir.node import Expr
from tilewright.ir.stage import Role, factors, loads_in, narrowed
from tilewright.lower.gpu.vectors import WIDEST
from tilewright.schedule import Schedule
from tilewright.spaces.contraction import group_size
from tilewright.spaces.gpu import machine
from tilewright.spaces.gpu.general import GpuGeneralSpace
from tilewright.spaces.gpu.machine import pack_innermost, run_along, share_tile, stride_along, usual_steps
from tilewright.spaces.gpu.tilings import (
    STAGING_PADDING,
    MatmulProblem,
    Operand,
    Tiling,
    tiling_cycles,
    tilings,
)
from tilewright.spaces.space import Space, apply_best, heaviest_stage, is_packable, stages_by_role
from tilewright.target import Gpu
from tilewright.target.instructions import MATRIX_INSTRUCTIONS, THREAD_DOTS, matrix_instructions, thread_dot

_FEWEST = 4  # rows or columns; with fewer, no operand is read often enough to be worth sharing
_MOST_UNROLLED = 16  # terms of a step
_TRANSFORM_THREADS = 128


@dataclass(frozen=True)
class GpuContractionSpace:
    """`left` varies with the rows and `right` with the columns, which are the result's contiguous side."""

    s: Schedule
    gpu: Gpu
    stage: str
    left: Expr
    right: Expr
    rows: list[str]
    columns: list[str]
    grouped: tuple[str, int] | None  # an axis whose groups of that many are a batch, as channels can be

    name = "contraction"

    @staticmethod
    def match(s: Schedule, gpu: Gpu) -> GpuContractionSpace | None:
        return GpuContractionSpace.of(s, gpu, heaviest_stage(s))

    @staticmethod
    def of(s: Schedule, gpu: Gpu, stage: str) -> GpuContractionSpace | None:
        nest = s.plan.nests[stage]
        pair, output = factors(nest.stage), nest.stage.outputs[0]
        if not pair or not nest.stage.reduce_axes or any(axis.size == 0 for axis in nest.axes.values()):
            return None
        if not all(any(loads_in([factor])) for factor in pair):
            return None
        names = [nest.order[axis] for axis, step in s.plan.layout(output).digits if step == 1]
        sides = [[x for x in names if nest.axes[x] in a.free - b.free] for a, b in (pair, pair[::-1])]
        grouped = None
        for name in (x for x in names if all(nest.axes[x] in factor.free for factor in pair)):
            for side, other in zip(sides, pair[::-1]):
                if not grouped and (size := group_size(other, nest.axes[name])) > 1:
                    grouped = name, size
                    side.append(name)
        moving = [x for x in names if usual_steps(nest.axes[x]) > 1 and any(x in side for side in sides)]
        if moving and moving[-1] in sides[0]:  # the result's contiguous side must be the columns
            pair, sides = pair[::-1], sides[::-1]
        (left, right), (rows, columns) = pair, (sorted(x, key=names.index) for x in sides)
        space = GpuContractionSpace(s, gpu, stage, left, right, rows, columns, grouped)
        sizes = space.problem.rows, space.problem.columns
        symbolic = [any(not isinstance(nest.axes[x].size, int) for x in side) for side in (rows, columns)]
        enough = all(n >= _FEWEST or unknown for n, unknown in zip(sizes, symbolic))
        return space if enough and tilings(space.problem, gpu) else None

    def points(self) -> Iterator[Choices]:
        """The choices are the fields of a `Tiling`."""
        return map(vars, tilings(self.problem, self.gpu))

    def cycles(self, choices: Choices) -> float:
        return tiling_cycles(_tiling(choices), self.problem, self.gpu)

    def apply(self, choices: Choices) -> None:
        s, t, p = self.s, _tiling(choices), self.problem
        left, right, product = self._restate(t)
        work, last = product, self.stage
        if t.parts > 1:  # split-K
            part = math.ceil(p.depth / t.depth / t.parts) * t.depth
            work = last = s.rfactor(product, s.split(product, "k", part)[0])
        steps, terms = s.split(work, s.loops(work)[-1], t.depth)
        inner = work
        if t.slices > 1:  # sliced-K
            slices, terms = s.split(work, terms, t.depth // t.slices)
            inner = s.rfactor(work, slices)
        elif not t.staged:
            inner = last
        if inner != product:
            s.compute_inline(product)
        if inner == self.stage:  # it has the reduction now, but not its splits
            steps, terms = s.split(inner, "k", t.depth)
        if t.parts > 1:
            apply_best(GpuGeneralSpace(s, self.gpu, self.stage))

        *batch, m, n = s.loops(last)[: len(s.plan.nests[last].stage.axes)]
        down, across, m, n = s.tile(last, m, n, t.rows, t.columns)
        s.bind(last, block := s.fuse(last, *batch, down, across), "block.x")
        if t.staged:
            lanes = WIDEST // (p.accumulator_size if t.parts > 1 else p.result_size)
            share_tile(s, last, m, n, min(lanes, t.columns), t.threads)
            s.compute_at(inner, last, block)
            rank = len(s.plan.nests[inner].stage.axes)
            s.set_layout(inner, Layout(Layout.plain(rank).digits, skew=(rank - 2, STAGING_PADDING)))
            m, n = s.loops(inner)[rank - 2 : rank]
            if t.slices > 1:
                s.bind(inner, s.loops(inner)[0], "thread.z")
        (self._by_threads if t.by_threads else self._by_instruction)(inner, m, n, steps, terms, t)
        for name, operand, own, length in ((left, p.left, 1, t.rows), (right, p.right, 2, t.columns)):
            s.compute_at(name, inner, steps)
            self._fetch(name, operand, own, length, t)

    @cached_property
    def problem(self) -> MatmulProblem:
        nest = self.s.plan.nests[self.stage]
        rows, columns, depth = (
            math.prod(map(self._extent, x)) for x in (self.rows, self.columns, self._reduced)
        )
        batch = math.prod(map(usual_steps, nest.axes.values())) // (rows * columns * depth)
        types = narrowed(self.left).dtype, narrowed(self.right).dtype
        left = self._operand(self.left, self.rows, types)
        right = self._operand(self.right, self.columns, types)
        sizes = itemsize(self.left.dtype), itemsize(nest.stage.outputs[0].dtype)
        known = all(isinstance(axis.size, int) for axis in nest.stage.reduce_axes)
        return MatmulProblem(batch, rows, columns, depth, left, right, *sizes, known, types)

    def _extent(self, name: str) -> int:
        if self.grouped and self.grouped[0] == name:
            return self.grouped[1]
        return usual_steps(self.s.plan.nests[self.stage].axes[name])

    def _main_load(self, factor: Expr) -> Load:
        return max(loads_in([factor]), key=lambda read: len(read.free))

    @cached_property
    def _reduced(self) -> list[str]:
        """In the order of the operand whose layout is not ours to choose."""
        plan, nest = self.s.plan, self.s.plan.nests[self.stage]
        fixed = min(map(self._main_load, (self.left, self.right)), key=lambda read: is_packable(plan, read))
        names = [name for name in nest.order if nest.reduces(name)]
        return sorted(names, key=lambda name: -stride_along(plan, fixed, nest.axes[name]))

    def _operand(self, factor: Expr, own: list[str], types: tuple[str, str]) -> Operand:
        plan, axes, read = self.s.plan, self.s.plan.nests[self.stage].axes, self._main_load(factor)
        value, in_words = narrowed(factor), bool(thread_dot(self.gpu, types))  # bytes must lie along the sum
        size, as_stored = itemsize(value.dtype), value is read and not value_of(read.outside)
        deep, side = ([x for x in names if self._extent(x) > 1][-1:] for names in (self._reduced, own))
        if is_packable(plan, read):
            is_deep = in_words or bool(matrix_instructions(self.gpu, types))
            run = math.gcd(WIDEST // size, *map(self._extent, deep if is_deep else side))
            return Operand(size, is_deep, run, as_stored)
        strides = [
            min((stride_along(plan, read, axes[x]) for x in names), default=math.inf)
            for names in (deep, side)
        ]
        is_deep = in_words or strides[0] <= strides[1]
        runs = [
            math.gcd(run_along(plan, read, axes[x]), self._extent(x)) for x in (deep if is_deep else side)
        ]
        return Operand(size, is_deep, min([WIDEST // itemsize(read.dtype), *runs]), as_stored)

    def _restate(self, t: Tiling) -> tuple[str, str, str]:
        s, stage, axes = self.s, self.stage, self.s.plan.nests[self.stage].axes
        rows, columns, reduced = self.rows, self.columns, self._reduced
        for factor, own, operand in (
            (self.left, rows, self.problem.left),
            (self.right, columns, self.problem.right),
        ):
            if is_packable(s.plan, read := self._main_load(factor)):
                order = [*own, *reduced] if operand.deep else [*reduced, *own]
                pack_innermost(s, read, [axes[name] for name in order])
        if self.grouped:
            inner = s.split(stage, *self.grouped)[1]
            rows, columns = ([inner if x == self.grouped[0] else x for x in side] for side in (rows, columns))
        s.reorder(stage, *rows, *columns, *reduced)
        return s.as_matmul(stage, rows, columns, (t.rows, t.columns, t.depth * t.parts))

    def _by_threads(self, stage: str, m: str, n: str, steps: str, terms: str, t: Tiling) -> None:
        """A thread's share of a side is in short runs, and its neighbours' runs lie between them."""
        s, p = self.s, self.problem
        sides = []
        for loop, operand, held, count in zip(
            (m, n), (p.left, p.right), (t.tile_rows, t.tile_columns), t.threads[1::-1]
        ):
            runs, lane = s.split(stage, loop, 1 if operand.deep else min(held, 4))
            sides.append((*s.split(stage, runs, count), lane))
        (down, y, row), (across, x, column) = sides
        word: list[str] = []
        if dot := THREAD_DOTS.get(t.instruction):
            terms, *word = s.split(stage, terms, dot.k)
        rounds, term = s.split(stage, terms, _MOST_UNROLLED)
        s.reorder(stage, y, x, steps, rounds, term, down, row, across, *word, column)
        s.bind(stage, y, "thread.y")
        s.bind(stage, x, "thread.x")
        for loop in (term, down, row, across):
            s.unroll(stage, loop)
        s.vectorize(stage, column)
        for loop in word:
            s.tensorize(stage, loop, t.instruction)

    def _by_instruction(self, stage: str, m: str, n: str, steps: str, terms: str, t: Tiling) -> None:
        s = self.s
        down, across, m, n = s.tile(stage, m, n, t.tile_rows, t.tile_columns)
        s.bind(stage, s.fuse(stage, down, across), "thread.y")
        s.reorder(stage, steps, m, n, terms)
        s.tensorize(stage, m, t.instruction)

    def _fetch(self, stage: str, operand: Operand, own: int, length: int, t: Tiling) -> None:
        """`own` is the position of the stage's rows or columns, of which a block takes `length`."""
        s, loops = self.s, self.s.loops(stage)
        outer, inner, width = (own, 3 - own, t.depth) if operand.deep else (3 - own, own, length)
        s.set_scope(stage, "shared")
        if t.by_threads:
            s.set_layout(stage, Layout(((0, 1), (outer, 1), (inner, 1)), skew=(1, t.row_padding(operand))))
        else:
            whole_rows = MATRIX_INSTRUCTIONS[t.instruction].asynchronous and not operand.deep
            row = min(
                (t.tile_rows, t.tile_columns)[own - 1] if whole_rows else width, 128 // operand.itemsize
            )
            s.set_layout(stage, Layout(((0, 1), (inner, row), (outer, 1), (inner, 1))))
            s.swizzle(stage, operand.itemsize * row)
        s.double_buffer(stage, t.copies)
        s.reorder(stage, loops[outer], loops[inner])
        share_tile(s, stage, loops[outer], loops[inner], min(operand.run, width), t.threads)


def _tiling(choices: Choices) -> Tiling:
    fields: Mapping[str, Any] = choices
    return Tiling(**fields)


@dataclass(frozen=True)
class GpuWinogradSpace:
    """Three launches: the input transform, a batch of products, and the output transform.

    A thread does both halves of a transform in registers, for one tile of one channel.
    """

    s: Schedule
    gpu: Gpu
    stages: Mapping[Role, str]
    products: Space

    name = "winograd"

    @staticmethod
    def match(s: Schedule, gpu: Gpu) -> GpuWinogradSpace | None:
        stages = stages_by_role(s.plan)
        if not (name := stages.get(Role.PRODUCTS)):
            return None
        products = GpuContractionSpace.of(s, gpu, name) or GpuGeneralSpace(s, gpu, name)
        return GpuWinogradSpace(s, gpu, stages, products)

    def points(self) -> Iterable[Choices]:
        return self.products.points()

    def cycles(self, choices: Choices) -> float:
        return self.products.cycles(choices) + self._transform_cycles

    def apply(self, choices: Choices) -> None:
        s, stages, tile = self.s, self.stages, self._shape(Role.OUTPUT_ROWS)[0]
        transformed, out = stages[Role.TRANSFORMED_INPUT], stages[Role.WINOGRAD_OUTPUT]
        self.products.apply(choices)
        down, across, *point = s.loops(transformed)
        self._one_tile_each(stages[Role.INPUT_COLUMNS], transformed, point, [down, across])
        batch, channel, y, x = s.loops(out)
        y, x, down, across = s.tile(out, y, x, tile, tile, tail="mask")
        thread = self._one_tile_each(stages[Role.OUTPUT_ROWS], out, [batch, y, x, channel], [down, across])
        if fallback := stages.get(Role.FALLBACK):  # the guard gets a launch of its own
            s.compute_inline(stages[Role.PATCH])
            t, i, j, k, *reduction = s.loops(fallback)
            s.reorder(fallback, t, k, i, *reduction, j)
            s.unroll(fallback, j)
            s.compute_at(fallback, out, thread)

    @cached_property
    def _transform_cycles(self) -> float:
        sizes = [math.prod(self._shape(role)) for role in (Role.TRANSFORMED_INPUT, Role.PRODUCTS)]
        return sum(machine.streamed(self.gpu, 8 * elements) + machine.LATENCY for elements in sizes)

    def _shape(self, role: Role) -> list[int]:
        return [typical(n) for n in self.s.plan.tensors[self.stages[role]].shape]

    def _one_tile_each(self, first: str, second: str, point: list[str], tile: list[str]) -> str:
        """Returns the threads' loop."""
        s, threads = self.s, min(_TRANSFORM_THREADS, self.gpu.max_threads, self.gpu.max_block[0])
        s.reorder(second, *point, *tile)
        block, thread = s.split(second, s.fuse(second, *point), threads)
        s.bind(second, block, "block.x")
        s.bind(second, thread, "thread.x")
        s.compute_at(first, second, thread)
        down, across, *rest = s.loops(first)
        s.reorder(first, *rest, across, down)
        for stage, loop in ((first, across), (first, down), *((second, loop) for loop in tile)):
            s.unroll(stage, loop)
        return thread
