"""NVIDIA's driver API, through cuda-bindings. A program's launches are replayed as one CUDA graph."""

import contextlib
import ctypes
import functools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from tilewright.errors import Error, TargetError
from tilewright.runtime.gpu import GpuKernel, Limits
from tilewright.runtime.gpu.driver import (
    FOR_CUDA_12,
    BoundLaunch,
    Copy,
    Driver,
    Replay,
    TimedReplay,
    fault,
    out_of_memory,
)
from tilewright.runtime.memory import round_up

_PARAMETER_BYTES = 4096
_DEFAULT_SHARED_BYTES = 48 << 10  # a kernel must ask for more
_STAGED_BYTES = 2 << 20  # beyond this, the driver's own staging wins by overlapping its two copies
_OVERLAP_IN_GRAPHS = 12030  # the first driver that captures programmatic launches
_FAULTS = range(700, 800)

# Freeing memory spoils a capture, and the collector may want to free in the middle of one.
_capturing = threading.Lock()
_retired: list["Cuda"] = []


class Cuda(Driver):
    def __init__(self, ordinal: int) -> None:
        self._context = _primary_context(ordinal)
        self._owned: list[tuple[Callable[[Any], object], Any]] = []
        with self.current():
            flags = int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self._stream = self._own(cu.cuStreamDestroy, _call(cu.cuStreamCreate, flags))

    @staticmethod
    def devices() -> list[Limits]:
        try:
            (status,) = cu.cuInit(0)
        except (RuntimeError, OSError) as error:
            raise TargetError(
                "cannot load NVIDIA's driver (libcuda). Install it and check that nvidia-smi works; in a "
                "container, pass the GPU in with --gpus all. Or choose another target."
            ) from error
        if status and status != cu.CUresult.CUDA_ERROR_NO_DEVICE:
            raise TargetError(
                f"NVIDIA's driver cannot start ({status.name}). Check that nvidia-smi works, and that this "
                "process was not forked from one that uses CUDA. Or choose another target."
            )
        if status or not (count := _call(cu.cuDeviceGetCount)):
            raise TargetError(
                "NVIDIA's driver finds no device. Check nvidia-smi and CUDA_VISIBLE_DEVICES, "
                "or choose another target."
            )
        _check_version("cuda-bindings is", cu.CUDA_VERSION // 1000)
        return [_limits(_call(cu.cuDeviceGet, ordinal)) for ordinal in range(count)]

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        _call(cu.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    def load(self, kernel: GpuKernel) -> Any:
        if release := re.search(rb"Cuda compilation tools, release (\d+)", kernel.image):  # from 13, always
            _check_version("the model was compiled by NVRTC", int(release[1]), " Then compile it again.")
        module = self._own(cu.cuModuleUnload, _call(cu.cuModuleLoadData, kernel.image))
        function = _call(cu.cuModuleGetFunction, module, kernel.name.encode())
        if kernel.shared_bytes > _DEFAULT_SHARED_BYTES:
            attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call(cu.cuFuncSetAttribute, function, attribute, kernel.shared_bytes)
        return function

    def allocate(self, nbytes: int) -> Any:
        return self._own(cu.cuMemFree, _call(cu.cuMemAlloc, nbytes))

    def write(self, copies: Sequence[Copy]) -> None:
        for buffer, data in copies:
            _call(cu.cuMemcpyHtoDAsync, buffer, data.ctypes.data, data.size, self._stream)
        _call(cu.cuStreamSynchronize, self._stream)

    def runner(self, calls: Sequence[BoundLaunch]) -> Replay:
        graph = self._capture(lambda: self._launch(calls))
        places: list[tuple[NDArray[np.uint8], int] | None] = []

        def run(writes: Sequence[Copy], reads: Sequence[Copy]) -> None:
            if not places:
                places.extend(self._pin([data.size for _, data in (*writes, *reads)]))
            stream, staged_reads = self._stream, places[len(writes) :]
            for (buffer, data), place in zip(writes, places):
                if place:
                    place[0][:] = data
                source = place[1] if place else data.ctypes.data
                _call(cu.cuMemcpyHtoDAsync, buffer, source, data.size, stream)
            _call(cu.cuGraphLaunch, graph, stream)
            for (buffer, data), place in zip(reads, staged_reads):
                target = place[1] if place else data.ctypes.data
                _call(cu.cuMemcpyDtoHAsync, target, buffer, data.size, stream)
            _call(cu.cuStreamSynchronize, stream)
            for (_, data), place in zip(reads, staged_reads):
                if place:
                    data[:] = place[0]

        return run

    def timer(self, calls: Sequence[BoundLaunch]) -> TimedReplay:
        start, end = (self._own(cu.cuEventDestroy, _call(cu.cuEventCreate, 0)) for _ in range(2))
        # The events are nodes of the graph, so that the time to submit it is not between them.
        as_node = int(cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL)

        def between_events() -> None:
            _call(cu.cuEventRecordWithFlags, start, self._stream, as_node)
            self._launch(calls)
            _call(cu.cuEventRecordWithFlags, end, self._stream, as_node)

        graph = self._capture(between_events)

        def time() -> float:
            _call(cu.cuGraphLaunch, graph, self._stream)
            _call(cu.cuStreamSynchronize, self._stream)
            return float(_call(cu.cuEventElapsedTime, start, end)) / 1e3

        return time

    def close(self) -> None:
        _retired.append(self)
        _free_retired()

    def _own(self, free: Callable[[Any], object], handle: Any) -> Any:
        self._owned.append((free, handle))
        return handle

    def _pin(self, sizes: Sequence[int]) -> Iterator[tuple[NDArray[np.uint8], int] | None]:
        """Page-locked memory and its address for each small copy, which then waits for nothing."""
        rooms = [round_up(size, 256) if size <= _STAGED_BYTES else 0 for size in sizes]
        address = self._own(cu.cuMemFreeHost, _call(cu.cuMemHostAlloc, sum(rooms), 0)) if any(rooms) else 0
        for size, room in zip(sizes, rooms):
            if room:
                yield np.asarray((ctypes.c_uint8 * size).from_address(address)), address
            else:
                yield None
            address += room

    def _capture(self, enqueue: Callable[[], None]) -> Any:
        with _capturing:
            mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            _call(cu.cuStreamBeginCapture, self._stream, mode)
            try:
                enqueue()
            except BaseException:
                status, abandoned = cu.cuStreamEndCapture(self._stream)
                if not status:
                    cu.cuGraphDestroy(abandoned)
                raise
            template = _call(cu.cuStreamEndCapture, self._stream)
        _free_retired()
        try:
            graph = self._own(cu.cuGraphExecDestroy, _call(cu.cuGraphInstantiate, template, 0))
        finally:
            cu.cuGraphDestroy(template)
        _call(cu.cuGraphUpload, graph, self._stream)
        _call(cu.cuStreamSynchronize, self._stream)
        return graph

    def _launch(self, calls: Sequence[BoundLaunch]) -> None:
        early = cu.CUlaunchAttribute()
        early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        can_overlap = _call(cu.cuDriverGetVersion) >= _OVERLAP_IN_GRAPHS
        for position, call in enumerate(calls):
            config = cu.CUlaunchConfig()
            config.gridDimX, config.gridDimY, config.gridDimZ = call.grid
            config.blockDimX, config.blockDimY, config.blockDimZ = call.kernel.threads
            config.sharedMemBytes, config.hStream = call.kernel.shared_bytes, self._stream
            if position and call.kernel.overlaps and can_overlap:
                config.attrs, config.numAttrs = [early], 1
            values = [ctypes.c_int64(int(value)) for value in (*call.buffers, *call.sizes)]
            pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            _call(cu.cuLaunchKernelEx, config, call.function, ctypes.addressof(pointers), 0)


DRIVER: type[Driver] = Cuda


def _check_version(subject: str, needed: int, afterwards: str = "") -> None:
    if (present := _call(cu.cuDriverGetVersion) // 1000) < needed:
        other_way = (
            f" Or install the packages for CUDA 12: {FOR_CUDA_12}.{afterwards}" if present == 12 else ""
        )
        raise TargetError(
            f"NVIDIA's driver is for CUDA {present}, and {subject} for CUDA {needed}. "
            f"Update the driver.{other_way}"
        )


@functools.cache
def _primary_context(ordinal: int) -> Any:
    """The one that other libraries use too. It is kept for good, since making it takes most of a second."""
    return _call(cu.cuDevicePrimaryCtxRetain, _call(cu.cuDeviceGet, ordinal))


def _free_retired() -> None:
    while _retired and _capturing.acquire(blocking=False):
        try:
            with contextlib.suppress(Error, IndexError):  # a lost context, or another thread came first
                driver = _retired.pop()
                with driver.current():
                    for free, handle in reversed(driver._owned):
                        free(handle)
        finally:
            _capturing.release()


def _limits(device: Any) -> Limits:
    def ask(name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call(cu.cuDeviceGetAttribute, attribute, device))

    return Limits(
        kind="cuda",
        name=_call(cu.cuDeviceGetName, 256, device).partition(b"\0")[0].decode(errors="replace").strip(),
        arch=f"sm_{ask('COMPUTE_CAPABILITY_MAJOR')}{ask('COMPUTE_CAPABILITY_MINOR')}",
        warp=ask("WARP_SIZE"),
        max_threads=ask("MAX_THREADS_PER_BLOCK"),
        max_block=(ask("MAX_BLOCK_DIM_X"), ask("MAX_BLOCK_DIM_Y"), ask("MAX_BLOCK_DIM_Z")),
        max_grid=(ask("MAX_GRID_DIM_X"), ask("MAX_GRID_DIM_Y"), ask("MAX_GRID_DIM_Z")),
        shared_bytes=ask("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        max_arguments=_PARAMETER_BYTES // 8,
        units=ask("MULTIPROCESSOR_COUNT"),
        float64=True,
    )


def _call(function: Any, *arguments: object) -> Any:
    """The function's result, if it has one."""
    result = function(*arguments)
    if status := result[0]:
        cause = f"{function.__name__} gave {status.name}"
        if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise out_of_memory(cause)
        if int(status) in _FAULTS and status != cu.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES:
            raise fault(cause)
        if function.__name__ == "cuModuleLoadData":
            raise TargetError(
                f"NVIDIA's driver refuses the model's code ({cause}). "
                "Update the driver, or compile the model again on this machine."
            )
        raise Error(f"CUDA failed: {cause}. Check the device with nvidia-smi, and compile the model again.")
    return result[-1]
