"""DLPack capsules for memory on a GPU, which NumPy's own functions refuse."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from tilewright.runtime.program import TensorSpec

DEVICE_TYPES = {"cpu": 1, "cuda": 2, "opencl": 4, "metal": 8, "rocm": 10, "webgpu": 15}

_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_TYPES = {  # by code and bits
    **{
        (code, bits): f"{name}{bits}" for code, name in enumerate(("int", "uint")) for bits in (8, 16, 32, 64)
    },
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    **{(4, 16): "bfloat16", (6, 8): "bool"},
    **{(code, 8): f"float8_{name}" for code, name in enumerate(_FLOAT8, 7)},
}
_CODES = {name: code for (code, _), name in _TYPES.items()}
_STARTS = {b"dltensor": 0, b"dltensor_versioned": 32}  # of the DLTensor, in what a capsule points to

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        *((name, ctypes.c_int32) for name in ("device_type", "device_id", "ndim")),
        *(("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16)),
        *((name, ctypes.POINTER(ctypes.c_int64)) for name in ("shape", "strides")),
        ("byte_offset", ctypes.c_uint64),
    )


class View(NamedTuple):
    """Row-major elements."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class _Lender:
    def __init__(self, view: View, owner: object) -> None:
        self._owner, word = owner, np.dtype(f"u{view.dtype.itemsize}").str
        data = view.address, False
        self.__array_interface__ = {"version": 3, "typestr": word, "shape": view.shape, "data": data}


def device_of(capsule: object) -> tuple[int, int]:
    tensor = _tensor_in(capsule)
    return tensor.device_type, tensor.device_id


def view_of(capsule: object) -> View:
    """Keep the capsule for as long as the view. It is left unused, so dropping it gives the memory back."""
    tensor = _tensor_in(capsule)
    if tensor.lanes != 1 or not (name := _TYPES.get((tensor.code, tensor.bits))):
        raise BufferError(
            f"DLPack's type {tensor.code}, of {tensor.bits} bits, is not supported. Convert it."
        )
    shape, stride = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else (), 1
    if tensor.strides and all(shape):
        for axis in reversed(range(len(shape))):
            if shape[axis] > 1 and tensor.strides[axis] != stride:
                raise BufferError("it is not contiguous. Make it so, as with .contiguous() in PyTorch.")
            stride *= shape[axis]
    dtype = np.dtype(TensorSpec("", (), name).dtype)  # which teaches NumPy its name
    return View(tensor.data + tensor.byte_offset, shape, dtype)


def capsule_of(view: View, device: tuple[int, int], owner: object, max_version: Any) -> Any:
    """It keeps the owner alive. NumPy makes it, and touches no element, so its deleter is NumPy's C code."""
    if view.dtype.name not in _CODES:
        raise BufferError(f"DLPack packs {view.dtype} in another way. Copy it with .numpy().")
    capsule = np.asarray(_Lender(view, owner)).__dlpack__(max_version=max_version)
    tensor = _tensor_in(capsule)
    (tensor.device_type, tensor.device_id), tensor.code = device, _CODES[view.dtype.name]
    return capsule


def _tensor_in(capsule: object) -> _DLTensor:
    if type(capsule).__name__ != "PyCapsule" or (name := _name_of(capsule)) not in _STARTS:
        raise BufferError("it gives no unused DLPack capsule.")
    return _DLTensor.from_address(_pointer_of(capsule, name) + _STARTS[name])
