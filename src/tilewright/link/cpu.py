"""Kernel calls to a CPU's program: one arena, and one native function that calls each kernel."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

from tilewright.activity import announce, counted
from tilewright.codegen import CpuCode, compile_object, emit_entry
from tilewright.codegen.entry import BLOCK_FUNCTIONS, COPY, OBSERVE, OBSERVE_FUNCTION, RESERVE
from tilewright.codegen.function import CONTEXT, TENSORS, pointer_to
from tilewright.graph.graph import Check, Graph, Value
from tilewright.graph.sizes import LARGEST
from tilewright.ir.expr import Load, all_of, cast, const, op
from tilewright.ir.index import Compound, Index, Size, Var, ceil_div, index, maximum, size, symbols, typical
from tilewright.ir.layout import Layout
from tilewright.ir.loops import (
    Access,
    Block,
    Buffer,
    Call,
    Fail,
    If,
    Let,
    LoopFunction,
    Store,
    access,
    byte_buffer,
)
from tilewright.ir.node import Expr, rewriter
from tilewright.link.calls import KernelCall
from tilewright.link.concat_elision import find_slices
from tilewright.link.constants import pack_constants, plain_bytes, specs_of, stored_bytes
from tilewright.link.entry import EntryBuilder, Order, passed_on
from tilewright.link.memory import MemoryPlan, plan_arena, plan_buffers
from tilewright.link.op_counts import spec_of, work_of
from tilewright.runtime import Program
from tilewright.runtime.program import BLOCK_FIELDS, FINISHED, OUT_OF_MEMORY
from tilewright.select.gemv_variants import find_shortcuts
from tilewright.target import Cpu

_SCRATCH, _STRIDE, _THREADS, _SIZES, _BLOCKS = 2, 3, 4, 7, 8  # fields of the context
_PAGE = 4096


# Where a CPU's program keeps each value, and how it calls a kernel.
#
# What has a known size lies in the arena. The rest takes turns in blocks, which grow when a run needs more
# and keep their memory for the next run.


def words(name: str) -> Buffer:
    return Buffer(name, (0,), "int64", (1,), 0)


class CpuHost:
    """`given` are the inputs and outputs, and `nbytes` has the size of all that the caller does not hold.

    The calls of the `observed` steps are announced to the context's `observe`, each by its position.
    A step's shortcut runs in its place, and in its workspace, when the shortcut's sizes are 1.
    """

    def __init__(
        self,
        given: Sequence[Value],
        nbytes: Mapping[Hashable, Size],
        touches: list[list[Hashable]],
        packed: Mapping[tuple[Value, Layout], Access],
        roomy: int,
        observed: Sequence[KernelCall] = (),
        shortcuts: Mapping[KernelCall, KernelCall] = {},
    ) -> None:
        self._shortcuts = shortcuts
        self._observed = {step: number for number, step in enumerate(observed)}
        self.arena, self.given = byte_buffer("arena"), {value: byte_buffer(value.name) for value in given}
        self.nbytes, self.packed, self.views = nbytes, packed, dict[Buffer, Expr]()
        fixed = {item: n for item, n in nbytes.items() if isinstance(n, int)}
        self.offsets, self.arena_bytes = plan_arena(touches, fixed, roomy)
        guesses = {item: typical(n) for item, n in nbytes.items() if item not in fixed}
        self.numbers, blocks = plan_buffers(touches, guesses, same_size=True)
        if sum(blocks) > roomy:
            self.numbers, blocks = plan_buffers(touches, guesses)
        self.blocks = len(blocks)
        self._sizes, self._blocks = words("sizes"), words("blocks")

    def start(self, item: Hashable, offset: Size = 0) -> Expr:
        """A pointer into an item, as an argument of a call."""
        if item in self.numbers:
            return pointer_to(op("add", self.address(item), index(offset)))
        if isinstance(item, Value) and item in self.given:
            return access(self.given[item], [offset])
        return access(self.arena, [self.offsets[item] + offset])

    def address(self, item: Hashable) -> Access:
        return self._field(self.numbers[item], 0)

    def size_entry(self, position: int) -> Access:
        self.views[self._sizes] = pointer_to(access(CONTEXT, [_SIZES]))
        return access(self._sizes, [position])

    def new_cell(self) -> Access:
        self.views[cell := words("cell")] = access(self.arena, [self.arena_bytes])
        self.arena_bytes += 8
        return access(cell, [0])

    def on_host(self, expr: Expr) -> Expr:
        def rule(x: Expr) -> Expr:
            if not isinstance(x, Load):
                return x
            plain, shape = Layout.plain(len(x.indices)), x.array.shape
            view = Buffer(x.array.name, shape, x.dtype, plain.strides(shape), plain.elements(shape))
            self.views[view] = self.start(x.array)
            return access(view, x.indices)

        return rewriter(rule)(expr)

    def reserve(self, item: Hashable, nbytes: Size | None = None, kept: Size = 0) -> Block:
        """Make room for an item, of which the first `kept` bytes stay."""
        if item not in self.numbers:
            return ()
        return self._reserve(self.numbers[item], index(self.nbytes[item] if nbytes is None else nbytes), kept)

    def copy(self, source: Value, target: Value, nbytes: Size, offset: Size = 0) -> Block:
        room = self.reserve(target, offset + nbytes, kept=offset)
        return (*room, Call(COPY, (self.start(target, offset), self.start(source), index(nbytes))))

    def call(self, step: KernelCall) -> Block:
        usual = self._run(step, step)
        if not (shortcut := self._shortcuts.get(step)):
            return (*self.reserve(step), *usual)
        applies = all_of([op("eq", var, index(1)) for var in shortcut.group.ones])
        return (*self.reserve(step), If(applies, self._run(step, shortcut), usual))

    def _run(self, step: KernelCall, version: KernelCall) -> Block:
        code = version.kernel.code
        assert isinstance(code, CpuCode)
        operands = [self.packed[x] if x in self.packed else self.start(x[0]) for x in step.operands]
        sizes = [index(version.in_graph(var)) for var in code.function.sizes]
        return (
            *self.reserve_scratch(version.in_graph(code.code.scratch_bytes)),
            *self._announced(step, Call(code.object[0], (*operands, self.start(step), *sizes))),
        )

    def hand_over(self, position: int, output: Value) -> Block:
        return (
            (Store((access(TENSORS, [position]),), (self.address(output),)),)
            if output in self.numbers
            else ()
        )

    def defers(self, check: Check) -> bool:
        return False

    def _announced(self, step: KernelCall, call: Call) -> Block:
        if step not in self._observed:
            return (call,)
        before, after = (self._observed[step], *work_of(step)), (FINISHED, 0, 0, 0)
        return Call(OBSERVE, tuple(map(index, before))), call, Call(OBSERVE, tuple(map(index, after)))

    def reserve_scratch(self, nbytes: Size) -> Block:
        """Give each thread at least that much. It takes the block after the planned ones."""
        if isinstance(nbytes, int):
            return ()
        number, stride = max(self.numbers.values(), default=-1) + 1, index(ceil_div(nbytes, _PAGE)) * _PAGE
        self.blocks, threads = number + 1, Var("threads")
        fields = access(CONTEXT, [_SCRATCH]), access(CONTEXT, [_STRIDE])
        grow = (
            Let(threads, access(CONTEXT, [_THREADS])),
            *self._reserve(number, stride * threads, 0),
            Store(fields, (self._field(number, 0), stride)),
        )
        return (If(op("lt", fields[1], stride), grow),)

    def _field(self, block: int, field: int) -> Access:
        self.views[self._blocks] = pointer_to(access(CONTEXT, [_BLOCKS]))
        return access(self._blocks, [BLOCK_FIELDS * block + field])

    def _reserve(self, block: int, nbytes: Index, kept: Size) -> Block:
        short, fail = op("lt", self._field(block, 1), nbytes), (Fail(OUT_OF_MEMORY),)
        grow = Call(RESERVE, (self._field(block, 0), nbytes, index(kept)))
        overflows = op("lt", const(LARGEST, "float64"), _roughly(nbytes))
        return If(overflows, fail), If(short, (grow, If(short, fail)))


def _roughly(n: Index) -> Expr:
    """A size in floating point, where it cannot wrap."""
    if isinstance(n, Compound) and n.kind in ("mul", "min", "max"):
        return reduce(lambda a, b: op(n.kind, a, b), map(_roughly, n.parts))
    if n in n.terms:
        return cast(n, "float64")
    parts = [op("mul", _roughly(atom), const(scale, "float64")) for atom, scale in n.terms.items()]
    return reduce(lambda a, b: op("add", a, b), parts, const(n.offset, "float64"))


def link_for_cpu(
    graph: Graph, steps: Sequence[KernelCall], cpu: Cpu, planned: Callable[[MemoryPlan], object] | None = None
) -> Program:
    described = steps
    slices, steps = find_slices(graph, steps)
    shortcuts = find_shortcuts(steps, cpu)
    with ThreadPoolExecutor(1) as packer:  # LLVM and NumPy both work without the GIL
        packing = packer.submit(pack_constants, steps)
        every = (*steps, *shortcuts.values())
        codes = {step: step.kernel.code for step in every if isinstance(step.kernel.code, CpuCode)}
        objects = list(dict(code.object for code in counted(codes.values(), "compiling kernels")).values())
    weights, packed = packing.result()
    announce("linking")
    tensors = [*graph.inputs, *(value for _, value in graph.outputs)]
    given = {*graph.inputs, *(value for value in tensors if not symbols(*value.shape))}
    elsewhere = {*given, *slices}

    nbytes: dict[Hashable, Size] = {s: s.in_graph(code.code.workspace_bytes) for s, code in codes.items()}
    nbytes |= {step: size(maximum(nbytes[step], nbytes.pop(other))) for step, other in shortcuts.items()}
    nbytes |= {
        s.group.output: stored_bytes(*s.operands[-1]) for s in described if s.group.output not in elsewhere
    }
    nbytes |= {value: plain_bytes(value) for value in passed_on(graph)}
    order, constants = Order(steps), byte_buffer("constants")
    wholes: dict[Hashable, Hashable] = {part: whole for part, (whole, _) in slices.items()}
    host = CpuHost(
        tensors,
        nbytes,
        touches := [[wholes.get(item, item) for item in items] for items in order.touches(graph)],
        {operand: access(constants, [at]) for operand, at in packed.items()},
        roomy=cpu.l3 * 7 // 8 if cpu.threads > 1 else 0,
        observed=described,
        shortcuts=shortcuts,
    )
    if planned:
        planned(MemoryPlan(touches, nbytes, host.offsets, host.numbers))
    host.offsets = host.offsets | {
        part: host.offsets[whole] + start for part, (whole, start) in slices.items()
    }
    entry = EntryBuilder(order, host)
    function = LoopFunction((constants, host.arena, *host.given.values()), (), entry.whole(graph))
    texts = [
        emit_entry(function, host.views),
        OBSERVE_FUNCTION + BLOCK_FUNCTIONS * bool(host.blocks or graph.regions),
    ]
    scratch = [step.in_graph(code.code.scratch_bytes) for step, code in codes.items()]
    return Program(
        cpu.triple,
        cpu.required_features,
        (*objects, *(compile_object(text, cpu) for text in texts)),
        *specs_of(graph),
        constants=weights,
        arena_bytes=host.arena_bytes,
        scratch_bytes=max((n for n in scratch if isinstance(n, int)), default=0),
        failures=tuple(entry.failures),
        threads=cpu.threads,
        blocks=host.blocks,
        kernels=tuple(map(spec_of, described)),
    )
