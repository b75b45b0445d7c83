"""`tvm.nd`: arrays, which are NumPy's underneath, and devices."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from tilewright import InputError, TargetError
from tilewright.compat.tvm.expression import element_type
from tilewright.compat.tvm.gaps import absent, lacking
from tilewright.compat.tvm.native import GPU_KINDS, Limits, find_devices, read_options
from tilewright.compat.tvm.target import Target

_DLPACK_TYPES = {"cpu": 1, "cuda": 2, "opencl": 4, "vulkan": 7, "metal": 8, "rocm": 10}
_ALIGNMENT = 64  # bytes, as in TVM, so that timings do not depend on where an array happens to lie
_ATTRIBUTES: dict[str, Callable[[Limits], object]] = {
    "device_name": lambda gpu: gpu.name,
    "compute_version": lambda gpu: f"{gpu.arch[3:-1]}.{gpu.arch[-1]}" if gpu.kind == "cuda" else gpu.arch,
    "warp_size": lambda gpu: gpu.warp,
    "max_threads_per_block": lambda gpu: gpu.max_threads,
    "max_thread_dimensions": lambda gpu: list(gpu.max_block),
    "max_shared_memory_per_block": lambda gpu: gpu.shared_bytes,
    "multi_processor_count": lambda gpu: gpu.units,
}


@dataclass(frozen=True)
class Device:
    """Any can be named, so that a script can ask whether it exists."""

    kind: str
    device_id: int = 0

    @property
    def exist(self) -> bool:
        try:
            self.require()
        except TargetError:
            return False
        return True

    @property
    def device_type(self) -> int:
        return _DLPACK_TYPES[self.kind]

    def require(self) -> None:
        if self.kind != "cpu":
            self._limits()

    def sync(self) -> None:
        """A kernel has finished when its call returns."""
        self.require()

    def __getattr__(self, name: str) -> Any:
        if name not in _ATTRIBUTES:
            absent("Device", name, f"A GPU has: {', '.join(_ATTRIBUTES)}.")
        return _ATTRIBUTES[name](self._limits()) if self.kind != "cpu" and self.exist else None

    def _limits(self) -> Limits:
        if self.kind not in GPU_KINDS:
            raise TargetError(f"there is no {self.kind} back end. Choose from: {', '.join(GPU_KINDS)}.")
        devices = find_devices(self.kind)
        if not 0 <= self.device_id < len(devices):
            raise TargetError(f"there is no device {self}. The last is {self.kind}({len(devices) - 1}).")
        return devices[self.device_id]

    def __repr__(self) -> str:
        return f"{self.kind}({self.device_id})"


def device(dev_type: Any, dev_id: int = 0) -> Device:
    """From a device's name or number, or from a target."""
    is_whole = isinstance(dev_type, Target | Mapping) or str(dev_type).startswith("{")
    word = Target(dev_type).kind.name if is_whole else str(dev_type).partition(" ")[0]
    aliases = {"llvm": "cpu", "gpu": "cuda", "cl": "opencl"} | {str(n): k for k, n in _DLPACK_TYPES.items()}
    kind = (read_options(word).gpu or "cpu") if "/" in word else aliases.get(word, word)  # a tag has a slash
    if kind not in _DLPACK_TYPES:
        raise InputError(f"unknown device {dev_type!r}. Choose from: cpu, {', '.join(GPU_KINDS)}.")
    return Device(kind, dev_id)


def _of_kind(kind: str) -> Callable[..., Device]:
    return lambda dev_id=0: Device(kind, dev_id)


cpu, cuda, opencl, metal, rocm = map(_of_kind, ("cpu", "cuda", "opencl", "metal", "rocm"))


class NDArray:
    """Its data is in the host's memory, whatever its device. A call copies it to a GPU and back."""

    def __init__(self, data: np.typing.NDArray[Any], device: Device | None = None) -> None:
        self.data, self.shape, self.dtype, self.device = data, data.shape, data.dtype.name, device or cpu()

    def numpy(self) -> np.typing.NDArray[Any]:
        return self.data.copy()

    asnumpy = numpy

    def copyfrom(self, source_array: NDArray | ArrayLike) -> Self:
        source = viewed(source_array)
        if source.shape != self.shape:
            raise InputError(f"cannot copy an array of shape {source.shape} into one of {self.shape}.")
        self.data[...] = source
        return self

    def copyto(self, target: NDArray | Device) -> NDArray:
        return array(self, target) if isinstance(target, Device) else target.copyfrom(self)

    def __setitem__(self, where: slice, value: NDArray | ArrayLike) -> None:
        self.data[where] = value.data if isinstance(value, NDArray) else value

    def __dlpack__(self, **options: Any) -> Any:
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.data.__dlpack_device__()

    def __str__(self) -> str:
        return str(self.data)

    def __repr__(self) -> str:
        return f"<tvm.nd.NDArray shape={self.shape}, {self.device}>\n{self.data!r}"


def empty(shape: Sequence[int], dtype: Any = "float32", device: Device | None = None) -> NDArray:
    (device or cpu()).require()
    extents, element = [int(n) for n in shape], np.dtype(element_type(dtype))
    raw = np.zeros(int(np.prod(extents)) * element.itemsize + _ALIGNMENT, np.uint8)
    return NDArray(np.ndarray(extents, element, raw.data, -raw.ctypes.data % _ALIGNMENT), device)


def viewed(x: NDArray | ArrayLike) -> np.typing.NDArray[Any]:
    return x.data if isinstance(x, NDArray) else np.asarray(x)


def array(arr: NDArray | ArrayLike, device: Device | None = None) -> NDArray:
    """A copy."""
    source = viewed(arr)
    return empty(source.shape, source.dtype, device).copyfrom(source)


def from_dlpack(dltensor: Any) -> NDArray:
    """Shares the tensor's memory."""
    return NDArray(np.from_dlpack(dltensor))


def save_param_dict(params: Mapping[str, Any]) -> bytes:
    """The contents of an `.npz` file."""
    np.savez(file := io.BytesIO(), allow_pickle=False, **{name: viewed(x) for name, x in params.items()})
    return file.getvalue()


def load_param_dict(param_bytes: bytes) -> dict[str, NDArray]:
    if param_bytes[:2] != b"PK":
        raise InputError("these are not parameters that this save_param_dict wrote. Save them again.")
    return {name: NDArray(x) for name, x in np.load(io.BytesIO(param_bytes)).items()}


__getattr__ = lacking(__name__, "An array has .numpy(), and passes to other libraries by DLPack.")
