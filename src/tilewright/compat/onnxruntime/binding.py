"""`OrtValue` and I/O binding. A value is an array or a device tensor, in the memory that it was made from."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilewright.compat.onnxruntime.capi.onnxruntime_pybind11_state import as_also
from tilewright.compat.onnxruntime.providers import present_gpu
from tilewright.errors import InputError, UnsupportedError
from tilewright.runtime import TensorSpec
from tilewright.runtime.feeds import unknown_name
from tilewright.runtime.gpu.executable import Place, Tensor
from tilewright.runtime.gpu.tensors import (
    DEFAULT_STREAMS,
    DeviceTensor,
    GpuId,
    borrowed,
    gpu_of,
    on_device,
    zeros,
)

# By ONNX's numbers for them. That package takes a second to import.
_TYPES = (
    *("", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "", "bool", "float16", "float64"),
    *("uint32", "uint64", "complex64", "complex128", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz"),
    *("float8_e5m2", "float8_e5m2fnuz"),
)
# ONNX's names for types, where they are not NumPy's without the underscores.
_ELEMENTS = {
    "float32": "float",
    "float64": "double",
    "float4_e2m1fn": "float4e2m1",
    "float8_e8m0fnu": "float8e8m0",
}


def type_text(dtype: str, kind: str = "tensor") -> str:
    """Such as "seq(tensor(float))"."""
    text = f"tensor({_ELEMENTS.get(dtype, dtype.replace('_', ''))})"
    text = f"seq({text})" if kind.endswith("sequence") else text
    return f"optional({text})" if kind.startswith("optional") else text


@dataclass(frozen=True)
class OrtDevice:
    _type: str
    _id: int

    @staticmethod
    def make(device_type: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        _gpu(device_type, device_id)
        return OrtDevice(device_type.lower(), device_id)

    def device_id(self) -> int:
        return self._id


class OrtValue:
    def __init__(self, held: Any) -> None:
        self._held = held  # a tensor, a list of arrays, or None

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: NDArray[Any], /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        array, gpu = np.asarray(numpy_obj, order="C"), _gpu(device_type, device_id)
        return cls(on_device(gpu, array) if gpu else array)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: NDArray[Any], /, onnx_element_type: int) -> OrtValue:
        return cls(np.asarray(data, order="C").view(_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: DTypeLike | int,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: object = None,
    ) -> OrtValue:
        dtype, gpu = _dtype(element_type), _gpu(device_type, device_id)
        if min(shape, default=0) < 0:
            raise as_also(InputError(f"a value cannot have the shape {list(shape)}."), ValueError)
        return cls(zeros(gpu, tuple(map(int, shape)), dtype) if gpu else np.zeros(shape, dtype))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        if gpu := gpu_of(data):
            return cls(borrowed(data, gpu, None, "the tensor"))
        if not hasattr(data, "__dlpack__"):  # a capsule, which NumPy takes only from an object
            data = SimpleNamespace(__dlpack__=lambda _=data, **keywords: _, __dlpack_device__=lambda: (1, 0))
        return cls(np.asarray(np.from_dlpack(data), order="C"))

    def numpy(self) -> NDArray[Any]:
        return np.asarray(self._tensor)

    def data_ptr(self) -> int:
        tensor = self._tensor
        return int(tensor.handle if isinstance(tensor, DeviceTensor) else tensor.ctypes.data)

    def device_name(self) -> str:
        """ONNX Runtime calls AMD's devices "cuda" too."""
        return "cuda" if isinstance(self._held, DeviceTensor) else "cpu"

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def data_type(self) -> str:
        if self.is_tensor_sequence():
            return type_text(self._held[0].dtype.name if self._held else "undefined", "sequence")
        return type_text(self._tensor.dtype.name)

    def element_type(self) -> int:
        return _TYPES.index(self._tensor.dtype.name)

    def tensor_size_in_bytes(self) -> int:
        return self._tensor.nbytes

    def has_value(self) -> bool:
        return self._held is not None

    def is_tensor(self) -> bool:
        return isinstance(self._held, np.ndarray | DeviceTensor)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._held, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, data: NDArray[Any] | OrtValue) -> None:
        own, new = self._tensor, np.asarray(data)
        if (new.dtype, new.size) != (own.dtype, own.size):
            message = f"{new.dtype}{list(new.shape)} cannot replace {own.dtype}{list(own.shape)} in place."
            raise as_also(InputError(message), RuntimeError)
        _fill(own, new.reshape(own.shape))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **keywords: Any) -> Any:
        return self._tensor.__dlpack__(**keywords)

    to_dlpack = __dlpack__

    @property
    def _ortvalue(self) -> OrtValue:
        """Wrappers reach for ONNX Runtime's native value."""
        return self

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.__dlpack_device__()

    @property
    def _tensor(self) -> Tensor:
        if not self.is_tensor():
            raise as_also(
                InputError("this OrtValue holds no tensor. `run` gives sequences as lists."), RuntimeError
            )
        tensor: Tensor = self._held
        return tensor


def plain(value: Any) -> Any:
    """What a feed holds."""
    return value._held if isinstance(value, OrtValue) else value


class IOBinding:
    def __init__(self, session: Any) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._bound: dict[str, OrtValue | GpuId | None] = {}  # each output's buffer, or else its GPU
        self._results: dict[str, OrtValue] = {}

    @property
    def _iobinding(self) -> IOBinding:
        return self

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        self._bind_input(name, arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_input(name, plain(ortvalue))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self._bind_input(
            name, _at_address(name, _gpu(device_type, device_id), element_type, shape, buffer_ptr)
        )

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        gpu = _gpu(device_type, device_id)
        if buffer_ptr is None:
            self._bind_output(name, gpu)
        elif element_type is None or shape is None:
            raise as_also(InputError(f"a buffer for {name!r} needs an element_type and a shape."), ValueError)
        else:
            self._bind_output(name, OrtValue(_at_address(name, gpu, element_type, shape, buffer_ptr)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_output(name, ortvalue)

    def get_outputs(self) -> list[OrtValue]:
        """In the order that they were bound."""
        found = {name: x for name, x in self._bound.items() if isinstance(x, OrtValue)} | self._results
        return [found.get(name) or OrtValue(None) for name in self._bound]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [np.array(x._tensor) if x.is_tensor() else plain(x) for x in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._bound.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """A run has ended when it returns, but what others have queued on a GPU may not have."""
        tensors = (*self._inputs.values(), *map(plain, self._bound.values()))
        for gpu in {x.gpu for x in tensors if isinstance(x, DeviceTensor)}:
            gpu.synchronize()

    synchronize_outputs = synchronize_inputs

    def _bind_input(self, name: str, value: Any) -> None:
        known = [x.name for x in (*self._session.get_inputs(), *self._session.get_overridable_initializers())]
        if name not in known:
            raise as_also(unknown_name("input", name, known), RuntimeError)
        self._inputs[name] = value

    def _bind_output(self, name: str, place: OrtValue | GpuId | None) -> None:
        if name not in (known := [x.name for x in self._session.get_outputs()]):
            raise as_also(unknown_name("output", name, known), RuntimeError)
        if (
            isinstance(place, OrtValue)
            and isinstance(x := place._tensor, np.ndarray)
            and not x.flags.writeable
        ):
            raise as_also(InputError(f"the array that is bound to {name!r} is read-only."), RuntimeError)
        self._bound[name] = place
        self._results.pop(name, None)

    def _buffers(self) -> dict[str, Tensor | Place]:
        """Where outputs can be computed. An array that overlaps something is filled afterwards instead."""
        arrays, found = dict[str, NDArray[Any]](), dict[str, Tensor | Place]()
        for name, place in self._bound.items():
            if isinstance(place, GpuId):
                earlier = plain(self._results.get(name))
                found[name] = earlier if isinstance(earlier, DeviceTensor) else Place.DEVICE
            elif isinstance(held := plain(place), DeviceTensor):
                found[name] = held
            elif place:
                arrays[name] = held
        shared = _overlapping([*arrays.values(), *_arrays_in(self._inputs.values())]) if arrays else set()
        return found | {name: x for k, (name, x) in enumerate(arrays.items()) if k not in shared}

    def _take(self, outputs: Mapping[str, Any]) -> None:
        buffers = {name: x._tensor for name, x in self._bound.items() if isinstance(x, OrtValue)}
        for name, buffer in buffers.items():
            if not _fits(result := outputs[name], buffer):
                found = f"{result.dtype}{list(result.shape)}" if hasattr(result, "dtype") else "no tensor"
                raise InputError(
                    f"the output {name!r} is {found}, but its buffer is {buffer.dtype}{list(buffer.shape)}. "
                    "Bind one that fits, or bind the name alone."
                )
        for name, place in self._bound.items():
            earlier = plain(self._results.get(name))  # which its holder expects each run to fill
            buffer, result = buffers.get(name, earlier), outputs[name]
            if name not in buffers and not _fits(result, earlier):
                if isinstance(place, GpuId) and hasattr(result, "dtype") and gpu_of(result) != place:
                    result = on_device(place, np.asarray(result))
                self._results[name] = OrtValue(result)
            elif result is not buffer:
                _fill(buffer, np.asarray(result))


def _fill(buffer: Tensor, array: NDArray[Any]) -> None:
    if isinstance(buffer, DeviceTensor):
        buffer.fill(array)
    else:
        buffer[...] = array


def _fits(result: Any, buffer: Any) -> bool:
    if not (hasattr(result, "dtype") and hasattr(buffer, "dtype")) or result.dtype != buffer.dtype:
        return False
    return bool(result.shape == buffer.shape or (result.shape == () and buffer.size == 1))


def _arrays_in(values: Iterable[Any]) -> list[NDArray[Any]]:
    arrays = [x for value in values for x in (value if isinstance(value, list) else [value])]
    return [np.asarray(x) for x in arrays if hasattr(x, "__array__") and not gpu_of(x)]


def _overlapping(arrays: Sequence[NDArray[Any]]) -> set[int]:
    """The positions of those that may share memory with another."""
    spans = sorted((*np.lib.array_utils.byte_bounds(x), k) for k, x in enumerate(arrays) if x.size)
    found, reach, farthest = set[int](), 0, 0
    for start, end, k in spans:
        if start < reach:
            found |= {k, farthest}
        if end > reach:
            reach, farthest = end, k
    return found


def _at_address(
    name: str, gpu: GpuId | None, element_type: DTypeLike | int, shape: Sequence[int], address: int
) -> Tensor:
    dtype, shape = _dtype(element_type), tuple(shape)
    count = int(math.prod(shape))
    if min(shape, default=0) < 0 or (count and not address):
        raise as_also(
            InputError(f"{name!r} cannot have the shape {list(shape)} at address {address}."), RuntimeError
        )
    if gpu:
        return DeviceTensor(
            gpu, int(address), tuple(map(int, shape)), dtype, None, {DEFAULT_STREAMS[gpu.kind]}
        )
    if not count:
        return np.empty(shape, dtype)
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


def _dtype(element_type: DTypeLike | int) -> np.dtype[Any]:
    if not isinstance(element_type, int):
        return np.dtype(element_type)
    if not (0 <= element_type < len(_TYPES) and _TYPES[element_type]):
        raise as_also(UnsupportedError(f"an OrtValue cannot have ONNX's type {element_type}. Feed an array."))
    return np.dtype(TensorSpec("", (), _TYPES[element_type]).dtype)  # which teaches NumPy its name


def _gpu(device_type: str, device_id: int) -> GpuId | None:
    if device_type.lower() == "cpu":
        return None
    if not (gpu := present_gpu(int(device_id))):
        raise as_also(
            InputError(f"there is no {device_type!r} device {device_id} here. Use 'cpu'."), RuntimeError
        )
    return gpu
