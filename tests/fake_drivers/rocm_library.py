"""The fake HIP runtime as libamdhip64."""

import ctypes
import functools

from fake_drivers.libraries import returning_status
from fake_drivers.rocm import ERRORS, REFUSALS, Runtime

SOURCES = {}


def libraries(machine):
    functions = {
        name: returning_status(machine, name, functools.partial(method, machine.api), method.types, REFUSALS)
        for name, method in vars(Runtime).items()
        if hasattr(method, "types")
    }

    def error_name(status, *_):
        return ctypes.cast(ERRORS[ctypes.c_int(status).value], ctypes.c_void_p).value

    return {"libamdhip64.so": {**functions, "hipGetErrorName": error_name}}
