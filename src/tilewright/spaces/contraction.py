"""Matmul and direct convolution: a register tile of rows by vectors, swept along the reduction.

One operand, the wide one, is read as vectors along the columns. The narrow one is broadcast. Work is
shared as (block of rows, panel of columns), and the wide operand is packed in the order that it is read.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.ir.choose import Choices
from tilewright.ir.expr import Load, Op, itemsize
from tilewright.ir.index import Compound, Index, Var, known
from tilewright.ir.layout import Layout
from tilewright.ir.node import Expr, walk
from tilewright.ir.stage import Tensor, contraction_operands, factors, loads_in
from tilewright.schedule import Schedule
from tilewright.spaces import machine
from tilewright.spaces.contraction_cost import Problem
from tilewright.spaces.general import contiguous_axis, is_empty
from tilewright.spaces.machine import LANES, estimate
from tilewright.spaces.space import Candidate, heaviest_stage
from tilewright.target import Cpu
from tilewright.target.instructions import INSTRUCTIONS, suits, usable_instructions

_UNROLL = 4  # steps of the reduction
_DEPTHS = (128, 256, 512)  # steps of the reduction in one pass, when it is blocked


@dataclass(frozen=True)
class ContractionSpace:
    s: Schedule
    cpu: Cpu
    stage: str
    narrow: Load
    wide: Load
    batch: list[str]
    rows: list[str]
    column: str
    group: int  # neighbouring columns that read the same elements of the narrow operand

    name = "contraction"

    @staticmethod
    def match(s: Schedule, cpu: Cpu) -> ContractionSpace | None:
        found = ContractionSpace.of(s, cpu, heaviest_stage(s))
        return found and found.with_better_columns()

    @staticmethod
    def of(s: Schedule, cpu: Cpu, stage: str) -> ContractionSpace | None:
        nest = s.plan.nests[stage]
        operands, output = contraction_operands(nest.stage), nest.stage.outputs[0]
        column = contiguous_axis(s.plan.layout(output), output.shape)
        if not operands or column is None or is_empty(s) or not nest.stage.reduce_axes:
            return None
        names, j = list(nest.axes), nest.stage.axes[column]
        for narrow, wide in (operands, operands[::-1]):
            group = group_size(narrow, j)
            if j in wide.free and (j not in narrow.free or group % 4 == 0):
                others = [name for name in names[: output.rank] if nest.axes[name] is not j]
                batch = [name for name in others if nest.axes[name] in wide.free]
                rows = [name for name in others if name not in batch]
                space = ContractionSpace(s, cpu, stage, narrow, wide, batch, rows, names[column], group)
                # For a single row, transposing an operand would cost more than all the products.
                several = space._size(rows) > 1 or space._is_symbolic(rows)
                return space if several or space._is_constant or space._is_contiguous else None
        return None

    def with_better_columns(self) -> ContractionSpace:
        """The rows of a row-major image make poor vectors when a window slides along them.

        The result then goes by way of a copy in blocks of channels, and those are the vectors.
        """
        s, nest = self.s, self.s.plan.nests[self.stage]
        j = nest.axes[self.column]
        slides = j not in self.narrow.free and any(
            j in at.terms and (at.terms[j] != 1 or not at.free.isdisjoint(nest.stage.reduce_axes))
            for at in self.wide.indices
        )
        channels = [
            name
            for name in self.rows
            if nest.axes[name] in self.narrow.indices and self._size([name]) >= LANES
        ]
        if not (slides and channels) or nest.stage.outputs[0] in s.plan.layouts:
            return self
        axis, stage = list(nest.axes).index(channels[-1]), s.cache_write(self.stage, "global")
        digits = Layout.plain(len(nest.stage.axes)).digits
        s.set_layout(
            stage, Layout((*digits[:axis], (axis, LANES), *digits[axis + 1 :], (axis, 1)), skew=(axis, LANES))
        )
        blocked = ContractionSpace.of(s, self.cpu, stage)
        assert blocked
        return blocked

    @cached_property
    def lanes(self) -> int:
        if self._instruction:
            return INSTRUCTIONS[self._instruction].lanes
        return LANES if self.group == self._size([self.column]) else math.gcd(self.group, LANES)

    def candidates(self) -> Iterator[Candidate]:
        p, vectors = self._problem, math.ceil(self.group / self.lanes)
        taps = self._size(self._reduced[1:])
        depths = [0, *(d for d in _DEPTHS if 2 * d <= p.steps and d // taps >= LANES and p.rows > 14)]
        packs = [0] if self._is_constant else [1, 0] if self._is_contiguous else [1]
        counts = machine.row_counts(p.rows, self._is_symbolic(self.rows))
        problems = {replace(p, rows=rows): weight for rows, weight in counts.items()}
        stage = self.s.plan.nests[self.stage].stage
        vector_bytes = self.lanes * itemsize(factors(stage)[0].dtype)
        for tile in machine.tiles(self.cpu, max(counts), vectors, vector_bytes, self._issues):
            if self.group < p.columns and vectors % tile.vectors:
                continue
            blocks = machine.block_sizes(math.ceil(max(counts) / tile.rows), self.cpu.threads)
            for block, depth, pack in itertools.product(blocks, depths, packs):
                choices = {"vectors": tile.vectors, "rows": tile.rows, "block": block}
                cycles = sum(x.cycles(tile, block, depth, pack) * weight for x, weight in problems.items())
                yield Candidate(choices | {"depth": depth, "pack": pack}, cycles)

    def apply(self, choices: Choices) -> None:
        s, stage = self.s, self.stage
        vectors, height, block, depth, pack = (
            int(choices[n]) for n in ("vectors", "rows", "block", "depth", "pack")
        )
        reduced, panel_width = self._reduced, vectors * self.lanes
        layout = self._packed_layout(panel_width)
        s.reorder(stage, *self.batch, *self.rows, self.column)
        panels, panel = s.split(stage, self.column, panel_width, tail="peel")
        vector, lane = s.split(stage, panel, self.lanes, tail="mask")
        blocks, tiles, row = [], [], []
        if self.rows:
            flat = s.fuse(stage, *self.rows) if len(self.rows) > 1 else self.rows[0]
            all_tiles, inner = s.split(stage, flat, height, tail="peel")
            outer, tile = s.split(stage, all_tiles, block)
            blocks, tiles, row = [outer], [tile], [inner]
        passes, sweep, dot = self._split_reduction(reduced, depth)
        s.reorder(stage, *blocks, panels, *passes, *tiles, *sweep, *row, vector, *dot, lane)
        work = s.fuse(stage, *self.batch, *blocks, panels)
        s.parallel(stage, work)
        for loop in (sweep[-1], *row, vector):
            s.unroll(stage, loop)
        s.vectorize(stage, lane)
        if self._instruction:
            s.tensorize(stage, dot[0], self._instruction)

        source = s.plan.names[self._tensor(self.wide)]
        if self._is_constant and layout:
            s.set_layout(source, layout)
            if self._size(self.rows) > height:
                s.prefetch(stage, source, at=sweep[-2], span=(work, *passes)[-1])
        elif pack and layout:
            self._pack(source, (work, *passes)[-1])

    def apply_by_lines(self, vectors: int, height: int) -> None:
        """For a stage that will be placed under another: no threads, and tiles along the last of its rows."""
        s, stage, (*lines, across) = self.s, self.stage, self.rows
        layout, reduced = self._packed_layout(vectors * self.lanes), self._reduced
        panels, panel = s.split(stage, self.column, vectors * self.lanes, tail="mask")
        vector, lane = s.split(stage, panel, self.lanes, tail="mask")
        tiles, row = s.split(stage, across, height, tail="peel")
        _, sweep, _ = self._split_reduction(reduced, 0)
        s.reorder(stage, *self.batch, panels, *lines, tiles, *sweep, row, vector, lane)
        for loop in (sweep[-1], row, vector):
            s.unroll(stage, loop)
        s.vectorize(stage, lane)
        if self._is_constant and layout:
            s.set_layout(s.plan.names[self._tensor(self.wide)], layout)

    def _split_reduction(self, reduced: list[str], depth: int) -> tuple[list[str], list[str], list[str]]:
        """The loops of the passes, of one sweep, and of the instruction. The sweep's last is short."""
        s, stage, (first, *taps) = self.s, self.stage, reduced
        passes, dot = [], []
        if depth:
            channels = depth * self._terms // self._size(taps) // LANES * LANES
            outer, first = s.split(stage, first, channels, tail="peel")
            passes.append(outer)
        sweep = [first, *taps]
        if self._in_blocks:
            outer, inner = s.split(stage, first, LANES, tail="peel")
            sweep = [outer, *taps, inner]
        if self._instruction:
            sweep[-1], terms = s.split(stage, sweep[-1], self._terms, tail="peel")
            dot.append(terms)
        # Unrolled steps along a window share their inputs, and holding those would spill the sums.
        # So would LLVM's regrouping of integer additions, where they are instructions of their own.
        unroll = 1 if (taps and not self._in_blocks) or self._issues > 1 else _UNROLL
        return passes, [*sweep[:-1], *s.split(stage, sweep[-1], unroll, tail="peel")], dot

    def _packed_layout(self, panel_width: int) -> Layout | None:
        """The wide operand in the order of the loops, if each of its indices follows one of them."""
        axes = self.s.plan.nests[self.stage].axes
        first, *taps = self._reduced

        def dimensions(*names: str) -> list[int]:
            return [d for name in names for d, at in enumerate(self.wide.indices) if axes[name] in at.free]

        if len(columns := dimensions(self.column)) != 1:
            return None
        deep = [d for d in dimensions(first) if d not in columns][-1:]
        middle = [d for d in dict.fromkeys(dimensions(*taps)) if d not in (*columns, *deep)]
        outer = [(d, 1) for d in range(len(self.wide.indices)) if d not in (*columns, *deep, *middle)]
        swept = [(d, self._terms) for d in deep] + [(d, 1) for d in middle]
        if self._in_blocks and deep and middle:
            several = self._size([first]) > LANES or not self._instruction
            swept = [*[(deep[0], LANES)] * several, *swept[1:], swept[0]]
        terms = [(d, 1) for d in deep if self._instruction]
        return Layout((*outer, (columns[0], panel_width), *swept, (columns[0], 1), *terms))

    def _pack(self, source: str, place: str) -> None:
        """Copy one panel of the wide operand into scratch, with its columns side by side."""
        s, j = self.s, self.s.plan.nests[self.stage].axes[self.column]
        order = sorted(range(len(self.wide.indices)), key=lambda d: j in self.wide.indices[d].free)
        copy = s.cache_read(self.stage, source)
        s.set_layout(copy, Layout(tuple((d, 1) for d in order)))
        loops = [s.plan.nests[copy].order[d] for d in order]
        s.reorder(copy, *loops)
        s.vectorize(copy, s.split(copy, loops[-1], LANES, tail="pad")[1])
        if self.narrow.array is not self.wide.array:  # if it is, both operands now read the one whole copy
            s.compute_at(copy, self.stage, place)

    @cached_property
    def _problem(self) -> Problem:
        batch, rows, columns, terms = map(self._size, (self.batch, self.rows, [self.column], self._reduced))
        stage = self.s.plan.nests[self.stage].stage
        inputs = min(math.prod(map(estimate, self.narrow.array.shape)) / batch, rows * terms)
        return Problem(
            self.cpu,
            batch,
            rows,
            columns,
            steps=math.ceil(terms / self._terms),
            lanes=self.lanes,
            size=itemsize(self.wide.dtype) * self._terms,
            row_bytes=inputs / rows * itemsize(self.narrow.dtype),
            result_size=itemsize(stage.outputs[0].dtype),
            epilogue=1 + sum(isinstance(x, Op) for x in walk(stage.values)),
            constant=self._is_constant,
            contiguous=self._is_contiguous,
            pitches=(self._pitch(self.narrow, self.rows), self._pitch(self.wide, self._reduced)),
        )

    def _pitch(self, read: Load, names: list[str]) -> int:
        """The bytes between what an operand reads at neighbouring steps of the last of these loops."""
        if not names:
            return 0
        tensor, var = self._tensor(read), self.s.plan.nests[self.stage].axes[names[-1]]
        layout = self.s.plan.layout(tensor)
        digits = zip(layout.position(read.indices), layout.strides(tensor.shape))
        return itemsize(read.dtype) * sum(at.terms.get(var, 0) * estimate(stride) for at, stride in digits)

    def _size(self, names: list[str]) -> int:
        axes = self.s.plan.nests[self.stage].axes
        return math.prod(estimate(axes[name].size) for name in names)

    def _is_symbolic(self, names: list[str]) -> bool:
        return any(isinstance(self.s.plan.nests[self.stage].axes[name].size, Index) for name in names)

    @cached_property
    def _instruction(self) -> str | None:
        """The dot product to sum with. It needs weights that are packed for it, and whole operands."""
        if not self._is_constant or self._is_symbolic([self.column, *self._reduced]):
            return None
        for name, dot in usable_instructions(self.cpu).items():
            whole = self.group % dot.lanes == 0 or self.group == self._size([self.column]) > dot.lanes
            deep = self._size(self._reduced[:1]) >= dot.depth
            if whole and deep and suits(dot, self.s.plan.nests[self.stage].stage, self.s.plan.kernel):
                return name
        return None

    @property
    def _issues(self) -> int:
        return INSTRUCTIONS[self._instruction].issues if self._instruction else 1

    @property
    def _terms(self) -> int:
        """Of the sum, in one instruction."""
        return INSTRUCTIONS[self._instruction].depth if self._instruction else 1

    @cached_property
    def _reduced(self) -> list[str]:
        nest = self.s.plan.nests[self.stage]
        return [name for name, axis in nest.axes.items() if axis in nest.stage.reduce_axes]

    @cached_property
    def _is_constant(self) -> bool:
        reads = [
            x for nest in self.s.plan.nests.values() for x in nest.stage.loads if x.array is self.wide.array
        ]
        return self.wide.array in self.s.plan.kernel.constants and len(reads) == 1

    @cached_property
    def _is_contiguous(self) -> bool:
        """Whether neighbouring columns of the wide operand already lie side by side."""
        tensor, j = self._tensor(self.wide), self.s.plan.nests[self.stage].axes[self.column]
        axis = contiguous_axis(self.s.plan.layout(tensor), tensor.shape)
        moved = [at for at in self.wide.indices if j in at.free]
        return axis is not None and moved == [self.wide.indices[axis]] and moved[0].terms.get(j) == 1

    @cached_property
    def _in_blocks(self) -> bool:
        """Whether the narrow operand is read in blocks along the first reduction axis."""
        if self._instruction and self._reduced[1:]:
            return True
        k = self.s.plan.nests[self.stage].axes[self._reduced[0]]
        layout = self.s.plan.layout(self._tensor(self.narrow))
        return any(
            k in at.free and (len(layout.steps(d)) > 1 or k not in at.terms)
            for d, at in enumerate(self.narrow.indices)
        )

    @staticmethod
    def _tensor(read: Load) -> Tensor:
        assert isinstance(read.array, Tensor)
        return read.array


def group_size(narrow: Expr, column: Var) -> int:
    """How many neighbouring columns read the same elements of an operand."""
    if column not in narrow.free:
        return estimate(column.size)
    uses = {
        atom for read in loads_in([narrow]) for at in read.indices for atom in at.terms if column in atom.free
    }
    match list(uses):
        case [Compound(kind="div", parts=(value, divisor))] if value is column and not divisor.terms:
            return known(divisor)
    return 1
