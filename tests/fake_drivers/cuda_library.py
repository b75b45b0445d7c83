"""The fake of NVIDIA's driver as libcuda, with the symbols and types of `cuda.h`.

Structures and enumerations are read by `cuda.bindings`, so their layouts and numbers are NVIDIA's own.
"""

import ctypes
import struct
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

from cuda.bindings import driver as real

from fake_drivers.cuda import REFUSALS, Driver, Status
from fake_drivers.libraries import returning_status
from fake_drivers.machine import Refusal

SOURCES = {}
_INT, _HANDLE = POINTER(c_int), POINTER(c_void_p)  # results
_NODES = POINTER(c_uint64)
_NAMES = {int(status): status.name.encode() for status in Status}
_SIGNATURES = {
    "cuDriverGetVersion": (_INT,),
    "cuDeviceGetCount": (_INT,),
    "cuDeviceGet": (_INT, c_int),
    "cuDeviceGetAttribute": (_INT, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_HANDLE, c_int),
    "cuDevicePrimaryCtxRelease_v2": (c_int,),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (_HANDLE,),
    "cuStreamCreate": (_HANDLE, c_uint),
    "cuStreamDestroy_v2": (c_void_p,),
    "cuStreamSynchronize": (c_void_p,),
    "cuCtxSynchronize": (),
    "cuModuleLoadData": (_HANDLE, c_void_p),
    "cuModuleUnload": (c_void_p,),
    "cuModuleGetFunction": (_HANDLE, c_void_p, c_char_p),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    "cuMemAlloc_v2": (_HANDLE, c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemHostAlloc": (_HANDLE, c_size_t, c_uint),
    "cuMemFreeHost": (c_void_p,),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
    "cuMemcpyDtoDAsync_v2": (c_uint64, c_uint64, c_size_t, c_void_p),
    "cuGraphCreate": (_HANDLE, c_uint),
    "cuGraphAddKernelNode_v2": (_HANDLE, c_void_p, _NODES, c_size_t, c_void_p),
    "cuGraphAddDependencies_v2": (c_void_p, _NODES, _NODES, c_void_p, c_size_t),
    "cuGraphExecKernelNodeSetParams_v2": (c_void_p, c_void_p, c_void_p),
    "cuGraphInstantiateWithFlags": (_HANDLE, c_void_p, c_uint64),
    "cuGraphDestroy": (c_void_p,),
    "cuGraphExecDestroy": (c_void_p,),
    "cuGraphLaunch": (c_void_p, c_void_p),
}


def libraries(machine):
    driver = machine.api

    def start(flags):
        machine.check(flags == 0, "cuInit takes no flags")
        return int(driver.cuInit(flags)[0])

    def device_name(name, length, device):
        ctypes.memmove(name, Driver.cuDeviceGetName.__wrapped__(driver, length, device), length)

    def error_name(status, name):
        name[0] = ctypes.cast(_NAMES[status], c_void_p)

    functions = {
        "cuInit": (start, (c_uint,)),
        "cuDeviceGetName": (device_name, (c_void_p, c_int, c_int)),
        "cuGetErrorName": (error_name, (c_int, _HANDLE)),
        **{symbol: (_from_c(driver, symbol, types), types) for symbol, types in _SIGNATURES.items()},
    }
    refusals = {reason: int(status) for reason, status in REFUSALS.items()}
    return {
        "libcuda.so.1": {s: returning_status(machine, s, *both, refusals) for s, both in functions.items()}
    }


def _from_c(driver, symbol, types):
    name = symbol.removesuffix("_v2").removesuffix("WithFlags")
    readers = {  # by an argument's position among those that are no result
        "cuDeviceGetAttribute": {0: real.CUdevice_attribute},
        "cuModuleLoadData": {0: _whole_cubin},
        "cuFuncSetAttribute": {1: real.CUfunction_attribute},
        "cuGraphAddKernelNode": {1: _one_node, 3: real.CUDA_KERNEL_NODE_PARAMS},
        "cuGraphAddDependencies": {1: _one_node, 2: _one_node, 3: lambda at: [real.CUgraphEdgeData(at)]},
        "cuGraphExecKernelNodeSetParams": {2: real.CUDA_KERNEL_NODE_PARAMS},
    }.get(name, {})

    def call(*arguments):
        given = [value for value, kind in zip(arguments, types) if kind not in (_INT, _HANDLE)]
        given = [readers[k](value) if k in readers else value for k, value in enumerate(given)]
        result = getattr(Driver, name).__wrapped__(driver, *given)
        for place in (value for value, kind in zip(arguments, types) if kind in (_INT, _HANDLE)):
            place[0] = int(result)

    return call


def _one_node(pointer):
    return pointer[:1] if pointer else []


def _whole_cubin(address):
    """No length is given. A cubin ends with one of its two tables of headers."""
    if address % 8 or ctypes.string_at(address, 4) != b"\x7fELF":
        raise Refusal("image")
    programs, sections, *sizes = struct.unpack("<32xQQ6x4H", ctypes.string_at(address, 62))
    return ctypes.string_at(address, max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3]))
