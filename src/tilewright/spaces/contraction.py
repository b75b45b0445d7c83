"""Matmul and direct convolution: a register tile of rows by vectors, swept along the reduction.

One operand, the wide one, is read as vectors along the columns. The narrow one is broadcast. Work is
shared as (block of rows, panel of columns), and the wide operand is packed in the order that it is read.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tilewright.ir.choose import Choices
from tilewright.ir.expr import Load, Op, itemsize
from tilewright.ir.index import Compound, Var, known
from tilewright.ir.layout import Layout
from tilewright.ir.node import Expr, walk
from tilewright.ir.stage import Tensor, contraction_operands, loads_in
from tilewright.schedule import Schedule
from tilewright.spaces import machine
from tilewright.spaces.general import contiguous_axis, is_static
from tilewright.spaces.machine import LANES, Tile
from tilewright.spaces.space import Candidate
from tilewright.target import Cpu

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

    @staticmethod
    def match(s: Schedule, cpu: Cpu, stage: str) -> ContractionSpace | None:
        nest = s.plan.nests[stage]
        operands, output = contraction_operands(nest.stage), nest.stage.outputs[0]
        column = contiguous_axis(s.plan.layout(output), output.shape)
        if not operands or column is None or not is_static(s) or not nest.stage.reduce_axes:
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
                return space if space._size(rows) > 1 or space._is_constant or space._is_contiguous else None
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
        blocked = ContractionSpace.match(s, self.cpu, stage)
        assert blocked
        return blocked

    @cached_property
    def lanes(self) -> int:
        return LANES if self.group == self._size([self.column]) else math.gcd(self.group, LANES)

    def candidates(self) -> Iterator[Candidate]:
        rows, columns = self._size(self.rows), self._size([self.column])
        vectors = math.ceil(self.group / self.lanes)
        taps = self._size(self._reduced[1:])
        depths = [
            0,
            *(d for d in _DEPTHS if 2 * d <= self._size(self._reduced) and d // taps >= LANES and rows > 14),
        ]
        packs = [0] if self._is_constant else [1, 0] if self._is_contiguous else [1]
        for tile in machine.tiles(self.cpu, rows, vectors, self.lanes * itemsize(self.wide.dtype)):
            if self.group < columns and vectors % tile.vectors:
                continue
            for block in machine.block_sizes(math.ceil(rows / tile.rows), self.cpu.threads):
                for depth in depths:
                    for pack in packs:
                        choices = {"vectors": tile.vectors, "rows": tile.rows, "block": block}
                        choices |= {"depth": depth, "pack": pack}
                        yield Candidate(choices, self._cycles(tile, block, depth, pack))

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
        passes, sweep = self._split_reduction(reduced, depth)
        s.reorder(stage, *blocks, panels, *passes, *tiles, *sweep, *row, vector, lane)
        work = s.fuse(stage, *self.batch, *blocks, panels)
        s.parallel(stage, work)
        for loop in (sweep[-1], *row, vector):
            s.unroll(stage, loop)
        s.vectorize(stage, lane)

        source = s.plan.names[self._tensor(self.wide)]
        if self._is_constant and layout:
            s.set_layout(source, layout)
            if self._size(self.rows) > height:
                s.prefetch(stage, source, at=sweep[-2], span=(work, *passes)[-1])
        elif pack and layout:
            self._pack(source, (work, *passes)[-1])

    def _split_reduction(self, reduced: list[str], depth: int) -> tuple[list[str], list[str]]:
        """(the loops of the passes, those of one sweep). The last of the sweep is short, to be unrolled."""
        s, stage, (first, *taps) = self.s, self.stage, reduced
        passes = []
        if depth:
            outer, first = s.split(stage, first, depth // self._size(taps) // LANES * LANES, tail="peel")
            passes.append(outer)
        sweep = [first, *taps]
        if self._in_blocks:
            outer, inner = s.split(stage, first, LANES, tail="peel")
            sweep = [outer, *taps, inner]
        # Unrolled steps along a window share their inputs, and holding those would spill the sums.
        unroll = 1 if taps and not self._in_blocks else _UNROLL
        return passes, [*sweep[:-1], *s.split(stage, sweep[-1], unroll, tail="peel")]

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
        swept = [(d, 1) for d in (*deep, *middle)]
        if self._in_blocks and deep and middle:
            swept = [(deep[0], LANES), *swept[1:], swept[0]]
        return Layout((*outer, (columns[0], panel_width), *swept, (columns[0], 1)))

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

    def _cycles(self, tile: Tile, block: int, depth: int, pack: int) -> float:
        cpu, size = self.cpu, itemsize(self.wide.dtype)
        batch, rows, columns, steps = self._extents
        blocks = math.ceil(rows / (block * tile.rows))
        panel_width = tile.vectors * self.lanes
        panels, passes = math.ceil(columns / panel_width), math.ceil(steps / depth) if depth else 1
        ending = (self._epilogue + 3 * (passes - 1)) / cpu.fma_per_cycle
        compute = batch * (
            tile.cycles(rows, math.ceil(columns / self.lanes), steps, ending) + blocks * panels * 60
        )

        weights, panel = steps * panels * panel_width * size, steps / passes * panel_width * size
        inputs = min(math.prod(map(known, self.narrow.array.shape)) / batch, rows * steps) * size
        # Each tile rereads the panel, each panel the block of inputs, and each block all the weights.
        from_l2 = machine.spilled(panel, cpu.l1) * weights * math.ceil(rows / tile.rows) + inputs * panels
        from_l3 = machine.spilled(2 * panel, cpu.l2) * weights * math.ceil(rows / tile.rows)
        from_l3 += machine.spilled(inputs / blocks + 2 * panel, cpu.l2) * inputs * panels
        again = (
            max(machine.spilled(weights + 2 * inputs / blocks, cpu.l2) * blocks, min(blocks, cpu.threads)) - 1
        )
        cold = weights * (1 + again * machine.spilled(2 * weights, cpu.l3)) * self._is_constant
        from_l3 += again * weights + inputs + rows * columns * size
        if pack:
            compute += batch * blocks * weights / size * (0.15 if self._is_contiguous else 2.5)
        elif not self._is_constant and rows > tile.rows:
            compute *= 1 + 0.5 * machine.crowding(steps // passes, self._pitches[1])
        compute *= 1 + 0.5 * machine.crowding(tile.rows, self._pitches[0])
        memory = batch * (cold / machine.MEMORY_RATE + from_l3 / machine.L3_RATE)
        total = machine.overlapped(compute + 0.1 * batch * from_l2 / machine.L2_RATE, memory)
        return machine.shared_time(total, batch * blocks * panels, cpu.threads)

    def _pitch(self, read: Load, names: list[str]) -> int:
        """The bytes between what an operand reads at neighbouring steps of the last of these loops."""
        if not names:
            return 0
        tensor, var = self._tensor(read), self.s.plan.nests[self.stage].axes[names[-1]]
        layout = self.s.plan.layout(tensor)
        digits = zip(layout.position(read.indices), layout.strides(tensor.shape))
        return itemsize(read.dtype) * sum(at.terms.get(var, 0) * known(stride) for at, stride in digits)

    @cached_property
    def _pitches(self) -> tuple[int, int]:
        """Of the narrow operand's rows, and of the wide one's."""
        return self._pitch(self.narrow, self.rows), self._pitch(self.wide, self._reduced)

    def _size(self, names: list[str]) -> int:
        axes = self.s.plan.nests[self.stage].axes
        return math.prod(known(axes[name].size) for name in names)

    @cached_property
    def _extents(self) -> list[int]:
        return [self._size(names) for names in (self.batch, self.rows, [self.column], self._reduced)]

    @cached_property
    def _reduced(self) -> list[str]:
        nest = self.s.plan.nests[self.stage]
        return [name for name, axis in nest.axes.items() if axis in nest.stage.reduce_axes]

    @cached_property
    def _epilogue(self) -> int:
        return 1 + sum(isinstance(x, Op) for x in walk(self.s.plan.nests[self.stage].stage.values))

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
        """Whether the narrow operand is stored in blocks along the first reduction axis."""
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
        return known(column.size)
    uses = {
        atom for read in loads_in([narrow]) for at in read.indices for atom in at.terms if column in atom.free
    }
    match list(uses):
        case [Compound(kind="div", parts=(value, divisor))] if value is column:
            return known(divisor)
    return 1
