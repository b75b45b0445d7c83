"""Hardware instructions that a schedule can ask for, each described by the loop that it equals."""

from dataclasses import dataclass

from tilewright.ir.expr import Load, value_of
from tilewright.ir.stage import Kernel, Stage, narrow_operands
from tilewright.target.cpu import Cpu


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
    if not (operands := narrow_operands(stage, dot.operands)):
        return False
    b = operands[1]
    return not dot.widened_by or (isinstance(b, Load) and b.array in kernel.small and not value_of(b.outside))
