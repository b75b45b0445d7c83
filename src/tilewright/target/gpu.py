"""The description of a GPU that schedules and code generation work from.

Each architecture that a target may name is described by a typical card.
"""

from dataclasses import asdict, dataclass, replace
from typing import ClassVar

from tilewright.runtime.gpu.driver import Limits
from tilewright.runtime.gpu.program import GpuKind
from tilewright.runtime.gpu.webgpu_limits import LIMITS

# Name: (units; KiB shared in a block, in a unit; threads in a unit; then for a unit in a cycle: float32 FMAs,
# float16 FMAs on tensor cores, bytes from memory, bytes from the shared cache)
_CUDA = {
    "sm_75": (40, 64, 64, 1024, 64, 512, 5, 20),  # T4
    "sm_80": (108, 163, 164, 2048, 64, 1024, 10, 32),  # A100
    "sm_86": (82, 99, 100, 1536, 128, 512, 6, 20),  # RTX 3090
    "sm_87": (16, 163, 164, 1536, 128, 1024, 9, 24),  # AGX Orin
    "sm_89": (128, 99, 100, 1536, 128, 512, 3, 16),  # RTX 4090
    "sm_90": (132, 227, 228, 2048, 128, 2048, 13, 32),  # H100
    "sm_100": (148, 227, 228, 2048, 128, 4096, 26, 40),  # B200
    "sm_103": (148, 227, 228, 2048, 128, 4096, 26, 40),  # B300
    "sm_110": (20, 227, 228, 1536, 128, 4096, 8, 24),  # Thor
    "sm_120": (170, 99, 100, 1536, 128, 512, 4, 16),  # RTX 5090
    "sm_121": (48, 99, 100, 1536, 128, 512, 2, 16),  # GB10
}
_ROCM = {
    "gfx803": (36, 64, 64, 2560, 64, 0, 5, 14),  # RX 580
    "gfx906": (60, 64, 64, 2560, 64, 0, 9, 17),  # MI50
    "gfx908": (120, 64, 64, 2560, 64, 0, 7, 17),  # MI100
    "gfx90a": (104, 64, 64, 2048, 64, 0, 9, 32),  # MI210
    "gfx942": (304, 64, 64, 2048, 128, 0, 8, 32),  # MI300X
    "gfx950": (256, 160, 160, 2048, 128, 0, 13, 32),  # MI355X
    # From here on, HIP counts compute units in pairs.
    "gfx1030": (40, 64, 128, 2048, 128, 0, 6, 48),  # RX 6900 XT
    "gfx1100": (48, 64, 128, 2048, 128, 0, 8, 48),  # RX 7900 XTX
    "gfx1101": (30, 64, 128, 2048, 128, 0, 8, 48),  # RX 7800 XT
    "gfx1151": (20, 64, 128, 2048, 128, 0, 4, 48),  # Radeon 8060S
    "gfx1201": (32, 64, 128, 2048, 128, 0, 7, 48),  # RX 9070 XT
}


@dataclass(frozen=True)
class Gpu(Limits):
    """Its hard limits, and the figures that rank schedules. Rates are per unit and per cycle."""

    unit_threads: int  # that can be resident at once
    unit_shared_bytes: int
    unit_registers: int  # of 32 bits
    max_registers: int  # of one thread, beyond which it spills
    fma_per_cycle: float  # float32
    matrix_fma_per_cycle: float  # float16 on tensor cores, by the best instruction; 0 if it has none
    memory_bytes_per_cycle: float
    cache_bytes_per_cycle: float  # from the cache that all units share
    code_object: int = 5  # the version of ROCm's code objects
    index: int = 0  # which of this machine's devices of its kind
    threads: ClassVar[int] = 1  # of the host, which only launches kernels

    @property
    def capability(self) -> int:
        """CUDA's compute capability, such as 75. It is 0 for the other kinds."""
        return int(self.arch.removeprefix("sm_")) if self.kind == "cuda" else 0

    @property
    def device(self) -> str:
        """The identity that tuning records are kept under, such as "cuda/sm_75/40 units" or "metal/Apple M1".

        Drivers spell one card's name in many ways, so the name counts only where there is no architecture.
        """
        parts = (self.arch, f"{self.units} units") if self.arch else (self.name,)
        return "/".join(filter(None, (self.kind, *parts)))


@dataclass(frozen=True)
class WebGpu(Gpu):
    """Any GPU behind WebGPU, at the limits that they all have."""


def _typical(kind: GpuKind, arch: str, row: tuple[int, ...], warp: int, unit_registers: int) -> Gpu:
    units, shared, unit_shared, unit_threads, fma, matrix_fma, memory, cache = row
    return Gpu(
        kind=kind,
        name="",
        arch=arch,
        warp=warp,
        max_threads=1024,
        max_block=(1024, 1024, 1024),
        max_grid=(2**31 - 1, 65535, 65535),
        shared_bytes=shared << 10,
        max_arguments=512,  # of 8 bytes, in 4 KiB
        units=units,
        float64=True,
        unit_threads=unit_threads,
        unit_shared_bytes=unit_shared << 10,
        unit_registers=unit_registers,
        max_registers=255,
        fma_per_cycle=fma,
        matrix_fma_per_cycle=matrix_fma,
        memory_bytes_per_cycle=memory,
        cache_bytes_per_cycle=cache,
    )


ARCHITECTURES: dict[GpuKind, dict[str, Gpu]] = {
    "cuda": {
        arch: replace(_typical("cuda", arch, row, 32, 1 << 16), max_block=(1024, 1024, 64))
        for arch, row in _CUDA.items()
    },
    "rocm": {
        arch: _typical("rocm", arch, row, *((32, 3 << 16) if arch.startswith("gfx1") else (64, 1 << 16)))
        for arch, row in _ROCM.items()
    },
}

# Their drivers compile source, so they have no architecture to name. These limits hold on nearly any device.
PORTABLE: dict[GpuKind, Gpu] = {
    "metal": replace(
        _typical("metal", "", (8, 32, 64, 2048, 128, 0, 6, 16), 32, 3 << 14),
        max_arguments=31,
        float64=False,
        max_registers=128,
    ),
    "opencl": replace(
        _typical("opencl", "", (16, 32, 64, 2048, 64, 0, 8, 16), 1, 1 << 16),
        max_threads=256,
        max_block=(256, 256, 64),
        max_arguments=128,
        float64=False,
        max_registers=128,
    ),
}
PORTABLE["webgpu"] = WebGpu(**asdict(PORTABLE["opencl"]) | asdict(LIMITS))
