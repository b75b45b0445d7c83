"""OpenCL, through pyopencl. The driver compiles each kernel's source as it is loaded."""

import contextlib
import ctypes
import functools
import math
import struct
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from tilewright.errors import Error, TargetError
from tilewright.runtime.gpu import GpuKernel, Limits
from tilewright.runtime.gpu.driver import BoundLaunch, Bytes, Driver, Held, TimedReplay, fault, out_of_memory

_SIZE = struct.Struct("q")
_MAX_BLOCKS = 2**31 - 1  # OpenCL states no limit
_NO_MEMORY = ("MEM_OBJECT_ALLOCATION_FAILURE", "OUT_OF_HOST_MEMORY", "INVALID_BUFFER_SIZE")
_FAULTS = ("OUT_OF_RESOURCES", "INVALID_COMMAND_QUEUE", "EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST")
_INSTALL = (
    "Install your GPU vendor's OpenCL driver, or PoCL (pocl-opencl-icd) to run on the CPU, "
    "and check with clinfo. Or choose another target."
)


class OpenCl(Driver):
    def __init__(self, ordinal: int) -> None:
        self._device = _devices()[ordinal]
        self._buffers: set[Held] = set()
        self._events: list[Any] = []  # a copy's waits for it when dropped, so each is held to the end
        with self.current():
            self._context = _context(self._device)
            profiled = cl.command_queue_properties.PROFILING_ENABLE
            self._queue = cl.CommandQueue(self._context, self._device, profiled)

    @staticmethod
    def devices() -> list[Limits]:
        with _explained():
            return [_limits(device) for device in _devices()]

    def current(self) -> contextlib.AbstractContextManager[None]:
        return _explained()

    def load(self, kernel: GpuKernel) -> Any:
        options = ["-w"]
        if self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        try:
            with warnings.catch_warnings():  # some drivers write a log even when all is well
                warnings.simplefilter("ignore", cl.CompilerWarning)
                program = cl.Program(self._context, kernel.image.decode()).build(options, cache_dir=False)
        except cl.Error as error:
            raise TargetError(
                f"the OpenCL driver of {self._device.name.strip()} cannot compile kernel '{kernel.name}'. "
                f"Update the driver, or choose another device.\n{error}"
            ) from error
        function = cl.Kernel(program, kernel.name)
        # NVIDIA's driver understates this, and fits a kernel's registers to the size that it requires.
        needed, limit = math.prod(kernel.threads), _most_threads(function, self._device)
        if needed > limit and "NVIDIA" not in self._device.vendor:
            raise TargetError(
                f"kernel '{kernel.name}' needs {needed:,} threads in a block, and the driver allows it "
                f"{limit:,}. Compile again for the target 'opencl -max_num_threads={limit}'."
            )
        return function

    def allocate(self, nbytes: int) -> Held:
        self._buffers.add(held := Held(cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)))
        return held

    def write(self, buffer: Held, data: Bytes) -> None:
        self._events.append(cl.enqueue_copy(self._queue, buffer.buffer, data, is_blocking=False))

    def read(self, buffer: Held, data: Bytes) -> None:
        self._events.append(cl.enqueue_copy(self._queue, data, buffer.buffer, is_blocking=False))

    def copy(self, target: Held, to: int, source: Held, at: int, nbytes: int) -> None:
        span = {"dst_offset": to, "src_offset": at, "byte_count": nbytes}
        self._events.append(cl.enqueue_copy(self._queue, target.buffer, source.buffer, **span))

    def clear(self, buffer: Held, nbytes: int) -> None:
        self._events.append(cl.enqueue_fill_buffer(self._queue, buffer.buffer, np.uint32(0), 0, nbytes))

    def play(self, recording: Sequence[BoundLaunch]) -> None:
        """A launch takes the arguments that its kernel has at that moment."""
        for kernel, function, grid, buffers, sizes in recording:
            for slot, value in enumerate([*(x.buffer for x in buffers), *map(_SIZE.pack, sizes)]):
                function.set_arg(slot, value)
            items = tuple([blocks * width for blocks, width in zip(grid, kernel.threads)])
            self._events.append(cl.enqueue_nd_range_kernel(self._queue, function, items, kernel.threads))

    def finish(self) -> None:
        events, self._events = self._events, []
        if events:  # only its event tells that a command failed
            cl.wait_for_events(events)

    def timer(self, calls: Sequence[BoundLaunch]) -> TimedReplay:
        tick = _tick_seconds(self._device)

        def time() -> float:
            self.play(calls)
            events = self._events
            self.finish()
            # Each on its own, since the gaps between them are the host's.
            return float(sum(event.profile.end - event.profile.start for event in events)) * tick

        return time

    def free(self, buffer: Held) -> None:
        self._buffers.discard(buffer)
        buffer.buffer = None  # which releases it

    def close(self) -> None:
        for buffer in list(self._buffers):
            self.free(buffer)


DRIVER: type[Driver] = OpenCl


def _devices() -> list[Any]:
    """GPUs first."""
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise TargetError(f"no OpenCL driver is installed ({error}). {_INSTALL}") from error
    devices = []
    for platform in platforms:
        with contextlib.suppress(cl.Error):  # a driver whose hardware is absent
            devices += [d for d in platform.get_devices() if d.available and d.compiler_available]
    if not devices:
        raise TargetError(f"the OpenCL drivers find no device. {_INSTALL}")
    return sorted(devices, key=lambda device: not device.type & cl.device_type.GPU)


@functools.cache
def _context(device: Any) -> Any:
    return cl.Context([device])


def _most_threads(kernel: Any, device: Any) -> int:
    """Fewer than the device's own limit, if the kernel has many registers."""
    return int(kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device))


def _tick_seconds(device: Any) -> float:
    """OpenCL promises nanoseconds, but Apple's own GPUs count the ticks of the system's clock."""
    ratio = (ctypes.c_uint32 * 2)(1, 1)
    if device.platform.name == device.vendor == "Apple":
        ctypes.CDLL(None).mach_timebase_info(ratio)
    return float(ratio[0] / ratio[1]) / 1e9


def _limits(device: Any) -> Limits:
    x, y, z = device.max_work_item_sizes[:3]
    return Limits(
        kind="opencl",
        name=device.name.strip(),
        arch="",
        warp=1,
        max_threads=device.max_work_group_size,
        max_block=(x, y, z),
        max_grid=(_MAX_BLOCKS, _MAX_BLOCKS, _MAX_BLOCKS),
        shared_bytes=device.local_mem_size - (64 if "NVIDIA" in device.vendor else 0),  # it keeps a little
        max_arguments=device.max_parameter_size // 8,
        units=device.max_compute_units,
        float64="cl_khr_fp64" in device.extensions.split(),
    )


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        cause = str(error)
        if any(name in cause for name in _NO_MEMORY):
            raise out_of_memory(cause) from error
        if any(name in cause for name in _FAULTS):
            raise fault(cause) from error
        raise Error(
            f"OpenCL failed: {cause}. Check the device with clinfo, and compile the model again for it."
        ) from error
