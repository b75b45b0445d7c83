"""The space for every other kernel: elementwise work, data movement, stencils and row reductions.

Loops follow the order in which the result is stored, with vectors along whatever is contiguous. Stages
that agree on their leading axes, as in softmax and the norms, are computed a row at a time.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewright.ir.choose import Choices
from tilewright.ir.expr import TRUE, Load
from tilewright.ir.index import Atom, Compound, Index, Size, Var, index
from tilewright.ir.layout import Layout
from tilewright.ir.stage import is_inside, loads_in, shared_axes
from tilewright.schedule import Schedule
from tilewright.spaces.machine import LANES, estimate
from tilewright.spaces.space import is_empty, is_packable, tensor_of
from tilewright.target import Cpu

_WORTH_SHARING = 16384  # steps, below which a parallel loop costs more than it saves
_MOST_TAPS = 25  # of a window that is unrolled whole
_ROW_LANES = 4 * LANES  # accumulators along a long row, to hide the latency of adding
_BAND = 4  # rows of an image of symbolic height, so that each thread gets whole bands
_MOST_PHASES, _LONG_FORMULA = 4, 32
_NARROWEST = 4  # lanes that are still quicker than a gather
_PART = 4096  # terms of one running float32 sum, once a sum is long enough to be done in parts
_LONG = 2**16  # stands for a symbolic extent in estimates
_LONGEST_RUN = 512  # steps of a symbolic loop in one item, each tested even if it is past the end
_RUN = 1024  # elements of a long contiguous axis that make one item of parallel work


@dataclass(frozen=True)
class GeneralSpace:
    s: Schedule
    cpu: Cpu

    name = "general"

    def points(self) -> Iterator[Choices]:
        """`tile` results of a stencil are summed at once. With `bands`, threads share an image by rows."""
        last = self.s.stages()[-1]
        banded = self._image_rows(last) is not None and self.cpu.threads > 1
        for tile in self.tiles(last):
            for bands in (1, 0) if banded else (0,):
                yield {"tile": tile, "bands": bands}

    def cycles(self, choices: Choices) -> float:
        """Two cycles for each vector, with just enough added to rank the points."""
        rank = self.tiles(self.s.stages()[-1]).index(int(choices["tile"]))
        cycles = self._typical_steps(self.s.plan.nests) / LANES * 2 / self.cpu.threads
        return cycles * (1 + 0.02 * rank + (0 if choices["bands"] else 0.03))

    def tiles(self, stage: str) -> list[int]:
        """How many results of a stencil may be summed at once, best first."""
        nest = self.s.plan.nests[stage]
        if not nest.stage.reduction or self._row_axis(stage) is not None:
            return [1]
        across = next((n for n in map(most_steps, nest.stage.axes[::-1]) if n > 1), 1)
        tallest = max(1, min(across, 8, self.cpu.vector_registers * self.cpu.vector_bytes // (8 * LANES)))
        return sorted(range(tallest, tallest // 3, -1), key=lambda n: math.ceil(across / n) * (n + 1))

    def apply(self, choices: Choices) -> None:
        s, (*inner, last) = self.s, self.s.plan.nests
        shared = 0 if self._in_blocks(last) and block_inner_stages(s) else self._shared_axes(inner, last)
        if not shared:
            for name in inner:
                self.schedule_alone(name)
            self.schedule_alone(last, int(choices["tile"]), bool(choices["bands"]))
            return
        for name in (*inner, last):
            self.arrange(name, shared, 1)
        rows = s.fuse(last, *s.plan.nests[last].order[:shared])
        rows = self._share(last, rows, list(s.plan.nests))
        for name in reversed(inner):
            s.compute_at(name, last, rows)

    def schedule_alone(self, stage: str, tile: int = 1, bands: bool = False) -> None:
        """Schedule one stage at the root."""
        s, band = self.s, self._image_rows(stage) if bands else None
        self._reduce_in_parts(stage)
        outer = self.arrange(stage, 0, tile)
        if band in outer[:-1] and band is not None:
            # The convolutions on either side share by pixels, so this keeps each row with its core.
            height = s.plan.nests[stage].axes[band].size
            rows = math.ceil(estimate(height) / self.cpu.threads)
            first, rest = s.split(stage, band, rows if isinstance(height, int) else min(rows, _BAND))
            outer = [rest if loop == band else loop for loop in outer]
            outer.insert(min(1, outer.index(rest)), first)
            s.reorder(stage, *outer)
        # Leave the innermost loops serial while the others give enough work: fused digits cost divisions.
        extents, few = s.plan.nests[stage].extents(), estimate if self._in_blocks(stage) else _few
        while len(outer) > 1 and math.prod(few(extents[x]) for x in outer[:-1]) >= 8 * self.cpu.threads:
            outer.pop()
        if outer:
            self._share(stage, s.fuse(stage, *outer) if len(outer) > 1 else outer[0], [stage])

    def _reduce_in_parts(self, stage: str) -> None:
        """Split-K: give a long reduction a stage of partial results, where threads or accuracy need one."""
        s, nest, parts = self.s, self.s.plan.nests[stage], 4 * self.cpu.threads
        reduction, terms = nest.stage.reduction, math.prod(map(most_steps, nest.stage.reduce_axes))
        if not (reduction and reduction.axes) or is_empty(s):
            return
        reduced, is_sum = nest.order[len(nest.stage.axes) :], reduction.reducer.only_adds
        is_sum = is_sum and reduction.terms[0].dtype == "float32"
        if symbolic := [x for x in reduced[:-1] if isinstance(nest.axes[x].size, Index)]:
            if is_sum and not self._row_axis(stage):  # an image of any size, a row at a time
                self.schedule_alone(s.rfactor(stage, symbolic[0]))
            return
        if isinstance(nest.axes[reduced[-1]].size, Index):
            return
        name = max(reduced, key=lambda x: most_steps(nest.axes[x]))
        length = most_steps(nest.axes[name])
        if self._row_axis(stage):  # there may be too few results for the threads
            few = math.prod(map(most_steps, nest.stage.axes)) < self.cpu.threads
            wanted = few and self._steps(stage) >= 16 * _WORTH_SHARING and length >= parts
            step = math.ceil(length / parts / _RUN) * _RUN if length >= parts * _RUN else length // parts
        else:  # one running sum over a large image loses its small terms
            wanted = is_sum and terms > 4 * _PART
            step = math.ceil(length * _PART / terms)
        if wanted:
            self.schedule_alone(s.rfactor(stage, s.split(stage, name, step)[0]))

    def arrange(self, stage: str, shared: int, tile: int) -> list[str]:
        """Order and vectorise the loops after the first `shared`. Returns the serial spatial ones."""
        s, nest = self.s, self.s.plan.nests[stage]
        output = nest.stage.outputs[0]
        names, layout = nest.order[: output.rank], s.plan.layout(output)
        reduced = nest.order[output.rank :]
        if (row := self._row_axis(stage)) is not None:
            is_long = most_steps(nest.axes[row]) >= _ROW_LANES and not self._reads_in_blocks(stage, row)
            steps, lane = s.split(stage, row, _ROW_LANES if is_long else LANES, tail="peel")
            s.reorder(stage, *(x for x in reduced if x != row), steps, lane)
            s.vectorize(stage, lane)
            return names
        axis = contiguous_axis(layout, output.shape)
        if axis is None or axis < shared:
            return names
        if strided := self._arrange_strided(stage, axis, shared):
            return strided
        lay_out_constants(s, nest.stage.axes[axis], nest.stage.loads)
        along = nest.stage.axes[axis]
        # A window's loads have masks anyway, and a second copy of each would be much code.
        is_window = bool(reduced) and any(is_inside(read) is not TRUE for read in nest.stage.loads)
        is_masked = len(layout.steps(axis)) > 1 or (is_window and isinstance(along.size, Index))
        steps, lane = s.split(stage, names[axis], LANES, tail="mask" if is_masked else "peel")
        order = list(dict.fromkeys(steps if a == axis else names[a] for a, _ in layout.digits))
        long = most_steps(along) > 4 * _RUN and (
            isinstance(along.size, int) or not (is_window or self._reads_stage(stage))
        )
        if order[-1] == steps and long and not shared:
            order[-1:] = s.split(stage, steps, _RUN // LANES)
        unrolled = []
        extents = s.plan.nests[stage].extents()
        if reduced and tile > 1 and (across := [x for x in order if extents[x].range[1] > 1]):
            position = order.index(across[-1])
            order[position], inner = s.split(stage, across[-1], tile, tail="shift")
            unrolled.append(inner)
        if not reduced and (width := self._aligned_lanes(stage, along)) < LANES:
            part, lane = s.split(stage, lane, width, tail="mask")
            unrolled.append(part)
        s.reorder(stage, *order, *reduced, *unrolled, lane)
        unroll_taps(s, stage, reduced, _MOST_TAPS)
        for loop in unrolled:
            s.unroll(stage, loop)
        s.vectorize(stage, lane)
        return order

    def _arrange_strided(self, stage: str, axis: int, shared: int) -> list[str] | None:
        """Let a vector take every few results, and scatter them, where its work then outweighs that.

        One case is long formulas over a short last axis, such as a complex number's. The other is sums that
        read at a fraction of the result's pace, as transposed windows do, and would gather each term.
        """
        s, nest = self.s, self.s.plan.nests[stage]
        axes, layout = nest.stage.axes, s.plan.layout(nest.stage.outputs[0])
        if layout != Layout.plain(len(axes)) or axis != len(axes) - 1:
            return None
        (*outer, last), reduced = nest.order[: len(axes)], nest.order[len(axes) :]
        if reduced:
            paces = {
                atom.parts[1].constant or 0
                for read in loads_in(nest.stage.formulas)
                for at in read.indices[-1:]
                for atom in at.terms
                if isinstance(atom, Compound)
                and atom.kind == "div"
                and atom.parts[0].terms.get(axes[axis]) == 1
            }
            if len(paces) != 1 or not 1 < (pace := paces.pop()) <= _MOST_PHASES:
                return None
            along, phase = s.split(stage, last, pace)
        elif axis > shared and most_steps(axes[axis]) <= _MOST_PHASES < most_steps(axes[axis - 1]):
            if nest.stage.epilogue_length < _LONG_FORMULA:
                return None
            (*outer, along), phase = outer, last
        else:
            return None
        steps, lane = s.split(stage, along, LANES, tail="mask")
        s.reorder(stage, *outer, steps, phase, *reduced, lane)
        s.unroll(stage, phase)
        s.vectorize(stage, lane)
        return [*outer, steps]

    def _aligned_lanes(self, stage: str, along: Var) -> int:
        """A narrower vector, if that keeps each load inside one block of channels, as in a concatenation."""
        plan, width = self.s.plan, LANES
        for read in plan.nests[stage].stage.loads:
            for axis, at in enumerate(read.indices):
                if at - at.offset is along and len(plan.layout(tensor_of(read)).steps(axis)) > 1:
                    width = math.gcd(width, at.offset)
        return width if width >= _NARROWEST else LANES

    def _row_axis(self, stage: str) -> str | None:
        """The reduction axis to put in the lanes: one along which only the main input is contiguous."""
        plan, nest = self.s.plan, self.s.plan.nests[stage]
        if not (reads := list(loads_in(nest.stage.reduction.terms if nest.stage.reduction else ()))):
            return None
        read = max(reads, key=lambda x: (x.array not in plan.kernel.constants, len(x.free)))
        axis = contiguous_axis(plan.layout(tensor_of(read)), read.array.shape)
        steps = {} if axis is None else read.indices[axis].terms
        if any(
            var in atom.free and abs(scale) < _RUN for atom, scale in steps.items() for var in nest.stage.axes
        ):
            return None
        return next(
            (name for name, var in nest.axes.items() if steps.get(var) == 1 or _wraps(var, steps)), None
        )

    def _reads_in_blocks(self, stage: str, axis: str) -> bool:
        """Whether an axis runs through blocks, where a vector of several blocks would be a gather."""
        plan, nest = self.s.plan, self.s.plan.nests[stage]
        return any(
            _wraps(nest.axes[axis], at.terms)
            or (nest.axes[axis] in at.free and len(plan.layout(tensor_of(read)).steps(d)) > 1)
            for read in nest.stage.loads
            for d, at in enumerate(read.indices)
        )

    def _image_rows(self, stage: str) -> str | None:
        """The outermost axis inside a block of channels, if the result is stored in such blocks."""
        nest = self.s.plan.nests[stage]
        digits = self.s.plan.layout(nest.stage.outputs[0]).digits
        after = [digits[p + 1][0] for p, (_, step) in enumerate(digits[:-2]) if step > 1]
        return list(nest.axes)[after[0]] if after else None

    def _in_blocks(self, stage: str) -> bool:
        """Whether the result is an image that is stored in blocks of channels."""
        return self._image_rows(stage) is not None

    def _shared_axes(self, inner: Sequence[str], last: str) -> int:
        """How many leading axes all the stages have in common, short of the last stage's contiguous one."""
        plan = self.s.plan
        if not inner or any(map(plan.is_output, inner)):
            return 0
        made = {tensor for name in inner for tensor in plan.nests[name].stage.outputs}
        output = plan.nests[last].stage.outputs[0]
        layout = plan.layout(output)
        in_order = next((p for p, digit in enumerate(layout.digits) if digit != (p, 1)), output.rank)
        stages = [nest.stage for nest in plan.nests.values()]
        counts = [shared_axes(x, stage.axes) for stage in stages for x in stage.loads if x.array in made]
        shared = min(in_order, contiguous_axis(layout, output.shape) or 0, *counts)
        return shared if math.prod(map(most_steps, plan.nests[last].stage.axes[:shared])) > 1 else 0

    def _share(self, stage: str, loop: str, stages: Sequence[str]) -> str:
        """Share a loop that runs all of `stages`, if that pays. Returns the loop that takes its steps."""
        if sum(map(self._steps, stages)) < _WORTH_SHARING:
            return loop
        shared, extent = loop, self.s.plan.nests[stage].extents()[loop]
        run = min(_WORTH_SHARING // 2 * estimate(extent) // self._typical_steps(stages), _LONGEST_RUN)
        if extent.terms and run > 1 and (len(stages) > 1 or not self._reads_stage(stage)):
            # So little work is one item, for one thread. A power of two divides the usual sizes evenly.
            shared, loop = self.s.split(stage, loop, 1 << run.bit_length() - 1)
        self.s.parallel(stage, shared)
        return loop

    def _reads_stage(self, stage: str) -> bool:
        """A stage that it reads has room even for the steps that a split skips, which may be most of them."""
        plan = self.s.plan
        return any(read.array not in plan.kernel.inputs for read in plan.nests[stage].stage.loads)

    def _typical_steps(self, stages: Iterable[str]) -> int:
        nests = [self.s.plan.nests[name] for name in stages]
        return max(sum(math.prod(estimate(axis.size) for axis in x.axes.values()) for x in nests), 1)

    def _steps(self, stage: str) -> float:
        return math.prod(map(most_steps, self.s.plan.nests[stage].axes.values()))


def contiguous_axis(layout: Layout, shape: Sequence[Size]) -> int | None:
    """The axis whose neighbouring elements are nearest in memory, if there is more than one element."""
    return next((axis for axis, step in layout.digits[::-1] if step == 1 and shape[axis] != 1), None)


def in_vectors(rank: int, axis: int) -> Layout:
    """Row-major, but with a vector of one axis innermost."""
    digits = Layout.plain(rank).digits
    return Layout((*digits[:axis], (axis, LANES), *digits[axis + 1 :], (axis, 1)))


def block_inner_stages(s: Schedule) -> bool:
    """Store the images between blocked ones in blocks of channels too. Says whether there were any."""
    *inner, last = (nest.stage for nest in s.plan.nests.values())
    found = False
    for stage in inner:
        (tensor, *others), plan = stage.outputs, s.plan
        is_own = not (others or stage.procedure or tensor in plan.kernel.outputs or tensor in plan.layouts)
        is_image = tensor.rank == len(last.axes) and any(n != 1 for n in tensor.shape[2:])
        if is_own and is_image and any(len(plan.layout(x).digits) > x.rank for x in stage.reads):
            s.set_layout(tensor, in_vectors(tensor.rank, 1))
            found = True
    return found


def lay_out_constants(s: Schedule, lane: Var, reads: Iterable[Load]) -> None:
    """Lay out the constants among `reads` so that a vector along `lane` is one load, which needs no mask."""
    for read in reads:
        tensor = tensor_of(read)
        if tensor in s.plan.kernel.constants and tensor not in s.plan.layouts and lane in read.indices:
            axis = read.indices.index(lane)
            is_ragged = tensor.shape[axis] % LANES != 0 and is_packable(s.plan, read)
            if math.prod(tensor.shape[axis + 1 :]) != 1 or is_ragged:
                s.set_layout(tensor, in_vectors(tensor.rank, axis))


def unroll_taps(s: Schedule, stage: str, taps: Sequence[str], most: int) -> None:
    """Unroll as many of a window's last axes as take `most` steps in all."""
    steps = [most_steps(s.plan.nests[stage].axes[tap]) for tap in taps]
    for position, tap in enumerate(taps):
        if math.prod(steps[position:]) <= most:
            s.unroll(stage, tap)


def _wraps(var: Var, terms: Mapping[Atom, int]) -> bool:
    """Whether an index follows the variable in runs of whole vectors, as when a view merges heads."""
    return any(
        isinstance(atom, Compound)
        and (atom.kind, atom.parts[0], scale) == ("mod", var, 1)
        and (atom.parts[1].constant or 1) % LANES == 0
        for atom, scale in terms.items()
    )


def _few(extent: Index) -> float:
    """As few steps as a loop is likely to take."""
    return max(estimate(extent) // 16, 1) if extent.terms else extent.offset


def most_steps(axis: Var) -> int:
    """At least 1, so that an empty axis does not hide the others in a product."""
    most = index(axis.size).range[1]
    return _LONG if math.isinf(most) else max(int(most), 1)
