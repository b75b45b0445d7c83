"""The instructions that a schedule can `tensorize` with, each described by the loop that it equals.

To add a CPU's dot product, add a row to `INSTRUCTIONS`. Legality, lowering, code generation and the automatic
spaces all work from that row.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from tilewright.ir.expr import Load, Op, itemsize, value_of
from tilewright.ir.node import Expr
from tilewright.ir.stage import Kernel, Stage, factors, narrow_operands
from tilewright.target.cpu import Cpu
from tilewright.target.gpu import Gpu


class OperandLayout(Enum):
    """Where an instruction finds an operand."""

    WORDS = auto()  # in a vector register, with the k terms of each sum side by side in a 32-bit lane
    ONE_WORD = auto()  # the same, or else in one lane of a register, which the instruction broadcasts
    TWO_ROWS = auto()  # in a vector register, with the k terms of one row or column in each half
    FRAGMENTS = auto()  # spread over the registers of a warp
    SHARED = auto()  # in shared memory, which it reads by itself while the threads go on


@dataclass(frozen=True)
class TensorInstruction:
    """for i < m, j < n, r < k: c[i, j] += C(a[i, r]) * C(b[r, j]), where C is the accumulator's type."""

    m: int
    n: int
    k: int
    types: tuple[str, str, str]  # of a, b and c
    layouts: tuple[OperandLayout, OperandLayout]  # of a and b

    @property
    def accumulator(self) -> str:
        return self.types[2]

    def operands(self, stage: Stage) -> tuple[Expr, Expr] | None:
        """a and b, if the stage sums their products in the accumulator's type."""
        match factors(stage):
            case (Op(name="cast", args=(x,)) as wide, Op(name="cast", args=(y,))):
                for a, b in ((x, y), (y, x)):
                    if (a.dtype, b.dtype, wide.dtype) == self.types:
                        return a, b
        return None


@dataclass(frozen=True)
class DotInstruction(TensorInstruction):
    """A CPU's, where n is the lanes of a vector. If m is 1, each lane may also have an `a` of its own.

    If m is 2, it stands for two machine instructions, each of which sums two rows by two columns.
    """

    feature: str  # that the CPU must have, by LLVM's name
    intrinsic: str  # LLVM's name for it, without "llvm."
    spelt_as: str  # the element type that the intrinsic declares for a and b
    accumulates: bool = True  # whether the intrinsic takes c too, or an addition must follow
    # The intrinsic may give sums of pairs in 16 bits, which the instruction named here then adds up. Those
    # would saturate, so b must be among the kernel's `small` constants.
    widened_by: str = ""

    @property
    def issues(self) -> int:
        """How many machine instructions it takes for each row."""
        if self.widened_by:
            return 3
        return 1 if self.accumulates else 2

    def suits(self, stage: Stage, kernel: Kernel) -> bool:
        """Whether it gives the stage's sums, with no saturation."""
        if not (operands := self.operands(stage)):
            return False
        b = operands[1]
        is_small = isinstance(b, Load) and b.array in kernel.small and not value_of(b.outside)
        return is_small or not self.widened_by


@dataclass(frozen=True)
class ThreadDot(TensorInstruction):
    """A GPU's dot product of four bytes, which each thread runs by itself."""

    architectures: str  # a pattern for those that have it
    mixes_signs: bool  # whether either operand may also be unsigned

    def takes(self, types: Sequence[str]) -> bool:
        return set(types) <= ({"int8", "uint8"} if self.mixes_signs else {"int8"})

    def operands(self, stage: Stage) -> tuple[Expr, Expr] | None:
        found = narrow_operands(stage)
        return found if found and self.takes([x.dtype for x in found]) else None


@dataclass(frozen=True)
class MatrixInstruction(TensorInstruction):
    """A tensor core's. A schedule gives it any multiple of m, n and k, where k is twice as many for bytes.

    Within each tile of m rows by 8 columns, thread t holds four accumulators: in the rows
    16 * (t // 32) + t % 32 // 4 and 8 below that, and in the column 2 * (t % 4) and the next.
    """

    most_columns: int
    threads: int  # that run it together
    capabilities: Mapping[tuple[str, ...], range]  # of the CUDA devices that have it, by the types of a and b

    @property
    def asynchronous(self) -> bool:
        return OperandLayout.SHARED in self.layouts

    def operands(self, stage: Stage) -> tuple[Expr, Expr] | None:
        found = narrow_operands(stage)
        return found if found and (found[0].dtype, found[1].dtype) in self.capabilities else None

    def depth(self, dtype: str) -> int:
        return self.k * 2 // itemsize(dtype)

    def fits(self, rows: float, columns: float, depth: float, dtype: str) -> bool:
        whole = rows % self.m == columns % self.n == depth % self.depth(dtype) == 0
        return whole and min(rows, columns, depth) > 0 and columns <= self.most_columns


_BYTES = "uint8", "int8", "int32"
_SIGNED_BYTES = "int8", "int8", "int32"
_SHORTS = "int16", "int16", "int32"
_BFLOATS = "bfloat16", "bfloat16", "float32"
_HALVES = "float16", "float16", "float32"

_WORDS = OperandLayout.WORDS, OperandLayout.WORDS
_BY_LANE = OperandLayout.ONE_WORD, OperandLayout.ONE_WORD
_TWO_ROWS = OperandLayout.TWO_ROWS, OperandLayout.TWO_ROWS
_FRAGMENTS = OperandLayout.FRAGMENTS, OperandLayout.FRAGMENTS
_SHARED = OperandLayout.SHARED, OperandLayout.SHARED

INSTRUCTIONS = {
    "vpdpbusd": DotInstruction(1, 16, 4, _BYTES, _WORDS, "avx512vnni", "x86.avx512.vpdpbusd.512", "int32"),
    "vpdpbusd256": DotInstruction(1, 8, 4, _BYTES, _WORDS, "avxvnni", "x86.avx512.vpdpbusd.256", "int32"),
    "vpdpwssd": DotInstruction(1, 16, 2, _SHORTS, _WORDS, "avx512vnni", "x86.avx512.vpdpwssd.512", "int32"),
    "vpdpwssd256": DotInstruction(1, 8, 2, _SHORTS, _WORDS, "avxvnni", "x86.avx512.vpdpwssd.256", "int32"),
    "vpmaddubsw512": DotInstruction(
        1, 16, 4, _BYTES, _WORDS, "avx512bw", "x86.avx512.pmaddubs.w.512", "int8", False, "vpmaddwd512"
    ),
    "vpmaddwd512": DotInstruction(
        1, 16, 2, _SHORTS, _WORDS, "avx512bw", "x86.avx512.pmaddw.d.512", "int16", accumulates=False
    ),
    "vpmaddubsw": DotInstruction(
        1, 8, 4, _BYTES, _WORDS, "avx2", "x86.avx2.pmadd.ub.sw", "int8", False, widened_by="vpmaddwd"
    ),
    "vpmaddwd": DotInstruction(1, 8, 2, _SHORTS, _WORDS, "avx2", "x86.avx2.pmadd.wd", "int16", False),
    "pmaddwd": DotInstruction(1, 4, 2, _SHORTS, _WORDS, "sse2", "x86.sse2.pmadd.wd", "int16", False),
    "i32x4.dot_i16x8_s": DotInstruction(1, 4, 2, _SHORTS, _WORDS, "simd128", "wasm.dot", "int16", False),
    "sdot": DotInstruction(
        1, 4, 4, _SIGNED_BYTES, _BY_LANE, "dotprod", "aarch64.neon.sdot.v4i32.v16i8", "int8"
    ),
    "smmla": DotInstruction(
        2, 4, 8, _SIGNED_BYTES, _TWO_ROWS, "i8mm", "aarch64.neon.smmla.v4i32.v16i8", "int8"
    ),
    "vdpbf16ps": DotInstruction(
        1, 16, 2, _BFLOATS, _WORDS, "avx512bf16", "x86.avx512bf16.dpbf16ps.512", "bfloat16"
    ),
    "bfdot": DotInstruction(
        1, 4, 2, _BFLOATS, _BY_LANE, "bf16", "aarch64.neon.bfdot.v4f32.v8bf16", "bfloat16"
    ),
    "bfmmla": DotInstruction(2, 4, 4, _BFLOATS, _TWO_ROWS, "bf16", "aarch64.neon.bfmmla", "bfloat16"),
}

THREAD_DOTS = {
    "dp4a": ThreadDot(1, 1, 4, _SIGNED_BYTES, _WORDS, r"sm_\d+", mixes_signs=True),
    "sdot4": ThreadDot(
        1, 1, 4, _SIGNED_BYTES, _WORDS, r"gfx(90[68a]|9[45].|101[12]|103.)", mixes_signs=False
    ),
    "sudot4": ThreadDot(1, 1, 4, _SIGNED_BYTES, _WORDS, r"gfx1(1..|20.)", mixes_signs=True),
}

_FROM_TURING, _FROM_AMPERE, _HOPPER = range(75, 1000), range(80, 1000), range(90, 91)
_MMA_TYPES = {
    _HALVES[:2]: _FROM_TURING,
    _BFLOATS[:2]: _FROM_AMPERE,
    **dict.fromkeys(itertools.product(("uint8", "int8"), repeat=2), _FROM_TURING),
}
MATRIX_INSTRUCTIONS = {
    "mma.sync": MatrixInstruction(16, 16, 16, _HALVES, _FRAGMENTS, 256, 32, _MMA_TYPES),
    "wgmma": MatrixInstruction(
        64, 16, 16, _HALVES, _SHARED, 256, 128, dict.fromkeys((_HALVES[:2], _BFLOATS[:2]), _HOPPER)
    ),
}


def dot_named(name: str) -> TensorInstruction:
    """A CPU's or a GPU's."""
    return THREAD_DOTS.get(name) or INSTRUCTIONS[name]


def usable_instructions(cpu: Cpu) -> dict[str, DotInstruction]:
    """Fastest first, by the products for each machine instruction."""
    features = cpu.required_features
    usable = [(name, dot) for name, dot in INSTRUCTIONS.items() if dot.feature in features]
    return dict(sorted(usable, key=lambda row: -row[1].n * row[1].k / row[1].issues))


def byte_instruction(cpu: Cpu) -> tuple[str, DotInstruction] | None:
    """The fastest that sums four products of bytes, with its name."""
    rows = usable_instructions(cpu).items()
    return next(((name, dot) for name, dot in rows if (dot.m, dot.types[1]) == (1, "int8")), None)


def matrix_instructions(gpu: Gpu, types: tuple[str, ...] = _HALVES[:2]) -> list[str]:
    """Those that it has for operands of these types."""
    rows = MATRIX_INSTRUCTIONS.items()
    return [name for name, found in rows if gpu.capability in found.capabilities.get(types, ())]


def thread_dot(gpu: Gpu, types: Sequence[str] = ("int8",)) -> str | None:
    """The one that it has for operands of these types."""
    rows = THREAD_DOTS.items()
    return next(
        (name for name, x in rows if re.fullmatch(x.architectures, gpu.arch) and x.takes(types)), None
    )


def copies_asynchronously(gpu: Gpu) -> bool:
    """Whether it can fill shared memory from global memory with no thread waiting."""
    return gpu.capability >= 80
