"""`tir.Schedule`: directives given to the blocks and loops of a function."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, TypeAlias

from tilewright import ScheduleError, UnsupportedError
from tilewright.compat.tvm.draft import Draft, Place, placed_extents
from tilewright.compat.tvm.expression import from_size
from tilewright.compat.tvm.function import IRModule, PrimFunc, as_module
from tilewright.compat.tvm.gaps import absent, lacking
from tilewright.compat.tvm.native import Index, warn


@dataclass(eq=False)
class BlockRV:
    """TVM's block keeps its name when its formula moves to a cache, so `stage` can change."""

    name: str
    stage: str
    is_init: bool = False


@dataclass(frozen=True)
class LoopRV:
    place: Place
    age: int  # how many of the draft's moves it has already seen
    is_init: bool = False


Block: TypeAlias = BlockRV | str


class Schedule:
    """The keyword options set up TVM's own checks and sampling. Here every directive is always checked."""

    def __init__(
        self,
        mod: PrimFunc | IRModule,
        *,
        seed: int | None = None,
        debug_mask: object = "none",
        error_render_level: str = "detail",
        enable_check: bool = True,
    ) -> None:
        self._functions = dict(as_module(mod).functions)
        self.work_on("main" if "main" in self._functions else next(iter(self._functions)))

    def work_on(self, func_name: str) -> None:
        function = IRModule(self._functions)[func_name]
        self._draft = function.draft.copy() if function.draft else Draft(function.tensors)
        self._function = self._functions[func_name] = replace(function, draft=self._draft)
        self._blocks = {name: BlockRV(name, name) for name in self._draft.shaped.plan.nests}

    @property
    def mod(self) -> IRModule:
        return IRModule({n: replace(f, draft=f.draft and f.draft.copy()) for n, f in self._functions.items()})

    @property
    def trace(self) -> Trace:
        return Trace(self._function.by_hand() or "")

    def show(self) -> None:
        self.mod.show()

    def get_block(self, name: str, func_name: str | None = None) -> BlockRV:
        if func_name and IRModule(self._functions)[func_name] is not self._function:
            self.work_on(func_name)
        if self._function.tuned:
            raise UnsupportedError(
                "a tuned schedule is final. To adjust one, replay its trace on tw.Schedule."
            )
        if name not in self._blocks:
            raise ScheduleError(f"there is no block {name!r}. The blocks are: {', '.join(self._blocks)}.")
        return self._blocks[name]

    get_sblock = get_block

    def get_loops(self, block: Block) -> list[LoopRV]:
        """The loops around a block, with those of the stages that it is attached to."""
        found = self._block(block)
        own = [(found.stage, loop) for loop in self._loops(found.stage)]
        age = len(self._draft.moves)
        if found.is_init:
            own = [place for place in own if not self._draft.nest(found.stage).reduces(place[1])]
        around = [LoopRV(at, age) for at in self._enclosing(found.stage)]
        return around + [LoopRV(at, age, found.is_init) for at in own]

    def get_producers(self, block: Block) -> list[BlockRV]:
        stage, plan = self._block(block).stage, self._draft.shaped.plan
        return [self._of(name) for name in plan.nests if stage in plan.consumers(name)]

    def get_consumers(self, block: Block) -> list[BlockRV]:
        return [self._of(name) for name in self._draft.shaped.plan.consumers(self._block(block).stage)]

    def get(self, rand_var: BlockRV | LoopRV) -> SimpleNamespace:
        if isinstance(rand_var, BlockRV):
            return SimpleNamespace(name_hint=rand_var.name)
        stage, loop = self._place(rand_var)
        return SimpleNamespace(min=from_size(0), extent=from_size(self._extents(stage)[loop]))

    def split(
        self, loop: LoopRV, factors: Sequence[int | None], preserve_unit_iters: bool = True
    ) -> list[LoopRV]:
        stage, name = self._shapeable(loop)
        given = [int(factor) for factor in factors if factor is not None]
        if not factors or len(given) < len(factors) - 1 or min(given, default=1) < 1:
            raise ScheduleError(f"the factors {list(factors)} must be from 1 up, with at most one None.")
        if None not in factors:
            extent = self._extents(stage)[name]
            if math.prod(given) < extent.range[1]:
                raise ScheduleError(
                    f"the factors {given} do not cover {name}, of extent {extent}. Make one None."
                )
        free = list(factors).index(None) if None in factors else 0  # the loop that takes what is left
        inner, outer = list[str](), list[str]()
        after = given[free:] if None in factors else given[1:]
        for factor in reversed(after):
            name, piece = self._draft.split(stage, name, factor)
            inner.insert(0, piece)
        for factor in given[:free]:
            piece, name = self._draft.split_into(stage, name, factor)
            outer.append(piece)
        return [LoopRV((stage, piece), len(self._draft.moves)) for piece in (*outer, name, *inner)]

    def fuse(self, *loops: LoopRV, preserve_unit_iters: bool = True) -> LoopRV:
        places = [self._shapeable(loop) for loop in loops]
        if len({stage for stage, _ in places}) != 1:
            raise ScheduleError("the loops to fuse must all be around one block and no other.")
        stage = places[0][0]
        return LoopRV((stage, self._draft.fuse(stage, [name for _, name in places])), len(self._draft.moves))

    def reorder(self, *ordered_loops: LoopRV) -> None:
        places = [self._shapeable(loop) for loop in ordered_loops]
        stages = list(dict.fromkeys(stage for stage, _ in places))
        if places != sorted(places, key=lambda place: len(self._enclosing(place[0]))):
            raise ScheduleError(f"the loops of {' and '.join(stages)} cannot pass each other. Reorder first.")
        for stage in stages:
            self._draft.reorder(stage, [name for owner, name in places if owner == stage])

    def parallel(self, loop: LoopRV) -> None:
        self._mark(loop, "parallel")

    def vectorize(self, loop: LoopRV) -> None:
        self._mark(loop, "vectorize")

    def unroll(self, loop: LoopRV) -> None:
        self._mark(loop, "unroll")

    def bind(self, loop: LoopRV, thread_axis: str) -> None:
        self._draft.bind(*self._shapeable(loop), thread_axis)

    def annotate(self, block_or_loop: BlockRV | LoopRV, ann_key: str, ann_val: Any) -> None:
        if isinstance(block_or_loop, LoopRV) and ann_key.startswith("pragma_"):
            self._draft.pragma(*self._shapeable(block_or_loop), ann_key.removeprefix("pragma_"), ann_val)
        elif isinstance(block_or_loop, BlockRV) and ann_key == "double_buffer_scope":
            self._draft.double_buffer(block_or_loop.stage)
        else:
            raise UnsupportedError(
                f"the annotation {ann_key!r} is not supported. "
                "Only a loop's pragmas and a block's double_buffer_scope are."
            )

    def cache_read(self, block: Block, read_buffer_index: int | str, storage_scope: str) -> BlockRV:
        stage = self._block(block).stage
        reads = [self._draft.shaped.plan.names[tensor] for tensor in self._draft.nest(stage).stage.reads]
        if read_buffer_index not in (*reads, *range(len(reads))):
            raise ScheduleError(
                f"{stage!r} has no input {read_buffer_index!r}. It reads: {', '.join(reads)}."
            )
        tensor = read_buffer_index if isinstance(read_buffer_index, str) else reads[read_buffer_index]
        return self._named(f"{tensor}_{storage_scope}", self._draft.cache_read(stage, tensor, storage_scope))

    def cache_write(self, block: Block, write_buffer_index: int | str, storage_scope: str) -> BlockRV:
        """Returns the block that copies the cache out."""
        found = self._block(block)
        copier = found.stage
        if write_buffer_index not in (0, found.name):
            raise UnsupportedError(f"the outputs of {found.name!r} are cached together. Ask for index 0.")
        found.stage = self._draft.cache_write(copier, storage_scope)
        if copier in self._draft.places:
            self._draft.places[found.stage] = self._draft.places[copier]
        return self._named(f"{found.name}_{storage_scope}", copier)

    def set_scope(self, block: Block, buffer_index: int | str, storage_scope: str) -> None:
        self._draft.set_scope(self._block(block).stage, storage_scope)

    def storage_align(self, block: Block, buffer_index: int, axis: int, factor: int, offset: int) -> None:
        stage = self._block(block).stage
        rank = len(self._draft.nest(stage).stage.axes)
        self._draft.storage_align(stage, axis + rank if axis < 0 else axis, factor, offset)

    def rfactor(self, loop: LoopRV, factor_axis: int) -> BlockRV:
        stage, name = self._shapeable(loop)
        order = self._draft.nest(stage).order
        partial = self._draft.rfactor(stage, name, factor_axis)
        if set(order) == set(self._draft.nest(partial).order):
            self._draft.reorder(partial, order)  # TVM's partial block has the loops of the original
        return self._named(f"{self._of(stage).name}_rf", partial)

    def compute_at(self, block: Block, loop: LoopRV, preserve_unit_loops: bool = False) -> None:
        stage, before = self._block(block).stage, dict(self._draft.places)
        self._draft.compute_at(stage, *self._shapeable(loop))
        try:
            extents = self._extents(stage)
        except ScheduleError:
            self._draft.places = before
            raise
        # TVM drops the loops that a placement leaves with one step, and scripts count what remains.
        loops = {(stage, own) for own in self._draft.nest(stage).order}
        self._draft.hidden -= loops
        self._draft.hidden |= {at for at in loops if extents[at[1]].constant == 1 and not preserve_unit_loops}

    def reverse_compute_at(self, block: Block, loop: LoopRV, preserve_unit_loops: bool = False) -> None:
        stage, (producer, name) = self._block(block).stage, self._shapeable(loop)
        self._draft.reverse_compute_at(stage, producer, name)
        order, extents = self._draft.nest(stage).order, self._extents(stage)
        inner = order[order.index(name) + 1 :] if not preserve_unit_loops else []
        self._draft.hidden |= {(stage, own) for own in inner if extents[own].constant == 1}

    def compute_inline(self, block: Block) -> None:
        found = self._block(block)
        self._draft.inline_now(found.stage)
        del self._blocks[found.name]

    def reverse_compute_inline(self, block: Block) -> None:
        """The merged block is the consumer's stage under the producer's name."""
        found, producers = self._block(block), self.get_producers(block)
        if len(producers) != 1 or len(self.get_consumers(producers[0])) != 1:
            raise ScheduleError(f"{found.name!r} must have one producer, and be its only consumer.")
        stage = producers[0].stage
        is_marked = any(owner == stage for owner, _ in self._draft.marks)
        if is_marked or any(step.names[0] == stage for step in self._draft.steps):
            raise UnsupportedError(f"{stage!r} is already scheduled. Call reverse_compute_inline first.")
        self._draft.inline_now(stage)
        producers[0].stage = found.stage
        del self._blocks[found.name]

    def decompose_reduction(self, block: Block, loop: LoopRV) -> BlockRV:
        found = self._block(block)
        if not self._draft.nest(found.stage).stage.reduction:
            raise ScheduleError(f"{found.name!r} is not a reduction, so there is nothing to decompose.")
        warn(
            "decompose_reduction changes nothing: lowering always starts a reduction's accumulators outside "
            "the loops that update them."
        )
        self._blocks[f"{found.name}_update"] = found
        init = self._blocks[f"{found.name}_init"] = BlockRV(f"{found.name}_init", found.stage, is_init=True)
        return init

    def __getattr__(self, name: str) -> Any:
        advice = "tw.Schedule has tensorize and set_layout, and tw.tune takes a space of your own."
        absent("tir.Schedule", name, advice)

    def _block(self, block: Block) -> BlockRV:
        return self.get_block(block) if isinstance(block, str) else block

    def _of(self, stage: str) -> BlockRV:
        return next(block for block in self._blocks.values() if block.stage == stage)

    def _named(self, name: str, stage: str) -> BlockRV:
        self._blocks[name] = BlockRV(name, stage)
        return self._blocks[name]

    def _extents(self, stage: str) -> dict[str, Index]:
        return placed_extents(self._draft, self._function.tensors, stage)

    def _loops(self, stage: str) -> list[str]:
        return [loop for loop in self._draft.nest(stage).order if (stage, loop) not in self._draft.hidden]

    def _enclosing(self, stage: str) -> list[Place]:
        if stage not in self._draft.places:
            return []
        parent, last = self._draft.places[stage]
        order = self._draft.nest(parent).order
        outer = [loop for loop in self._loops(parent) if order.index(loop) <= order.index(last)]
        return self._enclosing(parent) + [(parent, loop) for loop in outer]

    def _place(self, loop: LoopRV) -> Place:
        place = loop.place
        for change in self._draft.moves[loop.age :]:
            place = change.get(place, place)
        return place

    def _shapeable(self, loop: LoopRV) -> Place:
        if loop.is_init:
            raise UnsupportedError(
                "a reduction's accumulators start in the loops of its update. Schedule those."
            )
        return self._place(loop)

    def _mark(self, loop: LoopRV, primitive: str) -> None:
        if loop.is_init:
            warn(f"{primitive} of an init block changes nothing: accumulators start in the update's loops.")
        else:
            self._draft.mark(*self._place(loop), primitive)


class Trace(str):
    """The native primitives that the directives became, as Python."""

    def show(self) -> None:
        print(self)

    def as_python(self) -> list[str]:
        return self.splitlines()


__getattr__ = lacking(__name__)
