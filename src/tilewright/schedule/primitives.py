"""The primitives that build a schedule, each recorded in a trace that prints as Python."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, SupportsIndex, TypeAlias, TypeVar, get_args

from tilewright.errors import ScheduleError
from tilewright.ir.layout import Layout
from tilewright.ir.loops import LoopKind, Scope
from tilewright.ir.stage import Kernel, Tensor
from tilewright.schedule import restaging
from tilewright.schedule.legality import problems
from tilewright.schedule.nest import Fuse, Loop, Nest, PrefetchHint, Split, Tail, fresh_name
from tilewright.schedule.plan import IllegalPlan, Plan, explained, refuse
from tilewright.target.instructions import INSTRUCTIONS, MATRIX_INSTRUCTIONS, THREAD_DOTS

P = ParamSpec("P")
R = TypeVar("R")
Name: TypeAlias = str | Tensor
THREAD_AXES = tuple(f"{level}.{axis}" for level in ("block", "thread") for axis in "xyz")
_MOST_BUFFERS = 16


def _primitive(method: Callable[Concatenate[Schedule, P], R]) -> Callable[Concatenate[Schedule, P], R]:
    """Trace the call. If it is refused, or leaves a plan that is not valid, nothing changes."""

    @functools.wraps(method)
    def traced(self: Schedule, /, *args: P.args, **keywords: P.kwargs) -> R:
        before = self.plan

        def shown(value: Any) -> str:
            if isinstance(value, Tensor):
                return repr(before.names.get(value, value.name))
            return repr(operator.index(value) if hasattr(value, "__index__") else value)

        listed = [*map(shown, args), *(f"{key}={shown(value)}" for key, value in keywords.items())]
        call = f"{method.__name__}({', '.join(listed)})"
        try:
            result = method(self, *args, **keywords)
            changed = [name for name, nest in self.plan.nests.items() if nest is not before.nests.get(name)]
            for problem in problems(self.plan, changed):
                refuse(problem)
        except IllegalPlan as refusal:
            self.plan = before
            raise explained(call, refusal, before) from None
        except BaseException:
            self.plan = before
            raise
        self._trace.append(f"s.{call}")
        return result

    return traced


class Schedule:
    """How to compute a kernel, given as a list of its placeholders and the tensors that it returns.

    A stage is referred to by its tensor or that tensor's name, and a loop by its name.
    """

    def __init__(self, tensors: Sequence[Tensor] | Kernel) -> None:
        self.plan = Plan.of(tensors if isinstance(tensors, Kernel) else Kernel.of(tensors))
        self._trace: list[str] = []

    def __str__(self) -> str:
        """Python that replays the schedule on a fresh `s`, given the name `Layout`."""
        return "\n".join(self._trace)

    def __copy__(self) -> Schedule:
        twin = Schedule(self.plan.kernel)
        twin.plan, twin._trace = self.plan, list(self._trace)
        return twin

    def stages(self) -> list[str]:
        """The stages, producers first."""
        return list(self.plan.nests)

    def loops(self, stage: Name) -> list[str]:
        """A stage's loops, from the outermost in."""
        try:
            nest = self._nest(stage)[1]
        except IllegalPlan as refusal:
            raise ScheduleError(str(refusal)) from None
        return [loop for loop in nest.order if loop not in nest.ceded]

    @_primitive
    def split(
        self,
        stage: Name,
        loop: str,
        factor: int | None = None,
        tail: Tail = "guard",
        parts: int | None = None,
    ) -> tuple[str, str]:
        """Cut a loop into an outer one and an inner one of `factor` steps, which need not divide it.

        With `parts` in place of a factor, it is the outer loop that has that many steps, or fewer.

        guard: skip the steps past the end, by a test or, in a vector loop, a mask.
        mask: run them, and suppress only the loads and stores that need it.
        peel: a second, narrower copy of the inner loops. No test inside them, but more code.
        shift: move the last tile back to end at the edge, computing some elements twice. Where a
            symbolic extent leaves no room for an unrolled tile, its steps run one at a time.
        pad: as mask, but lengthen the stage's own storage so that its stores need no mask.
        """
        count = factor if parts is None else parts
        if count is None or (factor is not None and parts is not None):
            refuse("give either a factor or a number of parts.")
        return self._split(stage, loop, count, tail, in_parts=parts is not None)

    @_primitive
    def tile(
        self, stage: Name, y: str, x: str, height: int, width: int, tail: Tail = "guard"
    ) -> tuple[str, str, str, str]:
        """Split two loops, and put both inner parts inside both outer ones. Returns them in that order."""
        down, row = self._split(stage, y, height, tail)
        across, column = self._split(stage, x, width, tail)
        self._reorder(stage, (down, across, row, column))
        return down, across, row, column

    @_primitive
    def fuse(self, stage: Name, *loops: str) -> str:
        """Make one loop of adjacent ones. Its digits come back by division, which is hoisted."""
        name, nest = self._nest(stage)
        positions = self._serial(nest, loops)
        if not loops or positions != list(range(positions[0], positions[0] + len(loops))):
            refuse("the loops must be adjacent, and given from the outermost in. Reorder first.")
        if len({nest.reduces(loop) for loop in loops}) > 1:
            refuse("a reduction loop cannot be fused with a spatial one. Fuse each kind on its own.")
        fused = fresh_name("+".join(loops), nest.roots)
        kept = (*nest.loops[: positions[0]], Loop(fused), *nest.loops[positions[-1] + 1 :])
        self._set(name, replace(nest, loops=kept, relations=(*nest.relations, Fuse(loops, fused))))
        return fused

    @_primitive
    def reorder(self, stage: Name, *loops: str) -> None:
        """Put the named loops in this order, in the places that they hold between them.

        A reduction loop that ends up outside a serial spatial loop blocks the reduction (K blocking).
        Partial sums are then saved and reloaded between blocks, and the epilogue runs after the last.
        """
        self._reorder(stage, loops)

    @_primitive
    def parallel(self, stage: Name, loop: str) -> None:
        """Share a spatial loop among the pool's threads. Stages placed under it get scratch per thread."""
        self._mark(stage, loop, "parallel")

    @_primitive
    def vectorize(self, stage: Name, loop: str) -> None:
        """Run the innermost loop as one vector. Elements that are not adjacent in memory are gathered."""
        self._mark(stage, loop, "vector")

    @_primitive
    def unroll(self, stage: Name, loop: str) -> None:
        """Copy the body for each step. Innermost spatial loops of a reduction become its microkernel."""
        self._mark(stage, loop, "unrolled")

    @_primitive
    def bind(self, stage: Name, loop: str, thread: str) -> None:
        """Run a loop across a GPU's blocks or threads. A block has the largest extent bound to each axis.

        Threads that share a reduction loop merge their results. The steps of a "vthread" count as
        threads for what is placed under it, but one real thread runs them all, interleaved.
        """
        if thread not in (*THREAD_AXES, "vthread"):
            refuse(f"the thread axis must be one of: {', '.join(THREAD_AXES)}, vthread.")
        if thread == "vthread":
            return self._mark(stage, loop, "virtual")
        if any(other.kind == "thread" and other.tag == thread for other in self._nest(stage)[1].loops):
            refuse(f"another loop is bound to {thread}. Fuse the two, or pick another axis.")
        self._mark(stage, loop, "thread", thread)

    @_primitive
    def tensorize(self, stage: Name, loop: str, instruction: str) -> None:
        """Run a short reduction loop, and the vector loop just inside it, as one dot-product instruction.

        It is quickest where the steps of `loop` lie side by side in memory, for each lane in turn. A
        GPU's dot product has one lane.

        A matrix instruction takes `loop` and the two inside it, as rows, columns and depth. The threads
        along thread.x run it together, on operands in shared memory.
        """
        if instruction not in (known := (*INSTRUCTIONS, *THREAD_DOTS, *MATRIX_INSTRUCTIONS)):
            refuse(f"the instruction must be one of: {', '.join(known)}.")
        nest, loops = self._nest(stage)[1], [loop]
        if instruction in MATRIX_INSTRUCTIONS:
            loops = nest.order[self._positions(nest, [loop])[0] :]
            if len(loops) != 3:
                refuse(f"{instruction} starts at the third loop from the end, which is its rows.")
        for name in loops:
            self._mark(stage, name, "tensorized", instruction)

    @_primitive
    def auto_unroll(self, stage: Name, steps: int) -> None:
        """Unroll inner loops, and those of stages placed in them, that take at most `steps` in all."""
        name, nest = self._nest(stage)
        if not isinstance(steps, SupportsIndex) or steps < 0:
            refuse("the steps must be a whole number, 0 or more.")
        self._set(name, replace(nest, auto_unroll=int(steps)))

    @_primitive
    def compute_at(self, stage: Name, host: Name, loop: str) -> None:
        """Attach `stage` to a loop of `host`, which is a stage that reads it, directly or through others.

        Each step of the loop computes the region of `stage` that it reads, so halos are recomputed.
        """
        (name, nest), (host_name, host_nest) = self._nest(stage), self._nest(host)
        self._positions(host_nest, [loop])
        self._set(name, replace(nest, place=(host_name, loop), ceded=()))

    @_primitive
    def compute_root(self, stage: Name) -> None:
        """Undo a stage's placement, so that all of it is computed before its consumers start."""
        name, nest = self._nest(stage)
        self._set(name, replace(nest, place=None, ceded=()))

    @_primitive
    def reverse_compute_at(self, stage: Name, producer: Name, loop: str) -> None:
        """Run an elementwise stage in each step of its producer's loop, on what that step has finished.

        The loops down to `loop` become the stage's own, and it gets a serial copy of the spatial loops
        inside. All keep their names.
        """
        (name, _), (producer_name, nest) = self._nest(stage), self._nest(producer)
        self._positions(nest, [loop])
        self.plan = restaging.reverse_compute_at(self.plan, name, producer_name, loop)

    @_primitive
    def compute_inline(self, stage: Name) -> None:
        """Put a stage's formula in place of each load from it.

        A reduction can be inlined into a stage that reads one element of it and does not reduce. That
        stage gains the reduction's loops, and its own formula becomes the epilogue of the microkernel.
        """
        self.plan = restaging.inline(self.plan, self._nest(stage)[0])

    @_primitive
    def cache_read(self, stage: Name, tensor: Name, scope: Scope = "global") -> str:
        """Make `stage` read a tensor through a new stage that copies it, and return that stage's name.

        Placed and given a layout of its own, the copy packs an operand.
        """
        name, nest = self._nest(stage)
        self.plan, copy = restaging.cache_read(self.plan, name, self._read_by(nest, tensor), _checked(scope))
        return copy

    @_primitive
    def cache_write(self, stage: Name, scope: Scope = "local") -> str:
        """Move a stage's formula and loops to a new stage, whose name is returned, and copy from that."""
        self.plan, cache = restaging.cache_write(self.plan, self._nest(stage)[0], _checked(scope))
        return cache

    @_primitive
    def rfactor(self, stage: Name, loop: str, axis: int = 0) -> str:
        """Reduce in two steps, so that a reduction loop can run in parallel (split-K).

        A new stage, whose name is returned, has `loop` as its spatial axis number `axis` and reduces over
        the other reduction loops. `stage` then reduces over `loop` alone.
        """
        self.plan, partial = restaging.rfactor(self.plan, self._nest(stage)[0], loop, axis)
        return partial

    @_primitive
    def as_matmul(
        self,
        stage: Name,
        rows: Sequence[str],
        columns: Sequence[str],
        multiples: tuple[int, int, int] = (1, 1, 1),
    ) -> tuple[str, str, str]:
        """Restate a sum of products, such as a convolution, as a batch of matrix products (implicit GEMM).

        Returns three new stages: left[b, m, k], right[b, k, n] and product[b, m, n]. Each new axis fuses
        loops in their present order: m the `rows`, n the `columns`, k the reduction and b the rest.
        Zeros pad m, n and k to the `multiples`. The stage keeps its epilogue, with the loops b, m and n.
        """
        name, nest = self._nest(stage)
        self._serial(nest, [*rows, *columns])
        if len(multiples) != 3 or not all(isinstance(n, int) and n > 0 for n in multiples):
            refuse("the multiples must be three whole numbers above 0.")
        self.plan, names = restaging.as_matmul(self.plan, name, rows, columns, multiples)
        return names

    @_primitive
    def set_scope(self, stage: Name, scope: Scope) -> None:
        """On a GPU, keep a placed stage in "shared" memory, for a whole block, or "local" to each thread."""
        self._store(stage, scope=_checked(scope))

    @_primitive
    def double_buffer(self, stage: Name, copies: int = 2) -> None:
        """Software pipelining: keep several copies of a shared stage, and fill them ahead of their use."""
        if not isinstance(copies, SupportsIndex) or not 1 <= copies <= _MOST_BUFFERS:
            refuse(f"the copies must be a whole number from 1 to {_MOST_BUFFERS}.")
        self._store(stage, copies=int(copies))

    @_primitive
    def swizzle(self, stage: Name, row_bytes: int) -> None:
        """Permute the 16-byte pieces in each row of a shared stage, to avoid bank conflicts."""
        if row_bytes not in (32, 64, 128):
            refuse("a swizzled row has 32, 64 or 128 bytes.")
        self._store(stage, swizzle=int(row_bytes))

    @_primitive
    def set_layout(self, tensor: Name, layout: Layout) -> None:
        """Choose how a stage's result is stored, or how a constant input is packed at compile time."""
        found, kernel = self._tensor(tensor), self.plan.kernel
        if found in (*kernel.inputs, *kernel.outputs) and found not in kernel.constants:
            refuse("the caller decides how an argument is stored. Lay out a cache_read or cache_write of it.")
        problem = layout.problem(found.rank) if isinstance(layout, Layout) else "it is not a Layout"
        if problem:
            refuse(f"that is no layout for it: {problem}.")
        if layout.border and found not in kernel.constants:
            refuse("only a constant can be given a border here. Define a stage that pads.")
        self.plan = replace(self.plan, layouts={**self.plan.layouts, found: layout})

    @_primitive
    def prefetch(self, stage: Name, tensor: Name, at: str, span: str) -> None:
        """While a step of `span` reads a run of an input, fetch the next run, in shares at each `at`."""
        name, nest = self._nest(stage)
        source = self._read_by(nest, tensor)
        self._positions(nest, list(dict.fromkeys([at, span])))
        if source not in self.plan.kernel.inputs:
            refuse("that tensor is computed here, so it is already in cache. Only inputs are prefetched.")
        self._set(name, replace(nest, prefetches=(*nest.prefetches, PrefetchHint(source, at, span))))

    def _split(
        self, stage: Name, loop: str, factor: int, tail: Tail, in_parts: bool = False
    ) -> tuple[str, str]:
        name, nest = self._nest(stage)
        position = self._serial(nest, [loop])[0]
        if not isinstance(factor, SupportsIndex) or not 1 <= factor < 2**31:
            refuse("the factor must be a whole number from 1 up to 2**31 - 1.")
        if tail not in get_args(Tail):
            refuse(f"the tail must be one of: {', '.join(get_args(Tail))}.")
        if tail in ("shift", "pad") and nest.reduces(loop):
            refuse(f"{loop} is a reduction loop, so an extra step would count. Use guard, mask or peel.")
        if tail == "pad" and (self.plan.is_output(name) or loop not in nest.axes):
            refuse("only a whole axis of a stage that is not an output can be padded. Use tail='mask'.")
        outer, inner = (fresh_name(f"{loop}.{part}", nest.roots) for part in ("outer", "inner"))
        loops = (*nest.loops[:position], Loop(outer), Loop(inner), *nest.loops[position + 1 :])
        split = Split(loop, outer, inner, int(factor), tail, parts=int(factor) if in_parts else 0)
        self._set(name, replace(nest, loops=loops, relations=(*nest.relations, split)).sized())
        return outer, inner

    def _reorder(self, stage: Name, loops: Sequence[str]) -> None:
        name, nest = self._nest(stage)
        positions = self._positions(nest, loops)
        moved = dict(zip(sorted(positions), positions))
        reordered = tuple(nest.loops[moved.get(p, p)] for p in range(len(nest.loops)))
        self._set(name, replace(nest, loops=reordered))

    def _mark(self, stage: Name, loop: str, kind: LoopKind, tag: str = "") -> None:
        name, nest = self._nest(stage)
        self._serial(nest, [loop])
        loops = tuple(Loop(loop, kind, tag) if other.name == loop else other for other in nest.loops)
        self._set(name, replace(nest, loops=loops))

    def _store(self, stage: Name, **changes: Any) -> None:
        name, nest = self._nest(stage)
        if self.plan.is_output(name):
            refuse("the caller decides how an output is stored. Use a cache_write of it.")
        changed = {nest.stage.outputs[0]: replace(self.plan.stored(name), **changes)}
        self.plan = replace(self.plan, storage={**self.plan.storage, **changed})

    def _nest(self, stage: Name) -> tuple[str, Nest]:
        tensor = stage if isinstance(stage, Tensor) else self.plan.tensors.get(str(stage))
        for name, nest in self.plan.nests.items():
            if tensor in nest.stage.outputs:
                return name, nest
        refuse(f"that is not a stage, or it has been inlined. The stages are: {', '.join(self.plan.nests)}.")

    def _tensor(self, tensor: Name) -> Tensor:
        found = tensor if isinstance(tensor, Tensor) else self.plan.tensors.get(str(tensor))
        if found is None or found not in self.plan.names:
            refuse(f"that is not one of the kernel's tensors: {', '.join(self.plan.tensors)}.")
        return found

    def _read_by(self, nest: Nest, tensor: Name) -> Tensor:
        if (found := self._tensor(tensor)) not in nest.stage.reads:
            names = [self.plan.names[read] for read in nest.stage.reads]
            refuse(f"the stage reads only: {', '.join(names) or 'nothing'}.")
        return found

    def _positions(self, nest: Nest, loops: Sequence[str]) -> list[int]:
        if not all(loop in nest.order for loop in loops) or len(set(loops)) < len(loops):
            refuse(f"name each loop once, from: {', '.join(nest.order)}.")
        if nest.place and (gone := [loop for loop in loops if loop in nest.ceded]):
            refuse(f"reverse_compute_at gave {gone[0]} to {nest.place[0]!r}. Name that stage with it.")
        return [nest.order.index(loop) for loop in loops]

    def _serial(self, nest: Nest, loops: Sequence[str]) -> list[int]:
        positions = self._positions(nest, loops)
        for loop in (nest.loops[p] for p in positions):
            if loop.kind != "serial":
                refuse(f"{loop.name} is already a {loop.kind} loop. Split and fuse before marking.")
        return positions

    def _set(self, stage: str, nest: Nest) -> None:
        self.plan = replace(self.plan, nests={**self.plan.nests, stage: nest})


def _checked(scope: Scope) -> Scope:
    if scope not in get_args(Scope):
        refuse(f"the scope must be one of: {', '.join(get_args(Scope))}.")
    return scope
