"""Which devices this machine has, and whether one of them can run a program."""

import importlib
import math
import os
import re

from tilewright.errors import REQUIREMENTS, Error, TargetError, install_command
from tilewright.fork import delaying_forks
from tilewright.runtime.gpu.driver import Driver, Limits
from tilewright.runtime.gpu.program import GpuKind, GpuProgram

_RECOMPILE = "Compile it again with a target that describes this device."
_first_users: dict[GpuKind, int] = {}  # the process that started each driver


def driver_for(kind: GpuKind) -> type[Driver]:
    check_not_forked(kind)
    try:
        driver: type[Driver] = importlib.import_module(f"tilewright.runtime.gpu.{kind}").DRIVER
    except (ImportError, OSError) as error:
        where = " It runs only on macOS." if kind == "metal" else ""
        advice = (
            f"Install it with: {install_command(kind)}" if kind in REQUIREMENTS else "Reinstall Tilewright"
        )
        raise TargetError(
            f"the {kind} back end lacks a Python package ({error}). {advice}.{where}"
        ) from error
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


def check_device(program: GpuProgram) -> None:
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
    for launch in program.launches:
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


def runs_on(built: str, present: str) -> bool:
    """A cubin also runs on later minor versions, unless it is for one chip only, as sm_90a is."""
    ours, theirs = (re.fullmatch(r"sm_(\d+)(\d)(a?)", arch) for arch in (built, present))
    if not ours or not theirs:
        return built == present
    return ours[1] == theirs[1] and (ours[2] == theirs[2] if ours[3] else ours[2] <= theirs[2])
