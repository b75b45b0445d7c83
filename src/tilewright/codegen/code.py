"""What a kernel's code offers on any back end, and that code for a CPU."""

from collections.abc import Collection, Mapping
from functools import cached_property, lru_cache
from typing import Protocol

from tilewright.codegen.entry import emit_entry
from tilewright.codegen.function import SYMBOL, emit_kernel
from tilewright.codegen.objects import assembly, cached_object, compile_object
from tilewright.errors import TargetError
from tilewright.ir.index import Var, index, resolve
from tilewright.ir.loops import Call, LoopFunction, access, flat_buffer
from tilewright.runtime import Program, TensorSpec, allocate
from tilewright.runtime.gpu import GpuProgram
from tilewright.target import Cpu
from tilewright.target.instructions import INSTRUCTIONS

_entry_object = lru_cache(maxsize=64)(compile_object)  # most candidates of a task have the same


class KernelCode(Protocol):
    """What any back end makes of a kernel's loops."""

    @property
    def forms(self) -> tuple[str, ...]:
        """The texts that `source` can give."""

    @property
    def instructions(self) -> Collection[str]:
        """The dot-product instructions that it uses."""

    def source(self, form: str) -> str: ...

    def build(self) -> object:
        """Run the native compiler, unless it has run."""


class RunnableCode(KernelCode, Protocol):
    def program(self, sizes: Mapping[Var, int]) -> Program | GpuProgram:
        """The kernel alone, with its buffers as they lie in memory for inputs and outputs."""


class CpuCode:
    """The kernel is compiled once, when first needed. Only the call of it depends on symbolic sizes."""

    forms = ("loops", "llvm", "asm")

    def __init__(self, function: LoopFunction, inputs: int, cpu: Cpu, cache: bool = False) -> None:
        """The function's first buffers are its `inputs`."""
        self.function = function
        self.code = emit_kernel(self.function, cpu)
        self._inputs, self._cpu, self._cache = inputs, cpu, cache
        self.instructions = self.code.instructions
        usable = [name for name, found in INSTRUCTIONS.items() if found.feature in cpu.required_features]
        for name in self.code.instructions.difference(usable):  # LLVM would end the process
            raise TargetError(
                f"the schedule uses {name}, but {cpu.device} lacks {INSTRUCTIONS[name].feature}. "
                f"It has: {', '.join(usable) or 'no instruction to tensorize with'}."
            )

    @cached_property
    def object(self) -> tuple[str, bytes]:
        """The kernel's symbol and its object file."""
        text, cpu = self.code.text, self._cpu
        return cached_object(text, cpu) if self._cache else (SYMBOL, compile_object(text, cpu))

    def build(self) -> tuple[str, bytes]:
        return self.object

    def source(self, form: str = "loops") -> str:
        if form == "loops":
            return str(self.function)
        return self.code.text if form == "llvm" else assembly(self.code.text, self._cpu)

    def program(self, sizes: Mapping[Var, int]) -> Program:
        function, cpu, (symbol, image) = self.function, self._cpu, self.object
        specs = [TensorSpec(b.name, (resolve(b.elements, sizes),), b.dtype) for b in function.buffers]
        arena, tensors = flat_buffer("arena"), [flat_buffer(spec.name) for spec in specs]
        arguments = [*(access(b, [0]) for b in (*tensors, arena)), *(index(sizes[v]) for v in function.sizes)]
        call = Call(symbol, tuple(arguments))
        entry = LoopFunction((flat_buffer("constants"), arena, *tensors), (), (call,))
        return Program(
            triple=cpu.triple,
            features=cpu.required_features,
            objects=(image, _entry_object(emit_entry(entry), cpu)),
            inputs=tuple(specs[: self._inputs]),
            outputs=tuple(specs[self._inputs :]),
            constants=allocate(0),
            arena_bytes=resolve(self.code.workspace_bytes, sizes),
            scratch_bytes=resolve(self.code.scratch_bytes, sizes),
            failures=(),
            threads=cpu.threads,
        )
