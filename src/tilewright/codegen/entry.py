"""A program's entry as LLVM IR. A long one is cut into functions, since LLVM's time on one is quadratic."""

from collections.abc import Mapping
from itertools import groupby
from typing import TypeVar

from tilewright.codegen.builder import Module, Value
from tilewright.codegen.function import CONTEXT, CONTEXT_ARGUMENT, TENSORS, Emitter, Region, flattened
from tilewright.ir.loops import Block, Buffer, Function, Let
from tilewright.ir.node import Expr
from tilewright.runtime import ENTRY

_LONGEST = 96  # statements in a block
_WORTH_A_CALL = 8
K = TypeVar("K")


def emit_entry(function: Function, views: Mapping[Buffer, Expr] = {}) -> str:
    """A program's steps. Its buffers are the constants, the arena, and then the inputs and outputs.

    It may also use CONTEXT, TENSORS and `views`, each of which starts at an element or a pointer.
    """
    emitter, table = _EntryEmitter(Module()), Value("%tensors", "ptr")
    tensors = [emitter.field(table, i, "ptr") for i in range(len(function.buffers) - 2)]
    pointers = [Value("%constants", "ptr"), Value("%arena", "ptr"), *tensors]
    emitter.values.pointers.update(zip(function.buffers, pointers))
    emitter.values.pointers.update({CONTEXT: CONTEXT_ARGUMENT, TENSORS: table})
    for view, start in views.items():
        emitter.values.pointers[view] = emitter.argument(start)
    emitter.block(flattened(function.body))
    emitter.b.finish(f"i32 @{ENTRY}({CONTEXT_ARGUMENT}, ptr %constants, ptr %arena, {table})", "ret i32 0")
    return str(emitter.b.module)


class _EntryEmitter(Emitter):
    def __init__(self, module: Module) -> None:
        super().__init__(module, Region(None), Region(None))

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
        b.branch(Value(f"{status}.failed", "bool"), lambda: b.do(f"ret i32 {status}", f"{b.fresh()[1:]}:"))
        self.values.forget_loads()


class _Parameters(dict[K, Value]):
    """What a part reads of its caller's becomes a parameter. `passed` gives each one's argument."""

    def __init__(self, outer: Mapping[K, Value], passed: dict[Value, Value]) -> None:
        self._outer, self._passed = outer, passed

    def __missing__(self, key: K) -> Value:
        argument = self._outer[key]
        self[key] = parameter = Value(f"%given{len(self._passed)}", argument.dtype)
        self._passed[parameter] = argument
        return parameter
