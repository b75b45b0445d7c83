"""A program's entry as LLVM IR. A long one is outlined in parts, since LLVM's time on one is quadratic."""

from collections.abc import Mapping
from itertools import groupby
from typing import TypeVar

from tilewright.codegen.builder import LlvmModule, LlvmValue
from tilewright.codegen.function import CONTEXT, CONTEXT_ARGUMENT, TENSORS, Emitter, StackArea, flattened
from tilewright.ir.loops import Block, Buffer, Let, LoopFunction
from tilewright.ir.node import Expr
from tilewright.runtime import ENTRY
from tilewright.runtime.host import architecture, platform
from tilewright.runtime.memory import HUGE_PAGE

_LONGEST = 96  # statements in a block
_WORTH_A_CALL = 8
_MADV_HUGEPAGE = 14
K = TypeVar("K")

RESERVE, COPY = "tw_reserve", "tw_copy"


def block_functions(triple: str) -> str:
    """What an entry calls for memory whose size only a run knows. `runtime/program.py` has the contract.

    A block that must grow gets half as much again, or a sixteenth in 32 bits, so that a growing cache or
    stack seldom moves. If that memory is not to be had, the block stays as it was. On Linux a large one asks
    for huge pages, as the arena does.
    """
    large, advice, declaration = -1, "", ""
    if platform(triple)[1] == "linux":
        large, declaration = HUGE_PAGE // 2, "declare i32 @madvise(ptr, i64, i32)"
        advice = f"call i32 @madvise(ptr %start, i64 %length, i32 {_MADV_HUGEPAGE})"
    return f"""
{declaration}
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

define void @{COPY}(ptr %context, ptr %to, ptr %from, i64 %bytes) nounwind {{
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %bytes, i1 false)
  ret void
}}

define void @{RESERVE}(ptr %context, ptr %block, i64 %bytes, i64 %kept) nounwind {{
  %allocate.field = getelementptr i64, ptr %context, i64 5
  %allocate = load ptr, ptr %allocate.field
  %more = lshr i64 %bytes, {4 if architecture(triple) == "wasm32" else 1}
  %room = add i64 %bytes, %more
  %large = icmp uge i64 %bytes, {large}
  %unit = select i1 %large, i64 {HUGE_PAGE}, i64 64
  %mask = sub i64 0, %unit
  %spare = sub i64 %unit, 1
  %rounded = add i64 %room, %spare
  %length = and i64 %rounded, %mask
  %asked = add i64 %length, %unit
  %raw = call ptr %allocate(i64 %asked)
  %failed = icmp eq ptr %raw, null
  br i1 %failed, label %done, label %move
move:
  %number = ptrtoint ptr %raw to i64
  %past = add i64 %number, %spare
  %aligned = and i64 %past, %mask
  %start = inttoptr i64 %aligned to ptr
  br i1 %large, label %advise, label %copy
advise:
  {advice}
  br label %copy
copy:
  %old = load ptr, ptr %block
  call void @llvm.memcpy.p0.p0.i64(ptr %start, ptr %old, i64 %kept, i1 false)
  %release.field = getelementptr i64, ptr %context, i64 6
  %release = load ptr, ptr %release.field
  %room.field = getelementptr i64, ptr %block, i64 1
  %raw.field = getelementptr i64, ptr %block, i64 2
  %old.raw = load ptr, ptr %raw.field
  call void %release(ptr %old.raw)
  store ptr %start, ptr %block
  store i64 %room, ptr %room.field
  store ptr %raw, ptr %raw.field
  br label %done
done:
  ret void
}}
"""


# What an entry calls to tell a profiler, if there is one, about each kernel.
PROFILE = "tw_observe"
PROFILE_FUNCTION = f"""
define void @{PROFILE}(ptr %context, i64 %kernel, i64 %operations, i64 %weights, i64 %others) nounwind {{
  %field = getelementptr i64, ptr %context, i64 9
  %profile = load ptr, ptr %field
  %absent = icmp eq ptr %profile, null
  br i1 %absent, label %done, label %tell
tell:
  call void %profile(i64 %kernel, i64 %operations, i64 %weights, i64 %others)
  br label %done
done:
  ret void
}}
"""


def emit_entry(function: LoopFunction, views: Mapping[Buffer, Expr] = {}) -> str:
    """A program's steps. Its buffers are the constants, the arena, and then the inputs and outputs.

    It may also use CONTEXT, TENSORS and `views`, each of which starts at an element or a pointer.
    """
    emitter, table = _EntryEmitter(LlvmModule()), LlvmValue("%tensors", "ptr")
    tensors = [emitter.field(table, i, "ptr") for i in range(len(function.buffers) - 2)]
    pointers = [LlvmValue("%constants", "ptr"), LlvmValue("%arena", "ptr"), *tensors]
    emitter.values.pointers.update(zip(function.buffers, pointers))
    emitter.values.pointers.update({CONTEXT: CONTEXT_ARGUMENT, TENSORS: table})
    for view, start in views.items():
        emitter.values.pointers[view] = emitter.argument(start)
    emitter.block(flattened(function.body))
    emitter.b.finish(f"i32 @{ENTRY}({CONTEXT_ARGUMENT}, ptr %constants, ptr %arena, {table})", "ret i32 0")
    return str(emitter.b.module)


class _EntryEmitter(Emitter):
    def __init__(self, module: LlvmModule) -> None:
        super().__init__(module, StackArea(None), StackArea(None))

    def block(self, block: Block) -> None:
        if len(block) <= _LONGEST:
            return super().block(block)
        for binds, found in groupby(block, key=lambda statement: isinstance(statement, Let)):
            run = tuple(found)
            if binds:
                for let in run:
                    assert isinstance(let, Let)
                    self.values.variables[let.var] = self.scalar(let.value)
            elif len(run) < _WORTH_A_CALL:
                super().block(run)
            else:
                for start in range(0, len(run), _LONGEST):
                    self._outline(run[start : start + _LONGEST])

    def _outline(self, block: Block) -> None:
        b, passed = self.b, {CONTEXT_ARGUMENT: CONTEXT_ARGUMENT}
        part, name, status = _EntryEmitter(b.module), f"{ENTRY}.part{next(b.module.numbers)}", b.fresh()
        part.values.pointers = _Parameters(self.values.pointers, passed)
        part.values.variables = _Parameters(self.values.variables, passed)
        part.block(block)
        part.b.finish(f"internal i32 @{name}({', '.join(map(str, passed))})", "ret i32 0")
        b.do(f"{status} = call i32 @{name}({', '.join(map(str, passed.values()))})")
        b.do(f"{status}.failed = icmp ne i32 {status}, 0")
        b.branch(LlvmValue(f"{status}.failed", "bool"), lambda: b.leave(status))
        self.values.forget_loads()


class _Parameters(dict[K, LlvmValue]):
    """What a part reads of its caller's becomes a parameter. `passed` gives each one's argument."""

    def __init__(self, outer: Mapping[K, LlvmValue], passed: dict[LlvmValue, LlvmValue]) -> None:
        self._outer, self._passed = outer, passed

    def __missing__(self, key: K) -> LlvmValue:
        argument = self._outer[key]
        self[key] = parameter = LlvmValue(f"%given{len(self._passed)}", argument.dtype)
        self._passed[parameter] = argument
        return parameter
