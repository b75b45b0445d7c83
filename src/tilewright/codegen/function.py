"""Statements and whole functions as LLVM IR, under the contract in `runtime/program.py`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

from tilewright.codegen.arithmetic import binary
from tilewright.codegen.builder import Builder, LlvmModule, LlvmValue, literal, type_name
from tilewright.codegen.dots import whole_word, with_byte_instruction
from tilewright.codegen.elementary import EXPANSIONS, expander
from tilewright.codegen.fp16 import widener
from tilewright.codegen.values import LlvmValues, stored_type
from tilewright.errors import ScheduleError
from tilewright.ir import loops
from tilewright.ir.expr import whole_vector, without_byte_dot
from tilewright.ir.index import Index, Size, ceil_div, index, known, maximum, size
from tilewright.ir.loops import Access, Block, Buffer, LoopFunction
from tilewright.ir.node import Expr, rewriter
from tilewright.target import Cpu

SYMBOL = "tw_kernel"  # stands for a kernel's name until its text is known
_STACK_BYTES = 8192  # the largest buffer that goes on the stack, where LLVM can keep it in registers
_FRAME_BYTES = 131072  # of all such buffers in one function
_READ_DATA_INTO_L2 = "i32 0, i32 2, i32 1"
_FLUSH_BITS = 0x8040  # of MXCSR: flush to zero, and denormals are zero
CONTEXT_ARGUMENT = LlvmValue("%context", "ptr")
CONTEXT, TENSORS = loops.flat_buffer("context", "int64"), loops.flat_buffer("tensors", "int64")


@dataclass(frozen=True)
class LlvmKernel:
    """A kernel, `void SYMBOL(context, buffers..., workspace, sizes...)`, and the memory that it needs."""

    text: str
    workspace_bytes: Size
    scratch_bytes: Size  # for each thread
    instructions: frozenset[str]  # that it was tensorized with


def emit_kernel(function: LoopFunction, cpu: Cpu) -> LlvmKernel:
    emitter = Emitter(
        LlvmModule(cpu.required_features), StackArea(LlvmValue("%workspace", "ptr")), StackArea(None)
    )
    pointers = [LlvmValue(f"%buffer{i}", "ptr") for i in range(len(function.buffers))]
    sizes = [LlvmValue(f"%size{i}", "int64") for i in range(len(function.sizes))]
    emitter.values.pointers.update(zip(function.buffers, pointers))
    emitter.values.variables.update(zip(function.sizes, sizes))
    emitter.block(flattened(with_byte_instruction(function.body, cpu), cpu.converts_fp16))
    parameters = ", ".join(map(str, [CONTEXT_ARGUMENT, *pointers, emitter.memory.base, *sizes]))
    emitter.b.finish(f"void @{SYMBOL}({parameters})", "ret void")
    module, workspace, scratch = emitter.b.module, size(emitter.memory.peak), size(emitter.scratch.peak)
    return LlvmKernel(str(module), workspace, scratch, frozenset(module.instructions))


class Pointer(Expr):
    """An int64 taken as an address, for an entry to pass on."""


def pointer_to(address: Expr) -> Expr:
    return Pointer.intern("ptr", (address,))


def flattened(block: Block, converts_fp16: bool = False) -> Block:
    """With each access by one offset, and with 16-bit arithmetic and float32's functions written out."""

    def rule(expr: Expr) -> Expr:
        if isinstance(expr, Access) and isinstance(expr.array, Buffer):
            if len(expr.indices) < len(expr.array.strides):  # flat already, and bared by a fold
                return expr
            return loops.access(expr.array, [expr.array.offset(expr.indices)], expr.predicate)
        return expander(EXPANSIONS)(without_byte_dot(expr))

    widened = loops.map_expressions(block, rewriter(widener(converts_fp16)))
    return loops.map_expressions(widened, rewriter(rule))


class StackArea:
    """Memory that is handed out like a stack."""

    def __init__(self, base: LlvmValue | None) -> None:
        self.base, self.used, self.peak = base, index(0), index(0)


class _FloatMode:
    """Whether one x86 function flushes subnormals. Each thread gets its MXCSR back as it was."""

    def __init__(self, builder: Builder) -> None:
        self.b, self.flushed, self._switches = builder, False, 0

    @contextmanager
    def switched(self, flushed: bool) -> Iterator[None]:
        if flushed == self.flushed:
            yield
            return
        self._set(flushed, self._switches + 1)
        yield
        self._set(not flushed, self._switches - 1)

    def _set(self, flushed: bool, switches: int) -> None:
        b, self.flushed, self._switches = self.b, flushed, switches
        state = self._at_entry
        if flushed:
            state = binary(b, "or", state, literal(_FLUSH_BITS, "int32"))
        elif switches:  # the thread may have come in flushing
            state = binary(b, "and", state, literal(~_FLUSH_BITS, "int32"))
        b.declare("void", "llvm.x86.sse.ldmxcsr", "ptr")
        b.do(f"store {state}, {self._slot}", f"call void @llvm.x86.sse.ldmxcsr({self._slot})")

    @cached_property
    def _slot(self) -> LlvmValue:
        return self.b.alloca("int32", 1)

    @cached_property
    def _at_entry(self) -> LlvmValue:
        self.b.declare("void", "llvm.x86.sse.stmxcsr", "ptr")
        self.b.do_first(f"call void @llvm.x86.sse.stmxcsr({self._slot})")
        return self.b.pure(f"load i32, {self._slot}", "int32", 0)


class Emitter:
    """Emits one function. Its buffers come from `memory`, and those of its parallel loops from `scratch`."""

    def __init__(self, module: LlvmModule, memory: StackArea, scratch: StackArea) -> None:
        self.b = Builder(module)
        self.values = LlvmValues(self.b)
        self.memory, self.scratch, self.mode = memory, scratch, _FloatMode(self.b)
        self.unrolled: dict[Expr, Expr] = {}
        self._stack: dict[Buffer, LlvmValue] = {}
        self._stack_left = _FRAME_BYTES
        self._uniform: dict[int, Block] = {}
        self._rebuilt: dict[object, Expr] = {}

    def block(self, block: Block) -> None:
        b = self.b
        for statement in block:
            match statement:
                case loops.For():
                    self._loop(statement)
                case loops.If(condition, body, otherwise):
                    test = self.scalar(condition)
                    b.branch(test, partial(self.block, body), partial(self.block, otherwise))
                case loops.While(condition, body):
                    b.repeat(partial(self.scalar, condition), partial(self.block, body))
                case loops.Let(var, value):
                    self.values.variables[var] = self.scalar(value)
                case loops.Store(targets, values):
                    exprs = [self._at_these_steps(expr) for expr in (*targets, *values)]
                    for target, result in zip(exprs, self.values.of(exprs[len(targets) :])):
                        assert isinstance(target, Access)
                        self.values.store(target, result)
                case loops.Allocate():
                    self._allocate(statement)
                case loops.Subnormals(flushed, body):
                    with self.mode.switched(flushed):
                        self.block(body)
                case loops.Prefetch(buffer, offset):
                    assert isinstance(offset, Index)
                    b.declare("void", "llvm.prefetch.p0", "ptr", "i32", "i32", "i32")
                    line = self.argument(loops.access(buffer, [offset]))
                    b.do(f"call void @llvm.prefetch.p0({line}, {_READ_DATA_INTO_L2})")
                case loops.Call(symbol, arguments):
                    passed = [CONTEXT_ARGUMENT, *map(self.argument, arguments)]
                    b.declare("void", symbol, *(value.type for value in passed))
                    b.do(f"call void @{symbol}({', '.join(map(str, passed))})")
                    self.values.forget_loads()
                case loops.MatrixProduct(instruction):
                    raise ScheduleError(f"{instruction} is a GPU's instruction. Build for a CUDA target.")
                case loops.Fail(status):
                    b.leave(str(status))
        for statement in block:
            if isinstance(statement, loops.Let):
                self.values.variables.pop(statement.var, None)

    def field(self, record: LlvmValue, slot: int, dtype: str) -> LlvmValue:
        """One of a record's 8-byte fields."""
        pointer = self.b.pure(f"getelementptr i64, {record}, i64 {slot}", "ptr", 0, record)
        return self.b.pure(f"load {type_name(dtype)}, {pointer}", dtype, 0, pointer)

    def _at_these_steps(self, expr: Expr) -> Expr:
        """A part that only some unrolled loops change is rebuilt once for each of their steps."""
        free = expr.free
        if free.isdisjoint(self.unrolled) or expr in self.unrolled:
            return self.unrolled.get(expr, expr)
        if (found := self._rebuilt.get(key := (expr, *map(self.unrolled.get, free)))) is None:
            found = self._rebuilt[key] = expr.rebuild(tuple(map(self._at_these_steps, expr.args)))
        return found

    def scalar(self, expr: Expr) -> LlvmValue:
        return self.values.of([self._at_these_steps(expr)])[0]

    def argument(self, expr: Expr) -> LlvmValue:
        """An element's address, or any other expression's value."""
        if isinstance(expr, Pointer):
            address = self.scalar(expr.args[0])
            return self.b.pure(f"inttoptr {address} to ptr", "ptr", 0, address)
        expr = self._at_these_steps(expr)
        (value,) = self.values.of([index(0) if isinstance(expr, Access) else expr])
        return self.values.address(expr) if isinstance(expr, Access) else value

    def _loop(self, loop: loops.For) -> None:
        var, variables = loop.var, self.values.variables
        match loop.kind:
            case "serial":
                with self.b.loop(literal(0, "int64"), self.scalar(index(var.size))) as counter:
                    variables[var] = counter
                    self.block(loop.body)
            case "unrolled":
                for step in range(known(var.size)):
                    self.unrolled[var] = index(step)
                    self.block(loop.body)
                self.unrolled.pop(var, None)
            case "vector":
                lanes = known(var.size)
                variables[var] = LlvmValue(f"<{', '.join(f'i64 {n}' for n in range(lanes))}>", "int64", lanes)
                if id(loop) not in self._uniform:
                    uniform = rewriter(lambda expr: whole_word(whole_vector(expr, var), var))
                    self._uniform[id(loop)] = loops.map_expressions(loop.body, uniform)
                self.values.lane = var
                self.block(self._uniform[id(loop)])
                self.values.lane = None
            case "parallel":
                self._parallel(loop)
            case "thread" | "virtual":
                raise ScheduleError(
                    f"{var} is bound to {loop.thread or 'vthread'}, which a CPU lacks. Use parallel instead."
                )
        variables.pop(var, None)

    def _parallel(self, loop: loops.For) -> None:
        """The body becomes a task function, which finds all that is in scope in a closure."""
        b, name = self.b, f"{SYMBOL}.task{next(self.b.module.numbers)}"
        task = Emitter(b.module, self.scratch, self.scratch)
        task.unrolled = self.unrolled
        captured = [CONTEXT_ARGUMENT, *self.values.pointers.values(), *self.values.variables.values()]
        closure = b.alloca("int64", len(captured))
        for slot, value in enumerate(captured):
            b.do(f"store {value}, {b.pure(f'getelementptr i64, {closure}, i64 {slot}', 'ptr', 0)}")
        given = LlvmValue("%closure", "ptr")
        context, *seen = (task.field(given, slot, value.dtype) for slot, value in enumerate(captured))
        task.values.pointers.update(zip(self.values.pointers, seen))
        task.values.variables.update(zip(self.values.variables, seen[len(self.values.pointers) :]))
        share = binary(task.b, "mul", LlvmValue("%thread", "int64"), task.field(context, 3, "int64"))
        scratch = task.field(context, 2, "ptr")
        self.scratch.base = task.b.pure(f"getelementptr i8, {scratch}, {share}", "ptr", 0)
        steps = LlvmValue("%begin", "int64"), LlvmValue("%end", "int64")
        with task.mode.switched(self.mode.flushed), task.b.loop(*steps) as step:
            task.values.variables[loop.var] = step
            task.block(loop.body)
        task.b.finish(f"internal void @{name}(ptr %closure, i64 %begin, i64 %end, i64 %thread)", "ret void")
        run, pool = self.field(CONTEXT_ARGUMENT, 0, "ptr"), self.field(CONTEXT_ARGUMENT, 1, "ptr")
        count = self.scalar(index(loop.var.size))
        with self.mode.switched(False):  # the pool may start its threads now, and they keep the caller's mode
            b.do(f"call void {run.name}({pool}, ptr @{name}, {closure}, {count})")
        self.values.forget_loads()

    def _allocate(self, statement: loops.Allocate) -> None:
        buffer, memory, pointers = statement.buffer, self.memory, self.values.pointers
        before, nbytes = memory.used, buffer.nbytes
        room = min(_STACK_BYTES, self._stack_left)
        if buffer not in self._stack and isinstance(nbytes, int) and nbytes <= room:
            self._stack[buffer] = self.b.alloca(stored_type(buffer.dtype), known(buffer.elements))
            self._stack_left -= nbytes
        if buffer in self._stack:  # the copies of an unrolled loop take turns in it
            pointers[buffer] = self._stack[buffer]
        else:
            assert memory.base is not None
            offset = self.scalar(before)
            pointers[buffer] = self.b.pure(f"getelementptr i8, {memory.base}, {offset}", "ptr", 0, offset)
            memory.used += ceil_div(nbytes, 64) * 64
            memory.peak = maximum(memory.peak, memory.used)
        self.values.forget_loads()
        self.block(statement.body)
        memory.used = before
        del pointers[buffer]
