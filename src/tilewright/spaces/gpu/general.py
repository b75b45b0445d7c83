"""The space for every other kernel: elementwise work, data movement, stencils and reductions.

A thread takes one vector of results, in the order that they are stored. Where that leaves the device idle,
a team of threads shares each reduction. Stages that agree on their rows, as in softmax and the norms, are
one launch in which a team takes a row.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.ir.choose import Choices
from tilewright.ir.expr import Load, itemsize
from tilewright.ir.index import Var
from tilewright.ir.stage import loads_in, shared_axes
from tilewright.lower.gpu.vectors import WIDEST
from tilewright.schedule import Schedule
from tilewright.spaces.general import unroll_taps
from tilewright.spaces.gpu import machine
from tilewright.spaces.gpu.machine import pack_innermost, run_along, stride_along, usual_steps
from tilewright.spaces.space import apply_best
from tilewright.target import Gpu

_MOST_UNROLLED = 16  # steps of one thread
_LONG = 32768  # terms of a reduction, from which blocks share it too if its results are few


@dataclass(frozen=True)
class GpuGeneralSpace:
    s: Schedule
    gpu: Gpu
    only: str | None = None  # the one stage to schedule, if not all
    is_partial: bool = False  # whether that is the partial results of a split-K, which is not split again

    name = "general"

    def points(self) -> Iterator[Choices]:
        """A block has `threads`, a `team` of them shares a reduction, and each takes `lanes` at once."""
        gpu, (stage, along, terms) = self.gpu, self._main
        reduction = self.s.plan.nests[stage].stage.reduction
        totals = sum(itemsize(x.dtype) for x in reduction.totals) if reduction else 0
        largest = min(gpu.max_threads, *gpu.max_block[:2])
        most_lanes = self._row_lanes if along else self._lanes
        widths = [lanes for lanes in (8, 4, 2, 1) if most_lanes(stage, lanes) == lanes]
        for threads in dict.fromkeys(min(n, 2 ** int(math.log2(largest))) for n in (256, 128, 512)):
            for lanes in widths:
                for team in (2**n for n in range(threads.bit_length())):
                    if team == 1 or (team < 2 * terms and threads * lanes * totals <= gpu.shared_bytes):
                        yield {"threads": threads, "team": team, "lanes": lanes}

    def cycles(self, choices: Choices) -> float:
        gpu, (stage, along, terms) = self.gpu, self._main
        threads, team, lanes = (int(choices[name]) for name in ("threads", "team", "lanes"))
        work = self._steps(stage)
        steps = math.ceil(terms / team / (lanes if along else 1))
        workers = work / max(terms, 1) * team / (1 if along else lanes)
        blocks = math.ceil(workers / threads)
        waves = max(1, workers / gpu.units / gpu.unit_threads)
        side_by_side = (team if along else threads // team) * lanes
        traffic = work * 4 * max(1, 16 / side_by_side) * (1 + 0.5 / lanes)
        merging = 30 * math.log2(team)
        if team > (gpu.warp if along else 1):  # beyond a warp's shuffles, it takes shared memory
            merging += 100
        waiting = waves * (machine.LATENCY * math.ceil(steps / 8) + 10 * steps * lanes + merging)
        moving = traffic / min(gpu.units, blocks or 1) / gpu.cache_bytes_per_cycle / 2
        return machine.LAUNCH + machine.slowest(waiting, moving) + abs(threads - 256) / 32

    def apply(self, choices: Choices) -> None:
        s, (*inner, last) = self.s, self.s.plan.nests
        threads, team, lanes = (int(choices[name]) for name in ("threads", "team", "lanes"))
        if not (shared := self._shared_axes()):
            self._schedule(self._main[0], threads, team, lanes)
            return
        axes = s.plan.nests[last].order[: len(s.plan.nests[last].stage.axes)]
        rest = [name for name in self._stored_order(last) if name not in axes[:shared]]
        s.reorder(last, *axes[:shared], *rest)
        row = self._spread(last, axes[:shared], threads // team, "thread.y")
        self._share(last, rest, team, self._lanes(last, lanes), "thread.x")
        for name in reversed(inner):
            s.compute_at(name, last, row)
            if s.plan.nests[name].stage.reduce_axes:
                self._share_row(name, team, lanes)

    @cached_property
    def _main(self) -> tuple[str, str | None, int]:
        """The stage that the choices are for, the axis that a team would lie along, and its terms."""
        nests = self.s.plan.nests
        rows = [name for name, nest in nests.items() if nest.stage.reduction and self._shared_axes()]
        stage = self.only or max(rows or reversed(list(nests)), key=self._steps)
        return stage, self._row_axis(stage), math.prod(map(usual_steps, nests[stage].stage.reduce_axes))

    def _schedule(self, stage: str, threads: int, team: int, lanes: int) -> None:
        s = self.s
        if self._reduce_in_parts(stage):
            team = 1
        nest, order = s.plan.nests[stage], self._stored_order(stage)
        reduced = [loop for loop in nest.order if nest.reduces(loop)]
        s.reorder(stage, *order)
        if self._row_axis(stage):
            if order:
                self._spread(stage, order, threads // team, "thread.y")
            self._share_row(stage, team, lanes)
            return
        if order:
            self._pack_constants(stage, nest.axes[order[-1]])
            order[-1], lane = s.split(stage, order[-1], self._lanes(stage, lanes))
            s.reorder(stage, *reduced, lane)
            s.vectorize(stage, lane)
            self._spread(stage, order, threads // team, "thread.x")
        if reduced and team > 1:
            self._share(stage, reduced, team, 0, "thread.y")
        else:
            unroll_taps(s, stage, reduced, 2 * _MOST_UNROLLED)

    def _spread(self, stage: str, loops: Sequence[str], threads: int, axis: str) -> str:
        """Share some adjacent loops among blocks of so many threads. Returns the threads' loop."""
        s = self.s
        blocks, thread = s.split(stage, s.fuse(stage, *loops), threads)
        count, most = s.plan.nests[stage].extents()[blocks].range[1], self.gpu.most_blocks([1024] * 3)[0]
        s.bind(stage, s.split(stage, blocks, most)[1] if most < count < math.inf else blocks, "block.x")
        s.bind(stage, thread, axis)
        return thread

    def _share(self, stage: str, loops: Sequence[str], team: int, lanes: int, axis: str) -> None:
        """A team takes turns at some adjacent loops, and with `lanes` each thread takes a vector."""
        s, (*outer, last) = self.s, loops
        if lanes:
            last, lane = s.split(stage, last, lanes)
        turns, thread = s.split(stage, s.fuse(stage, *outer, last), team, tail="mask")
        s.reorder(stage, thread, turns)
        s.bind(stage, thread, axis)
        if s.plan.nests[stage].extents()[turns].range[1] > _MOST_UNROLLED:
            turns = s.split(stage, turns, _MOST_UNROLLED // 2, tail="mask")[1]
        s.unroll(stage, turns)
        if lanes:
            s.vectorize(stage, lane)

    def _share_row(self, stage: str, team: int, lanes: int) -> None:
        nest, along = self.s.plan.nests[stage], self._row_axis(stage)
        reduced = sorted((x for x in nest.order if nest.reduces(x)), key=lambda name: name == along)
        lanes = self._row_lanes(stage, lanes) if along else 1
        if along:
            self._pack_constants(stage, nest.axes[along])
        self.s.reorder(stage, *reduced)
        self._share(stage, reduced, team, lanes, "thread.x")

    def _reduce_in_parts(self, stage: str) -> bool:
        """Split-K: give a long reduction with few results a launch of partial results."""
        s, nest = self.s, self.s.plan.nests[stage]
        terms = math.prod(map(usual_steps, nest.stage.reduce_axes))
        parts = min(int(8 * self.gpu.units * terms / max(self._steps(stage), 1)), terms * 8 // _LONG)
        if terms < _LONG or parts < 4 or s.plan.kernel.sizes or self.is_partial:
            return False
        name = max((x for x in nest.axes if nest.reduces(x)), key=lambda x: usual_steps(nest.axes[x]))
        step = math.ceil(usual_steps(nest.axes[name]) / parts)
        partial = s.rfactor(stage, s.split(stage, name, step if step < 64 else step // 64 * 64)[0])
        apply_best(replace(self, only=partial, is_partial=True))
        return True

    def _stored_order(self, stage: str) -> list[str]:
        """The spatial loops, with the one along which the result is contiguous last."""
        nest = self.s.plan.nests[stage]
        names = list(nest.axes)[: len(nest.stage.axes)]
        if nest.stored_at is None:
            names = [
                names[axis] for axis, step in self.s.plan.layout(nest.stage.outputs[0]).digits if step == 1
            ]
        return sorted(names, key=lambda name: nest.axes[name].size != 1)

    def _lanes(self, stage: str, most: int) -> int:
        nest, order = self.s.plan.nests[stage], self._stored_order(stage)
        length = nest.axes[order[-1]].size if order else 1
        widest = min(most, WIDEST // max(itemsize(nest.stage.outputs[0].dtype), 2))
        return math.gcd(widest, length) if isinstance(length, int) and length else 1

    def _main_load(self, stage: str) -> Load | None:
        reduction = self.s.plan.nests[stage].stage.reduction
        reads = loads_in(reduction.terms if reduction else ())
        return max(
            reads,
            key=lambda x: math.prod(usual_steps(v) for v in x.free if isinstance(v, Var) and v.extent),
            default=None,
        )

    def _row_axis(self, stage: str) -> str | None:
        """The reduction axis to put a team along: one that the main input is contiguous along."""
        plan, nest, read = self.s.plan, self.s.plan.nests[stage], self._main_load(stage)
        names = [
            x for x in nest.order if x in nest.axes and nest.reduces(x) and usual_steps(nest.axes[x]) > 1
        ]
        if read is None or not names:
            return None
        if read.array in plan.kernel.constants and read.array not in plan.layouts:
            axis = nest.axes[names[-1]]  # along which the constant will be packed
            return names[-1] if axis in read.indices and usual_steps(axis) >= 64 else None
        if any(stride_along(plan, read, axis) < 4 for axis in nest.stage.axes):
            return None
        return next((name for name in names if stride_along(plan, read, nest.axes[name]) == 1), None)

    def _row_lanes(self, stage: str, most: int) -> int:
        plan, read, along = self.s.plan, self._main_load(stage), self._row_axis(stage)
        assert read and along
        axis = plan.nests[stage].axes[along]
        free = read.array in plan.kernel.constants and read.array not in plan.layouts
        run = math.gcd(8, axis.size) if free and isinstance(axis.size, int) else run_along(plan, read, axis)
        return min(most, run, WIDEST // itemsize(read.dtype))

    def _pack_constants(self, stage: str, lane: Var) -> None:
        for read in self.s.plan.nests[stage].stage.loads:
            if read.array in self.s.plan.kernel.constants and lane in read.indices and len(read.indices) > 1:
                pack_innermost(self.s, read, [lane])

    def _shared_axes(self) -> int:
        """How many leading axes make a row, if each stage but the last has one result for a row."""
        plan, inner = self.s.plan, list(self.s.plan.nests)[:-1]
        stages = [nest.stage for nest in plan.nests.values()]
        if (
            self.only
            or not any(stage.reduce_axes for stage in stages[:-1])
            or stages[-1].reduction
            or any(map(plan.is_output, inner))
        ):
            return 0
        made = {tensor for stage in stages[:-1] for tensor in stage.outputs}
        counts = [shared_axes(x, stage.axes) for stage in stages for x in stage.loads if x.array in made]
        shared = min([len(stages[-1].axes) - 1, *counts]) if counts else 0
        return shared if shared > 0 and all(a.size == 1 for x in stages[:-1] for a in x.axes[shared:]) else 0

    def _steps(self, stage: str) -> float:
        return math.prod(map(usual_steps, self.s.plan.nests[stage].axes.values()))
