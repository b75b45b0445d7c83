"""What a GPU says about itself."""

from dataclasses import dataclass

from tilewright.runtime.gpu.program import GpuKind, Triple


@dataclass(frozen=True)
class Limits:
    kind: GpuKind
    name: str  # the product's
    arch: str  # such as sm_90 or gfx906; empty for Metal and OpenCL, whose drivers compile source
    warp: int  # neighbouring threads that can exchange registers; 1 where none can
    max_threads: int  # in a block
    max_block: Triple
    max_grid: Triple
    shared_bytes: int  # the most that a block can have
    max_arguments: int  # of a kernel
    units: int  # multiprocessors, or compute units
    float64: bool
