"""`te.create_schedule`: directives given stage by stage, before the kernel's arguments are known."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright import ScheduleError, UnsupportedError
from tilewright.compat.tvm.draft import Draft
from tilewright.compat.tvm.expression import IterVar
from tilewright.compat.tvm.gaps import absent, lacking
from tilewright.compat.tvm.native import Var, stages_behind
from tilewright.compat.tvm.tensor import ComputeOp, Operation, Tensor

_NATIVE_WAY = "tw.Schedule has prefetch, tensorize and set_layout of its own."
_MOST_THREADS = 1024


class ThreadAxis(IterVar):
    def __init__(self, tag: str) -> None:
        super().__init__(Var(tag, _MOST_THREADS), reduces=False)
        self.thread_tag = tag


def thread_axis(dom: Any = None, tag: str = "", name: str = "") -> ThreadAxis:
    """The bound loop gives the extent."""
    return ThreadAxis(dom if isinstance(dom, str) else tag)


class Stage:
    def __init__(self, draft: Draft, name: str, op: Operation) -> None:
        self._draft, self._name, self.op, self.origin_op = draft, name, op, op

    @property
    def leaf_iter_vars(self) -> list[IterVar]:
        return [self._handle(loop) for loop in self._draft.nest(self._name).order]

    def split(
        self, parent: IterVar, factor: int | None = None, nparts: int | None = None
    ) -> tuple[IterVar, IterVar]:
        if factor is not None and nparts is None:
            outer, inner = self._draft.split(self._name, self._loop(parent), int(factor))
        elif nparts is not None and factor is None:
            outer, inner = self._draft.split_into(self._name, self._loop(parent), int(nparts))
        else:
            raise ScheduleError(f"to split {parent}, give either factor or nparts.")
        return self._handle(outer), self._handle(inner, parent.last)

    def tile(self, x_parent: IterVar, y_parent: IterVar, x_factor: int, y_factor: int) -> tuple[IterVar, ...]:
        (xo, xi), (yo, yi) = self.split(x_parent, x_factor), self.split(y_parent, y_factor)
        self.reorder(xo, yo, xi, yi)
        return xo, yo, xi, yi

    def fuse(self, *args: IterVar) -> IterVar:
        loops = [self._loop(axis) for axis in args]
        if loops[::-1] == [loop for loop in self._draft.nest(self._name).order if loop in loops]:
            loops.reverse()  # TVM takes a pair in either order
        return self._handle(self._draft.fuse(self._name, loops), any(axis.last for axis in args))

    def reorder(self, *args: IterVar) -> None:
        self._draft.reorder(self._name, [self._loop(axis) for axis in args])

    def parallel(self, var: IterVar) -> None:
        self._draft.mark(self._name, self._loop(var), "parallel")

    def vectorize(self, var: IterVar) -> None:
        self._draft.mark(self._name, self._loop(var), "vectorize")

    def unroll(self, var: IterVar) -> None:
        self._draft.mark(self._name, self._loop(var), "unroll")

    def bind(self, ivar: IterVar, thread_ivar: ThreadAxis) -> None:
        self._draft.bind(self._name, self._loop(ivar), thread_ivar.thread_tag)

    def pragma(self, var: IterVar, pragma_type: str, pragma_value: Any = None) -> None:
        self._draft.pragma(self._name, self._loop(var), pragma_type, pragma_value)

    def set_scope(self, scope: str) -> None:
        self._draft.set_scope(self._name, scope)

    def double_buffer(self) -> None:
        self._draft.double_buffer(self._name)

    def storage_align(self, axis: IterVar, factor: int, offset: int) -> None:
        axes, loop = list(self._draft.nest(self._name).axes), self._loop(axis)
        position = axes.index(loop) if loop in axes else -1  # which the draft refuses
        self._draft.storage_align(self._name, position, int(factor), int(offset))

    def set_store_predicate(self, predicate: object) -> None:
        """Scripts use it so that one thread stores what several have reduced. Lowering always does that."""
        if not self._draft.nest(self._name).stage.reduction:
            raise UnsupportedError(f"{self._name!r} is no reduction, so a predicate would drop its results.")

    def compute_at(self, parent: Stage, scope: IterVar) -> None:
        self._draft.compute_at(self._name, parent._name, parent._loop(scope))

    def compute_inline(self) -> None:
        self._draft.inline(self._name)

    def compute_root(self) -> None:
        self._draft.compute_root(self._name)

    def __getattr__(self, name: str) -> Any:
        absent("te.Stage", name, _NATIVE_WAY)

    def __repr__(self) -> str:
        return f"stage({self._name})"

    def _redefine(self) -> Tensor:
        """After a directive that changes the formula, `op` has the loops of that moment as its axes."""
        self.op = op = ComputeOp(self._draft.nest(self._name).stage)
        op.axis = [axis for axis in self.leaf_iter_vars if not axis.reduces]
        op.reduce_axis = [axis for axis in self.leaf_iter_vars if axis.reduces]
        for axis in op.axis[-1:]:
            axis.last = True
        return op.output(0)

    def _handle(self, loop: str, last: bool = False) -> IterVar:
        nest = self._draft.nest(self._name)
        return IterVar(
            Var(loop, nest.extents()[loop]), reduces=nest.reduces(loop), last=last, stage=self._name
        )

    def _loop(self, var: IterVar) -> str:
        nests = [self._draft.nest(self._name), self._draft.original.nests.get(self._name)]
        if isinstance(var, IterVar):
            if var.stage == self._name:
                return var.name
            for name, axis in (item for nest in nests if nest for item in nest.axes.items()):
                if axis is var.axis:
                    return name
        loops = ", ".join(self._draft.nest(self._name).order)
        raise ScheduleError(f"{var} is not an axis of {self._name!r}, whose loops are: {loops}.")


class Schedule:
    def __init__(self, ops: Operation | Sequence[Operation]) -> None:
        self.outputs = list(ops) if isinstance(ops, Sequence) else [ops]
        if not self.outputs or not all(isinstance(op, ComputeOp) for op in self.outputs):
            raise ScheduleError(f"a schedule is made for the .op of te.compute() tensors, not for {ops!r}.")
        outputs = list(dict.fromkeys(tensor for op in self.outputs for tensor in op.outputs))
        inputs = dict.fromkeys(t for stage in stages_behind(outputs) for t in stage.reads if not t.stage)
        self.draft = Draft([*inputs, *outputs])
        self._stages: dict[str, Stage] = {}

    @property
    def stages(self) -> list[Stage]:
        plan = self.draft.shaped.plan
        return [self[Tensor(t)] for t in (*plan.kernel.inputs, *(plan.tensors[name] for name in plan.nests))]

    def __getitem__(self, k: Tensor | Operation) -> Stage:
        op = k.op if isinstance(k, Tensor) else k
        name = self._name(op.output(0))
        return self._stages.setdefault(name, Stage(self.draft, name, op))

    def cache_read(self, tensor: Tensor, scope: str, readers: Any) -> Tensor:
        stages = [self[reader] for reader in (readers if isinstance(readers, Sequence) else [readers])]
        if len(stages) != 1:
            raise UnsupportedError("a cache has exactly one reader. Call cache_read once for each.")
        return self._added(self.draft.cache_read(stages[0]._name, self._name(tensor), scope))

    def cache_write(self, tensor: Tensor | Sequence[Tensor], scope: str) -> Any:
        stage = self[tensor if isinstance(tensor, Tensor) else tensor[0]]
        cache = self._added(self.draft.cache_write(stage._name, scope))
        stage._redefine()
        return cache if isinstance(tensor, Tensor) else [cache.op.output(t.value_index) for t in tensor]

    def rfactor(self, tensor: Tensor, axis: IterVar, factor_axis: int = 0) -> Any:
        stage = self[tensor]
        op = self._added(self.draft.rfactor(stage._name, stage._loop(axis), factor_axis)).op
        stage._redefine()
        return op.output(0) if op.num_outputs == 1 else [op.output(slot) for slot in range(op.num_outputs)]

    def normalize(self) -> Schedule:
        """Loops always start at 0."""
        return self

    def __getattr__(self, name: str) -> Any:
        absent("te.Schedule", name, _NATIVE_WAY)

    def _name(self, tensor: Tensor) -> str:
        for plan in (self.draft.shaped.plan, self.draft.original):
            if tensor.native in plan.names:
                return plan.names[tensor.native]
        raise ScheduleError(f"{tensor.name!r} is not in this schedule: none of its outputs depends on it.")

    def _added(self, name: str) -> Tensor:
        return self[Tensor(self.draft.shaped.plan.tensors[name])]._redefine()


def AutoInlineInjective(sch: Schedule) -> None:
    """Inline every stage that neither reduces nor is an output."""
    plan = sch.draft.shaped.plan
    for name, nest in plan.nests.items():
        if not nest.stage.reduction and not plan.is_output(name) and name not in sch.draft.places:
            sch.draft.inline(name)


AutoInlineElemWise = AutoInlineInjective
create_schedule = Schedule


__getattr__ = lacking(__name__)
