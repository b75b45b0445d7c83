"""What the compiler hands to a GPU's runtime: kernels, buffers, and the launches in their order.

Each buffer is an allocation of its own, aligned to 16 bytes or more, and is passed whole. A kernel takes
its buffers and then its sizes as 64-bit integers. In Metal, each of those has the next buffer index.
"""

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.runtime.files import SourceFile
from tilewright.runtime.program import KernelSpec, TensorSpec

if TYPE_CHECKING:
    from tilewright.runtime.gpu.scripted import GpuEngine

GpuKind: TypeAlias = Literal["cuda", "rocm", "metal", "opencl"]
Triple: TypeAlias = tuple[int, int, int]  # x, y, z
Script: TypeAlias = list[Any]  # as in `script.py`


@dataclass(frozen=True)
class GpuKernel:
    name: str
    image: bytes = field(repr=False)  # a cubin, an HSACO, or the source in Metal or OpenCL C
    threads: Triple  # in a block
    shared_bytes: int  # CUDA is told this at each launch; the other dialects declare it
    warp: int = 0  # how many neighbouring threads it needs to be in one warp
    overlaps: bool = False  # it waits for the launch before it by itself, so CUDA may start it early


@dataclass(frozen=True)
class Launch:
    kernel: int
    grid: Triple  # in blocks, each at least 1
    buffers: tuple[int, ...]  # one may appear twice, but then it is only read
    sizes: tuple[int, ...] = ()


@dataclass(frozen=True)
class GpuStep:
    """One of a model's kernels, for a profile."""

    spec: KernelSpec
    launches: tuple[int, ...]
    work: tuple[Any, ...]  # its operations, bytes of weights and other bytes, as a script's formulas


@dataclass(frozen=True, eq=False)
class GpuProgram:
    """A compiled model, as plain data.

    Buffers are numbered: the inputs, the outputs, the constants, and then the temporaries. A run fails
    with the first of `failures` whose buffer starts with a byte that is not 0. Kernels stay inside their
    buffers whatever the data, so that is looked at only after the last launch.

    With a `script`, the launches are templates, and it says which to make, with what grids and sizes.
    """

    kind: GpuKind
    arch: str  # that the images were built for, such as sm_90a or gfx906; empty where they are source
    kernels: tuple[GpuKernel, ...]
    launches: tuple[Launch, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]  # names may repeat
    constants: NDArray[np.uint8] = field(repr=False)
    constant_spans: tuple[tuple[int, int], ...]  # each constant buffer's (offset, bytes) in `constants`
    temporaries: tuple[int, ...]  # bytes; each starts a run holding anything. Any buffer may have 0.
    failures: tuple[tuple[int, str], ...] = ()  # (buffer, message)
    needs_float64: bool = False
    device: int = 0  # the ordinal to run on, among the devices of its kind
    script: Script | None = None
    refusals: tuple[str, ...] = ()  # why the script fails
    steps: tuple[GpuStep, ...] | None = field(default=None, repr=False)

    @property
    def least_bytes(self) -> list[int]:
        """Of each buffer. A script reserves more for those whose sizes are open."""
        tensors = [
            0 if spec.symbolic_dims else math.prod(spec.shape_with()) * np.dtype(spec.dtype).itemsize
            for spec in (*self.inputs, *self.outputs)
        ]
        return [*tensors, *(nbytes for _, nbytes in self.constant_spans), *self.temporaries]

    # The rest is as in `Program`.

    @property
    def arena_bytes(self) -> int:
        return sum(self.temporaries)

    @property
    def images(self) -> tuple[bytes, ...]:
        return tuple(kernel.image for kernel in self.kernels)

    @property
    def kernel_specs(self) -> tuple[KernelSpec, ...] | None:
        return None if self.steps is None else tuple(step.spec for step in self.steps)

    def same_code(self, other: object) -> bool:
        if not isinstance(other, GpuProgram):
            return False
        return (self.kernels, self.launches, self.script) == (other.kernels, other.launches, other.script)

    def on_device(self, ordinal: int) -> "GpuProgram":
        return replace(self, device=ordinal)

    def realigned(self) -> "GpuProgram":
        return self  # the constants are copied to the device

    def engine(self, threads: int | None = None, sources: tuple[SourceFile, ...] = ()) -> "GpuEngine":
        from tilewright.runtime.gpu.scripted import GpuEngine  # which imports this module

        return GpuEngine(self, threads, sources)
