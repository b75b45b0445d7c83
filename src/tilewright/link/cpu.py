"""Kernel calls to a CPU's program: one arena, and one native function that calls each kernel."""

import typing
from collections.abc import Hashable, Mapping, Sequence
from functools import partial, reduce

from tilewright.codegen import CpuCode, compile_object, emit_entry
from tilewright.codegen.entry import COPY, PROFILE, PROFILE_FUNCTION, RESERVE, block_functions
from tilewright.codegen.function import CONTEXT, TENSORS, pointer_to
from tilewright.graph.graph import Graph, Value
from tilewright.graph.sizes import LARGEST
from tilewright.ir import loops
from tilewright.ir.expr import FALSE, TRUE, Load, cast, const, op
from tilewright.ir.index import Compound, Index, Size, Var, ceil_div, index, maximum, size, symbols, typical
from tilewright.ir.layout import Layout
from tilewright.ir.loops import Access, Block, Buffer, Call, Fail, If, Let, LoopFunction, Store
from tilewright.ir.node import Expr
from tilewright.link.calls import Constants, KernelCall, plain_bytes, specs_of, stored_bytes
from tilewright.link.concat_elision import Slice, elide_concats
from tilewright.link.entry import EntryBuilder, Host, Order, passed_on
from tilewright.link.memory import MemoryPlan, Planned, plan_arena, plan_buffers
from tilewright.link.op_counts import op_counts, spec_of
from tilewright.lower.storage import scratch
from tilewright.runtime import Program
from tilewright.runtime.program import BLOCK_FIELDS, FINISHED, OUT_OF_MEMORY
from tilewright.target import Cpu

_SCRATCH, _STRIDE, _THREADS, _SIZES, _BLOCKS = 2, 3, 4, 7, 8  # fields of the context
_PAGE = 4096
_ABOVE_TYPICAL = 5  # how much larger than the guess a run may well be


class CpuHost(Host):
    """Where a CPU's program keeps each value, and how it calls a kernel.

    What has a known size lies in the arena. The rest share blocks, which grow when a run needs more and keep
    their memory for the next run. `given` are the inputs and outputs, and `nbytes` has the size of all that
    the caller does not hold. Each of the `profiled` calls is announced to the profiler, by its position.
    `slices` and `free` come from `elide_concats`.
    """

    def __init__(
        self,
        given: Sequence[Value],
        nbytes: Mapping[Hashable, Size],
        touches: list[list[Hashable]],
        packed: Mapping[tuple[Value, Layout], Access],
        roomy: int,
        profiled: Sequence[KernelCall] = (),
        slices: Mapping[Value, Slice] = {},
        free: Mapping[KernelCall, Expr] = {},
    ) -> None:
        self._slices: Mapping[Hashable, Slice] = dict(slices.items())
        self._free = free
        self._profiled = {call: number for number, call in enumerate(profiled)}
        self.arena = loops.flat_buffer("arena")
        self.given = {value: loops.flat_buffer(value.name) for value in given}
        self.nbytes, self.packed, self.views = nbytes, packed, dict[Buffer, Expr]()
        fixed = {item: n for item, n in nbytes.items() if isinstance(n, int) and item not in self.given}
        self.offsets, self.arena_bytes = plan_arena(touches, fixed, roomy)
        outputs = [value for value in given if value in nbytes]  # a caller may lend the blocks of these
        guesses = {
            item: typical(n) for item, n in nbytes.items() if item not in fixed and item not in outputs
        }
        shared, blocks = plan_buffers(touches, guesses, same_size=True)
        if sum(blocks) * _ABOVE_TYPICAL > roomy:
            shared, blocks = plan_buffers(touches, guesses)
        self.numbers: dict[Hashable, int] = {value: number for number, value in enumerate(outputs)}
        self.numbers |= {item: len(outputs) + number for item, number in shared.items()}
        self.blocks = len(outputs) + len(blocks)
        self._sizes, self._blocks = loops.flat_buffer("sizes", "int64"), loops.flat_buffer("blocks", "int64")

    def start(self, item: Hashable, offset: Size = 0) -> Expr:
        """A pointer into an item, as an argument of a call."""
        if (part := self._slices.get(item)) and part.holds is TRUE:
            return self.start(part.whole, size(index(part.offset) + offset))
        if item in self.numbers:
            return pointer_to(op("add", self.address(item), index(offset)))
        if isinstance(item, Value) and item in self.given:
            return loops.access(self.given[item], [offset])
        return loops.access(self.arena, [self.offsets[item] + offset])

    def address(self, item: Hashable) -> Expr:
        """Of an item whose size is symbolic."""
        if not (part := self._slices.get(item)):
            return self._field(self.numbers[item], 0)
        inside = op("add", self.address(part.whole), index(part.offset))
        return (
            inside
            if part.holds is TRUE
            else op("select", part.holds, inside, self._field(self.numbers[item], 0))
        )

    def size_entry(self, position: int) -> Access:
        self.views[self._sizes] = pointer_to(loops.access(CONTEXT, [_SIZES]))
        return loops.access(self._sizes, [position])

    def new_cell(self) -> Access:
        cell = loops.flat_buffer("cell", "int64")
        self.views[cell] = loops.access(self.arena, [self.arena_bytes])
        self.arena_bytes += 8
        return loops.access(cell, [0])

    def read(self, element: Load) -> Expr:
        value = element.array
        view = scratch(value.name, element.dtype, value.shape, "global")
        self.views[view] = self.start(value)
        return loops.access(view, element.indices)

    def reserve(self, item: Hashable, nbytes: Size | None = None, kept: Size = 0) -> Block:
        """Make room for an item, of which the first `kept` bytes stay."""
        if part := self._slices.get(item):
            return loops.when(part.holds, partial(self.reserve, part.whole), partial(self._reserve_own, item))
        return self._reserve_own(item, nbytes, kept)

    def _reserve_own(self, item: Hashable, nbytes: Size | None = None, kept: Size = 0) -> Block:
        if item not in self.numbers:
            return ()
        return self._reserve(self.numbers[item], index(self.nbytes[item] if nbytes is None else nbytes), kept)

    def copy(self, source: Value, target: Value, nbytes: Size, offset: Size = 0) -> Block:
        room = self.reserve(target, offset + nbytes, kept=offset)
        return (*room, Call(COPY, (self.start(target, offset), self.start(source), index(nbytes))))

    def call(self, call: KernelCall) -> Block:
        usual = self._run(call, call)
        if not call.gemv:
            return loops.when(self._free.get(call, FALSE), tuple, lambda: (*self.reserve(call), *usual))
        return (*self.reserve(call), If(call.gemv.applies, self._run(call, call.gemv), usual))

    def _run(self, call: KernelCall, version: KernelCall) -> Block:
        code = _code_of(version)
        operands = [self.packed[x] if x in self.packed else self.start(x[0]) for x in call.operands]
        sizes = [index(version.in_graph(var)) for var in code.function.sizes]
        return (
            *self.reserve_scratch(version.in_graph(code.code.scratch_bytes)),
            *self._announced(call, Call(code.object[0], (*operands, self.start(call), *sizes))),
        )

    def hand_over(self, position: int, output: Value) -> Block:
        if output not in self.numbers:
            return ()
        return (Store((loops.access(TENSORS, [position]),), (self.address(output),)),)

    def _announced(self, call: KernelCall, native: Call) -> Block:
        if call not in self._profiled:
            return (native,)
        before, after = (self._profiled[call], *op_counts(call)), (FINISHED, 0, 0, 0)
        return Call(PROFILE, tuple(map(index, before))), native, Call(PROFILE, tuple(map(index, after)))

    def reserve_scratch(self, nbytes: Size) -> Block:
        """Give each thread at least that much. It takes the block after the planned ones."""
        if isinstance(nbytes, int):
            return ()
        number, stride = max(self.numbers.values(), default=-1) + 1, index(ceil_div(nbytes, _PAGE)) * _PAGE
        self.blocks, threads = number + 1, Var("threads")
        fields = loops.access(CONTEXT, [_SCRATCH]), loops.access(CONTEXT, [_STRIDE])
        grow = (
            Let(threads, loops.access(CONTEXT, [_THREADS])),
            *self._reserve(number, stride * threads, 0),
            Store(fields, (self._field(number, 0), stride)),
        )
        return (If(op("lt", fields[1], stride), grow),)

    def _field(self, block: int, field: int) -> Access:
        self.views[self._blocks] = pointer_to(loops.access(CONTEXT, [_BLOCKS]))
        return loops.access(self._blocks, [BLOCK_FIELDS * block + field])

    def _reserve(self, block: int, nbytes: Index, kept: Size) -> Block:
        short, fail = op("lt", self._field(block, 1), nbytes), (Fail(OUT_OF_MEMORY),)
        grow = Call(RESERVE, (self._field(block, 0), nbytes, index(kept)))
        overflows = op("lt", const(LARGEST, "float64"), _roughly(nbytes))
        return If(overflows, fail), If(short, (grow, If(short, fail)))


def _code_of(call: KernelCall) -> CpuCode:
    return typing.cast(CpuCode, call.kernel.code)


def _workspace_bytes(call: KernelCall) -> Size:
    own = call.in_graph(_code_of(call).code.workspace_bytes)
    return size(maximum(own, _workspace_bytes(call.gemv))) if call.gemv else own


def _roughly(n: Index) -> Expr:
    """A size in floating point, where it cannot wrap."""
    if isinstance(n, Compound) and n.kind in ("mul", "min", "max"):
        return reduce(lambda a, b: op(n.kind, a, b), map(_roughly, n.parts))
    if n in n.terms:
        return cast(n, "float64")
    parts = [op("mul", _roughly(atom), const(scale, "float64")) for atom, scale in n.terms.items()]
    return reduce(lambda a, b: op("add", a, b), parts, const(n.offset, "float64"))


def link_for_cpu(
    graph: Graph, calls: Sequence[KernelCall], weights: Constants, cpu: Cpu, planned: Planned | None = None
) -> Program:
    slices, free = elide_concats(graph, calls)
    if state := graph.state:
        slices |= {value: Slice(state.holder, place, TRUE) for value, place in state.places.items()}
    running = [call for call in calls if free.get(call) is not TRUE]
    variants = [call.gemv for call in running if call.gemv]
    codes = {call: _code_of(call) for call in (*running, *variants)}
    objects = dict(code.object for code in codes.values()).values()
    tensors = [*graph.inputs, *(value for _, value in graph.outputs)]
    given = {*graph.inputs, *(value for value in tensors if not symbols(*value.shape))}
    elsewhere = {*given, *(part for part, place in slices.items() if place.holds is TRUE)}

    nbytes: dict[Hashable, Size] = {call: _workspace_bytes(call) for call in running}
    for call in calls:
        if call.group.output not in elsewhere:
            nbytes[call.group.output] = stored_bytes(*call.operands[-1])
    nbytes |= {value: plain_bytes(value) for value in passed_on(graph)}
    order, constants = Order(running), loops.flat_buffer("constants")

    def holders(item: Hashable) -> list[Hashable]:
        return [item, *holders(slices[item].whole)] if isinstance(item, Value) and item in slices else [item]

    touches = [[x for item in items for x in holders(item)] for items in order.touches(graph)]
    packed = {operand: loops.access(constants, [at]) for operand, at in weights.offsets.items()}
    roomy = cpu.l3 * 7 // 8 if cpu.threads > 1 else 0
    host = CpuHost(tensors, nbytes, touches, packed, roomy, calls, slices, free)
    if planned:
        planned(MemoryPlan(touches, nbytes, host.offsets, host.numbers))
    entry = EntryBuilder(order, host)
    function = LoopFunction((constants, host.arena, *host.given.values()), (), entry.whole(graph))
    support = PROFILE_FUNCTION
    if host.blocks or graph.regions:
        support += block_functions(cpu.triple)
    texts = emit_entry(function, host.views), support
    per_thread = [call.in_graph(code.code.scratch_bytes) for call, code in codes.items()]
    return Program(
        cpu.triple,
        cpu.required_features,
        (*objects, *(compile_object(text, cpu) for text in texts)),
        *specs_of(graph),
        constants=weights.memory,
        arena_bytes=host.arena_bytes,
        scratch_bytes=max((n for n in per_thread if isinstance(n, int)), default=0),
        failures=tuple(entry.failures),
        threads=cpu.threads,
        blocks=host.blocks,
        kernels=tuple(map(spec_of, calls)),
        language=graph.language,
        precision=graph.precision,
    )
