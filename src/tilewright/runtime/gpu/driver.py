"""What each vendor's API is made to look like, and the errors that they all report."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import Error
from tilewright.runtime.gpu.program import GpuKernel, GpuKind, Triple

Copy: TypeAlias = tuple[Any, NDArray[np.uint8]]  # a buffer, and the host's side of its first bytes: 1 or more
Runner: TypeAlias = Callable[[Sequence[Copy], Sequence[Copy]], None]
Timer: TypeAlias = Callable[[], float]


# What a GPU says about itself.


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


@dataclass(frozen=True, eq=False)
class BoundLaunch:
    """A launch, with the driver's own handles."""

    kernel: GpuKernel
    function: Any
    grid: Triple
    buffers: tuple[Any, ...]
    sizes: tuple[int, ...]


class Driver(Protocol):
    """One program's queue on one device, and the owner of all that is made through it.

    It serves one thread at a time, inside `current()`. The device is idle whenever a method returns.
    """

    def __init__(self, ordinal: int) -> None: ...

    @staticmethod
    def devices() -> list[Limits]:
        """At least one, or a `TargetError` that says what is missing."""

    def current(self) -> AbstractContextManager[object]:
        """Point this thread at the device, and afterwards leave it as other libraries had it."""

    def load(self, kernel: GpuKernel) -> Any: ...

    def allocate(self, nbytes: int) -> Any: ...

    def write(self, copies: Sequence[Copy]) -> None: ...

    def runner(self, calls: Sequence[BoundLaunch]) -> Runner:
        """A function that makes writes, then the calls, then reads. Their sizes are the same each time."""

    def timer(self, calls: Sequence[BoundLaunch]) -> Timer:
        """A function that makes the calls, and returns their seconds by the device's clock."""

    def close(self) -> None:
        """Free everything. The collector calls this, at any moment on any thread, so it never raises."""


class FaultError(Error):
    """The device failed while it ran kernels. It may be of no more use to this process."""


def fault(cause: str) -> FaultError:
    return FaultError(
        f"the GPU failed while running a kernel ({cause}). Start a new process, since the device may be "
        "lost to this one. If it happens again, it is a bug in the compiler or the driver: please report it."
    )


def out_of_memory(cause: str) -> Error:
    return Error(
        f"out of GPU memory ({cause}). Drop other models on this device, stop other programs that use it, "
        "or compile for smaller input shapes."
    )
