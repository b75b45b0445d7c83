"""A stand-in for libamdhip64. Each call crosses the C ABI, with the types of `hip_runtime_api.h`."""

import ctypes
import struct
import threading
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p
from types import SimpleNamespace

from fake_drivers.machine import Refusal

ERRORS = {
    0: b"hipSuccess",
    1: b"hipErrorInvalidValue",
    2: b"hipErrorOutOfMemory",
    100: b"hipErrorNoDevice",
    209: b"hipErrorNoBinaryForGpu",
    700: b"hipErrorIllegalAddress",
}
REFUSALS = {"memory": 2, "image": 209, "fault": 700, "injected": 1}
_PROCESSOR_AT = 396  # gcnArchName, in the hipDeviceProp_t of ROCm 5
_OUT = POINTER(c_void_p)


def install(machine, module):
    module.__spec__.loader.exec_module(module)
    machine.api = Runtime(machine)
    library = SimpleNamespace(hipGetErrorName=ERRORS.get)
    for name, method in vars(Runtime).items():
        if hasattr(method, "types"):
            setattr(library, name, _foreign(machine, method))
    module._library = lambda: library


def _foreign(machine, method):
    def call(*arguments):
        try:
            return method(machine.api, *arguments) or 0
        except Refusal as refusal:
            return REFUSALS[refusal.args[0]]
        except Exception as error:
            machine.misuses.append(f"{method.__name__}: {error!r}")
            return 1

    # The caller sees no argument types, as with a function of a real library.
    return ctypes.cast(ctypes.CFUNCTYPE(c_int, *method.types)(call), ctypes.CFUNCTYPE(c_int))


def takes(*types):
    def mark(method):
        method.types = types
        return method

    return mark


class _Thread(threading.local):
    device = 0


class Runtime:
    def __init__(self, machine):
        self.machine, self.thread = machine, _Thread()

    def get(self, sort, handle):
        return self.machine.get(sort, handle, self.thread.device)

    def stream(self, handle):
        self.machine.check(handle not in (1, 2), "those are CUDA's default streams")
        return self.machine.stream(handle, self.thread.device)

    @takes(POINTER(c_int))
    def hipGetDeviceCount(self, count):
        count[0] = len(self.machine.devices)
        return 0 if count[0] else 100

    @takes(POINTER(c_int))
    def hipGetDevice(self, ordinal):
        ordinal[0] = self.thread.device

    @takes(c_int)
    def hipSetDevice(self, ordinal):
        self.machine.check(0 <= ordinal < len(self.machine.devices), "no such device")
        self.thread.device = ordinal

    @takes(POINTER(c_int), c_int, c_int)
    def hipDeviceGetAttribute(self, value, attribute, ordinal):
        limits = self.machine.devices[ordinal]
        known = {56: limits.max_threads, 63: limits.units, 74: limits.shared_bytes, 87: limits.warp}
        value[0] = (known | dict(enumerate(limits.max_block + limits.max_grid, 26)))[attribute]

    @takes(c_void_p, c_int)
    def hipGetDeviceProperties(self, properties, ordinal):
        limits = self.machine.devices[ordinal]
        fields = limits.name.ljust(_PROCESSOR_AT, "\0") + f"{limits.arch}:sramecc+:xnack-"
        ctypes.memmove(properties, fields.encode().ljust(792, b"\0"), 792)

    @takes(_OUT, c_uint)
    def hipStreamCreateWithFlags(self, stream, flags):
        stream[0] = self.machine.create("stream", self.thread.device, steps=[])

    @takes(c_void_p)
    def hipStreamDestroy(self, stream):
        self.machine.destroy("stream", stream, self.thread.device)

    @takes(c_void_p)
    def hipStreamSynchronize(self, stream):
        self.machine.wait_for(self.stream(stream))

    @takes()
    def hipDeviceSynchronize(self):
        self.machine.wait_for_all(self.thread.device)

    @takes(c_void_p, c_void_p, c_size_t, c_void_p)
    def hipMemcpyDtoDAsync(self, target, source, nbytes, stream):
        self.stream(stream).steps.append(self.machine.move(target, source, nbytes, self.thread.device))

    @takes(c_void_p, c_int, c_size_t, c_void_p)
    def hipMemsetAsync(self, buffer, value, nbytes, stream):
        self.stream(stream).steps.append(self.machine.fill(buffer, value, nbytes, self.thread.device))

    @takes(_OUT, c_void_p)
    def hipModuleLoadData(self, module, image):
        if ctypes.string_at(image, 4) != b"\x7fELF":
            raise Refusal("image")
        # No length is given: an ELF file ends with its table of sections.
        table, entry_bytes, entries = struct.unpack("<40xQ10xHH", ctypes.string_at(image, 62))
        whole = ctypes.string_at(image, table + entry_bytes * entries)
        module[0] = self.machine.load_image(whole, self.thread.device)

    @takes(c_void_p)
    def hipModuleUnload(self, module):
        self.machine.unload(module, self.thread.device)

    @takes(_OUT, c_void_p, c_char_p)
    def hipModuleGetFunction(self, function, module, name):
        function[0] = self.machine.function(module, name.decode(), self.thread.device)

    @takes(_OUT, c_size_t)
    def hipMalloc(self, buffer, nbytes):
        buffer[0] = self.machine.allocate(nbytes, self.thread.device)

    @takes(c_void_p)
    def hipFree(self, buffer):
        self.machine.destroy("buffer", buffer, self.thread.device)

    @takes(c_void_p, c_void_p, c_size_t, c_void_p)
    def hipMemcpyHtoDAsync(self, buffer, address, nbytes, stream):
        self.stream(stream).steps.append(
            self.machine.copy(buffer, address, nbytes, self.thread.device, to_host=False)
        )

    @takes(c_void_p, c_void_p, c_size_t, c_void_p)
    def hipMemcpyDtoHAsync(self, address, buffer, nbytes, stream):
        self.stream(stream).steps.append(
            self.machine.copy(buffer, address, nbytes, self.thread.device, to_host=True)
        )

    @takes(c_void_p, *[c_uint] * 7, c_void_p, _OUT, _OUT)
    def hipModuleLaunchKernel(self, function, gx, gy, gz, x, y, z, shared_bytes, stream, parameters, extra):
        self.machine.check(not parameters and extra[0:5:2] == [1, 2, 3], "`extra` is not well formed")
        self.machine.check(shared_bytes == 0, "these kernels declare their shared memory")
        self.machine.check(max(gx * x, gy * y, gz * z) < 2**32, "the grid has too many threads")
        block = ctypes.string_at(extra[1], c_size_t.from_address(extra[3]).value)
        arguments = memoryview(block).cast("q").tolist()
        step = self.machine.launch(self.get("function", function), (gx, gy, gz), (x, y, z), 0, arguments)
        self.stream(stream).steps.append(step)

    @takes(_OUT)
    def hipEventCreate(self, event):
        event[0] = self.machine.create("event", self.thread.device, time=None)

    @takes(c_void_p)
    def hipEventDestroy(self, event):
        self.machine.destroy("event", event, self.thread.device)

    @takes(c_void_p, c_void_p)
    def hipEventRecord(self, event, stream):
        self.get("event", event).time = None
        self.stream(stream).steps.append(self.machine.stamp(self.get("event", event)))

    @takes(POINTER(c_float), c_void_p, c_void_p)
    def hipEventElapsedTime(self, milliseconds, start, end):
        milliseconds[0] = 1e3 * (self.get("event", end).time - self.get("event", start).time)
