"""What the compiler hands to the runtime, and the contract between them.

The objects define `i32 tw_main(ptr context, ptr constants, ptr arena, ptr tensors)`:

- `tensors` is an array of pointers, inputs then outputs: C-contiguous, aligned to an element only.
  The entry writes to no input but one that is `in_place`.
- The result is 0, k > 0 for `failures[k - 1]`, or OUT_OF_MEMORY.
- `context` is `{ptr parallel_for, ptr pool, ptr scratch, i64 scratch_stride, i64 threads, ptr allocate,
  ptr release, ptr sizes, ptr blocks, ptr profile}`. Fields are only ever appended, so saved programs
  keep working.
- `void parallel_for(ptr pool, ptr task, ptr closure, i64 count)` calls
  `void task(ptr closure, i64 begin, i64 end, i64 thread)` over disjoint ranges that cover
  [0, count). The caller is thread 0, and a task owns `scratch + thread * scratch_stride`.
  Regions are never nested.
- `sizes` is an array of i64. The caller gives one for each name in the inputs' shapes, in the order that
  they first appear. After those, the entry writes each symbolic dimension of each output. It also
  writes the pointer of such an output, which is to one of its blocks and holds until the next call.
- `blocks` is an array of `{ptr start, i64 bytes, ptr allocated}`, all 0 before the first call. The entry
  grows them with `allocate` and `release`, which are as C's malloc and free, and may move `scratch` into
  one. Whoever drops a context releases each block's `allocated`. From version 4 of the `.tw` file on, the
  first blocks hold nothing but the outputs with symbolic dimensions, in order.
- `profile` is null, or `void profile(i64 kernel, i64 operations, i64 weight_bytes, i64 other_bytes)`. The
  entry calls it just before each of `kernels`, with the work of that call, and with FINISHED just after.
"""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import printable
from tilewright.runtime.files import SourceFile
from tilewright.runtime.host import architecture
from tilewright.runtime.memory import allocate

if TYPE_CHECKING:
    from tilewright.runtime.model import LocalEngine

ENTRY = "tw_main"
OUT_OF_MEMORY = -1
FINISHED = -1
STATE_ROOM = 1024  # the capacity of a state that is made up, for timing
BLOCK_FIELDS = 3
RUN_NUMBER = ""  # names a last input, an int64 that counts the runs, if a program draws random numbers

# As the context's `profile`. A GPU's engine gives the kernel's nanoseconds after FINISHED, where a CPU has 0.
ProfileHook: TypeAlias = Callable[[int, int, int, int], None]


@dataclass(frozen=True)
class TensorSpec:
    """The name, shape and NumPy type name of an input or an output. A size that is text is symbolic.

    Its `kind` is "tensor", "sequence", "optional" or "optional sequence". The shape and the type are those
    of each tensor that it holds, and the shape is ("...",) if their rank varies. An input that is `in_place`
    is a language model's state, which a run changes.
    """

    name: str
    shape: tuple[int | str, ...]
    dtype: str
    kind: str = field(default="tensor", repr=False)
    holds: "TensorSpec | None" = field(default=None, repr=False)  # see `containers.py`
    in_place: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        if self.dtype not in np.sctypeDict:
            importlib.import_module("ml_dtypes")  # which teaches NumPy names such as bfloat16

    def __reduce__(self) -> tuple[object, ...]:
        return TensorSpec, tuple(vars(self).values())  # so that the other process learns them too

    @property
    def type_text(self) -> str:
        return self.dtype if self.kind == "tensor" else f"{self.kind} of {self.dtype}"

    @property
    def is_sequence(self) -> bool:
        return self.kind.endswith("sequence")

    @property
    def is_optional(self) -> bool:
        return self.kind.startswith("optional")

    @property
    def symbolic_dims(self) -> list[str]:
        return [n for n in self.shape if isinstance(n, str)]

    def shape_with(self, sizes: Iterable[int] = ()) -> tuple[int, ...]:
        """The shape, with the next of `sizes` for each symbolic dimension."""
        remaining = iter(sizes)
        return tuple([next(remaining) if isinstance(n, str) else n for n in self.shape])

    def __str__(self) -> str:
        return printable(f"{self.name}: {self.type_text}[{', '.join(map(str, self.shape))}]")


@dataclass(frozen=True)
class KernelSpec:
    """What a kernel is, for a profile."""

    name: str  # of the model's tensor that it computes
    operators: tuple[str, ...]
    shapes: str  # of its main operands and its result
    arithmetic: str  # the dot-product instruction or the type in which it sums products, if it does


@dataclass(frozen=True, eq=False)
class Program:
    """A model compiled for a CPU, as plain data. Its properties and methods are also `GpuProgram`'s."""

    triple: str
    features: tuple[str, ...]  # LLVM's names for the instruction sets that the host must have
    objects: tuple[bytes, ...] = field(repr=False)  # PIC; may refer to each other, libc and libm
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]  # names may repeat
    constants: NDArray[np.uint8] = field(repr=False)  # from `allocate`, so page-aligned
    arena_bytes: int
    scratch_bytes: int  # for each thread; a multiple of 64
    failures: tuple[str, ...]
    threads: int  # the count it was scheduled for; any count gives the right answer
    blocks: int = 0
    kernels: tuple[KernelSpec, ...] | None = field(default=None, repr=False)  # None if it cannot be profiled
    language: str = field(default="", repr=False)  # of a decoder: its tokenizer and the like, as JSON
    precision: str = (
        "float32"  # that its layers were lowered to, which is "mixed" after tuning to a tolerance
    )
    kind: ClassVar[Literal["cpu"]] = "cpu"  # of the device that runs it

    @property
    def arch(self) -> str:
        return self.triple

    @property
    def images(self) -> tuple[bytes, ...]:
        """All of its code."""
        return self.objects

    @property
    def kernel_specs(self) -> tuple[KernelSpec, ...] | None:
        """By the numbers that a profile gives them. A file from before version 3 has none."""
        return self.kernels

    def same_code(self, other: object) -> bool:
        return isinstance(other, Program) and self.objects == other.objects

    def on_device(self, ordinal: int) -> "Program":
        """For one of the machine's devices of its kind. There is only one CPU."""
        return self

    def realigned(self) -> "Program":
        """After unpickling, which leaves the constants at any address."""
        constants = allocate(self.constants.size)
        constants[:] = self.constants
        return replace(self, constants=constants)

    def engine(self, threads: int | None = None, sources: tuple[SourceFile, ...] = ()) -> "LocalEngine":
        """What runs it on this machine. `sources` are the files that it came from."""
        from tilewright.runtime.cpu import CpuEngine  # which imports this module

        if architecture(self.triple) == "wasm32":
            from tilewright.runtime.wasm.node import NodeEngine

            return NodeEngine(self, threads, sources)
        return CpuEngine(self, threads, sources)
