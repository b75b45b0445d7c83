"""Hardware instructions that a schedule can ask for, each described by the loop that it equals."""

from dataclasses import dataclass

from tilewright.ir.expr import Load, value_of
from tilewright.ir.stage import Kernel, Stage, integer_operands
from tilewright.target.cpu import Cpu
from tilewright.target.gpu import Gpu


@dataclass(frozen=True)
class DotInstruction:
    """for lane < lanes, r < depth: sums[lane] += int32(a[lane, r]) * int32(b[lane, r]), exactly."""

    feature: str  # of the target
    lanes: int
    depth: int
    operands: tuple[str, str]  # the types of a and b
    intrinsic: str  # LLVM's
    spelt_as: str  # the element type of the intrinsic's a and b
    accumulates: bool = False  # whether the intrinsic takes the sums too
    # The intrinsic may give sums of pairs in 16 bits, which this instruction then adds up. Those would
    # saturate, so b must be among the kernel's `small` constants.
    widened_by: str = ""
    by_lane: bool = False  # a and b commute, and the second may be one lane of a register

    @property
    def issues(self) -> int:
        """How many machine instructions it takes."""
        return 1 + (not self.accumulates) + bool(self.widened_by)


_BYTES, _SIGNED, _WORDS = ("uint8", "int8"), ("int8", "int8"), ("int16", "int16")

INSTRUCTIONS = {  # fastest first
    "vpdpbusd": DotInstruction("avx512vnni", 16, 4, _BYTES, "x86.avx512.vpdpbusd.512", "int32", True),
    "vpdpbusd256": DotInstruction("avxvnni", 8, 4, _BYTES, "x86.avx512.vpdpbusd.256", "int32", True),
    "vpdpwssd": DotInstruction("avx512vnni", 16, 2, _WORDS, "x86.avx512.vpdpwssd.512", "int32", True),
    "vpdpwssd256": DotInstruction("avxvnni", 8, 2, _WORDS, "x86.avx512.vpdpwssd.256", "int32", True),
    "vpmaddubsw512": DotInstruction(
        "avx512bw", 16, 4, _BYTES, "x86.avx512.pmaddubs.w.512", "int8", widened_by="vpmaddwd512"
    ),
    "vpmaddwd512": DotInstruction("avx512bw", 16, 2, _WORDS, "x86.avx512.pmaddw.d.512", "int16"),
    "vpmaddubsw": DotInstruction("avx2", 8, 4, _BYTES, "x86.avx2.pmadd.ub.sw", "int8", widened_by="vpmaddwd"),
    "vpmaddwd": DotInstruction("avx2", 8, 2, _WORDS, "x86.avx2.pmadd.wd", "int16"),
    "pmaddwd": DotInstruction("sse2", 4, 2, _WORDS, "x86.sse2.pmadd.wd", "int16"),
    "sdot": DotInstruction(
        "dotprod", 4, 4, _SIGNED, "aarch64.neon.sdot.v4i32.v16i8", "int8", True, by_lane=True
    ),
}


def usable_instructions(cpu: Cpu) -> dict[str, DotInstruction]:
    features = cpu.required_features
    return {name: dot for name, dot in INSTRUCTIONS.items() if dot.feature in features}


def suits(dot: DotInstruction, stage: Stage, kernel: Kernel) -> bool:
    """Whether the instruction gives the stage's sums exactly."""
    if not (operands := integer_operands(stage, dot.operands)):
        return False
    b = operands[1]
    return not dot.widened_by or (isinstance(b, Load) and b.array in kernel.small and not value_of(b.outside))


# Tensor-core instructions: sums[row, column] += left[row, depth] * right[depth, column].
#
# The operands are float16 and the sums float32. Within each tile of `rows` by 8 columns, thread t holds
# four sums: in the rows 16 * (t // 32) + t % 32 // 4 and 8 below that, the column 2 * (t % 4) and the next.


@dataclass(frozen=True)
class MatrixInstruction:
    """A schedule gives it any multiple of its rows, columns and depth."""

    rows: int
    columns: int
    depth: int
    most_columns: int
    threads: int
    capabilities: range  # of the CUDA devices that have it
    asynchronous: bool  # it reads shared memory by itself, while the threads go on

    def fits(self, rows: float, columns: float, depth: float) -> bool:
        whole = rows % self.rows == columns % self.columns == depth % self.depth == 0
        return whole and min(rows, columns, depth) > 0 and columns <= self.most_columns


MATRIX_INSTRUCTIONS = {
    "mma.sync": MatrixInstruction(16, 16, 16, 256, 32, range(75, 1000), False),
    "wgmma": MatrixInstruction(64, 16, 16, 256, 128, range(90, 91), True),
}


def matrix_instructions(gpu: Gpu) -> list[str]:
    return [name for name, found in MATRIX_INSTRUCTIONS.items() if gpu.capability in found.capabilities]


def copies_asynchronously(gpu: Gpu) -> bool:
    """Whether it can fill shared memory from global memory with no thread waiting."""
    return gpu.capability >= 80
