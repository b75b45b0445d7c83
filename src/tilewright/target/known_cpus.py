"""The CPUs that a target may name, and the one that we run on. The oldest LLVM we support knows each name."""

import dataclasses
import functools
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from tilewright.errors import UnsupportedError
from tilewright.runtime.host import architecture, host_features, host_triple, sysctl
from tilewright.target.cpu import INSTRUCTION_SETS, UNWANTED


@dataclass(frozen=True)
class Chip:
    """A typical part of its family. What the instruction sets build on is implied."""

    architecture: str
    instruction_sets: frozenset[str]
    fma_bytes: int  # the width of all its FMA pipes together
    l1: int
    l2: int
    l3: int


_V2 = "sse4.2 popcnt"
_V3 = f"{_V2} avx2 fma f16c bmi bmi2 lzcnt movbe"
_V4 = f"{_V3} avx512cd avx512dq avx512bw avx512vl"
_ICE_LAKE = f"{_V4} avx512vnni avx512ifma avx512vbmi avx512vbmi2 avx512bitalg avx512vpopcntdq gfni"
_ALDER_LAKE = f"{_V3} avxvnni gfni"
_SAPPHIRE_RAPIDS = f"{_ICE_LAKE} avx512bf16 avx512fp16 avxvnni"
_ARM_8_2 = "lse rdm rcpc dotprod fullfp16"
_ARM_8_4 = f"{_ARM_8_2} complxnum fp16fml"

# Names: (instruction sets, FMA bytes a cycle, L1 KiB, L2 KiB, L3 MiB)
_TABLE = {
    "x86_64": {
        "x86-64": ("sse2", 16, 32, 256, 8),
        "x86-64-v2 nehalem westmere": (_V2, 16, 32, 256, 8),
        "sandybridge": (f"{_V2} avx", 32, 32, 256, 8),
        "ivybridge": (f"{_V2} f16c", 32, 32, 256, 8),
        "x86-64-v3 haswell core-avx2 broadwell skylake": (_V3, 64, 32, 256, 8),
        "x86-64-v4 skylake-avx512": (_V4, 128, 32, 1024, 32),
        "cascadelake": (f"{_V4} avx512vnni", 128, 32, 1024, 32),
        "cooperlake": (f"{_V4} avx512vnni avx512bf16", 128, 32, 1024, 32),
        "icelake-client rocketlake": (_ICE_LAKE, 64, 48, 512, 8),
        "tigerlake": (_ICE_LAKE, 64, 48, 1280, 12),
        "icelake-server": (_ICE_LAKE, 128, 48, 1280, 48),
        "sapphirerapids emeraldrapids graniterapids": (_SAPPHIRE_RAPIDS, 128, 48, 2048, 96),
        "alderlake": (_ALDER_LAKE, 64, 48, 1280, 24),
        "raptorlake meteorlake arrowlake lunarlake": (_ALDER_LAKE, 64, 48, 2048, 24),
        "znver1": (_V3, 32, 32, 512, 8),
        "znver2": (_V3, 64, 32, 512, 16),
        "znver3": (_V3, 64, 32, 512, 32),
        "znver4": (f"{_ICE_LAKE} avx512bf16", 64, 32, 1024, 32),
        "znver5": (f"{_ICE_LAKE} avx512bf16 avxvnni", 128, 48, 1024, 32),
    },
    "aarch64": {
        "generic": ("neon", 32, 32, 512, 4),
        "cortex-a53": ("neon", 16, 32, 512, 0),
        "cortex-a55": (_ARM_8_2, 16, 32, 128, 2),
        "cortex-a57 cortex-a72 cortex-a73": ("neon", 16, 32, 1024, 0),
        "cortex-a76 cortex-a77 cortex-a78": (_ARM_8_2, 32, 64, 512, 2),
        "cortex-x1": (_ARM_8_2, 64, 64, 1024, 4),
        "neoverse-n1": (_ARM_8_2, 32, 64, 1024, 32),
        "neoverse-n2": (f"{_ARM_8_4} bf16 i8mm", 32, 64, 1024, 32),
        "neoverse-v1": (f"{_ARM_8_4} bf16 i8mm", 64, 64, 1024, 32),
        "neoverse-v2": (f"{_ARM_8_4} bf16 i8mm", 64, 64, 2048, 36),
        # Four cores share Apple's L2, and it is the last level that they can count on.
        "apple-m1": (f"{_ARM_8_4} sha3", 64, 128, 3072, 12),
        "apple-m2 apple-m3 apple-m4": (f"{_ARM_8_4} sha3 bf16 i8mm", 64, 128, 4096, 16),
    },
}

CHIPS = {
    # With no third level, the second is the shared one.
    name: Chip(architecture, frozenset(sets.split()), fma_bytes, l1 << 10, l2 << 10, l3 << 20 or l2 << 10)
    for architecture, rows in _TABLE.items()
    for names, (sets, fma_bytes, l1, l2, l3) in rows.items()
    for name in names.split()
}

GENERIC = {"x86_64": "x86-64", "aarch64": "generic"}


@functools.cache
def detect_host() -> tuple[str, Chip]:
    """The host's name for LLVM, and what it really offers: a virtual machine may hide features."""
    family = architecture(host_triple())
    if family not in INSTRUCTION_SETS:
        raise UnsupportedError(
            f"cannot compile for this machine ({host_triple()}) yet: only for x86-64 and AArch64."
        )
    offered = host_features().intersection(INSTRUCTION_SETS[family]) - UNWANTED
    name = str(llvm.get_host_cpu_name())
    if name not in CHIPS or CHIPS[name].architecture != family:
        # An unlisted name could switch on instructions that we do not know to check for.
        levels = {"avx512f": "x86-64-v4", "avx2": "x86-64-v3", "sse4.2": "x86-64-v2"}
        name = next((level for feature, level in levels.items() if feature in offered), GENERIC[family])
    chip = CHIPS[name]
    caches = _macos_caches() if sys.platform == "darwin" else linux_caches(Path("/sys/devices/system/cpu"))
    l1, l2, l3 = caches.get(1) or chip.l1, caches.get(2) or chip.l2, caches.get(3) or chip.l3
    return name, dataclasses.replace(chip, instruction_sets=offered, l1=l1, l2=l2, l3=l3)


def linux_caches(cpus: Path) -> dict[int, int]:
    """The first core's data caches: bytes by level."""
    sizes = {}
    for cache in cpus.glob("cpu0/cache/index*"):
        try:
            kind, level, size = ((cache / name).read_text().strip() for name in ("type", "level", "size"))
        except OSError:
            continue
        if kind != "Instruction" and level.isdigit() and (match := re.fullmatch(r"(\d+)([KM])", size)):
            sizes[int(level)] = int(match[1]) << (10 if match[2] == "K" else 20)
    return sizes


def _macos_caches() -> dict[int, int]:
    if shared := sysctl("hw.perflevel0.l2cachesize"):  # the performance cores'
        sharers = sysctl("hw.perflevel0.cpusperl2") or 1
        return {1: sysctl("hw.perflevel0.l1dcachesize"), 2: shared // sharers, 3: sysctl("hw.l3cachesize")}
    return {1: sysctl("hw.l1dcachesize"), 2: sysctl("hw.l2cachesize"), 3: sysctl("hw.l3cachesize")}
