"""What each vendor's API is made to look like, and which of this machine's devices can run a program."""

import importlib
import math
import os
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import REQUIREMENTS, Error, TargetError, install_command
from tilewright.fork import delaying_forks
from tilewright.runtime.gpu.program import GpuKernel, GpuKind, GpuProgram, Triple

Copy: TypeAlias = tuple[Any, NDArray[np.uint8]]  # a buffer, and the host's side of its first bytes: 1 or more
Replay: TypeAlias = Callable[[Sequence[Copy], Sequence[Copy]], None]
TimedReplay: TypeAlias = Callable[[], float]

# Bindings for CUDA 12 may load NVRTC 13 if it is there, so it has to go.
FOR_CUDA_12 = f"pip uninstall -y nvidia-cuda-nvrtc && {install_command('cuda12')}"
FOR_ANY_CUDA = f"{install_command('cuda13')} or, for a driver older than 580: {FOR_CUDA_12}"

_TEGRA = ("sm_87", "sm_101", "sm_110")  # Orin, and Thor by its two names
_RECOMPILE = "Compile it again with a target that describes this device."
_first_users: dict[GpuKind, int] = {}  # the process that started each driver


@dataclass(frozen=True)
class Limits:
    """What a GPU says about itself."""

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

    def most_blocks(self, threads: Sequence[int]) -> list[int]:
        """Along each axis of a grid. All but CUDA count the whole grid's threads along it in 32 bits."""
        if self.kind == "cuda":
            return list(self.max_grid)
        return [min(blocks, (2**32 - 1) // n) for blocks, n in zip(self.max_grid, threads)]


@dataclass(frozen=True, eq=False)
class BoundLaunch:
    """A launch, with the driver's own handles."""

    kernel: GpuKernel
    function: Any
    grid: Triple
    buffers: tuple[Any, ...]
    sizes: tuple[int, ...]


class Driver(Protocol):
    """A queue on one device, and the owner of all that is made through it.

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

    def write(self, copies: Sequence[Copy]) -> None:
        self.runner(())(copies, ())

    def runner(self, calls: Sequence[BoundLaunch]) -> Replay:
        """A function that makes writes, then the calls, then reads. Their sizes are the same each time."""

    def timer(self, calls: Sequence[BoundLaunch]) -> TimedReplay:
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


# Finding devices


def driver_for(kind: GpuKind) -> type[Driver]:
    check_not_forked(kind)
    try:
        driver: type[Driver] = importlib.import_module(f"tilewright.runtime.gpu.{kind}").DRIVER
    except (ImportError, OSError) as error:
        where = " It runs only on macOS." if kind == "metal" else ""
        command = FOR_ANY_CUDA if kind == "cuda" else kind in REQUIREMENTS and install_command(kind)
        fix = f"Install it with: {command}" if command else "Reinstall Tilewright"
        raise TargetError(f"the {kind} back end lacks a Python package ({error}). {fix}.{where}") from error
    return driver


def find_devices(kind: GpuKind) -> list[Limits]:
    """This machine's devices of a kind, by ordinal. If there are none, the error says what to install."""
    driver = driver_for(kind)
    with delaying_forks():  # a child must either find the driver unstarted, or know that it is not
        devices = driver.devices()
        _first_users.setdefault(kind, os.getpid())
    return devices


def is_forked(kind: GpuKind) -> bool:
    """A driver's threads and its link to the device stay with the parent, so a child that calls it hangs."""
    return kind in _first_users and _first_users[kind] != os.getpid()


def check_not_forked(kind: GpuKind) -> None:
    if is_forked(kind):
        raise Error(
            f"cannot use {kind} in a process that was forked after its parent had used it. "
            "Start workers with multiprocessing's 'spawn' method, or fork before any use of the GPU."
        )


def check_device(program: GpuProgram) -> Limits:
    """Refuse a program whose device is absent, or would fail to launch it."""
    devices = find_devices(program.kind)
    if not 0 <= program.device < len(devices):
        present = ", ".join(f"{ordinal} ({device.name})" for ordinal, device in enumerate(devices))
        raise TargetError(f"there is no {program.kind} device {program.device}. Choose from: {present}.")
    device = devices[program.device]
    if not runs_on(program.arch, device.arch):
        raise TargetError(
            f"the model was built for {program.arch}, but {device.name} is {device.arch}. {_RECOMPILE}"
        )
    if program.needs_float64 and not device.float64:
        raise TargetError(
            f"the model computes in float64, which {device.name} lacks. "
            "Convert the model to float32, or choose another device or the CPU."
        )
    for launch in program.least_launches:
        kernel = program.kernels[launch.kernel]
        for what, needed, limit in (
            ("threads in a block", math.prod(kernel.threads), device.max_threads),
            *zip((f"threads along {axis}" for axis in "xyz"), kernel.threads, device.max_block),
            *zip((f"blocks along {axis}" for axis in "xyz"), launch.grid, device.max_grid),
            ("bytes of shared memory", kernel.shared_bytes, device.shared_bytes),
            ("arguments", len(launch.buffers) + len(launch.sizes), device.max_arguments),
            ("threads in a warp", kernel.warp, device.warp),
        ):
            if needed > limit:
                raise TargetError(
                    f"kernel '{kernel.name}' needs {needed:,} {what}, and {device.name} allows {limit:,}. "
                    + _RECOMPILE
                )
    return device


def runs_on(built: str, present: str) -> bool:
    """A cubin also runs on later minor versions, unless it is for one chip, as sm_90a is, or meets Tegra."""
    ours, theirs = (re.fullmatch(r"sm_(\d+)(\d)(a?)", arch) for arch in (built, present))
    if not ours or not theirs or built in _TEGRA or present in _TEGRA:
        return built == present
    return ours[1] == theirs[1] and (ours[2] == theirs[2] if ours[3] else ours[2] <= theirs[2])
