"""Tensors in a GPU's memory: ours, and other libraries' by DLPack.

Each knows the streams on which work with it may still be waiting. A use on the same stream is then in order
by itself, and a use on any other first waits for the whole device. So no stream is touched unless a caller
has just named it, and one that was destroyed does no harm.
"""

import math
import weakref
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilewright.errors import InputError, UnsupportedError
from tilewright.fork import new_lock
from tilewright.runtime.gpu import dlpack
from tilewright.runtime.gpu.driver import Bytes, Driver, Queue, check_ordinal, driver_for, padded
from tilewright.runtime.gpu.program import GpuKind
from tilewright.runtime.memory import new_array

DEFAULT_STREAMS = {"cuda": 1, "rocm": 0}  # as DLPack and the drivers number them; the others have no streams

_PER_THREAD, _UNKNOWN = 2, -1  # streams
_SPARES = 8  # a loop holds some results while it makes the next, and may alternate between sizes
_KINDS: dict[int, Any] = {number: kind for kind, number in dlpack.DEVICE_TYPES.items() if kind != "cpu"}

_queues = weakref.WeakValueDictionary[tuple[type[Driver], int], Queue]()
_blocks: "weakref.WeakValueDictionary[int, _Block]" = weakref.WeakValueDictionary()
_opening = new_lock()


class GpuId(NamedTuple):
    kind: GpuKind
    ordinal: int

    def queue(self) -> Queue:
        """The one that all of a device's tensors share."""
        key = driver_for(self.kind), self.ordinal
        with _opening:
            if (queue := _queues.get(key)) is None:
                check_ordinal(*self)
                queue = _queues[key] = Queue(*self)
        return queue

    def synchronize(self) -> None:
        with self.queue().turn() as driver:
            driver.synchronize()

    def __str__(self) -> str:
        return f"{self.kind} device {self.ordinal}"


class DeviceTensor:
    """Row-major elements in a GPU's memory, which is freed with the last reference to it."""

    def __init__(
        self,
        gpu: GpuId,
        handle: Any,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        owner: object,
        streams: set[int],
    ) -> None:
        self.gpu, self.handle, self.shape, self.dtype = gpu, handle, shape, np.dtype(dtype)
        self._owner, self.streams = owner, streams
        self.ndim, self.size = len(shape), math.prod(shape)
        self.nbytes = self.size * self.dtype.itemsize

    def numpy(self) -> NDArray[Any]:
        """A copy in the host's memory."""
        array = new_array(self.shape, self.dtype)
        self._exchange(array, to_host=True)
        return array

    def fill(self, array: NDArray[Any]) -> None:
        """From as many elements of the same type."""
        self._exchange(np.asarray(array, order="C"), to_host=False)

    def reshape(self, shape: tuple[int, ...]) -> "DeviceTensor":
        return DeviceTensor(self.gpu, self.handle, shape, self.dtype, self, self.streams)

    def get_ready(self, driver: Driver) -> None:
        """For use on a driver's present stream."""
        if self.streams - {driver.stream}:
            driver.synchronize()

    def overlaps(self, other: "DeviceTensor") -> bool:
        if not isinstance(self.handle, int):
            return self.handle is other.handle
        return bool(self.handle < other.handle + other.nbytes and other.handle < self.handle + self.nbytes)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.DEVICE_TYPES[self.gpu.kind], self.gpu.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        device = self.__dlpack_device__()
        if dl_device and tuple(dl_device) == (dlpack.DEVICE_TYPES["cpu"], 0) and copy is not False:
            return self.numpy().__dlpack__(max_version=max_version)
        if copy or tuple(dl_device or device) != device or self.gpu.kind not in DEFAULT_STREAMS:
            raise BufferError(f"a tensor on {self.gpu} cannot be shared in that way. Copy it with .numpy().")
        theirs = _UNKNOWN if stream == _PER_THREAD else stream or DEFAULT_STREAMS[self.gpu.kind]
        if stream != _UNKNOWN and (self.streams - {theirs} or _UNKNOWN in self.streams):
            self.gpu.synchronize()
        self.streams.add(theirs)
        return dlpack.capsule_of(dlpack.View(self.handle, self.shape, self.dtype), device, self, max_version)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError(f"a tensor on {self.gpu} can become an array only by a copy.")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy has memory of its own, on the same device."""
        return on_device, (self.gpu, self.numpy())

    def __repr__(self) -> str:
        return f"<DeviceTensor {self.dtype}{list(self.shape)} on {self.gpu}>"

    def _exchange(self, array: NDArray[Any], to_host: bool) -> None:
        if self.size:
            with self.gpu.queue().turn() as driver:
                self.get_ready(driver)
                (driver.read if to_host else driver.write)(self.handle, as_bytes(array))
                driver.finish()


class _Block:
    def __init__(self, gpu: GpuId, nbytes: int) -> None:
        self.gpu, self.nbytes, self.streams, queue = gpu, padded(nbytes), set[int](), gpu.queue()
        with queue.turn() as driver:
            self.handle = driver.allocate(self.nbytes)
        weakref.finalize(self, queue.free, self.handle).atexit = False
        _blocks[id(self)] = self

    def tensor(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceTensor:
        return DeviceTensor(self.gpu, self.handle, shape, dtype, self, self.streams)


class DeviceOutput:
    """One output of a model. Its memory is used again once dropped, since freeing waits for the device."""

    def __init__(self, gpu: GpuId, dtype: str) -> None:
        self._gpu, self._dtype, self._spares = gpu, np.dtype(dtype), deque[_Block](maxlen=_SPARES)

    def fresh(self, shape: tuple[int, ...], driver: Driver) -> DeviceTensor:
        """Ready for use on the driver's present stream. Threads must take turns."""
        nbytes, spares = (
            math.prod(shape) * self._dtype.itemsize,
            [self._spares.pop() for _ in range(len(self._spares))],
        )
        block = next((x for x in spares if nbytes <= x.nbytes <= padded(4 * nbytes)), None)
        self._spares.extend(x for x in reversed(spares) if x is not block)
        if block is None:
            is_growing = any(x.nbytes < nbytes for x in spares)
            block = _Block(self._gpu, nbytes + nbytes // 2 if is_growing else nbytes)
        tensor = block.tensor(shape, self._dtype)
        tensor.get_ready(driver)
        tensor.streams.clear()
        weakref.finalize(tensor, self._spares.append, block).atexit = False
        return tensor


def as_bytes(array: NDArray[Any]) -> Bytes:
    """A view of one that is contiguous."""
    return array.reshape(-1).view(np.uint8)


def zeros(gpu: GpuId, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceTensor:
    block = _Block(gpu, math.prod(shape) * np.dtype(dtype).itemsize)
    with gpu.queue().turn() as driver:
        driver.clear(block.handle, block.nbytes)
        driver.finish()
    return block.tensor(shape, dtype)


def on_device(gpu: GpuId, array: NDArray[Any]) -> DeviceTensor:
    tensor = _Block(gpu, array.nbytes).tensor(array.shape, array.dtype)
    tensor.fill(array)
    return tensor


def gpu_of(value: Any) -> GpuId | None:
    """Of a tensor or a capsule that is in a GPU's memory."""
    if isinstance(value, np.ndarray):
        return None
    try:
        is_capsule = type(value).__name__ == "PyCapsule"
        number, ordinal = dlpack.device_of(value) if is_capsule else value.__dlpack_device__()
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        return None  # whoever takes it for an array says what is wrong with it
    return GpuId(_KINDS[number], int(ordinal)) if number in _KINDS else None


def borrowed(value: Any, gpu: GpuId, stream: int | None, name: str) -> DeviceTensor:
    """A tensor on a GPU, in the same memory. What made it comes before any later work on the stream."""
    if (found := gpu_of(value)) != gpu:
        raise InputError(f"{name} is on {found}, but is needed on {gpu}. Move it there, or to the host.")
    if isinstance(value, DeviceTensor):
        return value
    if gpu.kind not in DEFAULT_STREAMS:
        raise UnsupportedError(f"{name} is another library's {gpu.kind} buffer. Copy it to a NumPy array.")
    stream = stream or DEFAULT_STREAMS[gpu.kind]
    try:
        is_capsule = not hasattr(value, "__dlpack__")
        capsule = value if is_capsule else value.__dlpack__(stream=stream)
        view = dlpack.view_of(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"cannot use {name} where it lies on {gpu}: {error}") from error
    streams = _streams_at(gpu, view[0])
    streams.add(_UNKNOWN if is_capsule else stream)
    return DeviceTensor(gpu, *view, capsule, streams)


def _streams_at(gpu: GpuId, address: int) -> set[int]:
    """Memory of ours that comes back through another library must remember this use too."""
    blocks = (x for ref in _blocks.valuerefs() if (x := ref()) and x.gpu == gpu)
    return next((x.streams for x in blocks if x.handle <= address < x.handle + x.nbytes), set())


def stream_number(stream: Any, kind: str) -> int | None:
    """From a handle, or from a stream of PyTorch, CuPy or the like."""
    if stream is None:
        return None
    if kind not in DEFAULT_STREAMS:
        raise no_streams(kind)
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle) is not int or not 0 <= handle < 2**63 or handle == _PER_THREAD:
        raise InputError(
            f"a stream is an object such as torch.cuda.current_stream() or its handle, and not {stream!r}. "
            "The handle 0 is the default stream. The per-thread default stream is not supported."
        )
    return handle or DEFAULT_STREAMS[kind]


def no_streams(kind: str) -> InputError:
    return InputError(f"only cuda and rocm have streams, and this is compiled for {kind}. Leave that out.")
