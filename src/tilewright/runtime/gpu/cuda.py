"""NVIDIA's driver API, through cuda-bindings. Launches are replayed as a CUDA graph, updated in place."""

import contextlib
import ctypes
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from tilewright.errors import Error, TargetError
from tilewright.runtime.gpu import GpuKernel, Limits
from tilewright.runtime.gpu.driver import (
    FOR_CUDA_12,
    STAGING_BYTES,
    BoundLaunch,
    Bytes,
    Driver,
    TimedReplay,
    fault,
    out_of_memory,
)
from tilewright.runtime.memory import round_up

_PARAMETER_BYTES = 4096
_DEFAULT_SHARED_BYTES = 48 << 10  # a kernel must ask for more
_STAGED_BYTES = 2 << 20  # beyond this, the driver's own staging wins by overlapping its two copies
_OVERLAP_IN_GRAPHS = 12030  # the first driver with programmatic edges
_FAULTS = range(700, 800)


class _Graph(NamedTuple):
    executable: Any
    template: Any  # whose nodes name those of the executable
    nodes: list[Any]


class Cuda(Driver):
    def __init__(self, ordinal: int) -> None:
        self._context = _primary_context(ordinal)
        self._owned: dict[int, tuple[Callable[[Any], object], Any]] = {}  # by address
        self._pinned: Bytes | None = None
        self._staged, self._arrivals = 0, list[tuple[Bytes, Bytes]]()  # since the last `finish`
        # The driver copies a launch's arguments as it is given them, so all launches share this room.
        self._values = (ctypes.c_int64 * (_PARAMETER_BYTES // 8))()
        self._pointers = ctypes.addressof(self._values) + np.arange(0, _PARAMETER_BYTES, 8, dtype=np.uint64)
        self._parameters = cu.CUDA_KERNEL_NODE_PARAMS()
        self._parameters.kernelParams = self._pointers.ctypes.data
        with self.current():
            flags = int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self._own_stream = self._own(cu.cuStreamDestroy, _call(cu.cuStreamCreate, flags))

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

    def allocate(self, nbytes: int) -> int:
        return int(self._own(cu.cuMemFree, _call(cu.cuMemAlloc, nbytes)))

    def write(self, buffer: int, data: Bytes) -> None:
        if (stage := self._stage(data)) is not data:
            stage[:] = data
        _call(cu.cuMemcpyHtoDAsync, buffer, stage.ctypes.data, data.size, self._stream)

    def read(self, buffer: int, data: Bytes) -> None:
        stage = self._stage(data)
        _call(cu.cuMemcpyDtoHAsync, stage.ctypes.data, buffer, data.size, self._stream)
        if stage is not data:
            self._arrivals.append((data, stage))

    def copy(self, target: int, to: int, source: int, at: int, nbytes: int) -> None:
        _call(cu.cuMemcpyDtoDAsync, target + to, source + at, nbytes, self._stream)

    def clear(self, buffer: int, nbytes: int) -> None:
        _call(cu.cuMemsetD8Async, buffer, 0, nbytes, self._stream)

    def record(self, calls: Sequence[BoundLaunch], events: Sequence[Any] = ()) -> _Graph:
        """A chain of nodes. Two `events` are its ends."""
        template, nodes = self._own(cu.cuGraphDestroy, _call(cu.cuGraphCreate, 0)), []
        can_overlap = _call(cu.cuDriverGetVersion) >= _OVERLAP_IN_GRAPHS
        try:
            last = [_call(cu.cuGraphAddEventRecordNode, template, None, 0, event) for event in events[:1]]
            for position, call in enumerate(calls):
                is_early = position and call.kernel.overlaps and can_overlap
                after = [] if is_early else last
                nodes.append(_call(cu.cuGraphAddKernelNode, template, after, len(after), self._filled(call)))
                if is_early:
                    _start_early(template, last, nodes[-1:])
                last = nodes[-1:]
            for event in events[1:]:
                _call(cu.cuGraphAddEventRecordNode, template, last, 1, event)
            executable = self._own(cu.cuGraphExecDestroy, _call(cu.cuGraphInstantiate, template, 0))
        except BaseException:
            self.free(template)
            raise
        return _Graph(executable, template, nodes)

    def update(self, recording: _Graph, position: int, call: BoundLaunch) -> None:
        node = recording.nodes[position]
        _call(cu.cuGraphExecKernelNodeSetParams, recording.executable, node, self._filled(call))

    def play(self, recording: _Graph) -> None:
        _call(cu.cuGraphLaunch, recording.executable, self._stream)

    def discard(self, recording: _Graph) -> None:
        self._release([int(recording.executable), int(recording.template)])

    def finish(self) -> None:
        arrivals, self._arrivals, self._staged = self._arrivals, [], 0
        _call(cu.cuStreamSynchronize, self._stream)
        for data, stage in arrivals:
            data[:] = stage

    def synchronize(self) -> None:
        _call(cu.cuCtxSynchronize)

    def timer(self, calls: Sequence[BoundLaunch]) -> TimedReplay:
        # The events are nodes of the graph, so that the time to submit it is not between them.
        events = [self._own(cu.cuEventDestroy, _call(cu.cuEventCreate, 0)) for _ in range(2)]
        graph = self.record(calls, events)
        _call(cu.cuGraphUpload, graph.executable, self._stream)

        def time() -> float:
            self.play(graph)
            self.finish()
            return float(_call(cu.cuEventElapsedTime, *events)) / 1e3

        return time

    def free(self, buffer: Any) -> None:
        self._release([int(buffer)])

    def close(self) -> None:
        self._release(list(self._owned)[::-1])

    @property
    def _stream(self) -> Any:
        return self._own_stream if self.stream is None else self.stream

    def _own(self, free: Callable[[Any], object], handle: Any) -> Any:
        self._owned[int(handle)] = free, handle
        return handle

    def _release(self, addresses: Sequence[int]) -> None:
        with contextlib.suppress(Error), self.current():  # the context may be lost
            cu.cuCtxSynchronize()  # another library's stream may still be using them
            for free, handle in filter(None, (self._owned.pop(x, None) for x in addresses)):
                free(handle)

    def _stage(self, data: Bytes) -> Bytes:
        """Page-locked memory for a small copy, which then waits for nothing. A large one is its own."""
        start = self._staged
        if data.size > min(_STAGED_BYTES, STAGING_BYTES - start):
            return data
        if self._pinned is None:
            address = self._own(cu.cuMemFreeHost, _call(cu.cuMemHostAlloc, STAGING_BYTES, 0))
            self._pinned = np.asarray((ctypes.c_uint8 * STAGING_BYTES).from_address(address))
        self._staged += round_up(data.size, 256)
        return self._pinned[start : start + data.size]

    def _filled(self, call: BoundLaunch) -> Any:
        parameters, values = self._parameters, [*call.buffers, *call.sizes]
        self._values[: len(values)] = values
        parameters.func, parameters.sharedMemBytes = call.function, call.kernel.shared_bytes
        parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = call.grid
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = call.kernel.threads
        return parameters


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


def _start_early(graph: Any, earlier: list[Any], later: list[Any]) -> None:
    """A programmatic edge: the later kernel may start once the earlier one says so."""
    edge = cu.CUgraphEdgeData()
    edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    edge.type = int(cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
    add = cu.cuGraphAddDependencies if cu.CUDA_VERSION >= 13000 else cu.cuGraphAddDependencies_v2
    _call(add, graph, earlier, later, [edge], 1)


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
