"""Tensors that stay in their files until they are needed, and are then read as they were, or not at all.

The model's own files are never mapped: whoever saved one again would change weights in mid-compile, or end
the process with SIGBUS. A large tensor is copied to a nameless temporary file, and that is mapped, so the
system can still take its pages back when memory is short.
"""

import ctypes
import mmap
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from io import BufferedReader
from urllib.parse import quote, unquote_to_bytes

import numpy as np
import onnx

from tilewright.errors import ModelError
from tilewright.runtime.sources import SourceFile

_WORTH_SPILLING = 4 << 20  # bytes
_ROOM_LEFT = 1 << 30  # bytes of the temporary folder, for other programs
_CHUNK = 1 << 20

# Python's own mapping holds a file descriptor, and a model has more tensors than a process may have files.
_LIBC = ctypes.CDLL(None)
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_LIBC.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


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
            check_unchanged(pinned, file.fileno())
    except OSError as error:
        check_unchanged(pinned)
        raise ModelError(f"cannot read {path!r}: {error.strerror or error}.") from None
    return data


def check_unchanged(file: SourceFile, descriptor: int | None = None) -> None:
    if SourceFile.at(file.path, descriptor) != file:
        raise ModelError(f"{file.path!r} changed while it was being read. Try again once it has been saved.")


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
