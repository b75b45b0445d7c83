"""AMD's HIP runtime, through ctypes. The numbers here have been the same since ROCm 5.0."""

import contextlib
import ctypes
import os
import re
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any, TypeAlias

from tilewright.errors import Error, TargetError
from tilewright.runtime.gpu import GpuKernel, Limits
from tilewright.runtime.gpu.driver import BoundLaunch, Bytes, Driver, TimedReplay, fault, out_of_memory

_Launch: TypeAlias = Callable[[c_void_p], None]  # given a stream

_NAMES = ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5")
_PARAMETER_BYTES = 4096
_NON_BLOCKING = 1
_ARGUMENTS, _ARGUMENT_BYTES, _END = 1, 2, 3  # HIP_LAUNCH_PARAM_*
_BLOCK_X, _GRID_X, _THREADS, _UNITS, _SHARED_BYTES, _WARP = 26, 29, 56, 63, 74, 87  # hipDeviceAttribute_t
_OUT_OF_MEMORY = 2
_FAULTS = (700, 702, 710, 719)  # an illegal address, a time-out, an assertion, a failed launch


class Hip(Driver):
    """Handles become ctypes objects for each call, since a bare integer would be passed as 32 bits."""

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self._owned: dict[int | None, str] = {}  # how to free each handle
        with self.current():
            self._own_stream = self._make("hipStreamCreateWithFlags", "hipStreamDestroy", _NON_BLOCKING)

    @staticmethod
    def devices() -> list[Limits]:
        count = c_int(0)
        if (status := _library().hipGetDeviceCount(byref(count))) or not count.value:
            raise TargetError(
                f"ROCm finds no device{f' ({_error_name(status)})' if status else ''}. Check rocminfo, "
                "HIP_VISIBLE_DEVICES, and that you may open /dev/kfd. Or choose another target."
            )
        return [_limits(ordinal) for ordinal in range(count.value)]

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        before = c_int()
        _call("hipGetDevice", byref(before))
        _call("hipSetDevice", self._ordinal)
        try:
            yield
        finally:
            _library().hipSetDevice(before)

    def load(self, kernel: GpuKernel) -> Any:
        module, function = self._make("hipModuleLoadData", "hipModuleUnload", kernel.image), c_void_p()
        _call("hipModuleGetFunction", byref(function), module, kernel.name.encode())
        return function

    def allocate(self, nbytes: int) -> Any:
        return self._make("hipMalloc", "hipFree", c_size_t(nbytes)).value

    def write(self, buffer: int, data: Bytes) -> None:
        self._move("hipMemcpyHtoDAsync", buffer, data.ctypes.data, data.size)

    def read(self, buffer: int, data: Bytes) -> None:
        self._move("hipMemcpyDtoHAsync", data.ctypes.data, buffer, data.size)

    def copy(self, target: int, to: int, source: int, at: int, nbytes: int) -> None:
        self._move("hipMemcpyDtoDAsync", target + to, source + at, nbytes)

    def clear(self, buffer: int, nbytes: int) -> None:
        _call("hipMemsetAsync", c_void_p(buffer), 0, c_size_t(nbytes), self._stream)

    def record(self, calls: Sequence[BoundLaunch]) -> list[_Launch]:
        return [*map(_bind, calls)]

    def update(self, recording: list[_Launch], position: int, call: BoundLaunch) -> None:
        recording[position] = _bind(call)

    def play(self, recording: list[_Launch]) -> None:
        stream = self._stream
        for launch in recording:
            launch(stream)

    def finish(self) -> None:
        _call("hipStreamSynchronize", self._stream)

    def synchronize(self) -> None:
        _call("hipDeviceSynchronize")

    def timer(self, calls: Sequence[BoundLaunch]) -> TimedReplay:
        recording = self.record(calls)
        start, end = (self._make("hipEventCreate", "hipEventDestroy") for _ in range(2))

        def time() -> float:
            _call("hipEventRecord", start, self._stream)
            self.play(recording)
            _call("hipEventRecord", end, self._stream)
            self.finish()
            milliseconds = c_float()
            _call("hipEventElapsedTime", byref(milliseconds), start, end)
            return milliseconds.value / 1e3

        return time

    def free(self, buffer: int) -> None:
        self._release([buffer])

    def close(self) -> None:
        self._release(list(self._owned)[::-1])

    @property
    def _stream(self) -> c_void_p:
        return self._own_stream if self.stream is None else c_void_p(self.stream)

    def _make(self, create: str, free: str, *arguments: object) -> c_void_p:
        handle = c_void_p()
        _call(create, byref(handle), *arguments)
        self._owned[handle.value] = free
        return handle

    def _release(self, handles: Sequence[int | None]) -> None:
        with contextlib.suppress(Error), self.current():
            _library().hipDeviceSynchronize()  # another library's stream may still be using them
            for handle in handles:
                if free := self._owned.pop(handle, None):
                    getattr(_library(), free)(c_void_p(handle))

    def _move(self, function: str, target: int, source: int, nbytes: int) -> None:
        _call(function, c_void_p(target), c_void_p(source), c_size_t(nbytes), self._stream)


DRIVER: type[Driver] = Hip


def _bind(call: BoundLaunch) -> _Launch:
    """The arguments go as one block, the only way that every release of ROCm documents."""
    values = [*call.buffers, *call.sizes]
    block, nbytes = (ctypes.c_int64 * len(values))(*values), c_size_t(8 * len(values))
    block_at, nbytes_at = (ctypes.cast(ctypes.pointer(x), c_void_p) for x in (block, nbytes))
    extra = (c_void_p * 5)(_ARGUMENTS, block_at, _ARGUMENT_BYTES, nbytes_at, _END)  # keeps both alive
    shape = [*map(int, (*call.grid, *call.kernel.threads))]
    return lambda stream: _call("hipModuleLaunchKernel", call.function, *shape, 0, stream, None, extra)


@cache
def _library() -> ctypes.CDLL:
    """First any copy that is loaded already, such as PyTorch's, since streams belong to one runtime."""
    installed = os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")
    for folder, mode in (("", os.RTLD_NOLOAD), ("", 0), (installed, 0)):
        for name in _NAMES:
            with contextlib.suppress(OSError):
                library = ctypes.CDLL(os.path.join(folder, name), mode)
                library.hipGetErrorName.restype = ctypes.c_char_p
                return library
    raise TargetError(
        "cannot load AMD's HIP runtime (libamdhip64). Install ROCm 5 or later, and set ROCM_PATH "
        "if it is not in /opt/rocm. Or choose another target."
    )


def _limits(ordinal: int) -> Limits:
    def ask(attribute: int) -> int:
        value = c_int()
        _call("hipDeviceGetAttribute", byref(value), attribute, ordinal)
        return value.value

    # The structure's layout depends on the release. It starts with the name, and holds the processor's.
    properties = ctypes.create_string_buffer(8192)
    _call("hipGetDeviceProperties", properties, ordinal)
    processor = re.search(rb"gfx[0-9a-f]+", properties.raw[256:])
    return Limits(
        kind="rocm",
        name=properties.value.decode(errors="replace").strip() or "AMD GPU",
        arch=processor[0].decode() if processor else "an unknown processor",
        warp=ask(_WARP),
        max_threads=ask(_THREADS),
        max_block=(ask(_BLOCK_X), ask(_BLOCK_X + 1), ask(_BLOCK_X + 2)),
        max_grid=(ask(_GRID_X), ask(_GRID_X + 1), ask(_GRID_X + 2)),
        shared_bytes=ask(_SHARED_BYTES),
        max_arguments=_PARAMETER_BYTES // 8,
        units=ask(_UNITS),
        float64=True,
    )


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        cause = f"{name} gave {_error_name(status)}"
        if status == _OUT_OF_MEMORY:
            raise out_of_memory(cause)
        if status in _FAULTS:
            raise fault(cause)
        if name in ("hipModuleLoadData", "hipModuleGetFunction"):
            raise TargetError(
                f"ROCm refuses the model's code ({cause}). Update ROCm, or compile the model again "
                "for a version of code object that this ROCm reads."
            )
        raise Error(f"HIP failed: {cause}. Check the device with rocminfo, and compile the model again.")


def _error_name(status: int) -> str:
    return str(_library().hipGetErrorName(status).decode())
