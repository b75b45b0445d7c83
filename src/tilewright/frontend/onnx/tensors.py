"""ONNX's element types and stored tensors, as NumPy's."""

import ctypes
import math
import mmap
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from io import BufferedReader
from typing import Any
from urllib.parse import quote, unquote_to_bytes

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from tilewright import limits
from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontend.inputs import supported_type
from tilewright.ir.expr import DTYPES, LOW_BIT_TYPES
from tilewright.runtime.files import SourceFile

_WORTH_SPILLING = 4 << 20  # bytes
_ROOM_LEFT = 1 << 30  # bytes of the temporary folder, for other programs
_CHUNK = 1 << 20

# Python's own mapping holds a file descriptor, and a model has more tensors than a process may have files.
_LIBC = ctypes.CDLL(None)
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_LIBC.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_LIBC.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_NAMES = {code: name.lower() for name, code in onnx.TensorProto.DataType.items()} | {
    code: helper.tensor_dtype_to_np_dtype(code).name
    for code in helper.get_all_tensor_dtypes()
    if code != onnx.TensorProto.STRING
}
TYPE_CODES = {name: code for code, name in _NAMES.items()}


# Tensors that stay in their files until they are needed, and are then read as they were, or not at all.
#
# The model's own files are never mapped: whoever saved one again would change weights in mid-compile, or end
# the process with SIGBUS. A large tensor is copied to a nameless temporary file, and that is mapped, so the
# system can still take its pages back when memory is short.


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def external_fields(tensor: onnx.TensorProto) -> dict[str, str]:
    """protobuf gives text that is not UTF-8 as bytes."""
    return {entry.key: os.fsdecode(entry.value) for entry in tensor.external_data}


def refer(tensor: onnx.TensorProto, location: str, offset: int, length: int, **more: object) -> None:
    tensor.data_location = onnx.TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in {"location": location, "offset": offset, "length": length, **more}.items():
        tensor.external_data.add(key=key, value=str(value))


def pin(tensor: onnx.TensorProto, file: SourceFile, offset: int, length: int) -> None:
    """Refer to a file as it is now. The path is quoted, since it may not be UTF-8."""
    refer(tensor, quote(os.fsencode(file.path)), offset, length, identity=file.identity, changed=file.changed)


def external_bytes(tensor: onnx.TensorProto) -> memoryview:
    """A private copy of a pinned tensor's data."""
    fields = external_fields(tensor)
    path = os.fsdecode(unquote_to_bytes(fields["location"]))
    pinned = SourceFile(path, fields["identity"], int(fields["changed"]))
    try:
        with open(path, "rb") as file:
            data = _copy(file, int(fields["offset"]), int(fields["length"]))
            pinned.check_unchanged(file.fileno())
    except OSError as error:
        pinned.check_unchanged()
        raise ModelError(f"cannot read {path!r}: {error.strerror or error}.") from None
    return data


def _copy(file: BufferedReader, offset: int, length: int) -> memoryview:
    if length >= _WORTH_SPILLING:
        with suppress(OSError):  # the folder is missing, read-only or full
            folder = os.environ.get("TMPDIR") or "/var/tmp"  # since /tmp is often in memory
            if shutil.disk_usage(folder).free >= length + _ROOM_LEFT:
                file.seek(offset)
                return _spilled(file, length, folder)
    file.seek(offset)
    file.readinto(data := np.empty(length, np.uint8).data)
    return data.toreadonly()


def _spilled(file: BufferedReader, length: int, folder: str) -> memoryview:
    chunk = memoryview(bytearray(_CHUNK))
    with tempfile.TemporaryFile(dir=folder) as copy:
        for start in range(0, length, _CHUNK):
            file.readinto(part := chunk[: length - start])
            copy.write(part)
        copy.flush()
        address = _LIBC.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, copy.fileno(), 0)
    if address == -1:
        raise OSError("cannot map a temporary file")
    pages = (ctypes.c_ubyte * length).from_address(address)
    weakref.finalize(pages, _LIBC.munmap, address, length).atexit = False  # a daemon thread may be compiling
    return memoryview(pages).cast("B").toreadonly()


def page_out(array: NDArray[Any]) -> None:
    """If a tensor was spilled, take its pages out of this process. They come back when it is next read."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, ctypes.Array):
        _LIBC.madvise(ctypes.addressof(owner), len(owner), mmap.MADV_DONTNEED)


def type_name(code: int) -> str:
    return str(_NAMES.get(code, f"type {code}"))


def stored_bytes(tensor: onnx.TensorProto) -> int:
    """The size of a tensor's raw data, or 0 if its type is not supported."""
    name = type_name(tensor.data_type)
    bits = LOW_BIT_TYPES.get(name, 8 * np.dtype(name).itemsize if name in DTYPES else 0)
    return -(-math.prod(tensor.dims) * bits // 8)


def array_of(tensor: onnx.TensorProto | onnx.SparseTensorProto, subject: str) -> NDArray[Any]:
    if isinstance(tensor, onnx.SparseTensorProto):
        return _dense(tensor, subject)
    dtype = supported_type(type_name(tensor.data_type), subject)
    try:
        if not is_external(tensor):
            array = numpy_helper.to_array(tensor)
        elif LOW_BIT_TYPES.get(dtype, 8) < 8:
            data = bytes(external_bytes(tensor))
            packed = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
            array = numpy_helper.to_array(packed)
        else:
            array = np.frombuffer(external_bytes(tensor), dtype).reshape(tensor.dims)
    except (TypeError, ValueError) as error:
        raise ModelError(f"{subject} is damaged: {error}.") from None
    if array.shape != tuple(tensor.dims):
        raise ModelError(f"{subject} is damaged: {list(tensor.dims)} is not a shape.")
    return array


def _dense(tensor: onnx.SparseTensorProto, subject: str) -> NDArray[Any]:
    if math.prod(tensor.dims) > limits.SPARSE_ELEMENTS:
        raise UnsupportedError(
            f"{subject} is sparse, and would be made dense, but {list(tensor.dims)} is past the limit of "
            f"{limits.SPARSE_ELEMENTS:,} elements. Store it dense, as external data."
        )
    values, indices = array_of(tensor.values, subject), array_of(tensor.indices, subject)
    try:
        array = np.zeros(tensor.dims, values.dtype)
        shape, at = (array.shape, tuple(indices.T)) if indices.ndim == 2 else ((array.size,), (indices,))
        array.reshape(-1)[np.ravel_multi_index(at, shape)] = values.reshape(len(indices))
    except (TypeError, ValueError) as error:
        raise ModelError(f"{subject} is a damaged sparse tensor: {error}.") from None
    return array
