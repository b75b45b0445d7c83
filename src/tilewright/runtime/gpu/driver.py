"""What each vendor's API is made to look like, and which of this machine's devices can run a program."""

import contextlib
import importlib
import math
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import REQUIREMENTS, Error, TargetError, install_command
from tilewright.fork import delaying_forks
from tilewright.runtime.gpu.program import GpuKernel, GpuKind, GpuProgram, Triple
from tilewright.runtime.memory import round_up

Bytes: TypeAlias = NDArray[np.uint8]  # the host's side of a buffer's first bytes: 1 or more
TimedReplay: TypeAlias = Callable[[], float]

STAGING_BYTES = 4 << 20  # that a driver keeps for copies to and from the host

# Bindings for CUDA 12 may load NVRTC 13 if it is there, so it has to go.
FOR_CUDA_12 = f"pip uninstall -y nvidia-cuda-nvrtc && {install_command('cuda12')}"
FOR_ANY_CUDA = f"{install_command('cuda13')} or, for a driver older than 580: {FOR_CUDA_12}"

_TEGRA = ("sm_87", "sm_101", "sm_110")  # Orin, and Thor by its two names
_RECOMPILE = "Compile it again with a target that describes this device."
_first_users: dict[GpuKind, int] = {}  # the process that started each driver
_inherited: list["Driver"] = []  # a forked child must not free what is its parent's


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


class BoundLaunch(NamedTuple):
    """A launch, with the driver's own handles."""

    kernel: GpuKernel
    function: Any
    grid: Sequence[int]
    buffers: Sequence[Any]
    sizes: Sequence[int]


@dataclass(eq=False)
class Held:
    """The handle of a buffer that is an object and no address. Freeing empties it, whoever still has it."""

    buffer: Any


class Driver(Protocol):
    """A queue on one device, and the owner of all that is made through it.

    It serves one thread at a time, inside `current()`. Writes, reads, copies and launches join the queue in
    order, and `finish` waits for them. Any driver of a device may use another's buffers.
    """

    stream: int | None = None  # on CUDA and ROCm, someone else's queue, which then takes the place of ours

    def __init__(self, ordinal: int) -> None: ...

    @staticmethod
    def devices() -> list[Limits]:
        """At least one, or a `TargetError` that says what is missing."""

    def current(self) -> contextlib.AbstractContextManager[object]:
        """Point this thread at the device, and afterwards leave it as other libraries had it."""

    def load(self, kernel: GpuKernel) -> Any: ...

    def allocate(self, nbytes: int) -> Any:
        """An address, or else a `Held`. Its length is a multiple of 16."""

    def write(self, buffer: Any, data: Bytes) -> None: ...

    def read(self, buffer: Any, data: Bytes) -> None: ...

    def copy(self, target: Any, to: int, source: Any, at: int, nbytes: int) -> None:
        """Within the device. Metal starts at multiples of 4, and rounds the length up to one."""

    def clear(self, buffer: Any, nbytes: int) -> None:
        """Fill it with zeros. The length is a multiple of 16."""

    def record(self, calls: Sequence[BoundLaunch]) -> Any:
        """One or more launches, in the form that is quickest to `play`."""
        return list(calls)

    def update(self, recording: Any, position: int, call: BoundLaunch) -> None:
        """Give a launch another grid and other arguments, but the same kernel."""
        recording[position] = call

    def play(self, recording: Any) -> None: ...

    def discard(self, recording: Any) -> None:
        recording.clear()

    def finish(self) -> None: ...

    def synchronize(self) -> None:
        """Wait for all of the device's streams, where there can be others."""
        self.finish()

    def timer(self, calls: Sequence[BoundLaunch]) -> TimedReplay:
        """A function that makes the calls, and returns their seconds by the device's clock."""

    # The collector calls these two, at any moment on any thread, so they need no `current` and never raise.

    def free(self, buffer: Any) -> None: ...

    def close(self) -> None:
        """Free everything."""


class Queue:
    """A driver, on which threads take turns. It is closed when it is dropped."""

    def __init__(self, kind: GpuKind, ordinal: int) -> None:
        self.kind, self.driver, self._lock = kind, driver_for(kind)(ordinal), threading.Lock()
        self.close = weakref.finalize(self, _close, kind, self.driver)
        self.close.atexit = False  # a daemon thread may still be running a model

    @contextlib.contextmanager
    def turn(self, stream: int | None = None) -> Iterator[Driver]:
        check_not_forked(self.kind)  # first, since a fork may have left the lock held
        with self._lock, self.driver.current():
            self.driver.stream = stream
            try:
                yield self.driver
            except BaseException:
                with contextlib.suppress(Exception):  # a copy may be using the caller's memory
                    self.driver.finish()
                raise

    def free(self, buffer: Any) -> None:
        if is_forked(self.kind):
            _inherited.append(self.driver)
        else:
            self.driver.free(buffer)


def _close(kind: GpuKind, driver: Driver) -> None:
    if is_forked(kind):
        _inherited.append(driver)
    else:
        driver.close()


def padded(nbytes: int) -> int:
    """No API has empty buffers."""
    return round_up(max(nbytes, 1), 16)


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


def check_ordinal(kind: GpuKind, ordinal: int) -> Limits:
    devices = find_devices(kind)
    if not 0 <= ordinal < len(devices):
        present = ", ".join(f"{number} ({device.name})" for number, device in enumerate(devices))
        raise TargetError(f"there is no {kind} device {ordinal}. Choose from: {present}.")
    return devices[ordinal]


def check_device(program: GpuProgram) -> Limits:
    """Refuse a program whose device is absent, or would fail to launch it."""
    device = check_ordinal(program.kind, program.device)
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
