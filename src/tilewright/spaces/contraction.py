"""Matmul and direct convolution: a microkernel, with the loops around it blocked for the caches.

Threads share the work as (block of rows, panel of columns). Inside that come the K blocks, if there are
several, and then the block's tiles. The vector operand is packed in the order that it is read.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.ir.choose import Choices, Option
from tilewright.ir.expr import Load, itemsize
from tilewright.ir.index import Compound, Index, Var, known, size, symbols
from tilewright.ir.layout import Layout
from tilewright.ir.node import Expr
from tilewright.ir.stage import Stage, contraction_operands, factors, loads_in
from tilewright.schedule import Schedule
from tilewright.schedule.nest import Nest, Tail
from tilewright.spaces import machine
from tilewright.spaces.contraction_cost import ContractionCost
from tilewright.spaces.general import contiguous_axis, in_vectors, lay_out_constants
from tilewright.spaces.machine import LANES, estimate
from tilewright.spaces.microkernel import DotMicrokernel, Microkernel, OuterLoops
from tilewright.spaces.space import Refinements, heaviest_stage, is_empty, is_packable, tensor_of
from tilewright.target import Cpu
from tilewright.target.instructions import usable_instructions

_K_BLOCKS = (128, 256, 512)  # steps of the microkernel
_SHORTEST_LINE = 12  # pixels; twice that if the width is a guess
_FEW_WEIGHTS = 2**16
_FEWEST_PIXELS = 32  # of an image that is tiled alone: with fewer, its last tile would be much of the work


@dataclass(frozen=True)
class ContractionSpace:
    s: Schedule
    cpu: Cpu
    stage: str
    broadcast: Load
    vector: Load
    batch: list[str]
    rows: list[str]
    column: str
    group: int  # neighbouring columns that read the same elements of the broadcast operand

    name = "contraction"

    @staticmethod
    def match(s: Schedule, cpu: Cpu) -> ContractionSpace | None:
        found = ContractionSpace.of(s, cpu, heaviest_stage(s))
        return found and found._with_better_columns()

    @staticmethod
    def of(s: Schedule, cpu: Cpu, stage: str) -> ContractionSpace | None:
        """The space of one stage, if that sums products in which one operand can be broadcast."""
        nest = s.plan.nests[stage]
        operands, output = _operands(nest.stage, cpu), nest.stage.outputs[0]
        column = contiguous_axis(s.plan.layout(output), output.shape)
        if not operands or column is None or is_empty(s) or not nest.stage.reduce_axes:
            return None
        names, j = list(nest.axes), nest.stage.axes[column]
        for broadcast, vector in (operands, operands[::-1]):
            group = group_size(broadcast, j)
            if j in vector.free and (j not in broadcast.free or group % 4 == 0):
                others = [name for name in names[: output.rank] if nest.axes[name] is not j]
                batch = [name for name in others if nest.axes[name] in vector.free]
                rows = [name for name in others if name not in batch]
                space = ContractionSpace(s, cpu, stage, broadcast, vector, batch, rows, names[column], group)
                # For a single row, transposing an operand would cost more than all the products.
                several = space._size(rows) > 1 or space._is_symbolic(rows)
                return space if several or space._is_constant or space._is_contiguous else None
        return None

    def _with_better_columns(self) -> ContractionSpace:
        """The rows of a row-major image make poor vectors when a window slides along them.

        The result then goes by way of a copy in blocks of channels, and those are the vectors.
        """
        s, nest = self.s, self._nest
        j = nest.axes[self.column]
        slides = j not in self.broadcast.free and any(
            j in at.terms and (at.terms[j] != 1 or not at.free.isdisjoint(nest.stage.reduce_axes))
            for at in self.vector.indices
        )
        channels = [
            name
            for name in self.rows
            if nest.axes[name] in self.broadcast.indices and self._size([name]) >= LANES
        ]
        if not (slides and channels) or nest.stage.outputs[0] in s.plan.layouts:
            return self
        axis, stage = list(nest.axes).index(channels[-1]), s.cache_write(self.stage, "global")
        s.set_layout(stage, replace(in_vectors(len(nest.stage.axes), axis), skew=(axis, LANES)))
        blocked = ContractionSpace.of(s, self.cpu, stage)
        assert blocked
        return blocked

    @cached_property
    def form(self) -> Microkernel:
        """The microkernel, before it is sized. A dot product needs packed weights and whole operands."""
        columns, channels = self._size([self.column]), self._size(self._reduced[:1])
        if self._is_constant and not self._is_symbolic([self.column, *self._reduced]):
            for dot in DotMicrokernel.all_for(self.s.plan, self.stage, self.cpu):
                is_whole = self.group % dot.lanes == 0 or self.group == columns > dot.lanes
                if dot.pairs_rows:
                    has_rows = self._size(self.rows) > 1 or self._is_symbolic(self.rows)
                    is_whole = has_rows and self.group == columns > dot.lanes and channels % dot.depth == 0
                if is_whole and channels >= dot.depth:
                    return dot
        lanes = LANES if self.group == columns else math.gcd(self.group, LANES)
        form = Microkernel(cpu=self.cpu, lanes=lanes, accumulator=factors(self._nest.stage)[0].dtype)
        return (
            replace(form, lanes=min(lanes, LANES // 2), unrolling=1) if self.cpu.is_compiled_again else form
        )

    def points(self) -> Iterator[Choices]:
        """The microkernel is `rows` by `vectors`, and a block of rows is `block` of its tiles.

        `depth` is the steps of a K block, or 0 for no K blocking. With `pack`, a vector operand that is not
        constant is packed as the kernel runs.
        """
        cost, vectors = self._cost, math.ceil(self.group / self.form.lanes)
        (images, rows), taps = (
            max((x.images, x.rows) for x in self._weighted_costs),
            self._size(self._reduced[1:]),
        )
        depths = [0, *(d for d in _K_BLOCKS if 2 * d <= cost.steps and d // taps >= LANES and cost.rows > 14)]
        packs = [0]
        if not self._is_constant:
            packs = [1, 0] if self._is_contiguous else [1]
        for microkernel in self.form.sizes(rows, vectors):
            if self.group < cost.columns and vectors % microkernel.vectors:
                continue
            tile = {"vectors": microkernel.vectors, "rows": microkernel.rows}
            blocks = machine.block_sizes(images * math.ceil(rows / microkernel.rows), self.cpu.threads)
            for block, depth, pack in itertools.product(blocks, depths, packs):
                yield tile | {"block": block, "depth": depth, "pack": pack}

    def refinements(self, point: Choices) -> Refinements:
        """`unroll` is the steps of the K loop in one trip, and `lanes` the width of a vector.

        With the `order` "panels", each thread takes all the rows of its panels.
        """
        (microkernel, block, depth, _), cost = self._read(point), self._cost
        has_panels = cost.columns > microkernel.tile[1]
        found: dict[str, tuple[Option, ...]] = {}
        if self._unrolls and microkernel.issues == 1:
            found["unroll"] = 2, 8, 1
        if self._prefetches(microkernel, depth):
            found["prefetch"] = (0,)
        if has_panels and cost.images * math.ceil(cost.rows / microkernel.rows) > block:
            found["order"] = ("panels",)
        if self._narrow:
            found["lanes"] = (self._narrow.lanes,)
        return found

    def cycles(self, choices: Choices) -> float:
        decided = self._read(choices)
        return sum(cost.cycles(*decided) * weight for cost, weight in self._weighted_costs.items())

    def apply(self, choices: Choices) -> None:
        s, stage = self.s, self.stage
        microkernel, block, depth, pack = self._read(choices)
        layout, source = self._packed_layout(microkernel), s.plan.names[tensor_of(self.vector)]
        s.reorder(stage, *self.batch, *self.rows, self.column)
        rows = self.rows[len(self._images) :]
        row = s.fuse(stage, *rows) if len(rows) > 1 else next(iter(rows), None)
        k_blocks, (tiles, panels, k_loops) = self._apply_microkernel(
            microkernel, row, depth, self._column_tail(microkernel)
        )
        blocks = []
        if tiles:
            tile = s.fuse(stage, *self._images, *tiles) if self._images else tiles[0]
            outer, inner = s.split(stage, tile, block)
            blocks, tiles = [outer], [inner]
        shared = [panels, *blocks] if choices.get("order") == "panels" else [*blocks, panels]
        s.reorder(stage, *shared, *k_blocks, *tiles, *k_loops)
        lay_out_constants(s, self._nest.axes[self.column], loads_in(self._nest.stage.values))
        s.parallel(stage, work := s.fuse(stage, *self.batch, *shared))

        panel = k_blocks[0] if k_blocks else work  # each step of it reads one panel of the vector operand
        if self._is_constant and layout:
            s.set_layout(source, layout)
            if self._prefetches(microkernel, depth) and choices.get("prefetch", 1):
                s.prefetch(stage, source, at=k_loops[-1], span=panel)
        elif pack and layout:
            self._pack(source, panel)

    def apply_by_lines(self, microkernel: Microkernel) -> str:
        """With no threads yet, and tiles along the last of its rows. Returns the loop of panels."""
        (*lines, across), layout = self.rows, self._packed_layout(microkernel)
        _, (tiles, panels, k_loops) = self._apply_microkernel(
            microkernel, across, 0, self._column_tail(microkernel)
        )
        self.s.reorder(self.stage, *self.batch, panels, *lines, *tiles, *k_loops)
        if self._is_constant and layout:
            self.s.set_layout(tensor_of(self.vector), layout)
        lay_out_constants(self.s, self._nest.axes[self.column], loads_in(self._nest.stage.values))
        return panels

    def line_cycles(self, microkernel: Microkernel, vectors: int) -> float:
        """Under `apply_by_lines`, for so many vectors of columns along one line."""
        across, cost = self.rows[-1:], self._cost
        estimated = microkernel.shifted_cycles if self._is_symbolic(across) else microkernel.cycles
        return estimated(self._size(across), vectors, cost.steps, cost.epilogue / self.cpu.fma_per_cycle)

    def _read(self, choices: Choices) -> tuple[Microkernel, int, int, int]:
        microkernel = self.form.sized(int(choices["rows"]), int(choices["vectors"]))
        if "lanes" in choices and self._narrow:
            microkernel = self._narrow
        if "unroll" in choices:
            microkernel = replace(microkernel, unrolling=int(choices["unroll"]))
        return microkernel, int(choices["block"]), int(choices["depth"]), int(choices["pack"])

    @cached_property
    def _narrow(self) -> Microkernel | None:
        """The best microkernel of half-width vectors, among those that whole ones cannot equal."""
        cost, half = self._cost, replace(self.form, lanes=LANES // 2)
        if self.form.depth > 1 or self.form.lanes < LANES or self.group != cost.columns:
            return None
        vectors, is_wide = math.ceil(cost.columns / half.lanes), self.form.vector_registers == 1
        sizes = [x for x in half.sizes(cost.rows, vectors) if is_wide or x.vectors % 2]
        return min(sizes, key=lambda x: x.cycles(cost.rows, vectors, cost.steps, 1))

    def _prefetches(self, microkernel: Microkernel, depth: int) -> bool:
        """Whether one panel of weights takes long enough for the next to be fetched meanwhile."""
        has_next = bool(depth or self._size([self.column]) > microkernel.tile[1] or self.batch)
        return self._is_constant and has_next and self._size(self.rows) > microkernel.rows

    @property
    def _unrolls(self) -> bool:
        """Unrolled steps along a window share their inputs, and holding those would spill the sums."""
        return self._in_blocks or not self._reduced[1:]

    def _apply_microkernel(
        self, microkernel: Microkernel, row: str | None, depth: int, column_tail: Tail
    ) -> tuple[list[str], OuterLoops]:
        """Returns the loop of K blocks, if `depth` asks for one, and the other loops around it."""
        s, stage, (channels, *taps) = self.s, self.stage, self._reduced
        k_blocks = []
        if depth:
            count = depth * microkernel.depth // self._size(taps) // LANES * LANES
            outer, channels = s.split(stage, channels, count, tail="peel")
            k_blocks.append(outer)
        reduction = [channels, *taps]
        if self._in_blocks:
            outer, inner = s.split(stage, channels, LANES, tail="peel")
            reduction = [outer, *taps, inner]
        tails: tuple[Tail, Tail] = "shift" if self._shifts else "peel", column_tail
        loops = microkernel.apply(s, stage, row, self.column, reduction, tails, self._unrolls)
        return k_blocks, loops

    def _column_tail(self, microkernel: Microkernel) -> Tail:
        """A last panel that ends in the padding of a block of channels needs no code of its own."""
        plan, nest = self.s.plan, self._nest
        columns, axis = self._size([self.column]), list(nest.axes).index(self.column)
        is_padded = plan.layout(nest.stage.outputs[0]).steps(axis)[-1] == LANES == microkernel.lanes
        fills = math.ceil(columns / LANES) % microkernel.vectors == 0 and not self._is_symbolic([self.column])
        return "mask" if is_padded and fills and self._is_constant and self.group == columns else "peel"

    def _packed_layout(self, microkernel: Microkernel) -> Layout | None:
        """The vector operand in the order of the loops, if each of its indices follows one of them."""
        axes, indices, (channels, *taps) = self._nest.axes, self.vector.indices, self._reduced

        def dimensions(*names: str) -> list[int]:
            return [d for name in names for d, at in enumerate(indices) if axes[name] in at.free]

        if len(columns := dimensions(self.column)) != 1:
            return None
        k = next((d for d in reversed(dimensions(channels)) if d not in columns), None)
        window = [d for d in dict.fromkeys(dimensions(*taps)) if d not in (*columns, k)]
        outer = [(d, 1) for d in range(len(indices)) if d not in (*columns, k, *window)]
        swept = [(d, 1) for d in window]
        if k is not None and window:
            if not self._in_blocks:  # the taps are innermost
                swept, k = [(k, 1), *swept], None
            elif self._size([channels]) > LANES or microkernel.depth == 1:
                swept.insert(0, (k, LANES))
        return microkernel.operand_layout(columns[0], k, outer, swept)

    def _pack(self, source: str, place: str) -> None:
        """Copy one panel of the vector operand into scratch, with its columns side by side."""
        s, j = self.s, self._nest.axes[self.column]
        order = sorted(range(len(self.vector.indices)), key=lambda d: j in self.vector.indices[d].free)
        copy = s.cache_read(self.stage, source)
        s.set_layout(copy, Layout(tuple((d, 1) for d in order)))
        loops = [s.plan.nests[copy].order[d] for d in order]
        s.reorder(copy, *loops)
        s.vectorize(copy, s.split(copy, loops[-1], LANES, tail="pad")[1])
        # If the operands are one tensor, both now read the copy, so it must be whole.
        if self.broadcast.array is not self.vector.array:
            s.compute_at(copy, self.stage, place)

    @cached_property
    def _cost(self) -> ContractionCost:
        batch, rows, columns, terms = map(self._size, (self.batch, self.rows, [self.column], self._reduced))
        stage = self._nest.stage
        inputs = min(math.prod(map(estimate, self.broadcast.array.shape)) / batch, rows * terms)
        images = self._size(self._images)
        return ContractionCost(
            batch,
            images,
            rows // images,
            columns,
            steps=math.ceil(terms / self.form.depth),
            size=itemsize(self.vector.dtype) * self.form.depth,
            row_bytes=inputs / rows * itemsize(self.broadcast.dtype),
            result_size=itemsize(stage.outputs[0].dtype),
            epilogue=1 + stage.epilogue_length,
            shifts=self._shifts,
            row_major=not self._pixels,
            constant=self._is_constant,
            contiguous=self._is_contiguous,
            pitches=(self._pitch(self.broadcast, self.rows), self._pitch(self.vector, self._reduced)),
        )

    @cached_property
    def _weighted_costs(self) -> dict[ContractionCost, float]:
        cost = self._cost
        if self._pixels and self._is_symbolic(self.rows) and not self._is_symbolic(self._pixels):
            if self._size(self._pixels) == 1 and self._has_few_weights:  # as in squeeze-and-excite
                return {cost: 1}
            more = (
                replace(cost, images=4 * cost.images) if self._images else replace(cost, rows=4 * cost.rows)
            )
            return {cost: 0.8, more: 0.05}
        if self._images == self.rows[:-1] and len(self._pixels) > 1 and self._is_symbolic(self._pixels):
            return {cost: 0.7, replace(cost, images=2 * cost.images, rows=2 * cost.rows): 0.3 / 4}
        counts = machine.row_counts(cost.rows, self._is_symbolic(self.rows))
        return {replace(cost, rows=rows): weight for rows, weight in counts.items()}

    @cached_property
    def _pixels(self) -> list[str]:
        """The rows that come after the columns, as an image's pixels come after its channels."""
        names = list(self._nest.axes)
        return [name for name in self.rows if names.index(name) > names.index(self.column)]

    @cached_property
    def _images(self) -> list[str]:
        """The rows that no tile crosses, so that its pixels lie at fixed distances from one pointer.

        Those are the batch and, where the input has gaps between long lines, the lines.
        """
        leading = [name for name in self.rows if name not in self._pixels]
        if len(self._pixels) > 1 and self._has_gaps:
            across = self._pixels[-1:]
            if self._size(across) >= _SHORTEST_LINE * (2 if self._is_symbolic(across) else 1):
                return self.rows[:-1]
        is_large = self._is_symbolic(self._pixels) or self._size(self._pixels) >= _FEWEST_PIXELS
        return leading if is_large and (self._is_symbolic(leading) or self._size(leading) > 1) else []

    @cached_property
    def _has_gaps(self) -> bool:
        """Whether the broadcast operand's lines are further apart than the pixels of one line reach."""
        tensor, (down, across) = tensor_of(self.broadcast), (self._nest.axes[x] for x in self._pixels[-2:])
        layout = self.s.plan.layout(tensor)
        digits = list(zip(layout.position(self.broadcast.indices), layout.strides(tensor.shape)))
        line, pixel = (sum(at.terms.get(var, 0) * stride for at, stride in digits) for var in (down, across))
        return size(line) != size(pixel * across.size) or self._size(self._reduced[1:]) > 1

    @cached_property
    def _shifts(self) -> bool:
        """Whether a last tile of unknown height moves back to be whole.

        Rows that fill no tile then read the weights one at a time, and a sequence often has so few.
        """
        is_symbolic = self._is_symbolic(self.rows[len(self._images) :])
        return is_symbolic and (bool(self._pixels) or self._has_few_weights)

    @cached_property
    def _has_few_weights(self) -> bool:
        return self._is_constant and self._size([self.column, *self._reduced]) <= _FEW_WEIGHTS

    def _pitch(self, read: Load, names: list[str]) -> int:
        """The bytes between what an operand reads at neighbouring steps of the last of these loops."""
        if not names:
            return 0
        tensor, var = tensor_of(read), self._nest.axes[names[-1]]
        layout = self.s.plan.layout(tensor)
        digits = zip(layout.position(read.indices), layout.strides(tensor.shape))
        return itemsize(read.dtype) * sum(at.terms.get(var, 0) * estimate(stride) for at, stride in digits)

    def _size(self, names: list[str]) -> int:
        return math.prod(estimate(self._nest.axes[name].size) for name in names)

    def _is_symbolic(self, names: list[str]) -> bool:
        return any(isinstance(self._nest.axes[name].size, Index) for name in names)

    @property
    def _nest(self) -> Nest:
        return self.s.plan.nests[self.stage]

    @cached_property
    def _reduced(self) -> list[str]:
        return [name for name, axis in self._nest.axes.items() if axis in self._nest.stage.reduce_axes]

    @cached_property
    def _is_constant(self) -> bool:
        """Whether the vector operand can be packed now. It cannot if a run decides which part is read."""
        return is_packable(self.s.plan, self.vector) and not symbols(*self.vector.indices)

    @cached_property
    def _is_contiguous(self) -> bool:
        """Whether neighbouring columns of the vector operand already lie side by side."""
        tensor, j = tensor_of(self.vector), self._nest.axes[self.column]
        axis = contiguous_axis(self.s.plan.layout(tensor), tensor.shape)
        moved = [at for at in self.vector.indices if j in at.free]
        return axis is not None and moved == [self.vector.indices[axis]] and moved[0].terms.get(j) == 1

    @cached_property
    def _in_blocks(self) -> bool:
        """Whether the broadcast operand is read in blocks along the first reduction axis."""
        if self.form.depth > 1 and self._reduced[1:]:
            return True
        k = self._nest.axes[self._reduced[0]]
        layout = self.s.plan.layout(tensor_of(self.broadcast))
        return any(
            k in at.free and (len(layout.steps(d)) > 1 or k not in at.terms)
            for d, at in enumerate(self.broadcast.indices)
        )


def group_size(operand: Expr, column: Var) -> int:
    """How many neighbouring columns read the same elements of an operand."""
    if column not in operand.free:
        return estimate(column.size)
    uses = {
        atom
        for read in loads_in([operand])
        for at in read.indices
        for atom in at.terms
        if column in atom.free
    }
    match list(uses):
        case [Compound(kind="div", parts=(value, divisor))] if value is column and not divisor.terms:
            return known(divisor)
    return 1


def _operands(stage: Stage, cpu: Cpu) -> tuple[Load, Load] | None:
    """The two loads whose product the stage sums, by multiply-adds or by one of the CPU's dot products."""
    if found := contraction_operands(stage):
        return found
    for dot in usable_instructions(cpu).values():
        match dot.operands(stage):
            case (Load() as a, Load() as b) if a is not b:
                return a, b
    return None
